import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_xai.methods.diffmask.convergence import Reading, diagnosis
from tests.methods.diffmask.small import diffmask, fit

GOOD, MISSED = Reading(0.05, 0.4, 2), Reading(0.3, 0.2, 7)
EMPTY, FULL = Reading(4, 0, 200), Reading(0, 1, 30)
READINGS = st.builds(
    Reading, st.floats(0, 0.3), st.integers(0, 20).map(lambda n: n / 20), st.just(1.0)
)


@given(st.lists(READINGS, min_size=1))
def test_the_lowest_selection_is_the_sparsest_within_the_margin_or_else_the_closest(readings):
    best = min(readings, key=lambda reading: reading.selection(0.1))
    masks = [reading for reading in readings if 0 < reading.kept < 1]
    within = [reading for reading in masks if reading.kl <= 0.1]
    assert (best.selection(0.1) < 1) == bool(within)
    if within:
        assert best in within
        assert best.kept == min(reading.kept for reading in within)
    elif masks:
        assert best.kl == pytest.approx(min(reading.kl for reading in masks))


def test_of_two_equally_sparse_masks_the_one_with_less_divergence_is_better():
    assert GOOD._replace(kl=0.01).selection(0.1) < GOOD.selection(0.1)


@pytest.mark.parametrize(
    ("readings", "message"),
    [
        ([FULL, MISSED], r"did not meet the margin of 0.1.*KL is 0.3.*ended at 7.*multiplier_lr"),
        ([FULL, FULL], r"masks nothing.*lower --model.multiplier"),
        ([FULL, EMPTY], r"masks every patch. No checkpoint is usable.*higher --model.multiplier"),
        ([GOOD, EMPTY], r"masks every patch. The best checkpoint is from before.*40%"),
        ([EMPTY._replace(kl=0.01)], r"masks every patch.*Lower --model.margin"),
    ],
)
def test_each_failure_is_named_with_its_remedy(readings, message):
    assert re.search(message, diagnosis(readings, 0.1))


def test_a_run_that_converged_at_some_point_and_did_not_collapse_needs_no_diagnosis():
    assert diagnosis([FULL, EMPTY, GOOD, MISSED], 0.1) is None


@pytest.mark.parametrize(("patience", "epochs"), [(2, 2), (None, 3)])
def test_a_run_that_keeps_masking_everything_stops_and_says_so(caplog, patience, epochs):
    module = diffmask(multiplier=0, initial_masked=0.9, margin=1e-3, patience=patience)
    fitted = fit(module, max_epochs=3, limit_train_batches=1, num_sanity_val_steps=1)
    assert fitted.current_epoch == epochs
    assert fitted.callback_metrics["val/selection"] == 2
    assert caplog.text.count("DiffMask collapsed") == 1
