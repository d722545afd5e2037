"""LoRA adapters, merged into the model that they were trained on."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.core.extras import import_extra
from lightning_xai.core.freezing import copied
from lightning_xai.models.loading.building import LoadedNetwork
from lightning_xai.models.loading.hub import ADAPTER_CONFIG, Repository
from lightning_xai.models.loading.transformers_models import (
    HEADS,
    build_model,
    check_complete,
    describe,
    model_class,
)
from lightning_xai.models.loading.weights import some
from lightning_xai.models.loading.zero_shot import Prompt

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_YOURSELF = "Load it with peft and pass the PeftModel."


def load_adapter(
    repository: Repository, class_names: Sequence[str] | None, prompt: Prompt | None
) -> LoadedNetwork:
    """Return the base model that an adapter names, with the adapter and its head merged in."""
    settings = repository.json(ADAPTER_CONFIG) or {}
    peft = import_extra("peft", "transformers", f"The adapter {repository.name}")
    # megatron_config makes peft import whatever module the file names.
    if settings.get("peft_type") != "LORA" or settings.get("megatron_config"):
        raise UnsupportedModelError(
            f"{repository.name} is an adapter of type {settings.get('peft_type')!r}, and only "
            f"plain LoRA is read from files. {_YOURSELF}"
        )
    base = _base(repository, settings)
    saved, weights = base.config(), repository.weights(_WEIGHTS)
    if "architecture" in saved:
        raise UnsupportedModelError(f"{repository.name} adapts a timm model. {_YOURSELF}")
    outputs, stated = _outputs(weights), repository.json("config.json") or {}
    if outputs is not None:
        # The base's labels and task are those of the head that was replaced.
        described = ("id2label", "label2id", "num_labels", "problem_type")
        saved = {key: value for key, value in saved.items() if key not in described}
        saved["num_labels"] = outputs
    if stated.get("id2label") and outputs in (None, len(stated["id2label"])):
        saved["id2label"] = stated["id2label"]
    if stated.get("problem_type"):
        saved["problem_type"] = stated["problem_type"]
    trained = (settings.get("auto_mapping") or {}).get("base_model_class")
    kind = model_class(base, saved, trained or (None if outputs is None else ""))
    module, missing = build_model(base, saved, kind, new_head=outputs is not None)
    check_complete(base.name, [key for key in missing if _PREFIX + key not in weights])
    settings, weights = _with_current_names(module, settings, weights)
    merged = _merged(peft, module, settings, weights, repository.name)
    return describe(merged, [repository, base], class_names, prompt)


def merge_adapters(module: nn.Module) -> nn.Module:
    """Return a plain model that gives a ``PeftModel``'s outputs, and any other module as it is.

    LoRA is merged into a copy, so that methods which read a network's layers find ordinary ones.
    """
    peft: Any = sys.modules.get("peft")
    if peft is None or not isinstance(module, peft.PeftModel):
        return module
    adapted: Any = module
    if adapted.active_peft_config.is_prompt_learning:
        return module
    plain = adapted.peft_type == "LORA" and adapted.get_model_status().enabled is True
    # In half precision, adding the adapter to the weights would round much of it away.
    exact = all(p.dtype in (torch.float32, torch.float64) for p in module.parameters())
    return _merge(peft, copied(adapted)) if plain and exact else adapted.get_base_model()


def _merge(peft: Any, adapted: Any) -> nn.Module:
    """Merge in float64 on the CPU, so that every machine gets the same weights and their hash."""
    layers = [one for one in adapted.modules() if isinstance(one, peft.tuners.lora.LoraLayer)]
    weights = [(one.get_base_layer(), next(one.get_base_layer().parameters())) for one in layers]
    homes = [(base, weight.device, weight.dtype) for base, weight in weights]
    for layer in layers:
        layer.to("cpu").double()
    merged: nn.Module = adapted.merge_and_unload(safe_merge=True)
    for base, device, dtype in homes:
        base.to(dtype).to(device)
    return merged


def _base(repository: Repository, settings: Mapping[str, Any]) -> Repository:
    name = settings.get("base_model_name_or_path")
    remedy = f"Put its id or folder under base_model_name_or_path in {ADAPTER_CONFIG}."
    if not name or not isinstance(name, str):
        raise CheckpointError(f"The adapter {repository.name} names no base model. {remedy}")
    try:
        base = Repository.locate(name)
        if not base.is_local and settings.get("revision"):
            base.name += f"@{settings['revision']}"
        base.config()
    except InputError as error:
        raise CheckpointError(
            f"Cannot find the base model of the adapter {repository.name}. {error} {remedy}"
        ) from error
    return base


def _outputs(weights: Mapping[str, Tensor]) -> int | None:
    """Return the size of the head that an adapter holds in full, if it holds one."""
    for key, value in weights.items():
        path = key.removeprefix(_PREFIX).split(".")
        if path[0] in HEADS and path[-1] == "weight" and value.ndim == 2 and "lora_" not in key:
            return len(value)
    return None


def _with_current_names(
    module: nn.Module, settings: dict[str, Any], weights: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Follow transformers' renaming of layers, such as a ViT's ``query`` to ``q_proj``.

    peft looks for an older adapter's ``target_modules`` under their old names, and finds none.
    """

    def targets(keys: Iterable[str]) -> set[str]:
        return {key.removeprefix(_PREFIX).split(".lora_")[0] for key in keys if ".lora_" in key}

    layers = dict(module.named_modules()).keys()
    # A layer's own alpha is listed by its old name, and would be lost without a trace.
    if targets(weights) <= layers or settings.get("alpha_pattern"):
        return settings, weights
    conversions = import_extra("transformers.conversion_mapping", "transformers", "An adapter")
    rules = conversions.get_model_conversion_mapping(module)
    renamed = {}
    for key, value in weights.items():
        path = key.removeprefix(_PREFIX)
        for rule in rules:
            path, _ = rule.rename_source_key(path)
        renamed[_PREFIX + path] = value
    return settings | {"target_modules": sorted(targets(renamed))}, renamed


def _merged(
    peft: Any, module: nn.Module, settings: Mapping[str, Any], weights: dict[str, Tensor], name: str
) -> nn.Module:
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            # peft warns of settings from its other versions, and of a base with another name.
            warnings.simplefilter("ignore")
            adapted = peft.PeftModel(module, peft.LoraConfig.from_peft_type(**settings))
            report = peft.set_peft_model_state_dict(adapted, dict(weights))
            merged = _merge(peft, adapted)
    except MemoryError:
        raise
    except Exception as error:  # peft raises errors of many types on an adapter that does not fit.
        raise CheckpointError(
            f"The adapter {name} does not fit its base model: {first_line(error)} Check "
            f"base_model_name_or_path and target_modules in its {ADAPTER_CONFIG}."
        ) from error
    unfit = [*(key for key in report.missing_keys if "lora_" in key), *report.unexpected_keys]
    if unfit:
        raise CheckpointError(
            f"The adapter {name} does not fit its base model, at {some(unfit)}. Check "
            f"base_model_name_or_path and target_modules in its {ADAPTER_CONFIG}."
        )
    return merged.requires_grad_().eval()
