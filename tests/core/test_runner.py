import copy
import logging
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_xai import Explainer, InputError, ModelRunner
from lightning_xai.core.batching import PassQueue
from lightning_xai.core.hardware import default_batch_size
from lightning_xai.core.sharing import sharing
from lightning_xai.explainers import RISE, VAR, InputXGradient, IntegratedGradients, Occlusion
from lightning_xai.explainers.gradients import ChannelExplainer
from lightning_xai.metrics import AverageDrop, Deletion, NegativePerturbation
from tests.explainers.subjects import pass_sizes
from tests.metrics.planted import convnet

METHODS = [IntegratedGradients(steps=6), Occlusion(), RISE(masks=9), VAR(InputXGradient())]
METRICS = [Deletion(points=5), NegativePerturbation("kl"), AverageDrop()]


class Cramped(nn.Module):
    """Has memory for only so many images."""

    def __init__(self, network, room, error):
        super().__init__()
        self.network, self.room, self.error = network, room, error

    def forward(self, images):
        if len(images) > self.room:
            raise self.error
        return self.network(images)


def everything(model, images):
    maps = [method(model, images) for method in METHODS]
    scores = [metric.scores(model, images, maps[0]).values for metric in METRICS]
    return [one.values for one in maps] + scores


def assert_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max() + 1e-7


@pytest.mark.parametrize("batch_size", [2, 3, 7, 64])
def test_the_batch_size_bounds_every_pass_and_changes_results_only_by_rounding(batch_size):
    model, images = convnet(), torch.rand(5, 3, 16, 16)
    with ModelRunner(model, 1):
        alone = everything(model, images)
    with ModelRunner(model, batch_size), pass_sizes(model) as sizes:
        assert_agree(everything(model, images), alone)
    assert batch_size // 2 < max(sizes) <= batch_size


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_the_batch_halves_until_it_fits_and_says_so(error, caplog):
    model, images = convnet(), torch.rand(5, 3, 16, 16)
    cramped = copy.deepcopy(model)
    cramped.network = Cramped(model.network, 5, error)
    with ModelRunner(cramped, 32) as runner, caplog.at_level(logging.WARNING):
        assert_agree(everything(cramped, images), everything(model, images))
        assert runner.batch_size_for(images) == 4
    assert caplog.messages[-1] == "Out of memory at a batch size of 8. Going on with 4."


def test_other_errors_are_not_tried_again_nor_is_one_image():
    sizes = []

    def fail(size, error):
        sizes.append(size)
        raise error

    images = torch.rand(1, 3, 4, 4)
    with pytest.raises(RuntimeError, match="shapes"):
        ModelRunner(convnet(), 4).retrying(lambda n: fail(n, RuntimeError("shapes")), images)
    with pytest.raises(torch.OutOfMemoryError):
        ModelRunner(convnet(), 4).retrying(lambda n: fail(n, torch.OutOfMemoryError()), images)
    assert sizes == [4, 4, 2, 1]


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "8"])
def test_a_batch_size_is_a_whole_number(size):
    with pytest.raises(InputError, match="batch_size"):
        ModelRunner(convnet(), size)


def test_the_default_batch_suits_the_memory_of_a_gpu_and_the_size_of_the_images(monkeypatch):
    class Properties:
        total_memory = 80 * 2**30

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Properties)
    gpu = torch.device("cuda")
    assert [default_batch_size(gpu, side**2) for side in (32, 224, 448, 9000)] == [1024, 256, 64, 1]
    Properties.total_memory = 8 * 2**30
    assert default_batch_size(gpu, 224**2) == 32


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 8))
def test_a_queue_fills_every_pass_but_the_last_and_gives_each_job_its_own_rows(counts, batch_size):
    sizes, jobs = [], [torch.rand(count, 3, 2, 2) for count in counts]

    def forward(images):
        sizes.append(len(images))
        return images.flatten(1)

    queue = PassQueue(ModelRunner(convnet(), batch_size), forward, jobs[0])
    results = [queue.submit(len(job), job.__getitem__, lambda logits, _: logits) for job in jobs]
    for job, result in zip(jobs, results, strict=True):
        assert torch.equal(result(), job.flatten(1))
    assert sum(sizes) == sum(counts)
    assert set(sizes[:-1]) <= {batch_size}


