"""Maps of each mistake: of the predicted class, of the true one, and of why this and not that."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.mistakes import Mistake
from lightning_xai.core import Classifier, Explainer, InputError, ModelRunner
from lightning_xai.core.errors import check_int, counted
from lightning_xai.core.runner import frozen_eval
from lightning_xai.evaluation import registry
from lightning_xai.evaluation.entries import Entry, Given, read_entries
from lightning_xai.evaluation.saved import reads_saved
from lightning_xai.explainers.contrast import (
    Construction,
    construction_of,
    contrast_maps,
    is_contrast_signed,
)
from lightning_xai.results.run import ImageStore, Record

#: The passes through the model that the maps of all methods may take together.
BUDGET = 10_000
#: A larger map is averaged down to this side before it is stored.
STORED_SIDE = 64
#: The maps that a mistake may have, in the order in which they are shown.
KINDS = ("predicted", "true", "contrast")

_GROUP_MISTAKES, _GROUP_PASSES = 16, 1_000
# In the order in which a second method is tried. Each takes a pass or two.
_SECOND_METHODS = ("libra", "var:gradcam", "guidedgradcam", "ixg")

_OF_LOGITS = "This is the method's map of the predicted class's logit less the true class's."
_CONTRASTS: dict[Construction, str] = {
    "linear": _OF_LOGITS,
    "logit": _OF_LOGITS,
    "probability": "This is the method's map of the predicted class's probability less the true "
    "class's.",
    "relevance": "Each class's relevance is scaled to the size of its logit, and the true class's "
    "is taken from the predicted class's.",
    "base": "This is the contrast of the plain method that it refines.",
    "difference": "This is the predicted class's raw map less the true class's. It is the map of "
    "the difference of their logits only if the method is linear in the logit.",
    "none": "The method gives every class the same map, so it has no contrast.",
}


@dataclass(frozen=True)
class MethodPlan:
    """What one method does for the mistakes.

    Attributes:
        title: Its name on the page.
        mistakes: How many get its maps, from the most confident on.
        passes: Through the model, for each of them.
        signed: Whether the maps of a class can hold evidence against it.
        contrast_signed: Whether the contrast can. If not, it shows only what favours the predicted
            class, or only how much a place matters to the choice.
        contrast: How the contrast is made, in a sentence.
        caveat: Why the maps cannot be trusted as they are, if they cannot.
    """

    title: str
    mistakes: int
    passes: int
    signed: bool
    contrast_signed: bool
    contrast: str
    caveat: str | None


@dataclass(frozen=True)
class MapPlan:
    """Which mistakes get which maps.

    Attributes:
        methods: In the order in which they were given.
        groups: The start and the stop, in the list of mistakes, of each piece of work.
        notes: Sentences on the mistakes that get no maps.
    """

    methods: list[MethodPlan]
    groups: list[tuple[int, int]]
    notes: list[str]

    def stored(self) -> dict[str, Any]:
        """Return the values that JSON can hold, without the pieces of work."""
        return {"methods": list(map(asdict, self.methods)), "notes": self.notes}


def choose_methods(
    model: Classifier, size: int, given: Given[Explainer] | None = None, seed: int = 0
) -> dict[str, Explainer]:
    """Return the methods by their titles, or refuse one that does not fit the model.

    Args:
        model: From ``load_pair``.
        size: The side of the images.
        given: As ``explain`` takes them. By default the model's default method and a cheap second
            one. A model without gradients gets one, an occlusion of about 50 passes.
        seed: For each method that takes one.
    """
    with ModelRunner.opened(model), frozen_eval(model, (size, size)):
        entries = read_entries(given) or list(map(Entry, _default_names(model, size)))
        named = [registry.build_explainer(one, seed) for one in registry.for_model(entries, model)]
        for method in named:
            if reads_saved(method.explainer):
                raise InputError(
                    f"{method.title} reads maps that were made earlier, and an audit needs new "
                    "ones of each mistake's two classes. Give a method such as gradcam."
                )
            registry.require_fit(method, model)
    return registry.by_title("methods", [(method.title, method.explainer) for method in named])


def _default_names(model: Classifier, size: int) -> list[str]:
    first = registry.default_name(model)
    if first in ("occlusion", "rise"):
        stride = -(-size // 8)
        return [f"occlusion,window={min(2 * stride, size)},stride={stride}"]
    for name in _SECOND_METHODS:
        if name != first and registry.fits(registry.parse_method(name).explainer, model):
            return [first, name]
    return [first]


def plan_maps(
    model: Classifier,
    images: AuditImages,
    mistakes: Sequence[Mistake],
    methods: Mapping[str, Explainer],
    budget: int = BUDGET,
) -> MapPlan:
    """Count each method's passes on one mistake, and share out the budget.

    The methods get equal shares, and what a cheap one leaves goes to the others. Each gets at
    least one mistake. The plan is the same in every process, and in a resumed run.

    Args:
        model: With an open ``ModelRunner``, as ``frozen_eval`` yields it.
        images: Those of the audit.
        mistakes: The most confident first.
        methods: From :func:`choose_methods`.
        budget: Passes through the model, for all methods together.
    """
    check_int("budget", budget)
    costs = dict.fromkeys(methods, 1)
    if mistakes:
        trial = next((one for one in mistakes if len(_outputs(one)) == 2), mistakes[0])
        pixels = images.read([trial.row])[0]
        for title, explainer in methods.items():
            with ModelRunner.of(model).profile() as cost:
                _maps(explainer, model, pixels, [trial])
            costs[title] = max(cost.passes, 1)
    counts, left = {}, budget
    for done, title in enumerate(sorted(costs, key=costs.__getitem__)):
        affordable = left // (len(costs) - done) // costs[title]
        counts[title] = min(max(affordable, 1), len(mistakes))
        left -= counts[title] * costs[title]
    plans, notes = [], []
    for title, explainer in methods.items():
        construction, count = construction_of(explainer), counts[title]
        signs = explainer.diverging, is_contrast_signed(explainer)
        words = _CONTRASTS[construction], explainer.caveat
        plans.append(MethodPlan(title, count, costs[title], *signs, *words))
        if count < len(mistakes):
            notes.append(
                f"Only the worst {count:,} of the {counted(len(mistakes), 'mistake')} got maps by "
                f"{title}. It takes {costs[title]:,} of the budget's {budget:,} passes for each."
            )
    return MapPlan(plans, _groups(plans), notes)


def _groups(plans: Sequence[MethodPlan]) -> list[tuple[int, int]]:
    groups, start = [], 0
    while active := [plan for plan in plans if plan.mistakes > start]:
        size = min(max(_GROUP_PASSES // sum(plan.passes for plan in active), 1), _GROUP_MISTAKES)
        groups.append((start, start := min(start + size, *(plan.mistakes for plan in active))))
    return groups


def write_maps(
    model: Classifier,
    images: AuditImages,
    mistakes: Sequence[Mistake],
    methods: Mapping[str, Explainer],
    plan: MapPlan,
    group: int,
    store: ImageStore,
) -> None:
    """Make and store the maps of one of a plan's groups, unless the store has them already.

    The other arguments are those that :func:`plan_maps` was given.
    """
    start, stop = plan.groups[group]
    batch = mistakes[start:stop]
    active = [at for at, method in enumerate(plan.methods) if method.mistakes > start]
    stored = (store.read(one.id, maps=False).get("methods", np.zeros(0)) for one in batch)
    if all(found.tolist() == active for found in stored):
        return
    pixels = images.read([one.row for one in batch])[0]
    records: list[Record] = [{"methods": np.array(active)} for _ in batch]
    for at in active:
        maps = _maps(methods[plan.methods[at].title], model, pixels, batch)
        for record, own in zip(records, maps, strict=True):
            for kind, values in own.items():
                # Half precision could not hold the raw values of a faint map.
                scale = np.abs(values[np.isfinite(values)]).max(initial=0) or np.float32(1)
                record[f"{at}/{kind}/map"] = (values / scale).astype(np.float16)
                record[f"{at}/{kind}/scale"] = np.array([scale])
    for mistake, record in zip(batch, records, strict=True):
        store.write(mistake.id, record)


def read_maps(store: ImageStore, image: str) -> dict[int, dict[str, np.ndarray]]:
    """Return an image's raw (h, w) maps, by the method's place in the plan and then by kind.

    Each covers the model's input. A mistake beyond the budget has none. A regression, a mistake
    that only adds or only misses labels, and a method that is not class-specific have one kind.
    """
    record = store.read(image)
    return {
        at: {
            kind: record[f"{at}/{kind}/map"].astype(np.float32) * record[f"{at}/{kind}/scale"]
            for kind in KINDS
            if f"{at}/{kind}/map" in record
        }
        for at in record.get("methods", np.zeros(0)).tolist()
    }


def _outputs(mistake: Mistake) -> dict[str, int]:
    both = {"predicted": mistake.predicted_output, "true": mistake.true_output}
    return {kind: output for kind, output in both.items() if output is not None}


def _maps(
    explainer: Explainer, model: Classifier, pixels: Tensor, mistakes: Sequence[Mistake]
) -> list[dict[str, np.ndarray]]:
    """Return each mistake's small maps by their kinds."""
    outputs, found = list(map(_outputs, mistakes)), {}
    if not explainer.class_specific:
        outputs = [dict([next(iter(own.items()))]) for own in outputs]
    for count in (1, 2):
        if not (rows := [row for row, own in enumerate(outputs) if len(own) == count]):
            continue
        targets = torch.tensor([list(outputs[row].values()) for row in rows])
        with ModelRunner.of(model).scope():
            if count == 1:
                maps = explainer(model, pixels[rows], targets).values
            else:
                maps = contrast_maps(explainer, model, pixels[rows], targets)
        small = F.adaptive_avg_pool2d(
            maps.float().cpu(), (min(maps.shape[2], STORED_SIDE), min(maps.shape[3], STORED_SIDE))
        )
        for row, own in zip(rows, small.numpy(), strict=True):
            found[row] = dict(zip(KINDS if count == 2 else outputs[row], own, strict=True))
    return [found[row] for row in range(len(mistakes))]
