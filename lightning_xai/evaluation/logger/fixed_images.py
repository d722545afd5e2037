"""What the callback explains in every epoch: a network's place, and its fixed images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from lightning_xai.core import Classifier, InputError, Task
from lightning_xai.core.tasks import TASK_WORDS
from lightning_xai.evaluation.logger.batches import (
    Parts,
    checked_parts,
    find_parts,
    first_loader,
    is_indexed,
    read_batch,
    task_of,
)
from lightning_xai.evaluation.logger.networks import (
    Location,
    Network,
    locate,
    require_floats_alike,
)
from lightning_xai.evaluation.logger.normalisation import (
    Normalisation,
    are_pixels,
    find_normalisation,
    given_normalisation,
)

_MOST_IMAGES = 256


@dataclass
class FixedImages:
    """The images of every epoch, on the host, and how the network takes them.

    Attributes:
        images: (B, channels, H, W) in [0, 1].
        labels: (B,) classes, or (B, C) floats for the other tasks.
        masks: (B, H, W) booleans.
        mean: Of each channel.
        std: Of each channel.
        task: ``None`` if nothing tells it.
        location: Of the network.
        repeatable: Whether another run would find the same images again.
        notes: What was taken for granted.
    """

    images: Tensor
    labels: Tensor | None
    masks: Tensor | None
    mean: list[float]
    std: list[float]
    task: Task | None
    location: Location
    repeatable: bool = True
    notes: list[str] = field(default_factory=list)

    def classifier(self, module: LightningModule, names: Sequence[str] | None) -> Classifier:
        """Return a copy of the module's network as it is now."""
        network, (height, width) = self.location.copy_from(module), self.images.shape[2:]
        if isinstance(network, Classifier) and not any(self.mean) and set(self.std) == {1}:
            network.class_names = tuple(names) if names else network.class_names
            network.stated_task = network.stated_task or self.task
            return network
        model = Classifier(network, self.mean, self.std, (height, width), names, task=self.task)
        return model.to(module.device)


@dataclass(frozen=True)
class Request:
    """The callback's settings that say what to explain. ``ExplanationLogger`` describes them."""

    images: Any
    model: Network | None
    unpack: Callable[[Any], Any] | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    task: Task | None

    def settle(self, trainer: Trainer, module: LightningModule) -> FixedImages:
        """Read the images, and find how the module's network gets them."""
        notes: list[str] = []
        start = Location.of(module, self.model)
        loader, step = _loader(trainer, module)
        count = self.images if isinstance(self.images, int) else 8
        batch, source = self._batch(loader, step, count, notes)
        if isinstance(batch, Tensor) and batch is self.images:
            step = None
        loaded = self._loaded_images(batch)
        with _evaluating(trainer, module):
            if step is not None:
                batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
                batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
            parts = self._parts(batch) if step else Parts(batch.to(module.device))
            step = step if step and is_overridden(step, module) else None
            location, inputs = locate(module, start, batch, parts.images, step)
        _check_inputs(inputs)
        if not inputs.is_floating_point():
            require_floats_alike(location.copy_from(module), inputs)
        inputs = inputs.cpu()
        if self.mean is not None and self.std is not None:
            found = given_normalisation(self.mean, self.std, inputs)
        else:
            found = find_normalisation(inputs, loaded, getattr(source, "dataset", None))
        notes += filter(None, [found.note])

        labels, task = None if parts.labels is None else parts.labels.cpu(), self.task
        stated = getattr(location.within(module), "stated_task", None)
        if task is None and (task := stated) is None and labels is not None:
            task = task_of(labels)
            if task != "multiclass":
                notes.append(f"the labels are taken to be {TASK_WORDS[task]}. If not, give task.")
        labels, masks = _labels(labels, task), _masks(parts.masks, inputs)
        pixels = found.pixels(inputs)
        if isinstance(self.images, Tensor):
            pixels, labels, masks = _own_pixels(self.images, found), None, None
        elif isinstance(self.images, int):
            pixels = pixels[:count]
            labels, masks = (None if one is None else one[:count] for one in (labels, masks))
        # Stated as multiclass, a network that ends in a sigmoid could not be told from its output.
        task = None if task == "multiclass" and self.task is None else task
        mean, std = found.mean.float().tolist(), found.std.float().tolist()
        repeatable = not isinstance(self.images, int) or is_indexed(source)
        return FixedImages(pixels, labels, masks, mean, std, task, location, repeatable, notes)

    def _batch(
        self, loader: Any, step: str | None, count: int, notes: list[str]
    ) -> tuple[Any, Any]:
        """Return a batch as a loader gives it, and the loader whose dataset made it."""
        given, training = self.images, step == "training_step"
        if isinstance(given, Dataset):
            collate = loader.collate_fn if isinstance(loader, DataLoader) else None
            given = DataLoader(given, collate_fn=collate)
        if isinstance(given, DataLoader):
            size = len(given.dataset) if is_indexed(given) else count  # type: ignore[arg-type]
            if size > _MOST_IMAGES:
                raise InputError(
                    f"images holds {size:,} images, and all are drawn in every epoch. Give at most "
                    f"{_MOST_IMAGES}, as torch.utils.data.Subset(dataset, indices) chooses them."
                )
            return read_batch(given, size), given
        if not isinstance(given, int | Tensor):
            return tree_map_only(Tensor, torch.clone, given), loader
        if training and not is_indexed(loader):
            if isinstance(given, Tensor):
                return given, None
            raise InputError(
                "There is no validation loader, and reading from this training loader could change "
                "what is trained on. Give ExplanationLogger a batch as its images."
            )
        if training and isinstance(given, int):
            notes.append("there is no validation loader, so its images are training images.")
        return read_batch(loader, count), loader

    def _parts(self, batch: Any) -> Parts:
        return checked_parts(find_parts(batch) if self.unpack is None else self.unpack(batch))

    def _loaded_images(self, batch: Any) -> Tensor | None:
        """Return the images before the hooks, which may give the batch another form."""
        try:
            return self._parts(batch).images.detach().cpu().clone()
        except (InputError, AttributeError, LookupError, TypeError, ValueError):
            return None


