"""Seeds and hashes that depend on content, and not on the order of work or on the device."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

# By the pixels of a copy, those of the image that it is seeded as. It goes by content, since a
# user's method gets the images one by one, and as clones.
_ORIGINALS: ContextVar[Mapping[bytes, bytes] | None] = ContextVar("originals", default=None)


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
    return [torch.Generator().manual_seed(derive_seed(seed, one)) for one in seed_bytes(images)]


def seed_bytes(images: Tensor) -> list[bytes]:
    """Return the pixels by which each image is seeded."""
    originals = _ORIGINALS.get() or {}
    pixels = images.detach().to("cpu", torch.float32).contiguous().numpy()
    return [originals.get(own, own) for own in (image.tobytes() for image in pixels)]


@contextmanager
def seeded_as(copies: Tensor, originals: Tensor) -> Iterator[None]:
    """Give each altered copy the random draws of its original, for one block."""
    token = _ORIGINALS.set(dict(zip(seed_bytes(copies), seed_bytes(originals), strict=True)))
    try:
        yield
    finally:
        _ORIGINALS.reset(token)


def hash_tensors(*tensors: Tensor) -> bytes:
    """Return a hash that is equal for tensors of the same shapes, types and values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        state.update(flat.view(torch.uint8).numpy().data)
    return state.digest()
