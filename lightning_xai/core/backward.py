"""Running a user's explainer that calls ``.backward()``, as pytorch-grad-cam's methods do."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.freezing import HOOK_TABLES
from lightning_xai.core.memoize import ByIdentity
from lightning_xai.core.runner import ModelRunner, require_gradient

# How torch says that a backward pass, a hook or retain_grad() has found no graph.
_NO_GRAPH = re.compile(r"does(n't| not) require grad|requires_grad=False")


def with_backward(explainer: object, model: Classifier, attribute: Callable[[], Tensor]) -> Tensor:
    """Return ``attribute()``, and leave no gradients on the model.

    The weights stay frozen, so that outputs take no memory and convert to NumPy, unless the
    explainer's class, or the function that it calls, has asked for a graph that frozen weights do
    not give.
    """
    needs_graph: set[ByIdentity] = ModelRunner.of(model).memoize(with_backward, set)
    code = ByIdentity(getattr(explainer, "function", type(explainer)))
    if code not in needs_graph:
        state = dict(vars(explainer))
        tables = [getattr(module, name) for module in model.modules() for name in HOOK_TABLES]
        hooks = [set(table) for table in tables]
        try:
            with _weights_set(model, trainable=False):
                return attribute()
        except RuntimeError as error:
            if not _NO_GRAPH.search(str(error)):
                raise
        # The second attempt starts as the first did.
        for table, before in zip(tables, hooks, strict=True):
            for key in table.keys() - before:
                del table[key]
        vars(explainer).clear()
        vars(explainer).update(state)
        needs_graph.add(code)
    # Its graph starts at the first layer, so it needs what a gradient at the image needs.
    require_gradient(model)
    with _weights_set(model, trainable=True):
        return attribute()


@contextmanager
def _weights_set(model: Classifier, trainable: bool) -> Iterator[None]:
    weights = [(p, p.requires_grad, p.grad) for p in model.parameters() if p.is_floating_point()]
    try:
        for parameter, flag, _ in weights:
            parameter.requires_grad_(trainable or flag).grad = None
        yield
    finally:
        for parameter, flag, gradient in weights:
            parameter.requires_grad_(flag).grad = gradient
