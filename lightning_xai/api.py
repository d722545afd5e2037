"""The functions that most users need. Each imports what it uses only when it is called."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch
    from torch import nn

    from lightning_xai.core import Explainer
    from lightning_xai.evaluation.registry import Given
    from lightning_xai.explanations.images import Images
    from lightning_xai.explanations.planning import GivenTargets
    from lightning_xai.explanations.result import Explanations


def explain(
    model: str | Path | nn.Module | None,
    images: Images,
    methods: Given[Explainer] | None = None,
    targets: GivenTargets | None = None,
    out: str | Path | None = None,
    *,
    resize: Literal["squash", "crop"] = "squash",
    bit_depth: int | None = None,
    top: int = 3,
    overwrite: bool = False,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> Explanations:
    """Make a map of each image with each method, as the ``explain`` command does.

    A file that cannot be read is skipped with a warning, and listed in the result's ``skipped``.

    Args:
        model: A ``Classifier``, or anything that ``load_classifier`` takes, such as a timm name or
            a run folder. It is never changed. It may be ``None`` if a method is a trained run.
        images: One image or a list. Each is a file, a folder to search, a PIL image, an array or
            a tensor. Arrays and tensors hold uint8, or floats in [0, 1] that are not normalised.
            Their shape is (H, W), (C, H, W) or (H, W, C), with 1 or 3 channels, or a batch with
            four axes.
        methods: One method, a list, or a dict that names them. Each is a text as the command
            takes it (``"gradcam"``, ``"var:gradcam"``, ``"ig,steps=32"``, a run folder or
            ``"all"``), or an ``Explainer``. By default, a run folder's own maps, or else a good
            method for the model.
        targets: The classes to explain, by index or by name. One class or a flat list applies to
            every image. A list of lists, or a (B, K) tensor, gives each image its own. By default,
            each image's predicted class.
        out: A folder for the overlays, the raw maps and the page. Without it, nothing is written.
        resize: ``"squash"`` shows the model the whole image, and ``"crop"`` its usual centre crop.
        bit_depth: The bits in use in 16-bit files. By default a trained run's own, or else the
            least that holds all the files.
        top: How many of each image's most probable classes the page in ``out`` lists.
        overwrite: Whether to replace earlier results in ``out``.
        batch_size: The most images in one pass through the model, perturbed copies included. By
            default, what suits the device.
        device: Such as ``"cpu"`` or ``"cuda"``. By default a module runs where it is, and a model
            that is loaded here runs on a GPU if there is one.
        progress: Whether to show a progress bar.

    Returns:
        The maps by method. ``plot()`` draws them, and a notebook shows them by itself.

    Raises:
        InputError: If the images, the methods or the targets do not fit the model.

    Example:
        >>> import lightning_xai as lx, timm, torch
        >>> model = lx.load_classifier(timm.create_model("resnet10t"), image_size=64)
        >>> images = torch.rand(2, 3, 64, 64)
        >>> explanations = lx.explain(model, images, ["gradcam", "ixg"], "goldfish", progress=False)
        >>> explanations["ixg"].values.shape, explanations["ixg"].targets.tolist()
        (torch.Size([2, 1, 64, 64]), [[1], [1]])
    """
    from lightning_xai.explanations.job import Job
    from lightning_xai.explanations.result import Explanations

    job = Job(
        model,
        images,
        methods,
        targets,
        out,
        resize=resize,
        bit_depth=bit_depth,
        top=top,
        overwrite=overwrite,
        batch_size=batch_size,
        device=device,
        model_options={},
    )
    return Explanations(job, progress)
