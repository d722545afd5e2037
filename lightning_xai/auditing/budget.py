"""Which classes an audit searches for shortcuts, when it cannot afford all of them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from lightning_xai.auditing.predictions import Predictions
from lightning_xai.auditing.shortcuts.study import FEWEST_IMAGES
from lightning_xai.core import InputError
from lightning_xai.core.errors import counted, near_names, require_valid
from lightning_xai.data.pairing import class_finder
from lightning_xai.results.report.labels import listed
from lightning_xai.results.run import printable

_MOST_NAMES = 5


def find_classes(given: str | Sequence[str], names: Sequence[str], is_regression: bool) -> set[int]:
    """Return the classes that the user names, as a model's outputs are found by name.

    Example:
        >>> find_classes("age", ["high age", "low age"], True), find_classes("Cat", ["cat"], False)
        ({0, 1}, {0})
    """
    wanted = [given] if isinstance(given, str) else given
    are_names = isinstance(wanted, Collection) and all(isinstance(one, str) for one in wanted)
    require_valid(("classes", given, are_names and len(wanted) > 0, "one or more names, as texts"))
    find, found = class_finder(names), set()
    for name in map(printable, wanted):
        sides = (f"high {name}", f"low {name}") if is_regression else ()
        own = [at for at, other in enumerate(names) if other in sides]
        if not own and len(own := find(name)) > 1:
            raise InputError(
                f"The class {name!r} could be {' or '.join(repr(names[at]) for at in own)}. Give "
                "one of those."
            )
        if not own:
            raise InputError(
                f"{name!r} is not a class that the data and the model both have. Those are "
                f"{some_of(names)}.{near_names(name, names)}"
            )
        found |= {*own}
    return found


def suspicion(members: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return, for each class, by how many deviations it is given or missed more than is usual.

    If a shortcut no longer holds in the audited images, its class attracts the other images that
    have it, and loses those of its own that lack it. Each count is compared with the binomial that
    the rate over all classes gives.

    Args:
        members: (N, C) booleans: whether an image is labelled with a class.
        predicted: Likewise, whether the model predicts it.
    """
    own, right = members.sum(0), (members & predicted).sum(0)
    scores = []
    for wrong, chances in ((predicted.sum(0) - right, len(members) - own), (own - right, own)):
        rate = wrong.sum() / max(chances.sum(), 1)
        # With the 1, a single mistake is no outlier where there are almost none.
        scores.append((wrong - rate * chances) / np.sqrt(rate * (1 - rate) * chances + 1))
    return np.maximum(*scores)


def to_screen(predictions: Predictions, max_classes: int) -> list[int]:
    """Return the classes with enough images, if a budget must choose among them."""
    enough = np.flatnonzero(predictions.members.sum(0) >= FEWEST_IMAGES).tolist()
    return enough if 0 < max_classes < len(enough) else []


def ranked_classes(predictions: Predictions, screened: Mapping[int, float]) -> list[int]:
    """Return the classes that have images, the most suspicious first.

    The screen and the mistakes choose in turn. Classes with too few images come last.

    Args:
        predictions: The audit's.
        screened: The scores of ``Screen``, of all the classes with enough images or of none.
    """
    counts = predictions.members.sum(0)
    scores = suspicion(predictions.members, predictions.predicted)
    order = np.lexsort((-counts, -scores, counts < FEWEST_IMAGES))
    by_mistakes = order[counts[order] > 0].tolist()
    by_screen = sorted(screened, key=lambda label: (-screened[label], label))
    in_turn = (label for pair in zip(by_screen, by_mistakes, strict=False) for label in pair)
    return list(dict.fromkeys([*in_turn, *by_mistakes]))


def left_out(predictions: Predictions, ranked: Sequence[int], tested: Collection[int]) -> list[str]:
    """Return sentences on the classes and the images that an audit leaves out."""
    names, counts = predictions.class_names, predictions.members.sum(0)
    rest = [label for label in ranked if label not in tested]
    sentences = []
    if waiting := [names[label] for label in rest if counts[label] >= FEWEST_IMAGES]:
        sentences.append(
            f"Shortcuts were not looked for in {len(waiting):,} of the {len(names):,} classes: "
            f"{some_of(waiting)}. To add them, audit again into the same folder with a higher "
            "max_classes, or name them (--class, or classes in Python)."
        )
    few = [name for at, name in enumerate(names) if counts[at] < FEWEST_IMAGES and at not in tested]
    if few:
        sentences.append(
            f"{some_of(few)}: fewer than {FEWEST_IMAGES} images are too few to look for shortcuts."
        )
    if lacking := predictions.lacking:
        images = counted(sum(lacking.values()), "image")
        lost = f"Left out: {images}." if predictions.task == "multiclass" else "Those are left out."
        hint = near_names(next(iter(lacking)), predictions.output_names)
        sentences.append(f"The model has no output for {some_of(list(lacking))}. {lost}{hint}")
    if unreadable := predictions.unreadable:
        sentences.append(
            f"{counted(len(unreadable), 'image')} could not be used: {some_of(list(unreadable))}. "
            f"{next(iter(unreadable.values()))}"
            f"{' audit.json has the reason for each.' if len(unreadable) > 1 else ''}"
        )
    return sentences


def some_of(names: Sequence[str]) -> str:
    """Return the first few names, with the number of the rest."""
    quoted = [f"“{name}”" for name in names[:_MOST_NAMES]]
    more = len(names) - len(quoted)
    return listed([*quoted, f"{more:,} more"] if more else quoted)
