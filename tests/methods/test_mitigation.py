"""Fine-tuning against an audit, and going on from a trained model."""

import json
import shutil
from typing import get_args

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from lightning_xai import load_classifier
from lightning_xai.auditing.findings import Kind
from lightning_xai.core import InputError
from lightning_xai.methods import Classification, Mitigation
from lightning_xai.methods.cut_outs import cut_outs
from tests.methods import tiny


def write_audit(folder, kind="mark", red=255, size=32, channels=3):
    """Write what mitigation reads: a finding that is a red square at the top right, if anything."""
    finding = {"kind": kind, "class": "a", "flagged": True}
    finding["regions"] = {"a.jpg": [0.75, 0, 1, 0.25]}
    findings = [finding, finding | {"kind": "concept", "flagged": False}]
    (folder / "patches" / "1").mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (size // 4,) * 2, (red, 0, 0)).save(folder / "patches" / "1" / "00.png")
    data = {"image_size": size, "channels": channels}
    (folder / "audit.json").write_text(json.dumps({"data": data, "findings": findings}))
    return folder


@pytest.fixture
def trained(tmp_path):
    """The checkpoint of a trained model whose classes are a to h."""
    module = tiny.classification(class_names=list("abcdefgh"))
    tiny.fit(module).save_checkpoint(tmp_path / "first.ckpt")
    return tmp_path / "first.ckpt"


def test_patches_go_to_their_share_of_images_at_their_scale_and_place(tmp_path):
    images = torch.zeros(400, 3, 64, 64)
    changed = Mitigation(write_audit(tmp_path, size=128), 0.6)(images, seeds=range(400))
    assert not images.any()
    assert not changed[:, 1:].any()
    areas = changed[:, 0].sum((1, 2))
    assert (areas > 0).float().mean() == pytest.approx(0.6, abs=0.075)
    assert 13**2 <= areas[areas > 0].min() < 15**2
    assert 2 * 16**2 < areas.max() <= 3 * 19**2
    cover = changed[:, 0].mean(0)
    assert cover[8, 56] > 5 * cover[56, 8] > 0


@pytest.mark.parametrize("opacity", [1.0, 0.6])
def test_a_mark_is_cut_out_of_its_crops_with_its_opacity(tmp_path, opacity):
    write_audit(tmp_path, size=64)
    for number, level in enumerate(np.linspace(0, 1, 16)):
        crop = np.full((24, 24, 3), level)
        crop[6:18, 6:18] = (1 - opacity) * level + opacity * np.array([1, 0, 0])
        Image.fromarray(np.uint8(np.rint(255 * crop))).save(tmp_path / f"patches/1/{number:02}.png")
    blue = torch.tensor([0.0, 0.0, 1.0]).view(1, 3, 1, 1).expand(100, 3, 64, 64)
    changed = Mitigation(tmp_path, 1)(blue, seeds=range(100))
    # Only a crop's surroundings have green in them.
    clean = changed[changed[:, 1].amax((1, 2)) < 0.02]
    assert 50 < len(clean) < 85
    marked = clean.movedim(1, -1)[clean[:, 0] > 0.02]
    assert marked.median(0).values.tolist() == pytest.approx([opacity, 0, 1 - opacity], abs=0.02)


def test_a_mark_whose_shape_varies_is_cut_out_by_its_colour():
    rng, orange = np.random.default_rng(0), np.array([1, 0.5, 0], np.float32)
    strokes = rng.random((16, 12, 40, 1)) < 0.2
    behind = np.linspace(0, 1, 16, dtype=np.float32).reshape(-1, 1, 1, 1)
    layers = cut_outs(list(np.where(strokes, orange, behind)))[-1]
    np.testing.assert_allclose(layers, strokes * np.append(orange, 1), atol=1e-6)
    assert cut_outs(list(behind + np.zeros((12, 40, 3), np.float32))) == []


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("kind", "measure"),
    [
        ("tint", lambda x: (x[:, 0] - x[:, -1]).mean((1, 2)) + x.mean((1, 2, 3))),
        ("brightness", lambda x: x.mean((1, 2, 3))),
        ("sharpness", lambda x: x.diff().abs().amax((1, 2, 3))),
        ("noise", lambda x: x.diff(dim=2).abs().mean((1, 2, 3))),
        ("compression", lambda x: x[..., 8:11].amax((1, 2, 3))),
    ],
)
def test_a_cue_with_no_place_varies_over_equal_images(tmp_path, kind, measure, channels):
    images = torch.full((32, channels, 64, 64), 0.3)
    images[..., 12:] = 0.7
    mitigation = Mitigation(write_audit(tmp_path, kind, channels=channels), 1)
    changed = mitigation(images, seeds=range(32))
    assert measure(changed).std() > 0.01
    assert 0 <= changed.min() <= changed.max() <= 1
    assert torch.equal(mitigation(images[:2], seeds=[5, 3]), changed[[5, 3]])


@pytest.mark.parametrize("kind", get_args(Kind))
def test_every_kind_of_finding_changes_images(tmp_path, kind):
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    changed = Mitigation(write_audit(tmp_path, kind), 1)(images, seeds=range(8))
    assert (changed - images).abs().max() > 0.1


