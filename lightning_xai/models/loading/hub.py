"""Models that are known by a timm name, or by a Hugging Face id or folder: to load or to train."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import huggingface_hub
import timm
import torch
from huggingface_hub import errors
from torch import Tensor, nn

from lightning_xai.core import Classifier
from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import CheckpointError, InputError, UnsupportedModelError, check_int
from lightning_xai.models.loading import huggingface
from lightning_xai.models.loading.building import (
    as_size,
    build_network,
    check_options,
    input_channels,
    preprocessing,
    registered_config,
)
from lightning_xai.models.loading.weights import load_strictly, read_tensor_file

ADAPTER_CONFIG = "adapter_config.json"
# All that is taken from a published pretrained_cfg: other keys could point at any file or URL.
_PREPROCESSING = ("mean", "std", "input_size", "crop_pct", "crop_mode", "interpolation")
_LABELS = ("label_names", "label_descriptions")
_DESCRIPTIVE = (*_PREPROCESSING, *_LABELS, "num_classes")
_STEM = "patch_embed.proj.weight"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def hub_id(source: str | Path) -> str | None:
    """Return the Hub id that a source stands for. What looks like a mistyped path is none."""
    if hub := re.fullmatch(r"hf[-_]hub:([^,]*)", str(source)):
        return hub[1]
    hub = re.fullmatch(r"(\w[\w.-]{0,95})/[\w.-]+(@[\w./-]+)?", str(source))
    return hub[0] if hub and isinstance(source, str) and not Path(hub[1]).is_dir() else None


@dataclass
class Repository:
    """A model's files, in a folder or on the Hub. Only those that are asked for are downloaded.

    Attributes:
        name: A Hub id, with an optional ``@revision``, or a folder.
        is_local: Whether it is a folder.
    """

    name: str
    is_local: bool
    _unreachable: bool = False

    @classmethod
    def locate(cls, source: str | Path) -> Self:
        """Return the folder or Hub id."""
        text = str(source)
        if (name := hub_id(source)) is not None:
            return cls(name, is_local=False)
        folder = os.path.expanduser(text.removeprefix("local-dir:"))  # noqa: PTH111
        if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            return cls(folder, is_local=True)
        raise CheckpointError(
            f"{text} does not exist. Give a file, a folder, a timm name, or a Hugging Face id "
            "(as hf-hub:OWNER/NAME if a folder here has the owner's name)."
        )

    def json(self, filename: str) -> dict[str, Any] | None:
        """Return a JSON object, or None if there is no such file."""
        if (path := self.fetch(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError):
            content = None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} is not a readable JSON object. Save or fetch it again.")
        return content

    def config(self) -> dict[str, Any]:
        """Return config.json, which every whole model has."""
        if (config := self.json("config.json")) is None:
            raise self.lacks("config.json")
        return config

    def processor(self) -> dict[str, Any]:
        """Return the settings of the image processor, which are empty if there is none."""
        nested = (self.json("processor_config.json") or {}).get("image_processor")
        return nested if isinstance(nested, dict) else self.json("preprocessor_config.json") or {}

    def weights(self, filenames: Sequence[str] = _WEIGHTS) -> dict[str, Tensor]:
        """Return the weights in the first of these files that exists, whole or in shards."""
        for filename in filenames:
            if path := self.fetch(filename):
                return _tensors(path)
            if index := self.json(f"{filename}.index.json"):
                weights: dict[str, Tensor] = {}
                for shard in sorted(set(index["weight_map"].values())):
                    if (path := self.fetch(Path(shard).name)) is None:
                        raise self.lacks(shard)
                    weights |= _tensors(path)
                return weights
        raise self.lacks(" or ".join(filenames))

    def fetch(self, filename: str) -> Path | None:
        """Return a file's local path, or None if there is no such file."""
        if self.is_local:
            path = Path(self.name, filename)
            return path if os.path.isfile(path) else None  # noqa: PTH113 (long names)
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

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Blame the configuration files for the errors that their entries cause."""
        try:
            yield
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The configuration files of {self.name} have a missing or malformed entry: "
                f"{first_line(error)} Save or fetch the model again."
            ) from error

    def lacks(self, what: str) -> InputError:
        """Return the error for a file that is needed and was not found."""
        if self._unreachable:
            return InputError(
                f"{self.name} is not a local path, and its {what} cannot be downloaded from "
                "Hugging Face. Check the id, the connection and HF_HUB_OFFLINE, or give a folder."
            )
        return CheckpointError(
            f"{self.name} has no {what}. Give a model saved by save_pretrained or by timm, or a "
            "weights file together with its architecture."
        )


class NotTimmError(UnsupportedModelError):
    """A model that only transformers can build. It can be explained, but not trained here."""

    repository: Repository


def _not_timm(repository: Repository, cause: str) -> NotTimmError:
    error = NotTimmError(
        f"{repository.name} {cause}. It can be explained and evaluated, but training takes only "
        "timm's architectures, and Hugging Face's ViT and DINOv2 for RGB. Give a timm name, such "
        "as 'resnet50.a1_in1k'."
    )
    error.repository = repository
    return error


def _tensors(path: Path) -> dict[str, Tensor]:
    content = read_tensor_file(path)
    if not isinstance(content, dict) or not all(isinstance(v, Tensor) for v in content.values()):
        raise CheckpointError(f"{path} is not a plain set of weights. Save the model again.")
    return content


@dataclass
class PublishedModel:
    """A model's description. Its weights are fetched only if ``build`` needs them.

    Attributes:
        architecture: A name in timm's registry.
        config: Its preprocessing and classes, as a timm ``pretrained_cfg``.
        options: Plain values for the architecture's constructor.
        repository: Where the weights are, unless timm's registry knows.
        saved: Its config.json, if it has one.
        assumed: For each setting that its files do not state, why it has its value.
    """

    architecture: str
    config: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    repository: Repository | None = None
    saved: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What the user called it."""
        return self.repository.name if self.repository else self.architecture

    def build(
        self,
        options: Mapping[str, Any],
        num_classes: int | None,
        size: tuple[int, int],
        channels: int | None = None,
    ) -> nn.Module:
        """Return the pretrained network, with its own head and channels unless others are given."""
        network: Any
        if self.repository is None or "architecture" in self.saved:
            count = num_classes or self.config.get("num_classes") or self._refuse_backbone()
            config = self.config | (self._stored(self.repository) if self.repository else {})
            channels = channels or config["input_size"][0]
            network = build_network(self.architecture, options, count, size, config, channels)
            network.pretrained_cfg.pop("state_dict", None)
            return network
        state = huggingface.convert_weights(self.repository.weights(), self.saved, size)
        head = state.get("head.weight")
        count = num_classes or (self._refuse_backbone() if head is None else len(head))
        network = build_network(self.architecture, options, count, size, channels=channels or 3)
        if channels and (stem := state.get(_STEM)) is not None:
            state[_STEM] = timm.models.adapt_input_conv(channels, stem)
        if num_classes and (head is None or head.shape != network.head.weight.shape):
            state |= network.head.state_dict(prefix="head.")
        load_strictly(network, state, self.name, "its config.json", "Check it and any options.")
        # The bare network must not claim the preprocessing of timm's own weights.
        network.pretrained_cfg.update(self.config, num_classes=0)
        return network

    def _stored(self, repository: Repository) -> dict[str, Any]:
        """Return a timm model's weights and their input size, whose saved channels can be stale."""
        # transformers keeps a timm model under this name.
        state = {key.removeprefix("timm_model."): v for key, v in repository.weights().items()}
        channels, *sides = self.config["input_size"]
        with torch.device("meta"):
            outline = timm.create_model(self.architecture, in_chans=channels)
        return {"state_dict": state, "input_size": (input_channels(outline, state), *sides)}

    def _refuse_backbone(self) -> int:
        raise UnsupportedModelError(
            f"{self.name} is a backbone with no classifier, so it has no prediction to explain. "
            "Train a head on it with `lightning_xai fit`, or give a fine-tuned model."
        )


