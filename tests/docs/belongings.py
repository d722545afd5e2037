"""What the pages assume that a reader has: images, datasets, weights and trained runs."""

import contextlib
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import timm
import torch

from tests.data import layouts
from tests.docs import commands

#: The command that gives each run which a page may name without making it.
RUNS = {
    "classification-synthetic-seed0": "fit --config classifier.yaml",
    "ia-synthetic-seed0": "fit --config ia.yaml",
    "ia-synthetic-seed1": "fit --config ia.yaml --seed_everything 1",
    "pa-synthetic-seed0": "fit --config pa.yaml",
    "aha-synthetic-seed0": "fit --config aha.yaml",
    "diffmask-pets-seed0": "fit --config cpu/pets_diffmask.yaml",
    "evaluate-synthetic-seed0": "evaluate --config evaluate.yaml "
    "--evaluation.explainers=[gradcam] --evaluation.metrics=[pointing_game]",
}
#: What stands for the reader's own folders, and for the architecture of their weights.
STAND_INS = {
    r"~/": "",
    r"\bDIR\b": "data",
    r"\bRUN\b": "runs/ia-synthetic-seed0",
    r"\bresnet18\b(?!\.)": "test_resnet",
}


def write_files(home):
    """Write everything but the runs."""
    data = home / "data"
    for write in (layouts.write_pets, layouts.write_cub, layouts.write_imagenette):
        write(data)
    # A grid needs four classes.
    with patch.dict(layouts.SYNSETS, n02102040=(217, 0)):
        layouts.write_imagenet(data)
    for split, count in (("train", 4), ("test", 1)):
        leaves = layouts.write_class_folders(
            data / "leaves" / split, {"healthy": 0, "diseased": 1}, count
        )
        for path in list(leaves.rglob("*.jpg")):
            path.rename(path.with_suffix(".png"))
    (home / "datasets").symlink_to(data)
    layouts.write_my_images(home, 4)
    for path in ("cat.jpg", "photos/cat.jpg", "scans/first.png"):
        layouts.save(home / path, layouts.picture(5))
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), home / "weights.pt")
    layouts.write_lines(home / "classes.txt", ["ant", "bee", "cow"])
    return home


def link_files(home):
    """Put those files in the working folder."""
    for path in home.iterdir():
        if path.name != "runs":
            Path(path.name).symlink_to(path)


def fetch_runs(text, home):
    """Copy in the runs that an example names and lacks. Each is trained once, in ``home``."""
    text = text.replace("report runs ", "report runs/ia-synthetic-seed0 ")
    for pattern in re.findall(r"[a-z]+-[a-z]+-seed[\d?]", text):
        for name in filter(re.compile(pattern.replace("?", ".")).fullmatch, RUNS):
            run = Path("runs", name)
            if not (home / run).exists():
                with contextlib.chdir(home):
                    commands.run(RUNS[name].split())
            if not run.exists():
                shutil.copytree(home / run, run)
