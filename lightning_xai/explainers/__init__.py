"""Explanation methods that need no training."""

from lightning_xai.core import Explainer
from lightning_xai.explainers.attention import (
    AttentionGradCAM,
    AttentionGradient,
    BidirectionalAttention,
    LeGrad,
    TransitionAttention,
)
from lightning_xai.explainers.cam import (
    FinerCAM,
    GradCAM,
    GradCAMPlusPlus,
    HiResCAM,
    LayerCAM,
    ScoreCAM,
)
from lightning_xai.explainers.contrast import Contrast
from lightning_xai.explainers.controls import Centre, Edges, Random
from lightning_xai.explainers.fusion import FusedCAM, FusedLibra
from lightning_xai.explainers.gradients import (
    GradientSHAP,
    InputXGradient,
    IntegratedGradients,
    Saliency,
)
from lightning_xai.explainers.greedy import GreedyInsertion
from lightning_xai.explainers.perturbation import RISE, TIS, Occlusion
from lightning_xai.explainers.propagation import (
    LRP,
    GuidedBackprop,
    GuidedGradCAM,
    LibraContrast,
    LibraFullGrad,
)
from lightning_xai.explainers.rollout import (
    GenericRelevance,
    GradRollout,
    InFlow,
    Rollout,
    TransformerLRP,
)
from lightning_xai.explainers.shared import Shared
from lightning_xai.explainers.smoothing import SmoothGrad
from lightning_xai.explainers.var import VAR

__all__ = [
    "LRP",
    "RISE",
    "TIS",
    "VAR",
    "AttentionGradCAM",
    "AttentionGradient",
    "BidirectionalAttention",
    "Centre",
    "Contrast",
    "Edges",
    "Explainer",
    "FinerCAM",
    "FusedCAM",
    "FusedLibra",
    "GenericRelevance",
    "GradCAM",
    "GradCAMPlusPlus",
    "GradRollout",
    "GradientSHAP",
    "GreedyInsertion",
    "GuidedBackprop",
    "GuidedGradCAM",
    "HiResCAM",
    "InFlow",
    "InputXGradient",
    "IntegratedGradients",
    "LayerCAM",
    "LeGrad",
    "LibraContrast",
    "LibraFullGrad",
    "Occlusion",
    "Random",
    "Rollout",
    "Saliency",
    "ScoreCAM",
    "Shared",
    "SmoothGrad",
    "TransformerLRP",
    "TransitionAttention",
]
