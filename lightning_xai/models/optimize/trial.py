"""Trying twins on noise, to find the quickest design that stands in for a network."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.paths import attribute_hash, forward_path
from lightning_xai.core.precision import full_float32
from lightning_xai.core.remembering import remembered
from lightning_xai.core.speed import prefers_channels_last
from lightning_xai.models.optimize.folding import Folds, find_folds
from lightning_xai.models.optimize.twins import Design, twin_of

# Of the largest logit. Float32's rounding comes to about a hundredth of this.
_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 0.25


def tried_design(model: Classifier, size: Sequence[int], halved: bool) -> Design | None:
    """Return the design for this size, device and path, or ``None`` if no twin is right."""
    key = (Design, *size, model.device, halved, forward_path(model, size))
    return remembered(model.network, key, lambda: _first_to_agree(model, size, halved))


@torch.no_grad()
@full_float32()
def _first_to_agree(model: Classifier, size: Sequence[int], halved: bool) -> Design | None:
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    before = attribute_hash(model.network)
    try:
        # One image may take another path, and some reshapes fail only for several.
        pair = model.normalize(images.to(model.device))
        (folds, output), (others, single) = (find_folds(model.network, x) for x in (pair, pair[:1]))
    except Exception:  # The real pass will fail too, if the fault is not the trial's.
        return None
    # A network that counts its calls would not see those of a twin.
    if folds != others or attribute_hash(model.network) != before:
        return None
    cases = [(pair, model.as_logits(output, 2)), (pair[:1], model.as_logits(single, 1))]
    designs = (replace(design, bfloat16=halved) for design in _designs(model, folds))
    return next((design for design in designs if _agrees(model, design, cases)), None)


def _designs(model: Classifier, folds: Folds) -> Iterator[Design]:
    """Yield the designs that suit the device, quickest first."""
    if prefers_channels_last(model.device):
        if model.device.type == "cpu":
            yield Design(folds, channels_last=True, packed=True)
        yield Design(folds, channels_last=True)
    yield Design(folds, channels_last=False)


def _agrees(model: Classifier, design: Design, cases: list[tuple[Tensor, Tensor]]) -> bool:
    """Return whether the twin gives these logits for these inputs, by its own modules alone."""
    device, halved = model.device.type, design.bfloat16
    tolerance = _BFLOAT16_TOLERANCE if halved else _TOLERANCE
    # A plain list of layers, or a stored method, still leads to the network's own.
    originals: list[object] = []
    try:
        twin = twin_of(model.network, design)
        with ExitStack() as stack:
            for module in model.network.modules():
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, _: originals.append(m))
                )
            stack.enter_context(torch.autocast(device, torch.bfloat16 if halved else None, halved))
            for inputs, expected in cases:
                error = (model.as_logits(twin(inputs.clone()), len(inputs)) - expected).abs().max()
                if originals or not error <= tolerance * expected.abs().max():
                    return False
    except Exception:  # A network may do anything with its layers, such as view their output.
        return False
    return True
