import math

import pytest
import torch
from scipy import ndimage

from lightning_xai.core import InputError
from lightning_xai.explainers.controls import Centre, Edges, Random, centre_maps, random_maps
from tests.explainers.subjects import convnet


def test_random_maps_are_uniform_and_differ_by_image_and_seed():
    images = torch.rand(2, 3, 50, 100)
    maps = Random()(convnet(), images, 0).values
    assert maps.shape == (2, 1, 50, 100)
    assert 0 <= maps.min() < maps.max() < 1
    assert (maps.flatten().sort().values - torch.linspace(0, 1, 10_000)).abs().max() < 0.02
    assert torch.equal(maps, random_maps(images, None))
    assert not torch.equal(maps[0], maps[1])
    assert not torch.equal(maps, Random(seed=1)(convnet(), images, 0).values)


def test_centre_is_a_gaussian_of_each_cells_distance_as_a_share_of_the_side():
    images = torch.rand(2, 3, 8, 8)
    maps = Centre(sigma=0.25, grid=(3, 5))(convnet(), images).values
    assert torch.equal(maps, centre_maps(images, (3, 5), 0.25))
    assert maps[1, 0, 1, 2] == 1
    corner = math.exp(-((1 / 3) ** 2 + (2 / 5) ** 2) / (2 * 0.25**2))
    assert maps[0, 0, 0, 4].item() == pytest.approx(corner)
    sharp = Centre(sigma=0.25, grid=(3, 5), sharpness=2)(convnet(), images).values
    assert sharp[0, 0, 0, 4].item() == pytest.approx(math.exp(-(math.log(corner) ** 2)), rel=1e-5)


def test_edges_agree_with_scipy_and_pool_to_a_grid():
    images = torch.rand(1, 3, 6, 8)
    grey = images[0].mean(0).numpy()
    slopes = (torch.from_numpy(ndimage.sobel(grey, axis, mode="nearest")) for axis in (0, 1))
    expected = torch.hypot(*slopes) / 8
    torch.testing.assert_close(Edges()(convnet(), images).values[0, 0], expected)
    pooled = Edges(grid=(2, 2))(convnet(), images).values[0, 0]
    torch.testing.assert_close(pooled, expected.view(2, 3, 2, 4).mean((1, 3)))
    assert not Edges()(convnet(), torch.full((1, 3, 6, 8), 0.3)).values.any()


@pytest.mark.parametrize("control", [Random, Centre, Edges])
@pytest.mark.parametrize("grid", [7, (7,), (0, 7), "77"])
def test_a_bad_grid_is_refused(control, grid):
    with pytest.raises(InputError, match="rows, columns"):
        control(grid=grid)
