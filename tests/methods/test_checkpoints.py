import errno
import os
import sys

import pytest
import torch
from torch import nn

from lightning_xai import load_classifier
from lightning_xai.core import CheckpointError, InputError
from lightning_xai.explainers import InputXGradient
from lightning_xai.methods import AHA, EA, IA, Learned, Method
from lightning_xai.methods.checkpoints import AtomicCheckpointIO
from lightning_xai.methods.importance import ComponentNet, ContextNet, ImportanceNet
from tests.methods.tiny import classification, ea, fit, ia, pa

NAMES = list("abcdefgh")


def saved(module, path):
    fit(module, limit_train_batches=1, limit_val_batches=0).save_checkpoint(path)
    return module.eval()


def edited(path, change):
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint["lightning_xai"], checkpoint["state_dict"])
    torch.save(checkpoint, path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize("make", [ia, ea, pa, classification])
def test_a_checkpoint_loads_by_itself_with_its_names_and_logits(make, path):
    module = saved(make(class_names=NAMES, optimizer="muon", schedule="cosine"), path)
    images = torch.rand(2, 3, 32, 32)
    random_state = torch.get_rng_state()
    assert type(Method.load_from_checkpoint(path)) is type(module)
    model = load_classifier(path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.allclose(model(images), module(images), atol=1e-6)
    assert (model.class_names, model.image_size) == (tuple(NAMES), (32, 32))
    assert torch.load(path, weights_only=True)["lightning_xai"]["format_version"] == 1
    assert InputXGradient()(model, images).values.abs().sum() > 0


@pytest.mark.parametrize("make", [ea, pa])
def test_stage_two_loads_without_the_ia_file(make, tmp_path, path):
    first = saved(ia(), tmp_path / "ia.ckpt")
    saved(make(tmp_path / "ia.ckpt"), path)
    (tmp_path / "ia.ckpt").unlink()
    images = torch.rand(2, 3, 32, 32)
    importance = Method.load_from_checkpoint(path).decompose(images)[0]
    assert torch.allclose(importance, first.decompose(images)[0], atol=1e-4)


def test_a_pretrained_network_is_not_downloaded_again(path):
    saved(classification(), path)
    edited(path, lambda header, _: header["settings"].update(pretrained=True))
    assert Method.load_from_checkpoint(path).hparams["pretrained"] is False


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header, _: header.update(format_version=2), "Upgrade"),
        (lambda header, _: header.pop("settings"), "not a lightning_xai checkpoint"),
        (lambda header, _: header["settings"].update(colour=1), "do not describe"),
        (lambda header, _: header["settings"].update(embedding_size=9), "do not fit"),
        (lambda _, weights: weights.popitem(), "absent there"),
    ],
)
def test_a_checkpoint_that_cannot_load_whole_is_refused(change, cause, path):
    saved(ia(), path)
    edited(path, change)
    with pytest.raises(CheckpointError, match=cause):
        IA.load_from_checkpoint(path)


def test_a_checkpoint_of_another_method_is_refused(path):
    saved(ia(), path)
    with pytest.raises(CheckpointError, match="of IA, and one of EA"):
        EA.load_from_checkpoint(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda header, _: header.update(method="planted.Net"),
        lambda header, _: header["settings"].update(context_net="planted.Net"),
        lambda header, _: header["settings"]["importance"].update(component_net="planted.Net"),
        lambda header, _: header["settings"]["importance"].update(importance_net="planted.Net"),
    ],
)
def test_loading_imports_nothing_that_a_checkpoint_names(change, path, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Net: pass")
    monkeypatch.syspath_prepend(tmp_path)
    saved(ea(), path)
    edited(path, change)
    with pytest.raises(CheckpointError, match="--imports planted"):
        load_classifier(path)
    assert "planted" not in sys.modules


def test_loading_runs_no_pickled_call(path, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"lightning_xai": Call()}, path)
    with pytest.raises(CheckpointError):
        AtomicCheckpointIO().load_checkpoint(path, weights_only=False)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_cannot_name_a_network_outside_timm(path, tmp_path):
    saved(classification(), path)
    edited(path, lambda header, _: header["settings"].update(architecture=f"local-dir:{tmp_path}"))
    with pytest.raises(InputError, match="timm"):
        load_classifier(path)


