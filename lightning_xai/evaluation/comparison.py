"""Every explainer and metric on one image, doing only what its record lacks."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import Attribution, Batch, Classifier, Explainer, InputError
from lightning_xai.core.explainer import plain_logits
from lightning_xai.core.sharing import digest, sharing
from lightning_xai.core.speed import Speed
from lightning_xai.evaluation.pairing import contrasts_targets
from lightning_xai.evaluation.protocol import describe
from lightning_xai.evaluation.scoring import perturbs, score
from lightning_xai.evaluation.subjects import Chooser, Subject
from lightning_xai.explainers import VAR, Centre, Edges, Random
from lightning_xai.metrics import Scores, Seconds
from lightning_xai.models.optimize import optimize
from lightning_xai.results.image_store import Record
from lightning_xai.viz import map_defect

CONTROLS = (Random, Centre, Edges)
#: What ``map_defect`` says of a map. A record holds the position in this list.
DEFECTS = (None, "map is not finite", "map is empty", "map is constant")
LAYOUT = (16, 16)
# How far another device, or TF32, can move a map, as a share of its length.
_ROUNDING = 0.5


class Comparison:
    """The explainers and metrics of a table, each known by a key that stands for its settings.

    A record holds the image's ``inputs`` digest, ``label``, ``prediction`` and ``confidence``;
    ``targets``, ``objects``, ``probability`` and ``chance`` for each target; the ``layout`` of its
    masks; ``<explainer>/map``, ``/defects`` and ``/layout``; and ``<explainer>/<metric>/values``,
    ``/curves`` and ``/points``.

    Args:
        explainers: By their names in the table.
        metrics: By their names in the table.
        choose: Gives each image its targets.
        keep_maps: Whether records hold the maps.
    """

    def __init__(
        self,
        explainers: Mapping[str, Explainer],
        metrics: Mapping[str, Metric],
        choose: Chooser,
        keep_maps: bool,
    ) -> None:
        self.rows = {name: describe(explainer) for name, explainer in explainers.items()}
        self._described = {name: describe(metric) for name, metric in metrics.items()}
        self.row_keys = {name: row.key for name, row in self.rows.items()}
        by_key = {self.row_keys[name]: explainer for name, explainer in explainers.items()}
        self.explainers = {name: _on_shared_base(e, by_key) for name, e in explainers.items()}
        self.metrics = dict(metrics)
        self.choose = choose
        self.keep_maps = keep_maps
        self.run_at("plain", torch.float32)

    def run_at(self, speed: Speed, precision: torch.dtype) -> None:
        """Note how the model runs. Fast times, and scores in bfloat16, get keys of their own."""
        self._pace = "" if speed == "plain" else "-fast"
        self.columns = dict(self._described)
        for name, column in self._described.items():
            if precision == torch.bfloat16 and perturbs(self.metrics[name]):
                settings = column.settings | {"precision": "bfloat16"}
                self.columns[name] = replace(column, settings=settings)
        self.column_keys = {name: column.key for name, column in self.columns.items()}

    def cell(self, explainer: str, metric: str) -> str:
        """Return the key under which a record holds this pair's scores."""
        key = f"{self.row_keys[explainer]}/{self.column_keys[metric]}"
        # The size of a chunk changes no map, and so is not in a row's key, but it does change time.
        timed = isinstance(self.metrics[metric], Seconds)
        return f"{key}-{self.explainers[explainer].chunk_size}{self._pace}" if timed else key

    def complete(self, model: Classifier, batch: Batch, record: Record) -> bool:
        """Add what is missing to the record of a batch of one image, and say if anything was."""
        held = (batch.images, batch.labels, batch.objects, batch.masks)
        inputs = np.frombuffer(digest(*(part for part in held if part is not None)), np.uint8)
        if record and not np.array_equal(record["inputs"], inputs):
            raise InputError(
                f"The image {batch.ids[0]}, its label or its mask has changed since it was scored. "
                "Restore the data and its options, or start a new run."
            )
        missing = {
            name: [m for m in self.metrics if f"{self.cell(name, m)}/values" not in record]
            for name in self.explainers
        }
        with sharing(model):
            subject, probabilities = self.subject(model, batch)
            if record:
                self._require_same_outputs(batch.ids[0], subject, probabilities, record)
            if not any(missing.values()):
                return False
            optimize(model, batch.images.shape[2:])  # Or the first method's time would include it.
            record |= {"inputs": inputs, **_facts(batch, subject, probabilities)}
            for name in filter(missing.__getitem__, missing):
                self._score(model, subject, name, missing[name], record)
        return True

    def _require_same_outputs(
        self, image: str, subject: Subject, probabilities: Tensor, record: Record
    ) -> None:
        """Refuse to use stored scores if the model sees the image otherwise than it did."""
        chances = probabilities[record["targets"].clip(max=len(probabilities) - 1)].numpy()
        # Wide enough for another device's rounding.
        if not np.allclose(chances, record["probability"], rtol=0.02, atol=1e-3, equal_nan=True):
            raise InputError(
                f"The classifier gives {image} other probabilities than when it was scored, so it "
                "is another classifier. Give the same one, or start a new run."
            )
        if record["targets"].tolist() != subject.targets[0].tolist():
            cause = "as a near tie can on other hardware. Resume on the same"
            if self.choose.rule != "predicted":
                cause = "because its class names have changed. Give the same names"
            raise InputError(
                f"The model now gives {image} other targets than it was scored for, {cause}, or "
                "start a new run."
            )

    def other_maps(self, model: Classifier, batch: Batch, record: Record) -> list[str]:
        """Name the rows whose stored maps of an image are far from those that they make now."""
        subject, names = self.subject(model, batch)[0], []
        if record["targets"].tolist() != subject.targets[0].tolist():
            return []  # ``complete`` says why.
        for name, key in self.row_keys.items():
            if (stored := record.get(f"{key}/map")) is not None:
                maps = self.explainers[name].checked_maps(model, subject.images, subject.targets)
                now = _array(maps[0])
                limit = _ROUNDING * np.linalg.norm(stored)
                if now.shape != stored.shape or np.linalg.norm(now - stored) > limit:
                    names.append(name)
        return names

    def subject(self, model: Classifier, batch: Batch) -> tuple[Subject, Tensor]:
        """Return what is to be explained in a batch of one image, and the (C,) probabilities."""
        batch = batch._replace(images=batch.images.to(model.dtype))
        probabilities = plain_logits(model, batch.images)[0].softmax(0).cpu()
        return self.choose(batch, probabilities), probabilities

    def maps(self, model: Classifier, subject: Subject, name: str, record: Record) -> Tensor | None:
        """Return an explainer's (1, K, h, w) maps, or ``None`` if it has nothing to explain."""
        explainer = self.explainers[name]
        if subject.targets.shape[1] < 1 + contrasts_targets(explainer):
            return None
        if (stored := record.get(f"{self.row_keys[name]}/map")) is not None:
            return torch.tensor(stored[None], device=model.device)
        return explainer.checked_maps(model, subject.images, subject.targets)

    def _score(
        self, model: Classifier, subject: Subject, name: str, metrics: list[str], record: Record
    ) -> None:
        explainer, row = self.explainers[name], self.row_keys[name]
        maps = self.maps(model, subject, name, record)
        if maps is not None:
            record[f"{row}/defects"] = np.array([DEFECTS.index(map_defect(m)) for m in maps[0]])
            record[f"{row}/layout"] = _layout(maps[0])
            if self.keep_maps and not isinstance(explainer, CONTROLS):
                record[f"{row}/map"] = maps[0].cpu().numpy()
        for title in metrics:
            scores = Scores(torch.full(subject.targets.shape, torch.nan))
            if maps is not None:
                noise = isinstance(explainer, Random) and explainer.grid == "metric"
                attribution = Attribution(maps, subject.targets, explainer.signed, noise=noise)
                scores = score(self.metrics[title], model, explainer, subject, attribution)
            cell = self.cell(name, title)
            record[f"{cell}/values"] = scores.values[0].numpy()
            if scores.curves is not None and scores.points is not None:
                record[f"{cell}/curves"] = _array(scores.curves[0])
                record[f"{cell}/points"] = _array(scores.points)


