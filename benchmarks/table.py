"""The Markdown table, and the description of the machine above it."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import median

import torch

from benchmarks.markdown import table_line
from benchmarks.setting import Setting
from benchmarks.timing import Timing
from lightning_xai import __version__
from lightning_xai.core.hardware import has_bfloat16

_PACKAGES = ("torch", "timm", "lightning", "captum", "grad-cam", "quantus", "torchcam")
_TITLES = (
    "Work",
    "Peer",
    "Ours",
    "Peer's",
    "Result (range)",
    "Target",
    "Verdict",
    "Our first call",
    "Largest difference",
)


@dataclass(frozen=True)
class Row:
    """One line of the table. Times are in seconds."""

    work: str
    peer: str = ""
    ours: float | None = None
    theirs: float | None = None
    result: str = ""
    target: str = ""
    met: bool | None = None
    first: float | None = None
    difference: float | None = None

    def __str__(self) -> str:
        ours, theirs, first = (
            "" if time is None else f"{time:.3g} s" for time in (self.ours, self.theirs, self.first)
        )
        verdict = {True: "met", False: "**missed**", None: ""}[self.met]
        difference = "" if self.difference is None else f"{self.difference:.1e}"
        cells = self.work, self.peer, ours, theirs, self.result, self.target, verdict
        return table_line([*cells, first, difference])


def speed_up(
    work: str, peer: str, ours: Timing, theirs: Timing, target: float, difference: float
) -> Row:
    """Return the row of a race: the peer's time over ours, taken within each round."""
    ratios = round_ratios(theirs, ours)
    return Row(
        work,
        peer,
        ours.median,
        theirs.median,
        with_range(ratios, ".2f", "×"),
        f"≥ {target:g}×",
        median(ratios) >= target,
        ours.first,
        difference,
    )


def without_bfloat16(work: str) -> Row:
    """Return the row that stands for one which this hardware cannot give."""
    return Row(f"{work}, bfloat16", result="skipped: the hardware has no bfloat16")


def round_ratios(above: Timing, below: Timing) -> list[float]:
    """Return the ratio of two times in each round."""
    return [one / other for one, other in zip(above.seconds, below.seconds, strict=True)]


def with_range(values: Sequence[float], form: str, unit: str = "") -> str:
    """Return the median, with the least and the greatest value."""
    return f"{median(values):{form}}{unit} ({min(values):{form}}–{max(values):{form}})"


def counted(images: int) -> str:
    """Return ``1 image`` or ``2 images``."""
    return f"{images:,} image{'s' * (images != 1)}"


def heading(setting: Setting) -> str:
    """Return the hardware, the versions, the model and the images, then the columns' titles."""
    gpu = f"{torch.cuda.get_device_name(setting.device)}; " if setting.device.type == "cuda" else ""
    versions = [f"lightning_xai {__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions.append(f"{package} {found.version}")
    source = "scikit-image" if setting.images is None else f"`{setting.images.resolve().name}`"
    return "\n".join(
        [
            f"- Hardware: {gpu}{_processor()}, {os.cpu_count()} cores, "
            f"threads: {torch.get_num_threads()}, "
            f"{'with' if has_bfloat16(setting.device) else 'without'} bfloat16"
            f"{', which is emulated' * setting.emulate}.",
            f"- Versions: {', '.join(versions)}.",
            f"- Model: {setting.model_name} at {setting.size} "
            f"pixels, in float32 unless said, on the {len(setting.photo_files)} photos of {source} "
            "(the first ones; random crops of them if more are needed).",
            "- Times are medians. A difference of maps is a share of the largest value.",
            "",
            table_line(_TITLES),
            "|---" * len(_TITLES) + "|",
        ]
    )


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    for line in details.read_text().splitlines() if details.is_file() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
