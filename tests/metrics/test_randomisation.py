import copy
import gc
import weakref

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine
from scipy.stats import pearsonr, spearmanr
from torch import nn

from lightning_xai.core import Classifier, Explainer, InputError, UnsupportedModelError
from lightning_xai.core.explainer import frozen_eval
from lightning_xai.core.sharing import sharing
from lightning_xai.explainers import VAR, Edges, GradCAM, InputXGradient
from lightning_xai.metrics import Randomisation, randomisation
from lightning_xai.metrics.randomisation import similarities
from lightning_xai.models.cascade import cascade, reinitialised, stages
from tests.explainers.subjects import resnet, vit
from tests.metrics.planted import convnet

ORACLES = {
    "spearman": lambda a, b: spearmanr(a, b).statistic,
    "pearson": lambda a, b: pearsonr(a, b).statistic,
    "cosine": lambda a, b: 1 - cosine(a, b),
}


class Watched(Explainer):
    """Input×Gradient that counts its calls, and gives an empty map on those listed."""

    def __init__(self, empty=()):
        self.calls, self.empty = 0, empty

    def attribute(self, model, images, targets):
        self.calls += 1
        return InputXGradient().attribute(model, images, targets) * (self.calls not in self.empty)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused, self.body = nn.Linear(5, 3), nn.Linear(2, 2), nn.Linear(48, 5)
        self.gate = nn.Parameter(torch.full((5,), 7.0))

    def forward(self, inputs):
        return self.head(self.body(inputs.flatten(1)).tanh() * self.gate)


def tiny_convnext():
    return timm.create_model("convnext_atto", depths=(1, 1, 2, 1), dims=(8,) * 4, num_classes=3)


@pytest.mark.parametrize("similarity", ORACLES)
@given(seed=st.integers(0, 2**31), levels=st.sampled_from([2, 5, 1000]))
def test_similarities_equal_scipys_with_and_without_ties(similarity, seed, levels):
    torch.manual_seed(seed)
    values = torch.randint(levels, (3, 2, 5, 8)) - 1.0
    flat = values.flatten(2).double().numpy()
    expected = [[ORACLES[similarity](flat[0, k], each[k]) for each in flat] for k in range(2)]
    np.testing.assert_allclose(similarities(values, similarity), expected, atol=1e-6)


@pytest.mark.parametrize("negatives", ["keep", "abs"])
def test_the_curve_matches_loading_new_weights_layer_by_layer(negatives):
    model, images, explainer = convnet(), torch.rand(1, 3, 8, 8), InputXGradient()
    attribution = explainer(model, images, 1)
    fresh, damaged = reinitialised(model.network, 3), copy.deepcopy(model)
    view = torch.abs if negatives == "abs" else torch.clone
    expected = [1.0]
    for layers in ("7", "3", "01"):
        new = {name: tensor for name, tensor in fresh.items() if name[0] in layers}
        damaged.network.load_state_dict(new, strict=False)
        pair = (attribution, explainer(damaged, images, 1))
        expected.append(spearmanr(*(view(each.values).flatten() for each in pair)).statistic)
    metric = Randomisation(negatives=negatives, seed=3)
    scores = metric.scores(model, images, attribution, explainer)
    assert scores.curves[0, 0].tolist() == pytest.approx(expected, abs=1e-6)
    assert scores.points.tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert scores.values.item() == pytest.approx(np.mean(expected[1:]), abs=1e-6)


def test_an_edge_detector_stays_at_one_and_a_gradient_falls():
    model, images = vit(), torch.rand(1, 3, 32, 48)
    assert randomisation(model, images, Edges()(model, images), Edges()) == pytest.approx(1)
    gradient = InputXGradient()
    assert randomisation(model, images, gradient(model, images), gradient).abs() < 0.3


@pytest.mark.parametrize("similarity", ORACLES)
def test_an_empty_map_is_missing_and_does_not_pass(similarity):
    model, images = convnet(), torch.rand(1, 3, 8, 8)

    def scores(*empty):
        explainer = Watched(empty)
        return Randomisation(similarity).scores(model, images, explainer(model, images), explainer)

    whole, gap = scores(), scores(3)
    assert gap.curves[0, 0].isnan().tolist() == [False, False, True, False]
    assert gap.values.item() == pytest.approx(whole.curves[0, 0, [1, 3]].mean().item())
    assert scores(1).values.isnan().all()
    assert scores(2, 3, 4).values.isnan().all()


