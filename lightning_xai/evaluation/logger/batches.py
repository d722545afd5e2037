"""The same few images from anyone's loader, read without disturbing it."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_xai.core import InputError, Task

_IMAGE_KEYS = ("image", "images", "pixel_values", "img", "imgs", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")
_MASK_KEYS = ("mask", "masks")
# How far into a dataset its transforms are looked for, and the longest list that may hold one.
_DEPTH, _LONGEST = 8, 64
_OPAQUE = (Tensor, np.ndarray, type, Trainer, LightningModule, LightningDataModule)
_UNPACK = "Give unpack, a function from a batch to (images, labels) or (images, labels, masks)."


class Parts(NamedTuple):
    """What a batch holds.

    Attributes:
        images: (B, channels, H, W), in any range.
        labels: (B,) or (B, C), if it has any.
        masks: (B, H, W) or (B, K, H, W), if it has any.
    """

    images: Tensor
    labels: Tensor | None = None
    masks: Tensor | None = None


def first_loader(loaders: Any) -> Any:
    """Return the loader itself, or the first of several."""
    if isinstance(loaders, CombinedLoader):
        return loaders.flattened[0]
    if isinstance(loaders, Mapping | list | tuple) and loaders:
        first = next(iter(loaders.values() if isinstance(loaders, Mapping) else loaders))
        return first_loader(first)
    return loaders


def is_indexed(loader: Any) -> bool:
    """Return whether its images can be asked for by position, which no later pass can notice."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def read_batch(loader: Any, count: int) -> Any:
    """Return one batch: images spread evenly over the dataset, or else the first that come.

    The loader itself is not iterated, so its workers and its order stay as they are.
    """
    if isinstance(loader, Iterator | Tensor):
        raise InputError(
            f"The loader is a {type(loader).__name__}, which cannot be read a second time. Give "
            "ExplanationLogger a batch as its images."
        )
    if isinstance(loader, DataLoader):
        options: dict[str, Any] = {"batch_size": count}
        if loader.batch_sampler is None:  # Each item is a whole batch.
            options = {"batch_size": None}
        elif is_indexed(loader):
            keys = _keys(loader)
            places = np.linspace(0, len(keys) - 1, min(count, len(keys))).round().astype(int)
            options = {"batch_sampler": [[keys[place] for place in places]]}
        loader = DataLoader(loader.dataset, collate_fn=loader.collate_fn, **options)
    with _seeded_generators(loader):
        batch = next(iter(loader), None)
    if batch is None:
        raise InputError("The loader is empty, so there are no images to explain.")
    if isinstance(batch, InputError):  # As this package's own datasets pass their errors on.
        raise batch
    return batch


def _keys(loader: DataLoader) -> Sequence[Any]:
    """Return the positions that a loader draws from. A sampler may choose a part of the dataset."""
    dataset: Any = loader.dataset
    outer = getattr(loader.batch_sampler, "sampler", None)
    # Under DDP, Lightning puts a user's sampler inside one of its own.
    sampler = getattr(getattr(outer, "dataset", None), "_sampler", outer)
    if isinstance(sampler, DistributedSampler):
        return range(len(dataset))
    source: Any = copy.deepcopy(
        loader.batch_sampler if sampler is None else sampler, {id(dataset): dataset}
    )
    with _seeded_generators(source):
        drawn = itertools.chain.from_iterable(source) if sampler is None else source
        return sorted(set(itertools.islice(drawn, len(dataset))))


def held_by(root: object) -> Iterator[Any]:
    """Yield an object and all that it holds, such as a dataset's transforms, the nearest first."""
    queue, seen = deque([(root, 0)]), {id(root)}
    while queue:
        value, depth = queue.popleft()
        yield value
        if depth == _DEPTH or isinstance(value, _OPAQUE):
            continue
        inner: Any = getattr(value, "__dict__", {}).values()
        if isinstance(value, dict | list | tuple):
            inner = value.values() if isinstance(value, dict) else value
            inner = inner if len(inner) <= _LONGEST else ()
        for one in inner:
            if id(one) not in seen and not isinstance(one, type(copy)):
                seen.add(id(one))
                queue.append((one, depth + 1))


