"""Seeds and hashes that depend on content, and not on the order of work or on the device."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

# Gives the seeds of copies by their pixels. It goes by content, since a user's method gets the
# images one by one, and as clones.
_SEEDS: ContextVar[Callable[[], dict[bytes, bytes]] | None] = ContextVar("seeds", default=None)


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
    """Return the bytes by which each image is seeded: as a rule, its pixels."""
    pixels, find = _pixels(images), _SEEDS.get()
    return [find().get(own, own) for own in pixels] if find else pixels


@contextmanager
def seeded_as(copies: Tensor, seeds: Iterable[bytes]) -> Iterator[None]:
    """Seed altered copies by these bytes, and not by their pixels, for one block."""
    # Most methods draw nothing, and the copies then stay on their device.
    token = _SEEDS.set(cache(lambda: dict(zip(_pixels(copies), seeds, strict=True))))
    try:
        yield
    finally:
        _SEEDS.reset(token)


def _pixels(images: Tensor) -> list[bytes]:
    return [one.tobytes() for one in images.detach().to("cpu", torch.float32).contiguous().numpy()]


def hash_tensors(*tensors: Tensor) -> bytes:
    """Return a hash that is equal for tensors of the same shapes, types and values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        state.update(flat.view(torch.uint8).numpy().data)
    return state.digest()
