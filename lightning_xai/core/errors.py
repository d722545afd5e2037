"""Errors that the user can mend. The command line prints them and exits with status 2."""

import difflib
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class DataError(InputError):
    """A dataset or an image is missing, partial or unreadable."""


class CheckpointError(InputError):
    """A checkpoint is damaged, unsafe, or not the kind that was asked for."""


class UnsupportedModelError(InputError):
    """A method cannot explain this model correctly."""


def near_names(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choices, or nothing when none is close.

    Example:
        >>> near_names("GradCam", ["gradcam", "rollout"])
        " Did you mean 'gradcam'?"
    """
    by_key = {choice.casefold(): choice for choice in choices}
    wanted = name.casefold()
    containing = sorted((key for key in by_key if len(wanted) > 2 and wanted in key), key=len)
    close = list(dict.fromkeys(containing[:3] + difflib.get_close_matches(wanted, by_key)))[:4]
    return f" Did you mean {' or '.join(repr(by_key[key]) for key in close)}?" if close else ""


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as ``1 image`` or ``2,000 images``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not among the choices."""
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Give one of {', '.join(map(repr, choices))}.")


def check_int(name: str, value: object, least: int = 1) -> None:
    """Refuse a value that is not a whole number from ``least``."""
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least}.")


def require_positive(**values: float) -> None:
    """Refuse any of the named settings that is not above zero."""
    for name, value in values.items():
        if not value > 0:
            raise InputError(f"{name} is {value}. Give a number above 0.")


def require_valid(*rules: tuple[str, object, bool, str]) -> None:
    """Refuse the first setting that breaks its rule.

    Args:
        *rules: Each is a setting's name, its value, whether that is valid, and what to give.

    Example:
        >>> side = 1
        >>> require_valid(("side", side, side >= 2, "2 or more"))
        Traceback (most recent call last):
        lightning_xai.core.errors.InputError: side is 1. Give 2 or more.
    """
    for name, value, valid, wanted in rules:
        if not valid:
            raise InputError(f"{name} is {value!r}. Give {wanted}.")
