"""Saved maps, functions and other libraries in ``explain`` and ``evaluate``, and their identity."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import lightning_xai as lx
from lightning_xai.cli.main import main
from lightning_xai.core import InputError
from lightning_xai.data import Folder
from lightning_xai.evaluation import protocol
from lightning_xai.evaluation.protocol import describe
from lightning_xai.evaluation.registry import Entry, for_model, parse_method
from lightning_xai.evaluation.saved import Saved
from lightning_xai.evaluation.stored_maps import read_maps
from lightning_xai.explainers import IntegratedGradients
from lightning_xai.explainers.adapters import Captum, Function, library
from tests.cli.conftest import _own_folder_and_environment  # noqa: F401

SIDE, NAMES = 16, ("ant", "bee")
IDS = [f"{name}/{name}{number}.png" for name in NAMES for number in range(2)]
DELETION = "deletion,points=3"
explain = partial(lx.explain, progress=False)


def network(outputs=2, channels=3):
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, outputs)
    return nn.Sequential(nn.Conv2d(channels, 4, 3, 2, 1), nn.ReLU(), *head).eval()


def small_model(outputs=2, **settings):
    names = [*NAMES, "cow", "dog"][:outputs]
    return lx.Classifier(network(outputs), [0.5] * 3, [0.25] * 3, (SIDE, SIDE), names, **settings)


def write_images(ids=IDS, size=(SIDE, SIDE)):
    generator = np.random.default_rng(0)
    for name in ids:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)).save(f"images/{name}")


def save(name, values, folder="maps"):
    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
    np.save(Path(folder, name), values)


def evaluate(explainers, metrics=(DELETION,), data="images", **options):
    options |= {"progress": False, "speed": "plain"}
    return lx.evaluate(small_model(), data, explainers, list(metrics), **options)


def scores(results, explainer):
    rows = results.scores[results.scores.explainer == explainer]
    return rows.set_index(["id", "target", "metric"]).value.sort_index()


def test_maps_that_are_read_back_score_as_the_live_method_does():
    write_images()
    live, metrics = ["gradcam", "ixg"], [DELETION, "sparsity,negatives=abs"]
    made = explain(small_model(), "images", live, out="maps")
    evaluate(live, out="first")
    stored = read_maps("first", "ixg")
    for image, values in zip(IDS, made["ixg"].values, strict=True):
        assert read_maps("maps", "ixg")[f"images/{image}"].values[0].equal(values)
        torch.testing.assert_close(stored[image].values[0], values)
        save(f"{image[:-4]}.npy", values.numpy(), "mirrored")
        save(f"{Path(image).name}.npy", values[0].numpy(), "flat")
    same = {
        "saved:maps,method=gradcam": "gradcam",
        "saved:first,method=gradcam": "gradcam",
        "saved:maps,method=ixg": "ixg",
        "saved:mirrored": "ixg",
        "saved:flat": "ixg",
    }
    again = ["passes", "randomisation"]
    results = evaluate([*live, *same], [*metrics, *again], batch_size=3, keep_maps=False)
    for name, method in same.items():
        found, expected = (scores(results, one).unstack() for one in (name, method))
        assert expected["passes"].notna().all()
        assert found[again].isna().all(axis=None)
        pd.testing.assert_frame_equal(
            *(t.drop(columns=again) for t in (found, expected)), atol=1e-5
        )
    shown = explain(small_model(), "images", "saved:first,method=ixg", out="drawn")
    torch.testing.assert_close(shown["saved:first,method=ixg"].values, made["ixg"].values)
    assert Path("drawn/ant0.saved.png").is_file()


def test_var_refines_saved_maps_of_several_classes_and_refuses_single_ones():
    write_images()
    made = explain(small_model(), "images", ["ixg", "var:ixg"], [0, 1], out="maps")
    for image, pair in zip(IDS, made["ixg"].values, strict=True):
        for target, values in enumerate(pair):
            save(f"{Path(image).stem}.{target}.npy", values.numpy(), "bare")
    names = ["var:saved:maps,method=ixg", "var:saved:bare"]
    again = explain(small_model(), "images", names, [0, 1])
    results = evaluate(["var:ixg", *names])
    for name in names:
        torch.testing.assert_close(again[name].values, made["var:ixg"].values)
        pd.testing.assert_series_equal(scores(results, name), scores(results, "var:ixg"), atol=1e-5)
    explain(small_model(), "images", "ixg", out="single")
    for wrapper in ("var", "contrast"):
        with pytest.raises(InputError, match="only one map for 4 of 4 images"):
            evaluate(f"{wrapper}:saved:single")


def across(model, images, targets):
    """Each cell's distance from the left, plus a tenth of that from the top, from 0 to 1."""
    centres = (torch.arange(40) + 0.5) / 40
    return (centres + centres[:, None] / 10).expand(len(images), -1, -1)


