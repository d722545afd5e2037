"""How little of an image a map calls important."""

from torch import Tensor

from lightning_xai.core import Attribution
from lightning_xai.metrics.base import ImageMean, unit_values


def sparsity(attribution: Attribution) -> Tensor:
    """Return the mean of each map in [0, 1], as (B, K). Lower is sparser.

    Equation 2 of "What is Important? Internal Interpretability of Models Processing Data with
    Inherent Structure".
    """
    return unit_values(attribution).mean((2, 3))


class Sparsity(ImageMean):
    """The mean of :func:`sparsity` over images.

    Example:
        >>> import torch
        >>> Sparsity()(Attribution(torch.tensor([[[[1.0, 0.5]]]]), torch.tensor([[0]])))
        tensor(0.7500)
    """

    higher_is_better = False

    def update(self, attribution: Attribution) -> None:
        """Add a batch of maps."""
        self.add(sparsity(attribution))
