"""How ``explain`` reads files of more than 8 bits."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lightning_xai as lx
from lightning_xai.cli.main import main
from lightning_xai.core import Explainer
from tests.cli.shorthand import summary
from tests.cli.test_explain import Page, index, own_model, photo
from tests.data.test_channels import write_folder as write_band_folder
from tests.data.test_dicom import write_folder as write_dicom_folder


class Pixels(Explainer):
    """Its map is what the model sees."""

    class_specific = False
    signed = False

    def attribute(self, model, images, targets):
        return images[:, :1]


PIXELS = [f"--method={__name__}.Pixels", "--chunk_size=1"]


def scan(path, peak, seed=0, dtype=np.uint16):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(seed).uniform(0, peak, (32, 32)).astype(dtype)
    Image.fromarray(values).save(path)
    return values


def assert_seen(name, expected):
    assert np.load(f"out/{name}.pixels.npy") == pytest.approx(expected.clip(0, 1), abs=1e-6)


@pytest.mark.parametrize(
    ("peak", "options", "bits"),
    [(1000, [], 10), (4000, [], 12), (9000, [], 14), (4000, ["--bit_depth=11"], 11)],
)
def test_all_scans_of_a_call_are_read_by_one_rule(peak, options, bits, run):
    scans = {"dark": scan("in/dark.png", 200), "bright": scan("in/bright.tif", peak)}
    picture = photo("in/photo.png", (32, 32))
    printed = run("explain", "in", *own_model(size=32), *PIXELS, *options)
    white = 2**bits - 1
    for name, values in scans.items():
        assert_seen(name, values / white)
    assert_seen("photo", picture[0, 0].numpy())
    stored = [(line["bit_depth"], line["window"]) for line in index()]
    assert stored == [(bits, [0, white]), (bits, [0, white]), (8, [0, 255])]
    for text in (printed, " ".join(Page("out/index.html").text)):
        assert f"{bits} bits, from 0 (black) to {white}" in text


def test_floats_have_their_own_rule_and_a_damaged_scan_is_skipped():
    low, high = (scan(f"in/{peak}.tif", peak, dtype=np.float32) for peak in (2, 8))
    scan("in/cut.png", 60_000)
    Path("in/cut.png").write_bytes(Path("in/cut.png").read_bytes()[:500])
    assert main(["explain", "in", *own_model(size=32), *PIXELS]) == 2
    assert_seen("2", low / high.max())
    assert [line["bit_depth"] for line in index()] == [32, 32]


def test_a_run_sees_scans_as_in_its_training(run, refused):
    for seed in range(20):
        scan(f"scans/{'ab'[seed % 2]}/{seed}.png", 4000, seed)
    data = ["--config=data/folder.yaml", "--data.root=scans", "--data.image_size=32"]
    brief = ["--data.num_workers=0", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    run("fit", "--config=classifier.yaml", *data, *brief, "--run_dir=fit")
    Path("fit/checkpoints/best.ckpt").rename("alone.ckpt")
    dark, args = scan("dark.png", 900), ["--model=alone.ckpt", "--out=out", *PIXELS]
    assert "as in the model's run" in run("explain", "dark.png", *args)
    assert_seen("dark", dark / 4095)
    scan("other.png", 60_000)
    assert "trained on scans from 0 to 4095" in refused("explain", "other.png", *args)


def test_a_depth_is_refused_for_ordinary_pictures(refused):
    photo("a.png")
    assert "would do nothing" in refused("explain", "a.png", *own_model(), "--bit_depth=12")


def test_a_run_keeps_its_channel_and_its_window_for_later_commands(run):
    scans = write_dicom_folder(Path("ct"))
    data = ["--config=data/folder.yaml", "--data.root=ct", "--data.image_size=16"]
    scale = ["--data.channels=1", "--data.window=[-160, 240]", "--data.color_jitter=0.1"]
    brief = ["--data.num_workers=0", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    run("fit", "--config=classifier.yaml", *data, *scale, *brief, "--run_dir=fit")
    assert lx.load_classifier("fit").channels == 1
    assert "as in the model's run" in run(
        "explain", "ct/a/0.dcm", "--model=fit", "--out=out", *PIXELS
    )
    assert_seen("0", (scans["a/0.dcm"] - 1024.0 + 160) / 400)
    lx.evaluate("fit", "ct", "ixg", "deletion", out="scores")
    assert summary("scores")["data"]["window"] == [-160, 240]


def test_a_new_model_gets_all_the_bands_of_its_files(run):
    write_band_folder(Path("bands"), 5, top=4096, dtype="u2")
    data = ["--config=data/folder.yaml", "--data.root=bands", "--data.image_size=16"]
    brief = ["--data.num_workers=0", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    run("fit", "--config=classifier.yaml", *data, *brief, "--run_dir=fit")
    assert lx.load_classifier("fit").channels == 5
