"""The chance of being first, agreement, close pairs and the conclusion."""

import krippendorff
import numpy as np
import pytest
from scipy import stats

from lightning_xai.results.report import Results
from lightning_xai.results.report.reliability import (
    chances_of_first,
    images_needed,
    krippendorff_alpha,
)
from lightning_xai.results.report.statistics import ImageTotals, p_value
from tests.results.fake_runs import CLASSES, evaluated, noisy


def totals(values):
    return ImageTotals.of(values, range(len(values)))


def table(folder, means, images=32, **options):
    """Write a run from each method's mean on each metric, and return its group."""
    metrics = list(next(iter(means.values())))
    means = means | {name: dict.fromkeys(metrics, 0.2) for name in ("random", "centre")}
    scores = {
        name: {
            metric: mean + (noise := noisy(0, images, 10 * row + column)) - noise.mean()
            for column, (metric, mean) in enumerate(own.items())
        }
        for row, (name, own) in enumerate(means.items())
    }
    evaluated(folder, scores, **options)
    return Results.load(folder)._groups[0]


def test_alpha_is_the_librarys_also_with_ties():
    scores = np.random.default_rng(0).normal(np.arange(5) / 2, size=(30, 5)).round()
    expected = krippendorff.alpha(stats.rankdata(scores, axis=1), level_of_measurement="ordinal")
    assert krippendorff_alpha(scores) == pytest.approx(expected)
    assert 0.1 < expected < 0.9


def test_the_chance_of_being_first_is_that_of_the_normal_law_and_ties_share_it():
    one, other = noisy(0.5, 400, 0), noisy(0.497, 400, 1)
    lead = (one - other).mean() / stats.sem(one - other)
    assert 0.6 < stats.norm.cdf(abs(lead)) < 0.99
    chances = chances_of_first([totals(one), totals(other), totals(one - 1), totals(one)])
    first = stats.norm.cdf(lead)
    assert chances == pytest.approx([first / 2, 1 - first, 0, first / 2], abs=0.025)


def test_the_images_needed_find_the_lead_four_times_in_five():
    gaps = noisy(0, 50, sd=1)
    gaps = (gaps - gaps.mean()) / gaps.std(ddof=1) + 0.2
    needed = images_needed(totals(gaps), 0.05)
    assert needed == pytest.approx((2.8 / 0.2) ** 2 + 2, rel=0.01)
    trials = np.random.default_rng(1).normal(0.2, 1, (1000, needed))
    assert np.mean([p_value(totals(one)) < 0.05 for one in trials]) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize(("lead", "level"), [(1.0, 0.05), (1.1, 0.0005)])
def test_a_clear_lead_gets_the_images_that_a_t_test_needs(lead, level):
    gaps = noisy(0, 8, sd=1)
    needed = images_needed(totals((gaps - gaps.mean()) / gaps.std(ddof=1) + lead), level)
    bar = stats.t.ppf(1 - level / 2, needed - 1)
    assert 0.77 < stats.nct.sf(bar, needed - 1, lead * needed**0.5) < 0.88


def test_metrics_agree_by_kendalls_tau_in_their_own_direction_and_without_controls(runs):
    inside, deletion = [0.9, 0.8, 0.7, 0.6], [0.01, 0.1, 0.05, 0.15]
    pairs = zip("abcd", inside, deletion, strict=True)
    group = table(runs, {name: {"inside": a, "deletion": b} for name, a, b in pairs})
    (tau,) = group.reliability.agreement.values()
    assert tau == pytest.approx(stats.kendalltau(inside, np.negative(deletion)).statistic)
    for chances in group.reliability.first.values():
        assert [row.name for row in chances] == list("abcd")
        assert max(chances, key=chances.get).name == "a"


