"""The fast path: a classifier's twin, where ``Classifier.speed`` allows one and it agrees."""

from lightning_xai.models.fast.choosing import quick
from lightning_xai.models.fast.passes import forward_only, parts, scoring_type

__all__ = ["forward_only", "parts", "quick", "scoring_type"]
