"""Methods built on the gradient of a logit with respect to the normalised image."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.checks import check_images
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import (
    InputError,
    UnsupportedModelError,
    check_choice,
    require_positive,
)
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.hardware import to_device
from lightning_xai.core.references import Colour, check_colour, normalized_colour
from lightning_xai.core.runner import ModelRunner, require_gradient
from lightning_xai.core.seeding import image_generators
from lightning_xai.models.optimize import optimize


def input_gradients(forward: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the (B, K, C, H, W) gradients of the targets' logits, from one ``forward`` pass."""
    inputs = inputs.detach().requires_grad_()
    # The copy lets a network start with an in-place operation.
    logits = forward(inputs.clone())
    if not logits.requires_grad:
        raise UnsupportedModelError(
            "No gradient leads from the logits back to the image. Take torch.no_grad() and "
            "detach() out of the network's forward, or use Occlusion or RISE."
        )
    scores = logits.gather(1, targets).sum(0)
    return torch.stack([torch.autograd.grad(s, inputs, retain_graph=True)[0] for s in scores], 1)


def clean_gradients(model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
    """Return :func:`input_gradients` at the images themselves, once for all methods that ask."""

    def compute() -> Tensor:
        fused = optimize(model, images.shape[2:])
        return input_gradients(fused.logits, model.normalize(images), targets)

    return ModelRunner.of(model).cached(clean_gradients, [images, targets], compute)


def _gradients_at(fused: Classifier, points: Tensor, targets: Tensor) -> Tensor:
    """Return (n, B, K, C, H, W) gradients at (n, B, C, H, W) points, from one pass."""
    gradients = input_gradients(fused.logits, points.flatten(0, 1), targets.repeat(len(points), 1))
    return gradients.unflatten(0, points.shape[:2])


@dataclass(kw_only=True)
class ChannelExplainer(Explainer):
    """A method that scores each colour channel of each pixel. Its map is their sum."""

    def check(self, model: Classifier) -> None:
        """Refuse a network whose gradient leaves out a part of the prediction."""
        require_gradient(model)

    @abstractmethod
    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, C, H, W) scores, under the same terms as :meth:`attribute`."""

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, H, W) maps."""
        return self.attribute_channels(model, images, targets).sum(2)


@dataclass(kw_only=True)
class Saliency(ChannelExplainer):
    """The size of the gradient, |∂z/∂x|.

    From "Deep Inside Convolutional Networks: Visualising Image Classification Models and Saliency
    Maps". The paper takes the largest colour channel; this takes their sum.
    """

    signed = False

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return |∂z/∂x|."""
        return clean_gradients(model, images, targets).abs()


@dataclass(kw_only=True)
class InputXGradient(ChannelExplainer):
    """The normalised image times its gradient, x ⊙ ∂z/∂x.

    From "Not Just a Black Box: Learning Important Features Through Propagating Activation
    Differences". On a ReLU network without biases the map sums to the logit.
    """

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return x ⊙ ∂z/∂x."""
        return model.normalize(images)[:, None] * clean_gradients(model, images, targets)


