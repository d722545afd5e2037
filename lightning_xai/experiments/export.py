"""Exporting a trained method: what of it is shared, and its model card."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_xai.core import InputError
from lightning_xai.core.files import atomic_write, optional_folder
from lightning_xai.experiments.runs import require_unused
from lightning_xai.methods.base import Method, SelfExplaining
from lightning_xai.methods.checkpoints import HEADER, checkpoint_file
from lightning_xai.methods.exports import CLASSIFIER, export_files
from lightning_xai.methods.importance import PA
from lightning_xai.methods.loading import trained_method
from lightning_xai.methods.posthoc import PostHoc
from lightning_xai.models.loading.class_names import read_class_names
from lightning_xai.results import Run
from lightning_xai.results.escaping import markdown_templates
from lightning_xai.results.report.reading import read_runs
from lightning_xai.results.report.training import group_trainings
from lightning_xai.results.report.training_runs import TrainingRun
from lightning_xai.version import __version__

CARD = "README.md"
# These say how a training began, and name the user's own files.
_PRIVATE = ("start_from", "start_options", "mitigate")


def exported(source: str | Path | Method, out: str | Path, **overrides: Any) -> Path:
    """Write a trained method to a new folder, and return that. Overrides are for loading it."""
    if (folder := optional_folder("out", out)) is None:
        raise InputError("out is None. Give the path of a new folder.")
    require_unused(folder, "Give another folder as out.")
    if isinstance(source, str | Path):
        method = Method.load_from_checkpoint(source, **overrides)
    elif isinstance(source, Method):
        method = source
    else:
        raise InputError(
            f"A {type(source).__name__} cannot be exported. Give a run's folder, its checkpoint, "
            "or a trained module such as an IA, a DiffMask or an AHA."
        )
    for name, content in _files(method, _scored_run(source)).items():
        with atomic_write(folder / name) as stream:
            stream.write(content)
    return folder


def _files(method: Method, run: Run | None) -> dict[str, bytes]:
    """Return each file by its path in the export, with the classifier's if it was trained here."""
    checkpoint: dict[str, Any] = {}
    method.on_save_checkpoint(checkpoint)
    header, files = checkpoint[HEADER], {}
    header["history"] = [*map(_without_paths, header["history"])]
    header["settings"] = settings = _shared_settings(header["settings"])
    if isinstance(method, PostHoc) and _is_local(method.source):
        classifier = trained_method(method.source)
        settings["classifier"] = classifier and CLASSIFIER
        if classifier is not None:
            own = _files(classifier, _scored_run(method.source))
            files = {f"{CLASSIFIER}/{name}": content for name, content in own.items()}
    files[CARD] = _card(method, settings, run).encode(errors="replace")
    return files | export_files(header, method.state_dict())


def _shared_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings that name no file of the user's, but for the classifier."""
    if _is_local(backbone := settings.get("backbone")):
        raise InputError(
            f"The backbone {backbone} is on this computer only, so nobody else could load the "
            "export. Train with a timm name or a Hugging Face id as the backbone."
        )
    shared = settings | {name: None for name in _PRIVATE if name in settings}
    if names := (options := settings.get("classifier_options") or {}).get("class_names"):
        shared["classifier_options"] = options | {"class_names": read_class_names(names)}
    return shared


def _is_local(source: str | None) -> bool:
    """Return whether a stored source is a path, which a run always makes absolute, or a name."""
    return source is not None and (Path(source).is_absolute() or source.startswith("local-dir:"))


def _without_paths(run: dict[str, Any]) -> dict[str, Any]:
    """Keep of a run without hashes only the numbers that draw its splits again."""
    if "options" not in run:
        return run
    options = {name: v for name, v in run["options"].items() if not isinstance(v, str)}
    options |= {"root": "not exported"} if "root" in run["options"] else {}
    return run | {"name": "the exported run", "options": options}


def _scored_run(source: object) -> Run | None:
    """Return the finished run whose scores are those of these weights, if there is one."""
    run = Run.of(source) if isinstance(source, str | Path) else None
    is_best = run is not None and checkpoint_file(str(source)) == run.best
    return run if run and is_best and run.summary.is_file() else None


def _card(method: Method, settings: dict[str, Any], run: Run | None) -> str:
    summary, groups = run.read_summary() if run else {}, []
    if run is not None:
        with suppress(InputError):  # It was neither validated nor tested.
            trained = [one for one in read_runs([run.folder])[0] if isinstance(one, TrainingRun)]
            groups = group_trainings(trained)
    first = settings.get("importance") or settings
    metrics = summary.get("metrics", {})
    tested = {k[5:]: v for k, v in metrics.items() if k.startswith("test/") and v is not None}
    tags = {"library_name": "lightning_xai", "tags": ["explainability", type(method).__name__]}
    about = inspect.getdoc(type(method)) or ""
    template = markdown_templates().get_template("model_card.md")
    return template.render(
        front_matter=yaml.safe_dump(tags).strip(),
        name=type(method).__name__,
        about=re.sub(r"^\w+\(.*?\): (.)", lambda found: found[1].upper(), about.split("\n\n")[0]),
        papers=re.findall(r'"([^"]+)"', about)[:1],
        architecture=settings.get("architecture"),
        caveat=method.caveat,
        model=method.model,
        is_posthoc=isinstance(method, PostHoc),
        makes_maps=isinstance(method, SelfExplaining),
        classifier=settings.get("classifier"),
        is_included=settings.get("classifier") == CLASSIFIER,
        data=summary.get("data", {}),
        tested=tested,
        images=groups[0].table.images if groups else None,
        meanings={one.name: one.description for group in groups for one in group.table.columns},
        conclusions=[group.conclusion for group in groups],
        margin=settings.get("margin"),
        threshold=settings.get("threshold") if isinstance(method, PA) else None,
        blanks_important=settings.get("variant") == "modified",
        important_share=first.get("important_share"),
        version=__version__,
    )
