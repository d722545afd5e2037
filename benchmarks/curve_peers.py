"""Deletion and insertion by quantus and by torchcam, under one protocol.

Pixels go to the model's mean colour in ``STEPS`` equal steps, and the area is by trapezoids. Each
library then makes 2 × ``STEPS`` passes a map. Each runs at its default batch size.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

from benchmarks.setting import Setting, UnavailableError, installed
from benchmarks.timing import quickest
from lightning_xai.core import derive_seed, image_generators
from lightning_xai.metrics import Deletion, ImageMetric, Insertion
from lightning_xai.metrics.maps import rectify_and_resize

# quantus steps through channels, by a number that must divide the pixels: so a multiple of 3.
STEPS = 12
# The three round a step to whole pixels each in its own way.
AREA_LIMIT = 0.005


@dataclass(frozen=True)
class Ranked:
    """What a peer needs to score maps.

    Attributes:
        inputs: (B, 3, H, W) normalised images.
        maps: (B, H, W), without ties.
        targets: (B,).
        clean: (B,) probabilities of the targets, which are known from choosing them.
    """

    inputs: Tensor
    maps: Tensor
    targets: Tensor
    clean: Tensor


def our_metrics(steps: int = STEPS) -> dict[str, ImageMetric]:
    """Return our deletion and insertion under this protocol."""
    return {
        "deletion": Deletion(reference="model_mean", points=steps + 1),
        "insertion": Insertion(reference="model_mean", points=steps + 1),
    }


def without_ties(images: Tensor, maps: Tensor) -> Tensor:
    """Return (B, h, w) maps as (B, H, W) ranks, with equal pixels in our metrics' random order.

    The peers order equal pixels by position, which gives other scores for the same work.
    """
    size = images.shape[2:]
    ranks = images.new_empty(len(images), size.numel())
    for row, image, values in zip(ranks, images, maps, strict=True):
        (generator,) = image_generators(image[None], derive_seed(0, "ties"))
        shuffled = torch.randperm(size.numel(), generator=generator).to(images.device)
        pixels = rectify_and_resize(values, "keep", size).flatten()[shuffled]
        order = shuffled[pixels.argsort(descending=True, stable=True)]
        row[order] = torch.arange(len(row), 0, -1).to(row)
    return ranks.unflatten(1, size)


def quantus_areas(network: nn.Module, ranked: Ranked, steps: int = STEPS) -> Tensor:
    """Return the mean deletion and insertion areas, by ``PixelFlipping``.

    Insertion is deletion of the lowest pixels first, read backwards.
    """
    import quantus

    metric = quantus.PixelFlipping(
        features_in_step=ranked.inputs[0].numel() // steps,
        perturb_baseline=0.0,
        normalise=False,
        disable_warnings=True,
    )
    inputs, targets = ranked.inputs.cpu().numpy(), ranked.targets.cpu().numpy()
    maps, device = ranked.maps[:, None].cpu().numpy(), str(ranked.inputs.device)
    areas = []
    for ordered in (maps, maps.max() - maps):
        curves = torch.tensor(metric(network, inputs, targets, ordered, device=device))
        areas.append(torch.trapezoid(torch.cat([ranked.clean.cpu()[:, None], curves], 1)) / steps)
    return torch.stack(areas).mean(1)


@torch.no_grad()
def torchcam_areas(network: nn.Module, ranked: Ranked, steps: int = STEPS) -> Tensor:
    """Return the mean deletion and insertion areas, by ``DeletionInsertionMetric``."""
    from torchcam.metrics import DeletionInsertionMetric

    extractor = _GivenMaps(network, ranked.maps)
    metric = DeletionInsertionMetric(extractor, partial(torch.softmax, dim=-1), steps=steps)
    metric.update(ranked.inputs, ranked.targets.tolist())
    summary = metric.summary()
    return torch.tensor([summary["deletion_auc"], summary["insertion_auc"]])


PEERS: dict[str, Callable[..., Tensor]] = {"quantus": quantus_areas, "torchcam": torchcam_areas}


@cache
def faster_peer(setting: Setting) -> tuple[str, str]:
    """Return the peer that is faster in a trial, and its description for the table."""
    names = [name for name in PEERS if installed(name)]
    if not names:
        raise UnavailableError("neither quantus nor torchcam is installed; see 'make benchmark'")
    if len(names) == 1:
        return names[0], f"{names[0]} (the other is not installed)"
    images, network = setting.photos(setting.count(2)), setting.network()
    ranked = rank(setting, images, images.mean(1), setting.top_classes(images)[:, 0])
    for name in names:
        PEERS[name](network, ranked, STEPS if setting.device.type == "cuda" else 3)
    best = quickest({name: partial(PEERS[name], network, ranked) for name in names})
    names.remove(best)
    return best, f"{best} (faster than {names[0]})"


@torch.no_grad()
def rank(setting: Setting, images: Tensor, maps: Tensor, targets: Tensor) -> Ranked:
    """Prepare (B, h, w) maps of (B,) targets for a peer."""
    clean = setting.plain(images).softmax(1).gather(1, targets[:, None])[:, 0]
    return Ranked(setting.plain.normalize(images), without_ties(images, maps), targets, clean)


@dataclass
class _GivenMaps:
    """Stands where torchcam expects an extractor, so that making the maps is not in its time."""

    model: nn.Module
    maps: Tensor

    def __call__(self, *_: object) -> list[Tensor]:
        return [self.maps]

    def fuse_cams(self, maps: list[Tensor]) -> Tensor:
        return maps[0]

    def _hooks_off(self) -> AbstractContextManager[None]:
        return nullcontext()
