"""The fast path: a classifier's fused copy, where ``Classifier.speed`` allows one and it agrees."""

from lightning_xai.models.optimize.choosing import forward_only, optimize, scoring_type

__all__ = ["forward_only", "optimize", "scoring_type"]