@contextmanager
def _seeded_generators(source: object) -> Iterator[None]:
    """Seed the random generators that it holds, as albumentations does, and put them back after."""
    with ExitStack() as stack:
        for one in list(held_by(source)):
            if isinstance(one, torch.Generator):
                stack.callback(one.set_state, one.get_state())
                one.manual_seed(0)
            elif isinstance(one, np.random.Generator):
                bits = one.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(0).state
            elif isinstance(one, np.random.RandomState):
                stack.callback(one.set_state, one.get_state(legacy=False))
                one.seed(0)
            elif type(one) is random.Random:
                stack.callback(one.setstate, one.getstate())
                one.seed(0)
        yield


def find_parts(batch: Any) -> Parts:
    """Return the parts of a tensor, a tuple, a list or a dict, by their names or their shapes.

    Example:
        >>> batch = {"name": ["a", "b"], "y": torch.tensor([0, 1]), "img": torch.rand(2, 3, 8, 8)}
        >>> find_parts(batch).labels
        tensor([0, 1])
    """
    batch = batch._asdict() if hasattr(batch, "_asdict") else batch
    if not isinstance(batch, Mapping | list | tuple | Tensor):
        raise InputError(
            f"A batch is a {type(batch).__name__}, which has no known parts. {_UNPACK}"
        )
    if isinstance(batch, Mapping):
        named = {str(key).lower(): v for key, v in batch.items() if isinstance(v, Tensor)}
        images, labels, masks = (
            next((named[key] for key in keys if key in named), None)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS, _MASK_KEYS)
        )
        stacks = [one for one in named.values() if one.ndim == 4 and one is not masks]
        images = stacks[0] if images is None and len(stacks) == 1 else images
        found = f"the keys {', '.join(map(str, batch))}"
    else:
        items = [batch] if isinstance(batch, Tensor) else batch
        tensors = [one for one in items if isinstance(one, Tensor)]
        images = next((one for one in tensors if one.ndim == 4), None)
        labels = next((one for one in tensors if one.ndim in (1, 2)), None)
        others = (one for one in tensors if one is not images and one.ndim > 2)
        # A second view of the image is no mask.
        masks = next((one for one in others if len(one.unique()) <= 2), None)
        found = ", ".join(str(tuple(getattr(x, "shape", ())) or type(x).__name__) for x in items)
    if images is None:
        raise InputError(
            f"Cannot tell which part of a batch is its images. It has {found}. {_UNPACK}"
        )
    return Parts(images, labels, masks)


def checked_parts(parts: Any) -> Parts:
    """Return the parts that a user's function gave, if they are the tensors of one batch."""
    parts = [parts] if isinstance(parts, Tensor) else parts
    if not (
        isinstance(parts, list | tuple)
        and 1 <= len(parts) <= 3
        and isinstance(parts[0], Tensor)
        and all(one is None or isinstance(one, Tensor) for one in parts)
    ):
        raise InputError(
            f"unpack returned a {type(parts).__name__} that is not a batch's tensors. {_UNPACK}"
        )
    if any(one is not None and one.shape[:1] != parts[0].shape[:1] for one in parts):
        shapes = ", ".join(str(tuple(one.shape)) for one in parts if one is not None)
        raise InputError(f"The parts of a batch differ in length: {shapes}. {_UNPACK}")
    return Parts(*parts)


def task_of(labels: Tensor) -> Task:
    """Return the task that (B,) or (B, C) labels leave no doubt about.

    Example:
        >>> task_of(torch.tensor([[1, 1, 0], [0, 1, 0]])), task_of(torch.tensor([31.5, 62.0]))
        ('multilabel', 'regression')
    """
    rows = labels.reshape(len(labels), -1)
    binary = bool(((rows == 0) | (rows == 1)).all())
    if rows.shape[1] > 1:
        if binary and (rows.sum(1) != 1).any():
            return "multilabel"
    elif binary or not rows.is_floating_point():
        return "multiclass"
    elif (rows > 1).any():
        return "regression"
    first = ", ".join(f"{value:g}" for value in rows[0, :6].tolist())
    raise InputError(
        f"The labels have the shape {tuple(labels.shape)} and start with {first}, which fits more "
        "than one task. Give ExplanationLogger a task: 'multiclass', 'multilabel' or 'regression'."
    )
