"""How ``evaluate`` and ``report`` grow with the number of images."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
import timm
import torch
import yaml

from benchmarks.agreement import DisagreementError, agree
from benchmarks.setting import TINY_MODEL, Setting
from benchmarks.table import Row, counted, round_ratios, with_range
from benchmarks.timing import race
from lightning_xai.data.datasets.synthetic import CLASS_NAMES
from lightning_xai.results.report import write_report


def ten_times_the_images(setting: Setting) -> Iterator[Row]:
    """Both commands on the built-in data, with a model so cheap that it hides nothing.

    Each ``evaluate`` runs once, in a process of its own, and is timed after its imports.
    """
    few = setting.count(100, tiny=4)
    with TemporaryDirectory() as name:
        folder = Path(name)
        config = _write_config(setting, folder)
        runs = [folder / "few", folder / "many"]
        small, large = (
            _evaluate(config, run, count) for run, count in zip(runs, (few, 10 * few), strict=True)
        )
        difference = _same_scores(*runs)
        many, peer = counted(10 * few), counted(few)
        ratio = large["seconds"] / small["seconds"]
        each = (large["seconds"] - small["seconds"]) / (9 * few)
        yield Row(
            f"`evaluate`, {many}",
            peer,
            large["seconds"],
            small["seconds"],
            f"{ratio:.2f}× as long; {1000 * each:.0f} ms for each further image",
            "≤ 11×",
            ratio <= 11,
            difference=difference,
        )
        before, after = small["peak"] / 1e6, large["peak"] / 1e6
        growth = 100 * (after / before - 1)
        yield Row(
            f"Peak memory of `evaluate`, {many}",
            peer,
            result=f"{growth:+.1f}%: {after:.0f} against {before:.0f} MB",
            target="≤ +15%",
            met=growth <= 15,
        )
        short, long = race(
            [partial(write_report, [run], folder / f"report-{run.name}") for run in runs],
            setting.rounds(2),
        )
    ratios = round_ratios(long, short)
    result = with_range(ratios, ".2f", "× as long")
    met = median(ratios) <= 11
    yield Row(f"`report`, {many}", peer, long.median, short.median, result, "≤ 11×", met)


def _write_config(setting: Setting, folder: Path) -> Path:
    weights, path = folder / "weights.pt", folder / "scaling.yaml"
    network = timm.create_model(TINY_MODEL, num_classes=len(CLASS_NAMES), zero_init_last=False)
    torch.save(network.state_dict(), weights)
    devices = 1 if setting.device.type == "cpu" else [setting.device.index or 0]
    config = {
        "seed_everything": 0,
        "evaluation": {
            "classifier": str(weights),
            "classifier_options": {"architecture": TINY_MODEL, "class_names": list(CLASS_NAMES)},
            "explainers": ["ixg"],
            "metrics": ["deletion,points=3", "region_attribution"],
        },
        # A cache of the images is meant to grow with them.
        "data": {"class_path": "Synthetic", "init_args": {"image_size": 96, "cache": False}},
        "trainer": {"accelerator": setting.device.type, "devices": devices},
    }
    path.write_text(yaml.safe_dump(config), encoding="utf-8")
    return path


def _evaluate(config: Path, run: Path, images: int) -> dict[str, float]:
    args = ["evaluate", f"--config={config}", f"--run_dir={run}", f"--data.test_size={images}"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.measured", *args],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"evaluate ended with status {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _same_scores(few: Path, many: Path) -> float:
    """Check that the larger run has ten times the scores, and the smaller one's among them."""
    keys = ["id", "explainer", "target", "metric"]
    small, large = (pd.read_parquet(run / "scores.parquet") for run in (few, many))
    both = small.merge(large, on=keys)
    if not len(large) == 10 * len(small) == 10 * len(both):
        raise DisagreementError(
            f"the runs have {len(small)} and {len(large)} scores, of which {len(both)} are shared"
        )
    return agree(*(torch.tensor(both[name].to_numpy()) for name in ("value_x", "value_y")), 1e-5)
