"""Copies of a network that are re-initialised stage by stage, from the output to the input."""

import inspect
import itertools
from collections.abc import Hashable, Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError
from lightning_xai.core.freezing import copied
from lightning_xai.core.paths import forward_path
from lightning_xai.core.runner import ModelRunner

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Constant scales under this switch a branch off: last norms start at 0, LayerScale near 1e-5.
_FAINT = 1e-3


def cascade(model: Classifier, image: Tensor, seed: int) -> list[Classifier]:
    """Return a model for each stage: the first has a new head, and the last nothing of the old.

    The copies share their tensors with the model and with one set of new weights, so they take the
    memory of one network and follow it as it trains. They are kept with the classifier's facts.

    Args:
        model: As ``frozen_eval`` yields it. Use the copies inside that block.
        image: (1, 3, H, W) in [0, 1], which shows in what order the layers run.
        seed: Fixes the new weights.
    """
    network, runner = model.network, ModelRunner.of(model)
    tensors = _tensors(network)
    path = forward_path(model, image.shape[2:])
    key = (seed, path, *((id(t), t.device, t.dtype) for t in tensors.values()))
    latest: dict[Hashable, list[Classifier]] = runner.memoize(cascade, dict)
    if key not in latest:
        latest.clear()
        order = stages(network, model.normalize(image))
        fresh = reinitialised(network, seed)
        in_use = {id(tensor): tensor for tensor in tensors.values()}
        copies = []
        for names in reversed(order):
            in_use |= {id(tensors[name]): fresh[name] for name in names}
            copies.append(Classifier(copied(network, in_use)))
        latest[key] = copies
    return [_around(model, stage) for stage in latest[key]]


def stages(network: nn.Module, inputs: Tensor) -> list[list[str]]:
    """Return the names of each stage's parameters and buffers, from the input to the output.

    A stage is a block, or a layer that is in no block. Norms and other parts without a weight
    matrix join the stage before them, and a ViT's tokens and positions join its patch embedding.
    """
    if not list(network.parameters()):
        raise UnsupportedModelError(
            "The network has no parameters, so there is nothing to randomise. Leave this test out."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        raise UnsupportedModelError(
            "The network holds TorchScript, whose layers cannot be re-initialised one by one. "
            "Give the module that it was made from."
        )
    units = list(_units(network, len(list(network.parameters()))))
    groups: list[list[Tensor]] = [[]]
    for unit in _in_running_order(network, inputs, units):
        if groups[-1] and any(weight.ndim > 1 for weight in unit.parameters()):
            groups.append([])
        groups[-1] += _tensors(unit).values()
    stage_of = {id(tensor): index for index, group in enumerate(groups) for tensor in group}
    # Whatever else a module holds, idle layers included, goes with the first of its stages.
    for module in reversed(list(network.modules())):
        held = [id(tensor) for tensor in _tensors(module).values()]
        known = [stage_of[each] for each in held if each in stage_of]
        if known or module is network:
            stage_of = dict.fromkeys(held, min(known, default=0)) | stage_of
    names = _tensors(network).items()
    found = [[name for name, t in names if stage_of[id(t)] == i] for i in range(len(groups))]
    return [group for group in found if group]


def reinitialised(network: nn.Module, seed: int) -> dict[str, Tensor]:
    """Return new parameters and buffers by name, which are the same on any device.

    Each layer resets itself, and timm's architectures then apply their own scheme. A scale that
    would switch its branch off becomes 1. Any other weight that is left out, or left at 0, is
    drawn from a normal distribution of deviation 0.02.
    """
    blank = copied(network).cpu().requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for parameter in blank.parameters():
            parameter.fill_(torch.nan)
        for module in reversed(list(blank.modules())):
            _reset(module)
        for name, parameter in blank.named_parameters():
            low, high = parameter.aminmax()
            off = low == high and high.abs() < _FAINT and "bias" not in name.rpartition(".")[2]
            if off and parameter.ndim == 1:
                parameter.fill_(1)
            elif off or high.isnan():
                parameter.normal_(0, 0.02)
    fresh = _tensors(blank)
    for name, tensor in _tensors(network).items():
        fresh[name].data = fresh[name].data.to(tensor.device)
    return fresh


def _reset(module: nn.Module) -> None:
    names = ["reset_parameters", "_reset_parameters"]
    # Elsewhere a method of this name may load pretrained weights.
    if type(module).__module__.startswith("timm."):
        names.append("init_weights")
    for method in filter(callable, (getattr(module, name, None) for name in names)):
        try:
            inspect.signature(method).bind()
        except TypeError:
            continue
        method()


def _units(module: nn.Module, total: int) -> Iterator[nn.Module]:
    """Yield the blocks, and the layers outside them, of a network with ``total`` parameters."""
    parts = _parts(module)
    wraps_all = len(list(module.parameters())) == total
    holds_blocks = any(
        isinstance(inner, _CONTAINERS) and any(map(_parts, _parts(inner)))
        for inner in module.modules()
    )
    if parts and (wraps_all or holds_blocks or isinstance(module, _CONTAINERS)):
        for part in parts:
            yield from _units(part, total)
    else:
        yield module


def _parts(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.parameters(), None) is not None]


@torch.no_grad()
def _in_running_order(
    network: nn.Module, inputs: Tensor, units: list[nn.Module]
) -> list[nn.Module]:
    """Return the units that run, by their first call."""
    calls: list[nn.Module] = []
    with ExitStack() as hooks:
        for unit in units:
            for module in unit.modules():
                hook = module.register_forward_pre_hook(lambda *_, unit=unit: calls.append(unit))
                hooks.enter_context(hook)
        network(inputs)
    return list(dict.fromkeys(calls))


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _around(model: Classifier, stage: Classifier) -> Classifier:
    """Return a classifier like this one, with a stage's network and the facts about it."""
    other = copied(model, {id(model.network): stage.network})
    other._facts = stage.facts
    other.speed = "plain"  # Fusing each stage would cost more time and memory than it saves.
    return other
