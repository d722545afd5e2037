import argparse
import json

import pytest
import timm
import torch
from timm.models._hub import save_for_hf
from torch import nn

from lightning_xai.core import InputError
from lightning_xai.models.loading.hub import create_classifier
from lightning_xai.models.loading.sources import load_network
from tests.models.tiny_hub import SQUARE, TOWER, save_classifier, shaken


def assert_same_logits(model, network, channels):
    images = torch.rand(2, channels, *model.image_size)
    assert model.channels == channels
    torch.testing.assert_close(model(images), network(model.normalize(images)))


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_the_weights_say_how_many_channels_there_are(tmp_path, name, channels):
    network = shaken(timm.create_model(name, in_chans=channels, num_classes=4))
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    save_for_hf(network, tmp_path / "folder", safe_serialization=True)
    # Older versions of timm saved the settings of the RGB weights.
    stale = {"pretrained_cfg": network.pretrained_cfg | {"input_size": (3, 160, 160)}}
    stale |= {"architecture": name, "num_classes": 4}
    (tmp_path / "folder/config.json").write_text(json.dumps(stale))
    file = load_network(tmp_path / "weights.pt", architecture=name)
    expected = timm.data.resolve_input_data_config(network)
    for model in file, load_network(tmp_path / "folder"), load_network(network):
        assert_same_logits(model, network, channels)
        assert model.std.flatten().tolist() == pytest.approx(expected["std"])
        assert "the average of the 3 values for " in model.assumptions[0]


def test_a_stated_mean_and_std_are_not_assumed(tmp_path):
    network = timm.create_model("test_resnet", in_chans=1, num_classes=4)
    stated = {"mean": [0.3], "std": [0.2], "input_size": [1, 32, 32], "crop_pct": 1.0}
    content = {"state_dict": network.state_dict(), "args": argparse.Namespace(img_size=0, **stated)}
    torch.save(content, tmp_path / "last.pt")
    network.pretrained_cfg |= stated
    save_for_hf(network, tmp_path, model_args={"in_chans": 1}, safe_serialization=True)
    for model in (
        load_network(tmp_path / "last.pt", architecture="test_resnet"),
        load_network(tmp_path),
    ):
        assert (model.mean.item(), model.std.item()) == pytest.approx((0.3, 0.2))
        assert not model.assumptions


def test_a_first_layer_that_was_replaced_by_hand():
    network = timm.create_model("resnet18", num_classes=4).eval()
    network.conv1 = nn.Conv2d(2, 64, 7, 2, 3)
    assert_same_logits(load_network(network, image_size=32), network, 2)


@pytest.fixture(params=["timm", "transformers"])
def published(request, tmp_path):
    if request.param == "timm":
        network = shaken(timm.create_model("test_resnet", num_classes=3))
        network.pretrained_cfg |= {"mean": [0.5] * 3, "std": [0.5] * 3}
        save_for_hf(network, tmp_path, safe_serialization=True)
    else:
        save_classifier(tmp_path, "ViTForImageClassification", TOWER, "ViT", {"size": SQUARE})
    return str(tmp_path)


def test_an_adapted_first_layer_answers_as_the_rgb_one(published):
    def logits(images):
        settings = {"num_classes": 3, "image_size": 32, "channels": images.shape[1]}
        return create_classifier(published, pretrained=True, **settings)[0].eval()(images)

    grey, rgb = torch.rand(2, 1, 32, 32), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(logits(grey), logits(grey.repeat(1, 3, 1, 1)))
    torch.testing.assert_close(logits(rgb.repeat(1, 2, 1, 1)), logits(rgb))


def test_a_first_layer_that_timm_cannot_adapt_is_not_left_random(tmp_path):
    save_for_hf(timm.create_model("tresnet_m", num_classes=2), tmp_path, safe_serialization=True)
    with pytest.raises(InputError, match="cannot be adapted to 4 channels"):
        create_classifier(str(tmp_path), num_classes=2, image_size=64, pretrained=True, channels=4)


@pytest.mark.parametrize("channels", [0, 1.5, True])
def test_a_bad_number_of_channels_is_refused(channels):
    with pytest.raises(InputError, match="channels"):
        create_classifier("test_resnet", num_classes=2, image_size=32, channels=channels)
