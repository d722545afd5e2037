import argparse
import json

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.models.loading.sources import load_network

NAME = "test_resnet.r160_in1k"


def trained(name=NAME, **options):
    network = timm.create_model(name, **{"num_classes": 5} | options).requires_grad_(False)
    for parameter in network.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return network.eval()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_computes(model, network, size=32):
    images, config = torch.rand(2, 3, size, size), network.pretrained_cfg
    inputs = torchvision.transforms.functional.normalize(images, config["mean"], config["std"])
    torch.testing.assert_close(model(images), network(inputs))


@pytest.mark.parametrize("prefix", ["", "timm/", "hf-hub:timm/"])
def test_a_timm_name_brings_weights_preprocessing_and_names(monkeypatch, prefix):
    network = trained(num_classes=1000)
    monkeypatch.setattr(
        "timm.models._builder.load_state_dict_from_hf", lambda *_, **__: network.state_dict()
    )
    model = load_network(prefix + NAME)
    assert_computes(model, network)
    assert (model.image_size, model.crop_fraction, model.training) == ((160, 160), 0.95, False)
    assert model.class_index("golden retriever") == 207
    assert not model.assumptions


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
def test_a_folder_saved_by_timm_brings_its_options_and_labels(tmp_path, prefix):
    network = trained("test_vit", num_classes=2, depth=1, img_size=32)
    labels = {"label_names": ["n1", "n2"], "label_descriptions": {"n1": "cat", "n2": "dog"}}
    timm.models._hub.save_for_hf(network, tmp_path, labels, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"]["file"] = str(tmp_path / "elsewhere.pt")
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_network(f"{prefix}{tmp_path}")
    assert_computes(model, network)
    assert (model.class_names, model.image_size) == (("cat", "dog"), (32, 32))


CHECKPOINTS = {
    "plain": lambda state: state,
    "DataParallel": lambda state: under("module.", state),
    "compiled": lambda state: under("_orig_mod.", state),
    "compiled in part": lambda state: {
        key.replace("layer1.", "layer1._orig_mod."): value for key, value in state.items()
    },
    "Lightning": lambda state: {
        "state_dict": under("model._orig_mod.module.net.", state)
        | {"criterion.weight": torch.ones(5)},
        "hyper_parameters": argparse.Namespace(lr=0.1),
    },
    "beside an EMA": lambda state: (
        under("ema.", {key: 2 * value for key, value in state.items()}) | under("model.", state)
    ),
    "training loop": lambda state: {"epoch": 3, "best": torch.ones(()), "my_weights": state},
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_own_weights_load_from_any_customary_form(tmp_path, form):
    network = trained()
    torch.save(CHECKPOINTS[form](network.state_dict()), tmp_path / "weights")
    model = load_network(tmp_path / "weights", architecture=NAME)
    assert_computes(model, network)
    assert model.class_names is None


def test_a_vits_image_size_is_read_from_safetensors(tmp_path):
    network = trained("test_vit", img_size=48)
    safetensors.torch.save_file(network.state_dict(), tmp_path / "vit.safetensors")
    model = load_network(str(tmp_path / "vit.safetensors"), architecture="test_vit")
    assert model.image_size == (48, 48)
    assert_computes(model, network, 48)


def test_a_saved_classifier_keeps_its_normalisation(tmp_path):
    saved, images = (
        Classifier(trained(), (0.1, 0.2, 0.3), (0.7, 0.8, 0.9)),
        torch.rand(1, 3, 32, 32),
    )
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    model = load_network(tmp_path / "model.pt", architecture=NAME)
    torch.testing.assert_close(model(images), saved(images))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "fc.bias"}, "Missing: fc.bias"),
        (lambda s: s | {"extra.weight": torch.ones(2)}, "Unexpected: extra.weight"),
        (lambda s: s | {"bn1.bias": torch.ones(2)}, r"bn1.bias is \(2,\), not"),
        (lambda s: under("body.", s) | {"head.weight": torch.ones(2, 5)}, "also head.weight"),
        (lambda s: under("left.", s) | under("right.", s), "several such networks"),
        (lambda s: {"left": s, "right": s}, "several sets of weights"),
        (lambda s: trained("test_vit").state_dict(), "Check the architecture"),
        (lambda s: list(s.values()), "no named weights"),
    ],
)
def test_weights_that_do_not_fit_exactly_are_refused(tmp_path, change, message):
    torch.save(change(trained().state_dict()), tmp_path / "weights.pt")
    with pytest.raises(CheckpointError, match=message):
        load_network(tmp_path / "weights.pt", architecture=NAME)


