"""Why this class and not that one: any method's map of the difference of two outputs."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_xai.core import Classifier, Explainer, InputError, ModelRunner
from lightning_xai.core.explainer import class_count, method_name, plain_logits
from lightning_xai.core.hardware import to_device
from lightning_xai.core.runner import frozen_eval
from lightning_xai.explainers.adapters.library import LibraryMethod
from lightning_xai.explainers.cam import FinerCAM, GradCAM
from lightning_xai.explainers.fusion import FusedCAM, FusedLibra
from lightning_xai.explainers.gradients import (
    GradientSHAP,
    InputXGradient,
    IntegratedGradients,
    Saliency,
)
from lightning_xai.explainers.perturbation import RISE, TIS, Occlusion
from lightning_xai.explainers.propagation import (
    LRP,
    GuidedBackprop,
    GuidedGradCAM,
    LibraContrast,
    LibraFullGrad,
)
from lightning_xai.explainers.rollout import AttentionExplainer
from lightning_xai.explainers.smoothing import SmoothGrad
from lightning_xai.explainers.var import VAR
from lightning_xai.explainers.wrapper import PairWrapper, Wrapper
from lightning_xai.models.probing import has_one_logit

Construction = Literal["linear", "logit", "probability", "relevance", "base", "difference", "none"]

_LINEAR = InputXGradient, IntegratedGradients, GradientSHAP, Occlusion, LibraFullGrad, LibraContrast
# These use nothing of the model's output but the target's logit.
_BY_LOGIT = (
    GradCAM,
    FusedCAM,
    FusedLibra,
    Saliency,
    GuidedBackprop,
    GuidedGradCAM,
    AttentionExplainer,
)


@dataclass(kw_only=True)
class Contrast(PairWrapper):
    """Why the target and not a rival: the base method's map of the difference of their logits.

    The subtraction comes before any ReLU or magnitude, so this is not the difference of two
    finished maps. RISE and TIS contrast probabilities, and LRP scales each class's relevance by its
    logit. A trained method, or one of your own, gives the difference of its two raw maps.

    Args:
        explainer: The base method. A plain function is wrapped in ``Function``.
        rival: A class's name or index. By default, the most probable class other than the target.
            A target that is this class has nothing to be told from, and gets an empty map.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> why_not = Contrast(Saliency(), rival=0)(model, torch.rand(1, 3, 4, 4), 2).values
        >>> weights = model.network[1].weight.view(5, 3, 4, 4)
        >>> torch.allclose(why_not[0, 0], (weights[2] - weights[0]).abs().sum(0))
        True
    """

    prefix = "contrast"
    relation = "not"

    def __post_init__(self) -> None:
        super().__post_init__()
        construction, name = construction_of(self.explainer), method_name(self.explainer)
        if construction == "none":
            raise InputError(
                f"{name} gives every class the same map, so it has no contrast. Use a "
                "class-specific method, such as GradCAM."
            )
        is_other_wrapper = isinstance(self.explainer, Wrapper) and construction == "difference"
        if construction == "base" or is_other_wrapper:
            raise InputError(
                f"{name} does not explain one logit, so it cannot explain a difference of two. Put "
                "the contrast directly around a plain method, as in contrast:gradcam."
            )
        self.signed = is_contrast_signed(self.explainer)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps, at the base method's resolution."""
        rivals = self.rivals_of(model, images, targets)
        pairs, base = torch.stack([targets, rivals], 2), self.bounded_base(model, images)
        maps = _contrasts(base, model, images, pairs, with_classes=False)[:, :, -1]
        # Attention methods give even a logit of zero some relevance.
        return maps * (targets != rivals)[..., None, None]


