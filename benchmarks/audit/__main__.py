"""``python -m benchmarks.audit``: train the models, audit them, and print the tables.

All is kept under ``--out``, so the command can be stopped and run again. Several processes may
share that folder: each takes the models that no other is working on.
"""

import argparse
import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import lightning_xai as lx
from benchmarks.audit import reported, tuning
from benchmarks.audit.cases import Case, fit, measure, new_module, prepare, write_json
from benchmarks.audit.scoring import RELIANT, report, score
from benchmarks.markdown import markdown
from lightning_xai.core import InputError
from lightning_xai.experiments.configs import PACKAGED

SETS = {"reported": reported.CASES, "tuning": tuning.CASES}
_NAMES = {"resnet": "ResNet-18", "vit": "ViT-Ti", "pets": "Pets", "imagenette": "Imagenette"}


def parser() -> argparse.ArgumentParser:
    """Return the command's options."""
    options = argparse.ArgumentParser("python -m benchmarks.audit", description=__doc__)
    add = options.add_argument
    add("set", nargs="?", choices=SETS, default="reported", help="Which models.")
    add("--out", type=Path, default=Path("runs/audit-benchmark"), help="Where all is kept.")
    add("--data-root", type=Path, default=Path("data"), help="Holds Pets and Imagenette.")
    add("--only", type=int, nargs="+", metavar="N", help="The numbers of some of the models.")
    add("--audits", default="audit", metavar="NAME", help="Another name audits the models anew.")
    steps = options.add_mutually_exclusive_group().add_argument
    steps("--train-only", action="store_true", help="Train, and measure the truth. Do not audit.")
    steps("--table-only", action="store_true", help="Print what is finished, and compute nothing.")
    add(
        "--mitigate",
        action="store_true",
        help="Fine-tune against the audit, and audit again. Without --only, this takes the first "
        "model of each network and dataset that relies on a mark with a place.",
    )
    return options


def audited(checkpoint: Path, images: Path, out: Path) -> dict[str, Any]:
    """Return the contents of a model's audit.json, which is made if it is missing."""
    if not (out / "audit.json").is_file():
        lx.audit(checkpoint, images, out=out, progress=False)
    return _read(out / "audit.json")


def mitigated(case: Case, root: Path, folder: Path, audits: str) -> None:
    """Fine-tune a model against its audit by the packaged recipe, and measure it again."""
    out = folder / f"{audits}-mitigated"
    if (stored := out / "result.json").is_file():
        return
    out.mkdir(exist_ok=True)
    recipe = yaml.safe_load((PACKAGED / "mitigate.yaml").read_text())
    data, checkpoint = case.data(root), out / "model.ckpt"
    if not checkpoint.is_file():
        sources = {"start_from": folder / "model.ckpt", "mitigate": folder / audits}
        module = new_module(
            case, **sources, mitigate_share=recipe["model"]["init_args"]["mitigate_share"]
        )
        fit(module, data, recipe["trainer"]["max_epochs"], checkpoint)
    verdict = audited(checkpoint, folder / "images", out / "audit")["verdict"]
    write_json(stored, measure(lx.load_classifier(checkpoint), data) | {"verdict": verdict})


def work(cases: list[Case], args: argparse.Namespace) -> None:
    """Do what each model lacks, unless another process is doing that."""
    pairs = set()
    for case in cases:
        folder, began = args.out / case.name, time.monotonic()
        pair = case.network, case.dataset
        if args.mitigate and not args.only:
            if pair in pairs or not (case.mark and case.mark.has_place):
                continue
            pairs.add(pair)
        try:
            with FileLock(args.out / f"{case.name}.lock", timeout=0):
                truth = prepare(case, args.data_root, folder)
                if args.mitigate and not args.only and truth["switch_rate"] < RELIANT:
                    pairs.remove(pair)
                elif not args.train_only:
                    audit = audited(folder / "model.ckpt", folder / "images", folder / args.audits)
                    if args.mitigate and audit["verdict"] == "flagged":
                        mitigated(case, args.data_root, folder, args.audits)
                    elif args.mitigate:
                        _say(f"{case.name} is not flagged, so there is nothing to mitigate.")
        except Timeout:
            _say(f"{case.name} is left to another process.")
        else:
            rate = (
                "" if truth["switch_rate"] is None else f", switch rate {truth['switch_rate']:.0%}"
            )
            seconds = time.monotonic() - began
            _say(f"{case.name}: accuracy {truth['accuracy']:.0%}{rate}, {seconds:.0f} s")


def tables(cases: list[Case], out: Path, audits: str) -> str:
    """Return the results of the models that have been audited."""
    scores, mitigations = [], []
    for case in cases:
        folder = out / case.name
        if not (folder / audits / "audit.json").is_file():
            continue
        truth = _read(folder / "truth.json")
        columns = {"Model": case.name, "Network": _NAMES[case.network]}
        columns |= {"Data": _NAMES[case.dataset] + (", masks" if case.masks else "")}
        if case.mark:
            columns["Cue"] = f"{case.cue}: {case.mark.look}, on {case.mark.share:.0%}"
        masks = (folder / "images" if case.masks else folder) / "masks"
        scores.append(score(columns, _read(folder / audits / "audit.json"), truth, masks))
        if case.mark and (stored := folder / f"{audits}-mitigated" / "result.json").is_file():
            after = _read(stored)
            headings = {"switch_rate": "Switch rate", "accuracy": "Accuracy without the cue"}
            changes = {h: f"{truth[name]:.1%} → {after[name]:.1%}" for name, h in headings.items()}
            verdict = {"Second audit": after["verdict"].replace("_", " ")}
            mitigations.append(columns | changes | verdict)
    parts = [f"{len(scores)} of {len(cases)} models are audited.", report(scores)]
    return "\n\n".join(parts + (["Mitigation:", markdown(mitigations)] if mitigations else []))


def main(arguments: list[str] | None = None) -> int:
    """Run the command."""
    args = (options := parser()).parse_args(arguments)
    cases = SETS[args.set]
    if args.only:
        if not all(1 <= number <= len(cases) for number in args.only):
            options.error(f"--only takes numbers from 1 to {len(cases)}")
        cases = [cases[number - 1] for number in args.only]
    if not args.table_only:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        args.out.mkdir(parents=True, exist_ok=True)
        try:
            work(cases, args)
        except InputError as error:
            options.error(str(error))
    if not args.train_only:
        print(tables(cases, args.out, args.audits))
    return 0


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
