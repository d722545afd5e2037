"""The claims of "Vision DiffMask", with the figures of its Table 1."""

from collections.abc import Iterator
from functools import partial

from benchmarks.claims.evidence import (
    SEEDS,
    Claim,
    Row,
    Runs,
    above,
    estimate,
    holds,
    number,
    of_seeds,
    scored,
    tested,
    with_interval,
)
from lightning_xai.results import Run
from lightning_xai.results.headings import heading

_RECIPE = "cpu/imagenette_diffmask.yaml"
_MARGIN, _LEAST_MASKED, _MOST_MINUTES = 0.1, 0.4, 45
_METRIC = "negative_perturbation,protocol=diffmask,reading=kl,grid=10"
# The paper's areas are sums over its 28 steps, and ours are means.
_STEPS = 28
_THEIR_DIFFMASK, _THEIR_RIVALS = 17.4, {"rollout": 26.1, "gradcam": 37.8, "tlrp": 31.2}
_IMAGES = {"diffmask-plain": "Plain", "diffmask-moved": "Off centre"}
_SCALINGS = ("as is", "over the maximum", "over the range", "best threshold")


def counting(runs: Runs) -> Iterator[Row]:
    """Yield the share of faithful maps, for each way of bringing a map to the threshold."""
    seeds = of_seeds(runs.evaluations("counting"), SEEDS, "counting")
    own = scored(seeds, "diffmask", "as is")
    for method in ("diffmask", "rollout", "gradcam", "tlrp", "random"):
        shares = {scaling: scored(seeds, method, scaling) for scaling in _SCALINGS}
        lead = estimate(own - shares["best threshold"])
        row = {name.capitalize(): number(share.mean()) for name, share in shares.items()}
        is_rival = method != "diffmask"
        yield {"Method": heading(method), **row} | {
            "DiffMask's lead over the best": with_interval(lead, signed=True) * is_rival,
            "n": str(lead.images),
            "Holds": above(lead) * is_rival,
        }


def margin(runs: Runs) -> Iterator[Row]:
    """Yield what each seed's mask does to the test images."""
    for run in runs.trainings(_RECIPE, SEEDS):
        divergence, masked = estimate(tested([run], "kl")), 1 - tested([run], "kept").mean()
        minutes = Run(run.folder).read_summary()["seconds"] / 60
        is_met = divergence.mean <= _MARGIN and masked >= _LEAST_MASKED and minutes <= _MOST_MINUTES
        yield {
            "Seed": str(run.seed),
            "Cut": f"{run.measured[None]['cut'].mean:.2g}",
            "KL": with_interval(divergence, 3),
            "Paper": f"{_MARGIN}",
            "Masked": f"{masked:.1%}",
            "Same prediction": f"{tested([run], 'agreement').mean():.1%}",
            "Minutes": f"{minutes:.0f}",
            "n": f"{divergence.images:,}",
            "Holds": holds(is_met and not run.caveat),
        }


def perturbation(runs: Runs, form: str = "diffmask") -> Iterator[Row]:
    """Yield the lead of a form of DiffMask over each rival on negative perturbation."""
    for folder, images in _IMAGES.items():
        run = runs.evaluations(folder)
        own = _STEPS * scored(run, form, _METRIC)
        for rival in (*_THEIR_RIVALS, "centre"):
            other = _STEPS * scored(run, rival, _METRIC)
            lead, theirs = estimate(other - own), _THEIR_RIVALS.get(rival)
            yield {
                "Images": images,
                "Rival": heading(rival),
                "Rival, DiffMask": f"{other.mean():.1f}, {own.mean():.1f}",
                "DiffMask's lead": with_interval(lead, 1, signed=True),
                "Paper": f"{theirs}, {_THEIR_DIFFMASK}" if theirs and images == "Plain" else "",
                "n": str(lead.images),
                "Holds": above(lead),
            }


_WIDE = "Wide margin"
_EVALUATE = f"evaluate --config {_RECIPE} --evaluation.explainers+ '[{_WIDE}: runs/diffmask-wide]'"
CLAIMS = (
    Claim("diffmask-counting", ["sweep evaluate/diffmask.yaml --out runs/counting"], counting),
    Claim(
        "diffmask-margin",
        [f"fit --config {_RECIPE} --seed_everything {seed}" for seed in SEEDS],
        margin,
    ),
    Claim(
        "diffmask-perturbation",
        [
            f"fit --config {_RECIPE} --model.margin 0.5 --model.multiplier 1 "
            "--run_dir runs/diffmask-wide",
            f"{_EVALUATE} \\\n  --run_dir runs/diffmask-plain",
            f"{_EVALUATE} \\\n  --run_dir runs/diffmask-moved --evaluation.off_centre 0.35 "
            "--evaluation.images 200",
        ],
        perturbation,
    ),
    Claim("diffmask-wide", [], partial(perturbation, form=_WIDE)),
)
