"""What a user waits for before any work begins."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image, ImageOps

from benchmarks.agreement import DisagreementError
from benchmarks.setting import Setting
from benchmarks.table import Row, round_ratios, with_range
from benchmarks.timing import Timing, race, timed
from lightning_xai.cli import COMMANDS
from lightning_xai.data import ImageNet, Sample, mtimes, read_image
from lightning_xai.data.catalogue import Catalogue
from lightning_xai.data.datasets import imagenet
from lightning_xai.data.pairing import imagenet_classes

_Resize = Callable[[Image.Image], Image.Image]
#: For each row, the copies that are made of a photo: their format, quality and size.
_COPIES: dict[str, list[Any]] = {
    "JPEG at quality 90, 50 and 20; WebP": [("jpg", 90), ("jpg", 50), ("jpg", 20), ("webp", 80)],
    "halved, enlarged by half, squashed to 64 and to 224 pixels": [
        ("jpg", 90, partial(ImageOps.scale, factor=0.5)),
        ("jpg", 90, partial(ImageOps.scale, factor=1.5)),
        ("jpg", 90, lambda image: image.resize((64, 64))),
        ("jpg", 90, lambda image: image.resize((224, 224))),
    ],
    "halved without averaging (nearest neighbour)": [
        ("png", 100, partial(ImageOps.scale, factor=0.5, resample=Image.Resampling.NEAREST))
    ],
}


def help_text(setting: Setting) -> Iterator[Row]:
    """The help, from a new process."""
    command = [sys.executable, "-m", "lightning_xai", "--help"]
    (ours,) = race([partial(subprocess.check_output, command, text=True)], setting.rounds(5))
    if absent := [name for name in COMMANDS if name not in ours.output]:
        raise DisagreementError(f"the help does not list {absent[0]}")
    yield Row(
        "`lightning_xai --help`",
        ours=ours.median,
        result=with_range(ours.seconds, ".3f", " s"),
        target="≤ 0.3 s",
        met=ours.median <= 0.3,
        first=ours.first,
    )


def imagenet_index(setting: Setting) -> Iterator[Row]:
    """The data's part of a start of ``fit``, on files of a few bytes: the first, and later ones.

    The files are new, so the system has their names in memory. On a cold disk or a network's, a
    first start takes longer.
    """
    files = setting.files or (200 if setting.tiny else ImageNet.published_sizes[0])
    with TemporaryDirectory() as name:
        root = Path(name, "imagenet")
        _generate(root, files)
        with (
            mock.patch.dict(os.environ, LIGHTNING_XAI_CACHE=str(Path(name, "cache"))),
            # A trial with few files is indexed too.
            mock.patch.object(imagenet, "MIN_FILES", min(imagenet.MIN_FILES, files // 25)),
            mock.patch.object(
                mtimes, "TICK_SECONDS", 0.02 if setting.tiny else mtimes.TICK_SECONDS
            ),
        ):
            # An index of folders that have only just changed is not trusted.
            time.sleep(1.1 * mtimes.TICK_SECONDS)
            started = time.process_time()
            first, found = timed(partial(_start, root))
            indexed = time.process_time()
            later = Timing()
            with (
                mock.patch("os.scandir", wraps=os.scandir) as scans,
                mock.patch("os.listdir", wraps=os.listdir) as lists,
            ):
                for _ in range(setting.rounds(1)):
                    later.seconds.append(later.call(partial(_start, root)))
            again = (time.process_time() - indexed) / len(later.seconds)
    if later.output != found or found["train"]["images"] + found["val"]["images"] != files:
        raise DisagreementError(f"of {files} files, one start finds {found} and one {later.output}")
    read = {str(call.args[0]) for call in (*scans.call_args_list, *lists.call_args_list)}
    listed = sum(Path(folder).parent == root / "train" for folder in read)
    ratios = round_ratios(Timing(seconds=[first] * len(later.seconds)), later)
    yield Row(
        f"A later start on ImageNet, {files:,} training files",
        "the first start",
        later.median,
        first,
        f"{with_range(ratios, '.2f', '×')}; processor time {again:.3g} s against "
        f"{indexed - started:.3g} s; {listed:,} class folders are listed again",
        "indexed once",
        not listed,
    )


def copies(setting: Setting) -> Iterator[Row]:
    """How many re-encoded and resized copies of the photos are recognised, and the time to hash."""
    files = setting.photo_files[: setting.count(60)]
    with TemporaryDirectory() as name, mock.patch.dict(os.environ, LIGHTNING_XAI_CACHE="off"):
        for title, kinds in _COPIES.items():
            found = sum(_recognised(files, Path(name), *kind) for kind in kinds)
            total = len(files) * len(kinds)
            yield Row(
                f"Copies recognised: {title}", result=f"{found} of {total}", met=found == total
            )
        started = time.process_time()
        groups = _groups(setting.photo_files)
        seconds = (time.process_time() - started) / len(groups)
    yield Row(
        f"First start: hashing {len(groups):,} photos and finding their copies",
        result=f"{1000 * seconds:.1f} ms of processor time each; {len(set(groups)):,} distinct",
    )


def _recognised(
    files: list[Path], folder: Path, suffix: str, quality: int, resize: _Resize | None = None
) -> int:
    """Save a copy of each file, and count those that are grouped with their original."""
    paths = [folder / f"{index}.{suffix}" for index in range(len(files))]
    for file, path in zip(files, paths, strict=True):
        image = Image.fromarray(read_image(file))
        (resize(image) if resize else image).save(path, quality=quality)
    originals, made = _groups(files + paths).reshape(2, -1)
    return int((originals == made).sum())


def _groups(files: list[Path]) -> np.ndarray:
    return Catalogue({"test": [Sample(str(file), 0, file) for file in files]}).groups


def _generate(root: Path, files: int) -> None:
    """Lay out training files that all differ, and validation files in the real proportion."""
    wnids = list(imagenet_classes())[: max(2, files // 100)]
    for split, count in (("train", files), ("val", max(1, files // 25))):
        for start, wnid in enumerate(wnids):
            folder = root / split / wnid
            folder.mkdir(parents=True)
            for index in range(start, count, len(wnids)):
                (folder / f"{wnid}_{index}.JPEG").write_text(f"{split} {index}")


def _start(root: Path) -> dict[str, Any]:
    data = ImageNet(root=str(root))
    data.prepare_data()
    data.setup("fit")
    return data.describe()
