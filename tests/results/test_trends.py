import pytest

from lightning_xai.results.report.reading import read_runs
from lightning_xai.results.report.training import group_trainings
from tests.results.fake_runs import scored, trained


@pytest.fixture
def charts(runs):
    """Return the lines that each chart is drawn from, by its title and their names."""

    def drawn():
        (group,) = group_trainings(read_runs([runs])[0])
        return {chart.title: {line.name: line for line in chart.lines} for chart in group.trends}

    return drawn


def test_accuracy_by_threshold_has_a_rising_line_for_each_variant(runs, charts):
    def write(threshold):
        for variant, value in (("original", 0.8 - threshold), ("modified", threshold)):
            for seed in (0, 1):
                folder = runs / f"{variant}-{1 - threshold}-{seed}"
                metrics = {"test/accuracy": value + seed / 10}
                trained(folder, metrics, seed=seed, threshold=threshold, variant=variant)

    write(0.5)
    assert charts() == {}
    write(0.0)
    lines = charts()["Accuracy by threshold"]
    assert len(lines) == 2
    for variant, expected in (("original", [0.85, 0.35]), ("modified", [0.05, 0.55])):
        line = lines[f"Custom (variant={variant})"]
        assert line.x == [0, 0.5]
        assert line.y == pytest.approx(expected)
        assert line.spread == pytest.approx([0.1 / 2**0.5] * 2)


def test_reproducibility_by_patch_size_needs_two_seeds_at_two_sizes(runs, charts):
    def write(size, seed):
        scored(runs / f"{size}-{seed}", 20, maps=seed * size / 100, seed=seed, patch_size=size)

    for size, seed in ((8, 0), (8, 1), (8, 2), (16, 0), (32, 0)):
        write(size, seed)
    assert charts() == {}
    write(16, 1)
    (line,) = charts()["Deviation across seeds by patch size"].values()
    assert line.x == [8, 16]
    assert line.y == pytest.approx([0.08, 0.16 / 2**0.5])


def test_reproducibility_counts_its_seeds_and_images(runs, written):
    for seed in range(3):
        scored(runs / f"{seed}", 20, maps=seed / 10, seed=seed)
    cell = written().cell("Custom", "reproducibility")
    assert cell[["mean", "seeds", "images"]].tolist() == pytest.approx([0.1, 3, 40])


def test_accuracy_is_drawn_against_sparsity_with_a_label_for_each_patch_size(runs, charts):
    for size, accuracy, sparsity in ((16, 0.7, 0.2), (8, 0.9, 0.4), (4, 0.95, None)):
        known = {} if sparsity is None else {"test/sparsity": sparsity}
        trained(runs / f"{size}", {"test/accuracy": accuracy, **known}, patch_size=size)
    (line,) = charts()["Accuracy against sparsity"].values()
    assert (line.x, line.y, line.labels) == ([0.4, 0.2], [0.9, 0.7], ["p=8", "p=16"])
