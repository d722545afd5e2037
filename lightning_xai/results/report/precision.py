"""In which floating-point type a run's scores were computed."""

from collections.abc import Mapping
from typing import Any

FULL, _HALF, _DOUBLE = "float32", "bfloat16", "float64"
_TYPES = {"": FULL, "32-true": FULL, "64-true": _DOUBLE}


def trainer_precision(summary: Mapping[str, Any]) -> str:
    """Return the precision that the trainer used, which its config may leave to the hardware.

    Example:
        >>> trainer_precision({"hardware": "1 × CPU (4 threads), precision 64-true"})
        'float64'
    """
    recorded = str(summary.get("hardware")).partition(", precision ")[2]
    return _TYPES.get(recorded, recorded)


def metric_precision(of_the_run: str, settings: Mapping[str, Any], tf32: bool) -> str:
    """Return a metric's precision. A run's bfloat16 holds only for the metrics that record it."""
    untouched = of_the_run == _HALF and settings.get("precision") != _HALF
    own = FULL if untouched else of_the_run
    return f"{own}+tf32" if tf32 and own != _DOUBLE else own
