"""The promises that every explainer keeps. New explainers are found and tested unasked."""

import copy
import dataclasses
import functools
import importlib
import inspect
import pkgutil
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn

import lightning_xai.explainers
from lightning_xai.core import Explainer, UnsupportedModelError
from lightning_xai.core.runner import frozen_eval
from lightning_xai.explainers import (
    Contrast,
    FinerCAM,
    GradCAM,
    GreedyInsertion,
    Shared,
    SmoothGrad,
)
from lightning_xai.explainers.gradients import InputXGradient
from lightning_xai.explainers.var import VAR
from lightning_xai.explainers.wrapper import Wrapper
from tests.explainers.subjects import attributes, pass_sizes, resnet, vit

CHEAP = {"steps": 3, "samples": 3, "masks": 5, "window": 32, "stride": 16}
SIZE = (48, 64)
TARGETS = torch.tensor([[0, 3], [4, 1], [2, 0]])


def discover():
    package = lightning_xai.explainers
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(found.name)
        for name, kind in inspect.getmembers(module, inspect.isclass):
            if issubclass(kind, Explainer) and kind.__module__ == found.name:
                yield name, kind


def cheap(kind):
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in CHEAP.items() if name in names})


EXPLAINERS = {
    name: cheap(kind)
    for name, kind in discover()
    if not (
        issubclass(kind, Wrapper) or inspect.isabstract(kind) or ".adapters." in kind.__module__
    )
}
EXPLAINERS["VAR(GradCAM)"] = VAR(GradCAM())
EXPLAINERS["VAR(InputXGradient)"] = VAR(InputXGradient(), preset="code", threshold=0)
EXPLAINERS["SmoothGrad(InputXGradient)"] = SmoothGrad(InputXGradient(), samples=3)
EXPLAINERS["SmoothGrad(FinerCAM)"] = SmoothGrad(FinerCAM(), samples=2, statistic="square")
EXPLAINERS["Contrast(GradCAM)"] = Contrast(GradCAM())
EXPLAINERS["Shared(InputXGradient)"] = Shared(InputXGradient())
EXPLAINERS["GreedyInsertion"] = GreedyInsertion(grid=3, candidates=3)

every_explainer = pytest.mark.parametrize("name", EXPLAINERS)


@functools.cache
def subjects():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return [resnet(), vit(size=SIZE)], torch.rand(3, 3, *SIZE)


@functools.cache
def accepted(name):
    """Return each model that the explainer accepts, with its attribution."""
    models, images = subjects()
    results = []
    for model in models:
        try:
            EXPLAINERS[name].check(model)
        except UnsupportedModelError:
            continue
        results.append((model, EXPLAINERS[name](model, images, TARGETS)))
    assert results, f"{name} accepts neither a ResNet nor a ViT"
    return results


def cases(name):
    for model, attribution in accepted(name):
        yield EXPLAINERS[name], copy.deepcopy(model), subjects()[1], attribution.values


def assert_same(found, expected, tolerance=1e-3):
    assert found.shape == expected.shape
    errors, sizes = (maps.norm(dim=(2, 3)) for maps in (found.cpu() - expected, expected))
    assert (errors <= tolerance * sizes).all(), errors / sizes


def describe(value):
    if isinstance(value, torch.Tensor):
        gradient = value.grad if value.is_leaf else None
        return id(value), value.requires_grad, describe(gradient), value.detach().numpy().tobytes()
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else id(value)


@contextmanager
def left_as_found(model, images):
    """Check weights, gradients, modes, hooks and every other attribute of every module."""

    def state():
        modules = {name: (type(m), describe(attributes(m))) for name, m in model.named_modules()}
        return modules, torch.get_rng_state().tolist(), images.numpy().tobytes()

    logits = model(images).detach()
    model.train()
    weights = list(model.parameters())
    weights[0].requires_grad_(False)
    weights[-1].grad = torch.ones_like(weights[-1])
    before = state()
    yield
    assert state() == before
    torch.testing.assert_close(model.eval()(images), logits)


def test_discovery_finds_each_family():
    assert {"Random", "Saliency", "GradCAM", "RISE", "LRP", "Rollout"} <= EXPLAINERS.keys()


@every_explainer
def test_maps_are_finite_and_are_what_the_explainer_declares(name):
    explainer, results = EXPLAINERS[name], [attribution for _, attribution in accepted(name)]
    for attribution in results:
        maps = attribution.values
        assert maps.dtype == torch.float32
        assert maps.isfinite().all()
        assert maps.any()
        assert maps.shape[2] <= maps.shape[3]
        assert attribution.signed == explainer.signed
        assert torch.allclose(maps[:, 0], maps[:, 1], atol=0) != explainer.class_specific
    assert any((attribution.values < 0).any() for attribution in results) == explainer.signed


