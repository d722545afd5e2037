"""Changing images, each beside a matched control, and measuring what the model then says."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import special
from torch import Tensor

from lightning_xai.auditing.findings import Effect
from lightning_xai.auditing.shortcuts.pixels import area, edges_of, fill, grow, paste
from lightning_xai.auditing.shortcuts.sampling import Half, ImageSet

#: Fewer pairs are not tested.
FEWEST_PAIRS = 5
_MOST_PAIRS = 40
#: A region that covers more of an image has no room for a control beside it.
LARGE = 0.25
_PICTURE_SIDE = 192


class Picked(NamedTuple):
    """Some images of a set, by their places in it."""

    among: ImageSet
    places: Tensor

    @classmethod
    def all(cls, images: ImageSet) -> "Picked":
        """Return every image of a set."""
        return cls(images, torch.arange(len(images)))

    @property
    def images(self) -> Tensor:
        """(B, channels, H, W)."""
        return self.among.images[self.places]

    @property
    def objects(self) -> Tensor:
        """(B, H, W) masks, which are empty where the object is unknown."""
        return self.among.objects[self.places]

    def first(self, count: int) -> "Picked":
        """Return the first few."""
        return Picked(self.among, self.places[:count])

    def shifted(self) -> "Picked":
        """Return the same images, each in the place of another."""
        return Picked(self.among, self.places.roll(1))


class Outcome(NamedTuple):
    """The effects of a candidate's two interventions, and pictures of one by their captions."""

    transplant: Effect | None
    removal: Effect | None
    pictures: dict[str, str]


