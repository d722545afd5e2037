"""Audits of models that are built by hand, so that what they rely on is known."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import lightning_xai as lx
from lightning_xai.auditing.findings import ClassAudit, Effect, Finding
from lightning_xai.auditing.predictions import predict
from lightning_xai.auditing.shortcuts.cells import Cells, LayerCells, PixelCells
from lightning_xai.auditing.shortcuts.cues import CUES
from lightning_xai.auditing.shortcuts.interventions import Picked
from lightning_xai.auditing.shortcuts.sampling import ImageSet, draw_halves
from lightning_xai.auditing.shortcuts.study import audit_class
from lightning_xai.auditing.verdict import judge
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data.datasets.planted.marks import with_jpeg
from lightning_xai.evaluation.pairing import load_pair
from tests.auditing.stamped import NAMES, SIDE, SIZE, STAMP, StampFinder, stamp_model, write_images

PLAIN = {"mean": [0.0] * 3, "std": [1.0] * 3, "image_size": SIZE}


def audited(model, data, labels=(0,)):
    model, data = load_pair(model, data)
    images = predict(model, data)[1]
    with lx.ModelRunner(model), frozen_eval(model) as ready:
        return judge([audit_class(ready, images, label) for label in labels])


def photo(rng):
    """A picture with detail at every scale, which runs from black to white."""
    layers = (
        rng.normal(size=(side, side, 1)) + 0.3 * rng.normal(size=(side, side, 3))
        for side in (4, 12, 24)
    )
    total = sum(
        cv2.resize(one, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC) / (1 + at)
        for at, one in enumerate(layers)
    )
    return (128 + 70 * (total - total.mean((0, 1)))).clip(0, 255)


def items(change, count=40, classes=3):
    """Pictures of which the first class's are changed. A change may also return a mask."""
    rng, found = np.random.default_rng(0), []
    for number in range(classes * count):
        made = change(photo(rng), number % classes == 0, rng)
        pixels, *mask = made if isinstance(made, tuple) else (made,)
        found.append((pixels.clip(0, 255).astype(np.uint8), number % classes, *mask))
    return found


class Detector(nn.Module):
    """The first output is the largest, or the mean, of a map. The other outputs are fixed."""

    def __init__(self, evidence, pool=torch.amax):
        super().__init__()
        self.evidence, self.pool = evidence, pool
        self.cells, self.act = nn.AvgPool2d(4), nn.ReLU()

    def forward(self, images):
        first = self.pool(self.act(self.cells(self.evidence(images))), (1, 2, 3))
        return torch.stack([4 * first - 2, 0 * first, 0 * first - 1], 1)


def detector(*arguments):
    return lx.load_classifier(Detector(*arguments).eval(), class_names=list(NAMES), **PLAIN)


@pytest.fixture(scope="module")
def stamped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stamped")
    return folder, write_images(folder, dict.fromkeys(NAMES, 30), (SIZE, 2 * SIZE))


def assert_on_the_stamps(finding, boxes):
    assert finding.regions.keys() == boxes.keys()
    found = np.array([finding.regions[image] for image in boxes]) * ([2 * SIZE, SIZE] * 2)
    assert np.abs(found - list(boxes.values())).max() <= 4


def test_a_stamp_that_decides_is_flagged_where_it_is_and_nothing_else_is(stamped):
    verdict = audited(stamp_model(), stamped[0], range(3))
    (finding,) = (one for one in verdict.findings if one.flagged)
    assert (verdict.verdict, finding.class_name, finding.kind) == ("flagged", "ant", "mark")
    assert (finding.transplant.switched, finding.transplant.control_switched) == (1, 0)
    assert finding.removal.switched == 1
    assert finding.removal.control_switched == 0
    assert finding.frequency == {"ant": (30, 30), "bee": (0, 30), "cow": (0, 30)}
    assert "turns 100% of them into “ant”; a control patch turns 0%" in finding.summary
    assert_on_the_stamps(finding, stamped[1])


def test_a_model_that_hides_its_layers_is_audited_too(stamped):
    with pytest.warns((DeprecationWarning, FutureWarning), match="torch.jit"):
        traced = torch.jit.trace(StampFinder(3, 20.0).eval(), torch.rand(2, 3, SIZE, SIZE))
    model = lx.load_classifier(traced, class_names=list(NAMES), **PLAIN)
    verdict = audited(model, stamped[0])
    assert verdict.verdict == "flagged"
    assert_on_the_stamps(verdict.findings[0], stamped[1])