def test_a_map_of_the_whole_picture_is_placed_on_the_centre_crop():
    write_images(size=(40, 80))
    whole = Function(across, class_specific=False)
    explain(small_model(), "images", whole, out="maps")
    for image in IDS:
        save(f"{image[:-4]}.npy", across(None, [0], None).numpy(), "bare")
    data = Folder(root="images", resize="crop", crop_fraction=0.8, image_size=SIDE)
    names = ["saved:maps", "saved:bare,frame=picture"]
    with pytest.raises(InputError, match=r"only the centre of ant/ant0.png.*frame=picture"):
        evaluate("saved:bare", data=data)
    evaluate([*names, as_input := "saved:bare,frame=input"], data=data, out="cropped")
    centres = (torch.arange(SIDE) + 0.5) / SIDE
    expected = (0.3 + 0.4 * centres) + (0.1 + 0.8 * centres[:, None]) / 10
    for name in names:
        found = read_maps("cropped", name)[IDS[0]].values[0, 0]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert read_maps("cropped", as_input)[IDS[0]].values.equal(across(None, [0], None)[None])
    with pytest.raises(InputError, match="4 have a map of less than the model sees"):
        explain(small_model(), "images", "saved:cropped,method=saved:maps")


def test_all_that_is_wrong_with_a_folder_is_named_with_counts_before_any_work():
    ids = ["ant/same.png", "bee/same.png", *(f"ant/{name}.png" for name in "abcdefg")]
    write_images(ids)
    save("same.npy", np.ones((4, 4)))
    save("a.npy", np.array([{"a": 1}], object))
    save("b.npy", np.ones((5, 4, 4)))
    save("c.npy", np.ones((4, 4, 3), np.uint8))
    Path("maps/d.npy").write_bytes(b"")
    with pytest.raises(InputError) as refusal:
        evaluate("saved:maps", out="run")
    for part in (
        "of the 9 images cannot be scored",
        "3 have no map (ant/e.png; ant/f.png; ant/g.png)",
        "2 have an ambiguous map (same fits ant/same.png and bee/same.png",
        "3 have a map that cannot be read (a.npy holds pickled objects; c.npy is an RGB picture",
        "d.npy is not a readable",
        "1 has a map of the wrong shape (b.npy is (5, 4, 4))",
    ):
        assert part in str(refusal.value)
    assert not Path("run/images").exists()


def test_an_image_never_gets_the_map_of_its_namesake_in_another_class():
    write_images(["ant/1.png", "bee/1.png"])
    explain(small_model(), "images/ant", "ixg", out="maps")
    with pytest.raises(InputError, match=r"1 has no map \(bee/1.png\)"):
        evaluate("saved:maps")


