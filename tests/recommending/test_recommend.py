"""``recommend`` on a model whose true map is known."""

import json
import shlex
import time

import pandas as pd
import pytest
import timm
import torch
from torch.utils.data import TensorDataset

import lightning_xai as lx
from lightning_xai.cli.main import main
from lightning_xai.core import InputError
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import insertion_minus_deletion
from tests.data import layouts
from tests.metrics.planted import weighted


@pytest.fixture
def case():
    """A model that weighs one corner, and images whose edges are everywhere."""
    weights = torch.zeros(16, 16)
    weights[:4, :4] = 2 + torch.rand(4, 4)
    images = 0.6 + 0.4 * torch.rand(48, 3, 16, 16)
    model = weighted(weights, -27.0, image_size=(16, 16))
    return model, TensorDataset(images, torch.arange(48) % 2)


def wrong_corner(_model, images, _targets):
    return torch.ones_like(images[:, 0]).cumsum(1).cumsum(2)


def test_the_true_map_wins_is_confirmed_on_other_images_and_is_stored(case, tmp_path):
    methods = ["saliency", wrong_corner, "greedy", "centre"]
    found = lx.recommend(*case, tmp_path / "out", methods=methods, progress=False)
    assert (found.method, found.tied, list(found.left_out)) == ("saliency", [], ["greedy"])
    assert found.race.loc["wrong_corner", ["images", "beaten_by"]].tolist() == [8, "saliency"]
    assert list(found.confirmation.index) == ["saliency", "random", "centre", "edges"]
    raced, fresh = (set(found.scores.query(f"stage == {s!r}").id) for s in ("race", "confirmation"))
    assert (len(raced), len(fresh), raced & fresh) == (8, 16, set())

    model, images = case[0], case[1].tensors[0]
    maps = Saliency()(model, images)
    true = insertion_minus_deletion(model, images, maps, points=11)
    for value in found.scores.query("method == 'saliency'").value:
        assert (true - value).abs().min() < 1e-5
    stored = json.loads((tmp_path / "out" / "recommendation.json").read_text())
    assert stored["method"] == "saliency"
    assert stored["confirmation"]["centre"]["beaten"] is True
    assert len(pd.read_csv(tmp_path / "out" / "scores.csv")) == 2 * 8 + 4 * 16
    with pytest.raises(InputError, match="already in use"):
        lx.recommend(*case, tmp_path / "out")


def test_a_winner_that_loses_to_the_controls_is_not_recommended(case):
    found = lx.recommend(*case, methods=wrong_corner, progress=False)
    assert (found.method, found.leader) == (None, "wrong_corner")
    assert "No method is recommended" in repr(found)
    assert "Give more images" in found.headline


def test_lower_can_be_better(case):
    methods = [wrong_corner, "saliency"]
    found = lx.recommend(*case, methods=methods, metric="deletion", progress=False)
    assert found.method == "saliency"
    assert 0 < found.race.loc["saliency", "mean"] < found.race.loc["wrong_corner", "mean"]
    assert found.confirmation["lead"].min() > 0


def test_slow_failing_and_empty_methods_are_left_out_with_their_reasons(case):
    def endless(model, images, _targets):
        while True:
            model(images)

    def failing(_model, _images, _targets):
        raise KeyError("layer")

    def flawed(_model, images, _targets):
        return images[:, 0] * torch.nan

    methods = [endless, failing, flawed, "saliency"]
    found = lx.recommend(*case, minutes=0.5, methods=methods, progress=False)
    assert (found.method, set(found.scores.query("stage == 'race'").method)) == (
        "saliency",
        {"saliency"},
    )
    for name, words in {"endless": "too long", "failing": "KeyError", "flawed": "Only 0"}.items():
        assert words in found.left_out[name]


@pytest.mark.parametrize("fails_after", [None, 14])
def test_a_method_that_is_left_out_takes_no_other_with_it(case, fails_after):
    seen = []

    def flaky(model, images, targets):
        maps = Saliency()(model, images, targets).values
        seen.extend({image.numpy().tobytes() for image in images} - {*seen})
        if fails_after and len(seen) > fails_after:
            raise KeyError("late")
        return maps if fails_after else maps.where(images[:, :1, :1, :1] > 0.85, torch.nan)

    methods = {"flaky": flaky, "poor": wrong_corner} | ({"twin": flaky} if fails_after else {})
    found = lx.recommend(*case, methods=methods, progress=False)
    assert (found.leader, list(found.race.index)) == ("poor", ["poor"])


def test_the_clock_ends_a_race_of_equals(case, monkeypatch):
    now = [time.monotonic()]

    def slow(model, images, targets):
        now[0] += 0.5 * len(images)
        return Saliency()(model, images, targets).values

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("lightning_xai.recommending.trial.clock", lambda _device: now[0])
    began, methods = now[0], {"one": slow, "other": slow}
    found = lx.recommend(*case, minutes=0.5, methods=methods, progress=False)
    assert (found.method, found.tied) == ("one", ["other"])
    assert 8 <= (images := found.race["images"].max()) < 24
    assert f"on {images} images, could not tell it from other." in found.headline
    assert "give more minutes" in found.headline
    assert 24 < now[0] - began <= 30
    with pytest.raises(InputError, match=r"0\.05 minutes are too few"):
        lx.recommend(*case, minutes=0.05, methods=methods, progress=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "minutes is 0"),
        ({"metric": "seconds"}, "does not say whether a map is right"),
        ({"metric": "target_sensitivity"}, "does not say whether a map is right"),
        ({"metric": ["deletion", "road"]}, "one metric"),
        ({"metric": "pointing_game"}, "needs masks"),
        ({"methods": "centre"}, "No method is left"),
        ({"methods": "rollout"}, "rollout"),
    ],
)
def test_what_cannot_be_raced_is_refused(case, options, message):
    with pytest.raises(InputError, match=message):
        lx.recommend(*case, **options)
    with pytest.raises(InputError, match="15 images"):
        lx.recommend(case[0], TensorDataset(*case[1][:15]))


def test_the_command_that_it_prints_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layouts.write_class_folders(tmp_path / "my images", {"ant": 0, "bee": 1}, 8)
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "weights.pt")
    monkeypatch.setattr(lx.Recommendation, "_unbeaten", [])
    model = ["--model=weights.pt", "--architecture=test_resnet", "--class_names=ant,bee"]
    model += ["--image_size=64", "--mean", "0.5", "0.5", "0.5", "--std=0.2,0.2,0.2"]
    assert main(["recommend", "my images", *model, "--method=ig,steps=2", "--out=choice"]) == 0
    program, *args = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (program, main(args)) == ("lightning_xai", 0)
    assert len(list((tmp_path / "maps").rglob("*.ig.npy"))) == 16
