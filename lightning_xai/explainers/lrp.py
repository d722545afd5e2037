"""Layer-wise relevance propagation for ResNets and DenseNets."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.explainers.gradients import ChannelExplainer, input_gradients
from lightning_xai.models.probing import trial_pass
from lightning_xai.models.relevance import relevance_logits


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
            class. A network with one logit is always oriented.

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
