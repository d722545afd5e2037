"""Image classifiers that transformers builds, from files or as modules, with their processors."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import nn

from lightning_xai.core.checks import first_line, quantised
from lightning_xai.core.errors import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.core.extras import import_extra
from lightning_xai.models.loading import huggingface
from lightning_xai.models.loading.building import (
    PREPROCESSING,
    LoadedNetwork,
    head_width,
    preprocessing,
    task_setting,
)
from lightning_xai.models.loading.hub import Repository
from lightning_xai.models.loading.processors import (
    OTHER_PROCESSOR,
    Preprocessing,
    ReverseChannels,
    measure_colours,
    measure_processor,
)
from lightning_xai.models.loading.weights import some
from lightning_xai.models.loading.zero_shot import (
    ZERO_SHOT_MODELS,
    Prompt,
    read_prompts,
    require_classes,
    zero_shot,
)

#: The attributes under which transformers' classifiers keep their heads.
HEADS = ("classifier", "cls_classifier", "distillation_classifier", "classifier_distill", "head")
_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
_TOKENIZER = ("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")
# A config can name a kernel on the Hub, which transformers would download and run.
_NOT_READ = re.compile(r"_.*|.*_implementation|auto_map|return_dict|output_.*(attentions|states)")
# Checkpoints may hold these, and no prediction depends on them.
_LEFTOVERS = re.compile(r"pooler\.|mask_token|_ids$|_index$|_idxs$|attn_mask|num_batches_tracked")
# Their default processors are far from ImageNet's mean and std.
_OWN_COLOURS = ("clip", "siglip", "mobilevit", "mobilevitv2", "efficientnet")


def load_transformers(
    repository: Repository, class_names: Sequence[str] | None, prompt: Prompt | None
) -> LoadedNetwork:
    """Return the classifier, or the zero-shot model, in a folder or on the Hub."""
    saved = repository.config()
    kind = model_class(repository, saved)
    if kind in ZERO_SHOT_MODELS.values():  # Before the weights are downloaded.
        require_classes(repository.name, saved["model_type"], class_names)
        read_prompts(prompt)
    module, missing = build_model(repository, saved, kind)
    check_complete(repository.name, missing)
    return describe(module, [repository], class_names, prompt)


def model_class(repository: Repository, saved: Mapping[str, Any], head: str | None = None) -> str:
    """Return the name of the class of transformers that gives this model's predictions.

    Args:
        repository: The model's files.
        saved: Its config.json.
        head: The name of the class that an adapter has made of it, or "" if that is unknown.
    """
    name, kind = repository.name, str(saved.get("model_type"))
    transformers = import_extra("transformers", "transformers", f"{name}, of type {kind!r},")
    known = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    if "quantization_config" in saved:
        raise quantised()
    if "AutoModelForImageClassification" in (saved.get("auto_map") or ()):
        raise UnsupportedModelError(
            f"{name} comes with its own code, which is never run from a model's files. If you "
            "trust it, load it with transformers and pass the module."
        )
    if kind not in known or kind == "timm_wrapper":
        raise UnsupportedModelError(
            f"{name} is a model of type {kind!r}, which is not among transformers' own image "
            "classifiers, SigLIP or CLIP. Build it yourself and pass a module that returns logits."
        )
    classes = [known[kind]] if isinstance(known[kind], str) else list(known[kind])
    stated = [head] if head is not None else saved.get("architectures") or []
    if found := [one for one in stated if one in (*classes, ZERO_SHOT_MODELS.get(kind))]:
        return str(found[0])
    if stated and head is None:
        raise no_classifier(f"{name}, saved as {stated[0]},")
    return str(classes[0])


def build_model(
    repository: Repository, saved: Mapping[str, Any], kind: str, new_head: bool = False
) -> tuple[Any, list[str]]:
    """Return a model in float32 and eval mode, and the names of the weights that it did not get."""
    transformers = import_extra("transformers", "transformers", repository.name)
    weights = repository.weights()
    if new_head:
        weights = {key: value for key, value in weights.items() if key.split(".")[0] not in HEADS}
    try:
        with _quiet(transformers):
            cls = getattr(transformers, kind)
            module, report = cls.from_pretrained(
                None,
                config=cls.config_class.from_dict(_plain_config(saved)),
                state_dict=weights,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except MemoryError:
        raise
    except Exception as error:  # Configs and constructors raise errors of many types.
        raise CheckpointError(
            f"Cannot build a {kind} from the files of {repository.name}: {first_line(error)} Check "
            "its config.json, or save or fetch the model again."
        ) from error
    # Half of a SigLIP or CLIP checkpoint serves as a backbone.
    unused = [key for key in report["unexpected_keys"] if not _LEFTOVERS.search(key)]
    problems = {
        "Unexpected": [] if new_head and saved["model_type"] in ZERO_SHOT_MODELS else unused,
        "Of another shape": [entry[0] for entry in report["mismatched_keys"]],
    }
    missing = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    if lines := [f"  {what}: {some(sorted(keys))}.\n" for what, keys in problems.items() if keys]:
        raise CheckpointError(
            f"The weights in {repository.name} do not fit its config.json.\n{''.join(lines)}Save "
            "or fetch the model again."
        )
    return module.eval(), sorted(missing)


def check_complete(name: str, missing: Collection[str]) -> None:
    """Refuse a model to which transformers has given any random weights."""
    if any(key.split(".")[0] in HEADS for key in missing):
        raise no_classifier(name)
    if missing:
        raise CheckpointError(
            f"The weights in {name} do not fit its config.json.\n  Missing: {some(list(missing))}."
            "\nSave or fetch the model again."
        )


def no_classifier(name: str) -> UnsupportedModelError:
    """Return the refusal of a checkpoint that has no trained head."""
    return UnsupportedModelError(
        f"{name} has no classifier, so it has no prediction to explain. Give a model that was "
        "fine-tuned for image classification."
    )


def transformers_module(
    module: Any,
    normalised: bool,
    class_names: Sequence[str] | None = None,
    prompt: Prompt | None = None,
) -> LoadedNetwork:
    """Return a transformers module with the preprocessing of the place that it came from.

    Args:
        module: It is not altered.
        normalised: Whether the user gave a mean and std, and so needs no processor.
        class_names: For a zero-shot model.
        prompt: For a zero-shot model.
    """
    places = _origin(module.config.name_or_path)
    try:
        found = describe(module, places, class_names, prompt)
    except UnsupportedModelError:
        if not normalised:
            raise
        found = describe(module, places, class_names, prompt, use_processor=False)
    vision = getattr(module.config, "vision_config", module.config)
    if found.assumed and not getattr(vision, "image_size", None):
        del found.settings["image_size"], found.assumed["image_size"]
    # Its training may not have followed the processor of the model that it started from.
    reason = f"as in {module.config.name_or_path}"
    found.assumed = found.assumed or dict.fromkeys(PREPROCESSING, reason)
    return found


def describe(
    module: Any,
    places: Sequence[Repository],
    class_names: Sequence[str] | None,
    prompt: Prompt | None,
    use_processor: bool = True,
) -> LoadedNetwork:
    """Return a model with its classes and task, and the first processor in these places."""
    name = places[0].name if places else f"This {type(module).__name__}"
    config = module.config.to_dict()
    vision = (config.get("vision_config") or config) | {"model_type": config["model_type"]}
    channels = vision.get("num_channels") or 3
    network, assumed = module, {}
    stored = next((found for place in places if use_processor and (found := place.processor())), {})
    if stored:
        steps = measure_processor(_processor(stored, vision, name), channels, name)
    else:
        steps = _usual_preprocessing(vision, channels, name)
        reason = "as is usual for its type"
        if use_processor:
            reason += ", since no preprocessor_config.json states it"
        assumed = dict.fromkeys(PREPROCESSING, reason)
    settings = dict(steps.settings)
    if hasattr(module, "text_model") and config["model_type"] in ZERO_SHOT_MODELS:
        names = require_classes(name, config["model_type"], class_names)
        network = zero_shot(module, _tokenizer(places, name), names, read_prompts(prompt))
        settings |= {"class_names": names, "task": network.task}
    else:
        outputs, labels = output_count(module), huggingface.convert_labels(config)
        settings |= task_setting(config, outputs)
        # A single logit is shown as two classes, which its one label does not name.
        named = outputs != 1 or settings.get("task") == "regression"
        if labels and len(labels) == outputs and named:
            settings["class_names"] = labels
    if steps.reverses:
        network = nn.Sequential(ReverseChannels().train(module.training), network)
        network.training = module.training
    return LoadedNetwork(network, settings, assumed, channels=channels, floors_crop=True)


def output_count(module: nn.Module) -> int | None:
    """Return the size of a model's head. ``num_labels`` is stale once the head is replaced."""
    heads = [getattr(module, name, None) for name in HEADS]
    return next((head_width(head) for head in heads if isinstance(head, nn.Module)), None)


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hold back transformers' progress bars, and its reports of what we check ourselves."""
    logging = transformers.utils.logging
    level, hook = logging.get_verbosity(), logging.set_tqdm_hook(_without_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def _without_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


def _plain_config(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without the entries that choose code or the form of the output."""
    return {
        key: _plain_config(value) if key.endswith("config") and isinstance(value, dict) else value
        for key, value in saved.items()
        if not _NOT_READ.fullmatch(key)
    }


def _origin(name: str) -> list[Repository]:
    """Return the place from which a model was loaded, if it is still there."""
    is_local = bool(name) and Path(name).is_dir()
    with suppress(ValueError):
        # A folder that is gone can look like an id, and must not be sent to the Hub.
        if is_local or huggingface_hub.try_to_load_from_cache(name, "config.json"):
            return [Repository(name, is_local)]
    return []


def _processor(stored: Mapping[str, Any], config: Mapping[str, Any], name: str) -> Any:
    """Return transformers' own processor for these settings, which knows the unstated ones."""
    transformers = import_extra("transformers", "transformers", name)
    kind = f"{huggingface.processor_family(stored)}ImageProcessor"
    # Some families, such as ResNet, once had a processor of their own and now borrow another's.
    if not hasattr(transformers, kind) and "auto_map" not in stored:
        usual = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
        kind = (usual.get(config["model_type"]) or {}).get("torchvision") or kind
    if not hasattr(transformers, kind):
        raise UnsupportedModelError(
            f"The image processor of {name} is not one of transformers' own. {OTHER_PROCESSOR}"
        )
    try:
        with _quiet(transformers):
            return getattr(transformers, kind).from_dict(dict(stored))
    except Exception as error:  # Its validators share no base class.
        raise UnsupportedModelError(
            f"Cannot build the {kind} of {name}: {first_line(error)} {OTHER_PROCESSOR}"
        ) from error


def _usual_preprocessing(config: Mapping[str, Any], channels: int, name: str) -> Preprocessing:
    settings = preprocessing(huggingface.convert_preprocessing(config, {}), channels)
    if config["model_type"] not in _OWN_COLOURS or channels != 3:
        return Preprocessing(settings)
    colours = measure_colours(_processor({}, config, name), channels, name)
    return Preprocessing(settings | colours.settings, colours.reverses)


def _tokenizer(places: Sequence[Repository], name: str) -> Any:
    transformers = import_extra("transformers", "transformers", name)
    for place in places:
        # With no vocabulary, transformers would make a tokenizer that knows no word.
        if not (found := [path for file in _VOCABULARIES if (path := place.fetch(file))]):
            continue
        for file in (*_TOKENIZER, "config.json"):
            place.fetch(file)
        try:
            with _quiet(transformers):
                return transformers.AutoTokenizer.from_pretrained(
                    found[0].parent, trust_remote_code=False, local_files_only=True
                )
        except Exception as error:  # Each tokenizer's library has errors of its own.
            raise CheckpointError(
                f"Cannot read the tokenizer of {place.name}: {first_line(error)} Check its files, "
                "and run: pip install 'lightning_xai[transformers]'"
            ) from error
    raise InputError(
        f"{name} has no tokenizer, which the class names need. Save the model and its tokenizer "
        "in one folder with save_pretrained, and give that folder."
    )