def for_objects(explainers: Mapping[str, Explainer]) -> dict[str, Explainer]:
    """Return the rows for images in which several objects are explained."""
    return {name: e.for_objects() if isinstance(e, VAR) else e for name, e in explainers.items()}


def _on_shared_base(explainer: Explainer, by_key: Mapping[str, Explainer]) -> Explainer:
    """Have VAR refine the very explainer that has its own row, so that both use one set of maps."""
    if isinstance(explainer, VAR) and (base := by_key.get(describe(explainer.explainer).key)):
        explainer = copy.copy(explainer)
        explainer.explainer = base
    return explainer


def _facts(batch: Batch, subject: Subject, probabilities: Tensor) -> Record:
    targets = subject.targets[0].cpu()
    facts = {
        "label": batch.labels.cpu().numpy(),
        "prediction": probabilities.argmax()[None].numpy(),
        "confidence": _array(probabilities.max()[None]),
        "targets": targets.numpy(),
        "objects": np.array(subject.objects, np.int64),
        "probability": _array(probabilities[targets]),
        "chance": np.full(len(targets), np.nan, np.float32),
    }
    if subject.masks is not None:
        masks = subject.masks[0].float().cpu()
        facts["chance"] = _array(masks.mean((1, 2)))
        facts["layout"] = _array(F.adaptive_avg_pool2d(masks, LAYOUT))
    return facts


def _layout(maps: Tensor) -> np.ndarray:
    """Return each cell's share of the positive part of (K, h, w) maps; NaN where there is none."""
    cells = F.adaptive_avg_pool2d(maps.cpu().double().relu(), LAYOUT)
    return _array(cells / cells.sum((1, 2), keepdim=True))


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().float().numpy()
