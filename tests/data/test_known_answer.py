"""One deciding logo among decoys: what is drawn, what is confirmed, and what the controls score."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import lightning_xai as lx
from lightning_xai.core import DataError
from lightning_xai.data import KnownAnswer, Synthetic
from lightning_xai.data.datasets.planted.known_answer import _framed_logo


def logos(test_size=24, **options):
    return KnownAnswer(Synthetic(8, 8, test_size, image_size=48, channels=3), **options)


class Matcher(nn.Module):
    """Each logit is how well one logo fits the best of the cells that it looks at."""

    def __init__(self, variants, cells=slice(None)):
        super().__init__()
        looks = np.stack([_framed_logo(variant, 8, 8, 3) for variant in variants])
        self.looks = nn.Parameter(torch.from_numpy(looks).permute(0, 3, 1, 2).flatten(1))
        self.cells = cells

    def forward(self, images):
        cells = nn.functional.unfold(images, 8, stride=8).mT[:, self.cells, None]
        distances = (cells - self.looks).square().sum(3).amin(1)
        return 10 * (-distances).exp() - distances / 1000


def classifier(network):
    return lx.Classifier(network.eval(), (0,) * 3, (1,) * 3, (48, 48), logos().class_names)


def test_the_class_is_the_masked_logos_and_nothing_else_tells_it():
    data = logos(600, count=600)
    batch = data.dataset("test").batch(range(600))
    for masked in (batch.images, batch.images * batch.masks):
        assert torch.equal(Matcher(range(4))(masked).argmax(1), batch.labels)
    assert Matcher(range(4))(batch.images * ~batch.masks).max() < 5

    decoys = [Matcher(range(at, at + 4))(batch.images).max(1) for at in (4, 8, 12)]
    assert all(one.values.min() > 9.99 for one in decoys)
    places = batch.masks[:, 0, ::8, ::8].flatten(1).int().argmax(1)
    photos = {sample.id: sample.label for sample in data.source.dataset("test").samples}
    for other in (*(one.indices for one in decoys), places, [*map(photos.get, batch.ids)]):
        counts = stats.contingency.crosstab(batch.labels, other).count
        assert stats.chi2_contingency(counts).pvalue > 0.001
    assert stats.chisquare(places.bincount(minlength=36)).pvalue > 0.001


def test_a_mask_stays_only_where_the_model_follows_the_deciding_logo_alone():
    data = logos()
    before = data.describe()["contents"]
    whole = data.dataset("test").batch(range(24))
    data.pair_with(classifier(Matcher(range(4), cells=slice(18))))
    kept = [sample.mask is not None for sample in data.dataset("test").samples]
    assert kept == whole.masks[:, 0, :24].flatten(1).any(1).tolist()
    assert 5 < sum(kept) == data.describe()["test"]["masks"] < 19
    assert data.describe()["contents"] == before != logos(seed=1).describe()["contents"]
    with pytest.raises(DataError, match="no answer is known"):
        data.pair_with(classifier(Matcher(range(4, 8))))


@pytest.mark.parametrize("crutch", ["decoys", "photo"])
def test_a_model_that_also_needs_something_else_is_not_confirmed_there(crutch):
    data = logos()
    batch = data.dataset("test").batch(range(24))

    def needed(images):
        if crutch == "decoys":
            return Matcher([4])(images)[:, 0] > 9
        return (images == batch.images[0]).flatten(1).float().mean(1) > 0.7

    class Leaning(Matcher):
        def forward(self, images):
            logits = super().forward(images)
            return torch.where(needed(images)[:, None], logits, -logits)

    assert needed(batch.images).any()
    with pytest.raises(DataError, match="no answer is known"):
        data.pair_with(classifier(Leaning(range(4))))


def test_the_controls_score_chance_and_the_true_map_wins():
    truth = "occlusion,window=8,stride=8"
    model, data = classifier(Matcher(range(4))), logos(200)
    metrics = ["region_attribution", "pointing_game"]
    results = lx.evaluate(model, data, truth, metrics, progress=False)
    shares = results.table["region_attribution"]
    assert shares[["random", "centre"]].tolist() == pytest.approx([1 / 36] * 2, abs=0.004)
    assert 1 / 36 < shares["edges"] < 1 / 4
    assert shares[truth] > 0.6
    assert results.table.loc[truth, "pointing_game"] == 1
    assert "logos on Synthetic" in repr(results)


def test_small_images_are_refused_and_grey_ones_work():
    with pytest.raises(DataError, match="image_size of 48"):
        KnownAnswer(Synthetic(image_size=32)).preview(1)
    grey = KnownAnswer(Synthetic(image_size=50, channels=1), count=3)
    assert grey.preview(8).images.shape == (3, 1, 50, 50)
