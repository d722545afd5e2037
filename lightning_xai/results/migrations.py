"""Reading what version 0.1 stored. No other module knows how that differs from today's files."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config, split_entry
from lightning_xai.core.history import UnrecordedRun
from lightning_xai.results.run import Run
from lightning_xai.results.spec import (
    DATA,
    SOURCE,
    RunSpec,
    config_hash,
    file_hash,
    flat_settings,
    settings_by_content,
)

if TYPE_CHECKING:
    import pandas as pd

# Options that were added, by class, and the value that 0.1 behaved as.
_ADDED_OPTIONS: dict[str, dict[str, Any]] = {
    "AttentionGradCAM": {"pooled": True},
    "GuidedBackprop": {"absolute": False},
    "GuidedGradCAM": {"absolute": False},
    "RISE": {"centred": False},
    "TIS": {"centred": False},
    "VAR": {"rescale": False},
    "Centre": {"sharpness": 1.0},
    "AIC": {"protocol": "xrai"},
    "SIC": {"protocol": "xrai"},
    **{
        metric: {"grid": None, "upsampling": "bilinear"}
        for metric in (
            *("Deletion", "Insertion", "InsertionMinusDeletion"),
            *("PositivePerturbation", "NegativePerturbation"),
        )
    },
}
# Options that 0.1 stored, but with another default.
_CHANGED_DEFAULTS = {"Random": ("grid",), "VAR": ("classes",)}
#: The metrics whose states a checkpoint from within an epoch holds under an earlier name.
RENAMED_METRICS = {"train_tally": "train_effects", "eval_tally": "eval_effects"}
# A dataset under the path of the module that held it.
_MOVED_DATASET = re.compile(
    r"\blightning_xai\.data\.(?:cars|cifar10|coco|counting|cub|folder|grid|imagenet|imagenette|"
    r"pets|synthetic)\.(?=[A-Z])"
)


def with_moved_classes(config: str) -> str:
    """Return the text of a config in which each dataset has a class path that exists today."""
    return _MOVED_DATASET.sub("lightning_xai.data.", config)


def stored_test_fraction(run: Run) -> float | None:
    """Return the share of its folder that a run held out. An evaluation by 0.1 always had one."""
    match run.config.is_file() and read_config(run.config):
        case {"data": {"init_args": {"test_fraction": float(share)}}}:
            return share
    return None


def with_added_options(protocol: dict[str, Any]) -> dict[str, Any]:
    """Return a protocol in which each explainer's and metric's settings say how it behaved."""

    def filled(name: str, settings: dict[str, Any]) -> dict[str, Any]:
        return (
            settings
            | _inner(name, settings, filled)
            | {k: v for k, v in _ADDED_OPTIONS.get(name, {}).items() if k not in settings}
        )

    return protocol | {
        part: {
            name: row | {"settings": filled(row["class"], row["settings"])}
            for name, row in protocol[part].items()
        }
        for part in ("explainers", "metrics")
    }


def without_added_options(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings as 0.1 stored them, if they ask for its behaviour, so that its scores fit."""
    added = _ADDED_OPTIONS.get(name, {})
    kept = {k: v for k, v in settings.items() if k not in added or v != added[k]}
    return kept | _inner(name, settings, without_added_options)


def as_first_scored(explainer: Any, row: dict[str, Any], entry: str) -> Any:
    """Return a resumed row's explainer with the defaults that it was scored with.

    Args:
        explainer: As its entry builds it today.
        row: Its ``class`` and ``settings`` in the stored protocol.
        entry: What the user typed. An option that it names is left as it is.
    """
    name, stored = type(explainer).__name__, row["settings"]
    if name != row["class"]:
        return explainer
    options = (*_ADDED_OPTIONS.get(name, ()), *_CHANGED_DEFAULTS.get(name, ()))
    kept = {option: stored[option] for option in options if option not in entry}
    kept = {k: v for k, v in kept.items() if v in (True, False, None, "top", "given")}
    if name == "VAR":
        base = {"class": stored["explainer"]["class"], "settings": stored["explainer"]}
        kept["explainer"] = as_first_scored(explainer.explainer, base, entry)
    return replace(explainer, **kept) if kept else explainer


