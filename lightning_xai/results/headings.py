"""What a paper calls each method and metric, and the user's own choice of what a figure has."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from lightning_xai.core import InputError, near_names
from lightning_xai.core.configs import WRAPPER

#: A text for each row of a figure, or for some images by their ids.
Captions: TypeAlias = Sequence[str] | Mapping[str, str] | None

HEADINGS = {
    "gradcam": "Grad-CAM",
    "gradcam++": "Grad-CAM++",
    "layercam": "LayerCAM",
    "hirescam": "HiResCAM",
    "finercam": "Finer-CAM",
    "scorecam": "Score-CAM",
    "fusedcam": "Fused CAM",
    "saliency": "Saliency",
    "ixg": "Input × Gradient",
    "ig": "Integrated Gradients",
    "gradshap": "GradientSHAP",
    "gbp": "Guided Backprop",
    "guidedgradcam": "Guided Grad-CAM",
    "lrp": "LRP",
    "occlusion": "Occlusion",
    "rise": "RISE",
    "greedy": "Greedy insertion",
    "rollout": "Attention Rollout",
    "gradrollout": "Grad-Rollout",
    "generic": "Generic Relevance",
    "tlrp": "Transformer LRP",
    "tattn": "Transition Attention",
    "biattn": "Bidirectional Attention",
    "inflow": "InFlow",
    "attngrad": "Attention Gradient",
    "attngradcam": "Attention Grad-CAM",
    "legrad": "LeGrad",
    "libra": "Libra FullGrad+",
    "libracontrast": "Libra Contrast",
    "fusedlibra": "Fused Libra",
    "tis": "TiS",
    "random": "Random",
    "centre": "Centre",
    "edges": "Edges",
    "diffmask": "DiffMask",
    "bcos": "B-cos",
    **{name: name.upper() for name in ("aha", "ia", "ea", "pa")},
    **{name: name.upper() for name in ("aic", "sic", "auroc", "mae", "rmse")},
    **{name: name.capitalize() for name in ("deletion", "insertion", "randomisation", "sparsity")},
    **{name: name.capitalize() for name in ("seconds", "passes", "accuracy", "loss")},
    "insertion_minus_deletion": "Insertion − deletion",
    "road": "ROAD",
    "single_deletion": "Single deletion",
    "infidelity": "Infidelity",
    "sensitivity": "Max-sensitivity",
    "target_sensitivity": "Target sensitivity",
    "clipped_information": "Clipped information",
    "complexity": "Complexity",
    "average_drop": "Average drop",
    "average_increase": "Average increase",
    "positive_perturbation": "Positive perturbation",
    "negative_perturbation": "Negative perturbation",
    "counting_faithfulness": "Counting faithfulness",
    "pointing_game": "Pointing game",
    "region_attribution": "Region attribution",
    "region_precision": "Region precision",
    "region_recall": "Region recall",
    "region_average_precision": "Region average precision",
    "region_f1": "Region F1",
    "region_iou": "Region IoU",
    "macro_iou": "Macro IoU",
    "segmentation_difference": "Segmentation difference",
    "r2": "R²",
    "reproducibility": "Deviation across seeds",
}
_WRAPPERS = {
    "var": "VAR",
    "smooth": "SmoothGrad",
    "contrast": "contrast",
    "shared": "shared features",
    "greedy": "greedy insertion",
}
_LIBRARIES = {"captum": "Captum", "pytorch_grad_cam": "pytorch-grad-cam"}


def heading(name: str) -> str:
    """Return the printed name of a method or a metric. A name of the user's own stays as it is.

    Example:
        >>> heading("var:ig,steps=32"), heading("captum:DeepLift"), heading("my_method")
        ('Integrated Gradients (steps=32) + VAR', 'DeepLift (Captum)', 'my_method')
        >>> heading("var:gradcam++")
        'Grad-CAM++ with VAR'
    """
    if " minus " in name:
        return " minus ".join(map(heading, name.split(" minus ")))
    if swapped := re.fullmatch(r"swapped(?:,([^:]*))?:(.+)", name):
        return f"{heading(swapped[2])}, gain over swapped" + (
            f" ({swapped[1]})" if swapped[1] else ""
        )
    if wrapped := re.fullmatch(f"({WRAPPER}):(.+)", name):
        prefix, _, options = wrapped[1].partition(",")
        inner = heading(wrapped[2])
        joined = f"{inner} {'with' if inner.endswith('+') else '+'} {_WRAPPERS[prefix]}"
        return joined + (f" ({options})" if options else "")
    parts = re.fullmatch(r"(?:(\w+):)?([\w+]+)(?:,(\w+=.*))?( \(.*\))?", name)
    if not parts or (parts[1] not in _LIBRARIES if parts[1] else parts[2] not in HEADINGS):
        return name
    library, own, options, remark = parts.groups(default="")
    details = ", ".join(filter(None, [_LIBRARIES.get(library), re.sub(",(?! )", ", ", options)]))
    return (own if library else HEADINGS[own]) + (f" ({details})" if details else "") + remark


def headings(known: Collection[str], given: Mapping[str, str] | None) -> dict[str, str]:
    """Return the printed name of each of these, with the user's own where there is one."""
    for name in given or {}:
        if name not in known:
            raise InputError(
                f"names holds {name!r}, which is not shown.{near_names(name, known)} Give any of: "
                f"{', '.join(known)}."
            )
    return {name: heading(name) for name in known} | {k: str(v) for k, v in (given or {}).items()}


def chosen_methods(
    given: str | Sequence[str], known: Collection[str], usual: Sequence[str] = ()
) -> list[str]:
    """Return the methods to draw: those that are given, or else the usual ones, or else all."""
    names = [given] if isinstance(given, str) else list(given or usual or known)
    for name in names:
        if name not in known:
            raise InputError(
                f"There are no maps of {name!r}.{near_names(str(name), known)} Give any of: "
                f"{', '.join(known)}."
            )
    return names


def captions_of(ids: Sequence[str], usual: Sequence[str], given: Captions) -> list[str]:
    """Return the caption of each row of a figure, whose images have these ids."""
    if given is None:
        return list(usual)
    if isinstance(given, Mapping):
        if unknown := [image for image in given if image not in ids]:
            raise InputError(
                f"captions holds {unknown[0]!r}, which is not drawn.{near_names(unknown[0], ids)} "
                "Give the ids of the chosen images, or a list."
            )
        return [str(given.get(image, text)) for image, text in zip(ids, usual, strict=True)]
    if isinstance(given, str) or len(given) != len(ids):
        raise InputError(
            f"The figure has {len(ids)} rows, one for each image and target. Give a list of as "
            "many captions, or a dict from ids to captions."
        )
    return list(map(str, given))
