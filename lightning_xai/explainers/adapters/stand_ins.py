"""A network as other libraries expect it: a module for each activation, and one for the layer.

Captum and pytorch-grad-cam hook modules, and assume that each runs once and changes nothing in
place. Real networks reuse a ReLU, call it as a function, or make their last feature map in no
module at all. So the libraries get a view that holds only stand-ins. The network's own calls are
routed through those, and the network itself is never hooked or changed by them.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core import Classifier, ModelRunner, UnsupportedModelError
from lightning_xai.core.calls import CallMode, operation_name, tensors_in
from lightning_xai.models.tracing.features import FeatureLayer
from lightning_xai.models.tracing.interception import Site, intercept
from lightning_xai.models.tracing.receptive_fields import Layout


class StandIn(NamedTuple):
    """The module as which a library sees one call: its class, and for a max pool its window."""

    kind: type[nn.Module]
    window: tuple[int, ...] = ()

    def build(self) -> nn.Module:
        """Return a new module."""
        return self.kind(self.window) if self.window else self.kind()


#: From an operation's name to the class of its stand-in, or to ``None`` if it needs none.
Rule: TypeAlias = Callable[[str], type[nn.Module] | None]


class NetworkView(nn.Module):
    """Maps normalised images to logits. Its only submodules are the stand-ins.

    Args:
        model: Frozen.
        layer: If given, its output goes through :attr:`tap`.
        as_grid: Whether the tap sees (B, D, h, w), without any class token. Otherwise it sees the
            layer's whole output, with the images along the first axis.
        rule: Chooses the operations that get a stand-in. Call :meth:`prepare` before any pass.
    """

    def __init__(
        self,
        model: Classifier,
        layer: FeatureLayer | None = None,
        as_grid: bool = False,
        rule: Rule | None = None,
    ) -> None:
        super().__init__()
        self._logits, self._intercept = model.logits, partial(intercept, model.network)
        self._runner = ModelRunner.of(model)
        self._layer, self._as_grid, self._rule = layer, as_grid, rule
        self._plan: list[StandIn] = []
        if layer is not None:
            self.tap: nn.Module = _Copy()

    def prepare(self, inputs: Tensor, key: object) -> list[nn.Module]:
        """Make and return the stand-ins. The pass that finds them is shared by equal keys."""

        def find() -> list[StandIn]:
            router = _Router(self._rule, None)
            with torch.enable_grad(), router:
                self._logits(inputs.detach().requires_grad_().clone())
            return router.met

        self._plan = self._runner.once((NetworkView, key, *inputs.shape), find)
        for index, stand_in in enumerate(self._plan):
            self.add_module(str(index), stand_in.build())
        return self._stand_ins()

    def forward(self, inputs: Tensor) -> Tensor:
        """Return (B, C) logits."""
        tracked = torch.is_grad_enabled()
        with ExitStack() as stack:
            if self._rule is not None and tracked:
                planned = zip(self._plan, self._stand_ins(), strict=True)
                stack.enter_context(_Router(self._rule, planned))
            if self._layer is not None:
                site = self._layer.site
                # An operation is intercepted only while gradients are on.
                stack.enter_context(torch.set_grad_enabled(tracked or bool(site.operation)))
                tapped = partial(self._tapped, self._layer, tracked)
                stack.enter_context(self._intercept([site.name], tapped, bool(site.operation)))
            return self._logits((inputs if tracked else inputs.detach()).clone())

    def _stand_ins(self) -> list[nn.Module]:
        return [self.get_submodule(str(index)) for index in range(len(self._plan))]

    def _tapped(self, layer: FeatureLayer, tracked: bool, site: Site, output: Tensor) -> Tensor:
        if site != layer.site:
            return output
        layout = layer.layout
        if tracked and not output.requires_grad:
            output = output.detach().requires_grad_()
        if self._as_grid:
            return _with_grid(output, layout, self.tap(layout.arrange(output).contiguous()))
        seen = self.tap(output.movedim(layout.batch_axis, 0).clone())
        return seen.movedim(0, layout.batch_axis).clone()


class _Copy(nn.Identity):
    """Hooks on its input and on its output get a tensor each."""

    def forward(self, input: Tensor) -> Tensor:
        return input.clone()


def _with_grid(output: Tensor, layout: Layout, grid: Tensor) -> Tensor:
    """Return a layer's output with its cells replaced: the inverse of ``Layout.arrange``."""
    axes = layout.batch_axis, layout.channel_axis
    moved = output.movedim(axes, (0, 1))
    cells = layout.cells.flatten().to(output.device)
    flat = moved.flatten(2).index_copy(2, cells, grid.flatten(2))
    # The network may go on with a view, which needs the strides that it gave.
    return torch.empty_like(output).copy_(flat.reshape(moved.shape).movedim((0, 1), axes))


