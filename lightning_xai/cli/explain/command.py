"""Checking everything that ``explain`` was asked for, then carrying it out."""

import argparse
import re
import sys
from functools import partial

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from lightning_xai.cli.explain.files import gather_images
from lightning_xai.cli.explain.job import Job
from lightning_xai.cli.explain.options import parse_options
from lightning_xai.cli.explain.output import PAGE, Output, locked
from lightning_xai.cli.explain.scans import Scans
from lightning_xai.core import Classifier, InputError
from lightning_xai.evaluation.registry import (
    NamedExplainer,
    default_name,
    fitting_names,
    learned_explainer,
    parse_method,
    require_fit,
)
from lightning_xai.experiments.signals import STOPPED, stop_now, stopping
from lightning_xai.explainers.var import base_method
from lightning_xai.methods import Learned, Method, PostHoc, SelfExplaining
from lightning_xai.methods.class_paths import import_modules
from lightning_xai.methods.loading import announce, trained_method
from lightning_xai.models.loading.assumptions import settle
from lightning_xai.models.loading.sources import load_network
from lightning_xai.results.gallery import page_heading


def explain(args: list[str]) -> int:
    """Run the command, and return 0, 2 if any file had to be skipped, or 143 after SIGTERM."""
    options = parse_options(args)
    try:
        with stopping(stop_now):
            job = _plan(options)
            with locked(job.out):
                _carry_out(job, options)
    except SIGTERMException:
        _note("Stopped by a signal.")
        return STOPPED
    methods = ", ".join(choice.name for choice in job.choices)
    page = f" Open {job.out / PAGE}" if job.done else ""
    print(f"Explained {job.done} of {len(job.images)} images with {methods}.{page}")
    if job.defects:
        print(f"Maps that are empty, constant or not finite, and marked so: {job.defects}.")
    for title, caveat in job.caveats.items():
        print(f"Do not trust {title}. {caveat}")
    return 2 if job.skipped else 0


def _carry_out(job: Job, options: argparse.Namespace) -> None:
    seen = "its centre crop" if job.crop else "the whole image"
    facts = {
        "Model": options.model,
        "Input": f"{seen}, resized to {job.size[0]} × {job.size[1]} pixels",
        "Device": _device_name(job.model.device, chosen=options.device != "auto"),
    }
    if job.scans.notes:
        facts["Scans"] = " ".join(job.scans.notes)
    output = Output(job.out, page_heading(facts, job.model.assumptions, job.caveats))
    output.require_free(job.results(), job.images, options.overwrite)
    for name, fact in facts.items():
        print(f"{name}: {fact}")
    announce(job.model)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    try:
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task("Explaining", total=len(job.images) * len(job.choices))
            job.run(output, partial(progress.advance, task))
    finally:
        for reason in job.skipped:
            _note(f"skipped: {reason}")


def _note(message: str) -> None:
    print(f"lightning_xai: {message}", file=sys.stderr)


def _plan(options: argparse.Namespace) -> Job:
    """Check the cheap things first: the files and the names, then the model."""
    import_modules(options.imports)
    images, overlays = gather_images(options.paths, options.out)
    device = _device(options.device)
    parse = partial(parse_method, chunk_size=options.chunk_size)
    choices = [parse(text) for text in dict.fromkeys(options.method) if text != "all"]
    options.model = options.model or _learned_source(choices)
    trained = _loaded_run(options.model, choices) or trained_method(options.model)
    if trained is not None and options.architecture is not None:
        raise InputError("A lightning_xai run knows its own architecture. Leave that out.")
    model = load_network(
        options.model if trained is None else trained.model,
        architecture=options.architecture,
        class_names=options.class_names,
        mean=options.mean,
        std=options.std,
        image_size=options.image_size or _learned_size(choices),
        speed=options.speed,
        use_ema=options.use_ema,
    ).to(device)
    if options.resize == "squash":
        settle(model, ["crop"])
    if model.image_size is None:
        raise InputError("The model does not state the size of its images. Give --image_size.")
    if options.resize == "crop" and model.crop_mode == "border":
        raise InputError(
            "This model is usually tested on padded images, and has no centre crop. Leave out "
            "--resize crop, and it sees the whole image."
        )
    if "all" in options.method:
        given = {choice.name for choice in choices}
        choices += [parse(name) for name in fitting_names(model) if name not in given]
    if not choices and isinstance(trained, SelfExplaining):
        choices = [learned_explainer(options.model, options.chunk_size)]
    choices = choices or [parse(default_name(model))]
    targets = list(dict.fromkeys(_target(text, model) for text in options.target))
    for choice in choices:
        require_fit(choice, model)
        if getattr(choice.explainer, "classes", None) == "given" and len(targets) < 2:
            raise InputError(f"{choice.title} contrasts the targets. Give two or more --target.")
    if targets and not any(choice.explainer.class_specific for choice in choices):
        raise InputError(
            f"--target would do nothing: {', '.join(choice.title for choice in choices)} gives one "
            "map for every class. Leave it out, or add a method such as --method gradcam."
        )
    if overlays:
        print(f"Overlays of earlier calls, which are not explained: {overlays}.")
    return Job(
        model=model,
        size=model.image_size,
        choices=choices,
        targets=targets,
        images=images,
        scans=Scans(images, model.history, options.bit_depth),
        out=options.out,
        crop=options.resize == "crop",
        top=options.top,
        chunk_size=options.chunk_size or max(choice.explainer.chunk_size for choice in choices),
    )


def _loaded_run(source: str, choices: list[NamedExplainer]) -> Method | None:
    """Return this run's module, if a method holds it with its settings as they were trained."""
    for choice in choices:
        learned = base_method(choice.explainer)
        if isinstance(learned, Learned) and str(learned.source) == source and not learned.settings:
            return learned.method
    return None


def _learned_size(choices: list[NamedExplainer]) -> tuple[int, int] | None:
    """Return the size at which DiffMask or AHA knows the model, so that both see one image."""
    for choice in choices:
        inner = base_method(choice.explainer)
        if isinstance(inner, Learned) and isinstance(inner.method, PostHoc):
            return inner.method.model.image_size
    return None


def _learned_source(choices: list[NamedExplainer]) -> str:
    for choice in choices:
        if isinstance(choice.explainer, Learned):
            return str(choice.explainer.source)
    raise InputError("Name the model with --model: resnet50.a1_in1k, say, or a run folder.")


def _target(text: str, model: Classifier) -> int:
    """Read an index or a name; ``index:`` or ``name:`` before it says which."""
    if text.startswith("name:"):
        return model.class_index(text.removeprefix("name:"))
    if not re.fullmatch(r"(index:)?-?\d+", text):
        return model.class_index(text)
    index, names = int(text.removeprefix("index:")), model.class_names
    if names is None:
        return index
    named = names.index(text) if text in names else None
    if not 0 <= index < len(names):
        if named is not None:
            return named
        raise InputError(f"Target {index} is out of range. Give 0 to {len(names) - 1}, or a name.")
    if named not in (None, index):
        raise InputError(
            f"{text} is both the name of class {named} and the index of class {names[index]!r}. "
            f"Give name:{text} or index:{text}."
        )
    return index


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"The device {name!r} cannot be used: {reason}\nTry cpu.") from None


def _device_name(device: torch.device, chosen: bool) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu" and not chosen:
        return f"cpu, because torch {torch.__version__} finds no GPU that it can use"
    return str(device)
