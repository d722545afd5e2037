"""Reading tensor files without running code from them."""

import argparse
import os
import re
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from lightning_xai.core.errors import CheckpointError

#: The key under which our own checkpoints hold their settings.
HEADER = "lightning_xai"

_SAVE_WEIGHTS = "save only the weights, with torch.save(model.state_dict(), path)"


def read_tensor_file(path: str | os.PathLike[str]) -> Any:
    """Return the contents of a local torch or safetensors file, on the CPU.

    The format is read from the file, not from its name. Besides tensors and plain values, a file
    may hold the harmless things that checkpoints gather: namespaces, paths (returned as pure
    paths), Lightning's ``AttributeDict`` (as a dict) and NumPy values (as numbers and lists).

    Raises:
        CheckpointError: If the file is missing or damaged, or reading it would run code.
    """
    if re.match(r"[a-z][a-z0-9+]+://|https?:/", os.fspath(path), re.IGNORECASE):
        raise CheckpointError(f"{path} is a URL. Download the file and give its path.")
    path = Path(path).expanduser()
    start = _first_bytes(path)
    is_safetensors = start[8:9] == b"{" and start[5:8] == bytes(3)
    if not is_safetensors and not start.startswith((b"PK\x03\x04", b"\x80")):
        if start.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer. Fetch it with `git lfs pull`.")
        raise CheckpointError(
            f"{path} is not a checkpoint. Give a file written by torch.save, Lightning or "
            "safetensors."
        )
    try:
        return safetensors.torch.load_file(path) if is_safetensors else _read_torch(path)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can fail with nearly any type of exception.
        if needed := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise CheckpointError(
                f"{path} holds a pickled object ({needed[1]}), and reading it could run code. If "
                f"you trust the file, load it yourself and {_SAVE_WEIGHTS}."
            ) from None
        raise CheckpointError(
            f"{path} is truncated or damaged, or was not written by torch.save with its default "
            "settings. Copy or download it again."
        ) from error


def has_header(contents: Any) -> bool:
    """Return whether these are the contents of one of our own checkpoints."""
    return isinstance(contents, dict) and HEADER in contents


def _first_bytes(path: Path) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        problem = "is not a file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
        raise CheckpointError(f"{path} {problem}. Give the path of a checkpoint file.")
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror}. Check its permissions."
        ) from None
    if not start:
        raise CheckpointError(f"{path} is empty. Save, copy or download it again.")
    return start


def _read_torch(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            records = {name.partition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in records:
            raise CheckpointError(
                f"{path} is a TorchScript program, which is code. If you trust it, load it with "
                f"torch.jit.load and {_SAVE_WEIGHTS}."
            )
        if records & {"archive_format", "serialized_exported_program.json"}:
            raise CheckpointError(
                f"{path} is an exported program, whose layers and mode are fixed. Give the "
                "nn.Module that it was exported from, or that module's weights."
            )
        if "data.pkl" not in records:
            raise CheckpointError(
                f"{path} is a zip archive but not a checkpoint. Unpack it and give the weights."
            )
    with path.open("rb") as file, torch.serialization.safe_globals(_HARMLESS):
        return torch.load(file, map_location="cpu", weights_only=True)


class _NumpyType:
    """Stands in for a dtype, whose own unpickling lets a file forge pointers to objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code


class _NumpyArray(list[Any]):
    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        if not isinstance(data, list):
            array = np.frombuffer(data, dtype.code)
            data = array.reshape(shape or 1, order="F" if is_fortran else "C").tolist()
        self.extend(data)


def _numpy_scalar(dtype: _NumpyType, data: bytes) -> Any:
    return np.frombuffer(data, dtype.code).item()


# What to build in place of each name that a pickle may ask for.
_STAND_INS: dict[Any, tuple[str, ...]] = {
    argparse.Namespace: ("argparse.Namespace", "jsonargparse._namespace.Namespace"),
    dict: (
        "lightning.fabric.utilities.data.AttributeDict",
        "lightning.pytorch.utilities.parsing.AttributeDict",
        "lightning_fabric.utilities.data.AttributeDict",
        "pytorch_lightning.utilities.parsing.AttributeDict",
    ),
    PurePosixPath: ("pathlib.PosixPath", "pathlib.PurePosixPath", "pathlib._local.PosixPath"),
    PureWindowsPath: (
        "pathlib.WindowsPath",
        "pathlib.PureWindowsPath",
        "pathlib._local.WindowsPath",
    ),
    _NumpyType: ("numpy.dtype",),
    _NumpyArray: (
        "numpy.ndarray",
        "numpy.core.multiarray._reconstruct",
        "numpy._core.multiarray._reconstruct",
    ),
    _numpy_scalar: ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
}
_HARMLESS: list[Any] = [(built, name) for built, names in _STAND_INS.items() for name in names]
