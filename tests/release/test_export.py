"""Exports of the release's runs, whose logits and maps that release has stored."""

import json
import os
import re
import shutil
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
import safetensors.torch
import torch
import yaml
from huggingface_hub import errors

import lightning_xai as lx
from lightning_xai.methods import AHA, Learned
from tests.cli.shorthand import contents, summary
from tests.release.writer import MODELS, outputs

PHOTO = "images/ant/0.png"


def assert_as_released(source, stored):
    found = outputs(source)
    assert found.keys() == stored.keys()
    for part, values in stored.items():
        torch.testing.assert_close(
            torch.tensor(found[part]), torch.tensor(values), rtol=1e-4, atol=1e-5
        )


def edit(folder, change):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    change(config["lightning_xai"])
    path.write_text(json.dumps(config))


@pytest.fixture
def hub(monkeypatch):
    """The folder "published" is owner/shared. As in the Hub's cache, each file becomes a link."""

    def download(name, filename, revision):
        stored, link = Path("published", filename).absolute(), Path("snapshot", filename).absolute()
        if name != "owner/shared" or not stored.exists():
            raise errors.EntryNotFoundError(filename)
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(stored)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


@pytest.mark.parametrize("name", MODELS)
def test_an_export_stands_alone_and_names_no_path(name, expected, tmp_path):
    lx.export(f"runs/{name}", "shared")
    shutil.rmtree("runs")
    Path("shared").rename("moved")
    assert_as_released("moved", expected[name])
    files = contents("moved")
    assert {path.suffix for path in files} == {".json", ".safetensors", ".md"}
    for private in (str(tmp_path), expected["folder"], "runs/"):
        assert not any(private.encode() in content for content in files.values())


@pytest.mark.parametrize("name", ["ia", "diffmask", "aha"])
@pytest.mark.usefixtures("hub")
def test_it_loads_by_its_id_on_the_hub_and_the_card_shows_how(name, expected, run):
    run("export", f"runs/{name}", "--out=published")
    before = lx.explain(None, PHOTO, methods=f"runs/{name}", progress=False)
    shutil.rmtree("runs")
    assert_as_released("owner/shared", expected[name])
    (code,) = re.findall(r"(?s)```python\n(.*?)```", Path("published/README.md").read_text())
    code = code.replace("EXPORT", "hf-hub:owner/shared").replace("photo.jpg", PHOTO)
    exec(code.replace("lx.explain", "found = lx.explain").replace(".plot()", ""), shown := {})
    maps = shown["found"]["hf-hub:owner/shared"].values
    torch.testing.assert_close(maps, before[f"runs/{name}"].values)


@pytest.mark.usefixtures("hub")
def test_an_export_is_a_row_of_a_table_and_takes_options(run, refused):
    run("export", "runs/aha", "--out=published")
    rows = {"run": "runs/aha,refine_steps=1", "export": "owner/shared,refine_steps=1"}
    table = lx.evaluate("runs/cnn", "images", rows, "deletion,points=3", progress=False).table
    assert table.loc["export"].item() == table.loc["run"].item()
    explain = "explain", PHOTO, "--out=maps"
    assert "another classifier" in refused(*explain, "--model=runs/vit", "--method=owner/shared")
    assert "no lightning_xai export" in refused(*explain, "--method=owner/other")


@pytest.mark.parametrize(("method", "diverging"), [("runs/aha", False), ("ixg", True)])
def test_a_low_rank_of_aha_is_not_drawn_as_evidence_against_the_class(method, diverging):
    found = lx.explain("runs/cnn", PHOTO, method, out="maps", progress=False)
    assert found[method].values.min() < 0
    assert any("Blue: against" in text.get_text() for text in found.plot().texts) == diverging
    lx.evaluate("runs/cnn", "images", method, "deletion,points=3", progress=False).report("table")
    for page in ("maps/index.html", "table/report.html"):
        assert ('"cover diverging"' in Path(page).read_text(encoding="utf-8")) == diverging


