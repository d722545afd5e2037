"""Methods built on the gradient of a logit with respect to the normalised image."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.checks import check_images
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError, require_positive
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.runner import require_gradient
from lightning_xai.core.seeding import image_generator
from lightning_xai.explainers.settings import Colour, check_choice, check_colour, normalized_colour
from lightning_xai.models.optimize import optimize, parts


def input_gradients(forward: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the (B, K, 3, H, W) gradients of the targets' logits, from one ``forward`` pass."""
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


def quick_gradients(
    model: Classifier,
    size: Sequence[int],
    forward: Callable[[Classifier, Tensor], Tensor] | None = None,
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return :func:`input_gradients` of ``forward``, by default the logits, on the fast path."""
    twin = optimize(model, size)
    logits = twin.logits if forward is None else partial(forward, twin)

    def gradients(inputs: Tensor, targets: Tensor) -> Tensor:
        pieces = parts(model, inputs, backward=True)
        pairs = zip(pieces, targets.split([len(piece) for piece in pieces]), strict=True)
        return torch.cat([input_gradients(logits, *pair) for pair in pairs])

    return gradients


@dataclass(kw_only=True)
class ChannelExplainer(Explainer):
    """A method that scores each colour channel of each pixel. Its map is their sum."""

    def check(self, model: Classifier) -> None:
        """Refuse a network whose gradient leaves out a part of the prediction."""
        require_gradient(model)

    @abstractmethod
    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, 3, H, W) scores, under the same terms as :meth:`attribute`."""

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
        return quick_gradients(model, images.shape[2:])(model.normalize(images), targets).abs()


@dataclass(kw_only=True)
class InputXGradient(ChannelExplainer):
    """The normalised image times its gradient, x ⊙ ∂z/∂x.

    From "Not Just a Black Box: Learning Important Features Through Propagating Activation
    Differences". On a ReLU network without biases the map sums to the logit.
    """

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return x ⊙ ∂z/∂x."""
        inputs = model.normalize(images)
        return inputs[:, None] * quick_gradients(model, images.shape[2:])(inputs, targets)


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
        inputs = model.normalize(images)
        baseline = normalized_colour(model, self.baseline)
        alphas, weights = (inputs.new_tensor(part).split(self.chunk_size) for part in self._nodes())
        gradients_at = quick_gradients(model, images.shape[2:])
        means = inputs.new_zeros(*targets.shape, *inputs.shape[1:])
        for mean, path, classes in zip(means, inputs - baseline, targets, strict=True):
            for alpha, weight in zip(alphas, weights, strict=True):
                points = baseline + alpha.view(-1, 1, 1, 1) * path
                gradients = gradients_at(points, classes.expand(len(points), -1))
                mean += (weight.view(-1, 1, 1, 1, 1) * gradients).sum(0)
        return (inputs - baseline)[:, None] * means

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
            check_images(self.baselines, "baselines")

    def attribute_channels(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over the draws."""
        inputs = model.normalize(images)
        pool = model.mean if self.baselines is None else self.baselines.detach()
        if pool.shape[-2:] not in ((1, 1), inputs.shape[-2:]):
            raise InputError(
                f"Got baselines of shape {tuple(pool.shape)} for images of size "
                f"{tuple(inputs.shape[-2:])}. Give them that size, or (N, 3, 1, 1) for colours."
            )
        gradients_at = quick_gradients(model, images.shape[2:])
        totals = inputs.new_zeros(*targets.shape, *inputs.shape[1:])
        generators = (image_generator(image, self.seed) for image in images)
        for total, image, classes, generator in zip(
            totals, inputs, targets, generators, strict=True
        ):
            alphas = torch.rand(self.samples, 1, 1, 1, generator=generator).to(inputs)
            picks = torch.randint(len(pool), (self.samples,), generator=generator)
            for start in range(0, self.samples, self.chunk_size):
                chunk = slice(start, start + self.chunk_size)
                baselines = model.normalize(pool[picks[chunk]].to(inputs))
                paths = torch.stack([self._noisy(image, generator) - b for b in baselines])
                points = baselines + alphas[chunk] * paths
                gradients = gradients_at(points, classes.expand(len(points), -1))
                total += (paths[:, None] * gradients).sum(0)
        return totals / self.samples

    def _noisy(self, image: Tensor, generator: torch.Generator) -> Tensor:
        if not self.noise:
            return image
        return image + self.noise * torch.randn(image.shape, generator=generator).to(image)
