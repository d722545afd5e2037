"""Finding the classifier in anyone's LightningModule, and what its steps give it.

All passes run on a copy, so that nothing in a module's ``forward`` can change its training.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset

from lightning_xai.core import InputError, near_names
from lightning_xai.core.checks import first_line
from lightning_xai.core.freezing import copied

#: An attribute's dotted name, or a function from the module and its inputs to logits.
Network = str | Callable[[Any, Tensor], Any]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_COPIED = (nn.Module, Tensor, dict, list, tuple, set, MethodType)
_REMEDY = (
    "Give ExplanationLogger its model: the name of the attribute that maps images to logits, or a "
    "function such as lambda module, images: module.head(module.encoder(images))."
)


class _Through(nn.Module):
    """A user's function of a module, as a network."""

    def __init__(self, module: nn.Module, function: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, inputs: Tensor) -> Any:
        return self.function(self.module, inputs)


class _Reached(BaseException):
    """Ends a pass. A user's ``except Exception`` lets it through."""

    def __init__(self, layer: nn.Module, inputs: Tensor) -> None:
        self.layer, self.inputs = layer, inputs


@dataclass(frozen=True)
class Location:
    """Where a LightningModule keeps its classifier.

    Attributes:
        path: The dotted name of a submodule; empty for the module itself.
        function: Called with the module and the inputs, in place of its ``forward``.
    """

    path: str = ""
    function: Callable[[Any, Tensor], Any] | None = None

    @classmethod
    def of(cls, module: LightningModule, model: Network | None) -> "Location":
        """Return where the user says it is, or else ``forward``, or else the only network."""
        if callable(model):
            return cls(function=model)
        networks = [name for name, part in module.named_children() if [*part.parameters()]]
        if model is None:
            if type(module).forward is not LightningModule.forward:
                return cls()
            if len(networks) == 1:
                return cls(networks[0])
            raise InputError(
                f"{type(module).__name__} has no forward, and its networks are: "
                f"{', '.join(networks) or 'none'}. {_REMEDY}"
            )
        if isinstance(getattr(module, model, None), MethodType):
            return cls(function=_Named(model))
        try:
            module.get_submodule(model)
        except AttributeError:
            raise InputError(
                f"{type(module).__name__} has no network or method called {model!r}."
                f"{near_names(model, networks)} Its networks are: {', '.join(networks) or 'none'}."
            ) from None
        return cls(model)

    def within(self, module: nn.Module) -> nn.Module:
        """Return the network of this module."""
        return _Through(module, self.function) if self.function else module.get_submodule(self.path)

    def copy_from(self, module: LightningModule) -> nn.Module:
        """Return a private copy of the network, with the weights that it has now."""
        own = private_copy(module.get_submodule(self.path), module)
        return _Through(own, self.function).eval() if self.function else own


@dataclass(frozen=True)
class _Named:
    name: str

    def __call__(self, module: nn.Module, inputs: Tensor) -> Any:
        return getattr(module, self.name)(inputs)


def private_copy(network: nn.Module, owner: LightningModule) -> Any:
    """Return a copy in eval mode and full precision, which shares no weights and logs nothing."""
    trainer = owner.trainer
    held = [value for part in network.modules() for value in vars(part).values()]
    shared = [trainer, getattr(trainer, "datamodule", None), *trainer.loggers, *trainer.optimizers]
    shared += [value for value in held if isinstance(value, DataLoader | Dataset)]
    try:
        own = copied(network, {id(value): value for value in shared})
    except (TypeError, RuntimeError, ValueError):  # It holds an open file, a lock or the like.
        shared += [value for value in held if not isinstance(value, _COPIED)]
        try:
            own = copied(network, {id(value): value for value in shared})
        except (TypeError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{type(network).__name__} cannot be copied, and only a copy is explained: "
                f"{first_line(error)} Give ExplanationLogger the attribute of its network as model."
            ) from error
    if isinstance(own, LightningModule):
        vars(own).update(_trainer=trainer, log=_log_nothing)
        if own._compiler_ctx is not None:  # torch.compile has tied these to the original.
            for name in ("forward", *_STEPS):
                vars(own).pop(name, None)
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in own.parameters()):
        own.float()
    return own.eval()


def _log_nothing(*_: Any, **__: Any) -> None:
    return None


@torch.no_grad()
def locate(
    module: LightningModule, start: Location, batch: Any, images: Tensor, step: str | None
) -> tuple[Location, Tensor]:
    """Return the innermost network that does all of the work, and the inputs that it gets.

    Args:
        module: It is not run.
        start: The network as the user named it.
        batch: After the transfer hooks.
        images: The batch's.
        step: The name of the step that takes this batch, which may prepare the images further.
    """
    own = private_copy(module, module)

    def run_step() -> None:
        if step is not None:
            method = getattr(own, step)
            # A step may need a loop that is not running. Then the batch's images stand.
            with suppress(Exception):
                method(*(_cloned(batch), 0, 0)[: len(inspect.signature(method).parameters)])

    with _kept_out_of(module), torch.compiler.set_stance("force_eager"):
        network = start.within(own)
        reached = _first_input(network, run_step)
        inputs = reached.inputs if reached and reached.layer is network else images
        path = _innermost(network, inputs, start)
        found = replace(start, path=path) if start.function is None else start
        if reached and reached.layer is not network:
            network = found.within(own)
            reached = _first_input(network, run_step)
            if reached and reached.layer is network:
                inputs = reached.inputs
            elif reached:
                _require_same_start(network, inputs, reached, f"{type(module).__name__}.{step}")
    if len(inputs) != len(images):
        raise InputError(
            f"{type(module).__name__}.{step} gives its network {len(inputs)} inputs for a batch of "
            f"{len(images)} images. {_REMEDY}"
        )
    return found, inputs


