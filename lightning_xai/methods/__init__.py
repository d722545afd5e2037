"""The methods that are trained, as LightningModules."""

from typing import TYPE_CHECKING

from lightning_xai.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_xai.methods.aha import AHA
    from lightning_xai.methods.base import Method, Outcome, SelfExplaining
    from lightning_xai.methods.bcos import BCos
    from lightning_xai.methods.classification import Classification
    from lightning_xai.methods.diffmask import DiffMask
    from lightning_xai.methods.importance import EA, IA, PA
    from lightning_xai.methods.learned import Learned
    from lightning_xai.methods.mitigation import Mitigation
    from lightning_xai.methods.posthoc import PostHoc
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "AHA",
    "EA",
    "IA",
    "PA",
    "BCos",
    "Classification",
    "DiffMask",
    "Learned",
    "Method",
    "Mitigation",
    "Outcome",
    "PostHoc",
    "SelfExplaining",
]
