"""No page and no bit of a file is dropped silently."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from lightning_xai.core import DataError
from lightning_xai.data import read_image

PAGES = np.random.default_rng(0).integers(0, 256, (5, 12, 16, 3), np.uint8)


def by_pillow(path, pages):
    first, *others = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=others)


def one_by_one(path, pages):
    with tifffile.TiffWriter(path) as file:
        for page in pages:
            file.write(page)


@pytest.mark.parametrize("save", [by_pillow, one_by_one])
@pytest.mark.parametrize("pages", [PAGES, PAGES[..., 0], PAGES[..., 0] * np.uint16(16)])
def test_pages_that_may_be_slices_are_refused(tmp_path, save, pages):
    save(tmp_path / "a.tif", pages)
    with pytest.raises(DataError, match="5 pages of one size"):
        read_image(tmp_path / "a.tif")


def test_a_volume_in_colour_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PAGES, imagej=True, metadata={"axes": "ZYXS"})
    with pytest.raises(DataError, match="volume"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("save", [by_pillow, one_by_one])
def test_a_preview_is_passed_over(tmp_path, save):
    save(tmp_path / "a.tif", [PAGES[0], PAGES[0, ::2, ::2].copy()])
    assert np.array_equal(read_image(tmp_path / "a.tif"), PAGES[0])


def test_pages_that_are_called_channels_are_all_read(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PAGES[..., 0], metadata={"axes": "CYX"})
    assert np.array_equal(read_image(tmp_path / "a.tif"), PAGES[..., 0].transpose(1, 2, 0))


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm", "jp2"])
@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 4095), (np.uint8, 255)])
def test_colours_keep_all_their_levels(tmp_path, suffix, dtype, white):
    values = np.random.default_rng(0).integers(0, white, (64, 64, 3), dtype)
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == "jp2" else []
    cv2.imwrite(str(path := tmp_path / f"a.{suffix}"), values[..., ::-1], lossless)
    np.testing.assert_allclose(read_image(path, dtype="float32"), values / white, atol=1e-7)