def test_var_keeps_the_classes_that_the_trained_model_suggests():
    model, images = convnet(classes=12), torch.rand(1, 3, 8, 8)
    ranking = model(images)[0].argsort(descending=True).tolist()
    free, fixed = VAR(InputXGradient()), VAR(InputXGradient(), classes=[*ranking[:2], ranking[-1]])
    before = free(model, images)
    curves = [Randomisation().scores(model, images, before, each).curves for each in (free, fixed)]
    assert torch.equal(*curves)
    with frozen_eval(model) as ready:
        damaged = cascade(ready, images, 0)[0]
        unpinned, pinned = (each(damaged, images, ranking[0]).values for each in (free, fixed))
    assert not torch.equal(unpinned, pinned)


def test_the_three_similarities_share_one_cascade():
    model, images, explainer = convnet(), torch.rand(1, 3, 8, 8), Watched()
    with sharing(model):
        attribution = explainer(model, images)
        for similarity in ORACLES:
            randomisation(model, images, attribution, explainer, similarity=similarity)
    assert explainer.calls == 1 + 3


def test_copies_are_made_once_follow_training_and_end_with_the_model():
    model, images, explainer = convnet(), torch.rand(1, 3, 8, 8), GradCAM()

    def head_copy(seed=0):
        with frozen_eval(model) as ready:
            return cascade(ready, images, seed)[0].network

    first, state = head_copy(), torch.get_rng_state()
    assert head_copy() is first
    model.network[0].weight.data.neg_()
    model.network[1].running_mean = torch.full((6,), 0.2)
    attribution = explainer(model, images, [[0, 1, 2, 3]])
    found, anew = (
        Randomisation().scores(each, images, attribution, explainer).curves
        for each in (model, copy.deepcopy(model))
    )
    assert found[..., 1:].isfinite().any()
    torch.testing.assert_close(found, anew, equal_nan=True)
    assert not torch.equal(head_copy(1)[-1].weight, first[-1].weight)
    assert torch.equal(state, torch.get_rng_state())
    kept = weakref.ref(head_copy())
    model = None
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize(
    ("make", "size", "expected"),
    [
        (
            lambda: resnet().network,
            (32, 32),
            ["conv1 bn1", "layer1.0", "layer2.0", "layer3.0", "layer4.0", "fc"],
        ),
        (
            lambda: nn.Sequential(vit().network),
            (32, 48),
            ["0.patch_embed 0.cls_token 0.pos_embed", "0.blocks.0", "0.blocks.1 0.norm", "0.head"],
        ),
        (HeadFirst, (4, 4), ["body gate unused", "head"]),
    ],
)
def test_a_stage_is_a_block_in_the_order_of_running(make, size, expected):
    network = make().eval()
    names = [*dict(network.named_parameters()), *dict(network.named_buffers())]
    wanted = [[n for n in names if n.startswith(tuple(stage.split()))] for stage in expected]
    assert stages(network, torch.rand(1, 3, *size)) == wanted


@pytest.mark.parametrize(
    "make", [lambda: resnet().network, lambda: vit().network, tiny_convnext, HeadFirst]
)
def test_new_weights_owe_nothing_to_the_old_and_switch_no_branch_off(make):
    network, other = make(), make()
    for parameter in other.parameters():
        parameter.data += 1
    fresh = reinitialised(network, 0)
    torch.testing.assert_close(fresh, reinitialised(other, 0), rtol=0, atol=0)
    for name, _ in network.named_parameters():
        if "bias" not in name and "cls_token" not in name:
            assert fresh[name].abs().max() > 1e-3, name


def test_timms_own_scheme_is_used():
    weights = reinitialised(resnet().network, 0)["conv1.weight"]
    assert weights.std().item() == pytest.approx((2 / (64 * 49)) ** 0.5, rel=0.05)


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # Deprecated, but such files are still about.
def test_what_cannot_be_randomised_or_compared_is_refused():
    images, edges = torch.rand(1, 3, 8, 8), Edges()
    scripted = nn.Sequential(nn.Flatten(), torch.jit.script(nn.Linear(192, 3)))
    for network, cause in ((nn.Flatten(), "no parameters"), (scripted, "TorchScript")):
        model = Classifier(network)
        with pytest.raises(UnsupportedModelError, match=cause):
            randomisation(model, images, edges(model, images), edges)
    model = convnet()
    with pytest.raises(InputError, match="not resized"):
        randomisation(model, images, edges(model, images).resized((4, 4)), edges)
