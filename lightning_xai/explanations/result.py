"""What ``lx.explain`` returns: the maps of some images, and their figure."""

import io
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor

from lightning_xai.core import Attribution, DataError, InputError, near_names
from lightning_xai.explanations.images import Box, draw_map
from lightning_xai.explanations.job import ExplainedBatch, Job, any_class
from lightning_xai.viz.overlays import map_defect

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lightning_xai.explanations.figure import CaptionedPicture

# The long side of the pictures that are kept for the figure.
_SIDE = 512
# By default, a figure shows as many images as give it about this many pictures.
_MAX_TILES = 36


class _Thumbnail(NamedTuple):
    """A picture as a JPEG, so that thousands take little memory, and what the model saw of it."""

    jpeg: bytes
    box: Box

    @classmethod
    def of(cls, picture: Image.Image, box: Box) -> Self:
        scale = _SIDE / max(picture.size)
        size = [max(1, round(side * scale)) for side in picture.size]
        # The pixels of a tiny image stay sharp.
        resample = Image.Resampling.NEAREST if scale > 4 else Image.Resampling.BICUBIC
        stream = io.BytesIO()
        picture.resize((size[0], size[1]), resample).save(stream, "jpeg", quality=90)
        return cls(stream.getvalue(), box)


class Explanations(Mapping[str, Attribution]):
    """The maps of some images. It is a read-only dict from each method's name to its maps.

    ``explanations["gradcam"]`` is an ``Attribution`` on the CPU, whose ``values`` are
    (B, K, h, w) for B images and K targets. A notebook shows the object as :meth:`plot` draws it.

    Attributes:
        ids: For each image, its path, or ``image-N`` if it was given in memory.
        probabilities: (B, C), the model's probability of each class.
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
        <Explanations of 2 images by gradcam>
        >>> explanations.ids, explanations["gradcam"].values.shape
        (['image-0', 'image-1'], torch.Size([2, 1, 2, 2]))
    """

    def __init__(self, job: Job, progress: bool) -> None:
        self.ids: list[str] = []
        self._thumbnails: list[_Thumbnail] = []
        batches: list[ExplainedBatch] = []

        def keep(batch: ExplainedBatch) -> None:
            self.ids += [job.images[position].id for position in batch.views]
            self._thumbnails += [_Thumbnail.of(v.picture, v.box) for v in batch.views.values()]
            batches.append(replace(batch, views={}))

        job.run(progress, on_batch=keep)
        if not batches:
            raise DataError(f"No image can be read. {' '.join(job.skipped[:3])}")
        for reason in job.skipped:
            logging.getLogger(__name__).warning("Skipped: %s", reason)
        self.probabilities: Tensor = torch.cat([batch.probabilities for batch in batches])
        self.class_names = job.model.class_names
        self.boxes = [thumbnail.box for thumbnail in self._thumbnails]
        self.skipped, self.caveats = job.skipped, job.caveats
        self.assumptions = job.model.assumptions
        self._maps = {m.title: _joined([b.maps[m.title] for b in batches]) for m in job.methods}
        self._any_class = {method.title: any_class(method.explainer) for method in job.methods}

    def __getitem__(self, method: str) -> Attribution:
        if method not in self._maps:
            raise KeyError(f"There are no maps of {method!r}. Give one of: {', '.join(self)}.")
        return self._maps[method]

    def __iter__(self) -> Iterator[str]:
        return iter(self._maps)

    def __len__(self) -> int:
        return len(self._maps)

    def __repr__(self) -> str:
        methods = ", ".join(
            f"{name} (unreliable)" if name in self.caveats else name for name in self
        )
        skipped = f"; {_counted(len(self.skipped), 'file')} skipped" if self.skipped else ""
        return f"<Explanations of {_counted(len(self.ids), 'image')} by {methods}{skipped}>"

    def plot(
        self,
        images: int | str | slice | Iterable[int | str] | None = None,
        methods: str | Sequence[str] | None = None,
    ) -> "Figure":
        """Draw each image with its predicted class, and beside it each map with its target.

        Save the figure with ``savefig("maps.png")``. To open it in a window, call :meth:`show`.

        Args:
            images: Which to draw, by position or by id. By default the first few, and the figure
                says how many it leaves out.
            methods: Which to draw. By default, all.

        Returns:
            A matplotlib figure that pyplot knows, so ``pyplot.show()`` works too.
        """
        # matplotlib is slow to import, and making maps does not need it.
        from lightning_xai.explanations.figure import pyplot_figure

        return pyplot_figure(*self._contents(images, methods))

    def show(
        self,
        images: int | str | slice | Iterable[int | str] | None = None,
        methods: str | Sequence[str] | None = None,
    ) -> None:
        """Open the figure of :meth:`plot` in a window, and wait until the window is closed."""
        from matplotlib import pyplot

        self.plot(images, methods)
        pyplot.show()

    def _repr_png_(self) -> bytes:
        from lightning_xai.explanations.figure import png

        return png(*self._contents(None, None))

    def _contents(
        self, images: Any, methods: Any
    ) -> tuple[list[list["CaptionedPicture"]], list[str], list[str]]:
        """Return each image's tiles, the notes below them, and the warnings."""
        names = (
            list(self) if methods is None else [methods] if isinstance(methods, str) else methods
        )
        for name in names:
            if name not in self:
                raise InputError(
                    f"There are no maps of {name!r}.{near_names(str(name), self)} Give any of: "
                    f"{', '.join(self)}."
                )
        fitting = max(1, _MAX_TILES // (1 + sum(map(self._columns, names))))
        rows = self._rows(slice(fitting) if images is None else images)
        notes = ["Each map has its own scale."]
        if not all(self[name].signed for name in names):
            notes.append("Dark to yellow: least to most important.")
        if any(self[name].signed for name in names):
            notes.append("Red: for the class. Blue: against it.")
        notes = [" ".join(notes)]
        if images is None and len(rows) < len(self.ids):
            following = f"slice({len(rows)}, {min(2 * len(rows), len(self.ids))})"
            notes.append(f"{len(rows)} of {len(self.ids):,} images. Next: plot({following}).")
        warnings = [f"{name}: {self.caveats[name]}" for name in names if name in self.caveats]
        if self.skipped:
            warnings.append(f"{_counted(len(self.skipped), 'file')} skipped. {self.skipped[0]}")
        return [self._tiles(row, names) for row in rows], notes, warnings

    def _rows(self, images: Any) -> list[int]:
        count = len(self.ids)
        if isinstance(images, slice):
            images = range(count)[images]
        rows = []
        for image in (
            images if isinstance(images, Iterable) and type(images) is not str else [images]
        ):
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

    def _tiles(self, row: int, methods: Sequence[str]) -> list["CaptionedPicture"]:
        from lightning_xai.explanations.figure import CaptionedPicture

        def described(target: int) -> str:
            name = f"class {target}" if self.class_names is None else self.class_names[target]
            return f"{name.partition(',')[0]} ({self.probabilities[row, target]:.1%})"

        jpeg, box = self._thumbnails[row]
        picture = Image.open(io.BytesIO(jpeg))
        predicted = described(int(self.probabilities[row].argmax()))
        tiles = [CaptionedPicture(picture, self.ids[row], f"predicted: {predicted}")]
        for method in methods:
            attribution = self[method]
            for column in range(self._columns(method)):
                values = attribution.values[row, column]
                subject = self._any_class[method] or described(
                    int(attribution.targets[row, column])
                )
                warning = "unreliable" if method in self.caveats else map_defect(values)
                drawn = draw_map(picture, box, values, attribution.signed)
                tiles.append(CaptionedPicture(drawn, method, subject, warning))
        return tiles


def _joined(parts: list[Attribution]) -> Attribution:
    values, targets = [part.values for part in parts], [part.targets for part in parts]
    return replace(parts[0], values=torch.cat(values), targets=torch.cat(targets))


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
