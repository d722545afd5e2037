"""Methods small enough to train in a moment."""

import torch
from lightning.pytorch import Trainer

from lightning_xai.data import Synthetic
from lightning_xai.methods import EA, IA, PA, Classification

DATA = {"num_classes": 8, "image_size": 32}
NARROW = {
    "importance_widths": [4, 4, 4],
    "importance_strides": [2, 2, 2],
    "component_widths": [4, 8, 8],
    "component_strides": [2, 2, 2],
}


def settled(module):
    """Return the module in eval mode, with statistics that are not the initial ones."""
    with torch.no_grad():
        for _ in range(30):
            module.train()(torch.rand(4, 3, module.image_size, module.image_size))
    return module.eval()


def ia(**options):
    defaults = {"patch_size": 8, "embedding_size": 8, "head": "conv", "important_share": 0.4}
    settings = DATA | NARROW | defaults
    if "importance_net" in options:
        settings = {k: v for k, v in settings.items() if not k.startswith(("importan", "head"))}
    if "component_net" in options:
        settings = {k: v for k, v in settings.items() if not k.startswith("component")}
    return IA(**settings | options)


def ea(first=None, **options):
    narrow = {} if "context_net" in options else {"context_widths": [8, 8, 8]}
    return EA(first or settled(ia()), **DATA | narrow | options)


def pa(first=None, **options):
    return PA(first or settled(ia()), **DATA | {"architecture": "test_resnet"} | options)


def classification(**options):
    return Classification("test_resnet", **DATA | options)


def fit(module, **options):
    trainer = Trainer(
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"accelerator": "cpu", "max_epochs": 2} | options,
    )
    trainer.fit(module, Synthetic(16, 8, 8, image_size=32, batch_size=8))
    return trainer


def state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changed(before, module):
    return {name for name, now in module.state_dict().items() if not torch.equal(before[name], now)}
