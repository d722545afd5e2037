"""A pretend accelerator: a torch device that computes on the CPU, under CUDA's rules.

Its tensors are ordinary tensors on torch's spare device type, whose memory is the host's. Each
operator checks its arguments as CUDA would, runs the CPU's kernel on that memory, and counts the
places where CUDA would make the host wait. Like a GPU, it rounds convolutions and matrix products
differently from the CPU. It does not imitate a GPU's limited memory or its separate random stream,
and code that asks for ``"cuda"`` by name does not see it.

A device cannot be unregistered, so call :func:`install` only in a process of its own, and before
the first backward pass::

    device = install()
    with counting() as counts:
        torch.ones(3, device=device).sum().item()
    print(counts)
"""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import backend_registration

aten = torch.ops.aten

NAME = "pretend"
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

_ROOT = f"{Path(__file__).parents[2]}/"
_TORCH = f"{Path(torch.__file__).parent}/"
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# torch splits these into other operators, or into stubs, on any device that it does not know.
_WHOLE = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Given a tensor as the value to write, CUDA reads it on the host.
_FILLING = {aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_}
_TAKE_HOST_SCALARS = {*_INDEXING, *_FILLING, aten.fill_, aten.floor_divide, aten.where}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.dot, aten.convolution}
_FLOAT_ONLY = {*_PRODUCTS, aten.avg_pool2d, aten.max_pool2d_with_indices}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Counts:
    """How often the host waited for the device, by source line.

    Attributes:
        syncs: Reads of the device's values, and operators whose output's shape depends on them.
        uploads: Blocking copies from the host to the device.
    """

    syncs: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)

    def __str__(self):
        lines = []
        for kind, places in vars(self).items():
            lines.append(f"{places.total()} {kind}")
            lines += [f"{count:7} {place}" for place, count in places.most_common()]
        return "\n".join(lines)


_open_counts = []


@contextmanager
def counting():
    """Yield the :class:`Counts` of the block."""
    _open_counts.append(Counts())
    try:
        yield _open_counts[-1]
    finally:
        _open_counts.pop()


def install():
    """Register the device in this process, and return it."""
    _register()
    return torch.device(NAME, 0)


def trainer_options():
    """Return the arguments that put a Lightning Trainer on the device."""
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    return {"strategy": SingleDeviceStrategy(install(), Accelerator()), "accelerator": "auto"}


@cache
def _register():
    """Return the library of kernels, which must stay alive."""

    class Module(backend_registration._DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

        def get_rng_state(self, device=None):
            return torch.get_rng_state()

        def set_rng_state(self, state, device=None):
            torch.set_rng_state(state)

    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    # On the engine's own thread, a backward pass would have no source line.
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    for name in names.union(_WHOLE):
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        if operator.is_view or packet in ("set_", "is_set_to"):
            # These touch no values, so the CPU's kernel serves any device.
            kernel = partial(operator.redispatch, _CPU_KERNEL)
        else:
            kernel = partial(_run, operator)
        library.impl(name, kernel, "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    # As with CUDA, ``tensor.data = ...`` may change the device, and ``to`` keeps a Parameter.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, key)
    # deepcopy would ask for the device's allocator, which cannot be written in Python.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _storage(clone(storage.host)) if hasattr(storage, "host") else clone(storage)
    )
    return library


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking:
        _count("uploads" if source.is_cpu else "syncs", "copy")
    _on_host(target).copy_(_on_host(source))
    return target


def _run(operator, *args, **kwargs):
    """Check and count a call, and make it on the host's view of the same memory."""
    pairs = []

    def to_host(value):
        if isinstance(value, Tensor):
            pairs.append((value, _on_host(value)))
            return pairs[-1][1]
        if isinstance(value, list | tuple):
            return [to_host(item) for item in value]
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        return _CPU if isinstance(value, torch.device) else value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(to_device, value))
        if not isinstance(value, Tensor):
            return value
        for given, host in pairs:
            if host is value:  # Written in place, and perhaps resized.
                return _point(given, host)
        return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    host_args = to_host(args)
    host_kwargs = {name: to_host(value) for name, value in kwargs.items()}
    _check(operator, [given for given, _ in pairs], args, kwargs)
    if _waits(operator, args, kwargs):
        _count("syncs", operator.overloadpacket.__name__.replace("_local_scalar_dense", "item"))
    if operator.overloadpacket in _PRODUCTS and _all_float32(pairs) and "out" not in kwargs:
        wide = [value.double() if isinstance(value, Tensor) else value for value in host_args]
        return to_device(operator(*wide, **host_kwargs).float())
    if operator.overloadpacket is torch.ops.aten.convolution_backward:
        # The package avoids a fault of oneDNN in channels-last memory only where it sees a CPU.
        plain = [one.clone(memory_format=torch.contiguous_format) for one in host_args[:3]]
        host_args = [*plain, *host_args[3:]]
    if operator._overloadname == "Tensor" and isinstance(args[-1], int | float):
        operator = operator.overloadpacket  # Python is given a number where torch had wrapped one.
    return to_device(operator(*host_args, **host_kwargs))


