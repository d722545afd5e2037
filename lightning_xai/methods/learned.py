"""A trained method as an explainer."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import CheckpointError, Classifier, Explainer
from lightning_xai.methods.base import Method, SelfExplaining


@dataclass
class Learned(Explainer):
    """The maps of a trained method, on the same contract as every other explainer.

    IA, EA and PA show what *they* rely on, whichever model comes with the call. Images of another
    size are resized to the method's own, so a map still covers its whole image.

    Args:
        source: A run folder or checkpoint.

    Attributes:
        method: The trained module.
    """

    source: str | Path

    def __post_init__(self) -> None:
        super().__post_init__()
        with torch.inference_mode(False):
            method = Method.load_from_checkpoint(self.source)
        if not isinstance(method, SelfExplaining):
            raise CheckpointError(
                f"{self.source} is a run of {type(method).__name__}, which makes no maps of its "
                "own. Give it as the model, with a method such as gradcam."
            )
        self.method = method
        self.class_specific, self.signed = method.class_specific, method.signed

    @torch.no_grad()
    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the method's maps."""
        size = self.method.model.image_size
        if size is not None and images.shape[-2:] != size:
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        return self.method.to(images.device).attribute(images.float(), targets)
