"""Telling logits from probabilities and their logarithms, by how a network's output behaves."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core.calls import CallMode
from lightning_xai.core.dataflow import Dataflow, Origin
from lightning_xai.core.errors import UnsupportedModelError

_SQUASHES = {
    "_softmax": "softmax",
    "sigmoid": "sigmoid",
    "hardsigmoid": "hard sigmoid",
    "exp": "softmax or sigmoid",
    "tanh": "tanh",
    "erf": "normal distribution function",
}
_LOGARITHMS = frozenset({"_log_softmax", "log", "log_sigmoid_forward", "logsumexp"})
# Logits follow a push of the last layers. Probabilities, even percentages, stay under the bound.
_PUSH, _BOUND = 1e6, 1e3
_ROUNDING = 1e-4


def refuse_probabilities(
    outputs: Tensor, origin: Origin, flow: Dataflow, pushed: Callable[[float], Tensor]
) -> None:
    """Refuse outputs that cannot leave a range, however far the last layers are pushed.

    Values alone cannot tell, since logits may lie in [0, 1] too. Nor can probabilities be turned
    back into logits: a confident one rounds to 1 and has no gradient.

    Args:
        outputs: The network's own, as (B, C), for different images.
        origin: Of the last image's output.
        flow: That image's pass.
        pushed: Returns its output with the last layers moved this far.
    """

    def stays_within(low: float, high: float) -> bool:
        # An exponential that is written out overflows, and its quotient is NaN.
        extremes = (pushed(push) for push in (_PUSH, -_PUSH))
        return not any(((values < low) | (values > high)).any() for values in extremes)

    squash = next((text for name, text in _SQUASHES.items() if name in origin.operations), None)
    # A softmax that has been scaled or shifted in any way still has a fixed sum.
    rescaled = "_softmax" in origin.operations and _add_up_to(outputs, float(outputs[0].sum()))
    if (outputs >= 0).all():
        shares = _add_up_to(outputs, 1) or _add_up_to(outputs, 100)
        if (shares and "_softmax" in flow.operations) or (
            (shares or squash) and stays_within(-_ROUNDING, _BOUND)
        ):
            raise _probabilities(squash or "normalisation")
    elif (
        (outputs <= 0).all()
        and origin.operations & _LOGARITHMS
        and (outputs.shape[1] == 1 or origin.operations & {"sigmoid", "log_sigmoid_forward"})
        and stays_within(-torch.inf, _ROUNDING)
    ):
        raise log_probabilities()
    if rescaled and not origin.operations & _LOGARITHMS and stays_within(-_PUSH / 10, _PUSH / 10):
        raise _probabilities("softmax")


def are_log_probabilities(outputs: Tensor, origin: Origin) -> bool:
    """Return whether (B, C) outputs have been through a log-softmax, however it is written."""
    normalised = bool((outputs.logsumexp(1).abs() < 10 * _ROUNDING).all())
    return "_log_softmax" in origin.operations or (
        normalised and bool(origin.operations & _LOGARITHMS)
    )


def log_probabilities() -> UnsupportedModelError:
    """Return the refusal of log-probabilities whose logits cannot be reached."""
    return UnsupportedModelError(
        "The network returns log-probabilities in a way that hides its logits, and explanations "
        "need those. Remove the final log-softmax or log-sigmoid, and return its input from "
        "forward. The weights need no change."
    )


def without_log_softmax(network: nn.Module) -> ExitStack:
    """Return a context in which the network returns the logits that its log-softmax is given.

    Both give the same probabilities, but the gradient of a log-probability is a contrast with the
    other classes, and vanishes for a confident prediction.

    Example:
        >>> network = nn.LogSoftmax(1)
        >>> with without_log_softmax(network):
        ...     network(torch.tensor([[1.0, 5.0]]))
        tensor([[1., 5.]])
    """
    hooks, skipper = ExitStack(), _SkipLogSoftmax()
    # TorchScript modules hide these methods, though they run the hooks.
    hooks.enter_context(nn.Module.register_forward_pre_hook(network, skipper.start))
    hooks.enter_context(nn.Module.register_forward_hook(network, skipper.stop, always_call=True))
    return hooks


def _probabilities(step: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The network returns probabilities from a {step} that cannot be taken off, and "
        f"explanations need logits. Remove the {step}: replace its module by nn.Identity(), or "
        "return its input from forward. The weights need no change. An ensemble may return the "
        "logarithm of its mean probabilities. If the outputs are quantities, give "
        "task='regression'."
    )


def _add_up_to(outputs: Tensor, whole: float) -> bool:
    """Return whether outputs differ between images, and yet have this sum for each."""
    error, spread = (outputs.sum(1) - whole).abs().max(), (outputs - outputs[0]).abs().max()
    return bool(error < _ROUNDING * outputs[0].abs().sum() and error < spread / 100)


class _SkipLogSoftmax(CallMode):
    """Skips ``log_softmax(z)``, and ``log(softmax(z))`` on logits."""

    def __init__(self) -> None:
        super().__init__()
        self._running = False
        self._softmax: tuple[Tensor, Tensor] | None = None

    def start(self, *_: Any) -> None:
        self._running = True
        self.__enter__()

    def stop(self, *_: Any) -> None:
        if self._running:
            self._running, self._softmax = False, None
            self.__exit__(None, None, None)

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("input")
        if name in ("log_softmax", "special_log_softmax"):
            return first
        if name == "log" and self._softmax and first is self._softmax[1]:
            return self._softmax[0]
        result = func(*args, **kwargs)
        if name == "softmax" and isinstance(first, Tensor):
            self._softmax = first, result
        return result
