"""A RunSpec changes with every input of a run, and with nothing else."""

import os
import shutil
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_xai import InputError
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.training import planned_fit
from lightning_xai.results import Run
from lightning_xai.results.spec import RunSpec
from tests.cli.own_study import edit

pytestmark = pytest.mark.usefixtures("study")
few = settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
files = st.builds("{}/{}.png".format, st.sampled_from(["ant", "bee"]), st.integers(0, 9))
pixels = st.tuples(st.integers(0, 31), st.integers(0, 31))


def spec(*options):
    return planned_fit(Experiment("fit", ["--config=mine.yaml", *options])).spec


def spec_on(weights, *options):
    model = [f"--model.classifier={weights}", "--model.classifier_options.architecture=test_resnet"]
    return planned_fit(Experiment("fit", ["--config=later.yaml", *model, *options])).spec


@contextmanager
def copied(name="copy"):
    copy = Path(mkdtemp(dir=".."), name).resolve()
    shutil.copytree(".", copy, copy_function=shutil.copy)
    with chdir(copy):
        yield


def assert_differs(before, now, part):
    assert before.differences(now) == [part]
    assert before.config_hash != now.config_hash
    assert not before.stands_for(now)


@few
@given(st.sampled_from(["images", "masks"]), files, pixels)
def test_one_pixel_of_any_image_or_mask_changes_it(kind, file, pixel):
    with copied():
        before, path = spec(), Path(kind, file)
        stamp, values = path.stat(), np.array(Image.open(path))
        values[pixel] ^= 255
        Image.fromarray(values).save(path)
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        assert_differs(before, spec(), "data")


@few
@given(files)
def test_any_images_label_changes_it(file):
    with copied():
        before = spec()
        for kind in ("images", "masks"):
            Path(kind, file).rename(Path(kind, "bee" if "ant" in file else "ant", "moved.png"))
        assert_differs(before, spec(), "data")


def test_a_class_name_changes_it():
    before = spec()
    for kind in ("images", "masks"):
        Path(kind, "bee").rename(Path(kind, "wasp"))
    assert_differs(before, spec(), "data")


@few
@given(st.data())
def test_any_weight_changes_it(data):
    with copied():
        before, weights = spec_on("weights.pth"), torch.load("weights.pth", weights_only=True)
        weights[data.draw(st.sampled_from(sorted(weights)))].view(-1)[0] += 1
        torch.save(weights, "weights.pth")
        assert_differs(before, spec_on("weights.pth"), "model.classifier")


@pytest.mark.parametrize(("old", "new"), [("POWER = 1", "POWER = 2"), (") * POWER", ") / POWER")])
def test_the_code_of_a_users_class_changes_it(old, new):
    before = spec()
    edit("users_code.py", old, new)
    assert_differs(before, spec(), "source of users_code.Mine")


def test_every_number_and_switch_among_the_settings_changes_it():
    before = spec()
    for name, value in before.settings.items():
        if isinstance(value, bool | int | float):
            other = not value if isinstance(value, bool) else value + 1
            defaults = tuple(one for one in before.defaults if one != name)
            now = replace(before, settings=before.settings | {name: other}, defaults=defaults)
            assert_differs(before, now, name)


@pytest.mark.parametrize(
    "option",
    [
        "seed_everything=1",
        "model.lr=0.123",
        "data.flip=false",
        "data.batch_size=2",
        "trainer.max_epochs=2",
        "trainer.precision=64-true",
        "trainer.devices=2",
    ],
)
def test_an_option_changes_it(option):
    assert_differs(spec(), spec(f"--{option}"), option.partition("=")[0])


def test_auto_stands_for_the_devices_that_it_finds(monkeypatch):
    one, two = spec("--trainer.devices=1"), spec("--trainer.devices=2")
    assert spec("--trainer.devices=auto").stands_for(one)
    cpu = "lightning.pytorch.accelerators.CPUAccelerator"
    monkeypatch.setattr(f"{cpu}.auto_device_count", staticmethod(lambda: 2))
    assert spec("--trainer.devices=auto").config_hash == two.config_hash != one.config_hash


@few
@given(st.text("abc é漢-_", min_size=1, max_size=8).filter(str.strip))
def test_moving_the_folder_does_not_change_it(name):
    before = spec_on("weights.pth")
    with copied(name):
        Path("images").rename("photos")
        Path("weights.pth").rename("other.pth")
        now = spec_on(Path("other.pth").resolve(), "--data.root=photos")
    assert before.stands_for(now)
    assert now.config_hash == before.config_hash


def test_comments_loggers_and_workers_do_not_change_it():
    before = spec()
    edit("users_code.py", "A method of the user's own.", "Another docstring.\n\n    Longer too.")
    incidental = ["--data.num_workers=1", "--config=wandb.yaml", "--run_dir=there"]
    assert spec(*incidental).config_hash == before.config_hash


def test_an_option_that_is_added_later_changes_it_only_once_it_is_set():
    before = spec()
    given = replace(before, settings=before.settings | {"model.new": 3})
    left = replace(given, defaults=(*before.defaults, "model.new"))
    assert before.stands_for(left)
    assert before.config_hash == left.config_hash
    assert_differs(before, given, "model.new")


def test_it_is_read_as_it_was_written_and_a_newer_one_is_refused():
    ours, run = spec().after(["trainer.max_epochs"]), Run(Path("run"))
    ours.write(run, "digest")
    assert RunSpec.read(run).config_hash == ours.config_hash
    assert not RunSpec.read(run).stands_for(spec())
    replace(ours, version=ours.version + 1).write(run, "digest")
    with pytest.raises(InputError, match="Upgrade"):
        RunSpec.read(run)
