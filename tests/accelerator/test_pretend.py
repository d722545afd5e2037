"""The pretend accelerator refuses what CUDA refuses, and counts what CUDA would wait for."""

import copy

import pytest
import torch

from tests.accelerator.pretend import counting

FAULTS = {
    "a range without a device": (lambda x: x + torch.arange(4), "same device"),
    "joining": (lambda x: torch.cat([x, torch.ones(4)]), "same device"),
    "stacking a number": (lambda x: torch.stack([x[0], torch.tensor(1.0)]), "same device"),
    "adding to a host total": (lambda x: torch.tensor(0.0).add_(x.sum()), "same device"),
    "indexing the host": (lambda x: torch.ones(4)[x.argmax(0, keepdim=True)], "same device"),
    "gathering": (lambda x: x.gather(0, torch.tensor([1])), "same device"),
    "a layer left behind": (lambda x: torch.nn.Linear(4, 1)(x), "same device"),
    "a host generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "drawing": (lambda x: torch.rand(2, generator=torch.Generator(), device=x.device), "generator"),
    "numpy": (lambda x: x.numpy(), "numpy"),
    "an integer product": (lambda x: x.long()[None] @ x.long()[:, None], "not implemented"),
}

# Each with its synchronisations and its blocking copies to the device.
COUNTED = {
    "item": (lambda x: x[0].item(), 1, 0),
    "bool": (lambda x: bool(x.any()), 1, 0),
    "tolist": (lambda x: x.tolist(), 1, 0),
    "cpu": (lambda x: x.cpu(), 1, 0),
    "equal": (lambda x: x.equal(x), 1, 0),
    "nonzero": (lambda x: x.nonzero(), 1, 0),
    "reading by a mask": (lambda x: x[x > 1], 1, 0),
    "writing by a mask": (lambda x: x.__setitem__(x > 1, x[:2] + 1), 1, 0),
    "unique": (lambda x: x.unique(), 1, 0),
    "masked_select": (lambda x: x.masked_select(x > 1), 1, 0),
    "bincount": (lambda x: x.long().bincount(), 1, 0),
    "uneven repeats": (lambda x: x.repeat_interleave(x.long()), 1, 0),
    "filling with a tensor": (lambda x: x.masked_fill(x > 1, x[0]), 1, 0),
    "a new tensor": (lambda x: x.new_tensor([1.0]), 0, 1),
    "a list of indices": (lambda x: x[[0, 2]], 0, 1),
    "indices on the host": (lambda x: x[torch.tensor([0, 2])], 0, 1),
    "a copy that does not block": (lambda x: torch.ones(1).to(x, non_blocking=True), 0, 0),
    "a number on the host": (lambda x: x * torch.tensor(2.0), 0, 0),
    "filling by a mask": (lambda x: x.__setitem__(x > 1, 0), 0, 0),
    "even repeats": (lambda x: x.repeat_interleave(2), 0, 0),
    "sorting": (lambda x: x[x.argsort()].where(x > 1, 0), 0, 0),
}


def commit(device, name):
    FAULTS[name][0](torch.arange(4.0, device=device))


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_refused(name, on_accelerator):
    with pytest.raises((RuntimeError, TypeError), match=FAULTS[name][1]):
        on_accelerator(commit, name)


def count(device, name):
    values = torch.arange(4.0, device=device)
    with counting() as counts:
        COUNTED[name][0](values)
    return counts


@pytest.mark.parametrize("name", COUNTED)
def test_a_planted_wait_is_counted_at_its_line(name, on_accelerator):
    work, syncs, uploads = COUNTED[name]
    counts = on_accelerator(count, name)
    assert (counts.syncs.total(), counts.uploads.total()) == (syncs, uploads)
    line = f"tests/accelerator/test_pretend.py:{work.__code__.co_firstlineno} "
    assert all(place.startswith(line) for place in counts.syncs + counts.uploads)


def share_and_copy(device):
    values = torch.zeros(2, 2, device=device)
    view, copied = values.T[1], copy.deepcopy(values)
    view += 1
    return values.tolist(), copied.tolist()


def test_a_view_shares_memory_and_a_copy_does_not(on_accelerator):
    assert on_accelerator(share_and_copy) == ([[0, 1], [0, 1]], [[0, 0], [0, 0]])
