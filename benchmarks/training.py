"""Training steps, beside the plain ways of doing the same."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Trainer
from torch import Tensor, nn

from benchmarks.agreement import DisagreementError, agree, maps_agree
from benchmarks.setting import Setting
from benchmarks.table import Row, counted, speed_up, without_bfloat16
from benchmarks.timing import race
from lightning_xai import Batch
from lightning_xai.core.hardware import has_bfloat16
from lightning_xai.core.runner import ModelRunner
from lightning_xai.explainers import GradCAM
from lightning_xai.methods import AHA, IA, Method
from lightning_xai.methods.aha.sorting import gumbel_noise, sinkhorn
from lightning_xai.methods.importance.networks import EmbeddingNetwork
from lightning_xai.methods.importance.residual import Conv3x3, Trunk
from lightning_xai.methods.optimizers import Muon, muon_groups

CONFIGS = Path(__file__).parents[1] / "configs"
_ROUNDS = 30
_AUTHORS_PASSES = 64
_PETS_CLASSES = 37


def sinkhorn_sort(setting: Setting) -> Iterator[Row]:
    """AHA's soft sort and its gradient, on a kernel like those of its training."""
    count, cells = setting.count(2), 49 if setting.tiny else 784
    scores, anchors = torch.randn(count, 1, cells), torch.linspace(1, 0, cells)[:, None]
    kernel = (gumbel_noise(torch.rand(count, cells, cells)) - (scores - anchors) ** 2) / 0.6
    kernel, weights = kernel.to(setting.device), torch.randn_like(kernel).to(setting.device)

    def differentiate(normalise: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, Tensor]:
        logs = kernel.detach().requires_grad_()
        permutation = normalise(logs, _ROUNDS)
        return permutation.detach(), torch.autograd.grad(permutation, logs, weights)[0]

    ours, theirs = race(
        [partial(differentiate, form) for form in (sinkhorn, _log_domain)], setting.rounds(5)
    )
    pairs = zip(ours.output, theirs.output, strict=True)
    difference = max(maps_agree(*pair, 1e-3) for pair in pairs)
    work = f"Sinkhorn, {cells} cells, {_ROUNDS} rounds, forward and backward, {counted(count)}"
    yield speed_up(work, "the log-domain form", ours, theirs, 8, difference)


def aha_step(setting: Setting) -> Iterator[Row]:
    """A step at the defaults, and one at as many even fractions as give the authors' passes.

    Only the passes differ: the slower form too has our sort, our decoder and our classifier.
    """
    images = setting.photos(setting.count(1))
    batch = _batch(images, setting.top_classes(images)[:, 0])
    options = {"width": 8, "grid_sizes": (4, 8)} if setting.tiny else {}
    module = AHA(setting.plain, **options).to(setting.device)
    # Each curve leaves out its two ends.
    points = _AUTHORS_PASSES // 2 + 2
    authors = AHA(setting.plain, points=points, stratified=False, **options).to(setting.device)
    authors.load_state_dict(module.state_dict())
    difference = _same_objective(module, authors, images)
    ours, theirs = race(
        [_stepper(one, torch.optim.AdamW(one.parameters()), batch) for one in (module, authors)],
        setting.rounds(2),
    )
    work = f"One AHA step, {2 * module.curves.points} passes an image, {counted(len(images))}"
    yield speed_up(work, f"the authors' {_AUTHORS_PASSES} passes", ours, theirs, 4, difference)


def ia_steps(setting: Setting) -> Iterator[Row]:
    """Whole steps of ``cpu/pets_ia.yaml`` on one batch, in float32 and then in bfloat16."""
    yield _ia_row(setting, bfloat16=False)
    yield (
        _ia_row(setting, True) if has_bfloat16(setting.device) else without_bfloat16("IA training")
    )


class DefaultLayout(EmbeddingNetwork):
    """A copy of IA's network in which every feature map is in torch's default layout, NCHW.

    Its layers are torch's own, run one by one, without our short cuts for small maps and stems.
    """

    def __init__(self, network: EmbeddingNetwork) -> None:
        parts = network.importance_net, network.component_net, network.context_net
        super().__init__(*copy.deepcopy(parts))
        for module in self.modules():
            if isinstance(module, Conv3x3):
                module.__class__ = nn.Conv2d
            elif isinstance(module, Trunk):
                module.__class__ = nn.Sequential
        self.to(memory_format=torch.contiguous_format)

    def importance(self, inputs: Tensor) -> Tensor:
        """Return the (B, h, w) importance."""
        return self.importance_net(inputs.contiguous())

    def components(self, inputs: Tensor) -> Tensor:
        """Return the (B, h, w, k) embeddings."""
        net, size = self.component_net, self.component_net.patch_size
        patches = inputs.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        features = net.trunk(patches.flatten(0, 2).contiguous())
        return net.head(features.mean((2, 3))).unflatten(0, patches.shape[:3])


