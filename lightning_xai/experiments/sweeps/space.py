"""A sweep's parameters, and the settings of its trials, by W&B's rules."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning_xai.core import InputError, derive_seed, near_names

MAX_TRIALS = 10_000

TrialSettings = dict[str, Any]


def _log_uniform(stream: random.Random, low: float, high: float) -> float:
    return math.exp(stream.uniform(math.log(low), math.log(high)))


_RANGE, _BELL = {"min": None, "max": None}, {"mu": 0.0, "sigma": 1.0}
# Each distribution's arguments with their defaults, and how to draw from it.
_DRAWS: dict[str, tuple[dict[str, Any], Callable[..., float]]] = {
    "int_uniform": (_RANGE, random.Random.randint),
    "uniform": (_RANGE, random.Random.uniform),
    "log_uniform": (_RANGE, lambda stream, low, high: math.exp(stream.uniform(low, high))),
    "log_uniform_values": (_RANGE, _log_uniform),
    "inv_log_uniform": (_RANGE, lambda stream, low, high: math.exp(-stream.uniform(low, high))),
    "inv_log_uniform_values": (_RANGE, _log_uniform),
    "normal": (_BELL, random.Random.normalvariate),
    "log_normal": (_BELL, random.Random.lognormvariate),
    "beta": ({"a": 1.0, "b": 1.0}, random.Random.betavariate),
}
_ROUNDED = [f"q_{name}" for name in _DRAWS if not name.startswith(("int", "inv"))]
_DISTRIBUTIONS = ["constant", "categorical", "categorical_w_probabilities", *_DRAWS, *_ROUNDED]


@dataclass(frozen=True)
class Choice:
    """A parameter that takes one of these values, each with its weight if there are any."""

    values: list[Any]
    weights: list[float] | None = None

    def grid(self) -> list[Any]:
        """Return every value."""
        return self.values

    def draw(self, stream: random.Random) -> Any:
        """Return one value."""
        return stream.choices(self.values, self.weights)[0]


@dataclass(frozen=True)
class Distribution:
    """A numeric parameter, rounded to multiples of ``step`` if there is one."""

    name: str
    kind: str
    arguments: tuple[float, float]
    step: float | None

    def grid(self) -> list[Any]:
        """Return every value of a range that has steps. As in W&B, q_uniform omits its max."""
        step = 1 if self.kind == "int_uniform" else self.step
        if step is None or self.kind not in ("int_uniform", "uniform"):
            raise InputError(
                f"{self.name} is continuous, and a grid needs single values. Give it values, or "
                "use method: random."
            )
        low, high = self.arguments
        count = max(math.ceil((high - low) / step) + (self.kind == "int_uniform"), 1)
        _require_few(count)
        return [_tidy(low + at * step) for at in range(count)]

    def draw(self, stream: random.Random) -> Any:
        """Return one value."""
        try:
            value = _DRAWS[self.kind][1](stream, *self.arguments)
        except OverflowError:
            raise InputError(
                f"{self.name} overflows, since {self.kind} takes exponents. To give the values "
                "themselves, use log_uniform_values."
            ) from None
        return value if self.step is None else _tidy(round(value / self.step) * self.step)


@dataclass(frozen=True)
class Space:
    """Named parameters. One that holds further parameters gives a dict."""

    parameters: "dict[str, Choice | Distribution | Space]"

    @classmethod
    def read(cls, entries: Any, name: str = "parameters") -> "Space":
        """Read a sweep file's ``parameters``."""
        if not (isinstance(entries, dict) and entries and all(isinstance(k, str) for k in entries)):
            raise InputError(
                f"{name} is {entries!r}. Give each option's values, as in "
                "'seed_everything: {values: [0, 1, 2]}'."
            )
        return cls({key: _parameter(key, entry) for key, entry in entries.items()})

    def grid(self) -> list[TrialSettings]:
        """Return every combination. The last parameter changes fastest."""
        axes = [parameter.grid() for parameter in self.parameters.values()]
        _require_few(math.prod(map(len, axes)))
        return [dict(zip(self.parameters, row, strict=True)) for row in itertools.product(*axes)]

    def draw(self, stream: random.Random) -> TrialSettings:
        """Return one combination."""
        return {name: self.parameters[name].draw(stream) for name in sorted(self.parameters)}

    def draws(self, count: int, seed: int) -> Iterator[TrialSettings]:
        """Yield random combinations. Fewer are the start of more."""
        _require_few(count)
        stream = random.Random(derive_seed(seed, "sweep"))
        for _ in range(count):
            drawn = self.draw(stream)
            yield {name: drawn[name] for name in self.parameters}


