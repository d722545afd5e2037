import json
import sys

import pytest
import safetensors.torch
import timm
import torch
import transformers

from lightning_xai.core.errors import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.data import preprocess
from lightning_xai.explainers import GradCAM
from lightning_xai.models.loading.hub import PublishedModel, create_classifier
from lightning_xai.models.loading.sources import load_network
from tests.models.tiny_hub import LABELS, SQUARE, TOWER, photos, processed, save_classifier, shaken

STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
RESNET = STAGES | {"embedding_size": 8}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
CROPPED = {"size": {"shortest_edge": 38}, "crop_size": SQUARE}
CONVNEXT = ("ConvNext", {"size": {"shortest_edge": 32}, "image_mean": [0.4, 0.5, 0.6]})
EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
MOBILEVIT = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2}
LEVIT = {"image_size": 32, "hidden_sizes": [16] * 3, "depths": [1] * 3, "key_dim": [4] * 3}
CVT = {"embed_dim": [8] * 3, "num_heads": [1] * 3, "depth": [1, 2, 3]}
POOL = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
# For each case: the family, its config, its processor, and that processor's settings.
CASES = {
    "resnet": ("ResNet", RESNET, *CONVNEXT),
    "convnext": ("ConvNext", STAGES | {"num_stages": 2}, *CONVNEXT),
    "convnext, large images": ("ResNet", RESNET, "ConvNext", {"size": {"shortest_edge": 384}}),
    "regnet": ("RegNet", RESNET | {"groups_width": 8}, *CONVNEXT),
    "cvt": ("Cvt", CVT, *CONVNEXT),
    "bit": ("Bit", RESNET | {"num_groups": 2}, "Bit", CROPPED),
    "swin": ("Swin", SWIN, "ViT", {"size": SQUARE, "resample": 3}),
    "beit": ("Beit", TOWER | {"use_relative_position_bias": True}, "Beit", {"size": SQUARE}),
    "deit": ("DeiT", TOWER, "DeiT", {"size": {"height": 39, "width": 39}, "crop_size": SQUARE}),
    "mobilevit": ("MobileViT", MOBILEVIT, "MobileViT", CROPPED),
    "mobilenet": ("MobileNetV2", {"depth_multiplier": 0.1}, "MobileNetV2", CROPPED),
    "efficientnet": ("EfficientNet", EFFICIENT, "EfficientNet", {"size": SQUARE, "resample": 0}),
    "efficientnet, offset": (
        *("ResNet", RESNET, "EfficientNet"),
        {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False},
    ),
    "poolformer": ("PoolFormer", POOL, "PoolFormer", CROPPED),
    "levit": ("Levit", LEVIT | {"num_attention_heads": [2] * 3}, "Levit", CROPPED),
    "siglip": ("Siglip", {"vision_config": TOWER}, "Siglip", {"size": SQUARE}),
    "clip": ("CLIP", {"vision_config": TOWER}, "CLIP", CROPPED),
    "vit, converted": ("ViT", TOWER, "ViT", {"size": SQUARE}),
    "dinov2, converted": ("Dinov2", TOWER, "Bit", CROPPED),
    "vit, another activation": ("ViT", TOWER | {"hidden_act": "mish"}, "ViT", {"size": SQUARE}),
    "vit, another processor": ("ViT", TOWER, "PoolFormer", CROPPED),
    "not square, not rescaled": (
        *("ResNet", RESNET, "ViT"),
        {"size": {"height": 24, "width": 40}, "do_rescale": False, "do_normalize": False},
    ),
}


