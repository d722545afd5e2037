from pathlib import Path

import pytest
import yaml

from tests.cli.shorthand import BRIEF, EA, IA, summary
from tests.data.layouts import write_my_images


def trained_ias():
    return sorted(path.name for path in Path("runs").glob("ia-*"))


@pytest.mark.usefixtures("stages_in_process")
def test_a_stage_is_reused_only_with_the_same_settings(run):
    run(*IA)
    assert "Reusing runs/ia-synthetic-seed0" in run(*EA, "--trainer.enable_progress_bar=false")
    assert "Reusing" in run(*EA, "--data.crop_fraction=0.8", "--earlier_stage.data.crop_fraction=1")
    run(*EA, "--seed_everything=1")
    run(*EA, "--data.shortcut=true")
    run(*EA, "--earlier_stage.model.patch_size=16")
    assert len(trained_ias()) == 4
    assert summary("runs/ia-synthetic-seed1")["seed"] == 1


@pytest.mark.usefixtures("stages_in_process")
def test_a_stage_with_its_own_data_shares_the_images_and_keeps_its_views(run, tmp_path):
    write_my_images(tmp_path)
    images = ["--config=data/folder.yaml", "--data.root=my-images", "--data.image_size=32"]
    brief = [*images, "--data.limit=4", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    run("fit", "--config=ia.yaml", *brief)
    views = ["batch_size=2", "cache=true", "color_jitter=0.1", "crop_fraction=0.9"]
    views += ["crop_scale=0.5", "flip=false", "resize=squash"]
    own = ["--earlier_stage.data=own", "--earlier_stage.trainer.max_epochs=1"]
    printed = run("fit", "--config=ea.yaml", *brief, *own, *(f"--data.{view}" for view in views))
    assert "Reusing runs/ia-folder-seed0" in printed


@pytest.mark.usefixtures("stages_in_process")
def test_training_the_stage_first_changes_nothing_in_the_second(run):
    run(*EA, "--run_dir=a")
    run(*EA, "--run_dir=b")
    run("fit", "--config=a/config.yaml", "--run_dir=c")
    assert summary("a")["metrics"] == summary("b")["metrics"] == summary("c")["metrics"]
    assert len(trained_ias()) == 1


@pytest.mark.usefixtures("stages_in_process")
def test_a_stage_is_trained_again_when_the_images_change(run, tmp_path):
    write_my_images(tmp_path)
    args = [
        *EA[:3],
        "--config=data/folder.yaml",
        "--data.root=my-images",
        *EA[3:],
        "--data.limit=null",
    ]
    run(*args)
    next(Path("my-images").rglob("*.jpg")).unlink()
    assert "Reusing" not in run(*args)
    assert all(summary(f"runs/{name}")["data"]["digest"] for name in trained_ias())
    assert len(trained_ias()) == 2


def test_a_stage_can_be_a_run_folder_or_a_checkpoint(run):
    run(*IA, "--run_dir=first")
    for source in ("first", "first/checkpoints/best.ckpt"):
        run("fit", "--config=ea.yaml", *BRIEF, "--model.importance", source)
    assert not trained_ias()
    maps = {
        summary(folder)["metrics"]["test/sparsity"] for folder in ("first", *Path("runs").iterdir())
    }
    assert len(maps) == 1


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--model.dropout=2", "dropout is 2"),
        ("--model.importance=classifier.yaml", "does not train IA"),
        ("--model.importance=iaa.yaml", "Did you mean 'ia.yaml'"),
        ("--earlier_stage.data.limit=4", "share their data"),
        ("--earlier_stage.data=Pets", "give 'own'"),
        ("--earlier_stage.model.patch_size=5", "do not divide"),
    ],
)
def test_a_mistake_is_refused_before_the_stage_is_trained(option, cause, refused):
    assert cause in refused(*EA, option)
    assert not Path("runs").exists()


def test_under_an_outside_launcher_the_command_to_run_first_works(run, refused, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lightning_xai.experiments.stages.launched_outside", lambda: True)
        command = refused(*EA).splitlines()[-1].split()
    run(*command[1:])
    assert "Reusing" in run(*EA)


def test_a_second_stage_is_known_by_the_weights_of_its_first(run, refused):
    run(*IA, "--run_dir=first")
    second = ["--config=ea.yaml", *BRIEF, "--model.importance=first"]
    run("fit", *second)
    Path("first").rename("old")
    run(*IA, "--run_dir=first", "--model.lr=0.1")
    assert "no finished run" in refused("test", *second)
    assert "another IA" in refused("fit", *second, "--ckpt_path=runs/ea-synthetic-seed0")


@pytest.mark.usefixtures("stages_in_process")
def test_options_for_the_stage_add_to_those_of_the_recipe(run):
    Path("recipe.yaml").write_text("earlier_stage: {model.patch_size: 16, model.lr: 0.1}")
    options = ["--earlier_stage.model.lr=0.02", "--earlier_stage.model.embedding_size", "8"]
    run("fit", "--config=recipe.yaml", *EA[1:], *options)
    config = yaml.safe_load(Path("runs/ia-synthetic-seed0/config.yaml").read_text())
    model = config["model"]["init_args"]
    assert (model["patch_size"], model["lr"], config["trainer"]["max_epochs"]) == (16, 0.02, 1)
    assert model["embedding_size"] == 8