def _inner(name: str, settings: dict[str, Any], change: Callable[..., Any]) -> dict[str, Any]:
    base = settings["explainer"] if name == "VAR" else None
    return {"explainer": change(base["class"], base)} if base else {}


def spec_of_released_run(
    run: Run,
    wanted: RunSpec,
    describe_data: Callable[[], dict[str, Any]],
    last_modified: Callable[[], float | None],
    rebuild: Callable[[UnrecordedRun], object],
    weights: dict[str, Path],
) -> RunSpec:
    """Return the spec of a run that stored none, taking from ``wanted`` what it cannot tell.

    Such a run recorded the ids and labels of its images, but not their contents, and no code.
    Where those may have changed, the spec says so: the run can be resumed by its name, but it is
    never used in place of another.

    Args:
        run: The run.
        wanted: The spec with which it is to be compared.
        describe_data: Gives today's description of the data.
        last_modified: Gives the time at which the data's files last changed.
        rebuild: Gives a run's splits, if today's listing is the one that it drew them from.
        weights: The files of weights that ``wanted`` starts from, by the setting that names each.
    """
    config = read_config(run.config)
    try:
        settings, flat = settings_by_content(config), flat_settings(config)
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"{run.config} is not the config of a run. Restore it.") from None
    if "data.interpolation" in wanted.settings:
        settings.setdefault("data.interpolation", "bilinear")
    if (settings.get("model.threshold"), wanted.settings.get("model.threshold")) == (0.1, None):
        settings["model.threshold"] = None  # PA's default, which is now null in a config.
    devices = devices_of_released_run(run) or wanted.devices
    spec = replace(wanted, settings=settings, devices=devices, defaults=())
    fitted = run.start.is_file() and "evaluation" not in config
    start = run.read_start() if run.start.is_file() else None
    digest = start["data_digest"] if start else (run.read_summary().get("data") or {}).get("digest")
    data, doubts = describe_data(), []
    # An evaluation of grids stored the digest of those, which can depend on its classifier.
    if digest != data["digest"] and not settings.get("evaluation.grid"):
        if fitted and rebuild(unrecorded_run(run.folder)):
            doubts.append(DATA)  # The same images, but it let copies fall into several splits.
        else:
            spec = replace(spec, data=str(digest))
    began = (run.start if start else run.config).stat().st_mtime
    if (last_modified() or 0) > began or data.get("bit_depth") not in (None, 8, 16):
        doubts.append(DATA)
    if fitted and start:
        doubts += [SOURCE + name for name in wanted.sources]
        # Its fingerprint covers the weights that it started from, wherever they lie now.
        contents = str(digest) + "".join(map(file_hash, weights.values()))
        if start["fingerprint"] == config_hash([flat, contents]):
            settings |= {name: wanted.settings[name] for name in weights}
        else:
            doubts.append("settings")
    return spec.after(doubts)


def devices_of_released_run(run: Run) -> int | None:
    """Return how many processes a finished run had, which only its summary's text says."""
    with suppress(InputError, ValueError):
        return int(str(run.read_summary().get("hardware")).partition(" ")[0])
    return None


def library_of_evaluation(protocol: dict[str, Any]) -> Any:
    """Return the library that resized an evaluation's images. In 0.1 it was always OpenCV."""
    return protocol["data"].get("library", "opencv")


def view_of_checkpoint(source: str | Path) -> dict[str, Any]:
    """Return how a checkpoint's run framed its test images, which only that run's config says."""
    run = Run.of(source)
    match run and read_config(run.config):
        case {"data": {"init_args": {"resize": resize}}}:
            return {"resize": resize}
    return {}


