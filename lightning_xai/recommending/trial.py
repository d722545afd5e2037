"""Racing methods on a user's images, and confirming the winner on others, within a time budget."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torchmetrics import Metric

from lightning_xai.core import (
    Classifier,
    DataError,
    Explainer,
    InputError,
    ModelRunner,
)
from lightning_xai.core.errors import counted, require_valid
from lightning_xai.core.explainer import layers_of
from lightning_xai.core.hardware import clock
from lightning_xai.core.runner import OutOfTime, frozen_eval
from lightning_xai.data import ImageDataModule
from lightning_xai.evaluation import registry
from lightning_xai.evaluation.comparison import CONTROLS
from lightning_xai.evaluation.entries import Entry, Given, read_entries
from lightning_xai.evaluation.module import target_rule, with_controls
from lightning_xai.evaluation.pairing import check_data, check_model
from lightning_xai.evaluation.saved import reads_saved
from lightning_xai.evaluation.scoring import for_images, score, with_donors
from lightning_xai.evaluation.selection import Selection
from lightning_xai.evaluation.targets import TargetChoice, eval_batches
from lightning_xai.metrics import Swapped
from lightning_xai.metrics.calling import arguments
from lightning_xai.recommending.race import FIRST_LOOK, Race, dealt, is_confirmed_early, totals
from lightning_xai.recommending.result import Recommendation
from lightning_xai.results.report.statistics import ALPHA, estimates, p_value
from lightning_xai.results.report.tables import Column, Row

#: Half the points of the usual curves, so that the time reaches twice as many images.
DEFAULT_METRIC = "insertion_minus_deletion,points=11"
_REFINED = ("gradcam", "inflow", "libra")
_GROUP = 4
# Of the time. The rest is kept for the fresh images.
_RACE_SHARE = 0.7
# A method must afford the first look within this many equal shares of the race's time.
_SHARES = 2


@dataclass(frozen=True)
class Budget:
    """The time that a call may take.

    Attributes:
        minutes: All of it.
        began: By ``time.monotonic``.
    """

    minutes: float
    began: float

    def __post_init__(self) -> None:
        is_time = isinstance(self.minutes, int | float) and 0 < self.minutes < math.inf
        require_valid(("minutes", self.minutes, is_time, "a number above 0"))

    def left(self, share: float = 1.0) -> float:
        """Return the seconds until this share of it is used."""
        return self.began + share * 60 * self.minutes - time.monotonic()


class Trial:
    """One call of ``recommend``. Every method and the metric are checked on construction.

    Args:
        model: From ``load_pair``, on its device.
        data: Likewise.
        methods: As ``recommend`` takes them, and so are ``metric`` and ``seed``.
    """

    def __init__(
        self,
        model: Classifier,
        data: ImageDataModule,
        methods: Given[Explainer] | None,
        metric: "Given[Metric] | None",
        seed: int,
    ) -> None:
        self.model, self.seed = model.eval(), seed
        self.left_out: dict[str, str] = {}
        columns = registry.build_metrics(metric or DEFAULT_METRIC, seed, data.image_size)
        columns = for_images(columns, data.image_size)
        self.title, self._column = _only_column(columns)
        self.methods = self._candidates(methods)
        rule, outputs = target_rule(None, data), data.pair_with(model)
        objects = data.several_objects, data.min_probability
        self._choice = TargetChoice(rule, outputs, *objects, data.task, model.task)
        needs_masks = arguments(columns[self.title]).get("masks", False)
        check_data(columns, data, Selection(data).has_masks, rule, self._choice.has_labels)
        check_model(model, self.methods, columns, several_targets=False)
        self._selection = Selection(data, only_with_masks=needs_masks)
        self._metric = with_donors(columns, self._selection)[self.title].to(model.device)
        if len(ids := self._selection.positions) < 2 * FIRST_LOOK:
            raise DataError(
                f"There are {counted(len(ids), 'image')} to try methods on. A race needs "
                f"{FIRST_LOOK}, and its winner {FIRST_LOOK} fresh ones. Give about 100 or more."
            )
        self._raced, self._fresh = dealt(ids, seed)
        self._rows: list[tuple[str, str, str, float]] = []
        self._seconds: dict[str, float] = {}
        self._is_hurried = False

    def run(self, budget: Budget, say: Callable[[str], None]) -> Recommendation:
        """Time the methods, race those that are quick enough, and confirm the winner."""
        with ModelRunner(self.model), frozen_eval(self.model) as ready:
            say(f"Timing {counted(len(self.methods), 'method')}.")
            self._time_methods(ready, budget)
            race = self._race(ready, budget, say)
            say(f"Confirming {race.leader} on fresh images.")
            confirmation = self._confirm(ready, race.leader, budget)
        sign, table = self._sign, {}
        for name, values in race.scores.items():
            own = totals(values)
            table[name] = sign * own.mean, own.images, race.beaten_by.get(name), self._seconds[name]
        columns = ["mean", "images", "beaten_by", "seconds"]
        raced = pd.DataFrame(table.values(), [*table], columns)

        def place(name: str) -> tuple[float, ...]:
            lasted = name == race.leader, name in race.running, len(race.scores[name])
            return *lasted, sign * table[name][0]

        order = sorted(table, key=place, reverse=True)
        scores = pd.DataFrame(self._rows, columns=["stage", "id", "method", "value"])
        scores = scores[~scores["method"].isin(self.left_out)]
        scores = scores.drop_duplicates(["id", "method"], keep="last", ignore_index=True)
        is_cut_short = not race.is_over or self._is_hurried
        results = raced.loc[order], confirmation, self.left_out, scores, is_cut_short
        return Recommendation(race.leader, self.title, *results)

    @property
    def _sign(self) -> int:
        return 1 if self._column.higher_is_better else -1

    def _candidates(self, given: Given[Explainer] | None) -> dict[str, Explainer]:
        entries = registry.for_model(read_entries(given) or [Entry("all")], self.model)
        if given is None:
            refined = (registry.parse_method(f"var:{name}") for name in _REFINED)
            entries += [
                Entry(one.name) for one in refined if registry.fits(one.explainer, self.model)
            ]
        methods = {}
        named = [registry.build_explainer(entry, self.seed) for entry in entries]
        for name, method in registry.by_title("methods", [one[1:] for one in named]).items():
            if reads_saved(method):
                raise InputError(f"{name} cannot explain new images. Score it with evaluate.")
            layers = (getattr(one, "method", one) for one in layers_of(method))
            if Row(name, kinds=tuple(type(one).__name__ for one in layers)).optimises(self._column):
                self.left_out[name] = f"It optimises {self.title}, which therefore cannot judge it."
            elif method.caveat or method.own_network:
                self.left_out[name] = method.caveat or "It explains its own network, not this one."
            elif not isinstance(method, CONTROLS):
                methods[name] = method
        self._require_any(methods)
        return methods

    def _require_any(self, methods: Mapping[str, Explainer]) -> None:
        if not methods:
            reasons = [f"{name}: {reason}" for name, reason in self.left_out.items()]
            first = "No method is left to recommend. Give others, or more minutes."
            raise InputError("\n".join([first, *reasons]))

    def _time_methods(self, model: Classifier, budget: Budget) -> None:
        """Explain one image with each method, and stop those that are too slow for the budget."""
        runner, total = ModelRunner.of(model), 60 * budget.minutes
        limit = _SHARES * _RACE_SHARE * total / max(len(self.methods), _SHARES) / FIRST_LOOK
        image = self._selection.load(self._raced[0]).images.to(model.device, model.dtype)
        with torch.no_grad():
            target = model(image).argmax(1, keepdim=True)
        for name, method in list(self.methods.items()):
            try:
                with runner.profile(limit) as cost:
                    method.checked_maps(model, runner.adopt(image), runner.adopt(target))
                self._seconds[name] = cost.seconds
            except OutOfTime:
                self._leave_out(name, f"A map takes over {limit:.2g} s, too long for this budget.")
            except InputError as error:
                self._leave_out(name, str(error))

    def _race(self, model: Classifier, budget: Budget, say: Callable[[str], None]) -> Race:
        race, pace = Race([*self.methods], len(self._raced)), 0.0
        known: dict[str, dict[str, float]] = {name: {} for name in self.methods}
        while not race.is_over:
            # One image shows the pace, and single ones use up the last of the time.
            has_room = pace and pace * _GROUP * len(race.running) < budget.left(_RACE_SHARE)
            ids = self._raced[race.images :][: min(race.wanted, _GROUP if has_room else 1)]
            if new := {n: self.methods[n] for n in race.running if ids[-1] not in known[n]}:
                if pace * len(ids) * len(new) > budget.left(_RACE_SHARE):
                    if race.images >= FIRST_LOOK:
                        break
                    if pace * race.wanted * len(new) > budget.left():
                        raise self._too_short(budget, pace * len(new))
                began = clock(model.device)
                for name, values in self._score(model, new, ids, "race").items():
                    known[name] |= zip(ids, values, strict=True)
                pace = (clock(model.device) - began) / len(ids) / len(new)
            if (count := race.images + len(ids)) >= FIRST_LOOK:
                seen = {n: [*known[n].values()][:count] for n in race.running if n in self.methods}
                self._require_scores(seen, count)
            if self.methods.keys() >= race.scores.keys():
                race.add({name: [known[name][one] for one in ids] for name in race.running})
            else:
                # Those that a method has beaten come back when it is left out. No score is lost.
                race = Race([*self.methods], len(self._raced))
            if new and race.images:
                left = counted(len(race.running), "method")
                say(f"{counted(race.images, 'image')}: {left} left.")
        return race

    def _require_scores(self, scores: Mapping[str, Sequence[float]], images: int) -> None:
        """Leave out a method that lacks a score on many images where another has one."""
        counts = {name: totals(values).images for name, values in scores.items()}
        if max(counts.values(), default=images) < 2:
            raise DataError(f"{self.title} gives these images no scores. Choose another metric.")
        for name, count in counts.items():
            if count < 0.75 * max(counts.values()):
                self._leave_out(name, f"Only {count} of {images} images got a score with it.")

    def _confirm(self, model: Classifier, leader: str, budget: Budget) -> pd.DataFrame:
        """Compare the leader with the controls, until its lead is clear or the time is used."""
        rows = with_controls({leader: self.methods[leader]}, self.seed)
        scores: dict[str, list[float]] = {name: [] for name in rows}
        seconds = 0.0
        for start in range(0, len(self._fresh), _GROUP):
            if start >= FIRST_LOOK and seconds > budget.left():
                self._is_hurried = True
                break
            began = clock(model.device)
            found = self._score(model, rows, self._fresh[start : start + _GROUP], "confirmation")
            seconds = clock(model.device) - began
            if leader not in found:
                raise InputError(f"{leader} won, and then failed. {self.left_out[leader]}")
            for name, values in found.items():
                scores[name] += values
            if is_confirmed_early(scores[leader], [scores[one] for one in rows if one != leader]):
                break
        leads = [totals(np.subtract(scores[leader], values)) for values in scores.values()]
        table = {}
        for name, lead, estimate in zip(scores, leads, estimates(leads), strict=True):
            own, p = totals(scores[name]), p_value(lead)
            table[name] = {"mean": self._sign * own.mean, "images": own.images}
            if name != leader:
                table[name] |= {"lead": lead.mean, "low": estimate.low, "high": estimate.high}
                table[name] |= {"p": p, "beaten": lead.mean > 0 and p < ALPHA}
        return pd.DataFrame(table.values(), [*table])

    def _score(
        self, model: Classifier, methods: Mapping[str, Explainer], ids: Sequence[str], stage: str
    ) -> dict[str, list[float]]:
        """Return each image's score, where higher is better. A method that fails is left out."""
        found, group = {}, [*map(self._selection.load, ids)]
        with ModelRunner.of(model).scope(shares=True):
            batches = eval_batches(model, group, self._choice)[1]
            batches = [batch for batch in batches if batch.targets.numel()]
            for name, method in methods.items():
                values = torch.full((len(ids),), torch.nan)
                try:
                    for batch in batches:
                        maps = method(model, batch.images, batch.targets)
                        scores = score(self._metric, model, method, batch, maps).values
                        values[batch.indices] = scores.float().nanmean(1).cpu()
                except InputError as error:
                    self._leave_out(name, str(error))
                    continue
                found[name] = (self._sign * values).tolist()
                pairs = zip(ids, values.tolist(), strict=True)
                self._rows += [(stage, image, name, value) for image, value in pairs]
        return found

    def _leave_out(self, name: str, reason: str) -> None:
        self.left_out[name] = reason
        self.methods.pop(name, None)
        self._require_any(self.methods)

    def _too_short(self, budget: Budget, seconds_an_image: float) -> InputError:
        needed = FIRST_LOOK * seconds_an_image / _RACE_SHARE / 60
        minutes = math.ceil(max(needed, 1.5 * budget.minutes))
        return InputError(
            f"{budget.minutes:g} minutes are too few to try {counted(len(self.methods), 'method')} "
            f"on {FIRST_LOOK} images. Give at least {minutes}, or name fewer methods."
        )


def _only_column(metrics: Mapping[str, Metric]) -> tuple[str, Column]:
    """Return the one metric's title and kind, if it can say which method is better."""
    if len(metrics) != 1:
        raise InputError(f"A race has one metric, and {len(metrics)} were given. Give one.")
    ((title, metric),) = metrics.items()
    inner = type(metric.metric).__name__ if isinstance(metric, Swapped) else ""
    column = Column(title, type(metric).__name__, metric.higher_is_better, inner=inner)
    if not column.decides:
        raise InputError(
            f"{title} does not say whether a map is right. Give a metric that does, such as "
            "insertion_minus_deletion, road or single_deletion."
        )
    return title, column
