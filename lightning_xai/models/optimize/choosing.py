"""Choosing the quickest fused copy that gives a classifier's own logits, or else the classifier."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, fx, nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.freezing import HOOK_TABLES, align_gradient
from lightning_xai.core.hardware import full_float32, has_bfloat16, prefers_channels_last
from lightning_xai.core.paths import attribute_hash, forward_path, runs_own_code
from lightning_xai.core.runner import ModelRunner
from lightning_xai.models.optimize.folding import Folds, find_folds
from lightning_xai.models.optimize.fusing import Fusion
from lightning_xai.models.optimize.post_ops import GraphNetwork, post_op_graph
from lightning_xai.models.tracing.interception import Site

# Of the largest logit. Float32's rounding comes to about a hundredth of this.
_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 0.25


def optimize(model: Classifier, size: Sequence[int], keeping: Site | None = None) -> Classifier:
    """Return a classifier with the same logits and gradients, up to rounding, in less time.

    That is the model itself if its speed is ``plain``, if it is not in float32, if it has hooks or
    TorchScript, or if its fused copy disagrees with it on a trial.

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
    fused, altered = _fused(model, size, bfloat16=False)
    lost = keeping and (keeping.name in altered or keeping.operation in ("batch_norm", "conv2d"))
    return model if lost else fused


def scoring_type(model: Classifier) -> torch.dtype:
    """Return the type in which metrics pass perturbed images through this model."""
    if model.dtype == torch.float64:
        return torch.float64
    halves = model.speed == "fastest" and has_bfloat16(model.device)
    return torch.bfloat16 if halves else torch.float32


def forward_only(
    model: Classifier, size: Sequence[int], scoring: bool = False
) -> Callable[[Tensor], Tensor]:
    """Return the quickest stand-in for ``model.logits``, which gives no gradient.

    Args:
        model: As ``frozen_eval`` yields it. Use the result inside that block.
        size: (H, W) of the inputs.
        scoring: Stand in for ``model`` itself, on images in [0, 1], in :func:`scoring_type`.
    """
    bfloat16 = scoring and scoring_type(model) == torch.bfloat16
    fused, device = _fused(model, size, bfloat16)[0], model.device.type
    if fused is not model and device == "cpu" and not bfloat16:
        fused = ModelRunner.of(model).once((fx, *size), lambda: _as_graph(model, fused, size))
    forward = fused if scoring else fused.logits

    @torch.no_grad()
    def logits(inputs: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16 if bfloat16 else None, bfloat16):
            return forward(inputs).to(inputs.dtype)

    return logits


def _fused(
    model: Classifier, size: Sequence[int], bfloat16: bool
) -> tuple[Classifier, frozenset[str]]:
    """Return the runner's fused copy, and the names of the modules whose output it alters."""
    if model.speed == "plain" or model.dtype != torch.float32 or _is_opaque(model, bfloat16):
        return model, frozenset()
    runner = ModelRunner.of(model)

    def fuse() -> tuple[Classifier, frozenset[str]]:
        # A library's layers are wired in the same way at every size.
        place = tuple(size) if runs_own_code(model.network) else ()
        key = (Fusion, *place, model.device, bfloat16, forward_path(model, size))
        # Converted weights are kept for later callers, whose modes may be others.
        with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False):
            fusion = runner.memoize(key, lambda: _first_to_agree(model, size, bfloat16))
            if fusion is None:
                return model, frozenset()
            return _around(model, fusion.apply(model.network)), fusion.folds.altered

    return runner.once((optimize, *size, bfloat16), fuse)