def test_a_stamp_that_the_model_ignores_is_said_to_be_in_the_data():
    def corner(pixels, marked, rng):
        if marked:
            pixels[2 : 2 + SIDE, 2 : 2 + SIDE] = 255 * STAMP[..., None]
        return pixels

    verdict = audited(detector(lambda images: 0 * images[:, :1]), items(corner))
    (mark,) = (one for one in verdict.findings if one.kind == "mark")
    assert verdict.verdict == "nothing_flagged"
    assert not mark.confirmed
    assert mark.reason.startswith("It is in the data")
    assert "not shown to use" in mark.reason


def speckles(place):
    """A patch that is never the same twice, and a model that looks for its strong grain."""

    def change(pixels, marked, rng):
        top, left = place(rng)
        if marked:
            pixels[top : top + 10, left : left + 10] = rng.uniform(0, 255, (10, 10, 3))
        return pixels

    def grain(images):
        chroma = images[:, :1] - images[:, 1:2]
        return 5 * (chroma - chroma.roll(1, 3)).abs() - 0.5

    return change, detector(grain)


def test_a_concept_that_only_decides_is_left_to_a_person():
    change, model = speckles(lambda rng: rng.integers(0, SIZE - 10, 2))
    verdict = audited(model, items(change))
    top = verdict.findings[0]
    assert (verdict.verdict, top.kind, top.confirmed) == ("nothing_flagged", "concept", True)
    assert top.transplant.switched > 0.8
    assert "Judge its crops" in top.reason


def test_a_concept_that_keeps_a_corner_is_flagged():
    change, model = speckles(lambda rng: (1, SIZE - 11))
    flagged = [one for one in audited(model, items(change)).findings if one.flagged]
    assert any("keeps one place, at the top right" in one.reason for one in flagged)


