"""The claims of "Now you see Me!", with the figures of its Tables 1 and 2."""

from collections.abc import Iterator

from benchmarks.claims.evidence import (
    ByModel,
    Claim,
    NotMeasuredError,
    Row,
    Runs,
    above,
    estimate,
    holds,
    number,
    scored,
    with_interval,
    worst,
)
from lightning_xai.results.headings import heading
from lightning_xai.results.report.runs import EvaluationRun

MODELS = {"resnet": "ResNet-50", "vit": "ViT-B/16"}
# For each method, its score alone and with VAR.
_GRIDS = {
    "resnet": {
        "gradcam": (0.70, 0.88),
        "gbp": (0.35, 0.86),
        "guidedgradcam": (0.75, 0.91),
        "ixg": (0.40, 0.55),
        "ig": (0.41, 0.56),
        "lrp": (0.56, 0.88),
    },
    "vit": {
        "biattn": (0.72, 0.94),
        "tattn": (0.70, 0.93),
        "inflow": (0.71, 0.86),
        "tlrp": (0.57, 0.77),
        "gradrollout": (0.41, 0.73),
        "attngrad": (0.89, 0.93),
        "attngradcam": (0.86, 0.91),
    },
}
_AIC = {
    "resnet": {
        "gradcam": (0.55, 0.61),
        "gbp": (0.56, 0.57),
        "guidedgradcam": (0.58, 0.58),
        "ixg": (0.45, 0.46),
        "ig": (0.49, 0.49),
        "lrp": (0.66, 0.66),
    },
    "vit": {
        "biattn": (0.69, 0.75),
        "tattn": (0.68, 0.74),
        "inflow": (0.69, 0.79),
        "tlrp": (0.68, 0.75),
        "gradrollout": (0.69, 0.76),
        "attngrad": (0.74, 0.72),
    },
}
_TOLERANCE = 0.03
_LEAST_IMAGES = 100  # For AIC, which leaves out some of those that it is given.


def _row_of(runs: list[EvaluationRun], method: str) -> tuple[list[EvaluationRun], str]:
    """Return the run that has a method, and the first of its rows, with any options."""
    for run in runs:
        for name in run.explainers:
            if name.split(",")[0] == method:
                return [run], name
    raise NotMeasuredError(f"{method} in {runs[0].folder.name}")


def grids(runs: Runs, model: str) -> Iterator[Row]:
    """Yield the region attribution of each method on grids."""
    both = runs.evaluations(f"quad-{model}") + runs.evaluations(f"quad-{model}-paths")
    for method, (theirs_alone, theirs) in _GRIDS[model].items():
        run, name = _row_of(both, method)
        alone, refined, formula = (
            scored(run, prefix + name, "region_attribution")
            for prefix in ("", "var:", "var,preset=paper:")
        )
        gains = above(estimate(refined - alone))
        yield {
            "Method": heading(method),
            "Alone": number(alone.mean()),
            "With VAR": with_interval(estimate(refined), 3),
            "With `preset=paper`": number(formula.mean()),
            "Paper: alone, with VAR": f"{theirs_alone:.2f}, {theirs:.2f}",
            "n": str(len(refined)),
            "Holds": worst(gains, holds(refined.mean() >= theirs - _TOLERANCE)),
        }


def information(runs: Runs, model: str) -> Iterator[Row]:
    """Yield the gain in AIC. Where the paper has none, VAR must lose less than the tolerance."""
    found = runs.evaluations(f"aic-{model}")
    for method, (theirs_alone, theirs) in _AIC[model].items():
        run, name = _row_of(found, method)
        rows = name, f"var:{name}"
        alone, refined = (scored(run, row, "aic,protocol=var") for row in rows)
        clipped = [scored(run, row, "clipped_information,protocol=var").mean() for row in rows]
        gain, their_gain = estimate(refined - alone), theirs - theirs_alone
        verdict = above(gain, 0 if their_gain > _TOLERANCE else -_TOLERANCE)
        yield {
            "Method": heading(method),
            "Alone": number(alone.mean()),
            "Gain with VAR": with_interval(gain, signed=True),
            "Paper: alone, gain": f"{theirs_alone:.2f}, {number(their_gain, signed=True)}",
            "Clipped": f"{sum(clipped) / 2:.1%}",
            "n": str(gain.images),
            "Holds": verdict if gain.images >= _LEAST_IMAGES else "Too few images",
        }


def randomisation(runs: Runs, model: str) -> Iterator[Row]:
    """Yield how much less a map resembles that of a randomised model once it is refined."""
    found = runs.evaluations(f"rand-{model}")
    for method in _GRIDS[model]:
        run, name = _row_of(found, method)
        rows = name, f"var:{name}"
        alone, refined = (scored(run, row, "randomisation") for row in rows)
        sizes = [scored(run, row, "randomisation,negatives=abs") for row in rows]
        fall, unsigned = estimate(alone - refined), estimate(sizes[0] - sizes[1])
        yield {
            "Method": heading(method),
            "Alone": number(alone.mean()),
            "With VAR": number(refined.mean()),
            "Fall": with_interval(fall, signed=True),
            "Fall in magnitudes": with_interval(unsigned, signed=True),
            "n": str(fall.images),
            "Holds": above(fall),
        }


def _commands(config: str, folder: str) -> list[str]:
    command = f"evaluate --config cpu/{config}_evaluate.yaml --run_dir runs/{folder}"
    return [command.replace("MODEL", model) for model in MODELS]


CLAIMS = (
    Claim(
        "var-grids",
        _commands("quad_imagenet_MODEL", "quad-MODEL")
        + _commands("quad_imagenet_MODEL_rest", "quad-MODEL-paths"),
        ByModel(MODELS, grids),
    ),
    Claim("var-aic", _commands("imagenet_aic_MODEL", "aic-MODEL"), ByModel(MODELS, information)),
    Claim(
        "var-randomisation",
        _commands("imagenet_randomisation_MODEL", "rand-MODEL"),
        ByModel(MODELS, randomisation),
    ),
)
