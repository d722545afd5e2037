"""What ``lx.explain`` returns: the maps of some images, and their figure."""

import io
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from PIL import Image
from torch import Tensor

from lightning_xai.core import Attribution, DataError, InputError
from lightning_xai.core.errors import counted
from lightning_xai.core.tasks import THRESHOLD
from lightning_xai.explanations.images import Panel, View
from lightning_xai.explanations.intervention import change, marked_pixels, output_text, removed
from lightning_xai.explanations.job import Job
from lightning_xai.explanations.writing import ExplainedImage, any_class
from lightning_xai.results.headings import Captions, captions_of, chosen_methods, headings
from lightning_xai.viz.overlays import map_defect
from lightning_xai.viz.paper import FigureRow, paper_figure, save_figure
from lightning_xai.viz.sheets import marked

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_xai.explanations.figure import PanelFigure

ImageChoice: TypeAlias = int | str | slice | Iterable[int | str] | None

# The long side of the pictures that are kept for the figure.
_SIDE = 512
# By default, a figure shows as many images as give it about this many pictures.
_MAX_PANELS = 36
#: How many images a figure for a paper has, unless they are chosen.
FIGURE_IMAGES = 6


class Explanations(Mapping[str, Attribution]):
    """The maps of some images. It is a read-only dict from each method's name to its maps.

    ``explanations["fusedcam"]`` is an ``Attribution`` on the CPU, whose ``values`` are
    (B, K, h, w) for B images and K targets. A notebook shows the object as :meth:`plot` draws it.

    Attributes:
        ids: For each image, its path, or ``image-N`` if it was given in memory.
        probabilities: (B, C), the model's probability of each class, or a regression's values.
        rivals: For each ``contrast:`` or ``shared:`` method, the targets' (B, K) rivals.
        interventions: With ``intervene``, for each method the (B, K, C) probabilities or values
            without the pixels that each of its maps marks.
        task: The model's.
        class_names: The model's, if it has any.
        boxes: For each image, the left, top, right and bottom of what its maps cover, from 0 to 1.
        skipped: A sentence for each file that could not be read. These files are not in ``ids``.
        caveats: For each method whose maps cannot be trusted, the reason.
        assumptions: What was assumed about the model, such as its mean and standard deviation.

    Example:
        >>> import lightning_xai as lx, timm
        >>> model = lx.load_classifier(timm.create_model("resnet10t"), image_size=64)
        >>> explanations = lx.explain(model, torch.rand(2, 3, 64, 64), progress=False)
        >>> explanations
        <Explanations of 2 images by fusedcam>
        >>> explanations.ids, explanations["fusedcam"].values.shape
        (['image-0', 'image-1'], torch.Size([2, 1, 8, 8]))
    """

    def __init__(
        self,
        job: Job,
        progress: bool,
        on_start: Callable[[], object] = lambda: None,
        keep: int | None = None,
    ) -> None:
        images: list[ExplainedImage] = []

        def hold(image: ExplainedImage) -> None:
            if len(images) != keep:  # The command needs only the first few, for its figure.
                images.append(image._replace(view=_small(image.view)))

        job.run(progress, on_start, hold)
        if not images:
            raise DataError(f"No image can be read. {' '.join(job.skipped[:3])}")
        for reason in job.skipped if keep is None else ():
            logging.getLogger(__name__).warning("Skipped: %s", reason)
        self._views, probabilities, maps, rivals, after = zip(*images, strict=True)
        self._maps = {title: _joined([one[title] for one in maps]) for title in maps[0]}
        self.rivals = {title: torch.tensor([one[title] for one in rivals]) for title in rivals[0]}
        self.interventions = {name: torch.stack([one[name] for one in after]) for name in after[0]}
        self._relations = {title: layer.relation for title, layer in job.pairs.items()}
        self._size, self._share = job.size, job.intervene
        self._any_class = {method.title: any_class(method.explainer) for method in job.methods}
        self._diverging = {method.title: method.explainer.diverging for method in job.methods}
        self.ids = [job.images[view.position].id for view in self._views]
        self.boxes = [view.box for view in self._views]
        self.probabilities: Tensor = torch.stack(probabilities)
        self.class_names, self.assumptions = job.model.class_names, job.model.assumptions
        self.task = job.model.task
        self.skipped, self.caveats = job.skipped, job.caveats

    def __getitem__(self, method: str) -> Attribution:
        if method not in self._maps:
            raise KeyError(f"There are no maps of {method!r}. Give one of: {', '.join(self)}.")
        return self._maps[method]

    def __iter__(self) -> Iterator[str]:
        return iter(self._maps)

    def __len__(self) -> int:
        return len(self._maps)

    def __repr__(self) -> str:
        methods = ", ".join(f"{m} (unreliable)" if m in self.caveats else m for m in self)
        skipped = f"; {counted(len(self.skipped), 'file')} skipped" if self.skipped else ""
        return f"<Explanations of {counted(len(self.ids), 'image')} by {methods}{skipped}>"

    def plot(self, images: ImageChoice = None, methods: str | Sequence[str] = ()) -> "PanelFigure":
        """Draw each image with its predicted class, and beside it each map with its target.

        Save the figure with ``savefig("maps.png")``. To open it in a window, call :meth:`show`.

        Args:
            images: Which to draw, by position or by id. By default the first few, and the figure
                says how many it leaves out.
            methods: Which to draw. By default, all.

        Returns:
            A matplotlib figure that pyplot knows, so ``pyplot.show()`` works too.
        """
        return self._figure(images, methods, in_pyplot=True)

    def show(self, images: ImageChoice = None, methods: str | Sequence[str] = ()) -> None:
        """Open the figure of :meth:`plot` in a window, and wait until the window is closed."""
        from matplotlib import pyplot

        self.plot(images, methods)
        pyplot.show()

    def figure(
        self,
        path: str | Path | None = None,
        images: ImageChoice = None,
        methods: str | Sequence[str] = (),
        *,
        captions: Captions = None,
        names: Mapping[str, str] | None = None,
        width: float = 6.5,
    ) -> "Figure":
        """Draw a figure for a paper: a row for each image and target, and a column for each method.

        It has the methods' printed names, a caption beside each row, and a colour bar. Each map is
        scaled to its own range.

        Args:
            path: A .pdf, .png or .svg file to write.
            images: Which to draw, by position or by id. By default, the first six.
            methods: Which to draw, in this order. By default, all.
            captions: A text for each row, or a dict from ids to texts. By default, the target.
            names: What to print above any of the methods.
            width: The most that the figure may take, in inches. Text keeps its size of 8 points.
        """
        chosen = chosen_methods(methods, self)
        targets = self[chosen[0]].targets
        rows = self._rows(slice(FIGURE_IMAGES) if images is None else images)
        places = list(itertools.product(rows, range(max(map(self._columns, chosen)))))
        usual = [self._described(row, targets[row, column], "{}\n{}") for row, column in places]
        texts, drawn = captions_of([self.ids[row] for row, _ in places], usual, captions), []
        for (row, column), caption in zip(places, texts, strict=True):
            view = self._views[row]
            maps = (view.overlay(self[m].values[row, column], self._diverging[m]) for m in chosen)
            drawn.append(FigureRow(caption, [view.picture, *maps]))
        printed = headings(chosen, names)
        titles = ["Image", *(marked(printed[name], self.caveats.get(name)) for name in chosen)]
        signed = [self._diverging[name] for name in chosen]
        figure = paper_figure(drawn, titles, signed, width, self.task == "regression")
        if path is not None:
            save_figure(figure, path)
        return figure

    def _repr_png_(self) -> bytes:
        return self._figure(None, (), in_pyplot=False).as_png()

    def _figure(self, images: ImageChoice, methods: Any, in_pyplot: bool) -> "PanelFigure":
        # matplotlib is slow to import, and making maps does not need it.
        from lightning_xai.explanations.figure import draw

        names = chosen_methods(methods, self)
        per_map = 2 if self._share else 1
        each = 1 + sum(map(self._columns, names)) * per_map
        fitting = max(1, _MAX_PANELS // each)
        rows = self._rows(slice(fitting) if images is None else images)
        notes = ["Each map has its own scale."]
        if not all(self._diverging[name] for name in names):
            notes.append("Dark to yellow: least to most important.")
        if any(self._diverging[name] for name in names):
            signs = "raises the value. Blue: lowers it" if self.task == "regression" else ""
            notes.append(f"Red: {signs or 'for the class. Blue: against it'}.")
        notes += ["Where pixels were removed, they are bright."] if self._share else []
        notes = [" ".join(notes)]
        if images is None and len(rows) < len(self.ids):
            following = f"slice({len(rows)}, {min(2 * len(rows), len(self.ids))})"
            notes.append(f"{len(rows)} of {len(self.ids):,} images. Next: plot({following}).")
        warnings = [f"{name}: {self.caveats[name]}" for name in names if name in self.caveats]
        if self.skipped:
            warnings.append(f"{counted(len(self.skipped), 'file')} skipped. {self.skipped[0]}")
        return draw([self._panels(row, names) for row in rows], notes, warnings, in_pyplot, per_map)

    def _described(self, row: int, target: Tensor | int, form: str = "{} ({})") -> str:
        """Return a target's name, and what the model predicts for it in an image."""
        output = output_text(self.probabilities[row, target], self.task)
        return form.format(self._name(int(target)), output)

    def _name(self, target: int) -> str:
        noun = "output" if self.task == "regression" else "class"
        return _short_name(target, self.class_names) if self.class_names else f"{noun} {target}"

    def _rows(self, images: Any) -> list[int]:
        count = len(self.ids)
        if isinstance(images, slice):
            images = range(count)[images]
        rows, single = [], isinstance(images, str) or not isinstance(images, Iterable)
        for image in [images] if single else images:
            if isinstance(image, str) and image in self.ids:
                image = self.ids.index(image)
            if not (hasattr(image, "__index__") and -count <= image < count):
                raise InputError(
                    f"There is no image {image!r}. Give one of the ids, or a position from 0 to "
                    f"{count - 1}."
                )
            rows.append(int(image))
        if not rows:
            raise InputError(f"No image is chosen. Give positions from 0 to {count - 1}.")
        return rows

    def _columns(self, method: str) -> int:
        return 1 if self._any_class[method] else self[method].targets.shape[1]

    def _panels(self, row: int, methods: Sequence[str]) -> list[Panel]:
        view, outputs = self._views[row], self.probabilities[row]
        shown = [int(outputs.argmax())]
        if self.task == "regression":
            shown = list(range(len(outputs)))
        elif self.task == "multilabel":
            shown = (
                outputs.argsort(descending=True)[: (outputs >= THRESHOLD).sum()].tolist() or shown
            )
        # SigLIP's likeliest class, for one, is rarely above the threshold.
        verb = (
            "likeliest" if self.task == "multilabel" and outputs.max() < THRESHOLD else "predicted"
        )
        predicted = ", ".join(self._described(row, output) for output in shown)
        panels = [Panel(view.picture, self.ids[row], f"{verb}: {predicted}")]
        for method in methods:
            maps, unreliable = self[method], method in self.caveats
            for column in range(self._columns(method)):
                values = maps.values[row, column]
                caption = self._any_class[method] or self._described(row, maps.targets[row, column])
                if method in self.rivals:
                    rival = self._name(int(self.rivals[method][row, column]))
                    caption += f", {self._relations[method]} {rival}"
                picture = view.overlay(values, self._diverging[method])
                panels.append(Panel(picture, method, caption, map_defect(values), unreliable))
                if self._share:
                    after, targets = self.interventions[method][row, column], maps.targets[row]
                    text = change(targets.tolist(), outputs, after, self._name, self.task)
                    mask = marked_pixels(values, self._size, self._share).float()
                    whose = method if self._any_class[method] else self._name(int(targets[column]))
                    caption = f"by the map of {whose}\n{text}"
                    panels.append(Panel(view.overlay(mask, False), removed(mask), caption))
        return panels


def _short_name(target: int, names: Sequence[str]) -> str:
    """Leave out the synonyms after a class's first name, unless another class starts alike."""
    firsts = [name.partition(",")[0] for name in names]
    return firsts[target] if firsts.count(firsts[target]) == 1 else names[target]


def _small(view: View) -> View:
    """Keep the picture as a JPEG until it is drawn, so that thousands take little memory."""
    scale = _SIDE / max(view.picture.size)
    width, height = (max(1, round(side * scale)) for side in view.picture.size)
    # The pixels of a tiny image stay sharp.
    resample = Image.Resampling.NEAREST if scale > 4 else Image.Resampling.BICUBIC
    stream = io.BytesIO()
    view.picture.resize((width, height), resample).save(stream, "jpeg", quality=90)
    return view._replace(picture=Image.open(stream), image=torch.empty(0))


def _joined(parts: list[Attribution]) -> Attribution:
    values, targets = [part.values for part in parts], [part.targets for part in parts]
    return replace(parts[0], values=torch.cat(values), targets=torch.cat(targets))
