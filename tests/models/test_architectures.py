import json

import pytest
import timm
import torch

from lightning_xai.core.errors import InputError
from lightning_xai.methods import Classification
from lightning_xai.methods.untrusted import any_size, untrusted
from lightning_xai.models.loading.hub import create_classifier, head_parameters

VIT = "vit_tiny_patch16_224"
SWIN = "swin_tiny_patch4_window7_224"
SMALL = {
    "test_resnet": {},
    "test_efficientnet": {"drop_path_rate": 0.1},
    VIT: {"depth": 1, "patch_size": 8},
    "deit_tiny_distilled_patch16_224": {"depth": 1},
    SWIN: {"depths": [1, 1], "embed_dim": 8, "num_heads": [1, 1]},
    "gmlp_ti16_224": {},
}


def create(architecture, **settings):
    return create_classifier(architecture, **{"num_classes": 3, "image_size": 32} | settings)


def rebuilt(architecture, options, classes):
    """Build a network as a checkpoint's settings do."""
    stored = {"architecture": architecture, "architecture_options": options, "pretrained": True}
    # With no weights to bound it, the limit on size would refuse the larger networks.
    with untrusted(stored, {}, "model.ckpt"), any_size():
        return Classification(**stored, num_classes=classes, image_size=32).model


@pytest.mark.parametrize("architecture", SMALL)
def test_a_blueprint_rebuilds_the_same_function(architecture):
    model, blueprint = create(architecture, options=SMALL[architecture])
    assert all(module.training for module in model.modules())
    for parameter in head_parameters(model):
        torch.nn.init.normal_(parameter)
    stored = json.loads(json.dumps(blueprint._asdict()))
    twin = rebuilt(stored["architecture"], stored["options"], 3)
    twin.load_state_dict(model.state_dict())
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(twin.eval()(images), model.eval()(images))
    assert (twin(images).shape, twin.image_size) == ((2, 3), (32, 32))


@pytest.mark.parametrize("architecture", [*SMALL, "levit_128s"])
def test_the_head_is_exactly_what_depends_on_the_number_of_classes(architecture):
    model, _ = create(architecture, num_classes=13, image_size=64, options=SMALL.get(architecture))
    head = {id(parameter) for parameter in head_parameters(model)}
    sized = {id(parameter) for parameter in model.parameters() if len(parameter) == 13}
    # LeViT's heads each start with a batch norm.
    assert head >= sized if architecture == "levit_128s" else head == sized


def test_a_vit_takes_other_sizes_and_brings_its_own_normalisation():
    model, _ = create(VIT, options=SMALL[VIT])
    assert model(torch.rand(1, 3, 24, 56)).shape == (1, 3)
    assert model.mean.flatten().tolist() == [0.5] * 3


@pytest.mark.parametrize("num_classes", [3, 1000])
def test_the_pretrained_head_is_kept_only_when_it_fits(monkeypatch, num_classes):
    weights = timm.create_model("test_resnet").state_dict()
    monkeypatch.setattr(
        "timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(weights)
    )
    network = create("test_resnet", num_classes=num_classes, pretrained=True)[0].network
    assert torch.equal(network.conv1[0].weight, weights["conv1.0.weight"])
    assert torch.equal(network.fc.weight, weights["fc.weight"][:num_classes]) == (num_classes > 3)


def test_a_failed_download_names_the_remedy(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail)
    with pytest.raises(InputError, match=r"pretrained weights.*no route.*connection"):
        create("test_resnet", pretrained=True)


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("resnet81", {}, "Did you mean 'resnet18'"),
        ("resnet18.a1", {}, "Did you mean 'resnet18.a1_in1k'"),
        (VIT, {"options": {"dept": 1}}, "no option 'dept'. Did you mean 'depth'"),
        (SWIN, {"options": SMALL[SWIN] | {"window": 2}}, "Did you mean 'window_size'"),
        ("gmlp_ti16_224", {"options": {"num_blocks": 1}}, "change its 'num_blocks'"),
        (VIT, {"options": {"depth": 1, "num_heads": 5}}, "Cannot build"),
        (VIT, {"options": {"act_layer": torch.nn.ReLU}}, "cannot store"),
        (VIT, {"options": {"depth": 1}, "image_size": 30}, "cannot take images of 30×30"),
        (VIT, {"image_size": 0}, "image_size is 0"),
        (VIT, {"num_classes": 0}, "num_classes is 0"),
    ],
)
def test_bad_settings_are_refused(architecture, settings, message):
    with pytest.raises(InputError, match=message):
        create(architecture, **settings)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("hf-hub:timm/resnet18.a1_in1k", {}),
        ("local-dir:.", {}),
        ("timm/resnet18", {}),
        ("resnet18.a1_in1k/..", {}),
        (["resnet18"], {}),
        ("resnet18", ["pretrained"]),
        ("resnet18", {"pretrained": True}),
        ("resnet18", {"checkpoint_path": "weights.pt"}),
        ("resnet18", {"pretrained_cfg": {"file": "weights.pt"}}),
        ("resnet18", {"pretrained_cfg_overlay": {"file": "weights.pt"}}),
        ("resnet18", {"pruned": True}),
        ("resnet18", {"features_only": True}),
    ],
)
def test_rebuilding_refuses_whatever_could_reach_outside(monkeypatch, architecture, options):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("timm was called"))
    with pytest.raises(InputError):
        rebuilt(architecture, options, 3)
