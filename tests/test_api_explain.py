"""``lx.explain`` gives what the explainers give, in batches, and draws what it was asked for."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from PIL import Image
from torch import nn

import lightning_xai as lx
from lightning_xai.explainers import GradCAM, Saliency
from tests.cli.conftest import _own_folder_and_environment  # noqa: F401

NAMES = ["ring, clockwise", "ring, anticlockwise", "tench, Tinca tinca"]


class Batches(lx.Explainer):
    """The image's own brightness. It notes the size of each batch."""

    sizes = []  # noqa: RUF012

    def attribute(self, model, images, targets):
        self.sizes.append(len(images))
        return images.mean(1, keepdim=True).expand(-1, targets.shape[1], -1, -1)


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    plain = {"mean": [0.5] * 3, "std": [0.25] * 3, "image_size": 16}
    return lx.load_classifier(nn.Sequential(*layers), class_names=NAMES, **plain)


@pytest.fixture
def images():
    return torch.randint(256, (5, 3, 16, 16)) / 255


def texts(figure):
    pyplot.close(figure)
    return [text.get_text() for text in figure.texts]


@pytest.mark.parametrize("batch_size", [1, 2, None])
def test_each_image_gets_the_maps_of_its_own_targets_at_any_batch_size(batch_size, model, images):
    targets, methods = (
        torch.tensor([[0, 1], [2, 0], [1, 2], [1, 0], [0, 2]]),
        [GradCAM(), Saliency()],
    )
    found = lx.explain(model, images, methods, targets, batch_size=batch_size, progress=False)
    for method, maps in zip(methods, found.values(), strict=True):
        torch.testing.assert_close(maps.values, method(model, images, targets).values)
        assert torch.equal(maps.targets, targets)
    torch.testing.assert_close(found.probabilities, model(images).softmax(1))
    assert not list(Path().iterdir())


def test_batches_stay_full_when_a_file_is_skipped(model, images, monkeypatch):
    monkeypatch.setattr(Batches, "sizes", [])
    Path("photos").mkdir()
    for at, image in enumerate((images * 255).round().byte()):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"photos/{at}.png")
    Path("photos/1.png").write_text("damaged")
    found = lx.explain(model, "photos", {"mine": Batches()}, out="maps", batch_size=3)
    assert Batches.sizes == [1, 1, 3, 1]  # Two images go alone first, to test the method.
    assert [Path(name).stem for name in found.ids] == ["0", "2", "3", "4"]
    assert "1.png" in found.skipped[0]
    torch.testing.assert_close(found["mine"].values[:, 0], images[[0, 2, 3, 4]].mean(1))
    assert np.array_equal(np.load("maps/3.batches.npy"), found["mine"].values[2, 0])


def test_a_caption_drops_synonyms_but_not_what_tells_two_classes_apart(model, images):
    found = lx.explain(model, images[0], "saliency", [1, 2], progress=False)
    captions = [text.replace("\n", " ") for text in texts(found.plot())]
    for target, name in ((1, "ring, anticlockwise"), (2, "tench")):
        assert f"{name} ({found.probabilities[0, target]:.1%})" in captions


def test_a_figure_shows_the_chosen_images_and_says_how_many_it_leaves_out(model):
    found = lx.explain(model, torch.rand(20, 3, 16, 16), ["saliency", "ixg"], progress=False)
    assert "12 of 20 images. Next: plot(slice(12, 20))." in texts(found.plot())
    shown = texts(found.plot(["image-7", -1], "ixg"))
    titles = [text for text in shown if text in (*found.ids, *found)]
    assert titles == ["image-7", "ixg", "image-19", "ixg"]
    with pytest.raises(lx.InputError, match="no image 20"):
        found.plot(20)


def test_an_intervention_on_one_class_leaves_the_other(tmp_path):
    """Label 0 is the brightness of the top row, and label 1 that of the bottom row."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(48, 2, bias=False))
    weights = network[1].weight.data.zero_().view(2, 3, 4, 4)
    weights[0, :, 0], weights[1, :, 3] = 0.25, 0.5
    settings = {"mean": [0.5] * 3, "std": [1.0] * 3, "image_size": 4, "task": "multilabel"}
    model = lx.load_classifier(network, class_names=["top", "bottom"], **settings)
    white, out = torch.ones(1, 3, 4, 4), tmp_path / "maps"
    found = lx.explain(model, white, ["ixg", "centre"], [0, 1], out, intervene=0.5, progress=False)
    expected = torch.tensor([[0, 3], [1.5, 0]]).sigmoid()
    torch.testing.assert_close(found.interventions["ixg"][0], expected)
    first = pd.read_json(out / "index.jsonl", lines=True)["intervention"][0]
    assert first == pytest.approx({"0": 0.5, "1": expected[0, 1].item()})
    for caption in (
        "by the map of top\ntop: 81.8% → 50.0%\nbottom: 95.3% → 95.3%",
        "by the map of bottom\ntop: 81.8% → 81.8%\nbottom: 95.3% → 50.0%",
    ):
        assert f"25.0% removed {caption}" in (out / "index.html").read_text(encoding="utf-8")
        assert caption in texts(found.plot())
    assert "25.0% removed" in texts(found.plot())
    heights = [axes.get_position().y1 for axes in found.plot().axes[1:]]
    assert heights[::2] == heights[1::2] != [heights[0]] * 3
    odd = {"flat": lambda _m, x, _t: x[:, 0], "broken": lambda _m, x, _t: x[:, 0] * torch.nan}
    found = lx.explain(model, white, odd, 0, intervene=0.5, progress=False)
    assert texts(found.plot()).count("Nothing removed") == 2
    assert found.interventions["broken"].isnan().all()
    with pytest.raises(lx.InputError, match="intervene is 10"):
        lx.explain(model, white, "ixg", intervene=10)


def test_a_contrast_says_which_rival_it_chose(model, images, tmp_path):
    methods = ["contrast:ixg", "smooth,samples=1:contrast,rival=2:ixg", "ixg"]
    found = lx.explain(model, images, methods, out=tmp_path / "maps", progress=False)
    second = model(images).topk(2).indices[:, 1:]
    assert list(found.rivals) == methods[:2]
    assert torch.equal(found.rivals[methods[0]], second)
    index = pd.read_json(tmp_path / "maps" / "index.jsonl", lines=True)
    assert index["rival"][:3].fillna(-1).tolist() == [int(second[0]), 2, -1]
    assert f", not {NAMES[2]}" in (tmp_path / "maps" / "index.html").read_text()
    assert "not tench" in " ".join(" ".join(t.get_text().split()) for t in found.plot(0).texts)
