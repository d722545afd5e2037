"""Datasets with so many files that they are listed once, for all ranks and runs."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lightning_xai.data.disk import DiskDataModule, Listing
from lightning_xai.data.mtimes import holds_at_least, is_reliable, is_unchanged, survey
from lightning_xai.data.sample import Sample
from lightning_xai.data.sample_table import SampleTable, to_columns
from lightning_xai.data.splits import Split, Splits
from lightning_xai.data.table_cache import Stored, cache_folder, cached

logger = logging.getLogger(__name__)

#: Fewer files are listed in about the time that checking an index would take.
MIN_FILES = 10_000
_ANNOTATIONS = (".csv", ".mat", ".txt", ".xml")


class IndexedDataModule(DiskDataModule):
    """A dataset of image files and boxes, whose listing is kept until its files change.

    Only the class that defines :meth:`_sources` is indexed. A subclass of that one may list other
    images, by options of which the index knows nothing.
    """

    @abstractmethod
    def _sources(self) -> list[Path]:
        """Name all the files and folders in ``folder`` that :meth:`list_samples` may read."""

    def _usable_samples(self) -> Splits:
        cache, real = cache_folder(), self.folder.resolve()
        if cache is None or "_sources" not in vars(type(self)):
            return super()._usable_samples()
        sources = [real / source.relative_to(self.folder) for source in self._sources()]
        if not holds_at_least(sources, MIN_FILES):
            return super()._usable_samples()
        key = (type(self).__name__, list(map(str, sources)))
        index = cached(key, lambda _: self._index(sources, cache), _is_current)
        present = {
            split: SampleTable(self.folder, index.table, np.arange(*span))
            for split, span in index.facts["spans"].items()
        }
        absent = {
            split: [self.folder / name for name in names]
            for split, names in index.facts["absent"].items()
        }
        self._check_listing(Listing(present, absent))
        for split, table in present.items():
            # Not kept in the index, since resizing images in place changes no folder.
            if self._are_stale(split, table.boxed()):
                present[split] = table.without_boxes()
        stamps = index.facts["stamps"]
        self._parsed |= {Path(path) for path in stamps if path.endswith(_ANNOTATIONS)}
        return present

    def _index(self, sources: list[Path], cache: Path) -> Stored:
        logger.warning(f"Listing the images in {self.folder}, for an index in {cache}.")
        # Stamped first, so that a change during the listing leaves the index out of date.
        stamps = survey(sources)
        reliable = is_reliable(stamps)
        present, absent = self._listing()
        samples: list[Sample] = [sample for split in present.values() for sample in split]
        facts = {
            "stamps": stamps,
            "reliable": reliable,
            "spans": _spans(dict(present)),
            "absent": {
                split: [str(path.relative_to(self.folder)) for path in paths]
                for split, paths in absent.items()
            },
        }
        return Stored(to_columns(samples, self.folder), facts)


def _is_current(index: Stored) -> bool:
    return index.facts["reliable"] and is_unchanged(index.facts["stamps"])


def _spans(splits: dict[Split, Sequence[Any]]) -> dict[Split, tuple[int, int]]:
    """Say where each split starts and stops when they are laid end to end."""
    ends = accumulate(map(len, splits.values()), initial=0)
    return dict(zip(splits, pairwise(ends), strict=True))
