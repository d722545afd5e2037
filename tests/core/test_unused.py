"""An option that another leaves without effect is refused, unless a stored run holds it."""

import pytest
import torch
from lightning.pytorch import Trainer

from lightning_xai import InputError
from lightning_xai.core.unused import allowing_unused
from lightning_xai.explainers import VAR, GradCAM, InputXGradient
from lightning_xai.methods import EA, IA, PA, Learned
from lightning_xai.metrics import AIC, SIC, Deletion
from tests.methods.tiny import ea, ia, pa, settled

OWN = {
    "importance_net": "tests.methods.test_checkpoints.Bright",
    "component_net": "tests.methods.test_checkpoints.Flat",
}
DENSE = "tests.methods.test_checkpoints.Dense"


@pytest.mark.parametrize(
    ("make", "settings", "idle"),
    [
        (ia, {"important_share": None}, {"contrast": 5}),
        (ia, OWN, {"important_share": 0.4}),
        (ia, OWN, {"head": "conv"}),
        (ia, OWN, {"importance_widths": [4]}),
        (ia, OWN, {"component_strides": [1]}),
        (ea, {"context": "transformer"}, {"context_strides": [1, 1, 1]}),
        (ea, {"context_net": DENSE}, {"dropout": 0.5}),
        (VAR, {"explainer": InputXGradient(), "classes": "extremes"}, {"top": 3}),
        (VAR, {"explainer": GradCAM()}, {"magnitude": False}),
        (Deletion, {"reference": "blur", "points": 5}, {"protocol": "rise"}),
        (AIC, {}, {"min_score": 0.5}),
    ],
)
def test_an_idle_option_is_refused_by_name(make, settings, idle):
    make(**settings)
    with allowing_unused():
        make(**settings | idle)
    with pytest.raises(InputError, match=f"^{next(iter(idle))} would do nothing"):
        make(**settings | idle)


def test_defaults_as_a_config_spells_them_and_options_that_work_are_accepted():
    assert ea(context="transformer", context_strides=[1, 2, 2]).hparams["context"] == "transformer"
    assert ia(important_share=None, contrast=3).hparams["contrast"] == 3
    assert SIC(min_score=0.5).min_score == 0.5
    assert Deletion(protocol="rise", points=5).protocol == "rise"


def test_a_checkpoint_with_idle_options_loads_and_serves_as_a_first_stage(tmp_path):
    with allowing_unused():
        first = settled(ia(important_share=None, contrast=5))
        second = settled(ea(first, context="transformer", context_strides=[1, 1, 1]))
    images = torch.rand(2, 3, 32, 32)
    for cls, module in ((IA, first), (EA, second)):
        trainer = Trainer(logger=False, accelerator="cpu")
        trainer.strategy.connect(module)
        trainer.save_checkpoint(tmp_path / f"{cls.__name__}.ckpt")
        loaded = cls.load_from_checkpoint(tmp_path / f"{cls.__name__}.ckpt")
        assert torch.equal(loaded(images), module(images))
    for source in (first, tmp_path / "IA.ckpt"):
        assert ea(source).first_settings["contrast"] == 5


def test_an_explainer_refuses_what_only_changes_the_predictions_of_pa(tmp_path):
    trainer, path = Trainer(logger=False, accelerator="cpu"), tmp_path / "pa.ckpt"
    trainer.strategy.connect(settled(pa()))
    trainer.save_checkpoint(path)
    for changes in ({"threshold": 0.7}, {"variant": "modified"}, {"blank_colour": (1, 0, 0)}):
        assert PA.load_from_checkpoint(path, **changes).hparams.items() >= changes.items()
        with pytest.raises(InputError, match=f"^{next(iter(changes))} would do nothing"):
            Learned(path, settings=changes)
