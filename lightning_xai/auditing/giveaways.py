"""What gives an image's class away without a model, and copies that spoil a test.

These are facts about the data. They never show that a model uses them.
"""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_xai.auditing.file_properties import Measure, measure_images
from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.predictions import Predictions, image_ids
from lightning_xai.core import derive_seed
from lightning_xai.core.errors import counted
from lightning_xai.data import ImageDataModule
from lightning_xai.results.report.labels import listed
from lightning_xai.results.report.statistics import ALPHA
from lightning_xai.results.run import printable

#: The balanced accuracy from which a property gives a class away. Chance is 0.5.
LEAST_ACCURACY = 0.7
#: The same for colour, proportions and file size, in which classes also differ by their nature.
LEAST_CONTENT_ACCURACY = 0.9
#: The independent images that a class needs, and the other classes together.
FEWEST_IMAGES = 10

_BINS, _MOST_CATEGORIES, _LEAST_GAIN = 256, 3, 0.1


@dataclass(frozen=True)
class Giveaway:
    """How well one property tells a class from the others.

    Attributes:
        name: The property, such as "size" or "JPEG quality".
        found: Whether it does so beyond chance, and well enough to matter.
        classes: All those that it gives away, the clearest first.
        class_name: The clearest of those or, if there are none, the class that comes closest.
        accuracy: The balanced accuracy for that class, on images that did not choose the rule.
        p: Corrected over all properties and classes.
        sentence: What was found, in plain words.
    """

    name: str
    found: bool
    classes: list[str]
    class_name: str
    accuracy: float
    p: float
    sentence: str


@dataclass(frozen=True)
class CopyPair:
    """Two listed images that show the same picture.

    Attributes:
        ids: Of both. The first is listed earlier.
        splits: In which they are listed.
        labels: Theirs, as texts.
    """

    ids: tuple[str, str]
    splits: tuple[str, str]
    labels: tuple[str, str]


@dataclass(frozen=True)
class DataChecks:
    """What the data shows by itself.

    Attributes:
        giveaways: One for each property that varies: those that are found first, then by accuracy.
        across_splits: Each image that has a copy in an earlier split, with that copy.
        different_labels: Each image whose label is not that of its first copy, with that copy.
        left_out: By split, how many images were not audited, since they or their copies are in an
            earlier split or were trained on.
        summary: Sentences on the properties together, and on the copies.
        not_tested: Sentences on what could not be checked, with the cause.
    """

    giveaways: list[Giveaway]
    across_splits: list[CopyPair]
    different_labels: list[CopyPair]
    left_out: dict[str, int]
    summary: list[str]
    not_tested: list[str]

    def stored(self) -> dict[str, Any]:
        """Return the values that JSON can hold."""
        return asdict(self)


def check_data(
    data: ImageDataModule, predictions: Predictions, images: AuditImages, seed: int = 0
) -> DataChecks:
    """Look for giveaways in the audited images, and for copies among all that the data lists.

    Nothing that the model says is used.
    """
    measures = measure_images(images, data.catalogue(), predictions.catalogue_rows)
    giveaways, not_tested = find_giveaways(
        measures, images.members, images.groups, list(images.class_names), seed
    )
    across, different = find_copies(data)
    left_out = {str(split): count for split, count in data.partition().overlap.items() if count}
    undecoded = int((~data.catalogue().images["decoded"][predictions.catalogue_rows]).sum())
    summary = []
    if found := [one.name for one in giveaways if one.found]:
        summary.append(
            f"The images' {listed(found)} can give a class away. That is a fact about the data, "
            "and does not show that the model uses it."
        )
    elif giveaways:
        names = ", ".join(one.name for one in giveaways)
        summary.append(f"None of these was found to give a class away: {names}.")
    if across:
        summary.append(f"An earlier split has a copy of {counted(len(across), 'image')}.")
    if different:
        summary.append(f"A copy with another label exists for {counted(len(different), 'image')}.")
    if not (across or different or undecoded):
        has_splits = sum(len(rows) > 0 for rows in data.catalogue().given.values()) > 1
        where = "across splits, or " if has_splits else ""
        summary.append(f"No copies were found {where}with different labels.")
    if left_out:
        counts = listed([counted(count, f"{split} image") for split, count in left_out.items()])
        summary.append(
            f"The splits leave out {counts}, which an earlier split or the model's training had."
        )
    if undecoded:
        not_tested.append(
            f"Copies were not looked for among {counted(undecoded, 'image')} without a file."
        )
    return DataChecks(giveaways, across, different, left_out, summary, not_tested)


