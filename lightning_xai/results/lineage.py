"""What decides a training run's result, apart from its seed and where its files lie."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.results.migrations import devices_of_released_run
from lightning_xai.results.run import Run
from lightning_xai.results.spec import (
    DEVICES,
    SOURCE,
    RunSpec,
    config_hash,
    flat_settings,
    names_a_file,
)

# Starts the name of a setting's value in training, where a later test changed it.
TRAINED_WITH = "trained."

_SEED, _WEIGHTS = "seed_everything", "ckpt_path"
_TESTED = "trainer.limit_test_batches"
_OF_A_TEST = ("model.", "data.", "trainer.precision", _TESTED)


class Lineage(NamedTuple):
    """A run's settings, with those of its earlier stages in place of their paths.

    Attributes:
        settings: Under dotted names, without seeds.
        seeds: Its own, then its earlier stages'.
        lost: Checkpoints whose runs were not found, and which stay in ``settings`` as paths.
        incidental: The settings that say where files lie, or that were left at their defaults.
    """

    settings: dict[str, Any]
    seeds: list[Any]
    lost: list[str]
    incidental: set[str]

    @property
    def decisive(self) -> dict[str, Any]:
        """The settings that runs must share to be seeds of one another."""
        return {name: v for name, v in self.settings.items() if name not in self.incidental}


def training_hash(run: Run) -> str:
    """Return a hash that is equal for finished runs that differ only in their seeds."""
    summary = run.read_summary()
    settings = lineage(run, summary.get("command") == "fit").decisive
    learned = {name: value for name, value in settings.items() if name != _TESTED}
    data = None if "data.contents" in settings else (summary.get("data") or {}).get("digest")
    return config_hash([learned, data])


def stored_settings(run: Run) -> dict[str, Any]:
    """Return what bears on a run's scores, under dotted names: its settings, and its spec."""
    try:
        config = read_config(run.config)
        tested = config["trainer"].get("limit_test_batches")
        settings = flat_settings(config) | {_TESTED: tested}
    except (OSError, InputError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{run.config} is not the readable config of a run. Restore it, or give another run."
        ) from error
    for name, value in settings.items():
        # One class is stored under its package's path or its module's, as the user named it.
        if name.endswith("class_path") and str(value).startswith("lightning_xai."):
            settings[name] = value.rpartition(".")[2]
        elif value == {}:  # A checkpoint hands back options that were not given like this.
            settings[name] = None
    if settings.get("model.masked_share") is not None:
        settings.pop("model.threshold", None)  # Training found it, and each seed has its own.
    if (spec := RunSpec.read(run)) is None:
        devices = devices_of_released_run(run) or 1
        return settings | ({DEVICES: devices} if devices > 1 else {})
    files = {name: value for name, value in spec.settings.items() if names_a_file(value)}
    settings |= {k: v for k, v in files.items() if not _is_checkpoint(settings.get(k))}
    settings |= {SOURCE + name: source for name, source in spec.sources.items()}
    settings |= {"changed while it ran": list(spec.changed)} if spec.changed else {}
    settings.pop("trainer.num_nodes", None)
    return settings | {DEVICES: spec.devices, "data.contents": spec.data, "spec": spec.version}


def lineage(run: Run, fitted: bool, others: Sequence[Path] = ()) -> Lineage:
    """Follow the checkpoints that a run names.

    Args:
        run: The run.
        fitted: Whether it trained its weights, and did not only score another run's.
        others: Run folders among which to look for a stage that has moved.
    """
    settings, nearby = stored_settings(run), [run.folder.resolve().parent, *others]
    incidental = _incidental(run.folder)
    if not fitted and (tested := _owner(settings[_WEIGHTS], nearby)):
        name = PureWindowsPath(settings[_WEIGHTS]).name
        # The test's own config holds the trainer's defaults, and not how the weights were trained.
        settings = tested[1] | {k: v for k, v in settings.items() if k.startswith(_OF_A_TEST)}
        incidental = {k for k in incidental if k.startswith(_OF_A_TEST)}
        incidental |= {k for k in _incidental(tested[0]) if not k.startswith(_OF_A_TEST)}
        settings |= {
            TRAINED_WITH + k: v
            for k, v in tested[1].items()
            if k.startswith("model.") and v != settings[k] and not _is_checkpoint(v)
        }
        if name != run.best.name:
            settings["checkpoint"] = name
    found = _follow(settings, nearby, (run.folder.resolve(),))
    found.incidental.update(incidental)
    return found


def _incidental(folder: Path) -> set[str]:
    spec = RunSpec.read(Run(folder))
    return set() if spec is None else {*spec.defaults, "data.root"}


def _follow(settings: dict[str, Any], nearby: list[Path], later: tuple[Path, ...]) -> Lineage:
    result = Lineage({}, [settings[_SEED]], [], set())
    for name, value in settings.items():
        owner = _owner(value, nearby)
        if owner and owner[0] not in later:
            earlier = _follow(owner[1], nearby, (*later, owner[0]))
            earlier.settings.pop(_TESTED)
            result.settings[name] = PureWindowsPath(value).name
            result.settings.update({f"{name}.{k}": v for k, v in earlier.settings.items()})
            result.incidental.update(
                f"{name}.{k}" for k in earlier.incidental | _incidental(owner[0])
            )
            result.seeds.extend(earlier.seeds)
            result.lost.extend(earlier.lost)
        elif name != _SEED:
            result.settings[name] = value
            result.lost.extend(filter(_is_checkpoint, [value]))
    return result


def _is_checkpoint(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(".ckpt")


def _owner(value: Any, nearby: list[Path]) -> tuple[Path, dict[str, Any]] | None:
    """Return the run of a checkpoint and its settings: where it was, or else by its name."""
    if not _is_checkpoint(value):
        return None
    inside = PureWindowsPath(value).parent  # Splits at either kind of slash.
    if inside.name != Run(Path()).checkpoints.name:
        return None
    beside, *others = nearby
    folders = [Path(value).parent.parent, beside / inside.parent.name]
    namesakes = [folder for folder in others if folder.name == inside.parent.name]
    for folder in folders + namesakes if len(namesakes) == 1 else folders:
        try:
            return folder.resolve(), stored_settings(Run(folder))
        except InputError:
            continue
    return None
