"""AHA: an explainer that is trained on deletion and insertion themselves."""

from lightning_xai.methods.aha.module import AHA

__all__ = ["AHA"]
