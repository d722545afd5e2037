import json

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import errors

from lightning_xai.core.errors import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import Deletion
from lightning_xai.models.loading.hub import create_classifier
from lightning_xai.models.loading.sources import load_network
from tests.models.test_architectures import rebuilt

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
VIT, DINO = "ViTForImageClassification", "Dinov2ForImageClassification"


def save(folder, kind=VIT, processor=None, shard="1GB", **settings):
    cls = getattr(transformers, kind)
    sizes = {"hidden_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 30} if kind.startswith("ViT") else {}
    names = {"id2label": {i: f"class {i}" for i in range(12)}}
    reference = cls(cls.config_class(image_size=32, patch_size=8, **sizes, **names | settings))
    for parameter in reference.requires_grad_(False).parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    reference.save_pretrained(folder, max_shard_size=shard)
    processor = {"image_mean": MEAN, "image_std": STD, "size": 32} | (processor or {})
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return reference.eval()


def download_from(folder, version=None):
    def download(name, filename, revision):
        assert (name, revision) == ("owner/vit", version)
        if not (folder / filename).exists():
            raise errors.EntryNotFoundError(filename)
        return folder / filename

    return download


def normalised(images):
    return (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def assert_same_logits(model, reference, size=32):
    images = torch.rand(2, 3, size, size)
    expected = reference(normalised(images)).logits
    torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (VIT, {}),
        (VIT, {"layer_norm_eps": 0.1, "qkv_bias": False, "hidden_act": "gelu_new"}),
        (VIT, {"shard": "10KB"}),
        (DINO, {}),
        (DINO, {"use_swiglu_ffn": True}),
    ],
)
def test_logits_match_transformers(tmp_path, kind, settings):
    reference = save(tmp_path, kind, **settings)
    model = load_network(tmp_path)
    assert_same_logits(model, reference)
    assert model.class_names == tuple(f"class {i}" for i in range(12))
    assert not model.training
    assert not model.assumptions


def test_dinov2_matches_at_its_processors_smaller_crop(tmp_path):
    processor = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    reference = save(tmp_path, DINO, processor)
    model = load_network(str(tmp_path))
    assert (model.image_size, model.crop_fraction) == ((16, 16), 0.8)
    assert_same_logits(model, reference, 16)


@pytest.mark.parametrize("kind", [VIT, DINO])
def test_a_blueprint_rebuilds_the_converted_model(tmp_path, kind):
    reference = save(tmp_path, kind, layer_norm_eps=0.1)
    model, blueprint = create_classifier(
        str(tmp_path), num_classes=12, image_size=32, pretrained=True
    )
    twin = rebuilt(blueprint.architecture, blueprint.options, 12)
    twin.load_state_dict(model.state_dict())
    assert_same_logits(twin.eval(), reference)


@pytest.mark.parametrize("kind", ["ViTModel", "Dinov2Model"])
def test_a_backbone_can_be_fine_tuned_but_not_explained(tmp_path, kind):
    reference, images = save(tmp_path, kind), torch.rand(2, 3, 32, 32)
    with pytest.raises(UnsupportedModelError, match="no classifier"):
        load_network(tmp_path)
    model, _ = create_classifier(str(tmp_path), num_classes=3, image_size=32, pretrained=True)
    features = model.eval().network.forward_features(model.normalize(images))
    torch.testing.assert_close(features, reference(normalised(images)).last_hidden_state)
    assert model(images).shape == (2, 3)


def test_a_missing_processor_is_reported_and_placeholder_labels_are_dropped(tmp_path):
    reference = save(tmp_path, id2label={0: "LABEL_0", 1: "LABEL_1", 2: "LABEL_2"})
    (tmp_path / "preprocessor_config.json").unlink()
    model = load_network(tmp_path)
    assert model.class_names is None
    assert [text.split()[1] for text in model.assumptions] == ["mean", "std", "crop"]
    assert "no preprocessor_config.json" in model.assumptions[0]
    assert_same_logits(load_network(tmp_path, mean=MEAN, std=STD), reference)


def test_an_id_fetches_files_by_name_and_falls_back_to_a_bin_file(tmp_path, monkeypatch):
    reference, weights = save(tmp_path), tmp_path / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_from(tmp_path, "v2"))
    assert_same_logits(load_network("owner/vit@v2"), reference)


@pytest.mark.parametrize("error", [errors.LocalEntryNotFoundError("offline"), OSError("404")])
def test_a_failed_download_is_explained(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InputError, match=r"owner/vit is not a local path.*cannot be downloaded"):
        load_network("owner/vit")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"model_type": "bert"}, UnsupportedModelError, "type 'bert'"),
        ({"num_hidden_layers": 3}, CheckpointError, "Missing: blocks.2"),
        ({"hidden_size": "wide"}, CheckpointError, "malformed"),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(tmp_path, change, kind, message):
    save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(kind, match=message):
        load_network(tmp_path)


@pytest.mark.parametrize(
    ("kind", "size", "mode"),
    [
        (VIT, 32, "squash"),
        (VIT, {"height": 32, "width": 32}, "squash"),
        (DINO, 32, "center"),
        (DINO, {"shortest_edge": 32}, "center"),
    ],
)
def test_the_crop_mode_is_the_processors(tmp_path, kind, size, mode):
    save(tmp_path, kind, {"size": size})
    assert load_network(tmp_path).crop_mode == mode


def test_a_module_has_the_processor_and_the_names_that_it_was_loaded_with(tmp_path):
    reference = save(tmp_path)
    module = type(reference).from_pretrained(tmp_path)
    model = load_network(module)
    assert_same_logits(model, reference)
    assert (model.image_size, model.class_index("class 11")) == ((32, 32), 11)
    assert str(tmp_path) in model.assumptions[0]
    assert load_network(reference).std.unique().item() == 0.5
    module.classifier = torch.nn.Linear(22, 3)
    assert load_network(module).class_names is None


def test_only_a_module_that_came_from_the_hub_looks_for_its_processor_there(tmp_path, monkeypatch):
    reference, cached = save(tmp_path), {"owner/vit": str(tmp_path / "config.json")}
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, _: cached.get(name))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_from(tmp_path))
    for reference.config.name_or_path, std in ("owner/vit", STD), ("gone/folder", [0.5] * 3):
        assert load_network(reference).std.flatten().tolist() == pytest.approx(std)


def test_one_label_of_a_multi_label_model_is_scored_by_its_sigmoid(tmp_path):
    class OneLabel(torch.nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs).logits[:, 4]

    reference = save(tmp_path, problem_type="multi_label_classification")
    model, images = load_network(OneLabel(reference)), torch.rand(2, 3, 32, 32)
    curves = Deletion(points=2).scores(model, images, Saliency()(model, images, 1)).curves
    torch.testing.assert_close(curves[:, 0, 0], reference(images).logits.sigmoid()[:, 4])