def save(folder, case="resnet", **changes):
    family, config, *processor = CASES[case]
    return save_classifier(folder, f"{family}ForImageClassification", config | changes, *processor)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_pipeline(model, reference, folder, mode="RGB"):
    paths = photos(folder, mode)
    images, inputs = preprocess(model, paths), processed(folder, paths).float()
    # A tiny network may all but ignore its input, so that is compared too.
    ours = model.normalize(images)
    flips = isinstance(model.network, torch.nn.Sequential)
    torch.testing.assert_close(ours.flip(1) if flips else ours, inputs, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(model(images), reference(inputs).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_logits_of_files_equal_transformers(tmp_path, case):
    reference = save(tmp_path, case)
    model = load_network(tmp_path)
    assert_same_pipeline(model, reference, tmp_path)
    assert (model.class_names, model.assumptions, model.stated_task) == (LABELS, (), None)
    assert not any(module.training for module in model.modules())
    assert hasattr(model.network, "pretrained_cfg") == case.endswith("converted")


def test_the_class_is_the_one_that_was_saved(tmp_path):
    _, config, *processor = CASES["deit"]
    reference = save_classifier(
        tmp_path, "DeiTForImageClassificationWithTeacher", config, *processor
    )
    model = load_network(tmp_path)
    assert_same_pipeline(model, reference, tmp_path)
    assert model.class_names == LABELS


def test_a_module_whose_processor_gives_bgr_is_explained_in_rgb(tmp_path):
    reference = save_classifier(
        tmp_path, "ResNetForImageClassification", RESNET, "MobileViT", CROPPED
    )
    model = load_network(type(reference).from_pretrained(tmp_path))
    assert_same_pipeline(model, reference, tmp_path)
    images, bgr = torch.rand(2, 3, 32, 32), load_network(reference, mean=[0] * 3, std=[1] * 3)
    expected = GradCAM()(bgr, images.flip(1), 1).values
    torch.testing.assert_close(GradCAM()(model, images, 1).values, expected)


def test_an_old_processor_file_gets_the_defaults_of_its_class(tmp_path):
    reference = save(tmp_path)
    old = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(old))
    assert_same_pipeline(load_network(tmp_path), reference, tmp_path)


@pytest.mark.parametrize(
    ("processor", "settings", "cause"),
    [
        ("ViT", {"do_resize": False}, "keeps each image's own shape"),
        ("Bit", {"size": 24, "crop_size": SQUARE}, "does more than resize"),
        ("Perceiver", {"size": SQUARE, "crop_size": 40}, "does more than resize"),
        ("ViT", {"size": SQUARE, "image_mean": [0.5] * 2}, "fails on 3-channel images"),
    ],
)
def test_preprocessing_that_cannot_be_followed_is_refused(tmp_path, processor, settings, cause):
    kind = "ResNetForImageClassification"
    module = type(save_classifier(tmp_path, kind, RESNET, processor, settings))
    for source in tmp_path, module.from_pretrained(tmp_path):
        with pytest.raises(UnsupportedModelError, match=f"{cause}.*mean, std and image_size"):
            load_network(source)
    assert load_network(source, mean=[0.5] * 3, std=[0.5] * 3, image_size=32).image_size == (32, 32)


def test_a_missing_processor_is_reported(tmp_path):
    save(tmp_path, "mobilevit", image_size=32)
    (tmp_path / "preprocessor_config.json").unlink()
    model = load_network(tmp_path)
    assert "no preprocessor_config.json" in model.assumptions[-1]
    assert isinstance(model.network, torch.nn.Sequential)
    assert (model.image_size, model.std.unique().item()) == ((32, 32), 1)


@pytest.mark.parametrize("family", ["ResNet", "ViT"])
def test_a_model_of_one_channel(tmp_path, family):
    config = (RESNET if family == "ResNet" else TOWER) | {"num_channels": 1}
    settings = {"size": SQUARE, "image_mean": [0.3], "image_std": [0.2]}
    reference = save_classifier(
        tmp_path, f"{family}ForImageClassification", config, "ViT", settings
    )
    assert_same_pipeline(load_network(tmp_path), reference, tmp_path, "L")


@pytest.mark.parametrize("claims_a_head", [False, True])
def test_a_head_is_never_left_random(tmp_path, claims_a_head):
    save_classifier(tmp_path, "ResNetModel", RESNET, *CONVNEXT)
    if claims_a_head:
        edit(tmp_path / "config.json", architectures=["ResNetForImageClassification"])
    with pytest.raises(UnsupportedModelError, match="has no classifier"):
        load_network(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depths": [1, 2]}, "Missing: resnet.encoder.stages.1.layers.1"),
        ({"layer_type": "basic"}, "Unexpected: resnet"),
        ({"id2label": {"0": "a", "1": "b"}}, "Of another shape: classifier.1"),
        ({"depths": "deep"}, "Cannot build a ResNetForImageClassification"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, change, message):
    save(tmp_path)
    edit(tmp_path / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        load_network(tmp_path)


def test_no_code_comes_from_a_models_files(tmp_path):
    reference, config = save(tmp_path, "deit"), tmp_path / "config.json"
    edit(config, attn_implementation="owner/kernel", return_dict=False)
    assert_same_pipeline(load_network(tmp_path), reference, tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit(config, auto_map={"AutoModelForImageClassification": "own.Model"})
    with pytest.raises(UnsupportedModelError, match="its own code, which is never run"):
        load_network(tmp_path)


def test_a_bin_file_is_read_only_if_it_holds_plain_weights(tmp_path):
    reference, weights = save(tmp_path), tmp_path / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert_same_pipeline(load_network(tmp_path), reference, tmp_path)
    torch.save(reference, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="pickled object"):
        load_network(tmp_path)


def test_only_vit_and_dinov2_load_without_the_extra(tmp_path, monkeypatch):
    save(tmp_path / "resnet"), save(tmp_path / "vit", "vit, converted")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert load_network(tmp_path / "vit").class_names == LABELS
    with pytest.raises(InputError, match=r"pip install 'lightning_xai\[transformers\]'"):
        load_network(tmp_path / "resnet")


def test_training_says_what_it_takes(tmp_path):
    save(tmp_path)
    with pytest.raises(UnsupportedModelError, match=r"type 'resnet'.*training takes only timm's"):
        create_classifier(str(tmp_path), num_classes=3, image_size=32, pretrained=True)


def test_a_timm_model_that_transformers_wraps(tmp_path):
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet",
        pretrained_cfg=timm.create_model("test_resnet").pretrained_cfg | {"mean": [0.1, 0.2, 0.3]},
        id2label=dict(enumerate(LABELS)),
        problem_type="multi_label_classification",
    )
    reference = shaken(transformers.TimmWrapperForImageClassification(config))
    reference.save_pretrained(tmp_path)
    paths = photos(tmp_path)
    expected = reference(processed(tmp_path, paths)).logits
    for source in tmp_path, reference:
        model = load_network(source)
        torch.testing.assert_close(model(preprocess(model, paths)), expected)
        assert (model.class_names, model.stated_task) == (LABELS, "multilabel")


@pytest.mark.parametrize("case", ["resnet", "vit, converted"])
@pytest.mark.parametrize(
    ("stated", "task"),
    [
        ("single_label_classification", "multiclass"),
        ("multi_label_classification", "multilabel"),
        ("regression", "regression"),
    ],
)
def test_the_task_is_the_configs(tmp_path, case, stated, task):
    reference = save(tmp_path, case, problem_type=stated)
    assert load_network(tmp_path).stated_task == load_network(reference).stated_task == task
    wrapped = load_network(torch.nn.Sequential(reference), image_size=32)
    assert wrapped.stated_task == (None if task == "multiclass" else task)
    assert load_network(tmp_path, task="multiclass").task == "multiclass"


class Retrained(torch.nn.Module):
    """Its own head comes first among its modules, and last in a pass."""

    def __init__(self, inner, width):
        super().__init__()
        self.head, self.inner = torch.nn.Linear(width, 3), inner

    def forward(self, images):
        return self.head(self.inner(images).logits.flatten(1))


@pytest.mark.parametrize("stated", ["multi_label_classification", "regression"])
def test_a_model_that_serves_as_a_backbone_does_not_give_its_task(tmp_path, stated):
    inner = save(tmp_path, "vit, converted", problem_type=stated)
    assert load_network(Retrained(inner, len(LABELS)), image_size=32).stated_task is None
    inner.classifier = torch.nn.Identity()
    retrained = Retrained(inner, inner.config.hidden_size)
    assert load_network(retrained, image_size=32).stated_task is None


@pytest.mark.parametrize("case", ["resnet", "vit, converted"])
def test_one_output_is_binary_unless_it_is_a_regression(tmp_path, case):
    images, one = torch.rand(2, 3, 32, 32), {"id2label": {0: "age"}}
    reference = save(tmp_path, case, problem_type="multi_label_classification", **one)
    model = load_network(tmp_path)
    outputs = reference(model.normalize(images)).logits
    torch.testing.assert_close(model.predictions(model(images))[:, 1:], outputs.sigmoid())
    edit(tmp_path / "config.json", problem_type="regression")
    model = load_network(tmp_path)
    torch.testing.assert_close(model.predictions(model(images)), outputs)
    assert model.class_names == ("age",)


def test_timms_own_weights_are_single_label_and_a_module_may_have_been_retrained(monkeypatch):
    network = timm.create_model("test_resnet")
    monkeypatch.setattr(PublishedModel, "build", lambda *_: network)
    assert load_network("test_resnet").stated_task == "multiclass"
    assert load_network(network).stated_task is None


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_mean_that_is_not_finite_is_refused(tmp_path, value):
    save(tmp_path, "vit, converted")
    edit(tmp_path / "preprocessor_config.json", image_mean=[value, 0.5, 0.5])
    with pytest.raises(InputError, match="Got mean"):
        load_network(tmp_path)
