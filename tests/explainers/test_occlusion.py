import captum.attr
import pytest
import torch
import torch.nn.functional as F

from lightning_xai.core import InputError
from lightning_xai.explainers.perturbation import Occlusion
from tests.explainers.subjects import convnet, linear, pass_sizes, relative_error


@pytest.mark.parametrize(("window", "stride"), [(4, 2), (5, 3), (4, 4), (10, 1)])
def test_maps_agree_with_captum_even_when_the_last_window_overhangs(window, stride):
    model, images = convnet().double(), torch.rand(2, 3, 10, 13).double()
    maps = Occlusion(window=window, stride=stride)(model, images, [1, 4]).values
    expected = captum.attr.Occlusion(model.network).attribute(
        model.normalize(images), (3, window, window), (3, stride, stride), target=[1, 4]
    )
    assert relative_error(maps, expected[:, :1]) < 1e-4


def test_disjoint_windows_on_a_linear_model_get_their_sum_of_contributions():
    (model, weights), images = linear((4, 6)), torch.rand(1, 3, 4, 6)
    maps = Occlusion(window=2, stride=2, baseline=1.0)(model, images, [[2, 0]]).values
    difference = model.normalize(images) - model.normalize(torch.ones_like(images))
    sums = 4 * F.avg_pool2d((weights[[2, 0]] * difference).sum(1)[None], 2)
    torch.testing.assert_close(maps, F.interpolate(sums, scale_factor=2))


def test_targets_share_the_occluded_images():
    model = convnet()
    model.class_names = tuple("abcde")
    Occlusion(window=8)(model, torch.rand(1, 3, 8, 8))  # A first call also inspects the output.
    with pass_sizes(model) as sizes:
        Occlusion(window=4, stride=4)(model, torch.rand(1, 3, 8, 12), [[0, 1, 2]])
    assert sum(sizes) == 1 + 2 * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"window": 4}, "leaves gaps"), ({"window": 9}, "does not fit"), ({"stride": 0}, "above 0")],
)
def test_bad_windows_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Occlusion(**settings)(convnet(), torch.rand(1, 3, 8, 12))


def test_a_window_is_checked_at_the_models_size_but_a_call_at_its_own():
    model, occlusion = convnet(), Occlusion(window=12)
    model.image_size = (8, 8)
    with pytest.raises(InputError, match="does not fit in images of 8×8"):
        occlusion.check(model)
    assert occlusion(model, torch.rand(1, 3, 12, 16)).values.any()
