"""A ResNet of B-cos layers, and three views of its (B, K, 2·channels, H, W) linear maps."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core import InputError, Task, require_positive
from lightning_xai.core.errors import check_choice
from lightning_xai.methods.bcos.layers import BCosConv2d
from lightning_xai.methods.output_scale import ScaledNetwork

Block: TypeAlias = Literal["basic", "bottleneck"]

_EXPANSION = {"basic": 1, "bottleneck": 4}
_OPAQUE_QUANTILE = 0.995
# The probability of one of several labels, where there is no evidence for it.
_PRIOR = 0.01


def with_complement(images: Tensor) -> Tensor:
    """Return (r, g, b, 1−r, 1−g, 1−b), in which each colour has a direction of its own."""
    return torch.cat([images, 1 - images], 1)


class BCosBlock(nn.Module):
    """Two or three B-cos layers and a shortcut. It needs no activation."""

    def __init__(self, block: Block, inputs: int, width: int, stride: int, exponent: float) -> None:
        super().__init__()
        outputs = width * _EXPANSION[block]
        shapes = (
            [(inputs, width, 3, stride), (width, outputs, 3, 1)]
            if block == "basic"
            else [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        )
        self.branch = nn.ModuleList(BCosConv2d(*shape, exponent) for shape in shapes)
        reshaped = stride != 1 or inputs != outputs
        self.shortcut = BCosConv2d(inputs, outputs, 1, stride, exponent) if reshaped else None

    def forward(self, features: Tensor, explaining: bool = False) -> Tensor:
        """Return the sum of the branch and the shortcut."""
        shortcut = features if self.shortcut is None else self.shortcut(features, explaining)
        for layer in self.branch:
            features = layer(features, explaining)
        return features + shortcut


class BCosResNet(ScaledNetwork):
    """Maps images in [0, 1] to logits. :class:`BCos` describes the arguments.

    Attributes:
        offset: The constant in each logit. Without evidence, it makes a sigmoid of 1/C, or of
            0.01 in a multi-label model. A regression's constant is the mean of ``output_scale``.
    """

    def __init__(
        self,
        num_classes: int,
        block: Block = "basic",
        depths: Sequence[int] = (2, 2, 2, 2),
        widths: Sequence[int] = (64, 128, 256, 512),
        stem_width: int = 64,
        stem_size: int = 7,
        exponent: float = 2.0,
        temperature: float = 1.0,
        task: Task = "multiclass",
        channels: int = 3,
    ) -> None:
        super().__init__()
        require_positive(stem_width=stem_width, stem_size=stem_size, temperature=temperature)
        check_choice("block", block, _EXPANSION)
        if not depths or len(depths) != len(widths) or min(*depths, *widths) < 1:
            raise InputError(
                f"Got depths {list(depths)} and widths {list(widths)}. Give a positive number in "
                "each for every stage."
            )
        if stem_size % 2 == 0:
            raise InputError(f"stem_size is {stem_size}. Give an odd number, such as 7.")
        if not 1 <= exponent < math.inf:
            raise InputError(f"exponent is {exponent}. Give 1 or more; the paper's B is 2.")
        self.temperature, self.offset = temperature, 0.0
        if task != "regression":
            self.offset = -math.log(num_classes - 1 if task == "multiclass" else 1 / _PRIOR - 1)
        self.stem = BCosConv2d(2 * channels, stem_width, stem_size, 2, exponent)
        self.pool = nn.AvgPool2d(3, 2, 1)
        self.blocks = nn.ModuleList()
        features = stem_width
        for stage, (depth, width) in enumerate(zip(depths, widths, strict=True)):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                self.blocks.append(BCosBlock(block, features, width, stride, exponent))
                features = width * _EXPANSION[block]
        self.head = BCosConv2d(features, num_classes, exponent=exponent, batch_norm=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, C) logits."""
        return self.scaled(self.evidence(with_complement(images)) + self.offset)

    def evidence(self, inputs: Tensor, explaining: bool = False) -> Tensor:
        """Return the logits less their offset, for images with their complement."""
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        features = self.pool(self.stem(inputs, explaining))
        for block in self.blocks:
            features = block(features, explaining)
        votes = self.head(features, explaining)
        # In half precision the offset would round small differences between classes away.
        wide = torch.promote_types(votes.dtype, torch.float32)
        return votes.to(wide).mean((2, 3)) / self.temperature

    def linear_maps(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the (B, K, 2·channels, H, W) weights of the inputs, for (B, K) classes.

        They are those of eval mode, without autocast, whatever mode the caller is in.
        """
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(images.device.type, enabled=False),
        ):
            inputs = with_complement(images.detach()).requires_grad_()
            outputs = self.scaled(self.evidence(inputs, explaining=True))
            scores = outputs.gather(1, targets.clone()).sum(0)
            maps = [torch.autograd.grad(score, inputs, retain_graph=True)[0] for score in scores]
        return torch.stack(maps, 1)


def contributions(weights: Tensor, images: Tensor) -> Tensor:
    """Return each pixel's (B, K, H, W) term in the logit."""
    return (weights * with_complement(images)[:, None]).sum(2)


def alpha(weights: Tensor, images: Tensor, window: int) -> Tensor:
    """Return (B, K, H, W) opacity in [0, 1].

    It is the length of a pixel's weights, or 0 where the pixel counts against the class, averaged
    over a square of ``window`` pixels and divided by its 99.5th percentile.
    """
    lengths = weights.square().sum(2).sqrt().where(contributions(weights, images) >= 0, 0)
    for size in ((window, 1), (1, window)):
        lengths = F.avg_pool2d(lengths, size, 1, (size[0] // 2, size[1] // 2))
    opaque = lengths.flatten(2).quantile(_OPAQUE_QUANTILE, dim=2)[..., None, None]
    return (lengths / opaque.clamp(min=torch.finfo(lengths.dtype).tiny)).clamp(max=1)


def colours(weights: Tensor) -> Tensor:
    """Return the (B, K, channels, H, W) colour that each pixel's positive weights point to."""
    own, complement = weights.clamp(min=0).chunk(2, dim=2)
    return own / (own + complement).clamp(min=torch.finfo(weights.dtype).tiny)