def find_published(source: str | Path) -> PublishedModel:
    """Return the description of a timm name, a Hugging Face id or a folder."""
    if not isinstance(source, str | Path):
        raise InputError(f"Got {source!r} as an architecture. Give a name, such as 'resnet18'.")
    if isinstance(source, str):
        name = re.sub(r"^(hf[-_]hub:)?timm/(?=[\w.-]+$)", "", source)
        bare = re.fullmatch(r"[\w.-]{0,200}", name) and not Path(source, "config.json").is_file()
        if bare and (timm.is_model(name) or not (name and Path(source).is_dir())):
            return PublishedModel(name, registered_config(name))
    repository = Repository.locate(source)
    if repository.fetch(ADAPTER_CONFIG):
        raise _not_timm(repository, "is an adapter")
    config = repository.config()
    with repository.reading():
        if "architecture" in config:
            return _timm_model(repository, config)
        return _transformers_model(repository, config)


def _timm_model(repository: Repository, saved: dict[str, Any]) -> PublishedModel:
    described = saved.get("pretrained_cfg", {}) | saved
    config: dict[str, Any] = registered_config(saved["architecture"]) | dict.fromkeys(_LABELS)
    config |= {key: described[key] for key in _DESCRIPTIVE if key in described}
    options = dict(saved.get("model_args") or {})
    config["num_classes"] = options.pop("num_classes", config["num_classes"])
    channels, *sides = config["input_size"]
    channels = options.pop("in_chans", channels)
    check_int("The number of channels in config.json", channels)
    config["input_size"] = (channels, *as_size(options.pop("img_size", sides)))
    config |= {"custom_load": False, "label_offset": described.get("label_offset") or 0}
    keys = {"mean": "mean", "std": "std", "image_size": "input_size", "crop": "crop_pct"}
    unstated = [name for name, key in keys.items() if key not in described]
    assumed = dict.fromkeys(unstated, f"as for {saved['architecture']}")
    return PublishedModel(saved["architecture"], config, options, repository, saved, assumed)


