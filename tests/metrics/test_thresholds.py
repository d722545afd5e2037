import pytest
import torch

from lightning_xai.core import InputError
from lightning_xai.metrics import ThresholdCurves


class Votes:
    """Channel 0 is the importance; each patch votes for class 1 or 2, and class 0 has 0.01."""

    training = False

    def decompose(self, images):
        return images[:, 0], images[:, 1:].permute(0, 2, 3, 1)

    def combine(self, importance, embeddings):
        votes = (importance[..., None] * embeddings).sum((1, 2))
        return torch.cat([torch.full((len(votes), 1), 0.01), votes], dim=1)


def images(*rows):
    return torch.tensor(rows, dtype=torch.float32)[:, :, None]


def test_curves_equal_those_worked_by_hand():
    # The first image is right through its 0.8 patch. The second is right only without its 0.6.
    batch = images([[0.8, 0.2], [1, 0], [0, 1]], [[0.6, 0.4], [0, 1], [1, 0]])
    curves = ThresholdCurves([0, 0.3, 0.5, 0.7, 1])
    for image in batch:
        curves.update(model=Votes(), images=image[None], labels=torch.tensor([1]))
    result = {name: values.tolist() for name, values in curves.compute().items()}
    assert result["accuracy_without_unimportant"] == [0.5, 0.5, 0.5, 0.5, 0]
    assert result["masked_unimportant"] == [0, 0.25, 0.5, 0.75, 1]
    assert result["accuracy_without_important"] == [0, 0, 0.5, 0, 0.5]
    assert result["masked_important"] == [1, 0.75, 0.5, 0.25, 0]


def test_the_shares_add_up_even_where_importance_equals_a_threshold():
    curves = ThresholdCurves()(Votes(), images([[0, 0.5, 1], [1] * 3, [0] * 3]), torch.tensor([1]))
    assert torch.allclose(curves["masked_unimportant"] + curves["masked_important"], torch.ones(11))
    assert curves["masked_unimportant"][[0, -1]].tolist() == [0, 1]


def test_a_model_in_training_mode_is_refused():
    model = Votes()
    model.training = True
    with pytest.raises(InputError, match="eval"):
        ThresholdCurves().update(model, images([[1], [1], [0]]), torch.tensor([1]))
