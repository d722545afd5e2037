"""An audit as a whole: its files, resuming, devices, bad input and the command."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from PIL import Image

import lightning_xai as lx
from lightning_xai.auditing import module
from lightning_xai.auditing.findings import ClassAudit, Effect, Finding
from lightning_xai.auditing.predictions import Predictor
from lightning_xai.cli.main import main
from lightning_xai.data import Folder
from lightning_xai.methods import Mitigation
from tests.auditing.stamped import SIDE, SIZE, STAMP, stamp_model, write_images, write_table
from tests.cli.conftest import _own_folder_and_environment, refused, run  # noqa: F401
from tests.cli.forks import needs_fork, on_two_ranks, torchrun

QUICK = {"methods": "ixg", "progress": False, "accelerator": "cpu"}
COUNTS = {"ant": 24, "bee": 22, "cow": 22}
WIDE = (SIZE, 2 * SIZE)
MODEL = "--model=tests.auditing.stamped:stamp_model"


def results(folder):
    """Return every file that a user gets."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    found = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return {name: content for name, content in found.items() if not name.startswith("steps/")}


def no_constants(name):
    raise AssertionError(f"{name} is not JSON")


def stored(folder):
    return json.loads(Path(folder, "audit.json").read_bytes(), parse_constant=no_constants)


@pytest.fixture
def boxes():
    return write_images("photos", COUNTS, WIDE)


