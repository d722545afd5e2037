import pytest
import torch

from lightning_xai.core import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.methods import DiffMask, Learned
from tests.methods.diffmask.small import classifier, diffmask, fit


@pytest.fixture
def checkpoint(tmp_path):
    trainer = fit(diffmask(image_size=12), limit_train_batches=1, limit_val_batches=1)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    return tmp_path / "a.ckpt"


def test_a_classifier_that_differs_in_more_than_its_digest_shows_is_refused(checkpoint):
    model, images = classifier(), torch.rand(1, 3, 12, 12)
    explainer = Learned(checkpoint, settings={"classifier": model})
    assert explainer(model, images).values.shape == (1, 1, 3, 3)
    model.network.pos_embed.data.normal_()
    with pytest.raises(UnsupportedModelError, match="another classifier"):
        explainer(model, images)
    with pytest.raises(CheckpointError, match="other logits"):
        DiffMask.load_from_checkpoint(checkpoint, classifier=model)


def test_weights_in_half_precision_are_refused():
    with pytest.raises(InputError, match="bf16-mixed"):
        fit(diffmask(), precision="bf16-true")
