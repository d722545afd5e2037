"""Guided backpropagation, alone and masked by Grad-CAM."""

from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.explainers.cam import GradCAM
from lightning_xai.explainers.gradients import ChannelExplainer, input_gradients
from lightning_xai.models.optimize import optimize
from lightning_xai.models.probing import trial_pass
from lightning_xai.models.tracing.interception import guided_logits


@dataclass(kw_only=True)
class GuidedBackprop(ChannelExplainer):
    """The size of the gradient, with its negative part dropped at every activation.

    From "Striving for Simplicity: The All Convolutional Net", which covers only ReLU. For GELU,
    SiLU and their relatives this extends the rule as [g · df/dx]₊, which is the same for ReLU.
    Sigmoid gates, tanh and softmax keep their true gradient.

    Args:
        absolute: Take each colour channel's magnitude, as ``Saliency`` does. The sign says whether
            a brighter pixel would help, and not whether the pixel is evidence: a dark object is
            mostly negative. If false, the map is Captum's, and metrics read that sign as evidence.
    """

    absolute: bool = True

    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.signed = not self.absolute

    def check(self, model: Classifier) -> None:
        """Refuse a network without activations."""
        trial_pass(model, guided_logits)

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the guided gradient."""
        forward = partial(guided_logits, optimize(model, images.shape[2:]))
        gradients = input_gradients(forward, model.normalize(images), targets)
        return gradients.abs() if self.absolute else gradients


@dataclass(kw_only=True)
class GuidedGradCAM(ChannelExplainer):
    """Guided backpropagation times the Grad-CAM map, upsampled bilinearly.

    From "Grad-CAM: Visual Explanations from Deep Networks via Gradient-based Localization".

    Args:
        layer: The name of Grad-CAM's layer. By default it is found.
        absolute: As for ``GuidedBackprop``.
    """

    layer: str | None = None
    absolute: bool = True

    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.signed = not self.absolute

    def check(self, model: Classifier) -> None:
        """Refuse a network that either method refuses."""
        GuidedBackprop().check(model)
        GradCAM(layer=self.layer).check(model)

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the product."""
        guided = GuidedBackprop(absolute=self.absolute).attribute_channels(model, images, targets)
        cam = GradCAM(layer=self.layer)
        coarse = cam.attribute(model, images, targets)
        return guided * F.interpolate(coarse, images.shape[-2:], mode="bilinear")[:, :, None]
