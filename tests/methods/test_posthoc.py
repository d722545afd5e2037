import pytest
import timm
import torch

from lightning_xai.core import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.core.unused import allowing_unused
from lightning_xai.methods import DiffMask, Learned
from tests.methods.aha.small import aha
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


def test_a_checkpoint_finds_which_of_a_files_weights_it_was_trained_for(tmp_path):
    path, options = tmp_path / "last.pt", {"architecture": "test_vit"}
    plain, ema = (timm.create_model("test_vit", img_size=32).state_dict() for _ in range(2))
    torch.save({"state_dict": plain}, path)
    settings = DiffMask(path, classifier_options=options).settings()
    torch.save({"state_dict": plain, "state_dict_ema": ema}, path)
    assert DiffMask.from_settings(settings).model.network.head.weight.equal(plain["head.weight"])


def test_weights_in_half_precision_are_refused():
    with pytest.raises(InputError, match="bf16-mixed"):
        fit(diffmask(), precision="bf16-true")


@pytest.mark.parametrize(
    "stored", [{"num_classes": 3}, {"class_names": ["a"]}, {"crop_fraction": 0.5}]
)
def test_facts_about_the_data_are_no_options_but_a_checkpoint_may_hold_them(checkpoint, stored):
    with pytest.raises(TypeError, match=next(iter(stored))):
        diffmask(**stored)
    contents = torch.load(checkpoint)
    contents["lightning_xai"]["settings"] |= stored
    torch.save(contents, checkpoint)
    loaded = DiffMask.load_from_checkpoint(checkpoint, classifier=classifier())
    assert torch.equal(loaded.masker.baseline, contents["state_dict"]["masker.baseline"])


def test_diffmask_refuses_options_that_would_do_nothing(checkpoint):
    for options in ({"initial_masked": 0.5}, {"initial_masked": None, "offset": 3}):
        with pytest.raises(InputError, match=f"{[*options][-1]} would do nothing with start_from"):
            diffmask(start_from=checkpoint, **options)
    assert diffmask(start_from=checkpoint, initial_masked=None).caveat
    with pytest.raises(InputError, match="lookahead_steps would do nothing"):
        diffmask(lookahead_factor=1, lookahead_steps=3)
    changes = {"classifier": classifier(), "score_depths": True}
    assert DiffMask.load_from_checkpoint(checkpoint, **changes).hparams["score_depths"]
    with pytest.raises(InputError, match="score_depths would do nothing"):
        Learned(checkpoint, settings=changes)


def test_aha_refuses_options_that_would_do_nothing_but_opens_a_checkpoint_with_them(tmp_path):
    for name, value in {"refine_lr": 0.1, "refine_points": 3, "evidence_stages": 5}.items():
        with pytest.raises(InputError, match=f"{name} would do nothing"):
            aha(**{name: value})
    with allowing_unused():
        module = aha(refine_lr=0.1)
    contents, path = {"state_dict": module.state_dict()}, tmp_path / "a.ckpt"
    module.on_save_checkpoint(contents)
    torch.save(contents, path)
    own = {"classifier": module.model}
    assert Learned(path, settings=own).method.refinement.lr == 0.1
    for changes in ({"refine_points": 3}, {"metric_points": 7}):
        with pytest.raises(InputError, match="while refine_steps is 0"):
            Learned(path, settings=own | changes)
        assert Learned(path, settings=own | changes | {"refine_steps": 1}).method.refinement.steps
