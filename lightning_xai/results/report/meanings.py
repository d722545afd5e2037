"""What the built-in metrics measure, for a reader who has not met them."""

from typing import NamedTuple


class Meaning(NamedTuple):
    """A sentence, and the axes of the metric's curve if it has one."""

    sentence: str = ""
    x: str = "point"
    y: str = "mean score"


_REMOVED, _RESTORED = "share of pixels removed", "share of pixels restored"
_PROBABILITY, _INFORMATION = "probability of the class", "share of information restored"
_FOUND = "the pixels that the map finds"

_MEANINGS = {
    "Deletion": Meaning(
        "The class’s mean probability as the map’s top pixels are removed. A faithful map makes it "
        "fall early.",
        _REMOVED,
        _PROBABILITY,
    ),
    "Insertion": Meaning(
        "The class’s mean probability as the map’s top pixels are put back. A faithful map makes "
        "it rise early.",
        _RESTORED,
        _PROBABILITY,
    ),
    "InsertionMinusDeletion": Meaning(
        "How much more the map’s top pixels do for the class than the rest of the image does.",
        "share of pixels",
        "insertion − deletion",
    ),
    "PositivePerturbation": Meaning(
        "How the prediction fares as the most important pixels go. It should suffer.", _REMOVED
    ),
    "NegativePerturbation": Meaning(
        "How the prediction fares as the least important pixels go. It should hold.", _REMOVED
    ),
    "AIC": Meaning(
        "How soon the class comes top as a blurred image is sharpened, top pixels first.",
        _INFORMATION,
        "accuracy",
    ),
    "SIC": Meaning(
        "How soon the probability returns as a blurred image is sharpened, top pixels first.",
        _INFORMATION,
        "relative probability",
    ),
    "Randomisation": Meaning(
        "How similar the map stays as the model’s weights are made random. A map that stays the "
        "same does not explain the model.",
        "share of blocks randomised",
        "similarity",
    ),
    "AverageDrop": Meaning("The percentage of probability lost when the map masks the image."),
    "AverageIncrease": Meaning("The percentage of images that gain when the map masks them."),
    "RegionAttribution": Meaning("The share of positive attribution that lies on the object."),
    "PointingGame": Meaning("How often the map’s peak lies on the object."),
    "RegionIoU": Meaning(f"The overlap of the object with {_FOUND}, over their union."),
    "RegionPrecision": Meaning(f"The share of {_FOUND} that lie on the object."),
    "RegionRecall": Meaning("The share of the object that the map finds."),
    "RegionF1": Meaning(f"The harmonic mean of precision and recall, for {_FOUND}."),
    "SegmentationDifference": Meaning("The mean gap between the map and the mask, by patch."),
    "MacroIoU": Meaning("The overlap of map and mask, averaged over object and background."),
    "Sparsity": Meaning("The mean importance of a patch. A sparse map marks little."),
    "Reproducibility": Meaning("The mean standard deviation of a patch’s importance over seeds."),
    "MaskedShare": Meaning("The share of patches that PA blanks."),
    "Seconds": Meaning("The time to explain one image."),
    "Passes": Meaning("How many images go through the model to explain one."),
}
_BY_KEY = {name.lower(): entry for name, entry in _MEANINGS.items()}


def meaning(metric: str) -> Meaning:
    """Look a metric up by its class, or by that name in snake case. An unknown one says nothing."""
    return _BY_KEY.get(metric.replace("_", "").lower(), Meaning())
