"""Explaining files, a few at a time, and writing each map as it is made."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lightning_xai.cli.explain.files import distinct, image_stems, result_stem
from lightning_xai.cli.explain.output import Output
from lightning_xai.cli.explain.scans import Scans
from lightning_xai.cli.explain.views import View
from lightning_xai.core import Attribution, Classifier, DataError
from lightning_xai.core.checks import explaining_size_errors
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.sharing import sharing
from lightning_xai.evaluation.registry import NamedExplainer
from lightning_xai.methods import DiffMask, Learned, PostHoc
from lightning_xai.results.gallery import Entry, Panel, page_end, page_entry
from lightning_xai.results.pages import embedded
from lightning_xai.viz import depth_sheet, map_defect

_DEPTHS = "the mask at each depth, with the share of patches kept"


@dataclass
class Job:
    """One call of ``explain``.

    Attributes:
        model: In eval mode.
        size: The (H, W) that it sees.
        choices: The methods.
        targets: The classes to explain, or none for each image's top class.
        images: The files.
        scans: How those of more than 8 bits are read.
        out: The folder of results.
        crop: Whether the model sees its centre crop, and not the whole image.
        top: How many top classes to list.
        chunk_size: How many files to hold at once.
        skipped: Why files were left out, so far.
        defects: How many maps show nothing, so far.
        done: How many images are explained, so far.
    """

    model: Classifier
    size: tuple[int, int]
    choices: list[NamedExplainer]
    targets: list[int]
    images: list[Path]
    scans: Scans
    out: Path
    crop: bool
    top: int
    chunk_size: int
    skipped: list[str] = field(default_factory=list)
    defects: int = 0
    done: int = 0

    def __post_init__(self) -> None:
        self._stems = image_stems(self.images)
        names = distinct(choice.name for choice in self.choices)
        self.choices = [c._replace(name=n) for c, n in zip(self.choices, names, strict=True)]

    @property
    def caveats(self) -> dict[str, str]:
        """For each method whose maps cannot be trusted, its title and why."""
        return {c.title: caveat for c in self.choices if (caveat := c.explainer.caveat)}

    def results(self) -> Iterator[Path]:
        """Yield the path of every overlay and raw map that the job writes."""
        for image, choice in itertools.product(self._stems, self.choices):
            for name in self._result_names(image, choice):
                yield from (self.out / f"{name}.png", self.out / f"{name}.npy")
                if _has_depths(choice):
                    yield self.out / f"{name}.depths.png"

    def run(self, output: Output, advance: Callable[[int], None]) -> None:
        """Write each image's maps, its lines of the index and its part of the page.

        Args:
            output: Where they go.
            advance: Told whenever so many more pairs of image and method are done.
        """
        try:
            self._explain_files(output, advance)
        except BaseException:
            if output.begun:
                stopped = f"The command stopped after {self.done} of {len(self.images)} images."
                with suppress(OSError):  # On a full disk, the page says that it is unfinished.
                    output.add_to_page(page_end([*self.skipped, stopped]))
            raise
        if output.begun:
            output.add_to_page(page_end(self.skipped))

    def _explain_files(self, output: Output, advance: Callable[[int], None]) -> None:
        files = iter(zip(self.images, self._stems, strict=True))
        while chunk := list(itertools.islice(files, self.chunk_size)):
            views = {file: view for file in chunk if (view := self._read(file[0]))}
            advance((len(chunk) - len(views)) * len(self.choices))
            if not views:
                continue
            images = torch.stack([view.image for view in views.values()])
            probabilities, maps = self._explain(images, advance)
            for row, ((path, stem), view) in enumerate(views.items()):
                own = [attribution[row : row + 1] for attribution in maps]
                entry = self._write(path, stem, view, probabilities[row], own, output)
                output.add_to_page(page_entry(entry))
                self.done += 1

    def _explain(
        self, images: Tensor, advance: Callable[[int], None]
    ) -> tuple[Tensor, list[Attribution]]:
        """Return the (B, C) probabilities, and each method's maps."""
        maps = []
        with frozen_eval(self.model) as model, sharing(model):
            with explaining_size_errors(model, images):
                inputs = images.to(model.device, model.dtype)
                logits = self.choices[0].explainer.clean_logits(model, inputs)
            probabilities = logits.float().softmax(1).cpu()
            targets = probabilities.argmax(1, keepdim=True)
            if self.targets:
                targets = torch.tensor([self.targets] * len(images))
            for choice in self.choices:
                maps.append(choice.explainer(model, images, targets))
                advance(len(images))
        return probabilities, maps

    def _read(self, path: Path) -> View | None:
        try:
            return View.read(path, self.model, self.size, self.crop, self.scans.scaling)
        except DataError as error:
            self.skipped.append(str(error))
            return None

    def _result_names(self, image: str, choice: NamedExplainer) -> list[str]:
        if len(self.targets) > 1 and choice.explainer.class_specific:
            return [result_stem(image, choice.name, target) for target in self.targets]
        return [result_stem(image, choice.name, None)]

    def _write(
        self,
        path: Path,
        stem: str,
        view: View,
        probabilities: Tensor,
        maps: list[Attribution],
        output: Output,
    ) -> Entry:
        panels = []
        for choice, attribution in zip(self.choices, maps, strict=True):
            for column, name in enumerate(self._result_names(stem, choice)):
                values, target = attribution.values[0, column], int(attribution.targets[0, column])
                picture, defect = view.draw(values, attribution.signed), map_defect(values)
                specific = choice.explainer.class_specific
                line = {
                    "image": str(path),
                    "method": choice.title,
                    "name": name,
                    "target": target if specific else None,
                    "class": self.model.class_name(target) if specific else None,
                    "box": view.box,
                    "signed": attribution.signed,
                    "defect": defect,
                    "caveat": choice.explainer.caveat,
                    "assumptions": self.model.assumptions,
                    **self.scans.describe(path),
                }
                output.add_map(picture, values.float().numpy(), line)
                self.defects += defect is not None
                subject = self._subject(choice, target, float(probabilities[target]))
                doubtful = choice.explainer.caveat is not None
                panels.append(Panel(choice.title, subject, embedded(picture), defect, doubtful))
                if _has_depths(choice):
                    sheet = self._depth_sheet(choice, view)
                    output.add_picture(f"{name}.depths.png", sheet, line)
                    whole = embedded(sheet, sheet.size)
                    panels.append(Panel(choice.title, _DEPTHS, whole, None, doubtful, wide=True))
        best = probabilities.topk(min(self.top, len(probabilities)))
        names = [self.model.class_name(target) for target in best.indices.tolist()]
        top = list(zip(names, best.values.tolist(), strict=True))
        return Entry(str(path), embedded(view.picture), top, panels)

    def _depth_sheet(self, choice: NamedExplainer, view: View) -> Image.Image:
        learned: Any = choice.explainer
        with frozen_eval(self.model) as ready:
            image = learned.at_own_size(view.image[None].to(ready.device, ready.dtype))
            return depth_sheet(view.image[None], learned.method.depth_maps(ready, image))

    def _subject(self, choice: NamedExplainer, target: int, probability: float) -> str:
        if choice.explainer.class_specific:
            return f"{self.model.class_name(target)} ({probability:.1%})"
        if isinstance(choice.explainer, Learned) and not isinstance(
            choice.explainer.method, PostHoc
        ):
            return f"what this {type(choice.explainer.method).__name__} relies on, for any class"
        return "the same for every class"


def _has_depths(choice: NamedExplainer) -> bool:
    return isinstance(choice.explainer, Learned) and isinstance(choice.explainer.method, DiffMask)
