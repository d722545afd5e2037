"""Telling logits from probabilities, by the operations that make a network's output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError
from lightning_xai.core.remembering import fingerprint as fingerprint  # Released in this module.
from lightning_xai.core.remembering import remembered

_SQUASHES = {"sigmoid": "sigmoid", "hardsigmoid": "hard sigmoid", "_softmax": "softmax"}
_LOGARITHM = "logarithm"
# Probabilities are still probabilities once they are moved, clipped, averaged or taken from 1.
_KEEPS = frozenset(
    {"_to_copy", "_unsafe_view", "cat", "clamp", "clone", "index", "stack"}
    | {"add", "amax", "div", "max", "mean", "mul", "rsub", "sum"}
)


def require_logits(model: Classifier, image: Tensor, original: nn.Module) -> None:
    """Refuse a network that ends in a sigmoid or a softmax. This takes one pass per network.

    Values alone cannot tell, since logits may lie in [0, 1] too. Nor can they be turned back into
    logits: a confident probability rounds to 1 and has no gradient.

    Args:
        model: In eval mode.
        image: (1, 3, H, W), on the model's device and of its type.
        original: The network for which the answer is remembered; the model may hold a copy.
    """
    remembered(original, require_logits, lambda: _refuse_probabilities(model, image))


def _refuse_probabilities(model: Classifier, image: Tensor) -> None:
    with torch.no_grad(), _Watcher() as watcher:
        output = model.network(model.normalize(image))
    model.as_logits(output)
    output = getattr(output, "logits", output)
    squash = watcher.origins.get(output)
    if squash in _SQUASHES.values() and output.min() >= 0 and output.max() <= 1:
        raise UnsupportedModelError(
            f"The network ends in a {squash}, so it returns probabilities, and explanations need "
            f"logits. Remove the {squash}: replace its module by nn.Identity(), or return its "
            "input from forward. The weights need no change."
        )


class _Watcher(TorchDispatchMode):
    """Notes which tensors are probabilities, and what made them so."""

    def __init__(self) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        sources = {self.origins.get(x) for x in tree_leaves(args) if isinstance(x, Tensor)}
        origin = _SQUASHES.get(name)
        if name == "_log_softmax":
            origin = _LOGARITHM
        elif name == "exp" and sources == {_LOGARITHM}:
            origin = "softmax"
        elif (func.is_view or name in _KEEPS) and len(sources) == 1:
            (origin,) = sources
        result = func(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                self.origins[output] = origin
        return result
