"""Following the image's pixels through a forward pass, one tensor operation at a time.

Shapes cannot tell channels from rows, rows from columns, or patches from registers. The operations
that made a tensor can, whatever the architecture and whatever the weights.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from lightning_xai.core.calls import tensors_in
from lightning_xai.models.tracing import receptive_fields as fields
from lightning_xai.models.tracing.receptive_fields import Drift, GridExtent


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _names("view _unsafe_view _reshape_alias")
_MOVES = _names(
    "cat channel_shuffle expand flip im2col native_channel_shuffle permute pixel_shuffle "
    "pixel_unshuffle repeat roll rot90 squeeze stack t transpose unfold unsqueeze"
)
_PADS = _names("constant_pad_nd reflection_pad2d replication_pad2d")
# Moves that may leave a part of the image out. A pad does so if it is negative.
_CROPS = _PADS | _names("gather index index_select select slice split split_with_sizes unbind")
# Besides those that torch tags as pointwise.
_KEEP_PLACES = _names(
    "_batch_norm_no_update _batch_norm_with_update "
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
_KERNELS = _names(
    "_conv_depthwise2d _convolution _mps_convolution avg_pool2d convolution cudnn_convolution "
    "max_pool2d max_pool2d_with_indices miopen_convolution mkldnn_convolution"
)
# The first stands for the kernels of the CPU, CUDA and MPS.
_FUSED_ATTENTION = ("_scaled_dot_product", "_native_multi_head", "_transformer_encoder_layer")
# Patches of this size or more crop off what is left over, or reach into padding. The few pixels by
# which smaller kernels miss the image's edge are drawn over, as is customary.
_PATCH = 5


@dataclass(frozen=True, eq=False)
class Footprint:
    """What is known about a tensor that depends on the image.

    Attributes:
        boxes: The part of the image that each element stands for.
        through: A bit for each marked tensor that lies on every path from the image to this one.
        lost_at: The operation that could not be followed, if that left the boxes unknown.
        extent: Where its elements lie on the image, taken together.
        drift: How far convolutions and pooling have moved them from there. Slices add nothing.
    """

    boxes: Tensor
    through: int = 0
    lost_at: str | None = None
    extent: GridExtent = fields.WHOLE
    drift: Drift = (0.0, 0.0)


class LayoutTracer(TorchDispatchMode):
    """While active, gives a ``Footprint`` to every tensor that is computed from ``image``."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.footprints = WeakIdKeyDictionary()
        self.footprints[image] = Footprint(fields.pixel_boxes(image.shape))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
        given |= kwargs or {}
        # A copy overwrites its destination, so no path leads through what was there.
        read = given["src"] if name == "copy" and given["src"] in self.footprints else given
        sources = [self.footprints[t] for t in tensors_in(read) if t in self.footprints]
        result = func(*args, **(kwargs or {}))
        outputs = tensors_in(result)
        if not sources or not outputs or name.endswith("_like") or name.startswith("new_"):
            return result
        found: Sequence[Tensor] | None
        (extent, drift), shape = _joint_place(sources), outputs[0].shape
        if name in _KERNELS and not given.get("transposed"):
            places, extent, drift = _slide(self._boxes(args[0]), extent, drift, given, shape)
            found = [places]
        elif _resizes(name) and len(shape) == 4:
            places, extent = _resize(self._boxes(args[0]), extent, shape)
            found = [places]
        else:
            found = self._follow(func, name, given, shape)
        lost_at = next((source.lost_at for source in sources if source.lost_at), None)
        if found is None:
            found, lost_at = [], lost_at or name
        elif lost_at and not fields.is_uniform(found[0]):
            lost_at = None
        through = functools.reduce(operator.and_, (source.through for source in sources))
        for i, output in enumerate(outputs):
            places = found[i] if i < len(found) else fields.no_boxes(())
            kept = fields.cropped(extent, sources[0].boxes, places) if name in _CROPS else extent
            boxes = places.expand(output.shape)
            self.footprints[output] = Footprint(boxes, through, lost_at, kept, drift)
        if func._schema.is_mutable and outputs[0]._base is not None:
            self._write_through(outputs[0], outputs[0]._base)
        return result

    def _follow(
        self, func: Any, name: str, given: dict[str, Any], shape: torch.Size
    ) -> Sequence[Tensor] | None:
        """Return the boxes of the outputs, or None for an operation that has no rule."""
        traced = [self._boxes(t) for t in tensors_in(given) if t in self.footprints]
        inputs = tensors_in(given)
        if name in _RESHAPES and func._overloadname != "dtype":
            return [traced[0].reshape(shape)]
        if name in _PADS:
            # A mirrored pixel is padding too, and does not stand for the place that it came from.
            return [F.pad(self._boxes(inputs[0]), given.get("pad") or given["padding"])]
        if name in _MOVES or name in _CROPS:
            return self._move(func, name, given)
        if name == "copy":
            return [self._boxes(given["src"]).expand(shape)]
        if name in _KEEP_PLACES or _is_pointwise(func, name):
            return [fields.finest(traced[:1] if "norm" in name else traced, shape)]
        if name in _REDUCTIONS:
            axes = given.get("dim")
            axes = [axes] if isinstance(axes, int) else axes or range(inputs[0].ndim)
            return [fields.union(traced[0], axes).reshape(shape)]
        if name in _PRODUCTS:
            pairs = zip(inputs[-2:], (-1, -2), strict=True)
            sides = [
                fields.union(self._boxes(t), [axis]) for t, axis in pairs if t in self.footprints
            ]
            return [fields.finest(sides or traced, shape)]
        # Only MPS has a kernel for a linear layer. Elsewhere it comes as a product.
        if name == "linear" or name.startswith(_FUSED_ATTENTION):
            return [fields.union(self._boxes(inputs[0]), [-1])]
        if all(map(fields.is_uniform, traced)):
            return [fields.union(traced[0], range(traced[0].ndim)).reshape(())]
        return None

    def _move(self, func: Any, name: str, given: dict[str, Any]) -> Sequence[Tensor] | None:
        indices = {key: given[key] for key in ("index", "indices") if key in given}
        if any(index in self.footprints for index in tensors_in(indices)):
            return None  # The order then differs from image to image.
        moved = tree_map_only(Tensor, self._boxes, given)
        moved |= tree_map_only(Tensor, Tensor.cpu, indices)
        if func._schema.is_mutable:
            func = getattr(torch.ops.aten, name)
        return tensors_in(func(*moved.values()))

    def _write_through(self, view: Tensor, base: Tensor) -> None:
        """Update a tensor after a slice of it has been assigned to."""
        new = self.footprints[view]
        old = self.footprints.get(base, new)
        places = torch.empty_strided(base.shape, base.stride(), dtype=torch.float64)
        offset = view.storage_offset() - base.storage_offset()
        places.copy_(self._boxes(base)).as_strided(view.shape, view.stride(), offset).copy_(
            new.boxes
        )
        through, lost_at = old.through & new.through, new.lost_at or old.lost_at
        self.footprints[base] = Footprint(places, through, lost_at, *_joint_place([old, new]))

    def _boxes(self, tensor: Tensor) -> Tensor:
        return (
            self.footprints[tensor].boxes
            if tensor in self.footprints
            else fields.no_boxes(tensor.shape)
        )


