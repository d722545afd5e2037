"""A plain function as an explanation method."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.core.checks import first_line
from lightning_xai.core.hardware import is_out_of_memory
from lightning_xai.explainers.adapters.library import seeded

_PACKAGE = Path(__file__).parents[2]


@dataclass(kw_only=True)
class Function(Explainer):
    """Calls ``function(model, images, targets)``, once for each of an image's targets.

    ``explain`` and ``evaluate`` wrap a bare function in this class, with its defaults.

    Args:
        function: Takes a ``Classifier``, (B, channels, H, W) images in [0, 1], and (B,) classes.
            It returns a tensor or an array of (B, h, w) or (B, 1, h, w), at any resolution. With
            (B, channels, h, w), the channels are summed. It may call ``.backward()``.
        signed: Whether its maps can be negative.
        class_specific: Whether they depend on the target.
        seed: With the images' pixels, it seeds the generators of torch, NumPy and Python for
            each call.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> red = Function(lambda model, images, targets: images[:, 0], signed=False)
        >>> red(model, torch.rand(2, 3, 4, 4), [[0, 1], [2, 3]]).values.shape
        torch.Size([2, 2, 4, 4])
    """

    function: Callable[..., Any] = field(kw_only=False)
    signed: bool = True
    class_specific: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        form = "Give a function of (model, images, targets) that returns the maps."
        if not callable(self.function) or isinstance(self.function, type):
            raise InputError(f"Got {self.function!r} as a method. {form}")
        try:
            inspect.signature(self.function).bind(None, None, None)
        except TypeError as error:
            raise InputError(f"{self.title} cannot be a method: {error}. {form}") from None
        except ValueError:  # Compiled functions have no signature.
            pass

    @property
    def title(self) -> str:
        """The function's name."""
        return function_name(self.function)

    @property
    def is_built_in(self) -> bool:
        """No: the function gets private copies, and is tested for mixing a batch's images."""
        return False

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps."""
        maps = []
        for column in (targets if self.class_specific else targets[:, :1]).unbind(1):
            with seeded(self.seed, images):
                result = self.function(model, images.clone(), column.clone())
            maps.append(self._as_maps(result, images))
        return torch.stack(maps, 1)

    def run(
        self,
        formula: Callable[[Classifier, Tensor, Tensor], Tensor],
        model: Classifier,
        images: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """As for any explainer, but a failure names the user's own line."""
        try:
            return super().run(formula, model, images, targets)
        except Exception as error:  # A user's code may raise anything.
            place = _failing_line(error)
            if place is None or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
                raise
            raise InputError(
                f"{self.title} failed at {place}\n{type(error).__name__}: {first_line(error)} It "
                f"is called with a Classifier, images of shape (B, {images.shape[1]}, "
                f"{images.shape[2]}, {images.shape[3]}) in [0, 1], and targets of shape (B,)."
            ) from error

    def _as_maps(self, result: object, images: Tensor) -> Tensor:
        """Return the function's result as (B, h, w)."""
        count, channels = images.shape[:2]
        forms = f"Return a tensor or an array of (B, h, w), (B, 1, h, w) or (B, {channels}, h, w)."
        if isinstance(result, np.ndarray) and result.dtype.kind in "biuf":
            result = torch.from_numpy(result.astype(np.float64))
        if not isinstance(result, Tensor) or result.is_complex():
            raise InputError(f"{self.title} returned a {type(result).__name__}. {forms}")
        maps = result.detach().to(images.dtype).to(images.device)
        # A squeeze() takes the batch's axis from a single image.
        if count == 1 and (maps.ndim == 2 or (maps.ndim == 3 and len(maps) == channels)):
            maps = maps[None]
        if maps.ndim == 4 and maps.shape[1] in (1, channels):
            maps = maps.sum(1)
        if maps.ndim != 3 or len(maps) != count or not maps.numel():
            raise InputError(
                f"{self.title} returned shape {tuple(result.shape)} for images of shape "
                f"{tuple(images.shape)}. {forms}"
            )
        return maps


def function_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, of the one in a partial, or of a callable object's class."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _failing_line(error: Exception) -> str | None:
    """Return the last line of the user's own that an error passed, if the function raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    calls = [
        at for at, one in enumerate(frames) if (one.filename, one.name) == (__file__, "attribute")
    ]
    inside = frames[calls[0] + 1 :] if calls else []
    if not inside or inside[0].filename == __file__:
        return None
    installed = {"site-packages", "dist-packages"}
    own = [
        one
        for one in inside
        if installed.isdisjoint(Path(one.filename).parts)
        and not Path(one.filename).is_relative_to(_PACKAGE)
    ]
    frame = own[-1] if own else inside[0]
    code = f": {frame.line}" if frame.line else ""
    return f"{frame.filename}, line {frame.lineno}{code}"
