"""Files of weights: reading them without running code, finding a network in them, loading it."""

import argparse
import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from lightning_xai.core.checks import quantised
from lightning_xai.core.errors import CheckpointError, InputError
from lightning_xai.models.loading.building import (
    PREPROCESSING,
    LoadedNetwork,
    as_size,
    assumed_colours,
    build_network,
    for_channels,
    input_channels,
    preprocessing,
    registered_config,
    task_setting,
)

#: The key under which our own checkpoints hold their settings.
HEADER = "lightning_xai"

_SAVE_WEIGHTS = "save only the weights, with torch.save(model.state_dict(), path)"
_CONTAINERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network")
# timm looks for these first, in this order.
_AVERAGES = ("state_dict_ema", "model_ema")
_EMA = re.compile(r"(^|[._])ema([._]|$)")
# What training keeps beside a network. Any other tensor could be part of the prediction.
_TRAINING_ONLY = re.compile(
    r"(^|[._])(loss|losses|criterion|metrics?|acc|accuracy|ema|teacher|class_weights?)[._]"
)
# A number of classes that no other axis is likely to have.
_MARKER = 7919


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
        other = ", or was not written by torch.save with its default settings"
        raise CheckpointError(
            f"{path} is truncated or damaged{'' if is_safetensors else other}. Copy or download "
            "it again."
        ) from error


def has_header(contents: Any) -> bool:
    """Return whether these are the contents of one of our own checkpoints."""
    return isinstance(contents, dict) and HEADER in contents


def load_weights_file(
    path: str | Path, architecture: str | None, size: tuple[int, int] | None, use_ema: bool | None
) -> LoadedNetwork:
    """Return a timm architecture with a file's weights, and its preprocessing.

    The numbers of classes and channels come from the weights, and so does a ViT's image size if
    none is given.
    """
    content = read_tensor_file(path)
    if architecture is None:
        folder = Path(path).expanduser().parent
        other = f", or give its folder, {folder}" if (folder / "config.json").is_file() else ""
        raise InputError(
            f"{path} holds weights but not the network that they belong to. Give its timm name "
            f"as the architecture, such as 'resnet50'{other}. For a network of your own, give "
            "package.module:function, a function that builds it and loads its weights."
        )
    config = registered_config(architecture)
    saved, notes = _chosen_weights(content, path, use_ema)
    if any(value.is_quantized or key.endswith(".zero_point") for key, value in saved.items()):
        raise quantised()
    arguments = _training_arguments(content)
    with torch.device("meta"):
        outline = timm.create_model(architecture, num_classes=_MARKER)
    expected = outline.state_dict()
    prefix = _prefix(saved, expected, path)
    state = {key.removeprefix(prefix): v for key, v in saved.items() if key.startswith(prefix)}
    others = {key: value for key, value in saved.items() if not key.startswith(prefix)}
    channels = input_channels(outline, state)
    stated = _timm_preprocessing(arguments, channels)
    if prefix.endswith("network."):  # A Classifier keeps its mean and std beside its network.
        for name in ("mean", "std"):
            key = prefix.removesuffix("network.") + name
            if key in others and others[key].shape == (1, channels, 1, 1):
                stated[name] = others.pop(key).flatten().tolist()
    heads = [key for key, value in expected.items() if value.shape[:1] == (_MARKER,)]
    count = next((len(state[key]) for key in heads if key in state and state[key].ndim), 2)
    if size := size or _trained_size(outline, state):
        stated["image_size"] = size
    settings = preprocessing(config, channels) | stated
    network = build_network(architecture, {}, count, settings["image_size"], channels=channels)
    remedy = (
        "Check the architecture and image_size; for a network with changed layers, build it "
        "yourself, load its weights and pass the module."
    )
    state = {k: v for k, v in state.items() if k in expected or not _TRAINING_ONLY.search(f"{k}.")}
    load_strictly(network, state, str(path), architecture, remedy)
    if extra := [k for k, v in others.items() if v.ndim and not _TRAINING_ONLY.search(f"{k}.")]:
        raise CheckpointError(
            f"{path} holds {architecture} under {prefix!r}, but also {some(extra)}, which may be "
            "part of the prediction. Build the whole model, load its weights and pass the module."
        )
    settings.update(task_setting(arguments, count))
    known = {"crop" if name == "crop_fraction" else name for name in stated}
    reasons = dict.fromkeys(PREPROCESSING, f"as for {architecture}")
    reasons |= assumed_colours(config, channels, architecture)
    assumed = {name: reason for name, reason in reasons.items() if name not in known}
    return LoadedNetwork(network.eval(), settings, assumed, notes, config, channels)


def load_strictly(
    network: nn.Module, state: Mapping[str, Tensor], source: str, target: str, remedy: str
) -> None:
    """Load every weight, or say how those of ``source`` differ from what ``target`` needs."""
    own = network.state_dict()
    # Older versions saved buffers that are now computed.
    computed = {name for name, _ in network.named_buffers()} - own.keys()
    state = {key: value for key, value in state.items() if key not in computed}
    problems = {
        "Missing": [k for k in own if k not in state and not k.endswith("num_batches_tracked")],
        "Unexpected": [key for key in state if key not in own],
        "Of another shape": [
            f"{key} is {tuple(value.shape)}, not {tuple(own[key].shape)}"
            for key, value in state.items()
            if key in own and value.shape != own[key].shape
        ],
    }
    if lines := [f"  {kind}: {some(keys)}.\n" for kind, keys in problems.items() if keys]:
        raise CheckpointError(
            f"The weights in {source} do not fit {target}.\n{''.join(lines)}{remedy}"
        )
    network.load_state_dict(state)