class Bright(ImportanceNet):
    def forward(self, inputs):
        return nn.functional.avg_pool2d(inputs.mean(1), self.patch_size).sigmoid()


class Flat(ComponentNet):
    def __init__(self, patch_size, embedding_size):
        super().__init__(patch_size, embedding_size)
        self.linear = nn.Linear(3 * patch_size**2, embedding_size)

    def forward(self, patches):
        return self.linear(patches.flatten(1))


class Dense(ContextNet):
    def __init__(self, embedding_size, grid, num_classes):
        super().__init__(embedding_size, grid, num_classes)
        self.linear = nn.Linear(embedding_size * grid**2, num_classes)

    def forward(self, weighted):
        return self.linear(weighted.flatten(1))


def test_networks_of_ones_own_train_and_load(path):
    first = ia(importance_net=f"{__name__}.Bright", component_net=f"{__name__}.Flat")
    module = saved(ea(first, context_net=f"{__name__}.Dense"), path)
    loaded, images = EA.load_from_checkpoint(path), torch.rand(2, 3, 32, 32)
    assert {Bright, Flat, Dense} <= {type(part) for part in loaded.modules()}
    assert torch.equal(loaded(images), module(images))


def test_a_full_disk_leaves_the_previous_checkpoint_whole(path, monkeypatch):
    AtomicCheckpointIO().save_checkpoint({"epoch": 1}, path)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        AtomicCheckpointIO().save_checkpoint({"epoch": 2}, path)
    assert torch.load(path) == {"epoch": 1}
    assert list(path.parent.iterdir()) == [path]


def test_learned_gives_the_methods_own_maps_for_any_target_and_size(path):
    module = saved(ia(), path)
    images = torch.rand(3, 3, 32, 32)
    with torch.inference_mode():
        explainer, model = Learned(path), classification().model
        attribution = explainer(model, images, [[0, 1]] * 3)
    assert torch.allclose(attribution.values, module.decompose(images)[0][:, None], atol=1e-5)
    assert (explainer.class_specific, attribution.signed) == (False, False)
    assert explainer(model, torch.rand(1, 3, 40, 64)).values.shape == (1, 1, 4, 4)


def test_learned_refuses_a_run_that_makes_no_maps(path):
    saved(classification(), path)
    with pytest.raises(CheckpointError, match="no maps of its own"):
        Learned(path)


def test_a_checkpoint_that_explains_itself_is_refused_at_once(path, tmp_path):
    saved(classification(), path)
    saved(AHA(path, width=8), tmp_path / "aha.ckpt")
    (tmp_path / "aha.ckpt").replace(path)
    with pytest.raises(CheckpointError, match="leads back"):
        load_classifier(path)


def laughs():
    value = ["x"]
    for _ in range(12):
        value = [value] * 9
    return value


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (classification, {"num_classes": 10**10, "class_names": None}, "far larger"),
        (classification, {"architecture_options": {"layers": [10**5, 1, 1, 1]}}, "far larger"),
        (
            classification,
            {"architecture": "test_vit", "architecture_options": {"depth": 10**5}},
            "far larger",
        ),
        (ia, {"embedding_size": 10**9}, "far larger"),
        (ea, {"context_widths": [8, 10**6, 10**6]}, "far larger"),
        (classification, {"image_size": 10**5}, "up to 4096"),
        (classification, {"architecture_options": {"layers": laughs()}}, "expand to more"),
        (ia, {"importance_widths": [4, -4, 4], "patch_size": 0.5}, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_size_that_the_weights_do_not_bear_out_is_never_built(make, settings, cause, path):
    module = make()
    checkpoint = {"state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    checkpoint["lightning_xai"]["settings"] |= settings
    checkpoint["state_dict"]["view"] = torch.zeros(1).expand(10**12)
    torch.save(checkpoint, path)
    with pytest.raises(InputError, match=cause):
        load_classifier(path)
