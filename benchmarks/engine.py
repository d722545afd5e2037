"""What the engine adds to a model's own passes, and how full its batches are.

The networks are untrained, since only their cost matters, and small, so that all else shows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import mean, median
from unittest import mock

import timm
import torch
from torch import Tensor

import lightning_xai as lx
from benchmarks.agreement import maps_agree
from benchmarks.setting import TINY_MODEL, Setting
from benchmarks.table import Row, counted, round_ratios, speed_up, with_range
from benchmarks.timing import Timing, race
from lightning_xai.core.hardware import default_batch_size
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data import Synthetic
from lightning_xai.explainers import GradCAM
from lightning_xai.models.optimize import forward_only

# Each has its timm name, the side of its images, their number, and its explainers.
_NETWORKS = {
    "ResNet-18 at 32": ("resnet18", 32, 256, ["gradcam", "ixg"]),
    "ResNet-18 at 64": ("resnet18", 64, 96, ["gradcam", "ixg"]),
    "ViT-Ti at 64": ("vit_tiny_patch16_224", 64, 64, ["rollout", "ixg"]),
}
_TINY_NETWORKS = {"A tiny ResNet at 32": (TINY_MODEL, 32, 4, ["gradcam"])}


def evaluate_over_its_passes(setting: Setting) -> Iterator[Row]:
    """A whole call of ``lx.evaluate`` with its default metrics, over as many forward passes.

    Those go through the fused model in full batches. Backward passes count as overhead.
    """
    for title, network in (_TINY_NETWORKS if setting.tiny else _NETWORKS).items():
        yield from _evaluation_rows(setting, f"{title} pixels", *network)


def gradcam_after_another_size(setting: Setting) -> Iterator[Row]:
    """One image's Grad-CAM, each time just after an image of another size."""
    sizes = setting.size * 5 // 7, setting.size
    other, image = (setting.photos(1, size) for size in sizes)
    models = [lx.load_classifier(setting.plain, speed=speed) for speed in ("exact", "plain")]
    timings = [Timing(), Timing()]
    for turn in range(1 + setting.rounds(9)):
        for model, timing in list(zip(models, timings, strict=True))[:: -1 if turn % 2 else 1]:
            GradCAM()(model, other)
            timing.seconds.append(timing.call(partial(GradCAM(), model, image)))
    for timing in timings:
        del timing.seconds[0]  # It is the first call, which has a column of its own.
    ours, plain = timings
    difference = maps_agree(ours.output.values, plain.output.values, 1e-3)
    work = f"Grad-CAM, 1 image at {sizes[1]} pixels, after one at {sizes[0]}"
    yield speed_up(work, '`speed="plain"`', ours, plain, 1, difference)


def _evaluation_rows(
    setting: Setting, title: str, name: str, size: int, count: int, explainers: list[str]
) -> Iterator[Row]:
    count, device = setting.count(count, count), setting.device
    data = Synthetic(test_size=count, image_size=size)
    shape = {"img_size": size} if name.startswith("vit") else {}
    network = timm.create_model(name, num_classes=len(data.class_names), **shape)
    model = lx.Classifier(network, class_names=data.class_names, image_size=(size, size)).to(device)
    batch_size = default_batch_size(device, size**2)
    devices = 1 if device.index is None else [device.index]
    options = {"accelerator": device.type, "devices": devices, "progress": False}
    metrics = ["deletion", "insertion", "insertion_minus_deletion"]
    batches: list[int] = []

    def evaluate(images: int | None = None) -> None:
        with _noting_batches(batches):
            lx.evaluate(model, data, explainers, metrics, images, **options)

    def passes(total: int | None = None) -> None:
        images = torch.rand(batch_size, 3, size, size, device=device)
        with frozen_eval(model) as ready:
            forward = forward_only(ready, (size, size), scoring=True)
            for start in range(0, total := total or sum(batches), batch_size):
                forward(images[: total - start])

    warm_ups = {evaluate: partial(evaluate, 2), passes: partial(passes, batch_size)}
    ours, floor = race([evaluate, passes], setting.rounds(2), warm_ups)
    ratios, share = round_ratios(ours, floor), mean(batches) / batch_size
    yield Row(
        f"`lx.evaluate`, {title}, {counted(count)}",
        f"its {sum(batches):,} passes in full batches",
        ours.median,
        floor.median,
        with_range(ratios, ".2f", "×"),
        "≤ 1.2×",
        median(ratios) <= 1.2,
    )
    result = f"{mean(batches):.0f} of {batch_size} images: {share:.0%}"
    yield Row(f"Its mean batch, {title}", result=result, target="≥ 80%", met=share >= 0.8)


@contextmanager
def _noting_batches(sizes: list[int]) -> Iterator[None]:
    """Fill a list with the size of each batch that goes through any classifier."""
    original = lx.Classifier.logits
    sizes.clear()

    def logits(model: lx.Classifier, inputs: Tensor) -> Tensor:
        sizes.append(len(inputs))
        return original(model, inputs)

    with mock.patch.object(lx.Classifier, "logits", logits):
        yield