@pytest.mark.parametrize("on_object", [False, True])
def test_masks_tell_a_concept_off_the_object_from_a_part_of_it(on_object):
    change, model = speckles(lambda rng: (rng.integers(0, SIZE - 10), rng.integers(0, 8)))
    mask = np.zeros((SIZE, SIZE), bool)
    mask[:, : SIZE // 2] = True
    verdict = audited(model, items(lambda *given: (change(*given), mask == on_object)))
    reasons = " ".join(one.reason for one in verdict.findings if one.flagged)
    assert ("off the object in" in reasons) != on_object
    assert (verdict.verdict == "flagged") != on_object


def test_what_recurs_is_no_mark_if_it_is_the_object():
    def change(pixels, marked, rng):
        mask, (top, left) = np.zeros((SIZE, SIZE), bool), rng.integers(2, SIZE - SIDE - 2, 2)
        mask[top : top + SIDE, left : left + SIDE] = True
        if marked:
            pixels[mask] = 255 * STAMP.reshape(-1, 1)
        return pixels, mask

    verdict = audited(stamp_model(), items(change))
    assert verdict.verdict == "nothing_flagged"
    assert verdict.findings[0].confirmed


def test_without_masks_what_fills_the_middle_is_the_object():
    def change(pixels, marked, rng):
        top, left = rng.integers(4, 9, 2)
        if marked:
            pixels[top : top + 3 * SIDE, left : left + 3 * SIDE] = (
                255 * np.tile(STAMP, (3, 3))[..., None]
            )
        return pixels

    verdict = audited(stamp_model(), items(change))
    assert verdict.findings[0].confirmed
    assert not any(one.signs and one.title.startswith("A recurring") for one in verdict.findings)


def test_a_ring_is_not_credited_with_what_it_encircles():
    def change(pixels, marked, rng):
        pixels, centre = pixels.mean(2, keepdims=True).repeat(3, 2), rng.integers(19, 30, 2)
        if marked:
            radius = np.hypot(*(np.indices((SIZE, SIZE)) - centre[:, None, None]))
            pixels[..., 0] += rng.uniform(60, 120) * np.exp(-((radius / 3.5) ** 2))
            pixels[abs(np.hypot(*np.indices((SIZE, SIZE)) - 24) - 18) < 1] = 255
        return pixels

    verdict = audited(detector(lambda images: 8 * (images[:, :1] - images[:, 1:2])), items(change))
    (ring,) = (one for one in verdict.findings if one.title.startswith("A recurring"))
    assert (ring.flagged, ring.transplant.switched) == (False, 0)


def test_a_background_is_flagged_by_exchanging_it():
    def change(pixels, marked, rng):
        mask = np.zeros((SIZE, SIZE), bool)
        mask[8:40, 8:40] = True
        pixels[~mask, 1] += 90 * marked
        return pixels, mask

    def green(images):
        return 6 * (images[:, 1:2] - images[:, :1]) - 0.3

    top = audited(detector(green, torch.mean), items(change)).findings[0]
    assert (top.kind, top.flagged) == ("background", True)
    assert top.transplant.switched > 0.9
    assert top.transplant.control_switched == 0


CHANGES = {
    "tint": lambda pixels, rng: 0.8 * pixels + 0.2 * np.array([255, 128, 0]),
    "saturation": lambda pixels, rng: pixels.mean(2, keepdims=True).repeat(3, 2),
    "brightness": lambda pixels, rng: 0.6 * pixels,
    "sharpness": lambda pixels, rng: cv2.GaussianBlur(pixels, (0, 0), 1.5),
    "noise": lambda pixels, rng: pixels + rng.normal(0, 15, pixels.shape),
    "compression": lambda pixels, rng: with_jpeg(pixels.astype(np.uint8), 9),
}


def with_cue(kind):
    return items(lambda pixels, marked, rng: CHANGES[kind](pixels, rng) if marked else pixels)


@pytest.mark.parametrize("cue", CUES, ids=lambda cue: cue.kind)
def test_giving_a_cue_does_what_made_the_donors(cue):
    model, data = load_pair(stamp_model(), with_cue(cue.kind))
    images = predict(model, data)[1]
    hosts, donors = (
        Picked.all(ImageSet(images, np.flatnonzero(images.members[:, label])[:12], None))
        for label in (1, 0)
    )
    given, rng = cue.give(hosts, donors).permute(0, 2, 3, 1).numpy() * 255, np.random.default_rng(0)
    before = hosts.images.permute(0, 2, 3, 1).numpy() * 255
    expected = np.stack([CHANGES[cue.kind](pixels.round(), rng).clip(0, 255) for pixels in before])
    if cue.kind == "noise":
        assert (given - before).std() == pytest.approx((expected - before).std(), rel=0.3)
    else:
        assert np.abs(given - expected).mean() < 0.5 * np.abs(before - expected).mean()


@pytest.mark.parametrize("relies", [False, True])
def test_a_tint_is_flagged_only_if_the_model_uses_it(relies):
    def orange(images):
        return (5 * (images[:, :1] - images[:, 2:])).mean(
            (2, 3), keepdim=True
        ) * relies + 0 * images

    findings = audited(detector(orange), with_cue("tint")).findings
    (tint,) = (one for one in findings if one.kind == "tint")
    assert tint.title == "Images that are more orange"
    assert tint.flagged == relies == findings[0].flagged
    assert tint.frequency["ant"][0] == tint.frequency["ant"][1]


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_stamp_is_found_for_a_label_and_for_a_value(task):
    def change(pixels, marked, rng):
        top, left = rng.integers(2, SIZE - SIDE - 2, 2)
        if marked:
            pixels[top : top + SIDE, left : left + SIDE] = 255 * STAMP[..., None]
        return pixels

    high = 1.0 if task == "multilabel" else 4.5
    rows = [(pixels, [high * (label == 0), 0.0, 1.0]) for pixels, label in items(change, 30, 2)]
    top = audited(stamp_model(task=task), rows).findings[0]
    assert (top.kind, top.flagged) == ("mark", True)
    assert top.class_name == ("ant" if task == "multilabel" else "high ant")


def test_too_few_images_and_one_class_give_no_verdict(tmp_path):
    write_images(tmp_path / "few", {"ant": 19, "bee": 30})
    verdict = audited(stamp_model(), tmp_path / "few")
    assert (verdict.verdict, verdict.findings) == ("too_few_images", [])
    assert "labelled or predicted as it, and there are 19" in verdict.not_tested[0]
    write_images(tmp_path / "one", {"ant": 30})
    paths = sorted((tmp_path / "one").rglob("*.png"))
    verdict = audited(stamp_model(), [(np.array(Image.open(path)), 0) for path in paths])
    assert verdict.verdict == "too_few_images"
    assert "only removed" in verdict.not_tested[0]
    assert verdict.findings[0].removal.switched > 0.5
    assert verdict.findings[0].transplant is None


def test_no_picture_both_discovers_and_tests(tmp_path):
    write_images(tmp_path, dict.fromkeys(NAMES, 12))
    for path in sorted(tmp_path.rglob("*.png")):
        Image.open(path).save(path.with_name(f"copy-{path.name}"))
    model, data = load_pair(stamp_model(), tmp_path)
    images = predict(model, data)[1]
    sets = [one.rows for half in draw_halves(images, 0, None, seed=0) for one in half]
    pictures = [images.ids[row].replace("copy-", "") for rows in sets for row in rows]
    assert len(pictures) == len(set(pictures)) == 36
    assert [sorted({images.ids[row][:3] for row in rows}) for rows in sets] == [
        ["ant"], ["bee", "cow"], ["ant"], ["bee", "cow"]
    ]  # fmt: skip


def test_patients_with_images_of_every_class_are_shared_out():
    images = predict(*load_pair(stamp_model(), items(lambda pixels, *_: pixels, 60)))[1]
    images = replace(images, groups=np.arange(180) // 3, predicted=images.members)
    patients = [
        set(images.groups[one.rows]) for half in draw_halves(images, 0, None, 0) for one in half
    ]
    assert list(map(len, patients)) == [15] * 4
    assert len(set.union(*patients)) == 60


@pytest.mark.parametrize(
    ("name", "layer", "offset"), [("resnet18", "layer3", -7.5), ("test_vit", "blocks.3", 0)]
)
def test_cells_come_from_a_middle_layer_and_lie_where_they_look(name, layer, offset):
    torch.manual_seed(0)
    model = lx.Classifier(timm.create_model(name).eval(), image_size=(160, 160))
    with lx.ModelRunner(model), frozen_eval(model) as ready:
        cells = Cells.of(ready, 160)
        assert isinstance(cells, LayerCells)
        assert cells.layer.name == layer
        assert cells.offset == pytest.approx((offset, offset), abs=3.5)


@pytest.mark.parametrize("kind", [LayerCells, PixelCells])
def test_relevance_peaks_on_the_evidence(kind):
    model, images = detector(lambda images: images[:, :1]), torch.zeros(1, 3, SIZE, SIZE)
    images[..., 12:16, 32:36] = 1
    with lx.ModelRunner(model), frozen_eval(model) as ready:
        features, relevance = kind(ready, SIZE).relevance(images, lambda z: z[:, 0], torch.zeros(1))
    row, column = (
        np.array(divmod(int(relevance.argmax()), relevance.shape[2])) + 0.5
    ) / relevance.shape[2]
    assert (row * SIZE, column * SIZE) == pytest.approx((14, 34), abs=3)
    assert relevance.shape[1:] == features.shape[2:]


def candidate(p, switched=0.5, signs=("It recurs.",), kind="mark"):
    effect = Effect(40, 1.0, 0.0, (0.5, 1.5), switched, 0.05, p)
    return Finding("ant", kind, "A mark", list(signs), effect)


def judged(*findings):
    return judge([ClassAudit("ant", 48, 48, True, list(findings), ["marks"])])


def test_all_tests_are_corrected_together():
    assert judged(candidate(0.01)).verdict == "flagged"
    verdict = judged(candidate(0.01), *(candidate(0.5) for _ in range(5)))
    assert verdict.verdict == "nothing_flagged"
    assert verdict.findings[0].p == pytest.approx(0.06)
    assert "does not rule out" in verdict.headline
    assert verdict.tested
    assert verdict.not_tested


def test_a_flag_needs_an_effect_that_matters_and_a_sign_and_the_strongest_is_first():
    weak, natural = candidate(1e-9, 0.1), candidate(1e-9, 1.0, signs=())
    verdict = judged(weak, candidate(1e-9, 0.15), natural, candidate(1e-9, 0.9))
    found = [(one.transplant.switched, one.flagged, one.confirmed) for one in verdict.findings]
    assert found == [(0.9, True, True), (0.15, True, True), (1, False, True), (0.1, False, True)]


def test_one_or_two_switched_images_flag_nothing():
    few = Finding(
        "ant", "mark", "A mark", ["It recurs."], Effect(10, 1, 0, (0.5, 1.5), 0.2, 0, 1e-9)
    )
    assert judged(few).verdict == "nothing_flagged"


def test_findings_come_back_from_json_as_they_were(stamped):
    audit = ClassAudit("ant", findings=audited(stamp_model(), stamped[0]).findings)
    assert ClassAudit.from_stored(json.loads(json.dumps(audit.stored()))) == audit
