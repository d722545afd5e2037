import json
import sys
from pathlib import Path

import torch

ONE_SLURM_TASK = {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "1"}
ONE_SLURM_TASK |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
COMMAND = [sys.executable, "-m", "lightning_xai"]
SMALL = [
    "--data.limit=16",
    "--data.batch_size=8",
    "--data.image_size=32",
    "--trainer.accelerator=cpu",
]
BRIEF = [*SMALL, "--trainer.max_epochs=1"]
IA = ["fit", "--config", "ia.yaml", *BRIEF]
EA = ["fit", "--config", "ea.yaml", *BRIEF, "--earlier_stage.trainer.max_epochs=1"]


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def same_weights(first, second):
    first, second = (torch.load(path, weights_only=True)["state_dict"] for path in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
