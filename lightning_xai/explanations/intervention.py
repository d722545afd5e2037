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
    """Say how the targets' (C,) predictions moved, a line each. A lone class gets its top rival."""
    if after.isnan().all():
        return "the map is not finite"
    shown = [*targets]
    if len(shown) == 1 and task != "regression":
        shown += [one for one in before.argsort(descending=True).tolist() if one != shown[0]][:1]
    return "\n".join(
        f"{name(at)}: {output_text(before[at], task)} → {output_text(after[at], task)}"
        for at in shown
    )


def output_text(value: Tensor | float, task: Task) -> str:
    """Return a probability or a regression's value as a caption has it.

    Example:
        >>> [output_text(p, "multiclass") for p in (0.9062, 0.000342, 1e-7)]
        ['90.6%', '0.03%', '<0.01%']
    """
    if task == "regression":
        return f"{value:,.4g}"
    return "<0.01%" if value < 1e-4 else format(value, ".2%" if value < 1e-3 else ".1%")
