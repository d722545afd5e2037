"""From samples to batches: the dataset, its sampler and its loader.

Order and augmentation depend only on the seed, the epoch and the image's index. So they are the
same with any number of workers, and a run resumed at an epoch's end continues exactly.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_xai.core import Batch, DataError, derive_seed
from lightning_xai.data.bit_depth import Scaling
from lightning_xai.data.channels import of_one_type
from lightning_xai.data.images import ColourProfiles
from lightning_xai.data.sample import Label, Sample, SampleTable
from lightning_xai.data.transforms import Transform, resize_image, resize_mask


class SampleKey(NamedTuple):
    """A request for the image at a position, as it is augmented in one epoch of one run."""

    position: int
    epoch: int = 0
    seed: int = 0


class Item(NamedTuple):
    """A transformed sample: its pixels, and a 0/1 mask if it has one.

    The pixels are (H, W, C) uint8, or float32 in [0, 1] where 8 bits would lose levels. The mask
    is (H, W), or (H, W, K) with a layer for each of the ``objects``.
    """

    image: np.ndarray
    label: Label
    id: str
    mask: np.ndarray | None
    objects: tuple[int, ...] = ()


class ImageDataset(Dataset[Item]):
    """The samples of one split, read and transformed on request.

    Args:
        samples: The split.
        transform: Applied to each image and its mask.
        cache: Keep images in memory once read: the result of a fixed transform, or the source
            of a random one with its short side shrunk to at most twice the result's.
        scaling: Black and white for scans.
        channels: How many each image is given.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        transform: Transform,
        cache: bool,
        scaling: Scaling | None = None,
        channels: int = 3,
    ) -> None:
        self.scaling = scaling
        self.channels = channels
        self.samples = samples
        self.transform = transform
        self.cache = cache
        if isinstance(samples, SampleTable):
            self.mask_count = len(samples.boxed())
        else:
            self.mask_count = sum(sample.mask is not None for sample in samples)
        self._profiles = ColourProfiles()
        self._cached: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, key: int | SampleKey) -> Item:
        position, epoch, seed = key if isinstance(key, SampleKey) else SampleKey(key)
        sample = self.samples[position]
        image, mask = self._prepared(position)
        if self.transform.is_random:
            image, mask = self.transform(image, mask, derive_seed(seed, "augment", epoch, position))
        return Item(image, sample.label, sample.id, mask, sample.objects)

    def __getitems__(self, keys: Iterable[int | SampleKey]) -> list[Item] | DataError:
        # Raised in a worker, the error would come back with a traceback pasted into its message.
        try:
            return [self[key] for key in keys]
        except DataError as error:
            return error

    def batch(self, positions: Iterable[int]) -> Batch:
        """Return the images at these positions as one batch."""
        return self.stack([self[position] for position in positions])

    def collate(self, items: list[Item] | DataError) -> Batch | DataError:
        """Stack items into a batch, or pass an error on to the :class:`Loader`."""
        return items if isinstance(items, DataError) else self.stack(items)

    def uncached(self) -> "ImageDataset":
        """Return the same split for a reader that sees each image once, and need keep none."""
        if not self.cache:
            return self
        return ImageDataset(self.samples, self.transform, False, self.scaling, self.channels)

    def fill_cache(self) -> None:
        """Read every image now, so that forked workers share one copy."""
        for position in range(len(self)):
            self._prepared(position)

    def _prepared(self, position: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Do the part of the work that is the same in every epoch."""
        if position in self._cached:
            return self._cached[position]
        side = self.transform.min_side
        if self.cache and self.transform.is_random and side:
            side = min(side, 2 * self.transform.size)
        image, mask = self.samples[position].read(side, self.scaling, self._profiles, self.channels)
        if not self.transform.is_random:
            image, mask = self.transform(image, mask)
        elif self.cache and side and (scale := side / min(image.shape[:2])) < 1:
            height, width = (round(length * scale) for length in image.shape[:2])
            image = resize_image(image, height, width)
            mask = None if mask is None else resize_mask(mask, height, width)
        if self.cache:
            self._cached[position] = image, mask
        return image, mask

    def stack(self, items: list[Item]) -> Batch:
        """Return transformed samples as one batch."""
        planes = of_one_type([item.image.transpose(2, 0, 1) for item in items])
        # Left to itself, NumPy would keep the channels last, which torch is slower to undo.
        pixels = np.stack(planes, out=np.empty((len(items), *planes[0].shape), planes[0].dtype))
        images = torch.from_numpy(pixels)
        images = images.float().div_(255) if pixels.dtype == np.uint8 else images.clamp_(0, 1)
        labels = torch.tensor([item.label for item in items])
        ids = tuple(item.id for item in items)
        if not self.mask_count:
            return Batch(images, labels, ids)
        # The one mask of an image with a row of labels belongs to no class of its own.
        classes = [item.objects or (item.label if labels.ndim == 1 else 0,) for item in items]
        objects = np.full((len(items), max(map(len, classes))), -1, np.int64)
        masks = np.zeros((*objects.shape, *images.shape[2:]), bool)
        for row, (item, own) in enumerate(zip(items, classes, strict=True)):
            if item.mask is not None:
                layers = masks[row, : len(own)]
                layers[:] = np.atleast_3d(item.mask).transpose(2, 0, 1)
                objects[row, : len(own)] = np.where(layers.any(axis=(1, 2)), own, -1)
        return Batch(images, labels, ids, torch.from_numpy(objects), torch.from_numpy(masks))


class Shard(DistributedSampler[SampleKey]):
    """One process's share of a split. Lightning leaves a ``DistributedSampler`` in place.

    Shuffled shares have equal lengths, so each epoch leaves out fewer images than there are
    processes. Unshuffled shares hold every image exactly once between them.

    Attributes:
        start: How many of its images to pass over, for a run that is resumed within an epoch.
    """

    def __init__(
        self, dataset: ImageDataset, processes: int, rank: int, shuffle: bool, seed: int
    ) -> None:
        super().__init__(dataset, processes, rank, shuffle, seed)
        self.size = len(dataset)
        self.places = range(rank, self.size - (self.size % processes if shuffle else 0), processes)
        self.start = 0

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[SampleKey]:
        order = np.arange(self.size)
        if self.shuffle:
            np.random.default_rng(derive_seed(self.seed, "order", self.epoch)).shuffle(order)
        places = self.places[self.start :]
        return iter([SampleKey(int(order[place]), self.epoch, self.seed) for place in places])


class Loader(DataLoader):
    """A loader that starts at its first batch, and raises its workers' errors as they wrote them.

    On resuming, Lightning makes the iterator before it tells the sampler the epoch. Workers that
    started then would replay the first epoch's order; a generator does not run until later.
    """

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for batch in super().__iter__():
            if isinstance(batch, DataError):
                # Stops persistent workers, which the error's traceback would keep alive.
                self._iterator = None
                raise batch
            yield batch


def start_worker(worker: int) -> None:
    """Keep OpenCV, which ignores ``OMP_NUM_THREADS``, to the worker's own thread."""
    cv2.setNumThreads(0)
