"""An audit as a run: what ``lightning_xai.audit`` and the command both carry out."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.export import ExportedProgram

from lightning_xai.auditing.budget import find_classes
from lightning_xai.auditing.exports import crops
from lightning_xai.auditing.folder import PAGE, AuditFolder
from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.mistake_maps import choose_methods
from lightning_xai.auditing.module import AuditModule, AuditWork, Progress
from lightning_xai.auditing.predictions import Predictor
from lightning_xai.auditing.result import Audit
from lightning_xai.auditing.retests import Retest
from lightning_xai.auditing.writing import write_results
from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.core.files import optional_folder
from lightning_xai.core.hardware import Speed
from lightning_xai.core.tasks import TASK_WORDS
from lightning_xai.data import Folder, ImageDataModule
from lightning_xai.evaluation.pairing import load_pair
from lightning_xai.evaluation.protocol import classifier_name
from lightning_xai.evaluation.publishing import wandb_loggers
from lightning_xai.evaluation.registry import Given
from lightning_xai.experiments.calls import (
    Call,
    entered_call,
    plain_values,
    stored_source,
    trusting_model,
)
from lightning_xai.experiments.console import QuietWorkers
from lightning_xai.experiments.runs import (
    NETWORK,
    PlannedRun,
    describe_change,
    open_run,
    require_unused,
)
from lightning_xai.experiments.trainer import with_environment
from lightning_xai.methods.loading import announce, network_hash
from lightning_xai.models.identity import weights_hash
from lightning_xai.models.loading.sources import as_network
from lightning_xai.results.spec import RunSpec, config_hash
from lightning_xai.version import __version__

_LOGGED_CROPS = 6


@dataclass(frozen=True)
class AuditPlan:
    """What to audit. ``lightning_xai.audit`` describes the fields that it has.

    Attributes:
        classifier_options: The command's options of the model, as ``load_classifier`` takes them.
        speed: Likewise.
    """

    classes: str | Sequence[str] | None
    max_classes: int
    methods: Given[Explainer] | None
    baseline: str | Path | Audit | None
    split: Literal["test", "val"]
    batch_size: int | None
    seed: int
    classifier_options: dict[str, Any] | None = None
    speed: Speed | None = None

    def __post_init__(self) -> None:
        check_int("max_classes", self.max_classes)
        check_choice("split", self.split, ("test", "val"))
        if self.batch_size is not None:
            check_int("batch_size", self.batch_size)


@dataclass(frozen=True)
class AuditJob:
    """An audit that has passed every check, and whose folder is open.

    Attributes:
        call: Its devices.
        model: From ``load_pair``.
        planned: Its settings, its spec and its data.
        work: What it does with the model.
        described: The ``model`` and the ``settings`` of audit.json.
        baseline: An earlier audit to compare with.
        is_kept: Whether its folder is the user's, and not a temporary one.
    """

    call: Call
    model: Classifier
    planned: PlannedRun
    work: AuditWork
    described: dict[str, Any]
    baseline: Audit | None
    is_kept: bool

    def trainer(self, loggers: list[Logger], callbacks: Sequence[Callback] = ()) -> Trainer:
        """Return its Trainer. It writes no metrics.csv, by which a report would know a run."""
        options: dict[str, Any] = {"plugins": with_environment(self.call.options)}
        return Trainer(
            **self.call.options | options,
            logger=loggers or False,
            callbacks=[QuietWorkers(), *callbacks],
            default_root_dir=self.call.folder,
        )

    def run(self, trainer: Trainer, progress: Progress) -> Audit:
        """Do what the folder lacks, write the results, and log them."""
        work, folder = self.work, self.work.folder
        if not (self.is_kept or wandb_loggers(trainer)):
            work = replace(work, methods={})  # Nobody would see the page.
        module = AuditModule(self.model, work, progress)
        if self.call.writes and not folder.start.is_file():
            self.planned.spec.write(folder, self.planned.spec.data)
        trainer.test(module, verbose=False)
        if self.call.writes:
            data, maps = self.planned.data, module.methods_hash
            images = write_results(work, data, self.described, maps, self.baseline)
        self.call.wait_for_first(trainer)
        audit = Audit.load(folder.folder)
        if self.call.writes:
            _log(trainer, audit, images, folder.folder / PAGE)
        return audit


@contextmanager
def opened_audit(
    source: str | Path | nn.Module,
    images: Any,
    plan: AuditPlan,
    out: Path | None,
    hardware: dict[str, Any],
    is_command: bool = False,
) -> Iterator[AuditJob]:
    """Load the model and the data, refuse whatever does not fit, and lock the folder."""
    baseline = plan.baseline
    if not isinstance(baseline, Audit | None):
        baseline = Audit.load(optional_folder("baseline", baseline) or "")
    if isinstance(source, ExportedProgram):
        source = as_network(source)
    with entered_call(out, plan.seed, hardware, is_command) as call, ExitStack() as stack:
        folder = AuditFolder(call.folder)
        resumed = folder.start.is_file()
        if call.writes and not resumed:
            require_unused(folder.folder, "Give another folder as out.")
        with trusting_model(source, plan.classifier_options):
            job = _job(source, images, plan, call, baseline, out is not None)
        if call.writes:
            stack.enter_context(open_run(folder, resumed))
            if resumed:
                _require_same(folder, job.planned.spec)
                if is_command:
                    print(f"Going on with the audit in {folder.folder}.", file=sys.stderr)
        yield job


def _job(
    source: str | Path | nn.Module,
    images: Any,
    plan: AuditPlan,
    call: Call,
    baseline: Audit | None,
    is_kept: bool,
) -> AuditJob:
    if isinstance(images, str | os.PathLike):
        images = Folder(root=str(Path(images).expanduser().resolve()))
    if isinstance(images, ImageDataModule):
        images = images.tolerant()
    model, data = load_pair(source, images, plan.split, plan.classifier_options)
    model.speed, seed = plan.speed or model.speed, int(plan.seed)
    announce(model)
    predictor = Predictor(model.eval(), data, plan.split)
    names, is_regression = predictor.class_names, data.task == "regression"
    classes = set() if plan.classes is None else find_classes(plan.classes, names, is_regression)
    if baseline is not None:
        if (task := baseline.contents["performance"]["task"]) != data.task:
            raise InputError(
                f"The baseline is an audit of a {TASK_WORDS[task]} model, and this one is of a "
                f"{TASK_WORDS[data.task]} model. Give an audit of the same task."
            )
        flagged = {finding.class_name for finding in baseline.findings if finding.flagged}
        classes |= {label for label, name in enumerate(names) if name in flagged}
    fixed = {"seed": seed, "split": plan.split, "task": data.task, **data.view}
    fixed |= {"library": data.library, "version": __version__}
    contents = config_hash([data.describe()["contents"], predictor.identity])
    spec = RunSpec(fixed, contents, sources={NETWORK: network_hash(model)})
    facts: dict[str, Any] = {"name": classifier_name(source), "task": model.task}
    facts |= {"weights": weights_hash(model), "trained_here": model.trained_here}
    described: dict[str, dict[str, Any]] = {
        "model": facts | {"assumptions": list(model.assumptions)},
        "settings": {"seed": seed, "split": plan.split, "max_classes": plan.max_classes},
    }
    work = AuditWork(
        folder=AuditFolder(call.folder),
        predictor=predictor,
        classes=classes,
        max_classes=plan.max_classes if plan.classes is None else 0,
        retests=Retest.all(baseline, names),
        methods=choose_methods(model, data.image_size, plan.methods, seed),
        seed=seed,
        batch_size=plan.batch_size,
        workers=data.num_workers,
    )
    own = {"classifier": stored_source(source), "classes": plan.classes, **described["settings"]}
    settings = plain_values({"seed_everything": seed, "data": data, "audit": own})
    name = f"audit-{type(data).__name__}-seed{seed}".lower()
    planned = PlannedRun("audit", name, settings, spec, data)
    return AuditJob(call, model, planned, work, described, baseline, is_kept)


def _require_same(folder: AuditFolder, spec: RunSpec) -> None:
    """Refuse a folder that holds the work of another audit."""
    try:
        before = RunSpec.read(folder)
    except InputError:
        before = None
    if before is None:
        raise InputError(f"{folder.start} cannot be read. Give another folder as out.")
    if names := before.differences(spec):
        change = describe_change(before, names[0], spec)
        raise InputError(
            f"The audit in {folder.folder} was started with {change}. Give another folder as out. "
            "To see what has changed, give this one as baseline."
        )
    folder.require_confined()


def logged_metrics(audit: Audit) -> dict[str, float]:
    """Return the few numbers of an audit that a logger gets."""
    numbers = {
        "accuracy": audit.accuracy,
        "images": len(audit.predictions),
        "mistakes": len(audit.mistakes),
        "classes_tested": len(audit.contents["settings"]["classes"]),
        "confirmed": sum(finding.confirmed for finding in audit.findings),
        "flagged": sum(finding.flagged for finding in audit.findings),
    }
    return {f"audit/{name}": float(value) for name, value in numbers.items() if value is not None}


def _log(trainer: Trainer, audit: Audit, images: AuditImages, page: Path) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(logged_metrics(audit), step=0)
        logger.save()
    for logger in wandb_loggers(trainer):
        import wandb

        columns = ["finding", "class", "kind", "flagged", "summary", "reason", "crops"]
        rows = [
            [place, one.class_name, one.kind, one.flagged, one.summary, one.reason, pictures]
            for place, one in enumerate(audit.findings, 1)
            if one.confirmed
            for pictures in [list(map(wandb.Image, crops(one, images, _LOGGED_CROPS)))]
        ]
        logger.experiment.summary.update({"verdict": audit.verdict, "headline": audit.headline})
        logger.log_table("audit/findings", columns, rows, step=0)
        logger.log_table("audit/classes", dataframe=audit.table.reset_index(), step=0)
        html = wandb.Html(page.read_text(encoding="utf-8"), inject=False)
        logger.experiment.log({"audit/page": html})
