"""The options that describe a model, which ``explain``, ``audit`` and ``evaluate`` share."""

import argparse
import os
import re
from collections.abc import Sequence

from lightning_xai.core.tasks import TASKS

MODEL_HELP = (
    "A timm name, torchvision:NAME, a Hugging Face id or folder, package.module:function, a run "
    "folder, or a file: weights, ONNX, torch.export or TorchScript."
)

_NUMBERS = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?,?")


def add_model_options(parser: argparse.ArgumentParser) -> list[str]:
    """Add the arguments of ``load_classifier``, and return their names."""
    add = parser.add_argument_group("your own model").add_argument
    per_channel = "One number for each channel, for pixels in [0, 1]."
    actions = [
        add("--architecture", metavar="NAME", help="The timm name of a file of weights."),
        add(
            "--class_names",
            type=_names,
            metavar="NAMES",
            help="A file with one name a line, or JSON; or the names, as in cat,dog.",
        ),
        add("--mean", type=_numbers, metavar="NUMBERS", help=per_channel),
        add("--std", type=_numbers, metavar="NUMBERS", help=per_channel),
        add(
            "--image_size", type=_size, metavar="SIZE", help="What the model sees: 224, or 192x256."
        ),
        add("--task", choices=TASKS, help="What the outputs stand for, if the model does not say."),
        add(
            "--prompt",
            action="append",
            metavar="TEXT",
            help="For a zero-shot model, as in 'a photo of a {}'. Repeat to average several.",
        ),
        add(
            "--use_ema",
            type=_boolean,
            metavar="{true,false}",
            help="Whether to take a file's EMA weights. By default, wherever timm would.",
        ),
        add(
            "--trust_code",
            action="store_true",
            help="Let --model be a file that can run code: torch.export, TorchScript or a pickle.",
        ),
    ]
    return [action.dest for action in actions]


def with_numbers_joined(args: Sequence[str]) -> list[str]:
    """Make one word of a mean's or a std's numbers, so that a path may follow them.

    Example:
        >>> with_numbers_joined(["--mean", "0.5", "0.4", "photos", "--std=0.2,0.3"])
        ['--mean=0.5,0.4', 'photos', '--std=0.2,0.3']
    """
    words: list[str] = []
    for word in args:
        option, _, before = words[-1].partition("=") if words else ("", "", "")
        is_number = option in ("--mean", "--std") and _NUMBERS.fullmatch(word)
        # A folder may be called 2024, and no mean or std is above 1.
        if is_number and not (before and float(word.rstrip(",")) > 1 and os.path.lexists(word)):
            words[-1] = f"{option}={before.rstrip(',')},{word}" if before else f"{option}={word}"
        else:
            words.append(word)
    return words


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number for each channel") from None


def _names(text: str) -> str | list[str]:
    if "," not in text or os.path.lexists(os.path.expanduser(text)):  # noqa: PTH111 (long names)
        return text
    return [name.strip() for name in text.strip("[]").split(",") if name.strip()]


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def _size(text: str) -> tuple[int, int]:
    sides = text.lower().replace("×", "x").split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give a side, or HEIGHTxWIDTH")
    return int(sides[0]), int(sides[-1])