def unrecorded_run(source: str | Path) -> UnrecordedRun:
    """Return what the run folder of a checkpoint without a history says of its images."""
    if (run := Run.of(source)) and run.start.is_file():
        match read_config(run.config):
            case {"data": {"class_path": str(path), "init_args": dict(options)}}:
                plain = {k: v for k, v in options.items() if isinstance(v, str | int | float)}
                digest = str(run.read_start()["data_digest"])
                return UnrecordedRun(str(run.folder), path.rpartition(".")[2], plain, digest)
    return UnrecordedRun(str(source))


def posthoc_settings(settings: dict[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """Return a post-hoc method's settings without the facts about its data that it only stored."""
    stored_only = {"num_classes", "class_names", "crop_fraction"}.difference(taken)
    return {name: value for name, value in settings.items() if name not in stored_only}


def caveat_of_run(run: Run, summary: dict[str, Any]) -> str:
    """Return a training run's caveat. Without one, DiffMask's ``val/selection`` tells."""
    if "caveat" in summary or not str(summary.get("method")).endswith("DiffMask"):
        return str(summary.get("caveat") or "")
    selection = summary["metrics"].get("val/selection")
    if selection is None and summary["command"] != "fit":
        return _caveat_of_weights(read_config(run.config).get("ckpt_path"), run) or ""
    if selection is None:
        return "DiffMask is not known to have converged: its weights were never validated."
    failed = "DiffMask did not converge: no validation found a usable mask within its margin."
    return failed if selection >= 1 else ""


def caveats_of_evaluation(run: Run, protocol: dict[str, Any]) -> dict[str, str | None]:
    """Return each explainer's caveat: empty if it has none, and ``None`` if nothing tells.

    Where the protocol has no caveats, a DiffMask's is that of the run that the config names.
    """
    caveats: dict[str, str | None] = {}
    for at, (name, entry) in enumerate(protocol["explainers"].items()):
        caveats[name] = str(entry.get("caveat") or "")
        if "caveat" not in entry and str(entry["class"]).endswith(".DiffMask"):
            caveats[name] = None
            with suppress(InputError, LookupError, TypeError):
                text = read_config(run.config)["evaluation"]["explainers"][at]
                if isinstance(text, dict):
                    text = text.get("class_path") or next(iter(text.values()))
                caveats[name] = _caveat_of_weights(split_entry(text)[1], run)
    return caveats


def _caveat_of_weights(source: object, user: Run) -> str | None:
    """Return the caveat of the fit whose folder or best checkpoint another run names, if found."""
    path = Path(str(source))
    if path.parts[-2:] == Run(Path()).best.parts:
        path = path.parent.parent
    for folder in (path, user.folder.resolve().parent / path.name):
        with suppress(InputError, LookupError, TypeError):
            if (summary := Run(folder).read_summary())["command"] == "fit":
                return caveat_of_run(Run(folder), summary)
    return None


def mistaken(predictions: "pd.DataFrame", accuracy: float) -> "pd.Series | None":
    """Return which rows of an evaluation's predictions are wrong, where no column says so.

    Labels and outputs may be numbered or named differently, so a way to compare them counts only
    if it gives the run's accuracy.
    """
    names = (predictions[column].str.casefold() for column in ("label_name", "prediction_name"))
    for wrong in (next(names) != next(names), predictions["label"] != predictions["prediction"]):
        if wrong.sum() == round((1 - accuracy) * len(predictions)):
            return wrong
    return None


def predates_the_trial(protocol: dict[str, Any]) -> bool:
    """Return whether 0.1 made an evaluation, and so may have misread a crop or a log-softmax."""
    return "assumptions" not in protocol["classifier"]


def allowed_tf32(protocol: dict[str, Any], hardware: str) -> bool:
    """Return whether an evaluation left cuDNN's TF32 on, as 0.1 did on CUDA without saying so."""
    on_cuda = re.match(r"\d+ × (?!CPU|cpu|mps)", hardware) is not None
    return bool(protocol.get("tf32")) or (predates_the_trial(protocol) and on_cuda)
