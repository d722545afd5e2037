"""The explainer: frozen features and class evidence, decoded into maps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.runner import frozen_eval
from lightning_xai.methods.aha.decoder import Decoder
from lightning_xai.models.probing import count_classes
from lightning_xai.models.tracing.feature_pyramid import FeaturePyramid


class Decoded(NamedTuple):
    """What the explainer found.

    Attributes:
        maps: (B, K, H, W), each centred on its mean.
        targets: (B, K) classes explained.
        logits: The classifier's (B, C), if it had to run.
    """

    maps: Tensor
    targets: Tensor
    logits: Tensor | None


class ExplainerNetwork(nn.Module):
    """Holds the decoder alone. The frozen networks that feed it come with each call.

    Args:
        model: The classifier, with its image size.
        backbone: Gives the features, at its own image size. By default the classifier does.
        width: Channels of the decoder's fusion.
        evidence_stages: The most stages of the classifier that give evidence maps.
        class_embedding: Whether each class gets a learned embedding.
        score_scale: Multiplies the output.

    Attributes:
        size: (H, W) of the images.

    Example:
        >>> import timm
        >>> model = Classifier(timm.create_model("test_resnet"), image_size=(32, 32))
        >>> network = ExplainerNetwork(model, width=8)
        >>> network(model, None, torch.rand(2, 3, 32, 32)).maps.shape
        torch.Size([2, 1, 32, 32])
    """

    def __init__(
        self,
        model: Classifier,
        backbone: Classifier | None = None,
        width: int = 32,
        evidence_stages: int = 4,
        class_embedding: bool = False,
        score_scale: float = 11.0,
    ) -> None:
        super().__init__()
        if model.image_size is None:
            raise InputError("The classifier's image size is unknown. Give image_size.")
        if evidence_stages < 0 or not (evidence_stages or class_embedding):
            raise InputError(
                f"evidence_stages is {evidence_stages} and class_embedding is {class_embedding}. "
                "Give 1 or more stages, or 0 with the embedding: the maps must know their class."
            )
        self.size = model.image_size
        classes = count_classes(model, self.size)
        self.own = FeaturePyramid(model, self.size) if evidence_stages or backbone is None else None
        self.traced = min(evidence_stages, len(self.own.layers)) if self.own else 0
        self.other = None
        if backbone is not None:
            self.other = FeaturePyramid(backbone, backbone.image_size or self.size, headless=True)
        stages = self.other or self.own
        assert stages is not None
        self.decoder = Decoder(
            stages.shapes, width, classes * class_embedding, self.traced, score_scale
        )

    def forward(
        self,
        model: Classifier,
        backbone: Classifier | None,
        images: Tensor,
        targets: Tensor | None = None,
    ) -> Decoded:
        """Make maps. The targets share one forward pass; evidence costs each a backward pass.

        Args:
            model: The classifier, or a copy of it.
            backbone: The one that the network was built for, if any.
            images: (B, 3, H, W) in [0, 1].
            targets: (B, K) classes; by default, the predicted one.
        """
        if tuple(images.shape[2:]) != tuple(self.size):
            raise InputError(
                f"The images are {images.shape[2]}×{images.shape[3]}, and this explainer reads "
                f"{self.size[0]}×{self.size[1]}. Resize them, as Learned does."
            )
        # Half precision turns gradients, so evidence is always read in full precision.
        with frozen_eval(model) as ready:
            images = images.detach().to(ready.dtype, copy=True)
            own = self.own.read(ready, images, self.traced) if self.own else None
            logits = own.logits.detach() if own else None
            if targets is None:
                logits = ready(images) if logits is None else logits
                targets = logits.argmax(1, keepdim=True)
            targets = targets.clone()
            evidence = [own.evidence(column) if own else [] for column in targets.unbind(1)]
            features = own.features if own else []
        if self.other and backbone is not None:
            with torch.inference_mode(False):
                size = backbone.image_size or self.size
                seen = F.interpolate(images, size, mode="bilinear", antialias=True)
                features = self.other.read(backbone, seen).features
        dtype = next(self.decoder.parameters()).dtype
        features = [stage.to(dtype) for stage in features]
        columns = [
            self.decoder(features, [stage.to(dtype) for stage in stages], column, self.size)
            for stages, column in zip(evidence, targets.unbind(1), strict=True)
        ]
        maps = torch.stack(columns, 1).to(images.dtype)
        return Decoded(maps - maps.mean((2, 3), keepdim=True), targets, logits)
