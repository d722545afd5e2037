"""What ``explain`` leaves in its folder, and what it leaves alone."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_xai.cli.main import main
from lightning_xai.core import Explainer
from lightning_xai.explanations.output import Output
from tests.cli.forks import _finished, _started, needs_fork
from tests.cli.shorthand import contents
from tests.cli.test_explain import REDNESS, Page, index, own_model, photo


class Target(Explainer):
    """Its map holds its target, so a file tells what it is. A black image sends ``SIGNAL``."""

    def attribute(self, model, images, targets):
        if not images.any() and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        return targets[..., None, None] + torch.eye(2) / 2


class Doubtful(Target):
    caveat = "It <never> converged."


TARGET = [f"--method={__name__}.Target", "--chunk_size=1"]


@pytest.fixture
def args():
    for seed, name in enumerate("abd"):
        photo(f"in/{name}.png", seed=seed)
    Image.new("RGB", (64, 64)).save("in/c.png")
    return ["explain", "in", *own_model()]


def listed_targets():
    """Return the targets in the index, having checked them against the maps."""
    targets = [line["target"] for line in index()]
    assert targets == [int(np.load(f"out/{line['name']}.npy").min()) for line in index()]
    return targets


def unmark(folder):
    """Make results as they are without the mark: plain PNGs, and lines without a caveat."""
    for path in Path(folder).glob("*.png"):
        with Image.open(path) as picture:
            Image.fromarray(np.array(picture)).save(path)
    path = Path(folder, "index.jsonl")
    keys = ("image", "method", "name", "target", "class", "box", "signed", "defect")
    lines = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(json.dumps({k: line[k] for k in keys}) + "\n" for line in lines))


@pytest.mark.parametrize("earlier", ["marked", "copied alone", "unmarked", "unmarked, no index"])
def test_earlier_overlays_are_not_explained(earlier, args, run):
    method = "--method=var:ixg" if "no index" in earlier else REDNESS
    run(*args, method, "--out=in/maps")
    if "unmarked" in earlier:
        unmark("in/maps")
    if "no index" in earlier:
        Path("in/maps/index.jsonl").unlink()
    if "copied" in earlier:
        shutil.copy("in/maps/a.redness.png", "in/nice.png")
    # The user's own, though named like a result, and with an array beside it.
    photo("in/maps/scan.left.png"), np.save("in/maps/scan.left.npy", np.eye(2))
    photo("in/sky.centre.png")
    assert "Overlays of earlier calls" in run(*args, REDNESS)
    own = {"a", "b", "c", "d", "scan.left", "sky.centre"}
    assert {Path(line["image"]).stem for line in index()} == own


def test_images_in_the_folder_of_results_are_explained(args, run):
    photo("in/cats/tom.png")
    for _ in range(2):
        assert "5 of 5" in run(*args, REDNESS, "--out=in/cats", "--overwrite")


def test_results_without_the_mark_can_be_overwritten(args, run):
    run(*args, *TARGET, "--target=1")
    unmark("out")
    run(*args, *TARGET, "--target=2", "--overwrite")
    assert listed_targets() == [2] * 4


@pytest.mark.parametrize("name", ["index.html", "index.jsonl", "a.edges.png", "a.edges.npy"])
def test_the_users_own_file_is_never_overwritten(name, args, refused):
    photo("out/mine.png")
    Path("out", name).write_bytes(
        Path("out/mine.png").read_bytes() if "png" in name else b'{"name": "a.edges"}\n'
    )
    before = contents(".")
    assert "did not write it" in refused(*args, "--method=edges", "--overwrite")
    assert contents(".") == before


def test_a_picture_saved_over_an_overlay_is_the_users_own(args, run, refused):
    run(*args, "--method=edges")
    photo("out/a.edges.png")
    assert "did not write it" in refused(*args, "--method=edges", "--overwrite")


def test_two_calls_do_not_share_a_folder(args, run, refused):
    with Output(Path("out"), {}, [], {}).writing([], [], False, list):
        assert "Another explain" in refused(*args, REDNESS)
    assert not Path("out").exists()
    run(*args, REDNESS)


def _call(args, largest_file=None):
    if largest_file:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    raise SystemExit(main(args))


@needs_fork
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_the_indexes_are_true_after_a_signal_during_overwrite(name, status, args, run):
    run(*args, *TARGET, "--target=1")
    again = [*args, *TARGET, "--target=2", "--overwrite"]
    assert _finished([_started({"SIGNAL": int(getattr(signal, name))}, _call, again)]) == [status]
    assert listed_targets() == [2, 2]
    page = Page("out/index.html")
    assert (page.tags.count("article"), "footer" in page.tags) == (2, name == "SIGTERM")
    run(*again)
    assert listed_targets() == [2] * 4
    assert not list(Path("out").glob(".*"))


@needs_fork
def test_the_indexes_are_whole_after_a_full_disk(args, run):
    run(*args, *TARGET, "--target=1", "--out=whole")
    room = Path("whole/index.html").read_bytes().rindex(b"<article")
    assert _finished([_started({}, _call, [*args, *TARGET, "--target=1"], room)]) == [2]
    assert 2 <= len(listed_targets()) <= 4
    page = Page("out/index.html")
    assert 2 <= page.tags.count("article") < 4
    assert Path("out/index.html").read_text().rstrip().endswith(("</noscript>", "</html>"))


def test_a_call_that_explains_nothing_leaves_the_earlier_results(args, run):
    run(*args, REDNESS)
    before = contents("out")
    Path("broken.png").write_text("no picture")
    assert main(["explain", "broken.png", *args[2:], REDNESS, "--overwrite"]) == 2
    assert contents("out") == before


def test_assumptions_caveats_and_the_device_are_printed_stored_and_shown(
    args, run, monkeypatch, caplog
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    printed = run(*args, f"--method={__name__}.Doubtful", "--method=edges", "--std", *"111")
    shown = " ".join(Page("out/index.html").text)
    # The size and the std were given, and no crop is taken.
    (assumed,) = {sentence for line in index() for sentence in line["assumptions"]}
    assert assumed.startswith("The mean is assumed")
    for words in (assumed, Doubtful.caveat, "cpu, because"):
        assert (printed + caplog.text).count(words) == 1
        assert words in shown
    assert shown.count("Not to be trusted") == 4
    assert [line["caveat"] for line in index()] == [Doubtful.caveat, None] * 4


def test_either_set_of_weights_in_a_file_can_be_explained(args, run):
    plain = torch.load("weights.pt")
    average = plain | {"fc.bias": torch.tensor([0.0, 0, 99, 0])}
    plain["fc.bias"][1] = 99
    torch.save({"state_dict": plain, "state_dict_ema": average}, "weights.pt")
    for options, target in (([], 2), (["--use_ema=false"], 1)):
        run(*args, *TARGET, *options, "--overwrite")
        assert listed_targets() == [target] * 4
