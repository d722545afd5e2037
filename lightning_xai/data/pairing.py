"""Which of a model's outputs stand for each class of a dataset."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from lightning_xai.core.classifier import Classifier, plain_name, synset_lookup
from lightning_xai.core.errors import InputError, near_names
from lightning_xai.core.tasks import Task
from lightning_xai.models.probing import count_classes

_REMEDY = (
    "Evaluate a model that was trained on these classes, or give it class names that match the "
    "data's, in the order of its outputs."
)


class _Positions(tuple[str, ...]):
    """Numbers that stand in for the class names of a model that has none."""


class LackingClassError(InputError):
    """The model has no output for some of the data's classes.

    Attributes:
        outputs: For each of the data's classes, the outputs that stand for it, if any.
    """

    def __init__(self, message: str, outputs: Sequence[tuple[int, ...]] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)


def imagenet_classes() -> dict[str, str]:
    """Return each WordNet id with its name, in the order of a 1000-class model's outputs."""
    from timm.data import ImageNetInfo  # timm takes seconds to import.

    info = ImageNetInfo()
    return {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}


def with_names(model: Classifier, image_size: int, task: Task = "multiclass") -> Classifier:
    """Return the model or, if it has no class names, a view of it that has numbers for names.

    The outputs of a model that states no task are counted as the data's ``task`` needs them.
    """
    if model.class_names is not None:
        return model
    named = copy.copy(model)
    if task != "multiclass":
        named.stated_task = model.stated_task or task
    count = count_classes(named, model.image_size or (image_size, image_size))
    named.class_names = _Positions(map(str, range(count)))
    return named


def is_unnamed(model: Classifier) -> bool:
    """Say whether a model came without class names, even if :func:`with_names` has numbered it."""
    return model.class_names is None or isinstance(model.class_names, _Positions)


def require_one_order(classes: Sequence[str], written: Sequence[str] = ()) -> None:
    """Refuse classes that the usual training tools would number in different orders.

    Args:
        classes: The names in our order.
        written: The same names in an order that the user's file gives them, if it does.
    """
    orders = {
        "torchvision's": sorted(classes),
        "timm's": sorted(classes, key=_natural),
        "that of the table's columns": [name for name in written if name in classes] or classes,
    }
    for tool, order in orders.items():
        if list(order) != list(classes):
            at = next(at for at, name in enumerate(order) if name != classes[at])
            raise InputError(
                f"The model has no class names, and the order of the data's classes is ambiguous: "
                f"output {at} is {classes[at]!r} in our order and {order[at]!r} in {tool}. Write "
                "the names in the order of the model's outputs into a file, one on each line. "
                "Give it as class_names: to load_classifier, or in the command's "
                "classifier_options, as in --evaluation.classifier_options.class_names FILE."
            )


def _natural(name: str) -> list[str | int]:
    """Order by the values of numbers, and whatever the case."""
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def are_numbers(names: Sequence[str]) -> bool:
    """Say whether class names are all whole numbers, and so say nothing of their classes."""
    return all(name.removeprefix("-").isdecimal() for name in names)


def sorted_names(names: Iterable[str]) -> list[str]:
    """Sort class names: by value if they are all whole numbers."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if are_numbers(ordered) else ordered


def are_imagenets(names: Sequence[str]) -> bool:
    """Say whether these are ImageNet's classes in their usual order, however they are spelled."""
    if len(names) != 1000:
        return False
    # Some lists extend a name to tell it from its double: "crane bird", "maillot tank suit".
    return all(
        name == wnid or plain_name(name).startswith(tuple(map(plain_name, _synonyms(known))))
        for name, (wnid, known) in zip(names, imagenet_classes().items(), strict=True)
    )


def match_classes(classes: Sequence[str], outputs: Sequence[str]) -> list[int]:
    """Return the output for each class, by name, or by position if the outputs have only numbers.

    A name is found as it is, or among comma-separated synonyms, or else whatever its case and
    underscores. A WordNet id stands for its ImageNet class. A model's only output stands for the
    data's only label or target, whatever the two are called.

    Args:
        classes: The data's class names.
        outputs: The model's.

    Example:
        >>> match_classes(["sea_lion", "cat"], ["cat, true cat", "dog", "Sea lion"])
        [2, 0]
    """
    is_alone = len(classes) == len(outputs) == 1
    if (
        is_alone
        or list(classes) == list(outputs)
        or (are_imagenets(classes) and are_imagenets(outputs))
    ):
        return list(range(len(classes)))
    # Outputs called 1, 2 and 10 are named after classes. Those called 0, 1 and 2 are only counted.
    counted = list(outputs) == list(map(str, range(len(outputs))))
    unnamed = counted or (are_numbers(outputs) and not are_numbers(classes))
    if unnamed and set(classes) != set(outputs):
        if len(classes) != len(outputs):
            raise InputError(
                f"The data has {len(classes)} classes, from {classes[0]!r}, and the model has "
                f"{len(outputs)} outputs with no names to find them by. {_REMEDY}"
            )
        return list(range(len(classes)))
    find = class_finder(outputs)
    owners: dict[int, str] = {}
    for name in classes:
        found = find(name)
        if not found:
            continue
        if len(found) > 1:
            choices = " or ".join(f"{index} ({outputs[index]!r})" for index in found)
            raise InputError(
                f"The data's class {name!r} could be the model's output {choices}. Give the class "
                "a name that only one of them has, such as its WordNet id."
            )
        if found[0] in owners:
            raise InputError(
                f"The data's classes {owners[found[0]]!r} and {name!r} are both the model's "
                f"{outputs[found[0]]!r}. Merge them, or rename one."
            )
        owners[found[0]] = name
    paired = {name: (output,) for output, name in owners.items()}
    if lacking := [name for name in classes if name not in paired]:
        synonyms = [part for output in outputs for part in _synonyms(output)]
        raise LackingClassError(
            f"The data's class {lacking[0]!r} is not among the model's {len(outputs)} classes, "
            f"which start with {outputs[0]!r}.{near_names(lacking[0], synonyms)} If the model "
            f"has it under another name, rename its folder or label. Otherwise: {_REMEDY}",
            [paired.get(name, ()) for name in classes],
        )
    return list(owners)


def class_finder(outputs: Sequence[str]) -> Callable[[str], list[int]]:
    """Return a search for the outputs that match a name under the strictest reading with any."""
    synset_name = synset_lookup()
    readings: tuple[Callable[[str], Iterable[str]], ...] = (
        lambda name: [name],
        lambda name: [synset_name(name)],
        lambda name: _synonyms(synset_name(name))[:1],
        lambda name: [plain_name(synset_name(name))],
        lambda name: map(plain_name, _synonyms(synset_name(name))),
    )
    tables: list[dict[str, set[int]]] = [defaultdict(set) for _ in readings]
    for index, output in enumerate(outputs):
        for table, read in zip(tables, readings, strict=True):
            for key in read(output):
                table[key].add(index)
    if are_imagenets(outputs):
        tables[0] |= {wnid: {index} for index, wnid in enumerate(imagenet_classes())}

    def find(name: str) -> list[int]:
        for table, read in zip(tables, readings, strict=True):
            if found := {index for key in read(name) for index in table.get(key, ())}:
                return sorted(found)
        return []

    return find


def _synonyms(name: str) -> list[str]:
    return [part.strip() for part in name.split(",") if part.strip()]
