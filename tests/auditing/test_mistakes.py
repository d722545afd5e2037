"""Scores, intervals and wrong labels, against closed forms and other libraries."""

import json

import numpy as np
import pytest
from scipy import special, stats

from lightning_xai.auditing.mistakes import find_mistakes, share
from lightning_xai.auditing.predictions import Predictions


def predictions_of(logits, labels, task="multiclass", outputs=None, groups=None):
    logits, labels = np.asarray(logits, float), np.asarray(labels)
    count, width = logits.shape
    outputs = outputs or [(at,) for at in range(width)]
    rows, none, top = np.arange(count), np.zeros(0), np.argsort(-logits, 1)[:, :5]
    probabilities = special.softmax(logits, 1)
    numbers = {"label_outputs": none, "label_probabilities": none, "margins": none}
    if task == "multiclass":
        own = [list(outputs[label]) for label in labels]
        shares = np.array([probabilities[row, own[row]].sum() for row in rows])
        best = np.array([own[row][logits[row, own[row]].argmax()] for row in rows])
        numbers = {"label_outputs": best, "label_probabilities": shares}
        numbers["margins"] = special.logit(shares)
    return Predictions(
        ids=[f"{row}.png" for row in rows],
        names=[f"class {at}" for at in range(len(outputs))],
        outputs=outputs,
        output_names=[f"output {at}" for at in range(width)],
        task=task,
        labels=labels,
        top=top,
        top_probabilities=np.take_along_axis(probabilities, top, 1),
        logits=none if task == "multiclass" else logits,
        shapes=np.ones((count, 2), int),
        groups=rows if groups is None else groups,
        positions=rows,
        catalogue_rows=rows,
        unreadable={},
        lacking={},
        **numbers,
    )


def performance_of(*args, **kwargs):
    performance = find_mistakes(predictions_of(*args, **kwargs))
    json.dumps(performance.stored(), allow_nan=False)
    return performance


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (0, 7), (3, 10), (49, 50), (50, 50)])
def test_independent_images_get_wilsons_interval(hits, count):
    score = share(np.arange(count) < hits, np.arange(count))
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert (score.low, score.high) == pytest.approx(tuple(expected), abs=1e-9)


def test_copies_do_not_narrow_an_interval():
    hits, rows = np.arange(30) < 21, np.arange(30)
    once, often = share(hits, rows), share(hits.repeat(10), rows.repeat(10))
    assert (often.low, often.high) == pytest.approx((once.low, once.high))


@pytest.mark.parametrize("likeness", [0.5, 5, 500])
def test_the_interval_covers_the_truth_when_a_patients_images_are_alike(likeness):
    random, covered, naive, widths = np.random.default_rng(0), 0, 0, 0
    for _ in range(400):
        groups = np.arange(20).repeat(random.integers(1, 40, 20))
        hits = random.random(len(groups)) < random.beta(0.8 * likeness, 0.2 * likeness, 20)[groups]
        score, plain = share(hits, groups), share(hits, np.arange(len(hits)))
        covered += score.low <= 0.8 <= score.high
        naive += plain.low <= 0.8 <= plain.high
        widths += (score.high - score.low) / (plain.high - plain.low) / 400
    assert covered >= 0.92 * 400
    assert naive < 0.8 * 400 if likeness < 500 else widths < 1.25


def test_classes_and_confusion_agree_with_scikit_learn():
    from sklearn import metrics

    random = np.random.default_rng(0)
    labels = random.integers(4, size=300)
    logits = random.normal(size=(300, 4)) + np.eye(4)[labels]
    found, said = performance_of(logits, labels), logits.argmax(1)
    matrix = np.zeros((4, 4))
    for cell in found.confusion:
        matrix[int(cell.label[-1]), int(cell.predicted[-1])] = cell.images
    assert (matrix == metrics.confusion_matrix(labels, said)).all()
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, said)
    assert [one.scores["accuracy"].value for one in found.classes] == pytest.approx(recall)
    assert [one.scores["precision"].value for one in found.classes] == pytest.approx(precision)
    assert {one.row for one in found.mistakes} == set(np.flatnonzero(said != labels))
    confidences = [one.confidence for one in found.mistakes]
    assert confidences == sorted(confidences, reverse=True)


