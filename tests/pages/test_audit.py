"""audit.html in a browser, of pictures whose colour is their class, with given findings."""

import json
import os
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import lightning_xai as lx
from lightning_xai.auditing import page as pages
from lightning_xai.auditing.findings import Effect, Finding
from lightning_xai.auditing.giveaways import check_data
from lightning_xai.auditing.mistakes import find_mistakes
from lightning_xai.auditing.predictions import predict
from lightning_xai.evaluation.pairing import load_pair
from lightning_xai.results import gallery
from tests.pages.visits import HOSTILE, NARROW, extent, pixels

NAMES = [HOSTILE[0], "__proto__", HOSTILE[2]]
# Where each 96 × 48 picture has a white mark. The model sees the square in its middle.
MARK = (30 / 96, 6 / 48, 42 / 96, 18 / 48)
MARK_MAP = np.pad(np.ones((4, 4), np.float32), ((2, 10), (2, 10)))
EFFECT = Effect(40, 3.0, 0.5, (2.0, 3.0), 0.75, 0.05, 1e-6)
# Images of the first class that have the second's colour, or the third's.
WRONG = {0: 1, 3: 1, 6: 2}
METHOD = {"signed": False, "contrast_signed": True, "contrast": HOSTILE[1], "caveat": None}


def audited(folder, task="multiclass"):
    """Return the arguments of write_page, but for the path."""
    files = [re.sub(r"[/\\]", "", f"{at:02d} {HOSTILE[at % 6]}.png") for at in range(18)]
    for at, name in enumerate(files):
        picture = np.random.default_rng(at).integers(30, size=(48, 96, 3), dtype=np.uint8)
        picture[..., WRONG.get(at, at % 3)] += 120 + at
        picture[6:18, 30:42] = 255
        Image.fromarray(picture).save(folder / name)
    labels = {"label": NAMES * 6}
    if task != "multiclass":
        values = np.tile(np.eye(3, dtype=int), (6, 1)) * (1 if task == "multilabel" else 7.5)
        labels = dict(zip(NAMES, values.T, strict=True))
    pd.DataFrame({"path": files} | labels).to_csv(folder / "labels.csv", index=False)
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    network[2].weight.data, network[2].bias.data = 10 * torch.eye(3), torch.full((3,), -3.0)
    options = {"mean": [0] * 3, "std": [1] * 3, "class_names": NAMES, "task": task}
    model = lx.load_classifier(network, image_size=16, **options)
    model, data = load_pair(model, folder / "labels.csv")
    predictions, images = predict(model, data)
    ids, name = predictions.ids, next(one for one in predictions.class_names if NAMES[0] in one)

    mark = Finding(name, "mark", HOSTILE[1], [HOSTILE[5]], EFFECT, None, summary=HOSTILE[2])
    mark = replace(mark, regions=dict.fromkeys(ids[:5], MARK), examples=ids[:2], confirmed=True)
    mark.frequency = {name: (2, 6), NAMES[1]: (0, 6)}
    findings = [
        replace(mark, flagged=True),
        replace(mark, kind="concept", title="A face", regions={ids[7]: MARK}, examples=[ids[7]]),
        replace(mark, title="An unused mark", confirmed=False),
        replace(mark, kind="concept", title="A guess", confirmed=False),
    ]
    methods = [METHOD | {"title": "constructor"}, METHOD | {"title": "b", "caveat": HOSTILE[0]}]
    audit = {
        "verdict": "flagged",
        "headline": HOSTILE[0],
        "tested": ["All of this."],
        "not_tested": ["None of that."],
        "findings": [finding.stored() for finding in findings],
        "model": {"name": "</title>" + os.fsdecode(b"\xff"), "assumptions": [HOSTILE[1]]},
        "data": {"name": HOSTILE[1]},
        "performance": find_mistakes(predictions).stored(),
        "giveaways": check_data(data, predictions, images).stored(),
        "maps": {"methods": methods, "notes": []},
        "changes": {"baseline": HOSTILE[0], "summary": ["It is better."]},
    }
    kinds = ["predicted"] if task == "regression" else ["predicted", "true", "contrast"]
    maps = dict.fromkeys((0, 1), dict.fromkeys(kinds, MARK_MAP))
    return json.loads(json.dumps(audit)), predictions, images, lambda _: maps


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return audited(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def written(arguments, tmp_path_factory):
    pages.write_page(path := tmp_path_factory.mktemp("audit") / "audit.html", *arguments)
    return path


def numbers(seen):
    return sorted(int(name[:2]) for name in seen.names())


def test_the_page_reads_in_order_and_keeps_names_as_text(written, arguments, visit, width):
    seen = visit(written, width)
    text = seen.page.locator("body").text_content()
    order = [HOSTILE[0], "All of this.", "None of that.", "It is better.", "Flagged findings"]
    order += ["75%", "[60,", "+2.50 [+2.00,", "A face", "An unused mark", "1 other candidate"]
    order += ["Confusion matrix", "What the files give away", "Every image"]
    places = [text.index(part) for part in order]
    assert places == sorted(places)
    assert "A guess" not in text
    assert seen.page.title() == "Audit of </title>\\xff"
    assert sorted(seen.names()) == arguments[1].ids
    assert [int(name[:2]) for name in seen.names()[:3]] == [6, 3, 0]
    assert len(seen.filters()) == 6
    assert seen.fits()


def test_findings_classes_and_cells_lead_to_their_images(written, visit, width):
    seen = visit(written, width)
    links = {
        "#finding-1 p a": range(5),
        "#finding-1 .classes a": [0, 3],
        "#finding-2 a": [7],
        ".by-class tbody tr:first-child th a": range(0, 18, 3),
        ".by-class tbody tr:first-child td a": [0, 3, 6],
        ".matrix td.wrong a:text-is('2')": [0, 3],
        ".matrix td.right a:text-is('3')": [9, 12, 15],
        "#mistakes > p a >> nth=0": [0, 3, 6],
    }
    for link, images in links.items():
        seen.page.locator(link).press("Enter")
        assert numbers(seen) == list(images)
        assert seen.focused() == seen.names()[0]
    assert 0 <= seen.page.locator(".filters").bounding_box()["y"] < 200
    said, true = NAMES[2], NAMES[0]
    captions = [f"Predicted: {said}", f"True: {true}", f"Why {said} and not {true}"]
    assert seen.cards.first.locator("small").all_text_contents() == captions
    seen.choose("Maps", "b")
    assert seen.cards.get_by_text("Not to be trusted").count() == 9
    seen.cards.first.get_by_role("button").press("Enter")
    assert seen.large.locator("small").all_text_contents() == 2 * captions
    assert seen.large.locator(".diverging").count() == 2


def test_regions_and_maps_lie_on_the_mark_in_a_cropped_picture(written, visit):
    seen = visit(written)

    def outline(shown):
        return extent((shown[..., 0] < 40) & (shown[..., 1:].min(2) > 200))

    crop = pixels(seen.page.locator("#finding-1 .frame").first)
    white = extent(np.pad(crop[4:-4, 4:-4].min(2) > 200, 4))
    assert outline(crop) == pytest.approx(white, abs=0.05)
    assert 0.1 < white[0] < white[2] < 0.9
    seen.page.locator("#finding-1 p a").click()
    assert outline(pixels(seen.cards.first.locator(".frame"))) == pytest.approx(MARK, abs=0.04)
    seen.choose("Concept", "Any")
    seen.choose("Maps", "constructor")
    seen.page.get_by_role("slider").fill("100")
    shown = pixels(seen.cards.first.locator(".frame:has(img)").first)
    assert extent((shown[..., 1] > 170) & (shown[..., 2] < 140)) == pytest.approx(MARK, abs=0.04)


@pytest.mark.parametrize(
    ("task", "wrong", "label", "expected"),
    [
        ("multilabel", "Mistakes", "__proto__", range(1, 18, 3)),
        ("regression", "Largest errors", "high __proto__", range(1, 18, 3)),
    ],
)
def test_other_tasks(task, wrong, label, expected, tmp_path, visit):
    pages.write_page(tmp_path / "audit.html", *audited(tmp_path, task))
    seen = visit(tmp_path / "audit.html", NARROW)
    seen.choose("Class", label)
    assert numbers(seen) == list(expected)
    seen.page.locator("#mistakes > p a").first.click()
    assert seen.menu("Show").locator(":checked").text_content() == wrong
    assert set(numbers(seen)) in ({0, 3, 6}, {0}, {3}, {6})
    assert seen.fits()


def test_an_audit_that_could_test_nothing(arguments, tmp_path, visit):
    audit, *others = arguments
    audit = audit | {"verdict": "too_few_images", "findings": [], "tested": [], "changes": None}
    audit["maps"] = {"methods": [], "notes": []}
    pages.write_page(tmp_path / "audit.html", audit, *others[:2], lambda _: None)
    seen = visit(tmp_path / "audit.html")
    assert "No class was searched" in seen.page.locator(".verdict").inner_text()
    assert "Concept" not in seen.filters()
    assert seen.page.get_by_role("slider").count() == 0
    for link in seen.page.locator("nav a").all():
        assert seen.page.locator(link.get_attribute("href")).count() == 1


def test_a_large_audit_keeps_its_crops_inside_and_its_mistakes_in_the_gallery(
    arguments, tmp_path, visit, monkeypatch
):
    monkeypatch.setattr(gallery, "INSIDE_MEGABYTES", 0)
    monkeypatch.setattr(pages, "MOST_CARDS", 6)
    pages.write_page(tmp_path / "audit.html", *arguments)
    assert {path.name for path in tmp_path.iterdir()} == {"audit.html", pages.PICTURES}
    seen = visit(tmp_path / "audit.html")
    assert numbers(seen) == [0, 1, 2, 3, 4, 6]
    assert "6 of the 18 images" in seen.page.locator("#gallery").inner_text()
    crops = seen.page.locator(".crops img").evaluate_all("all => all.map(one => one.src)")
    assert {address[:5] for address in crops} == {"data:"}


def test_a_matrix_of_a_thousand_classes_keeps_the_commonest_confusions_and_their_totals():
    random = np.random.default_rng(0)
    counts = Counter({(f"c{at}", f"c{at}", False): 40 for at in range(1000)})
    counts.update((f"c{a}", f"c{b}", False) for a, b in random.integers(1000, size=(9000, 2)))
    counts.update({("c7", "c900", False): 30, ("c500", "c7", True): 20})
    keys = ("label", "predicted", "outside", "images")
    matrix = pages.confusion_matrix(
        [dict(zip(keys, (*k, n), strict=True)) for k, n in counts.items()]
    )
    assert (matrix.labels[:3], len(matrix.labels)) == (["c7", "c900", "c500"], 16)
    assert matrix.cells["c500", matrix.columns[-1]] == 20
    for label in matrix.labels:
        shown = sum(matrix.cells[label, column] for column in matrix.columns) + matrix.rest[label]
        assert shown == sum(count for cell, count in counts.items() if cell[0] == label)
