"""Reading maps that were stored earlier: by ``explain``, by an evaluation, or as bare arrays."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from safetensors import safe_open

from lightning_xai.core import Attribution, InputError, near_names
from lightning_xai.data.transforms import Box
from lightning_xai.results.migrations import without_added_options
from lightning_xai.results.run import ImageStore, Run
from lightning_xai.results.spec import config_hash

INDEX = "index.jsonl"
_SUFFIXES = (".npy", ".safetensors", ".jsonl", ".json", ".parquet")


class StoredMap(NamedTuple):
    """Where one map is.

    Attributes:
        path: A .npy file, or an evaluation's record.
        target: Its class, or ``None`` if it serves for any.
        box: The part of the picture that it covers, if an index says so.
        place: In a record, the array's name and the map's position in it.
    """

    path: Path
    target: int | None = None
    box: Box | None = None
    place: tuple[str, int] | None = None

    def read(self) -> np.ndarray:
        """Return the values. Raises ``ValueError`` with what is wrong with the file."""
        if self.place is not None:
            with safe_open(self.path, "numpy") as record:
                return record.get_tensor(self.place[0])[self.place[1]]
        try:
            # Mapping it reads no pickle, and trusts no size that the header claims.
            values = np.lib.format.open_memmap(self.path, mode="r")
        except FileNotFoundError:
            raise ValueError("is gone") from None
        except (OSError, ValueError, EOFError, SyntaxError) as error:
            pickled = "Python objects" in str(error)
            fault = "holds pickled objects" if pickled else "is not a readable .npy array"
            raise ValueError(fault) from None
        if values.dtype.kind not in "biuf":
            raise ValueError("does not hold real numbers")
        if values.dtype == np.uint8 and values.ndim == 3 and values.shape[2] == 3:
            raise ValueError("is an RGB picture of 8 bits, whose colours are no scores")
        return np.array(values, np.float64 if values.dtype.itemsize > 4 else np.float32, order="C")


@dataclass
class MapFolder:
    """One method's maps in a folder. Each has been read once, for its shape and the digest.

    Attributes:
        kind: What wrote them.
        images: Each image's maps. An image is named as the index or the evaluation names it. A
            bare array is listed under its path from the folder, without ``.npy``.
        method: Its title, if the folder says.
        signed: Whether they can be negative.
        caveat: Why they cannot be trusted, if they cannot.
        view: An evaluation's ``resize`` and ``crop_fraction``.
        data: All that an evaluation's protocol says of its data.
        class_names: By their indices, those that an index states.
        shapes: Of the maps that can be read.
        faults: What is wrong with each of the others.
        digest: A hash of all of this, and of the values.
    """

    kind: Literal["explain", "evaluation", "arrays"]
    images: dict[str, list[StoredMap]]
    method: str | None = None
    signed: bool = False
    caveat: str | None = None
    view: tuple[str, float] | None = None
    data: dict[str, Any] = field(default_factory=dict)
    class_names: dict[int, str] = field(default_factory=dict)
    shapes: dict[StoredMap, tuple[int, ...]] = field(default_factory=dict)
    faults: dict[StoredMap, str] = field(default_factory=dict)
    digest: str = ""

    def __post_init__(self) -> None:
        state = hashlib.blake2b(repr((self.kind, self.view)).encode(), digest_size=8)
        for name in sorted(self.images):
            for one in self.images[name]:
                try:
                    values = one.read()
                except ValueError as error:
                    self.faults[one] = str(error)
                    continue
                self.shapes[one] = values.shape
                self.signed |= bool((values < 0).any())
                state.update(ascii((name, one.target, one.box, values.shape)).encode())
                state.update(values.tobytes())
        self.digest = state.hexdigest()

    @property
    def class_specific(self) -> bool:
        """Whether they depend on the class. A bare array is taken to."""
        stored = (one for maps in self.images.values() for one in maps)
        return self.kind == "arrays" or any(one.target is not None for one in stored)


def open_maps(folder: Path, method: str | None) -> MapFolder:
    """Return the maps in a folder: those of ``method``, if it holds several methods'."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Give the output of explain, the folder of an evaluation, "
            "or a folder of .npy files."
        )
    if Run(folder).protocol.is_file():
        return _of_evaluation(Run(folder), method)
    if (folder / INDEX).is_file():
        return _of_explain(folder, method)
    if method is not None:
        raise InputError(
            f"method would do nothing: {folder} has no {INDEX}, so it holds one array for each "
            "image. Leave it out."
        )
    arrays = [path for path in _files(folder) if path.suffix.lower() == ".npy"]
    if not arrays:
        raise InputError(
            f"{folder} holds no .npy files. Save each map with numpy.save, as <image name>.npy."
        )
    names = (path.relative_to(folder).with_suffix("").as_posix() for path in arrays)
    return MapFolder("arrays", {n: [StoredMap(p)] for n, p in zip(names, arrays, strict=True)})


