import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn.utils import prune
from torchmetrics import MeanMetric

from lightning_xai import Classifier, InputError
from lightning_xai.core import DataError
from lightning_xai.core.runner import ModelRunner
from lightning_xai.data import Grid, Synthetic
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.comparison import Comparison
from lightning_xai.explainers import RISE, VAR, GradCAM, InputXGradient, Rollout
from lightning_xai.metrics import (
    Deletion,
    ImageMetric,
    Insertion,
    InsertionMinusDeletion,
    NegativePerturbation,
    Passes,
    RegionAttribution,
    RegionRecall,
    Scores,
    deletion,
    region_attribution,
)
from lightning_xai.results.run import ImageStore
from tests.evaluation.plugins import CALLS, Channel, Constant, Mass

# A user's method also explains two images alone, which shows that it keeps images apart.
ALONE = 2


@pytest.fixture(autouse=True)
def _no_calls_yet():
    CALLS.clear()


def network(seed=0, classes=8):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 3, 2, 1)]
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, classes)]
    return Classifier(nn.Sequential(*layers, *head))


def scenes(count=5, **options):
    return Synthetic(test_size=count, **{"image_size": 16} | options)


class Bare(Synthetic):
    """Only every ``step``-th image has a mask."""

    def __init__(self, step):
        super().__init__(test_size=4, image_size=16)
        self.step = step

    def list_samples(self):
        return {
            split: [s if (at + 1) % self.step == 0 else replace(s, mask=None) for at, s in numbered]
            for split, samples in super().list_samples().items()
            for numbered in [enumerate(samples)]
        }


def evaluate(folder, explainers, metrics, data=None, model=None, trainer=None, **options):
    module = Evaluation(
        model or network(), data or scenes(), explainers, metrics, folder, **options
    )
    settings = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    return Trainer(**settings | (trainer or {})).test(module, verbose=False)[0]


def table(folder):
    return pd.read_parquet(folder / "scores.parquet")


def cell(folder, explainer, metric):
    rows = table(folder)
    return rows[(rows.explainer == explainer) & (rows.metric == metric)]


def protocol(folder):
    return json.loads((folder / "protocol.json").read_text())


def test_the_table_holds_what_the_functions_give_for_a_whole_batch(tmp_path):
    metrics = {"deletion": Deletion(), "inside": RegionAttribution()}
    model = network()
    means = evaluate(tmp_path, {"cam": GradCAM(), "ixg": InputXGradient()}, metrics, model=model)
    assert model.training, "the user's module is left as it was"
    batch = scenes().dataset("test").batch(range(5))
    maps = InputXGradient()(model, batch.images)
    wanted = {
        "deletion": deletion(model, batch.images, maps),
        "inside": region_attribution(maps, batch.masks),
    }
    for name, values in wanted.items():
        rows = cell(tmp_path, "ixg", name)
        assert tuple(rows.id) == batch.ids
        assert rows.target.tolist() == maps.targets[:, 0].tolist()
        assert rows.value.tolist() == pytest.approx(values[:, 0].tolist(), abs=1e-6)
        assert means[f"test/ixg/{name}"] == pytest.approx(float(values.mean()), abs=1e-6)
    assert list(table(tmp_path)) == ["id", "explainer", "target", "metric", "value"]
    assert list(protocol(tmp_path)["explainers"]) == ["cam", "ixg", "random", "centre", "edges"]
    assert protocol(tmp_path)["metrics"]["deletion"]["settings"]["points"] == 21
    chance = pd.read_parquet(tmp_path / "targets.parquet").chance
    assert chance.tolist() == pytest.approx(batch.masks.float().mean((1, 2, 3)).tolist())
    curves = pd.read_csv(tmp_path / "score_curves.csv").query("explainer == 'ixg'")
    assert np.trapezoid(curves.value, curves.point) == pytest.approx(
        means["test/ixg/deletion"], 1e-4
    )
    assert means["test/accuracy"] == pytest.approx(
        (maps.targets[:, 0] == batch.labels).float().mean()
    )


