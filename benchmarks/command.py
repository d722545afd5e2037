"""The command line: which benchmarks to run, and where their table goes."""

import argparse
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import cv2
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning

from benchmarks import (
    cold_start,
    curves,
    engine,
    evaluation,
    maps,
    scaling,
    starting,
    training,
    waiting,
)
from benchmarks.agreement import DisagreementError
from benchmarks.setting import Setting, UnavailableError
from benchmarks.table import Row, heading
from lightning_xai import InputError

BENCHMARKS: dict[str, Callable[[Setting], Iterator[Row]]] = {
    "gradcam": maps.gradcam_beside_grad_cam,
    "gradcam_captum": maps.gradcam_beside_captum,
    "var": maps.var,
    "ig": maps.integrated_gradients,
    "occlusion": maps.occlusion,
    "curves": curves.deletion_and_insertion,
    "table": evaluation.whole_table,
    "engine": engine.evaluate_over_its_passes,
    "resized": engine.gradcam_after_another_size,
    "model_share": curves.model_share,
    "sinkhorn": training.sinkhorn_sort,
    "aha": training.aha_step,
    "ia": training.ia_steps,
    "waiting": waiting.data_waiting,
    "help": starting.help_text,
    "cold_start": cold_start.one_photo,
    "scaling": scaling.ten_times_the_images,
    "index": starting.imagenet_index,
    "copies": starting.copies,
}


def main(args: Sequence[str] | None = None) -> int:
    """Print the table, and return 1 if any outputs disagree. A missed target is no error."""
    parser = _parser()
    options = vars(parser.parse_args(args))
    names, threads, out = (options.pop(key) for key in ("names", "threads", "out"))
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"There is no benchmark {unknown[0]!r}. Give any of {', '.join(BENCHMARKS)}.")
    prepare_process(threads)
    lines: list[str] = []

    def show(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        if out:
            out.write_text("\n".join(lines) + "\n", encoding="utf-8")

    try:
        setting = Setting(**options)
        show(heading(setting))
        pretence = mock.patch("torch.cpu._is_avx512_bf16_supported", return_value=True)
        with pretence if setting.emulate else nullcontext():
            return max([_run(name, setting, show) for name in names or BENCHMARKS])
    except InputError as error:
        parser.error(str(error))


def prepare_process(threads: int) -> None:
    """Set the threads and the precision of all that is timed, and silence Lightning."""
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
    # Otherwise a GPU's convolutions are not in float32, and outputs cannot be compared.
    torch.backends.cudnn.allow_tf32 = False
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec")


def _run(name: str, setting: Setting, show: Callable[[str], None]) -> int:
    torch.manual_seed(0)
    try:
        for row in BENCHMARKS[name](setting):
            show(str(row))
    except UnavailableError as reason:
        show(str(Row(name, result=f"skipped: {reason}")))
    except DisagreementError as error:
        show(str(Row(name, result=f"**error**: {error}")))
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Time lightning_xai and its peers in turns, and check that they agree.",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"By default all: {', '.join(BENCHMARKS)}.")
    add("--threads", type=_count, default=1, help="Of torch and OpenCV (default: 1).")
    add("--repeats", type=_count, help="Timed rounds; by default 1 to 5, fewer for slow rows.")
    add("--device", type=parse_device, default="cpu", help="cpu (the default), cuda or cuda:N.")
    add("--tiny", action="store_true", help="A small untrained network: checks, but no figures.")
    add("--untrained", action="store_true", help="Random weights, which need no download.")
    add("--emulate", action="store_true", help="Use bfloat16 on a CPU without it, which is slow.")
    add("--out", type=_file, help="Also write the table to this file.")
    add("--images", type=Path, help="A folder of photos; by default, those of scikit-image.")
    add("--scale", type=_count, default=1, help="Multiplies the numbers of images, as for a GPU.")
    add("--data_root", type=Path, help="Holds the datasets of the cpu/ recipes, for 'waiting'.")
    add("--files", type=_count, help="Empty files for 'index'; by default ImageNet's 1,281,167.")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"Got {text!r}. Give a whole number from 1.")
    return int(text)


def parse_device(text: str) -> torch.device:
    """Return the CPU, or one of this machine's GPUs with its index."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = "cuda:0" if text == "cuda" else text
    if name not in ("cpu", *gpus):
        raise argparse.ArgumentTypeError(f"Got {text!r}. Give {' or '.join(['cpu', *gpus])}.")
    return torch.device(name)


def _file(text: str) -> Path:
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"Got {text!r}. Give a file in a folder that exists.")
    return path
