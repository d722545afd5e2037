"""Every packaged config, at a tiny size.

Each one is built from its own settings, and takes a training step or makes and scores its maps.
The whole command, which is far slower, runs for those that ask something new of it.
"""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Trainer

from lightning_xai.core.configs import read_config
from lightning_xai.core.sharing import sharing
from lightning_xai.data import Grid, KnownAnswer
from lightning_xai.evaluation.module import target_rule
from lightning_xai.evaluation.pairing import check_data, check_model
from lightning_xai.evaluation.registry import Entry, build_explainers, build_metrics
from lightning_xai.evaluation.scoring import score, with_donors
from lightning_xai.evaluation.selection import Selection
from lightning_xai.evaluation.targets import EvalBatch
from lightning_xai.experiments.configs import PACKAGED, packaged_names
from lightning_xai.experiments.evaluation_config import EvaluationExperiment
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.parser import FROM_DATA
from lightning_xai.experiments.stages import stage_arguments
from lightning_xai.explainers import Centre
from lightning_xai.methods import Method, SelfExplaining
from lightning_xai.methods.class_paths import import_subclass
from lightning_xai.methods.learned import adjustable_settings
from lightning_xai.methods.posthoc import explained_classifier
from lightning_xai.models.loading.building import build_network
from lightning_xai.models.loading.hub import PublishedModel, find_published
from lightning_xai.results.spec import flat_settings
from tests.cli.shorthand import summary
from tests.data.layouts import write_all

pytestmark = pytest.mark.usefixtures("stages_in_process")

SIZE = 32
ROOT = "--data.root=/images"
ON_THE_HUB = ("facebook/dinov2-small", "google/vit-base-patch16-224")
# The papers' networks are slow on a CPU. B-cos's own tests check its widths.
NARROW = {
    "IA": {"importance_widths": [4] * 9, "component_widths": [4] * 4},
    "EA": {"context_widths": [4] * 3},
    "BCos": {"widths": [4] * 4, "stem_width": 4},
}

CONFIGS = {name: read_config(PACKAGED / name) for name in packaged_names()}
# The built-in data's come first, so that they are the ones to run whole, and the papers' last.
NAMES = sorted(CONFIGS, key=lambda name: ("/" in name, name))
EVALUATED = [name for name in NAMES if "evaluation" in CONFIGS[name] or name == "data/coco.yaml"]
FITTED = [name for name in NAMES if "model" in CONFIGS[name] or name not in EVALUATED]


def method(name):
    return CONFIGS[name].get("model", {}).get("class_path")


def model_options(name):
    return CONFIGS[name].get("model", {}).get("init_args", {})


def plan(name):
    return CONFIGS[name].get("evaluation", {})


def named_configs(name):
    """Return the configs that an evaluation trains."""
    entries = [*plan(name).get("explainers", []), plan(name).get("classifier", "")]
    return list(dict.fromkeys(entry.config for entry in map(Entry.read, entries) if entry.config))


def first_with_each(names, features):
    seen = set()
    for name in names:
        if not (own := set(features(name))) <= seen:
            seen |= own
            yield name


def asked_of_fit(name):
    return [method(name) or "IA", *CONFIGS[name].get("trainer", {}).keys() & {"logger"}]


