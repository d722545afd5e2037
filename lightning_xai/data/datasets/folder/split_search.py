"""All that a folder says of its splits: in its tables, its paths and its other files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lightning_xai.core import DataError
from lightning_xai.data.datasets.folder.image_lookup import ImageLookup
from lightning_xai.data.datasets.folder.inventory import Inventory
from lightning_xai.data.datasets.folder.label_columns import Columns
from lightning_xai.data.datasets.folder.split_files import SplitFiles
from lightning_xai.data.datasets.folder.stated_splits import (
    OR_IGNORE,
    Precedence,
    StatedSplits,
    from_paths,
)


@dataclass(frozen=True)
class SplitSearch:
    """Asks each of those in turn, as far as the options of :class:`Folder` let it."""

    folder: Path
    inventory: Inventory
    lookup: ImageLookup
    columns: Columns
    allow_missing: bool
    warn: Callable[[str], None]

    def statements(self) -> list[StatedSplits]:
        """Return what is stated, and refuse what may be a split but cannot be read as one."""
        inventory = self.inventory
        stated, doubts = inventory.stated_splits(self.columns)
        chosen = self.columns.split is not None
        if not chosen or inventory.is_split_by_paths(self.columns):
            ids = [inventory.place(entry) for entry in inventory.entries]
            stated += from_paths(ids, [str(entry.label) for entry in inventory.entries])
        if self.columns.split and not inventory.has_column(self.columns.split):
            stated = self._with_split_files([], doubts)
            if not stated:
                for one in inventory.tables:
                    one.table.chosen(self.columns.split, "split_column")
                raise DataError(
                    f"split_column is {self.columns.split!r}, and no table in {self.folder} has "
                    "that column. Check the heading, or leave the option out."
                )
        elif not chosen and not any(
            one.precedence > Precedence.PATHS and len(one.named) > 1 for one in stated
        ):
            stated = self._with_split_files(stated, doubts)
        if doubts and not any(len(set(one.splits)) > 1 for one in stated):
            raise DataError(doubts[0])
        if inventory.unused and not any("test" in one.named for one in stated):
            raise DataError(
                f"{inventory.unused[0]} holds the same classes as the splits beside it, but is "
                "not named train, val or test. Rename it after its split, or move it away."
            )
        return stated

    def _with_split_files(self, known: list[StatedSplits], doubts: list[str]) -> list[StatedSplits]:
        """Add what the folder's other files state, and their ``doubts``."""
        files = SplitFiles(self.inventory, self.lookup, self.columns)
        stated = known + files.statements
        doubts += files.doubts
        # A misspelt test image would be trained on, where images without a split are for training.
        images = range(len(self.inventory.entries))
        if files.absent and not all(any(one.splits[at] for one in stated) for at in images):
            file, name = next(iter(files.absent.items()))
            absent = f"{file} lists {name!r}, which is no image in {self.folder}."
            if not self.allow_missing:
                raise DataError(
                    f"{absent} Correct the file, or go on without such lines with "
                    f"--data.allow_missing true. {OR_IGNORE}"
                )
            self.warn(f"{absent} Going on without such lines.")
        return [one for one in stated if one.named]
