"""What every exported ImageMetric promises."""

import copy
import inspect
import multiprocessing
import pickle
import re
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_xai import metrics
from lightning_xai.core import Attribution, Classifier, InputError
from lightning_xai.explainers import Edges, InputXGradient
from lightning_xai.metrics.base import VOCABULARY, ImageMetric
from lightning_xai.metrics.patches import PatchMetric
from tests.metrics.planted import convnet

EXPORTED = [
    each
    for each in (getattr(metrics, name) for name in metrics.__all__)
    if inspect.isclass(each) and issubclass(each, ImageMetric) and each is not ImageMetric
]
# One applies only to images of the counting task, and the other needs a metric. Each has its tests.
METRICS = [kind for kind in EXPORTED if kind not in (metrics.CountingFaithfulness, metrics.Swapped)]
every_metric = pytest.mark.parametrize("kind", METRICS)


def takes(kind):
    return set(inspect.signature(kind.scores).parameters) - {"self"}


def settings(kind):
    if issubclass(kind, PatchMetric):
        return {"patch_size": 4}
    return {"min_score": 0} if kind in (metrics.AIC, metrics.SIC) else {}


@cache
def case(explainer=InputXGradient):
    """Three images with two targets each: the most and the second most probable class."""
    torch.manual_seed(0)
    model, images = convnet(), torch.rand(3, 3, 12, 16) ** 2
    with torch.no_grad():
        # No class leads on average, so that an image's detail decides.
        model.network[-1].bias -= model(images).mean(0)
        targets = model(images).topk(2).indices
    return {
        "model": model,
        "images": images,
        "labels": targets[:, 0],
        "masks": torch.rand(3, 2, 12, 16) < 0.4,
        "attribution": explainer()(model, images, targets),
        "explainer": explainer(),
    }


def part(inputs, rows):
    return {k: v if k in ("model", "explainer") else v[rows] for k, v in inputs.items()}


def values(kind, **changes):
    inputs = case() | changes
    return kind(**settings(kind)).scores(**{name: inputs[name] for name in takes(kind)}).values


def assert_same(kind, found, expected, tolerance=0):
    if kind is metrics.Seconds:
        found, expected = found > 0, expected > 0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@every_metric
def test_the_function_the_scores_and_the_mean_agree(kind):
    metric, inputs = kind(**settings(kind)), {name: case()[name] for name in takes(kind)}
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.__name__.replace("IoU", "Iou")).lower()
    scores = metric.scores(**inputs)
    assert takes(kind) <= set(VOCABULARY)
    assert isinstance(metric.higher_is_better, bool)
    assert (scores.values.shape, scores.values.dtype) == ((3, 2), torch.float32)
    assert scores.values.isfinite().any()
    if scores.curves is not None:
        assert scores.curves.shape == (3, 2, len(scores.points))
        assert (scores.points.diff() > 0).all()
    assert_same(kind, getattr(metrics, name)(**inputs, **settings(kind)), scores.values)
    metric.update(**case())
    assert_same(kind, metric.compute(), scores.values.nanmean(), 1e-6)
    assert len(pickle.dumps(metric)) < 5000
    arguments = inspect.signature(kind).parameters.keys() - {"options"}
    assert all(isinstance(getattr(metric, a), str | int | float | None) for a in arguments)


@every_metric
def test_neither_the_batch_nor_the_other_targets_change_a_score(kind):
    together = values(kind)
    assert_same(kind, values(kind, **part(case(), slice(2, 3))), together[2:], 1e-5)
    whole = case()["attribution"]
    second = Attribution(whole.values[:, 1:], whole.targets[:, 1:])
    alone = values(kind, attribution=second, masks=case()["masks"][:, 1:])
    assert_same(kind, alone, together[:, 1:], 1e-5)


@every_metric
@pytest.mark.parametrize("flaw", [torch.nan, -torch.inf])
def test_a_map_that_is_not_finite_has_no_score_and_spoils_no_other(kind, flaw):
    inputs = part(case(), slice(1))
    expected, flawed = values(kind, **inputs), copy.deepcopy(inputs["attribution"])
    flawed.values[0, 1, 2, 3], expected[0, 1] = flaw, torch.nan
    assert_same(kind, values(kind, **inputs | {"attribution": flawed}), expected)