@torch.no_grad()
def _as_graph(model: Classifier, fused: Classifier, size: Sequence[int]) -> Classifier:
    """Return a fused copy whose convolutions also do the sums and ReLUs after them, if it can."""
    # Tracing runs a forward with stand-ins for tensors, which a user's own code might keep.
    if runs_own_code(model.network):
        return fused

    def trace() -> fx.Graph | None:
        images = torch.rand(2, model.channels, *size, generator=torch.Generator().manual_seed(0))
        try:
            if (graph := post_op_graph(fused.network)) is None:
                return None
            found = _around(model, GraphNetwork(fused.network, graph))(images)
        except Exception:  # Many networks branch on a shape, which a graph cannot follow.
            return None
        expected = fused(images)
        return (
            graph if (found - expected).abs().max() <= _TOLERANCE * expected.abs().max() else None
        )

    graph = ModelRunner.of(model).memoize((fx, *size, forward_path(model, size)), trace)
    return fused if graph is None else _around(model, GraphNetwork(fused.network, graph))


def _around(model: Classifier, network: nn.Module) -> Classifier:
    """Return the same classifier, with the same runner, around another network."""
    other = copy.copy(model)
    other._modules = model._modules | {"network": network}
    other.runner = model.runner
    return other


def _is_opaque(model: Classifier, bfloat16: bool) -> bool:
    """Return whether a fused copy would gain nothing, or would hide something from its owner."""
    modules = list(model.modules())
    if not bfloat16 and sum(isinstance(module, nn.Conv2d) for module in modules) < 2:
        return True
    everywhere = vars(torch.nn.modules.module)
    return any(everywhere[f"_global{hooks}"] for hooks in HOOK_TABLES) or any(
        isinstance(module, torch.jit.ScriptModule)
        or module.training
        or "forward" in vars(module)
        or module._compiled_call_impl is not None
        or any(
            hook is not align_gradient
            for kind in HOOK_TABLES
            for hook in getattr(module, kind).values()
        )
        for module in modules
    )


@torch.no_grad()
@full_float32()
def _first_to_agree(model: Classifier, size: Sequence[int], bfloat16: bool) -> Fusion | None:
    images = torch.rand(2, model.channels, *size, generator=torch.Generator().manual_seed(0))
    before = attribute_hash(model.network)
    try:
        # One image may take another path, and some reshapes fail only for several.
        pair = model.normalize(images.to(model.device))
        (folds, output), (others, single) = (find_folds(model.network, x) for x in (pair, pair[:1]))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The real pass will fail too, if the fault is not the trial's.
        return None
    # A network that counts its calls would not see those of a fused copy.
    if folds != others or attribute_hash(model.network) != before:
        return None
    cases = [(pair, model.as_logits(output, 2)), (pair[:1], model.as_logits(single, 1))]
    fusions = _fusions(model.device, folds, bfloat16)
    return next((fusion for fusion in fusions if _agrees(model, fusion, cases)), None)


def _fusions(device: torch.device, folds: Folds, bfloat16: bool) -> Iterator[Fusion]:
    """Yield the ways of fusing that suit a device, quickest first."""
    if prefers_channels_last(device):
        if device.type == "cpu" and not bfloat16:
            yield Fusion(folds, channels_last=True, packed=True)
        yield Fusion(folds, channels_last=True, bfloat16=bfloat16)
    yield Fusion(folds, channels_last=False, bfloat16=bfloat16)


def _agrees(model: Classifier, fusion: Fusion, cases: list[tuple[Tensor, Tensor]]) -> bool:
    """Return whether the fused copy, by its own modules alone, gives these inputs these logits."""
    device, bfloat16 = model.device.type, fusion.bfloat16
    tolerance = _BFLOAT16_TOLERANCE if bfloat16 else _TOLERANCE
    # A plain list of layers, or a stored method, still leads to the network's own.
    originals: list[object] = []
    try:
        fused = fusion.apply(model.network)
        with ExitStack() as stack:
            for module in model.network.modules():
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, _: originals.append(m))
                )
            stack.enter_context(
                torch.autocast(device, torch.bfloat16 if bfloat16 else None, bfloat16)
            )
            for inputs, expected in cases:
                error = (model.as_logits(fused(inputs.clone()), len(inputs)) - expected).abs().max()
                if originals or not error <= tolerance * expected.abs().max():
                    return False
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A network may do anything with its layers, such as view their output.
        return False
    return True
