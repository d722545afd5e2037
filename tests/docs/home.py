"""What the pages assume that a reader has: images, datasets, models and trained runs.

Nothing in the package is patched to make the examples fast. A name is looked up as a path before
anywhere else, so the reader's folder holds a tiny model under each published name, and a small copy
of each config that an example changes.
"""

import contextlib
import json
import re
import shutil
from pathlib import Path

import timm
import torch
import yaml
from safetensors.torch import save_file

from lightning_xai.cli.main import main
from tests.data import layouts
from tests.docs.examples import ROOT

MODELS = {
    "resnet18.a1_in1k": "test_resnet",
    "resnet50.a1_in1k": "test_resnet",
    "google/vit-base-patch16-224": "test_vit",
}
SMALL_CONFIGS = ("aha", "classifier", "ea", "evaluate", "ia", "pa")
IA, CLASSIFIER = "ia-synthetic-seed0", "classification-synthetic-seed0"
#: The config of each run that a page may name without making it.
RUNS = {
    CLASSIFIER: "classifier.yaml",
    IA: "ia.yaml",
    "pa-synthetic-seed0": "pa.yaml",
    "aha-synthetic-seed0": "aha.yaml",
}
#: The run that a text needs without naming it. A missing stage would take a process of its own.
IMPLIED = {
    "ea.yaml": IA,
    "pa.yaml": IA,
    "report runs": IA,
    "aha.yaml": CLASSIFIER,
    "evaluate.yaml": CLASSIFIER,
}
#: What stands for the reader's home, and for the architecture of their weights.
STAND_INS = {r"~/": "", r"\bresnet18\b(?!\.)": "test_resnet"}


def write_home(home):
    """Write everything but the runs."""
    data = home / "data"
    layouts.write_pets(data)
    # A grid needs four classes.
    classes = dict(list(layouts.IMAGENETTE.items())[:4])
    layouts.write_class_folders(data / "imagenet" / "val", classes, 1)
    for split, count in (("train", 4), ("test", 1)):
        layouts.write_class_folders(data / "leaves" / split, {"healthy": 0, "diseased": 1}, count)
    # Classes that both an ImageNet model and the reader's own weights know.
    classes = {"ant": 0, "bee": 1, "goldfish": 2}
    layouts.write_class_folders(home / "my-images", classes, 6)
    layouts.write_lines(home / "classes.txt", classes)
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), home / "weights.pt")
    for path in ("cat.jpg", "photos/cat.jpg"):
        layouts.save(home / path, layouts.picture(5))
    for name, architecture in MODELS.items():
        _write_model(home / name, architecture)
    for name in SMALL_CONFIGS:
        _write_small_config(home / f"{name}.yaml")
    return home


def _write_model(folder, architecture):
    folder.mkdir(parents=True)
    options = {"img_size": 32} if "vit" in architecture else {}
    save_file(timm.create_model(architecture, **options).state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (folder / "config.json").write_text(json.dumps(config))


def _write_small_config(path):
    config = yaml.safe_load((ROOT / "configs" / path.name).read_text())
    config["data"]["init_args"] |= {"image_size": 32, "limit": 4}
    config.setdefault("trainer", {}).update(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0)
    if "evaluation" in config:
        config["evaluation"] |= {"explainers": ["gradcam"], "metrics": ["deletion"], "images": 2}
    path.write_text(yaml.safe_dump(config))


def link_files(home):
    """Put the reader's files in the working folder."""
    for path in home.iterdir():
        if path.name != "runs":
            Path(path.name).symlink_to(path)


def fetch_runs(text, home):
    """Copy in the runs that an example needs. Each is trained once, in ``home``."""
    implied = [run for words, run in IMPLIED.items() if re.search(rf"(?<![\w/]){words}", text)]
    for name in [*implied, *(name for name in RUNS if name in text)]:
        run = Path("runs", name)
        fetch_runs(RUNS[name], home)
        if not (home / run).exists():
            with contextlib.chdir(home):
                assert main(["fit", "--config", RUNS[name]]) == 0
        if not run.exists():
            shutil.copytree(home / run, run)
