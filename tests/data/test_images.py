import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from lightning_xai.core import DataError
from lightning_xai.data import Boxes, Sample, find_images, read_image, read_mask
from tests.data.layouts import BOX, object_mask, picture, save

PIXELS = picture(57)
MASK = object_mask()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("mode", "file_format", "options"),
    [
        ("RGB", "PNG", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "TIFF", {}),
        ("RGB", "BMP", {}),
        ("RGB", "GIF", {}),
        ("RGBA", "PNG", {}),
        ("CMYK", "TIFF", {}),
        ("CMYK", "JPEG", {"quality": 100}),
        ("RGB", "PNG", {"icc_profile": b"not a profile"}),
    ],
)
def test_content_decides_the_format(tmp_path, mode, file_format, options):
    path = tmp_path / "café.JPG"
    Image.fromarray(PIXELS).convert(mode).save(path, file_format, **options)
    image = read_image(path)
    assert image.dtype == np.uint8
    assert np.abs(image.astype(int) - PIXELS).max() <= 2


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [("u1", 255, "png"), ("<u2", 65535, "png"), (">u2", 65535, "tif"), ("f4", 1, "tif")],
)
def test_grey_is_scaled_from_its_own_range(tmp_path, dtype, white, suffix):
    Image.fromarray((np.array([[0, 0.2, 0.8]]) * white).astype(dtype)).save(
        tmp_path / f"a.{suffix}"
    )
    assert read_image(tmp_path / f"a.{suffix}").tolist() == [[[0] * 3, [51] * 3, [204] * 3]]


def test_transparency_is_laid_on_white(tmp_path):
    rgba = np.array([[[200, 0, 0, 255], [200, 0, 0, 0], [0, 0, 0, 51]]], np.uint8)
    assert read_image(save(tmp_path / "a.png", rgba)).tolist() == [
        [[200, 0, 0], [255, 255, 255], [204, 204, 204]]
    ]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 9, 9, 0, 0, 200])
    palette.save(tmp_path / "b.gif", transparency=0)
    assert read_image(tmp_path / "b.gif").tolist() == [[[255, 255, 255], [0, 0, 200]]]


def test_an_embedded_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.new("RGB", (1, 1), (200, 0, 0)).save(tmp_path / "a.png", icc_profile=swapped)
    assert np.allclose(read_image(tmp_path / "a.png")[0, 0], (0, 0, 200), atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_mask_and_boxes_turn_as_exif_says(tmp_path, orientation, suffix):
    image, mask = tmp_path / f"a.{suffix}", tmp_path / "mask.png"
    Image.fromarray(PIXELS).save(image, exif=oriented(orientation))
    Image.fromarray(MASK).save(mask, exif=oriented(orientation))
    with Image.open(mask) as file:
        shown = np.array(ImageOps.exif_transpose(file))
    pixels, region = Sample("a", 0, image, mask).read()
    assert np.array_equal(pixels.min(axis=2) == 255, shown)
    assert np.array_equal(region, shown)
    if suffix == "png":
        assert np.array_equal(Sample("a", 0, image, Boxes((BOX,))).read()[1], shown)


def test_a_mask_of_another_size_is_refused(tmp_path):
    sample = Sample("a", 0, save(tmp_path / "a.png", PIXELS), save(tmp_path / "m.png", MASK.T))
    with pytest.raises(DataError, match=r"a\.png is 40 × 32 .*m\.png is 32 × 40"):
        sample.read()


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("min_side", [7, 50, 100, 400])
def test_min_side_shrinks_but_never_below_it(tmp_path, suffix, min_side):
    Image.fromarray(PIXELS).resize((503, 301)).save(tmp_path / f"a.{suffix}")
    height, width, _ = read_image(tmp_path / f"a.{suffix}", min_side).shape
    assert min(min_side, 301) <= height <= 2 * min_side
    assert width == pytest.approx(height * 503 / 301, abs=1.5)


def test_200_megapixels_load_and_leave_pillow_as_it_was(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    limit = Image.MAX_IMAGE_PIXELS
    assert np.all(read_image(tmp_path / "a.jpg", 224) == 90)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    content = bytearray(save(tmp_path / "a.png", PIXELS).read_bytes())
    content[16:24] = struct.pack(">II", 30_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(DataError, match=r"a\.png is 30000 × 20000 .* 500 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF"])
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_a_truncated_file_is_named(tmp_path, monkeypatch, file_format, share):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    stream = io.BytesIO()
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(stream, file_format)
    (tmp_path / "cut.jpg").write_bytes(stream.getvalue()[: int(stream.tell() * share)])
    with pytest.raises(DataError, match=r"cut\.jpg"):
        read_image(tmp_path / "cut.jpg")


def test_find_images_skips_clutter_and_survives_a_loop(tmp_path):
    wanted = ["B.JPG", "a/deep/c.webp", "é.Png"]
    for name in [*wanted, ".DS_Store", "._B.JPG", ".git/d.png", "__MACOSX/e.png", "notes.txt"]:
        save(tmp_path / name, PIXELS)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in wanted]


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    return image


MASKS = {
    "bits.png": Image.fromarray(MASK),
    "ones.png": Image.fromarray(MASK.astype(np.uint8)),
    "labels.png": Image.fromarray((MASK * (1 + np.arange(40))).astype(np.uint8)),
    "white.png": Image.fromarray(MASK.astype(np.uint8) * 255),
    "white.jpg": Image.fromarray(MASK.astype(np.uint8) * 255),
    "deep.png": Image.fromarray(MASK.astype(np.uint16) * 256),
    "blue.png": Image.fromarray((MASK[..., None] * [0, 0, 128]).astype(np.uint8)),
    "opaque.png": Image.fromarray(MASK).convert("RGBA"),
    "cutout.png": Image.fromarray((MASK[..., None] * [0, 0, 0, 255]).astype(np.uint8)),
    "palette.png": paletted(MASK, [0, 0, 0, 128, 0, 0]),
    "white-first.png": paletted(~MASK, [255, 255, 255, 0, 0, 0]),
    "no-black.png": paletted(MASK, [68, 1, 84, 253, 231, 37]),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_way_of_saving_a_mask_gives_one_region(tmp_path, name):
    MASKS[name].save(tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name), MASK)


@pytest.mark.parametrize(("name", "offset", "cause"), [("a.jpg", 0, "JPEG"), ("a.png", 1, "no 0")])
def test_a_mask_without_a_clear_background_is_refused(tmp_path, name, offset, cause):
    Image.fromarray(MASK.astype(np.uint8) + offset).save(tmp_path / name)
    with pytest.raises(DataError, match=cause):
        read_mask(tmp_path / name)
