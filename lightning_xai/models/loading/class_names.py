"""Class names, from the user or from a model's own description."""

import ast
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from timm.data import ImageNetInfo, infer_imagenet_subset

from lightning_xai.core.errors import InputError
from lightning_xai.core.files import read_text

ClassNames: TypeAlias = Sequence[str] | Mapping[Any, Any] | str | Path

_FORMS = "Give one name per line, a JSON list, or a JSON map between names and indices from 0."
_SYNSET = re.compile(r"n\d{8}[\s,;:]+(.+)")
_NUMBERED = re.compile(r'"?(\d{1,9})"?( *[\t,;:]\s*|\s+(?=[^\W\d]))(.+)')


def read_class_names(source: ClassNames) -> list[str]:
    """Return the names in a sequence, a map, a text file or a JSON file.

    Example:
        >>> read_class_names({"dog": 1, "cat": 0}), read_class_names({"1": "dog", "0": "cat"})
        (['cat', 'dog'], ['cat', 'dog'])
    """
    where = str(source) if isinstance(source, str | Path) else "class_names"
    names: Any = _read(Path(source).expanduser()) if isinstance(source, str | Path) else source
    if isinstance(names, Mapping):
        names = _in_order(names, where)
    ordered = isinstance(names, Iterable) and not isinstance(names, set | frozenset | str)
    names = list(names) if ordered else []
    if not names or not all(isinstance(name, str | int) for name in names):
        raise InputError(f"{where} does not hold class names in order. {_FORMS}")
    synsets = [_SYNSET.fullmatch(str(name)) for name in names]
    return [_unquoted(m[1]) for m in synsets if m] if all(synsets) else list(map(str, names))


def published_class_names(config: Mapping[str, Any], count: int) -> list[str] | None:
    """Return the names in a ``pretrained_cfg``, if they can be those of a head of this size."""
    if labels := config.get("label_names"):
        if all(re.fullmatch(r"LABEL_\d+", str(label)) for label in labels):
            return None  # transformers' placeholders.
        descriptions = config.get("label_descriptions") or {}
        names = [str(descriptions.get(label, label)) for label in labels]
        return names if len(names) == count > 1 else None
    subset = infer_imagenet_subset(dict(config)) if config.get("num_classes") == count else None
    if subset is None:
        return None
    imagenet = ImageNetInfo(subset)
    return [imagenet.index_to_description(index) for index in range(count)]


def _read(path: Path) -> Any:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise InputError(
            f"Cannot read the class names in {path}: no such file. Give a file or a list."
        )
    text = read_text(path).strip()
    if path.suffix.lower() == ".json" or (text[:1], text[-1:]) in (("[", "]"), ("{", "}")):
        try:
            return json.loads(text)
        except ValueError as error:
            # A list or a dict as Python prints it.
            with suppress(SyntaxError, TypeError, ValueError):
                return ast.literal_eval(text)
            raise InputError(f"{path} is not valid JSON: {error}. {_FORMS}") from None
    lines = [line.strip() for line in text.splitlines()]
    if path.suffix.lower() == ".csv":  # A spreadsheet pads its rows.
        lines = [line.rstrip(",;") for line in lines]
    return _unnumbered([_unquoted(line) for line in lines if line])


def _unnumbered(lines: list[str]) -> list[str]:
    """Read ``0 cat`` and ``1,dog`` as an index and a name, unless they may be as ``1 star`` is."""
    rows = [row for line in lines if (row := _NUMBERED.fullmatch(line))]
    names = {int(row[1]): _unquoted(row[3]) for row in rows}
    start = min(names, default=0)
    if start > 1 or sorted(names) != list(range(start, start + len(lines))):
        return lines
    spaced = any(not row[2].strip(" ") for row in rows)
    if spaced and (start == 1 or 2 * len(set(names.values())) <= len(names)):
        return lines
    return [names[index] for index in sorted(names)]


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that holds a comma."""
    return name[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")+"', name) else name


def _in_order(names: Mapping[Any, Any], where: str) -> list[Any]:
    if all(isinstance(value, int) for value in names.values()):
        by_index = {str(index): name for name, index in names.items()}
    else:
        # ImageNet's customary file gives each index as [synset, name].
        by_index = {str(i): v[-1] if isinstance(v, list) and v else v for i, v in names.items()}
    if missing := [i for i in range(len(names)) if str(i) not in by_index]:
        raise InputError(f"{where} has no name for class {missing[0]}. {_FORMS}")
    return [by_index[str(index)] for index in range(len(names))]