def _all_float32(pairs):
    return all(tensor.dtype == torch.float32 for tensor, _ in pairs)


def _check(operator, tensors, args, kwargs):
    """Raise what CUDA raises for tensors on two devices, and for kernels that it lacks."""
    packet = operator.overloadpacket
    if packet in _FLOAT_ONLY and not args[0].is_floating_point():
        raise NotImplementedError(f"{operator} is not implemented for {args[0].dtype} on CUDA")
    for tensor in tensors:
        if not tensor.is_cpu:
            continue
        if packet in _INDEXING and any(tensor is index for index in args[1]):
            _count("uploads", "index")
            continue
        written = operator._schema.is_mutable and tensor is kwargs.get("out", args[0])
        takes_scalars = torch.Tag.pointwise in operator.tags or packet in _TAKE_HOST_SCALARS
        if tensor.ndim or written or not takes_scalars:
            raise RuntimeError(
                f"{operator}: Expected all tensors to be on the same device, but found at least "
                f"two devices, {NAME}:0 and cpu"
            )


def _waits(operator, args, kwargs):
    """Return whether CUDA would have the host wait for this call."""
    packet = operator.overloadpacket
    if packet in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype == torch.bool and not index.is_cpu]
        # One number under one mask is written by masked_fill.
        fills = packet is not aten.index and len(indices) == 1 and args[2].ndim == 0
        return bool(masks) and not fills
    if packet in _FILLING:
        return isinstance(args[-1], Tensor) and not args[-1].is_cpu
    if packet is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return not _DATA_DEPENDENT.isdisjoint(operator.tags)


def _count(kind, cause):
    """Count against the package's innermost line, or else the innermost outside torch."""
    if not _open_counts:
        return
    frame, places = sys._getframe(), []
    while frame is not None:
        file = frame.f_code.co_filename
        if file != __file__ and not file.startswith(_TORCH):
            places.append(f"{file.removeprefix(_ROOT)}:{frame.f_lineno}")
        frame = frame.f_back
    place = next((place for place in places if place.startswith("lightning_xai/")), places[0])
    for counts in _open_counts:
        getattr(counts, kind)[f"{place} ({cause})"] += 1


def _on_host(tensor):
    """Return a CPU tensor on the same memory."""
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    memory = getattr(tensor.untyped_storage(), "host", None)
    if memory is None:  # An empty tensor that torch made by itself.
        return host.resize_(tensor.shape)
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor, host):
    """Make a device tensor show the memory of a CPU tensor, and return it."""
    memory, storage = host.untyped_storage(), tensor.untyped_storage()
    if getattr(storage, "host", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = _storage(memory)
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _storage(memory):
    """Return a device storage at the address of a CPU storage, which it keeps alive."""
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.host = memory
    return storage
