"""The model, the images and the sizes that all benchmarks share."""

import copy
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from lightning_xai import Classifier, InputError, load_classifier
from lightning_xai.data.image_files import find_images
from lightning_xai.data.images import read_image
from lightning_xai.data.transforms import EvaluationTransform, TrainingTransform

MODEL = "resnet50.a1_in1k"
TINY_MODEL = "test_resnet"
_BUNDLED = ("chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "astronaut.png")


class UnavailableError(Exception):
    """A benchmark needs something that this machine lacks."""


def installed(package: str) -> bool:
    """Return whether a package can be imported."""
    return importlib.util.find_spec(package) is not None


def require(package: str) -> None:
    """Skip the benchmark unless a package can be imported."""
    if not installed(package):
        raise UnavailableError(f"{package} is not installed; 'make benchmark' installs it")


@dataclass(frozen=True)
class Setting:
    """What the command line chose. Its ``--help`` describes the attributes."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    repeats: int | None = None
    tiny: bool = False
    untrained: bool = False
    emulate: bool = False
    images: Path | None = None
    scale: int = 1
    data_root: Path | None = None
    files: int | None = None

    def __post_init__(self) -> None:
        for name, folder in (("images", self.images), ("data_root", self.data_root)):
            if folder is not None and not folder.is_dir():
                raise InputError(f"{folder} is not a folder. Give --{name} one that exists.")

    @property
    def size(self) -> int:
        """The side of the images."""
        return 48 if self.tiny else 224

    @property
    def model_name(self) -> str:
        """The model, for the table's heading."""
        name = TINY_MODEL if self.tiny else MODEL
        return f"untrained {name}" if self.tiny or self.untrained else name

    def count(self, usual: int, tiny: int = 2) -> int:
        """Return how many images a benchmark takes."""
        return self.scale * (min(usual, tiny) if self.tiny else usual)

    def rounds(self, usual: int) -> int:
        """Return how many times a benchmark is timed."""
        return self.repeats or (1 if self.tiny else usual)

    @cached_property
    def photo_files(self) -> list[Path]:
        """The photos, in order."""
        if self.images is None:
            if (package := importlib.util.find_spec("skimage")) is None:
                raise InputError("Give --images, or install scikit-image for its photos.")
            return [Path(str(package.origin)).parent / "data" / name for name in _BUNDLED]
        if not (files := find_images(self.images)):
            raise InputError(f"{self.images} holds no images. Give --images a folder of photos.")
        return files

    def photos(self, count: int, size: int | None = None) -> Tensor:
        """Return (B, 3, H, W) central squares, then seeded crops once the photos have run out."""
        size, files, read = size or self.size, self.photo_files, cache(read_image)
        whole = EvaluationTransform(size, "crop", 1.0)
        crop = TrainingTransform(size, 0.35, True, 0.0)
        squares = [
            (whole if index < len(files) else crop)(read(files[index % len(files)]), None, index)[0]
            for index in range(count)
        ]
        pixels = torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2).contiguous()
        return (pixels.float() / 255).to(self.device)

    @cached_property
    def plain(self) -> Classifier:
        """The classifier, with its network as it was published."""
        if not (self.tiny or self.untrained):
            return load_classifier(MODEL, speed="plain").to(self.device)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            name = TINY_MODEL if self.tiny else MODEL
            network = timm.create_model(name, num_classes=10, zero_init_last=False)
        # At full strength, a deep network's random branches would magnify rounding.
        for block in network.modules():
            if isinstance(block, timm.models.resnet.Bottleneck):
                nn.init.constant_(block.bn3.weight, 0.1)
        names = [f"class {index}" for index in range(10)]
        model = load_classifier(network, class_names=names, image_size=self.size, speed="plain")
        model.to(self.device)
        # With real statistics its probabilities depend on the image, so that a check can fail.
        inputs = model.normalize(self.photos(8))
        torch.optim.swa_utils.update_bn([inputs], network)
        with torch.no_grad():
            network.fc.weight *= 5
        return model.eval()

    def network(self) -> nn.Module:
        """Return a copy of the published network, for a peer. It takes normalised images."""
        return copy.deepcopy(self.plain.network)

    def ours(self, work: Callable[[Classifier], Any], speed: str = "exact") -> Callable[[], Any]:
        """Return the work on a model of its own, whose set-up the first call pays for."""
        source = copy.deepcopy(self.plain)
        model = cache(lambda: load_classifier(source, speed=speed))
        return lambda: work(model())

    @torch.no_grad()
    def top_classes(self, images: Tensor, count: int = 1) -> Tensor:
        """Return each image's (B, K) most probable classes."""
        return torch.cat([self.plain(chunk) for chunk in images.split(4)]).topk(count).indices
