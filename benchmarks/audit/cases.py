"""One model of the benchmark: its data, its training, its folder of images and its truth."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from PIL import Image

import lightning_xai as lx
from lightning_xai.core import Classifier
from lightning_xai.data import ImageDataModule, Imagenette, Mark, Pets, Planted, Sample
from lightning_xai.data.datasets.planted.marks import with_jpeg
from lightning_xai.data.splits import Split, balanced_order
from lightning_xai.methods import Classification

Network = Literal["resnet", "vit"]
Dataset = Literal["pets", "imagenette"]

ARCHITECTURES = {
    "resnet": "resnet18.a1_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
#: Imagenette's classes are easy, and at a lower rate the ResNet ignores a mark on them.
RATES = {"resnet": {"pets": 1e-3, "imagenette": 4e-3}, "vit": {"pets": 2e-4, "imagenette": 2e-4}}
SIZES = {"pets": 160, "imagenette": 112}
EPOCHS, PER_CLASS, QUALITY = 2, 100, 90


@dataclass(frozen=True)
class Case:
    """A model to train and audit.

    Attributes:
        name: Of its folder.
        network: Which is fine-tuned.
        dataset: From which its classes are taken.
        classes: Their names. The first bears the mark.
        cue: The kind of mark, in a word or two, or ``clean``.
        mark: What is planted.
        seed: Of the choice of images, of the marks and of the training.
        masks: Whether the audit is given masks.
    """

    name: str
    network: Network
    dataset: Dataset
    classes: tuple[str, ...]
    cue: str
    mark: Mark | None
    seed: int
    masks: bool = False

    def data(self, root: Path, **options: Any) -> Planted:
        """Return its images, with the mark."""
        whole = (Pets if self.dataset == "pets" else Imagenette)(root=str(root))
        options = {"batch_size": 16, "crop_scale": 0.8, "flip": False} | options
        source = SomeClasses(whole, self, image_size=SIZES[self.dataset], **options)
        marks = [replace(self.mark, classes=[0])] if self.mark else []
        return Planted(source, marks, seed=self.seed)


class SomeClasses(ImageDataModule):
    """A case's classes of a dataset, with at most ``PER_CLASS`` images of each in a split."""

    def __init__(self, whole: ImageDataModule, case: Case, **options: Any) -> None:
        super().__init__(val_fraction=0.02, **options)
        self.whole, self.case = whole, case

    @property
    def class_names(self) -> list[str]:
        """The case's."""
        return list(self.case.classes)

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List a random choice of each class's images."""
        labels = [self.whole.class_names.index(name) for name in self.class_names]
        splits = {}
        for split, listed in self.whole.list_samples().items():
            own = [replace(s, label=labels.index(s.label)) for s in listed if s.label in labels]
            order = balanced_order(own, self.case.seed)[: PER_CLASS * len(labels)]
            splits[split] = [own[at] for at in sorted(order)]
        return splits


def fit(module: Classification, data: Planted, epochs: int, checkpoint: Path) -> None:
    """Train a model, and store its last weights."""
    trainer = Trainer(
        devices=1,
        max_epochs=epochs,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint(partial := checkpoint.with_suffix(".partial"), weights_only=True)
    partial.replace(checkpoint)


def new_module(case: Case, **options: Any) -> Classification:
    """Seed everything, and return a case's network."""
    seed_everything(case.seed, verbose=False)
    return Classification(
        ARCHITECTURES[case.network],
        num_classes=len(case.classes),
        class_names=list(case.classes),
        image_size=SIZES[case.dataset],
        schedule="cosine",
        **{"lr": RATES[case.network][case.dataset]} | options,
    )


def prepare(case: Case, root: Path, folder: Path) -> dict[str, Any]:
    """Write whichever of model.ckpt, images/ and truth.json a case's folder lacks."""
    checkpoint, stored = folder / "model.ckpt", folder / "truth.json"
    if not stored.is_file():
        folder.mkdir(parents=True, exist_ok=True)
        data = case.data(root)
        if not checkpoint.is_file():
            fit(new_module(case, pretrained=True), data, EPOCHS, checkpoint)
        truth = {"class": case.classes[0], "cue": case.cue, "look": case.mark and case.mark.look}
        truth |= measure(lx.load_classifier(checkpoint), data)
        write_json(stored, truth | {"boxes": export(data, folder, case.masks)})
    return json.loads(stored.read_text())


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Write a file whole, or not at all."""
    (partial := path.with_suffix(".partial")).write_text(json.dumps(values))
    partial.replace(path)


def export(data: Planted, folder: Path, with_masks: bool) -> dict[str, list[float]]:
    """Write the held-out images as a user would have them, and return the marks' boxes by id.

    The objects' masks go in images/masks if the audit is to have them, and else in masks.
    """
    images, boxes = folder / "images", {}
    masks = (images if with_masks else folder) / "masks"
    shutil.rmtree(images, ignore_errors=True)
    for position, sample in enumerate(data.dataset("test").samples):
        picture = data.picture("test", position)
        name = Path(data.class_names[sample.label], f"{Path(sample.id).stem}.jpg")
        (images / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.image).save(images / name, quality=QUALITY)
        if with_masks or any(mark.look == "background" for mark in data.marks):
            (masks / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture.foreground).save(masks / name.with_suffix(".png"))
        if picture.marks:
            boxes[name.as_posix()] = list(picture.marks[0].box)
    return boxes


def measure(model: Classifier, data: Planted) -> dict[str, float | None]:
    """Return the accuracy on held-out images without the mark, and the mark's switch rate."""
    labels = np.array([sample.label for sample in data.dataset("test").samples])
    without = _predictions(model, data.intervened(withhold=range(len(data.marks))), labels >= 0)
    switch_rate = None
    if data.marks:
        can_switch = (labels != 0) & (without != 0)
        switch_rate = float(np.mean(_predictions(model, data.intervened([0]), can_switch) == 0))
    return {"accuracy": float(np.mean(without == labels)), "switch_rate": switch_rate}


def _predictions(model: Classifier, data: Planted, chosen: np.ndarray) -> np.ndarray:
    """Classify some held-out images as their JPEG files would be."""
    transform, positions, predictions = data.dataset("test").transform, np.flatnonzero(chosen), []
    for start in range(0, len(positions), 16):
        pictures = (data.picture("test", at).image for at in positions[start : start + 16])
        pixels = np.stack([transform(with_jpeg(one, QUALITY), None)[0] for one in pictures])
        with torch.no_grad():
            predictions += (
                model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).argmax(1).tolist()
            )
    return np.array(predictions)
