"""Images that are labelled by the folder they are in."""

import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from lightning_xai.core.errors import DataError, near_names
from lightning_xai.data.image_files import find_images, is_clutter
from lightning_xai.data.sample import Sample


def composed(name: str) -> str:
    """Spell accents one way, since macOS and other systems store them differently."""
    return unicodedata.normalize("NFC", name)


def subfolders(folder: Path) -> dict[str, Path]:
    """Return a folder's visible subfolders by name, sorted. A missing folder has none."""
    paths = folder.iterdir() if folder.is_dir() else ()
    found = {composed(one.name): one for one in paths if not is_clutter(one.name) and one.is_dir()}
    return dict(sorted(found.items()))


def images_by_class(folder: Path) -> dict[str, list[Path]]:
    """Group the images below a folder by its subfolder that holds them, refusing loose ones."""
    classes: dict[str, list[Path]] = {}
    for image in find_images(folder) if folder.is_dir() else ():
        name, *rest = image.parts[len(folder.parts) :]
        if not rest:
            raise DataError(
                f"{image} is not in a class's folder, so it has no label. "
                f"Move each such image into {folder / '<class>'}, or away."
            )
        classes.setdefault(composed(name), []).append(image)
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
        samples += [Sample(composed("/".join(one.parts[depth:])), label, one) for one in images]
    return samples


def require_every_class(folder: Path, samples: list[Sample], labels: Mapping[str, int]) -> None:
    """Refuse a split in which a class has no images."""
    found = {sample.label for sample in samples}
    if absent := [name for name, label in labels.items() if label not in found]:
        raise DataError(
            f"{folder} has no images for {len(absent)} of the {len(labels)} classes, such as "
            f"{absent[0]}. Restore them, or go on without them with --data.allow_missing true."
        )


def with_flat_ids(samples: list[Sample], split: str) -> list[Sample]:
    """Give samples the ids ``split/file`` of the unsorted original, if their names are unique."""
    renamed = [replace(one, id=f"{split}/{one.id.rpartition('/')[2]}") for one in samples]
    if len({sample.id for sample in renamed}) < len(samples):
        return samples
    return sorted(renamed, key=lambda sample: sample.id)
