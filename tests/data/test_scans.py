"""Files of more than 8 bits, and images that cannot be read."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, ImageFile

from lightning_xai.core import DataError
from lightning_xai.core.history import UnrecordedRun
from lightning_xai.data import Folder, as_datamodule, preprocess, read_image
from tests.data.layouts import write_my_images
from tests.data.test_channels import model_of, seen_by_explain


def write_scans(folder, top, suffix="png", kind=np.uint16, channels=(), low=0):
    """Twelve scans, of which only the last reaches the top. Return their values by id."""
    scans = {}
    for at in range(12):
        values = np.random.default_rng(at).uniform(0, 1, (16, 16, *channels))
        values[0, :2] = np.reshape([0, 1], (2, *[1] * len(channels)))
        name = f"{'ab'[at % 2]}/{at}.{suffix}"
        scans[name] = (low + values * (top - low) * (at + 1) / 12).astype(kind)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / name), scans[name][..., ::-1] if channels else scans[name])
    return scans


def assert_shown(data, scans, black, white, rounded=False):
    for split in ("val", "test"):
        for item in data.dataset(split):
            right = (np.atleast_3d(scans[item.id]).astype(float) - black) / (white - black)
            right = np.rint(right * 255) if rounded else right.clip(0, 1)
            assert np.abs(item.image - right).max() < 2e-7


def folder_of(root, **options):
    return Folder(root=root, image_size=16, test_fraction=0.4, **options)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize(("suffix", "channels"), [("png", ()), ("tif", ()), ("png", (3,))])
def test_one_depth_serves_the_whole_dataset(tmp_path, bits, suffix, channels):
    scans = write_scans(tmp_path, 0.9 * 2**bits, suffix, channels=channels)
    data = folder_of(tmp_path)
    assert data.describe()["bit_depth"] == bits
    assert_shown(data, scans, 0, 2**bits - 1)


def test_signed_and_floating_scans_keep_their_range(tmp_path):
    scans = write_scans(tmp_path / "ct", 3000, "tif", np.int16, low=-1024)
    assert_shown(folder_of(tmp_path / "ct"), scans, -1024, 3071)
    scans = write_scans(tmp_path / "floats", 50, "tif", np.float32)
    assert_shown(folder_of(tmp_path / "floats"), scans, 0, 50)


def test_a_given_depth_clips_and_changes_the_contents(tmp_path):
    scans = write_scans(tmp_path, 4000)
    data = folder_of(tmp_path, bit_depth=10)
    assert_shown(data, scans, 0, 1023)
    assert data.describe()["contents"] != folder_of(tmp_path).describe()["contents"]


def test_a_scale_that_would_leave_most_scans_without_contrast_is_refused(tmp_path):
    scans = write_scans(tmp_path / "hot", 4000)
    scans["a/0.png"][3, 3] = 65535
    cv2.imwrite(str(tmp_path / "hot/a/0.png"), scans["a/0.png"])
    with pytest.raises(DataError, match="bit_depth: 12 clips"):
        folder_of(tmp_path / "hot").setup()
    assert_shown(folder_of(tmp_path / "hot", bit_depth=12), scans, 0, 4095)
    write_scans(tmp_path / "faint", 0.01, "tif", np.float32)
    with pytest.raises(DataError, match="lose nearly all contrast"):
        folder_of(tmp_path / "faint").setup()
    padded = write_scans(tmp_path / "ct", 3000, "tif", np.int16, low=-1024)["a/0.tif"]
    padded[0] = -32768
    cv2.imwrite(str(tmp_path / "ct/a/0.tif"), padded)
    with pytest.raises(DataError, match="from -32768"):
        folder_of(tmp_path / "ct").setup()


def test_a_model_sees_other_scans_as_it_saw_its_own(tmp_path):
    write_scans(tmp_path / "own", 4000)
    history = folder_of(tmp_path / "own").history_after_training()
    for scan in (tmp_path / "own").rglob("*.png"):
        scan.unlink()
    dark = {name: values.T for name, values in write_scans(tmp_path / "dark", 900).items()}
    bright = {name: values * 64 for name, values in dark.items()}
    for folder, scans in {"dark": dark, "own": bright}.items():
        for name, values in scans.items():
            Image.fromarray(values).save(tmp_path / folder / name)
    assert_shown(folder_of(tmp_path / "dark").for_history(history), dark, 0, 4095)
    with pytest.raises(DataError, match=r"trained on scans from 0 to 4095.*bit_depth"):
        folder_of(tmp_path / "own").for_history(history).setup("test")
    assert_shown(folder_of(tmp_path / "own", bit_depth=16).for_history(history), bright, 0, 65535)


def test_a_run_without_a_record_rounded_16_bits_to_8(tmp_path):
    scans = write_scans(tmp_path, 4000)
    data = folder_of(tmp_path).for_history((UnrecordedRun("old.ckpt"),))
    assert_shown(data, scans, 0, 65535, rounded=True)
    assert data.describe()["contents"] != folder_of(tmp_path, bit_depth=16).describe()["contents"]


def test_one_level_of_twelve_bits_reaches_the_network(tmp_path):
    scans = write_scans(tmp_path, 4000)
    model = model_of(1)
    batch = as_datamodule(tmp_path, model).dataset("test").batch(range(12))
    values = np.stack([scans[name] for name in batch.ids])[:, None]
    right = torch.from_numpy(values.astype(np.float32) / 4095)
    assert torch.equal(batch.images, right)
    assert torch.equal(model(batch.images), model.network(right))
    pictures = [Image.fromarray(one[0]) for one in values]
    for images in tmp_path, values, torch.from_numpy(values.astype(np.int16)), pictures:
        assert torch.equal(preprocess(model, images), right)
        assert torch.equal(seen_by_explain(model, images), right)
    items = as_datamodule([(picture, 0) for picture in pictures], model)
    assert torch.equal(items.dataset("test").batch(range(12)).images, right)


def test_pillows_floats_are_a_scan_and_an_arrays_are_pixels():
    values = np.random.default_rng(0).random((16, 16), np.float32)
    pictures = [Image.fromarray(values * top) for top in (2, 8)]
    found = preprocess(model_of(1), [*pictures, values])[:, 0].numpy()
    assert found == pytest.approx(
        np.stack([values / 4 / values.max(), values / values.max(), values])
    )


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_training_keeps_one_level_apart(tmp_path, cache, channels):
    def epoch(level):
        for at, name in enumerate("ab" * 4):
            values = np.random.default_rng(at).integers(1200, 1800, (90, 70), np.uint16) + level
            (tmp_path / f"{level}/train/{name}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(tmp_path / f"{level}/train/{name}/{at}.png")
        options = {"cache": cache, "channels": channels, "color_jitter": 0.2, "crop_scale": 0.5}
        data = Folder(root=tmp_path / str(level), image_size=16, **options)
        return next(iter(data.train_dataloader())).images

    levels = (epoch(1) - epoch(0)) * 4095
    assert levels.shape[1:] == (channels, 16, 16)
    assert 0.79 < levels.min() <= levels.max() < 1.21


def test_a_large_scan_is_averaged_in_strips_as_it_would_be_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_xai.data.bit_depth._STRIP_PIXELS", 500)
    values = np.random.default_rng(0).integers(0, 4096, (60, 90), np.uint16)
    Image.fromarray(values).save(tmp_path / "a.png")
    found = read_image(tmp_path / "a.png", 20, channels=1, dtype="float32")[..., 0]
    assert found == pytest.approx(values.reshape(20, 3, 30, 3).mean((1, 3)) / 4095)


def test_deep_colours_get_their_alpha_and_their_profile(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.array([[[1, 2, 60000, 65535], [0, 0, 0, 13107]]], "u2"))
    right = np.array([[[60000, 2, 1], [52428] * 3]]) / 65535
    assert read_image(tmp_path / "a.png", dtype="float32") == pytest.approx(right, abs=2e-7)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    reds = np.array([[[51400, 0, 0], [30000] * 3, [30001] * 3]], "u2")
    tifffile.imwrite(tmp_path / "a.tif", reds, photometric="rgb", iccprofile=swapped)
    blue, grey, brighter = read_image(tmp_path / "a.tif", dtype="float32")[0]
    assert blue == pytest.approx([0, 0, 200 / 255], abs=0.01)
    assert (brighter > grey).all()


@pytest.mark.parametrize("channels", [(), (3,)])
def test_an_image_too_large_for_the_memory_is_named(tmp_path, monkeypatch, channels):
    def exhausted(*_):
        if channels:
            cv2.resize(np.zeros((2, 2), np.uint8), (2**30, 2**30))
        raise MemoryError

    write_scans(tmp_path, 4000, channels=channels)
    with monkeypatch.context() as patch:
        patch.setattr(*(cv2, "imdecode") if channels else (ImageFile.ImageFile, "load"), exhausted)
        with pytest.raises(DataError, match=r"0\.png is too large for the memory"):
            read_image(tmp_path / "a" / "0.png")
        with pytest.raises(DataError, match="too large for the memory"):
            folder_of(tmp_path).setup()
    assert folder_of(tmp_path).describe()["bit_depth"] == 12


@pytest.mark.parametrize(("name", "kind"), [("brain.nii.gz", "volume"), ("A.HEIC", "HEIC")])
def test_a_file_of_another_format_among_pictures_is_named(tmp_path, name, kind):
    folder = write_my_images(tmp_path)
    (folder / "ant" / name).write_bytes(bytes(200))
    with pytest.raises(DataError, match=f"{name} is a {kind} file"):
        Folder(root=folder).setup()


@pytest.mark.parametrize("order", ["<", ">"])
def test_a_deep_tiff_whose_zero_is_white_is_read_as_an_8_bit_one_is(tmp_path, order):
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for name, values in (("8.tif", levels), ("16.tif", levels.astype(np.uint16) * 257)):
        tifffile.imwrite(tmp_path / name, values, photometric="miniswhite", byteorder=order)
        np.testing.assert_array_equal(read_image(tmp_path / name)[..., 0], 255 - levels)
