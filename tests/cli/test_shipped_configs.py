import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from lightning_xai.cli.configs import PACKAGED, packaged_names, read_config
from tests.cli.shorthand import summary
from tests.data.layouts import write_all

pytestmark = pytest.mark.usefixtures("stages_in_process")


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


@pytest.mark.parametrize("name", packaged_names())
def test_every_shipped_config_runs(name, run, datasets, runs):
    config = read_config(PACKAGED / name)
    args = ["--config", name] if "model" in config else ["--config=ia.yaml", "--config", name]
    dataset = config.get("data", {}).get("class_path", "Synthetic")
    if dataset != "Synthetic":
        root = datasets / "my-images" if dataset == "Folder" else datasets
        args += [f"--data.root={root}", "--data.download=false"]
    if "importance" in config.get("model", {}).get("init_args", {}):
        args += ["--earlier_stage.trainer.max_epochs=1"]
    if name.startswith("paper/"):
        # Full-width networks are slow on a CPU, so they get images of 2×2 patches.
        assert config["data"]["init_args"]["image_size"] % patch_size(config) == 0
        args += [f"--data.image_size={2 * patch_size(config)}"]
    args += ["--data.limit=2", "--data.num_workers=0", "--trainer.max_epochs=1"]
    run("fit", *args, f"--trainer.default_root_dir={runs}", "--run_dir=run")
    assert summary("run")["metrics"]["test/loss"] > 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["class_path"].endswith(
        dataset
    )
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
