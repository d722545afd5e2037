"""Figures and LaTeX tables for a paper."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import lightning_xai as lx
from lightning_xai.evaluation.registry import EXPLAINERS, metric_classes
from lightning_xai.results.headings import HEADINGS
from lightning_xai.viz import overlay

METHODS = ["saliency", "ixg", "var:ixg"]


@pytest.fixture(scope="module")
def subject():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    model = lx.Classifier(network, image_size=(16, 16), class_names=["a $cat$", "dog", "fox"])
    return model, torch.rand(10, 3, 16, 16)


@pytest.fixture(scope="module")
def explanations(subject):
    return lx.explain(*subject, METHODS, targets=[0, 1], progress=False)


@pytest.fixture(scope="module")
def results(subject):
    model, images = subject
    data, metrics = TensorDataset(images, torch.arange(10) % 3), ["insertion_minus_deletion"]
    return lx.evaluate(model, data, METHODS, metrics, progress=False)


def texts(figure):
    return [text.get_text().replace("\n", " ") for text in figure.texts]


def test_every_method_and_metric_has_a_printed_name():
    assert {*EXPLAINERS, *metric_classes()} - {"swapped"} <= HEADINGS.keys()


def test_each_cell_shows_the_map_of_its_row_and_column(explanations):
    figure = explanations.figure(images=[4, "image-2"], methods=["ixg", "saliency"])
    probability = explanations.probabilities[2, 1]
    assert texts(figure)[:3] == ["Image", "Input × Gradient", "Saliency"]
    assert texts(figure)[-1] == f"dog {probability:.1%}"
    *cells, unsigned, signed = (np.asarray(axes.images[0].get_array()) for axes in figure.axes)
    assert len(cells) == 4 * 3
    picture = Image.fromarray(cells[9])
    assert (cells[10] == overlay(picture, explanations["ixg"].values[2, 1], signed=True)).all()
    assert (cells[11] == overlay(picture, explanations["saliency"].values[2, 1])).all()
    assert signed[0, 0].argmax() == 2
    assert signed[0, -1].argmax() == 0
    assert unsigned[0, 0].sum() < unsigned[0, -1].sum()


def test_the_files_have_the_width_that_was_asked_for(explanations, tmp_path):
    words = {"captions": {"image-0": "Mine"}, "names": {"ixg": "Ours"}, "width": 3.25}
    figure = explanations.figure(tmp_path / "maps.png", [0], **words)
    assert {"Mine", "Ours"} <= set(texts(figure))
    with Image.open(tmp_path / "maps.png") as picture:
        assert picture.width == pytest.approx(3.25 * 300, abs=1)
    explanations.figure(tmp_path / "new" / "maps.pdf", [0])
    content = (tmp_path / "new" / "maps.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "maps.docx"}, r"\.pdf, \.png"),
        ({"captions": ["one"]}, "12 rows"),
        ({"captions": {"image-9": "x"}}, "not drawn"),
        ({"names": {"igx": "x"}}, "Give any of"),
        ({"width": 1}, "do not fit"),
    ],
)
def test_bad_choices_are_refused(explanations, options, message):
    with pytest.raises(lx.InputError, match=message):
        explanations.figure(**options)


def test_an_evaluations_examples_make_a_figure(results):
    figure = results.figure(names={"ixg": "Ours"})
    assert texts(figure)[:4] == ["Image", "Saliency", "Ours", "Input × Gradient + VAR"]
    with pytest.raises(lx.InputError, match="whose pictures the evaluation keeps"):
        results.figure(images=["cat.jpg"])


def test_a_table_has_headings_a_caption_and_a_label(results, tmp_path):
    latex = results.latex("50% of R&D.", "tab:my_pets", {"saliency": "Ours"})
    assert r"\caption{50\% of R\&D. 10 test images" in latex
    assert re.findall(r"\\label\{(.*?)\}", latex) == ["tab:my_pets", "tab:my_pets-2"]
    for words in ("{Ours}", r"{Input $\times$ Gradient + VAR}", "{Insertion $-$}", "{Random (con"):
        assert words in latex
    assert "documentclass" not in latex
    results.report(tmp_path)
    assert r"\label{tab:sequential-on-" in (tmp_path / "table.tex").read_text()
    with pytest.raises(lx.InputError, match="label is"):
        results.latex(label="a}b")
