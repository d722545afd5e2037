"""The files in which a trained method is shared, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lightning_xai.core import CheckpointError
from lightning_xai.core.history import PERCEPTUAL_BYTES
from lightning_xai.models.loading.hub import Repository, hub_id
from lightning_xai.models.loading.weights import HEADER, has_header

CONFIG, WEIGHTS, SPLITS = "config.json", "model.safetensors", "splits.safetensors"
#: The folder of a classifier that is exported with its explainer, as the config names it.
CLASSIFIER = "./classifier"
_ARRAYS = ("hashes", "ranks")


def export_files(header: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, bytes]:
    """Return a checkpoint's header and weights as files. The config, which marks them, is last."""
    history = []
    arrays: dict[str, Tensor] = {}
    for index, run in enumerate(header["history"]):
        arrays |= {f"{index}.{name}": run[name] for name in _ARRAYS if name in run}
        # A perceptual hash shows roughly what its image looks like.
        history.append({k: v for k, v in run.items() if k not in (*_ARRAYS, "perceptual")})
    config = json.dumps({HEADER: header | {"history": history}}, indent=2)
    return {WEIGHTS: _saved(weights), SPLITS: _saved(arrays), CONFIG: f"{config}\n".encode()}


def _saved(tensors: dict[str, Tensor]) -> bytes:
    own = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(own)


def find_export(source: str | Path) -> Path | None:
    """Return the folder of an export, if the source is one. One on the Hub is downloaded."""
    name = hub_id(source)
    repository = Repository(name or str(Path(source).expanduser()), is_local=name is None)
    if not has_header(config := repository.json(CONFIG)):
        return None
    assert config is not None
    with repository.reading():
        has_classifier = config[HEADER]["settings"].get("classifier") == CLASSIFIER
    names = [CONFIG, WEIGHTS, SPLITS]
    names += [Path(CLASSIFIER, one).as_posix() for one in names if has_classifier]
    paths = [repository.fetch(one) for one in names]
    if missing := [one for one, path in zip(names, paths, strict=True) if path is None]:
        raise incomplete(source, missing[0])
    assert paths[0] is not None
    return paths[0].parent


def incomplete(source: str | Path, missing: str) -> CheckpointError:
    """Return the error for an export that lacks a file."""
    return CheckpointError(
        f"{source} lacks {missing}. Copy or download the whole of the exported folder."
    )


def read_export(folder: Path) -> dict[str, Any]:
    """Return an export as the contents of a checkpoint."""
    repository = Repository(str(folder), is_local=True)
    with repository.reading():
        header, arrays = repository.config()[HEADER], repository.weights([SPLITS])
        for index, run in enumerate(header["history"]):
            if "scaling" in run:
                run |= {name: arrays[f"{index}.{name}"] for name in _ARRAYS}
                size = len(run["ranks"]) * PERCEPTUAL_BYTES
                run["perceptual"] = torch.zeros(size, dtype=torch.uint8)
        if header["settings"].get("classifier") == CLASSIFIER:
            header["settings"]["classifier"] = str((folder / CLASSIFIER).absolute())
    return {HEADER: header, "state_dict": repository.weights([WEIGHTS])}
