"""Greedy insertion: a search for the order of cells that raises the prediction soonest."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_xai.core.cells import cell_indices, cell_means, grid_shape
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError, check_choice, check_int, require_valid
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.references import REFERENCES, Reference, reference_images
from lightning_xai.core.runner import ModelRunner
from lightning_xai.core.tasks import CLASSIFICATION, log_outcomes
from lightning_xai.explainers.cam import GradCAM
from lightning_xai.explainers.perturbation import Occlusion
from lightning_xai.explainers.propagation import LibraFullGrad
from lightning_xai.explainers.wrapper import Wrapper
from lightning_xai.models.optimize import forward_only

_MOST_CANDIDATES = 28

#: Gives the (N,) log-probabilities of some of the searches, with (N, M) cells restored.
_Trial = Callable[[Tensor, Tensor], Tensor]


@dataclass(kw_only=True)
class DefaultPrior(Explainer):
    """The first that fits the model of Libra FullGrad+, Grad-CAM and a coarse occlusion."""

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return that method's maps."""
        for method in (LibraFullGrad(), GradCAM()):
            with suppress(UnsupportedModelError):
                method.require_fit(model)
                return method.checked_maps(model, images, targets)
        side = -(-min(images.shape[2:]) // 14)
        occlusion = Occlusion(window=side, stride=side, chunk_size=self.chunk_size)
        return occlusion.checked_maps(model, images, targets)


@dataclass(kw_only=True)
class GreedyInsertion(Wrapper):
    """Restores a blurred image cell by cell, always the cell that raises the probability most.

    This is the ordering stage of "Metric-Driven Attributions for Vision Transformers", and it fits
    any network. At each step it tries the unused cells that a prior map ranks highest. Once the
    probability has come far enough, the other cells follow in the prior's order. If the reference
    is as probable as the image, the search goes through all cells. A map holds ranks: 1 for the
    first cell, down to 1/M for the last of M. Rounding can decide a near tie, so another batch or
    device may give another order.

    It optimises the insertion curve, in up to ``candidates`` · M passes for each target. So it
    shows how far cheaper methods are from what a search finds. Judge it by other metrics.

    Args:
        explainer: The prior. By default Libra FullGrad+ for a ViT, Grad-CAM for other networks
            with feature maps, and otherwise an occlusion.
        grid: The cells along each side.
        candidates: How many cells are tried at a step. By default 2⌊√M⌋, and at most 28.
        stop: How far is enough, as a share of the way from the reference's probability to the
            image's.
        reference: What stands in for a cell that is not restored yet.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> GreedyInsertion(grid=2)(model, torch.rand(1, 3, 4, 4)).values.flatten().sort().values
        tensor([0.2500, 0.5000, 0.7500, 1.0000])
    """

    prefix = "greedy"

    explainer: Explainer = field(default_factory=DefaultPrior, kw_only=False)
    grid: int = 14
    candidates: int | None = None
    stop: float = 0.9
    reference: Reference = "blur"

    tasks = CLASSIFICATION

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("grid", self.grid, 2)
        if self.candidates is not None:
            check_int("candidates", self.candidates)
        require_valid(("stop", self.stop, 0 < self.stop <= 1, "a share above 0, up to 1"))
        check_choice("reference", self.reference, REFERENCES)
        self.signed, self.class_specific, self.own_network = False, True, False

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, grid, grid) ranks."""
        shape = grid_shape(self.grid, images)
        prior = self.bounded_base(model, images).checked_maps(model, images, targets)
        cells = cell_means(prior, shape).flatten(0, 1).flatten(1)
        by_prior = cells.argsort(dim=1, descending=True, stable=True)
        order = self._search(self._trial(model, images, targets, shape), by_prior)
        ranks = 1 - order.argsort(dim=1).to(cells) / cells.shape[1]
        is_known = cells.isfinite().all(1, keepdim=True)
        return ranks.where(is_known, torch.nan).view(*targets.shape, *shape)

    def _search(self, trial: _Trial, order: Tensor) -> Tensor:
        """Move the best candidate to the front of each row's unused cells, step by step."""
        order, (count, cells) = order.clone(), order.shape
        width = self.candidates or min(2 * math.isqrt(cells), _MOST_CANDIDATES)
        rows = torch.arange(count, device=order.device)
        none = torch.zeros_like(order, dtype=torch.bool)
        start, end = trial(rows, none).exp(), trial(rows, ~none).exp()
        enough = (start + self.stop * (end - start)).where(end > start, torch.inf)
        for step in range(cells - 1):
            tried = order[rows, step : step + width]
            restored = none[rows].scatter(1, order[rows, :step], True)
            restored = restored.repeat_interleave(tried.shape[1], 0)
            restored = restored.scatter(1, tried.reshape(-1, 1), True)
            outputs = trial(rows.repeat_interleave(tried.shape[1]), restored).view(tried.shape)
            reached, best = outputs.max(1, keepdim=True)
            is_other = torch.arange(tried.shape[1], device=order.device) != best
            first = is_other.int().argsort(dim=1, stable=True)
            order[rows, step : step + width] = tried.gather(1, first)
            if not len(rows := rows[reached[:, 0].exp() < enough[rows]]):
                break
        return order

    def _trial(
        self, model: Classifier, images: Tensor, targets: Tensor, shape: tuple[int, int]
    ) -> _Trial:
        inputs, forward = model.normalize(images), forward_only(model, images.shape[2:])
        blank = model.normalize(reference_images(model, images, self.reference))
        pixels = cell_indices(shape, images)
        size = ModelRunner.of(model).batch_size_for(images, self.chunk_size)

        def one_pass(rows: Tensor, restored: Tensor) -> Tensor:
            owners = rows // targets.shape[1]
            copies = torch.where(restored[:, None, pixels], inputs[owners], blank[owners])
            outcomes = log_outcomes(forward(copies), model.task)
            return outcomes.gather(1, targets.flatten()[rows, None])[:, 0]

        return lambda *all_: torch.cat(list(map(one_pass, *(one.split(size) for one in all_))))
