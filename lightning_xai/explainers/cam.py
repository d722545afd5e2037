"""Class activation maps: a layer's features, weighted by their gradients."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError, check_int, require_valid
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.runner import ModelRunner, require_gradient
from lightning_xai.core.tasks import CLASSIFICATION
from lightning_xai.explainers.perturbation import target_outputs
from lightning_xai.models.optimize import forward_only, optimize
from lightning_xai.models.probing import count_classes, trial_pass
from lightning_xai.models.tracing.features import (
    FeatureLayer,
    check_layer,
    find_layer,
    forward_from,
)


@dataclass
class GradCAM(Explainer):
    """Weights each feature map F_k by the mean gradient of the logit over its cells.

    The map is ReLU(Σ_k w_k F_k), at the layer's resolution. From "Grad-CAM: Visual Explanations
    from Deep Networks via Gradient-based Localization". In a transformer the cells are the patch
    tokens. If the network crops or pads the image, the map has the image's size instead, with the
    cells on the pixels that they stand for and 0 elsewhere.

    Args:
        layer: A name from ``model.network.named_modules()``. By default, the last feature map
            of several cells that the whole prediction passes through.

    Example:
        >>> import timm
        >>> model = Classifier(timm.create_model("resnet10t"))
        >>> GradCAM()(model, torch.rand(1, 3, 64, 96), [[3, 5]]).values.shape
        torch.Size([1, 2, 2, 3])
    """

    layer: str | None = None

    signed = False

    def check(self, model: Classifier) -> None:
        """Refuse an unknown layer and, if the image size is known, one that gives no map."""

        def find(ready: Classifier, blank: Tensor) -> None:
            # The real pass checks the layer again, so a network's path need not be watched here.
            size, name = blank.shape[2:], self.layer
            key = (GradCAM, *size, name)
            layer = ModelRunner.of(ready).memoize(key, lambda: find_layer(ready, size, name))
            require_gradient(ready, layer.name)

        check_layer(model, self.layer)
        if model.image_size is not None:
            trial_pass(model, find)

    def clean_logits(self, model: Classifier, images: Tensor) -> Tensor:
        """Return the logits of the pass from which the maps are made."""
        return self._forward(model, images)[2].detach()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps from one forward pass and K backward passes to the layer."""
        layer, output, logits = self._forward(model, images)
        features = layer.layout.arrange(output.detach())
        maps = []
        for scores in self._explained(logits, targets).unbind(1):
            (gradient,) = torch.autograd.grad(scores.sum(), output, retain_graph=True)
            maps.append(self._map(features, layer.layout.arrange(gradient)))
        return layer.extent.place(torch.stack(maps, 1), images.shape[2:])

    def _explained(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the (B, K) scores whose gradients are taken."""
        return logits.gather(1, targets)

    def _map(self, features: Tensor, gradient: Tensor) -> Tensor:
        """Return (B, h, w) maps from (B, D, h, w) features and their gradient."""
        return torch.einsum("bd,bdhw->bhw", self.weights(features, gradient), features).relu()

    def _forward(self, model: Classifier, images: Tensor) -> tuple[FeatureLayer, Tensor, Tensor]:
        """Return the layer, its output, and logits whose graph starts there."""
        layer = find_layer(model, images.shape[2:], self.layer)
        require_gradient(model, layer.name)

        def forward() -> tuple[Tensor, Tensor]:
            fused = optimize(model, images.shape[2:], keeping=layer.site)
            return forward_from(fused, images, layer)

        return layer, *ModelRunner.of(model).cached(layer, [images], forward)

    def weights(self, features: Tensor, gradient: Tensor) -> Tensor:
        """Return (B, D) weights from (B, D, h, w) features and their gradient."""
        return gradient.mean((2, 3))


@dataclass
class GradCAMPlusPlus(GradCAM):
    """Grad-CAM with w_k = Σ α ReLU(g) over the cells, where g is the gradient of the logit.

    Here α = g² / (2g² + g³ Σ F_k + 1e-6), the closed form for an exponential score in "Grad-CAM++:
    Improved Visual Explanations for Deep Convolutional Networks". Its derivation assumes ReLU
    features; with signed ones, as in transformers, the denominator can come close to zero.

    Args:
        layer: As for ``GradCAM``.
    """

    def weights(self, features: Tensor, gradient: Tensor) -> Tensor:
        """Return (B, D) weights from (B, D, h, w) features and their gradient."""
        totals = features.sum((2, 3), keepdim=True)
        alpha = gradient**2 / (2 * gradient**2 + gradient**3 * totals + 1e-6)
        return torch.where(gradient > 0, alpha * gradient, 0).sum((2, 3))


@dataclass
class LayerCAM(GradCAM):
    """ReLU(Σ_k ReLU(g_k) F_k), where each cell has its own gradient g.

    From "LayerCAM: Exploring Hierarchical Class Activation Maps for Localization". It also suits
    early layers, whose maps are finer. With signed features, as in transformers and ConvNeXt, the
    evidence of a negative feature with a negative gradient is lost.

    Args:
        layer: As for ``GradCAM``.
    """

    def _map(self, features: Tensor, gradient: Tensor) -> Tensor:
        return (gradient.relu() * features).sum(1).relu()


@dataclass
class HiResCAM(GradCAM):
    """Σ_k g_k F_k, where each cell has its own gradient g. The map is signed.

    From "Use HiResCAM instead of Grad-CAM for faithful explanations of convolutional neural
    networks". If only average pooling and a linear layer follow, as after a ResNet's last layer,
    the map sums to the logit less its bias, and its positive part is Grad-CAM.

    Args:
        layer: As for ``GradCAM``.
    """

    signed = True

    def _map(self, features: Tensor, gradient: Tensor) -> Tensor:
        return (gradient * features).sum(1)


@dataclass
class FinerCAM(GradCAM):
    """Grad-CAM of z − γ · mean(z_d), where the rivals d have the logits nearest to the target's z.

    From "Finer-CAM: Spotting the Difference Reveals Finer Details for Visual Explanation". It
    shows what tells the target from similar classes. The subtraction comes before the ReLU.

    Args:
        layer: As for ``GradCAM``.
        gamma: γ. With 0 this is Grad-CAM.
        rivals: How many there are, if the model has that many other classes.
    """

    gamma: float = 0.6
    rivals: int = 3

    tasks = CLASSIFICATION

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid(("gamma", self.gamma, 0 <= self.gamma < float("inf"), "0 or more"))
        check_int("rivals", self.rivals)
        self._pinned_logits: Tensor | None = None

    def check(self, model: Classifier) -> None:
        """Refuse what Grad-CAM refuses, and a single label."""
        super().check(model)
        if model.task == "multilabel" and model.image_size is not None:
            self._count_rivals(count_classes(model, model.image_size))

    def pinned(self, model: Classifier, images: Tensor, targets: Tensor) -> Explainer:
        """Return a copy for these images that keeps the rivals which this model suggests."""
        pinned = copy.copy(self)
        if self._pinned_logits is None:
            pinned._pinned_logits = self.clean_logits(model, images)
        return pinned

    def _explained(self, logits: Tensor, targets: Tensor) -> Tensor:
        known = logits.detach() if self._pinned_logits is None else self._pinned_logits
        gaps = (known[:, None] - known.gather(1, targets)[..., None]).abs()
        nearest = gaps.scatter(2, targets[..., None], torch.inf).argsort(dim=2, stable=True)
        rivals = nearest[..., : self._count_rivals(logits.shape[1])]
        theirs = logits.gather(1, rivals.flatten(1)).view(rivals.shape)
        return logits.gather(1, targets) - self.gamma * theirs.mean(2)

    def _count_rivals(self, classes: int) -> int:
        if classes < 2:
            raise UnsupportedModelError(
                "FinerCAM compares a class with others, and this model has only one. Use GradCAM."
            )
        return min(self.rivals, classes - 1)


@dataclass
class ScoreCAM(GradCAM):
    """ReLU(Σ_k softmax(s)_k F_k), where s_k is the logit of the image masked by feature map k.

    From "Score-CAM: Score-Weighted Visual Explanations for Convolutional Neural Networks". A mask
    is F_k stretched to [0, 1] and enlarged bilinearly, or 0 if F_k is constant. It multiplies the
    normalised image, so what it hides fades to the mean colour. Each channel takes a pass, which
    all targets share: 512 for a ResNet-18.

    Args:
        layer: As for ``GradCAM``.
    """

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps."""
        (layer, output, _), size = self._forward(model, images), images.shape[2:]
        features = layer.layout.arrange(output.detach())
        stretched = peak_of_one(features - features.amin((2, 3), keepdim=True))
        inputs, forward, scores = model.normalize(images), forward_only(model, size), []
        for part in stretched.split(self.copies_per_pass(model, images), 1):
            masks = F.interpolate(layer.extent.place(part, size), size, mode="bilinear")
            scores.append(
                target_outputs(forward, masks.transpose(0, 1)[:, :, None] * inputs, targets)
            )
        maps = torch.einsum("dbk,bdhw->bkhw", torch.cat(scores).softmax(0), features)
        return layer.extent.place(maps.relu(), size)


def peak_of_one(maps: Tensor) -> Tensor:
    """Scale each of some non-negative (B, K, h, w) maps to a peak of 1, unless it is all zeros."""
    peaks = maps.amax((2, 3), keepdim=True)
    return maps / peaks.where(peaks > 0, 1)