def test_a_map_of_another_class_is_refused_or_else_left_without_a_score():
    write_images()
    explain(small_model(), "images", "ixg", "ant", out="maps")
    with pytest.raises(InputError, match=r"2 have only a map of another class \(bee/bee0.png"):
        evaluate("saved:maps", targets="label", out="run")
    assert not Path("run/images").exists()
    with pytest.raises(InputError, match="4 have only a map of another class"):
        explain(small_model(), "images", "saved:maps", "bee")
    prefers_bee = small_model()
    prefers_bee.network[-1].bias.data[1] += 10
    with pytest.raises(InputError, match=r"ant0.png for class 0, and class 1 \(bee\)"):
        explain(prefers_bee, "images", "saved:maps")
    prefers_bee.class_names = NAMES[::-1]
    with pytest.raises(InputError, match="'ant' is class 0, and in this model it is class 1"):
        explain(prefers_bee, "images", "saved:maps", "bee")
    name = "saved:maps,skip_other_classes=true"
    assert scores(evaluate(name, targets="label"), name).isna().tolist() == [0, 0, 1, 1]


def test_an_evaluation_of_other_images_with_the_same_ids_is_refused():
    labels = torch.tensor([0, 1, 0])
    first, second = (
        torch.utils.data.TensorDataset(images, labels) for images in torch.rand(2, 3, 3, SIDE, SIDE)
    )
    evaluate("ixg", data=first, targets="label", out="first")
    with pytest.raises(InputError, match="scored other pixels"):
        evaluate("saved:first", data=second, targets="label")


def test_maps_that_overwrite_left_behind_do_not_count():
    write_images()
    explain(small_model(), "images", ["gradcam", "ig,steps=2"], out="maps")
    assert parse_method("saved:maps,method=ig,steps=2").explainer.signed
    with pytest.raises(InputError, match="2 methods: gradcam; ig,steps=2"):
        Saved("maps")
    explain(small_model(), "images", "saliency", out="maps", overwrite=True)
    assert Saved("maps").contents().method == "saliency"
    with pytest.raises(InputError, match="those of the last call"):
        Saved("maps", method="gradcam")
    with pytest.raises(InputError, match="Did you mean 'method'"):
        parse_method("saved:maps,metod=saliency")
    index = Path("maps/index.jsonl")
    index.write_text(index.read_text().replace('"name": "', '"name": "../', 1))
    with pytest.raises(InputError, match="Line 1 of"):
        read_maps("maps")


def test_changed_files_are_another_method_and_moved_ones_are_not():
    write_images()
    for image in IDS:
        save(f"{image[:-4]}.npy", np.eye(4))
    saved = Saved("maps")
    first = evaluate({"mine": saved}, out="run")
    shutil.copytree("maps", "moved")
    again = evaluate({"mine": Saved("moved")}, [DELETION, "sparsity"], out="run")
    assert again.table.loc["mine", DELETION] == first.table.loc["mine", DELETION]
    save("ant/ant0.npy", 1 - np.eye(4))
    with pytest.raises(InputError, match="'mine' with other settings or code"):
        evaluate({"mine": saved}, [DELETION, "sparsity"], out="run")


def test_a_methods_key_covers_its_options_its_library_and_all_that_its_code_uses(monkeypatch):
    def scaled(factor):
        return lambda model, images, targets: images * factor

    def wrapping(inner):
        return lambda model, images, targets: inner(model, images, targets).values

    def powered(model, images, targets, power=1):
        return images**power

    def with_captum(model, images, targets):
        from captum.attr import Saliency

        return Saliency(model).attribute(images, targets)

    def keys():
        functions = [scaled(2), scaled(3), powered, partial(powered, power=2), with_captum]
        functions += [wrapping(IntegratedGradients(steps=steps)) for steps in (2, 3)]
        methods = [Captum("Lime"), Captum("Lime", grid=4), Captum("KernelShap")]
        return [describe(one).key for one in (*map(Function, functions), *methods)]

    before = keys()
    assert len(set(before)) == len(before)
    assert keys() == before
    assert describe(Captum("lime", grid=8, chunk_size=2)).key == describe(Captum("Lime")).key
    for module in (library, protocol):
        monkeypatch.setattr(module, "version", lambda _: "99")
    changed = [old != new for old, new in zip(before, keys(), strict=True)]
    assert changed == [0, 0, 0, 0, 1, 0, 0, 1, 1, 1]