@pytest.mark.parametrize("wrap", [lambda module: module, nn.DataParallel, torch.compile])
@pytest.mark.filterwarnings("ignore:.*torch.jit")  # torch.compile imports deprecated code.
def test_a_timm_module_is_held_unaltered(wrap):
    network = trained().train()
    network.bn1.eval()
    model = load_network(wrap(network))
    assert model.network is network
    assert (network.training, network.bn1.training) == (True, False)
    assert_computes(model, network.eval())


def test_a_replaced_head_gets_no_imagenet_names():
    network = trained(num_classes=1000)
    assert load_network(network).class_name(207) == "golden retriever"
    network.fc = nn.Sequential(nn.Dropout(), nn.Linear(network.num_features, 3))
    assert load_network(network).class_names is None


def test_another_module_gets_the_pixels_unchanged():
    network, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.rand(1, 3, 2, 2)
    assert torch.equal(load_network(network)(images), network(images))


def test_a_torchvision_model_is_normalised_as_its_weights_are_unless_it_does_so_itself():
    class Own(torchvision.models.DenseNet):
        def forward(self, images):
            return super().forward(2 * images - 1)

    steps = torchvision.models.DenseNet121_Weights.DEFAULT.transforms()
    network, images = torchvision.models.DenseNet(4, (1,), 8).eval(), torch.rand(1, 3, 16, 16)
    inputs = torchvision.transforms.functional.normalize(images, steps.mean, steps.std)
    torch.testing.assert_close(load_network(network)(images), network(inputs))
    assert load_network(network, mean=(0.5,) * 3, std=(0.25,) * 3).std.unique().item() == 0.25
    assert load_network(Own(4, (1,), 8)).std.unique().item() == 1


@pytest.mark.parametrize("use_ema", [None, True, False])
@pytest.mark.parametrize("keys", [("state_dict", "state_dict_ema"), ("model", "model_ema")])
def test_ema_weights_are_chosen_as_timm_chooses_them(tmp_path, keys, use_ema):
    path, network = tmp_path / "last.pth.tar", trained()
    torch.save({key: under("module.", trained().state_dict()) for key in keys}, path)
    timm.models.load_checkpoint(network, str(path), use_ema=use_ema is not False)
    model = load_network(path, architecture=NAME, use_ema=use_ema)
    assert_computes(model, network)
    assert any("EMA" in text for text in model.assumptions) == (use_ema is None)


def test_an_ema_copy_that_timm_would_pass_over_is_mentioned(tmp_path):
    state, path = trained().state_dict(), tmp_path / "weights.pt"
    for content in CHECKPOINTS["beside an EMA"](state), {"model": state, "ema": state}:
        torch.save(content, path)
        assert "plain weights" in load_network(path, architecture=NAME).assumptions[-1]
    with pytest.raises(CheckpointError, match="no EMA weights under 'state_dict_ema'"):
        load_network(path, architecture=NAME, use_ema=True)


def test_the_preprocessing_that_timms_script_was_given_is_read(tmp_path):
    given = {"mean": [0.3], "std": None, "img_size": 48, "input_size": None, "crop_pct": 0.8}
    content = {"state_dict": trained().state_dict(), "args": argparse.Namespace(**given)}
    torch.save(content, tmp_path / "last.pth.tar")
    model = load_network(tmp_path / "last.pth.tar", architecture=NAME)
    expected = timm.data.resolve_data_config(given, model=trained())
    assert (model.image_size, model.crop_fraction) == (expected["input_size"][1:], 0.8)
    for name in ("mean", "std"):
        assert getattr(model, name).flatten().tolist() == pytest.approx(expected[name])
    assert [text.split()[1] for text in model.assumptions] == ["std"]


