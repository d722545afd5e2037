"""A network that training cannot change."""

from typing import Self

from torch import Tensor, nn


class Frozen(nn.Module):
    """Holds a network whose weights and BatchNorm statistics stay as they are.

    Turning gradients off is not enough: any ``train()`` on a parent restarts the statistics.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode."""
        return super().train(False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the network's output."""
        return self.network(inputs)
