"""A class's options as people type them after its name: ``name,option=value,...``."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import yaml

from lightning_xai.core import InputError, near_names
from lightning_xai.methods.class_paths import constructor_arguments

CLASS_PATH = re.compile(r"\w+(\.\w+)*\.[A-Z]\w*")


def denied_import(message: str) -> str | None:
    """Return the remedy, if jsonargparse has denied an import that a stored run asks for."""
    found = re.search(r"Importing '([\w.]+)' is not allowed", message)
    return found and (
        f"The run's config names {found[1]}, and a stored run never imports code. If you trust "
        f"it, pass --imports {found[1].rpartition('.')[0]}, or give its config.yaml with --config."
    )


def split_options(text: str) -> list[str]:
    """Split at the commas that are not inside a list."""
    return re.split(r",(?![^\[]*\])", text)


def spelling(name: str) -> str:
    """Return a name without what people write in several ways: case, hyphens and underscores."""
    return re.sub(r"[-_]", "", name.lower())


def plain_options(options: list[str] | dict[str, Any]) -> dict[str, Any]:
    """Return options for which no types are declared, each read as YAML.

    Example:
        >>> plain_options(["eps=1e-3", "abs=False", "baselines=[black,blur]", "layer=1"])
        {'eps': 0.001, 'abs': False, 'baselines': ['black', 'blur'], 'layer': '1'}
    """
    if isinstance(options, dict):
        values = dict(options)
    else:
        values = {}
        for word in options:
            name, equals, text = (part.strip() for part in word.partition("="))
            if not equals or name in values:
                raise InputError(
                    f"Cannot read the option {word!r}. Give each once, as option=value."
                )
            values[name] = text
            # A layer such as 0.10 is no number.
            for read in () if name == "layer" else (yaml.safe_load, json.loads):
                with suppress(ValueError, yaml.YAMLError):
                    values[name] = read(text)
    return values | ({"layer": str(values["layer"])} if type(values.get("layer")) is int else {})


def typed_options(
    cls: type,
    options: list[str] | dict[str, Any],
    defaults: Mapping[str, Any],
    supplied: Collection[str] = (),
) -> dict[str, Any]:
    """Return a class's arguments, read by the types that it declares.

    Args:
        cls: The class.
        options: ``option=value`` words, or values from a config.
        defaults: Used where the class takes them and the options do not give them.
        supplied: Arguments that the caller passes itself.
    """
    arguments = constructor_arguments(cls)
    known = arguments.keys() - supplied
    words = [f"{k}={v}" for k, v in options.items()] if isinstance(options, dict) else options
    names = [word.partition("=")[0] for word in words]
    for name, word in zip(names, words, strict=True):
        if name not in known or "=" not in word:
            choices = f"Give option=value, with one of: {', '.join(sorted(known))}."
            raise InputError(
                f"{word!r} is not an option of {cls.__name__}.{near_names(name, known - {name})} "
                f"{choices if known else 'It has none.'}"
            )
    for name in known - set(names) - defaults.keys():
        if arguments[name].default is arguments[name].empty:
            raise InputError(f"{cls.__name__} needs {name}. Add ,{name}=VALUE after its name.")
    settings = {name: value for name, value in defaults.items() if name in known}
    if not options:
        return settings
    from jsonargparse import ArgumentError, ArgumentParser  # Slow to import, and seldom needed.

    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, skip=set(arguments) - set(names), fail_untyped=False)
    try:
        if isinstance(options, dict):
            parsed = parser.parse_object(options)
        else:
            parsed = parser.parse_args([f"--{word}" for word in words])
    except ArgumentError as error:
        reason = denied_import(str(error)) or " ".join(str(error).split())[:300]
        raise InputError(f"{cls.__name__} cannot take {','.join(words)}. {reason}") from None
    built = parser.instantiate(parsed)
    return settings | {name: built[name] for name in names}
