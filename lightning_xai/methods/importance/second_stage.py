"""What EA and PA share: they start from a trained IA, whose ImportanceNet stays frozen."""

import copy
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from lightning_xai.core import CheckpointError, InputError
from lightning_xai.core.errors import counted
from lightning_xai.core.files import is_config
from lightning_xai.core.unused import allowing_unused
from lightning_xai.methods.importance.base import ImportanceMethod
from lightning_xai.methods.importance.ia import IA


class SecondStage(ImportanceMethod):
    """Takes parts of a trained IA, whose settings it keeps so that it loads without that file."""

    earlier_stage = "importance"
    earlier_method = IA

    def copy_first_stage(self, importance: str | Path | IA) -> IA:
        """Return a private copy of the first stage."""
        if isinstance(importance, IA):
            with allowing_unused():
                first = IA.from_settings(importance.settings())
            first.load_state_dict(importance.state_dict())
            first.model.history = importance.model.history
        elif is_config(importance):
            raise InputError(
                f"{importance} is a config, which only 'lightning_xai fit' trains. In Python, give "
                "a trained IA, its checkpoint or its run folder."
            )
        else:
            first = IA.load_from_checkpoint(importance)
        if first.image_size != self.image_size:
            raise InputError(
                f"The IA was trained on images of {first.image_size} pixels, and these have "
                f"{self.image_size}. Set --data.image_size {first.image_size}, or train another IA."
            )
        if first.channels != self.channels:
            raise InputError(
                f"The IA was trained on images of {counted(first.channels, 'channel')}, and these "
                f"have {self.channels}. Give images of its kind, or train another IA."
            )
        # The scale of its outputs goes with its head, which no second stage keeps.
        first.network.output_scale = None
        self.first_settings = copy.deepcopy(first.settings())
        return first.train()

    def check_continues(self, checkpoint: dict[str, Any], source: str | Path) -> None:
        """Also refuse a checkpoint that was trained on the importance of another IA."""
        super().check_continues(checkpoint, source)
        frozen = {k: v for k, v in self.state_dict().items() if ".importance_net." in k}
        if not all(checkpoint["state_dict"][k].equal(v.cpu()) for k, v in frozen.items()):
            raise CheckpointError(
                f"{source} was trained with another IA. Give that one as importance, or train "
                "without the checkpoint."
            )

    def settings(self) -> dict[str, Any]:
        """Return the settings, with the IA's in place of its path."""
        return super().settings() | {"importance": self.first_settings}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Build the module with random weights."""
        first = IA.from_settings(settings["importance"])
        return super().from_settings(settings | {"importance": first})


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
