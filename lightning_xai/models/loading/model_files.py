"""Files that hold a whole network: ONNX, exported programs, TorchScript and pickled modules."""

import logging
import os
import warnings
import zipfile
from pathlib import Path
from typing import Literal, TypeAlias

import torch
from torch import nn

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import CheckpointError, InputError
from lightning_xai.models.loading.exported import with_exported_wrapped
from lightning_xai.models.loading.factories import blaming_user, working_folder
from lightning_xai.models.loading.onnx_graph import OnnxNetwork
from lightning_xai.models.loading.scripted import ScriptedNetwork

Kind: TypeAlias = Literal["onnx", "an exported program", "TorchScript", "a pickled module"]

# Every pickled module has this attribute, and no state dict or training checkpoint.
_MODULE_MARK = b"_forward_pre_hooks"
_PICKLE_START = 2**20


def file_kind(source: object) -> Kind | None:
    """Return which kind of whole network a path holds, if any. Nothing is unpickled."""
    if not isinstance(source, str | Path):
        return None
    # Unlike pathlib, os.path does not raise on a name that is too long.
    path = os.path.expanduser(source)  # noqa: PTH111
    if path.lower().endswith(".onnx") and not os.path.isdir(path):  # noqa: PTH112
        return "onnx"
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            records = {name.rpartition("/")[2]: name for name in archive.namelist()}
            if records.keys() & {"archive_format", "serialized_exported_program.json"}:
                return "an exported program"
            if "constants.pkl" in records:
                return "TorchScript"
            with archive.open(records["data.pkl"]) as pickled:
                return "a pickled module" if _MODULE_MARK in pickled.read(_PICKLE_START) else None
    except Exception:  # The reader of weights says what is wrong with any other file.
        return None


def read_network(source: str | Path, kind: Kind, trust_code: bool) -> nn.Module:
    """Return the network in a file, in eval mode and on the CPU."""
    path = Path(source).expanduser()
    if kind == "onnx":
        return OnnxNetwork(path)
    if not trust_code:
        raise CheckpointError(
            f"{path} holds {kind}, and reading it could run code. If you trust the file, give it "
            "as the model and add --trust_code (in Python, give load_classifier trust_code=True)."
        )
    if kind == "a pickled module":
        return _unpickled(path)
    try:
        return ScriptedNetwork(path) if kind == "TorchScript" else _read_exported(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged archive can fail with nearly any type of exception.
        raise CheckpointError(
            f"Cannot read {kind} from {path}: {first_line(error)} Use the version of torch that "
            "wrote it, and import any library whose operators or output types it has."
        ) from error


def _read_exported(path: Path) -> nn.Module:
    logger = logging.getLogger("torch.export")
    level = logger.level
    # It logs a page of traceback before it raises, and warns of its own read-only buffers.
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            program = torch.export.load(file)
    finally:
        logger.setLevel(level)
    return with_exported_wrapped(program).cpu()


def _unpickled(path: Path) -> nn.Module:
    failure = f"Cannot unpickle {path}. The classes of its layers must be importable."
    with working_folder(), blaming_user(failure), path.open("rb") as file:
        content = torch.load(file, map_location="cpu", weights_only=False)
    if not isinstance(content, nn.Module):
        raise CheckpointError(
            f"{path} holds a {type(content).__name__} with a module inside. Name a function that "
            "loads it and returns the network, as in my_module:load_network."
        )
    return content.eval()