@pytest.fixture
def searched(monkeypatch, boxes):
    """Put the known stamps in place of the search. Return the classes that are asked for."""
    calls = []

    def search(model, images, label, seed):
        calls.append(name := images.class_names[label])
        audit = ClassAudit(name, 1, 1, True, tested=["stamps"])
        if label == 0:
            rate = float(model.network.head.weight[0, 0]) / 25
            effect = Effect(20, 1.0, 0.0, (0.5, float("inf")), rate, 0.04, 1e-9)
            scale = np.tile(WIDE[::-1], 2)
            regions = {one: tuple(boxes[one] / scale) for one in boxes if one in images.ids}
            found = Finding(name, "mark", "A stamp", ["It recurs."], effect, regions=regions)
            audit.findings += [found] if rate else []
        return audit

    monkeypatch.setattr(module, "audit_class", search)
    return calls


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The real search, in one process."""
    home = tmp_path_factory.mktemp("real")
    places = write_images(home / "photos", COUNTS, WIDE)
    return home, places, lx.audit(stamp_model(), home / "photos", home / "audit", **QUICK)


def test_a_stamp_that_decides_a_class_is_flagged_where_it_is(real):
    home, places, audit = real
    top, contents = audit.findings[0], stored(home / "audit")
    assert (audit.verdict, top.class_name, top.flagged) == ("flagged", "ant", True)
    assert {one.class_name for one in audit.findings if one.flagged} == {"ant"}
    regions = audit.regions.query("finding == 1").set_index("id")
    assert set(regions.index) == set(places)
    found = regions.loc[list(places), ["left", "top", "right", "bottom"]] * np.tile(WIDE[::-1], 2)
    assert np.abs(found.to_numpy() - list(places.values())).max() <= SIDE / 2
    assert contents["format_version"] == 1
    assert "trials" not in contents["findings"][0]
    assert set(contents["mistakes"]) == set(audit.predictions.query("correct == 0")["id"]) != set()
    by_class = audit.predictions.groupby("label_name")["correct"].mean()
    assert np.allclose(audit.table["accuracy"], by_class)
    assert repr(lx.load_audit(home / "audit")) == repr(audit)
    assert top.summary in repr(audit)
    assert "data:image" in audit._repr_html_()
    assert "data:image" in (home / "audit/audit.html").read_text()


def as_a_rank(home):
    audit = lx.audit(stamp_model(), home / "photos", "audit", devices=2, **QUICK)
    Path(f"rank-{os.environ['RANK']}").write_text(repr(audit))


@needs_fork
def test_two_processes_write_the_files_of_one(real):
    home, _, audit = real
    assert on_two_ranks(torchrun, as_a_rank, home) == [0, 0]
    assert results("audit") == results(home / "audit")
    assert Path("rank-0").read_text() == Path("rank-1").read_text() == repr(audit)


def test_the_command_starts_its_own_processes(real):
    home, _, audit = real
    options = [MODEL, "--out=audit", "--method=ixg", "--accelerator=cpu", "--devices=2"]
    command = [sys.executable, "-m", "lightning_xai", "audit", str(home / "photos"), *options]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([*command, "--fail-if-flagged"], env=variables, capture_output=True)
    assert done.returncode == 3, done.stderr.decode()
    assert done.stdout.decode() == f"{audit}\n\nOpen {Path('audit/audit.html')}\n"
    assert b"Testing for shortcuts: class 3/3" in done.stderr
    assert stored("audit")["findings"] == audit.contents["findings"]


def test_patches_are_the_pixels_that_the_model_saw(searched, boxes):
    audit = lx.audit(stamp_model(), "photos", "audit", **QUICK)
    paths = sorted(Path("audit/patches").glob("*/*"))
    assert [path.parent.name for path in paths] == ["1"] * len(boxes)
    for patch in [*map(Image.open, paths), *audit.patches[1]]:
        assert np.array_equal(np.asarray(patch)[..., 0], 255 * STAMP)
    contents = stored("audit")
    assert contents["data"]["image_size"] == SIZE
    assert contents["findings"][0]["transplant"]["interval"] == [0.5, None]
    assert list(audit.regions.iloc[0])[:5] == [1, "ant", "mark", "ant/00.png", "ant"]


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_the_predictions_are_those_of_an_evaluation(task):
    if task == "multiclass":
        write_images("data", {"cow": 3, "ant": 2})
    else:
        write_table("data", task)
    model = stamp_model(task=task)
    audit = lx.audit(model, "data", "runs/audit", **QUICK)
    lx.evaluate(model, "data", "centre", "passes", out="runs/scores", progress=False)
    ours, theirs = (pd.read_csv(f"runs/{name}/predictions.csv") for name in ("audit", "scores"))
    assert all(Path("data", image).is_file() for image in ours["id"])
    pd.testing.assert_frame_equal(ours.iloc[:, 1:-1], theirs.iloc[:, 1:], atol=1e-4)
    assert audit.verdict == "too_few_images"
    assert (audit.accuracy is None) == (task == "regression")
    assert audit._repr_html_()
    beside = lx.load_results("runs")
    assert (beside.runs, beside.left_out) == ([Path("runs/scores")], [])


def test_a_stopped_audit_goes_on_where_it_was(searched, monkeypatch):
    lx.audit(stamp_model(), "photos", "whole", **QUICK)
    predicted, predict, search = [], Predictor.predict, module.audit_class
    stops = iter([False, True, False, False, True])

    def stopping(work, calls):
        def call(*args):
            if next(stops, False):
                raise KeyboardInterrupt
            calls.append(args[-1])
            return work(*args)

        return call

    monkeypatch.setattr(Predictor, "predict", stopping(predict, predicted))
    monkeypatch.setattr(module, "audit_class", stopping(search, []))
    searched.clear()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            lx.audit(stamp_model(), "photos", "parts", **QUICK)
        with pytest.raises(lx.InputError, match="unfinished"):
            lx.load_audit("parts")
    lx.audit(stamp_model(), "photos", "parts", **QUICK)
    assert [len(group.positions) for group in predicted] == [64, 4]
    assert searched == ["ant", "bee", "cow"]
    assert results("parts") == results("whole")


def test_a_larger_budget_computes_only_the_new_classes(searched):
    first = lx.audit(stamp_model(), "photos", "audit", classes="Ant", **QUICK)
    assert "2 of the 3 classes" in first.not_tested[0]
    assert "max_classes" in first.not_tested[0]
    assert "2 went untested" in first.headline
    second = lx.audit(stamp_model(), "photos", "audit", classes=["cow"], **QUICK)
    assert second.verdict == "flagged"
    assert "1 of the 3 classes: “bee”." in str(second)
    lx.audit(stamp_model(), "photos", "audit", max_classes=3, **QUICK | {"methods": "saliency"})
    assert searched == ["ant", "cow", "bee"]
    lx.audit(stamp_model(), "photos", "whole", max_classes=3, **QUICK | {"methods": "saliency"})
    assert results("audit") == results("whole")


def test_a_small_budget_goes_first_to_a_shortcut_that_makes_its_class_always_right(searched):
    first = lx.audit(stamp_model(), "photos", "audit", max_classes=1, **QUICK)
    assert first.table["accuracy"].idxmax() == "ant"
    assert searched == ["ant"]
    lx.audit(stamp_model(), "photos", "audit", max_classes=2, **QUICK)
    assert searched == ["ant", first.table["accuracy"].idxmin()]


def test_a_baselines_mark_is_tested_on_images_that_were_cleaned_of_it(real):
    write_images("cleaned", COUNTS, WIDE, stamped=())
    alone = lx.audit(stamp_model(), "cleaned", classes="ant", **QUICK)
    assert alone.verdict == "nothing_flagged"
    options = {"classes": "ant", "baseline": real[2], **QUICK}
    same = lx.audit(stamp_model(), "cleaned", "second", **options)
    assert same.verdict == "flagged"
    assert same.changes["summary"][0] == "The model's weights have not changed."
    (change,) = same.changes["findings"]
    assert (change["status"], change["after"], same.changes["new"]) == ("still_flagged", 1, [])
    assert same.findings[0].transplant.control_switched == 0
    assert same.patches[1] == real[2].patches[1]
    grey = torch.full((8, 3, SIZE, SIZE), 0.5)
    assert not torch.equal(Mitigation("second")(grey), grey)
    cured = lx.audit(stamp_model(reliance=0), "cleaned", **options | {"baseline": same})
    (change,) = cured.changes["findings"]
    assert (cured.verdict, change["status"], change["after"]) == (
        "nothing_flagged",
        "not_flagged",
        0,
    )


def test_class_names_in_the_wrong_order_are_pointed_out(searched):
    write_images("two", {"ant": 12, "bee": 12})
    right, wrong = (
        lx.audit(stamp_model(names), "two", **QUICK).contents["performance"]["summary"]
        for names in (("ant", "bee"), ("bee", "ant"))
    )
    assert "another order" not in right
    assert "in another order, it would be right on 100.0%" in wrong


def test_imagenets_ids_are_shown_as_words_and_may_still_be_asked_for(searched):
    names = ("n01440764", "n02102040", "n03028079")
    write_images("synsets", dict.fromkeys(names, 2))
    audit = lx.audit(stamp_model(names), "synsets", classes=names[2], **QUICK)
    assert list(audit.table.index) == ["tench", "English springer", "church"]
    assert searched == ["church"]


def test_new_results_replace_the_old_crops_and_keep_a_users_files(searched):
    lx.audit(stamp_model(), "photos", "audit", **QUICK)
    own = [Path("audit", name) for name in ("notes.txt", "patches/1/mine.png")]
    stale = Path("audit/patches/7/00.png")
    for path in (*own, stale):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    lx.audit(stamp_model(), "photos", "audit", **QUICK)
    assert all(path.exists() for path in own)
    assert not stale.parent.exists()


def test_a_folder_of_anything_else_is_refused_and_left_alone(searched):
    lx.audit(stamp_model(), "photos", "audit", **QUICK)
    before = results(".")

    def refuse(message, model=None, data="photos", out="audit", **options):
        with pytest.raises(lx.InputError, match=message):
            lx.audit(model or stamp_model(), data, out, **QUICK | options)

    refuse("another classifier", stamp_model(reliance=19))
    refuse("seed = 0, not 1", seed=1)
    refuse("resize = crop, not squash", data=Folder(root="photos", resize="squash"))
    refuse("already in use", out="photos")
    refuse("no audit.json", out="new", baseline="photos")
    refuse("max_classes is 0", out="new", max_classes=0)
    refuse("not a class", out="new", classes="dog")
    refuse("does not fit", out="new", methods="rollout")
    assert results(".") == before
    assert not Path("new").exists()
    Path("photos/bee/21.png").rename("photos/bee/22.png")
    refuse("other images")
    Path("photos/bee/22.png").rename("photos/bee/21.png")
    shutil.move("audit/steps/classes", "elsewhere")
    Path("audit/steps/classes").symlink_to(Path("elsewhere").resolve())
    refuse("is a link")
    Path("audit/audit-start.json").write_text("{")
    refuse("cannot be read")


@pytest.mark.parametrize("name", ["audit.json", "predictions.csv", "regions.csv"])
def test_a_file_that_is_cut_short_is_named(name, real):
    shutil.copytree(real[0] / "audit", "audit")
    Path("audit", name).write_bytes(Path("audit", name).read_bytes()[:-9])
    with pytest.raises(lx.InputError, match=f"{name} is damaged"):
        lx.load_audit("audit")


def test_nothing_is_left_without_out_and_crops_are_not_taken_for_images(searched, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").resolve()))
    before = sorted(Path().rglob("*"))
    unsaved = lx.audit(stamp_model(), "photos", **QUICK)
    assert sorted(Path().rglob("*")) == before
    assert unsaved.patches[1]
    for _ in range(2):
        inside = lx.audit(stamp_model(), "photos", "photos/audit", **QUICK)
        pd.testing.assert_frame_equal(inside.predictions, unsaved.predictions)


def test_a_second_audit_says_what_has_changed(searched):
    def changes(reliance, baseline, data="photos", **options):
        model = stamp_model(reliance=reliance)
        audit = lx.audit(model, data, baseline=baseline, **QUICK | options)
        assert all(line in repr(audit) for line in audit.changes["summary"])
        keys = ("status", "finding", "before", "after")
        return audit, [tuple(one[key] for key in keys) for one in audit.changes["findings"]]

    first = lx.audit(stamp_model(), "photos", "first", **QUICK)
    Path("photos/bee/00.png").unlink()
    weaker, found = changes(2, "first", classes="bee")
    assert found == [("not_flagged", 1, 0.8, 0.08)]
    earlier = first.predictions.query("id != 'bee/00.png'")["correct"].mean()
    scores = [weaker.changes[key] for key in ("shared_images", "before", "after")]
    assert scores == pytest.approx([67, earlier, weaker.accuracy])
    assert earlier > weaker.accuracy
    assert changes(0, first)[1] == [("not_flagged", 1, 0.8, 0)]
    again, found = changes(10, weaker)
    assert (found, again.changes["new"]) == ([], [1])
    assert changes(10, first)[1] == [("still_flagged", 1, 0.8, 0.4)]
    regions = first.findings[0].regions
    regions |= dict.fromkeys(regions, (0, 0, 0.1, 0.1))
    moved, found = changes(10, first)
    assert (found[0][0], len(moved.changes["new"])) == ("still_flagged", 1)
    assert moved.findings[found[0][1] - 1].in_baseline == 1
    first.patches.clear()
    lost, found = changes(10, first)
    assert (found[0][0], lost.changes["new"]) == ("not_found", [1])
    assert "the model may still use it" in repr(lost)
    shutil.copytree("photos", "others/test")
    apart, found = changes(10, first, "others")
    assert (found[0][0], apart.changes["before"]) == ("not_found", None)


def test_bad_files_and_lacking_classes_are_listed_and_the_rest_is_audited():
    write_images("photos", {"ant": 3, "bee": 3, "cows": 2})
    whole = Path("photos/ant/00.png").read_bytes()
    contents = {"cut.png": whole[:200], "empty.jpg": b"", "phone.heic": b"text"}
    for name, content in contents.items():
        Path("photos/bee", name).write_bytes(content)
    Path("photos/bee/gone.png").symlink_to("nowhere")
    with Path("photos/bee/bands.png").open("wb") as stream:
        np.save(stream, np.zeros((8, 8, 5), np.uint8))
    audit = lx.audit(stamp_model(), "photos", "audit", **QUICK)
    data, said = stored("audit")["data"], " ".join(audit.not_tested)
    assert set(data["unreadable"]) == {f"bee/{n}" for n in (*contents, "gone.png", "bands.png")}
    assert (data["lacking"], len(audit.predictions)) == ({"cows": 2}, 6)
    assert "5 images could not be used" in said
    assert "Did you mean 'cow'" in said
    with pytest.raises(lx.InputError, match=r"gone\.png"):
        lx.evaluate(stamp_model(), "photos")
    with pytest.raises(lx.InputError, match="'ant' is not among"):
        lx.audit(stamp_model(["x", "y"]), "photos")
    for path in Path("photos").glob("[ab]*/0*"):
        path.unlink()
    with pytest.raises(lx.InputError, match="No image can be used"):
        lx.audit(stamp_model(), "photos", **QUICK)


def test_a_table_may_list_a_file_that_is_gone_and_a_label_that_the_model_lacks():
    write_table("data", "multilabel")
    Path("data/images/03.png").unlink()
    audit = lx.audit(stamp_model(["ant", "bee"], task="multilabel"), "data/labels.csv", **QUICK)
    assert list(audit.contents["data"]["unreadable"]) == ["images/03.png"]
    assert list(audit.table.index) == ["ant"]
    assert "no output for “cow”" in audit.not_tested[0]


def test_one_class_still_gets_its_mistakes():
    write_images("photos", {"bee": 21})
    audit = lx.audit(stamp_model(), "photos", "audit", **QUICK)
    assert audit.verdict == "too_few_images"
    assert 0 < len(audit.mistakes) < 21
    assert "predicted as the class, and there are 0" in " ".join(audit.not_tested)


def test_only_held_out_images_are_audited():
    write_images("photos/train", {"bee": 12, "cow": 12})
    write_images("photos/test", {"ant": 2, "bee": 2}, WIDE)
    shutil.copy("photos/train/bee/00.png", "photos/test/bee/copy.png")
    audit = lx.audit(stamp_model(), "photos", **QUICK)
    expected = [f"test/{name}/0{at}.png" for name in ("ant", "bee") for at in (0, 1)]
    assert list(audit.predictions["id"]) == expected


def test_a_share_of_the_training_images_is_audited_only_for_want_of_others_and_says_so():
    write_images("photos/train", dict.fromkeys(COUNTS, 10), WIDE)
    drawn = lx.audit(stamp_model(), "photos", **QUICK)
    assert len(drawn.predictions) == 3
    assert "a share of the data's training images" in drawn.not_tested[0]
    for name in COUNTS:
        Path("photos/val", name).mkdir(parents=True)
        for path in sorted(Path("photos/train", name).iterdir())[:2]:
            path.rename(Path("photos/val", name, path.name))
    stated = lx.audit(stamp_model(), "photos", **QUICK)
    assert stated.predictions.id.str.startswith("val/").sum() == len(stated.predictions) == 6
    assert not any("training images" in sentence for sentence in stated.not_tested)


def test_the_images_that_a_model_was_trained_on_are_left_out():
    write_images("photos", {"ant": 10, "bee": 10})
    model, trained = stamp_model(), Folder(root="photos", test_fraction=0.3)
    model.history = trained.history_after_training()
    held_out = [sample.id for sample in trained.dataset("test").samples]
    assert list(lx.audit(model, "photos", **QUICK).predictions["id"]) == held_out


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any name")
def test_names_stay_text(searched, boxes):
    names = ['=1+1 <img src=x> "a"', "b\nVerdict: fine\r\x1b[2J", os.fsdecode(b"caf\xe9")]
    for old, new in zip(COUNTS, names, strict=True):
        Path("photos", old).rename(Path("photos", new))
    boxes |= {image.replace("ant", names[0]): box for image, box in boxes.items()}
    Path("photos", names[1], "00.png").rename(Path("photos", names[1], os.fsdecode(b"\xff.png")))
    audit = lx.audit(stamp_model(names), "photos", "audit", **QUICK)
    assert set(audit.predictions["label_name"]) == {*names[:2], r"caf\xe9"}
    assert rf"{names[1]}/\xff.png" in set(audit.predictions["id"]) >= set(audit.mistakes)
    assert set(audit.regions["class"]) == {names[0]} == {stored("audit")["findings"][0]["class"]}
    for table in ("predictions", "regions"):
        cells = pd.read_csv(f"audit/{table}.csv", dtype=str).stack()
        assert not cells.str.startswith("=").any()
        assert cells.str.startswith("'=").any()
    assert "\x1b" not in repr(audit)
    assert "\nVerdict" not in repr(audit)
    assert "<img src=x" not in audit._repr_html_() + Path("audit/audit.html").read_text()


def test_loggers_get_the_numbers_and_wandb_the_findings_and_the_page(searched):
    loggers = [CSVLogger("csv", "", ""), WandbLogger(save_dir="log")]
    audit = lx.audit(stamp_model(), "photos", logger=loggers, **QUICK)
    assert loggers[1].experiment.summary["verdict"] == "flagged"
    loggers[1].experiment.finish()
    logged = pd.read_csv("csv/metrics.csv").iloc[0]
    assert (logged["audit/accuracy"], logged["audit/flagged"]) == (pytest.approx(audit.accuracy), 1)
    media = next(Path("log/wandb").glob("offline-run-*/files/media"))
    table = json.loads(next(media.glob("table/audit/findings*")).read_text())
    assert table["data"][0][:5] == [1, "ant", "mark", True, audit.findings[0].summary]
    assert len(table["data"][0][-1]) == 6
    assert "A stamp" in next(media.glob("html/audit/*")).read_text()


def test_the_command_takes_the_options_of_the_data_the_model_and_wandb(searched, run, refused):  # noqa: F811
    args = ["audit", "photos", MODEL, "--method=ixg", "--class", "ant", "--out"]
    printed = run(*args, "a", "--data.limit", 30, "--image_size", 40, "--config", "wandb.yaml")
    assert printed.startswith("Verdict: flagged.")
    assert "Not tested:" in printed
    assert (stored("a")["data"]["images"], stored("a")["data"]["image_size"]) == (30, 40)
    assert list(Path("a/wandb").glob("offline-run-*/files/media/html/audit/*"))
    assert "is still flagged" in run(*args, "b", "--baseline", "a")
    assert main([*args[:4], "--class=bee", "--out=c", "--fail_if_flagged"]) == 0
    assert "--max_classes" in refused(*args, "d", "--max_class", 3)
    assert "label_column" in refused(*args, "d", "--data.label_colum", "x")
    assert "holds no runs" in refused("report", "a", "--out", "report")


def test_a_gate_does_not_pass_when_nothing_could_be_tested(capsys):
    write_images("few", dict.fromkeys(COUNTS, 3))
    args = ["audit", "few", MODEL, "--out=audit", "--method=ixg", "--accelerator=cpu"]
    assert main(args) == 0
    assert main([*args, "--fail_if_flagged"]) == 4
    assert "Going on with the audit in" in capsys.readouterr().err