@dataclass(kw_only=True)
class IntegratedGradients(ChannelExplainer):
    """(x − b) times the mean gradient on the line from a baseline b to the image x.

    From "Axiomatic Attribution for Deep Networks". The map's sum approaches z(x) − z(b).

    Args:
        steps: The number of points on the line.
        quadrature: ``"gauss-legendre"``, or ``"even"`` for evenly spaced points of equal weight,
            both ends included.
        baseline: A grey level or (r, g, b) in [0, 1]. By default it is the model's mean colour,
            which is 0 after normalisation; the paper's black is 0.0.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> image = torch.rand(1, 3, 4, 4)
        >>> total = IntegratedGradients(steps=4)(model, image, 2).values.sum()
        >>> torch.allclose(total, (model(image) - model(0 * image))[0, 2], atol=1e-5)
        True
    """

    steps: int = 50
    quadrature: Literal["gauss-legendre", "even"] = "gauss-legendre"
    baseline: Colour = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(steps=self.steps)
        check_choice("quadrature", self.quadrature, ("gauss-legendre", "even"))
        check_colour(self.baseline)
        if self.quadrature == "even" and self.steps < 2:
            raise InputError("steps is 1, but the even rule takes both ends. Give 2 or more.")

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (x − b) ⊙ ∫ ∇z(b + α(x − b)) dα."""
        baseline = normalized_colour(model, self.baseline)
        paths, fused = model.normalize(images) - baseline, optimize(model, images.shape[2:])
        nodes = to_device(np.stack(self._nodes()), paths.device, paths.dtype)
        means = paths.new_zeros(*targets.shape, *paths.shape[1:])
        for alphas, weights in nodes.split(self.copies_per_pass(model, images), dim=1):
            gradients = _gradients_at(
                fused, baseline + alphas.view(-1, 1, 1, 1, 1) * paths, targets
            )
            means += (weights.view(-1, 1, 1, 1, 1, 1) * gradients).sum(0)
        return paths[:, None] * means

    def _nodes(self) -> tuple[np.ndarray, np.ndarray]:
        if self.quadrature == "even":
            return np.linspace(0, 1, self.steps), np.full(self.steps, 1 / self.steps)
        nodes, weights = np.polynomial.legendre.leggauss(self.steps)
        return (nodes + 1) / 2, weights / 2


@dataclass(kw_only=True)
class GradientSHAP(ChannelExplainer):
    """The mean of (u − b) ⊙ ∇z(b + α(u − b)) over random baselines b, α and noisy images u.

    It estimates the values of "A Unified Approach to Interpreting Model Predictions" by expected
    gradients, with α uniform on [0, 1].

    Args:
        samples: The number of draws for each image.
        noise: The standard deviation of the Gaussian noise added to the normalised image.
        baselines: (N, 3, H, W) images or (N, 3, 1, 1) colours in [0, 1] to draw from. By default
            there is one, the model's mean colour.
        seed: Combined with each image's pixels.
    """

    samples: int = 32
    noise: float = 0.0
    baselines: Tensor | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(samples=self.samples)
        if not self.noise >= 0:
            raise InputError(f"noise is {self.noise}. Give a standard deviation of 0 or more.")
        if self.baselines is not None:
            # Their channels are checked against the model's, later.
            stacked = isinstance(self.baselines, Tensor) and self.baselines.ndim == 4
            check_images(self.baselines, "baselines", self.baselines.shape[1] if stacked else 3)

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over the draws."""
        inputs = model.normalize(images)
        pool = model.mean if self.baselines is None else self.baselines.detach()
        if pool.shape[1:] not in ((model.channels, 1, 1), inputs.shape[1:]):
            raise InputError(
                f"Got baselines of shape {tuple(pool.shape)} for images of shape "
                f"{tuple(inputs.shape[1:])}. Give them that size and those channels, or "
                f"(N, {model.channels}, 1, 1) for colours."
            )
        fused, generators = optimize(model, images.shape[2:]), image_generators(images, self.seed)
        alphas = torch.stack([torch.rand(self.samples, generator=one) for one in generators], 1)
        alphas = to_device(alphas, inputs.device, inputs.dtype)[..., None, None, None]
        picks = [torch.randint(len(pool), (self.samples,), generator=one) for one in generators]
        chosen = to_device(torch.stack(picks, 1), pool.device)
        totals = inputs.new_zeros(*targets.shape, *inputs.shape[1:])
        count = self.copies_per_pass(model, images)
        for alpha, pick in zip(alphas.split(count), chosen.split(count), strict=True):
            baselines = model.normalize(to_device(pool[pick], inputs.device, inputs.dtype))
            paths = torch.stack([self._noisy(inputs, generators) - b for b in baselines])
            gradients = _gradients_at(fused, baselines + alpha * paths, targets)
            totals += (paths[:, :, None] * gradients).sum(0)
        return totals / self.samples

    def _noisy(self, inputs: Tensor, generators: list[torch.Generator]) -> Tensor:
        if not self.noise:
            return inputs
        draws = torch.stack([torch.randn(inputs.shape[1:], generator=one) for one in generators])
        return inputs + self.noise * to_device(draws, inputs.device, inputs.dtype)
