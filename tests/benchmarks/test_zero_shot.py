"""The side-by-side benchmark, on a model whose right answer is known."""

import pytest
import torch
from PIL import Image
from torch import nn

from benchmarks import zero_shot
from lightning_xai.core import Classifier


@pytest.mark.parametrize(("weights", "score"), [([0, 2], "1.000"), ([2, 0], "0.000")])
def test_a_model_that_reads_colour_scores_one_or_with_its_words_swapped_zero(
    weights, score, tmp_path, monkeypatch, capsys
):
    for folder in ("images", "annotations"):
        (tmp_path / folder).mkdir()
    rows = [f"{name}_{index} 1 {kind} 1" for index in range(3) for name, kind in ("c1", "d2")]
    (tmp_path / "annotations/test.txt").write_text("\n".join(rows))
    for row in rows:
        colour = "red" if row.startswith("c") else "blue"
        Image.new("RGB", (30, 20), colour).save(tmp_path / f"images/{row.split()[0]}.jpg")
    head = nn.Linear(3, 2)
    head.weight.data = 2 * torch.eye(3)[weights] - 1
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    model = Classifier(network, image_size=(16, 16), class_names=zero_shot.WORDS)
    monkeypatch.setattr(zero_shot.lx, "load_classifier", lambda *_, **__: model)
    sheet = tmp_path / "sheet.png"
    zero_shot.main([str(tmp_path), "--pairs", "3", "--methods", "ixg", "--sheet", str(sheet)])
    assert capsys.readouterr().out.startswith(f"ixg: {score} ")
    assert sheet.stat().st_size
