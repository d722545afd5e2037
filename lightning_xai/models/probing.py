"""A trial pass, for methods that learn whether they fit a network only by running it."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_xai.core.borrowing import borrowed
from lightning_xai.core.checks import explaining_size_errors
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError

_FALLBACK_SIZE = (64, 64)


def trial_pass(model: Classifier, forward: Callable[[Classifier, Tensor], object]) -> None:
    """Run ``forward`` on one blank input, so that it can refuse the model before any real work.

    When the model's image size is unknown, the blank may not fit it. The verdict then waits for
    the first real pass.
    """
    with borrowed(model) as ready:
        size = (1, 3, *(ready.image_size or _FALLBACK_SIZE))
        blank = torch.zeros(size, dtype=ready.dtype, device=ready.device, requires_grad=True)
        if ready.image_size:
            with explaining_size_errors(ready, blank):
                forward(ready, blank.clone())
            return
        try:
            forward(ready, blank.clone())
        except InputError:
            raise
        except (AssertionError, RuntimeError, ValueError):
            return


def has_one_logit(model: Classifier, inputs: Tensor) -> bool:
    """Return whether the network gives a single output for each of these inputs."""
    output = model.network(inputs)
    model.as_logits(output)
    return getattr(output, "logits", output).numel() == len(inputs)
