"""What IA, EA and PA share: their maps, and how those are scored."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Batch
from lightning_xai.explainers.controls import centre_maps, random_maps
from lightning_xai.methods.base import Outcome, SelfExplaining, top_outputs
from lightning_xai.methods.importance.networks import EmbeddingNetwork, PixelNetwork
from lightning_xai.methods.supervised import MeanScore, Supervised
from lightning_xai.metrics import ImageMean, macro_iou, segmentation_difference, sparsity

_CONTROLS: dict[str, Callable[[Tensor, tuple[int, int]], Tensor]] = {
    "centre": centre_maps,
    "random": random_maps,
}
_MASK_METRICS = {"segmentation_difference": segmentation_difference, "macro_iou": macro_iou}


class ImageCount(ImageMean):
    """How many images were counted."""

    def update(self, counted: Tensor) -> None:
        """Add one for each true element."""
        self.count += counted.sum()

    def compute(self) -> Tensor:
        """Return the count."""
        return self.count.clone()


class ImportanceMethod(Supervised, SelfExplaining):
    """A classifier that gives each patch an importance in [0, 1], the same for every class.

    Where the data has masks, its maps are scored beside a centred blob and uniform noise.
    """

    class_specific = False
    signed = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.eval_metrics["sparsity"] = MeanScore()
        self.eval_metrics["images_with_masks"] = ImageCount()
        for name in _MASK_METRICS:
            for prefix in ("", *(f"{control}/" for control in _CONTROLS)):
                self.eval_metrics[prefix + name] = MeanScore()

    @property
    def network(self) -> EmbeddingNetwork | PixelNetwork:
        """The network, on normalised inputs."""
        network = self.model.network
        assert isinstance(network, EmbeddingNetwork | PixelNetwork)
        return network

    def attribute(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the (B, 1, h, w) importance of images in [0, 1], whatever the targets."""
        return self.network.importance(self.model.normalize(images))[:, None]

    def decompose(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the importance of images in [0, 1], and the components that it weighs."""
        inputs = self.model.normalize(images)
        return self.network.importance(inputs), self.network.components(inputs)

    def combine(self, importance: Tensor, components: Tensor) -> Tensor:
        """Return the logits."""
        return self.network.combine(importance, components)

    def infer(self, batch: Batch) -> tuple[Tensor, Outcome]:
        """Return the logits, and the maps with their scores."""
        importance, components = self.decompose(batch.images)
        logits = self.combine(importance, components).float()
        attribution = Attribution(importance[:, None].float(), top_outputs(logits, self.task))
        mean = self._counted("sparsity", sparsity(attribution)[:, 0])
        scores = {(self.explainer_name, "sparsity"): mean}
        if batch.objects is not None and batch.masks is not None:
            has_mask = (batch.objects >= 0).any(1)
            masks = batch.masks.any(1, keepdim=True)
            scores |= self._score_masks(attribution, batch.images, masks, has_mask)
        return logits, Outcome(self.model.predictions(logits), attribution, scores)

    @property
    def explainer_name(self) -> str:
        """The name of the method's maps in a table."""
        return type(self).__name__.lower()

    def _score_masks(
        self, attribution: Attribution, images: Tensor, masks: Tensor, has_mask: Tensor
    ) -> dict[tuple[str, str], Tensor]:
        grid = (attribution.values.shape[2], attribution.values.shape[3])
        rivals = [attribution.values, *(control(images, grid) for control in _CONTROLS.values())]
        together = Attribution(torch.cat(rivals, 1), attribution.targets.expand(-1, len(rivals)))
        self.eval_metrics["images_with_masks"].update(has_mask)
        values = {name: score(together, masks) for name, score in _MASK_METRICS.items()}
        scores = {}
        for column, explainer in enumerate((self.explainer_name, *_CONTROLS)):
            prefix = f"{explainer}/" if explainer in _CONTROLS else ""
            for name in _MASK_METRICS:
                own = values[name][:, column].where(has_mask, torch.nan)
                scores[explainer, name] = self._counted(prefix + name, own)
        return scores

    def _counted(self, name: str, values: Tensor) -> Tensor:
        """Add (B,) scores to the epoch's mean, and return them."""
        self.eval_metrics[name].update(values)
        return values
