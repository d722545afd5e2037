"""A trial pass, for methods that learn whether they fit a network only by running it."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.explainer import borrowed

_FALLBACK_SIZE = (64, 64)


def trial_pass(model: Classifier, forward: Callable[[Classifier, Tensor], Tensor]) -> None:
    """Run ``forward`` on one blank input, so that it can refuse the model before any real work.

    When the model's image size is unknown, the blank may not fit it. The verdict then waits for
    the first real pass.
    """
    misfits = () if model.image_size else (AssertionError, RuntimeError)
    with borrowed(model) as ready, suppress(*misfits):
        size = (1, 3, *(ready.image_size or _FALLBACK_SIZE))
        blank = torch.zeros(size, dtype=ready.dtype, device=ready.device, requires_grad=True)
        forward(ready, blank.clone())
