"""The LightningModule that scores explainers by metrics."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import Metric

from lightning_xai.core import (
    Batch,
    Classifier,
    DataError,
    Explainer,
    InputError,
    ModelRunner,
    Task,
)
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.core.explainer import base_method
from lightning_xai.core.hardware import Speed, default_batch_size
from lightning_xai.core.history import History
from lightning_xai.core.ranks import gathered, patient_group
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data import ImageDataModule
from lightning_xai.data.loading import Loader
from lightning_xai.evaluation.aggregation import ScoreAggregator
from lightning_xai.evaluation.comparison import CONTROLS, Comparison, for_objects
from lightning_xai.evaluation.examples import Examples
from lightning_xai.evaluation.pairing import check_data, check_model, match_preprocessing
from lightning_xai.evaluation.protocol import classifier_identity, data_name
from lightning_xai.evaluation.publishing import publish_comparison
from lightning_xai.evaluation.scoring import for_images, with_donors
from lightning_xai.evaluation.selection import Selection
from lightning_xai.evaluation.targets import TargetChoice, TargetRule
from lightning_xai.explainers import Centre, Edges, Random
from lightning_xai.methods import Learned
from lightning_xai.methods.loading import announce
from lightning_xai.metrics import ImageMean
from lightning_xai.models.optimize import scoring_type
from lightning_xai.results import Run
from lightning_xai.results.migrations import allowed_tf32, library_of_evaluation, predates_the_trial
from lightning_xai.results.run import ImageStore

_DATA_FACTS: tuple[str, ...] = ("overlap", "bit_depth", "window")


class Evaluation(LightningModule):
    """Scores explainers by metrics, with ``Trainer.test``, and writes the results to a folder.

    Every pairing is checked on construction. Images are scored in fixed groups, and each group is
    stored when it is done. So no score depends on the number of processes or on a restart, and
    another batch size changes scores only by rounding. Given a folder that holds earlier work,
    only what is missing is computed.

    Args:
        classifier: What ``load_classifier`` takes. A module is copied.
        data: The images. Unless it says otherwise, they get the classifier's own size and crop.
        explainers: By their names in the table. ``random``, ``centre`` and ``edges`` are added.
        metrics: By their names in the table: any Metric whose ``update`` takes named arguments
            from ``attribution``, ``masks``, ``model``, ``images``, ``labels`` and ``explainer``.
        folder: Where the results go.
        targets: What is explained: the ``predicted`` class, the ``label``, or all ``objects``. By
            default the objects where an image has several, and otherwise the prediction. In
            multi-label data, that is every label with a probability of 0.5, or else the likeliest.
        split: ``test``, or ``val`` for tuning.
        images: Score only a fixed, class-balanced subset of this size.
        only_with_masks: Leave out images that have no mask.
        batch_size: The most images in one pass through the model, altered copies included. By
            default it is chosen for the device and the image size. It halves if memory runs out.
        keep_maps: Store the maps, so that a metric added later need not make them again.
        seed: Of the random control.
        classifier_options: ``architecture``, ``class_names``, ``mean`` and ``std``, as
            ``load_classifier`` takes them.
        speed: As ``load_classifier`` takes it; by default the classifier's own.
        device: Where the data passes its images through the model, before there is a Trainer. By
            default, where the classifier is.
        loaded: The classifier, if ``match_preprocessing`` has already returned it with ``data``.

    Attributes:
        means: After a test, in its first process: what was logged.

    Example:
        >>> from tempfile import mkdtemp
        >>> from lightning.pytorch import Trainer
        >>> from lightning_xai.data import Synthetic
        >>> from lightning_xai.explainers import Saliency
        >>> from lightning_xai.metrics import RegionAttribution
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 8))
        >>> evaluation = Evaluation(
        ...     model,
        ...     Synthetic(test_size=4, image_size=16),
        ...     {"saliency": Saliency()},
        ...     {"inside": RegionAttribution()},
        ...     mkdtemp(),
        ... )
        >>> trainer = Trainer(logger=False, enable_progress_bar=False)
        >>> sorted(trainer.test(evaluation, verbose=False)[0])[1:4]
        ['test/centre/inside', 'test/edges/inside', 'test/images']
    """

    def __init__(
        self,
        classifier: str | Path | nn.Module,
        data: ImageDataModule,
        explainers: Mapping[str, Explainer],
        metrics: Mapping[str, Metric],
        folder: str | Path,
        *,
        targets: TargetRule | None = None,
        split: Literal["test", "val"] = "test",
        images: int | None = None,
        only_with_masks: bool = False,
        batch_size: int | None = None,
        keep_maps: bool = True,
        seed: int = 0,
        classifier_options: dict[str, Any] | None = None,
        speed: Speed | None = None,
        device: torch.device | str | None = None,
        loaded: Classifier | None = None,
    ) -> None:
        super().__init__()
        rule = target_rule(targets, data)
        self.run, self.seed, self.batch_size = Run(Path(folder).expanduser()), seed, batch_size
        explainers = with_controls(explainers, seed, self.run)
        _check_kinds("metrics", metrics, Metric)
        if batch_size is not None:
            check_int("batch_size", batch_size)
        self.store = ImageStore(self.run.folder / "images")
        model, data = (
            (loaded, data) if loaded else match_preprocessing(classifier, data, classifier_options)
        )
        if self.run.protocol.is_file():
            data = data.resized_by(library_of_evaluation(self.run.read_protocol()))
        data = data.for_history((*_histories(explainers), *model.history))
        announce(model)
        self.model = model.eval()
        self.selection = Selection(data, split, images, only_with_masks)
        self.model.speed = speed or self.model.speed
        metrics = for_images(metrics, data.image_size)
        data.prepare_data()
        home = self.model.device
        outputs = data.pair_with(self.model.to(device if device and data.runs_model else home))
        self.model.to(home)
        objects = data.several_objects, data.min_probability
        choice = TargetChoice(rule, outputs, *objects, data.task, self.model.task)
        check_data(metrics, data, self.selection.has_masks, rule, choice.has_labels)
        several = rule == "objects" and data.several_objects
        explainers = for_objects(explainers) if several else explainers
        check_model(self.model, explainers, metrics, several)
        metrics = with_donors(metrics, self.selection)
        self.metrics = nn.ModuleList(metrics.values())
        self.comparison = Comparison(explainers, metrics, choice, keep_maps, self.selection)
        self.identity = classifier_identity(classifier, classifier_options, self.model, choice)
        self._has_tables = self._has_tf32_scores = False
        if self.run.protocol.is_file():
            self._continue(self.run.read_protocol())
        self.means: dict[str, float] = {}
        self._seen: list[str] = []
        self._runner = ExitStack()

    def test_dataloader(self) -> Loader:
        """Return the images, in the groups in which they are scored."""
        pixels = self.selection.data.image_size**2
        batch_size = self.batch_size or default_batch_size(self.device, pixels)
        return self.selection.loader(self.comparison.group_size(batch_size))

    def transfer_batch_to_device(self, batch: list[Batch], *_: Any, **__: Any) -> list[Batch]:
        """Leave a group on the host, where it is hashed. It is moved later, in one piece."""
        return batch

    def on_test_start(self) -> None:
        """Store the protocol before the first score, unless finished tables still need theirs."""
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"precision is {self.trainer.precision}. Half precision makes ties in maps and "
                "turns gradients, so give 32-true or 64-true."
            )
        self._seen = []
        self._group = patient_group(self.trainer.world_size)
        self.comparison.run_at(self.model.speed, scoring_type(self.model), self.batch_size)
        self._runner.close()  # A test that failed has left its own open.
        self._runner.enter_context(ModelRunner(self.model, self.batch_size))
        if self.run.protocol.is_file():
            ended = self.run.read_summary() if self.run.summary.is_file() else {}
            hardware = ended.get("hardware", f"1 × {self.device.type}")
            protocol = self.run.read_protocol()
            self._has_tf32_scores = allowed_tf32(protocol, str(hardware))
            if predates_the_trial(protocol):
                self._require_same_maps()
        if self.trainer.is_global_zero and not self._has_tables:
            self._write_protocol(self.run, len(self.selection.positions), None)

    def test_step(self, group: list[Batch], batch_idx: int) -> None:
        """Score a group of images, and store each one's record. What is stored already is kept."""
        ids = [image.ids[0] for image in group]
        records = [self.store.read(image_id) for image_id in ids]
        with frozen_eval(self.model) as ready, ModelRunner.of(ready).scope(shares=True):
            completed = self.comparison.score_missing(ready, group, records)
        for image_id, record in completed.items():
            self.store.write(image_id, record)
        self._seen += ids

    def on_test_epoch_end(self) -> None:
        """Write the tables from all processes' records, and log the means."""
        shares = gathered(self._seen, self.trainer.world_size, self._group)
        self._group = None  # It could not be copied or pickled.
        if self.trainer.is_global_zero:
            # The sampler repeats some groups to even out the shares.
            self.means = self._collect(sorted({image for share in shares for image in share}))
        # The others do not wait: a large table could outlast a collective's timeout.
        self.log_dict(self.means, rank_zero_only=True, batch_size=1)
        self._runner.close()

    def _collect(self, images: list[str]) -> dict[str, float]:
        data = self.selection.data
        scores = ScoreAggregator(self.comparison, data.class_names, self.model.class_name)
        for image in images:
            if not (record := self.store.read(image, maps=False)):
                raise InputError(
                    f"The scores of {image} are not in {self.store.folder}. All processes must "
                    "write to one shared folder."
                )
            scores.add(image, record)
        if not scores.places and data.task == "multilabel":
            raise DataError(
                f"None of the {len(images)} images has a label, so nothing is explained. Set "
                "targets to predicted, or score more images."
            )
        if not scores.places:
            raise DataError(
                f"None of the {len(images)} images holds an object that the model has a class for "
                "and finds likely enough. Use a model for these objects, or more images."
            )
        with frozen_eval(self.model) as ready:
            examples = Examples.gather(ready, scores, self.store, self.selection.load)
        values = scores.values()
        caveats = {name: one.caveat for name, one in self.comparison.explainers.items()}
        with self.run.replacing() as draft:
            scores.write(draft)
            examples.write(draft)
            self._write_protocol(draft, len(images), scores.inputs.hexdigest())
            sheet = examples.sheet()
            publish_comparison(self.trainer, draft, values, scores.curves(), sheet, caveats)
        self._has_tables = True
        means = {"/".join(cell): mean for cell, mean in values.mean().items()}
        means["images"] = len(images)
        means |= scores.predictions.means()
        return {f"{self.selection.split}/{name}": float(mean) for name, mean in means.items()}

    def _continue(self, stored: dict[str, Any]) -> None:
        """Refuse a folder whose scores are of another classifier, or for other targets."""
        ours = self.identity
        theirs = {"structure": ours["structure"]} | stored["classifier"]
        for name, before, now in (
            ("classifier", theirs["weights"], ours["weights"]),
            ("classifier with the same weights", theirs["structure"], ours["structure"]),
            ("task", theirs.get("task", "multiclass"), self.model.task),
            ("choice of targets", stored["targets"], self.comparison.choice.rule),
        ):
            if before != now:
                raise InputError(
                    f"{self.run.folder} holds scores for another {name} ({before}, not {now}). "
                    "Give the same one, or another folder."
                )
        ours["recipe"] = theirs["recipe"]  # Reports go on pooling it with the same runs.
        self._has_tables = stored["data"]["digest"] is not None

    def _require_same_maps(self) -> None:
        """Explain one scored image again, to see that the model is read as it was then."""
        stored = (image for image in self.selection.positions if self.store.read(image, maps=False))
        if (image := next(stored, None)) is None:
            return
        loaded, record = self.selection.load(image), self.store.read(image)
        with frozen_eval(self.model) as ready, ModelRunner.of(ready).scope(shares=True):
            rows = self.comparison.other_maps(ready, loaded, record)
        if rows:
            raise InputError(
                f"This release gives other maps of {', '.join(rows)} than those in "
                f"{self.run.folder}, because it reads this model otherwise (see CHANGELOG.md). "
                "That run can still be reported. For more scores, start a new run."
            )

    def _write_protocol(self, run: Run, images: int, inputs: str | None) -> None:
        comparison, data = self.comparison, self.selection.data
        facts = data.describe()
        explainers = {
            name: comparison.explainer_specs[name].stored()
            | {
                "control": isinstance(explainer, CONTROLS),
                "signed": explainer.signed,
                "class_specific": explainer.class_specific,
                "caveat": explainer.caveat,
            }
            for name, explainer in comparison.explainers.items()
        }
        metrics = {
            name: comparison.metric_specs[name].stored()
            | {"higher_is_better": metric.higher_is_better}
            | _wording(metric, self.model.task)
            for name, metric in comparison.metrics.items()
        }
        protocol = {
            "seed": self.seed,
            "speed": self.model.speed,
            "precision": str(scoring_type(self.model)).removeprefix("torch."),
            "targets": comparison.choice.rule,
            "classifier": self.identity
            | {"assumptions": list(self.model.assumptions), "task": self.model.task},
            "data": {
                "name": data_name(data),
                "task": data.task,
                "split": self.selection.split,
                "images": images,
                **data.view,
                "library": data.library,
                **{name: facts[name] for name in _DATA_FACTS if name in facts},
                "digest": inputs,
            },
            "explainers": explainers,
            "metrics": metrics,
        }
        run.write_protocol(protocol | ({"tf32": True} if self._has_tf32_scores else {}))


