"""A DiffMask small enough to train in a moment."""

import torch
from lightning.pytorch import Trainer

from lightning_xai.data import Counting
from lightning_xai.methods import DiffMask
from tests.models.tiny_vits import tiny_vit


def classifier(**settings):
    with torch.random.fork_rng():
        return tiny_vit(**{"img_size": 12, "depth": 2, "num_classes": 10} | settings).float()


def diffmask(**options):
    torch.manual_seed(0)
    defaults = {"classifier": classifier(), "lr": 0.01, "warmup_steps": 5}
    return DiffMask(**defaults | options)


def varied(**options):
    """Return a DiffMask whose gates keep some patches and mask others."""
    return diffmask(initial_masked=None, offset=3, **options).eval()


def data(train_size=32, batch_size=8):
    return Counting(train_size, 10, 11, image_size=12, batch_size=batch_size)


def trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def fit(module, counting=None, ckpt_path=None, **options):
    fitted = trainer(**options)
    fitted.fit(module, counting or data(), ckpt_path=ckpt_path)
    return fitted


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()
