"""Reading any explainer's map as an importance in [0, 1] for each patch."""

import copy
from typing import Any, Literal, Self

from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer, InputError
from lightning_xai.metrics.base import ImageMetric, unit_values
from lightning_xai.metrics.views import Negatives, chosen, maps_to_pool, unit_peak, viewed, whole

_LEAST_GRID = 7


def patch_means(values: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the (B, K, rows, columns) means of (B, K, H, W) values that the grid divides."""
    (rows, columns), (height, width) = grid, values.shape[2:]
    patches = values.unflatten(3, (columns, width // columns))
    return patches.unflatten(2, (rows, height // rows)).mean((3, 5))


class PatchMetric(ImageMetric):
    """A metric of an importance a in [0, 1] for each patch.

    Args:
        patch_size: The side of a patch in pixels. The map is averaged over each patch, clipped at
            0 and divided by its maximum; an empty map stays 0. With ``None``, the map is read as it
            is, on its own grid, and must lie in [0, 1]. ``"auto"`` is the same until
            :meth:`for_images` settles a size, as every evaluation does.
        negatives: With a ``patch_size``, ``"keep"`` lets negative pixels cancel others in their
            patch, ``"clip"`` zeroes them first, and ``"abs"`` counts them as positive.
    """

    def __init__(
        self,
        patch_size: int | Literal["auto"] | None = "auto",
        negatives: Negatives = "keep",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._open = patch_size == "auto"
        self.patch_size = (
            None if patch_size is None or patch_size == "auto" else whole("patch_size", patch_size)
        )
        self.negatives = chosen("negatives", negatives, Negatives)
        if patch_size is None:
            self._require_plain_reading()

    def for_images(self, side: int) -> Self:
        """Return the metric with a patch size: if open, the largest that gives 7×7 or more.

        Maps of several methods have no scale or grid in common until they are pooled.

        Example:
            >>> from lightning_xai.metrics import MacroIoU
            >>> MacroIoU().for_images(224).patch_size, MacroIoU(16).for_images(224).patch_size
            (32, 16)
        """
        if not self._open:
            return self
        settled = copy.deepcopy(self)
        sizes = range(1, max(side // _LEAST_GRID, 1) + 1)
        settled.patch_size, settled._open = max(s for s in sizes if side % s == 0), False
        return settled

    def _require_plain_reading(self) -> None:
        if self.negatives != "keep":
            raise InputError(
                f"negatives is {self.negatives!r}, but without a patch_size a map is read as it "
                "is. Give a patch_size too."
            )

    def check(self, model: Classifier, explainer: Explainer) -> None:
        """Refuse signed maps without a patch size, and patches that do not tile the image."""
        if self.patch_size is None and explainer.signed:
            raise InputError(
                f"{type(self).__name__} reads maps in [0, 1], and those of "
                f"{type(explainer).__name__} are signed. Give it a patch_size, such as 16."
            )
        if self.patch_size is not None and model.image_size is not None:
            _grid(model.image_size, self.patch_size)

    def importance(self, attribution: Attribution, size: tuple[int, ...]) -> Tensor:
        """Return (B, K, rows, columns) float32 importance for images of (H, W)."""
        if self.patch_size is None:
            self._require_plain_reading()
            return unit_values(attribution)
        grid = _grid(size, self.patch_size)
        maps = maps_to_pool(attribution, grid)
        # A map whose cells make whole patches needs no resizing, which would blur it.
        fits = not (maps.shape[2] % grid[0] or maps.shape[3] % grid[1])
        if not maps.numel():
            return maps.new_zeros(*maps.shape[:2], *grid).float()
        view = viewed(unit_peak(maps), self.negatives, None if fits else size)
        return unit_peak(patch_means(view, grid).clamp(min=0)).float()


def _grid(size: tuple[int, ...], patch_size: int) -> tuple[int, int]:
    height, width = size
    if height % patch_size or width % patch_size:
        raise InputError(
            f"patch_size is {patch_size}, which does not divide {height}×{width} images into whole "
            "patches. Give a size that divides both sides."
        )
    return height // patch_size, width // patch_size
