"""The options of ``explain``."""

import argparse
from pathlib import Path
from typing import get_args

from lightning_xai.cli.main import COMMANDS
from lightning_xai.cli.plain_parser import PlainParser
from lightning_xai.core import InputError, require_positive
from lightning_xai.core.speed import Speed
from lightning_xai.evaluation.registry import EXPLAINERS


def parse_options(args: list[str]) -> argparse.Namespace:
    """Parse the command line."""
    parser = PlainParser(
        prog="lightning_xai explain",
        description=COMMANDS["explain"],
        epilog=f"Methods: {', '.join(EXPLAINERS)}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("paths", nargs="+", type=_path, metavar="PATH", help="Image files, or folders to search.")
    add("--out", required=True, type=_path, metavar="DIR", help="Where the results go.")
    add(
        "--model",
        action="append",
        default=[],
        help="A timm name, a Hugging Face ViT, a run folder or a file of weights. By default, the "
        "run that is given as a method.",
    )
    add(
        "--method",
        action="append",
        default=[],
        metavar="NAME",
        help="Repeat for several. var:NAME refines one, NAME,option=value sets an option, a run "
        "folder gives its learned maps, and 'all' is every method that fits. By default, a good "
        "one for the model.",
    )
    add(
        "--target",
        action="append",
        default=[],
        metavar="CLASS",
        help="A class index or name; repeat for several. By default, each image's top class.",
    )
    add(
        "--resize",
        choices=("squash", "crop"),
        default="squash",
        help="Show the model the whole image (the default), or its usual centre crop.",
    )
    add(
        "--bit_depth",
        type=int,
        choices=range(1, 33),
        metavar="BITS",
        help="The bits in use in 16-bit files. By default a trained run's own, or else the least "
        "that holds all the files.",
    )
    add("--top", type=int, default=3, help="How many top classes the page lists (3).")
    add("--overwrite", action="store_true", help="Replace earlier results in --out.")

    add = parser.add_argument_group("your own model").add_argument
    add("--architecture", metavar="NAME", help="The timm name of a file of weights.")
    add("--class_names", type=_path, metavar="FILE", help="One name a line, or JSON.")
    add("--mean", type=float, nargs=3, metavar=("R", "G", "B"), help="For pixels in [0, 1].")
    add("--std", type=float, nargs=3, metavar=("R", "G", "B"), help="For pixels in [0, 1].")
    add("--image_size", type=_size, metavar="SIZE", help="What the model sees: 224, or 192x256.")
    add(
        "--use_ema",
        type=_boolean,
        metavar="{true,false}",
        help="Whether to take a file's EMA weights. By default, wherever timm would.",
    )
    add("--imports", action="append", default=[], metavar="MODULE", help="Import this first.")

    add = parser.add_argument_group("hardware").add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:1 or mps. By default, the best there is.")
    add("--chunk_size", type=int, help="Most images in one pass; bounds memory (16).")
    add(
        "--speed",
        choices=get_args(Speed),
        help="plain runs the network as it is, and exact (the default) a rearranged copy.",
    )

    options = parser.parse_intermixed_args(args)
    if len(set(options.model)) > 1:
        raise InputError("explain takes one --model. Call it once for each, with another --out.")
    options.model = next(iter(options.model), None)
    if options.speed == "fastest":
        raise InputError(
            "--speed fastest would do nothing, since maps are always made in float32. Leave it out."
        )
    require_positive(top=options.top)
    if options.chunk_size is not None:
        require_positive(chunk_size=options.chunk_size)
    return options


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def _size(text: str) -> tuple[int, int]:
    sides = text.lower().replace("×", "x").split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give a side, or HEIGHTxWIDTH")
    return int(sides[0]), int(sides[-1])
