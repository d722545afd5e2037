"""Factories, torchvision's names, and the channels of a user's module."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import models
from torchvision.transforms import Grayscale

from lightning_xai import InputError, load_classifier
from lightning_xai.data import preprocess
from lightning_xai.models.identity import weights_hash
from lightning_xai.models.loading.factories import is_factory

NETS = """\
import torch
from torch import nn

import lightning_xai as lx

built = nn.Linear(2, 2)


def plain():
    return nn.Sequential(nn.Conv2d(1, 4, 8), nn.Dropout(), nn.Flatten())


def described():
    return lx.load_classifier(plain(), mean=[0.5], std=[0.25], image_size=8, task="multilabel")


def missing_weights():
    return read("absent.pt")


def read(path):
    return torch.load(path)


def forgetful():
    plain()


def state():
    return plain().state_dict()
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("own_nets.py").write_text(NETS)
    yield
    for path in Path().iterdir():
        for name in [name for name in sys.modules if name.partition(".")[0] == path.stem]:
            del sys.modules[name]


def test_a_factory_in_the_working_folder_gives_one_network_in_eval_mode():
    state = torch.get_rng_state()
    first = load_classifier("own_nets:plain")
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert weights_hash(load_classifier("own_nets:plain")) == weights_hash(first)
    assert not any(module.training for module in first.modules())
    assert first.channels == 1


def test_a_factorys_classifier_keeps_what_is_not_given_again():
    model = load_classifier("own_nets:described", std=[0.5])
    assert (model.mean.item(), model.std.item()) == (0.5, 0.5)
    assert (model.task, model.image_size) == ("multilabel", (8, 8))


def test_a_factory_in_a_package_may_import_its_neighbours_when_it_runs():
    Path("own_package").mkdir()
    Path("own_package/zoo.py").write_text("def f():\n import own_nets\n return own_nets.plain()")
    assert load_classifier("own_package.zoo:f").channels == 1


def test_a_failure_shows_the_users_last_line():
    with pytest.raises(InputError) as caught:
        load_classifier("own_nets:missing_weights")
    line = NETS.splitlines().index("    return torch.load(path)") + 1
    assert f'own_nets.py", line {line}, in read\n    return torch.load(path)' in str(caught.value)
    assert "FileNotFoundError" in str(caught.value)
    assert "site-packages" not in str(caught.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1\nimport no_such_library", r"(?s)line 2.*import no_such_library.*ModuleNotFound"),
        ("x = 1\ndef f(:", r"(?s)own_broken.py\", line 2.*SyntaxError"),
        ("import sys\nsys.exit(2)", r"(?s)line 2.*__main__"),
    ],
)
def test_a_module_that_fails_shows_its_line(code, message):
    Path("own_broken.py").write_text(code)
    with pytest.raises(InputError, match=message):
        load_classifier("own_broken:f")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("own_net:plain", "no such module.*Did you mean 'own_nets'"),
        ("own_nets:plane", "has no function 'plane'. Did you mean 'plain'"),
        ("own_nets:forgetful", "returned None"),
        ("own_nets:state", "returned a OrderedDict"),
        ("own_nets:built", "not a function"),
        ("own_nets:read", "without arguments.*'path'"),
        ("own_nets.py:plain", "as in own_nets:plain"),
        ("own_nets.py", "as in own_nets:"),
        ("code/nets.py:load", "nets:load, with code/ as the working folder"),
        ("torchvision.models:resnet50", "random weights.*torchvision:resnet50"),
        (r"C:\models\net.pt", "does not exist"),
        ("C:net.pt", "does not exist"),
        ("torchvision:resnet5O", "Did you mean 'resnet50'"),
        ("torchvision:resnet50.V3", "IMAGENET1K_V1, IMAGENET1K_V2, DEFAULT"),
        ("torchvision:ssd300_vgg16", "a detector"),
        ("torchvision:fcn_resnet50", "segmentation"),
        ("torchvision:r3d_18", "video"),
        ("torchvision:quantized_resnet18", "quantised.*torchvision:resnet18"),
    ],
)
def test_a_wrong_name_gets_its_remedy(source, message):
    with pytest.raises(InputError, match=message):
        load_classifier(source)


def test_a_path_or_a_published_name_is_no_factory():
    Path("run:one").mkdir()
    others = ["run:one", "hf-hub:timm/resnet18", "hf_hub:name", "local-dir:x", "torchvision:vgg11"]
    assert [name for name in [*others, "run:two"] if is_factory(name)] == ["run:two"]


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("squeezenet1_1", ""),
        ("mobilenet_v2", "IMAGENET1K_V2"),
        ("efficientnet_b1", "imagenet1k_v1"),
    ],
)
def test_torchvisions_weights_give_the_logits_of_its_own_pipeline(name, tag, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "home")
    weights, network = (
        models.get_model_weights(name)[tag.upper() or "DEFAULT"],
        models.get_model(name),
    )
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1  # Without statistics, random features vanish.
    network(torch.randn(2, 3, 64, 64))
    Path("home/hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), Path("home/hub/checkpoints", weights.url.rpartition("/")[2]))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 417, 3), np.uint8)).save(
        "a.png"
    )
    inputs = weights.transforms()(Image.open("a.png").convert("RGB"))[None]
    model = load_classifier(f"torchvision:{name}.{tag}".rstrip("."))
    with torch.no_grad():
        torch.testing.assert_close(model(preprocess(model, "a.png")), network.eval()(inputs))
    assert model.class_names == tuple(weights.meta["categories"])
    assert (model.stated_task, model.assumptions) == ("multiclass", ())


def test_every_torchvision_classifier_is_resized_as_its_weights_say(monkeypatch):
    monkeypatch.setattr(models, "get_model", lambda *_, **__: nn.Identity())
    for name in models.list_models(models):
        for weights in models.get_model_weights(name):
            model = load_classifier(f"torchvision:{name}.{weights.name}")
            assert [
                int(model.image_size[0] / model.crop_fraction)
            ] == weights.transforms().resize_size


def test_weights_that_cannot_be_read_say_where_to_put_them(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "home")
    file = Path("home/hub/checkpoints", models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2])
    file.parent.mkdir(parents=True)
    file.write_bytes(b"")
    with pytest.raises(InputError, match="hub/checkpoints of TORCH_HOME"):
        load_classifier("torchvision:squeezenet1_1")


@pytest.mark.parametrize(
    ("before", "width", "channels"),
    [
        (nn.Identity(), 1, 1),
        (nn.Identity(), 5, 5),
        (Grayscale(), 1, 3),
        (nn.PixelUnshuffle(2), 4, 1),
    ],
)
def test_a_modules_channels_are_those_that_its_first_convolution_needs(before, width, channels):
    network = nn.Sequential(before, nn.Conv2d(width, 2, 3), nn.BatchNorm2d(2))
    model = load_classifier(network)
    assert model.channels == channels
    assert any("number of channels" in text for text in model.assumptions) == (channels != 3)
    assert network.training
    assert not network[2].num_batches_tracked
    stated = load_classifier(model, mean=[0.5] * channels, std=[0.5] * channels)
    assert not any("number of channels" in text for text in stated.assumptions)


def test_a_torchvision_module_with_a_new_first_layer():
    network = models.squeezenet1_1()
    network.features[0] = nn.Conv2d(1, 64, 3, 2)
    assert load_classifier(network).mean.flatten().tolist() == pytest.approx([0.449])