def asked_of_evaluate(name):
    yield "its own model", method(name)
    yield "a config as the classifier", plan(name).get("classifier") in CONFIGS
    yield "the stages' own data", "data" in CONFIGS[name].get("earlier_stage", {})
    yield from plan(name).keys() & {"grid"}
    yield "several objects", CONFIGS[name].get("data", {}).get("class_path") == "COCO"


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One folder for all, so that stages are shared."""
    folder = tmp_path_factory.mktemp("runs")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def done():
    """The explainers and metrics that have run. Most are in many configs."""
    return set()


@pytest.fixture(autouse=True)
def _tiny_published_models(monkeypatch):
    """Stand a small network with random weights in for each large one, if timm knows its name."""

    def build(published, options, num_classes, size, channels=3):
        count = 1000 if num_classes is None else num_classes
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return build_network(published.architecture, options, count, size, channels=channels)

    def find(source):
        if source in ON_THE_HUB:
            return find_published("test_vit")
        found = find_published(source)
        if "." in source or source == "resnet50":
            return find_published("test_vit" if source.startswith("vit") else "test_resnet")
        return found

    monkeypatch.setattr(PublishedModel, "build", build)
    for module in ("hub", "pretrained"):
        monkeypatch.setattr(f"lightning_xai.models.loading.{module}.find_published", find)


@cache
def parser(command):
    cls = EvaluationExperiment if command == "evaluate" else Experiment
    return cls(command, ["--config=ia.yaml", "--data.limit=2"]).parser


def patch_size(name):
    own = model_options(name)
    given = own.get("patch_size") or CONFIGS[name].get("earlier_stage", {}).get("model.patch_size")
    return given or (patch_size(own["importance"]) if "importance" in own else SIZE // 2)


def tiny(name, datasets):
    """Return the options that run a config, or an overlay on a recipe, with two small images."""
    config, recipe = CONFIGS[name], name
    if not ("seed_everything" in config or "model" in config):
        recipe = "ia.yaml" if name in FITTED else "paper/coco_evaluate.yaml"
    elif model_options(name).keys() & {"mitigate", "delete_cell"}:
        recipe = "classifier.yaml"
    names = list(dict.fromkeys([recipe, name]))
    dataset = config.get("data", CONFIGS[recipe]["data"])["class_path"]
    data = {"num_workers": 0, "limit": 2}
    if dataset not in ("Synthetic", "Counting", "Planted"):
        root = datasets / "my-images" if dataset == "Folder" else datasets
        data |= {"root": str(root), "download": False}
    if dataset != "Counting":
        data |= {"image_size": 2 * patch_size(name)}
    if dataset == "COCO":
        data |= {"min_probability": 0}
    if "grid" in plan(name):
        names += ["data/imagenette.yaml"]
        data |= {"limit": 4, "image_size": SIZE // 2}
    if dataset == "KnownAnswer":
        data |= {"image_size": 48}
    if dataset in ("Planted", "KnownAnswer"):
        data = {"source": {"init_args": data}}
    trainer = {"max_epochs": 1, "accelerator": "cpu", "precision": "32-true"}
    # One config is parsed several times faster than as many options.
    overlay = json.dumps({"data": {"init_args": data}, "trainer": trainer})
    args = [f"--config={each}" for each in [*names, overlay]]
    return args + [
        f"--model.{n}=null" for n in ("start_from", "mitigate") if n in model_options(name)
    ]


def untrained(name, config, data):
    """Build a config's model, on an untrained one of its earlier stage."""
    fit, extra = parser("fit"), {key: getattr(data, key) for key in FROM_DATA}
    if name.startswith("paper/"):
        extra |= NARROW.get(method(name), {})
    argument = import_subclass(config.model.class_path, Method).earlier_stage
    if argument and (source := config.model.init_args[argument]).endswith(".yaml"):
        stage = fit.parse(stage_arguments(source, fit.resolved(config)))
        extra[argument] = untrained(source, stage, data)
    return fit.build(config, "model", **extra)


def prepared(command, config):
    data = parser(command).build(config, "data")
    data.prepare_data()
    return data


