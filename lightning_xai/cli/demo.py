"""``lightning_xai demo``: train a small model with a shortcut, compare methods, and audit it."""

import argparse
from pathlib import Path

from lightning_xai import api
from lightning_xai.auditing.folder import PAGE
from lightning_xai.cli import COMMANDS
from lightning_xai.cli.runs import exit_status, run
from lightning_xai.cli.short_evaluate import data_module
from lightning_xai.core.configs import read_config
from lightning_xai.experiments.configs import PACKAGED
from lightning_xai.results import Run

_PROG = "lightning_xai demo"


def demo(args: list[str]) -> int:
    """Run the command. Run again, it goes on where it stopped."""
    parser = argparse.ArgumentParser(
        _PROG,
        description=COMMANDS["demo"],
        epilog="Other options go to 'lightning_xai evaluate --config demo.yaml'.",
        allow_abbrev=False,
    )
    parser.add_argument("--out", default="demo", metavar="DIR", help="Where it all goes (demo).")
    options, passed = parser.parse_known_args(args)
    out = Path(options.out).expanduser()
    comparison, audit = Run(out / "comparison"), out / "audit"
    places = [f"--trainer.default_root_dir={out}", f"--run_dir={comparison.folder}"]
    places += ["--resume"] * out.exists()
    # On several devices, Lightning would start this whole command again for each.
    settings = [f"--config={PACKAGED / 'demo.yaml'}", *passed, "--trainer.devices=1"]
    print("1. Which method finds the coloured disc, whose texture is the class?\n", flush=True)
    if status := run("evaluate", [*settings, *places]):
        return status
    print("\nThe disc is the object: pointing_game says how often a map's peak lies on it.")

    def look_for_shortcuts() -> int:
        stored = read_config(comparison.config)
        data = data_module(_PROG, stored["data"], [])
        found = api.audit(stored["evaluation"]["classifier"], data, audit)
        print(f"{found}\n\nOpen {comparison.folder / 'report.html'} and {audit / PAGE}", flush=True)
        return 0

    print("\n2. Most images of one class have a logo. Does the model rely on it?\n", flush=True)
    return exit_status(look_for_shortcuts)
