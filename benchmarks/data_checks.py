"""How well an audit finds wrong labels, and how often it reports a giveaway in clean data.

Run: python -m benchmarks.data_checks DATA, where DATA holds imagenette2 and oxford-iiit-pet.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import lightning_xai as lx
from lightning_xai.auditing.file_properties import measure_images
from lightning_xai.auditing.giveaways import find_giveaways
from lightning_xai.auditing.mistakes import find_mistakes
from lightning_xai.auditing.predictions import predict
from lightning_xai.data import Folder, ImageDataModule, Pets
from lightning_xai.evaluation.pairing import load_pair

FLIPS, DRAWS = 20, 200


def wrong_labels(folder: Path) -> None:
    """Flip 5% of the labels, and print the precision and the recall of "may be wrong"."""
    model, data = load_pair(lx.load_classifier("resnet18.a1_in1k", image_size=160), folder)
    clean, images = predict(model, data)
    count, own = len(clean), np.array([outputs[0] for outputs in clean.outputs])
    with torch.no_grad():
        parts = np.array_split(np.arange(count), 20)
        every = torch.cat([model.eval()(images.read(rows)[0]) for rows in parts]).double()
    for logits, outputs in ((every, own), (every[:, own], np.arange(len(own)))):
        probabilities, found, right = logits.softmax(1), 0, 0
        values, top = probabilities.topk(5)
        for seed in range(FLIPS):
            random, labels = np.random.default_rng(seed), clean.labels.copy()
            rows = random.choice(count, count // 20, replace=False)
            labels[rows] = (labels[rows] + random.integers(1, len(own), len(rows))) % len(own)
            flipped = replace(
                clean,
                labels=labels,
                outputs=[(output,) for output in outputs.tolist()],
                top=top.numpy(),
                top_probabilities=values.numpy(),
                label_outputs=outputs[labels],
                label_probabilities=probabilities.numpy()[np.arange(count), outputs[labels]],
            )
            doubts = {one.row for one in find_mistakes(flipped).mistakes if one.may_be_mislabelled}
            found, right = found + len(doubts), right + len(doubts.intersection(rows.tolist()))
        print(
            f"{logits.shape[1]} outputs, {count} images: precision {right / found:.2f}, "
            f"recall {right / (FLIPS * (count // 20)):.2f}"
        )


def giveaways(name: str, data: ImageDataModule) -> None:
    """Print what clean data gives away, with its true labels and with shuffled ones."""
    layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, data.num_classes)
    model = lx.Classifier(torch.nn.Sequential(*layers), image_size=(32, 32))
    model, data = load_pair(model, data)
    predictions, images = predict(model, data)
    measures = measure_images(images, data.catalogue(), predictions.catalogue_rows)
    random, every = np.random.default_rng(0), np.arange(len(predictions))

    def found(rows: np.ndarray, labelled_as: np.ndarray, seed: int) -> list[str]:
        own = [replace(one, values=one.values[rows]) for one in measures]
        members, groups = images.members[labelled_as], images.groups[rows]
        results = find_giveaways(own, members, groups, predictions.names, seed)[0]
        return [one.sentence for one in results if one.found]

    print(f"{name}, {len(every):,} images: {found(every, every, 0) or 'no giveaway'}")
    alarms = np.zeros(3, int)
    for seed in range(DRAWS):
        rows = every[images.members[:, random.choice(data.num_classes, 4, replace=False)].any(1)]
        trials = (every, random.permutation(every)), (rows, random.permutation(rows)), (rows, rows)
        alarms += [bool(found(*trial, seed)) for trial in trials]
    print(
        f"  Of {DRAWS} draws, a giveaway in {alarms[0]} with shuffled labels; among four classes, "
        f"in {alarms[1]} with shuffled labels and {alarms[2]} with the true ones."
    )


def main() -> None:
    """Measure both."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    root = parser.parse_args().data.resolve()
    validation = root / "imagenette2" / "val"
    with TemporaryDirectory() as few:
        for folder in sorted(validation.iterdir()):
            (Path(few) / folder.name).mkdir()
            for file in sorted(folder.iterdir())[:60]:
                (Path(few) / folder.name / file.name).symlink_to(file)
        wrong_labels(Path(few))
    giveaways("Imagenette", Folder(root=str(validation)))
    giveaways("Pets", Pets(root=str(root)))


if __name__ == "__main__":
    main()
