"""The trial that a network's named parts compute what it does, which also finds its patches."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core import Classifier, ModelRunner
from lightning_xai.core.checks import FAILURES, explaining_size_errors, first_line
from lightning_xai.core.runner import frozen_eval
from lightning_xai.models.tracing.layouts import LayoutTracer
from lightning_xai.models.tracing.receptive_fields import GridExtent, find_layout
from lightning_xai.models.vit.assembly import AssembledViT
from lightning_xai.models.vit.layers import PartsError
from lightning_xai.models.vit.libraries import find_parts

# As shares of the largest value: of what a step computes, and of the tokens that it is added to.
_STEP_ROUNDING, _SUM_ROUNDING = 2e-4, 1e-5


@dataclass(frozen=True, eq=False)
class TokenGrid:
    """Where a network holds its patches, for images of one size.

    Attributes:
        prefix: The number of tokens before the patches.
        cells: (h, w) indices into the patch tokens, the same way up as the image.
        extent: Where the grid lies on the image.
        batch_axis: The axis of the images in the tokens.
        embedding_axes: The axes of the images and of the features in the bare patch embeddings.
        width: D, the size of a token.
    """

    prefix: int
    cells: Tensor
    extent: GridExtent
    batch_axis: int
    embedding_axes: tuple[int, int]
    width: int


class _Reached(Exception):  # noqa: N818
    """Ends a forward pass that has gone far enough."""


def assemble(model: Classifier) -> AssembledViT | None:
    """Return the parts of the vision transformer that a model is or holds, put together."""
    parts = find_parts(model.network)
    return None if parts is None else AssembledViT(parts, model.task)


def first_tokens(model: Classifier, vit: AssembledViT, inputs: Tensor) -> Tensor:
    """Run the network's own code on normalised inputs, and return what enters the first block."""
    found: list[Tensor] = []

    def stop(_module: nn.Module, args: tuple[Tensor, ...]) -> None:
        found.append(args[0])
        raise _Reached

    with vit.blocks[0].norm1.register_forward_pre_hook(stop), suppress(_Reached):
        model.logits(inputs)
    if not found:
        raise PartsError("its forward pass never calls the first block's norm1")
    return found[0]


def token_grid(model: Classifier, size: Sequence[int]) -> TokenGrid:
    """Return the grid for images of (H, W), after a trial that is repeated when weights change.

    Raises:
        PartsError: If the parts do not give the network's own tokens and logits.
    """

    def run() -> TokenGrid:
        with frozen_eval(model, size) as ready, torch.no_grad():
            generator = torch.Generator().manual_seed(0)
            image = torch.rand(1, ready.channels, *size, generator=generator)
            image = image.to(ready.device, ready.dtype)
            vit = assemble(ready)
            assert vit is not None
            with explaining_size_errors(ready, image):
                grid = _find_grid(ready, vit, image)
            vit.num_prefix_tokens = grid.prefix
            _require_same_steps(ready, vit, image, grid.batch_axis)
            return grid

    return ModelRunner.of(model).memoize((token_grid, *size, _stamp(model.network)), run)


def _stamp(network: nn.Module) -> Hashable:
    """A head that starts at zero passes any trial, and a hook can change any block."""
    versions = sum(p._version for p in network.parameters() if not p.is_inference())
    inner = list(network.modules())[1:]
    return versions, *(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in inner)


def _find_grid(model: Classifier, vit: AssembledViT, image: Tensor) -> TokenGrid:
    embeddings: list[Any] = []
    tracer, embedding = LayoutTracer(image), vit.parts.patch_embedding
    with embedding.register_forward_hook(lambda _m, _a, out: embeddings.append(out)), tracer:
        tokens = first_tokens(model, vit, model.normalize(image))
    footprint = tracer.footprints.get(tokens)
    layout = footprint and find_layout(footprint.boxes)
    if not layout or tokens.ndim != 3 or layout.channel_axis != 2:
        raise PartsError("what enters its first block is not one sequence of a grid of patches")
    count = tokens.shape[1 - layout.batch_axis]
    prefix = count - layout.cells.numel()
    if layout.cells.min() != prefix:
        raise PartsError("it needs the class token and any registers to come before the patches")
    once = len(embeddings) == 1 and isinstance(embeddings[0], Tensor)
    bare = tracer.footprints.get(embeddings[0]) if once else None
    before = bare and find_layout(bare.boxes)
    if (
        not before
        or not torch.equal(before.cells, layout.cells - prefix)
        or before.shape[before.channel_axis] != tokens.shape[2]
    ):
        raise PartsError(
            f"its patch embedding, a {type(embedding).__name__}, must run once and return a vector "
            f"of {tokens.shape[2]} numbers for each patch, in the order of the tokens"
        )
    axes = before.batch_axis, before.channel_axis
    return TokenGrid(
        prefix, before.cells, footprint.extent, layout.batch_axis, axes, tokens.shape[2]
    )


def _require_same_steps(model: Classifier, vit: AssembledViT, image: Tensor, axis: int) -> None:
    """Compare each residual branch on its own, since the logits may hardly depend on one."""
    seen: list[Tensor] = []
    norms = [norm for block in vit.blocks for norm in (block.norm1, block.norm2)]
    with ExitStack() as stack:
        for norm in set(norms):
            hook = norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
            stack.enter_context(hook)
        logits = model(image)
    if len(seen) != len(norms):
        raise PartsError(
            f"its {len(vit.blocks)} blocks have {len(norms)} norms, but its forward pass calls "
            f"those {len(seen)} times"
        )
    states = [state.movedim(axis, 0) for state in seen]
    for index, block in enumerate(vit.blocks):
        tokens, middle, *after = states[2 * index : 2 * index + 3]
        attention = nn.Sequential(block.norm1, block.attn, block.ls1)
        _require_same(f"the attention of block {index}", attention, tokens, middle, skip=tokens)
        if after:
            mlp = nn.Sequential(block.norm2, block.mlp, block.ls2)
            _require_same(f"the MLP of block {index}", mlp, middle, after[0], skip=middle)

    def rest(tokens: Tensor) -> Tensor:
        return model.as_logits(vit.forward_head(vit.norm(vit.blocks[-1](tokens))), 1)

    _require_same("the last MLP, the final norm, the pooling or the head", rest, states[-2], logits)


def _require_same(
    name: str,
    step: Callable[[Tensor], Tensor],
    given: Tensor,
    expected: Tensor,
    skip: Tensor | None = None,
) -> None:
    remedy = "Name the network's parts in a vit_parts() method, or mend the one that it has"
    try:
        found = step(given)
        added = expected if skip is None else expected - skip
        gap = (found - added).abs().max() if found.shape == added.shape else torch.inf
    except torch.OutOfMemoryError:
        raise
    except (*FAILURES, AttributeError, IndexError) as error:
        raise PartsError(f"{name} fails on its own ({first_line(error)}). {remedy}") from error
    if not gap <= _STEP_ROUNDING * added.abs().max() + _SUM_ROUNDING * expected.abs().max():
        raise PartsError(
            f"its forward pass is not that of a plain pre-norm vision transformer with these "
            f"parts. They differ at {name}. {remedy}"
        )
