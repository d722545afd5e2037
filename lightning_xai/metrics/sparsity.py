"""How little of an image a map calls important."""

from typing import Any

from torch import Tensor

from lightning_xai.core import Attribution, InputError
from lightning_xai.metrics.base import Scores
from lightning_xai.metrics.patches import PatchMetric
from lightning_xai.metrics.views import if_finite, raw_maps


def sparsity(attribution: Attribution, images: Tensor | None = None, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`Sparsity` with these settings."""
    return Sparsity(**settings).scores(attribution, images).values


class Sparsity(PatchMetric):
    """The mean importance. Lower is sparser.

    Equation 2 of "What is Important? Internal Interpretability of Models Processing Data with
    Inherent Structure".

    Example:
        >>> import torch
        >>> Sparsity()(Attribution(torch.tensor([[[[1.0, 0.5]]]]), torch.tensor([[0]])))
        tensor(0.7500)
    """

    higher_is_better = False

    def scores(self, attribution: Attribution, images: Tensor | None = None) -> Scores:
        """Score maps. A ``patch_size`` needs the images too, for their size."""
        maps = raw_maps(attribution, images)
        if images is None and self.patch_size is not None:
            raise InputError(
                f"patch_size is {self.patch_size} pixels, and a map does not tell the size of its "
                "image. Pass images too."
            )
        size = (maps if images is None else images).shape[2:]
        return Scores(if_finite(self.importance(attribution, size).mean((2, 3)), maps))
