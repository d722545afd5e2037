"""Run folders in the documented formats, with scores that the test chooses."""

import json

import numpy as np
import pandas as pd

from lightning_xai.results import Run

CLASSES = {"deletion": "Deletion", "inside": "RegionAttribution", "seconds": "Seconds"}
HIGHER_IS_BETTER = {"deletion": False, "seconds": False, "neutral": None}
CHANCE = 0.25
EVEN = np.full((16, 16), 1 / 256)
OBJECT = np.pad(np.ones((8, 8)), 4)


def noisy(mean, images=32, seed=0, sd=0.05):
    return mean + sd * np.random.default_rng(seed).standard_normal(images)


def evaluated(
    folder,
    scores,
    *,
    seed=0,
    weights="w0",
    classifier="net",
    recipe="r0",
    digest="d0",
    targets="predicted",
    hardware="cpu",
    settings=None,
    owners=None,
    labels=("cat", "dog"),
    mean_maps=None,
    mean_mask=OBJECT,
    defects=(),
    curves=False,
    examples=0,
    wrong=None,
    caveats=None,
    assumptions=(),
    data=None,
    described=None,
    **recorded,
):
    """Write a run of evaluate. scores[explainer][metric] has a value for each target, and
    owners says which image each target belongs to. wrong is the confidence of each mistake, by
    the image's number. described is added to each metric's entry."""
    settings, metrics = settings or {}, list(next(iter(scores.values())))
    size = len(next(iter(scores.values()))[metrics[0]])
    owners = np.arange(size) if owners is None else np.asarray(owners)
    ids = [f"test/{owner:05d}" for owner in owners]
    target = pd.Series(ids).groupby(ids).cumcount().tolist()
    images = sorted(set(ids))

    def spec(name, **facts):
        own = settings.get(name, {})
        plain = {key: value for key, value in own.items() if key != "seed"}
        return {
            "class": CLASSES.get(name, name),
            "settings": own,
            "recipe": f"{name}{plain}",
            **facts,
        }

    run = Run(folder)
    run.write_config({"seed_everything": seed, "data": {"class_path": "Toy"}, "trainer": {}})
    protocol = {
        "format_version": 1,
        **recorded,
        "seed": seed,
        "targets": targets,
        "classifier": {"name": classifier, "weights": weights, "recipe": recipe}
        | ({"assumptions": assumptions} if assumptions else {}),
        "data": {
            "name": "Toy",
            "split": "test",
            "images": len(images),
            "image_size": 16,
            "digest": digest,
            **(data or {}),
        },
        "explainers": {
            name: spec(
                name, control=name in ("random", "centre"), signed=False, class_specific=True
            )
            | ({} if caveats is None else {"caveat": caveats.get(name)})
            for name in scores
        },
        "metrics": {
            name: spec(name, higher_is_better=HIGHER_IS_BETTER.get(name, True), **(described or {}))
            for name in metrics
        },
    }
    (folder / "protocol.json").write_text(json.dumps(protocol))
    pd.concat(
        pd.DataFrame(
            {"id": ids, "explainer": name, "target": target, "metric": metric, "value": values}
        )
        for name, own in scores.items()
        for metric, values in own.items()
    ).to_parquet(folder / "scores.parquet", index=False)
    names = [labels[at % len(labels)] for at in range(size)]
    run.write_table(
        "targets.parquet",
        {
            "id": ids,
            "target": target,
            "target_name": names,
            "label_name": names,
            "probability": 0.9,
            "chance": CHANCE if mean_mask.any() else np.nan,
        },
    )
    pd.DataFrame(
        [(ids[at], name, target[at], defect) for at, name, defect in defects],
        columns=["id", "explainer", "target", "defect"],
    ).to_parquet(folder / "defects.parquet")
    pd.DataFrame(
        [
            (name, metrics[0], x, np.nanmean(scores[name][metrics[0]]) * 2 * x)
            for name in scores
            for x in (0, 0.5, 1) * curves
        ],
        columns=["explainer", "metric", "point", "value"],
    ).assign(count=1).to_csv(folder / "score_curves.csv", index=False)
    wrong, places = wrong or {}, range(len(images))
    predicted = [(at + (at in wrong)) % len(labels) for at in places]
    run.write_table(
        "predictions.csv",
        {
            "id": images,
            "label": [at % len(labels) for at in places],
            "prediction": predicted,
            "prediction_name": [labels[at] for at in predicted],
            "probability": [wrong.get(at, 0.9) for at in places],
        },
    )
    random = np.random.default_rng(0)
    np.savez(
        folder / "examples.npz",
        ids=np.array(ids[:examples], str),
        targets=np.array(target[:examples], int),
        images=random.integers(256, size=(examples, 16, 16, 3), dtype=np.uint8),
        masks=np.tile(mean_mask > 0, (examples, 1, 1)),
        explainers=np.array(list(scores)),
        mean_maps=np.stack([(mean_maps or {}).get(name, EVEN) for name in scores]),
        mean_mask=mean_mask,
        ranked_by=metrics[0],
        worst=examples // 2,
        **{f"maps_{at}": random.random((examples, 4, 4), np.float32) for at in range(len(scores))},
    )
    means = {
        f"test/{name}/{metric}": pd.Series(values).mean()
        for name, own in scores.items()
        for metric, values in own.items()
    }
    run.write_summary(
        means | {"test/accuracy": 1 - len(wrong) / len(images)},
        command="evaluate",
        seed=seed,
        hardware=hardware,
    )
    return folder


def trained(
    folder,
    metrics,
    *,
    method="Custom",
    seed=0,
    digest="d0",
    command="fit",
    ckpt_path=None,
    hardware="cpu",
    **model,
):
    """Write a training run that has only a config and a summary."""
    run = Run(folder)
    run.write_config(
        {
            "seed_everything": seed,
            "model": {"class_path": method, "init_args": model},
            "data": {"class_path": "Toy"},
            "trainer": {"max_epochs": 3 if command == "fit" else None},
            "ckpt_path": ckpt_path,
        }
    )
    data = {"test": {"images": 10}, "digest": digest}
    run.write_summary(
        metrics, command=command, method=method, seed=seed, data=data, hardware=hardware
    )
    return folder


def scored(folder, right, *, images=40, prefix="test/", maps=None, kept=None, **options):
    """Write a training run that got its first images right. maps is the importance of every
    patch, and kept its accuracy without the half of them that lies below t = 0.5."""
    run = Run(trained(folder, {"test/accuracy": right / images}, **options))
    ids = [f"{prefix}{at:05d}" for at in range(images)]
    wrong = [int(at >= right) for at in range(images)]
    run.write_table("predictions.csv", {"id": ids, "label": 0, "prediction": wrong})
    if maps is not None:
        np.savez(folder / "maps.npz", ids=ids, values=np.full((images, 1, 2, 2), maps))
    if kept is not None:
        curves = {
            "threshold": [0, 0.5, 1],
            "accuracy_without_unimportant": [right / images, kept, 0.1],
            "masked_unimportant": [0, 0.5, 1],
            "accuracy_without_important": [0.1, kept / 2, right / images],
            "masked_important": [1, 0.5, 0],
        }
        run.write_table("curves.csv", curves)
    return folder
