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
    LackingClassError,
    are_numbers,
    class_finder,
    is_unnamed,
    match_classes,
    require_one_order,
)


def pair_labels(
    inventory: Inventory,
    names: Sequence[str],
    model: Classifier,
    warn: Callable[[str], None],
    are_outputs: bool = False,
) -> list[tuple[int, ...]]:
    """Return the output for each name. Only a "No Finding" column may be left without one.

    Args:
        inventory: The folder's images.
        names: Its classes, labels or targets.
        model: From :func:`with_names`.
        warn: Tells the user what is assumed.
        are_outputs: Whether the user says that the names are the numbers of the outputs.
    """
    outputs, has_rows = list(model.class_names or ()), inventory.task != "multiclass"
    is_counted = _are_counted(outputs)
    has_each = has_rows and inventory.is_ordered and len(names) == len(outputs)
    if are_outputs:
        return [(index,) for index in _as_positions(names, len(outputs))]
    if has_each and _are_counted(names) and not are_numbers(outputs):
        return [(index,) for index in range(len(names))]
    if inventory.tables and are_numbers(names) and not has_each:
        if {*names} <= {*outputs} and (len(names) == len(outputs) or not is_unnamed(model)):
            return [(outputs.index(name),) for name in names]
        if len(outputs) > 1 and (not are_numbers(outputs) or len(names) != len(outputs)):
            raise _unknown_numbers(names, model)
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
    elif has_rows and len(names) > 1 and not (model.trained_here or inventory.is_ordered):
        # Sorted order is the custom for class folders. For joined labels there is none.
        if inventory.tables:
            raise InputError(
                f"The model has no class names, and the table gives its labels "
                f"({quote_names(list(names))}) no order, so any output could stand for any of "
                "them. Give the model class_names, or list the labels in the order of its outputs "
                "in --data.keep_labels."
            )
        require_one_order(names)
    elif has_rows and not is_counted and not _may_be_same(names[0], outputs[0]):
        warn(f"Taking the model's only output, {outputs[0]!r}, for the data's {names[0]!r}.")
    return [(index,) for index in found]


def _are_counted(names: Sequence[str]) -> bool:
    return list(names) == list(map(str, range(len(names))))


def _as_positions(names: Sequence[str], outputs: int) -> list[int]:
    if strays := [name for name in names if name not in map(str, range(outputs))]:
        raise InputError(
            f"labels_are_outputs is set, and the data has the label {strays[0]!r}. The model's "
            f"outputs have the numbers 0 to {outputs - 1}. Correct the labels, or leave it out."
        )
    return list(map(int, names))


def _unknown_numbers(names: Sequence[str], model: Classifier) -> InputError:
    """Numbers that count from 1, or in another order, look just like the positions of outputs."""
    outputs, numbers = model.class_names or (), list(map(int, names))
    low, high = min(numbers), max(numbers)
    remedy = "Write the classes' names in the table, and give the model class_names."
    if not are_numbers(outputs):
        remedy = f"Write the classes' names in the table, such as {outputs[0]!r}."
    if low >= 0 and high < len(outputs) and (is_unnamed(model) or not are_numbers(outputs)):
        meaning = "" if is_unnamed(model) else f", so that {high} is {outputs[high]!r}"
        remedy += f" Or, if they are the outputs' numbers{meaning}, give "
        remedy += "--data.labels_are_outputs true."
    return InputError(
        f"The labels are {len(numbers):,} numbers from {low} to {high}, which may be the dataset's "
        f"own, and not those of the model's {len(outputs)} outputs from 0. {remedy}"
    )


def _may_be_same(name: str, output: str) -> bool:
    return name.casefold() in LABEL_HEADINGS or bool(class_finder([output])(name))


def _by_name(names: Sequence[str], outputs: Sequence[str]) -> list[tuple[int, ...]]:
    find = class_finder(outputs)
    known = [name for name in names if find(name)]
    found = dict(zip(known, match_classes(known, outputs), strict=True))
    paired: list[tuple[int, ...]] = [(found[name],) if name in found else () for name in names]
    if absent := [name for name in names if name not in known and not means_no_label(name)]:
        option = f"--data.keep_labels {shlex.quote(json.dumps(known, ensure_ascii=False))}"
        keep = f", or use only the others with {option}" if known else ""
        raise LackingClassError(
            f"The model has no output for the data's {quote_names(absent)}. Its outputs are "
            f"{quote_names(list(outputs))}.{near_names(absent[0], outputs)} Use one name in the "
            f"table and in the model's class_names{keep}.",
            paired,
        )
    return paired
