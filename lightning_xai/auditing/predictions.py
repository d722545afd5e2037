"""The first stage of an audit: what the model says of every readable image."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_xai.auditing.images import AuditImages, Decisions
from lightning_xai.core import Classifier, DataError, InputError, ModelRunner, Task
from lightning_xai.core.classifier import synset_lookup
from lightning_xai.core.hardware import to_device
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.tasks import TASK_WORDS
from lightning_xai.data import Folder, ImageDataModule
from lightning_xai.data.datasets.folder.joined_labels import means_no_label
from lightning_xai.data.hashing import hash_of
from lightning_xai.data.images import ColourProfiles
from lightning_xai.data.loading import ImageDataset, Item
from lightning_xai.data.pairing import LackingClassError
from lightning_xai.models.optimize import forward_only
from lightning_xai.results.run import Record, printable

#: How many of each image's likeliest outputs are kept.
TOP = 5
_GROUP_IMAGES, _GROUP_PIXELS = 64, 64 * 256**2


@dataclass(frozen=True, eq=False)
class Predictions:
    """What the model says of N images. Row i here is row i of ``AuditImages``.

    The data has K names: its classes, its labels or its targets, less those that the model lacks.
    The audit's C classes are the same, but a regression has "high NAME" and "low NAME" for each.
    Every text is valid Unicode, and none is escaped.

    Attributes:
        ids: Of each image.
        names: The K names.
        outputs: For each name, the model's outputs that stand for it.
        output_names: Of all the model's outputs.
        task: How the model is judged. With one class for each image it is ``multiclass``.
        labels: (N,) indices into ``names`` for ``multiclass``, and otherwise (N, K) numbers.
        top: (N, up to ``TOP``) the model's likeliest outputs, the likeliest first.
        top_probabilities: Theirs. Of a regression, their values.
        label_outputs: (N,) the likeliest output among those of the label. Only for ``multiclass``.
        label_probabilities: (N,) of the label, summed over its outputs. Only for ``multiclass``.
        margins: (N,) the label's log-odds. Only for ``multiclass``.
        logits: (N, K) of each label, or each target's value. Not for ``multiclass``.
        shapes: (N, 2) height and width of each upright picture, at its full size.
        groups: (N,) numbers that are equal for copies of a picture, and for one patient's images.
        positions: (N,) where each image is in its split of the data.
        catalogue_rows: (N,) where each image is in the data's ``catalogue()``.
        unreadable: Why each image that is left out could not be used, by its id.
        lacking: The data's classes that the model has no output for, with their numbers of images.
    """

    ids: list[str]
    names: list[str]
    outputs: list[tuple[int, ...]]
    output_names: list[str]
    task: Task
    labels: np.ndarray
    top: np.ndarray
    top_probabilities: np.ndarray
    label_outputs: np.ndarray
    label_probabilities: np.ndarray
    margins: np.ndarray
    logits: np.ndarray
    shapes: np.ndarray
    groups: np.ndarray
    positions: np.ndarray
    catalogue_rows: np.ndarray
    unreadable: dict[str, str]
    lacking: dict[str, int]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def class_names(self) -> list[str]:
        """The audit's C classes."""
        return _class_names(self.names, self.task)

    @cached_property
    def decisions(self) -> Decisions:
        """How the outputs decide for each of the C classes."""
        if self.task != "regression":
            return Decisions(self.task, self.outputs)
        cuts = [_cut(column) for column in self.labels.T for _ in range(2)]
        scales = [sign * (float(one) or 1.0) for one in self.labels.std(0) for sign in (1, -1)]
        return Decisions(self.task, [own for own in self.outputs for _ in range(2)], cuts, scales)

    @cached_property
    def predicted_labels(self) -> np.ndarray:
        """(N,) the index into ``names`` of each likeliest output, or −1 if it stands for none."""
        owners = np.full(len(self.output_names), -1)
        for label, own in enumerate(self.outputs):
            owners[list(own)] = label
        return owners[self.top[:, 0]]

    @cached_property
    def members(self) -> np.ndarray:
        """(N, C) booleans: whether an image is labelled with a class."""
        return self.labels == 1 if self.task == "multilabel" else self._classes(self.labels)

    @cached_property
    def predicted(self) -> np.ndarray:
        """(N, C) booleans: whether the model predicts a class."""
        if self.task == "multilabel":
            return self.logits >= 0
        return self._classes(self.predicted_labels if self.task == "multiclass" else self.logits)

    @cached_property
    def correct(self) -> np.ndarray:
        """(N,) whether the classes predicted are those labelled: for a regression, their sides."""
        if self.task != "multiclass":
            return (self.members == self.predicted).all(1)
        # Two of the data's classes may share an output.
        return self.top[:, 0] == self.label_outputs

    def images(self, dataset: ImageDataset) -> AuditImages:
        """Return the same images, with the means to read them from their split."""
        return AuditImages(
            dataset=dataset,
            positions=self.positions,
            ids=self.ids,
            class_names=self.class_names,
            decisions=self.decisions,
            members=self.members,
            predicted=self.predicted,
            shapes=self.shapes,
            groups=self.groups,
        )

    def _classes(self, values: np.ndarray) -> np.ndarray:
        if self.task == "multiclass":
            return values[:, None] == np.arange(len(self.names))
        high = values >= np.array(self.decisions.cuts[::2])
        return np.stack([high, ~high], 2).reshape(len(values), -1)


