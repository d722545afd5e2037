"""A LightningModule and loaders that know nothing of this package."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

MEAN, STD = (0.4, 0.5, 0.3), (0.2, 0.25, 0.3)


def network(channels=3, outputs=3):
    layers = [nn.Conv2d(channels, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()]
    layers += [nn.Conv2d(6, 6, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(6, outputs))


def pixels(count=12, channels=3):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(20, 230, (count, channels, 16, 16), generator=generator) / 255


class Noise:
    """Draws from every global random state, and from its own, as albumentations does."""

    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __call__(self, image):
        draws = random.random() + np.random.rand() + torch.rand(()) + self.generator.random()
        return image + 0.01 * draws


class Photos(Dataset):
    def __init__(self, *steps, images=None, labels=None, form=lambda *parts: parts):
        self.images = pixels() if images is None else images
        self.labels = torch.arange(len(self.images)) % 3 if labels is None else labels
        self.transform, self.form = transforms.Compose(steps), form

    def __len__(self):
        return len(self.images)

    def __getitem__(self, at):
        return self.form(self.transform(self.images[at]), self.labels[at])


def loader(*steps, shuffle=True, **options):
    return DataLoader(Photos(*steps, **options), 4, shuffle=shuffle)


class Theirs(LightningModule):
    def __init__(self, channels=3, outputs=3):
        super().__init__()
        self.net = network(channels, outputs)

    def forward(self, images):
        return self.net(images)

    def loss(self, batch):
        images, labels = batch.values() if isinstance(batch, dict) else batch[:2]
        outputs = self(images)
        if labels.is_floating_point():
            return F.mse_loss(outputs, labels.view_as(outputs))
        return F.cross_entropy(outputs, labels)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch), batch_size=4, sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.01)


def trainer(folder, *callbacks, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    plain = {"accelerator": "cpu", "max_epochs": 1, "default_root_dir": folder}
    return Trainer(callbacks=list(callbacks), **dict.fromkeys(quiet, False) | plain | options)


class Touchy(Theirs):
    """Has all that a careless callback could disturb."""

    def __init__(self):
        super().__init__()
        self.net[3].bias.requires_grad_(False)
        self.net[7].eval()
        self.extra = nn.Dropout(0.1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, images):
        self.calls += 1
        return self.net(self.extra(images))


def touchy_run(folder, *callbacks, **options):
    """Return all the state that training leaves."""
    seed_everything(0, verbose=False)
    module, data = Touchy(), loader(Noise(), transforms.Normalize(MEAN, STD))
    options |= {"max_epochs": 2, "accumulate_grad_batches": 2}
    trainer(folder, *callbacks, **options).fit(module, data, DataLoader(data.dataset, 5, True))
    return state_of(module)


def state_of(module):
    flags = [m.training for m in module.modules()] + [p.requires_grad for p in module.parameters()]
    draws = [random.random(), np.random.rand(), float(torch.rand(()))]
    gradients = {f"{k}.grad": p.grad for k, p in module.named_parameters() if p.grad is not None}
    return module.state_dict() | gradients | {"rest": torch.tensor(flags + draws)}