def quiet_trainer(setting: Setting, **options: Any) -> Trainer:
    """Return a trainer on the chosen device that prints and saves nothing."""
    return Trainer(
        accelerator=setting.device.type,
        devices=1 if setting.device.type == "cpu" else [setting.device.index or 0],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        inference_mode=False,
        **options,
    )


def _log_domain(logs: Tensor, rounds: int) -> Tensor:
    for _ in range(rounds):
        logs = logs - logs.logsumexp(2, keepdim=True)
        logs = logs - logs.logsumexp(1, keepdim=True)
    return logs.exp()


@torch.no_grad()
def _same_objective(module: AHA, authors: AHA, images: Tensor) -> float:
    """Compare insertion less deletion on a Grad-CAM map, with many of our random fractions.

    A step's few fractions estimate the same area, but too noisily to check.
    """
    images = images[:1]
    attribution = GradCAM()(module.model, images)
    maps = nn.functional.interpolate(attribution.values, images.shape[2:], mode="bilinear")[:, 0]
    maps = 10 * (maps - maps.mean()) / maps.std()
    objectives = []
    for curves in (replace(module.curves, points=_AUTHORS_PASSES // 2), authors.curves):
        generator = torch.Generator().manual_seed(0)
        with ModelRunner(module.model) as runner:
            deletion, insertion = replace(curves, noise=0.0)(
                module.model, images, maps, attribution.targets, generator=generator
            )
        if runner.passes != _AUTHORS_PASSES:
            raise DisagreementError(
                f"the curves take {runner.passes} passes, not {_AUTHORS_PASSES}"
            )
        objectives.append(insertion - deletion)
    return agree(*objectives, 0.02)


def _ia_row(setting: Setting, bfloat16: bool) -> Row:
    config = yaml.safe_load((CONFIGS / "cpu/pets_ia.yaml").read_text(encoding="utf-8"))
    options, data = config["model"]["init_args"], config["data"]["init_args"]
    size, steps = (64, 2) if setting.tiny else (data["image_size"], 4)
    images = setting.photos(setting.count(data["batch_size"], tiny=8), size)
    batch = _batch(images, torch.arange(len(images), device=setting.device) % _PETS_CLASSES)
    module = IA(**options, num_classes=_PETS_CLASSES, image_size=size).to(setting.device)
    plain = copy.deepcopy(module)
    plain.model.network = DefaultLayout(module.network)

    _same_gradients(module, plain, batch)

    def stepper(one: IA, bfloat16: bool) -> Callable[[], Tensor]:
        # A rate from the warm-up: at the peak, rounding would soon part the two runs' losses.
        rates = {"lr": options["lr"] / 10, "weight_decay": options["weight_decay"]}
        return _stepper(one, Muon(muon_groups(one.parameters()), **rates), batch, steps, bfloat16)

    ours, theirs = race([stepper(module, bfloat16), stepper(plain, False)], setting.rounds(3))
    difference = agree(ours.output, theirs.output, 0.05 if bfloat16 else 0.01)
    manner = ", bfloat16" * bfloat16
    work = f"IA training, {steps} steps of {counted(len(images))} at {size} pixels{manner}"
    row = speed_up(work, "eager float32, default layout", ours, theirs, 2, difference)
    fast, slow = (steps * len(images) / timing.median for timing in (ours, theirs))
    return replace(row, result=f"{row.result}; {fast:.0f} against {slow:.0f} images a second")


def _same_gradients(module: IA, plain: IA, batch: Batch) -> None:
    """Compare each weight's gradient, since a few steps' losses would hide a wrong one."""
    ours, theirs = (
        torch.autograd.grad(one.train().training_step(batch, 0), list(one.parameters()))
        for one in (module, plain)
    )
    for found, expected in zip(ours, theirs, strict=True):
        # A bias before a norm has a gradient of 0, up to rounding.
        agree(found, expected, 0.05 * float(expected.abs().max()) + 1e-5)


def _batch(images: Tensor, labels: Tensor) -> Batch:
    return Batch(images, labels, tuple(map(str, range(len(images)))))


def _stepper(
    module: Method,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    steps: int = 1,
    bfloat16: bool = False,
) -> Callable[[], Tensor]:
    """Return a call that trains and gives its losses. Rivals draw the same grids and references."""
    seeds = itertools.count()
    module.train()

    def step() -> Tensor:
        torch.manual_seed(next(seeds))
        optimizer.zero_grad()
        with torch.autocast(batch.images.device.type, torch.bfloat16, enabled=bfloat16):
            loss = module.training_step(batch, 0)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda: torch.stack([step() for _ in range(steps)])
