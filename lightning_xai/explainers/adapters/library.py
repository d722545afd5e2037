"""What every method of another library needs: its name, its options, a seed and silence."""

import inspect
import io
import random
import warnings
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import version
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core import Classifier, Explainer, InputError, ModelRunner, near_names
from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import UnsupportedModelError, require_valid
from lightning_xai.core.extras import import_extra
from lightning_xai.core.hardware import is_out_of_memory
from lightning_xai.core.runner import require_gradient
from lightning_xai.core.seeding import derive_seed, seed_bytes
from lightning_xai.explainers.cam import GradCAM
from lightning_xai.models.probing import trial_pass
from lightning_xai.models.tracing.features import FeatureLayer, check_layer, find_layer


class LibraryMethod(Explainer):
    """One of another library's classes. It gets one image and one target in each call.

    Args:
        name: The class, in any case.
        layer: For a method that reads a layer, a name from ``model.network.named_modules()``. By
            default, the layer that ``GradCAM`` chooses.
        seed: Combined with each image's pixels.
        chunk_size: A bound on each pass that is tighter than the runner's batch size.
        **options: The library's own, by its names.
    """

    #: What stands before the colon in the method's name.
    prefix: ClassVar[str]
    #: The module that has the classes, and the distribution that installs it.
    module: ClassVar[str]
    distribution: ClassVar[str]
    #: The classes that work here, and for others the reason why not.
    methods: ClassVar[Collection[str]]
    refused: ClassVar[Mapping[str, str]]

    # A dataclass would compare chunk_size alone.
    __eq__ = object.__eq__

    def __init__(
        self,
        name: str,
        /,
        *,
        layer: str | None = None,
        seed: int = 0,
        chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        self.name = self.spelt(name)
        import_extra(self.module, self.distribution, self.title)
        self.layer, self.seed, self.options = layer, seed, options
        given = options | {"seed": seed} | ({} if layer is None else {"layer": layer})
        given |= {} if chunk_size is None else {"chunk_size": chunk_size}
        defaults = self.defaults() | {"seed": 0, "chunk_size": 1}
        _check_options(self.title, given, defaults | ({"layer": ""} if self.reads_layer else {}))
        super().__init__(chunk_size=chunk_size)

    def __repr__(self) -> str:
        given = self.options | ({} if self.layer is None else {"layer": self.layer})
        words = (f", {name}={value!r}" for name, value in given.items())
        return f"{type(self).__name__}({self.name!r}{''.join(words)})"

    @classmethod
    def spelt(cls, name: str) -> str:
        """Return a class's name as the library spells it, or refuse it with the reason."""

        def letters(text: str) -> str:
            return "".join(filter(str.isalnum, str(text).lower().replace("++", "plusplus")))

        known = {letters(one): one for one in (*cls.methods, *cls.refused)}
        found = known.get(letters(name))
        if found is not None and found in cls.refused:
            raise InputError(f"{cls.prefix}:{found} cannot be used here. {cls.refused[found]}")
        if found is None:
            raise InputError(
                f"There is no method called {cls.prefix}:{name}.{near_names(name, cls.methods)} "
                f"After {cls.prefix}: give one of {', '.join(cls.methods)}."
            )
        return found

    @property
    def title(self) -> str:
        """Its name on the command line."""
        return f"{self.prefix}:{self.name}"

    @property
    def version(self) -> str:
        """The library's."""
        return version(self.distribution)

    @property
    def settings(self) -> dict[str, Any]:
        """Its options, with the defaults of those that are not given."""
        return self.defaults() | self.options

    @property
    @abstractmethod
    def reads_layer(self) -> bool:
        """Whether it explains by a layer's features."""

    @property
    @abstractmethod
    def perturbs(self) -> bool:
        """Whether it takes many forward passes, which would make a trial slow."""

    @property
    @abstractmethod
    def needs_image_gradient(self) -> bool:
        """Whether its backward pass goes all the way to the image."""

    @abstractmethod
    def defaults(self) -> dict[str, Any]:
        """Return every option that a user may give, with its default."""

    @abstractmethod
    def explain_one(self, model: Classifier, image: Tensor, target: int) -> Tensor:
        """Return the (h, w) map of a (1, channels, H, W) image in [0, 1]."""

    def library_class(self, name: str | None = None) -> Any:
        """Return this method's class in the library, or another that it has."""
        found = getattr(
            import_extra(self.module, self.distribution, self.title), name or self.name, None
        )
        if found is None:
            raise InputError(
                f"{self.distribution} {self.version} has no {name or self.name}. Run: pip install "
                f"--upgrade {self.distribution}"
            )
        return found

    def feature_layer(self, model: Classifier, image: Tensor) -> FeatureLayer | None:
        """Return the layer that it reads, if it reads one."""
        return find_layer(model, image.shape[2:], self.layer) if self.reads_layer else None

    def check(self, model: Classifier) -> None:
        """Refuse a network without the layer or the gradient, or on which a trial image fails."""

        def trial(ready: Classifier, blank: Tensor) -> None:
            noise = torch.rand(blank.shape, generator=torch.Generator().manual_seed(0)).to(blank)
            key = (LibraryMethod, repr(self), *blank.shape)
            first = torch.zeros(1, 1, dtype=torch.long)
            ModelRunner.of(ready).memoize(
                key, lambda: len(self.run(self.attribute, ready, noise, first))
            )

        if self.reads_layer:
            check_layer(model, self.layer)
            GradCAM(self.layer).check(model)
        if self.needs_image_gradient:
            require_gradient(model)
        if model.image_size is not None and not self.perturbs:
            trial_pass(model, trial)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps. All targets of an image get the same random draws."""
        rows = []
        for image, classes in zip(images.detach().split(1), targets.tolist(), strict=True):
            maps = []
            for target in classes if self.class_specific else classes[:1]:
                with seeded(self.seed, image), self._silenced():
                    maps.append(self.explain_one(model, image, target).detach().to(images))
            rows.append(torch.stack(maps))
        return torch.stack(rows)

    @contextmanager
    def _silenced(self) -> Iterator[None]:
        """Drop the library's progress bars and notices, and name the method if it fails."""
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
            ):
                yield
        except InputError:
            raise
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            remedy = "Check its options, or choose" if self.options else "Choose"
            raise UnsupportedModelError(
                f"{self.title} fails on this model: {first_line(error)} {remedy} another method."
            ) from error