OWN_CODE = """
import helpers
from lightning_xai import Explainer
from lightning_xai.explainers import VAR, IntegratedGradients
from lightning_xai.metrics import Deletion

METHOD, METRIC = IntegratedGradients(steps=STEPS), Deletion(points=STEPS)


class ByGlobal(Explainer):
    def attribute(self, model, images, targets):
        return METHOD(model, images, targets).values, REFINED


class ByMetric(Explainer):
    def attribute(self, model, images, targets):
        return METRIC


class ByClassAttribute(Explainer):
    method = VAR(METHOD)

    def attribute(self, model, images, targets):
        return self.method(model, images, targets).values


class ByFunction(Explainer):
    def __init__(self):
        self.function = lambda *inputs: METHOD(*inputs).values

    def attribute(self, *inputs):
        return self.function(*inputs)


def by_module(model, images, targets):
    return helpers.METHOD(model, images, targets).values


REFINED = VAR(ByGlobal())
ALL = [ByGlobal(), ByMetric(), ByClassAttribute(), ByFunction(), Function(by_module)]
"""


def test_a_key_covers_the_settings_of_our_explainers_that_the_users_code_names(monkeypatch):
    def keys(steps):
        monkeypatch.setitem(sys.modules, "helpers", helpers := ModuleType("helpers"))
        helpers.METHOD = IntegratedGradients(steps=steps, chunk_size=len(made) + 1)
        exec(OWN_CODE, scope := {"__name__": "mine", "STEPS": steps, "Function": Function})
        made.append([describe(one).key for one in scope["ALL"]])

    made = []
    for steps in 2, 2, 3:
        keys(steps)
    assert made[0] == made[1]
    assert [old != new for old, new in zip(*made[1:], strict=True)] == [True] * 5


def test_libraries_and_functions_go_through_var_every_kind_of_metric_and_resuming():
    def times_input(model, images, targets):
        chosen = model(images.requires_grad_()).gather(1, targets[:, None])
        return torch.autograd.grad(chosen.sum(), images)[0] * (images - 0.5)

    write_images()
    rows = ["ixg", times_input, "captum:InputXGradient", "var:captum:DeepLift"]
    rows.append("pytorch_grad_cam:HiResCAM")
    evaluate(rows, images=2, out="run")
    results = evaluate(rows, [DELETION, "randomisation", "passes"], out="run")
    assert results.table.loc["var:captum:DeepLift"].notna().all()
    for name in ("times_input", "captum:InputXGradient"):
        pd.testing.assert_series_equal(scores(results, name), scores(results, "ixg"), atol=1e-4)


def test_the_command_finds_a_function_in_the_working_folder():
    write_images()
    Path("peer_methods.py").write_text(
        "def red(model, images, targets, power=1):\n    return images[:, 0] ** power\n"
    )
    model = ["--model", f"{__name__}:small_model"]
    methods = ["--method", "peer_methods:red,power=2,signed=false", "--method", "captum:DeepLift"]
    assert main(["explain", "images", *model, *methods, "--out", "maps"]) == 0
    red = np.asarray(Image.open("images/ant/ant0.png"))[..., 0] / 255
    np.testing.assert_allclose(np.load("maps/ant0.red.npy"), red**2, atol=1e-6)
    assert not read_maps("maps", methods[1])["images/ant/ant0.png"].signed
    assert Path("maps/ant0.captum:deeplift.npy").is_file()
    with pytest.raises(InputError, match="Did you mean 'power'"):
        parse_method("peer_methods:red,powr=2")


def test_all_is_every_fitting_method_once():
    names = [entry.text for entry in for_model([Entry("all"), Entry("GradCAM")], small_model())]
    assert {"GradCAM", "ig", "occlusion"} <= set(names)
    assert not {"gradcam", "rollout", "all"} & set(names)


def lines(folder):
    return [json.loads(line) for line in Path(folder, "index.jsonl").read_text().splitlines()]


def outputs_of_the_first_image(model):
    pixels = torch.from_numpy(np.array(Image.open(f"images/{IDS[0]}"))).permute(2, 0, 1) / 255
    return model.network((pixels[None] - 0.5) / 0.25)[0].detach()


