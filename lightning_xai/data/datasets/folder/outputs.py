"""Which of a model's outputs stand for the labels in a user's folder."""

import json
import shlex
from collections.abc import Callable, Sequence

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.errors import counted, near_names
from lightning_xai.data.datasets.folder.inventory import Inventory
from lightning_xai.data.datasets.folder.joined_labels import means_no_label
from lightning_xai.data.datasets.folder.table import LABEL_HEADINGS, quote_names
from lightning_xai.data.pairing import (
    are_numbers,
    class_finder,
    is_unnamed,
    match_classes,
    require_one_order,
)


def pair_labels(
    inventory: Inventory, names: Sequence[str], model: Classifier, warn: Callable[[str], None]
) -> list[tuple[int, ...]]:
    """Return the output for each name. Only a "No Finding" column may be left without one.

    Args:
        inventory: The folder's images.
        names: Its classes, labels or targets.
        model: From :func:`with_names`.
        warn: Tells the user what is assumed.
    """
    outputs, has_rows = list(model.class_names or ()), inventory.task != "multiclass"
    is_counted = _are_counted(outputs)
    has_each = has_rows and inventory.is_ordered and len(names) == len(outputs)
    if has_each and _are_counted(names) and not are_numbers(outputs):
        return [(index,) for index in range(len(names))]
    if inventory.tables and are_numbers(names) and not has_each:
        positions = _as_positions(names, model, warn)
        if positions is not None:
            return [(index,) for index in positions]
    if has_rows and not (is_counted or len(names) == len(outputs) == 1):
        return _by_name(names, outputs)
    if has_rows and len(names) != len(outputs):
        kind = "target" if inventory.task == "regression" else "label"
        raise InputError(
            f"The data has {counted(len(names), kind)} ({quote_names(list(names))}), and the "
            f"model has {counted(len(outputs), 'output')} with no names to find them by. Give the "
            "model class_names, in the order of its outputs, or choose among the data's with "
            "--data.keep_labels."
        )
    found = match_classes(names, outputs)
    if is_unnamed(model) and not has_rows:
        require_one_order(names, inventory.names)
    elif is_unnamed(model) and not inventory.is_ordered and len(names) > 1:
        require_one_order(names)
        warn(
            "The model has no class names, so its outputs are taken to be in sorted order: "
            f"{quote_names(list(names))}. If they are not, give it class_names."
        )
    elif has_rows and not is_counted and not _may_be_same(names[0], outputs[0]):
        warn(f"Taking the model's only output, {outputs[0]!r}, for the data's {names[0]!r}.")
    return [(index,) for index in found]


def _are_counted(names: Sequence[str]) -> bool:
    return list(names) == list(map(str, range(len(names))))


def _as_positions(
    names: Sequence[str], model: Classifier, warn: Callable[[str], None]
) -> list[int] | None:
    """Return a table's whole numbers if they are the model's outputs, and not names to look for."""
    outputs, numbers = model.class_names or (), list(map(int, names))
    if _are_counted(outputs):
        are_named = not is_unnamed(model) and {*names} <= {*outputs}
        return numbers if are_named or _are_positions(numbers, len(outputs)) else None
    if are_numbers(outputs) or {*names} <= {*outputs} or len(outputs) == 1:
        return None
    if not _are_positions(numbers, len(outputs)):
        raise InputError(
            f"The labels are numbers from {min(numbers)} to {max(numbers)}, which may be the "
            f"dataset's own, and not those of the model's {len(outputs)} outputs from 0. Write the "
            f"classes' names in the table, such as {outputs[0]!r}."
        )
    warn(
        "The labels are taken for the numbers of the model's outputs, from 0: "
        f"{numbers[-1]} is {outputs[numbers[-1]]!r}."
    )
    return numbers


def _may_be_same(name: str, output: str) -> bool:
    return name.casefold() in LABEL_HEADINGS or bool(class_finder([output])(name))


def _are_positions(numbers: list[int], outputs: int) -> bool:
    """Say whether whole numbers can only be the positions of that many outputs.

    A dataset that numbers its own classes uses most numbers up to its last, or only small ones. If
    it counts from 1, it has no 0.
    """
    low, high = min(numbers), max(numbers)
    if low < 0 or high >= outputs or len(set(numbers)) < len(numbers):
        return False
    if low == 0 and high >= 0.9 * (outputs - 1):
        return True
    return outputs >= 100 and 2 * len(numbers) < high and 5 * high > outputs


def _by_name(names: Sequence[str], outputs: Sequence[str]) -> list[tuple[int, ...]]:
    find = class_finder(outputs)
    known = [name for name in names if find(name)]
    if absent := [name for name in names if name not in known and not means_no_label(name)]:
        option = f"--data.keep_labels {shlex.quote(json.dumps(known, ensure_ascii=False))}"
        keep = f", or use only the others with {option}" if known else ""
        raise InputError(
            f"The model has no output for the data's {quote_names(absent)}. Its outputs are "
            f"{quote_names(list(outputs))}.{near_names(absent[0], outputs)} Use one name in the "
            f"table and in the model's class_names{keep}."
        )
    found = dict(zip(known, match_classes(known, outputs), strict=True))
    return [(found[name],) if name in found else () for name in names]
