"""What is explained in one image: its targets, and the region that belongs to each."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_xai.core import Batch

TargetRule = Literal["predicted", "label", "objects"]


@dataclass(frozen=True)
class Subject:
    """One image, as a batch of one.

    Attributes:
        images: (1, 3, H, W).
        labels: (1,) the label, as one of the model's outputs; ``None`` if no one label fits.
        targets: (1, K) outputs to explain, in rising order. K may be 0.
        objects: For each target, the data's class of the object that it is scored against.
        masks: (1, K, H, W), or ``None`` if the image has no mask.
    """

    images: Tensor
    labels: Tensor | None
    targets: Tensor
    objects: list[int]
    masks: Tensor | None


@dataclass(frozen=True)
class Chooser:
    """Chooses the targets of each image.

    Attributes:
        rule: The model's top class, the label, or every object that has a mask.
        outputs: For each of the data's classes, the outputs that stand for it.
        several_objects: Whether an image has several objects, and so no one label.
        min_probability: Objects that the model finds less likely are left out.
    """

    rule: TargetRule
    outputs: list[tuple[int, ...]]
    several_objects: bool
    min_probability: float

    def __call__(self, batch: Batch, probabilities: Tensor) -> Subject:
        """Return the subject of a batch of one image, for which the model gives (C,) chances."""

        def likeliest(label: int) -> int:
            return max(self.outputs[label], key=lambda output: float(probabilities[output]))

        label = int(batch.labels[0])
        regions: dict[int, Tensor] = {}
        if batch.objects is not None and batch.masks is not None:
            pairs = zip(batch.objects[0].tolist(), batch.masks[0], strict=True)
            regions = {name: mask for name, mask in pairs if name >= 0}
        chosen: dict[int, list[int]] = {}
        if self.rule == "objects":
            for name in filter(self.outputs.__getitem__, regions):
                if probabilities[target := likeliest(name)] >= self.min_probability:
                    chosen.setdefault(target, []).append(name)
        else:
            target = likeliest(label) if self.rule == "label" else int(probabilities.argmax())
            chosen[target] = list(regions) or [label]
        targets = sorted(chosen)
        masks = None
        if regions and targets:
            layers = [torch.stack([regions[name] for name in chosen[t]]).any(0) for t in targets]
            masks = torch.stack(layers)[None]
        return Subject(
            images=batch.images,
            labels=None if self.several_objects else batch.labels.new_tensor([likeliest(label)]),
            targets=batch.labels.new_tensor([targets]),
            objects=[chosen[target][0] for target in targets],
            masks=masks,
        )