def test_the_card_has_the_runs_scores_its_caveat_and_its_names_as_text():
    card = (lx.export("runs/diffmask", "shared") / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "lightning_xai"
    assert f"| kl | {summary('runs/diffmask')['metrics']['test/kl']:.4g} |" in card
    assert "| The share of patches that DiffMask keeps" in card
    assert f"mean KL divergence of {Learned('shared').method.hparams['margin']:g} |" in card
    assert "Do not trust its maps" in card
    assert Learned("shared").caveat == Learned("runs/diffmask").caveat

    edit("shared/classifier", lambda it: it["settings"]["class_names"].__setitem__(0, "<b>|*"))
    card = (lx.export("shared/classifier", "again") / "README.md").read_text()
    assert r"&lt;b&gt;\|\*" in card
    assert "No test scores" in card


def test_the_card_of_pa_says_what_it_blanks():
    card = (lx.export("runs/pa", "shared") / "README.md").read_text()
    assert f"importance is below {Learned('shared').method.hparams['threshold']:g} |" in card


def test_training_images_stay_known_but_nothing_shows_what_they_look_like(run):
    run("fit", "--config=ia.yaml", "--run_dir=new")
    run("export", "new", "--out=shared")
    assert set(safetensors.torch.load_file("shared/splits.safetensors")) == {"0.hashes", "0.ranks"}
    scored = [
        set(lx.evaluate(model, "images", "saliency", "passes", progress=False).scores["id"])
        for model in ("new", "shared")
    ]
    assert scored[0] == scored[1]
    assert len(scored[1]) == summary("new")["data"]["test"]["images"]


def test_a_run_of_the_release_is_still_tested_on_its_own_test_images(run):
    run("export", "runs/ia", "--out=shared")
    run("test", "--config=ia.yaml", "--ckpt_path=shared", "--run_dir=again")
    before, now = (pd.read_csv(f"{folder}/predictions.csv") for folder in ("runs/ia", "again"))
    pd.testing.assert_frame_equal(now[before.columns], before, rtol=1e-3)


def test_an_exported_ia_is_a_first_stage_and_no_run_to_continue(run, refused):
    run("export", "runs/ia", "--out=shared")
    run("fit", "--config=ea.yaml", "--model.importance=shared", "--run_dir=second")
    assert summary("second")["metrics"] == pytest.approx(summary("runs/ea")["metrics"], abs=1e-3)
    assert "It started" not in Path("second/report.html").read_text(encoding="utf-8")
    run("fit", "--config=ia.yaml", "--model.important_share=0.25", "--run_dir=told")
    run("export", "told", "--out=told-shared")
    run("fit", "--config=ea.yaml", "--model.importance=told-shared", "--run_dir=third")
    assert "about 25% of the patches" in Path("third/report.html").read_text(encoding="utf-8")
    card = Path("told-shared/README.md").read_text(encoding="utf-8")
    assert "About 25% of the patches" in card
    assert "most common class" in card
    assert "is an export" in refused("fit", "--config=ia.yaml", "--ckpt_path=shared")


def test_a_classifier_from_a_file_of_weights_is_left_out_and_asked_for(tmp_path):
    network = lx.load_classifier("runs/cnn").network
    module = AHA(network, image_size=32, width=8).eval()
    module.source = str(tmp_path / "private.pt")
    torch.save(network.state_dict(), module.source)
    assert "private" not in (lx.export(module, "shared") / "config.json").read_text()
    with pytest.raises(lx.InputError, match="classifier=model"):
        Learned("shared")
    again, images = Learned("shared", settings={"classifier": network}), torch.rand(1, 3, 32, 32)
    targets = torch.tensor([[1]])
    assert again.method.attribute(images, targets).equal(module.attribute(images, targets))


DAMAGE = {
    "lacks model.safetensors": lambda: Path("shared/model.safetensors").unlink(),
    "lacks config.json": lambda: Path("shared/config.json").unlink(),
    "damaged. Copy": lambda: os.truncate("shared/model.safetensors", 1000),
    "lacks classifier/config.json": lambda: shutil.rmtree("shared/classifier"),
    "git lfs pull": lambda: Path("shared/model.safetensors").write_text("version https://git-lfs"),
    "not a readable JSON": lambda: Path("shared/config.json").write_text("{"),
    "malformed": lambda: edit("shared", lambda it: it.pop("history")),
    "Upgrade lightning_xai": lambda: edit("shared", lambda it: it.update(format_version=2)),
    "never imports code": lambda: edit("shared", lambda it: it.update(method="marker.Method")),
    "function marker:make": lambda: edit(
        "shared", lambda it: it["settings"].update(classifier="marker:make")
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_export_is_refused_and_runs_no_code(message, refused):
    Path("marker.py").write_text("open('imported', 'w')")
    lx.export("runs/aha", "shared")
    DAMAGE[message]()
    assert message in refused("explain", PHOTO, "--method=shared", "--out=maps")
    assert not Path("imported").exists()


def test_nothing_is_overwritten_and_a_refusal_leaves_no_folder(refused):
    before = contents("runs")
    assert "already in use" in refused("export", "runs/ia", "--out=runs/ea")
    assert "holds no checkpoints" in refused("export", "images", "--out=shared")
    assert contents("runs") == before
    assert not Path("shared").exists()