@every_explainer
def test_a_batch_equals_its_images_singly(name):
    for explainer, model, images, expected in cases(name):
        pairs = zip(images.split(1), TARGETS.split(1), strict=True)
        assert_same(torch.cat([explainer(model, *pair).values for pair in pairs]), expected)


@every_explainer
def test_the_inputs_that_it_shares_with_other_methods_are_left_alone(name):
    model, _ = accepted(name)[0]
    images, targets = subjects()[1].clone(), TARGETS.clone()
    with frozen_eval(model, SIZE) as ready:
        EXPLAINERS[name].checked_maps(ready, images, targets)
    assert (images.requires_grad, images._version, targets._version) == (False, 0, 0)


@every_explainer
def test_k_targets_equal_k_calls(name):
    for explainer, model, images, expected in cases(name):
        maps = [explainer(model, images, column).values for column in TARGETS.T]
        assert_same(torch.cat(maps, 1), expected)


@every_explainer
def test_the_chunk_size_bounds_every_pass_and_changes_nothing(name):
    for explainer, model, images, expected in cases(name):
        with pass_sizes(model) as sizes:
            maps = dataclasses.replace(explainer, chunk_size=2)(model, images, TARGETS).values
        assert max(sizes, default=0) <= 2
        assert bool(sizes) != (name in ("Centre", "Edges", "Random"))
        assert_same(maps, expected)


@every_explainer
def test_the_model_is_left_as_found(name):
    for explainer, model, images, expected in cases(name):
        with left_as_found(model, images):
            assert_same(explainer(model, images, TARGETS).values, expected)


@every_explainer
def test_an_interruption_half_way_leaves_the_model_as_found(name):
    def count(module, args):
        calls.append(module)
        if len(calls) == fatal:
            raise KeyboardInterrupt

    for explainer, model, images, _ in cases(name):
        calls, fatal = [], None
        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, nn.Conv2d | nn.Linear | nn.LayerNorm):
                    hooks.enter_context(module.register_forward_pre_hook(count))
            # A first call with new hooks may search the model, and so make more passes.
            explainer(model, images[:1])
            calls = []
            explainer(model, images[:1])
            last = len(calls)
            with left_as_found(model, images):
                calls, fatal = [], last - 1
                with pytest.raises(KeyboardInterrupt):
                    explainer(model, images[:1])


@every_explainer
def test_inference_mode_and_autocast_change_nothing(name):
    for explainer, model, images, expected in cases(name):
        with torch.inference_mode(), torch.autocast("cpu"):
            assert_same(explainer(model, images.clone(), TARGETS.clone()).values, expected)
            built_here = copy.deepcopy(model)
            assert next(built_here.parameters()).is_inference()
            assert_same(explainer(built_here, images[:1], TARGETS[:1]).values, expected[:1])


@every_explainer
def test_a_bfloat16_model_is_explained_in_float32(name):
    for explainer, model, images, _ in cases(name):
        maps = explainer(model.bfloat16(), images[:1]).values
        assert maps.dtype == torch.float32
        assert_same(maps, explainer(model.float(), images[:1]).values)


@every_explainer
@pytest.mark.filterwarnings("ignore:.*torch.jit")  # torch.compile imports deprecated code.
def test_a_network_compiled_in_place_runs_eagerly(name):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for explainer, model, images, expected in cases(name):
        graphs = []
        model.network.compile(backend=backend)
        assert_same(explainer(model, images[:1], TARGETS[:1]).values, expected[:1])
        assert not graphs


@every_explainer
def test_gradient_checkpointing_changes_nothing_and_stays_on(name):
    for explainer, model, images, expected in cases(name):
        model.network.set_grad_checkpointing()
        assert_same(explainer(model, images[:1], TARGETS[:1]).values, expected[:1])
        assert model.network.grad_checkpointing


@every_explainer
def test_a_final_softmax_is_taken_off_and_percentages_are_refused(name):
    for explainer, model, images, expected in cases(name):
        model.network.register_forward_hook(lambda _module, _inputs, logits: logits.softmax(1))
        found = explainer(model, images, TARGETS).values
        assert (found - expected).norm() <= 1e-3 * expected.norm()
        model.network.register_forward_hook(lambda _module, _inputs, shares: 100 * shares)
        with pytest.raises(UnsupportedModelError, match="softmax that cannot be taken off"):
            explainer(model, images, TARGETS)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_explainer
def test_a_gpu_gives_the_maps_of_a_cpu_on_the_images_device(name):
    # In float64, since TF32 convolutions move activations across the kinks of ReLUs.
    for explainer, model, images, _ in cases(name):
        expected = explainer(model.double(), images, TARGETS).values
        for inputs in (images, images.cuda()):
            with torch.autocast("cuda"):
                attribution = explainer(model.cuda(), inputs, TARGETS)
            assert attribution.values.device == attribution.targets.device == inputs.device
            assert_same(attribution.values, expected)
