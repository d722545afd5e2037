"""The fast path: a classifier's twin, where ``Classifier.speed`` allows one and it agrees."""

from lightning_xai.models.optimize.choosing import optimize
from lightning_xai.models.optimize.passes import forward_only, parts, scoring_type

__all__ = ["forward_only", "optimize", "parts", "scoring_type"]
