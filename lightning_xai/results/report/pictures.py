"""The pictures of a report's page: charts, mean maps, and the cards of its examples."""

import math
from collections.abc import Iterator

from PIL import Image

from lightning_xai.results.escaping import data_url, embedded
from lightning_xai.results.gallery import Card, Layer
from lightning_xai.results.report.evaluations import EvaluationGroup
from lightning_xai.results.report.runs import EvaluationRun
from lightning_xai.results.report.tables import Row
from lightning_xai.viz.charts import Chart, line_chart
from lightning_xai.viz.overlays import share_picture

_SIDE = 192


def drawn(chart: Chart) -> str:
    """Return a chart as the data URL of an SVG."""
    return data_url(line_chart(chart), "svg+xml")


def mean_tiles(group: EvaluationGroup) -> list[tuple[str, str]]:
    """Return the name and the data URL of the mean mask, and of each method's mean map."""
    found = group.localisation
    means = [("The object’s mean mask", found.mean_mask)] if found.mean_mask.any() else []
    means += [(row.caption, mean_map) for row, mean_map in found.mean_maps.items()]
    return [(name, embedded(share_picture(shares, _SIDE))) for name, shares in means]


def examples(group: EvaluationGroup) -> Iterator[tuple[EvaluationRun, list[Card]]]:
    """Yield the first run of each method, with its own mistakes, worst maps and typical maps."""
    methods: dict[EvaluationRun, dict[str, Row]] = {}
    for row in group.table.rows:
        for run, name in group.explained(row)[:1]:
            if not row.control and name in run.examples.maps:
                methods.setdefault(run, {})[name] = row
    for run, rows in methods.items():
        cards = [_card(run, rows, at) for at in range(len(run.examples.keys))]
        # Examples that were chosen by their maps alone may hold some of the mistakes.
        order = [] if run.mistakes is None else run.mistakes.index.tolist()
        ranks = {image: rank for rank, image in enumerate(order)}
        if cards:
            yield run, sorted(cards, key=lambda card: ranks.get(card.name, len(ranks)))


def _card(run: EvaluationRun, methods: dict[str, Row], at: int) -> Card:
    stored, is_regression = run.examples, run.task == "regression"
    image, index = stored.keys[at]
    target = run.targets.loc[run.weights, image, index]
    scores = run.scores.loc[run.weights, image, index].to_dict()
    layers = []
    for name, row in methods.items():
        score, values = scores.get((name, stored.ranked_by), math.nan), stored.maps[name][at]
        # A map that was never made is stored as zeros, and has no score.
        made = values.any() or not all(math.isnan(scores[name, metric]) for metric in run.metrics)
        caption = "" if math.isnan(score) else f"{score:.3f}"
        diverging = run.explainers[name].diverging
        layers.append(Layer(row.caption, caption, values if made else None, diverging))

    output = format(target.probability, ",.4g" if is_regression else ".0%")
    rows, tags = [("Explains", f"{target.target_name} ({output})")], []
    label = target.label_name if isinstance(target.label_name, str) else ""
    # Without a mistake, the label is also the prediction.
    alert, predicted, confidence = "", label if run.mistakes is not None else "", math.nan
    if run.mistakes is not None and image in run.mistakes.index:
        wrong = run.mistakes.loc[image]
        label, predicted, sure = wrong.label_name, wrong.prediction_name, ""
        if run.task == "multiclass":
            confidence, sure = wrong.probability, f" ({wrong.probability:.0%})"
        alert = f"The label is “{label}”, but the model predicts “{predicted}”{sure}."
        tags.append("Errors" if is_regression else "Mistakes")
    elif label and label != target.target_name:
        rows.append(("Label", label))
    elif predicted and run.task == "multiclass":
        confidence = target.probability
    if at >= stored.mistakes:
        is_worst = at < stored.mistakes + stored.worst
        tags.append("Worst-scoring maps" if is_worst else "Typical maps")
        rows.append(("Maps", "worst-scoring" if is_worst else "typical"))
    has_one_class = run.task == "multiclass"
    return Card(
        image,
        Image.fromarray(stored.images[at]),
        layers,
        rows=rows,
        alert=alert,
        labels=[label] if has_one_class and label else [],
        predicted=[predicted] if has_one_class and predicted else [],
        tags=tags,
        confidence=float(confidence),
        mask=stored.masks[at],
    )
