"""A figure for a paper, from the examples that an evaluation has stored."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from PIL import Image, ImageOps

from lightning_xai.core import InputError
from lightning_xai.results.headings import Captions, captions_of, chosen_methods, headings
from lightning_xai.results.report.runs import EvaluationRun
from lightning_xai.viz.overlays import outlined, overlay
from lightning_xai.viz.paper import FigureRow, paper_figure
from lightning_xai.viz.sheets import marked

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS = 4
_SIZE = (448, 448)


def examples_figure(
    run: EvaluationRun,
    images: str | Sequence[str] | None,
    methods: str | Sequence[str],
    captions: Captions,
    names: Mapping[str, str] | None,
    width: float,
) -> "Figure":
    """Return the figure that ``Results.figure`` describes."""
    stored = run.examples
    usual = [name for name in stored.maps if not run.explainers[name].control]
    chosen = chosen_methods(methods, stored.maps, usual)
    places = _places(run, images)
    targets = [run.targets.loc[run.weights, *stored.keys[at]] for at in places]
    form = "{}\n{:,.4g}" if run.model_task == "regression" else "{}\n{:.0%}"
    texts = [form.format(one.target_name.partition(",")[0], one.probability) for one in targets]
    rows, ids = [], [stored.keys[at][0] for at in places]
    for at, caption in zip(places, captions_of(ids, texts, captions), strict=True):
        picture = ImageOps.contain(Image.fromarray(stored.images[at]), _SIZE)
        maps = (overlay(picture, stored.maps[n][at], run.explainers[n].diverging) for n in chosen)
        rows.append(FigureRow(caption, [outlined(picture, stored.masks[at]), *maps]))
    printed = headings(chosen, names)
    titles = [marked(printed[name], run.explainers[name].caveat) for name in chosen]
    signed = [run.explainers[name].diverging for name in chosen]
    return paper_figure(rows, ["Image", *titles], signed, width, run.model_task == "regression")


def _places(run: EvaluationRun, images: str | Sequence[str] | None) -> list[int]:
    """Return the chosen examples. The last that a run stores are the typical ones."""
    ids = [image for image, _ in run.examples.keys]
    if images is None:
        return list(range(len(ids)))[-_ROWS:]
    wanted = [images] if isinstance(images, str) else list(images)
    if not wanted or not set(wanted) <= set(ids):
        raise InputError(
            f"images is {images!r}. Give any of those whose pictures the evaluation keeps: "
            f"{', '.join(dict.fromkeys(ids))}. For other images, use the figure of explain."
        )
    return [at for image in wanted for at, own in enumerate(ids) if own == image]
