import torch

from lightning_xai.core import derive_seed, image_generator


def test_seeds_depend_on_the_order_and_the_boundaries_of_their_parts():
    assert len({derive_seed("ab", "c"), derive_seed("a", "bc"), derive_seed("c", "ab")}) == 3


def test_an_images_stream_depends_on_its_pixels_and_not_on_their_storage():
    image = torch.rand(3, 4, 4)
    same, other = image.mT.contiguous().mT.double(), image.flip(0)
    seeds = [image_generator(pixels, 0).initial_seed() for pixels in (image, same, other)]
    assert seeds[0] == seeds[1] != seeds[2]
