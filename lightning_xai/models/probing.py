"""Trial passes, for what can be learned about a network only by running it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_xai.core.checks import explaining_size_errors
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError
from lightning_xai.core.runner import frozen_eval

_FALLBACK_SIZE = (64, 64)


def trial_pass(model: Classifier, forward: Callable[[Classifier, Tensor], object]) -> None:
    """Run ``forward`` on one blank input, so that it can refuse the model before any real work.

    When the model's image size is unknown, the blank may not fit it. The verdict then waits for
    the first real pass.
    """
    with frozen_eval(model) as ready:
        size = (1, ready.channels, *(ready.image_size or _FALLBACK_SIZE))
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


def count_classes(model: Classifier, size: Sequence[int]) -> int:
    """Return how many logits a blank image of (H, W) gets. A size that does not fit is refused."""
    with frozen_eval(model, size) as ready, torch.no_grad():
        blank = torch.zeros(1, ready.channels, *size, dtype=ready.dtype, device=ready.device)
        with explaining_size_errors(ready, blank):
            return ready(blank).shape[1]


def has_one_logit(model: Classifier, inputs: Tensor) -> bool:
    """Return whether the network gives a single output for each of these inputs."""
    return model.output_rows(model.network(inputs), len(inputs)).shape[1] == 1
