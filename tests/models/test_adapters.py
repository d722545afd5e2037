import copy
import json
import re

import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers

from lightning_xai.core.errors import CheckpointError, UnsupportedModelError
from lightning_xai.data import preprocess
from lightning_xai.models.identity import weights_hash
from lightning_xai.models.loading.sources import load_network
from tests.models.test_transformers_models import CONVNEXT, RESNET, edit
from tests.models.tiny_hub import (
    LABELS,
    SQUARE,
    TOWER,
    photos,
    processed,
    save_classifier,
    save_zero_shot,
)

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
HEAD = {"modules_to_save": ["classifier"]}


def trained(module, **settings):
    adapted = peft.get_peft_model(module, peft.LoraConfig(**{"r": 2, "lora_alpha": 8} | settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.add_(0.2 * parameter.requires_grad * torch.randn_like(parameter))
    return adapted.eval()


def save(folder, kind="ViTForImageClassification", outputs=3, **settings):
    parts = (TOWER, "ViT", {"size": SQUARE}) if kind.startswith("ViT") else (RESNET, *CONVNEXT)
    save_classifier(folder / "base", kind, *parts)
    labels = {} if outputs == 3 else {"num_labels": outputs, "ignore_mismatched_sizes": True}
    module = transformers.AutoModelForImageClassification.from_pretrained(folder / "base", **labels)
    adapted = trained(module, **settings)
    adapted.save_pretrained(folder / "adapter")
    return adapted


def assert_same_logits(model, adapted, folder):
    paths = photos(folder)
    expected = adapted(processed(folder / "base", paths)).logits
    torch.testing.assert_close(model(preprocess(model, paths)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "outputs", "settings"),
    [
        ("ViTForImageClassification", 3, ATTENTION),
        ("ViTForImageClassification", 3, ATTENTION | HEAD),
        ("ViTForImageClassification", 5, ATTENTION | HEAD | {"use_dora": True}),
        ("ViTModel", 5, ATTENTION | HEAD | {"use_rslora": True}),
        ("ResNetForImageClassification", 5, HEAD | {"target_modules": ["convolution"]}),
    ],
)
def test_logits_equal_pefts(tmp_path, kind, outputs, settings):
    adapted = save(tmp_path, kind, outputs, **settings)
    model = load_network(tmp_path / "adapter")
    assert_same_logits(model, adapted, tmp_path)
    assert model.class_names == (None if "modules_to_save" in settings else LABELS)
    before = copy.deepcopy(adapted.state_dict())
    held = load_network(adapted)
    torch.testing.assert_close(adapted.state_dict(), before, rtol=0, atol=0)
    assert_same_logits(held, adapted, tmp_path)
    assert not any("lora" in key for key in held.state_dict() | model.state_dict())


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_the_hash_of_merged_weights_does_not_depend_on_the_order_of_a_sum(tmp_path, settings):
    adapted = save(tmp_path, **ATTENTION | settings | {"r": 16})
    hashes = {weights_hash(load_network(one)) for one in (adapted, tmp_path / "adapter")}
    for name, weight in adapted.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            weight.data = weight.data.flip(int("lora_B" in name))
    assert hashes == {weights_hash(load_network(adapted))}
    assert {weight.dtype for weight in load_network(adapted).parameters()} == {torch.float32}


def test_an_adapters_own_files_come_before_its_bases(tmp_path):
    save(tmp_path, outputs=2, **ATTENTION | HEAD)
    stated = {"id2label": {0: "no", 1: "yes"}, "problem_type": "multi_label_classification"}
    (tmp_path / "adapter/config.json").write_text(json.dumps(stated))
    transformers.ViTImageProcessor(size=SQUARE, image_std=0.25).save_pretrained(
        tmp_path / "adapter"
    )
    model = load_network(tmp_path / "adapter")
    assert (model.class_names, model.task) == (("no", "yes"), "multilabel")
    assert model.std.flatten().tolist() == [0.25] * 3


def test_an_adapter_from_before_transformers_renamed_its_layers(tmp_path):
    adapted = save(tmp_path, outputs=5, **ATTENTION | HEAD)
    path, older = tmp_path / "adapter/adapter_model.safetensors", {}
    for key, value in safetensors.torch.load_file(path).items():
        key = re.sub(r"layers\.(\d)\.attention", r"encoder.layer.\1.attention.attention", key)
        older[key.replace("q_proj", "query").replace("v_proj", "value")] = value.clone()
    assert "base_model.model.vit.encoder.layer.0.attention.attention.query.lora_A.weight" in older
    safetensors.torch.save_file(older, path)
    edit(tmp_path / "adapter/adapter_config.json", target_modules=["query", "value"])
    assert_same_logits(load_network(tmp_path / "adapter"), adapted, tmp_path)


def test_a_disabled_adapter_stays_disabled(tmp_path):
    adapted = save(tmp_path, **ATTENTION)
    adapted.disable_adapter_layers()
    assert_same_logits(load_network(adapted), adapted, tmp_path)


def test_an_adapter_on_a_timm_module():
    adapted = trained(timm.create_model("test_vit"), target_modules=["qkv"])
    model, images = load_network(adapted), torch.rand(2, 3, 160, 160)
    expected = adapted(model.normalize(images))
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-4)


def test_an_adapter_on_a_zero_shot_model(tmp_path):
    module, tokenizer = save_zero_shot(tmp_path / "base", "CLIP")
    adapted = trained(type(module).from_pretrained(tmp_path / "base"), **ATTENTION)
    adapted.save_pretrained(tmp_path / "adapter")
    model = load_network(tmp_path / "adapter", class_names=["cat", "dog"], prompt="{}")
    images, tokens = torch.rand(2, 3, 32, 32), tokenizer(["cat", "dog"], return_tensors="pt")
    expected = adapted(pixel_values=model.normalize(images), **tokens).logits_per_image
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-4)


def test_an_adapter_that_forgot_its_head_is_refused(tmp_path):
    save(tmp_path, "ViTModel", **ATTENTION)
    with pytest.raises(UnsupportedModelError, match="has no classifier"):
        load_network(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"peft_type": "IA3"}, UnsupportedModelError, "pass the PeftModel"),
        ({"megatron_config": {"a": 1}}, UnsupportedModelError, "plain LoRA"),
        ({"base_model_name_or_path": None}, CheckpointError, "names no base model"),
        ({"base_model_name_or_path": "/gone/base"}, CheckpointError, "Cannot find the base model"),
        ({"target_modules": ["q_proj"]}, CheckpointError, "does not fit.*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, CheckpointError, "not fit.*k_proj"),
        ({"auto_mapping": "vit"}, CheckpointError, "malformed entry"),
        ({"r": 3}, CheckpointError, "does not fit"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, change, kind, message):
    save(tmp_path, **ATTENTION)
    edit(tmp_path / "adapter/adapter_config.json", **change)
    with pytest.raises(kind, match=message):
        load_network(tmp_path / "adapter")
