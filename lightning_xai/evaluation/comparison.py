"""Every explainer and metric on a group of images, doing only what their records lack."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import Attribution, Batch, Classifier, Explainer, InputError, ModelRunner
from lightning_xai.core.hardware import Speed, to_device, to_host
from lightning_xai.core.seeding import derive_seed, hash_tensors
from lightning_xai.evaluation.matching import image_sources
from lightning_xai.evaluation.protocol import describe
from lightning_xai.evaluation.saved import for_batch, matched, reads_saved
from lightning_xai.evaluation.scoring import perturbs, score
from lightning_xai.evaluation.selection import Selection
from lightning_xai.evaluation.targets import EvalBatch, ImageTargets, TargetChoice, eval_batches
from lightning_xai.explainers import VAR, Centre, Edges, Random
from lightning_xai.explainers.wrapper import Wrapper
from lightning_xai.metrics import Seconds
from lightning_xai.metrics.calling import arguments
from lightning_xai.metrics.confidence import ConfidenceChange
from lightning_xai.metrics.maps import finite_or_zero
from lightning_xai.metrics.perturbed_forward import PerturbationMetric
from lightning_xai.results.run import Record
from lightning_xai.viz.overlays import map_defect

CONTROLS = (Random, Centre, Edges)
#: Why a map shows nothing. A record holds the position in this list.
DEFECTS = (None, "map is not finite", "map is empty", "map is constant")
LAYOUT = (16, 16)
# How far another device, or TF32, can move a map, as a share of its length.
_ROUNDING = 0.5
_SMALLEST_GROUP = 16
# In the key of a time, this stands for the default bound on a pass.
_DEFAULT_BOUND = 16


class Comparison:
    """The explainers and metrics of a table, each known by a key that stands for its settings.

    A record holds the image's ``inputs`` hash, ``label``, ``prediction`` and ``confidence``;
    ``targets``, ``objects``, ``probability`` and ``chance`` (the mask's share of the image) for
    each target; the ``layout`` of its masks; a hash of the ``group`` in which it was last scored;
    ``<explainer>/map``, ``/defects`` and ``/layout``; and ``<explainer>/<metric>/values``,
    ``/curves`` and ``/points``. With multi-label and regression data, it also holds all the
    model's probabilities or values, as ``outputs``.

    Args:
        explainers: By their names in the table.
        metrics: By their names in the table.
        choice: How each image's targets are chosen.
        keep_maps: Whether records hold the maps.
        selection: The images, to which saved maps are matched.
    """

    def __init__(
        self,
        explainers: Mapping[str, Explainer],
        metrics: Mapping[str, Metric],
        choice: TargetChoice,
        keep_maps: bool,
        selection: Selection,
    ) -> None:
        self.explainer_specs = {name: describe(explainer) for name, explainer in explainers.items()}
        self._described = {name: describe(metric) for name, metric in metrics.items()}
        self.explainer_keys = {name: row.key for name, row in self.explainer_specs.items()}
        by_key = {self.explainer_keys[name]: explainer for name, explainer in explainers.items()}
        self.explainers = {name: _on_shared_base(e, by_key) for name, e in explainers.items()}
        for name, explainer in self.explainers.items():
            if reads_saved(explainer):
                classes = 1 + max(output for outputs in choice.outputs for output in outputs)
                self.explainers[name] = matched(
                    explainer,
                    *image_sources(selection, choice),
                    channels=selection.data.channels,
                    classes=classes,
                )
        self.metrics = dict(metrics)
        self.choice = choice
        self.keep_maps = keep_maps
        self.run_at("plain", torch.float32)

    def run_at(self, speed: Speed, precision: torch.dtype, batch_size: int | None = None) -> None:
        """Note how the model runs. Fast times, and scores in bfloat16, get keys of their own."""
        self._pace, self._batch_size = "" if speed == "plain" else "-fast", batch_size
        self.metric_specs = dict(self._described)
        for name, column in self._described.items():
            if precision == torch.bfloat16 and perturbs(self.metrics[name]):
                settings = column.settings | {"precision": "bfloat16"}
                self.metric_specs[name] = replace(column, settings=settings)
        self.metric_keys = {name: column.key for name, column in self.metric_specs.items()}

    def cell(self, explainer: str, metric: str) -> str:
        """Return the key under which a record holds this pair's scores."""
        key = f"{self.explainer_keys[explainer]}/{self.metric_keys[metric]}"
        if not isinstance(self.metrics[metric], Seconds):
            return key
        # The bound on a pass changes no map, and so is not in a row's key, but it does change time.
        bounds = filter(None, (self.explainers[explainer].chunk_size, self._batch_size))
        return f"{key}-{min(bounds, default=_DEFAULT_BOUND)}{self._pace}"

    def group_size(self, batch_size: int) -> int:
        """Return how many images to score together.

        The points of a curve fill the passes anyway. Then smaller groups are stored sooner, and
        divide better among processes.
        """
        metrics = self.metrics.values()
        if any(perturbs(one) and not isinstance(one, ConfidenceChange) for one in metrics):
            return max(min(batch_size, _SMALLEST_GROUP), batch_size // 4)
        return batch_size

    def score_missing(
        self, model: Classifier, group: Sequence[Batch], records: Sequence[Record]
    ) -> dict[str, Record]:
        """Return, by image id, the full records of those images in a group that lacked something.

        Args:
            model: As ``frozen_eval`` yields it.
            group: Batches of one image each, on the host.
            records: What is stored for each so far.
        """
        hashes = [_inputs_hash(*pair) for pair in zip(group, records, strict=True)]
        whole = eval_batches(model, group, self.choice)
        for image, targets, record in zip(group, whole[0], records, strict=True):
            if record:
                self._require_same_outputs(image.ids[0], targets, record)
        # In a run that has gained both images and metrics, some images lack more than others.
        alike: dict[str, list[int]] = defaultdict(list)
        for index, record in enumerate(records):
            if missing := self._missing([record]):
                alike[repr(missing)].append(index)
        completed = {}
        for lacking in alike.values():
            members = _with_companions(lacking, group, records)
            chosen, batches = whole
            if len(members) < len(group):
                chosen, batches = eval_batches(model, [group[at] for at in members], self.choice)
            before, together = [records[at] for at in members], _group_hash(group, members)
            scores = self._score(model, batches, self._missing(before), before)
            for batch, arrays in zip(batches, scores, strict=True):
                for at, member in enumerate(batch.indices):
                    if (index := members[member]) in lacking:
                        new = {key: values[at] for key, values in arrays.items()}
                        new |= {"inputs": hashes[index], **_facts(group[index], chosen[member])}
                        completed[group[index].ids[0]] = new | records[index] | {"group": together}
        return completed

    def maps(
        self, model: Classifier, batch: EvalBatch, name: str, records: Sequence[Record]
    ) -> Tensor | None:
        """Return an explainer's (B, K, h, w) maps, or ``None`` if it has nothing to explain.

        Those that the records hold are used as they are.
        """
        explainer, runner = self.explainers[name], ModelRunner.of(model)
        if batch.targets.shape[1] < 1 + explainer.contrasts_targets:
            return None
        stored = [records[row].get(f"{self.explainer_keys[name]}/map") for row in batch.indices]
        if len(held := [one for one in stored if one is not None]) == len(stored):
            return to_device(np.stack(held), model.device)

        def explain(rows: slice) -> Tensor:
            images, targets = runner.rows(batch.images, rows), runner.rows(batch.targets, rows)
            return for_batch(explainer, batch.ids[rows]).checked_maps(model, images, targets)

        maps = torch.cat(runner.in_batches(explain, batch.images, explainer.chunk_size))
        for at, one in enumerate(stored):
            if one is not None:
                maps[at] = to_device(one, maps.device)
        return maps

    def other_maps(self, model: Classifier, image: Batch, record: Record) -> list[str]:
        """Name the explainers whose stored maps of an image are far from their maps now."""
        (chosen,), (batch,) = eval_batches(model, [image], self.choice)
        if record["targets"].tolist() != chosen.targets:
            return []  # ``score_missing`` says why.
        names = []
        for name, key in self.explainer_keys.items():
            stored = record.get(f"{key}/map")
            if stored is not None and (maps := self.maps(model, batch, name, [{}])) is not None:
                now, limit = _array(maps[0].cpu()), _ROUNDING * np.linalg.norm(stored)
                if now.shape != stored.shape or np.linalg.norm(now - stored) > limit:
                    names.append(name)
        return names

    def _missing(self, records: Sequence[Record]) -> dict[str, list[str]]:
        """Return the metrics that some record lacks, for each explainer that has any."""
        missing = {}
        # VAR goes first, since the maps that it refines also serve its base method's own row.
        for name in sorted(self.explainers, key=lambda n: not isinstance(self.explainers[n], VAR)):
            keys = {metric: f"{self.cell(name, metric)}/values" for metric in self.metrics}
            if metrics := [m for m, key in keys.items() if any(key not in r for r in records)]:
                missing[name] = metrics
        return missing

    def _score(
        self,
        model: Classifier,
        batches: Sequence[EvalBatch],
        missing: Mapping[str, list[str]],
        records: Sequence[Record],
    ) -> list[Record]:
        """Return, for each batch, the arrays of these cells, with a row for each image."""
        # 1. Explain, and queue the altered copies of all cells, so that they fill passes.
        explained: dict[tuple[EvalBatch, str], tuple[Tensor, Attribution]] = {}
        for batch in batches:
            for name, metrics in missing.items():
                if (maps := self.maps(model, batch, name, records)) is None:
                    continue
                attribution = _finite(model, self.explainers[name], maps, batch.targets)
                explained[batch, name] = maps, attribution
                for metric in map(self.metrics.__getitem__, metrics):
                    if isinstance(metric, PerturbationMetric):
                        metric.prefetch(model, batch.images, attribution)

        # 2. Score. The results stay on the device.
        tensors: dict[tuple[EvalBatch, str], Tensor] = {}
        for (batch, name), (maps, attribution) in explained.items():
            tensors[batch, f"{self.explainer_keys[name]}/map"] = maps
            for title in missing[name]:
                if reads_saved(self.explainers[name]) and "explainer" in arguments(
                    self.metrics[title]
                ):
                    continue  # It would have to make the maps again, so it does not apply.
                scores = score(
                    self.metrics[title], model, self.explainers[name], batch, attribution
                )
                cell = self.cell(name, title)
                tensors[batch, f"{cell}/values"] = scores.values.float()
                if scores.curves is not None and scores.points is not None:
                    tensors[batch, f"{cell}/curves"] = scores.curves.float()
                    tensors[batch, f"{cell}/points"] = scores.points.float().expand(len(maps), -1)

        # 3. Bring them all to the host in one transfer.
        arrays: dict[EvalBatch, Record] = {batch: {} for batch in batches}
        for (batch, key), values in zip(tensors, to_host(list(tensors.values())), strict=True):
            arrays[batch][key] = values.numpy()
        return [self._as_stored(arrays[batch], batch, missing) for batch in batches]

    def _as_stored(
        self, arrays: Record, batch: EvalBatch, missing: Mapping[str, list[str]]
    ) -> Record:
        """Add each map's defect and layout, and give NaN as the score of one that is not finite."""
        stored = {key: values for key, values in arrays.items() if not key.endswith("/map")}
        for name, metrics in missing.items():
            row, finite = self.explainer_keys[name], np.zeros(batch.targets.shape, bool)
            if (maps := arrays.get(f"{row}/map")) is not None:
                finite = np.asarray(np.isfinite(maps).all((2, 3)))
                stored |= {f"{row}/defects": _defects(maps), f"{row}/layout": _layout(maps)}
                if self.keep_maps and not isinstance(self.explainers[name], CONTROLS):
                    stored[f"{row}/map"] = maps
            for key in (f"{self.cell(name, metric)}/values" for metric in metrics):
                values = arrays.get(key, np.float32("nan"))
                stored[key] = np.where(finite & np.isfinite(values), values, np.float32("nan"))
        return stored

    def _require_same_outputs(self, image: str, now: ImageTargets, record: Record) -> None:
        """Refuse to use stored scores if the model sees the image otherwise than it did."""
        probabilities = now.probabilities[record["targets"].clip(max=len(now.probabilities) - 1)]
        # Wide enough for another device's rounding.
        if not np.allclose(
            probabilities, record["probability"], rtol=0.02, atol=1e-3, equal_nan=True
        ):
            raise InputError(
                f"The classifier gives {image} other probabilities than when it was scored, so it "
                "is another classifier. Give the same one, or start a new run."
            )
        if record["targets"].tolist() != now.targets:
            cause = "as a near tie can on other hardware or at another batch size. Resume as before"
            if self.choice.rule != "predicted":
                cause = "because its class names have changed. Give the same names"
            raise InputError(
                f"The model now gives {image} other targets than it was scored for, {cause}, or "
                "start a new run."
            )


def for_objects(explainers: Mapping[str, Explainer]) -> dict[str, Explainer]:
    """Return the explainers for images in which several objects are explained."""

    def settled(method: Explainer) -> Explainer:
        if isinstance(method, VAR):
            return method.for_objects()
        return method.around(settled(method.explainer)) if isinstance(method, Wrapper) else method

    return {name: settled(explainer) for name, explainer in explainers.items()}


def _on_shared_base(explainer: Explainer, by_key: Mapping[str, Explainer]) -> Explainer:
    """Have VAR refine the very explainer that has its own row, so that both use one set of maps."""
    if isinstance(explainer, VAR) and (base := by_key.get(describe(explainer.explainer).key)):
        explainer = copy.copy(explainer)
        explainer.explainer = base
    return explainer


def _inputs_hash(image: Batch, record: Record) -> np.ndarray:
    """Return the hash of an image with its label and masks, which must be that of its record."""
    held = (image.images, image.labels, image.objects, image.masks)
    inputs = np.frombuffer(hash_tensors(*(part for part in held if part is not None)), np.uint8)
    if record and not np.array_equal(record["inputs"], inputs):
        raise InputError(
            f"The image {image.ids[0]}, its label or its mask has changed since it was scored. "
            "Restore the data and its options, or start a new run."
        )
    return inputs


def _with_companions(
    lacking: list[int], group: Sequence[Batch], records: Sequence[Record]
) -> list[int]:
    """Add the images that were scored together with these, by a run killed while it stored them.

    Scoring them again gives the same passes, and so the same rounding, as in an unbroken run.
    """
    stored: dict[bytes, list[int]] = defaultdict(list)
    for row, record in enumerate(records):
        if "group" in record:
            stored[record["group"].tobytes()].append(row)
    for together, rows in stored.items():
        if _group_hash(group, whole := sorted({*lacking, *rows})).tobytes() == together:
            return whole
    return lacking


def _group_hash(group: Sequence[Batch], rows: list[int]) -> np.ndarray:
    return np.array([derive_seed(*(group[row].ids[0] for row in rows))], np.int64)


def _facts(image: Batch, chosen: ImageTargets) -> Record:
    probabilities, targets = chosen.probabilities, np.array(chosen.targets, np.int64)
    facts = {
        "label": image.labels.numpy(),
        "prediction": np.array([chosen.logits.argmax()], np.int64),
        "confidence": np.array([probabilities.max()], np.float32),
        "targets": targets,
        "objects": np.array(chosen.objects, np.int64),
        "probability": probabilities[targets].astype(np.float32),
        "chance": np.full(len(targets), np.nan, np.float32),
    }
    if image.labels.ndim == 2:
        facts["outputs"] = probabilities.astype(np.float32)
        facts["logits"] = chosen.logits.astype(np.float32)
    if chosen.masks is not None:
        masks = chosen.masks.float()
        facts["chance"] = _array(masks.mean((1, 2)))
        facts["layout"] = _array(F.adaptive_avg_pool2d(masks, LAYOUT))
    return facts


def _finite(model: Classifier, explainer: Explainer, maps: Tensor, targets: Tensor) -> Attribution:
    """Return the maps as metrics get them: with zeros in place of a map that is not finite."""
    values = finite_or_zero(maps)
    noise = isinstance(explainer, Random) and explainer.grid == "metric"
    return Attribution(ModelRunner.of(model).adopt(values), targets, explainer.signed, noise=noise)


def _defects(maps: np.ndarray) -> np.ndarray:
    """Return the position in ``DEFECTS`` of each of (B, K, h, w) maps."""
    return np.array([[DEFECTS.index(map_defect(one)) for one in row] for row in maps], np.int64)


def _layout(maps: np.ndarray) -> np.ndarray:
    """Return each cell's share of the positive part of (B, K, h, w) maps; NaN if there is none."""
    cells = F.adaptive_avg_pool2d(torch.from_numpy(maps).double().relu(), LAYOUT)
    return _array(cells / cells.sum((2, 3), keepdim=True))


def _array(values: Tensor) -> np.ndarray:
    return values.float().numpy()
