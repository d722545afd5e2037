"""Training a B-cos network, and its own explanations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Attribution, Batch, Classifier, InputError
from lightning_xai.core.checks import check_classes, check_images
from lightning_xai.core.errors import check_choice
from lightning_xai.core.unused import refuse_unused
from lightning_xai.methods.base import Outcome, SelfExplaining, top_outputs
from lightning_xai.methods.bcos.network import BCosResNet, Block, alpha, colours, contributions
from lightning_xai.methods.supervised import Supervised


class BCos(Supervised, SelfExplaining):
    """A B-cos ResNet, trained from scratch by binary cross-entropy. By default a ResNet-18.

    From "B-cos Alignment for Inherently Interpretable CNNs and Vision Transformers". For each image
    the network is one linear map, whose weights are the explanation. A regression is trained by
    squared error, and its contributions add up to the prediction less the training split's mean.

    Args:
        block: ``basic``, or ``bottleneck``, whose outputs are four times its width.
        depths: The blocks in each stage. Bottlenecks in ``[3, 4, 6, 3]`` make a ResNet-50.
        widths: The channels in each stage.
        stem_width: The channels of the first layer.
        stem_size: The side of its kernels.
        exponent: The paper's B. Higher values reward alignment more, and 1 is a linear network.
        temperature: Divides the last layer's output.
        explanation: ``contributions``, which add up to the logit less a constant, or ``alpha``, the
            opacity of the coloured explanation.
        alpha_window: The side of the square over which alpha is averaged, in pixels.

    Example:
        >>> module = BCos(depths=[1], widths=[8], stem_width=8, num_classes=3).eval()
        >>> images, targets = torch.rand(1, 3, 16, 16), torch.tensor([[2]])
        >>> total = module.attribute(images, targets).sum() + module.network.offset
        >>> torch.allclose(total, module(images)[0, 2], atol=1e-4)
        True
    """

    adjustable = ("explanation", "alpha_window")
    class_specific = True
    signed = True

    def __init__(
        self,
        block: Block = "basic",
        depths: Sequence[int] = (2, 2, 2, 2),
        widths: Sequence[int] = (64, 128, 256, 512),
        stem_width: int = 64,
        stem_size: int = 7,
        exponent: float = 2.0,
        temperature: float = 1.0,
        explanation: Literal["contributions", "alpha"] = "contributions",
        alpha_window: int = 15,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_choice("explanation", explanation, ("contributions", "alpha"))
        if alpha_window < 1 or alpha_window % 2 != 1:
            raise InputError(f"alpha_window is {alpha_window}. Give an odd number, such as 15.")
        self.explanation, self.alpha_window = explanation, alpha_window
        self.signed = explanation == "contributions"  # type: ignore[misc]
        network = BCosResNet(
            self.num_classes,
            block,
            depths,
            widths,
            stem_width,
            stem_size,
            exponent,
            temperature,
            self.task,
            self.channels,
        )
        self.adopt(Classifier(network, [0.0] * self.channels, [1.0] * self.channels))

    @property
    def network(self) -> BCosResNet:
        """The network."""
        network = self.model.network
        assert isinstance(network, BCosResNet)
        return network

    def require_effect(self, changes: dict[str, Any], scored: bool) -> None:
        """Refuse ``alpha_window`` where only contributions are made."""
        if not scored and self.explanation != "alpha" and "alpha_window" in changes:
            cause = "unless explanation is alpha"
            refuse_unused(BCos, cause, alpha_window=changes["alpha_window"])

    def losses(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return each image's mean binary cross-entropy against 1 for its label and 1/C elsewhere.

        A class without evidence has the sigmoid 1/C, so none is pushed to find evidence against it.
        The other tasks have their usual losses.
        """
        if self.task != "multiclass":
            return super().losses(logits, labels, smoothing)
        classes = self.num_classes
        wanted = torch.full_like(logits, 1 / classes)
        wanted = wanted.scatter(1, labels[:, None], 1 - smoothing + smoothing / classes)
        return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)

    def linear_maps(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the (B, K, 2·channels, H, W) weights of (r, g, b, 1−r, 1−g, 1−b), for RGB."""
        check_images(images, channels=self.channels)
        if targets.ndim != 2 or len(targets) != len(images) or not targets.numel():
            raise InputError(
                f"Got targets of shape {tuple(targets.shape)} for {len(images)} images. Give "
                f"({len(images)}, K); for one class each, pass targets[:, None]."
            )
        check_classes("Target", targets, self.num_classes)
        return self.network.linear_maps(images.to(self.model.dtype), targets)

    def attribute(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the (B, K, H, W) maps that ``explanation`` names."""
        weights = self.linear_maps(images, targets)
        if self.explanation == "alpha":
            return alpha(weights, images, self.alpha_window)
        return contributions(weights, images)

    def colour_explanation(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the paper's pictures, as (B, K, 4, H, W) RGBA in [0, 1]."""
        if self.channels not in (1, 3):
            raise InputError(
                f"Images of {self.channels} channels have no colours. Use attribute instead."
            )
        weights = self.linear_maps(images, targets)
        opacity = alpha(weights, images, self.alpha_window)
        return torch.cat([colours(weights).expand(-1, -1, 3, -1, -1), opacity[:, :, None]], 2)

    def predict_step(self, batch: Batch, batch_idx: int) -> Outcome:
        """Return the predictions and their maps, which validation and tests do not compute."""
        outcome = super().predict_step(batch, batch_idx)
        targets = top_outputs(outcome.probabilities, self.task)
        maps = self.attribute(batch.images, targets)
        return replace(outcome, attribution=Attribution(maps, targets, self.signed))