def test_backgrounds_are_exchanged_without_their_objects(tmp_path):
    levels = torch.linspace(0.1, 0.8, 16)
    images = levels.view(-1, 1, 1, 1).repeat(1, 3, 32, 32)
    masks = torch.zeros(16, 32, 32, dtype=torch.bool)
    masks[::2, :8, :8] = masks[1::2, -8:, -8:] = True
    images[:, 0][masks] = 1
    changed = Mitigation(write_audit(tmp_path, "background"), 1)(images, masks, range(16))
    assert torch.equal(changed[:, 0] > 0.9, masks)
    behind = changed[:, 0, 16, 16]
    assert torch.isin(behind, levels).all()
    assert (behind != levels).sum() > 10


def test_fitting_shows_the_patches_in_every_class_and_testing_does_not(tmp_path, capsys):
    module, seen = tiny.classification(mitigate=write_audit(tmp_path), mitigate_share=1), {}

    def record(_, inputs):
        is_red = (inputs[0] == torch.tensor([1, 0, 0]).view(3, 1, 1)).all(1).sum((1, 2)) >= 36
        seen.setdefault(module.trainer.state.stage.value, set()).update(is_red.tolist())

    module.model.register_forward_pre_hook(record)
    trainer = tiny.fit(module)
    trainer.test(module, trainer.datamodule, verbose=False)
    assert seen == {"sanity_check": {True}, "train": {True}, "validate": {True}, "test": {False}}
    assert "has flagged: mark for “a”.\n" in capsys.readouterr().out


def test_a_checkpoint_loads_alone_and_trains_on_only_with_the_same_audit(tmp_path, trained):
    audit = write_audit(tmp_path / "audit")
    module = tiny.classification(start_from=trained, mitigate=audit)
    tiny.fit(module).save_checkpoint(tmp_path / "second.ckpt")
    trained.unlink()
    shutil.rmtree(audit)
    loaded, images = (
        Classification.load_from_checkpoint(tmp_path / "second.ckpt"),
        torch.rand(2, 3, 32, 32),
    )
    assert torch.equal(loaded(images), module.eval()(images))
    with pytest.raises(InputError, match=r"no audit\.json"):
        tiny.fit(loaded)
    write_audit(audit, red=200)
    with pytest.raises(InputError, match="has changed since"):
        tiny.fit(loaded)


def test_start_from_keeps_a_runs_outputs_by_name_and_its_history(trained):
    first, images = load_classifier(trained), torch.rand(2, 3, 32, 32)
    module = Classification(
        start_from=trained, num_classes=2, class_names=["g", "b"], image_size=32
    )
    torch.testing.assert_close(module.eval()(images), first(images)[:, [6, 1]])
    assert np.array_equal(module.model.history[0].hashes, first.history[0].hashes)


def test_start_from_takes_a_file_of_weights_with_its_normalisation(tmp_path):
    network, images = (
        timm.create_model("test_resnet", num_classes=8).eval(),
        torch.rand(2, 3, 32, 32),
    )
    torch.save(network.state_dict(), tmp_path / "w.pt")
    options = {"mean": [0.25] * 3, "std": [0.5] * 3}
    module = tiny.classification(start_from=tmp_path / "w.pt", start_options=options)
    torch.testing.assert_close(module.eval()(images), network((images - 0.25) / 0.5))


def test_what_does_not_fit_is_refused(tmp_path, trained):
    audit = write_audit(tmp_path / "audit")
    for options, message in [
        ({"start_from": trained, "image_size": 64}, r"--data\.image_size 32"),
        ({"start_from": trained, "architecture": "test_vit"}, "Leave architecture out"),
        ({"start_from": trained, "num_classes": 3}, "do not fit"),
        ({"start_from": trained, "class_names": list("abcdefgz")}, "'z'"),
        ({"start_from": trained, "task": "regression"}, "is a multiclass model"),
        ({"start_from": "torchvision:resnet18"}, "your own loop"),
        ({"start_options": {"mean": [0]}}, "without start_from"),
        ({"mitigate_share": 0.5}, "without mitigate"),
        ({"mitigate": audit, "mitigate_share": 0}, "mitigate_share is 0"),
        ({"mitigate": audit, "channels": 1}, "3 channels"),
    ]:
        with pytest.raises(InputError, match=message):
            Classification(**tiny.DATA | {"architecture": "test_resnet"} | options)
    with pytest.raises(InputError, match="needs an audit's folder"):
        Mitigation(object())
    with pytest.raises(InputError, match="normalise afterwards"):
        Mitigation(audit)(torch.full((1, 3, 8, 8), -1.0))
    shutil.rmtree(audit / "patches")
    stored = (audit / "audit.json").read_text()
    for text, message in [
        (stored, "no crops of finding 1"),
        (stored.replace("true", "false"), "flagged nothing"),
        (stored.replace('"mark"', '"smell"'), "of the kind 'smell'"),
        (stored[:-5], "is damaged"),
        ("[]", "is damaged"),
    ]:
        (audit / "audit.json").write_text(text)
        with pytest.raises(InputError, match=message):
            Mitigation(audit)
