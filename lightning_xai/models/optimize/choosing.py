"""Deciding whether a classifier can have a twin."""

import copy
from collections.abc import Hashable, Sequence

import torch
from torch import nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.runner import align_gradient
from lightning_xai.core.sharing import shared_on
from lightning_xai.models.optimize.trial import tried_design
from lightning_xai.models.optimize.twins import twin_of
from lightning_xai.models.tracing.interception import Site

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def optimize(model: Classifier, size: Sequence[int], keeping: Site | None = None) -> Classifier:
    """Return a classifier with the same logits and gradients, up to rounding, in less time.

    That is the model itself if its speed is ``plain``, if it is not in float32, if it has hooks or
    TorchScript, or if its twin disagrees with it on a trial.

    Args:
        model: As ``frozen_eval`` yields it. Use the result inside that block.
        size: (H, W) of the images.
        keeping: A tensor inside the network that must stay as it is too.

    Example:
        >>> layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 6), nn.Flatten()
        >>> model = Classifier(nn.Sequential(*layers)).eval()
        >>> optimize(model, (8, 8)).network[1]
        Identity()
    """
    return twin_or_self(model, size, False, keeping)


def twin_or_self(
    model: Classifier, size: Sequence[int], halved: bool, keeping: Site | None = None
) -> Classifier:
    """As :func:`optimize`. A ``halved`` copy has its weights in bfloat16, for autocast."""
    if model.speed == "plain" or model.dtype != torch.float32 or _is_opaque(model, halved):
        return model
    # A table that is filled afterwards, so that no method is billed for the set-up.
    twins: dict[Hashable, tuple[Classifier, frozenset[str]]] = shared_on(model, optimize, [], dict)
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
        if (design := tried_design(model, size, halved)) is None:
            return model, frozenset()
        twin = copy.copy(model)
        twin._modules = model._modules | {"network": twin_of(model.network, design)}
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
        or any(
            hook is not align_gradient for kind in _HOOKS for hook in getattr(module, kind).values()
        )
        for module in modules
    )
