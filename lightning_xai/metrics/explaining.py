"""What the metrics share that run the explainer again."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer, InputError
from lightning_xai.core.explainer import layers_of, method_name
from lightning_xai.metrics.batches import each_batch

T = TypeVar("T")


def check_explainer(explainer: Explainer) -> None:
    """Refuse anything but an explainer."""
    if not isinstance(explainer, Explainer):
        raise InputError(
            f"Got {explainer!r} as the explainer. This metric explains the images again, so give "
            "the Explainer that made the attribution."
        )


def each_explained_batch(
    work: Callable[[Classifier, Tensor, Tensor, Tensor], T],
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
) -> list[T]:
    """As ``each_batch``, in batches that the explainer can take."""
    check_explainer(explainer)
    # Another's method may let the images of a batch change each other's maps.
    is_ours = all(one.is_built_in for one in layers_of(explainer))
    return each_batch(work, model, images, attribution, explainer.chunk_size if is_ours else 1)


def require_own_size(explainer: Explainer, made: Tensor, given: Tensor) -> None:
    """Refuse an attribution that is not of the size that the explainer makes."""
    if made.shape[-2:] != given.shape[-2:]:
        raise InputError(
            f"{method_name(explainer)} gives maps of {tuple(made.shape[-2:])}, and the attribution "
            f"has {tuple(given.shape[-2:])}. Give the explainer's own result, not resized."
        )


def require_single_targets(explainer: Explainer, metric: str) -> None:
    """Refuse a method whose map of a class depends on the other classes that are asked for."""
    if explainer.contrasts_targets:
        raise InputError(
            f"{metric} needs the map of one class alone, and this method contrasts an image's "
            "targets. Give it classes=top, or leave the metric out."
        )
