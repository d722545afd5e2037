"""The one way in for a model, whether it was trained here or elsewhere."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_xai.core import Classifier, InputError, Task
from lightning_xai.core.files import is_config
from lightning_xai.core.freezing import copied
from lightning_xai.core.hardware import Speed
from lightning_xai.methods.class_paths import loaded
from lightning_xai.models.loading.class_names import ClassNames
from lightning_xai.models.loading.sources import drop_assumptions, load_network
from lightning_xai.models.loading.weights import has_header, read_tensor_file
from lightning_xai.models.probing import count_classes
from lightning_xai.results.run import Run

if TYPE_CHECKING:
    from lightning_xai.methods.base import Method


def load_classifier(
    source: str | Path | nn.Module,
    *,
    architecture: str | None = None,
    class_names: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    image_size: int | tuple[int, int] | None = None,
    speed: Speed | None = None,
    use_ema: bool | None = None,
    task: Task | None = None,
    prompt: str | None = None,
) -> Classifier:
    """Return a classifier with its preprocessing and class names, ready to be explained.

    A module is held as it is and never altered; anything else is loaded in eval mode, on the CPU,
    without running code from it. Each setting that is given replaces the source's own. What
    neither gives is assumed: it is printed, and kept in the classifier's ``assumptions``.

    Args:
        source: A timm name; a Hugging Face id or folder of a ViT or DINOv2; one of our run folders
            or checkpoints; any other file of weights; or a module.
        architecture: The timm name of the network that a file of weights belongs to.
        class_names: The names in order, or a text or JSON file of them.
        mean: Subtracted from each channel of pixels in [0, 1].
        std: Divides each channel.
        image_size: One side, or (H, W).
        speed: How explainers and metrics may run the network. ``"exact"``, the default, uses a
            rearranged copy, whose results differ by rounding alone. ``"fastest"`` also scores
            perturbed images in bfloat16, if the hardware has it. ``"plain"`` does neither.
        use_ema: Whether to take a file's EMA weights. By default, wherever timm would.
        task: ``"multiclass"``, ``"multilabel"`` or ``"regression"``. By default, what the model's
            config says.
        prompt: For a zero-shot model, the text in which ``{}`` stands for each class's name.

    Example:
        >>> import timm
        >>> load_classifier(timm.create_model("resnet10t")).class_index("goldfish")
        1
    """
    model, _ = load_model(
        source,
        architecture=architecture,
        class_names=class_names,
        mean=mean,
        std=std,
        image_size=image_size,
        speed=speed,
        use_ema=use_ema,
        task=task,
        prompt=prompt,
    )
    announce(model)
    return model


def load_model(
    source: str | Path | nn.Module, **options: Any
) -> tuple[Classifier, "Method | None"]:
    """As :func:`load_classifier`, but print nothing, and also return our trained method, if any."""
    method = _trained_method(source)
    if method is not None and options.get("architecture") is not None:
        raise InputError("A lightning_xai run knows its own architecture. Leave that out.")
    return load_network(source if method is None else method.model, **options), method


def announce(model: Classifier) -> None:
    """Print what was assumed about a model, unless it has been printed for this one."""
    # Only Lightning starts several processes, so there is one if it has not been imported.
    if getattr(loaded("lightning.pytorch.utilities.rank_zero_only"), "rank", 0) != 0:
        return
    for assumption in model.assumptions:
        if assumption not in model.announced:
            logging.getLogger(__name__).warning(assumption)
    model.announced = model.announced.union(model.assumptions)


def explained_classifier(
    source: str | Path | nn.Module, image_size: int | None, options: dict[str, Any] | None
) -> Classifier:
    """Return a private copy of a classifier, for images of this size if one is given."""
    allowed = ("architecture", "class_names", "mean", "std", "use_ema", "task", "prompt")
    for name in options or {}:
        if name not in allowed:
            raise InputError(f"classifier_options holds {name!r}. It takes {', '.join(allowed)}.")
    if is_config(source):
        raise InputError(
            f"{source} is a config, which only the command line trains. In Python, give a trained "
            "classifier, its checkpoint or its run folder."
        )
    method = _trained_method(source)
    if isinstance(source, nn.Module):
        source = copied(source if method is None else method.model)
    elif method is not None:
        source = method.model
    if isinstance(source, nn.Module) and image_size is not None:
        # A network that is already built may be tied to its own size.
        source = load_network(source, **options or {})
        count_classes(source, (image_size, image_size))
        # Unlike a new classifier, a shallow copy keeps the verdict of that trial.
        sized = copy.copy(source)
        sized.image_size = (image_size, image_size)
        drop_assumptions(sized, ["image_size"])
        return sized
    return load_network(source, image_size=image_size, **options or {})


def _trained_method(source: Any) -> "Method | None":
    """Return the method that this is, or that its run folder or checkpoint holds, if any."""
    if not isinstance(source, str | Path):
        base: Any = loaded("lightning_xai.methods.base.Method")
        return source if base is not None and isinstance(source, base) else None
    path = Path(source).expanduser()
    contents = read_tensor_file(source) if path.is_file() else None
    if not (has_header(contents) or is_run_folder(path)):
        return None
    # These import Lightning, which no other model needs.
    from lightning_xai.methods.base import Method
    from lightning_xai.methods.checkpoints import checked

    if contents is None:
        return Method.load_from_checkpoint(source)
    return Method.restore(checked(contents, source), source)


def is_run_folder(path: Path) -> bool:
    """Return whether this is the folder of one of our runs, finished or not."""
    run = Run(path)
    # A Hugging Face folder may hold training leftovers of the same names.
    foreign = (path / "config.json").is_file()
    return (run.checkpoints.is_dir() or run.config.is_file()) and not foreign