@every_metric
def test_modes_and_half_precision_change_nothing_and_are_left_as_found(kind):
    inputs = part(case(), slice(1))
    half = copy.deepcopy(inputs["model"]).bfloat16()
    full = copy.deepcopy(half).float()
    expected = values(kind, **inputs | {"model": full})
    for model in (half.train(), full.train()):
        state = copy.deepcopy(model.state_dict())
        with torch.inference_mode(), torch.autocast("cpu"):
            fresh = part(inputs, torch.tensor([0])) | {"model": model}
            assert_same(kind, values(kind, **fresh), expected)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert all(module.training for module in model.modules())
        assert all(p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU.")
@every_metric
def test_a_model_on_a_gpu_gives_the_same_scores(kind):
    model = copy.deepcopy(case()["model"]).cuda()
    whole = case()["attribution"]
    moved = {name: case()[name].cuda() for name in ("images", "labels", "masks")}
    moved["attribution"] = Attribution(whole.values.cuda(), whole.targets.cuda())
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same(kind, values(kind, model=model), values(kind), 1e-3)
        assert_same(kind, values(kind, model=model, **moved).cpu(), values(kind), 1e-3)


def test_metrics_work_in_a_users_own_lightning_module():
    inputs = case()

    class Own(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = inputs["model"]
            self.all = nn.ModuleList(kind(**settings(kind)) for kind in METRICS)

        def test_step(self, rows):
            for metric in self.all:
                metric.update(**part(inputs, rows))
                self.log(type(metric).__name__, metric, batch_size=len(rows))

    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (found,) = trainer.test(Own(), DataLoader(range(3), batch_size=2), verbose=False)
    for kind in METRICS:
        assert_same(kind, torch.tensor(found[kind.__name__]), values(kind).nanmean(), 1e-6)


def means(*batches):
    found = [kind(**settings(kind)) for kind in METRICS if kind is not metrics.Seconds]
    for metric in found:
        for inputs in batches:
            metric.update(**inputs)
    return torch.stack([metric.compute() for metric in found])


def on_rank(rank, inputs, folder):
    address, patience = (folder / "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", address, patience, world_size=2, rank=rank)
    torch.save(means(part(inputs, slice(rank, None, 2))), folder / f"{rank}.pt")
    dist.destroy_process_group()


# Forking spares two imports of torch, and the children use neither threads nor autograd.
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="Needs fork.")
def test_two_processes_with_uneven_shards_give_the_same_bits(tmp_path):
    inputs = case(Edges)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=on_rank, args=(r, inputs, tmp_path), daemon=True) for r in (0, 1)]
    for process in ranks:
        process.start()
    expected = means(*(part(inputs, slice(rank, None, 2)) for rank in (1, 0)))
    for rank, process in enumerate(ranks):
        process.join(180)
        assert process.exitcode == 0
        assert torch.equal(torch.load(tmp_path / f"{rank}.pt"), expected)


def squashed():
    network = convnet().network
    network.register_forward_hook(lambda _module, _inputs, logits: 100 * logits.softmax(1))
    return Classifier(network)


BAD_INPUTS = [
    ("attribution", lambda old: old.values, "Give an explainer's result"),
    ("model", lambda old: old.network, "load_classifier"),
    ("model", lambda _: squashed(), "Remove the softmax"),
    ("model", lambda _: convnet(classes=2), "Target . is out of range"),
    ("images", lambda old: old[:2], "maps of 3 images for 2"),
    ("masks", lambda _: None, "needs data with masks"),
    ("masks", lambda old: old[:, 0], "masks of shape"),
    ("masks", lambda old: old * 255, "other than 0 and 1"),
    ("explainer", lambda _: "gradcam", "the Explainer that made"),
]


@every_metric
def test_bad_input_is_refused_with_its_cause(kind):
    for name, spoil, cause in BAD_INPUTS:
        if name in takes(kind):
            with pytest.raises(InputError, match=cause):
                values(kind, **{name: spoil(case()[name]), "labels": torch.zeros(3, dtype=int)})
    if "model" in takes(kind):
        with pytest.raises(InputError, match="not normalised"):
            values(kind, images=case()["images"] * 4 - 2)


@every_metric
def test_a_bad_setting_is_refused_by_name(kind):
    bad = dict.fromkeys(("protocol", "reference", "reading", "negatives", "selection"), "nonsense")
    bad |= {"similarity": "ssim", "points": 1, "chunk_size": 0, "patch_size": 2.5, "min_score": 80}
    bad |= {"grid": 1, "upsampling": "cubic", "samples": 0, "side": 25, "noise": -1, "radius": 0}
    for name in bad.keys() & inspect.signature(kind).parameters.keys():
        with pytest.raises(InputError, match=f"{name} is {bad[name]!r}"):
            kind(**{name: bad[name]})


def test_the_manual_names_every_metric():
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert [kind.__name__ for kind in EXPORTED if f"`{kind.__name__}`" not in page] == []