class _Levels(NamedTuple):
    """A measure as whole numbers: each image's category or bin, and −1 where it does not apply."""

    measure: Measure
    codes: np.ndarray
    #: Each category's name, or each bin's least value.
    names: np.ndarray

    @classmethod
    def of(cls, measure: Measure) -> "_Levels":
        values = measure.values
        if values.dtype == object:
            return cls(measure, *pd.factorize(values, sort=True))
        known = ~np.isnan(values)
        edges = np.unique(values[known])
        if len(edges) > _BINS:
            edges = np.unique(np.quantile(values[known], np.arange(_BINS) / _BINS, method="lower"))
        return cls(measure, np.where(known, edges.searchsorted(values, "right") - 1, -1), edges)

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """Return how many of these images are at each level."""
        return np.bincount(self.codes[rows] + 1, minlength=len(self.names) + 1)[1:]

    def rule(self, own: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the levels that best tell a class from the others, given the counts of both.

        They are those on one side of a threshold, or a few categories, or all but a few.
        """
        gains, places = own / own.sum() - others / others.sum(), np.arange(len(own))
        if self.measure.values.dtype != object:
            below = gains.cumsum()[:-1]
            ties = np.flatnonzero(np.abs(below) >= np.abs(below).max() - 1e-12)
            cut = ties[len(ties) // 2]
            return (places <= cut) == (below[cut] > 0)
        few = [np.flatnonzero(sign * gains >= _LEAST_GAIN) for sign in (1, -1)]
        best = [one[np.argsort(-np.abs(gains[one]))[:_MOST_CATEGORIES]] for one in few]
        is_positive = gains[best[0]].sum() >= -gains[best[1]].sum() - 1e-12
        return np.isin(places, best[0] if is_positive else best[1], invert=not is_positive)


class _Test(NamedTuple):
    """One measure's cross-validation for one class.

    Attributes:
        tables: For each half, the images that pass the other half's rule, those of the class that
            do, all its images, and those of the class.
    """

    levels: _Levels
    label: int
    accuracy: float
    tables: list[tuple[int, int, int, int]]


def find_giveaways(
    measures: list[Measure], members: np.ndarray, groups: np.ndarray, names: list[str], seed: int
) -> tuple[list[Giveaway], list[str]]:
    """Test whether each property tells any class from the others.

    One image stands for each group, and these are split in halves. A simple rule is chosen on one
    half and tried on the other, both ways round. Fisher's exact test judges each try, and
    Bonferroni's correction covers all tries, measures and classes.

    Args:
        measures: Of N images.
        members: (N, C) booleans: whether an image is labelled with a class.
        groups: (N,) numbers that are equal for images that are not independent.
        names: Of the classes.
        seed: Chooses the images and the halves.

    Returns:
        A result for each property that varies, and sentences on what was not tested.
    """
    from scipy.stats import hypergeom  # Slow to import.

    order = np.random.default_rng(derive_seed(seed, "giveaways")).permutation(len(groups))
    rows = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    # Sorted by class and dealt out in turn, so that each half has half of every class.
    rows = rows[np.argsort(members.argmax(1)[rows], kind="stable")]
    halves = rows[::2], rows[1::2]
    by_class = [[half[column[half]] for half in halves] for column in members.T]
    sizes = np.array([sum(map(len, own)) for own in by_class])
    usable = np.flatnonzero(np.minimum(sizes, len(rows) - sizes) >= FEWEST_IMAGES).tolist()
    tests = []
    for levels in map(_Levels.of, measures):
        totals = [levels.counts(half) for half in halves]
        for label in usable if len(levels.names) > 1 else ():
            own = [levels.counts(half) for half in by_class[label]]
            if test := _cross_validate(levels, label, own, totals):
                tests.append(test)
    not_tested = _not_tested(measures, names, usable)
    if not tests:
        return [], not_tested
    passing, hits, total, size = np.array([test.tables for test in tests]).T
    tails = hypergeom.sf(hits - 1, total, passing, size).min(0)
    p_values = np.minimum(2 * len(tests) * tails, 1).tolist()
    by_property: dict[str, list[tuple[bool, float, float, _Test]]] = {}
    for test, p in zip(tests, p_values, strict=True):
        measure = test.levels.measure
        least = LEAST_CONTENT_ACCURACY if measure.follows_content else LEAST_ACCURACY
        found = p <= ALPHA and test.accuracy >= least
        by_property.setdefault(measure.name, []).append((found, test.accuracy, p, test))
    giveaways = []
    for name, results in by_property.items():
        results.sort(key=lambda result: result[:2], reverse=True)
        found, accuracy, p, best = results[0]
        classes = list(dict.fromkeys(names[one[3].label] for one in results if one[0]))
        sentence = f"No class was found to stand out by {name}."
        if found:
            sentence = _sentence(best.levels, rows, members[:, best.label], names[best.label])
        elif p <= ALPHA:
            sentence = (
                f"The class that stands out most by {name} is {names[best.label]!r}, with a "
                f"balanced accuracy of {accuracy:.0%}. That is too little to give it away."
            )
        giveaways.append(Giveaway(name, found, classes, names[best.label], accuracy, p, sentence))
    return sorted(giveaways, key=lambda one: (one.found, one.accuracy), reverse=True), not_tested


def _cross_validate(
    levels: _Levels, label: int, own: list[np.ndarray], totals: list[np.ndarray]
) -> _Test | None:
    """Take the counts at each level, in each half, of a class's images and of all images."""
    others = [total - part for total, part in zip(totals, own, strict=True)]
    if not all(counts.any() for counts in (*own, *others)):
        return None
    accuracy, tables = 0.0, []
    for fit, held in ((0, 1), (1, 0)):
        rule = levels.rule(own[fit], others[fit])
        hits, alarms = own[held] @ rule, others[held] @ rule
        accuracy += (hits / own[held].sum() + 1 - alarms / others[held].sum()) / 4
        tables.append((hits + alarms, hits, totals[held].sum(), own[held].sum()))
    return _Test(levels, label, float(accuracy), tables)


def _not_tested(measures: list[Measure], names: list[str], usable: list[int]) -> list[str]:
    sentences = []
    if skipped := [repr(names[at]) for at in np.setdiff1d(range(len(names)), usable)]:
        more = [f"{len(skipped) - 3:,} more"] if len(skipped) > 3 else []
        sentences.append(
            f"Giveaways in the files were not looked for in {listed(skipped[:3] + more)}. A class "
            f"needs {FEWEST_IMAGES} independent images, and as many of other classes."
        )
    known = {one.name for one in measures if not pd.isna(one.values).all()}
    if "format" not in known:
        sentences.append("The images are not read straight from files, so no header was checked.")
    return sentences


def _sentence(levels: _Levels, rows: np.ndarray, has: np.ndarray, name: str) -> str:
    """Choose a rule on the rows of both halves, and say how many of all the images pass it."""
    own, others = (levels.counts(np.flatnonzero(flags)) for flags in (has, ~has))
    rule = levels.rule(levels.counts(rows[has[rows]]), levels.counts(rows[~has[rows]]))
    measure = levels.measure
    if measure.values.dtype == object:
        rule = rule if rule.sum() <= _MOST_CATEGORIES else ~rule
        words = " or ".join(levels.names[rule])
    else:
        passing = measure.values[(levels.codes >= 0) & rule[levels.codes]]
        side, edge = ("most", passing.max()) if rule[0] else ("least", passing.min())
        words = f"at {side} {edge:{measure.digits}}"
    inside, outside = (counts @ rule / counts.sum() for counts in (own, others))
    verb, rest = measure.phrase(words).split(" ", 1)
    plural = {"is": "are", "has": "have", "takes": "take"}[verb]
    if inside in (0, 1):
        start = f"{'Every' if inside else 'No'} {measure.noun} of {name!r} {verb}"
    else:
        start = f"{_percent(inside).capitalize()} of the {measure.noun}s of {name!r} {plural}"
    return (
        f"{start} {rest}, and {_percent(outside)} of the others {'are' if verb == 'is' else 'do'}."
    )


def _percent(share: float) -> str:
    """Never round to all or none."""
    if share in (0, 1):
        return "all" if share else "none"
    text = f"{share:.0%}"
    return {"0%": "under 1%", "100%": "over 99%"}.get(text, text)


def find_copies(data: ImageDataModule) -> tuple[list[CopyPair], list[CopyPair]]:
    """Return the listed images with a copy in an earlier split, and those with another label.

    Each is paired with the first of its copies, so n copies give at most n − 1 pairs.
    """
    catalogue, names = data.catalogue(), [printable(name) for name in data.class_names]
    _, firsts, groups = np.unique(catalogue.groups, return_index=True, return_inverse=True)
    # Two empty files are alike, but show no picture.
    later = np.flatnonzero((firsts[groups] != np.arange(len(groups))) & catalogue.images["decoded"])
    pairs, splits = np.stack([firsts[groups[later]], later], 1), np.empty(len(catalogue), object)
    for split, rows in catalogue.given.items():
        splits[rows] = split

    def text(label: Any) -> str:
        if data.task == "multiclass":
            return names[label]
        values = zip(names, label, strict=True)
        if data.task == "regression":
            return ", ".join(f"{name} {value:,.6g}" for name, value in values)
        return " | ".join(name for name, value in values if value) or "none"

    def pair(rows: np.ndarray) -> CopyPair:
        one, other = catalogue.annotations(rows)
        first, second = image_ids(data, rows)
        return CopyPair((first, second), tuple(splits[rows]), (text(one.label), text(other.label)))

    labels = catalogue.labels.reshape(len(catalogue), -1)
    across = splits[pairs[:, 0]] != splits[pairs[:, 1]]
    different = (labels[pairs[:, 0]] != labels[pairs[:, 1]]).any(1)
    return list(map(pair, pairs[across])), list(map(pair, pairs[different]))
