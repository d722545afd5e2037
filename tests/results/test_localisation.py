import re

import numpy as np
import pytest

from lightning_xai.results.report.localisation import find_hotspot
from tests.results.fake_runs import EVEN, OBJECT, evaluated, noisy


def gathered(share, rows, columns):
    cells = np.zeros((16, 16))
    cells[rows, columns] = 1
    return (1 - share) * EVEN + share * cells / cells.sum()


MARK = gathered(0.5, slice(0, 2), slice(0, 2))


def inside(images=32, **means):
    return {n: {"inside": noisy(m, images, at)} for at, (n, m) in enumerate(means.items())}


@pytest.mark.parametrize(
    ("rows", "columns", "place"),
    [
        (slice(0, 2), slice(0, 2), "the top left corner"),
        (slice(14, 16), slice(0, 2), "the bottom left corner"),
        (slice(7, 9), slice(14, 16), "the right of the image"),
    ],
)
def test_a_hotspot_is_found_and_placed(rows, columns, place):
    spot = find_hotspot(gathered(0.3, rows, columns), OBJECT)
    assert (spot.box, spot.place) == ((rows.start, columns.start, 2), place)
    assert spot.share == pytest.approx(0.3 + 0.7 * 4 / 256)


@pytest.mark.parametrize(
    ("mean_map", "mean_mask"),
    [
        (EVEN, OBJECT),
        (0 * EVEN, OBJECT),
        (gathered(0.05, slice(0, 2), slice(0, 2)), OBJECT),
        (gathered(0.9, slice(4, 6), slice(4, 6)), OBJECT),
        (gathered(0.9, slice(7, 9), slice(7, 9)), 0 * OBJECT),
        (MARK, np.full((16, 16), 0.25)),
    ],
    ids=["even", "empty", "faint", "part of the object", "middle, no masks", "objects anywhere"],
)
def test_no_hotspot(mean_map, mean_mask):
    assert find_hotspot(mean_map, mean_mask) is None


@pytest.mark.parametrize(
    ("scores", "options", "level", "said"),
    [
        (
            inside(a=0.1, b=0.3),
            {"mean_maps": {"a": MARK, "b": MARK}},
            "alert",
            "top left corner, away",
        ),
        (
            inside(a=0.7, b=0.7, c=0.7),
            {"mean_maps": {"a": MARK}},
            "measured",
            "falls on the object. That does not rule out",
        ),
        (
            inside(a=0.7, random=0.25),
            {"mean_maps": {"random": MARK}},
            "measured",
            "falls on the object. That does not rule out",
        ),
        (inside(a=0.4, centre=0.3), {}, "measured", "favours the object"),
        (inside(a=0.4, centre=0.5), {}, "unclear", "no more than a centred blob"),
        (inside(a=0.25, b=0.2), {}, "unclear", "does not significantly favour"),
        (inside(4, a=0.1), {"mean_maps": {"a": MARK}}, "unclear", "Too few images"),
        (
            inside(a=np.nan),
            {"mean_maps": {"a": MARK}, "mean_mask": 0 * OBJECT},
            "unclear",
            "top left corner.",
        ),
    ],
)
def test_the_verdict(runs, written, scores, options, level, said):
    evaluated(runs / "a", scores, **options)
    result = written()
    (verdict,) = result.report.verdicts
    assert said in verdict
    assert "A shortcut that moves from image to image, or that lies on the object" in result.html
    assert re.search(rf'class="{level}">\s*<strong>[^<]*{said}', result.html)


def test_without_masks_or_a_hotspot_only_the_mistakes_are_counted(runs, written):
    evaluated(runs / "a", inside(a=np.nan), mean_mask=0 * OBJECT, wrong={3: 0.9})
    result = written()
    assert result.report.verdicts == ["net on Toy: The model is wrong on 1 of 32 images."]
    assert "cannot say whether it falls on the object" in result.html


def test_many_classes_show_the_worst_and_fold_the_rest_away(runs, written):
    labels = [f"class {at}" for at in range(200)]
    shares = np.tile(np.linspace(0.9, 0.1, 200), 2)
    evaluated(runs / "a", {"cam": {"inside": shares}}, labels=labels)
    shown, folded = written().html.split("Every class, by method")
    assert re.findall(r'"row">(class \d+)', shown) == labels[:-13:-1]
    assert re.findall(r'"row">(class \d+)', folded) == labels[::-1]
    assert re.search(r"class 199</th>\s*<td>10\.0%</td>.*?<td>25\.0%</td><td>2</td>", shown, re.S)
