"""A callback that explains the same images after each epoch of anyone's LightningModule."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import Attribution, Classifier, Explainer, InputError, ModelRunner, Task
from lightning_xai.core.checks import check_classes
from lightning_xai.core.errors import check_choice, check_int, require_valid
from lightning_xai.core.explainer import class_count
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.seeding import hash_tensors
from lightning_xai.core.tasks import TASKS
from lightning_xai.evaluation.logger.fixed_images import FixedImages, Request
from lightning_xai.evaluation.logger.writing import (
    default_folder,
    draw_sheet,
    log_sheet,
    write_files,
)
from lightning_xai.evaluation.pairing import check_model
from lightning_xai.evaluation.registry import build_explainers, build_metrics, default_name
from lightning_xai.evaluation.scoring import for_images, score
from lightning_xai.evaluation.targets import EvalBatch
from lightning_xai.metrics.calling import arguments
from lightning_xai.metrics.maps import finite_or_zero
from lightning_xai.models.loading.class_names import read_class_names

_SHARDING = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)
_STORED = ("images", "labels", "masks", "mean", "std")
_TRIAL_IMAGES = 2


class ExplanationLogger(Callback):
    """Logs the maps of a few fixed images, and their scores, after each epoch of training.

    It fits any LightningModule that classifies images, with any loader. It explains a copy of the
    network under a random state of its own, so training is exactly as it would be without it.
    ``validate`` and ``test`` log once. Settings that do not fit are refused before the first epoch.

    The picture goes to W&B and TensorBoard under ``name``. With neither, it goes to a folder of
    that name beside the logs. Each score goes to every logger as ``name/METHOD/METRIC``.

    Args:
        methods: One method, a list, or a dict that names them, as ``explain`` takes them. By
            default, a good method for the network.
        metrics: Texts or objects, as ``evaluate`` takes them. By default there are none.
        images: How many to take from the validation loader, spread evenly over its dataset. Or your
            own: a Dataset or a batch like the loader's, or a (B, channels, H, W) tensor of pixels
            in [0, 1] or of normalised inputs.
        targets: ``"predicted"``, ``"label"``, or one class by its index or its name.
        model: What maps images to logits, if ``forward`` does not: the name of an attribute or a
            method, or a function of the module and the images.
        unpack: A function from a batch to (images, labels) or (images, labels, masks). Tuples,
            lists, and dicts with the usual keys need none.
        mean: What was subtracted from pixels in [0, 1] to make the network's inputs. By default it
            is found, and a guess is announced.
        std: What they were then divided by.
        task: ``"multiclass"``, ``"multilabel"`` or ``"regression"``. By default the labels decide.
        class_names: A name for each output, or a file of them.
        every_n_epochs: How often to log.
        name: Of the picture, the folder and the scores. Two of these callbacks need two names.
        folder: Where to write the pictures and ``scores.csv``, whatever the loggers are.
        batch_size: The most images in one pass, altered copies included. By default, what suits the
            device.

    Attributes:
        maps: The latest maps, by method. Under DDP only the first process has them.
        scores: The latest means, by method and metric.

    Example:
        >>> callback = ExplanationLogger(["gradcam", "ig"], metrics="deletion", images=4)
        >>> trainer = Trainer(callbacks=[callback], logger=False)
    """

    def __init__(
        self,
        methods: str | Explainer | Sequence[Any] | Mapping[str, Any] | None = None,
        metrics: str | Metric | Sequence[Any] | Mapping[str, Any] | None = None,
        images: Any = 8,
        *,
        targets: int | str = "predicted",
        model: str | Callable[[Any, Tensor], Any] | None = None,
        unpack: Callable[[Any], Any] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        task: Task | None = None,
        class_names: Sequence[str] | str | Path | None = None,
        every_n_epochs: int = 1,
        name: str = "explanations",
        folder: str | Path | None = None,
        batch_size: int | None = None,
    ) -> None:
        check_int("every_n_epochs", every_n_epochs)
        check_choice("task", task, (*TASKS, None))
        if batch_size is not None:
            check_int("batch_size", batch_size)
        _check_images(images)
        is_function = callable(model) and not isinstance(model, torch.nn.Module)
        shown = type(model).__name__ if isinstance(model, torch.nn.Module) else model
        require_valid(
            (
                "model",
                shown,
                isinstance(model, str | None) or is_function,
                "an attribute's name, or a function of the module and the images",
            ),
            ("targets", targets, type(targets) in (int, str), "'predicted', 'label' or one class"),
            ("unpack", unpack, unpack is None or callable(unpack), "a function of a batch"),
            ("name", name, isinstance(name, str) and bool(name), "a word"),
            ("mean", mean, (mean is None) == (std is None), "both mean and std, or neither"),
        )
        self.request = Request(
            images, model, unpack, _numbers("mean", mean), _numbers("std", std), task
        )
        self.targets, self.every_n_epochs, self.name = targets, every_n_epochs, name
        self.class_names = None if class_names is None else read_class_names(class_names)
        self.folder = None if folder is None else Path(folder).expanduser()
        self.batch_size = batch_size
        self.explainers = {} if methods is None else build_explainers(methods, seed=0)
        self._given_metrics = metrics or []
        # Built again once the size of the images is known.
        self.metrics = build_metrics(self._given_metrics, seed=0, image_size=224)
        self.maps: dict[str, Attribution] = {}
        self.scores: dict[tuple[str, str], float] = {}
        self._fixed: FixedImages | None = None
        self._resumed: dict[str, Any] = {}
        self._folder: Path | None = None

    @property
    def images(self) -> Tensor | None:
        """The (B, channels, H, W) images in [0, 1], once they are chosen."""
        return None if self._fixed is None else self._fixed.images

    @property
    def state_key(self) -> str:
        """Tells two of these callbacks apart in a checkpoint."""
        return self._generate_state_key(name=self.name)

    def state_dict(self) -> dict[str, Any]:
        """Return a hash of the images, or the images themselves if they came from a stream."""
        if (fixed := self._fixed) is None:
            return {}
        if fixed.repeatable:
            return {"hash": hash_tensors(fixed.images).hex()}
        return {name: getattr(fixed, name) for name in _STORED}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the state until the images are chosen."""
        self._resumed = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse weights that no one process has. A new fit chooses its images anew."""
        if isinstance(trainer.strategy, _SHARDING):
            raise InputError(
                f"{type(trainer.strategy).__name__} divides the weights among processes, and "
                "ExplanationLogger needs them all in one. Use DDP, or explain a checkpoint."
            )
        if stage == TrainerFn.FITTING:
            self._fixed, self._resumed = None, {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Choose the images, and try every method and metric on two of them."""
        self._prepare(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Prepare, outside ``fit``."""
        if trainer.state.fn != TrainerFn.FITTING:
            self._prepare(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log, if it is time."""
        if (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._log(trainer, pl_module, "fit")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log, outside ``fit``, under ``<name>_validate`` or ``<name>_test``."""
        if (fn := trainer.state.fn) is not None and fn != TrainerFn.FITTING:
            self._log(trainer, pl_module, fn.value)

    on_validation_start = on_test_start
    on_validation_epoch_end = on_test_epoch_end

    def _prepare(self, trainer: Trainer, module: LightningModule) -> None:
        """Every process prepares, so that all of them refuse the same settings."""
        if self._fixed is None:
            with _isolated():
                fixed = self._as_before(self.request.settle(trainer, module))
                self._try(fixed, fixed.classifier(module, self.class_names))
            self._fixed = fixed
            for note in fixed.notes:
                _say(trainer, note)
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            earlier, self._folder = self._folder, self.folder or default_folder(trainer, self.name)
            if self._folder is not None:
                _make(self._folder)
            if self.folder is None and self._folder not in (None, earlier):
                _say(trainer, f"no logger shows pictures, so they go to {self._folder}.")

    def _as_before(self, fixed: FixedImages) -> FixedImages:
        """Return the images of the run that is resumed."""
        if not fixed.repeatable and self._resumed.keys() >= set(_STORED):
            values = {name: self._resumed[name] for name in _STORED}
            held: Any = {k: v.cpu().clone() for k, v in values.items() if isinstance(v, Tensor)}
            return replace(fixed, **values | held)
        if self._resumed.get("hash") not in (None, hash_tensors(fixed.images).hex()):
            fixed.notes.append("its images are not the ones that it showed before the checkpoint.")
        return fixed

    def _try(self, fixed: FixedImages, model: Classifier) -> None:
        side = math.gcd(*fixed.images.shape[2:])
        self.metrics = for_images(build_metrics(self._given_metrics, 0, side), side)
        held = {"masks": fixed.masks, "labels": fixed.labels}
        for title, metric in self.metrics.items():
            for name, needed in arguments(metric).items():
                if needed and name in held and held[name] is None:
                    raise InputError(
                        f"{title} needs {name}, which these images lack. Leave it out, or give "
                        "unpack, a function from a batch to (images, labels, masks)."
                    )
        with ModelRunner(model, self.batch_size), frozen_eval(model) as ready:
            count = class_count(ready, fixed.images)
            _check_labels(fixed, count)
            if not self.explainers:
                self.explainers = build_explainers(default_name(model, fixed.images.shape[2:]), 0)
            check_model(model, self.explainers, self.metrics, several_targets=False)
        self._explain(model, fixed, slice(_TRIAL_IMAGES))

    def _targets(
        self, model: Classifier, fixed: FixedImages, outputs: Tensor, rows: slice
    ) -> Tensor:
        if self.targets == "predicted":
            return outputs.argmax(1, keepdim=True)
        if self.targets == "label":
            if (labels := _classes(fixed)) is None:
                raise InputError(
                    "targets is 'label', and these images have no single class. Give 'predicted', "
                    "or one output by its index or its name."
                )
            return labels[rows, None].to(outputs.device)
        index = model.class_index(self.targets) if isinstance(self.targets, str) else self.targets
        check_classes("Target", torch.tensor(index), outputs.shape[1])
        return torch.full((len(outputs), 1), index, device=outputs.device)

    def _explain(
        self, model: Classifier, fixed: FixedImages, rows: slice = slice(None)
    ) -> tuple[dict[str, Attribution], dict[tuple[str, str], float], Image.Image]:
        """Return the maps, the mean scores and the picture."""
        maps, scores = {}, {}
        with ModelRunner(model, self.batch_size) as runner, frozen_eval(model) as ready:
            images = fixed.images[rows].to(ready.device, ready.dtype)
            with torch.no_grad():
                logits = torch.cat(runner.in_batches(lambda part: ready(images[part]), images))
            targets = self._targets(ready, fixed, logits, rows)
            labels, masks = (
                None if one is None else one[rows].to(ready.device)
                for one in (fixed.labels, fixed.masks)
            )
            regions = None if masks is None else masks[:, None]
            places = list(range(len(images)))
            batch = EvalBatch(
                indices=places,
                ids=[*map(str, places)],
                images=images,
                labels=labels,
                targets=targets,
                masks=regions,
            )
            for name, explainer in self.explainers.items():
                found = explainer(ready, images, targets)
                maps[name], finite = found.to("cpu"), found.values.isfinite().all((2, 3)).cpu()
                found = replace(found, values=finite_or_zero(found.values))
                for title, metric in self.metrics.items():
                    values = score(metric.to(ready.device), ready, explainer, batch, found).values
                    scores[name, title] = float(values.detach().cpu()[finite].float().nanmean())
            outputs = ready.predictions(logits).gather(1, targets)
        truth = [None] * len(images) if fixed.labels is None else fixed.labels[rows]
        pairs = zip(targets[:, 0].tolist(), outputs[:, 0].tolist(), truth, strict=True)
        captions = [_caption(model, *pair) for pair in pairs]
        shown = None if masks is None else masks.cpu()
        return maps, scores, draw_sheet(fixed.images[rows], shown, captions, maps, self.explainers)

    def _log(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        key = self.name if stage == "fit" else f"{self.name}_{stage}"
        scores: dict[tuple[str, str], float] = {}
        self.maps = {}
        if trainer.is_global_zero and self._fixed is not None:
            with _isolated():
                try:
                    model = self._fixed.classifier(module, self.class_names)
                    self.maps, scores, sheet = self._explain(model, self._fixed)
                except InputError as error:
                    # The settings passed their trial, so the weights are at fault, and may recover.
                    _say(trainer, f"nothing is logged for epoch {trainer.current_epoch}. {error}")
                else:
                    log_sheet(trainer, key, sheet)
                    if self._folder is not None:
                        write_files(self._folder, trainer, stage, sheet, scores)
        self.scores = trainer.strategy.broadcast(scores)
        for (method, metric), value in self.scores.items():
            module.log(f"{key}/{method}/{metric}", value, sync_dist=True, batch_size=1)


@contextmanager
def _isolated() -> Iterator[None]:
    """Leave inference mode, and give the block a fixed random state that nothing else sees."""
    with torch.inference_mode(False), isolate_rng(torch.cuda.is_initialized()):
        random.seed(0)
        np.random.seed(0)
        # Unlike torch.manual_seed, this leaves alone the accelerators whose state is not kept.
        torch.default_generator.manual_seed(0)
        yield


def _say(trainer: Trainer, note: str) -> None:
    if trainer.is_global_zero:
        logging.getLogger(__name__).warning("ExplanationLogger: %s", note)


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {folder}: {error.strerror}. Give ExplanationLogger another."
        ) from None


def _classes(fixed: FixedImages) -> Tensor | None:
    return fixed.labels if fixed.labels is not None and fixed.labels.ndim == 1 else None


def _check_labels(fixed: FixedImages, outputs: int) -> None:
    """Refuse a network whose outputs are not the labels', such as an encoder's features."""
    if (labels := fixed.labels) is None:
        return
    if labels.ndim == 1 and labels.max() >= outputs:
        raise InputError(
            f"A label is {labels.max()}, and the network has {outputs} classes. For a regression, "
            "give task='regression'. If forward does not return the logits, give model."
        )
    if labels.ndim == 2 and labels.shape[1] != outputs:
        raise InputError(
            f"The labels have {labels.shape[1]} columns, and the network has {outputs} outputs. "
            "Check the task. If forward does not return the logits, give model."
        )


def _caption(model: Classifier, target: int, output: float, label: Tensor | None) -> list[str]:
    """Return the lines above an image: the explained output, its value, and the truth."""
    name = model.class_name(target)
    if model.class_names is None:
        name = f"{'class' if model.task == 'multiclass' else 'output'} {name}"
    value = f"{output:,.6g}" if model.task == "regression" else f"{output:.0%}"
    if label is None:
        return [name, value]
    if label.ndim == 0:
        truth = model.class_name(int(label)) if label >= 0 else "none"
        return [name, f"{value}, label: {'same' if label == target else truth}"]
    return [name, f"{value}, label: {float(label[target]):,.6g}"]


def _numbers(name: str, values: Any) -> list[float] | None:
    try:
        numbers = None if values is None else np.asarray(values, float).ravel().tolist()
    except (TypeError, ValueError):
        numbers = []
    valid = numbers is None or (bool(numbers) and all(map(math.isfinite, numbers)))
    require_valid((name, values, valid, "a number for each channel"))
    return numbers


def _check_images(images: Any) -> None:
    if isinstance(images, int | float):
        check_int("images", images)
        return
    texts = [images] if not isinstance(images, list | tuple) else images
    if images is None or all(isinstance(x, str | Path | Image.Image | np.ndarray) for x in texts):
        raise InputError(
            f"Got a {type(images).__name__} as images, which your transforms have not prepared. "
            "Give a number, a tensor, a batch, or a Dataset such as Subset(dataset, indices)."
        )
    if isinstance(images, Tensor) and (images.ndim != 4 or not len(images)):
        raise InputError(f"images has the shape {tuple(images.shape)}. Give (B, channels, H, W).")
