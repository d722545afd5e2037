"""Random streams that depend on what they are for, and not on the order of work."""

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


def image_generator(image: Tensor, seed: int) -> torch.Generator:
    """Return a CPU generator seeded by one image's pixels, so that batching changes nothing."""
    pixels = image.detach().to("cpu", torch.float32).contiguous().numpy().tobytes()
    return torch.Generator().manual_seed(derive_seed(seed, pixels))
