"""The first stage gives what the bare model does, for every task."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import lightning_xai as lx
from lightning_xai.auditing.budget import find_classes, ranked_classes, suspicion
from lightning_xai.auditing.predictions import predict
from lightning_xai.data import Folder, Grid, Synthetic
from lightning_xai.evaluation.pairing import load_pair
from tests.auditing.stamped import SIZE, stamp_model, write_images, write_table


def logits_of(model, folder, ids):
    pixels = np.stack([np.asarray(Image.open(folder / image)) for image in ids])
    with torch.no_grad():
        return model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)


def test_a_model_of_many_outputs_is_judged_on_the_few_classes_of_a_folder(tmp_path):
    write_images(tmp_path, {"ant": 3, "n7": 35, "n9": 35})
    model = stamp_model(["ant", *(f"n{at}" for at in range(1, 30))])
    found, images = predict(*load_pair(model, tmp_path))
    probabilities = logits_of(model, tmp_path, found.ids).double().softmax(1)
    outputs = np.array([model.class_index(image.split("/")[0]) for image in found.ids])
    own, top = probabilities[range(73), outputs], probabilities.argmax(1).numpy()
    assert np.array_equal(found.top, probabilities.topk(5).indices)
    assert np.allclose(found.label_probabilities, own, atol=1e-5)
    assert np.allclose(found.margins, own.logit(), atol=1e-3)
    assert np.array_equal(found.correct, top == outputs)
    assert 0 < found.correct.sum() < 73
    assert np.array_equal(images.members, outputs[:, None] == [0, 7, 9])
    assert np.array_equal(images.predicted, top[:, None] == [0, 7, 9])
    assert (found.predicted_labels == -1).any()


class TwoOutputsEach(Folder):
    def pair_with(self, model):
        return [(0, 3), (1, 2)]


def test_a_class_of_several_outputs_has_their_summed_probability(tmp_path):
    write_images(tmp_path, {"ant": 3, "bee": 12})
    model = stamp_model("abcd")
    found, images = predict(*load_pair(model, TwoOutputsEach(root=str(tmp_path))))
    logits = logits_of(model, tmp_path, found.ids)
    ants = logits.softmax(1)[:, [0, 3]].sum(1)
    assert np.allclose(found.label_probabilities, [*ants[:3], *1 - ants[3:]], atol=1e-5)
    for label in (0, 1):
        assert np.array_equal(images.predicted[:, label], images.decisions.says(logits, label))
    assert np.array_equal(found.correct, (images.members & images.predicted).any(1))


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_rows_of_labels_become_classes(task, tmp_path):
    labels, model = write_table(tmp_path, task), stamp_model(task=task)
    found, images = predict(*load_pair(model, tmp_path))
    assert found.ids[1] == "images/01.png"
    logits = logits_of(model, tmp_path, found.ids)
    assert np.allclose(found.logits, logits[:, [2, 0]], atol=1e-5)
    for label in range(len(images.class_names)):
        assert np.array_equal(images.predicted[:, label], images.decisions.says(logits, label))
    if task == "regression":
        assert images.class_names == ["high cow", "low cow", "high ant", "low ant"]
        assert np.array_equal(images.members[:, 3], labels[:, 1] < np.median(labels[:, 1]))
        assert images.members.sum(0).tolist() == [4] * 4
    else:
        assert np.array_equal(images.members, labels)
    assert np.array_equal(images.groups[::2], images.groups[1::2])
    assert len(set(images.groups)) == 4


def test_a_target_that_is_mostly_at_its_least_still_has_two_classes():
    data = list(zip(torch.rand(5, 3, SIZE, SIZE), [0.0, 0.0, 0.0, 0.5, 3.0], strict=True))
    images = predict(*load_pair(stamp_model(["size"], task="regression"), data))[1]
    assert images.members[:, 0].tolist() == [False, False, False, True, True]


def test_shapes_are_upright_and_copies_share_a_group(tmp_path):
    write_images(tmp_path, {"bee": 1, "cow": 1}, shape=(300, 500))
    shutil.copy(tmp_path / "bee/00.png", tmp_path / "bee/01.png")
    turned = Image.Exif()
    turned[274] = 6
    Image.new("RGB", (500, 300), "red").save(tmp_path / "cow/01.jpg", exif=turned)
    found = predict(*load_pair(stamp_model(), tmp_path))[0]
    assert found.shapes.tolist() == [[300, 500]] * 3 + [[500, 300]]
    assert found.groups[0] == found.groups[1]
    assert len(set(found.groups)) == 3


def test_an_image_whose_outputs_are_not_numbers_is_left_out():
    model, images = stamp_model(), torch.rand(3, 3, SIZE, SIZE)
    model.network.register_forward_hook(lambda _, x, y: y / x[0].amax((1, 2, 3))[:, None])
    images[1] = 0
    found = predict(*load_pair(model, [(image, 0) for image in images]))[0]
    assert (found.ids, list(found.unreadable)) == (["000000", "000002"], ["000001"])


def test_images_of_several_objects_are_refused():
    data = Grid(Synthetic(test_size=16, image_size=SIZE // 2))
    with pytest.raises(lx.InputError, match="several objects"):
        predict(stamp_model(data.class_names), data)


def test_classes_that_attract_or_fail_come_first_and_small_ones_last():
    labels = np.repeat(np.arange(50), [5] + [40] * 49)
    said = labels.copy()
    said[5::40] = (labels[5::40] + 1) % 50  # Each class has one mistake.
    said[:5] = 49
    said[6::80] = 30
    said[np.flatnonzero(labels == 12)[2:12]] = np.arange(13, 23)
    members, predicted = (one[:, None] == np.arange(50) for one in (labels, said))
    assert {*np.argsort(-suspicion(members, predicted))[:3]} == {0, 12, 30}
    order = ranked_classes(type("", (), {"members": members, "predicted": predicted}), {})
    assert order[:2] == [30, 12]
    assert order[-1] == 0


@pytest.mark.parametrize(
    ("given", "message"),
    [("beee", "Did you mean 'bee'"), ([], "one or more names"), ([0], "as texts"), (0, "as texts")],
)
def test_a_class_that_cannot_be_found_is_refused(given, message):
    with pytest.raises(lx.InputError, match=message):
        find_classes(given, ["ant", "bee"], False)
