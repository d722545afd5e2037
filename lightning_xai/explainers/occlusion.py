"""Occlusion: cover one window at a time and watch the logit."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError, require_positive
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.hardware import to_device
from lightning_xai.explainers.colours import Colour, check_colour, normalized_colour
from lightning_xai.models.optimize import forward_only


def target_outputs(forward: Callable[[Tensor], Tensor], copies: Tensor, targets: Tensor) -> Tensor:
    """Return the (n, B, K) outputs of (B, K) targets for (n, B, 3, H, W) copies, from one pass."""
    outputs = forward(copies.flatten(0, 1)).unflatten(0, copies.shape[:2])
    return outputs.gather(2, targets.expand(len(copies), -1, -1))


@dataclass(kw_only=True)
class Occlusion(Explainer):
    """Gives each pixel the mean fall in the logit over the windows that cover it.

    From "Visualizing and Understanding Convolutional Networks", which plots the probability. The
    last window of a row or column may hang over the border, so that every pixel is covered.

    Args:
        window: The side of the square window, in pixels.
        stride: The step between windows, in pixels.
        baseline: What fills the window: a grey level or (r, g, b) in [0, 1]. By default it is the
            model's mean colour.
    """

    window: int = 16
    stride: int = 8
    baseline: Colour = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(window=self.window, stride=self.stride)
        check_colour(self.baseline)
        if self.stride > self.window:
            raise InputError(
                f"A stride of {self.stride} leaves gaps between windows of {self.window}. Give a "
                f"stride of at most {self.window}."
            )

    def check(self, model: Classifier) -> None:
        """Refuse a window that is larger than the images, if their size is known."""
        if model.image_size is not None:
            self._require_fit(*model.image_size)

    @torch.no_grad()
    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, H, W) mean falls."""
        height, width = images.shape[-2:]
        self._require_fit(height, width)
        inputs = model.normalize(images)
        baseline = normalized_colour(model, self.baseline)
        forward = forward_only(model, (height, width))
        clean = forward(inputs.clone()).gather(1, targets)
        totals = images.new_zeros(*targets.shape, height, width)
        counts = images.new_zeros(height, width)
        for windows in self._windows(images, self.copies_per_pass(model, images)):
            counts += windows.sum(0)
            covered = torch.where(windows[:, None, None], baseline, inputs)
            falls = clean - target_outputs(forward, covered, targets)
            totals += torch.einsum("nbk,nhw->bkhw", falls, windows.to(falls))
        return totals / counts

    def _require_fit(self, height: int, width: int) -> None:
        if self.window > min(height, width):
            raise UnsupportedModelError(
                f"A window of {self.window} does not fit in images of {height}×{width}. Give a "
                "smaller window and stride."
            )

    def _windows(self, images: Tensor, count: int) -> Iterator[Tensor]:
        """Yield boolean (n, H, W) windows, at most ``count`` at a time."""
        (height, width), device = images.shape[-2:], images.device
        starts = (range(0, s - self.window + self.stride, self.stride) for s in (height, width))
        for chunk in to_device(list(itertools.product(*starts)), device).split(count):
            rows = torch.arange(height, device=device)[:, None] - chunk[:, 0, None, None]
            columns = torch.arange(width, device=device) - chunk[:, 1, None, None]
            yield (rows >= 0) & (rows < self.window) & (columns >= 0) & (columns < self.window)