def test_a_multilabel_page_lists_every_predicted_label_with_its_own_sigmoid():
    write_images(IDS[:1])
    model = small_model(4, task="multilabel")
    model.network[-1].bias.data += torch.tensor([3.0, 2, 1, -5])
    explain(model, "images", "ixg", out="maps", top=1)
    sigmoids, page = (
        outputs_of_the_first_image(model).sigmoid(),
        Path("maps/index.html").read_text(),
    )
    assert [f"{one:.1%}" in page for one in sigmoids] == [True, True, True, False]
    (line,) = lines("maps")
    assert (line["task"], line["output"]) == ("multilabel", pytest.approx(sigmoids.max()))


def test_a_regression_has_every_output_explained_and_shown_as_a_value():
    write_images(IDS[:1])
    model = small_model(task="regression")
    model.network[-1].bias.data += torch.tensor([-40.0, 700])
    explain(model, "images", "ixg", out="maps")
    values, page = outputs_of_the_first_image(model), Path("maps/index.html").read_text()
    assert [line["output"] for line in lines("maps")] == pytest.approx(values.tolist())
    assert f"ant ({values[0]:.4g})" in page
    assert "%" not in page.partition("<article")[2]


def test_a_config_names_them_all_and_a_stored_one_runs_no_function_unasked(capsys):
    write_images()
    explain(small_model(), "images", "ixg", out="maps")
    Path("peer_config.py").write_text("def red(model, images, targets):\n    return images[:, 0]\n")
    lime = {"class_path": "captum:Lime", "init_args": {"grid": 2, "n_samples": 8}, "name": "lime"}
    plan = {
        "classifier": f"{__name__}:small_model",
        "explainers": ["peer_config:red", "saved:maps", lime],
        "metrics": [DELETION, "passes"],
    }
    data = {"class_path": "Folder", "init_args": {"root": "images", "num_workers": 0}}
    Path("mine.yaml").write_text(json.dumps({"data": data, "evaluation": plan}))
    assert main(["evaluate", "--config", "mine.yaml", "--run_dir", "run"]) == 0
    table = lx.load_results("run").table
    assert table.loc["lime", "passes"] == 8
    assert np.isnan(table.loc["saved:maps", "passes"])
    resume = ["evaluate", "--run_dir", "run", "--resume", "--imports", __name__]
    assert main(resume) == 2
    assert "--imports peer_config" in capsys.readouterr().err
    save("ant0.ixg.npy", np.eye(SIDE))
    before = scores(lx.load_results("run"), "saved:maps").dropna()
    assert main([*resume, "--imports", "peer_config"]) == 0
    after = scores(lx.load_results("run"), "saved:maps").dropna()
    assert (after != before).tolist() == [True, False, False, False]


def test_an_evaluations_maps_of_several_labels_are_read_back_for_one_channel():
    model = lx.Classifier(network(3, 1), [0.5], [0.25], (SIDE, SIDE), task="multilabel")
    labels = torch.tensor([[1.0, 0, 1], [0, 0, 0], [0, 1, 0]])
    data = torch.utils.data.TensorDataset(torch.rand(3, 1, SIDE, SIDE), labels)
    run = partial(lx.evaluate, model, data, metrics=DELETION, targets="label", progress=False)
    live = run("captum:DeepLift", out="first")
    assert [one.targets.tolist() for one in read_maps("first").values()] == [[[0, 2]], [[1]]]
    again = scores(run("saved:first"), "saved:first")
    pd.testing.assert_series_equal(again, scores(live, "captum:DeepLift"))


@pytest.mark.parametrize("dtype", [">f8", "f2", "u1", "i8", "?"])
def test_arrays_are_read_whatever_their_type_and_order(dtype):
    write_images(IDS[:1])
    values = np.tri(4, 6)
    save("ant0.npy", np.asfortranarray(values.astype(dtype)))
    Path("maps/._ant0.npy").write_bytes(b"what macOS leaves")
    assert (
        explain(small_model(), "images", "saved:maps")["saved:maps"].values[0, 0].tolist()
        == values.tolist()
    )
