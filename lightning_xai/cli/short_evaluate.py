"""``lightning_xai evaluate DATA --model MODEL``, which stands for a config."""

import argparse
import re
from typing import Any

from lightning_xai.cli import COMMANDS
from lightning_xai.cli.model_options import MODEL_HELP, add_model_options, with_numbers_joined
from lightning_xai.cli.plain_parser import PlainParser
from lightning_xai.core import InputError
from lightning_xai.data import ImageDataModule
from lightning_xai.experiments.configs import as_json, option_values
from lightning_xai.experiments.parser import Parser

USAGE = "lightning_xai evaluate FOLDER_OR_CSV --model MODEL --out DIR"

# Options of the long form that take a value, and are passed on as they are.
_LONG = re.compile(
    r"--((data|evaluation|trainer)\.[\w.+]+|config|imports|seed_everything|speed)|-c"
)
_GIVE_DATA = ("--data", "--data.class_path", "--config", "-c", "--run_dir")
_DATA_HELP = "A folder of labelled images, or a table of them."
_LONG_FLAGS = ("--resume", "--print_config")


def spelt_out(args: list[str]) -> list[str]:
    """Return the long form of a command line of ``evaluate``, which may be short or long.

    Example:
        >>> spelt_out(["scans", "--model", "nets:load", "--mean", "0.5", "--out", "scores"])[2:]
        ['--run_dir', 'scores']
    """
    if not _is_short(args):
        return args
    own, passed = passed_on(args, _LONG, _LONG_FLAGS)
    parser = _parser()
    names = add_model_options(parser)
    options = vars(parser.parse_args(own))
    data, described = data_and_model("evaluate", options, names)
    plan = {name: options[name] for name in ("classifier", "explainers", "metrics", "images")}
    plan["classifier_options"] = described
    config = {
        "data": data,
        "evaluation": {name: value for name, value in plan.items() if value is not None},
    }
    folder = ["--run_dir", options["out"]] if options["out"] else []
    return ["--config", as_json(config), *passed, *folder]


def passed_on(
    args: list[str], valued: re.Pattern[str], flags: tuple[str, ...] = ()
) -> tuple[list[str], list[str]]:
    """Return a command's own words, and those of these options, which a config's parser reads."""
    own, passed = [], []
    words = iter(with_numbers_joined(args))
    for word in words:
        if word in flags or ("=" in word and valued.fullmatch(word.partition("=")[0])):
            passed.append(word)
        elif valued.fullmatch(word):
            passed += [word, *filter(None, [next(words, None)])]
        else:
            own.append(word)
    return own, passed


def data_and_model(
    command: str, options: dict[str, Any], model_options: list[str]
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the ``data`` of a config and the ``classifier_options``, from parsed options."""
    data = {"root": options["data"]}
    if size := options["image_size"]:
        if size[0] != size[1]:
            raise InputError(
                f"{command} shows the model square images. Give --image_size one side."
            )
        data["image_size"] = size[0]
    described = {name: options[name] for name in model_options if options[name] is not None}
    described.pop("image_size", None)
    if not options["trust_code"]:
        del described["trust_code"]
    return {"class_path": "Folder", "init_args": data}, described or None


def images_parser(command: str, usage: str, epilog: str = "") -> PlainParser:
    """Return the parser of another command that takes labelled images and a model."""
    parser = PlainParser(
        prog=f"lightning_xai {command}",
        usage=f"lightning_xai {command} FOLDER_OR_CSV --model MODEL {usage} [options]",
        description=COMMANDS[command],
        epilog="The data's options work as in evaluate, such as --data.label_column; list them "
        f"with 'lightning_xai evaluate --data.help Folder'. {epilog}".strip(),
        allow_abbrev=False,
    )
    parser.add_argument("data", metavar="FOLDER_OR_CSV", help=_DATA_HELP)
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    return parser


def _is_short(args: list[str]) -> bool:
    """In the long form, ``--model`` is a method to train, and an option gives the data."""
    if (args and not args[0].startswith("-")) or option_values(args, "--out"):
        return True
    has_data = any(word.partition("=")[0] in _GIVE_DATA for word in args)
    return bool(option_values(args, "--model")) and not has_data


def _parser() -> argparse.ArgumentParser:
    parser = PlainParser(
        prog="lightning_xai evaluate FOLDER_OR_CSV",
        usage=f"{USAGE} [options]",
        description=COMMANDS["evaluate"],
        epilog="The options of 'lightning_xai evaluate --help' work too, such as --resume, "
        "--data.label_column and --trainer.devices.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("data", metavar="FOLDER_OR_CSV", help=_DATA_HELP)
    add("--model", dest="classifier", required=True, metavar="MODEL", help=MODEL_HELP)
    add("--out", metavar="DIR", help="The run's folder. By default, a new one in runs.")
    add(
        "--method",
        "--explainer",
        dest="explainers",
        action="append",
        metavar="NAME",
        help="As explain takes it; repeat for several. By default, a good one for the model.",
    )
    add(
        "--metric",
        dest="metrics",
        action="append",
        metavar="NAME",
        help="Repeat for several. By default insertion, insertion_minus_deletion, infidelity "
        "and seconds.",
    )
    add("--images", type=int, metavar="N", help="Score only a fixed subset of this size.")
    return parser


def data_module(prog: str, data: dict[str, Any], options: list[str]) -> ImageDataModule:
    """Build the ``data`` of a config, with the command line's ``--data`` options."""
    reader = Parser(prog=prog, allow_abbrev=False)
    reader.add_argument("--config", action="config")
    reader.add_subclass_arguments(ImageDataModule, "data", required=True)
    return reader.build(reader.parse_data(["--config", as_json({"data": data}), *options]), "data")
