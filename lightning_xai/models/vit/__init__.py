"""The insides of a vision transformer, behind one adapter."""

from lightning_xai.models.vit.parts import ViTAttention, ViTBlock, ViTParts

__all__ = ["ViTAttention", "ViTBlock", "ViTParts"]
