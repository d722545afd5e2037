"""Class activation maps: a layer's features, weighted by their gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.runner import ModelRunner, require_gradient
from lightning_xai.models.optimize import optimize
from lightning_xai.models.probing import trial_pass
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
        for scores in logits.gather(1, targets).unbind(1):
            (gradient,) = torch.autograd.grad(scores.sum(), output, retain_graph=True)
            weights = self.weights(features, layer.layout.arrange(gradient))
            maps.append(torch.einsum("bd,bdhw->bhw", weights, features))
        return layer.extent.place(torch.stack(maps, 1).relu(), images.shape[2:])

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
