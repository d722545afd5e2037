"""What suits a device: its precision, its batch size, and how to move data to and from it."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from lightning_xai.core.errors import InputError

#: ``plain`` runs the network as it is. ``exact`` runs a rearranged copy, which changes results by
#: rounding alone. ``fastest`` also scores perturbed images in bfloat16, if the hardware has it.
Speed: TypeAlias = Literal["plain", "exact", "fastest"]

_AMPERE = 8
# On a CPU core, the feature maps of more pixels than these fall out of the cache.
_PIXELS_PER_CORE = 8 * 224 * 224
_MOST_CORES = 4
# A backward pass through ResNet-50 or ViT-B needs about half of this, for each pixel of an image.
_BYTES_PER_PIXEL = 4096
_ASSUMED_MEMORY = 8 * 2**30
_LARGEST_BATCH = 1024
# Only CUDA's allocator raises an error of its own type.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


def default_batch_size(device: torch.device, pixels: int) -> int:
    """Return a power of two that suits a device, for images with this many pixels each.

    It does not depend on free memory or on torch's threads, so that it is the same in each process
    and after a restart.

    Example:
        >>> cpu = torch.device("cpu")
        >>> default_batch_size(cpu, 112 * 112) // default_batch_size(cpu, 224 * 224)
        4
    """
    if device.type == "cpu":
        # Most processors show each core twice.
        budget = _PIXELS_PER_CORE * min(max((os.cpu_count() or 1) // 2, 1), _MOST_CORES)
    elif device.type == "cuda":
        budget = torch.cuda.get_device_properties(device).total_memory // _BYTES_PER_PIXEL
    else:
        budget = _ASSUMED_MEMORY // _BYTES_PER_PIXEL
    return min(2 ** (max(budget // pixels, 1).bit_length() - 1), _LARGEST_BATCH)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether an error says that a device had too little memory."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return numbers or a tensor on a device, without waiting for the work in its queue."""
    tensor = torch.as_tensor(values, dtype=dtype)
    # Only a copy from the host is safe without waiting, and on Apple's GPUs not even that.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return tensors on the CPU, with one transfer for all that have the same device and type.

    Example:
        >>> [tuple(t.shape) for t in to_host([torch.ones(2, 3), torch.arange(4)])]
        [(2, 3), (4,)]
    """
    results = [tensor.detach() for tensor in tensors]
    for kind in dict.fromkeys((t.device, t.dtype) for t in results if not t.is_cpu):
        places = [at for at, t in enumerate(results) if (t.device, t.dtype) == kind]
        joined = torch.cat([results[at].flatten() for at in places]).cpu()
        pieces = joined.split([results[at].numel() for at in places])
        for at, piece in zip(places, pieces, strict=True):
            results[at] = piece.view(results[at].shape)
    return results


def clock(device: torch.device) -> float:
    """Return the time in seconds, once a device has finished the work in its queue."""
    if device.type in ("cuda", "mps", "xpu"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def has_bfloat16(device: torch.device | str) -> bool:
    """Return whether a device has instructions for bfloat16. Emulating it is slower than float32.

    Example:
        >>> has_bfloat16("meta")
        False
    """
    device = torch.device(device)
    if device.type == "cpu":
        # torch has no public test that leaves out emulation.
        return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return _has_tensor_cores(device)


def prefers_channels_last(device: torch.device) -> bool:
    """Return whether a device's convolutions have kernels for channels-last memory."""
    if device.type == "cpu":
        return torch.backends.mkldnn.is_available()
    return _has_tensor_cores(device)


def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= _AMPERE


@contextmanager
def full_float32() -> Iterator[None]:
    """Keep every bit in convolutions and matrix products, and then restore the caller's settings.

    By default cuDNN keeps ten bits, which turns a deep network's gradient by many degrees. torch
    has an old and a new set of switches, and refuses to read the old while they disagree. Both
    are set here.

    Example:
        >>> with full_float32():
        ...     torch.backends.cudnn.allow_tf32
        False
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
    before = [operation.fp32_precision for operation in operations]

    def set_all() -> None:
        for operation in operations:
            operation.fp32_precision = "ieee"

    set_all()
    matmul = torch.get_float32_matmul_precision()
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the new switches.
        allowed = True
    try:
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        set_all()
        yield
    finally:
        cudnn.allow_tf32 = allowed
        torch.set_float32_matmul_precision(matmul)
        for operation, value in zip(operations, before, strict=True):
            # Where it can, an operation goes on following its backend's setting. But
            # cuDNN's old switch has set its operations, and must go on agreeing with them.
            if operation not in (cudnn.conv, cudnn.rnn) or operation.fp32_precision != value:
                operation.fp32_precision = "none"
            if operation.fp32_precision != value:
                operation.fp32_precision = value


def usable_device(name: str | torch.device) -> torch.device:
    """Return the device of this name, or for ``auto`` the best, and refuse one that fails."""
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"The device {name!r} cannot be used: {reason}\nTry cpu.") from None
