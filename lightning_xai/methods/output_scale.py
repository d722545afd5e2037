"""A regression learns standardised targets, and answers in the units of its labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_xai.core import Classifier, DataError, UnsupportedModelError
from lightning_xai.data.loading import ImageDataset
from lightning_xai.models.loading.hub import head_parameters


class OutputScale(nn.Module):
    """Maps standardised outputs to the labels' units. It is part of the network, and its weights.

    Args:
        outputs: How many quantities there are.
        spatial: Whether it follows a convolution, whose outputs are (B, C, h, w).

    Example:
        >>> scale = OutputScale(1)
        >>> scale.fit(torch.tensor([[40.0], [60.0]]))
        >>> scale(torch.tensor([[0.0], [1.0]])).flatten().tolist()
        [50.0, 60.0]
    """

    mean: Tensor
    std: Tensor
    fitted: Tensor

    def __init__(self, outputs: int, spatial: bool = False) -> None:
        super().__init__()
        shape = (outputs, 1, 1) if spatial else (outputs,)
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("fitted", torch.tensor(False))

    def forward(self, outputs: Tensor) -> Tensor:
        """Return the quantities. Under mixed precision they are in float32."""
        return outputs * self.std + self.mean

    def fit(self, labels: Tensor) -> None:
        """Take the mean and the standard deviation of each column of (N, C) labels."""
        if not labels.isfinite().all():
            raise DataError(
                f"{int((~labels.isfinite()).any(1).sum()):,} training images have a label that is "
                "not a finite number. Give them their values, or leave them out."
            )
        std, mean = torch.std_mean(labels.double(), 0, correction=0)
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(std.where((labels != labels[:1]).any(0), 1).view_as(self.std))
        self.fitted.fill_(True)


class ScaledNetwork(nn.Module):
    """A network of this package, which applies a regression's ``output_scale`` itself."""

    output_scale: OutputScale | None

    def scaled(self, outputs: Tensor) -> Tensor:
        """Return (B, C) outputs in the labels' units. Logits stay as they are."""
        scale = getattr(self, "output_scale", None)
        return outputs if scale is None else scale(outputs)


def add_output_scale(model: Classifier, outputs: int) -> None:
    """Put an :class:`OutputScale` after the network's last layer.

    The network keeps its class wherever that layer can be found, so the same explainers fit it.
    """
    network = model.network
    if isinstance(network, ScaledNetwork):
        network.output_scale = OutputScale(outputs)
        return
    try:
        last = set(head_parameters(model))
    except UnsupportedModelError:
        last = set()
    heads = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and layer.weight in last
        and len(layer.weight) == outputs
    }
    for name, head in heads.items():
        scale = OutputScale(outputs, spatial=isinstance(head, nn.Conv2d))
        network.set_submodule(name, nn.Sequential(head, scale))
    if not heads:
        model.network = nn.Sequential(network, OutputScale(outputs))


def output_scales(model: Classifier) -> list[OutputScale]:
    """Return a regression's scales, which are all alike. A distilled network has two."""
    return [layer for layer in model.modules() if isinstance(layer, OutputScale)]


def all_labels(source: Any) -> Tensor:
    """Return the (N, C) labels of a split, or of the whole dataset behind a loader of batches."""
    dataset = getattr(source, "dataset", source)
    if isinstance(dataset, ImageDataset):  # It knows them without reading an image.
        return torch.tensor([sample.label for sample in dataset.samples], dtype=torch.float64)
    if isinstance(source, DataLoader):
        # A loader of its own leaves the trainer's where it is, and is not shared among processes.
        source = DataLoader(
            dataset,
            source.batch_size or (None if source.batch_sampler is None else 1),
            num_workers=0 if isinstance(dataset, IterableDataset) else source.num_workers,
            collate_fn=source.collate_fn,
            generator=torch.Generator(),
        )
    return torch.cat([batch.labels.cpu() for batch in source])
