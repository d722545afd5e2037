import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_xai.core import InputError
from lightning_xai.methods.aha.loss import CellGrid
from lightning_xai.methods.aha.sorting import gumbel_noise, sinkhorn, soft_permutation, top_masks


def plain_sinkhorn(log_kernel, rounds):
    for _ in range(rounds):
        log_kernel = log_kernel - log_kernel.logsumexp(2, keepdim=True)
        log_kernel = log_kernel - log_kernel.logsumexp(1, keepdim=True)
    return log_kernel.exp()


def plain_sort(scores, temperature, noise, rounds):
    anchors = torch.linspace(1, 0, scores.shape[1], dtype=scores.dtype)
    return plain_sinkhorn((noise - (scores[:, None] - anchors[:, None]) ** 2) / temperature, rounds)


def with_gradient(sort, scores):
    scores = scores.clone().requires_grad_()
    permutation = sort(scores)
    masks = top_masks(permutation, torch.tensor([[0.1, 0.45, 0.8]] * len(scores)))
    weights = torch.randn(masks.shape, generator=torch.Generator().manual_seed(1)).to(masks)
    return permutation.detach().double(), torch.autograd.grad(masks, scores, weights)[0].double()


def assert_same(ours, plain, tolerance):
    assert (ours[0] - plain[0]).abs().max() < tolerance
    assert (ours[1] - plain[1]).norm() < tolerance * plain[1].norm()


@pytest.mark.parametrize(
    ("cells", "spread", "temperature", "dtype", "tolerance"),
    [
        (49, 1, 1.0, torch.float64, 1e-10),
        (49, 30, 0.05, torch.float64, 1e-8),
        (49, 1, 1.0, torch.float32, 1e-5),
        (196, 30, 0.1, torch.float32, 5e-3),
        (784, 11, 0.3, torch.float32, 1e-3),
    ],
)
def test_values_and_gradients_are_the_log_domains(cells, spread, temperature, dtype, tolerance):
    scores = spread * torch.randn(1, cells).double()
    noise = gumbel_noise(torch.rand(1, cells, cells)).double()
    ours = with_gradient(
        lambda s: soft_permutation(s, temperature, noise=noise.to(dtype), warm_start=False),
        scores.to(dtype),
    )
    plain = with_gradient(lambda s: plain_sort(s, temperature, noise, 30), scores)
    assert_same(ours, plain, tolerance)


def test_the_warm_start_has_the_same_limit():
    scores, noise = 3 * torch.randn(2, 16).double(), gumbel_noise(torch.rand(2, 16, 16)).double()
    ours = with_gradient(lambda s: soft_permutation(s, noise=noise, rounds=400), scores)
    assert_same(ours, with_gradient(lambda s: plain_sort(s, 1.0, noise, 400), scores), 1e-6)


def test_the_default_sort_is_close_to_that_limit_at_a_size_used_in_training():
    scores, silence = 11 * torch.randn(1, 196).double(), torch.zeros(1, 196, 196).double()
    ours = with_gradient(soft_permutation, scores)
    assert_same(ours, with_gradient(lambda s: plain_sort(s, 1.0, silence, 600), scores), 0.06)


@pytest.mark.parametrize("rounds", [1, 2, 7])
def test_sinkhorn_passes_finite_differences(rounds):
    log_kernel = torch.randn(2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: sinkhorn(x, rounds), log_kernel)


@given(st.integers(2, 100), st.floats(1e-3, 1e4), st.floats(1e-3, 10), st.integers(0, 99))
def test_it_is_doubly_stochastic_at_any_scale(cells, spread, temperature, seed):
    scores = spread * torch.randn(2, cells, generator=torch.Generator().manual_seed(seed))
    permutation, gradient = with_gradient(lambda s: soft_permutation(s, temperature), scores)
    assert permutation.min() >= 0
    assert (permutation.sum(1) - 1).abs().max() < 1e-4
    assert (permutation.sum(2) - 1).abs().max() < 0.05
    assert gradient.isfinite().all()


@pytest.mark.parametrize("warm_start", [True, False])
def test_784_cells_survive_large_scores_noise_and_a_small_temperature(warm_start):
    options = {"noise": gumbel_noise(torch.rand(1, 784, 784)), "warm_start": warm_start}
    scores = 1000 * torch.randn(1, 784)
    permutation, gradient = with_gradient(lambda s: soft_permutation(s, 0.01, **options), scores)
    assert (permutation.sum(1) - 1).abs().max() < 1e-4
    assert gradient.isfinite().all()


def test_it_tends_to_the_hard_sort():
    scores = torch.randperm(784)[None].float()
    hard = F.one_hot(scores.argsort(descending=True), 784)
    errors = [(soft_permutation(scores.double(), t) - hard).abs().max() for t in (1, 1e-3, 1e-5)]
    assert errors[0] > errors[1] > 1e-6 > errors[2]


def test_equal_scores_share_every_rank():
    assert torch.allclose(soft_permutation(torch.full((1, 5), 7.0)), torch.tensor(0.2))


def test_autocast_changes_nothing():
    scores = 5 * torch.randn(2, 9)
    with torch.autocast("cpu"):
        mixed = soft_permutation(scores)
    assert torch.equal(mixed, soft_permutation(scores))


def test_the_noise_is_gumbel_and_finite_at_zero():
    noise = gumbel_noise(torch.arange(100_000) / 100_000)
    assert float(noise.mean()) == pytest.approx(0.5772, abs=2e-3)
    assert float(noise.var()) == pytest.approx(torch.pi**2 / 6, abs=5e-3)


def test_masks_are_nested_and_have_their_fractions_area():
    fractions = torch.tensor([[0.0, 0.21, 0.5, 1.0]])
    masks = top_masks(soft_permutation(11 * torch.randn(1, 49), 0.3), fractions)
    assert torch.allclose(masks.mean(2), fractions, atol=2e-3)
    assert (masks.diff(dim=1) >= 0).all()


def test_a_grid_pools_and_spreads_as_torch_does():
    maps, cells = torch.randn(2, 36, 24), torch.rand(2, 9)
    grid = CellGrid(3, maps)
    assert torch.allclose(grid.pool(maps), F.avg_pool2d(maps, (12, 8)).flatten(1), atol=1e-6)
    taps = (-(torch.arange(-3.0, 4) ** 2) / 2).exp()
    blocks = F.interpolate(cells.view(2, 1, 3, 3), (36, 24))
    blurred = F.conv2d(blocks, (taps[:, None] * taps / taps.sum() ** 2)[None, None])[:, 0]
    assert torch.allclose(grid.spread(cells)[:, 3:-3, 3:-3], blurred, atol=1e-6)


@given(st.integers(2, 12), st.integers(0, 9), st.floats(-0.5, 0.4999))
@example(4, 0, -0.5)
def test_no_shift_leaves_a_cell_empty_or_a_pixel_out(cells, spare, shift):
    ones = torch.ones(cells + spare, cells + 2 * spare)
    grid = CellGrid(cells, ones, (shift, shift))
    assert torch.allclose(grid.pool(ones), torch.tensor(1.0))
    assert torch.allclose(grid.spread(torch.ones(cells**2)), ones)


def test_a_shift_moves_the_cells():
    rows = torch.arange(8.0)[:, None].expand(8, 8)
    assert CellGrid(2, rows, (0.25, 0)).pool(rows).tolist() == pytest.approx([2, 2, 6, 6])


def test_a_grid_larger_than_the_image_is_refused():
    with pytest.raises(InputError, match="9×9 cells is larger than images of 8×12"):
        CellGrid(9, torch.zeros(8, 12))
