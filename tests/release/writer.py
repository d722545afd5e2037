"""Writes a release's archive: tiny runs of each kind, and what that release made of them.

Run it with the release first on the path, in an empty folder whose name may be published:

    PYTHONPATH=RELEASE python writer.py ARCHIVE.tar.xz
"""

import json
import shutil
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from PIL import Image

from lightning_xai import load_classifier
from lightning_xai.cli.main import main
from lightning_xai.methods import Method

NARROW = {"widths": [8, 8], "strides": [4, 1]}
VIT = {"embed_dim": 8, "depth": 2, "num_heads": 2, "mlp_ratio": 1, "patch_size": 8}
CNN = {"channels": (8, 8, 8, 8), "stem_width": 8}
MODELS = {
    "cnn": ("Classification", {"architecture": "test_resnet", "architecture_options": CNN}),
    "vit": (
        "Classification",
        {"architecture": "vit_tiny_patch16_224", "architecture_options": VIT},
    ),
    "ia": (
        "IA",
        {"patch_size": 8, "embedding_size": 8}
        | {f"{net}_{k}": v for net in ("importance", "component") for k, v in NARROW.items()},
    ),
    "ea": ("EA", {"importance": "ia.yaml", "context_widths": [8], "context_strides": [1]}),
    "pa": (
        "PA",
        {"importance": "ia.yaml", "architecture": "test_resnet", "architecture_options": CNN},
    ),
    "bcos": ("BCos", {"depths": [1, 1], "widths": [8, 8], "stem_width": 8, "stem_size": 3}),
    "diffmask": ("DiffMask", {"classifier": "vit.yaml", "hidden_width": 8, "warmup_steps": 1}),
    "aha": (
        "AHA",
        {"classifier": "cnn.yaml", "width": 8, "grid_sizes": [4, 8], "points": 1}
        | {"metric_points": 3},
    ),
}
DATA = {"root": "images", "masks": "../masks", "image_size": 32, "batch_size": 8}
DATA |= {"resize": "squash", "crop_scale": 1.0}
ROWS = {
    "cnn": ["gradcam", "var:gradcam", "lrp", "gbp", "var:guidedgradcam", "rise,masks=16"],
    "vit": ["attngradcam", "rollout", "tis,masks=4", "diffmask.yaml"],
}
METRICS = ["region_attribution", "macro_iou", "deletion,points=5"]


def command(*args):
    assert main([str(arg) for arg in args]) == 0


def write_inputs():
    for label, name in enumerate(("ant", "bee", "cat")):
        for folder in ("images", "masks"):
            Path(folder, name).mkdir(parents=True)
        for index in range(12):
            draw = np.random.default_rng([label, index])
            pixels = draw.integers(0, 8, (8, 8, 3), np.uint8).repeat(4, 0).repeat(4, 1) * 16
            mask, (top, left) = np.zeros((32, 32), np.uint8), draw.integers(0, 20, 2)
            mask[top : top + 12, left : left + 12] = 255
            pixels[..., label] += mask // 2
            Image.fromarray(pixels).save(f"images/{name}/{index}.png")
            Image.fromarray(mask).save(f"masks/{name}/{index}.png")
    shared = {"seed_everything": 0, "data": {"class_path": "Folder", "init_args": DATA}}
    shared["trainer"] = {"max_epochs": 1, "accelerator": "cpu", "devices": 1}
    files = {
        name: shared | {"model": {"class_path": method, "init_args": options}}
        for name, (method, options) in MODELS.items()
    }
    for name, rows in ROWS.items():
        plan = {"classifier": f"{name}.yaml", "explainers": rows, "metrics": METRICS, "images": 3}
        files[f"{name}-scores"] = shared | {"evaluation": plan}
    for name, line in (("seeds", "fit ea"), ("scored-seeds", "evaluate cnn-scores")):
        verb, config = line.split()
        files[name] = {
            "method": "grid",
            "command": ["lightning_xai", verb, f"--config={config}.yaml", "${args}"],
            "parameters": {"seed_everything": {"values": [0, 1]}},
        }
    for name, content in files.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(content))


def outputs(folder):
    """Return a run's logits and, if it explains, its maps, for two fixed images."""
    images = torch.linspace(0, 60, 2 * 3 * 32 * 32).sin().view(2, 3, 32, 32) / 2 + 0.5
    with torch.no_grad():
        found = {"logits": load_classifier(folder)(images).tolist()}
    method = Method.load_from_checkpoint(folder)
    if hasattr(method, "attribute"):
        found["maps"] = method.attribute(images, torch.tensor([[0], [2]])).tolist()
    return found


def write_runs():
    for name in MODELS:
        command("fit", f"--config={name}.yaml", f"--run_dir=runs/{name}")
    for name in ROWS:
        command("evaluate", f"--config={name}-scores.yaml", f"--run_dir=runs/{name}-scores")
    command("test", "--ckpt_path=runs/pa", "--model.threshold=0.5", "--run_dir=runs/pa-test")
    for name in ("seeds", "scored-seeds"):
        command("sweep", f"{name}.yaml", f"--out={name}")
    # Two runs that were killed, and what this release makes of them when they go on.
    longer = ["fit", "--config=vit.yaml", "--trainer.max_epochs=2", "--run_dir=killed/vit"]
    start = Method.on_train_epoch_start

    def dying(self):
        assert self.current_epoch == 0
        start(self)

    with mock.patch.object(Method, "on_train_epoch_start", dying), suppress(AssertionError):
        command(*longer)
    shutil.copytree("runs/cnn-scores", "killed/cnn-scores")
    for file in (Path("killed/cnn-scores/summary.json"), min(Path("killed").glob("*/images/*"))):
        file.unlink()
    shutil.copytree("killed/vit", "ended")
    command("fit", "--run_dir=ended", "--resume")
    expected = {name: outputs(f"runs/{name}") for name in MODELS}
    expected["ended"] = json.loads(Path("ended/summary.json").read_text())["metrics"]
    Path("expected.json").write_text(json.dumps(expected | {"folder": str(Path.cwd())}))
    shutil.rmtree("ended")
    command("report", "runs", "--out=report")


def pack(archive):
    def kept(member):
        member.uname = member.gname = ""
        skipped = member.name.endswith(("report.html", "logs", "figures", ".stages"))
        return None if skipped else member

    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=kept)


if __name__ == "__main__":
    write_inputs()
    write_runs()
    pack(sys.argv[1])