def test_only_pairs_that_the_table_cannot_tell_apart_are_close(runs, written):
    means = {"gradcam": 0.8, "ig": 0.79, "rise": 0.5, "lrp": 0.498}
    close = table(runs, {name: {"inside": mean} for name, mean in means.items()}).reliability.close
    assert [(one.ahead.name, one.behind.name) for one in close] == [
        ("gradcam", "ig"),
        ("rise", "lrp"),
    ]
    assert close[0].lead == pytest.approx(0.01)
    assert 32 < close[0].alone < close[0].corrected < close[1].alone
    assert "2 close pairs" in written().html


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        (
            {"gradcam": (0.8, 0.8), "ig": (0.5, 0.5)},
            "Grad-CAM is best, and beats every control, on Insertion and ROAD.",
        ),
        (
            {"gradcam": (0.8, 0.8), "ig": (0.799, 0.799), "rise": (0.3, 0.3)},
            "Grad-CAM is best, and beats every control, on Insertion and ROAD. It is not "
            "significantly ahead of Integrated Gradients.",
        ),
        (
            {"gradcam": (0.8, 0.5), "my_own": (0.5, 0.8)},
            "Grad-CAM is best, and beats every control, on Insertion. my_own is best on ROAD.",
        ),
        (
            {"gradcam": (0.8, 0.8), "ig": (0.799, 0.5), "rise": (0.5, 0.799)},
            "Grad-CAM is best, and beats every control, on Insertion and ROAD. It is not "
            "significantly ahead of every other method.",
        ),
        (
            {"gradcam": (0.8, 0.5), "ig": (0.8, 0.8), "rise": (0.3, 0.3)},
            "Integrated Gradients is best, and beats every control, on Insertion and ROAD. It is "
            "not significantly ahead of Grad-CAM on Insertion.",
        ),
        (
            {"gradcam": (0.8, 0.799), "ig": (0.5, 0.8)},
            "Grad-CAM is best, and beats every control, on Insertion. Integrated Gradients is best "
            "on ROAD, but is not significantly ahead of Grad-CAM.",
        ),
        (
            {"gradcam": (0.8, 0.2)},
            "Grad-CAM beats every control on Insertion. It is not shown to beat every control on "
            "ROAD.",
        ),
        (
            {"gradcam": (0.201, 0.1), "ig": (0.1, 0.1)},
            "No method is shown to beat every control on any metric, with 32 images.",
        ),
    ],
)
def test_a_report_opens_with_what_its_table_shows(runs, written, means, expected):
    named = {
        name: dict(zip(("insertion", "road"), own, strict=True)) for name, own in means.items()
    }
    assert table(runs, named).conclusion == expected
    report = written()
    assert report.html.index(expected) < report.html.index("<table")
    assert report.md.index(expected) < report.md.index("| Method")
    assert expected in repr(report.report)


def test_a_method_that_optimises_a_metric_is_marked_there_only(runs, written, monkeypatch):
    for name, kind in {"var:aha": "VAR", "gain": "Swapped", "insertion": "Insertion"}.items():
        monkeypatch.setitem(CLASSES, name, kind)
    settings = {
        "var:aha": {"explainer": {"class": "AHA"}},
        "gain": {"metric": {"class": "Deletion"}},
    }
    metrics = "insertion", "gain", "road"
    means = {"var:aha": dict.fromkeys(metrics, 0.8), "ig": dict.fromkeys(metrics, 0.5)}
    assert "It optimises Insertion and gain" in table(runs, means, settings=settings).conclusion
    report = written()
    marked = report.rows[report.rows.optimised]
    assert [*zip(marked.method, marked.metric, strict=True)] == [
        ("var:aha", "insertion"),
        ("var:aha", "gain"),
    ]
    assert report.md.count("§") == 3
    assert report.tex.count(r"\S}") == 2


def test_quality_is_charted_against_cost(runs):
    means = {"a": {"inside": 0.8, "seconds": 30.0}, "b": {"inside": 0.6, "seconds": 0.5}}
    (chart,) = table(runs, means).cost_charts
    points = [(line.name, *line.x, *line.y) for line in chart.lines if not line.control]
    assert points == [
        ("a", pytest.approx(30), pytest.approx(0.8)),
        ("b", *map(pytest.approx, (0.5, 0.6))),
    ]
    assert [line.y[0] for line in chart.lines if line.control] == pytest.approx([0.2, 0.2])


def test_a_sanity_check_is_no_merit_and_the_conclusion_says_what_it_covers(runs, monkeypatch):
    monkeypatch.setitem(CLASSES, "check", "Randomisation")
    group = table(runs, {"gradcam": {"road": 0.2, "check": 0.9}})
    assert group.conclusion == "No method is shown to beat every control on ROAD, with 32 images."
