"""Recognising the vision transformers whose insides an explainer can rely on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from timm import layers
from timm.models import beit, deit, eva, vision_transformer
from torch import Tensor, nn

from lightning_xai.core import Classifier, InputError, ModelRunner, UnsupportedModelError
from lightning_xai.core.hardware import to_device
from lightning_xai.core.logits import FinalActivation
from lightning_xai.core.outputs import without_log_softmax
from lightning_xai.core.paths import runs_own_code
from lightning_xai.core.runner import frozen_eval
from lightning_xai.models.loading.building import ClassAndMeanPool
from lightning_xai.models.tracing.features import find_layer
from lightning_xai.models.tracing.receptive_fields import GridExtent, Span
from lightning_xai.models.vit.layers import (
    GATED_MLPS,
    GATES,
    LINEARS,
    NORMS,
    Affine,
    PartsError,
    UnitLength,
    runs_as,
)
from lightning_xai.models.vit.trial import TokenGrid, assemble, first_tokens, token_grid

_PLAIN = (vision_transformer.VisionTransformer, deit.VisionTransformerDistilled)
_RELATIVE = (beit.Beit, eva.Eva)
_BLOCKS = (vision_transformer.Block, beit.Block, eva.EvaBlock)
_ATTENTIONS = (layers.Attention, beit.Attention, eva.EvaAttention)
_EMBEDDINGS = (layers.PatchEmbed, layers.HybridEmbed)
_PAPER_DEPTH = 12

_KNOWN_LAYERS = (
    *_BLOCKS,
    *_ATTENTIONS,
    *NORMS,
    *GATES,
    *GATED_MLPS,
    *LINEARS,
    UnitLength,
    ClassAndMeanPool,
    layers.AttentionPoolLatent,
    layers.DropPath,
    layers.LayerScale,
    layers.Mlp,
    nn.Dropout,
    nn.Identity,
    nn.ReLU,
    nn.Sequential,
)


def override(stack: ExitStack, module: nn.Module, name: str, value: bool) -> None:
    """Set a flag, if the module has it, until the stack closes."""
    if hasattr(module, name):
        stack.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)


class ViT:
    """A classifier that is known to be a stack of pre-norm blocks with global softmax attention.

    Tokens are the prefix (class token, distillation token, registers) and then the patches, row
    by row. Each block computes U = X + attention(norm(X)), then U + MLP(norm(U)).

    timm's ViT, DeiT, BEiT and EVA run as they are. Any other network runs up to its first block,
    and its named parts go on from there, once they have passed their trial.

    Args:
        model: Holds the network.
        method: The explainer or trained method that asks, which refusals name.
        class_token: Whether the head must read the class token.

    Attributes:
        network: timm's network, or else the parts under the names that timm gives them.
        embedding: The module that returns the bare patch embeddings.
        readers: The number of leading tokens that a class-token head reads: two for a distilled
            DeiT, otherwise one.

    Raises:
        UnsupportedModelError: For any other network.
    """

    def __init__(self, model: Classifier, method: object, class_token: bool = True) -> None:
        self.model = model
        self._method = method if isinstance(method, str) else type(method).__name__
        network: Any = model.network
        self._is_timm = runs_as(network, *_PLAIN, *_RELATIVE) and not hasattr(network, "vit_parts")
        if not self._is_timm:
            with self._refusing():
                network = assemble(model)
        self.network: Any = network
        self._require_known_structure()
        self.blocks: list[Any] = list(network.blocks)
        self.embedding = network.patch_embed if self._is_timm else network.parts.patch_embedding
        self.readers = 1 if getattr(network, "head_dist", None) is None else 2
        self._grid: TokenGrid
        self._size: tuple[int, ...] | None = None
        if model.image_size is not None:
            self.fit(model.image_size)
        if class_token and network.global_pool != "token":
            self.refuse(
                "it follows the class token's attention, so the head must read that token alone, "
                f"but its pooling is {network.global_pool!r}",
                "LeGrad, LibraFullGrad or Grad-CAM",
            )

    @property
    def depth(self) -> int:
        """The number of blocks."""
        return len(self.blocks)

    @property
    def prefix(self) -> int:
        """The number of tokens before the patches."""
        return self.network.num_prefix_tokens

    @property
    def width(self) -> int:
        """D, the size of a token."""
        if self._is_timm:
            return self.network.embed_dim
        self.fit(self._own_size())
        return self._grid.width

    def fit(self, size: Sequence[int]) -> None:
        """Get ready for images of (H, W). This may run the network, so it comes before any hook."""
        if not self._is_timm and self._size != tuple(size):
            with self._refusing():
                self._grid = token_grid(self.model, size)
            self._size, self.network.num_prefix_tokens = tuple(size), self._grid.prefix

    def refuse(self, reason: str, others: str = "Grad-CAM, occlusion or RISE") -> NoReturn:
        """Raise ``UnsupportedModelError`` with this reason."""
        raise UnsupportedModelError(
            f"{self._method} cannot explain this {type(self.model.network).__name__}: {reason}. "
            f"Use another method, such as {others}."
        )

    def require_absolute_positions(self) -> None:
        """Refuse networks that can bring positions into the attention scores."""
        if self._is_timm and not runs_as(self.network, *_PLAIN):
            self.refuse(
                "it has no rule for the relative and rotary positions of BEiT and EVA",
                "LibraFullGrad",
            )

    def require_known_layers(self) -> None:
        """Refuse networks with any layer after the embedding that has no propagation rule."""
        for name, module in self.layers():
            odd = module.nonlinear_source() if isinstance(module, Affine) else None
            if odd is not None or not runs_as(module, *_KNOWN_LAYERS):
                kind = type(module if odd is None else odd).__name__
                self.refuse(f"it has no rule for {name}, a {kind}")

    def require_linear_values(self) -> None:
        """Refuse networks in which a token's value has no projection of its own."""
        if any(not runs_as(_attention_norm(block), nn.Identity) for block in self.blocks):
            self.refuse(
                "it projects each token's value, and this attention normalises their mixture first",
                "the head-wise form",
            )
        for projection in (block.attn.proj for block in self.blocks):
            layer = projection if isinstance(projection, Affine) else Affine(projection)
            if (odd := layer.nonlinear_source()) is not None:
                reason = f"it projects each token's value, and a {type(odd).__name__} is not linear"
                self.refuse(reason, "the head-wise form")

    def pools_by_attention(self) -> bool:
        """Return whether a learned query reads the tokens. A pooling that is unknown is refused."""
        pool = getattr(self.network, "attn_pool", None)
        if pool is not None and not runs_as(pool, layers.AttentionPoolLatent, ClassAndMeanPool):
            self.refuse(f"it has no rule for the pooling, a {type(pool).__name__}")
        return isinstance(pool, layers.AttentionPoolLatent)

    def layers(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and module of everything from the first block to the logits."""
        for name in ("blocks", "norm", "attn_pool", "fc_norm", "neck", "head", "head_dist"):
            part = getattr(self.network, name, None)
            if part is not None:
                found = part.named_modules(prefix=name)
                yield from (pair for pair in found if not isinstance(pair[1], nn.ModuleList))

    def start_block(self, given: int | None, paper: int = 0) -> int:
        """Return the block given, or the one at the depth that ``paper`` has among 12 blocks."""
        if given is None:
            return paper * self.depth // _PAPER_DEPTH
        if given >= self.depth:
            raise UnsupportedModelError(
                f"{self._method} has start_block {given}, but the model has {self.depth} blocks. "
                f"Give 0 to {self.depth - 1}."
            )
        return given

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[ExitStack]:
        """Make attention explicit from block ``start`` on, and yield a stack for further changes.

        Fused attention never forms its matrix, so it is switched off inside the ``with`` block.
        """
        with ExitStack() as stack:
            for block in self.blocks[start:]:
                override(stack, block.attn, "fused_attn", False)
            yield stack

    def run(self, inputs: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """Return the (B, C) logits of normalised inputs, and their patch grid (h, w)."""
        if not self._is_timm:
            self.fit(inputs.shape[2:])
            tokens = first_tokens(self.model, self.network, inputs.detach())
            output = self.network(tokens.movedim(self._grid.batch_axis, 0))
            rows, columns = self._grid.cells.shape
            return self.model.as_logits(output, len(inputs)), (rows, columns)
        self._require_whole_patches(*inputs.shape[-2:])
        grids = []
        with self.network.patch_embed.proj.register_forward_hook(
            lambda _module, _args, output: grids.append(tuple(output.shape[-2:]))
        ):
            logits = self.model.logits(inputs.detach())
        return logits, grids[0]

    def placed(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Return (..., h, w) maps of the patches as maps of whole images of (H, W).

        They differ if the patches leave the last pixels out, as 14 do of 384, or if a hook or a
        new stem crops or pads the image.
        """
        cells, extent = self.located(maps, size)
        return extent.place(cells, size)

    def located(self, maps: Tensor, size: Sequence[int]) -> tuple[Tensor, GridExtent]:
        """Return (..., h, w) maps of the patches the same way up as the image, and their extent."""
        if not self._is_timm:
            self.fit(size)
            cells = maps.flatten(-2)[..., to_device(self._grid.cells, maps.device)]
            return cells, self._grid.extent
        model, embedding = self.model, self.network.patch_embed
        stock = isinstance(embedding, layers.PatchEmbed) and type(embedding.proj) is nn.Conv2d
        if stock and not runs_own_code(model):
            sides = zip(size, embedding.patch_size, strict=True)
            return maps, GridExtent(*(Span(0, 1 - n % patch / n) for n, patch in sides))
        with frozen_eval(model, size) as ready:
            layer = find_layer(ready, size, "patch_embed")
        return maps.flatten(-2)[..., layer.layout.cells.to(maps.device)], layer.extent

    def features_last(self, embeddings: Tensor) -> Tensor:
        """Return a view of what :attr:`embedding` returned, as (B, ..., D)."""
        if self._is_timm:
            return embeddings
        return embeddings.movedim(self._grid.embedding_axes, (0, -1))

    def as_embedded(self, features: Tensor) -> Tensor:
        """Undo :meth:`features_last`."""
        if self._is_timm:
            return features
        return features.movedim((0, -1), self._grid.embedding_axes).contiguous()

    @torch.no_grad()
    def blank_embedding(self) -> Tensor:
        """Return the (D,) bare embedding of a patch in the colour of the model's mean."""
        model, embedding = self.model, self.embedding
        size = (embedding.img_size or embedding.patch_size) if self._is_timm else self._own_size()
        inputs = torch.zeros(1, model.channels, *size, dtype=model.dtype, device=model.device)
        if self._is_timm:
            return embedding(inputs).flatten(0, -2).mean(0)
        self.fit(size)
        found: list[Tensor] = []
        with embedding.register_forward_hook(lambda _m, _a, out: found.append(out.clone())):
            first_tokens(model, self.network, inputs)
        return self.features_last(found[0]).flatten(0, -2).mean(0)

    def head(self, features: Tensor) -> Tensor:
        """Return (B, C) logits for (B, N, D) tokens that have passed the final norm."""
        found = ModelRunner.of(self.model).behaviour
        with ExitStack() as stack:
            # The runner takes a final activation off the whole network, which is not called here.
            if self._is_timm and found and found.activation:
                stack.enter_context(FinalActivation().taken_off(self.network.head))
            if self._is_timm and found and found.log_softmax:
                stack.enter_context(without_log_softmax(self.network.head))
            return self.model.as_logits(self.network.forward_head(features))

    def run_on_patches(self, tokens: Tensor, patches: Tensor) -> Tensor:
        """Return (M, C) logits with all but the prefix and some patches dropped.

        Args:
            tokens: (N, D) input of the first block for one image, which holds the positions.
            patches: (M, n) indices into the flattened patch grid.
        """
        self.model.count_passes(len(patches))
        prefix = tokens[: self.prefix].expand(len(patches), -1, -1)
        kept = torch.cat([prefix, tokens[self.prefix + patches]], dim=1)
        return self.head(self.network.norm(self.network.blocks(kept)))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except PartsError as error:
            self.refuse(str(error))

    def _own_size(self) -> tuple[int, int]:
        if self.model.image_size is None:
            raise InputError(
                f"{self._method} needs to know the size of the images that this "
                f"{type(self.model.network).__name__} takes. Give image_size."
            )
        return self.model.image_size

    def _require_known_structure(self) -> None:
        network = self.network
        if network is None:
            self.refuse(
                "it needs a vision transformer with global attention: one of timm, torchvision or "
                "transformers with its forward pass unchanged, or one that has a vit_parts() "
                "method. Convolutional networks and windowed transformers have no such attention"
            )
        if self._is_timm and not runs_as(network.patch_embed, *_EMBEDDINGS):
            self.refuse(f"the patch grid of a {type(network.patch_embed).__name__} is unknown")
        if not network.global_pool:
            self.refuse("it returns tokens, not logits (global_pool is empty)")
        if len(set(network.blocks)) < max(len(network.blocks), 1):
            self.refuse("it needs at least one block, and each block to run once")
        for index, block in enumerate(network.blocks):
            if not runs_as(block, *_BLOCKS):
                self.refuse(
                    "it needs timm's pre-norm blocks, in which an MLP follows attention, and "
                    f"block {index} is a {type(block).__name__} with another forward pass"
                )
            gated = getattr(block.attn, "gate", None) is not None
            if gated or not runs_as(block.attn, *_ATTENTIONS):
                self.refuse(
                    f"it needs timm's plain softmax attention, and block {index} has a "
                    f"{'gated' if gated else 'different'} {type(block.attn).__name__}"
                )

    def _require_whole_patches(self, height: int, width: int) -> None:
        embedding = self.network.patch_embed
        if not isinstance(embedding, layers.PatchEmbed):
            return
        if embedding.strict_img_size and embedding.img_size is not None:
            fits, sizes = (height, width) == embedding.img_size, f"{embedding.img_size}"
        else:
            # A grid that reaches into padding would not line up with the image.
            rows, columns = embedding.patch_size
            fits, sizes = not (height % rows or width % columns), f"a multiple of {(rows, columns)}"
        if not fits:
            raise InputError(
                f"The images are {(height, width)}, which the model's patch grid does not fit. "
                f"Resize them to {sizes}."
            )


def _attention_norm(block: Any) -> nn.Module:
    return getattr(block.attn, "norm", nn.Identity())
