"""Layer-wise relevance rules for convolutional networks.

The network runs as usual while each operation's backward step is replaced by its rule, so that
autograd carries relevance in place of gradients and adds it up at forks. An operation without a
rule is refused, since its gradient would pass for relevance.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.core.calls import CallMode, operation_name, tensors_in
from lightning_xai.models.tracing.interception import ACTIVATIONS

_STABILISER = 1e-6

# These only move or select values, so their gradient already routes relevance.
_ROUTING = frozenset(
    {"cat", "concat", "chunk", "split", "getitem", "clone", "contiguous", "to"}
    | {"flatten", "reshape", "view", "squeeze", "unsqueeze", "permute", "transpose"}
    | {"max_pool2d", "adaptive_max_pool2d"}
)
_DROPOUTS = frozenset({"dropout", "dropout2d"})
_AVERAGES = frozenset({"avg_pool2d", "adaptive_avg_pool2d", "mean"})
_SUMS = frozenset({"add", "iadd"})
_RECTIFIERS = frozenset({"relu", "relu6"})
_KEEP_SIGN = _ROUTING | _DROPOUTS | _AVERAGES


def relevance_logits(model: Classifier, inputs: Tensor, oriented: bool = False) -> Tensor:
    """Return (B, C) scores whose gradient with respect to ``inputs`` is each class's relevance.

    Args:
        model: Frozen and in eval mode.
        inputs: Normalised images that require a gradient.
        oriented: Start from −1, not 1, where the contributions to a logit have a negative sum. A
            network with one logit always does, since its two classes differ in nothing else.
    """
    model.count_passes(len(inputs))
    with _Rules(inputs) as rules:
        output = model.network(inputs)
    output = model.select_logits(output, len(inputs))
    logits = model.as_logits(output, len(inputs))
    rules.require_rules(output)
    if oriented and rules.pools_scores:
        # Pooling goes by magnitude, so a place that scores far below 0 would get much relevance.
        raise UnsupportedModelError(
            "This network averages class scores over the image, and LRP would show the places that "
            "speak against a class as evidence for it. Pool first and end in an nn.Linear with the "
            "same weights, or use GradCAM or IntegratedGradients."
        )
    single = logits.numel() > output.numel()
    if oriented or single:
        for shares in _last_rules(output):
            shares.oriented = True
    return 2 * logits if single else logits


def _last_rules(output: Tensor) -> Iterator["_Shares"]:
    """Yield the rules that make the logits, which may since have been picked, moved or joined."""
    nodes: list[Any] = [output.grad_fn]
    for node in nodes:
        if (rule := getattr(node, "rule", None)) is not None:
            yield rule
        elif node is not None:
            nodes += [before for before, _ in node.next_functions if before not in nodes]


class _Shares:
    """Divides each output's relevance among the terms that ``total`` adds up to make it.

    A unit can be active through its bias alone, with no term to receive its relevance. It is then
    spread evenly over the inputs that ``reach``, a sum with equal weights, connects to the unit.
    """

    def __init__(
        self,
        total: Callable[..., Tensor],
        *inputs: Tensor,
        reach: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.total = total
        self.reach = reach
        #: Whether a term keeps its own sign where the total is negative.
        self.oriented = False
        self.inputs = [features.detach().requires_grad_() for features in inputs]

    @cached_property
    def totals(self) -> Tensor:
        """Made on first use, because a layer's own rule is dropped when a BatchNorm is folded."""
        with torch.enable_grad():
            return self.total(*self.inputs)

    def __call__(self, relevance: Tensor) -> list[Tensor]:
        if relevance.shape != self.totals.shape:
            # One channel of equal terms stands for all the channels of its group.
            relevance = relevance.unflatten(1, (self.totals.shape[1], -1)).sum(2)
        totals = self.totals.detach().abs() if self.oriented else self.totals.detach()
        ratios = relevance / torch.where(totals < 0, totals - _STABILISER, totals + _STABILISER)
        gradients = torch.autograd.grad(self.totals, self.inputs, ratios, retain_graph=True)
        shares = [x.detach() * gradient for x, gradient in zip(self.inputs, gradients, strict=True)]
        if self.reach is not None:
            stranded = relevance * (totals == 0)
            # On an accelerator, looking would make the host wait at every layer.
            if not stranded.is_cpu or stranded.any():
                shares[0] += _Shares(self.reach, torch.ones_like(shares[0]))(stranded)[0]
        return shares


