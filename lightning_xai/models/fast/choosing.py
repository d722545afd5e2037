"""Deciding whether a classifier can have a twin, and of what design."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.remembering import remembered
from lightning_xai.core.sharing import shared_on
from lightning_xai.core.speed import prefers_channels_last
from lightning_xai.models.fast.folding import find_folds
from lightning_xai.models.fast.twins import Design, twin_of
from lightning_xai.models.interception import Site

# Of the largest logit. Rounding comes to about a hundredth of this.
_TOLERANCE = 1e-4
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def quick(model: Classifier, size: Sequence[int], keeping: Site | None = None) -> Classifier:
    """Return a classifier with the same logits and gradients, up to rounding, in less time.

    That is the model itself if its speed is ``plain``, if it is not in float32, if it has hooks or
    TorchScript, or if its twin disagrees with it on a trial.

    Args:
        model: As ``borrowed`` yields it. Use the result inside that block.
        size: (H, W) of the images.
        keeping: A tensor inside the network that must stay as it is too.

    Example:
        >>> layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 6), nn.Flatten()
        >>> model = Classifier(nn.Sequential(*layers)).eval()
        >>> quick(model, (8, 8)).network[1]
        Identity()
    """
    return twin_or_self(model, size, False, keeping)


def twin_or_self(
    model: Classifier, size: Sequence[int], halved: bool, keeping: Site | None = None
) -> Classifier:
    """As :func:`quick`. A ``halved`` twin has its weights in bfloat16, for use under autocast."""
    if model.speed == "plain" or model.dtype != torch.float32 or _is_opaque(model, halved):
        return model
    # A table that is filled afterwards, so that no method is billed for the set-up.
    twins: dict[Hashable, tuple[Classifier, frozenset[str]]] = shared_on(model, quick, [], dict)
    if (key := (*size, halved)) not in twins:
        twins[key] = _built(model, size, halved)
    twin, altered = twins[key]
    lost = keeping and (keeping.name in altered or keeping.operation in ("batch_norm", "conv2d"))
    return model if lost else twin


def _built(
    model: Classifier, size: Sequence[int], halved: bool
) -> tuple[Classifier, frozenset[str]]:
    """Return the twin, and the names of the modules whose output it alters."""
    # Converted weights are kept for later callers, whose modes may be others.
    with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False):
        key = (Design, *size, model.device)
        if (design := remembered(model.network, key, lambda: _tried(model, size))) is None:
            return model, frozenset()
        twin = copy.copy(model)
        twin._modules = {"network": twin_of(model.network, replace(design, bfloat16=halved))}
    return twin, design.folds.altered


def _is_opaque(model: Classifier, halved: bool) -> bool:
    """Return whether a twin would have nothing to gain, or would hide something from its owner."""
    modules = list(model.modules())
    if not halved and sum(isinstance(module, nn.Conv2d) for module in modules) < 2:
        return True
    everywhere = vars(torch.nn.modules.module)
    return any(everywhere[f"_global{hooks}"] for hooks in _HOOKS) or any(
        isinstance(module, torch.jit.ScriptModule)
        or module.training
        or "forward" in vars(module)
        or module._compiled_call_impl is not None
        or any(getattr(module, hooks) for hooks in _HOOKS)
        for module in modules
    )


@torch.no_grad()
def _tried(model: Classifier, size: Sequence[int]) -> Design | None:
    """Return the quickest design whose twin gives the network's logits on two images of noise."""
    # Some reshapes fail in channels-last memory only for more than one image.
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    inputs = model.normalize(images.to(model.device))
    try:
        folds, output = find_folds(model.network, inputs)
    except Exception:  # The real pass will fail too, if the fault is not the trial's.
        return None
    expected = model.as_logits(output)
    designs = [Design(folds, channels_last=False)]
    if prefers_channels_last(model.device):
        designs.append(Design(folds, channels_last=True))
        if model.device.type == "cpu":
            designs.append(Design(folds, channels_last=True, packed=True))
    for design in reversed(designs):
        try:
            found = model.as_logits(twin_of(model.network, design)(inputs.clone()))
        except Exception:  # A network may do anything with its layers, such as view their output.
            continue
        if (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            return design
    return None
