"""The claims of "Learn to Rank". Its tables were not available, so no figure is quoted."""

from collections.abc import Iterator

from benchmarks.claims.evidence import (
    ByModel,
    Claim,
    Row,
    Runs,
    above,
    estimate,
    number,
    scored,
    with_interval,
)
from benchmarks.race_replay import CONTROLS
from lightning_xai.results.headings import heading
from lightning_xai.results.report.runs import EvaluationRun

MODELS = {"resnet": "ResNet-18", "vit": "ViT-Ti"}
_RECIPES = {"resnet": "cpu/imagenet_aha.yaml", "vit": "cpu/imagenet_vit_aha.yaml"}
_ONE_PASS, _REFINED = "aha", "aha,refine_steps=auto"
_OWN_SCORE = "insertion_minus_deletion"
_READS = {"shortcut": "Features", "known": "Features and gradients"}
_FOR_LOGOS = "fit --config RECIPE --model.classifier runs/logos-MODEL --trainer.max_epochs 2"


def _best_rival(run: list[EvaluationRun], metric: str) -> str:
    """Name the training-free method that has the highest mean."""
    rivals = [name for name in run[0].explainers if name not in (*CONTROLS, _ONE_PASS, _REFINED)]
    return max(rivals, key=lambda name: scored(run, name, metric).mean())


def _against_the_best(run: list[EvaluationRun], row: str, metric: str) -> Row:
    best = _best_rival(run, metric)
    own, other = scored(run, row, metric), scored(run, best, metric)
    lead = estimate(own - other)
    return {
        "AHA": number(own.mean(), 3),
        "Best rival": f"{heading(best)}, {number(other.mean(), 3)}",
        "AHA's lead": with_interval(lead, 3, signed=True),
        "n": str(lead.images),
        "Holds": above(lead),
    }


def one_pass(runs: Runs, model: str) -> Iterator[Row]:
    """Yield the lead of the unrefined maps, on AHA's own score and on two that it never saw."""
    table, unseen = runs.evaluations(f"table-{model}"), runs.evaluations(f"unseen-{model}")
    first = _best_rival(table, _OWN_SCORE)
    for metric, run in {_OWN_SCORE: table, "road": unseen, "single_deletion": unseen}.items():
        lead = estimate(scored(run, _ONE_PASS, metric) - scored(run, first, metric))
        yield {
            "Score": heading(metric),
            **_against_the_best(run, _ONE_PASS, metric),
            "Lead over the first rival": with_interval(lead, 3, signed=True),
        }


def refined(runs: Runs, model: str) -> Iterator[Row]:
    """Yield the lead of the refined maps, and what they cost."""
    run = runs.evaluations(f"table-{model}")
    passes = scored(run, _REFINED, "passes").quantile([0, 0.5, 1])
    yield {
        "Seconds": f"{scored(run, _REFINED, 'seconds').median():.1f}",
        "Passes: least, median, most": ", ".join(f"{count:.0f}" for count in passes),
    } | _against_the_best(run, _REFINED, _OWN_SCORE)


def shortcut(runs: Runs, model: str) -> Iterator[Row]:
    """Yield how much higher refinement ranks a logo that the explainer's training never saw."""
    for folder, reads in _READS.items():
        run = runs.evaluations(f"{folder}-{model}")
        before, after = (
            scored(run, row, "region_average_precision") for row in (_ONE_PASS, _REFINED)
        )
        gain = estimate(after - before)
        yield {
            "The explainer reads": reads,
            "One pass": number(before.mean()),
            "Refined": number(after.mean()),
            "Gain": with_interval(gain, signed=True),
            "n": str(gain.images),
            "Holds": above(gain) * (folder == "shortcut"),
        }


def _commands(*commands: str) -> list[str]:
    return [
        command.replace("MODEL", model).replace("RECIPE", recipe)
        for model, recipe in _RECIPES.items()
        for command in commands
    ]


def _with_aha(config: str, trained: str, folder: str, option: str = "explainers+") -> str:
    rows = f"'[runs/{trained}-MODEL, \"runs/{trained}-MODEL,refine_steps=auto\"]'"
    command = f"evaluate --config cpu/{config}_MODEL_comparison.yaml --run_dir runs/{folder}-MODEL"
    return f"{command} \\\n  --evaluation.{option} {rows}"


CLAIMS = (
    Claim(
        "aha-one-pass",
        _commands(
            "fit --config RECIPE --run_dir runs/aha-MODEL",
            "evaluate --config RECIPE --run_dir runs/unseen-MODEL",
            _with_aha("imagenet", "aha", "table"),
        ),
        ByModel(MODELS, one_pass),
    ),
    Claim("aha-refined", [], ByModel(MODELS, refined)),
    Claim(
        "aha-shortcut",
        _commands(
            "fit --config cpu/known_answer_MODEL_comparison.yaml --run_dir runs/logos-MODEL",
            f"{_FOR_LOGOS} --run_dir runs/blind-MODEL \\\n"
            "  --model.evidence gradient --model.evidence_stages 0 --model.class_embedding true",
            _with_aha("known_answer", "blind", "shortcut", "explainers"),
            f"{_FOR_LOGOS} --run_dir runs/logos-aha-MODEL",
            _with_aha("known_answer", "logos-aha", "known"),
        ),
        ByModel(MODELS, shortcut),
    ),
)
