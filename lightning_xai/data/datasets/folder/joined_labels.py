"""Cells that hold several labels, such as ``Mass|Nodule``, and names that only look so."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from lightning_xai.core.classifier import plain_name
from lightning_xai.data.datasets.folder.table import as_value

_NO_LABEL = frozenset({"no finding", "no findings", "no label", "no labels", "none"})
_LIST = re.compile(r"[\[({](.*)[\])}]")
_QUOTED = r"""'[^']*'|"[^"]*\""""
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
#: Stands for the brackets, quotes and commas of a list, where a separator is expected.
LIST = "[]"


class Joiner(NamedTuple):
    """What may join the labels in a column's cells.

    Attributes:
        separator: Such as ``|``, or :data:`LIST`.
        example: A cell that has it.
        is_sure: Whether the cells leave no doubt. Otherwise it may be part of the classes' names.
    """

    separator: str
    example: str
    is_sure: bool


def means_no_label(name: str) -> bool:
    """Say whether a name, such as NIH's ``No Finding``, stands for the empty set of labels."""
    return plain_name(name) in _NO_LABEL


def split_labels(cell: str, separator: str | None) -> list[str]:
    """Return the labels in a cell.

    Example:
        >>> split_labels("['sea, calm', 'sky']", LIST), split_labels("Mass | Edema", "|")
        (['sea, calm', 'sky'], ['Mass', 'Edema'])
    """
    if separator is None or means_no_label(cell):
        return [cell]
    if separator != LIST:
        parts = cell.split(separator)
    elif not (inside := _LIST.fullmatch(cell)):
        parts = [cell]
    elif re.fullmatch(rf"\s*(?:(?:{_QUOTED})[\s,]*)+", inside[1]):
        parts = [part[1:-1] for part in re.findall(_QUOTED, inside[1])]
    else:
        parts = _numbers(inside[1]) or inside[1].split(",")
    return [as_value(part) for part in parts if part.strip()]


def is_still_joined(name: str, names: Collection[str]) -> bool:
    """Say whether a label is the rest of a broken list, or joins others in a second way."""
    parts = re.split(r"\s*[|;,]\s*", name)
    is_joined = len(parts) > 1 and all(part in names for part in parts)
    return is_joined or bool(re.search(r"""\[['"]|['"]\]""", name))


def as_vectors(cells: Collection[str], are_targets: bool) -> dict[str, list[str]] | None:
    """Split cells such as ``[0, 1, 1]`` or ``0.5 2.5``, which have a number for each output.

    Lists of other whole numbers name classes, unless they ``are_targets`` of a regression.
    """
    vectors = {}
    for cell in cells:
        inside = _LIST.fullmatch(cell)
        # Without brackets, one comma may be a decimal one.
        is_row = inside or cell.count(",") != 1 or ", " in cell or "." in cell
        if not (is_row and (parts := _numbers(inside[1] if inside else cell))):
            return None
        if len(parts) == 1 and not (inside and (are_targets or not float(parts[0]).is_integer())):
            return None
        vectors[cell] = parts
    values = {float(part) for parts in vectors.values() for part in parts}
    are_classes = all(value.is_integer() for value in values) and not values <= {0, 1}
    is_even = len(set(map(len, vectors.values()))) == 1
    return vectors if is_even and (are_targets or not are_classes) else None


def find_joiner(cells: Collection[str], are_tags: bool, is_multilabel: bool) -> Joiner | None:
    """Return what seems to join labels in a column's different cells, if anything does.

    Bars, semicolons and lists do. Commas and spaces also occur within names, as in "tiger cat", so
    they count only where many labels are made of other labels.

    Args:
        cells: In the order of the rows.
        are_tags: Whether the heading says so.
        is_multilabel: Whether the task is known to be that, so that less evidence is needed.
    """
    labels = [cell for cell in cells if not means_no_label(cell)]
    lists = [one for one in labels if _LIST.fullmatch(one)]
    several = [one for one in lists if len(split_labels(one, LIST)) != 1]
    if several or (is_multilabel and lists and lists == labels):
        return Joiner(LIST, (several or lists)[0], True)
    for separator in "|;":
        if several := [one for one in labels if len(split_labels(one, separator)) > 1]:
            # The ranks of a taxonomy are equally many in each name.
            counts = {one.count(separator) for one in labels}
            is_taxonomy = separator == ";" and len(counts) == 1 and min(counts) > 1
            return Joiner(separator, several[0], not is_taxonomy)
    if all(re.fullmatch(r"\d+((, ?| )\d+)*", one) for one in labels):
        if several := [one for one in labels if not one.isdecimal()]:
            has_commas = any("," in one for one in several)
            is_sure = any(" " in one or one.count(",") > 1 for one in several)
            return Joiner("," if has_commas else " ", several[0], is_sure)
        return None
    found = (_joiner_within_names(labels, one, are_tags, is_multilabel) for one in ",+/& ")
    return max(filter(None, found), key=lambda one: one.is_sure, default=None)


def _joiner_within_names(
    labels: list[str], separator: str, are_tags: bool, is_multilabel: bool
) -> Joiner | None:
    parts = {one: split_labels(one, separator) for one in labels}
    sets = {frozenset(own) for own in parts.values()}
    uses = Counter(part for own in sets for part in own)
    several = [one for one in labels if len(set(parts[one])) == len(parts[one]) > 1]
    made = [one for one in several if all(part in parts for part in parts[one])]
    is_sure = are_tags or len(made) > (separator == " ")
    if len(uses) < len(labels) or are_tags:
        # Tags that never occur alone: few words make many labels, and some extend others. So do
        # "apple", "rotten apple" and "rotten pear", which is why this is not sure.
        longer = {
            one for one in several if any(frozenset(parts[one]) - {p} in sets for p in parts[one])
        }
        made = [one for one in several if one in longer or one in made]
    if separator == " ":
        if made and (are_tags or len(made) >= 0.25 * len(labels)):
            # "tiger", "cat" and "tiger cat" may be three animals.
            return Joiner(separator, made[0], is_sure)
        return Joiner(separator, several[0], False) if several and are_tags else None
    if made and len(made) >= 0.1 * len(labels):
        return Joiner(separator, made[0], separator == "," and (is_sure or ", " not in made[0]))
    partly = [one for one in several if any(part in parts for part in parts[one])]
    if partly and len(partly) >= 0.1 * len(labels):
        return Joiner(separator, partly[0], False)
    if separator == "," and (is_multilabel or are_tags):
        # A name has a space after its comma, and its synonyms are those of no other name.
        for one in several:
            if ", " not in one or all(uses[part] > 1 for part in parts[one]):
                return Joiner(separator, one, False)
    return None


def _numbers(text: str) -> list[str] | None:
    parts = re.split(r"[\s,;|]+", text.strip(" ,"))
    return parts if all(re.fullmatch(_NUMBER, part) for part in parts) else None
