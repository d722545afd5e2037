"""Reading any explainer's map as an importance in [0, 1] for each patch."""

from typing import Any

from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer, InputError
from lightning_xai.metrics.base import ImageMetric, unit_values
from lightning_xai.metrics.views import Negatives, chosen, raw_maps, unit_peak, viewed, whole


def patch_means(values: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the (B, K, rows, columns) means of (B, K, H, W) values that the grid divides."""
    (rows, columns), (height, width) = grid, values.shape[2:]
    patches = values.unflatten(3, (columns, width // columns))
    return patches.unflatten(2, (rows, height // rows)).mean((3, 5))


class PatchMetric(ImageMetric):
    """A metric of an importance a in [0, 1] for each patch.

    Args:
        patch_size: The side of a patch in pixels. The map is averaged over each patch, clipped at
            0 and divided by its maximum; an empty map stays 0. Without it, the map is read as it
            is, on its own grid, and must lie in [0, 1].
        negatives: With a ``patch_size``, ``"keep"`` lets negative pixels cancel others in their
            patch, ``"clip"`` zeroes them first, and ``"abs"`` counts them as positive.
    """

    def __init__(
        self, patch_size: int | None = None, negatives: Negatives = "keep", **options: Any
    ) -> None:
        super().__init__(**options)
        self.patch_size = None if patch_size is None else whole("patch_size", patch_size)
        self.negatives = chosen("negatives", negatives, Negatives)
        if patch_size is None and negatives != "keep":
            raise InputError(
                f"negatives is {negatives!r}, but without a patch_size a map is read as it is. "
                "Give a patch_size too."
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
        maps = raw_maps(attribution)
        if self.patch_size is None:
            return unit_values(attribution)
        grid = _grid(size, self.patch_size)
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
