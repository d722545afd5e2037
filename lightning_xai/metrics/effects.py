"""Whether a map predicts how far the target's logit falls when one region is removed."""

from typing import Any, get_args

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, derive_seed, image_generators
from lightning_xai.core.cells import Upsampling, cell_indices, cell_means, grid_shape
from lightning_xai.core.errors import check_choice, check_int, require_valid
from lightning_xai.core.hardware import to_device
from lightning_xai.core.references import REFERENCES, Reference
from lightning_xai.metrics.base import Scores
from lightning_xai.metrics.maps import Negatives, check_negatives, rectify_and_resize, unit_peak
from lightning_xai.metrics.perturbed_forward import (
    PerturbationMetric,
    PerturbedForward,
    Queued,
    measure,
)


def single_deletion(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) correlations. :class:`SingleDeletion` lists the settings."""
    return SingleDeletion(**settings).scores(model, images, attribution).values


def infidelity(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) mean squared errors. :class:`Infidelity` lists the settings."""
    return Infidelity(**settings).scores(model, images, attribution).values


class RemovalMetric(PerturbationMetric):
    """A metric whose removed regions do not depend on the map, so all methods share its passes."""

    def __init__(
        self,
        reference: Reference,
        negatives: Negatives,
        upsampling: Upsampling,
        seed: int,
        chunk_size: int | None,
        **options: Any,
    ) -> None:
        super().__init__(chunk_size, **options)
        check_choice("reference", reference, REFERENCES)
        check_choice("upsampling", upsampling, get_args(Upsampling))
        check_negatives(negatives)
        self.reference, self.negatives = reference, negatives
        self.upsampling, self.seed = upsampling, seed

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return a score for each map."""
        return Scores(measure(self.request, model, images, attribution, self.chunk_size)[..., 0])


class SingleDeletion(RemovalMetric):
    """Spearman's correlation between the map's sum in each cell and the effect of removing it.

    From "Benchmarking the Attribution Quality of Vision Models". A map that is constant scores 0.
    An image has no score if all its cells have the same effect. Occlusion with the same cells
    scores 1 by construction. That paper's in-domain score is this one, of a model that was
    fine-tuned with ``Classification``'s ``delete_cell``.

    Args:
        grid: The cells along each side.
        reference: What stands in for a removed cell.
        negatives: As for :class:`Deletion`, and so are the other settings.

    Example:
        >>> from lightning_xai.explainers import Occlusion
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 5)))
        >>> images = torch.rand(2, 3, 8, 8)
        >>> SingleDeletion()(model, images, Occlusion(window=2, stride=2)(model, images))
        tensor(1.)
    """

    description = "How well the map orders the image’s cells by the effect of removing each alone."
    higher_is_better = True

    def __init__(
        self,
        grid: int = 4,
        reference: Reference = "model_mean",
        negatives: Negatives = "keep",
        upsampling: Upsampling = "bilinear",
        seed: int = 0,
        chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(reference, negatives, upsampling, seed, chunk_size, **options)
        check_int("grid", grid, 2)
        self.grid = grid

    def request(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue a pass for each cell of each image."""
        shape = grid_shape(self.grid, forward.images)
        cells, count = cell_indices(shape, forward.images), shape[0] * shape[1]
        falls = forward.falls(
            shape, count, lambda _, cell: cells == cell[:, None, None], self.reference, self.seed
        )
        maps = rectify_and_resize(forward.maps, self.negatives)
        claimed = _centred_ranks(cell_means(maps, shape, self.upsampling).flatten(2))

        def read() -> Tensor:
            true = _centred_ranks(effects := falls())
            # Ranks are exact, so equal orders give exactly 1.
            lengths = claimed.square().sum(2).clamp(min=1) * true.square().sum(2)
            correlations = ((claimed * true).sum(2) / lengths.sqrt()).clamp(-1, 1)
            return correlations.where(effects.isfinite().all(2), torch.nan)[..., None]

        return read


class Infidelity(RemovalMetric):
    """The mean squared error with which a map's sum over a square predicts its removal's effect.

    From "On the (In)fidelity and Sensitivity of Explanations", with its square removal. Maps have
    no common unit, so each is first multiplied by the factor that fits best, as with Captum's
    ``normalize``. Unlike Captum's, that factor is never negative: a reversed map would score as
    well as the true one. The unit is that of the logit, squared, so compare on one model only.

    Args:
        samples: How many squares are removed, each alone, at random places.
        side: A square's, as a share of the image's shorter side.
        reference: What stands in for a square.
        seed: Combined with each image's pixels to place the squares.
        negatives: As for :class:`Deletion`, and so are the other settings.
    """

    description = "How badly the map predicts the fall in the logit when a square is removed."
    higher_is_better = False

    def __init__(
        self,
        samples: int = 32,
        side: float = 0.25,
        reference: Reference = "model_mean",
        negatives: Negatives = "keep",
        upsampling: Upsampling = "bilinear",
        seed: int = 0,
        chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(reference, negatives, upsampling, seed, chunk_size, **options)
        check_int("samples", samples, 2)
        require_valid(("side", side, 0 < side < 1, "a share above 0 and below 1"))
        self.samples, self.side = samples, side

    def request(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue a pass for each square of each image."""
        key = (Infidelity, self.samples, self.side, self.seed)
        rows, columns = forward.once_for_images(key, lambda: self._squares(forward))

        def squares(image: Tensor, square: Tensor) -> Tensor:
            return rows[image, square, :, None] & columns[image, square, None]

        falls = forward.falls(key, self.samples, squares, self.reference, self.seed)

        def read() -> Tensor:
            size, true = forward.images.shape[2:], falls()
            maps = rectify_and_resize(forward.maps, self.negatives, size, self.upsampling)
            strips = rows.to(maps)[:, None] @ unit_peak(maps)
            claimed = (strips * columns[:, None]).sum(3)
            factor = (claimed * true).sum(2, True) / claimed.square().sum(2, True)
            errors = factor.nan_to_num(0, 0, 0).clamp(min=0) * claimed - true
            return errors.square().mean(2, keepdim=True)

        return read

    def _squares(self, forward: PerturbedForward) -> tuple[Tensor, ...]:
        """Return whether each square has each row, (B, samples, H), and likewise each column."""
        size, device = forward.images.shape[2:], forward.images.device
        side = max(round(self.side * min(size)), 1)
        generators = image_generators(forward.host_images(), derive_seed(self.seed, "squares"))
        spans = []
        for length in size:
            shape = self.samples, 1
            starts = [torch.randint(length - side + 1, shape, generator=one) for one in generators]
            offsets = torch.arange(length, device=device) - to_device(torch.stack(starts), device)
            spans.append((offsets >= 0) & (offsets < side))
        return tuple(spans)


def _centred_ranks(values: Tensor) -> Tensor:
    """Return twice the ranks along the last axis, less their mean. Equal values share theirs.

    Example:
        >>> _centred_ranks(torch.tensor([5.0, 1.0, 5.0]))
        tensor([ 1., -2.,  1.])
    """
    values = values.contiguous()
    ordered = values.sort(dim=-1).values
    below, up_to = (torch.searchsorted(ordered, values, right=right) for right in (False, True))
    return (below + up_to - values.shape[-1]).float()
