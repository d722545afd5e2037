import textwrap

import pytest
import torch
from torch import nn

from lightning_xai.core.source import source_hash
from lightning_xai.models.identity import structure_hash

CODE = """
from torch import nn

SCALES = {"gain": 2}
CALLS = []

def helper(x, offset=1):
    return x + offset

class Parent(nn.Module):
    slope = 0.1

    def activate(self, x):
        return x.relu()

class Network(Parent):
    '''Its docstring.'''

    def __init__(self, power=1):
        super().__init__()
        self.power, self.passes = power, 0

    def forward(self, x):
        CALLS.append(1)
        self.passes += 1
        return self.activate(helper(x)) * SCALES["gain"] * self.slope ** self.power
"""


def defined(code):
    """Define the class as a notebook does, with no file behind it."""
    scope = {"__name__": "notebook"}
    exec(textwrap.dedent(code), scope)
    return scope["Network"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* self.slope", "/ self.slope"),
        ('"gain": 2', '"gain": 3'),
        ("x + offset", "x - offset"),
        ("offset=1", "offset=2"),
        ("x.relu()", "x.tanh()"),
        ("slope = 0.1", "slope = 0.2"),
    ],
)
def test_the_hash_follows_the_class_its_parents_helpers_and_constants(old, new):
    assert source_hash(defined(CODE.replace(old, new))) != source_hash(defined(CODE))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Its docstring.", "Another one."),
        ("def helper", "# A comment.\n\n\ndef helper"),
        ("CALLS = []", "CALLS = []\nUNUSED = 3"),
    ],
)
def test_the_hash_ignores_what_cannot_change_a_result(old, new):
    assert source_hash(defined(CODE.replace(old, new))) == source_hash(defined(CODE))


def test_running_a_network_leaves_its_structure_and_a_setting_changes_it():
    kind = defined(CODE)
    network = kind()
    before = structure_hash(network)
    network(torch.ones(1))
    assert structure_hash(network) == before != structure_hash(kind(power=2))


def test_a_librarys_class_has_no_hash_but_its_place_and_settings_count():
    assert source_hash(nn.ReLU) is None
    networks = [[nn.ReLU()], [nn.GELU()], [nn.MaxPool2d(2)], [nn.MaxPool2d(3)], [nn.ReLU()] * 2]
    assert len({structure_hash(nn.Sequential(*layers)) for layers in networks}) == len(networks)
