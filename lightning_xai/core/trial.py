"""The one trial of a network's behaviour, after which it is read rightly or has been refused."""

import random
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core.checks import (
    FAILURES,
    explain_failure,
    first_line,
    quantised,
)
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.dataflow import STEPS, Dataflow, Origin, alternating
from lightning_xai.core.errors import InputError, UnsupportedModelError
from lightning_xai.core.logits import Activation, FinalActivation
from lightning_xai.core.outputs import (
    are_log_probabilities,
    log_probabilities,
    refuse_probabilities,
    without_log_softmax,
)

# A layer that is dropped one time in ten goes unseen in so many passes one time in a thousand.
_REPEATS = 64


@dataclass(frozen=True)
class Behaviour:
    """How to read a network that has passed its trial.

    Attributes:
        log_softmax: Whether it ends in a log-softmax, which is to be skipped.
        full_gradient: Whether the gradient at the image accounts for the whole prediction.
        cut_layers: The modules whose output gets only a part of its gradient.
        outputs: How many numbers it gives for an image.
        classes: How many logits a classifier makes of those.
        activation: The final sigmoid or softmax, which is to be taken off.
    """

    log_softmax: bool = False
    full_gradient: bool = True
    cut_layers: frozenset[str] = frozenset()
    outputs: int = 0
    classes: int = 0
    activation: Activation | None = None


def behaviour_of(model: Classifier, size: Sequence[int], original: Classifier) -> Behaviour:
    """Return how to read a network, from a trial that is repeated only when the network changes.

    A sound network sees four synthetic images in three passes.

    Args:
        model: In eval mode and frozen, with gradients on.
        size: The (H, W) at which to try it.
        original: The classifier that keeps the answer. The model may be a copy of it.

    Raises:
        InputError: If it cannot take these images, is random, mixes the images of a batch, or
            hides its logits.
    """

    def verdicts() -> dict[Hashable, Behaviour]:
        with _random_state_kept(model.device), torch.jit.optimized_execution(False):
            return {stamp: _Trial(model, size).run()}

    stamp = _stamp(original.network), model.task
    known = original.facts.memoize(Behaviour, verdicts)
    if stamp not in known:
        known.clear()
        known |= verdicts()
    return known[stamp]


def _stamp(network: nn.Module) -> Hashable:
    """Training can wake a branch that a trial found idle, and a hook can change any output."""
    versions = sum(p._version for p in network.parameters() if not p.is_inference())
    hooks = (hook for module in network.modules() for hook in module._forward_hooks.values())
    codes: list[Any] = [getattr(hook, "__code__", type(hook)) for hook in hooks]
    return versions, *codes


