"""Photos whose class is given by one mark among decoys, so that the right map is known."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageOps

from lightning_xai.core import Classifier, derive_seed
from lightning_xai.core.checks import explaining_size_errors
from lightning_xai.core.errors import DataError, check_int, require_valid
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.cache import CachedTable, cached
from lightning_xai.data.channels import as_floats, with_channels
from lightning_xai.data.datasets.planted.base import PaintedDataModule, PaintedSamples
from lightning_xai.data.datasets.planted.marks import Mark
from lightning_xai.data.loading import ImageDataset, Item
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split
from lightning_xai.models.identity import structure_hash, weights_hash

Change: TypeAlias = Literal["nothing", "mark", "decoys", "photo"]

_CHANGES: tuple[Change, ...] = ("nothing", "mark", "decoys", "photo")
_HELD_OUT: tuple[Split, ...] = ("val", "test")
_SMALLEST_MARK = 8
_CHUNK_SIZE = 16


class KnownAnswer(PaintedDataModule):
    """Another dataset's images, each with a few framed logos of which one gives its class.

    The others are decoys, which are as sharp and as frequent. Neither they nor the photo say
    anything of the class. Each logo fills a random cell of a grid, so all pixels are equally likely
    to lie in the deciding one, and a fixed map scores chance. That cell is the image's mask.

    Fine-tune a model on it, and evaluate that. An evaluation keeps an image's mask only if the
    model is right, follows the deciding logo when that is replaced, and stays right when the decoys
    or the photo are replaced.

    Args:
        source: Gives the photos, the splits, the view and the batch size. Its labels and its
            augmentation are not used.
        classes: How many logos can decide.
        decoys: In each image. Each has as many looks as there are classes.
        grid: The cells along each side. The default fits neither a CNN's usual 7×7 cells nor a
            ViT's 14×14, which would flatter their maps.
        count: The most images in the validation split, and in the test split.
        seed: With an image's id, decides its logos and their places. The training seed does not.

    Example:
        >>> from lightning_xai.data import Synthetic
        >>> batch = KnownAnswer(Synthetic(test_size=4, image_size=48)).preview(2, "test")
        >>> batch.masks.sum((1, 2, 3))
        tensor([64, 64])
    """

    def __init__(
        self,
        source: ImageDataModule,
        classes: int = 4,
        decoys: int = 3,
        grid: int = 6,
        count: int = 256,
        seed: int = 0,
    ) -> None:
        check_int("classes", classes, 2)
        check_int("grid", grid, 2)
        check_int("decoys", decoys, 0)
        check_int("count", count)
        require_valid(("decoys", decoys, decoys < grid**2, f"fewer than the {grid**2} cells"))
        self.classes, self.decoys, self.grid = classes, decoys, grid
        self.count, self.seed = count, seed
        super().__init__(source)

    @property
    def class_names(self) -> list[str]:
        """One for each deciding logo."""
        return [f"logo {number}" for number in range(1, self.classes + 1)]

    @property
    def runs_model(self) -> bool:
        """The model confirms the answers."""
        return True

    def pair_with(self, model: Classifier) -> list[tuple[int, ...]]:
        """Pair the logos with the model's outputs, and confirm each held-out image's answer."""
        outputs = ImageDataModule.pair_with(self, model)

        def build(_: CachedTable | None) -> CachedTable:
            kept = [self._confirmed_in(split, model, outputs) for split in _HELD_OUT]
            return CachedTable(pa.table({"kept": pa.array(kept, pa.list_(pa.int64()))}), {})

        network = weights_hash(model), structure_hash(model), str(model.dtype)
        inputs = (
            self.view,
            self.library,
            model.mean.flatten().tolist(),
            model.std.flatten().tolist(),
        )
        order = [[one.id for one in self._samples(split)] for split in _HELD_OUT]
        # One process makes the passes, so that all keep the same masks.
        key = "known answer", outputs, network, inputs, self.describe()["contents"], order
        kept = cached(key, build, lambda _: True).table["kept"].to_pylist()
        if not any(kept):
            raise DataError(
                "On none of these images does the model follow the deciding logo alone, so no "
                "answer is known. Fine-tune it on this data for longer, or with a higher limit."
            )
        self._confirmed = {s: frozenset(own) for s, own in zip(_HELD_OUT, kept, strict=True)}
        self._wrapped = None
        return outputs

    def describe(self) -> dict[str, Any]:
        """Return the source's facts, with this data's counts and ``contents``."""
        description = self.source.describe()
        for split, dataset in self._all_datasets().items():
            counts = {"images": len(dataset), "masks": dataset.mask_count}
            description[split] = description[split] | counts
        return self._with_own_contents(description, repr(self._options()))

    def _options(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("classes", "decoys", "grid", "count", "seed")
        }

    def _wrap(self, source: ImageDataModule) -> None:
        super()._wrap(source)
        self.task, self.several_objects, self.min_probability = "multiclass", False, 0.0
        self._confirmed = {}
        self._wrapped = None

    def _painted(self, split: Split, plain: ImageDataset) -> ImageDataset:
        if self.image_size < (least := _SMALLEST_MARK * self.grid):
            raise DataError(
                f"In images of {self.image_size} pixels, a grid of {self.grid} leaves no room to "
                f"draw a logo. Give the source an image_size of {least} or more."
            )
        view = self.source._evaluation
        photos = ImageDataset(plain.samples, view, False, plain.scaling, plain.channels)
        positions: Sequence[int] = range(len(plain))
        if split != "train":
            ids = [sample.id for sample in plain.samples]
            positions = sorted(positions, key=lambda at: derive_seed(ids[at]))[: self.count]
        options = self.classes, self.decoys, self.grid, self.seed, self._confirmed.get(split)
        return self._already_framed(_Stamped(photos, positions, *options), plain)

    def _samples(self, split: Split) -> "_Stamped":
        samples = self._all_datasets()[split].samples
        assert isinstance(samples, _Stamped)
        return samples

    def _confirmed_in(
        self, split: Split, model: Classifier, outputs: list[tuple[int, ...]]
    ) -> list[int]:
        samples, stack = self._samples(split), self._all_datasets()[split].stack
        # With one image, there is no other photo to try.
        kept = list(range(len(samples))) if len(samples) > 1 else []
        with frozen_eval(model) as ready, torch.no_grad():
            for change in _CHANGES:
                tried, kept = kept, []
                for start in range(0, len(tried), _CHUNK_SIZE):
                    chunk = tried[start : start + _CHUNK_SIZE]
                    batch = stack([samples.drawn(at, change) for at in chunk])
                    images = batch.images.to(ready.device, ready.dtype)
                    with explaining_size_errors(ready, images):
                        predictions = ready(images).argmax(1).tolist()
                    rows = zip(chunk, batch.labels, predictions, strict=True)
                    kept += [at for at, label, found in rows if found in outputs[label]]
        return kept


@dataclass(frozen=True, eq=False)
class _Stamped(PaintedSamples):
    """Some photos of a split with their logos, each made on request."""

    photos: ImageDataset
    positions: Sequence[int]
    classes: int
    decoys: int
    grid: int
    seed: int
    confirmed: frozenset[int] | None
    _logos: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.positions)

    def _sample(self, at: int) -> Sample:
        sample = self.photos.samples[self.positions[at]]
        pair = LazyArray(partial(self._pair, at), sample.id)
        mask = pair if self.confirmed is None or at in self.confirmed else None
        return replace(sample, label=int(self._layout(at)[0][0]), image=pair, mask=mask, objects=())

    def drawn(self, at: int, change: Change = "nothing") -> Item:
        """Return an image with its label and mask, after one part of it is replaced."""
        looks, cells, steps = self._layout(at)
        replaced = {"mark": slice(1), "decoys": slice(1, None)}.get(change, slice(0))
        looks[replaced] = (looks + steps)[replaced] % self.classes
        photo = self.photos[self.positions[(at + (change == "photo")) % len(self)]]
        image = as_floats(photo.image).copy()
        mask = np.zeros(image.shape[:2], np.uint8)
        ends = np.rint(np.linspace(0, len(image), self.grid + 1)).astype(int).tolist()
        for kind, (look, cell) in enumerate(zip(looks.tolist(), cells.tolist(), strict=True)):
            place = tuple(slice(ends[one], ends[one + 1]) for one in divmod(cell, self.grid))
            if (logo := (kind * self.classes + look, *image[place].shape)) not in self._logos:
                self._logos[logo] = _framed_logo(*logo)
            image[place], mask[place] = self._logos[logo], kind == 0
        return Item(image, int(looks[0]), photo.id, mask)

    def _layout(self, at: int) -> tuple[np.ndarray, ...]:
        """Return each logo's look, its cell, and the step to another look. The first decides."""
        image = self.photos.samples[self.positions[at]].id
        rng, count = np.random.default_rng(derive_seed(self.seed, "logos", image)), self.decoys + 1
        looks, cells = rng.integers(self.classes, size=count), rng.permutation(self.grid**2)
        return looks, cells[:count], rng.integers(1, self.classes, size=count)

    def _pair(self, at: int) -> tuple[np.ndarray, np.ndarray | None]:
        item = self.drawn(at)
        return item.image, item.mask


def _framed_logo(variant: int, height: int, width: int, channels: int) -> np.ndarray:
    """Return a logo on white in a black frame, which is the strongest edge of every one alike."""
    art = ImageOps.pad(Mark("logo", variant=variant).artwork, (160, 160))
    card = Image.alpha_composite(Image.new("RGBA", art.size, "white"), art).convert("RGB")
    framed = ImageOps.expand(ImageOps.expand(card, 8, "white"), 12, "black")
    pixels = as_floats(np.asarray(framed.resize((width, height), Image.Resampling.BILINEAR)))
    return with_channels(pixels, channels, "logo")