def costly(folder, count=7, metrics=None, **options):
    explainers = {"rise": RISE(masks=12), "var": VAR(InputXGradient()), "ixg": InputXGradient()}
    evaluate(folder, explainers, metrics or {"d": Deletion(points=6)}, scenes(count), **options)
    return table(folder)


def test_scores_agree_across_batch_sizes_to_rounding(tmp_path):
    metrics = {"d": Deletion(), "i": Insertion(), "inside": RegionAttribution()}
    alone = costly(tmp_path / "1", metrics=metrics, batch_size=1)
    for size in (3, 64):
        found = costly(tmp_path / str(size), metrics=metrics, batch_size=size)
        pd.testing.assert_frame_equal(found, alone, atol=1e-5)
        assert protocol(tmp_path / str(size)) == protocol(tmp_path / "1")


@pytest.mark.parametrize("written", [3, 4, 5])
@pytest.mark.parametrize("earlier", [None, 1], ids=["new", "grown"])
def test_a_run_killed_while_it_stores_a_group_goes_on_with_the_same_passes(
    tmp_path, monkeypatch, written, earlier
):
    write, score, left, scored = ImageStore.write, Comparison._score, [], []

    def fragile(*arguments):
        left.pop()
        write(*arguments)

    def watched(self, model, batches, *rest):
        scored.append(batches[0].images.sum((1, 2, 3)).tolist())
        return score(self, model, batches, *rest)

    if earlier:
        for name in ("whole", "broken"):
            costly(tmp_path / name, images=earlier, batch_size=3)
    monkeypatch.setattr(Comparison, "_score", watched)
    whole = costly(tmp_path / "whole", images=7, batch_size=3)
    groups = scored.copy()
    assert list(map(len, groups)) == [3 - (earlier or 0), 3, 1]
    with monkeypatch.context() as patch:
        patch.setattr(ImageStore, "write", fragile)
        left += [None] * (written - 2 * bool(earlier))
        with pytest.raises(IndexError):
            costly(tmp_path / "broken", images=7, batch_size=3)
    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "broken/images").iterdir()}
    scored.clear()
    broken = costly(tmp_path / "broken", images=7, batch_size=3)
    assert scored == groups[len(done) // 3 :]
    assert all(path.stat().st_mtime_ns == time for path, time in done.items())
    pd.testing.assert_frame_equal(whole, broken, check_exact=True)
    assert protocol(tmp_path / "whole") == protocol(tmp_path / "broken")


@pytest.mark.parametrize("written", [1, 3])
def test_a_kill_changes_no_pass_while_a_run_gains_images_and_a_metric(
    tmp_path, monkeypatch, written
):
    write, score, left, scored = ImageStore.write, Comparison._score, [None] * written, []
    wider = {"metrics": {"d": Deletion(points=6), "i": Insertion(points=6)}, "batch_size": 4}

    def fragile(*arguments):
        left.pop()
        write(*arguments)

    def watched(self, model, batches, missing, records):
        scored.append((batches[0].images.sum((1, 2, 3)).tolist(), missing["ixg"]))
        return score(self, model, batches, missing, records)

    for name in ("whole", "broken"):
        costly(tmp_path / name, images=2, batch_size=4)
    with monkeypatch.context() as patch:
        patch.setattr(ImageStore, "write", fragile)
        with pytest.raises(IndexError):
            costly(tmp_path / "broken", images=4, **wider)
    monkeypatch.setattr(Comparison, "_score", watched)
    whole, broken = (costly(tmp_path / name, images=4, **wider) for name in ("whole", "broken"))
    assert [metrics for _, metrics in scored[:2]] == [["i"], ["d", "i"]]
    assert scored[2:] == scored[written // 2 : 2]
    pd.testing.assert_frame_equal(whole, broken, check_exact=True)


def test_a_killed_run_can_go_on_with_another_metric(tmp_path, monkeypatch):
    write, left = ImageStore.write, [None]
    wider = {"metrics": {"d": Deletion(points=6), "i": Insertion(points=6)}, "batch_size": 4}
    with monkeypatch.context() as patch:
        patch.setattr(ImageStore, "write", lambda *arguments: (left.pop(), write(*arguments)))
        with pytest.raises(IndexError):
            costly(tmp_path / "broken", count=4, batch_size=4)
    whole, broken = (costly(tmp_path / name, count=4, **wider) for name in ("whole", "broken"))
    pd.testing.assert_frame_equal(whole, broken, atol=1e-5)


def test_passes_are_filled_across_images_methods_and_points(tmp_path):
    model, sizes = network(), []
    explainers = {"ixg": InputXGradient(), "cam": GradCAM()}
    metrics = {"d": Deletion(points=7), "i": Insertion(points=7)}
    module = Evaluation(model, scenes(32), explainers, metrics, tmp_path, batch_size=64)
    module.model.network.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    first, second = module.test_dataloader()
    with ModelRunner(module.model, 64):
        module.test_step(first, 0)
        sizes.clear()
        module.test_step(second, 1)
    # 16 images have a blank and 5 rows × 2 curves × 5 points each: 816 copies.
    assert sorted(sizes) == [16] * 4 + [48] + [64] * 12


def test_a_users_metric_that_mixes_images_scores_each_alone(tmp_path):
    class Relative(ImageMetric):
        higher_is_better = True

        def scores(self, attribution):
            return Scores(attribution.values.amax((2, 3)) / attribution.values.max())

    evaluate(tmp_path, {"ixg": InputXGradient()}, {"relative": Relative()})
    assert cell(tmp_path, "ixg", "relative").value.tolist() == [1] * 5


def test_a_users_metric_that_changes_the_weights_for_a_while_gets_no_stale_map(tmp_path):
    class Ratio(ImageMetric):
        def scores(self, model, images, attribution, explainer):
            head = [m for m in model.modules() if isinstance(m, nn.Linear)][-1]
            head.weight.data *= 2
            doubled = explainer(model, images, attribution.targets).values
            head.weight.data /= 2
            return Scores(doubled.norm(dim=(2, 3)) / attribution.values.norm(dim=(2, 3)))

    evaluate(tmp_path, {"ixg": InputXGradient()}, {"ratio": Ratio()})
    assert cell(tmp_path, "ixg", "ratio").value.tolist() == pytest.approx([2] * 5, rel=1e-4)


def test_only_what_is_missing_is_computed(tmp_path):
    evaluate(tmp_path, {"a": Channel()}, {"mass": Mass()})
    assert CALLS.count(("map", 1)) == 5 + ALONE
    first = cell(tmp_path, "a", "mass").value.tolist()
    CALLS.clear()
    evaluate(tmp_path, {"renamed": Channel()}, {"mass": Mass(), "double": Mass(2)})
    assert CALLS == [("mass", 2)] * 5 * 4
    assert cell(tmp_path, "renamed", "double").value.tolist() == pytest.approx(
        [2 * v for v in first]
    )
    CALLS.clear()
    evaluate(tmp_path, {"renamed": Channel(power=2)}, {"mass": Mass()})
    assert CALLS == [("map", 2)] * (5 + ALONE) + [("mass", 1)] * 5
    assert cell(tmp_path, "renamed", "mass").value.tolist() != first


def test_without_stored_maps_they_are_made_again_to_the_same_scores(tmp_path):
    for name, keep in (("kept", True), ("not", False)):
        for metrics in ({"mass": Mass()}, {"d": Deletion()}):
            evaluate(tmp_path / name, {"a": Channel()}, metrics, keep_maps=keep)
    pd.testing.assert_frame_equal(table(tmp_path / "kept"), table(tmp_path / "not"))
    kept, bare = (
        sum(p.stat().st_size for p in tmp_path.glob(f"{n}/images/*")) for n in ("kept", "not")
    )
    assert kept - bare >= 5 * 16 * 16 * 4


def test_var_refines_the_maps_of_its_bases_row_and_its_cost_includes_them(tmp_path):
    explainers = {"var": VAR(Channel(), classes="given"), "base": Channel()}
    evaluate(tmp_path / "a", explainers, {"mass": Mass()}, Grid(scenes(8)))
    assert CALLS.count(("map", 1)) == 2 + ALONE
    explainers = {"base": RISE(masks=10), "var": VAR(RISE(masks=10), classes="given")}
    means = evaluate(tmp_path / "b", explainers, {"passes": Passes()}, Grid(scenes(8)))
    assert (means["test/base/passes"], means["test/var/passes"]) == (10, 11)


def test_metrics_and_explainers_share_their_perturbed_images(tmp_path):
    metrics = {"d": Deletion(points=5), "i": Insertion(points=5)}
    metrics["gap"] = InsertionMinusDeletion(points=5)
    module = Evaluation(network(), scenes(1), {"a": Channel()}, metrics, tmp_path)
    with ModelRunner(module.model) as runner:
        module.test_step(next(iter(module.test_dataloader())), 0)
    # The prediction, a curve's two ends, and two curves' inner points for each of four rows.
    assert runner.passes == 1 + 2 + 2 * 3 * 4


def test_each_object_of_a_grid_is_scored_against_its_own_cell(tmp_path):
    grids = Grid(scenes(8))
    evaluate(tmp_path, {"a": Channel()}, {"mass": Mass()}, grids)
    batch = grids.dataset("test").batch(range(2))
    rows = cell(tmp_path, "a", "mass").set_index(["id", "target"]).value
    assert len(rows) == 8
    for name, image, objects, masks in zip(
        batch.ids, batch.images, batch.objects, batch.masks, strict=True
    ):
        for target, mask in zip(objects.tolist(), masks, strict=True):
            assert rows[name, target] == pytest.approx(float(image[target % 3][mask].mean()))


def test_labels_are_found_among_the_models_outputs_by_name(tmp_path):
    model = network(classes=9)
    model.class_names = ("other", *scenes().class_names[::-1])
    evaluate(tmp_path, {"a": Channel()}, {"mass": Mass()}, model=model, targets="label")
    targets = pd.read_parquet(tmp_path / "targets.parquet")
    assert targets.target.tolist() == [8, 7, 6, 5, 4]
    assert targets.target_name.tolist() == targets.label_name.tolist()


def test_defective_maps_are_counted_and_never_scored_as_if_sound(tmp_path):
    explainers = {"nan": Constant(float("nan")), "empty": Constant(0.0), "flat": Constant(3.0)}
    means = evaluate(tmp_path, explainers, {"mass": Mass()})
    assert np.isnan(means["test/nan/mass"])
    assert (means["test/empty/mass"], means["test/flat/mass"]) == (0, 3)
    defects = pd.read_parquet(tmp_path / "defects.parquet")
    assert defects.value_counts(["explainer", "defect"]).to_dict() == {
        ("nan", "map is not finite"): 5,
        ("empty", "map is empty"): 5,
        ("flat", "map is constant"): 5,
    }


def test_images_without_a_mask_count_only_where_none_is_needed(tmp_path):
    metrics = {"mass": Mass(), "d": Deletion(points=3)}
    evaluate(tmp_path / "all", {"a": Channel()}, metrics, Bare(2))
    assert cell(tmp_path / "all", "a", "mass").value.isna().tolist() == [True, False] * 2
    assert cell(tmp_path / "all", "a", "d").value.notna().all()
    means = evaluate(tmp_path / "some", {"a": Channel()}, metrics, Bare(2), only_with_masks=True)
    assert means["test/images"] == 2


def test_a_subset_is_balanced_and_can_grow(tmp_path):
    for count, new in ((4, 4), (8, 4)):
        CALLS.clear()
        evaluate(tmp_path, {"a": Channel()}, {"mass": Mass()}, scenes(32), images=count)
        assert pd.read_csv(tmp_path / "predictions.csv").label.nunique() == count
        assert CALLS.count(("map", 1)) == new + ALONE


def test_the_examples_are_confident_mistakes_and_then_the_worst_maps(tmp_path):
    logged = evaluate(tmp_path, {"a": Channel()}, {"d": Deletion(points=3)}, scenes(28))
    scores = cell(tmp_path, "a", "d").set_index("id").value.sort_values(ascending=False)
    rows = pd.read_csv(tmp_path / "predictions.csv", index_col="id")
    assert rows.correct.tolist() == (rows.label == rows.prediction).tolist()
    assert 0 < rows.correct.mean() == pytest.approx(logged["test/accuracy"])
    wrong = rows.probability[rows.correct == 0]
    with np.load(tmp_path / "examples.npz") as examples:
        ids = examples["ids"].tolist()
        assert wrong[ids[:12]].tolist() == wrong.nlargest(12).tolist()
        scores = scores.drop(ids[:12])
        assert ids[12:20] == scores.index[:8].tolist()
        assert (len(set(ids)), ids[-1]) == (24, scores.index[-1])
        shown = examples["images"][0, ..., examples["targets"][0] % 3] / 255
        assert examples["maps_0"][0] == pytest.approx(shown)
        assert examples["mean_maps"].sum((1, 2)) == pytest.approx(1, abs=1e-5)


class Filtered(Channel):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def attribute(self, model, images, targets):
        return self.layer(super().attribute(model, images, targets))


class Wrapped(ImageMetric):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def scores(self, attribution, masks):
        return self.inner.scores(attribution=attribution, masks=masks)


def test_own_objects_that_differ_only_in_a_module_are_told_apart(tmp_path):
    rows = {"fine": Filtered(nn.AvgPool2d(1)), "coarse": Filtered(nn.AvgPool2d(16))}
    columns = {"share": Wrapped(RegionAttribution()), "recall": Wrapped(RegionRecall())}
    means = evaluate(tmp_path, rows, columns, scenes(1))
    assert means["test/fine/share"] != means["test/coarse/share"] != means["test/coarse/recall"]


def test_seeds_share_a_recipe_and_other_settings_do_not(tmp_path):
    explainers = {
        "a": VAR(RISE(masks=2, seed=0)),
        "b": VAR(RISE(masks=2, seed=1, chunk_size=3)),
        "c": VAR(RISE(masks=3, seed=0)),
    }
    evaluate(tmp_path, explainers, {"mass": Mass()}, scenes(1))
    a, b, c = (protocol(tmp_path)["explainers"][name]["recipe"] for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": Bare(9)}, "mass needs masks"),
        ({"data": Bare(9), "only_with_masks": True}, "No image"),
        ({"classifier": network(classes=5)}, "5"),
        ({"explainers": {"rollout": Rollout()}}, "rollout: Rollout cannot explain"),
        ({"explainers": {"v": VAR(Channel(), classes="given")}}, "contrasts"),
        ({"explainers": {"random": Channel()}}, "name of a control"),
        ({"explainers": [Channel()]}, "dict"),
        ({"metrics": {}}, "dict"),
        ({"metrics": {"mean": MeanMetric()}}, "takes 'value'"),
        ({"metrics": {"n": NegativePerturbation()}, "data": Grid(scenes(8))}, "one label"),
        ({"targets": "label", "data": Grid(scenes(8))}, "several labels"),
        ({"targets": "predicted", "data": Grid(scenes(8))}, "own region"),
        ({"explainers": {"v": VAR(Channel(), classes="given")}, "targets": "objects"}, "contrasts"),
        ({"targets": "top"}, "predicted"),
        ({"images": 0}, "above 0"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(change, message, tmp_path):
    arguments = {"classifier": network(), "data": scenes(), "folder": tmp_path / "run"}
    arguments |= {"explainers": {"a": Channel()}, "metrics": {"mass": Mass()}}
    with pytest.raises(InputError, match=message):
        Evaluation(**arguments | change)
    assert not CALLS
    assert not list(tmp_path.iterdir())


def test_earlier_work_is_never_mixed_with_another_model_or_other_pixels(tmp_path):
    rows, columns = {"a": Channel()}, {"mass": Mass()}
    evaluate(tmp_path, rows, columns)
    with pytest.raises(InputError, match="another classifier"):
        evaluate(tmp_path, rows, columns, model=network(1))
    with pytest.raises(InputError, match="another choice of targets"):
        evaluate(tmp_path, rows, columns, targets="label")
    with pytest.raises(InputError, match="has changed since"):
        evaluate(tmp_path, rows, columns, scenes(crop_fraction=0.8))
    next((tmp_path / "images").iterdir()).write_bytes(b"cut short")
    with pytest.raises(InputError, match="Delete it and resume"):
        evaluate(tmp_path, rows, columns)


def test_half_precision_is_refused_and_autocast_changes_nothing(tmp_path):
    rows, columns = {"ixg": InputXGradient()}, {"d": Deletion(points=3)}
    with pytest.raises(InputError, match="Half precision"):
        evaluate(tmp_path / "a", rows, columns, trainer={"precision": "bf16-true"})
    mixed = evaluate(tmp_path / "b", rows, columns, trainer={"precision": "bf16-mixed"})
    assert mixed == evaluate(tmp_path / "c", rows, columns)


def test_data_in_which_the_model_knows_no_object_is_an_error(tmp_path):
    grids = Grid(scenes(4))
    grids.min_probability = 0.99
    with pytest.raises(DataError, match="None of the 1 images"):
        evaluate(tmp_path, {"a": Channel()}, {"mass": Mass()}, grids)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_scores_of_a_cpu(tmp_path):
    rows, columns = {"cam": GradCAM()}, {"d": Deletion(), "mass": Mass()}
    gpu = evaluate(tmp_path / "a", rows, columns, trainer={"accelerator": "cuda", "devices": 1})
    assert gpu == pytest.approx(evaluate(tmp_path / "b", rows, columns), abs=1e-3)


def test_scores_in_bfloat16_are_marked_and_never_stand_for_those_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_xai.models.optimize.choosing.has_bfloat16", lambda _: True)
    found = {}
    for step, speed in enumerate(["plain", "fastest", "exact"]):
        metrics = {"deletion": Deletion(points=3), "inside": RegionAttribution()}
        evaluate(tmp_path, {"ixg": InputXGradient()}, metrics, scenes(2), speed=speed)
        protocol = json.loads((tmp_path / "protocol.json").read_text())
        marks = [protocol["metrics"][name]["settings"].get("precision") for name in metrics]
        assert marks == ["bfloat16" if step == 1 else None, None]
        assert (protocol["speed"], protocol["precision"]) == (speed, marks[0] or "float32")
        found[speed] = table(tmp_path).query("metric == 'deletion'")["value"].to_numpy()
    assert np.array_equal(found["plain"], found["exact"])
    assert 0 < np.abs(found["fastest"] - found["exact"]).max() < 0.005


@pytest.mark.parametrize("leftover", ["pruned", "activation"])
def test_a_network_that_holds_a_computed_tensor_is_scored_as_it_predicts(leftover, tmp_path):
    model, plain = network(), network()
    if leftover == "pruned":
        for one in (model, plain):
            prune.l1_unstructured(one.network[0], "weight", 0.5)
        prune.remove(plain.network[0], "weight")
    else:
        model.network.last = [model.network[0](torch.ones(1, 3, 8, 8))]
    parts = {"ixg": InputXGradient()}, {"inside": RegionAttribution()}
    ours = evaluate(tmp_path / "a", *parts, model=model)
    assert ours == pytest.approx(evaluate(tmp_path / "b", *parts, model=plain), abs=1e-5)
