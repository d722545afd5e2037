"""What ``explain`` writes of each image: its maps, its lines of the index, and its card."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.tasks import THRESHOLD
from lightning_xai.data.inputs import InputImage
from lightning_xai.evaluation.registry import NamedExplainer, as_learned
from lightning_xai.explainers.wrapper import PairWrapper
from lightning_xai.explanations.images import Scans, View
from lightning_xai.explanations.intervention import change, marked_pixels, output_text, removed
from lightning_xai.explanations.output import Output, image_stems
from lightning_xai.results.gallery import Card, Layer
from lightning_xai.viz.overlays import map_defect
from lightning_xai.viz.sheets import depth_sheet

_DEPTHS = "the mask at each depth, with the share of patches kept"


class ExplainedImage(NamedTuple):
    """One image with its (C,) probabilities or values, and by method its (1, K, h, w) maps.

    A contrast also has its rival of each target. After an intervention, a method also has the
    (K, C) predictions without what its maps mark.
    """

    view: View
    probabilities: Tensor
    maps: dict[str, Attribution]
    rivals: dict[str, list[int]]
    interventions: dict[str, Tensor]


@dataclass
class MapWriter:
    """Names and writes the results of a ``Job``, whose attributes of the same names it takes.

    Attributes:
        defects: How many of the maps that were written show nothing, so far.
    """

    model: Classifier
    images: list[InputImage]
    scans: Scans
    size: tuple[int, int]
    methods: list[NamedExplainer]
    pairs: dict[str, PairWrapper]
    targets: list[list[int]] | None
    top: int
    intervene: float | None
    defects: int = 0

    def __post_init__(self) -> None:
        self._stems = image_stems(image.id for image in self.images)

    def file_names(self) -> Iterator[str]:
        """Yield the name of every overlay and raw map that the job writes."""
        for position, method in itertools.product(range(len(self.images)), self.methods):
            for name in self._map_names(position, method):
                yield from (f"{name}.png", f"{name}.npy")
                if _has_depths(method.explainer):
                    yield f"{name}.depths.png"

    def _map_names(self, position: int, method: NamedExplainer) -> list[str]:
        """Return the names of one image's maps. A target is named only if there are several."""
        title = method.name.replace(":", "-") if os.name == "nt" else method.name
        name = f"{self._stems[position]}.{title}"
        if self.targets and len(self.targets[position]) > 1 and method.explainer.class_specific:
            return [f"{name}.{target}" for target in self.targets[position]]
        return [name]

    def write(self, output: Output, explained: ExplainedImage) -> None:
        """Write one image's maps, its lines of the index and its part of the page."""
        view, probabilities, *_ = explained
        listed = self.top
        if self.model.task == "multilabel":
            listed = max(listed, int((probabilities >= THRESHOLD).sum()))
        best = probabilities.topk(min(listed, len(probabilities))).indices.tolist()
        if self.model.task == "regression" and self.targets:
            best = self.targets[view.position]
        top = [(self.model.class_name(at), self._shown(probabilities[at])) for at in best]
        card = Card(self.images[view.position].id, view.picture, box=view.box, rows=top)
        if self.model.task != "regression":
            said = [at for at in best if probabilities[at] >= THRESHOLD]
            said = said if self.model.task == "multilabel" else best[:1]
            card.predicted = [self.model.class_name(at) for at in said]
            card.confidence = float(probabilities.max())
        for method in self.methods:
            self._write_maps(output, explained, method, card)
        output.add_card(card)

    def _shown(self, output: Tensor) -> str:
        return output_text(output, self.model.task)

    def _write_maps(
        self, output: Output, explained: ExplainedImage, method: NamedExplainer, card: Card
    ) -> None:
        """Write one method's files, and add its maps to the image's card."""
        view, probabilities, maps, rivals, interventions = explained
        image, attribution = self.images[view.position], maps[method.title]
        explainer: Any = method.explainer
        unreliable, targets = bool(explainer.caveat), attribution.targets[0].tolist()
        for column, name in enumerate(self._map_names(view.position, method)):
            values, target = attribution.values[0, column], int(attribution.targets[0, column])
            defect, output_value = map_defect(values), _finite(probabilities[target])
            rival = rivals[method.title][column] if method.title in rivals else None
            line = {
                "image": image.id,
                "method": method.title,
                "name": name,
                "target": target if explainer.class_specific else None,
                "class": self.model.class_name(target) if explainer.class_specific else None,
                "rival": rival,
                "task": self.model.task,
                "output": output_value if explainer.class_specific else None,
                "box": view.box,
                "signed": attribution.signed,
                "defect": defect,
                "caveat": explainer.caveat,
                "assumptions": self.model.assumptions,
                **self.scans.describe(image),
            }
            if self.intervene:
                after = interventions[method.title][column]
                marked = marked_pixels(values, self.size, self.intervene).float()
                line["removed"] = float(marked.mean())
                line["intervention"] = {at: _finite(after[at]) for at in targets}
            picture = view.overlay(values, explainer.diverging)
            raw = values.float().numpy()
            output.add_map(picture, raw, line)
            self.defects += defect is not None
            caption = (
                any_class(explainer) or f"{line['class']} ({self._shown(probabilities[target])})"
            )
            if rival is not None:
                caption += f", {self.pairs[method.title].relation} {self.model.class_name(rival)}"
            card.layers.append(Layer(method.title, caption, raw, explainer.diverging, unreliable))
            if self.intervene:
                text = change(targets, probabilities, after, self.model.class_name, self.model.task)
                whose = f" by the map of {line['class']}" if explainer.class_specific else ""
                caption = f"{removed(marked)}{whose}\n{text}"
                card.layers.append(Layer(method.title, caption, marked.numpy(), False, unreliable))
            if defect and not card.tags:
                card.tags = ["Maps that show nothing"]
            if _has_depths(explainer):
                with frozen_eval(self.model) as model:
                    inputs = explainer.at_own_size(view.image[None].to(model.device, model.dtype))
                    depths = explainer.method.depth_maps(model, inputs)
                sheet = depth_sheet(view.image[None], depths, float(explainer.method.cut))
                output.add_picture(f"{name}.depths.png", sheet, line)
                card.sheets.append((Layer(method.title, _DEPTHS, None, False, unreliable), sheet))


def any_class(explainer: Explainer) -> str | None:
    """Say what a method's map shows, if that does not depend on the target."""
    if explainer.class_specific:
        return None
    if (learned := as_learned(explainer)) and learned.own_network:
        return f"what this {type(learned.method).__name__} relies on, for any class"
    return "the same for every class"


def _finite(value: Tensor) -> float | None:
    """JSON has no NaN."""
    return float(value) if value.isfinite() else None


def _has_depths(explainer: Explainer) -> bool:
    """Return whether this is DiffMask, which also has a mask at each depth of the network."""
    learned = as_learned(explainer)
    return learned is not None and hasattr(learned.method, "depth_maps")