@contextmanager
def seeded(seed: int, images: Tensor) -> Iterator[None]:
    """Seed the global generators, from which others' code draws, by these pixels for one block."""
    number = derive_seed(seed, b"".join(seed_bytes(images)))
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [images.device.index] if images.is_cuda else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        random.seed(number)
        np.random.seed(number % 2**32)
        torch.default_generator.manual_seed(number)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(number)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def arguments_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Return a function's named arguments with their defaults. One without a default has None."""
    return {
        name: None if one.default is one.empty else one.default
        for name, one in inspect.signature(function).parameters.items()
        if name != "self" and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    }


def taken_by(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that a function names as arguments."""
    names = arguments_of(function)
    return {name: value for name, value in values.items() if name in names}


def _check_options(title: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse an unknown option, and a value of another kind than the option's default."""
    for name, value in given.items():
        if name not in defaults:
            raise InputError(
                f"{name!r} is not an option of {title}.{near_names(name, defaults)} Give "
                f"option=value, with one of: {', '.join(sorted(defaults))}."
            )
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        match defaults[name]:
            case bool():
                valid, wanted = isinstance(value, bool), "true or false"
            case int(default):
                least = min(default, 1)
                valid = is_number and isinstance(value, Integral) and int(value) >= least
                wanted = f"a whole number from {least}"
            case float():
                valid, wanted = is_number and value >= 0, "a number from 0"
            case str():
                valid, wanted = isinstance(value, str), "a name"
            case _:
                continue
        require_valid((f"{title}'s {name}", value, valid, wanted))
