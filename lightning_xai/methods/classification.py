"""A plain classifier: the model to explain, and the baseline of the self-explaining ones."""

from typing import Any, Literal, Self

from torch import Tensor

from lightning_xai.core.errors import check_choice
from lightning_xai.methods.channels_last import run_channels_last
from lightning_xai.methods.supervised import Supervised
from lightning_xai.models.loading.hub import head_parameters


class Classification(Supervised):
    """Trains or fine-tunes any timm model.

    Args:
        architecture: A timm name such as ``resnet50.a1_in1k``, or a Hugging Face ViT or DINOv2.
        pretrained: Whether to start from its published weights.
        architecture_options: Plain values for timm's constructor, such as ``drop_path_rate``.
        finetune: ``full``, or ``head`` to keep all else fixed, BatchNorm statistics included.

    Example:
        >>> import torch
        >>> module = Classification("test_resnet", num_classes=3, image_size=32).eval()
        >>> module(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        architecture: str = "resnet18",
        pretrained: bool = False,
        architecture_options: dict[str, Any] | None = None,
        finetune: Literal["full", "head"] = "full",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_choice("finetune", finetune, ("full", "head"))
        self.adopt(self.create_backbone(architecture, pretrained, architecture_options))
        self.finetune = finetune
        if finetune == "head":
            self.model.requires_grad_(False)
            for parameter in head_parameters(self.model):
                parameter.requires_grad_(True)

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, C) logits for (B, channels, H, W) images in [0, 1]."""
        return run_channels_last(self.model, images)

    def train(self, mode: bool = True) -> Self:
        """Set the mode; a network whose head alone is trained stays in eval mode."""
        super().train(mode)
        if self.finetune == "head":
            self.model.eval()
        return self
