"""What a method did on each image."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_xai.core import Attribution, Batch
from lightning_xai.core.ranks import gathered
from lightning_xai.methods import Outcome
from lightning_xai.results import Run
from lightning_xai.results.run import printable
from lightning_xai.results.spreadsheets import as_text


class _Record(NamedTuple):
    id: str
    label: int
    prediction: int
    probability: float
    values: np.ndarray | None
    scores: dict[tuple[str, str], float]


class ImageRecords(Callback):
    """Writes each image's prediction, map and scores after ``validate``, ``test`` or ``predict``.

    Rows are sorted by id, so the files do not depend on the number of processes.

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

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        """Keep the batch's outcome."""
        if trainer.state.fn == TrainerFn.FITTING or not isinstance(outputs, Outcome):
            return
        probabilities, predictions = (part.tolist() for part in outputs.probabilities.max(1))
        scores = {key: values.tolist() for key, values in outputs.scores.items()}
        maps = None
        if outputs.attribution is not None:
            maps = outputs.attribution.values.cpu().numpy()
            self._signed = outputs.attribution.signed
        for row, (name, label) in enumerate(zip(batch.ids, batch.labels.tolist(), strict=True)):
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
        columns: dict[str, list[Any]] = {
            "id": [record.id for record in records],
            "label": [record.label for record in records],
            "prediction": [record.prediction for record in records],
            "prediction_name": [printable(self.output_name(one.prediction)) for one in records],
            "probability": [record.probability for record in records],
        }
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
