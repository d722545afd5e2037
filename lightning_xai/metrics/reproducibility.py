"""How much maps change from one training run to the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_xai.core import Attribution, InputError
from lightning_xai.metrics.base import ImageMean, unit_values


def reproducibility(attributions: Sequence[Attribution]) -> Tensor:
    """Return the standard deviation across runs, averaged over patches, as (B, K).

    Equation 3 of "What is Important? Internal Interpretability of Models Processing Data with
    Inherent Structure". The paper leaves the estimator open; this one divides by runs − 1.

    Args:
        attributions: From each run, maps in [0, 1] of the same images in the same order.
    """
    shapes = [tuple(attribution.values.shape) for attribution in attributions]
    if len(shapes) < 2 or len(set(shapes)) > 1:
        raise InputError(
            f"Got maps of shapes {shapes}. Reproducibility needs two or more runs, with the same "
            "images and patch size."
        )
    return torch.stack([unit_values(run) for run in attributions]).std(0).mean((2, 3))


class Reproducibility(ImageMean):
    """The mean of :func:`reproducibility` over images.

    Example:
        >>> maps = [torch.full((1, 1, 2, 2), value) for value in (0.1, 0.2, 0.3)]
        >>> Reproducibility()([Attribution(values, torch.tensor([[0]])) for values in maps])
        tensor(0.1000)
    """

    higher_is_better = False

    def update(self, attributions: Sequence[Attribution]) -> None:
        """Add one batch of images, as each run explains it."""
        self.add(reproducibility(attributions))