def contrast_maps(explainer: Explainer, model: Classifier, images: Tensor, pairs: Tensor) -> Tensor:
    """Return (B, 3, h, w) raw maps: of two classes, and of why the first and not the second.

    The third is that of :class:`Contrast`. A method that has rivals of its own, such as VAR, gives
    the contrast of the plain method inside it.

    Args:
        explainer: Any method.
        model: From ``load_classifier``.
        images: (B, channels, H, W) in [0, 1].
        pairs: (B, 2) classes.
    """
    with ModelRunner.opened(model) as runner, frozen_eval(model, images.shape[2:]) as ready:
        images, pairs = to_device(images, ready.device, ready.dtype), to_device(pairs, ready.device)
        explainer.require_fit(ready)

        def explain(rows: slice) -> Tensor:
            with runner.call_scope():
                return _contrasts(explainer, ready, runner.rows(images, rows), pairs[rows, None])

        return torch.cat(runner.in_batches(explain, images, explainer.chunk_size))[:, 0]


def _contrasts(
    explainer: Explainer,
    model: Classifier,
    images: Tensor,
    pairs: Tensor,
    with_classes: bool = True,
) -> Tensor:
    """Return (B, K, 3, h, w) maps of one batch's (B, K, 2) pairs, or perhaps only the third."""
    construction, runner = construction_of(explainer), ModelRunner.of(model)

    def explain(targets: Tensor) -> Tensor:
        maps = explainer.checked_maps(model, images, runner.adopt(targets.flatten(1)))
        return maps.unflatten(1, targets.shape[1:])

    if construction == "logit":
        places = torch.arange(pairs.shape[:2].numel(), device=pairs.device)
        places = class_count(model, images) + places.view(*pairs.shape[:2], 1)
        with runner.contrasting(pairs.flatten(0, 1)):
            return explain(torch.cat([pairs, places], 2) if with_classes else places)
    terms = maps = explain(pairs)
    if construction == "base":
        contrast = _contrasts(_plain(explainer), model, images, pairs, with_classes=False)
        return torch.cat([maps, contrast[:, :, -1:]], 2)
    if isinstance(explainer, LRP):
        logits = plain_logits(model, images).gather(1, pairs.flatten(1)).view(*pairs.shape, 1, 1)
        # Each map sums to 1 or, if oriented, to the sign of its logit.
        is_oriented = explainer.oriented or has_one_logit(model, model.normalize(images[:1]))
        terms = maps * (logits.abs() if is_oriented else logits)
    return torch.cat([maps, terms[:, :, :1] - terms[:, :, 1:]], 2)


def construction_of(explainer: Explainer) -> Construction:
    """Say how a method's contrast is made. A user's subclass may have any formula."""
    if not explainer.class_specific:
        return "none"
    if _plain(explainer) is not explainer:
        return "base"
    if isinstance(explainer, LRP):
        return "relevance"
    if not explainer.is_built_in:
        return "difference"
    if isinstance(explainer, SmoothGrad):
        inner = construction_of(explainer.explainer)
        keeps = inner == "logit" or (inner == "linear" and explainer.statistic == "mean")
        return inner if keeps else "difference"
    if isinstance(explainer, RISE | TIS):
        return "probability"
    if isinstance(explainer, _LINEAR):
        return "linear"
    # Captum's LRP starts from the network's own last layer.
    is_library = isinstance(explainer, LibraryMethod) and "LRP" not in explainer.title
    return "logit" if is_library or isinstance(explainer, _BY_LOGIT) else "difference"


def is_contrast_signed(explainer: Explainer) -> bool:
    """Say whether a method's contrast can be negative."""
    if (construction := construction_of(explainer)) == "base":
        return is_contrast_signed(_plain(explainer))
    return explainer.signed or construction != "logit"


def _plain(explainer: Explainer) -> Explainer:
    """Return the method inside one that chooses rivals of its own, and any other as it is."""
    if isinstance(explainer, FinerCAM):
        return GradCAM(layer=explainer.layer, chunk_size=explainer.chunk_size)
    return explainer.explainer if isinstance(explainer, VAR | PairWrapper) else explainer