def _chosen_weights(
    content: Any, path: str | Path, use_ema: bool | None
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Return the EMA weights if timm would, or else the plain ones, and a note on the choice."""
    entries = content if isinstance(content, Mapping) else {}
    average = next((key for key in _AVERAGES if _tensor_maps(entries.get(key))), None)
    plain = {key: value for key, value in entries.items() if key not in _AVERAGES}
    if average and use_ema is not False:
        note = (
            f"The checkpoint's EMA weights, {average!r}, are assumed to be the model, as timm "
            "does. For the plain ones, set use_ema to false."
        )
        chose = use_ema is None and bool(_tensor_maps(plain))
        return _state_dict(entries[average], path), (note,) if chose else ()
    where = f"under {' or '.join(map(repr, _AVERAGES))}"
    if use_ema:
        raise CheckpointError(f"{path} holds no EMA weights {where}. Leave use_ema out.")
    state = _state_dict(plain, path)
    places = [key for key, value in plain.items() if _tensor_maps(value)]
    both = any(
        {bool(_EMA.search(str(k))) for k in keys} == {True, False} for keys in (places, state)
    )
    note = (
        "The checkpoint's plain weights are assumed to be the model. For its EMA copy, save that "
        f"alone, or {where}."
    )
    return state, (note,) if use_ema is None and both else ()


def _training_arguments(content: Any) -> dict[str, Any]:
    """Return the options that a training script or Lightning stored beside the weights."""
    for key in ("args", "hyper_parameters") if isinstance(content, Mapping) else ():
        found = content.get(key)
        if isinstance(found, argparse.Namespace | dict):
            return found if isinstance(found, dict) else vars(found)
    return {}


def _timm_preprocessing(arguments: dict[str, Any], channels: int) -> dict[str, Any]:
    """Return the preprocessing that timm's train.py was given. Other scripts mean other things."""
    if not {"mean", "std", "img_size", "input_size", "crop_pct"} <= arguments.keys():
        return {}
    size = arguments["input_size"][-2:] if arguments["input_size"] else arguments["img_size"]
    stated = {
        "image_size": size and as_size(size),
        "crop_fraction": arguments["crop_pct"],
        "interpolation": arguments.get("interpolation"),
    }
    for name in ("mean", "std"):  # One value stands for all channels.
        stated[name] = arguments[name] and list(for_channels(arguments[name], channels))
    return {name: value for name, value in stated.items() if value}


def _state_dict(content: Any, path: str | Path) -> dict[str, Tensor]:
    found = _tensor_maps(content)
    if len(found) != 1:
        what = f"several sets of weights ({some(list(found))})" if found else "no named weights"
        raise CheckpointError(
            f"{path} holds {what}. Save one, with torch.save(model.state_dict(), path)."
        )
    (state,) = found.values()
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def _tensor_maps(content: Any, depth: int = 4) -> dict[str, dict[str, Tensor]]:
    """Return the maps from names to tensors, by their place; a customary place wins outright."""
    if not isinstance(content, Mapping) or depth == 0:
        return {}
    for key in _CONTAINERS:
        if found := _tensor_maps(content.get(key), depth - 1):
            return found
    tensors = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
    if any("." in key for key in tensors):
        return {"": tensors}
    return {
        f"{key}.{place}".rstrip("."): state
        for key, value in content.items()
        for place, state in _tensor_maps(value, depth - 1).items()
    }


def _prefix(saved: Collection[str], expected: Collection[str], path: str | Path) -> str:
    """Return the prefix under which most of the expected names are found."""
    votes = Counter(
        key[:cut]
        for key in saved
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[cut:] in expected
    )
    most = max(votes.values(), default=0)
    if 2 * most < len(expected):
        # The architecture is wrong, and the mismatch reads best under the names' common start.
        return max(votes, key=lambda p: sum(k.startswith(p) for k in saved), default="")
    best = [prefix for prefix, count in votes.items() if count == most]
    best = [prefix for prefix in best if not _TRAINING_ONLY.search(prefix)] or best
    if len(best) > 1:
        raise CheckpointError(
            f"{path} holds several such networks, under {some([repr(p) for p in best])}. "
            "Save the one to explain, with torch.save(network.state_dict(), path)."
        )
    return best[0]


def _trained_size(outline: Any, state: Mapping[str, Tensor]) -> tuple[int, int] | None:
    """Return the image size that a ViT's position embedding implies."""
    patches = getattr(outline, "patch_embed", None)
    usual, saved = getattr(outline, "pos_embed", None), state.get("pos_embed")
    if not isinstance(usual, Tensor) or saved is None or not usual.ndim == saved.ndim == 3:
        return None
    if patches is None or not getattr(patches, "grid_size", None):
        return None
    if saved.shape == usual.shape:
        return as_size(patches.img_size)
    cells = saved.shape[1] - usual.shape[1] + math.prod(patches.grid_size)
    side = math.isqrt(max(cells, 1))
    pixels = side * (patches.img_size[0] // patches.grid_size[0])
    return (pixels, pixels) if side**2 == cells else None


def some(names: list[str]) -> str:
    """Return the first few names, and a count of the others."""
    return "; ".join(names[:3]) + (f"; and {len(names) - 3} more" if len(names) > 3 else "")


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
