"""Following the image's pixels through a forward pass, one tensor operation at a time.

Shapes cannot tell channels from rows, rows from columns, or patches from registers. The operations
that made a tensor can, whatever the architecture and whatever the weights.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lightning_xai.models import boxes


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _names("view _unsafe_view _reshape_alias")
_MOVES = _names(
    "cat channel_shuffle constant_pad_nd expand flip gather im2col index index_select permute "
    "pixel_shuffle pixel_unshuffle reflection_pad2d repeat replication_pad2d roll rot90 select "
    "slice split split_with_sizes squeeze stack t transpose unbind unfold unsqueeze"
)
# Besides those that torch tags as pointwise.
_KEEP_PLACES = _names(
    "_fused_rms_norm _log_softmax _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_prelu_kernel _safe_softmax _softmax _to_copy alias celu clone cudnn_batch_norm detach elu "
    "gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward masked_fill "
    "miopen_batch_norm mish native_batch_norm native_dropout native_group_norm native_layer_norm "
    "relu rrelu_with_noise silu softplus threshold"
)
_REDUCTIONS = _names(
    "amax amin linalg_vector_norm logsumexp max mean median min prod std std_mean sum var var_mean"
)
_PRODUCTS = _names("addmm baddbmm bmm mm")
_KERNELS = _names("avg_pool2d convolution max_pool2d max_pool2d_with_indices")
_FUSED_ATTENTION = ("_scaled_dot_product", "_native_multi_head", "_transformer_encoder_layer")


@dataclass(frozen=True, eq=False)
class Trace:
    """What is known about a tensor that depends on the image.

    Attributes:
        boxes: The part of the image that each element stands for.
        through: A bit for each marked tensor that lies on every path from the image to this one.
        lost_at: The operation that could not be followed, if that left the boxes unknown.
    """

    boxes: Tensor
    through: int = 0
    lost_at: str | None = None


class Tracer(TorchDispatchMode):
    """While active, gives a ``Trace`` to every tensor that is computed from ``image``."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.traces = WeakIdKeyDictionary()
        self.traces[image] = Trace(boxes.pixel_boxes(image.shape))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
        given |= kwargs or {}
        # A copy overwrites its destination, so no path leads through what was there.
        read = given["src"] if name == "copy" and given["src"] in self.traces else given
        sources = [self.traces[t] for t in tensors_in(read) if t in self.traces]
        result = func(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        if not sources or not outputs or name.endswith("_like") or name.startswith("new_"):
            return result
        found = self._follow(func, name, given, outputs[0].shape)
        lost_at = next((source.lost_at for source in sources if source.lost_at), None)
        if found is None:
            found, lost_at = [], lost_at or name
        elif lost_at and not boxes.is_uniform(found[0]):
            lost_at = None
        through = functools.reduce(operator.and_, (source.through for source in sources))
        for i, output in enumerate(outputs):
            places = found[i] if i < len(found) else boxes.no_boxes(())
            self.traces[output] = Trace(places.expand(output.shape), through, lost_at)
        if func._schema.is_mutable and outputs[0]._base is not None:
            self._write_through(outputs[0], outputs[0]._base)
        return result

    def _follow(
        self, func: Any, name: str, given: dict[str, Any], shape: torch.Size
    ) -> Sequence[Tensor] | None:
        """Return the boxes of the outputs, or None for an operation that has no rule."""
        traced = [self._boxes(t) for t in tensors_in(given) if t in self.traces]
        inputs = tensors_in(given)
        if name in _RESHAPES and func._overloadname != "dtype":
            return [traced[0].reshape(shape)]
        if name in _MOVES:
            return self._move(func, name, given)
        if name == "copy":
            return [self._boxes(given["src"]).expand(shape)]
        if name in _KEEP_PLACES or _is_pointwise(func, name):
            return [boxes.finest(traced[:1] if "norm" in name else traced, shape)]
        if name in _REDUCTIONS:
            axes = given.get("dim")
            axes = [axes] if isinstance(axes, int) else axes or range(inputs[0].ndim)
            return [boxes.union(traced[0], axes).reshape(shape)]
        if name in _PRODUCTS:
            pairs = zip(inputs[-2:], (-1, -2), strict=True)
            sides = [boxes.union(self._boxes(t), [axis]) for t, axis in pairs if t in self.traces]
            return [boxes.finest(sides or traced, shape)]
        if name in _KERNELS and not given.get("transposed"):
            return [_slide(self._boxes(inputs[0]), given, shape)]
        if name.startswith(_FUSED_ATTENTION):
            return [boxes.union(self._boxes(inputs[0]), [-1])]
        resizes = "adaptive_" in name or "upsample_" in name or name == "convolution"
        if resizes and len(shape) == 4:
            return [boxes.resized(self._boxes(inputs[0]), shape[2:])]
        if all(map(boxes.is_uniform, traced)):
            return [boxes.union(traced[0], range(traced[0].ndim)).reshape(())]
        return None

    def _move(self, func: Any, name: str, given: dict[str, Any]) -> Sequence[Tensor] | None:
        indices = {key: given[key] for key in ("index", "indices") if key in given}
        if any(index in self.traces for index in tensors_in(indices)):
            return None  # The order then differs from image to image.
        moved = tree_map_only(Tensor, self._boxes, given)
        moved |= tree_map_only(Tensor, Tensor.cpu, indices)
        moved.pop("value", None)
        if func._schema.is_mutable:
            func = getattr(torch.ops.aten, name)
        return tensors_in(func(*moved.values()))

    def _write_through(self, view: Tensor, base: Tensor) -> None:
        """Update a tensor after a slice of it has been assigned to."""
        new = self.traces[view]
        old = self.traces.get(base, new)
        places = torch.empty_strided(base.shape, base.stride(), dtype=torch.float64)
        offset = view.storage_offset() - base.storage_offset()
        places.copy_(self._boxes(base)).as_strided(view.shape, view.stride(), offset).copy_(
            new.boxes
        )
        self.traces[base] = Trace(places, old.through & new.through, new.lost_at or old.lost_at)

    def _boxes(self, tensor: Tensor) -> Tensor:
        return self.traces[tensor].boxes if tensor in self.traces else boxes.no_boxes(tensor.shape)


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors among an operation's nested arguments or results."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_pointwise(func: Any, name: str) -> bool:
    # Variants that work in place often lack the tag.
    plain = getattr(getattr(torch.ops.aten, name, None), func._overloadname, func)
    return torch.Tag.pointwise in (*func.tags, *plain.tags)


def _slide(places: Tensor, given: dict[str, Any], shape: torch.Size) -> Tensor:
    """Return the boxes after a convolution or a pooling kernel."""
    if "weight" in given:
        kernel = given["weight"].shape[2:]
        places = boxes.union(places, [1])
    else:
        kernel = (list(given["kernel_size"]) * 2)[:2]

    def setting(name: str, default: Sequence[int], i: int) -> int:
        values = given.get(name) or default
        return values[i % len(values)]

    for i, size in enumerate(kernel):
        axis = len(shape) - len(kernel) + i
        reach = setting("dilation", [1], i) * (size - 1) + 1
        stride, padding = setting("stride", kernel, i), setting("padding", [0], i)
        places = boxes.strided(places, axis, shape[axis], reach, stride, padding)
    return places
