"""Following an image through a network's tensor operations, and intervening on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

_LAYERS = frozenset({"addmm", "addmv", "baddbmm", "bmm", "convolution", "linear", "mm", "mv"})
# The true gradient of these is zero, so whoever detaches them has put another in its place.
STEPS = frozenset({"ceil", "floor", "round", "sgn", "sign", "trunc"})


@dataclass(frozen=True)
class Origin:
    """How a tensor comes from the image.

    Attributes:
        layers: The last weighted layers on the way, numbered as they ran. The image is 0.
        operations: The names of the operations since those layers.
        stepped: Whether one of them rounds, as in a straight-through estimator.
        discrete: Whether it comes through masks or indices alone, and so has no gradient to lose.
        cut: Whether some of the way passes no gradient.
    """

    layers: frozenset[int] = frozenset()
    operations: frozenset[str] = frozenset()
    stepped: bool = False
    discrete: bool = False
    cut: bool = False

    def __or__(self, other: "Origin") -> "Origin":
        return Origin(
            self.layers | other.layers,
            self.operations | other.operations,
            self.stepped or other.stepped,
            self.discrete and other.discrete,
            self.cut or other.cut,
        )


class Dataflow(TorchDispatchMode):
    """Notes the origin of each tensor in one forward pass, also inside TorchScript.

    Args:
        inputs: What the network is about to get.
        earlier: The pass of another image. Tensors that are made from NumPy arrays or lists come
            from the image if they differ between the two.
        pushes: By a layer's number, how far to move its outputs, up and down in turn.
        shake: By what share to enlarge whatever comes from the image without a gradient.

    Attributes:
        operations: The names of all operations, and of their namespaces.
        widths: How many values each layer gave, by its number.
        cuts: How many operations have dropped a gradient so far.
    """

    def __init__(
        self,
        inputs: Tensor,
        earlier: "Dataflow | None" = None,
        pushes: dict[int, float] | None = None,
        shake: float = 0.0,
    ) -> None:
        super().__init__()
        self.operations: set[str] = set()
        self.widths = [inputs.numel()]
        self.cuts = 0
        self._earlier, self._pushes, self._shake = earlier, pushes or {}, shake
        self._imported: list[Tensor] = []
        self._cut_nodes: set[object] = set()
        # By storage, so that views and writes into a slice need no rules.
        self._origins = WeakIdKeyDictionary()
        self._origins[_storage(inputs)] = Origin(frozenset({0}))

    def origin(self, tensor: Tensor) -> Origin | None:
        """Return how a tensor comes from the image, or ``None`` if it does not."""
        origin, node = self._origins.get(_storage(tensor)), tensor.grad_fn
        if origin and node and "DifferentiableGraph" in node.name():
            # Optimised TorchScript detaches its inputs, and supplies their gradient itself.
            cut = any(before in self._cut_nodes for before, _ in node.next_functions)
            origin = self._origins[_storage(tensor)] = replace(origin, cut=cut)
        return origin

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        self.operations |= {name, func.namespace}
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        sources = [(x, origin) for x in given if (origin := self.origin(x))]
        if name == "lift_fresh":
            self._note_import(args[0])
        if not sources or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        self._cut_nodes |= {x.grad_fn for x, origin in sources if origin.cut and x.grad_fn}
        live = torch.is_grad_enabled()
        self.cuts += not live and any(x.requires_grad for x, _ in sources)
        if func.is_view:
            return func(*args, **kwargs)
        cut = [x for x, origin in sources if live and _lacks_gradient(x, origin)]
        self.cuts += bool(cut)
        if cut and self._shake:
            args = self._shaken(args, cut, in_place=func._schema.is_mutable)
        result = func(*args, **kwargs)
        stepped = name in STEPS or (name == "sub" and any(o.discrete for _, o in sources))
        origin = Origin(frozenset(), frozenset({name}), stepped, discrete=True, cut=bool(cut))
        for _, source in sources:
            origin |= source
        if name in _LAYERS:
            origin = self._after_layer(result, origin)
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                smooth = output.is_floating_point() or output.is_complex()
                found = origin if smooth else replace(origin, discrete=True)
                self._origins[_storage(output)] = found
        return result

    def _note_import(self, tensor: Tensor) -> None:
        before = self._earlier._imported[len(self._imported) :] if self._earlier else []
        if before and before[0].shape == tensor.shape and not torch.equal(before[0], tensor):
            self._origins[_storage(tensor)] = Origin(frozenset({0}))
        self._imported.append(tensor.clone())

    def _shaken(self, args: Sequence[Any], cut: list[Tensor], in_place: bool) -> Sequence[Any]:
        def shaken(value: Any) -> Any:
            if not any(value is x for x in cut):
                return value
            factor = 1 + self._shake
            return value.mul_(factor) if in_place and value is args[0] else value * factor

        return tree_map(shaken, args)

    def _after_layer(self, result: Tensor, origin: Origin) -> Origin:
        number = len(self.widths)
        self.widths.append(result.numel())
        if number in self._pushes:
            result.add_(alternating(result) * self._pushes[number])
        return Origin(frozenset({number}), discrete=origin.discrete, cut=origin.cut)


def alternating(like: Tensor) -> Tensor:
    """Return 1, −1, 1, … in the shape of this tensor."""
    signs = 1 - 2 * (torch.arange(like.numel(), device=like.device) % 2)
    return signs.view(like.shape).to(like.dtype)


def _lacks_gradient(tensor: Tensor, origin: Origin) -> bool:
    return not (tensor.requires_grad or origin.stepped or origin.discrete)


def _storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor
