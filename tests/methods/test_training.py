import copy

import pytest
import torch
import torch.nn.functional as F

from lightning_xai.data import Synthetic
from lightning_xai.methods.optimizers import Muon, muon_groups, orthogonalized
from tests.methods.tiny import changed, classification, fit, ia, state


def test_head_only_fine_tuning_changes_the_head_and_nothing_else():
    module = classification(finetune="head")
    before = state(module)
    fit(module)
    assert changed(before, module) == {"model.network.fc.weight", "model.network.fc.bias"}


def test_full_fine_tuning_trains_a_module_that_arrives_in_eval_mode():
    module = classification().eval()
    before = state(module)
    fit(module)
    assert {"model.network.bn1.running_mean", "model.network.fc.weight"} <= changed(before, module)


def test_logged_metrics_are_means_over_images_and_not_over_batches():
    module = ia()
    trainer = fit(module)
    data = Synthetic(8, 8, 11, image_size=32, batch_size=8)
    (logged,) = trainer.test(module, data, verbose=False)
    batch = data.dataset("test").batch(range(11))
    logits = module.eval()(batch.images)
    importance = module.decompose(batch.images)[0]
    share = F.avg_pool2d(batch.masks.float(), 8)[:, 0]
    expected = {
        "test/loss": F.cross_entropy(logits, batch.labels),
        "test/accuracy": (logits.argmax(1) == batch.labels).float().mean(),
        "test/sparsity": importance.mean(),
        "test/segmentation_difference": (share - importance).abs().mean(),
        "test/images_with_masks": torch.tensor(11),
    }
    for name, value in expected.items():
        assert logged[name] == pytest.approx(value.item(), abs=1e-5), name


def test_the_training_loss_is_a_mean_over_images_too():
    module = classification(finetune="head")
    batches = [
        Synthetic(8, 8, 4, image_size=32).dataset("test").batch(at) for at in ([0], [1, 2, 3])
    ]
    one, three = (module.train().training_step(batch, 0).item() for batch in batches)
    assert module.train_metrics["loss"].compute() == pytest.approx((one + 3 * three) / 4)


def test_images_without_a_mask_count_for_accuracy_but_not_for_mask_metrics():
    module = ia().eval()
    batch = Synthetic(8, 8, 4, image_size=32).dataset("test").batch(range(4))
    batch.objects[1:] = -1
    outcome = module.test_step(batch, 0)
    scores = outcome.scores["ia", "macro_iou"]
    assert scores.isnan().tolist() == [False, True, True, True]
    assert module.eval_metrics["macro_iou"].compute() == pytest.approx(scores[0].item())
    assert module.eval_metrics["images_with_masks"].compute() == 1
    assert module.eval_metrics["accuracy"].count == 4


@pytest.mark.parametrize("shape", [(8, 72), (40, 9)])
def test_orthogonalising_keeps_singular_vectors_and_evens_out_their_values(shape):
    matrix = 50 * torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalized(matrix) @ right.T
    assert torch.allclose(core, core.diag().diag(), atol=1e-3)
    assert ((core.diag() > 0.6) & (core.diag() < 1.25)).all()


def test_muon_is_adamw_for_all_but_kernels_whose_step_ignores_the_gradient_scale():
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(4, 2)
    )
    twin, kernel = copy.deepcopy(network), network[0].weight.detach().clone()
    for ours, theirs in zip(network.parameters(), twin.parameters(), strict=True):
        ours.grad = theirs.grad = 100 * torch.randn_like(ours)
    Muon(muon_groups(network.parameters()), lr=0.1, weight_decay=0.5).step()
    torch.optim.AdamW(muon_groups(twin.parameters()), lr=0.1, weight_decay=0.5).step()
    assert changed(state(twin), network) == {"0.weight"}
    step = (0.95 * kernel - network[0].weight).flatten(1)
    direction = orthogonalized(network[0].weight.grad.flatten(1))
    assert torch.allclose(step, 0.1 * 0.2 * 27**0.5 * direction, atol=1e-5)
