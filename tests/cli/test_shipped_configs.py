import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import yaml

from lightning_xai.cli.configs import PACKAGED, packaged_names, read_config
from lightning_xai.models.building import build_network
from lightning_xai.models.published import Published, find_published
from tests.cli.shorthand import summary
from tests.data.layouts import write_all

pytestmark = pytest.mark.usefixtures("stages_in_process")

PUBLISHED = (
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "resnet50.tv_in1k",
    "vit_base_patch16_224.orig_in21k_ft_in1k",
    "vit_large_patch16_dinov3.lvd1689m",
)
# Drawing a page takes longer than these evaluations, and has its own tests.
NO_REPORT = SimpleNamespace(verdicts=[], files=["report.html"])


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One folder for all, so that stages are shared."""
    folder = tmp_path_factory.mktemp("runs")
    yield folder
    shutil.rmtree(folder)


def patch_size(config):
    own = config["model"]["init_args"]
    given = own.get("patch_size") or config.get("earlier_stage", {}).get("model.patch_size")
    return given or patch_size(read_config(PACKAGED / own["importance"]))


@pytest.fixture(autouse=True)
def _tiny_published_models(monkeypatch):
    """Stand a small network with random weights in for each one that would be downloaded."""

    def build(published, options, num_classes, size):
        count = 1000 if num_classes is None else num_classes
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return build_network(published.architecture, options, count, size)

    def find(source):
        if source in PUBLISHED:
            return find_published("test_resnet" if "resnet" in source else "test_vit")
        return find_published(source)

    monkeypatch.setattr(Published, "build", build)
    for module in ("architectures", "loading"):
        monkeypatch.setattr(f"lightning_xai.models.{module}.find_published", find)


def tiny_data(config, datasets):
    dataset = config.get("data", {}).get("class_path", "Synthetic")
    args = ["--data.num_workers=0", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    if dataset not in ("Synthetic", "Counting"):
        root = datasets / "my-images" if dataset == "Folder" else datasets
        args += [f"--data.root={root}", "--data.download=false"]
    if ".yaml" in json.dumps([config.get("model"), config.get("evaluation")]):
        args += ["--earlier_stage.trainer.max_epochs=1"]
    return [*args, "--data.limit=2"]


def keys(name):
    return read_config(PACKAGED / name).keys()


EVALUATED = [name for name in packaged_names() if "evaluation" in keys(name)]
FITTED = [
    name
    for name in packaged_names()
    if "model" in keys(name) or name not in (*EVALUATED, "data/coco.yaml")
]


@pytest.mark.parametrize("name", FITTED)
def test_every_shipped_config_fits(name, run, datasets, runs):
    config = read_config(PACKAGED / name)
    args = ["--config", name] if "model" in config else ["--config=ia.yaml", "--config", name]
    args += tiny_data(config, datasets)
    if name.startswith("paper/") and config["model"]["class_path"] in ("IA", "EA", "PA"):
        # Full-width networks are slow on a CPU, so they get images of 2×2 patches.
        assert config["data"]["init_args"]["image_size"] % patch_size(config) == 0
        args += [f"--data.image_size={2 * patch_size(config)}"]
    elif name.startswith(("paper/", "cpu/")) and not name.endswith(
        ("ia.yaml", "ea.yaml", "pa.yaml")
    ):
        args += ["--data.image_size=32", "--trainer.precision=32-true"]
    if "start_from" in config.get("model", {}).get("init_args", {}):
        args += ["--model.start_from=null"]
    run("fit", *args, f"--trainer.default_root_dir={runs}", "--run_dir=run")
    metrics = summary("run")["metrics"]
    assert (
        next(metrics[key] for key in ("test/loss", "test/kl", "test/deletion") if key in metrics)
        >= 0
    )
    dataset = config.get("data", {}).get("class_path", "Synthetic")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["class_path"].endswith(
        dataset
    )
    shutil.rmtree("run")


@pytest.mark.parametrize("name", [*EVALUATED, "data/coco.yaml"])
def test_every_shipped_config_evaluates(name, run, datasets, runs, monkeypatch):
    monkeypatch.setattr("lightning_xai.cli.evaluate.job.write_report", lambda *_: NO_REPORT)
    config = read_config(PACKAGED / name)
    args = ["--config", name, *tiny_data(config, datasets), "--evaluation.images=1"]
    if name == "data/coco.yaml":
        args += ["--evaluation.classifier=resnet50.a1_in1k", "--data.min_probability=0"]
    if "grid" in config.get("evaluation", {}):
        args += ["--config=data/imagenette.yaml", "--data.limit=4", "--data.image_size=16"]
    elif "/" in name:
        args += ["--data.image_size=32"]
    run("evaluate", *args, f"--trainer.default_root_dir={runs}", "--run_dir=run")
    scores = pd.read_parquet("run/scores.parquet")
    assert (
        scores.explainer.nunique() >= len(config.get("evaluation", {}).get("explainers", "a")) + 2
    )
    assert scores.groupby("explainer").value.count().all()
    shutil.rmtree("run")


@pytest.mark.parametrize(
    "name", [name for name in packaged_names() if name.endswith(("ea.yaml", "pa.yaml"))]
)
def test_a_second_stage_has_the_data_of_its_first_so_that_a_run_of_that_is_reused(name):
    second = read_config(PACKAGED / name)
    first = read_config(PACKAGED / second["model"]["init_args"]["importance"])
    if "data.crop_fraction" in second.get("earlier_stage", {}):
        second["data"]["init_args"]["crop_fraction"] = second["earlier_stage"]["data.crop_fraction"]
        first["data"]["init_args"].setdefault("crop_fraction", 1)
    assert second["data"] == first["data"]


def test_the_wheel_holds_every_config_and_finds_them_from_anywhere(tmp_path):
    checkout = Path(__file__).parents[2]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, checkout]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/lightning_xai/results/gallery.html").is_file()
    code = (
        "from lightning_xai.cli import configs; print(configs.PACKAGED, *configs.packaged_names())"
    )
    found = subprocess.run(
        [sys.executable, "-c", code], cwd="site", capture_output=True, text=True, check=True
    )
    assert found.stdout.split() == [str(tmp_path / "site/lightning_xai/configs"), *packaged_names()]