class ImageGroup(NamedTuple):
    """Some images that are predicted together, on the host.

    Attributes:
        positions: Of the readable ones, in their split.
        images: Those, if there are any.
        shapes: The height and width of each one's picture.
        unreadable: Why each of the others cannot be read, by its position.
    """

    positions: list[int]
    images: Tensor | None
    shapes: list[tuple[int, int]]
    unreadable: dict[int, str]


class Predictor:
    """Predicts a split in fixed groups of images, each of which can be stored by itself.

    Args:
        model: From ``load_pair``. It is not kept.
        data: Likewise.
        split: Of the data.

    Attributes:
        dataset: The split, uncached.
        groups: The positions in it of each group's images.
        outputs: For each of the data's classes, the model's outputs that stand for it, if any.

    Raises:
        InputError: The labels cannot say whether this model is right.
    """

    def __init__(
        self, model: Classifier, data: ImageDataModule, split: Literal["test", "val"] = "test"
    ) -> None:
        _require_labels(model, data)
        self.dataset, self.task = data.dataset(split).uncached(), data.task
        catalogue, self._rows = data.catalogue(), data.partition().rows[split]
        try:
            outputs = data.pair_with(model)
        except LackingClassError as error:
            if not any(outputs := error.outputs):
                raise
        self.outputs = outputs
        self._ids = image_ids(data, self._rows)
        self._related, labels = catalogue.split_groups[self._rows], catalogue.labels[self._rows]
        names = _readable(data.class_names)
        kept = [at for at, own in enumerate(outputs) if own]
        self._names, self._outputs = [names[at] for at in kept], [outputs[at] for at in kept]
        if self.task == "multiclass":
            places = np.full(len(names), -1)
            places[kept] = range(len(kept))
            counts, self._labels = np.bincount(labels, minlength=len(names)), places[labels]
            usable = np.flatnonzero(self._labels >= 0)
        else:
            counts, self._labels = np.count_nonzero(labels, axis=0), labels[:, kept]
            usable = np.arange(len(labels) if kept else 0)
        # A table may name one file in two ways.
        usable = np.array(list({self._ids[at]: at for at in usable.tolist()}.values()), int)
        pairs = zip(names, outputs, counts.tolist(), strict=True)
        self._lacking = {name: count for name, own, count in pairs if count and not own}
        if self.task == "multilabel":
            self._lacking = {k: n for k, n in self._lacking.items() if not means_no_label(k)}
        if not len(usable):
            raise InputError(
                f"The model has no output for the class of any of these {len(labels):,} images, "
                f"such as {next(iter(self._lacking), names[0])!r}. Name the data's classes as the "
                "model does, or give the model class_names."
            )
        size = max(1, min(_GROUP_IMAGES, _GROUP_PIXELS // data.image_size**2))
        self.groups = [usable[at : at + size].tolist() for at in range(0, len(usable), size)]
        self._output_names = model.class_names
        self._profiles = ColourProfiles()

    @property
    def class_names(self) -> list[str]:
        """The audit's classes, as the predictions will have them."""
        return _class_names(self._names, self.task)

    @property
    def identity(self) -> int:
        """A hash of what the data's contents leave open: ids, patients and the classes' outputs."""
        return hash_of(ascii([self._ids, self.outputs]).encode(), self._related)

    def read(self, group: int) -> ImageGroup:
        """Read a group. A loader's worker can do this."""
        dataset, found, items = self.dataset, ImageGroup([], None, [], {}), []
        reading = dataset.transform.min_side, dataset.scaling, self._profiles, dataset.channels
        for position in self.groups[group]:
            sample = dataset.samples[position]
            try:
                image, mask, frame = sample.read_with_frame(*reading)
            except DataError as error:
                found.unreadable[position] = printable(str(error))
                continue
            items.append(Item(dataset.transform(image, mask)[0], sample.label, sample.id, None))
            found.positions.append(position)
            found.shapes.append(frame.shape)
        return found._replace(images=dataset.stack(items).images) if items else found

    def predict(self, model: Classifier, group: ImageGroup) -> Record:
        """Return a few numbers for each image. The model is as ``frozen_eval`` yields it."""
        record, unreadable = {}, dict(group.unreadable)
        if group.images is not None:
            images = to_device(group.images, model.device, model.dtype)
            forward = forward_only(model, images.shape[-2:])
            parts = ModelRunner.of(model).in_batches(
                lambda rows: forward(model.normalize(images[rows])), images
            )
            logits = torch.cat(parts).cpu().double()
            finite, positions = logits.isfinite().all(1).numpy(), np.array(group.positions)
            for position in positions[~finite].tolist():
                unreadable[position] = "The model's outputs for it are not finite numbers."
            record = {"positions": positions, "shapes": np.array(group.shapes)}
            record |= self._numbers(model, logits, self._labels[positions])
            record = {name: values[finite] for name, values in record.items()}
            record["output_count"] = np.array([logits.shape[1]])
        return record | {
            "unreadable": np.array(list(unreadable), np.int64),
            "reasons": np.frombuffer("\0".join([*unreadable.values(), ""]).encode(), np.uint8),
        }

    def join(self, records: Iterable[Record]) -> Predictions:
        """Return the predictions, from the record of each group in turn."""
        parts: dict[str, list[np.ndarray]] = {}
        for record in records:
            for name, values in record.items():
                parts.setdefault(name, []).append(values)
        columns = {name: np.concatenate(values) for name, values in parts.items()}
        texts = columns.pop("reasons").tobytes().decode().split("\0")[:-1]
        reasons = zip(columns.pop("unreadable"), texts, strict=True)
        unreadable = {self._ids[position]: reason for position, reason in reasons}
        if not len(positions := columns.get("positions", ())):
            image, reason = next(iter(unreadable.items()))
            raise DataError(f"No image can be used. The first is {image}: {reason}")
        count, none = int(columns.pop("output_count")[0]), np.zeros(0)
        absent = dict.fromkeys(("label_outputs", "label_probabilities", "margins", "logits"), none)
        return Predictions(
            ids=[self._ids[position] for position in positions],
            names=self._names,
            outputs=self._outputs,
            output_names=[printable(str(one)) for one in self._output_names or range(count)],
            task=self.task,
            labels=self._labels[positions],
            groups=self._related[positions],
            catalogue_rows=self._rows[positions],
            unreadable=unreadable,
            lacking=self._lacking,
            **absent | columns,
        )

    def _numbers(self, model: Classifier, logits: Tensor, labels: np.ndarray) -> Record:
        probabilities = model.predictions(logits)
        top = logits.argsort(dim=1, descending=True, stable=True)[:, :TOP]
        numbers = {"top": top, "top_probabilities": probabilities.gather(1, top).float()}
        if self.task != "multiclass":
            own_logits = [logits[:, list(own)].amax(1) for own in self._outputs]
            numbers["logits"] = torch.stack(own_logits, 1).float()
        else:
            own = torch.zeros_like(logits, dtype=torch.bool)
            for row, label in enumerate(labels):
                own[row, list(self._outputs[label])] = True
            inside, outside = (logits.masked_fill(out, -torch.inf) for out in (~own, own))
            numbers["label_outputs"] = inside.argmax(1)
            numbers["label_probabilities"] = (probabilities * own).sum(1).clamp(max=1).float()
            numbers["margins"] = (inside.logsumexp(1) - outside.logsumexp(1)).float()
        return {name: values.numpy() for name, values in numbers.items()}


def predict(
    model: Classifier, data: ImageDataModule, split: Literal["test", "val"] = "test"
) -> tuple[Predictions, AuditImages]:
    """Predict a whole split in this process.

    Args:
        model: From ``load_pair``, which takes whatever ``evaluate`` does.
        data: Likewise.
        split: Of the data.

    Example:
        >>> from lightning_xai.data import Synthetic
        >>> from lightning_xai.evaluation.pairing import load_pair
        >>> network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 8))
        >>> model, data = load_pair(network, Synthetic(test_size=6, image_size=16))
        >>> predictions, images = predict(model, data)
        >>> predictions.top.shape, images.members.shape
        ((6, 5), (6, 8))
    """
    predictor, size = Predictor(model, data, split), (data.image_size,) * 2
    with ModelRunner.opened(model), frozen_eval(model, size) as ready:
        groups = map(predictor.read, range(len(predictor.groups)))
        predictions = predictor.join(predictor.predict(ready, group) for group in groups)
    return predictions, predictions.images(predictor.dataset)


def image_ids(data: ImageDataModule, rows: np.ndarray) -> list[str]:
    """Return the ids of some rows of a catalogue. A user's files have their paths from the folder.

    An evaluation's id is what a table has written, which may be only the end of such a path.
    """
    catalogue = data.catalogue()
    if not isinstance(data, Folder):
        return [printable(one.id) for one in catalogue.annotations(rows)]
    start, files = bytes(data.folder.absolute() / "x")[:-1], catalogue.files.take(rows).to_pylist()
    paths = (os.fsdecode(file.removeprefix(start)).replace(os.sep, "/") for file in files)
    return list(map(printable, paths))


def _readable(names: Sequence[str]) -> list[str]:
    """Put words in place of ImageNet's ids.

    Example:
        >>> _readable(["n01440764", "n03710637", "n03710721", "cat, wild"])
        ['tench', 'maillot (n03710637)', 'maillot (n03710721)', 'cat, wild']
    """
    pairs = zip(names, map(synset_lookup(), names), strict=True)
    words = [name if name == synset else synset.partition(",")[0] for name, synset in pairs]
    counts = Counter(words)
    return [
        printable(word if word == name or counts[word] == 1 else f"{word} ({name})")
        for name, word in zip(names, words, strict=True)
    ]


def _class_names(names: list[str], task: Task) -> list[str]:
    if task != "regression":
        return names
    return [f"{side} {name}" for name in names for side in ("high", "low")]


def _require_labels(model: Classifier, data: ImageDataModule) -> None:
    if data.several_objects:
        raise InputError(
            f"An image of {type(data).__name__} holds several objects and has no one label, so an "
            "audit cannot tell a mistake. Give a folder of classes, or a table of labels."
        )
    if data.task not in ("multiclass", model.task):
        raise InputError(
            f"The model is a {TASK_WORDS[model.task]} one and the labels are for a "
            f"{TASK_WORDS[data.task]} one, so an audit cannot tell a mistake. Give task to the one "
            "that is read wrongly."
        )


def _cut(values: Sequence[float] | np.ndarray) -> float:
    """Return the median or, if no value is below that, the point halfway to the next value."""
    cut, distinct = float(np.median(values)), np.unique(values)
    return float(distinct[:2].mean()) if cut == distinct[0] else cut
