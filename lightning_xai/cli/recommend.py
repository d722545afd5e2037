"""``lightning_xai recommend``: a model and its images in, an ``explain`` command out."""

import argparse
import re
import shlex
from pathlib import Path
from typing import Any

from lightning_xai.cli.model_options import add_model_options
from lightning_xai.cli.short_evaluate import data_and_model, data_module, images_parser, passed_on
from lightning_xai.experiments.recommendation import recommended
from lightning_xai.recommending.result import SCORES, SUMMARY
from lightning_xai.recommending.trial import DEFAULT_METRIC

_PROG = "lightning_xai recommend"
_OF_DATA = re.compile(r"--data(\.[\w.+]+)?")
_PLAN = ("out", "minutes", "methods", "metric", "seed", "device")


def recommend(args: list[str]) -> int:
    """Run the command, and return 0 whether or not a method is recommended."""
    own, passed = passed_on(args, _OF_DATA)
    parser = _parser()
    names = add_model_options(parser)
    options = vars(parser.parse_args(own))
    data, described = data_and_model("recommend", options, names)
    images = data_module(_PROG, data, passed)
    plan = {name: options[name] for name in _PLAN}
    found = recommended(
        options["model"], images, **plan, progress=True, classifier_options=described
    )
    print(found)
    if options["out"]:
        print(f"\nWrote {SUMMARY} and {SCORES} to {options['out']}.")
    if found.method:
        print(f"\nTo use it:\n  {_explain_command(options, names, found.method)}")
    return 0


def _explain_command(options: dict[str, Any], model_options: list[str], method: str) -> str:
    """Return the command that explains these images, with the model as it was described."""
    data = Path(options["data"]).expanduser()
    words = ["lightning_xai", "explain", str(data if data.is_dir() else data.parent)]
    words += ["--model", options["model"]]
    for name in model_options:
        if (value := options[name]) is None:
            continue
        if name == "trust_code":
            words += ["--trust_code"] * value
        elif name == "prompt":
            words += [f"--prompt={text}" for text in value]
        elif isinstance(value, list | tuple):
            words.append(f"--{name}={('x' if name == 'image_size' else ',').join(map(str, value))}")
        else:
            words.append(f"--{name}={value}")
    return shlex.join([*words, "--method", method, "--out", "maps"])


def _parser() -> argparse.ArgumentParser:
    parser = images_parser("recommend", "[--minutes N] [--out DIR]")
    add = parser.add_argument
    add("--minutes", type=float, default=10, metavar="N", help="About how long it may take (10).")
    add("--out", metavar="DIR", help="A new folder for the result and every score.")
    add(
        "--method",
        dest="methods",
        action="append",
        metavar="NAME",
        help="As explain takes it; repeat for several. By default, all that fit the model.",
    )
    add("--metric", metavar="NAME", help=f"What judges them. By default {DEFAULT_METRIC}.")
    add("--seed", type=int, default=0, metavar="N", help="Orders the images (0).")
    add("--device", default="auto", help="cpu, cuda, cuda:1 or mps. By default, the best there is.")
    return parser
