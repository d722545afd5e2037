import copy

import pytest
import torch

from lightning_xai.core import InputError
from lightning_xai.methods.lagrangian import Lagrangian


def problem(multiplier=1.0, **options):
    weights = torch.tensor([1.0, -2.0], requires_grad=True)
    multipliers = torch.full((2,), multiplier, requires_grad=True)
    return weights, multipliers, Lagrangian([weights], [multipliers], **options)


def nearest_point(weights, multipliers, optimizer, steps):
    """Minimise |w − (2, 1)|² subject to w₀ + w₁ ≤ 1 and w₁ ≤ 5."""

    def closure():
        optimizer.zero_grad()
        violations = torch.stack([weights.sum() - 1, weights[1] - 5])
        loss = (weights - torch.tensor([2.0, 1.0])).square().sum() + multipliers @ violations
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def push(parameter, gradient, optimizer):
    parameter.grad = torch.tensor(gradient)
    optimizer.step()
    return parameter.detach().clone()


def test_it_finds_the_known_solution_and_multipliers_of_a_constrained_problem():
    weights, multipliers, optimizer = problem(lr=0.1, multiplier_lr=0.05, warmup_steps=10)
    nearest_point(weights, multipliers, optimizer, 700)
    assert weights.tolist() == pytest.approx([1, 0], abs=0.01)
    assert multipliers.tolist() == pytest.approx([2, 0], abs=0.01)


def test_a_multiplier_rises_under_violation_and_falls_otherwise_within_its_bounds():
    _, multipliers, optimizer = problem(max_multiplier=3)
    path = torch.stack([push(multipliers, [0.2, -0.2], optimizer) for _ in range(120)])
    assert path[0].tolist() == pytest.approx([1.3, 0.7])
    assert (path[5::6].diff(dim=0) * torch.tensor([1, -1]) >= 0).all()
    assert (path.min(), path.max()) == (0, 3)
    assert path[-1].tolist() == pytest.approx([3, 0], abs=1e-4)


def test_a_multiplier_at_zero_has_no_debt_to_climb_out_of():
    _, multipliers, optimizer = problem(0.0, lookahead_steps=2)
    for _ in range(20):
        push(multipliers, [-0.01, -0.01], optimizer)
    for _ in range(2):
        after = push(multipliers, [1.0, 1.0], optimizer)
    assert (after > 0.05).all()


def test_the_weights_take_k_adam_steps_forward_and_one_step_back():
    weights, _, optimizer = problem(lr=0.1, lookahead_steps=3, lookahead_factor=0.4)
    twin = weights.detach().clone().requires_grad_()
    adam = torch.optim.Adam([twin], lr=0.1)
    for gradients in torch.randn(4, 3, 2).tolist():
        slow = twin.detach().clone()
        for gradient in gradients:
            push(weights, gradient, optimizer)
            push(twin, gradient, adam)
        twin.data = slow + 0.4 * (twin.data - slow)
        assert torch.allclose(weights, twin)


def test_the_weights_warm_up_and_the_multipliers_do_not():
    weights, multipliers, optimizer = problem(lr=1, warmup_steps=4, lookahead_factor=1)
    moves = []
    for _ in range(5):
        before = torch.cat([weights, multipliers]).detach()
        weights.grad = torch.ones(2)
        push(multipliers, [1.0, 1.0], optimizer)
        moves.append(torch.cat([weights, multipliers]).detach() - before)
    assert torch.stack(moves)[:, 0].tolist() == pytest.approx([-0.25, -0.5, -0.75, -1, -1], 1e-4)
    assert torch.stack(moves)[:, 2].tolist() == pytest.approx([0.3] * 5, 1e-4)
    assert optimizer.param_groups[0]["lr"] == 1


def test_it_resumes_exactly_inside_the_warm_up_and_between_two_pulls():
    settings = {"lr": 0.1, "warmup_steps": 12}
    whole, resumed = problem(**settings), problem(**settings)
    nearest_point(*whole, 8)
    resumed[0].data, resumed[1].data = whole[0].data.clone(), whole[1].data.clone()
    resumed[2].load_state_dict(copy.deepcopy(whole[2].state_dict()))
    for parts in (whole, resumed):
        nearest_point(*parts, 11)
    assert all(map(torch.equal, whole[:2], resumed[:2]))


def test_clipping_inside_primal_only_neither_counts_nor_changes_the_violation():
    weights, multipliers, optimizer = problem()
    weights.grad, multipliers.grad = torch.tensor([3.0, 4.0]), torch.tensor([100.0, 0.0])
    with optimizer.primal_only():
        assert torch.nn.utils.clip_grad_norm_([weights, multipliers], 1) == 5
    assert multipliers.grad.tolist() == [100, 0]


@pytest.mark.parametrize(
    "setting",
    [{"lr": 0}, {"multiplier_lr": -1}, {"warmup_steps": -1}, {"lookahead_factor": 1.5}],
    ids=str,
)
def test_impossible_settings_are_refused(setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))} is"):
        problem(**setting)
