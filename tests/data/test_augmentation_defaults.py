import numpy as np
import pytest
import torch
from PIL import Image

from lightning_xai.data import Folder


@pytest.mark.parametrize(
    ("labels", "options", "views"),
    [
        (["1.5", "2.5", "4.5"], {}, 1),
        (["a|b", "a", "b"], {}, 2),
        (["1.5", "2.5", "4.5"], {"flip": True}, 2),
        (["a", "b", "c"], {}, 20),
    ],
)
def test_no_default_augmentation_can_make_a_label_untrue(tmp_path, labels, options, views):
    rows = ["path,label"]
    for index in range(30):
        pixels = np.random.default_rng(index).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{labels[index % 3]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    data = Folder(root=str(tmp_path), image_size=32, **options)
    data.setup("fit")
    loader, seen = data.train_dataloader(), []
    first = data.dataset("train").samples[0].id
    for epoch in range(20):
        loader.sampler.set_epoch(epoch)
        (batch,) = loader
        seen.append(batch.images[batch.ids.index(first)])
    assert len(torch.stack(seen).unique(dim=0)) == views
