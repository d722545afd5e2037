"""``make gpu-check``: compare a GPU's results with the CPU's, and then time it beside the peers.

The networks are untrained and the images are built in, so nothing is downloaded.
"""

import argparse
import logging
import multiprocessing
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from typing import Any, Self, TypeVar

import torch

from benchmarks.command import BENCHMARKS, parse_device, prepare_process
from benchmarks.device_checks import METHODS, DeviceChecks
from benchmarks.setting import Setting, UnavailableError
from benchmarks.table import Row, heading
from lightning_xai.core.hardware import has_bfloat16

T = TypeVar("T")

# These time imports and the disk, which a GPU does not change.
_NOT_ON_THE_DEVICE = ("waiting", "help", "cold_start", "scaling", "index", "copies")
# A GPU needs more images than a CPU core, and the whole run must stay under 8 minutes.
_GPU_SCALE, _GPU_REPEATS, _GPU_THREADS = 4, 2, 4


class Worker:
    """Runs calls in another process, which is replaced when a call leaves it unusable.

    After a failed assertion in a kernel, CUDA refuses all further work of that process.
    """

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None

    def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """Return ``function(*args)``, or raise its error."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(function, *args).result()
        except RuntimeError as error:
            if isinstance(error, BrokenProcessPool) or "CUDA error" in str(error):
                self.__exit__()
            raise


def main(args: Sequence[str] | None = None) -> int:
    """Print both tables, and return 1 if anything failed. A missed speed target is no failure."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("words", nargs="*", help="Run only the checks whose names hold one.")
    parser.add_argument(
        "--device",
        type=parse_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="By default the first GPU. On the CPU, everything runs at a tiny size.",
    )
    options = parser.parse_args(args)
    device, checks = options.device, all_checks(options.device)
    if unknown := [word for word in options.words if not any(word in name for name in checks)]:
        parser.error(f"No check has {unknown[0]!r} in its name. They are: {', '.join(checks)}.")
    chosen = {
        name: check
        for name, check in checks.items()
        if not options.words or any(word in name for word in options.words)
    }
    if device.type == "cpu":
        print("This run is on the CPU, at a tiny size. It shows nothing about a GPU.\n")
    return run(chosen)


def all_checks(device: torch.device) -> dict[str, Callable[[], str]]:
    """Return calls by name, in order. Each gives lines of a table, or raises an error."""
    comparisons = {name: partial(_compare, device, name) for name in _comparisons(device)}
    names = [name for name in BENCHMARKS if name not in _NOT_ON_THE_DEVICE]
    return comparisons | {f"benchmark {name}": partial(_time, device, name) for name in names}


def run(checks: Mapping[str, Callable[[], str]]) -> int:
    """Run every check, whatever happens to the others, and return 1 if any failed."""
    failed, started = [], time.perf_counter()
    print("| Check | Largest difference from the CPU | Seconds |\n|---|---|---|", flush=True)
    with Worker() as worker:
        for name, check in checks.items():
            try:
                print(worker(check), flush=True)
            except Exception as error:
                failed.append(name)
                reason = str(error).partition("\n")[0]
                print(f"| {name} | **failed**: {type(error).__name__}: {reason} |", flush=True)
                traceback.print_exc()
    passed, seconds = len(checks) - len(failed), time.perf_counter() - started
    print(f"\n{passed} of {len(checks)} checks passed, in {seconds:.0f} s.")
    if failed:
        print(f"Failed: {', '.join(failed)}.")
    return int(bool(failed))


@cache
def _comparisons(device: torch.device) -> dict[str, Callable[[], float]]:
    on_cpu = device.type == "cpu"
    hardware = {"accelerator": device.type, "devices": 1 if on_cpu else [device.index]}
    checks = DeviceChecks(device, lambda: hardware, tiny=on_cpu)
    precisions = ["bf16-mixed"] if on_cpu or has_bfloat16(device) else []
    precisions += [] if on_cpu else ["16-mixed"]
    return checks.by_name() | {
        f"{precision} {name}": partial(checks.mixed_precision, name, precision)
        for precision in precisions
        for name in METHODS
    }


def _compare(device: torch.device, name: str) -> str:
    """Torch's TF32 switches stay as a user has them, since the package must set them itself."""
    # Such brief training converges nowhere, and the methods would say so.
    for logger in ("lightning.pytorch", "lightning_xai.methods"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    started = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        difference = _comparisons(device)[name]()
    return f"| {name} | {difference:.1e} | {time.perf_counter() - started:.1f} |"


@cache
def _setting(device: torch.device) -> Setting:
    """Prepare this process for timing, and start the table of benchmarks."""
    if device.type == "cpu":
        setting = Setting(tiny=True)
    else:
        setting = Setting(device, repeats=_GPU_REPEATS, untrained=True, scale=_GPU_SCALE)
    prepare_process(1 if setting.tiny else _GPU_THREADS)
    print(f"\n{heading(setting)}", flush=True)
    return setting


def _time(device: torch.device, name: str) -> str:
    setting = _setting(device)
    torch.manual_seed(0)
    try:
        return "\n".join(map(str, BENCHMARKS[name](setting)))
    except UnavailableError as reason:
        return str(Row(name, result=f"skipped: {reason}"))


if __name__ == "__main__":
    sys.exit(main())