@dataclass(frozen=True)
class Trials:
    """Runs interventions for one class, on images that discovered nothing.

    Attributes:
        half: The confirmation images.
        label: The class.
        generator: Places the controls.
    """

    half: Half
    label: int
    generator: torch.Generator

    def move(self, masks: Tensor, shift: int | None = None) -> Outcome:
        """Paste a region into other classes' images, and fill it in where it is from.

        The control is a region of the same shape from elsewhere in the same image. It is pasted
        at the same place, so that both hide the same pixels.

        Args:
            masks: (B, H, W) for the class's images, empty where one lacks the region.
            shift: How far down and across the control lies. By default, at random.
        """
        own, others = self.half
        has = area(masks) > 0
        if not shift and has.any() and area(masks[has]).median() > LARGE:
            return self._replace(masks, has)
        shifts = torch.zeros(len(own), 2, dtype=torch.long)
        for place in has.nonzero()[:, 0]:
            shifts[place] = shift or _control_shift(masks[place], self.generator)

        donors = Picked(own, has.nonzero()[:, 0]).first(min(_MOST_PAIRS, len(others)))
        hosts = Picked(others, torch.arange(len(donors.places)))
        transplant, pictures = None, dict[str, str]()
        if len(donors.places) >= FEWEST_PAIRS:
            regions, elsewhere = (
                masks[donors.places],
                _rolled(donors.images, -shifts[donors.places]),
            )
            pair = (paste(hosts.images, pixels, regions) for pixels in (donors.images, elsewhere))
            transplant, pictures = self._measure(hosts, *pair)

        kept, removal = self._predicted(has).first(_MOST_PAIRS), None
        if len(kept.places) >= FEWEST_PAIRS:
            regions = grow(masks[kept.places], 1)
            pair = (fill(kept.images, m) for m in (regions, _rolled(regions, shifts[kept.places])))
            removal, removed = self._measure(kept, *pair)
            pictures = pictures or removed
        return Outcome(transplant, removal, pictures)

    def bring(self, stamped: Tensor, masks: Tensor) -> Outcome:
        """Paste what the class's images lack into the others. The control is what they have there.

        Args:
            stamped: The class's images with it.
            masks: (B, H, W) where it is.
        """
        own, others = self.half
        if (count := min(len(own), len(others), _MOST_PAIRS)) < FEWEST_PAIRS:
            return Outcome(None, None, {})
        hosts = Picked.all(others).first(count)
        pair = (paste(hosts.images, one[:count], masks[:count]) for one in (stamped, own.images))
        effect, pictures = self._measure(hosts, *pair)
        return Outcome(effect, None, pictures)

    def exchange(
        self, give: Callable[[Picked, Picked], Tensor], has: Tensor, usable: Tensor
    ) -> Outcome:
        """Give other classes' images a cue of this class's, and give these the others' cue.

        In each control, an image gets the cue of another image from its own side. That changes it
        less, and a change may merely spoil what the image showed. So a transplant's margin leaves
        out the class that the image had: the cue must speak for this class, and not for any.

        Args:
            give: From hosts and as many donors to the hosts with their donors' cue.
            has: (B,) whether each of the class's images has the cue.
            usable: (B,) whether each of the other images can take part.
        """
        others = Picked(self.half.others, usable.nonzero()[:, 0]).first(_MOST_PAIRS)
        donors = Picked(self.half.own, has.nonzero()[:, 0]).first(len(others.places))
        kept = self._predicted(has).first(len(others.places))
        effects, pictures = [], dict[str, str]()
        for hosts, givers in ((others, donors), (kept, others)):
            count, effect = min(len(hosts.places), len(givers.places)), None
            if count >= FEWEST_PAIRS:
                hosts, givers = hosts.first(count), givers.first(count)
                pair = give(hosts, givers), give(hosts, hosts.shifted())
                effect, shown = self._measure(hosts, *pair, directed=hosts.among is others.among)
                pictures = pictures or shown
            effects.append(effect)
        return Outcome(effects[0], effects[1], pictures)

    def _replace(self, masks: Tensor, has: Tensor) -> Outcome:
        """Exchange a large region. Its control is the same region of another image."""
        own, others = self.half
        places = has.nonzero()[:, 0]

        def give(hosts: Picked, donors: Picked) -> Tensor:
            # A transplant and its control both use the region of the class's donor.
            regions = masks[hosts.places if hosts.among is own else places[: len(hosts.places)]]
            return paste(hosts.images, donors.images, regions)

        return self.exchange(give, has, torch.ones(len(others), dtype=torch.bool))

    def _predicted(self, has: Tensor) -> Picked:
        own = self.half.own
        is_said = own.audited.decisions.says(own.logits, self.label)
        return Picked(own, (has & is_said).nonzero()[:, 0])

    def _measure(
        self, hosts: Picked, changed: Tensor, control: Tensor, *, directed: bool = False
    ) -> tuple[Effect, dict[str, str]]:
        decisions, removes = hosts.among.audited.decisions, hosts.among is self.half.own
        after = hosts.among.cells.logits(torch.cat([changed, control]))
        turned = (decisions.says(after, self.label) != removes).view(2, -1)
        before = hosts.among.logits[hosts.places]
        logits = torch.cat([before, after])
        if directed:
            logits = decisions.without_rival(logits, before.repeat(3, 1), self.label)
        margins = decisions.margin(logits, self.label).view(3, -1)
        rises = margins[1:] - margins[0]
        effect = paired_effect(rises.double().numpy(), turned.numpy(), removes)
        # The pair in the middle is typical. The strongest would overstate.
        typical = (rises[0] - rises[1]).argsort()[len(changed) // 2]
        shown = {"Before": hosts.images, "Removed" if removes else "Added": changed}
        shown["Control"] = control
        return effect, {caption: _jpeg(images[typical]) for caption, images in shown.items()}


def paired_effect(rises: np.ndarray, turned: np.ndarray, removes: bool) -> Effect:
    """Compare an intervention with its control by a paired t-test.

    Args:
        rises: (2, B) changes in the margin, of the intervention and then of the control.
        turned: (2, B) whether each prediction switched.
        removes: Whether a fall is expected, and not a rise.

    Example:
        >>> rises = np.array([[2.0, 3.0, 4.0], [0.0, 0.0, 0.0]])
        >>> round(paired_effect(rises, rises > 2.5, removes=False).p, 4)
        0.0175
    """
    gaps = rises[0] - rises[1]
    count, mean = len(gaps), float(gaps.mean())
    # Float32's rounding must not pass for an effect where nothing changes.
    error = max(float(gaps.std(ddof=1)) / count**0.5, 1e-4)
    reach = float(special.stdtrit(count - 1, 0.975)) * error
    p = float(special.stdtr(count - 1, (mean if removes else -mean) / error))
    (margin, control_margin), (switched, control) = rises.mean(1).tolist(), turned.mean(1).tolist()
    return Effect(count, margin, control_margin, (mean - reach, mean + reach), switched, control, p)


def _control_shift(mask: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random move down and across that takes a region off itself, as far as it can."""
    (left, top, right, bottom), size = edges_of(mask), len(mask)
    shifts = []
    for start, stop in ((top, bottom), (left, right)):
        # What spans most of the image, such as a border, wraps around it.
        least, most = (-start, size - stop) if stop - start <= 0.6 * size else (0, size - 1)
        shifts.append(torch.randint(least, most + 1, (32,), generator=generator))
    moves, points, taken = torch.stack(shifts, 1), mask.nonzero(), grow(mask, 2)
    rows, columns = ((points + moves[:, None]) % size).unbind(2)
    return moves[taken[rows, columns].sum(1).argmin()]


def _rolled(values: Tensor, shifts: Tensor) -> Tensor:
    pairs = zip(values, shifts.tolist(), strict=True)
    return torch.stack([one.roll(shift, (-2, -1)) for one, shift in pairs])


def _jpeg(image: Tensor) -> str:
    planes = image if len(image) == 3 else image.mean(0).expand(3, -1, -1)
    picture = Image.fromarray(planes.mul(255).round().byte().permute(1, 2, 0).numpy())
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    picture.save(stream := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(stream.getvalue()).decode()
