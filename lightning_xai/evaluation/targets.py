"""What is explained in each image: its targets, and the region that belongs to each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core import Batch, Classifier, ModelRunner, Task
from lightning_xai.core.explainer import plain_logits
from lightning_xai.core.hardware import to_device
from lightning_xai.core.tasks import THRESHOLD

TargetRule = Literal["predicted", "label", "objects"]


@dataclass(frozen=True)
class TargetChoice:
    """How the targets of an image are chosen.

    Attributes:
        rule: The model's top class, the label, or every object that has a mask. In multi-label data
            it is every predicted label, or every true one. Of a regression, all that has a label.
        outputs: For each of the data's classes, the outputs that stand for it.
        several_objects: Whether an image has several objects, and so no one label.
        min_probability: Objects that the model finds less likely are left out.
        data_task: What the labels are.
        model_task: What the outputs are.
    """

    rule: TargetRule
    outputs: list[tuple[int, ...]]
    several_objects: bool
    min_probability: float
    data_task: Task = "multiclass"
    model_task: Task = "multiclass"

    @property
    def has_labels(self) -> bool:
        """Whether the labels can say if a prediction is right."""
        return not self.several_objects and self.data_task in ("multiclass", self.model_task)


@dataclass(frozen=True)
class ImageTargets:
    """What is explained in one image. It is on the host.

    Attributes:
        probabilities: (C,) of the model's outputs, or a regression's values.
        logits: (C,) of the same, by which they are ranked. Confident sigmoids all round to 1.
        label: As one of those outputs, or a row with NaN for those that the data lacks; ``None``
            if no one label fits.
        targets: The K outputs to explain, in rising order. K may be 0.
        objects: For each target, the data's class of the object that it is scored against. For a
            row of labels it is the target's column, or −1.
        masks: (K, H, W), or ``None`` if the image has no mask.
    """

    probabilities: np.ndarray
    logits: np.ndarray
    label: int | list[float] | None
    targets: list[int]
    objects: list[int]
    masks: Tensor | None


@dataclass(frozen=True, eq=False)
class EvalBatch:
    """Images with equally many targets, as the runner's own tensors on the model's device.

    Attributes:
        indices: Of its images in their group.
        ids: Of its images.
        images: (B, channels, H, W).
        labels: (B,) or (B, C), or ``None`` if no one label fits.
        targets: (B, K).
        masks: (B, K, H, W), or ``None`` if these images have no masks.
    """

    indices: list[int]
    ids: list[str]
    images: Tensor
    labels: Tensor | None
    targets: Tensor
    masks: Tensor | None


def eval_batches(
    model: Classifier, group: Sequence[Batch], choice: TargetChoice
) -> tuple[list[ImageTargets], list[EvalBatch]]:
    """Move a group of single images to the model's device, and choose their targets in one pass.

    Returns:
        Each image's targets, and the images in batches. There is one batch, unless the images
        differ in their number of targets, or in whether they have masks.
    """
    runner = ModelRunner.of(model)

    def own(values: object, dtype: torch.dtype | None = None) -> Tensor:
        return runner.adopt(to_device(values, model.device, dtype))

    images = own(torch.cat([one.images for one in group]), model.dtype)
    parts = runner.in_batches(lambda rows: plain_logits(model, runner.rows(images, rows)), images)
    logits = torch.cat(parts)
    # One transfer, since each waits for the device.
    predictions, outputs = torch.stack([model.predictions(logits), logits]).cpu().numpy()
    chosen = [select_targets(*one, choice) for one in zip(group, predictions, outputs, strict=True)]

    alike: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for row, one in enumerate(chosen):
        alike[len(one.targets), one.masks is None].append(row)
    batches = []
    for rows in alike.values():
        members = [chosen[row] for row in rows]
        masks = [one.masks for one in members if one.masks is not None]
        batch = EvalBatch(
            indices=rows,
            ids=[group[row].ids[0] for row in rows],
            images=images if len(alike) == 1 else runner.adopt(images[own(rows)]),
            labels=own([one.label for one in members]) if choice.has_labels else None,
            targets=own([one.targets for one in members], torch.long),
            masks=own(torch.stack(masks)) if masks else None,
        )
        batches.append(batch)
    return chosen, batches


def select_targets(
    image: Batch, probabilities: np.ndarray, logits: np.ndarray, choice: TargetChoice
) -> ImageTargets:
    """Return the targets of a batch of one image, from the model's (C,) outputs for it."""
    if choice.data_task != "multiclass":
        return _targets_of_row(image, probabilities, logits, choice)

    def likeliest(label: int) -> int:
        return max(choice.outputs[label], key=lambda output: logits[output])

    label = int(image.labels[0])
    regions: dict[int, Tensor] = {}
    if image.objects is not None and image.masks is not None:
        pairs = zip(image.objects[0].tolist(), image.masks[0], strict=True)
        regions = {name: mask for name, mask in pairs if name >= 0}
    chosen: dict[int, list[int]] = {}
    if choice.rule == "objects":
        for name in filter(choice.outputs.__getitem__, regions):
            if probabilities[target := likeliest(name)] >= choice.min_probability:
                chosen.setdefault(target, []).append(name)
    else:
        target = likeliest(label) if choice.rule == "label" else int(logits.argmax())
        chosen[target] = list(regions) or [label]
    targets = sorted(chosen)
    masks = None
    if regions and targets:
        layers = [torch.stack([regions[name] for name in chosen[t]]).any(0) for t in targets]
        masks = torch.stack(layers)
    return ImageTargets(
        probabilities=probabilities,
        logits=logits,
        label=None if choice.several_objects else likeliest(label),
        targets=targets,
        objects=[chosen[target][0] for target in targets],
        masks=masks,
    )


def _targets_of_row(
    image: Batch, outputs: np.ndarray, logits: np.ndarray, choice: TargetChoice
) -> ImageTargets:
    """Return the targets of an image whose label is a row. Its one mask serves all of them."""
    columns = {output: column for column, found in enumerate(choice.outputs) for output in found}
    row = image.labels[0].tolist()
    labels = [row[columns[at]] if at in columns else np.nan for at in range(len(outputs))]
    if choice.data_task == "regression":
        targets = sorted(columns)
    elif choice.rule == "label":
        targets = [output for output, label in enumerate(labels) if label == 1]
    else:
        targets = np.flatnonzero(outputs >= THRESHOLD).tolist() or [int(logits.argmax())]
    masks = None
    if targets and image.masks is not None and image.masks.any():
        masks = image.masks[0].any(0).expand(len(targets), -1, -1)
    objects = [columns.get(target, -1) for target in targets]
    truth = labels if choice.has_labels else None
    return ImageTargets(outputs, logits, truth, targets, objects, masks)
