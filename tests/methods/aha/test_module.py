import copy
import json

import pytest
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_xai.core import CheckpointError, Classifier, InputError, UnsupportedModelError
from lightning_xai.core.runner import ModelRunner
from lightning_xai.explainers import FusedCAM, GradCAM, LibraFullGrad
from lightning_xai.methods import Learned
from lightning_xai.metrics import deletion, insertion
from tests.methods.aha.known import colour_model, overlap, squares
from tests.methods.aha.small import aha, trainer
from tests.methods.tiny import changed, state
from tests.models.tiny_vits import tiny_vit

TWO_CLASSES = torch.tensor([[0, 1]])


def batches(count, size=4):
    return DataLoader(range(count), batch_size=None, collate_fn=lambda seed: squares(size, seed))


def saved(module, path):
    fitting = trainer()
    fitting.fit(module, batches(1))
    fitting.save_checkpoint(path)
    return path


@pytest.fixture
def backbone(tmp_path):
    """A folder with a headless ViT."""
    options = {"depth": 2, "patch_size": 8, "img_size": 32, "num_classes": 0}
    save_file(timm.create_model("test_vit", **options).state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_vit", "model_args": options}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_training_recovers_each_classs_true_pixels_from_the_loss_alone():
    options = {"evidence_stages": 0, "class_embedding": True, "target": "label", "noise": 0.0}
    module = aha(width=8, lr=0.01, points=2, references=("imagenet_mean",), **options)
    test, targets = squares(16, seed=1000), TWO_CLASSES.expand(16, 2)
    assert overlap(module.attribute(test.images, targets), test.masks) < 0.5
    trainer(gradient_clip_val=1.0).fit(module, batches(90, 8))
    assert overlap(module.attribute(test.images, targets), test.masks) > 0.8


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_the_untrained_map_is_grad_cam_for_each_class(kind):
    cnn = timm.create_model("test_resnet", num_classes=5, zero_init_last=False)
    model = Classifier(cnn) if kind == "cnn" else tiny_vit(img_size=64, patch_size=16).float()
    module, images = aha(model, image_size=64), torch.rand(1, 3, 64, 64)
    coarse = GradCAM()(module.model, images, TWO_CLASSES).values
    ours = module.attribute(images, TWO_CLASSES)
    assert not torch.allclose(ours[:, 0], ours[:, 1], atol=1)
    evidence = module.network.own.read(module.model, images, 1).evidence(torch.tensor([1]))[0]
    assert torch.allclose(
        ours[:, 1:], 11 * F.interpolate(evidence[:, :1], 64, mode="bilinear"), atol=0.2
    )
    shown = coarse[:, 1] > 0
    assert torch.equal(coarse[:, 1][shown].argsort(), evidence[:, 0][shown].argsort())


@pytest.mark.parametrize(("depth", "stages"), [(2, 4), (6, 4), (6, 1)])
def test_with_libras_evidence_the_untrained_map_has_libras_order(depth, stages, tmp_path):
    model = tiny_vit(img_size=16, patch_size=4, depth=depth).float()
    module = aha(model, image_size=16, evidence="libra", evidence_stages=stages)
    images, targets = torch.rand(2, 3, 16, 16), TWO_CLASSES.expand(2, 2)
    libra = LibraFullGrad()(module.model, images, targets).values
    compressed = (libra / libra.abs().mean((2, 3), keepdim=True)).asinh()
    deviation, mean = torch.std_mean(compressed, (2, 3), correction=0, keepdim=True)
    expected = 11 * F.interpolate((compressed - mean) / deviation, 16, mode="bilinear")
    with ModelRunner(module.model) as runner:
        maps = module.attribute(images, targets)
    assert torch.allclose(maps, expected, atol=0.2)
    assert runner.passes == 2
    loaded = Learned(saved(module, tmp_path / "aha.ckpt"), settings={"classifier": module.model})
    trained = module.attribute(images, targets)
    assert torch.allclose(loaded(module.model, images, targets).values, trained, atol=1e-4)


def test_with_fused_evidence_the_untrained_map_is_fused_cams_cube_root():
    model = Classifier(timm.create_model("test_resnet", num_classes=5, zero_init_last=False))
    module, images = aha(model, image_size=64, evidence="fused"), torch.rand(1, 3, 64, 64)
    fused = FusedCAM()(module.model, images, TWO_CLASSES).values
    root = fused.sign() * fused.abs() ** (1 / 3)
    deviation, mean = torch.std_mean(root, (2, 3), correction=0, keepdim=True)
    expected = 11 * F.interpolate((root - mean) / deviation, 64, mode="bilinear")
    with ModelRunner(module.model) as runner:
        assert torch.allclose(module.attribute(images, TWO_CLASSES), expected, atol=0.2)
    assert runner.passes == 1
    with pytest.raises(InputError, match="evidence_stages is 2, and Fused CAM reads the last 3"):
        aha(model, image_size=64, evidence="fused", evidence_stages=2)


def test_the_loss_is_the_papers_and_costs_two_passes_a_point_and_one_more():
    module, batch = aha(points=3, peak_weight=0.0), squares(2)
    with ModelRunner(module.model) as runner:
        loss = module.training_step(batch, 0)
    means = module.train_metrics.compute()
    assert torch.isclose(loss, means["deletion"] + 1 - means["insertion"])
    assert runner.passes == 2 * (1 + 2 * 3)
    torch.manual_seed(1)
    plain = module.training_step(batch, 0)
    module.hparams["peak_weight"] = 0.0025
    torch.manual_seed(1)
    assert module.training_step(batch, 0) > plain


@pytest.mark.parametrize("target", ["predicted", "label", "both"])
def test_every_weight_gets_its_gradient_once_as_ddp_needs(target):
    model = tiny_vit(img_size=16, depth=4).float()
    module = aha(model, image_size=16, class_embedding=True, target=target, chunk_size=1)
    calls = []
    for name, parameter in module.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
    module.training_step(squares(2), 0).backward()
    assert sorted(calls) == sorted(dict(module.named_parameters()))
    assert all(p.grad.any() for name, p in module.named_parameters() if "weight" in name)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_it_trains_with_accumulation_clipping_and_any_precision(precision):
    module = aha()
    before = state(module)
    fitting = trainer(precision=precision, accumulate_grad_batches=2, gradient_clip_val=0.5)
    fitting.fit(module, batches(4, 2), batches(1, 2))
    assert fitting.global_step == 2
    assert "network.decoder.narrow.weight" in changed(before, module.float())
    assert fitting.callback_metrics["val/insertion_minus_deletion"] > 0.1


def test_the_temperature_falls_in_a_line_and_the_classifier_stays_as_it_was():
    temperatures = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            temperatures.append(module.temperature)

    module = aha(timm.create_model("test_resnet", num_classes=2), image_size=16)
    before = state(module.model)
    trainer(callbacks=Watch()).fit(module, batches(3, 2))
    assert temperatures == pytest.approx([1.0, 0.65, 0.3])
    assert not changed(before, module.model)


def test_a_test_under_inference_mode_scores_refined_maps_by_the_hard_metrics():
    module, batch = aha(refine_steps=2, metric_reference="black"), squares(4)
    (found,) = trainer().test(module, batches(1), verbose=False)
    attribution = module.predict_step(batch, 0).attribution
    assert torch.equal(attribution.values, module.attribute(batch.images, attribution.targets))
    for metric in (deletion, insertion):
        values = metric(module.model, batch.images, attribution, reference="black", points=5)
        assert found[f"test/{metric.__name__}"] == pytest.approx(float(values.mean()))


def test_a_checkpoint_holds_the_decoder_alone_and_refines_on_request(tmp_path, backbone):
    model, images = colour_model(), squares(2).images
    module = aha(
        model, backbone=str(backbone), backbone_size=32, evidence_stages=0, class_embedding=True
    )
    path = saved(module, tmp_path / "aha.ckpt")
    assert all(key.startswith("network.decoder.") for key in torch.load(path)["state_dict"])
    plain, refined = (
        Learned(path, settings={"classifier": model, "refine_steps": steps}) for steps in (0, 3)
    )
    with ModelRunner(model) as runner:
        maps = plain.attribute(model, images, TWO_CLASSES.expand(2, 2))
    assert runner.passes == 2
    assert torch.equal(maps, module.attribute(images, TWO_CLASSES.expand(2, 2)))
    before = state(refined.method)
    with torch.inference_mode():
        better = refined(model, images.clone(), TWO_CLASSES.expand(2, 2)).values
    assert not torch.equal(better, maps)
    assert not changed(before, refined.method)

    other = copy.deepcopy(model)
    other.network[-1].bias += 1
    with pytest.raises(UnsupportedModelError, match="another classifier"):
        plain(other, images)
    weights = timm.create_model("test_vit", depth=2, patch_size=8, img_size=32, num_classes=0)
    save_file(weights.state_dict(), backbone / "model.safetensors")
    with pytest.raises(CheckpointError, match="another backbone"):
        Learned(path, settings={"classifier": model})


def test_a_backbone_explains_a_classifier_that_has_no_feature_map(backbone):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 2))
    options = {"backbone": str(backbone), "evidence_stages": 0, "class_embedding": True}
    module = aha(model, image_size=16, **options)
    module.training_step(squares(2), 0).backward()
    assert module.network.decoder.stages[0].embedding.weight.grad.any()


