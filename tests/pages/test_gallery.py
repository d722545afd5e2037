"""The gallery in a browser, on explain's page and on the report."""

import os
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import lightning_xai as lx
from lightning_xai.core import Explainer, InputError
from lightning_xai.explanations.output import Output
from lightning_xai.results import gallery
from lightning_xai.results.gallery import Card, Layer
from lightning_xai.results.report import write_report
from lightning_xai.viz import overlay
from tests.pages.visits import HOSTILE, extent, pixels
from tests.results.fake_runs import evaluated, noisy

RAMP = np.linspace(-1, 1, 49).reshape(7, 7)


class Redness(Explainer):
    signed = False

    def attribute(self, model, images, targets):
        return (images[:, :1] - images[:, 1:2]).relu()


def model():
    """Each class is a channel, and its logit is ten times that channel's mean."""
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    network[2].weight.data = 10 * torch.eye(3)
    options = {"mean": [0] * 3, "std": [1] * 3}
    return lx.load_classifier(network, image_size=32, class_names=HOSTILE[:3], **options)


def write(folder, cards):
    output = Output(folder, {}, [], {})
    with output.writing([], [], True, list):
        line = dict.fromkeys(("target", "class", "caveat"))
        output.add_picture("first.png", Image.new("RGB", (1, 1)), line)
        for card in cards:
            output.add_card(card)
    return folder / "index.html"


def numbered(count):
    for at in range(count):
        yield Card(
            f"Folder/{at:03d}.png",
            Image.new("RGB", (40, 30), (at % 256, 99, 200)),
            [Layer("one", "", RAMP), Layer("two", "", RAMP.T, signed=True)],
            labels=[HOSTILE[at % 6]],
            predicted=[HOSTILE[at % 5]],
            tags=["Mistakes"] if at % 6 != at % 5 else [],
            confidence=at % 100 / 100,
        )


def named(numbers):
    return [f"Folder/{at:03d}.png" for at in numbers]


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    return write(tmp_path_factory.mktemp("hundred"), numbered(100))


def test_filters_combine_and_clear(hundred, visit, width):
    seen = visit(hundred, width)
    assert (seen.names(), seen.status()) == (named(range(48)), "100 images, showing 1–48")
    assert seen.page.locator("article").count() == 48
    assert set(seen.options("Class")) == {"Any", *HOSTILE}
    for at, name in enumerate(HOSTILE):
        seen.choose("Class", name)
        assert seen.names() == named(range(at, 100, 6))
    seen.choose("Class", "__proto__")
    seen.choose("Show", "Mistakes")
    assert seen.names() == named(at for at in range(3, 100, 6) if at % 5 != 3)
    seen.choose("Predicted", "constructor")
    assert seen.names() == named([9, 39, 69, 99])
    seen.page.get_by_label("Least confidence").fill("39")
    seen.page.get_by_label("Greatest confidence").fill("69")
    assert (seen.names(), seen.status()) == (named([39, 69]), "2 of 100 images")
    seen.page.get_by_role("searchbox").fill("06 fOLDER")
    assert seen.names() == named([69])
    assert seen.fits()
    seen.page.get_by_role("searchbox").fill(".*")
    assert (seen.names(), seen.status()) == ([], "None of 100 images")
    seen.page.get_by_role("button", name="Clear filters").click()
    seen.page.get_by_label("Greatest confidence").fill("0")
    assert seen.names() == named([0])


def test_the_keyboard_alone_is_enough(hundred, visit, width):
    seen = visit(hundred, width)
    seen.press("Tab", "0", "Enter", "Tab", "ArrowDown")
    mistakes = named(at for at in range(100) if at % 6 != at % 5)
    assert seen.names() == mistakes[:48]
    seen.press(*["Tab"] * 5, "End")
    assert seen.cards.first.locator("figure b").all_text_contents() == ["two"]
    seen.press("Tab", "Home", "ArrowRight")
    assert seen.page.get_by_role("slider", name="Opacity").input_value() == "5"
    seen.press("Tab", "Tab", "Tab", "Enter", "Enter")
    assert seen.names() == mistakes[48:]
    seen.press("Tab", "ArrowRight")
    assert seen.focused() == mistakes[49]
    seen.press("Enter", "ArrowLeft", "ArrowLeft")
    assert seen.focused() == "Close"
    assert seen.large.locator(".name").text_content() == mistakes[47]
    assert seen.large.locator("figure b").all_text_contents() == ["one", "two"]
    assert seen.large.get_by_role("slider").input_value() == "5"
    assert seen.large.evaluate("one => one.scrollWidth <= one.clientWidth")
    seen.press("Escape")
    # The browser first gives the focus back to the image that was opened.
    seen.page.locator(".window .name:focus", has_text=mistakes[47]).wait_for()
    assert (seen.focused(), seen.names()) == (mistakes[47], mistakes[:48])
    nameless = seen.page.locator("body").aria_snapshot()
    for role in ("button", "combobox", "slider", "spinbutton", "searchbox", "img"):
        assert f'- {role} "' in nameless
        assert f"- {role}:" not in nameless
        assert f"- {role}\n" not in nameless


