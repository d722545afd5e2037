"""What two similar classes have in common."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core import Classifier, InputError, ModelRunner, UnsupportedModelError
from lightning_xai.core.explainer import method_name
from lightning_xai.explainers.wrapper import PairWrapper
from lightning_xai.models.probing import count_classes


@dataclass(kw_only=True)
class Shared(PairWrapper):
    """The evidence that the target shares with a rival, and not with every class.

    This is the view of shared concepts in "Now you see Me! Attribution Distributions Reveal What is
    Truly Important for a Prediction". The target, the rival and the least probable other class
    compete by the positive parts of their maps. As in ``VAR`` at a low sharpness, a class keeps a
    pixel where it is above the mean of the three. Where both of the first two do, the map is the
    smaller of their values. Elsewhere it is 0.

    Args:
        explainer: The base method. A plain function is wrapped in ``Function``.
        rival: A class's name or index. By default, the most probable class other than the target.
            A target that is this class gets an empty map.

    Example:
        >>> from lightning_xai.explainers import InputXGradient
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> Shared(InputXGradient(), rival=0)(model, torch.rand(1, 3, 4, 4), 2).signed
        False
    """

    prefix = "shared"
    relation = "shared with"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.explainer.class_specific or self.explainer.contrasts_targets:
            raise InputError(
                f"{method_name(self.explainer)} gives a class no map of its own, so it cannot show "
                "what two classes share. Use a class-specific method, such as GradCAM."
            )
        self.signed = False

    def check(self, model: Classifier) -> None:
        """Refuse what the base method refuses, fewer than three outputs, and an unknown rival."""
        if model.image_size is not None:
            _require_third(count_classes(model, model.image_size))
        super().check(model)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps, at the base method's resolution."""
        logits = self._logits(model, images)
        _require_third(logits.shape[1])
        pairs = torch.stack([targets, self.rivals_of(model, images, targets)], 2)
        others = logits[:, None].repeat(1, targets.shape[1], 1).scatter(2, pairs, torch.inf)
        classes = torch.cat([pairs, others.argmin(2, keepdim=True)], 2).flatten(1)
        base, own = self.bounded_base(model, images), ModelRunner.of(model).adopt(classes)
        first, second, far = (
            base.checked_maps(model, images, own).relu().unflatten(1, (-1, 3)).unbind(2)
        )
        weaker, stronger = first.minimum(second), first.maximum(second)
        # In this form, three equal values leave exactly nothing.
        is_kept = weaker - far > stronger - weaker
        is_kept &= (pairs[..., 0] != pairs[..., 1])[..., None, None]
        return (weaker * is_kept).where(far.isfinite(), torch.nan)


def _require_third(classes: int) -> None:
    if classes < 3:
        raise UnsupportedModelError(
            f"Shared tells what two classes have and a third lacks, and this model has {classes}. "
            "Use the base method alone."
        )
