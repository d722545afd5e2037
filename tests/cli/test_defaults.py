"""A name on the command line means what its class means in Python, with no settings given."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import Trainer

from lightning_xai import Explainer, InputError
from lightning_xai.data import Grid, Synthetic
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.protocol import describe
from lightning_xai.evaluation.registry import (
    EXPLAINERS,
    Entry,
    build_explainers,
    build_metrics,
    metric_classes,
    parse_method,
)
from lightning_xai.evaluation.scoring import for_images
from lightning_xai.explainers import VAR, InputXGradient, Random
from lightning_xai.metrics import MacroIoU, Sparsity, Swapped
from tests.explainers.subjects import convnet


@dataclass(kw_only=True)
class Frugal(Explainer):
    chunk_size: int = 2

    def attribute(self, model, images, targets):
        return images[:, :1]


def test_every_method_has_its_classs_defaults_in_both_commands():
    in_python = {name: cls() for name, cls in EXPLAINERS.items()} | {f"{__name__}.Frugal": Frugal()}
    in_python |= {f"var:{name}": VAR(one) for name, one in in_python.items() if one.class_specific}
    for name, expected in in_python.items():
        (evaluated,) = build_explainers([Entry(name)], seed=0).values()
        for found in (evaluated, parse_method(name).explainer):
            assert (type(found), vars(found)) == (type(expected), vars(expected))


@pytest.mark.parametrize("side", [32, 224])
def test_every_metric_has_its_classs_defaults(side):
    plain = {name: cls() for name, cls in metric_classes().items() if name != "swapped"}
    in_python = for_images(plain | {"swapped:macro_iou": Swapped(MacroIoU())}, side)
    for name, expected in in_python.items():
        (found,) = build_metrics([Entry(name)], seed=0, image_size=side).values()
        assert describe(found) == describe(expected)
        assert getattr(found, "chunk_size", None) == getattr(expected, "chunk_size", None)


def test_an_evaluation_in_python_settles_what_depends_on_the_data_as_the_command_does():
    rows = {"var": VAR(InputXGradient()), "top": VAR(InputXGradient(), classes="top")}
    rows |= {"three": VAR(InputXGradient(), top=3), "drawn": Random(grid=(8, 8))}
    data = Grid(Synthetic(test_size=16, image_size=16))
    columns = {"iou": MacroIoU(), "sparsity": Sparsity(negatives="abs")}
    evaluation = Evaluation(convnet(classes=8), data, rows, columns, "out")
    Trainer(logger=False, enable_progress_bar=False).test(evaluation, verbose=False)
    protocol = json.loads(Path("out/protocol.json").read_text())
    classes = [protocol["explainers"][row]["settings"]["classes"] for row in list(rows)[:3]]
    assert classes == ["given", "top", "top"]
    assert [column["settings"]["patch_size"] for column in protocol["metrics"].values()] == [4, 4]
    assert (rows["var"].classes, columns["iou"].patch_size) == ("top", None)
    scores = pd.read_parquet("out/scores.parquet").groupby("explainer").value.agg(list)
    assert scores["random"] == scores["drawn"]


@pytest.mark.parametrize(
    ("default", "other"),
    [
        ("lrp", "lrp,oriented=false"),
        ("var:ixg", "var,rescale=false:ixg"),
        ("rise", "rise,centred=false"),
        ("tis", "tis,centred=false"),
        ("attngradcam", "attngradcam,pooled=true"),
        ("gbp", "gbp,absolute=false"),
        ("var:guidedgradcam", "var:guidedgradcam,absolute=false"),
        ("random", "random,grid=null"),
    ],
)
def test_the_papers_forms_are_recorded_apart_from_the_defaults(default, other):
    first, second = (describe(parse_method(text).explainer).stored() for text in (default, other))
    assert first["recipe"] != second["recipe"]


def test_options_in_two_places_are_refused_and_not_dropped():
    with pytest.raises(InputError, match="in one place"):
        Entry.read({"class_path": "ig,steps=4", "init_args": {"baseline": 0}})
    entry = Entry.read({"class_path": "var,top=3:ig", "init_args": {"steps": 4}})
    (var,) = build_explainers([entry], seed=0).values()
    assert (var.top, var.explainer.steps) == (3, 4)