def target_rule(given: TargetRule | None, data: ImageDataModule) -> TargetRule:
    """Return the rule that was given, or else the one that suits the data."""
    check_choice("targets", given, (*get_args(TargetRule), None))
    return given or ("objects" if data.several_objects else "predicted")


def with_controls(
    explainers: Mapping[str, Explainer], seed: int, run: Run | None = None
) -> dict[str, Explainer]:
    """Return the explainers with the three controls, or with those that a run was begun with."""
    _check_kinds("explainers", explainers, Explainer)
    table = dict(explainers)
    controls = {"random": Random(seed=seed), "centre": Centre(), "edges": Edges()}
    if run and run.protocol.is_file():
        stored = run.read_protocol()["explainers"]
        controls = {name: one for name, one in controls.items() if name in stored}
    for name, control in controls.items():
        if not isinstance(table.setdefault(name, control), type(control)):
            raise InputError(f"{name} is the name of a control. Give your explainer another.")
    return table


def _wording(metric: Metric, task: Task) -> dict[str, Any]:
    if not isinstance(metric, ImageMean):
        return {}
    return dict(zip(("description", "curve_axes"), metric.wording(task), strict=True))


def _histories(explainers: Mapping[str, Explainer]) -> History:
    """Return what the learned explainers were trained on."""
    bases = map(base_method, explainers.values())
    learned = (one.method for one in bases if isinstance(one, Learned))
    return tuple(run for method in learned for run in method.model.history)


def _check_kinds(argument: str, named: object, kind: type) -> None:
    fits = isinstance(named, Mapping) and named
    if not (fits and all(isinstance(k, str) and isinstance(v, kind) for k, v in named.items())):  # type: ignore[attr-defined]
        raise InputError(f"Give {argument} as a dict from names to {kind.__name__} objects.")
