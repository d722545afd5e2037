"""AHA's network: frozen features and class evidence, decoded into a score for each pixel."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.runner import frozen_eval
from lightning_xai.methods.aha.fused_pyramid import FusedPyramid
from lightning_xai.methods.aha.libra_pyramid import LibraPyramid
from lightning_xai.models.probing import count_classes
from lightning_xai.models.tracing.feature_pyramid import EVIDENCE_CHANNELS, FeaturePyramid

Evidence = Literal["gradient", "fused", "libra"]

_RESAMPLING = (4, 2, 1, 0.5)
# Adam moves every weight at one pace, and these few must travel as far as a whole layer does.
_SHORTCUT_GAIN = 8.0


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
        evidence: Its kind, as :class:`AHA` describes it.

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
        evidence: Evidence = "gradient",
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
        self.own: FeaturePyramid | LibraPyramid | None = None
        if evidence == "fused":
            self.own = FusedPyramid(model, self.size, evidence_stages)
        elif evidence_stages or backbone is None:
            self.own = (LibraPyramid if evidence == "libra" else FeaturePyramid)(model, self.size)
        self.traced = min(evidence_stages, len(self.own.shapes)) if self.own else 0
        self.other = None
        if backbone is not None:
            if model.channels not in (1, backbone.channels):
                raise InputError(
                    f"The backbone takes {backbone.channels} channels, and the classifier's images "
                    f"have {model.channels}. Leave out backbone, to use the classifier's features."
                )
            self.other = FeaturePyramid(backbone, backbone.image_size or self.size, headless=True)
        stages = self.other or self.own
        assert stages is not None
        self.decoder = Decoder(
            stages.shapes, width, classes if class_embedding else 0, self.traced, score_scale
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
            images: (B, channels, H, W) in [0, 1].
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
            model.count_passes(len(images))  # The backbone's pass is part of a map's cost.
            with torch.inference_mode(False):
                size = backbone.image_size or self.size
                seen = F.interpolate(images, size, mode="bilinear", antialias=True)
                seen = seen.expand(-1, backbone.channels, -1, -1)
                features = self.other.read(backbone, seen).features
        dtype = next(self.decoder.parameters()).dtype
        features = [stage.to(dtype) for stage in features]
        columns = [
            self.decoder(features, [stage.to(dtype) for stage in stages], column, self.size)
            for stages, column in zip(evidence, targets.unbind(1), strict=True)
        ]
        maps = torch.stack(columns, 1).to(images.dtype)
        return Decoded(maps - maps.mean((2, 3), keepdim=True), targets, logits)


class Decoder(nn.Module):
    """A class-conditioned DPT, from "Vision Transformers for Dense Prediction".

    Each stage is normalised, projected, joined with the class and resampled. The stages are then
    fused from coarse to fine. The class enters as a learned embedding, as evidence maps, or both.
    A linear shortcut adds the evidence to the output, so that the untrained map is the last
    stage's first evidence map: Grad-CAM, Fused CAM or Libra FullGrad+.

    Args:
        shapes: (D, h, w) of each stage, from early to late. Stages that share one grid are
            resampled by 4, 2, 1 and ½; a pyramid is kept as it is.
        width: Channels of the fusion. The stages have twice as many.
        classes: How many classes get an embedding; 0 for none.
        evidence: How many evidence maps come with each call.
        scale: Multiplies the output.

    Example:
        >>> decoder = Decoder([(12, 4, 4), (12, 4, 4)], width=8, classes=5)
        >>> decoder([torch.rand(1, 12, 4, 4)] * 2, [], torch.tensor([3]), (56, 56)).shape
        torch.Size([1, 56, 56])
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, int, int]],
        width: int,
        classes: int = 0,
        evidence: int = 0,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.scale = scale
        flat = len({shape[1:] for shape in shapes}) == 1
        self.stages = nn.ModuleList(
            _Stage(depth, width, classes, _RESAMPLING[index] if flat else 1)
            for index, (depth, _, _) in enumerate(shapes)
        )
        self.hints = nn.ModuleList(
            nn.Conv2d(EVIDENCE_CHANNELS, width, 1, bias=False) for _ in range(evidence)
        )
        self.laterals = nn.ModuleList(_Residual(width) for _ in shapes[1:])
        self.fusions = nn.ModuleList(
            nn.Sequential(_Residual(width), nn.Conv2d(width, width, 1)) for _ in shapes
        )
        half, quarter = max(width // 2, 4), max(width // 4, 4)
        self.narrow = nn.Conv2d(width, half, 3, padding=1)
        # A ranking ignores a constant, so the last layer has no bias.
        last = nn.Conv2d(quarter, 1, 1, bias=False)
        nn.init.normal_(last.weight, std=1e-3)
        smooth = nn.Conv2d(half, quarter, 3, padding=1, padding_mode="replicate")
        self.head = nn.Sequential(smooth, nn.GELU(), last)
        start = torch.zeros(evidence, EVIDENCE_CHANNELS)
        start[-1:, 0] = 1 / _SHORTCUT_GAIN
        self.shortcuts = nn.ParameterList(row.clone() for row in start)

    def forward(
        self,
        features: Sequence[Tensor],
        evidence: Sequence[Tensor],
        targets: Tensor,
        size: Sequence[int],
    ) -> Tensor:
        """Return (B, H, W) unbounded scores.

        Args:
            features: (B, D, h, w) for each stage.
            evidence: (B, 4, h, w) on any grids, from early to late, for the last stages.
            targets: (B,) classes.
            size: (H, W).
        """
        stages = [stage(x, targets) for stage, x in zip(self.stages, features, strict=True)]
        for back, (hint, maps) in enumerate(zip(self.hints, evidence, strict=True), -len(evidence)):
            index = max(back, -len(stages))
            stages[index] = stages[index] + hint(_resized(maps, stages[index].shape[2:]))
        fused = self.fusions[-1](stages[-1])
        for index in reversed(range(len(self.laterals))):
            lateral = self.laterals[index](stages[index])
            fused = self.fusions[index](lateral + _resized(fused, lateral.shape[2:]))
        scores = self.head(_resized(self.narrow(fused), size)).to(self.narrow.weight.dtype)
        for weights, maps in zip(self.shortcuts, evidence, strict=True):
            mixed = (maps * weights[:, None, None]).sum(1, keepdim=True)
            scores = scores + _SHORTCUT_GAIN * _resized(mixed, size)
        return self.scale * scores[:, 0]


class _Stage(nn.Module):
    """The authors join an embedding to each token and project it, which is this sum."""

    def __init__(self, depth: int, width: int, classes: int, resampling: float) -> None:
        super().__init__()
        wide = 2 * width
        self.project = nn.Conv2d(depth, wide, 1)
        self.embedding = nn.Embedding(classes, wide) if classes else None
        resample: nn.Module = nn.Identity()
        if resampling > 1:
            resample = nn.ConvTranspose2d(wide, wide, int(resampling), int(resampling))
        elif resampling < 1:
            resample = nn.Conv2d(wide, wide, 3, 2, 1)
        self.resample = nn.Sequential(resample, nn.Conv2d(wide, width, 3, padding=1, bias=False))

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        normalized = F.layer_norm(features.movedim(1, -1), features.shape[1:2]).movedim(-1, 1)
        tokens = self.project(normalized)
        if self.embedding is not None:
            tokens = tokens + self.embedding(targets)[:, :, None, None]
        return self.resample(tokens)


class _Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")
