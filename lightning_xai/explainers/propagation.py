"""Methods that change the rules of the backward pass."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError, check_int
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.tasks import CLASSIFICATION
from lightning_xai.explainers.cam import GradCAM
from lightning_xai.explainers.gradients import ChannelExplainer, input_gradients
from lightning_xai.models.optimize import optimize
from lightning_xai.models.probing import count_classes, trial_pass
from lightning_xai.models.relevance import relevance_logits
from lightning_xai.models.tracing.interception import guided_logits
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.libra import LibraTrace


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


@dataclass(kw_only=True)
class LRP(ChannelExplainer):
    """Passes a relevance of ±1 from the target back to the pixels, conserving it at each layer.

    From "On Pixel-Wise Explanations for Non-Linear Classifier Decisions by Layer-Wise Relevance
    Propagation". The rules are those that Zennit calls EpsilonPlusFlat, with biases left out:

    - Convolutions share relevance among their positive contributions, with a following BatchNorm
      folded in. The first spreads it evenly over its receptive field, and so does any unit that
      has no positive contribution, where Zennit loses it.
    - Linear layers and residual sums share it among their signed contributions.
    - Average pooling shares it by magnitude, and max pooling gives it to the winner.
    - Activations, and a BatchNorm that follows no convolution, pass it on unchanged.

    Args:
        oriented: Start from −1 where the contributions to the logit have a negative sum, so that
            positive always means for the class. If false, a map holds each pixel's share of that
            sum, as in Zennit, and a positive share of a negative sum is evidence against the
            class. Two classes that share one logit are always oriented.

    Example:
        >>> import torch, torchvision
        >>> model = Classifier(torchvision.models.resnet18(num_classes=5))
        >>> round(float(LRP()(model, torch.rand(1, 3, 32, 32)).values.sum().abs()), 2)
        1.0
    """

    oriented: bool = True

    def check(self, model: Classifier) -> None:
        """Refuse a network that uses an operation without a rule, or cannot be oriented."""
        trial_pass(model, partial(relevance_logits, oriented=self.oriented))

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the relevance that reaches each input."""
        forward = partial(relevance_logits, model, oriented=self.oriented)
        return input_gradients(forward, model.normalize(images), targets)


@dataclass(kw_only=True)
class LibraFullGrad(Explainer):
    """Libra FullGrad+.

    From "LibraGrad: Balancing Gradient Flow for Universally Better Vision Transformer
    Attributions". The backward pass treats attention, norm denominators and activation gates as
    constants, and halves the gradient of a SwiGLU product. A patch's score is input times gradient
    at every block, plus bias times gradient wherever a bias is added to its token. No class token
    is needed. In a zero-shot classifier, the length of the image's embedding is a constant too.
    """

    def check(self, model: Classifier) -> None:
        """Require a vision transformer with a rule for each layer."""
        ViT(model, self, class_token=False).require_known_layers()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) signed maps, in the logit's units."""
        vit = ViT(model, self, class_token=False)
        trace = LibraTrace(vit, model.normalize(images))
        scores = [terms.sum(0) + biases for terms, biases in map(trace.terms, targets.T)]
        maps = torch.stack(scores, dim=1)[..., vit.prefix :].unflatten(-1, trace.grid)
        return vit.placed(maps, images.shape[2:])


@dataclass(kw_only=True)
class LibraContrast(Explainer):
    """Libra FullGrad+ of the last blocks, for the target's logit less the mean of the others.

    It shows what speaks for a class rather than for the other classes, and is made for zero-shot
    models. Their texts have much in common, which the contrast removes. SigLIP's middle blocks turn
    a few background tokens into stores for the whole image, which then get large terms for any
    class, so those blocks are left out. The map says which late tokens carry the evidence, and
    does not follow it back to the pixels. It is not a published method.

    Args:
        start_block: The first block whose terms count, from 0. By default the last two count.

    Example:
        >>> from timm.models import VisionTransformer
        >>> network = VisionTransformer(16, 8, num_classes=2, embed_dim=8, depth=3, num_heads=2)
        >>> maps = LibraContrast()(Classifier(network), torch.rand(1, 3, 16, 16), [[0, 1]]).values
        >>> torch.allclose(maps[0, 0], -maps[0, 1])
        True
    """

    start_block: int | None = None

    tasks = CLASSIFICATION

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_block is not None:
            check_int("start_block", self.start_block, 0)

    def check(self, model: Classifier) -> None:
        """Require a vision transformer with a rule for each layer, and a second class."""
        vit = ViT(model, self, class_token=False)
        vit.require_known_layers()
        vit.start_block(self.start_block)
        if model.task == "multilabel" and model.image_size is not None:
            _require_rivals(count_classes(model, model.image_size))

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) signed maps, in the logit's units."""
        vit = ViT(model, self, class_token=False)
        start = max(vit.depth - 2, 0) if self.start_block is None else self.start_block
        trace = LibraTrace(vit, model.normalize(images), start)
        _require_rivals(count := trace.logits.shape[1])
        own = trace.logits.gather(1, targets)
        leads = own - (trace.logits.sum(1, keepdim=True) - own) / (count - 1)
        scores = [inputs.sum(0) + biases for inputs, biases in map(trace.terms_of, leads.T)]
        maps = torch.stack(scores, dim=1)[..., vit.prefix :].unflatten(-1, trace.grid)
        return vit.placed(maps, images.shape[2:])


def _require_rivals(classes: int) -> None:
    if classes < 2:
        raise UnsupportedModelError(
            "LibraContrast compares a class with the others, and this model has only one. Use "
            "LibraFullGrad, or give a zero-shot model a second class name."
        )
