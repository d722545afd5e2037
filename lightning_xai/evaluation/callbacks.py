"""Callbacks that record what a trained method does: pictures, predictions and curves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from PIL import Image
from torch import Tensor

from lightning_xai.core import Attribution, Batch, InputError, Task
from lightning_xai.core.hardware import to_host
from lightning_xai.core.ranks import gathered
from lightning_xai.evaluation.publishing import publish_picture, wandb_loggers
from lightning_xai.methods import AHA, DiffMask, Outcome
from lightning_xai.methods.base import top_outputs
from lightning_xai.methods.importance.base import ImportanceMethod
from lightning_xai.metrics import ThresholdCurves
from lightning_xai.results import Run
from lightning_xai.results.escaping import as_text
from lightning_xai.results.previews import PREVIEWS, write_preview_images, write_preview_maps
from lightning_xai.results.run import printable
from lightning_xai.viz import (
    as_picture,
    contact_sheet,
    depth_sheet,
    importance_sheet,
    overlay,
    threshold_figure,
)
from lightning_xai.viz.sheets import with_caveats

_TILE = (160, 160)


class Pictures(Callback, ABC):
    """Draws fixed images after each validation, and as ``<name>.png`` for the tested weights.

    Args:
        run: Where the pictures go.
        batch: The images, such as a data module's ``preview``.

    Attributes:
        name: Of the files, and in W&B.
        method: The kind of module that it draws.
    """

    name: ClassVar[str]
    method: ClassVar[type]

    def __init__(self, run: Run, batch: Batch) -> None:
        self.run = run
        self.batch = batch

    @abstractmethod
    def sheet(self, module: Any, images: Tensor) -> Image.Image:
        """Draw the module's maps of the batch's images, which are on its device."""

    def maps(self, module: Any, images: Tensor) -> Tensor:
        """Return one (B, h, w) map of each image, for the run's page."""
        targets = torch.zeros(len(images), 1, dtype=torch.long, device=images.device)
        return module.attribute(images, targets)[:, 0]

    def moment(self, trainer: Trainer) -> str:
        """Name a validation. A long epoch may have several."""
        return f"step_{trainer.global_step:06d}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse a module that it cannot draw."""
        if not isinstance(pl_module, self.method):
            raise InputError(
                f"{type(self).__name__} draws the maps of {self.method.__name__}, and this module "
                f"is a {type(pl_module).__name__}. Leave the callback out. To draw a classifier's "
                "maps, use an explainer and lightning_xai.viz.overlay, or 'lightning_xai explain'."
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``<name>_<moment>.png``, once the module has judged its weights."""
        if not trainer.sanity_checking:
            self._draw(trainer, pl_module, f"{self.name}_{self.moment(trainer)}")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``<name>.png``."""
        self._draw(trainer, pl_module, self.name)

    @torch.no_grad()
    def _draw(self, trainer: Trainer, module: Any, file: str) -> None:
        if not trainer.is_global_zero:
            return
        images = self.batch.images.to(module.device, module.model.dtype)
        sheet = with_caveats(self.sheet(module, images), [module.caveat] * bool(module.caveat))
        publish_picture(trainer, self.run, self.name, file, sheet)
        # The test that ends a training adds to its previews. A test of its own has no page.
        if trainer.state.fn == TrainerFn.FITTING or (self.run.folder / PREVIEWS).is_dir():
            self._store(trainer, module, images)

    def _store(self, trainer: Trainer, module: Any, images: Tensor) -> None:
        pictures, masks = [*map(as_picture, self.batch.images)], self.batch.masks
        objects = None if masks is None else masks.any(1).numpy()
        write_preview_images(self.run.folder, [*map(printable, self.batch.ids)], pictures, objects)
        moment = None if trainer.testing else (trainer.global_step, trainer.current_epoch)
        write_preview_maps(self.run.folder, self.maps(module, images).float().cpu().numpy(), moment)


class ImportancePictures(Pictures):
    """The importance of IA, EA or PA, above the true masks."""

    name = "importance"
    method = ImportanceMethod

    def sheet(self, module: ImportanceMethod, images: Tensor) -> Image.Image:
        """Draw a column for each image."""
        maps, masks = self.maps(module, images), self.batch.masks
        return importance_sheet(images, maps, None if masks is None else masks.any(1))

    def moment(self, trainer: Trainer) -> str:
        """Name the epoch."""
        return f"epoch_{trainer.current_epoch:03d}"


class DepthPictures(Pictures):
    """DiffMask's mask at each depth."""

    name = "depths"
    method = DiffMask

    def sheet(self, module: DiffMask, images: Tensor) -> Image.Image:
        """Draw a row for each image."""
        return depth_sheet(images, module.depth_maps(module.model, images), float(module.cut))


class ClassPictures(Pictures):
    """AHA's unrefined maps of the top two classes."""

    name = "maps"
    method = AHA

    def maps(self, module: AHA, images: Tensor) -> Tensor:
        """Return those of the predicted classes."""
        return module.network(module.model, module.backbone, images, None).maps[:, 0]

    def sheet(self, module: AHA, images: Tensor) -> Image.Image:
        """Draw a column for each image."""
        logits = module(images)
        targets = logits.topk(min(2, logits.shape[1])).indices
        maps = module.network(module.model, module.backbone, images, targets).maps
        pictures = [as_picture(image).resize(_TILE) for image in images]
        rows = {"image": pictures}
        for title, column in zip(("prediction", "runner-up"), maps.unbind(1), strict=False):
            pairs = zip(pictures, column, strict=True)
            rows[title] = [overlay(picture, values) for picture, values in pairs]
        return contact_sheet(rows)


class _Record(NamedTuple):
    id: str
    label: int | list[float]
    prediction: int
    outputs: list[float]
    values: np.ndarray | None
    scores: dict[tuple[str, str], float]


class ImageRecords(Callback):
    """Writes each image's prediction, map and scores after ``validate``, ``test`` or ``predict``.

    Rows are sorted by id, so the files do not depend on the number of processes. Multi-label and
    regression runs have a ``label_<name>`` column for each name, and a ``probability_<name>`` or a
    ``prediction_<name>``.

    Args:
        run: Where ``predictions.csv``, ``maps.npz`` and ``scores.parquet`` go.
        class_names: A name for each class.
        output_name: Names a prediction, if the model's outputs are not those classes.
    """

    def __init__(
        self, run: Run, class_names: list[str], output_name: Callable[[int], str] | None = None
    ) -> None:
        self.run = run
        self.class_names = [printable(name) for name in class_names]
        self.output_name = output_name or self.class_names.__getitem__
        self._records: list[_Record] = []
        self._signed = False
        self._task: Task = "multiclass"

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        """Keep the batch's outcome."""
        if trainer.state.fn == TrainerFn.FITTING or not isinstance(outputs, Outcome):
            return
        self._task = pl_module.model.task
        top, kept = top_outputs(outputs.probabilities, self._task), outputs.probabilities
        if self._task == "multiclass":
            kept = kept.gather(1, top)
        parts = to_host([kept, top[:, 0], batch.labels, *outputs.scores.values()])
        probabilities, predictions, labels, *columns = (part.tolist() for part in parts)
        scores = dict(zip(outputs.scores, columns, strict=True))
        maps = None
        if outputs.attribution is not None:
            maps = outputs.attribution.values.cpu().numpy()
            self._signed = outputs.attribution.signed
        for row, (name, label) in enumerate(zip(batch.ids, labels, strict=True)):
            known = {key: all_[row] for key, all_ in scores.items() if not math.isnan(all_[row])}
            values = None if maps is None else maps[row]
            record = _Record(
                printable(name), label, predictions[row], probabilities[row], values, known
            )
            self._records.append(record)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Gather the processes' records and write them."""
        if trainer.state.fn == TrainerFn.FITTING:
            return
        shares = gathered(self._records, trainer.world_size)
        records = sorted((record for share in shares for record in share), key=lambda r: r.id)
        self._records = []
        if trainer.is_global_zero and records:
            self._write_predictions(records)
            self._write_maps(records)
            self._write_scores(records)

    on_validation_batch_end = on_predict_batch_end = on_test_batch_end
    on_validation_epoch_end = on_predict_epoch_end = on_test_epoch_end

    def _write_predictions(self, records: list[_Record]) -> None:
        columns: dict[str, Sequence[Any]] = {"id": [record.id for record in records]}
        labels: list[Any] = [record.label for record in records]
        if isinstance(labels[0], list):
            for name, values in zip(self.class_names, zip(*labels, strict=True), strict=True):
                columns[f"label_{name}"] = values
        else:
            columns["label"] = labels
        if self._task == "multiclass":
            columns |= {
                "prediction": [record.prediction for record in records],
                "prediction_name": [printable(self.output_name(one.prediction)) for one in records],
                "probability": [record.outputs[0] for record in records],
            }
        else:
            kind = "prediction" if self._task == "regression" else "probability"
            for at, values in enumerate(zip(*(record.outputs for record in records), strict=True)):
                name = f"{kind}_{printable(self.output_name(at))}"
                columns[f"{name}_{at}" if name in columns else name] = values
        self.run.write_table("predictions.csv", {k: [*map(as_text, v)] for k, v in columns.items()})

    def _write_maps(self, records: list[_Record]) -> None:
        if maps := [record.values for record in records if record.values is not None]:
            targets = torch.tensor([[record.prediction] for record in records])
            attribution = Attribution(torch.from_numpy(np.stack(maps)), targets, self._signed)
            self.run.write_maps([record.id for record in records], attribution)

    def _write_scores(self, records: list[_Record]) -> None:
        rows = [
            (record.id, explainer, record.prediction, metric, value)
            for record in records
            for (explainer, metric), value in record.scores.items()
        ]
        if rows:
            names = ("id", "explainer", "target", "metric", "value")
            columns = {name: [row[at] for row in rows] for at, name in enumerate(names)}
            self.run.write_table("scores.parquet", columns)


class CurveLog(Callback):
    """Measures ``ThresholdCurves`` on the test set, and writes them as a table and a figure.

    A multi-label model's curves hold AUROC in place of accuracy, and a regression's R².

    Args:
        run: Where they go.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.curves = ThresholdCurves()

    def on_test_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Start afresh."""
        curves = ThresholdCurves(self.curves.thresholds, pl_module.model.task)
        self.curves = curves.to(pl_module.device)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        """Add the batch, at the precision at which it was tested."""
        with trainer.precision_plugin.forward_context():
            self.curves.update(pl_module, batch.images, batch.labels)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``curves.csv`` and ``figures/curves.png``, and log both to W&B."""
        curves = {name: values.tolist() for name, values in self.curves.compute().items()}
        if not trainer.is_global_zero:
            return
        self.run.write_table("curves.csv", curves)
        publish_picture(trainer, self.run, "test/curves_figure", "curves", threshold_figure(curves))
        for logger in wandb_loggers(trainer):
            rows = [list(row) for row in zip(*curves.values(), strict=True)]
            logger.log_table("test/curves", list(curves), rows, step=trainer.global_step)
