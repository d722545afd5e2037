"""Every source, task and method: the maps are right, or the pair is refused before any work.

A map is right if it equals that of a plain twin with the same weights. tests/explainers checks the
maps of such twins against independent derivations. docs/support.md shows what this test finds:

    python -m tests.support.test_support
"""

import contextlib
import functools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from lightning_xai.core import UnsupportedModelError
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.tasks import TASK_WORDS, TASKS
from lightning_xai.evaluation.names import EXPLAINERS
from lightning_xai.evaluation.registry import parse_method
from tests.support.sources import SOURCES

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:.*(legacy TorchScript|feature will be removed)"
)

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
METHODS = [*EXPLAINERS, "var:ixg", "captum:DeepLift", "captum:Lime", "pytorch_grad_cam:HiResCAM"]
CHEAP = {
    "ig": ",steps=3",
    "gradshap": ",samples=3",
    "rise": ",masks=6",
    "occlusion": ",window={half},stride={half}",
    "greedy": ",grid=2:occlusion,window={half},stride={half}",
    "tattn": ",steps=2",
    "biattn": ",steps=2",
    "tis": ",masks=4",
    "captum:Lime": ",grid=2,n_samples=8",
}
# All others explain the logit, so their maps must not depend on the task.
READ_PREDICTIONS = ("rise", "tis", "greedy")
TARGETS = [[0, 3], [4, 1]]


@functools.cache
def outcomes(source, task):
    """Return each method's largest error as a share of the map's peak, or None if it is refused."""
    path = list(sys.path)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        torch.random.fork_rng([]),
    ):
        torch.manual_seed(0)
        model, twin = SOURCES[source](task)
        images = torch.rand(2, model.channels, *model.image_size)
    sys.path[:] = path
    # A fused copy rounds otherwise, which can flip a ReLU. It has a trial and tests of its own.
    model.speed = twin.speed = "plain"
    logits = twin.network(twin.normalize(images))
    torch.testing.assert_close(model(images), logits, rtol=1e-4, atol=1e-4)
    assert model.task == task

    errors = {}
    for name in METHODS:
        method = parse_method(name + CHEAP.get(name, "").format(half=images.shape[2] // 2))
        try:
            with frozen_eval(model) as ready:
                method.explainer.require_fit(ready)
        except UnsupportedModelError:
            errors[name] = None
            continue
        twin.stated_task = task if name in READ_PREDICTIONS else "multiclass"
        found, right = (method.explainer(one, images, TARGETS) for one in (model, twin))
        found, right = (maps.resized(images.shape[2:]).values for maps in (found, right))
        # On the signed features of an untrained network, its ReLU may leave nothing.
        assert right.any() or name == "scorecam", name
        errors[name] = float((found - right).abs().max() / right.abs().max().clamp(min=1e-30))
    return errors


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("source", SOURCES)
def test_each_method_is_right_or_refused_before_any_work(source, task):
    errors = outcomes(source, task)
    assert errors["occlusion"] is not None
    assert {name: e for name, e in errors.items() if e is not None and not e < 1e-4} == {}


def test_a_users_own_scanner_fits_the_usual_methods():
    errors = outcomes("your own CNN", "multilabel")
    assert all(errors[name] < 1e-4 for name in ("gradcam", "ig", "lrp", "captum:DeepLift"))


def table():
    """Return Markdown in which methods, and sources, that behave alike stand together."""

    def cell(source, method):
        refused = [TASK_WORDS[task] for task in TASKS if outcomes(source, task)[method] is None]
        if len(refused) == len(TASKS):
            return "–"
        return f"not {' or '.join(refused)}" if refused else "yes"

    def grouped(names, cells):
        groups = defaultdict(list)
        for name in names:
            groups[tuple(cells(name))].append(name)
        return list(groups.values())

    columns = grouped(SOURCES, lambda source: (cell(source, method) for method in METHODS))
    lines = [["Method", *map(", ".join, columns)], ["---"] * (1 + len(columns))]
    for methods in grouped(METHODS, lambda method: (cell(source, method) for source in SOURCES)):
        names = ", ".join(f"`{name}`" for name in methods)
        lines.append([names, *(cell(sources[0], methods[0]) for sources in columns)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_the_docs_show_this_table():
    assert f"\n\n{table()}\n" in PAGE.read_text("utf-8"), "Run python -m tests.support.test_support"


if __name__ == "__main__":
    before, _, after = PAGE.read_text("utf-8").partition("\n| Method |")
    PAGE.write_text(f"{before}\n{table()}\n{after.partition(chr(10) * 2)[2]}", "utf-8")
