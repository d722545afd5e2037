"""One run's threshold curves, as a picture for its folder and for W&B."""

import io
from collections.abc import Mapping, Sequence

from PIL import Image


def threshold_figure(curves: Mapping[str, Sequence[float]]) -> Image.Image:
    """Plot the result of ``ThresholdCurves``: one panel for each side that is removed."""
    from matplotlib.figure import Figure  # Slow to import, and needed only when a run ends.
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    sides = {"unimportant": "a < t", "important": "a ≥ t"}
    for axes, (side, rule) in zip(figure.subplots(1, 2, sharey=True), sides.items(), strict=True):
        thresholds = curves["threshold"]
        axes.plot(thresholds, curves[f"accuracy_without_{side}"], "o-", label="accuracy")
        axes.plot(thresholds, curves[f"masked_{side}"], "--", color="grey", label="patches removed")
        axes.set(title=f"Without {side} patches ({rule})", xlabel="threshold t", ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=120)
    return Image.open(drawn).convert("RGB")
