"""The embedding architecture, a second stage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from lightning_xai.core import InputError
from lightning_xai.core.unused import refuse_unused
from lightning_xai.methods.class_paths import class_path, import_subclass
from lightning_xai.methods.importance.ia import IA
from lightning_xai.methods.importance.networks import EmbeddingNetwork
from lightning_xai.methods.importance.parts import (
    ContextNet,
    ResidualContextNet,
    TransformerContextNet,
)
from lightning_xai.methods.importance.second_stage import Frozen, SecondStage


class EA(SecondStage):
    """EA(p, k): IA with its importance frozen and its sum replaced by a ContextNet.

    Section 3.2 of "What is Important? Internal Interpretability of Models Processing Data with
    Inherent Structure". ComponentNet comes from the IA and is fine-tuned.

    Args:
        importance: The IA's checkpoint or run folder. The command line also takes its config.
        context: ``cnn`` is the paper's; ``transformer`` is its suggestion for future work.
        context_widths: Channels of each block. A transformer's are all equal.
        context_strides: The stride of each block of the CNN.
        dropout: Before the two linear layers.
        context_net: The class path of a ``ContextNet`` to use in place of the built-in ones.
            The four settings above are then refused.
    """

    def __init__(
        self,
        importance: str | Path | IA,
        context: Literal["cnn", "transformer"] = "cnn",
        context_widths: Sequence[int] = (256, 256, 256),
        context_strides: Sequence[int] = (1, 2, 2),
        dropout: float = 0.0,
        context_net: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        first = self.copy_first_stage(importance)
        network = first.network
        assert isinstance(network, EmbeddingNetwork)
        shape = (network.context_net.embedding_size, network.context_net.grid, self.num_classes)
        if context_net is not None:
            network.context_net = import_subclass(context_net, ContextNet)(*shape)
            self.hparams["context_net"] = class_path(type(network.context_net))
            refuse_unused(
                EA,
                "with a context_net",
                context=context,
                context_widths=context_widths,
                context_strides=context_strides,
                dropout=dropout,
            )
        elif context == "cnn":
            network.context_net = ResidualContextNet(
                *shape, context_widths, context_strides, dropout
            )
        elif context == "transformer":
            refuse_unused(EA, "in a transformer", context_strides=context_strides)
            network.context_net = TransformerContextNet(*shape, context_widths, dropout)
        else:
            raise InputError(f"context is {context!r}. Give 'cnn' or 'transformer'.")
        network.importance_net = Frozen(network.importance_net)
        self.adopt(first.model)