def test_a_prediction_outside_the_data_keeps_its_name_and_accuses_no_label():
    logits = 9 * np.eye(1000)[[7, 8, 500, 900, 500]]
    logits[4, 8] = 1
    found = performance_of(logits, [0, 0, 1, 1, 0], outputs=[(7, 8), (500,), (3,)])
    assert [tuple(vars(cell).values()) for cell in found.confusion] == [
        ("class 0", "class 0", 2, False),
        ("class 0", "class 1", 1, False),
        ("class 1", "class 1", 1, False),
        ("class 1", "output 900", 1, True),
    ]
    outside, inside = found.mistakes
    assert (outside.predicted, outside.may_be_mislabelled) == ("output 900", False)
    assert (inside.predicted_output, inside.true_output) == (500, 8)
    assert found.classes[2].scores["accuracy"].value is None


def test_flipped_labels_are_doubted_and_close_calls_are_not():
    truth = np.arange(90) % 3
    logits, labels = 5.0 * np.eye(3)[truth], truth.copy()
    labels[:4] = (labels[:4] + 1) % 3
    logits[10:16] += 5.5 * np.eye(3)[(truth[10:16] + 1) % 3]
    found = performance_of(logits, labels)
    assert len(found.mistakes) == 10
    assert {one.row for one in found.mistakes if one.may_be_mislabelled} == {0, 1, 2, 3}
    assert "In 4 mistakes, it is so sure that the label is worth a look." in found.summary


def test_a_model_that_guesses_accuses_no_label():
    random = np.random.default_rng(0)
    found = performance_of(random.normal(0, 0.3, (500, 10)), random.integers(10, size=500))
    assert len(found.mistakes) > 400
    assert not any(one.may_be_mislabelled for one in found.mistakes)


def test_several_labels_are_missed_or_added():
    labels = np.tile([[1.0, 0, 0], [0, 1, 0]], (10, 1))
    logits = 6 * labels - 3
    logits[0], logits[1, 1] = (-0.5, 0.2, 4), -0.1
    found = performance_of(logits, labels, "multilabel")
    assert [(one.missed, one.added) for one in found.classes] == [(1, 0), (1, 1), (0, 1)]
    assert [one.scores["sensitivity"].value for one in found.classes] == [0.9, 0.9, None]
    assert [one.scores["specificity"].value for one in found.classes] == [1, 0.9, 0.95]
    sure, close = found.mistakes
    assert (sure.missed, sure.added) == (["class 0"], ["class 2", "class 1"])
    assert (sure.predicted_output, sure.true_output, sure.may_be_mislabelled) == (2, 0, True)
    assert sure.confidence == pytest.approx(special.expit(4))
    assert (close.predicted, close.predicted_output) == ("none", None)
    assert not close.may_be_mislabelled


def test_a_regressions_mistakes_are_its_largest_errors_in_each_targets_own_units():
    random = np.random.default_rng(0)
    labels = random.normal(size=(400, 2)) * (1, 1000)
    errors = random.normal(size=(400, 2)) * (0.1, 100)
    errors[7, 0] = -3
    found = performance_of(labels + errors, labels, "regression")
    worst, mae = found.mistakes[0], found.classes[1].scores["mae"]
    assert (len(found.mistakes), worst.row, worst.predicted_output) == (20, 7, 0)
    assert worst.error == pytest.approx(-3)
    sizes = np.abs(errors[:, 1])
    expected = stats.t.interval(0.95, 399, sizes.mean(), stats.sem(sizes))
    assert (mae.low, mae.high) == pytest.approx(expected, abs=0.7)
    assert found.classes[1].scores["rmse"].value == pytest.approx(np.sqrt((sizes**2).mean()))


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_one_image_that_is_right_gives_no_mistake(task):
    found = performance_of([[1.0, -1]], [0] if task == "multiclass" else [[1.0, -1]], task)
    assert not found.mistakes