def test_a_batch_gives_what_its_images_give_alone():
    module, images = aha(), squares(3).images
    targets = TWO_CLASSES.expand(3, 2)
    alone = module.attribute(images[2:], targets[2:, 1:])
    assert torch.allclose(module.attribute(images, targets)[2:, 1:], alone, atol=1e-4)


def test_spoiled_weights_stop_the_run_and_reach_no_checkpoint(tmp_path):
    module = aha()
    path = saved(module, tmp_path / "aha.ckpt")
    good = path.read_bytes()
    module.network.decoder.narrow.bias.data.fill_(torch.nan)
    with pytest.raises(InputError, match="loss is nan"):
        module.trainer.save_checkpoint(path)
    with pytest.raises(InputError, match="loss is nan"):
        trainer().fit(module, batches(1))
    assert path.read_bytes() == good


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid_sizes": (7, 28)}, "28×28 cells is larger than images of 16×16"),
        ({"backbone": "nobody/gated-model"}, "Cannot load the backbone .*facebook/dinov2-small"),
        ({"evidence_stages": 0}, "must know their class"),
        ({"target": "top"}, "'predicted', 'label', 'both'"),
        ({"temperatures": (1, 0)}, "temperatures"),
        ({"refine_steps": -1}, "refine_steps"),
        ({"refine_steps": 2.5}, "refine_steps"),
        ({"refine_steps": "many"}, "a whole number from 0, or auto"),
        ({"evidence": "libra"}, "AHA with evidence=libra"),
        ({"evidence": "libra", "evidence_stages": 0}, "evidence would do nothing"),
        ({"refine_lr": 0}, "refine_lr"),
        ({"metric_reference": "white"}, "reference"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        aha(**settings)


def test_an_unknown_or_another_image_size_is_refused():
    with pytest.raises(InputError, match="Give image_size"):
        aha(colour_model().network)
    with pytest.raises(InputError, match="reads 16×16"):
        aha().attribute(torch.rand(1, 3, 32, 32), TWO_CLASSES)