def _is_pointwise(func: Any, name: str) -> bool:
    # Variants that work in place often lack the tag.
    plain = getattr(getattr(torch.ops.aten, name, None), func._overloadname, func)
    return torch.Tag.pointwise in (*func.tags, *plain.tags)


def _joint_place(sources: Sequence[Footprint]) -> tuple[GridExtent, Drift]:
    if len({(source.extent, source.drift) for source in sources}) == 1:
        return sources[0].extent, sources[0].drift
    # What is pooled, as for a gate, has no place of its own.
    spread = [source for source in sources if not fields.is_uniform(source.boxes)] or sources
    down, across = map(fmean, zip(*(source.drift for source in spread), strict=True))
    return fields.merged([source.extent for source in spread]), (down, across)


def _resizes(name: str) -> bool:
    transposed = name in _KERNELS or name.endswith("_convolution_transpose")
    return transposed or "adaptive_" in name or "upsample_" in name


def _resize(places: Tensor, extent: GridExtent, shape: torch.Size) -> tuple[Tensor, GridExtent]:
    """Return the boxes and the extent after adaptive pooling or interpolation."""
    places, margins = _without_margins(places, (2, 3))
    for axis, pads in margins.items():
        places, extent = fields.filled(places, extent, axis, pads)
    return fields.resized(places, shape[2:]), extent


def _slide(
    places: Tensor, extent: GridExtent, drift: Drift, given: dict[str, Any], shape: torch.Size
) -> tuple[Tensor, GridExtent, Drift]:
    """Return the boxes, the extent and the drift after a convolution or a pooling kernel."""
    if "weight" in given:
        kernel = given["weight"].shape[2:]
        places = fields.union(places, [1])
    else:
        kernel = (list(given["kernel_size"]) * 2)[:2]

    def setting(name: str, default: Sequence[int], i: int) -> int:
        values = given.get(name) or default
        return values[i % len(values)]

    places, margins = _without_margins(places, range(len(shape) - len(kernel), len(shape)))
    for i, (axis, pads) in enumerate(margins.items()):
        reach = setting("dilation", [1], i) * (kernel[i] - 1) + 1
        stride, padding = setting("stride", kernel, i), setting("padding", [0], i)
        patches = "weight" in given and stride >= reach >= _PATCH
        covered, before = stride * (shape[axis] - 1) + reach, extent
        off_centre = (covered - places.shape[axis]) / 2 - pads[0] - padding
        moved = fields.drifted(places, extent, drift, axis, off_centre)
        if any(pads) and not patches and sum(pads) + 2 * padding <= reach - (stride >= reach):
            # No more than the kernel needs: "same" padding, on whichever side it was put.
            padding = (reach - 1) // 2 - (stride - 1) // 2
        else:
            # Its own padding widens the grid where whole steps see nothing else.
            excess = padding - (reach - 1) // 2 if padding >= reach else 0
            places, extent = fields.filled(places, extent, axis, [pad + excess for pad in pads])
            padding -= excess
            extent = fields.trimmed(places, extent, axis, (reach - stride + 1) // 2 - padding)
            if patches and not padding:
                left_over = (places.shape[axis] - reach) % stride
                extent = fields.shortened(places, extent, axis, left_over)
        # As far as the extent has moved, it says where the kernel's steps lie.
        down, across = ((sum(new) - sum(old)) / 2 for new, old in zip(extent, before, strict=True))
        drift = moved[0] - down, moved[1] - across
        places = fields.strided(places, axis, shape[axis], reach, stride, padding)
    return places, extent, drift


def _without_margins(
    places: Tensor, axes: Sequence[int]
) -> tuple[Tensor, dict[int, tuple[int, int]]]:
    """Return the boxes without any padding that was added beforehand, and its widths."""
    margins = {}
    for axis in axes:
        places, margins[axis] = fields.unpadded(places, axis)
    return places, margins
