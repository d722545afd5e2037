import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torchvision.transforms.functional import gaussian_blur as torchvision_blur

from lightning_xai.core import InputError
from lightning_xai.core.references import REFERENCES, gaussian_blur, reference_images
from lightning_xai.explainers import Random
from tests.metrics.planted import convnet


def test_the_colours_are_black_imagenets_and_the_models_zero():
    model, images = convnet(), torch.rand(2, 3, 4, 5)
    assert not reference_images(model, images, "black").any()
    assert not model.normalize(reference_images(model, images, "model_mean")).any()
    colours = reference_images(model, images, "imagenet_mean").movedim(1, -1).reshape(-1, 3)
    assert colours.unique(dim=0).tolist() == [pytest.approx([0.485, 0.456, 0.406])]


def test_ahas_blur_equals_torchvisions():
    images = torch.rand(2, 3, 40, 50)
    expected = torchvision_blur(images, 37, 37.0)
    torch.testing.assert_close(reference_images(convnet(), images, "blur"), expected)


def test_rises_blur_is_a_zero_padded_convolution_of_the_normalised_image():
    model, images = convnet(), torch.rand(2, 3, 9, 20)
    line = torch.from_numpy(cv2.getGaussianKernel(11, 5)).float()
    kernel = (line @ line.T).expand(3, 1, 11, 11)
    expected = F.conv2d(model.normalize(images), kernel, padding=5, groups=3)
    found = model.normalize(reference_images(model, images, "rise_blur"))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (2, 3), (18, 19)])
def test_an_image_smaller_than_the_kernel_is_mirrored_again_and_again(size):
    values = torch.rand(size, dtype=torch.float64)
    expected = gaussian_filter(values.numpy(), 37, radius=18, mode="mirror")
    np.testing.assert_allclose(gaussian_blur(values, 37, 37), expected)


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_reference_is_an_image_that_does_not_depend_on_its_batch(kind):
    model, images = convnet(), torch.rand(3, 3, 5, 6).double()
    found = reference_images(model, images, kind)
    assert (found.shape, found.dtype) == (images.shape, images.dtype)
    assert 0 <= found.min() <= found.max() <= 1
    assert torch.equal(found[2:], reference_images(model, images[2:], kind))


def test_noise_follows_the_seed_and_is_not_the_random_controls_map():
    model, images = convnet(), torch.rand(2, 3, 8, 8)
    noise = reference_images(model, images, "noise")
    assert not torch.equal(noise[0], noise[1])
    assert not torch.equal(noise, reference_images(model, images, "noise", seed=1))
    assert not torch.equal(noise[:, :1], Random()(model, images).values)


def test_an_unknown_reference_and_an_even_kernel_are_refused():
    with pytest.raises(InputError, match=r"'grey'.*'model_mean'"):
        reference_images(convnet(), torch.rand(1, 3, 4, 4), "grey")
    with pytest.raises(InputError, match="odd size"):
        gaussian_blur(torch.rand(4, 4), 4, 1)
