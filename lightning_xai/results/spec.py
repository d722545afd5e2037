"""The one answer to "is this the same run?", for reuse, resuming, sweeps and pooling."""

import copy
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from lightning_xai.core import InputError
from lightning_xai.core.configs import split_entry
from lightning_xai.results.run import Run

#: Raise it when the default of an option changes, so that both defaults get other hashes.
VERSION = 1

#: What ``RunSpec.differences`` calls the parts that are not settings.
DATA, DEVICES, SOURCE = "data", "trainer.devices", "source of "

_HASH = "contents "
_MODELS = ("architecture", "ckpt_path", "classifier", "explainers", "start_from")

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
# Options that older runs lack. While null they must not change a hash.
_LEFT_OUT_IF_NULL = ("data.channels", "data.regions", "data.window")


@dataclass(frozen=True)
class RunSpec:
    """All that decides a run's result, by content: where its files lie is no part of it.

    Attributes:
        settings: Under dotted names. A setting that names a file holds the hash of that file.
        data: A hash of the images, masks, labels, class names and splits.
        devices: How many processes share the work.
        sources: For each of the user's classes that the settings name, a hash of its code.
        defaults: The settings that were left at their defaults.
        changed: What changed while the run was under way. Such a run stands for no config.
        version: Of the rules by which it was made.
    """

    settings: dict[str, Any]
    data: str
    devices: int = 1
    sources: dict[str, str] = field(default_factory=dict)
    defaults: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    version: int = VERSION

    @property
    def values(self) -> dict[str, Any]:
        """Every part, under the name that :meth:`differences` gives it."""
        sources = {SOURCE + name: source for name, source in self.sources.items()}
        return {**self.settings, **sources, DEVICES: self.devices, DATA: self.data}

    @property
    def config_hash(self) -> str:
        """A short name for it. An option that is added later, at its default, leaves it as is."""
        given = {name: v for name, v in self.values.items() if name not in self.defaults}
        return config_hash([self.version, given, self.changed])

    def differences(self, other: "RunSpec") -> list[str]:
        """Name the parts that differ. An option that one lacks is equal to the other's default."""
        ours, theirs = self.values, other.values
        added = {*self.defaults, *other.defaults} - (ours.keys() & theirs.keys())
        names = (name for name in ours | theirs if name not in added)
        return [name for name in names if ours.get(name) != theirs.get(name)]

    def describe_change(self, name: str, now: "RunSpec") -> str:
        """Say what this spec has for one of its :meth:`differences` from a later one."""
        if name == DATA:
            return "other images, masks, labels, class names or splits: these have changed since"
        if name.startswith(SOURCE):
            return f"another {name}: its code, or the version of Python, has changed since"
        old, new = self.values.get(name), now.values.get(name)
        if names_a_file(old) or names_a_file(new):
            return f"another file as its {name}"
        return f"{'devices' if name == DEVICES else name} = {old}, not {new}"

    def stands_for(self, wanted: "RunSpec") -> bool:
        """Return whether a run with this spec may be used in place of making that one."""
        return not self.changed and not self.differences(wanted)

    def after(self, changes: Iterable[str]) -> Self:
        """Return the spec of a run that goes on after these parts have changed."""
        return replace(self, changed=tuple(sorted({*self.changed, *changes})))

    def write(self, run: Run, data_digest: str, **facts: Any) -> None:
        """Store it in the run's start.json, with the hash of the images' ids and labels."""
        fingerprint = None if self.changed else self.config_hash
        run.write_start(fingerprint, data_digest, spec=asdict(self), **facts)

    @classmethod
    def read(cls, run: Run) -> Self | None:
        """Return a run's spec, or ``None`` if it has stored none."""
        stored = run.read_start().get("spec") if run.start.is_file() else None
        match stored:
            case None:
                return None
            case {"version": int(version)} if version > VERSION:
                raise InputError(f"A newer release wrote {run.start}. Upgrade lightning_xai.")
            case {
                "settings": dict(settings),
                "data": str(data),
                "devices": int(devices),
                "sources": dict(sources),
                "defaults": list(defaults),
                "changed": list(changed),
                "version": int(version),
            }:
                names = tuple(map(str, defaults)), tuple(map(str, changed))
                return cls(settings, data, devices, sources, *names, version)
        raise InputError(f"{run.start} is damaged. Restore it, or start a new run.")


def settings_by_content(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a resolved config as a :class:`RunSpec` holds them."""
    flat = flat_settings(config)
    for name in (DEVICES, "trainer.num_nodes"):
        flat.pop(name, None)
    if plan := dict(config.get("evaluation") or {}):
        grid = plan.pop("grid", None)
        plan.pop("batch_size", None)  # It changes scores by rounding at most.
        flat = {name: v for name, v in flat.items() if name.startswith(("data.", "seed"))}
        flat |= {f"evaluation.{name}": value for name, value in plan.items()}
        flat |= {f"evaluation.grid.{name}": value for name, value in (grid or {}).items()}
        flat["evaluation.grid"] = grid is not None
    return {name: _by_content(name, value) for name, value in flat.items() if name != "data.root"}


def names_a_file(value: Any) -> bool:
    """Return whether a setting of a :class:`RunSpec` is the hash of a file."""
    return isinstance(value, str) and value.startswith(_HASH)


def file_hash(path: Path) -> str:
    """Return a long name for a file's bytes."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "blake2b").hexdigest()


def _by_content(name: str, value: Any) -> Any:
    """Replace paths by hashes. The data's own files are in ``RunSpec.data``, which has a cache."""
    if isinstance(value, dict):
        inner = {key: v for key, v in value.items() if (key, name[:5]) != ("root", "data.")}
        return {key: _by_content(f"{name}.{key}", v) for key, v in inner.items()} or None
    if isinstance(value, list):
        return [_by_content(name, item) for item in value]
    if not isinstance(value, str):
        return value
    if name.endswith("class_path"):
        # One class is stored under its package's path or its module's, as the user named it.
        return value.rpartition(".")[2] if value.startswith("lightning_xai.") else value
    if name.startswith(("data.", "trainer.")) or not value:
        return value
    wrapper, path, options = split_entry(value) if "explainers" in name else ("", value, "")
    files = _files(name, path)
    return f"{wrapper}{_HASH}{config_hash([*map(file_hash, files)])}{options}" if files else value


def _files(name: str, value: str) -> list[Path]:
    """Return what a setting's text stands for: a file, a run's weights, or a published model."""
    try:
        path = Path(value).expanduser()
        if path.is_file():
            return [path]
        if name == "model.mitigate" and (path / "audit.json").is_file():
            return [path / "audit.json", *sorted(path.glob("patches/*/*.png"))]
        # A word such as "full" names no folder, even where a run happens to be called that.
        if name.endswith(_MODELS):
            if (path / "config.json").is_file():
                return sorted(file for file in path.iterdir() if file.is_file())
            if Run(path).best.is_file():
                return [Run(path).best]
    except (OSError, RuntimeError, ValueError):  # The text is no path.
        pass
    return []


def flat_settings(settings: dict[str, Any]) -> dict[str, Any]:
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