def test_the_focus_stays_with_a_reader_who_is_faster_than_the_page(hundred, visit):
    seen = visit(hundred)
    seen.page.add_init_script(
        "new MutationObserver(() => {"
        "  const title = document.querySelector('h1');"
        "  if (title) Object.assign(title, { tabIndex: 0 }).focus();"
        "}).observe(document, { childList: true, subtree: true })"
    )
    seen.page.reload()
    seen.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done, 50)))")
    assert seen.focused() == seen.page.locator("h1").text_content()
    assert seen.faults == []


@pytest.mark.parametrize(("method", "values"), [("one", RAMP), ("two", RAMP.T)])
def test_a_map_looks_like_its_overlay_and_fades_into_the_picture(method, values, hundred, visit):
    seen = visit(hundred)
    seen.choose("Maps", method)
    frame = seen.cards.first.locator(".frame:visible")
    shown = pixels(frame)
    picture = Image.new("RGB", shown.shape[1::-1], (0, 99, 200))
    expected = np.asarray(overlay(picture, values, signed=method == "two"))
    assert np.abs(shown - expected)[4:-4, 4:-4].mean() < (5 if method == "one" else 20)
    seen.page.get_by_role("slider").fill("0")
    assert np.abs(pixels(frame) - (0, 99, 200))[4:-4, 4:-4].max() < 5
    seen.choose("Maps", "None")
    assert seen.cards.locator("img").count() == 0


def test_explain_draws_a_map_of_its_crop_in_the_right_place(tmp_path, visit):
    picture = np.full((64, 160, 3), 90, np.uint8)
    picture[8:24, 56:72] = (255, 0, 0)
    lx.explain(model(), picture, Redness(), out=tmp_path, resize="crop", progress=False)
    seen = visit(tmp_path / "index.html")
    assert (seen.filters(), seen.status()) == ([], "1 image")
    seen.page.get_by_role("slider").fill("100")
    seen.cards.locator(".stage").last.click()
    shown = pixels(seen.large.locator(".frame").last)
    assert shown.shape[1] / shown.shape[0] == pytest.approx(2.5, abs=0.05)
    is_yellow = (shown[..., 1] > 170) & (shown[..., 2] < 140)
    assert extent(is_yellow) == pytest.approx([56 / 160, 8 / 64, 72 / 160, 24 / 64], abs=0.03)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="Other systems refuse these names.")
