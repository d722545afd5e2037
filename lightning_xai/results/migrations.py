"""Reading what version 0.1 stored. No other module knows how that differs from today's files."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.results.run import Run
from lightning_xai.results.settings import essentials, short_digest
from lightning_xai.results.spec import DATA, SOURCE, RunSpec, file_hash, settings_by_content

if TYPE_CHECKING:
    import pandas as pd


def spec_of_released_run(
    run: Run,
    wanted: RunSpec,
    describe_data: Callable[[], dict[str, Any]],
    last_modified: Callable[[], float | None],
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
        weights: The files of weights that ``wanted`` starts from, by the setting that names each.
    """
    config = read_config(run.config)
    try:
        settings, essential = settings_by_content(config), essentials(config)
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"{run.config} is not the config of a run. Restore it.") from None
    if "data.interpolation" in wanted.settings:
        settings.setdefault("data.interpolation", "bilinear")
    devices = devices_of_released_run(run) or wanted.devices
    spec = replace(wanted, settings=settings, devices=devices, defaults=())
    fitted = run.start.is_file() and "evaluation" not in config
    start = run.read_start() if run.start.is_file() else None
    digest = start["data_digest"] if start else (run.read_summary().get("data") or {}).get("digest")
    data, doubts = describe_data(), []
    if digest != data["digest"]:
        spec = replace(spec, data=str(digest))
    began = (run.start if start else run.config).stat().st_mtime
    if (last_modified() or 0) > began or data.get("bit_depth") not in (None, 8, 16):
        doubts.append(DATA)
    if fitted and start:
        doubts += [SOURCE + name for name in wanted.sources]
        # Its fingerprint covers the weights that it started from, wherever they lie now.
        contents = str(digest) + "".join(map(file_hash, weights.values()))
        if start["fingerprint"] == short_digest([essential, contents]):
            settings |= {name: wanted.settings[name] for name in weights}
        else:
            doubts.append("settings")
    return spec.after(doubts)


def devices_of_released_run(run: Run) -> int | None:
    """Return how many processes a finished run had, which only its summary's text says."""
    with suppress(InputError, ValueError):
        return int(str(run.read_summary().get("hardware")).partition(" ")[0])
    return None


def view_of_checkpoint(source: str | Path) -> dict[str, Any]:
    """Return how a checkpoint's run framed its test images, which only that run's config says."""
    path = Path(source).expanduser()
    run = Run(path if path.is_dir() else path.parent.parent)
    if not (run.config.is_file() and (path.is_dir() or path.parent == run.checkpoints)):
        return {}
    match read_config(run.config):
        case {"data": {"init_args": {"resize": resize}}}:
            return {"resize": resize}
    return {}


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
    return failed * (selection >= 1)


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
                caveats[name] = _caveat_of_weights(re.split(r",(?=\w+=)", text)[0], run)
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


def allowed_tf32(protocol: dict[str, Any], hardware: str) -> bool:
    """Return whether an evaluation left cuDNN's TF32 on, as 0.1 did on CUDA without saying so."""
    released = "assumptions" not in protocol["classifier"]
    return released and re.match(r"\d+ × (?!CPU|mps)", hardware) is not None