class _Step(torch.autograd.Function):
    """Gives a value that is already computed a rule as its backward step."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, rule: _Shares | None, *sources: Tensor) -> Tensor:
        ctx.rule = rule
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *relevance: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(relevance if ctx.rule is None else ctx.rule(*relevance))


@dataclass(frozen=True)
class _Layer:
    """A convolution or linear layer as it was called, without its bias."""

    apply: Callable[[Tensor, Tensor], Tensor]
    source: Tensor
    weight: Tensor
    reads_image: bool
    nonnegative: bool

    def shares(self) -> _Shares:
        if self.weight.ndim == 2:
            return _Shares(lambda x: self.apply(x, self.weight), self.source)
        if self.reads_image:
            return _Shares(self._equal_terms, torch.ones_like(self.source))
        return _Shares(self._positive_terms, self.source, reach=self._equal_terms)

    def _equal_terms(self, features: Tensor) -> Tensor:
        groups = features.shape[1] // self.weight.shape[1]
        return self.apply(features, torch.ones_like(self.weight[:groups]))

    def _positive_terms(self, features: Tensor) -> Tensor:
        if self.nonnegative:
            return self.apply(features, self.weight.clamp(min=0))
        above = self.apply(features.clamp(min=0), self.weight.clamp(min=0))
        return above + self.apply(features.clamp(max=0), self.weight.clamp(max=0))


class _Rules(CallMode):
    """Attaches a rule to every operation on a tensor that depends on the image."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        #: Whether all that follows the latest layer is linear, and includes average pooling.
        self.pools_scores = False
        self._holds_scores = False
        self._image = inputs.grad_fn
        # Keyed by autograd node, which unlike the tensor changes with each in-place operation.
        self._operations: dict[Any, str] = {self._image: "image"}
        self._layers: dict[Any, _Layer] = {}
        self._nonnegative: set[Any] = set()
        # What has no rule, such as a final sigmoid, matters only if it reaches the logits.
        self._unruled: dict[Any, str] = {}

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tracked = _tracked((args, kwargs))
        if not tracked:
            return func(*args, **kwargs)
        name = operation_name(func)
        if cause := next(filter(None, (self._unruled.get(x.grad_fn) for x in tracked)), None):
            return self._without_rule(cause, name, func(*args, **kwargs), tracked)
        self._require_seen(*tracked)
        sources = tensors_in((args, kwargs))
        nonnegative = name in _RECTIFIERS or (
            name in _KEEP_SIGN and all(source.grad_fn in self._nonnegative for source in sources)
        )
        if name in _ROUTING or (name in _DROPOUTS and not kwargs.get("training", True)):
            output = func(*args, **kwargs)
        elif name in _SUMS and len(tracked) == len(args) == 2 and not kwargs:
            output = self._sum(func, *args)
        elif len(tracked) == 1 and args and tracked[0] is args[0] and _has_rule(func):
            output = self._unary(func, args[0], args[1:], kwargs)
        else:
            return self._without_rule(name, name, func(*args, **kwargs), tracked)
        for result in _tracked(output):
            self._operations.setdefault(result.grad_fn, name)
            if nonnegative:
                self._nonnegative.add(result.grad_fn)
        return output

    def _without_rule(self, cause: str, name: str, output: Any, inputs: list[Tensor]) -> Any:
        """Mark a result that depends on an operation with no rule, or refuse one that cannot be."""
        results = tensors_in(output)
        into_view = any(x is y and x._base is not None for x in inputs for y in results)
        if name == "setitem" or into_view or not all(result.requires_grad for result in results):
            _refuse(f"the operation {cause!r}")
        self._unruled |= {result.grad_fn: cause for result in results}
        return output

    def require_rules(self, logits: Tensor) -> None:
        """Refuse logits that come through an operation with no rule."""
        if cause := self._unruled.get(logits.grad_fn):
            _refuse(f"the operation {cause!r}")
        self._require_seen(logits)

    def _require_seen(self, *tensors: Tensor) -> None:
        """Refuse tensors that were made out of sight, as in TorchScript."""
        for tensor in tensors:
            if tensor.requires_grad and tensor.grad_fn not in self._operations:
                _refuse("TorchScript, backward hooks or custom autograd functions")

    def _unary(
        self, func: Callable[..., Any], x: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Tensor:
        name = operation_name(func)
        # The network may overwrite x before the backward pass.
        source = x.clone()
        scratch = x.detach().clone() if name in ACTIVATIONS else x.detach()
        value = func(scratch, *args, **kwargs)
        averages = name in _AVERAGES
        self.pools_scores = self._holds_scores and averages
        self._holds_scores = name not in ACTIVATIONS and (self._holds_scores or not averages)
        if name in ACTIVATIONS:
            output = _Step.apply(value, None, source)
            return x.copy_(output) if value is scratch else output
        if averages:

            def average(features: Tensor) -> Tensor:
                return func(features.abs(), *args, **kwargs)

            return _Step.apply(value, _Shares(average, source, reach=average), source)
        if name == "batch_norm":
            return self._batch_norm(value, x, *args, **kwargs)
        weight = args[0] if args else kwargs["weight"]
        options = {key: option for key, option in kwargs.items() if key not in ("weight", "bias")}
        layer = _Layer(
            lambda features, kernel: func(features, kernel, None, *args[2:], **options),
            source,
            weight,
            reads_image=x.grad_fn is self._image,
            nonnegative=x.grad_fn in self._nonnegative,
        )
        return self._weighted(value, layer)

    def _batch_norm(
        self,
        value: Tensor,
        x: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        *,
        weight: Tensor | None,
        training: bool,
        eps: float,
        **_: Any,
    ) -> Tensor:
        if training:
            _refuse("BatchNorm without running statistics")
        if self._operations[x.grad_fn] in _SUMS:
            # The shift gives relevance to sums near zero, whose shares have no bound.
            _refuse("BatchNorm straight after a residual sum, as in pre-activation ResNets")
        layer = self._layers.get(x.grad_fn)
        if layer is None or layer.weight.ndim != x.ndim:
            return _Step.apply(value, None, x)
        scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
        folded = layer.weight * scale.view(-1, *[1] * (x.ndim - 1))
        return self._weighted(value, replace(layer, weight=folded))

    def _sum(self, func: Callable[..., Any], left: Tensor, right: Tensor) -> Tensor:
        terms = left.clone(), right.clone()
        scratch = left.detach().clone()
        value = func(scratch, right.detach())
        output = _Step.apply(value, _Shares(torch.add, *terms), *terms)
        return left.copy_(output) if value is scratch else output

    def _weighted(self, value: Tensor, layer: _Layer) -> Tensor:
        output = _Step.apply(value, layer.shares(), layer.source)
        self._layers[output.grad_fn] = layer
        return output


def _has_rule(func: Callable[..., Any]) -> bool:
    named = operation_name(func) in ACTIVATIONS | _AVERAGES
    return named or func in (F.conv2d, F.linear, F.batch_norm)


def _tracked(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.requires_grad]


def _refuse(what: str) -> NoReturn:
    raise UnsupportedModelError(
        f"LRP has no rule for {what}, which this network uses. It fits plain ResNets, DenseNets "
        "and VGGs. Use GradCAM or IntegratedGradients."
    )