def _loader(trainer: Trainer, module: LightningModule) -> tuple[Any, str | None]:
    """Return the first loader of evaluation images, or else of training, and the step it feeds."""
    if trainer.state.fn == TrainerFn.TESTING:
        return first_loader(trainer.test_dataloaders), "test_step"
    loaders = trainer.val_dataloaders
    # Without a sanity check, Lightning asks for the loader only when it first validates.
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if loaders is None and source.is_defined():
        loaders = source.dataloader()
    if loaders is None or (isinstance(loaders, list) and not loaders):
        return first_loader(trainer.train_dataloader), "training_step"
    own = is_overridden("validation_step", module)
    return first_loader(loaders), "validation_step" if own else "test_step"


@contextmanager
def _evaluating(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Have hooks that augment only in training see a validation."""
    stage, modes = trainer.state.stage, [(part, part.training) for part in module.modules()]
    try:
        if trainer.training:
            trainer.state.stage = RunningStage.VALIDATING
        for part, _ in modes:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        trainer.state.stage = stage
        for part, mode in modes:
            part.training = mode


def _check_inputs(inputs: Tensor) -> None:
    if inputs.ndim != 4 or inputs.shape[3] <= 4 < inputs.shape[1]:
        raise InputError(
            f"The network's inputs have the shape {tuple(inputs.shape)}, and maps need "
            "(B, channels, H, W). Give as model the part of the module that takes those."
        )
    if not inputs.isfinite().all():
        raise InputError("The images hold values that are not finite. Give other images.")


def _labels(labels: Tensor | None, task: Task | None) -> Tensor | None:
    if labels is None:
        return None
    rows = labels.reshape(len(labels), -1)
    if task != "multiclass":
        return rows.float()
    return rows[:, 0].round().long() if rows.shape[1] == 1 else rows.float().argmax(1)


def _masks(masks: Tensor | None, inputs: Tensor) -> Tensor | None:
    """Return one (B, H, W) region for each image, if the masks are pictures."""
    if masks is None or masks.ndim not in (3, 4):
        return None
    layers = (masks.cpu() != 0).reshape(len(masks), -1, *masks.shape[-2:]).any(1, keepdim=True)
    return F.interpolate(layers.float(), inputs.shape[2:], mode="nearest-exact")[:, 0].bool()


def _own_pixels(images: Tensor, found: Normalisation) -> Tensor:
    """Return the pixels of a user's tensor, which holds pixels or the network's inputs."""
    images = images.detach().cpu()
    if images.shape[1] != len(found.mean):
        raise InputError(
            f"images has the shape {tuple(images.shape)}, and the network takes {len(found.mean)} "
            "channels. Give (B, channels, H, W)."
        )
    if are_pixels(images):
        return images / 255 if images.dtype == torch.uint8 else images.float().clone()
    if not are_pixels(pixels := found.pixels(images)):
        raise InputError(
            f"images ranges from {images.min():.3g} to {images.max():.3g}, which is neither pixels "
            f"in [0, 1] nor those normalised with {found}. Give pixels, or give mean and std."
        )
    return pixels
