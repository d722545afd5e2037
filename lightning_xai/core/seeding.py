"""Seeds and hashes that depend on content, and not on the order of work or on the device."""

import hashlib

import torch
from torch import Tensor


def derive_seed(*parts: int | str | bytes) -> int:
    """Return a 63-bit seed that is the same on every machine for the same parts.

    Example:
        >>> derive_seed(0, "train") == derive_seed(0, "train") != derive_seed(0, "test")
        True
    """
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode(errors="surrogateescape")
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return int.from_bytes(digest.digest(), "little") >> 1


def image_generators(images: Tensor, seed: int) -> list[torch.Generator]:
    """Return a CPU generator for each image, seeded by its pixels.

    So batching changes nothing. The images are copied to the host in one transfer.
    """
    pixels = images.detach().to("cpu", torch.float32).contiguous().numpy()
    return [torch.Generator().manual_seed(derive_seed(seed, image.tobytes())) for image in pixels]


def hash_tensors(*tensors: Tensor) -> bytes:
    """Return a hash that is equal for tensors of the same shapes, types and values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        state.update(flat.view(torch.uint8).numpy().data)
    return state.digest()