class _Router(CallMode):
    """Runs each chosen operation inside the next stand-in. Without stand-ins, it lists them."""

    def __init__(
        self, rule: Rule | None, planned: Iterable[tuple[StandIn, nn.Module]] | None
    ) -> None:
        super().__init__()
        self._rule, self._planned = rule, None if planned is None else iter(planned)
        self.met: list[StandIn] = []
        self._activated: Tensor | None = None

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not args and "input" in kwargs:
            args = [kwargs.pop("input")]
        # An exported graph calls relu_.default.
        name = operation_name(func).partition(".")[0].strip("_")
        if self._rule is None or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        traced = [
            at for at, one in enumerate(args) if isinstance(one, Tensor) and one.requires_grad
        ]
        if not traced:
            return func(*args, **kwargs)
        try:
            kind = self._rule(name)
        except UnsupportedModelError:
            # Asking for a shape, say, needs no rule.
            result = func(*args, **kwargs)
            if any(one.requires_grad for one in tensors_in(result)):
                raise
            return result
        if kind is None:
            return func(*args, **kwargs)
        if kind is nn.MaxPool2d:
            tiled, window = _windows_apart(*args, **kwargs)
            pool = self._next(StandIn(kind, window))
            # Captum's own hooks give a pool that follows an activation the plain gradient. That is
            # complete if the baseline, which comes last in the batch, is flat there.
            reference = args[0][-1].flatten(-2)
            if args[0] is self._activated and bool((reference == reference[..., :1]).all()):
                return func(*args, **kwargs)
            return pool(tiled)
        changed: list[Tensor] = []

        def operation(*inputs: Tensor) -> Tensor:
            own = dict(zip(traced, (one.clone() for one in inputs), strict=True))
            output = func(*(own.get(at, one) for at, one in enumerate(args)), **kwargs)
            changed.extend(args[at] for at in traced if output is own[at])
            return output

        module = self._next(StandIn(kind))
        module.forward = operation
        # With private copies, a hook on an input sees the gradient of this one use of it.
        output = module(*(args[at].clone() for at in traced))
        del module.forward
        self._activated = changed[0].copy_(output) if changed else output
        return self._activated

    def _next(self, stand_in: StandIn) -> nn.Module:
        self.met.append(stand_in)
        if self._planned is None:
            return stand_in.build()
        planned, module = next(self._planned, (None, None))
        if module is None or planned != stand_in:
            raise UnsupportedModelError(
                "The network does not run the same layers for every image, so its activations "
                "cannot be hooked. Use integrated gradients or occlusion."
            )
        return module


def _windows_apart(
    features: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, tuple[int, ...]]:
    """Return a max pool's windows side by side, and their size.

    Where windows overlap, as in a ResNet's stem, Captum's rule for DeepLift keeps the share of
    only one of them. Apart, each keeps its own.
    """
    settings = kernel_size, stride or kernel_size, padding, dilation
    pooled = F.max_pool2d(features.detach(), *settings, ceil_mode)
    window = []
    for axis in (-2, -1):
        side, step, margin, gap = (_pair(value)[axis] for value in settings)
        starts = torch.arange(pooled.shape[axis], device=features.device) * step - margin
        places = starts[:, None] + gap * torch.arange(side, device=features.device)
        # A place in the padding repeats one of its window's own, which changes no maximum.
        inside = (places >= 0) & (places < features.shape[axis])
        first = places.gather(1, inside.int().argmax(1, keepdim=True))
        features = features.index_select(axis, places.where(inside, first).flatten())
        window.append(side)
    return features, tuple(window)


def _pair(value: int | Sequence[int]) -> Sequence[int]:
    return (value, value) if isinstance(value, int) else (*value, *value)[:2]
