import re

import numpy as np
import pytest

from tests.results.fake_runs import EVEN, OBJECT, evaluated, noisy

MARK = EVEN / 2 + np.pad(np.full((2, 2), 1 / 8), (0, 14))


def inside(images=32, **means):
    return {n: {"inside": noisy(m, images, at)} for at, (n, m) in enumerate(means.items())}


@pytest.mark.parametrize(
    ("scores", "level", "said"),
    [
        (inside(a=0.7, b=0.7), "measured", "falls on the object. That does not rule out"),
        (inside(a=0.4, centre=0.3), "measured", "favours the object"),
        (inside(a=0.4, centre=0.5), "unclear", "no more than a centred blob"),
        (inside(a=0.25, b=0.2), "unclear", "does not significantly favour"),
        (inside(4, a=0.1), "unclear", "Too few images"),
    ],
)
def test_the_verdict_rests_on_the_share_inside_alone(runs, written, scores, level, said):
    evaluated(runs / "a", scores, mean_maps=dict.fromkeys(scores, MARK))
    result = written()
    (verdict,) = result.report.verdicts
    assert said in verdict
    assert "<code>lightning_xai audit</code>" in result.html
    assert re.search(rf'class="{level}">\s*<strong>[^<]*{said}', result.html)


def test_without_masks_only_the_mistakes_are_counted(runs, written):
    options = {"mean_maps": {"a": MARK}, "mean_mask": 0 * OBJECT, "wrong": {3: 0.9}}
    evaluated(runs / "a", inside(a=np.nan), **options)
    result = written()
    assert result.report.verdicts == ["net on Toy: The model is wrong on 1 of 32 images."]
    assert "cannot say whether it falls on the object" in result.html
    assert "<code>lightning_xai audit</code>" in result.html


def test_many_classes_show_the_worst_and_fold_the_rest_away(runs, written):
    labels = [f"class {at}" for at in range(200)]
    shares = np.tile(np.linspace(0.9, 0.1, 200), 2)
    evaluated(runs / "a", {"cam": {"inside": shares}}, labels=labels)
    shown, folded = written().html.split("Every class, by method")
    assert re.findall(r'"row">(class \d+)', shown) == labels[:-13:-1]
    assert re.findall(r'"row">(class \d+)', folded) == labels[::-1]
    assert re.search(r"class 199</th>\s*<td>10\.0%</td>.*?<td>25\.0%</td><td>2</td>", shown, re.S)
