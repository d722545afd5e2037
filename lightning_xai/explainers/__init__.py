"""Explanation methods that need no training."""

from lightning_xai.core import Explainer
from lightning_xai.explainers.attention import AttentionGradCAM, AttentionGradient
from lightning_xai.explainers.cam import GradCAM, GradCAMPlusPlus
from lightning_xai.explainers.controls import Centre, Edges, Random
from lightning_xai.explainers.gradients import (
    GradientSHAP,
    InputXGradient,
    IntegratedGradients,
    Saliency,
)
from lightning_xai.explainers.guided import GuidedBackprop, GuidedGradCAM
from lightning_xai.explainers.inflow import InFlow
from lightning_xai.explainers.libra import LibraFullGrad
from lightning_xai.explainers.lrp import LRP
from lightning_xai.explainers.occlusion import Occlusion
from lightning_xai.explainers.rise import RISE
from lightning_xai.explainers.rollout import GenericRelevance, GradRollout, Rollout
from lightning_xai.explainers.tis import TIS
from lightning_xai.explainers.transformer_lrp import TransformerLRP
from lightning_xai.explainers.transition import BidirectionalAttention, TransitionAttention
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
    "Edges",
    "Explainer",
    "GenericRelevance",
    "GradCAM",
    "GradCAMPlusPlus",
    "GradRollout",
    "GradientSHAP",
    "GuidedBackprop",
    "GuidedGradCAM",
    "InFlow",
    "InputXGradient",
    "IntegratedGradients",
    "LibraFullGrad",
    "Occlusion",
    "Random",
    "Rollout",
    "Saliency",
    "TransformerLRP",
    "TransitionAttention",
]