class _Trial:
    """A dim image and a bright one, each alone and both together."""

    def __init__(self, model: Classifier, size: Sequence[int]) -> None:
        self.model, self.network = model, model.network
        coarse, fine = (
            torch.rand(
                2,
                model.channels,
                *grid,
                generator=torch.Generator().manual_seed(seed),
                device="cpu",
            )
            for seed, grid in enumerate([(4, 4), size])
        )
        images = (2 * F.interpolate(coarse, tuple(size), mode="bilinear") + fine) / 3
        images = torch.stack([0.1 + 0.5 * images[0], (2 * images[1] - 0.3).clamp(0, 1)])
        self.pair = model.normalize(images.to(model.device, model.dtype))
        self.dim, self.bright = self.pair.split(1)
        self.differentiable = True
        self.final = FinalActivation()
        self.activation: Activation | None = None

    def run(self) -> Behaviour:
        buffers = [(buffer, buffer.clone()) for buffer in self.network.buffers()]
        try:
            with ExitStack() as hooks:
                return self._behaviour(hooks)
        except BaseException:
            # A norm that ignores eval mode has taken these images into its statistics.
            for buffer, before in buffers:
                if buffer.shape == before.shape:
                    buffer.data.copy_(before)
            raise

    def _behaviour(self, hooks: ExitStack) -> Behaviour:
        states, classifies = _random_states(self.model.device), self.model.task != "regression"
        if classifies:
            hooks.enter_context(self.final.taken_off(self.network))
        bright, self.first = self._first_pass()
        if (activation := self.activation) and not self._is_taken_off():
            activation = None
            hooks.close()
            bright, self.first = self._first_pass()
        elif not activation:
            hooks.close()
        layers: dict[str, int] = {}
        dim, flow = self._followed(self.dim, self.first, layers)
        origin = flow.origin(dim) or Origin()
        outputs = torch.cat([dim, bright]).detach()
        self.masked = _masked(outputs)
        self._require_steady(outputs, drew=states != _random_states(self.model.device))
        log_softmax = False
        if classifies:
            refuse_probabilities(outputs, origin, flow, partial(self._pushed, origin))
            are_logarithms = are_log_probabilities(outputs, origin)
            log_softmax = are_logarithms and self._can_skip(dim, origin, flow)
        width, classes = outputs.shape[1], self.model.as_logits(outputs).shape[1]
        found = partial(
            Behaviour, log_softmax, outputs=width, classes=classes, activation=activation
        )
        if not dim.requires_grad:
            return found(full_gradient=False)
        if origin.cut and self._cut_matters(outputs):
            cut = frozenset(name for name, cuts in layers.items() if cuts < flow.cuts)
            return found(full_gradient=False, cut_layers=cut)
        if flow.operations & STEPS and self._gap(*outputs) and self._is_flat():
            return found(full_gradient=False)
        return found()

    def _first_pass(self) -> tuple[Tensor, Dataflow]:
        try:
            try:
                output, flow = self._followed(self.bright)
            except RuntimeError as error:
                if "requires grad" not in str(error):
                    raise
                # NumPy takes no tensor that has a gradient.
                self.differentiable = False
                output, flow = self._followed(self.bright)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            explain_failure(self.model, self.pair, error)
            raise
        if "quantized" in flow.operations:
            raise quantised()
        return output.detach(), flow

    def _is_taken_off(self) -> bool:
        """Inside TorchScript, an activation is in sight only while its data flow is followed."""
        with torch.no_grad():
            output = self.model.select_logits(self.network(self.bright.clone()), 1)
        return self.final.after(output) is not None

    def _plain(self, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model.output_rows(self.network(inputs.clone()), len(inputs))

    def _followed(
        self,
        inputs: Tensor,
        earlier: Dataflow | None = None,
        layers: dict[str, int] | None = None,
        **changes: Any,
    ) -> tuple[Tensor, Dataflow]:
        """Return an image's output and its flow. ``layers`` gets the cuts before each module."""
        inputs = inputs.clone().requires_grad_(self.differentiable).clone()
        flow = Dataflow(inputs, earlier, **changes)
        with ExitStack() as stack:
            if layers is not None:
                for name, module in self.network.named_modules():
                    hook = partial(_note_cuts, layers, name, flow)
                    stack.enter_context(nn.Module.register_forward_hook(module, hook))
            with flow:
                output = self.network(inputs)
        output = self.model.select_logits(output, 1)
        self.activation = self.final.after(output)
        self.model.as_logits(output, 1)
        return self.model.output_rows(output, 1), flow

    def _pushed(self, origin: Origin, push: float) -> Tensor:
        inputs = self.dim + push * alternating(self.dim) if 0 in origin.layers else self.dim
        return self._followed(inputs, pushes=dict.fromkeys(origin.layers, push))[0].detach()

    def _require_steady(self, alone: Tensor, drew: bool) -> None:
        """Refuse a network whose output for an image depends on chance or on its batch."""
        together = self._together(self.pair)
        gap = self._gap
        scale, spread = gap(alone, 0), gap(*alone)
        rounding = 16 * torch.finfo(torch.float32).eps * scale
        limit = rounding + 1e-3 * spread
        if not drew and gap(together, alone) <= limit:
            return
        once = self._plain(self.dim)
        chance = min(limit, 1e-5 * scale) if drew else limit
        if any(gap(self._plain(self.dim), once) > chance for _ in range(_REPEATS if drew else 1)):
            raise UnsupportedModelError(
                "The network gives different outputs for the same image, even in eval mode, so "
                "its maps would be partly noise. Make forward deterministic: F.dropout, for one, "
                "needs training=self.training."
            )
        # Batches of one size are rounded alike. Other sizes use other kernels.
        twice = self._together(torch.cat([self.dim, self.dim]))
        if gap(together[0], twice[0]) > limit or gap(together, alone) > 0.01 * (scale + spread):
            raise UnsupportedModelError(
                "The network's output for an image depends on the other images in its batch, so "
                "no map would belong to one image. Look for a BatchNorm without running "
                "statistics or kept in training mode, and for a mean(), std(), max() or attention "
                "that includes the batch's axis. Compute these for each image alone."
            )

    def _together(self, pair: Tensor) -> Tensor:
        try:
            return self._plain(pair)
        except (InputError, torch.OutOfMemoryError):
            raise
        except FAILURES as error:
            raise UnsupportedModelError(
                "The network takes one image but not a batch of two. Let forward keep the batch's "
                f"axis, as x.flatten(1) does. It says: {first_line(error)}"
            ) from error

    def _can_skip(self, output: Tensor, origin: Origin, flow: Dataflow) -> bool:
        """Return whether the log-softmax can be left out. Refuse one that hides the logits."""
        with without_log_softmax(self.network):
            logits, skipped = self._followed(self.dim)
        remains = are_log_probabilities(logits.detach(), skipped.origin(logits) or Origin())
        if not remains and self._gap(logits.softmax(1), output.softmax(1)) < 1e-4:
            return True
        # The mean of several members' probabilities has no logits but its logarithm.
        if [flow.widths[layer] for layer in origin.layers] == [output.numel()]:
            raise log_probabilities()
        return False

    def _cut_matters(self, outputs: Tensor) -> bool:
        """A detached maximum that only steadies a softmax, for one, changes nothing."""
        shaken = self._followed(self.dim, self.first, shake=0.1)[0]
        scale, spread = self._gap(outputs, 0), self._gap(*outputs)
        limit = 16 * torch.finfo(torch.float32).eps * scale + 1e-4 * spread
        return self._gap(shaken[0], outputs[0]) > limit

    def _is_flat(self) -> bool:
        """Return whether both images' gradients are all zero, as after ``round()``."""
        inputs = self.pair.clone().requires_grad_()
        output = self.model.output_rows(self.network(inputs.clone()), len(inputs))
        (gradient,) = torch.autograd.grad(output, inputs, alternating(output), allow_unused=True)
        return gradient is None or not gradient.any()

    def _gap(self, first: Tensor, second: Tensor | float) -> float:
        """Return the largest finite difference in a class that is not masked."""
        gaps = (first - second).detach().abs().nan_to_num(0, 0, 0)
        return float(gaps.masked_fill(self.masked, 0).max())


def _note_cuts(layers: dict[str, int], name: str, flow: Dataflow, *_: Any) -> None:
    layers[name] = flow.cuts


def _masked(outputs: Tensor) -> Tensor:
    """Find the classes that are switched off, as by −1e9, whose rounding would hide any fault."""
    return (outputs < -100 * outputs.amax(1).abs().max().clamp(min=10)).all(0)


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _random_states(device: torch.device) -> list[object]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    numpy: Any = np.random.get_state()
    return [random.getstate(), numpy[1].tobytes(), numpy[2], *(s.tolist() for s in states)]
