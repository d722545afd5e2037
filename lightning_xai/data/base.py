"""What all data modules share: options, transforms and loaders."""

import copy
import os
from abc import abstractmethod
from functools import cached_property
from inspect import getattr_static
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import torch

from lightning_xai.core import Batch, Classifier, DataError, InputError, Task, require_positive
from lightning_xai.core.errors import check_choice, check_int, counted, near_names, require_valid
from lightning_xai.data.bit_depth import check_scale
from lightning_xai.data.hashing import bands_in
from lightning_xai.data.loading import ImageDataset, Loader, Shard, start_worker
from lightning_xai.data.pairing import match_classes, with_names
from lightning_xai.data.sample import Sample
from lightning_xai.data.splits import SPLITS, Split, Splits, balanced_order
from lightning_xai.data.splitting import SplitDataModule
from lightning_xai.data.transforms import (
    EvaluationTransform,
    Interpolation,
    Library,
    Resize,
    TrainingTransform,
)

_STAGE_SPLITS: dict[str | None, tuple[Split, ...]] = {
    "fit": SPLITS,
    "validate": ("val",),
    "test": ("test",),
    "predict": ("test",),
}
#: The options that say how an evaluation image is framed. They are the model's, or none is.
_FRAMING = {"resize": "crop", "crop_fraction": 1.0, "interpolation": "bilinear"}


class _KeepsConstructorCall:
    """Keeps the arguments of its constructor, so that a run from Python can store its config."""

    constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    # In a base class of its own, so that signatures and the config parser still see __init__.
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        made.constructor_call = args, kwargs
        return made


