"""The names of explainers and metrics.

To add a training-free method, name its class in ``EXPLAINERS``. A metric needs no line here: each
one that ``lightning_xai.metrics`` exports is known by its class's name in snake case.
"""

import inspect
import re
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_xai import explainers
from lightning_xai.core import Explainer
from lightning_xai.evaluation.saved import Saved
from lightning_xai.explainers.adapters import Captum, Function, PytorchGradCAM
from lightning_xai.explainers.adapters.function import function_name
from lightning_xai.explainers.adapters.library import LibraryMethod
from lightning_xai.explainers.greedy import DefaultPrior
from lightning_xai.explainers.wrapper import Wrapper
from lightning_xai.methods.class_paths import loaded

if TYPE_CHECKING:
    from torchmetrics import Metric

    from lightning_xai.methods import Learned

EXPLAINERS: dict[str, type[Explainer]] = {
    "gradcam": explainers.GradCAM,
    "gradcam++": explainers.GradCAMPlusPlus,
    "layercam": explainers.LayerCAM,
    "hirescam": explainers.HiResCAM,
    "finercam": explainers.FinerCAM,
    "scorecam": explainers.ScoreCAM,
    "fusedcam": explainers.FusedCAM,
    "saliency": explainers.Saliency,
    "ixg": explainers.InputXGradient,
    "ig": explainers.IntegratedGradients,
    "gradshap": explainers.GradientSHAP,
    "gbp": explainers.GuidedBackprop,
    "guidedgradcam": explainers.GuidedGradCAM,
    "lrp": explainers.LRP,
    "occlusion": explainers.Occlusion,
    "rise": explainers.RISE,
    "greedy": explainers.GreedyInsertion,
    "rollout": explainers.Rollout,
    "gradrollout": explainers.GradRollout,
    "generic": explainers.GenericRelevance,
    "tlrp": explainers.TransformerLRP,
    "tattn": explainers.TransitionAttention,
    "biattn": explainers.BidirectionalAttention,
    "inflow": explainers.InFlow,
    "attngrad": explainers.AttentionGradient,
    "attngradcam": explainers.AttentionGradCAM,
    "legrad": explainers.LeGrad,
    "libra": explainers.LibraFullGrad,
    "libracontrast": explainers.LibraContrast,
    "fusedlibra": explainers.FusedLibra,
    "tis": explainers.TIS,
    "random": explainers.Random,
    "centre": explainers.Centre,
    "edges": explainers.Edges,
}
SPELLINGS = EXPLAINERS | {cls.__name__.lower(): cls for cls in EXPLAINERS.values()}
SPELLINGS |= {"gradcampp": explainers.GradCAMPlusPlus, "center": explainers.Centre}
#: The methods that are built around another, by what stands before the colon.
WRAPPERS: dict[str, type[Wrapper]] = {
    cls.prefix: cls
    for cls in (
        explainers.VAR,
        explainers.SmoothGrad,
        explainers.Contrast,
        explainers.Shared,
        explainers.GreedyInsertion,
    )
}
#: Other libraries, by what stands before the colon in the name of one of their methods.
LIBRARIES: dict[str, type[LibraryMethod]] = {cls.prefix: cls for cls in (Captum, PytorchGradCAM)}


def metric_classes() -> dict[str, type["Metric"]]:
    """Return the metrics by name. Their import is slow, so it waits until they are needed."""
    from lightning_xai import metrics

    return {
        re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("IoU", "Iou")).lower(): cls
        for name, cls in inspect.getmembers(metrics, inspect.isclass)
        if issubclass(cls, metrics.ImageMetric) and not inspect.isabstract(cls)
    }


def as_learned(explainer: object) -> "Learned | None":
    """Return the explainer if it is a ``Learned``, without importing Lightning to find out."""
    cls: Any = loaded("lightning_xai.methods.learned.Learned")
    return explainer if cls is not None and isinstance(explainer, cls) else None


def instance_name(instance: object) -> str:
    """Return the command line's name for an object's class, or else the class's own name."""
    if isinstance(instance, Wrapper) and type(instance) in WRAPPERS.values():
        if isinstance(instance.explainer, DefaultPrior):
            return instance.prefix
        return f"{instance.prefix}:{instance_name(instance.explainer)}"
    is_swapped = type(instance) is loaded("lightning_xai.metrics.swapped.Swapped")
    if is_swapped and isinstance(instance, nn.Module):
        return f"swapped:{instance_name(instance.metric)}"
    if isinstance(instance, LibraryMethod | Function):
        return instance.title
    if isinstance(instance, Saved):
        return f"saved:{instance.folder}" + (
            f",method={instance.method}" if instance.method else ""
        )
    if callable(instance) and not isinstance(instance, Explainer | nn.Module):
        return function_name(instance)
    if learned := as_learned(instance):
        return type(learned.method).__name__.lower()
    known = EXPLAINERS if isinstance(instance, Explainer) else metric_classes()
    names = (name for name, cls in known.items() if type(instance) is cls)
    return next(names, type(instance).__name__)