def _cloned(batch: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, batch)


def _first_input(network: nn.Module, run: Callable[[], object]) -> _Reached | None:
    """Run until images reach the network's ``forward``, or else a layer of it that has weights."""

    def stop(layer: nn.Module, args: Any, kwargs: Any) -> None:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.ndim == 4:
                raise _Reached(layer, value.detach())

    def forward(*args: Any, **kwargs: Any) -> Any:
        stop(network, args, kwargs)
        return own_forward(*args, **kwargs)

    own_forward = network.forward
    with ExitStack() as stack:
        # No hook sees a step that calls forward by its name.
        stack.callback(vars(network).__setitem__, "forward", own_forward)
        vars(network)["forward"] = forward
        _watch_layers(stack, network, stop)
        try:
            run()
        except _Reached as reached:
            return reached
    return None


def _watch_layers(stack: ExitStack, network: nn.Module, hook: Callable[..., None]) -> None:
    for layer in network.modules():
        if [*layer.parameters(recurse=False)]:
            stack.enter_context(nn.Module.register_forward_pre_hook(layer, hook, with_kwargs=True))


def _require_same_start(network: nn.Module, inputs: Tensor, step: _Reached, name: str) -> None:
    """Refuse a network whose first layer gets other values from a step that goes around it."""
    ours = _first_input(step.layer, lambda: _call(network, inputs))
    if ours and not (
        ours.inputs.shape == step.inputs.shape
        and torch.allclose(ours.inputs.double(), step.inputs.double(), atol=1e-5)
    ):
        raise InputError(
            f"{name} prepares the images in a way that the explained network does not: its first "
            f"layer gets other values. {_REMEDY} The function must prepare them as the step does."
        )


def _innermost(network: nn.Module, inputs: Tensor, start: Location) -> str:
    """Return the path of the deepest submodule that has the network's own input and output.

    Explainers that need a ViT or a CNN of a known class then find it.
    """
    calls: dict[str, tuple[Any, Any]] = {}
    with ExitStack() as stack:
        for name, part in network.named_modules():

            def note(_: nn.Module, args: Any, output: Any, name: str = name) -> None:
                if len(args) == 1 and isinstance(args[0], Tensor) and args[0].shape == inputs.shape:
                    calls[name] = args[0], output

            stack.enter_context(nn.Module.register_forward_hook(part, note))
        output = _call(network, inputs)
    same = [
        name
        for name, (given, returned) in calls.items()
        if returned is output and torch.equal(given.double(), inputs.double())
    ]
    # In place, forward may have changed either, and other arguments may matter.
    for name in sorted(same, key=len, reverse=True) if start.function is None else ():
        with suppress(InputError):
            if _alike(_call(network.get_submodule(name), inputs), output):
                return ".".join(filter(None, (start.path, name)))
    return start.path


def require_floats_alike(network: nn.Module, inputs: Tensor) -> None:
    """Refuse a network that takes whole numbers, and reads the same values otherwise as floats."""
    with torch.no_grad():
        if not _alike(_call(network, inputs), _call(network, inputs.float())):
            raise InputError(
                f"The network takes {inputs.dtype}, and gives other outputs for the same values as "
                f"floats, which a map needs. Name the part after the conversion. {_REMEDY}"
            )


def _alike(first: Any, second: Any) -> bool:
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=False)
    return all(
        a.shape == b.shape and torch.allclose(a, b, atol=1e-5, equal_nan=True)
        for a, b in pairs
        if isinstance(a, Tensor) and isinstance(b, Tensor)
    )


def _call(network: nn.Module, inputs: Tensor) -> Any:
    weight = next((p for p in network.parameters() if p.is_floating_point()), None)
    if weight is not None and inputs.is_floating_point():
        inputs = inputs.to(weight.dtype)
    try:
        return network(inputs.clone())
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A user's forward may raise anything.
        name = "The model function" if isinstance(network, _Through) else type(network).__name__
        raise InputError(
            f"{name} fails on images of shape {tuple(inputs.shape)}: {first_line(error)} {_REMEDY}"
        ) from error


@contextmanager
def _kept_out_of(module: nn.Module) -> Iterator[None]:
    """Refuse a copy that reaches the original's layers, as through a closure."""

    def refuse(*_: Any) -> None:
        raise InputError(
            f"The copy of {type(module).__name__} that is explained calls the layers of the "
            "original, which could change its training. Reach them only through the module that "
            "is given: lambda module, images: module.net(images), or self.net in a method."
        )

    with ExitStack() as stack:
        _watch_layers(stack, module, refuse)
        yield
