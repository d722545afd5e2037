"""What keeps an evaluation's memory from growing with its images changes no result."""

import pandas as pd
import pyarrow.parquet
import pytest

from lightning_xai.data import Grid
from lightning_xai.evaluation import aggregation
from lightning_xai.explainers import InputXGradient
from lightning_xai.metrics import RegionAttribution, RegionRecall
from tests.evaluation.test_evaluation import evaluate, scenes, table


def scored(folder, data):
    metrics = {"inside": RegionAttribution(), "recall": RegionRecall()}
    evaluate(folder, {"ixg": InputXGradient()}, metrics, data)
    return table(folder)


def test_scores_written_in_pieces_are_those_written_at_once(tmp_path, monkeypatch):
    whole = scored(tmp_path, scenes(5))
    # Four explainers, controls included, and two metrics: two images in a piece.
    monkeypatch.setattr(aggregation, "_SCORES_AT_ONCE", 17)
    pd.testing.assert_frame_equal(scored(tmp_path, scenes(5)), whole)
    assert pyarrow.parquet.read_metadata(tmp_path / "scores.parquet").num_row_groups == 3


@pytest.mark.parametrize("wrap", [lambda data: data, Grid], ids=["images", "grids"])
def test_no_image_is_kept_though_the_data_has_a_cache(tmp_path, wrap):
    data = scenes(8, val_size=8, cache=True)
    assert len(scored(tmp_path, wrap(data)))
    assert not data.dataset("test")._cached
    data.dataset("test").batch([0])
    assert data.dataset("test")._cached
