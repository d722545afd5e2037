"""Running a model on altered copies of images, in full passes, and on each copy only once."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, ModelRunner, derive_seed, image_generators
from lightning_xai.core.batching import PassQueue
from lightning_xai.core.cells import cell_indices
from lightning_xai.core.errors import check_int
from lightning_xai.core.hardware import to_device
from lightning_xai.core.references import Reference, reference_images
from lightning_xai.core.tasks import log_outcomes, outcome_divergence
from lightning_xai.metrics.base import ImageMetric
from lightning_xai.metrics.batches import each_batch, joined
from lightning_xai.metrics.maps import (
    Ranking,
    finite_or_zero,
)
from lightning_xai.models.optimize import forward_only

T = TypeVar("T")
#: A result whose copies are in the queue, which runs each batch as soon as it is full. Calling it
#: runs the rest.
Queued: TypeAlias = Callable[[], T]


class Readings(NamedTuple):
    """What the model says of P altered copies for each image and target. Each is (B, K, P).

    Attributes:
        log_probability: Of the target. A regression has its predicted value here.
        top_class: As a float, which is NaN if the model's output is.
        divergence: KL(clean ‖ altered) in nats: over all classes, or summed over separate labels.
    """

    log_probability: Tensor
    top_class: Tensor
    divergence: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Readings":
        """Read (B, M, P, K + 2) rows, where M is K, or 1 if one map serves all targets."""
        count = rows.shape[3] - 2
        rows = rows.expand(-1, count, -1, -1)
        return cls(rows[..., :count].diagonal(dim1=1, dim2=3).mT, rows[..., -2], rows[..., -1])


class PerturbedForward:
    """Runs a model on perturbed copies of a batch of images, as their maps direct.

    What it computes is kept by the runner, for other metrics of the same maps and for other maps
    of the same images. For each copy that is only a few numbers, whatever the number of classes.

    Args:
        model: As ``frozen_eval`` yields it.
        images: (B, channels, H, W). This and the next two are the runner's own tensors.
        maps: (B, K, h, w).
        targets: (B, K).
        chunk_size: A tighter bound on each pass than the runner's.

    Attributes:
        maps: (B, M, h, w), where M is 1 if all targets have the same map, and otherwise K. A map
            that is not finite is replaced by zeros.
    """

    def __init__(
        self,
        model: Classifier,
        images: Tensor,
        maps: Tensor,
        targets: Tensor,
        chunk_size: int | None,
    ) -> None:
        self.model, self.images, self.targets = model, images, targets
        self._runner, self._chunk_size = ModelRunner.of(model), chunk_size
        self._of_images: dict[Hashable, Any] = self._runner.cached(
            Readings, [images, targets], dict
        )
        self._of_maps: dict[Hashable, Any] = self._runner.cached(
            Readings, [images, targets, maps], dict
        )
        self.maps = self.once_for_maps("maps", lambda: _distinct(maps))

    def once_for_images(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return ``compute()``, which runs once for these images and targets."""
        if key not in self._of_images:
            self._of_images[key] = compute()
        return self._of_images[key]

    def once_for_maps(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return ``compute()``, which runs once for these images, targets and maps."""
        if key not in self._of_maps:
            self._of_maps[key] = compute()
        return self._of_maps[key]

    def host_images(self) -> Tensor:
        """Return the images on the CPU, from one transfer for all metrics and maps."""
        return self.once_for_images("host", self.images.cpu)

    def submit(self, owners: Tensor, make: Callable[[slice], Tensor]) -> Queued[Tensor]:
        """Queue altered copies of the images with these (N,) indices.

        Args:
            owners: Each copy's image.
            make: Returns a range of the copies.

        Returns:
            (N, K + 2) rows: each target's log-probability, the top class, and the divergence.
        """
        clean, targets = self._clean_outcomes(), self.targets

        def read(logits: Tensor, rows: slice) -> Tensor:
            return _rows(self.model, logits, clean[owners[rows]], targets[owners[rows]])

        return self._queue.submit(len(owners), make, read)

    def owners(self, copies: int) -> Tensor:
        """Return the index of each image this many times, in order."""
        return torch.arange(len(self.images) * copies, device=self.images.device) // copies

    def clean(self) -> Tensor:
        """Return the (B, K + 2) rows of the images themselves."""
        logits, outcomes = self._clean_logits(), self._clean_outcomes()
        return self.once_for_images(
            "clean rows", lambda: _rows(self.model, logits, outcomes, self.targets)
        )

    def ranks(self, ranking: Ranking) -> Tensor:
        """Return each pixel's (B, M, H, W) place by falling value in its map, counted from 0.

        Equal pixels come in a random order, which is the same for all maps of an image. On a grid,
        a pixel has the place of its cell.
        """
        shape, count = ranking.shape(self.images), ranking.count(self.images)

        def shuffle() -> Tensor:
            generators = image_generators(self.host_images(), derive_seed(ranking.seed, "ties"))
            orders = [torch.randperm(count, generator=one) for one in generators]
            return to_device(torch.stack(orders), self.images.device)

        def rank() -> Tensor:
            values = ranking.values(self.maps, self.images).flatten(2)
            shuffled = self.once_for_images(("ties", ranking.seed, count), shuffle)
            shuffled = shuffled[:, None].expand_as(values)
            falling = values.gather(2, shuffled).argsort(dim=2, descending=True, stable=True)
            places = torch.arange(count, dtype=torch.int32, device=values.device)
            ranks = torch.empty_like(values, dtype=torch.int32)
            ranks.scatter_(2, shuffled.gather(2, falling), places.expand_as(ranks))
            if ranking.grid is None:
                return ranks.unflatten(2, shape)
            return ranks[:, :, cell_indices(shape, self.images)]

        return self.once_for_maps(ranking, rank)

    def falls(
        self,
        key: Hashable,
        count: int,
        regions: Callable[[Tensor, Tensor], Tensor],
        reference: Reference,
        seed: int,
    ) -> Queued[Tensor]:
        """Queue copies that each lack one region, and that all maps of these images share.

        Args:
            key: Stands for the regions.
            count: How many each image has.
            regions: Returns (N, H, W) booleans, given the numbers of N images and of their regions.
            reference: What stands in for a region.
            seed: Draws a reference of noise.

        Returns:
            The (B, K, count) falls in the targets' logits.
        """

        def submit() -> Queued[Tensor]:
            owners, blank = self.owners(count), self._reference(reference, seed)
            clean, targets = self._clean_logits(), self.targets

            def make(rows: slice) -> Tensor:
                numbers = torch.arange(rows.start, rows.stop, device=owners.device) % count
                removed = regions(owners[rows], numbers)[:, None]
                return torch.where(removed, blank[owners[rows]], self.images[owners[rows]])

            def read(logits: Tensor, rows: slice) -> Tensor:
                return (clean[owners[rows]] - logits).gather(1, targets[owners[rows]])

            return self._queue.submit(len(owners), make, read)

        queued = self.once_for_images(("falls", key, reference, seed), submit)
        return lambda: queued().unflatten(0, (-1, count)).mT

    def blends(
        self,
        shares: Sequence[Fraction],
        keep_highest: bool,
        reference: Reference,
        ranking: Ranking,
    ) -> Queued[Readings]:
        """Queue blends of each image with its reference, divided by the ranks of each map.

        Args:
            shares: For each blend, the share of the pixels that count as the highest.
            keep_highest: Whether those pixels come from the image, and not from the reference.
            reference: What stands in for a missing pixel.
            ranking: How pixels are ordered. Its seed also draws a reference of noise.
        """
        total, (count, maps) = ranking.count(self.images), self.maps.shape[:2]
        blank = self._reference(reference, ranking.seed)
        top, rest = (self.images, blank) if keep_highest else (blank, self.images)
        counts = [pixel_count(share, total) for share in shares]
        known: dict[int, Queued[Tensor]] = self.once_for_maps(
            (keep_highest, reference, ranking), dict
        )
        for end, whole in ((0, rest), (total, top)):
            if end in counts and end not in known:
                known[end] = partial(_for_each_map, self._whole(whole), maps)
        if missing := [one for one in dict.fromkeys(counts) if one not in known]:
            ranks = self.ranks(ranking).flatten(0, 1)[:, None]
            limits = to_device(missing, ranks.device, torch.int32).view(-1, 1, 1, 1)
            owners = self.owners(maps * len(missing))

            def make(rows: slice) -> Tensor:
                copies = torch.arange(rows.start, rows.stop, device=ranks.device)
                highest = ranks[copies // len(missing)] < limits[copies % len(missing)]
                return torch.where(highest, top[owners[rows]], rest[owners[rows]])

            queued = self.submit(owners, make)
            for column, one in enumerate(missing):
                known[one] = partial(_column, queued, (count, maps, -1), column)
        return lambda: Readings.of(torch.stack([known[one]() for one in counts], 2))

    def _reference(self, reference: Reference, seed: int) -> Tensor:
        return self.once_for_images(
            (reference, seed), lambda: reference_images(self.model, self.images, reference, seed)
        )

    @cached_property
    def _forward(self) -> Callable[[Tensor], Tensor]:
        size = self.images.shape[2:]
        return self._runner.cached(
            (forward_only, *size), [], lambda: forward_only(self.model, size, scoring=True)
        )

    @cached_property
    def _queue(self) -> PassQueue:
        """The queue that all metrics of images of this size share."""
        runner, limit = self._runner, self._chunk_size
        key = (PassQueue, *self.images.shape[2:], limit)
        return runner.cached(key, [], lambda: PassQueue(runner, self._forward, self.images, limit))

    def _clean_logits(self) -> Tensor:
        def run() -> Tensor:
            parts = self._runner.in_batches(
                lambda rows: self._forward(self.images[rows]), self.images, self._chunk_size
            )
            return torch.cat(parts)

        return self.once_for_images(
            "clean", lambda: self._runner.cached(forward_only, [self.images], run)
        )

    def _clean_outcomes(self) -> Tensor:
        return self.once_for_images("outcomes", lambda: _outcomes(self.model, self._clean_logits()))

    def _whole(self, pictures: Tensor) -> Queued[Tensor]:
        """Return the rows of the images, or of their references. All maps share them."""
        if pictures is self.images:
            return self.clean
        return self.once_for_images(
            id(pictures), lambda: self.submit(self.owners(1), pictures.__getitem__)
        )


#: Queues the passes that a metric needs for one batch, which give (B, K, P) measurements.
Request: TypeAlias = Callable[[PerturbedForward], Queued[Tensor]]


class PerturbationMetric(ImageMetric):
    """A metric that runs the model on copies of each image, altered according to its map.

    Args:
        chunk_size: The most images in one pass, if this metric needs a tighter bound than the
            ``ModelRunner``'s batch size.
    """

    def __init__(self, chunk_size: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        if chunk_size is not None:
            check_int("chunk_size", chunk_size)
        self.chunk_size = chunk_size

    @abstractmethod
    def request(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue the passes for one batch."""

    def prefetch(self, model: Classifier, images: Tensor, attribution: Attribution) -> None:
        """Queue the passes of a later :meth:`scores`, so that they fill batches with others.

        The runner keeps what is queued, and ``scores`` finds it there.
        """
        forward = partial(PerturbedForward, chunk_size=self.chunk_size)
        each_batch(lambda *batch: self.request(forward(*batch)), model, images, attribution)


def measure(
    request: Request,
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    chunk_size: int | None = None,
) -> Tensor:
    """Return a request's (B, K, P) measurements of all the maps, as :func:`joined` does."""
    if chunk_size is not None:
        check_int("chunk_size", chunk_size)
    forward = partial(PerturbedForward, chunk_size=chunk_size)
    parts = each_batch(lambda *batch: request(forward(*batch))(), model, images, attribution)
    return joined(parts, attribution)


def pixel_count(share: Fraction, total: int) -> int:
    """Return the nearest whole number, such that a share and its complement add up to the total.

    Example:
        >>> pixel_count(Fraction(1, 10), 25), pixel_count(Fraction(9, 10), 25)
        (2, 23)
    """
    return round(share * total) if share <= 0.5 else total - round((1 - share) * total)


def _distinct(maps: Tensor) -> Tensor:
    maps = finite_or_zero(maps)
    return maps[:, :1] if maps.shape[1] > 1 and (maps == maps[:, :1]).all() else maps


def _outcomes(model: Classifier, logits: Tensor) -> Tensor:
    return logits if model.task == "regression" else log_outcomes(logits, model.task)


def _rows(model: Classifier, logits: Tensor, clean: Tensor, targets: Tensor) -> Tensor:
    """Return (N, K + 2) rows from the (N, C) logits of copies, and their images' outcomes."""
    read = _outcomes(model, logits)
    highest, top = (read if model.task == "multiclass" else logits).max(1)
    top_class = top.to(logits.dtype).where(~highest.isnan(), torch.nan)
    is_regression = model.task == "regression"
    gap = torch.full_like(highest, torch.nan) if is_regression else outcome_divergence(clean, read)
    return torch.cat([read.gather(1, targets), top_class[:, None], gap[:, None]], 1)


def _for_each_map(queued: Queued[Tensor], maps: int) -> Tensor:
    return queued()[:, None].expand(-1, maps, -1)


def _column(queued: Queued[Tensor], shape: tuple[int, ...], column: int) -> Tensor:
    return queued().unflatten(0, shape)[:, :, column]
