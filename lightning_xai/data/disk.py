"""What datasets on disk share: finding the folder, fetching it, and counting what it lacks."""

import csv
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from lightning_xai.core.errors import DataError, near_names
from lightning_xai.core.files import read_text
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.download import Archive, download, has_content
from lightning_xai.data.image_files import dataset_images, is_clutter
from lightning_xai.data.images import stored_shape
from lightning_xai.data.mtimes import file_stamps, last_change
from lightning_xai.data.sample import Boxes, Sample
from lightning_xai.data.splits import Split, Splits


class DiskDataModule(ImageDataModule):
    """A dataset whose files are in a folder.

    Args:
        root: The dataset's folder, or its parent.
        download: Fetch the dataset if nothing of it is found and it has a public download.
        allow_missing: Go on without listed images that are absent, and record how many.
        **options: See :class:`ImageDataModule`.
    """

    #: Names that the dataset's folder goes by. A download takes the first.
    folder_names: ClassVar[tuple[str, ...]] = ()
    #: Glob patterns, any of which shows that a folder holds some of this dataset.
    landmarks: ClassVar[tuple[str, ...]] = ()
    #: What the folder must hold, in words that follow "It needs".
    layout: ClassVar[str] = ""
    archives: ClassVar[tuple[Archive, ...]] = ()
    #: The lengths of the original's training and test lists.
    published_sizes: ClassVar[tuple[int, int] | None] = None

    def __init__(
        self, root: str = "data", download: bool = True, allow_missing: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self.root = Path(root).expanduser()
        self.download = download
        self.allow_missing = allow_missing
        self._parsed: set[Path] = set()

    @cached_property
    def folder(self) -> Path:
        """The dataset's own folder, downloaded first if need be."""
        named = [self.root / name for name in self.folder_names]
        # Unpacking tools often wrap an archive's folder in another.
        wrapped = [outer / name for outer in named for name in self.folder_names]
        for folder in (*named, *wrapped, self.root):
            if any(next(folder.glob(pattern), None) for pattern in self.landmarks):
                return folder
        if self.root.name in self.folder_names:
            named.insert(0, self.root)
        name = type(self).__name__
        if occupied := next(filter(has_content, named), None):
            raise DataError(
                f"{occupied} holds files, but not the {name} dataset. It needs {self.layout}. "
                "Complete the folder, or move it away."
            )
        if not (self.download and self.archives):
            fetch = ", or fetch it with --data.download true" if self.archives else ""
            raise DataError(
                f"{name} is not in {self.root.absolute()}. It needs {self.layout}. "
                f"Put it in {named[0]}, or say where it is with --data.root{fetch}."
            )
        download(self.archives, named[0])
        return named[0]

    def prepare_data(self) -> None:
        """Find or download the dataset."""
        _ = self.folder

    def last_modified(self) -> float | None:
        """Return when an image, a mask or an annotation file was last changed."""
        times = [super().last_modified(), last_change(file_stamps(list(map(bytes, self._parsed))))]
        return max(filter(None, times), default=None)

    @contextmanager
    def parsing(self, path: Path) -> Iterator[Path]:
        """Turn a failure to read or make sense of an annotation file into a DataError."""
        name = type(self).__name__
        if not path.exists():
            raise DataError(f"{path} is missing. {name} needs {self.layout}.")
        self._parsed.add(path)
        try:
            yield path
        except DataError:
            raise
        # Parsers of text, XML and MATLAB files share no narrower class of error.
        except Exception as error:
            raise DataError(
                f"{path} is damaged, or does not match the other files of {name} "
                f"({type(error).__name__}: {error}). Restore it from the dataset's archive."
            ) from None

    def _usable_samples(self) -> Splits:
        usable, absent = self._listing()
        self._check_listing(usable, absent)
        for split, samples in usable.items():
            if self._are_stale(split, [one for one in samples if isinstance(one.mask, Boxes)]):
                usable[split] = [
                    replace(one, mask=None) if isinstance(one.mask, Boxes) else one
                    for one in samples
                ]
        return usable

    def _listing(self) -> tuple[dict[Split, list[Sample]], dict[Split, list[Path]]]:
        """Return the listed samples that are on disk, and the files that are not."""
        present: dict[Split, list[Sample]] = {}
        absent: dict[Split, list[Path]] = {}
        for split, samples in self.list_samples().items():
            present[split], absent[split] = [], []
            for sample in samples:
                if isinstance(sample.image, Path) and not sample.image.is_file():
                    absent[split].append(sample.image)
                else:
                    present[split].append(sample)
        return present, absent

    def _check_listing(self, present: Splits, absent: dict[Split, list[Path]]) -> None:
        """Count what is missing, and say if the lists are not the original's."""
        self.missing |= {split: len(paths) for split, paths in absent.items()}
        listed = {split: len(one) + self.missing[split] for split, one in present.items()}
        if files := [path for paths in absent.values() for path in paths]:
            self._tolerate(files, f"the {sum(listed.values()):,} images")
        sizes = listed["train"], listed.get("test", 0)
        if self.published_sizes and sizes != self.published_sizes:
            self._warn(
                f"{self.folder} lists {sizes[0]:,} training and {sizes[1]:,} test images, where "
                f"the original has {self.published_sizes[0]:,} and {self.published_sizes[1]:,}."
            )

    def _every_class(
        self, folder: Path, labels: Mapping[str, int], key: Callable[[str], str] = str
    ) -> list[Sample]:
        """Return :func:`class_folder_samples`, and refuse a split in which a class has none."""
        samples = class_folder_samples(folder, labels, key)
        found = {sample.label for sample in samples}
        absent = [name for name, label in labels.items() if label not in found]
        if absent and not self.allow_missing:
            raise DataError(
                f"{folder} has no images for {len(absent)} of the {len(labels)} classes, such as "
                f"{absent[0]}. Restore them, or go on without them with --data.allow_missing true."
            )
        return samples

    def _tolerate(self, absent: list[Path], listed: str) -> None:
        """Stop at missing files, unless they are allowed."""
        count = f"{len(absent):,} of {listed} listed in {self.folder} are missing"
        if not self.allow_missing:
            raise DataError(
                f"{count}, such as {absent[0]}. Restore them, or go on without them with "
                "--data.allow_missing true."
            )
        self._warn(f"{count}. Going on without them.")

    def _are_stale(self, split: Split, boxed: Sequence[Sample]) -> bool:
        """Say, with a warning, whether a split's images were shrunk without their boxes.

        The original sizes are not on record, so the boxes cannot be rescaled; and one that still
        fits does so by chance.
        """
        fits = [
            sample.mask.fit(*stored_shape(sample.image))
            for sample in boxed[:: max(1, len(boxed) // 256)]
            if isinstance(sample.mask, Boxes) and isinstance(sample.image, Path)
        ]
        # A few of the original boxes overrun. Many touch an edge, so a slight shrinking shows.
        if fits.count(False) <= max(len(fits) / 20, min(len(fits) / 4, 2)):
            return False
        self._warn(
            f"The {split} boxes in {self.folder} are not used: {fits.count(False)} of the "
            f"{len(fits)} checked lie outside their images, which seem to have been resized. "
            "Metrics that need masks need the images at their original size."
        )
        return True


def read_rows(path: Path) -> list[list[str]]:
    """Return the words of each line of a list file, leaving out blank lines and comments."""
    lines = read_text(path, error=DataError).splitlines()
    return [line.split() for line in lines if line.strip() and not line.startswith("#")]


def read_records(path: Path) -> Iterator[dict[str, str]]:
    """Return the rows of a dataset's own CSV, by their headings."""
    return csv.DictReader(read_text(path, error=DataError).splitlines())


def compose_accents(name: str) -> str:
    """Spell accents one way, since macOS and other systems store them differently."""
    return unicodedata.normalize("NFC", name)


def subfolders(folder: Path) -> dict[str, Path]:
    """Return a folder's visible subfolders by name, sorted. A missing folder has none."""
    paths = folder.iterdir() if folder.is_dir() else ()
    found = {
        compose_accents(one.name): one for one in paths if not is_clutter(one.name) and one.is_dir()
    }
    return dict(sorted(found.items()))


def images_by_class(folder: Path) -> dict[str, list[Path]]:
    """Group the images below a folder by its subfolder that holds them, refusing loose ones."""
    classes: dict[str, list[Path]] = {}
    for image in dataset_images(folder) if folder.is_dir() else ():
        name, *rest = image.parts[len(folder.parts) :]
        if not rest:
            raise DataError(
                f"{image} is not in a class's folder, so it has no label. "
                f"Move each such image into {folder / '<class>'}, or away."
            )
        classes.setdefault(compose_accents(name), []).append(image)
    return classes


def class_folder_samples(
    folder: Path, labels: Mapping[str, int], key: Callable[[str], str] = str
) -> list[Sample]:
    """List the images in a split's folder of class folders. An id is ``split/class/file``.

    Args:
        folder: Holds a folder for each class.
        labels: The label of each class.
        key: Turns a folder's name into its key in ``labels``.
    """
    samples = []
    depth = len(folder.parts) - 1
    for name, images in images_by_class(folder).items():
        if (label := labels.get(key(name))) is None:
            raise DataError(
                f"{folder / name} is not named after one of the dataset's classes. "
                f"Rename it or move it away.{near_names(key(name), labels)}"
            )
        samples += [
            Sample(compose_accents("/".join(one.parts[depth:])), label, one) for one in images
        ]
    return samples


def with_flat_ids(samples: list[Sample], split: str) -> list[Sample]:
    """Give samples the ids ``split/file`` of the unsorted original, if their names are unique."""
    renamed = [replace(one, id=f"{split}/{one.id.rpartition('/')[2]}") for one in samples]
    if len({sample.id for sample in renamed}) < len(samples):
        return samples
    return sorted(renamed, key=lambda sample: sample.id)