@pytest.mark.parametrize("stated", [{"task": "multilabel"}, {"multi_label": True}])
def test_a_checkpoint_or_a_folder_that_states_a_task_has_it(tmp_path, stated):
    network = trained()
    torch.save({"state_dict": network.state_dict(), "hyper_parameters": stated}, tmp_path / "a.pt")
    timm.models._hub.save_for_hf(network, tmp_path, stated, safe_serialization=True)
    assert load_network(tmp_path / "a.pt", architecture=NAME).stated_task == "multilabel"
    assert load_network(tmp_path).stated_task == "multilabel"
    assert load_network(tmp_path, task="regression").task == "regression"


@pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:TypedStorage")
def test_a_quantised_model_is_named_as_such_in_a_file_too(tmp_path):
    torch.save(torch.ao.quantization.quantize_dynamic(trained()).state_dict(), tmp_path / "q.pt")
    with pytest.raises(UnsupportedModelError, match="float model"):
        load_network(tmp_path / "q.pt", architecture=NAME)


def test_a_classifier_passes_through_and_settings_make_a_new_one():
    model = load_network(trained())
    assert load_network(model) is model
    named = load_network(model, class_names=list("abcde"))
    assert (model.class_names, named.class_index("c")) == (None, 2)
    assert_computes(named, model.network)


@pytest.mark.parametrize(
    "source",
    [
        lambda: "vit_small_patch14_dinov2",
        lambda: trained(num_classes=0),
        lambda: timm.create_model(NAME, features_only=True),
    ],
)
def test_a_backbone_is_refused(source):
    with pytest.raises(UnsupportedModelError, match="no classifier"):
        load_network(source())


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("resnet05", {}, "Did you mean 'resnet50'"),
        ("", {}, "no architecture"),
        ("weights.pt", {}, "Give its timm name"),
        ("weights.pt", {"architecture": "resnet05"}, "Did you mean"),
        ("absent.pt", {}, "does not exist"),
        ("runs/absent", {}, "does not exist"),
        ("runs", {}, "has no config.json"),
        ("resnet18", {"architecture": "resnet18"}, "only for a file"),
        ({"fc.bias": torch.ones(1)}, {}, "Got a dict"),
        (nn.Flatten(), {"mean": (0.5,) * 3}, "both mean and std"),
        (nn.Flatten(), {"mean": (124, 116, 104), "std": (58, 57, 57)}, "by 255"),
        ("weights.pt", {"architecture": NAME, "class_names": ["a"]}, "5 classes, but 1"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, monkeypatch, source, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    torch.save(trained().state_dict(), "weights.pt")
    with pytest.raises(InputError, match=message):
        load_network(source, **settings)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_the_crop_mode_comes_from_the_source_and_survives_other_settings(tmp_path, mode):
    network = trained(pretrained_cfg_overlay={"crop_mode": mode})
    timm.models._hub.save_for_hf(network, tmp_path, safe_serialization=True)
    for model in load_network(network), load_network(tmp_path):
        assert model.crop_mode == load_network(model, image_size=32).crop_mode == mode


def test_an_unknown_crop_mode_is_refused():
    with pytest.raises(InputError, match="'squash'"):
        load_network(trained(pretrained_cfg_overlay={"crop_mode": "stretch"}))


@pytest.mark.parametrize("classes", [3, 1000])
def test_a_head_that_timm_can_no_longer_read_loads_without_imagenet_names(classes):
    network = trained("test_convnext", num_classes=1000)
    assert load_network(network).class_name(207) == "golden retriever"
    linear = nn.Linear(network.num_features, classes)
    network.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)
    assert load_network(network).class_names is None
    assert_computes(load_network(network), network)
    network.head = nn.Identity()
    with pytest.raises(UnsupportedModelError, match="no classifier"):
        load_network(network)
