"""Perturbation, CAM and propagation methods on other tasks than multiclass, and other channels."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_xai.core import Classifier, InputError, UnsupportedModelError
from lightning_xai.explainers import (
    LRP,
    RISE,
    TIS,
    GradCAM,
    GradCAMPlusPlus,
    GuidedBackprop,
    GuidedGradCAM,
    InFlow,
    LibraFullGrad,
    Occlusion,
)
from lightning_xai.explainers.attention import LeGrad
from tests.explainers.test_vit_models import ALL, each
from tests.models.other_vits import SIZE, HandWritten, classifier, scrambled, timm_vit
from tests.models.tiny_vits import pictures

IMAGES = pictures(2, SIZE)
OCCLUSION = Occlusion(window=4, stride=4)
BY_LOGIT = [OCCLUSION, GradCAM(), GradCAMPlusPlus(), GuidedBackprop(), GuidedGradCAM(), LRP()]


def cnn(channels=3, outputs=4):
    stem = nn.Conv2d(channels, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 6, 2, 2), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, outputs)
    return scrambled(nn.Sequential(*stem, *head)).double()


def plain(network, channels=3, **options):
    return Classifier(network, [0.5] * channels, [0.25] * channels, SIZE, **options).double().eval()


def only_output(network, index, gain=1.0, offset=0.0):
    """Return a copy with one output, which is an affine function of this one."""
    single = copy.deepcopy(network)
    head = single[-1] if isinstance(single, nn.Sequential) else single.head
    head.weight.data = gain * head.weight.data[index, None]
    head.bias.data = gain * head.bias.data[index, None] + offset
    return single


def maps(explainer, model, target, images=IMAGES):
    found = explainer(model, images, target).values
    assert found.std() > 0
    return found


@pytest.mark.parametrize("task", ["multilabel", "regression"])
@each([*BY_LOGIT, *ALL[:-1]])
def test_a_single_output_is_explained_whole_as_it_is_among_several(explainer, task):
    network = cnn() if explainer in BY_LOGIT else timm_vit().network
    expected = maps(explainer, plain(network), 2)
    assert_close(maps(explainer, plain(only_output(network, 2), task=task), 0), expected)


@each([RISE(masks=30, cells=3), TIS()])
def test_a_label_is_weighed_by_its_own_sigmoid(explainer):
    network = timm_vit().network
    binary = maps(explainer, plain(only_output(network, 2)), 1)
    assert_close(maps(explainer, plain(network, task="multilabel"), 2), binary)
    assert not torch.allclose(maps(explainer, plain(network), 2), binary, atol=1e-4)


@pytest.mark.parametrize("kind", [lambda **options: RISE(masks=30, cells=3, **options), TIS])
def test_a_regression_is_weighed_by_its_value_whatever_its_offset(kind):
    network = timm_vit().network
    model = plain(network, task="regression")
    other = plain(only_output(network, 2, gain=-30, offset=1000), task="regression")
    assert_close(maps(kind(), other, 0), -30 * maps(kind(), model, 2))
    with pytest.raises(UnsupportedModelError, match="no meaning for a regression"):
        kind(centred=False)(model, IMAGES)


@pytest.mark.parametrize("channels", [1, 5])
@each([OCCLUSION, RISE(masks=30, cells=3), GradCAM(), LRP(), InFlow(), LibraFullGrad(), TIS()])
def test_channels_that_repeat_a_grey_image_give_its_map(explainer, channels):
    def network(count):
        return cnn(count) if explainer in BY_LOGIT else scrambled(HandWritten(channels=count))

    rgb, other, grey = network(3).double(), network(channels).double(), IMAGES[:, :1]
    state = rgb.state_dict()
    stem = next(name for name, value in state.items() if value.ndim == 4)
    state[stem] = state[stem].sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    other.load_state_dict(state)
    expected = maps(explainer, plain(rgb), 2, grey.repeat(1, 3, 1, 1))
    found = maps(explainer, plain(other, channels), 2, grey.repeat(1, channels, 1, 1))
    assert_close(found, expected, rtol=1e-5, atol=1e-7)


@each([GuidedBackprop(absolute=False), GuidedGradCAM(absolute=False)])
def test_a_channel_that_the_network_ignores_adds_nothing_to_a_guided_map(explainer):
    grey, two = cnn(1), cnn(2)
    state = grey.state_dict()
    two.load_state_dict(state | {"0.weight": nn.functional.pad(state["0.weight"], (0,) * 5 + (1,))})
    expected = maps(explainer, plain(grey, 1), 2, IMAGES[:, :1])
    assert_close(maps(explainer, plain(two, 2), 2, IMAGES[:, :2]), expected)


def test_a_colour_for_other_channels_is_refused_before_any_work():
    with pytest.raises(InputError, match="takes 1 channel"):
        Occlusion(window=4, stride=4, baseline=(0.1, 0.2, 0.3)).check(plain(cnn(1), 1))


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    ("final", "task"),
    [(nn.Sigmoid(), "multilabel"), (nn.Softmax(1), "multiclass"), (nn.LogSoftmax(1), "multiclass")],
)
def test_a_head_that_is_run_on_its_own_loses_its_final_activation_too(final, task, own):
    network = scrambled(HandWritten()) if own else timm_vit().network
    explainers = [InFlow(), LeGrad(), TIS()]
    expected = [maps(one, classifier(network, task=task), 2) for one in explainers]
    network.head = nn.Sequential(network.head, final)
    assert_close([maps(one, classifier(network), 2) for one in explainers], expected)
