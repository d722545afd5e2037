"""Which images an evaluation scores, and their loader."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

from torch import Tensor

from lightning_xai.core import Batch, DataError
from lightning_xai.core.errors import check_choice, require_valid
from lightning_xai.data import Grid, ImageDataModule
from lightning_xai.data.loading import ImageDataset, Loader, start_worker
from lightning_xai.data.splits import balanced_order


@dataclass(frozen=True)
class Selection:
    """A fixed part of a split.

    Args:
        data: The data module.
        split: ``test``, or ``val`` for tuning.
        count: Score only a class-balanced subset of this size. It contains every smaller one.
        only_with_masks: Leave out images that have no mask.
    """

    data: ImageDataModule
    split: Literal["test", "val"] = "test"
    count: int | None = None
    only_with_masks: bool = False

    def __post_init__(self) -> None:
        check_choice("split", self.split, ("test", "val"))
        is_count = isinstance(self.count, Integral) and self.count > 0
        wanted = "the number of images to score, above 0; the images themselves are the data"
        require_valid(("images", self.count, self.count is None or is_count, wanted))

    @property
    def dataset(self) -> ImageDataset:
        """The whole split."""
        return self.data.dataset(self.split)

    @cached_property
    def positions(self) -> dict[str, int]:
        """Where each chosen image, by its id, is in the split."""
        samples = self.dataset.samples
        usable = [
            at for at, s in enumerate(samples) if s.mask is not None or not self.only_with_masks
        ]
        if not usable:
            raise DataError(
                f"No image in the {self.split} split of {type(self.data).__name__} has a mask. "
                "Leave out only_with_masks."
            )
        if self.count is not None and isinstance(self.data, Grid):
            # Grids are already shuffled, and their label is only that of the first cell.
            usable = usable[: self.count]
        elif self.count is not None:
            order = balanced_order([samples[at] for at in usable], self.data.split_seed)
            usable = [usable[at] for at in order[: self.count]]
        return {samples[at].id: at for at in usable}

    @property
    def has_masks(self) -> bool:
        """Whether any chosen image has a mask."""
        samples = self.dataset.samples
        return any(samples[at].mask is not None for at in self.positions.values())

    def load(self, image: str) -> Batch:
        """Return the image with this id as a batch of one."""
        return self.dataset.uncached().batch([self.positions[image]])

    def loader(self, group_size: int) -> Loader:
        """Return groups of single images. Lightning deals whole groups out among processes.

        So an image is scored beside the same others, whatever the number of processes.
        """
        positions = list(self.positions.values())
        groups = [positions[at : at + group_size] for at in range(0, len(positions), group_size)]
        return Loader(
            groups,  # type: ignore[arg-type]
            collate_fn=_GroupReader(self.dataset.uncached()),
            num_workers=self.data.num_workers,
            worker_init_fn=start_worker,
        )


class SplitImages(Sequence[Tensor]):
    """All the images of a split, each read on request.

    Attributes:
        contents: A hash of the data that they are from.
    """

    def __init__(self, selection: Selection) -> None:
        self._dataset = selection.dataset.uncached()
        self.contents = selection.data.describe()["contents"]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, position: Any) -> Any:
        return self._dataset.batch([position]).images[0]


@dataclass(frozen=True)
class _GroupReader:
    dataset: ImageDataset

    def __call__(self, groups: list[list[int]]) -> list[Batch] | DataError:
        try:
            return [self.dataset.batch([position]) for position in groups[0]]
        except DataError as error:
            return error  # The loader raises it, without the traceback of a worker.
