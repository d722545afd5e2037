"""The one way in for a model, whether it was trained here or elsewhere."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.export import ExportedProgram
from torch.jit import ScriptModule

from lightning_xai.core import Classifier, InputError, Task
from lightning_xai.core.files import is_config
from lightning_xai.core.freezing import copied
from lightning_xai.core.hardware import Speed
from lightning_xai.methods.class_paths import (
    loaded,
    may_run_file,
    require_trusted_function,
    running_own_code,
)
from lightning_xai.methods.exports import find_export
from lightning_xai.models.identity import structure_hash, weights_hash
from lightning_xai.models.loading.building import as_size
from lightning_xai.models.loading.class_names import ClassNames
from lightning_xai.models.loading.factories import call_factory, is_factory, refuse_script
from lightning_xai.models.loading.hub import hub_id
from lightning_xai.models.loading.model_files import file_kind
from lightning_xai.models.loading.sources import as_network, drop_assumptions, load_network
from lightning_xai.models.loading.weights import has_header, read_tensor_file
from lightning_xai.models.probing import count_classes
from lightning_xai.results.run import Run
from lightning_xai.results.spec import config_hash

if TYPE_CHECKING:
    from lightning_xai.methods.base import Method

# What ``classifier_options`` may hold.
_OPTIONS = (
    "architecture",
    "class_names",
    "image_size",
    "mean",
    "prompt",
    "std",
    "task",
    "trust_code",
    "use_ema",
)


def load_classifier(
    source: str | Path | nn.Module | ExportedProgram,
    *,
    architecture: str | None = None,
    class_names: ClassNames | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    image_size: int | tuple[int, int] | None = None,
    speed: Speed | None = None,
    use_ema: bool | None = None,
    task: Task | None = None,
    prompt: str | Sequence[str] | None = None,
    trust_code: bool = False,
) -> Classifier:
    """Return a classifier with its preprocessing and class names, ready to be explained.

    A module is held as it is and never altered; anything else is loaded in eval mode. No code
    runs from a file unless ``trust_code`` says so. Each setting that is given replaces the source's
    own. What neither gives is assumed: it is printed, and kept in the classifier's ``assumptions``.

    Args:
        source: A timm name; ``torchvision:NAME`` or ``torchvision:NAME.WEIGHTS``; a Hugging Face id
            or folder; ``package.module:function``, which returns a network or a classifier; one of
            our run folders, checkpoints or exports; a file of weights; an ONNX, ``torch.export`` or
            TorchScript file; or a module or an exported program.
        architecture: The timm name of the network that a file of weights belongs to.
        class_names: The names in order, or a text or JSON file of them.
        mean: Subtracted from each channel of pixels in [0, 1]. One number means one channel.
        std: Divides each channel.
        image_size: One side, or (H, W).
        speed: How explainers and metrics may run the network. ``"exact"``, the default, uses a
            rearranged copy, whose results differ by rounding alone. ``"fastest"`` also scores
            perturbed images in bfloat16, if the hardware has it. ``"plain"`` does neither.
        use_ema: Whether to take a file's EMA weights. By default, wherever timm would.
        task: ``"multiclass"``, ``"multilabel"`` or ``"regression"``. By default, what the model's
            config says.
        prompt: For a zero-shot model, the text in which ``{}`` stands for each class's name.
            Several texts are averaged.
        trust_code: Whether ``source`` may be a file that can run code: an exported program,
            TorchScript or a pickled module.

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
        trust_code=trust_code,
    )
    announce(model)
    return model


def load_model(source: Any, **options: Any) -> tuple[Classifier, "Method | None"]:
    """As :func:`load_classifier`, but print nothing, and also return our trained method, if any."""
    name, trust_code = source_name(source), options.pop("trust_code", None)
    if not isinstance(trust_code, bool | None):
        raise InputError(f"trust_code is {trust_code!r}. Give true or false.")
    if is_factory(source):
        source = _from_factory(source)
    method = trained_method(source)
    if method is not None and options.get("architecture") is not None:
        raise InputError("A lightning_xai run knows its own architecture. Leave that out.")
    if method is None and file_kind(source):
        options["trust_code"] = may_run_file(source, bool(trust_code))
    model = load_network(source if method is None else method.model, **options)
    if name is not None:
        model.source_name = name
    return model, method


def source_name(source: object) -> str | None:
    """Return the text that names a model, or that named a classifier when it was loaded."""
    if isinstance(source, str | Path):
        return str(source)
    return source.source_name if isinstance(source, Classifier) else None


def network_hash(model: Classifier) -> str:
    """Return a name for all that a factory decides: weights, code, and how images are prepared."""
    view = model.image_size, model.crop_fraction, model.crop_mode, model.interpolation
    outputs = model.stated_task, model.class_names
    return config_hash([weights_hash(model), structure_hash(model), view, outputs])


def hides_contents(source: object) -> bool:
    """Return whether a model can change while its name, or the file that it names, does not."""
    return is_factory(source) or file_kind(source) in ("onnx", "a pickled module")


def _from_factory(source: str) -> nn.Module:
    require_trusted_function(source)
    with running_own_code():
        return as_network(call_factory(source)).eval()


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
    options = dict(options or {})
    for key in options:
        if key not in _OPTIONS:
            raise InputError(f"classifier_options holds {key!r}. It takes {', '.join(_OPTIONS)}.")
    if (
        (own := options.pop("image_size", None))
        and image_size
        and as_size(own) != as_size(image_size)
    ):
        raise InputError(
            f"classifier_options has the image_size {own}, and the data's is {image_size}. Give "
            "only one."
        )
    if is_config(source):
        raise InputError(
            f"{source} is a config, which only the command line trains. In Python, give a trained "
            "classifier, its checkpoint or its run folder."
        )
    name, is_built = source_name(source), not isinstance(source, str | Path)
    if (method := trained_method(source)) is not None:
        source = method.model
    if is_built and isinstance(source, nn.Module):
        network = as_network(source)
        # TorchScript is copied when it is wrapped.
        source = network if isinstance(source, ScriptModule) else copied(network)
    if image_size is None or not (is_built or method or is_factory(source)):
        model = load_model(source, image_size=image_size or own, **options)[0]
    else:
        # A network that is already built may be tied to its own size.
        built = load_model(source, **options)[0]
        count_classes(built, (image_size, image_size))
        # Unlike a new classifier, a shallow copy keeps the verdict of that trial.
        model = copy.copy(built)
        model.image_size = (image_size, image_size)
        drop_assumptions(model, ["image_size"])
    model.source_name = name
    return model


def trained_method(source: Any) -> "Method | None":
    """Return the method that this is, or that its run, checkpoint or export holds, if any."""
    if not isinstance(source, str | Path):
        base: Any = loaded("lightning_xai.methods.base.Method")
        return source if base is not None and isinstance(source, base) else None
    if is_factory(source) or file_kind(source):
        return None
    refuse_script(source)
    path = Path(source).expanduser()
    contents = read_tensor_file(source) if path.is_file() else None
    # timm's own names are read without asking the Hub.
    is_timm = (hub_id(source) or "").startswith("timm/")
    if not (has_header(contents) or is_run_folder(path) or (not is_timm and find_export(source))):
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
