"""A published model's files, in a local folder or on the Hugging Face Hub."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors
from torch import Tensor

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import CheckpointError, InputError
from lightning_xai.models.loading.weights import read_tensor_file

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass
class Repository:
    """Gives files by name, downloading only those that are asked for.

    Attributes:
        name: A Hub id, with an optional ``@revision``, or a folder.
        is_local: Whether it is a folder.
    """

    name: str
    is_local: bool
    _unreachable: bool = False

    @classmethod
    def locate(cls, source: str | Path) -> Self:
        """Return the folder or Hub id. What looks like a mistyped path is never sent to the Hub."""
        text = str(source)
        if hub := re.fullmatch(r"hf[-_]hub:(.*)", text):
            return cls(hub[1], is_local=False)
        folder = os.path.expanduser(text.removeprefix("local-dir:"))  # noqa: PTH111
        if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            return cls(folder, is_local=True)
        hub = re.fullmatch(r"(\w[\w.-]{0,95})/[\w.-]+(@[\w./-]+)?", text)
        if hub and isinstance(source, str) and not Path(hub[1]).is_dir():
            return cls(text, is_local=False)
        raise CheckpointError(
            f"{text} does not exist. Give a file, a folder, a timm name, or a Hugging Face id "
            "(as hf-hub:OWNER/NAME if a folder here has the owner's name)."
        )

    def config(self) -> dict[str, Any]:
        """Return config.json."""
        config = self.json("config.json")
        if config is None:
            raise self._lacks("config.json")
        return config

    def json(self, filename: str) -> dict[str, Any] | None:
        """Return a JSON object, or None if there is no such file."""
        if (path := self._fetch(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError):
            content = None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} is not a readable JSON object. Save or fetch it again.")
        return content

    def weights(self) -> dict[str, Tensor]:
        """Return the weights, from one file or from shards."""
        for filename in _WEIGHTS:
            if path := self._fetch(filename):
                return _tensors(path)
            if index := self.json(f"{filename}.index.json"):
                weights: dict[str, Tensor] = {}
                for shard in sorted(set(index["weight_map"].values())):
                    if (path := self._fetch(Path(shard).name)) is None:
                        raise self._lacks(shard)
                    weights |= _tensors(path)
                return weights
        raise self._lacks(" or ".join(_WEIGHTS))

    def _fetch(self, filename: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        name, _, revision = self.name.partition("@")
        try:
            return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision or None))
        except errors.LocalEntryNotFoundError:
            # Offline, the cache may still hold another of the files that would do.
            self._unreachable = True
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
            raise InputError(
                f"{self.name} is not a local path, and cannot be downloaded from Hugging Face: "
                f"{first_line(error)} Check the id; a private model needs `hf auth login`."
            ) from error

    def _lacks(self, what: str) -> InputError:
        if self._unreachable:
            return InputError(
                f"{self.name} is not a local path, and its {what} cannot be downloaded from "
                "Hugging Face. Check the id, the connection and HF_HUB_OFFLINE, or give a folder."
            )
        return CheckpointError(
            f"{self.name} has no {what}. Give a model saved by save_pretrained or by timm, or a "
            "weights file together with its architecture."
        )


def _tensors(path: Path) -> dict[str, Tensor]:
    content = read_tensor_file(path)
    if not isinstance(content, dict) or not all(isinstance(v, Tensor) for v in content.values()):
        raise CheckpointError(f"{path} is not a plain set of weights. Save the model again.")
    return content
