import textwrap
from types import ModuleType

import pytest
import torch
from torch import nn

from lightning_xai.core import Explainer
from lightning_xai.core.source import source_hash
from lightning_xai.evaluation.protocol import describe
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


SETTINGS = """
import argparse, dataclasses, functools
import numpy as np, torch
from torch import nn
from torchvision import transforms

@dataclasses.dataclass
class Config:
    gain: float

@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float

class Gain:
    def __init__(self, gain):
        self.gain, self.calls = gain, 0

    def __call__(self, x):
        self.calls += 1
        return x * self.gain

class Scale(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

class Network(nn.Module):
    def __init__(self, setting):
        super().__init__()
        self.setting = setting

class Reader:
    def read(self):
        return SETTING
"""


def scope_with(setting, number):
    scope = {"__name__": __name__, "n": number}
    exec(f"{SETTINGS}\nSETTING = {setting}", scope)
    return scope


@pytest.mark.parametrize(
    "setting",
    [
        "Config(n)",
        "Slotted(n)",
        "Gain(n)",
        "Gain(n).__call__",
        "nn.Sequential(Scale(n))",
        "argparse.Namespace(gain=n)",
        "np.array([1.0, n])",
        "np.float32(n)",
        "{0, n}",
        "slice(n)",
        "range(n)",
        "functools.partial(torch.clamp, max=n)",
        "transforms.Compose([transforms.CenterCrop(n)])",
        "list(transforms.InterpolationMode)[n]",
        "lambda x: x.clamp(max=n)",
    ],
)
def test_a_setting_of_any_kind_counts_in_code_in_a_network_and_in_an_explainer(setting):
    def keys(number):
        scope, explainer = scope_with(setting, number), Own()
        explainer.setting = scope["SETTING"]
        network = scope["Network"](scope["SETTING"])
        return source_hash(scope["Reader"]), structure_hash(network), describe(explainer).key

    first = keys(2)
    assert first == keys(2)
    assert [one == other for one, other in zip(first, keys(3), strict=True)] == [False] * 3


class Own(Explainer):
    def attribute(self, model, images, targets):
        return images[:, :1]


def test_what_an_object_counts_as_it_runs_is_no_setting():
    gain = scope_with("Gain(n)", 2)["SETTING"]
    before = source_hash(gain)
    gain(1)
    assert source_hash(gain) == before


def test_the_name_of_a_keyword_counts():
    hashes = [source_hash(defined(CODE.replace("relu()", f"clamp({k}=0)"))) for k in ("min", "max")]
    assert hashes[0] != hashes[1]


def test_a_constant_counts_when_a_constructor_keeps_it_under_the_same_name():
    code = CODE.replace("self.power, self.passes = power", "self.slope, self.passes = Parent.slope")
    assert source_hash(defined(code)) != source_hash(defined(code.replace("0.1", "0.2")))


def test_a_constant_counts_when_a_closure_holds_it_under_the_same_name():
    code = CODE.replace("return x.relu()", "slope = self.slope; return (lambda: x * slope)()")
    assert source_hash(defined(code)) != source_hash(defined(code.replace("0.1", "0.2")))


def test_functions_count_in_a_packages_modules_and_under_one_name_in_two():
    def hashed(*sources):
        package, inner, other = map(ModuleType, ("study", "study.inner", "other"))
        for module, source in zip((inner, other), sources, strict=True):
            exec(f"def scale(x): return {source}", vars(module))
        package.inner = inner
        scope = {"__name__": "notebook", "study": package, "other": other}
        exec("def both(x): return study.inner.scale(x) + other.scale(x)", scope)
        return source_hash(scope["both"])

    assert len({hashed("x", "x"), hashed("-x", "x"), hashed("x", "-x")}) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, gain: layer.register_forward_hook(lambda _, __, out: out * gain),
        lambda layer, gain: layer.register_forward_pre_hook(lambda _, given: given[0] * gain),
        lambda layer, gain: setattr(layer, "forward", lambda x: x * gain),
    ],
)
def test_a_hook_or_a_replaced_forward_is_a_part_of_a_network(change):
    def hashed(gain):
        network = nn.Sequential(nn.ReLU())
        change(network[0], gain)
        return structure_hash(network)

    assert hashed(2) == hashed(2) != hashed(3)


def test_a_buffer_that_is_not_saved_with_the_weights_counts():
    def hashed(mean):
        network = defined(CODE)()
        network.register_buffer("mean", torch.tensor(mean), persistent=False)
        return structure_hash(network)

    assert hashed(0.4) == hashed(0.4) != hashed(0.5)


def test_the_order_of_a_set_does_not_count():
    class Backwards(frozenset):
        def __iter__(self):
            return reversed([*super().__iter__()])

    kinds = scope_with("frozenset({Gain, Config})", 2)["SETTING"]
    network = defined(CODE)
    assert structure_hash(network(kinds)) == structure_hash(network(Backwards(kinds)))
