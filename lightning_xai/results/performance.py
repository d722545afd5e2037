"""How well a multi-label or a regression model predicts each column of the labels."""

import numpy as np
import pandas as pd

from lightning_xai.core.tasks import THRESHOLD


def label_scores(labels: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """Return a row for each of the C columns of (N, C) labels that are 0 or 1.

    Sensitivity and specificity are at a probability of 0.5. A score is NaN if the images that it
    needs, with the label or without it, are missing.

    Example:
        >>> label_scores(np.array([[0], [1], [1]]), np.array([[0.3], [0.2], [0.9]]))
           positives  auroc  sensitivity  specificity
        0          2    0.5          0.5          1.0
    """
    present, found = pd.DataFrame(labels == 1), pd.DataFrame(probabilities >= THRESHOLD)
    positives, negatives = present.sum(), (~present).sum()
    # The Mann-Whitney statistic, in which a tie counts as a half.
    ranks = pd.DataFrame(probabilities).rank()[present].sum()
    scores = {
        "positives": positives,
        "auroc": (ranks - positives * (positives + 1) / 2) / (positives * negatives),
        "sensitivity": (found & present).sum() / positives,
        "specificity": (~found & ~present).sum() / negatives,
    }
    return pd.DataFrame(scores)


def regression_scores(labels: np.ndarray, values: np.ndarray) -> pd.DataFrame:
    """Return a row for each column of (N, C) true values. R² is NaN if they are all equal.

    Example:
        >>> regression_scores(np.array([[0.0], [4.0]]), np.array([[1.0], [3.0]]))
           mae  rmse    r2
        0  1.0   1.0  0.75
    """
    truth = pd.DataFrame(labels, dtype=float)
    errors, variance = truth - values, truth.var(ddof=0)
    squared = (errors**2).mean(skipna=False)
    scores = {
        "mae": errors.abs().mean(skipna=False),
        "rmse": squared**0.5,
        "r2": 1 - squared / variance.where(truth.nunique() > 1),
    }
    return pd.DataFrame(scores)
