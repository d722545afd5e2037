"""Vision DiffMask: gates that learn which patches a frozen ViT can do without."""

from lightning_xai.methods.diffmask.module import DiffMask

__all__ = ["DiffMask"]