def _transformers_model(repository: Repository, saved: dict[str, Any]) -> PublishedModel:
    processor = repository.processor()
    if cause := huggingface.obstacle(saved, processor):
        raise _not_timm(repository, cause)
    architecture, options = huggingface.convert_config(saved)
    config = huggingface.convert_preprocessing(saved, processor)
    config["label_names"] = huggingface.convert_labels(saved)
    stated = {
        "mean": "image_mean" in processor or not processor.get("do_normalize", True),
        "std": "image_std" in processor or not processor.get("do_normalize", True),
        "image_size": "size" in processor or saved["model_type"] == "vit",
        "crop": "size" in processor,
    }
    reason = "as is usual for its type, since no preprocessor_config.json states it"
    assumed = {name: reason for name, known in stated.items() if not known}
    return PublishedModel(architecture, config, options, repository, saved, assumed)


class Blueprint(NamedTuple):
    """What builds the network again, in values that a checkpoint can store safely.

    Attributes:
        architecture: A name in timm's registry.
        options: Plain values for its constructor.
    """

    architecture: str
    options: dict[str, Any]


def create_classifier(
    architecture: str,
    *,
    num_classes: int,
    image_size: int,
    pretrained: bool = False,
    options: dict[str, Any] | None = None,
    channels: int = 3,
) -> tuple[Classifier, Blueprint]:
    """Return a classifier in training mode, and its blueprint.

    Args:
        architecture: A timm name, or a Hugging Face id or folder of a timm model, ViT or DINOv2.
        num_classes: The head is new, unless a pretrained one has this many classes.
        image_size: The side of the images, in pixels.
        pretrained: Whether to start from the published weights.
        options: Plain values for timm's constructor, such as ``depth`` or ``drop_path_rate``.
        channels: Of the images. A pretrained first layer is adapted to them, and each gets the
            average of the published means, and of the stds.

    Example:
        >>> model, blueprint = create_classifier(
        ...     "vit_tiny_patch16_224", num_classes=5, image_size=32, options={"depth": 1}
        ... )
        >>> blueprint
        Blueprint(architecture='vit_tiny_patch16_224', options={'depth': 1})
    """
    check_int("num_classes", num_classes)
    check_int("channels", channels)
    size = as_size(image_size)
    check_options(options or {})
    published = find_published(architecture)
    blueprint = Blueprint(published.architecture, published.options | dict(options or {}))
    if pretrained:
        network = published.build(blueprint.options, num_classes, size, channels)
    else:
        network = build_network(*blueprint, num_classes, size, channels=channels)
    settings: dict[str, Any] = preprocessing(published.config, channels) | {"image_size": size}
    return Classifier(network, **settings), blueprint


def head_parameters(model: Classifier) -> list[nn.Parameter]:
    """Return the parameters of the final classification layer; a distilled model has two."""
    network: Any = model.network
    if not hasattr(network, "get_classifier"):
        raise UnsupportedModelError(
            f"Cannot tell which layer of a {type(network).__name__} is its head. Give it a "
            "get_classifier() method, as timm's models have, or train the whole network."
        )
    found = network.get_classifier()
    heads = list(found) if isinstance(found, tuple | list) else [found]
    # get_classifier leaves out the second head of some distilled models.
    heads += [module for name, module in network.named_modules() if name.endswith("head_dist")]
    return list(nn.ModuleList(heads).parameters())
