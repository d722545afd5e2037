"""What exported programs, TorchScript and ONNX graphs share, so that each acts as a network."""

import hashlib
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_xai.core.errors import InputError, UnsupportedModelError

# Other batch sizes use other kernels, which round differently.
_TOLERANCE = 1e-3
_MAX_COLOURS = 4


class InputShape(NamedTuple):
    """What a program's input must be. ``None`` stands for an axis that may have any length."""

    batch: int | None = None
    channels: int | None = None
    height: int | None = None
    width: int | None = None
    channels_last: bool = False

    @classmethod
    def read(cls, shapes: list[list[int | None]], kind: str) -> Self:
        """Read the shapes of a program's inputs, and refuse any but one batch of images.

        Example:
            >>> InputShape.read([[None, 32, 48, 1]], "The program")
            InputShape(batch=None, channels=1, height=32, width=48, channels_last=True)
        """
        if len(shapes) != 1:
            raise UnsupportedModelError(
                f"{kind} takes {len(shapes)} inputs, and only images can be given to it. Wrap the "
                "network in a module whose forward takes only the images and supplies the rest, "
                "and export that."
            )
        if len(shapes[0]) != 4:
            shape = ", ".join("?" if side is None else str(side) for side in shapes[0])
            what = ", a volume or a video" if len(shapes[0]) == 5 else ""
            raise UnsupportedModelError(
                f"{kind} takes an input of shape ({shape}){what}, and only 2D images are "
                "supported. Wrap the network in a module that makes its input from "
                "(B, channels, H, W), and export that."
            )
        batch, first, middle, last = shapes[0]
        if last not in (None, middle):
            is_colour = (last or 0) <= _MAX_COLOURS and (first is None or first > _MAX_COLOURS)
            if is_colour or first == middle:
                return cls(batch, last, first, middle, channels_last=True)
        return cls(batch, first, middle, last)

    @property
    def size(self) -> tuple[int, int] | None:
        """The (H, W), if both are fixed."""
        return (self.height, self.width) if self.height and self.width else None

    def require_size(self, height: int, width: int) -> None:
        """Refuse images of a size that the program cannot take."""
        if (self.height or height, self.width or width) != (height, width):
            raise InputError(
                f"The model was exported for images of {self.height or 'H'}×{self.width or 'W'}, "
                f"and cannot take {height}×{width}. Use that size, or export it again."
            )


class Ending(NamedTuple):
    """A final ``softmax``, ``log_softmax`` or ``sigmoid`` that was taken out of a graph."""

    name: str
    axis: int = -1

    def __call__(self, logits: Tensor) -> Tensor:
        """Return what the whole graph returned."""
        axis = () if self.name == "sigmoid" else (self.axis,)
        return getattr(torch, self.name)(logits, *axis)


class Program(nn.Module):
    """Runs a fixed graph on any number of (B, channels, H, W) images.

    A graph's final activation runs as a call of its own. So it is found and taken off as it is in
    any other network, and a regression keeps it.

    Args:
        input_shape: What the graph takes.
        contents: All that decides its outputs but its parameters. A buffer holds their hash, so
            that a hash of the weights tells it from every other program.
        ending: The activation that follows the graph, if any.

    Attributes:
        example_size: An (H, W) that it is known to take.
    """

    def __init__(
        self, input_shape: InputShape, contents: bytes, ending: Ending | None = None
    ) -> None:
        super().__init__()
        self.input_shape, self._ending = input_shape, ending
        self.example_size = input_shape.size
        digest = hashlib.blake2b(contents + repr(ending).encode(), digest_size=16).digest()
        self.register_buffer("_digest", torch.tensor(list(digest), dtype=torch.uint8))
        self.training = False

    def train(self, mode: bool = True) -> Self:
        """Do nothing: a program has only eval mode."""
        return self

    def forward(self, images: Tensor) -> Any:
        """Return the graph's outputs. A fixed batch is filled with copies of the last image."""
        shape = self.input_shape
        shape.require_size(*images.shape[-2:])
        inputs = images.permute(0, 2, 3, 1).contiguous() if shape.channels_last else images
        output = self._run(inputs) if shape.batch is None else self._in_batches(inputs, shape.batch)
        return output if self._ending is None else self._ending(output)

    def _run(self, inputs: Tensor) -> Any:
        raise NotImplementedError

    def _in_batches(self, inputs: Tensor, batch: int) -> Any:
        count = len(inputs)
        filled = torch.cat([inputs, *[inputs[-1:]] * (-count % batch)])
        outputs = [self._run(part) for part in filled.split(batch)]
        columns = zip(*map(_tensors, outputs), strict=True)

        def joined(first: Tensor) -> Tensor:
            parts = next(columns)
            # A squeeze() may have taken the batch's axis away.
            if first.ndim == 0 or (first.ndim == 1 and batch == 1 and len(first) > 1):
                return torch.stack(parts)[:count]
            return torch.cat(parts)[:count]

        return tree_map_only(Tensor, joined, outputs[0])

    @torch.no_grad()
    def _free_batch(self, example: Tensor) -> None:
        """Stop filling batches, if the graph gives the same outputs for other numbers of images."""
        batch = len(example)
        noise = torch.randn(batch + 1, *example.shape[1:], generator=torch.Generator())
        inputs = noise.to(example)
        try:
            expected = _tensors(self._in_batches(inputs, batch))
            for count in (batch + 1, 1):
                found = _tensors(self._run(inputs[:count].clone()))
                for one, right in zip(found, expected, strict=True):
                    error = (one.reshape(right[:count].shape) - right[:count]).abs().max()
                    if not error <= _TOLERANCE * right.abs().max():
                        return
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError, ValueError):
            return
        self.input_shape = self.input_shape._replace(batch=None)


def in_training_mode(kind: str, layer: str) -> UnsupportedModelError:
    """Return the refusal of a graph that was recorded in training mode."""
    return UnsupportedModelError(
        f"{kind} was made in training mode, which is fixed in its {layer}, so its predictions are "
        "not the model's. Call eval() on the network, and export it again."
    )


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