def folder_stamp(folder: Path) -> list[tuple[str, int, int]]:
    """Return what changes whenever a file that :func:`open_maps` reads does."""
    states = ((path, path.stat()) for path in _files(folder))
    return [(str(path), state.st_size, state.st_mtime_ns) for path, state in states]


def read_maps(folder: str | Path, method: str | None = None) -> dict[str, Attribution]:
    """Return the maps that ``explain`` wrote to a folder, or that an evaluation stored in its own.

    Args:
        folder: The ``out`` of either.
        method: The title of a method or an explainer, if the folder holds several.

    Returns:
        By each image's id, its maps: ``values`` of (1, K, h, w), as the method made them. They
        cover what the model saw. A map that is the same for every class has the target −1.

    Raises:
        InputError: If the folder has no such maps, or one of their files is damaged.
    """
    found = open_maps(Path(folder).expanduser(), method)
    if found.kind == "arrays":
        raise InputError(
            f"{folder} has no {INDEX} and no protocol.json, so neither explain nor an evaluation "
            "wrote it. Read bare arrays with numpy.load."
        )
    for one, fault in found.faults.items():
        raise InputError(f"{one.path} {fault}. Restore it, or make the maps again.")
    return {
        image: Attribution(
            torch.from_numpy(np.stack([one.read() for one in maps]))[None],
            torch.tensor([[-1 if one.target is None else one.target for one in maps]]),
            found.signed,
        )
        for image, maps in found.images.items()
    }


def _files(folder: Path) -> list[Path]:
    """List the files that may matter. Hidden ones are drafts, or the notes that macOS leaves."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    shown = (p for p in paths if not any(n[0] == "." for n in p.relative_to(folder).parts))
    return sorted(path for path in shown if path.is_file())


def _chosen(folder: Path, method: str | None, titles: list[str], note: str = "") -> str:
    if method is None and len(titles) == 1:
        return titles[0]
    if method is None and titles:
        raise InputError(
            f"{folder} holds the maps of {len(titles)} methods: {'; '.join(titles)}. Choose one "
            f"with method={titles[0]}."
        )
    if method is None or method not in titles:
        named = "" if method is None else f" of {method!r}"
        hint = near_names(method or "", titles) + (
            f" It has: {'; '.join(titles)}." if titles else ""
        )
        raise InputError(f"{folder} holds no maps{named}.{hint} {note}")
    return method


def _of_explain(folder: Path, method: str | None) -> MapFolder:
    """Read the index. Files that it does not list are left from earlier calls, and do not count."""
    lines: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for number, text in enumerate((folder / INDEX).read_bytes().splitlines(), 1):
        if text.strip():
            line = _index_line(text)
            if line is None:
                raise InputError(
                    f"Line {number} of {folder / INDEX} is not one that explain writes. Restore "
                    "the file. If the folder holds arrays of your own, move the file away."
                )
            lines[line["method"]].append(line)
    note = f"Only the maps in {INDEX} count, which are those of the last call of explain."
    title = _chosen(folder, method, list(lines), note)
    images = defaultdict(list)
    for line in lines[title]:
        path = folder / f"{line['name']}.npy"
        images[line["image"]].append(StoredMap(path, line["target"], tuple(line["box"])))
    first = lines[title][0]
    names = {
        one["target"]: one["class"] for one in lines[title] if isinstance(one.get("class"), str)
    }
    facts = title, first["signed"], first.get("caveat")
    return MapFolder("explain", dict(images), *facts, class_names=names)


def _index_line(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    match line:
        case {
            "image": str(),
            "method": str(),
            "name": str(name),
            "target": int() | None,
            "signed": bool(),
            "box": [left, top, right, bottom] as box,
        } if all(isinstance(edge, int | float) for edge in box):
            is_beside = Path(name).name == name and "\0" not in name
            return line if is_beside and left < right and top < bottom else None
    return None


def _of_evaluation(run: Run, method: str | None) -> MapFolder:
    protocol, store = run.read_protocol(), ImageStore(run.folder / "images")
    rows = {title: row for title, row in protocol["explainers"].items() if not row["control"]}
    title = _chosen(run.folder, method, list(rows), "The maps of controls are never stored.")
    row = rows[title]
    key = config_hash([row["class"], without_added_options(row["class"], row["settings"])])
    if not (ids := sorted(run.scored_images())):
        raise InputError(f"{run.folder} has no tables yet. Finish that evaluation first.")
    images = {}
    for image in ids:
        record = store.read(image)
        if f"{key}/map" in record:
            targets = record["targets"].tolist() if row["class_specific"] else [None]
            path = store._path(image)
            images[image] = [
                StoredMap(path, target, place=(f"{key}/map", at))
                for at, target in enumerate(targets)
            ]
    if not images:
        raise InputError(
            f"{run.folder} did not keep the maps of {title}. Evaluate again with keep_maps."
        )
    view = protocol["data"]["resize"], protocol["data"]["crop_fraction"]
    return MapFolder(
        "evaluation", images, title, row["signed"], row.get("caveat"), view, protocol["data"]
    )
