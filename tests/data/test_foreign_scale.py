"""The scale of scans for a model that was trained elsewhere."""

import numpy as np
import pytest
from PIL import Image
from torch import nn

import lightning_xai as lx


@pytest.mark.parametrize("options", [{}, {"bit_depth": 12}, {"window": (0, 4095)}])
def test_an_evaluation_says_when_the_files_chose_it(tmp_path, caplog, options):
    for at, values in enumerate(np.random.default_rng(0).integers(0, 900, (4, 8, 8), np.uint16)):
        (tmp_path / "ab"[at % 2]).mkdir(exist_ok=True)
        Image.fromarray(values).save(tmp_path / "ab"[at % 2] / f"{at}.png")
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model = lx.load_classifier(network, mean=[0.5], std=[0.25], image_size=8)
    data = lx.data.Folder(root=tmp_path, **options)
    lx.evaluate(model, data, ["ixg"], ["deletion"], progress=False)
    assert ("unknown. These are read from 0 (black) to 1023" in caplog.text) == (not options)
