"""One call of ``explain``: reading images a batch at a time, explaining them, and writing maps."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from lightning_xai.core import Attribution, Classifier, DataError, Explainer, InputError
from lightning_xai.core.checks import explaining_size_errors
from lightning_xai.core.errors import check_choice, require_valid
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.sharing import sharing
from lightning_xai.evaluation.registry import Given, NamedExplainer, as_learned
from lightning_xai.explanations.images import (
    MAX_SIDE,
    Images,
    Scans,
    View,
    common_size,
    draw_map,
    gather_images,
)
from lightning_xai.explanations.output import (
    EarlierResults,
    Output,
    Panel,
    distinct,
    image_stems,
    locked,
    result_stem,
)
from lightning_xai.explanations.planning import (
    GivenTargets,
    device_name,
    model_and_methods,
    select_targets,
    skip_needless_fusing,
)
from lightning_xai.methods.loading import announce
from lightning_xai.models.loading.sources import drop_assumptions
from lightning_xai.results.pages import embedded
from lightning_xai.viz.overlays import map_defect
from lightning_xai.viz.sheets import depth_sheet

_DEPTHS = "the mask at each depth, with the share of patches kept"


@dataclass(frozen=True)
class ExplainedBatch:
    """The results for some images, on the CPU.

    Attributes:
        views: What the model saw of each, by its position among the job's images.
        probabilities: (B, C).
        maps: By the titles of the methods.
    """

    views: dict[int, View]
    probabilities: Tensor
    maps: dict[str, Attribution]


class Job:
    """Checks all that was asked for when it is made, and does the work in :meth:`run`.

    It holds one batch at a time, so its memory does not grow with the number of images. The
    arguments are those of ``lx.explain``, and ``model_options`` go to ``load_classifier``.

    Attributes:
        images: All that were given or found.
        overlays: How many overlays of earlier calls were left out of them.
        facts: The model, its input and the device, for the top of the page.
        skipped: Why files were left out, so far.
        defects: How many of the maps that were written show nothing, so far.
        done: How many images are explained, so far.
    """

    def __init__(
        self,
        model: str | Path | nn.Module | None,
        images: Images,
        methods: Given[Explainer] | None,
        targets: GivenTargets | None,
        out: str | Path | None,
        *,
        resize: str,
        bit_depth: int | None,
        top: int,
        overwrite: bool,
        batch_size: int | None,
        device: str | torch.device | None,
        model_options: Mapping[str, Any],
    ) -> None:
        check_choice("resize", resize, ("squash", "crop"))
        require_valid(
            ("top", top, _is_count(top), "a whole number above 0"),
            ("batch_size", batch_size, _is_count(batch_size or 1) and batch_size != 0, "1 or more"),
            ("bit_depth", bit_depth, bit_depth in (None, *range(1, 33)), "1 to 32"),
        )
        self.out = None if out is None else Path(out).expanduser()
        if self.out is not None and self.out.is_file():
            raise InputError(f"{self.out} is a file. Give a folder for the results.")
        self.crop, self.top, self.overwrite = resize == "crop", top, overwrite
        self.batch_size = batch_size
        self.images, self.overlays = gather_images(images, self.out, EarlierResults())
        self.model, chosen, name = model_and_methods(model, methods, model_options, device)
        names = distinct(method.name for method in chosen)
        self.methods = [m._replace(name=n) for m, n in zip(chosen, names, strict=True)]
        self.size = self._input_size()
        self.targets = select_targets(targets, self.model, self.methods, len(self.images))
        skip_needless_fusing(self.model, self.methods, len(self.images))
        self._files = [image.path for image in self.images if image.path is not None]
        self._scans = Scans(self._files, self.model.history, bit_depth)
        self._stems = image_stems(self.images)
        seen = "its centre crop" if self.crop else "the whole image"
        self.facts = {
            "Model": name,
            "Input": f"{seen}, resized to {self.size[0]} × {self.size[1]} pixels",
            "Device": device_name(
                self.model.device, device not in (None, "auto") or isinstance(model, nn.Module)
            ),
        }
        if self._scans.notes:
            self.facts["Scans"] = " ".join(self._scans.notes)
        self.skipped: list[str] = []
        self.defects = self.done = 0

    @property
    def caveats(self) -> dict[str, str]:
        """For each method whose maps cannot be trusted, its title and why."""
        return {m.title: caveat for m in self.methods if (caveat := m.explainer.caveat)}

    def run(
        self,
        progress: bool,
        on_start: Callable[[], object] = lambda: None,
        on_batch: Callable[[ExplainedBatch], object] = lambda _: None,
    ) -> None:
        """Explain every image, and write the results if there is a folder for them.

        Args:
            progress: Whether to show a progress bar.
            on_start: Called once nothing can refuse the job any more.
            on_batch: Given each batch's results.
        """
        with self._output() as output:
            on_start()
            announce(self.model)
            total = len(self.images) * len(self.methods)
            with tqdm(desc="Explaining", total=total, unit="map", disable=not progress) as bar:
                for views in self._read(bar.update):
                    batch = self._explain(views, bar.update)
                    for row, position in enumerate(views):
                        if output is not None:
                            self._write(output, batch, row, position)
                        self.done += 1
                    on_batch(batch)

    def _input_size(self) -> tuple[int, int]:
        size = self.model.image_size or common_size(self.images)
        if size is None:
            raise InputError(
                "The model does not state the size of its images. Give --image_size (in Python, "
                "give image_size to load_classifier)."
            )
        if not self.crop:
            drop_assumptions(self.model, ["crop"])
        elif self.model.crop_mode == "border":
            raise InputError(
                "This model is usually tested on padded images, and has no centre crop. Leave out "
                "resize, and it sees the whole image."
            )
        return size

    def _read(self, advance: Callable[[int], object]) -> Iterator[dict[int, View]]:
        """Yield full batches of views by position, leaving out the files that cannot be read."""

        def readable() -> Iterator[tuple[int, View]]:
            for position, image in enumerate(self.images):
                try:
                    pixels = image.pixels(max(MAX_SIDE, *self.size), self._scans.scaling)
                except DataError as error:
                    self.skipped.append(str(error))
                    advance(len(self.methods))
                else:
                    yield position, View.of(pixels, self.model, self.size, self.crop)

        views = readable()
        while batch := dict(itertools.islice(views, self.batch_size or 16)):
            yield batch

    def _explain(self, views: dict[int, View], advance: Callable[[int], object]) -> ExplainedBatch:
        images = torch.stack([view.image for view in views.values()])
        maps = {}
        with frozen_eval(self.model, self.size) as model, sharing(model):
            inputs = images.to(model.device, model.dtype)
            with explaining_size_errors(model, inputs):
                logits = self.methods[0].explainer.clean_logits(model, inputs)
            probabilities = logits.float().softmax(1).cpu()
            targets = probabilities.argmax(1, keepdim=True)
            if self.targets is not None:
                targets = torch.tensor([self.targets[position] for position in views])
            for method in self.methods:
                found = method.explainer(model, inputs, targets)
                maps[method.title] = replace(found, values=found.values.cpu(), targets=targets)
                advance(len(views))
        return ExplainedBatch(views, probabilities, maps)

    @contextmanager
    def _output(self) -> Iterator[Output | None]:
        """Yield the locked folder's writer, and end its page however the block ends."""
        if self.out is None:
            yield None
            return
        with locked(self.out):
            output = Output(self.out, self.facts, self.model.assumptions, self.caveats)
            output.require_free(self._result_files(self.out), self._files, self.overwrite)
            try:
                yield output
            except BaseException:
                stopped = f"The command stopped after {self.done} of {len(self.images)} images."
                with suppress(OSError):  # On a full disk, the page says that it is unfinished.
                    output.finish([*self.skipped, stopped])
                raise
            output.finish(self.skipped)

    def _result_files(self, out: Path) -> Iterator[Path]:
        """Yield the path of every overlay and raw map that the job writes."""
        for position, method in itertools.product(range(len(self.images)), self.methods):
            for name in self._result_names(position, method):
                yield from (out / f"{name}.png", out / f"{name}.npy")
                if _has_depths(method.explainer):
                    yield out / f"{name}.depths.png"

    def _result_names(self, position: int, method: NamedExplainer) -> list[str]:
        stem, targets = self._stems[position], self.targets[position] if self.targets else []
        if len(targets) > 1 and method.explainer.class_specific:
            return [result_stem(stem, method.name, target) for target in targets]
        return [result_stem(stem, method.name, None)]

    def _write(self, output: Output, batch: ExplainedBatch, row: int, position: int) -> None:
        """Write one image's maps, its lines of the index and its part of the page."""
        image, view = self.images[position], batch.views[position]
        probabilities, panels = batch.probabilities[row], []
        for method in self.methods:
            attribution, explainer = batch.maps[method.title], method.explainer
            specific, doubtful = explainer.class_specific, explainer.caveat is not None
            for column, name in enumerate(self._result_names(position, method)):
                values = attribution.values[row, column]
                target, defect = int(attribution.targets[row, column]), map_defect(values)
                line = {
                    "image": image.id,
                    "method": method.title,
                    "name": name,
                    "target": target if specific else None,
                    "class": self.model.class_name(target) if specific else None,
                    "box": view.box,
                    "signed": attribution.signed,
                    "defect": defect,
                    "caveat": explainer.caveat,
                    "assumptions": self.model.assumptions,
                    **self._scans.describe(image.path),
                }
                picture = draw_map(view.picture, view.box, values, attribution.signed)
                output.add_map(picture, values.float().numpy(), line)
                self.defects += defect is not None
                subject = any_class(explainer) or f"{line['class']} ({probabilities[target]:.1%})"
                panels.append(Panel(method.title, subject, embedded(picture), defect, doubtful))
                if _has_depths(explainer):
                    sheet = _depth_sheet(explainer, self.model, view.image[None])
                    output.add_picture(f"{name}.depths.png", sheet, line)
                    whole = embedded(sheet, sheet.size)
                    panels.append(Panel(method.title, _DEPTHS, whole, None, doubtful, wide=True))
        best = probabilities.topk(min(self.top, len(probabilities)))
        names = [self.model.class_name(target) for target in best.indices.tolist()]
        top = list(zip(names, best.values.tolist(), strict=True))
        output.add_section(image.id, view.picture, top, panels)


def any_class(explainer: Explainer) -> str | None:
    """Say what a method's map shows, if that does not depend on the target."""
    if explainer.class_specific:
        return None
    if (learned := as_learned(explainer)) and learned.own_network:
        return f"what this {type(learned.method).__name__} relies on, for any class"
    return "the same for every class"


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _has_depths(explainer: Explainer) -> bool:
    """Return whether this is DiffMask, which also has a mask at each depth of the network."""
    learned = as_learned(explainer)
    return learned is not None and hasattr(learned.method, "depth_maps")


def _depth_sheet(learned: Any, model: Classifier, images: Tensor) -> Image.Image:
    with frozen_eval(model) as ready:
        inputs = learned.at_own_size(images.to(ready.device, ready.dtype))
        return depth_sheet(images, learned.method.depth_maps(ready, inputs))