def test_explain_keeps_names_as_text(tmp_path, visit, width, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [name.replace("/", "") for name in HOSTILE] + [os.fsdecode(b"caf\xe9")]
    for at, name in enumerate(names):
        colour = np.roll([100 + 20 * at, 0, 0], at)
        Image.new("RGB", (32, 32), tuple(colour)).save(f"{name}.png")
    Path("<b>.png").write_text("no picture")
    files = [f"{name}.png" for name in [*names, "<b>"]]
    lx.explain(model(), files, {HOSTILE[1]: Redness()}, out=tmp_path / "out", progress=False)
    seen = visit(tmp_path / "out/index.html", width)
    assert seen.names() == [*files[:6], "caf\\xe9.png"]
    assert seen.filters() == ["Name", "Predicted", "Confidence, in percent"]
    assert "<b>.png" in seen.page.locator(".skipped").inner_text()
    seen.choose("Maps", HOSTILE[1])
    seen.choose("Predicted", HOSTILE[0])
    assert seen.names() == [files[0], files[3], "caf\\xe9.png"]
    assert seen.cards.get_by_text("The map is constant.").count() == 3
    seen.page.get_by_role("searchbox").fill("\\xe9")
    assert seen.names() == ["caf\\xe9.png"]
    assert seen.fits()


def test_each_gallery_of_a_report_has_its_own_controls(tmp_path, visit, width):
    for name in "ab":
        scores = {method: {"inside": noisy(0.5)} for method in HOSTILE[:4]}
        options = {"labels": HOSTILE[:4], "examples": 6, "wrong": {1: 0.6, 4: 0.99}}
        evaluated(tmp_path / name, scores, digest=name, **options)
    write_report([tmp_path], tmp_path / "out")
    seen = visit(tmp_path / "out/report.html", width)
    first, second = seen.page.locator(".gallery").all()
    order = [f"test/0000{at}" for at in (4, 1, 0, 2, 3, 5)]
    assert (seen.names(), seen.fits()) == (2 * order, True)
    second.get_by_role("combobox", name="Show").select_option(label="Mistakes")
    assert seen.names() == order + order[:2]
    first.get_by_role("combobox", name="Class").select_option(label=HOSTILE[1])
    first.get_by_role("combobox", name="Maps").select_option(label="__proto__")
    assert seen.names() == [order[1], order[5], *order[:2]]
    assert first.locator(".window figure b").all_text_contents() == ["__proto__"] * 2
    first.get_by_role("slider").press("Home")
    assert second.get_by_role("slider").input_value() == "60"
    first.get_by_role("button", name=order[1]).press("Enter")
    assert seen.large.locator("figure b").all_text_contents() == HOSTILE[:4]
    assert f"predicts “{HOSTILE[2]}” (60%)" in seen.large.inner_text()
    shown = pixels(seen.large.locator(".frame").first)
    is_cyan = np.abs(shown - (0, 255, 255)).max(2) < 12
    assert is_cyan[:, len(shown) // 4 :][:, :3].mean() > 0.1
    assert seen.fits()


def test_a_sheet_takes_a_row_and_is_left_to_the_larger_view_of_one_method(tmp_path, visit):
    card = next(numbered(1))
    card.sheets.append((Layer("one", "each depth", None), Image.new("RGB", (1400, 130))))
    seen = visit(write(tmp_path, [card]))
    assert seen.cards.get_by_alt_text("each depth").bounding_box()["width"] > 1000
    seen.choose("Maps", "one")
    assert seen.cards.locator("img").count() == 1
    seen.cards.get_by_role("button").click()
    assert seen.large.get_by_alt_text("each depth").is_visible()
    assert seen.fits()


def test_a_page_that_is_cut_off_shows_its_whole_cards(hundred, tmp_path, visit):
    content = hundred.read_bytes()
    start = content.index(b"Folder/007")
    for end in (start, content.index(b"<figure", start)):
        (tmp_path / "cut.html").write_bytes(content[:end])
        seen = visit(tmp_path / "cut.html")
        assert seen.names() == named(range(7))
        said = "getComputedStyle(document.querySelector('header'), '::after').content"
        assert "unfinished" in seen.page.evaluate(said)
    assert visit(hundred).page.evaluate(said) == "none"


def test_a_page_that_is_still_loading_lays_out_no_card(hundred, tmp_path, visit):
    (tmp_path / "slow.html").write_text(
        re.sub("<script>.*</script>", "", hundred.read_text(), flags=re.S)
    )
    assert visit(tmp_path / "slow.html").page.locator("main").bounding_box()["height"] < 100


def test_without_scripts_every_image_is_listed(hundred, visit):
    page = visit(hundred, java_script_enabled=False).page
    assert page.locator("article:visible .name").all_text_contents() == named(range(100))
    assert page.locator("img:visible").count() == 200
    assert page.locator("select:visible").count() == 0


def test_pictures_past_the_limit_lie_beside_the_page(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(gallery, "INSIDE_MEGABYTES", 0.02)
    write(tmp_path / "out", numbered(40))
    page = shutil.move(tmp_path / "out", tmp_path / "moved #1") / "index.html"
    assert page.read_text().count("data:image/jpeg") < 30
    seen = visit(page)
    assert "index-pictures" in seen.page.locator(".beside").inner_text()
    assert np.abs(pixels(seen.cards.last.locator(".frame").first)[20, 20] - (39, 99, 200)).max() < 5
    assert seen.cards.last.locator("img").first.evaluate("one => one.naturalWidth") == 64


def test_the_pictures_beside_a_page_are_no_inputs_and_go_with_it(tmp_path, monkeypatch):
    Image.new("RGB", (32, 32), "red").save(tmp_path / "a.png")
    beside, options = tmp_path / "out/index-pictures", {"overwrite": True, "progress": False}
    with monkeypatch.context() as patch:
        patch.setattr(gallery, "INSIDE_MEGABYTES", 0)
        lx.explain(model(), tmp_path, Redness(), out=beside.parent, **options)
    assert list(beside.iterdir())
    (beside / "mine.txt").touch()
    assert len(lx.explain(model(), tmp_path, Redness(), out=beside.parent, **options).ids) == 1
    assert [path.name for path in beside.iterdir()] == ["mine.txt"]
    shutil.rmtree(beside)
    beside.touch()
    with pytest.raises(InputError, match="folder for a large page's pictures"):
        lx.explain(model(), tmp_path, Redness(), out=beside.parent, **options)


def test_writing_takes_no_more_memory_for_more_cards(tmp_path):
    peaks = []
    for count in (1, 20, 400):
        tracemalloc.start()
        write(tmp_path / str(count), numbered(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (tmp_path / "400/index.html").stat().st_size / 10
