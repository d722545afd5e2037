"""The importance architecture, the first stage."""

from collections.abc import Sequence
from typing import Any, Literal

from lightning_xai.core import Classifier, InputError, require_positive
from lightning_xai.core.unused import refuse_unused
from lightning_xai.methods.class_paths import class_path, constructor_arguments, import_subclass
from lightning_xai.methods.importance.base import ImportanceMethod
from lightning_xai.methods.importance.networks import EmbeddingNetwork
from lightning_xai.methods.importance.parts import (
    ComponentNet,
    ImportanceNet,
    ResidualComponentNet,
    ResidualImportanceNet,
    SumContextNet,
)

_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
# Their means, for each channel of images that are not RGB.
_GREY_MEAN, _GREY_STD = 0.449, 0.226


class IA(ImportanceMethod):
    """IA(p, k): classifies from the sum of patch embeddings, each scaled by its importance.

    Section 3.1 of "What is Important? Internal Interpretability of Models Processing Data with
    Inherent Structure". The paper gives no widths or strides; the conv head and
    ``important_share`` are additions.

    Args:
        patch_size: The paper's p. It must divide the image size.
        embedding_size: The paper's k.
        head: ``pooled`` is the paper's, a linear layer on the average feature. ``conv`` scores
            each patch from the features at its own place, and follows objects better.
        important_share: If given, the scores are standardised so that about this share of all
            patches is above 0.5. The loss alone ranks the patches but leaves that level open.
        contrast: With ``important_share``, the spread of the scores before the sigmoid.
        importance_widths: Channels of ImportanceNet's stem, then of each residual block.
        importance_strides: Their strides. The conv head lowers those that would pass the patch.
        component_widths: Channels of ComponentNet's stem, then of each residual block.
        component_strides: Their strides, lowered where they would pass the patch.
        importance_net: The class path of an ``ImportanceNet`` to use in place of the built-in one,
            whose ``head``, ``important_share``, ``contrast``, widths and strides are then refused.
        component_net: The class path of a ``ComponentNet`` to use in place of the built-in one,
            whose widths and strides are then refused.

    Example:
        >>> import torch
        >>> module = IA(patch_size=8, embedding_size=16, num_classes=3, image_size=32).eval()
        >>> importance, embeddings = module.decompose(torch.rand(2, 3, 32, 32))
        >>> importance.shape, embeddings.shape
        (torch.Size([2, 4, 4]), torch.Size([2, 4, 4, 16]))
    """

    def __init__(
        self,
        patch_size: int = 16,
        embedding_size: int = 128,
        head: Literal["pooled", "conv"] = "pooled",
        important_share: float | None = None,
        contrast: float = 3.0,
        importance_widths: Sequence[int] = (64, 64, 64, 128, 128, 256, 256, 512, 512),
        importance_strides: Sequence[int] = (2, 2, 1, 2, 1, 2, 1, 2, 1),
        component_widths: Sequence[int] = (32, 64, 128, 256),
        component_strides: Sequence[int] = (1, 2, 2, 2),
        importance_net: str | None = None,
        component_net: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        require_positive(patch_size=patch_size, embedding_size=embedding_size)
        grid, remainder = divmod(self.image_size, patch_size)
        if remainder:
            below = f"{grid * patch_size} or " if grid else ""
            raise InputError(
                f"Patches of {patch_size} pixels do not divide images of {self.image_size}. Set "
                f"--data.image_size {below}{(grid + 1) * patch_size}, or another patch_size."
            )
        if importance_net is None:
            if important_share is None:
                refuse_unused(IA, "without an important_share", contrast=contrast)
            scorer: ImportanceNet = ResidualImportanceNet(
                patch_size,
                grid,
                head,
                importance_widths,
                importance_strides,
                important_share,
                contrast,
                self.channels,
            )
        else:
            scorer = self._own_part(importance_net, ImportanceNet, patch_size, grid)
            self.hparams["importance_net"] = class_path(type(scorer))
            refuse_unused(
                IA,
                "with an importance_net",
                head=head,
                important_share=important_share,
                contrast=contrast,
                importance_widths=importance_widths,
                importance_strides=importance_strides,
            )
        if component_net is None:
            embedder: ComponentNet = ResidualComponentNet(
                patch_size, embedding_size, component_widths, component_strides, self.channels
            )
        else:
            embedder = self._own_part(component_net, ComponentNet, patch_size, embedding_size)
            self.hparams["component_net"] = class_path(type(embedder))
            refuse_unused(
                IA,
                "with a component_net",
                component_widths=component_widths,
                component_strides=component_strides,
            )
        context = SumContextNet(embedding_size, grid, self.num_classes)
        mean = _MEAN if self.channels == 3 else [_GREY_MEAN] * self.channels
        std = _STD if self.channels == 3 else [_GREY_STD] * self.channels
        self.adopt(Classifier(EmbeddingNetwork(scorer, embedder, context), mean, std))

    def _own_part(self, path: str, base: type, *sizes: int) -> Any:
        """Build a user's network. One that is written for RGB need not take ``channels``."""
        cls: type = import_subclass(path, base)
        if self.channels == 3:
            return cls(*sizes)
        if "channels" not in constructor_arguments(cls):
            raise InputError(
                f"{path} does not take channels, and these images have {self.channels}. Add that "
                "argument to its constructor."
            )
        return cls(*sizes, channels=self.channels)
