"""Removing what a map marks, and reading what the model then says of each target.

This is the two-class intervention of "Now you see Me! Attribution Distributions Reveal What is
Truly Important for a Prediction".
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_xai.core import Classifier, Task
from lightning_xai.metrics.maps import are_finite, rectify_and_resize


def marked_pixels(maps: Tensor, size: Sequence[int], share: float) -> Tensor:
    """Return where (..., h, w) maps are highest and positive, as at most this share of (H, W).

    Equal pixels stay together, so a constant map marks nothing.

    Example:
        >>> marked_pixels(torch.tensor([[3.0, -1.0, 2.0, 2.0]]), (1, 4), 0.5)
        tensor([[ True, False, False, False]])
    """
    values = rectify_and_resize(maps, "keep", tuple(size)).flatten(-2)
    last_kept = values.topk(int(share * values.shape[-1]) + 1).values[..., -1:]
    return (values > last_kept.clamp(min=0)).unflatten(-1, tuple(size))


@torch.no_grad()
def outputs_without(model: Classifier, images: Tensor, maps: Tensor, share: float) -> Tensor:
    """Return (B, K, C) predictions, with the mean colour on what each (B, K, h, w) map marks."""
    masks = marked_pixels(maps, images.shape[2:], share)
    changed = (torch.where(mask[:, None], model.mean, images) for mask in masks.unbind(1))
    outputs = torch.stack([model.predictions(model(one).float()) for one in changed], 1)
    return outputs.where(are_finite(maps)[..., None], torch.nan)


def removed(marked: Tensor) -> str:
    """Say how much of the image an (H, W) mask removes."""
    return f"{marked.float().mean():.1%} removed" if marked.any() else "Nothing removed"


def change(
    targets: Sequence[int], before: Tensor, after: Tensor, name: Callable[[int], str], task: Task
) -> str:
    """Say how the targets' (C,) predictions moved. A single class gets its strongest rival too."""
    if after.isnan().all():
        return "the map is not finite"
    shown = [*targets]
    if len(shown) == 1 and task != "regression":
        shown += [one for one in before.argsort(descending=True).tolist() if one != shown[0]][:1]

    def number(value: Tensor) -> str:
        return f"{value:.4g}" if task == "regression" else f"{100 * value:.3g}%"

    arrow = "\N{NO-BREAK SPACE}→\N{NO-BREAK SPACE}"
    return "; ".join(f"{name(at)} {number(before[at])}{arrow}{number(after[at])}" for at in shown)
