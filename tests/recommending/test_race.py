"""The race's error rate and its savings, on scores whose true means are known."""

import numpy as np
from scipy.stats import ttest_rel

from lightning_xai.recommending.race import Race, is_confirmed_early


def replay(scores):
    """Race the rows of a (methods, images) table."""
    race = Race(list(map(str, range(len(scores)))), scores.shape[1])
    while not race.is_over:
        images = slice(race.images, race.images + min(race.wanted, 4))
        race.add({name: scores[int(name), images] for name in race.running})
    return race


def drawn(means, seed, images=128):
    """Each image is easy or hard for all methods, as in a real table."""
    rng = np.random.default_rng(seed)
    shared, own = rng.normal(0, 0.2, images), rng.normal(0, 0.1, (len(means), images))
    return np.array(means)[:, None] + shared + own


def test_a_method_that_is_as_good_as_any_is_dropped_in_at_most_one_race_of_twenty():
    dropped = [len(replay(drawn([0.3] * 4, seed, 64)).beaten_by) / 4 for seed in range(200)]
    assert np.mean(dropped) <= 0.05


def test_a_method_that_wins_rarely_but_by_much_is_not_dropped_for_its_usual_small_loss():
    dropped = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        plain = rng.normal(0.3, 0.2, 64)
        leads = np.where(rng.random(64) < 0.15, 0.4, -0.05) + rng.normal(0, 0.01, 64)
        dropped.append("0" in replay(np.stack([plain + leads, plain])).beaten_by)
    assert np.mean(dropped) <= 0.05


def test_clear_losers_go_early_and_the_best_wins():
    means = [0.36, 0.30, 0.29, 0.22, 0.2, 0.15, 0.1, 0.06]
    races = [replay(drawn(means, seed, 200)) for seed in range(20)]
    assert [race.leader for race in races] == ["0"] * 20
    assert max(len(race.scores["7"]) for race in races) <= 24
    assert np.mean([sum(map(len, race.scores.values())) for race in races]) < 8 * 200 / 3


def test_copies_of_one_method_tie_to_the_end_and_missing_scores_are_passed_over():
    scores = drawn([0.3, 0.3, -0.3], 0, 40)
    scores[1] = scores[0]
    scores[1:, ::5] = np.nan
    race = replay(scores)
    assert (race.running, race.images, list(race.beaten_by)) == (["0", "1"], 40, ["2"])


def early_end(scores):
    """Return after how many images the first row is confirmed, if that is before the last."""
    counts = range(4, scores.shape[1], 4)
    return next((n for n in counts if is_confirmed_early(scores[0, :n], scores[1:, :n])), None)


def test_a_clear_winner_is_confirmed_early_but_not_while_one_control_keeps_up():
    assert {early_end(drawn([0.5, 0, 0.1, 0.1], seed, 64)) for seed in range(20)} == {16}
    assert {early_end(drawn([0.5, 0, 0.1, 0.6], seed, 64)) for seed in range(20)} == {None}
    assert not is_confirmed_early([1.0] * 5 + [np.nan] * 11, [[0.0] * 16])


def test_a_winner_that_only_equals_a_control_is_confirmed_at_most_once_in_twenty():
    tables = [drawn([0.3, 0.3], seed, 64) for seed in range(400)]
    at_the_end = [ttest_rel(*table, alternative="greater").pvalue < 0.025 for table in tables]
    early = [early_end(table) is not None for table in tables]
    assert np.mean(np.logical_or(early, at_the_end)) <= 0.05
