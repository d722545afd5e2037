"""Letting explainers and metrics reuse each other's passes through one model."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.runner import ModelRunner


@contextmanager
def sharing(model: Classifier) -> Iterator[ModelRunner]:
    """Open a ``ModelRunner``, or use the one that is open, and keep results until the block ends.

    Open a block for each batch of images. Do not change the model, or an explainer's settings,
    inside it.

    Example:
        >>> import torch
        >>> from lightning_xai.explainers import Centre
        >>> from lightning_xai.metrics import deletion, insertion, insertion_minus_deletion
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images = torch.rand(1, 3, 4, 4)
        >>> inputs = model, images, Centre()(model, images)
        >>> with sharing(model) as runner:
        ...     _ = deletion(*inputs), insertion(*inputs)
        ...     before = runner.passes
        ...     _ = insertion_minus_deletion(*inputs)
        >>> runner.passes - before
        0
    """
    with ModelRunner.opened(model) as runner, runner.scope(shares=True):
        yield runner
