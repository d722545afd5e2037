"""Running a model on altered copies of an image, each of them once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_xai.core import (
    Attribution,
    Classifier,
    Explainer,
    InputError,
    derive_seed,
    image_generator,
)
from lightning_xai.core.checks import (
    check_classes,
    check_classifier,
    check_images,
    explaining_size_errors,
)
from lightning_xai.core.references import Reference, reference_images
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.sharing import digest, shared
from lightning_xai.metrics.views import Negatives, raw_maps, viewed
from lightning_xai.models.optimize import forward_only

T = TypeVar("T")


class Keyed(NamedTuple):
    """A tensor with the digest of its content."""

    values: Tensor
    key: bytes

    @classmethod
    def of(cls, values: Tensor) -> "Keyed":
        """Return the tensor with its digest."""
        return cls(values, digest(values))


class Probe:
    """One image before a model. What is learned about the pair lasts as long as it is shared.

    Args:
        model: In eval mode.
        image: (3, H, W), on the model's device and of its type.
        chunk_size: The most altered copies that exist at a time.
        forward: From :func:`forward_only`, for probes that have it in common.
    """

    def __init__(
        self,
        model: Classifier,
        image: Tensor,
        chunk_size: int,
        forward: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.model, self.image, self.chunk_size = model, Keyed.of(image), chunk_size
        self._forward = forward or forward_only(model, image.shape[1:], scoring=True)
        # One growing table, since passes that are shared one by one could not be batched.
        self._known: dict[Hashable, Any] = shared(model, (Probe, self.image.key), dict)

    @property
    def classes(self) -> int:
        """How many classes the model has."""
        return len(self.model.class_names or self.read_one(self.image))

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return ``compute()``, which runs once for this image and key."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    @torch.no_grad()
    def read(self, copies: Sequence[tuple[Hashable, Callable[[], Tensor]]]) -> Tensor:
        """Return (P, C) log-probabilities for copies, each a key and a way to make it."""
        missing = list({key: make for key, make in copies if key not in self._known}.items())
        for start in range(0, len(missing), self.chunk_size):
            chunk = dict(missing[start : start + self.chunk_size])
            logits = self._forward(torch.stack([make() for make in chunk.values()]))
            self._known.update(zip(chunk, logits.log_softmax(1), strict=True))
        return torch.stack([self._known[key] for key, _ in copies])

    def read_one(self, picture: Keyed) -> Tensor:
        """Return the (C,) log-probabilities of a whole picture."""
        return self.read([(picture.key, lambda: picture.values)])[0]

    def reference(self, kind: Reference, seed: int) -> Keyed:
        """Return the image's (3, H, W) reference."""
        images = self.image.values[None]
        return self.once(
            (kind, seed), lambda: Keyed.of(reference_images(self.model, images, kind, seed)[0])
        )

    def ranks(self, values: Tensor, negatives: Negatives, seed: int) -> Keyed:
        """Return each pixel's (H, W) place by falling value in an (h, w) map, counted from 0.

        Equal pixels come in a random order, which is the same for all maps of this image.
        """
        image = self.image.values
        size = image.shape[1:]

        def shuffle() -> Tensor:
            generator = image_generator(image, derive_seed(seed, "ties"))
            return torch.randperm(size.numel(), generator=generator).to(image.device)

        def rank() -> Keyed:
            shuffled = self.once(("ties", seed), shuffle)
            pixels = viewed(values, negatives, size).flatten()[shuffled]
            order = shuffled[pixels.argsort(descending=True, stable=True)]
            places = torch.arange(len(order), dtype=torch.int32, device=image.device)
            return Keyed.of(torch.empty_like(places).scatter_(0, order, places).view(size))

        return self.once((digest(values), negatives, seed), rank)

    def blends(self, ranks: Keyed, top: Keyed, rest: Keyed, shares: Sequence[Fraction]) -> Tensor:
        """Return (P, C) log-probabilities, with each share of pixels by rank taken from ``top``."""
        total = ranks.values.numel()
        ends = {0: rest, total: top}

        def blend(count: int) -> Tensor:
            return torch.where(ranks.values < count, top.values, rest.values)

        copies: list[tuple[Hashable, Callable[[], Tensor]]] = []
        for count in (pixel_count(share, total) for share in shares):
            key: Hashable = (ranks.key, top.key, rest.key, count)
            if count in ends:
                # Alone, so that the others' chunks and rounding are the same for every explainer.
                self.read_one(ends[count])
                key = ends[count].key
            copies.append((key, partial(blend, count)))
        return self.read(copies)


def pixel_count(share: Fraction, total: int) -> int:
    """Return the nearest whole number, such that a share and its complement add up to the total.

    Example:
        >>> pixel_count(Fraction(1, 10), 25), pixel_count(Fraction(9, 10), 25)
        (2, 23)
    """
    return round(share * total) if share <= 0.5 else total - round((1 - share) * total)


@contextmanager
def ready_for(model: Classifier, images: Tensor, attribution: Attribution) -> Iterator[Classifier]:
    """Check a metric's inputs and yield the model as explainers see it; restore it afterwards."""
    check_classifier(model)
    check_images(images)
    raw_maps(attribution, images)
    with frozen_eval(model, images.shape[2:]) as ready, explaining_size_errors(ready, images):
        yield ready


def own_copy(model: Classifier, images: Tensor) -> Tensor:
    """Return a copy that the model can take, even of an inference tensor."""
    return images.detach().to(model.device, model.dtype, copy=True)


def explained_images(
    model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each (1, 3, H, W) image with its (1, K) targets, as ``checked_maps`` takes them."""
    if not isinstance(explainer, Explainer):
        raise InputError(
            f"Got {explainer!r} as the explainer. This metric explains the images again, so give "
            "the Explainer that made the attribution."
        )
    for image, targets in zip(images, attribution.targets, strict=True):
        probe = Probe(model, own_copy(model, image), 1)
        check_classes("Target", targets, probe.classes)
        yield probe.image.values[None], targets[None].to(model.device, torch.long, copy=True)


def probe_maps(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    chunk_size: int,
    length: int,
    measure: Callable[[Probe, Tensor, int, int], Tensor],
) -> Tensor:
    """Return (B, K, length) float32 measurements, which are NaN for a map that is not finite.

    ``measure`` takes an image's probe, one (h, w) map, its target, and the image's index.
    """
    with ready_for(model, images, attribution) as ready:
        maps = raw_maps(attribution)
        shape = (*maps.shape[:2], length)
        results = torch.full(shape, torch.nan, dtype=torch.float32, device=maps.device)
        forward = forward_only(ready, images.shape[2:], scoring=True)
        for index, targets in enumerate(attribution.targets):
            probe = Probe(ready, own_copy(ready, images[index]), chunk_size, forward)
            check_classes("Target", targets, probe.classes)
            for column, target in enumerate(targets.tolist()):
                values = maps[index, column].to(ready.device)
                if values.isfinite().all():
                    results[index, column] = measure(probe, values, target, index)
        return results