class ImageDataModule(SplitDataModule, _KeepsConstructorCall):
    """Labelled images as square batches in [0, 1], with masks where they are known.

    A subclass gives :attr:`class_names` and :meth:`list_samples`.

    Args:
        image_size: The side of each image in a batch, in pixels. By default a trained model's
            own, and for a new model the dataset's usual size.
        batch_size: Images in a batch, for each process.
        num_workers: Processes that read images. With 0, the main process does.
        limit: Use only a fixed, class-balanced subset of this many images from each split.
        val_fraction: The share of the training list held out for validation, when the dataset
            has no validation split. By default, the dataset's usual share.
        split_seed: Chooses the held-out images and the ``limit`` subset. The training seed
            changes neither.
        crop_scale: The least share of an image's area in a random training crop. With 1,
            nothing is cropped: the whole image is resized to the square. By default 0.08, but 1
            for multi-label and regression data, whose labels a crop could make untrue.
        flip: Mirror half the training images from left to right. By default, unless the task is
            regression.
        color_jitter: Scale training images' brightness, contrast and saturation by up to this
            share either way. 0 turns it off.
        resize: How evaluation images become square: ``crop`` takes the central square, and
            ``squash`` the whole image. A trained model gets its own ``resize``,
            ``crop_fraction`` and ``interpolation``, unless one of them is given.
        crop_fraction: The central share of that view's side that evaluation keeps; else 1.
        cache: Keep decoded images in memory, shrunk to at most twice ``image_size``.
            An evaluation of explanations reads each image once, and keeps none.
        interpolation: The filter that resizes evaluation images; else ``bilinear``.
        bit_depth: The bits in use in 16-bit files; higher values are white. By default a trained
            run's own, or else the least of 8, 10, 12, 14 and 16 that holds the whole dataset.
        channels: How many channels the images are given. By default a trained model's own. For a
            new model 3, or all the bands of multi-band files.
        window: The values of black and of white in every scan, after a DICOM file's rescale. It
            replaces each DICOM file's own window. By default a trained run's own, if it had one.
    """

    default_image_size: ClassVar[int] = 224
    #: The splits that it has. A benchmark has no ``train``.
    splits: ClassVar[tuple[Split, ...]] = SPLITS
    #: What the labels are. For ``multilabel`` and ``regression``, each is a row of numbers, with
    #: one for each of the ``class_names``.
    task: Task = "multiclass"
    #: Whose code resizes and crops evaluation images. See :meth:`resized_by`.
    library: Library = "opencv"
    #: Whether an image holds several objects, each of which is to be explained.
    several_objects: bool = False
    #: Objects to which the model gives a lower probability are not worth explaining.
    min_probability: float = 0.0

    def __init__(
        self,
        image_size: int | None = None,
        batch_size: int = 64,
        num_workers: int = 0,
        limit: int | None = None,
        val_fraction: float | None = None,
        split_seed: int = 0,
        crop_scale: float | None = None,
        flip: bool | None = None,
        color_jitter: float = 0.0,
        resize: Resize | None = None,
        crop_fraction: float | None = None,
        cache: bool = False,
        interpolation: Interpolation | None = None,
        bit_depth: int | None = None,
        channels: int | None = None,
        window: tuple[float, float] | None = None,
    ) -> None:
        if val_fraction is None:
            val_fraction = self.default_val_fraction
        require_positive(batch_size=batch_size)
        require_valid(
            ("num_workers", num_workers, num_workers >= 0, "0 or more"),
            ("limit", limit, limit is None or limit > 0, "a number above 0, or null"),
            ("val_fraction", val_fraction, 0 < val_fraction < 1, "a share above 0 and below 1"),
            (
                "crop_scale",
                crop_scale,
                crop_scale is None or 0 < crop_scale <= 1,
                "a share above 0, up to 1",
            ),
            ("color_jitter", color_jitter, 0 <= color_jitter <= 1, "a share from 0 to 1"),
        )
        super().__init__(limit, val_fraction, split_seed, bit_depth)
        self.window = check_scale(bit_depth, window)
        self._given_channels = channels
        if channels is not None:
            check_int("channels", channels)
            self.channels = channels
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.cache = cache
        self.missing = dict.fromkeys(SPLITS, 0)
        self._given_augmentation = crop_scale, flip, color_jitter
        values = image_size, resize, crop_fraction, interpolation
        view = zip(("image_size", *_FRAMING), values, strict=True)
        #: The parts of :attr:`view` that were asked for, and so hold for every model.
        self.given_view: dict[str, Any] = {name: value for name, value in view if value is not None}
        self._set_view(**{"image_size": self.default_image_size, **_FRAMING, **self.given_view})

    @property
    @abstractmethod
    def class_names(self) -> list[str]:
        """The name of each label. Known before ``setup``."""

    @abstractmethod
    def list_samples(self) -> dict[Split, list[Sample]]:
        """List each official split. If ``val`` is left out, it is held out from ``train``."""

    @property
    def num_classes(self) -> int:
        """The number of labels. Known before ``setup``."""
        return len(self.class_names)

    @cached_property
    def channels(self) -> int:
        """How many channels the images of a batch have. Known before ``setup``."""
        kinds = bands_in(self.catalogue().images)
        return max(
            sorted({bands.channels for bands in kinds}) or [3],
            key=lambda count: sum(len(rows) for bands, rows in kinds.items() if bands.fit(count)),
        )

    @property
    def view(self) -> dict[str, Any]:
        """The size and the framing of evaluation images, under the names of their options."""
        return {name: getattr(self, name) for name in ("image_size", *_FRAMING)}

    @property
    def resolved_options(self) -> dict[str, Any]:
        """The values in force of those options that a model or the task decides."""
        training = self._training()
        return self.view | {"crop_scale": training.crop_scale, "flip": training.flip}

    def for_evaluation(self) -> Self:
        """Return this data as it is used only to evaluate. A :class:`Folder` may then be whole."""
        return self

    def framed_for(self, model: Classifier) -> Self:
        """Return this data as the model expects it: itself, or a copy with its view and channels.

        Raises:
            InputError: The model's images are not square, and no ``image_size`` was given. Or
                other ``channels`` were given than it takes.
        """
        if self._given_channels not in (None, model.channels):
            raise InputError(
                f"The data's channels is {self._given_channels}, and the model takes "
                f"{counted(model.channels, 'channel')}. Leave channels out."
            )
        view = self.view
        if model.image_size is not None and "image_size" not in self.given_view:
            height, width = model.image_size
            if height != width:
                raise InputError(
                    f"The model takes images of {height}×{width} pixels, and a dataset's are "
                    "square. If it also takes squares, give their side as the data's image_size."
                )
            view["image_size"] = height
        if not self.given_view.keys() & _FRAMING:
            view["resize"] = "crop" if model.crop_mode == "center" else "squash"
            view["crop_fraction"] = min(float(model.crop_fraction), 1.0)
            view["interpolation"] = model.interpolation
        # Channels that are not known yet are not looked for, which would read every image.
        if view == self.view and getattr_static(self, "channels") == model.channels:
            return self
        framed = copy.copy(self)
        framed.channels = model.channels
        framed._set_view(**view)
        return framed

    def resized_by(self, library: Library) -> Self:
        """Return this data, or a copy whose evaluation images have that library's very pixels."""
        if library == self.library:
            return self
        resized = copy.copy(self)
        resized.library = library
        resized._set_view(**self.view)
        return resized

    @property
    def runs_model(self) -> bool:
        """Whether :meth:`pair_with` passes images through the model."""
        return False

    def pair_with(self, model: Classifier) -> list[tuple[int, ...]]:
        """Return, for each class, the model's outputs that stand for it. Call before ``setup``.

        Classes are found by name, so the model may have more of them, or another order. A model
        without names must have as many outputs as there are classes.

        Raises:
            InputError: The model's classes are not the data's.
        """
        outputs = with_names(model, self.image_size).class_names or ()
        return [(index,) for index in match_classes(self.class_names, outputs)]

    def setup(self, stage: str | None = None) -> None:
        """List the images, once, and refuse splits that are too small for the stage."""
        for split in _STAGE_SPLITS.get(stage, self.splits):
            self.dataset(split)

    def dataset(self, split: Split) -> ImageDataset:
        """Return the ``train``, ``val`` or ``test`` split. Only the first is augmented."""
        if split not in SPLITS:
            raise InputError(
                f"There is no split {split!r}. Give train, val or test.{near_names(split, SPLITS)}"
            )
        if split not in self.splits:
            raise InputError(
                f"{type(self).__name__} is a benchmark, and has no {split} split. Train on other "
                "data, and use this with 'lightning_xai evaluate'."
            )
        dataset = self._all_datasets()[split]
        self._require_known(split)
        processes = self.trainer.world_size if self.trainer else 1
        needed = processes * (2 if split == "train" else 1)
        if not dataset and (count := self.partition().overlap.get(split)):
            if split not in self.catalogue().given:
                raise DataError(
                    f"{type(self).__name__} has no {split} images left, since the model was "
                    "trained or validated on these images, or on copies of them. Give images that "
                    "it has never seen."
                )
            raise DataError(
                f"{type(self).__name__} has no {split} images left: all {count:,} "
                f"{self._overlap_cause(split)}. Give other images as the {split} split, or "
                "remove that split to have one held out from the training images."
            )
        if split != "test" and self.partition().is_whole:
            raise DataError(
                f"The folder states no test split, so it is only tested here, and no image is in "
                f"a {split} split. To divide it, give Folder a test_fraction."
            )
        if len(dataset) < needed:
            where = f" on {processes} devices" if processes > 1 else ""
            remedy = "Raise limit" if len(dataset) == self.limit else "Add images"
            raise DataError(
                f"{type(self).__name__} has too few images: its {split} split holds "
                f"{len(dataset)} and needs at least {needed}{where}. "
                f"{remedy}{', or use fewer devices' if where else ''}."
            )
        return dataset

    def describe(self) -> dict[str, Any]:
        """Return plain values to store with a run.

        For each split: the ``images`` in use, how many have ``masks``, and how many listed files
        are ``missing``. The ``digest`` changes with any split's ids, labels or objects, and
        ``contents`` with its images, masks, labels or class names, whatever the files are called.
        ``overlap`` counts the images that were taken out of a split, since an earlier one has them.
        """
        partition = self.partition()
        window = partition.scaling.window
        description: dict[str, Any] = {
            split: {
                "images": len(dataset),
                "masks": dataset.mask_count,
                "missing": self.missing[split],
            }
            for split, dataset in self._all_datasets().items()
        }
        return description | {
            "digest": partition.ids_hash,
            "contents": partition.contents(self.class_names),
            "overlap": dict(partition.overlap),
            "bit_depth": partition.scaling.bit_depth,
            **({"window": list(window)} if window else {}),
        }

    def preview(self, count: int, split: Split | None = None) -> Batch:
        """Return up to ``count`` fixed images of a split, across classes, masked ones first.

        The split is by default ``val``, or ``test`` in a dataset that has no other.
        """
        require_positive(count=count)
        dataset = self.dataset(split or ("val" if "val" in self.splits else "test"))
        samples = list(dataset.samples)
        order: list[int] = []
        for bare in (False, True):
            group = [at for at, one in enumerate(samples) if (one.mask is None) == bare]
            order += [group[at] for at in balanced_order([samples[at] for at in group], 0)]
        return dataset.batch(order[:count])

    def train_dataloader(self) -> Loader:
        """Return shuffled, augmented batches. A short last batch is dropped, unless it is alone."""
        if self.batch_size < 2:
            raise InputError(
                "batch_size is 1, and batch normalisation cannot train on one image. "
                "Give 2 or more."
            )
        return self._loader("train")

    def val_dataloader(self) -> Loader:
        """Return each validation image once."""
        return self._loader("val")

    def test_dataloader(self) -> Loader:
        """Return each test image once."""
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        """Return each test image once."""
        return self._loader("test")

    def _usable_samples(self) -> Splits:
        return self.list_samples()

    def _set_view(
        self, image_size: int, resize: Resize, crop_fraction: float, interpolation: Interpolation
    ) -> None:
        require_positive(image_size=image_size)
        require_valid(
            ("crop_fraction", crop_fraction, 0 < crop_fraction <= 1, "a share above 0, up to 1"),
            ("resize", resize, resize in get_args(Resize), "'crop' or 'squash'"),
        )
        check_choice("interpolation", interpolation, get_args(Interpolation))
        self.image_size, self.resize = image_size, resize
        self.crop_fraction, self.interpolation = crop_fraction, interpolation
        self._check_view()
        self._evaluation = EvaluationTransform(
            image_size, resize, crop_fraction, interpolation, self.library
        )
        self._datasets = {}
        # Images that are no files may be drawn at the size that is asked for.
        if self._catalogue is None or self._catalogue.files.null_count:
            self._list_anew()

    def _training(self) -> TrainingTransform:
        crop_scale, flip, color_jitter = self._given_augmentation
        crop_scale = crop_scale or (0.08 if self.task == "multiclass" else 1.0)
        flip = self.task != "regression" if flip is None else flip
        return TrainingTransform(self.image_size, crop_scale, flip, color_jitter)

    def _check_view(self) -> None:
        """Let a subclass refuse a size or a crop."""

    def _all_datasets(self) -> dict[Split, ImageDataset]:
        if not self._datasets:
            partition = self.partition()
            kinds = {} if self.is_tolerant else bands_in(partition.catalogue.images)
            for bands, rows in kinds.items():
                sample = partition.catalogue.sample(rows[0])
                bands.require(
                    self.channels, sample.image if isinstance(sample.image, Path) else sample.id
                )
            for split in SPLITS:
                transform = self._training() if split == "train" else self._evaluation
                samples = partition.catalogue.take(partition.rows[split])
                self._datasets[split] = ImageDataset(
                    samples, transform, self.cache, partition.scaling, self.channels
                )
        return self._datasets

    def _loader(self, split: Split) -> Loader:
        dataset, trainer, training = self.dataset(split), self.trainer, split == "train"
        processes, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        shard = Shard(dataset, processes, rank, shuffle=training, seed=seed)
        if self.cache and self.num_workers:
            dataset.fill_cache()
        return Loader(
            dataset,
            batch_size=self.batch_size,
            sampler=shard,
            drop_last=training and len(shard) >= self.batch_size,
            collate_fn=dataset.collate,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            worker_init_fn=start_worker,
            pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
            # Starting a loader draws a number, which must not come from the model's stream.
            generator=torch.Generator().manual_seed(seed),
        )