def _parameter(name: str, entry: Any) -> Choice | Distribution | Space:
    if not isinstance(entry, dict):
        key = "values" if isinstance(entry, list) else "value"
        raise InputError(f"{name} is {entry!r}. Write it as '{name}: {{{key}: {entry!r}}}'.")
    kind = entry.get("distribution")
    if kind is not None and kind not in _DISTRIBUTIONS:
        hint = near_names(str(kind), _DISTRIBUTIONS) or f" Give {', '.join(_DISTRIBUTIONS)}."
        raise InputError(f"{name} has the distribution {kind!r}, which W&B does not know.{hint}")
    if "parameters" in entry:
        _require_keys(name, entry, "parameters")
        return Space.read(entry["parameters"], f"{name}.parameters")
    if kind in (None, "constant") and "value" in entry:
        _require_keys(name, entry, "value")
        return Choice([entry["value"]])
    if kind in _DRAWS or kind in _ROUNDED or (kind is None and entry.keys() & _RANGE):
        return _distribution(name, entry)
    _require_keys(name, entry, "values", "probabilities")
    values, weights = entry.get("values"), entry.get("probabilities")
    if not (isinstance(values, list) and values):
        raise InputError(f"The values of {name} are {values!r}. Give a list, such as [0, 1, 2].")
    if weights is not None and not (
        isinstance(weights, list)
        and len(weights) == len(values)
        and all(_is_number(weight) and weight >= 0 for weight in weights)
        and math.isclose(sum(weights), 1, abs_tol=1e-6)
    ):
        raise InputError(
            f"The probabilities of {name} are {weights!r}. Give one for each value, with a sum "
            "of 1."
        )
    return Choice(values, weights)


def _distribution(name: str, entry: dict[str, Any]) -> Distribution:
    whole = all(isinstance(entry.get(key), int) for key in _RANGE)
    given = entry.get("distribution") or ("int_uniform" if whole else "uniform")
    kind = given.removeprefix("q_")
    defaults = _DRAWS[kind][0] | ({"q": 1} if given != kind else {})
    _require_keys(name, entry, *defaults)
    numbers = {key: entry.get(key, default) for key, default in defaults.items()}
    for key, value in numbers.items():
        positive = key in ("sigma", "a", "b", "q") or kind.endswith("_values")
        if not _is_number(value) or (positive and value <= 0):
            wanted = "a number above 0" if positive else "a number"
            raise InputError(f"The {key} of {name} is {value!r}. {given} needs {wanted}.")
    if kind == "int_uniform" and not whole:
        raise InputError(f"{name} is int_uniform. Give its min and max as whole numbers.")
    first, second, *_ = numbers.values()
    if "min" in numbers and first > second:
        raise InputError(f"The min of {name}, {first}, is above its max, {second}. Swap them.")
    return Distribution(name, kind, (first, second), numbers.get("q"))


def _require_keys(name: str, entry: dict[Any, Any], *allowed: str) -> None:
    for key in entry:
        if key not in (*allowed, "distribution"):
            raise InputError(
                f"{name} has the key {key!r}, where it can take only {', '.join(allowed)}."
                f"{near_names(str(key), allowed) or ' Remove it.'}"
            )


def _require_few(count: int) -> None:
    if count > MAX_TRIALS:
        raise InputError(
            f"The sweep has {count:,} trials or more, and the limit is {MAX_TRIALS:,}. Give fewer "
            "values, or use method: random with a lower run_cap."
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _tidy(value: float) -> float:
    """Write 3 × 0.1 as 0.3."""
    return value if isinstance(value, int) else float(f"{value:.12g}")
