"""Files of more than 8 bits, and images that cannot be read."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile

from lightning_xai.core import DataError
from lightning_xai.core.history import UnrecordedRun
from lightning_xai.data import Folder, read_image
from tests.data.layouts import write_my_images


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


def assert_shown(data, scans, black, white):
    for split in ("val", "test"):
        for item in data.dataset(split):
            right = (np.atleast_3d(scans[item.id]).astype(float) - black) / (white - black) * 255
            assert np.abs(item.image - right.clip(0, 255)).max() < 0.51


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


def test_a_run_without_a_record_read_all_scans_as_16_bits(tmp_path):
    scans = write_scans(tmp_path, 4000)
    assert_shown(folder_of(tmp_path).for_history((UnrecordedRun("old.ckpt"),)), scans, 0, 65535)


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


@pytest.mark.parametrize("name", ["chest.dcm", "CHEST.DCM", "IM000001", "1.2.840.113"])
def test_a_dicom_file_among_pictures_is_named(tmp_path, name):
    folder = write_my_images(tmp_path)
    (folder / "ant" / name).write_bytes(bytes(128) + b"DICM" + bytes(64))
    with pytest.raises(DataError, match=f"{name} is a DICOM file"):
        Folder(root=folder).setup()