def test_a_result_is_kept_for_equal_inputs_until_the_runner_is_cleared():
    model, numbers, images = convnet(), iter(range(9)), torch.rand(1, 3, 2, 2)

    def ask(of, tensor):
        return ModelRunner.of(of).cached("key", [tensor], numbers.__next__)

    with ModelRunner(model) as runner:
        assert [ask(model, images), ask(model, images.clone())] == [0, 0]
        assert ask(copy.deepcopy(model), images) == 1
        assert ask(model, images.mul_(0.5)) == 2
        runner.clear()
        assert ask(model, images) == 3
    assert [ask(model, images), ask(model, images)] == [4, 5]


def test_a_profile_reuses_nothing_and_leaves_out_what_is_set_up_once():
    model, images = convnet(), torch.rand(3, 3, 8, 8)
    with ModelRunner(model) as runner:
        runner.cached("key", [], lambda: model(images))
        with runner.profile() as cost:
            runner.cached("key", [], lambda: model(images))
            started = time.perf_counter()
            runner.once("set-up", lambda: (time.sleep(0.5), model(images)))
            spent = time.perf_counter() - started
    assert cost.passes == 3
    assert 0 < cost.seconds < spent


def test_a_block_leaves_the_model_without_a_runner_even_after_an_error():
    model = convnet()
    with pytest.raises(KeyError), ModelRunner(model) as outer, sharing(model) as inner:
        raise KeyError(inner is outer)
    assert inner is outer
    assert model.runner is None


class Brightness(Explainer):
    def __init__(self, over):
        self.over, self.sizes = over, []

    def attribute(self, model, images, targets):
        self.sizes.append(len(images))
        return images[:, :1] / images[:, :1].amax(self.over, keepdim=True)


@pytest.mark.parametrize("brightest", [0, 1, 3])
def test_a_users_method_gets_batches_only_if_it_keeps_their_images_apart(brightest, caplog):
    model, images = convnet(), torch.rand(4, 3, 8, 8) / 2
    images[brightest] *= 2
    apart, mixing = Brightness((1, 2, 3)), Brightness((0, 1, 2, 3))
    with ModelRunner(model) as runner:
        for _ in range(2):
            runner.clear()
            assert torch.equal(mixing(model, images, 0).values, apart(model, images, 0).values)
    assert apart.sizes == [1, 1, 4, 4]
    assert mixing.sizes[-8:] == [1] * 8
    assert [text.split()[:5] for text in caplog.messages] == [
        ["Brightness", "gives", "an", "image", "other"]
    ]


class FirstTarget(Explainer):
    def attribute(self, model, images, targets):
        return images[:, [int(targets[0, 0])]]


class OnlyTarget(Explainer):
    def attribute(self, model, images, targets):
        return images[:, [targets.item()]]


@pytest.mark.parametrize("kind", [FirstTarget, OnlyTarget])
def test_a_users_method_for_one_image_gives_each_image_its_own_class(kind, caplog):
    model, images, explainer = convnet(), torch.rand(4, 3, 8, 8), kind()
    with ModelRunner(model):
        for targets in ([1, 1, 1, 1], [1, 1, 2, 1]):
            found = explainer(model, images, targets).values[:, 0]
            assert torch.equal(found, images[range(4), targets])
    assert len(caplog.messages) == 1


def test_a_users_method_inside_var_cannot_change_what_other_methods_see():
    class InPlace(ChannelExplainer):
        def attribute_channels(self, model, images, targets):
            return images.sub_(0.5)[:, None] * (1 + targets[..., None, None, None])

    model, images = convnet(), torch.rand(3, 3, 8, 8)
    expected = InputXGradient()(model, images, 0).values
    with ModelRunner(model) as runner:
        shared = runner.adopt(images.clone())
        VAR(InPlace(), preset="code", threshold=0)(model, shared, 0)
        assert torch.equal(shared, images)
        assert torch.equal(InputXGradient()(model, shared, 0).values, expected)
