"""Testing a baseline's flagged crops again, on images that may no longer show them.

Cleaning the audited images hides a mark from the search, but the model still uses it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image

from lightning_xai.auditing.exports import PICTURE_CHANNELS
from lightning_xai.auditing.findings import Finding
from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.result import Audit
from lightning_xai.auditing.shortcuts.cells import Cells
from lightning_xai.auditing.shortcuts.interventions import Trials
from lightning_xai.auditing.shortcuts.sampling import draw_halves
from lightning_xai.core import Classifier, derive_seed

_FROM_BASELINE = " from the baseline"


@dataclass(frozen=True, eq=False)
class Retest:
    """A flagged finding of the baseline that has crops.

    Attributes:
        place: Its number in the baseline.
        label: Its class in this audit.
        earlier: The finding.
        crops: From the baseline model's input.
        size: The side of that input.
    """

    place: int
    label: int
    earlier: Finding
    crops: list[Image.Image]
    size: int

    @classmethod
    def all(cls, baseline: Audit | None, class_names: Sequence[str]) -> list["Retest"]:
        """Return those of the classes that this audit has."""
        if baseline is None:
            return []
        size = baseline.contents["data"]["image_size"]
        return [
            cls(place, class_names.index(one.class_name), one, baseline.patches[place], size)
            for place, one in enumerate(baseline.findings, 1)
            if one.flagged and one.class_name in class_names and baseline.patches.get(place)
        ]

    @cached_property
    def step(self) -> str:
        """The name under which its result is stored."""
        pixels = (crop.tobytes() for crop in self.crops)
        return f"retests/{derive_seed(self.place, self.label, self.size, *pixels):016x}"

    def run(self, model: Classifier, images: AuditImages, seed: int) -> Finding | None:
        """Paste the crops where they were found. Return ``None`` if the images are too few."""
        size, channels, earlier = images.transform.size, images.dataset.channels, self.earlier
        if channels not in PICTURE_CHANNELS:
            return None
        half = draw_halves(images, self.label, Cells.of(model, size), seed)[1]
        if not len(half.own):
            return None
        generator = torch.Generator().manual_seed(derive_seed(seed, earlier.class_name))
        boxes = np.reshape([*earlier.regions.values()], (-1, 2, 2))
        stamped, masks = half.own.images.clone(), torch.zeros_like(half.own.objects)
        for at, (image, mask) in enumerate(zip(stamped, masks, strict=True)):
            crop = self.crops[at % len(self.crops)].convert("RGB" if channels == 3 else "L")
            width, height = sides = np.rint(np.multiply(crop.size, size / self.size)).clip(1, size)
            anywhere = torch.rand(2, generator=generator).numpy()
            centre = boxes[at % len(boxes)].mean(0) if len(boxes) else anywhere
            left, top = np.rint(centre * size - sides / 2).clip(0, size - sides).astype(int)
            pixels = np.atleast_3d(np.array(crop.resize((int(width), int(height)))))
            region = slice(top, top + int(height)), slice(left, left + int(width))
            image[:, *region], mask[region] = torch.from_numpy(pixels).permute(2, 0, 1) / 255, True
        effect, _, pictures = Trials(half, self.label, generator).bring(stamped, masks)
        if effect is None:
            return None
        title = earlier.title.removesuffix(_FROM_BASELINE) + _FROM_BASELINE
        sign = "The baseline flagged it. Nothing here matches it, so its own crops were pasted."
        finding = Finding(earlier.class_name, earlier.kind, title, [sign], effect)
        finding.trials, finding.in_baseline = pictures, self.place
        return finding