@pytest.mark.parametrize("name", FITTED)
def test_every_recipe_takes_a_step(name, datasets):
    config = parser("fit").parse(tiny(name, datasets))
    data = prepared("fit", config)
    assert type(data).__name__ == CONFIGS[name].get("data", {}).get("class_path", "Synthetic")
    if method(name) in ("IA", "EA", "PA"):
        assert CONFIGS[name]["data"]["init_args"].get("image_size", 64) % patch_size(name) == 0
    model = untrained(name, config, data)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in trainable]
    Trainer(
        accelerator="cpu",
        max_steps=1,
        limit_val_batches=0,
        gradient_clip_val=config.trainer.gradient_clip_val,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(model, data)
    assert all(weight.isfinite().all() for weight in trainable)
    assert not all(map(torch.equal, before, trainable))


def without_amounts(entry):
    """Return what an entry is, whatever its count of masks, steps or points."""
    return re.sub(r",(masks|samples|steps|points|window|stride)=\d+", "", entry.text)


@pytest.mark.parametrize("name", EVALUATED)
def test_every_evaluation_makes_and_scores_its_maps(name, datasets, done):
    config = parser("evaluate").parse(tiny(name, datasets))
    wanted = config.evaluation
    data = source = prepared("evaluate", config)
    if wanted.grid is not None:
        data = Grid(source, **wanted.grid)
    classifier = wanted.classifier or model_options(name).get("classifier")
    if classifier is None or classifier.endswith(".yaml"):
        settings = parser("evaluate").resolved(config)
        stage = parser("fit").parse(stage_arguments(classifier or name, settings))
        classifier = untrained(classifier or name, stage, source).model
    model = explained_classifier(classifier, data.image_size, None)

    entries = list(map(Entry.read, wanted.explainers))
    for entry in (entry for entry in entries if entry.config):
        cls = import_subclass(f"lightning_xai.methods.{method(entry.config)}", SelfExplaining)
        changed = {option.partition("=")[0] for option in entry.text.split(",")[1:]}
        assert changed <= set(adjustable_settings(cls))
    several = data.several_objects
    ready = [entry for entry in entries if not entry.config]
    metrics = list(map(Entry.read, wanted.metrics))
    rows = build_explainers(ready, 0)
    columns = build_metrics(metrics, 0, data.image_size)
    selection = Selection(data, only_with_masks=wanted.only_with_masks)
    has_masks = wanted.grid is not None or selection.has_masks
    check_data(columns, data, has_masks, target_rule(wanted.targets, data))
    check_model(model, rows, columns, several)

    columns = with_donors(columns, selection)
    images = selection.load(next(iter(selection.positions))).images
    targets = torch.tensor([[0, 1][: 1 + several]])
    masks = torch.ones(*targets.shape, *images.shape[2:], dtype=torch.bool).triu()
    batch = EvalBatch([0], ["image"], images, targets[0, :1], targets, masks)
    network = type(model.network)
    with sharing(model):
        for entry, explainer in zip(ready, rows.values(), strict=True):
            if (key := (network, several, without_amounts(entry))) not in done:
                assert explainer(model, images, targets).values.isfinite().all()
                done.add(key)
        for entry, metric in zip(metrics, columns.values(), strict=True):
            if (key := without_amounts(entry)) not in done:
                scores = score(metric, model, Centre(), batch, Centre()(model, images, targets))
                assert scores.values.shape == targets.shape
                done.add(key)


def whole(name, datasets, runs):
    args = [*tiny(name, datasets), f"--trainer.default_root_dir={runs}"]
    if ".yaml" in json.dumps([model_options(name), plan(name)]):
        args += ["--earlier_stage.trainer.max_epochs=1"]
    return args


@pytest.mark.parametrize("name", list(first_with_each(FITTED, asked_of_fit)))
def test_fit_runs_a_config_of_each_kind(name, run, datasets, runs):
    folder = runs / Path(name).stem
    run("fit", *whole(name, datasets, runs), f"--run_dir={folder}")
    # The summary's mean is computed on the way, apart from the files of each image's results.
    metrics, predictions = summary(folder)["metrics"], pd.read_csv(folder / "predictions.csv")
    if own := {"DiffMask": "kl", "AHA": "deletion"}.get(method(name)):
        values = pd.read_parquet(folder / "scores.parquet").query("metric == @own").value
    else:
        own, values = "accuracy", predictions.label == predictions.prediction
    assert len(values) == len(predictions) == 2
    assert metrics[f"test/{own}"] == pytest.approx(values.mean(), abs=1e-6)
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    assert stored["model"]["class_path"].endswith(method(name) or "IA")


@pytest.mark.parametrize("name", list(first_with_each(EVALUATED, asked_of_evaluate)))
def test_evaluate_runs_a_config_of_each_kind(name, run, datasets, runs, monkeypatch):
    # Drawing a page takes longer than these evaluations, and has its own tests.
    monkeypatch.setattr("lightning_xai.cli.runs.write_report", lambda *_: "")
    # One step does not teach a model to read a logo.
    monkeypatch.setattr(KnownAnswer, "_confirmed_in", lambda *_: [0, 1])
    run("evaluate", *whole(name, datasets, runs), "--evaluation.images=1", "--run_dir=run")
    scores = pd.read_parquet("run/scores.parquet")
    assert scores.explainer.nunique() >= len(plan(name)["explainers"]) + 3
    # The COCO image holds one object, which VAR has nothing to contrast with.
    lone_object = CONFIGS[name]["data"]["class_path"] == "COCO"
    for row, count in scores.groupby("explainer").value.count().items():
        assert bool(count) != (lone_object and row.startswith("var"))


@cache
def alone(name):
    return flat_settings(parser("fit").resolved(parser("fit").parse(["--config", name, ROOT])))


def as_stage(name, later):
    return flat_settings(parser("fit").resolved(parser("fit").parse(stage_arguments(name, later))))


@pytest.mark.parametrize("name", [n for n in NAMES if "importance" in model_options(n)])
def test_a_second_stage_has_the_data_of_its_first_so_that_a_run_of_that_is_reused(name):
    first = CONFIGS[model_options(name)["importance"]]["data"]
    own = CONFIGS[name]["data"]["init_args"]
    crop = (
        CONFIGS[name]
        .get("earlier_stage", {})
        .get("data.crop_fraction", own.get("crop_fraction", 1))
    )
    assert CONFIGS[name]["data"]["class_path"] == first["class_path"]
    assert own | {"crop_fraction": crop} == {"crop_fraction": 1} | first["init_args"]


OWN_DATA = [name for name in NAMES if CONFIGS[name].get("earlier_stage", {}).get("data") == "own"]


@pytest.mark.parametrize("name", OWN_DATA)
def test_an_evaluation_of_several_recipes_reuses_the_run_that_each_gives_alone(name):
    later = parser("evaluate").resolved(parser("evaluate").parse(["--config", name, ROOT]))
    for stage in named_configs(name):
        assert as_stage(stage, later) == alone(stage)


def test_a_stage_keeps_its_own_recipe_on_another_dataset():
    args = ["--config=cpu/pets_masks_evaluate.yaml", "--config=data/cub.yaml", "--data.limit=5"]
    found = as_stage(
        "cpu/pets_ia.yaml", parser("evaluate").resolved(parser("evaluate").parse(args))
    )
    assert found["data.class_path"].endswith("CUB")
    assert [found[f"data.{key}"] for key in ("limit", "batch_size", "crop_scale")] == [5, 48, 0.35]


@pytest.mark.parametrize(
    "name", [n for n in NAMES if n.replace("_baseline", "_pa") in CONFIGS.keys() - {n}]
)
def test_a_baseline_is_its_pa_with_nothing_blanked(name):
    pa = CONFIGS[name.replace("_baseline", "_pa")]
    options = {k: v for k, v in pa["model"]["init_args"].items() if k != "masked_share"}
    unblanked = pa["model"] | {"init_args": options | {"threshold": 0}}
    assert CONFIGS[name] == pa | {"model": unblanked}


def test_the_wheel_holds_every_config_and_finds_them_from_anywhere(tmp_path):
    checkout = Path(__file__).parents[2]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, checkout]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/lightning_xai/results/gallery/gallery.js").is_file()
    code = (
        "from lightning_xai.experiments import configs; "
        "print(configs.PACKAGED, *configs.packaged_names())"
    )
    found = subprocess.run(
        [sys.executable, "-c", code], cwd="site", capture_output=True, text=True, check=True
    )
    assert found.stdout.split() == [str(tmp_path / "site/lightning_xai/configs"), *packaged_names()]
