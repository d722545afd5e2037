import torch

from lightning_xai.core import derive_seed, image_generators
from lightning_xai.core.seeding import hash_tensors


def test_seeds_depend_on_the_order_and_the_boundaries_of_their_parts():
    assert len({derive_seed("ab", "c"), derive_seed("a", "bc"), derive_seed("c", "ab")}) == 3


def test_an_images_stream_depends_on_its_pixels_and_not_on_their_storage():
    image = torch.rand(3, 4, 4)
    same, other = image.mT.contiguous().mT.double(), image.flip(0)
    seeds = [image_generators(one[None], 0)[0].initial_seed() for one in (image, same, other)]
    assert seeds[0] == seeds[1] != seeds[2]
    together = image_generators(torch.stack([other, image]), 0)
    assert [one.initial_seed() for one in together] == [seeds[2], seeds[0]]


def test_a_hash_tells_values_shapes_and_types_apart_but_not_layouts():
    values = torch.arange(6).view(2, 3)
    others = [values + 1, values.view(3, 2), values.int(), values > 2, values[0, 0]]
    assert len({hash_tensors(values), *map(hash_tensors, others)}) == 6
    assert hash_tensors(values.T.contiguous().T) == hash_tensors(values)
