"""``lightning_xai audit``: a model and labelled images in, a verdict and a page out."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any, get_args

from jsonargparse import Namespace
from lightning.pytorch.loggers import Logger

from lightning_xai.auditing.folder import PAGE
from lightning_xai.auditing.result import Audit
from lightning_xai.cli.model_options import add_model_options
from lightning_xai.cli.runs import exit_status
from lightning_xai.cli.short_evaluate import data_and_model, images_parser, passed_on
from lightning_xai.core.hardware import Speed
from lightning_xai.data import ImageDataModule
from lightning_xai.experiments.audit import AuditPlan, logged_metrics, opened_audit
from lightning_xai.experiments.configs import as_json, as_list
from lightning_xai.experiments.console import is_first_rank
from lightning_xai.experiments.parser import Parser
from lightning_xai.experiments.signals import INTERRUPTED, STOPPED
from lightning_xai.experiments.tracking import place_wandb, tracked
from lightning_xai.experiments.trainer import StopSignals, require_all_processes
from lightning_xai.methods.class_paths import import_modules, trusting

#: The exit statuses with ``--fail_if_flagged``. Python's own failures give 1, and bad input 2.
FAILING = {"flagged": 3, "too_few_images": 4}

_PROG = "lightning_xai audit"
# The options that are read as a config's are.
_OF_CONFIG = re.compile(r"--((data|trainer\.logger)(\.[\w.+]+)?|config)|-c")


def audit(args: list[str]) -> int:
    """Run the command, and return 0 whatever the verdict, unless it is asked to fail."""
    own, passed = passed_on(args, _OF_CONFIG)
    parser = _parser()
    names = add_model_options(parser)
    options = vars(parser.parse_args(own))

    def work() -> int:
        with trusting([], modules=options["imports"]):
            import_modules(options["imports"])
            found = _carry_out(options, names, passed)
        if not is_first_rank():
            return 0
        print(f"{found}\n\nOpen {Path(options['out']).expanduser() / PAGE}", flush=True)
        return FAILING.get(found.verdict, 0) if options["fail_if_flagged"] else 0

    status = exit_status(work)
    if status in (INTERRUPTED, STOPPED) and is_first_rank():
        print("The work so far is kept. Run the same command again to go on.", file=sys.stderr)
    return status


def _carry_out(options: dict[str, Any], model_options: list[str], passed: list[str]) -> Audit:
    data, described = data_and_model("audit", options, model_options)
    parser = Parser(prog=_PROG, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="config")
    parser.add_subclass_arguments(ImageDataModule, "data", required=True)
    parser.add_argument("--trainer.logger", type=Logger | list[Logger] | None)
    config = parser.parse_data(["--config", as_json({"data": data}), *passed])
    fields = (
        "classes",
        "max_classes",
        "methods",
        "baseline",
        "split",
        "batch_size",
        "seed",
        "speed",
    )
    plan = AuditPlan(**{name: options[name] for name in fields}, classifier_options=described)
    hardware = {name: options[name] for name in ("accelerator", "devices")}
    images, out = parser.build(config, "data"), Path(options["out"]).expanduser()
    with opened_audit(options["model"], images, plan, out, hardware, is_command=True) as job:
        place_wandb(config.trainer, job.work.folder, job.planned)
        loggers = parser.build_trainer_options(Namespace(logger=config.trainer.logger))["logger"]
        trainer = job.trainer(as_list(loggers), [StopSignals()])
        require_all_processes(trainer)
        with tracked(trainer, job.planned.settings) as metrics:
            found = job.run(trainer, "bar" if sys.stderr.isatty() else "lines")
            metrics |= logged_metrics(found)
    return found


def _parser() -> argparse.ArgumentParser:
    parser = images_parser("audit", "--out DIR", "--config wandb.yaml also logs to W&B.")
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="DIR",
        help="Where the results go. An earlier audit of the same model and images is continued.",
    )
    add(
        "--class",
        "--classes",
        dest="classes",
        action="append",
        metavar="NAME",
        help="A class in which to look for shortcuts; repeat for several.",
    )
    add(
        "--max_classes",
        type=int,
        default=20,
        metavar="N",
        help="Without --class, how many classes to take, the most suspicious first (20).",
    )
    add(
        "--method",
        dest="methods",
        action="append",
        metavar="NAME",
        help="For the mistakes' maps, as explain takes it; repeat for several. By default, a good "
        "one for the model and a cheap second one.",
    )
    add("--baseline", metavar="DIR", help="An earlier audit, to show what has changed since.")
    add(
        "--fail_if_flagged",
        "--fail-if-flagged",
        action="store_true",
        help="Exit with status 3 if the verdict is flagged, and 4 if the images were too few.",
    )
    add("--split", choices=("test", "val"), default="test", help="Which images to audit (test).")
    add("--seed", "--seed_everything", type=int, default=0, metavar="N", help="Of the tests (0).")
    parser.add_imports()
    add = parser.add_argument_group("hardware").add_argument
    add(
        "--accelerator",
        "--trainer.accelerator",
        default="auto",
        metavar="NAME",
        help="cpu, gpu or mps. By default, the best there is.",
    )
    add(
        "--devices",
        "--trainer.devices",
        default="1",
        metavar="N",
        help="How many share the work (1), or their indices, as in 0,2.",
    )
    add(
        "--batch_size",
        type=int,
        metavar="N",
        help="The most images in one pass, which bounds memory. By default, what suits the device.",
    )
    add(
        "--speed",
        choices=[speed for speed in get_args(Speed) if speed != "fastest"],
        help="plain runs the network as it is, and exact (the default) a rearranged copy.",
    )
    return parser
