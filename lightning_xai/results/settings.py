"""Which of a config's settings matter to its result."""

import copy
import hashlib
import json
from typing import Any

# Settings that cannot change what a run learns.
_INCIDENTAL = {
    "trainer": (
        "default_root_dir",
        "enable_model_summary",
        "enable_progress_bar",
        "limit_predict_batches",
        "limit_test_batches",
        "log_every_n_steps",
        "logger",
        "profiler",
    ),
    "data": ("download", "num_workers"),
}
# Options that older runs lack. While null they must not change a fingerprint.
_LEFT_OUT_IF_NULL = ("data.regions",)


def essentials(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that decide a run's result, under dotted names.

    A top-level key that is not named here, such as ``speed`` or ``run_dir``, is not among them.
    """
    flat = {name: settings.get(name) for name in ("seed_everything", "ckpt_path")}
    for group in ("model", "data", "trainer"):
        values = copy.copy(settings.get(group) or {})
        values |= values.pop("init_args", {})
        skipped = _INCIDENTAL.get(group, ())
        flat |= {f"{group}.{name}": value for name, value in values.items() if name not in skipped}
    return {name: v for name, v in flat.items() if v is not None or name not in _LEFT_OUT_IF_NULL}


def config_hash(values: Any) -> str:
    """Return a name for plain values, whatever the order of their keys."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
