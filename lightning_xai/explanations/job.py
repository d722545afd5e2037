"""One call of ``explain``: reading images a batch at a time, and explaining them."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from lightning_xai.core import Attribution, DataError, Explainer, InputError, ModelRunner
from lightning_xai.core.checks import check_classes, explaining_size_errors
from lightning_xai.core.errors import check_choice, check_int, require_valid
from lightning_xai.core.explainer import layers_of
from lightning_xai.core.files import optional_folder
from lightning_xai.core.hardware import to_device, to_host
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data.bit_depth import Window, check_scale
from lightning_xai.data.inputs import Images
from lightning_xai.evaluation.registry import Given, NamedExplainer
from lightning_xai.evaluation.saved import ImageSource, for_batch, matched, reads_saved
from lightning_xai.explainers.wrapper import PairWrapper
from lightning_xai.explanations import planning
from lightning_xai.explanations.images import (
    MAX_SIDE,
    Box,
    Scans,
    View,
    gather_images,
)
from lightning_xai.explanations.intervention import outputs_without
from lightning_xai.explanations.output import EarlierResults, Output, distinct
from lightning_xai.explanations.writing import ExplainedImage, MapWriter
from lightning_xai.methods.loading import announce
from lightning_xai.models.probing import count_classes

# A batch ends early once the pictures behind its images take about a gigabyte.
_MAX_PIXELS = 2**28
# Without targets, a regression with up to so many outputs has all of them explained.
_MAX_OUTPUTS = 16
_OUTPUTS = {
    "multilabel": "a probability for each label, on its own, so they need not add up to 100%",
    "regression": "values, and not probabilities",
}
_ASSUMED_OUTPUTS = "assumed to be classes that exclude each other; if they are not, give task"


class Job:
    """Checks all that was asked for when it is made, and does the work in :meth:`run`.

    It holds one batch at a time, so its memory does not grow with the number of images. The
    arguments are those of ``lx.explain``, and ``model_options`` go to ``load_classifier``.

    Attributes:
        images: All that were given or found.
        overlays: How many overlays of earlier calls were left out of them.
        facts: The model, its input and the device, for the top of the page.
        caveats: For each method whose maps cannot be trusted, its title and why.
        skipped: Why files were left out, so far.
        writer: Writes the results, and counts the maps that show nothing.
        done: How many images are explained, so far.
    """

    def __init__(
        self,
        model: str | Path | nn.Module | None,
        images: Images,
        methods: Given[Explainer] | None,
        targets: planning.GivenTargets | None,
        out: str | Path | None,
        *,
        resize: str,
        bit_depth: int | None,
        top: int,
        overwrite: bool,
        batch_size: int | None,
        device: str | torch.device | None,
        window: Window | None = None,
        intervene: float | None = None,
        **model_options: Any,
    ) -> None:
        check_choice("resize", resize, ("squash", "crop"))
        check_int("top", top)
        if batch_size is not None:
            check_int("batch_size", batch_size)
        is_share = intervene is None or (isinstance(intervene, float) and 0 < intervene < 1)
        require_valid(("intervene", intervene, is_share, "a share above 0 and below 1, as 0.1"))
        window = check_scale(bit_depth, window)
        self.out = optional_folder("out", out)
        if self.out is not None and self.out.is_file():
            raise InputError(f"{self.out} is a file. Give a folder for the results.")
        self.crop, self.top, self.overwrite = resize == "crop", top, overwrite
        self.batch_size, self.intervene = batch_size, intervene
        self.images, self.overlays = gather_images(images, self.out, EarlierResults())
        self.model, chosen, self.facts = planning.model_and_methods(
            model, methods, model_options, device, self.images
        )
        names = distinct(method.name for method in chosen)
        self.methods = [m._replace(name=n) for m, n in zip(chosen, names, strict=True)]
        self.pairs = {
            method.title: layer
            for method in chosen
            for layer in reversed(layers_of(method.explainer))  # The outermost counts.
            if isinstance(layer, PairWrapper)
        }
        self.caveats = {m.title: caveat for m in chosen if (caveat := m.explainer.caveat)}
        self.size = height, width = planning.input_size(self.model, self.images, self.crop)
        self.targets = planning.select_targets(targets, self.model, chosen, len(self.images))
        if self.targets is None and self.model.task == "regression":
            self.targets = [self._all_outputs()] * len(self.images)
        self._files = [image.path for image in self.images if image.path is not None]
        self._scans = Scans(self.images, self.model, bit_depth, window)
        seen = "its centre crop" if self.crop else "the whole image"
        self.facts["Input"] = f"{seen}, resized to {height} × {width} pixels"
        if self._scans.notes:
            self.facts["Scans"] = " ".join(self._scans.notes)
        if intervene:
            self.facts["Intervention"] = (
                f"the highest positive pixels of each map, up to {100 * intervene:g}% of the "
                "image, get the model's mean colour. They are bright in the picture after the map"
            )
        if self.model.task in _OUTPUTS:
            self.facts["Outputs"] = _OUTPUTS[self.model.task]
        elif self.model.stated_task is None:
            self.facts["Outputs"] = _ASSUMED_OUTPUTS
        self.skipped: list[str] = []
        self.done = 0
        self.methods = [self._with_saved_maps(method) for method in self.methods]
        self.writer = MapWriter(
            self.model,
            self.images,
            self._scans,
            self.size,
            self.methods,
            self.pairs,
            self.targets,
            top,
            intervene,
        )

    def _all_outputs(self) -> list[int]:
        """Return a regression's targets: its largest value is no more its answer than any other."""
        if (count := count_classes(self.model, self.size)) > _MAX_OUTPUTS:
            raise InputError(
                f"The model is a regression with {count} outputs. Give those to explain as targets."
            )
        return list(range(count))

    def _with_saved_maps(self, method: NamedExplainer) -> NamedExplainer:
        """Match any saved maps that a method reads to the images."""

        def framing(position: int) -> tuple[tuple[int, int], Box]:
            view = self._view(position)
            return (view.picture.height, view.picture.width), view.box

        if not reads_saved(method.explainer):
            return method
        targets = [[[one] for one in row] for row in self.targets or [[]] * len(self.images)]
        sources = [
            ImageSource(image.id, image.path, partial(framing, at), targets=targets[at])
            for at, image in enumerate(self.images)
        ]
        channels, classes = self.model.channels, count_classes(self.model, self.size)
        explainer = matched(method.explainer, sources, channels=channels, classes=classes)
        return method._replace(explainer=explainer)

    def run(
        self,
        progress: bool,
        on_start: Callable[[], object] = lambda: None,
        on_image: Callable[[ExplainedImage], object] = lambda _: None,
    ) -> None:
        """Explain every image, and write the results if there is a folder for them.

        Args:
            progress: Whether to show a progress bar.
            on_start: Called once nothing can refuse the job any more.
            on_image: Given each image's results.
        """
        with ExitStack() as stack:
            output = self.out and Output(
                self.out, self.facts, self.model.assumptions, self.caveats, self.model.task
            )
            if output:
                names = self.writer.file_names()
                stack.enter_context(output.writing(names, self._files, self.overwrite, self._notes))
            on_start()
            announce(self.model)
            total = len(self.images) * len(self.methods)
            bar = tqdm(desc="Explaining", total=total, unit="map", disable=not progress)
            with bar, ModelRunner(self.model, self.batch_size) as runner:
                for views in self._read(runner, bar):
                    for explained in self._explain(runner, views, bar):
                        if output:
                            self.writer.write(output, explained)
                        on_image(explained)
                        self.done += 1

    def _read(self, runner: ModelRunner, bar: tqdm) -> Iterator[list[View]]:
        """Yield full batches, leaving out the files that cannot be read."""
        views: list[View] = []
        held = 0
        for position in range(len(self.images)):
            try:
                view = self._view(position)
            except DataError as error:
                self.skipped.append(str(error))
                bar.update(len(self.methods))
                continue
            views.append(view)
            held += view.picture.width * view.picture.height
            if len(views) >= runner.batch_size_for(view.image) or held >= _MAX_PIXELS:
                yield views
                views, held = [], 0
        if views:
            yield views

    def _view(self, position: int) -> View:
        pixels = self._scans.pixels(self.images[position], max(MAX_SIDE, *self.size))
        return View.of(position, pixels, self.model, self.size, self.crop)

    def _explain(self, runner: ModelRunner, views: list[View], bar: tqdm) -> list[ExplainedImage]:
        """Explain some images: in one batch, unless memory runs out."""
        images, first = torch.stack([view.image for view in views]), self.methods[0].explainer

        def explain(rows: slice) -> list[ExplainedImage]:
            runner.clear()
            inputs = runner.adopt(to_device(images[rows], model.device, model.dtype))
            with explaining_size_errors(model, inputs):
                logits = first.clean_logits(model, inputs)
            targets = logits.argmax(1, keepdim=True)
            if self.targets is not None:
                targets = torch.tensor([self.targets[view.position] for view in views[rows]])
                check_classes("Target", targets, logits.shape[1])
            found, classes = {}, runner.adopt(to_device(targets, model.device))
            for method in self.methods:
                if reads_saved(method.explainer):
                    ids = [self.images[view.position].id for view in views[rows]]
                    stored = for_batch(method.explainer, ids).checked_maps(model, inputs, classes)
                    found[method.title] = Attribution(stored, classes, method.explainer.signed)
                else:
                    found[method.title] = method.explainer(model, inputs, classes)
                bar.update(len(inputs))
            rivals = {
                title: layer.rivals_of(model, inputs, classes).tolist()
                for title, layer in self.pairs.items()
            }
            after = {
                title: outputs_without(model, inputs, maps.values, self.intervene).cpu()
                for title, maps in found.items()
                if self.intervene
            }
            logits, *values = to_host([logits, *(maps.values for maps in found.values())])
            chosen = logits.argmax(1, keepdim=True) if self.targets is None else targets
            for (title, maps), on_host in zip(found.items(), values, strict=True):
                found[title] = replace(maps, values=on_host, targets=chosen)
            probabilities = model.predictions(logits.float())
            return [
                ExplainedImage(
                    view,
                    probabilities[i],
                    {title: maps[i : i + 1] for title, maps in found.items()},
                    {title: chosen[i] for title, chosen in rivals.items()},
                    {title: outputs[i] for title, outputs in after.items()},
                )
                for i, view in enumerate(views[rows])
            ]

        with frozen_eval(self.model, self.size) as model:
            return list(itertools.chain(*runner.in_batches(explain, images, first.chunk_size)))

    def _notes(self) -> list[str]:
        """Say why images are missing from the page."""
        if self.done + len(self.skipped) == len(self.images):
            return self.skipped
        stopped = f"The command stopped after {self.done} of {len(self.images)} images."
        return [*self.skipped, stopped]
