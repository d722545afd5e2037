"""What an audit finds for one class, as plain values."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from lightning_xai.data.transforms import Box

#: A ``mark`` recurs almost pixel for pixel. A ``concept`` is anything else that has a place.
Kind = Literal[
    "mark",
    "concept",
    "background",
    "tint",
    "saturation",
    "brightness",
    "sharpness",
    "noise",
    "compression",
]
#: The title of a concept, until the verdict numbers those of each class from the strongest.
CONCEPT = "Concept"


@dataclass(frozen=True)
class Effect:
    """What an intervention did to some images, beside what its control did to the same ones.

    Attributes:
        images: How many pairs there were.
        margin: The mean change in the class's margin.
        control_margin: That of the control.
        interval: The 95% interval of their difference.
        switched: The share of predictions that turned: to the class for a transplant, and away
            from it for a removal.
        control_switched: That of the control.
        p: Of a one-sided paired t-test on the margins, before any correction.
    """

    images: int
    margin: float
    control_margin: float
    interval: tuple[float, float]
    switched: float
    control_switched: float
    p: float


@dataclass
class Finding:
    """Something that may make the model say a class, with the tests of that.

    Attributes:
        class_name: The class.
        kind: What it is.
        title: A few words for it, such as "A recurring mark".
        signs: Sentences on what marks it as an artefact. Most concepts have none.
        transplant: The effect of adding it to images of other classes.
        removal: The effect of taking it out of the class's own images.
        frequency: For each class, how many images have it, and how many were searched.
        regions: Where it is in each image that has it, from 0 to 1 in the user's picture. A cue
            with no place covers the whole picture.
        examples: The ids of a few images that show it well, best first.
        trials: JPEG pictures in base64 of one intervention, by their captions.
        p: The least of its tests' p-values, corrected over the whole audit.
        confirmed: Whether the model is shown to rely on it.
        flagged: Whether it is also an artefact, and changes enough predictions to matter.
        reason: Why it is flagged, or why not.
        summary: Its effects in plain sentences.
        in_baseline: If it is the baseline's crops that were tested, their finding's number there.
    """

    class_name: str
    kind: Kind
    title: str
    signs: list[str] = field(default_factory=list)
    transplant: Effect | None = None
    removal: Effect | None = None
    frequency: dict[str, tuple[int, int]] = field(default_factory=dict)
    regions: dict[str, Box] = field(default_factory=dict)
    examples: list[str] = field(default_factory=list)
    trials: dict[str, str] = field(default_factory=dict)
    p: float = 1.0
    confirmed: bool = False
    flagged: bool = False
    reason: str = ""
    summary: str = ""
    in_baseline: int | None = None

    def stored(self) -> dict[str, Any]:
        """Return the values that JSON can hold. The class's name is under ``class``."""
        values = asdict(self)
        return {"class": values.pop("class_name")} | values

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self:
        """Undo :meth:`stored`."""
        values = dict(values)
        for name in ("transplant", "removal"):
            if effect := values[name]:
                values[name] = Effect(**effect | {"interval": tuple(effect["interval"])})
        for name in ("frequency", "regions"):
            values[name] = {key: tuple(numbers) for key, numbers in values[name].items()}
        return cls(class_name=values.pop("class"), **values)


@dataclass
class ClassAudit:
    """All that was tried for one class. Its findings are not judged yet.

    Attributes:
        class_name: The class.
        discovery: How many of its images served to find candidates.
        confirmation: How many others served to test them.
        complete: Whether there were enough images, of it and of other classes, for a verdict.
        findings: Every candidate that was tested.
        tested: What was looked for, each in a few words.
        not_tested: Sentences on what could not be, with the cause.
    """

    class_name: str
    discovery: int = 0
    confirmation: int = 0
    complete: bool = False
    findings: list[Finding] = field(default_factory=list)
    tested: list[str] = field(default_factory=list)
    not_tested: list[str] = field(default_factory=list)

    def stored(self) -> dict[str, Any]:
        """Return the values that JSON can hold."""
        return vars(self) | {"findings": [finding.stored() for finding in self.findings]}

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self:
        """Undo :meth:`stored`."""
        values = values | {"findings": list(map(Finding.from_stored, values["findings"]))}
        return cls(**values)
