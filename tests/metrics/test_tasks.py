"""Metrics of multi-label and regression models, and of images that are not RGB."""

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, kl_divergence

from lightning_xai import metrics
from lightning_xai.core import Attribution, Classifier, InputError, UnsupportedModelError
from lightning_xai.explainers import GradientSHAP, InputXGradient, IntegratedGradients


def linear(task, channels=1, outputs=3, side=4):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(channels * side**2, outputs))
    network[1].weight.data *= 5
    images = torch.rand(3, channels, side, side)
    return Classifier(network, [0.0] * channels, [1.0] * channels, task=task), images


def removed_in_order(model, images, maps, counts, level):
    """Return the (B, P, C) outputs with the highest pixels set to a level."""
    ranks = maps.flatten(1).argsort(descending=True).argsort().view_as(maps)
    copies = [images.masked_fill(ranks < count, level) for count in counts]
    return torch.stack([model.network(copy) for copy in copies], 1).detach()


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize(
    ("task", "read"), [("multilabel", torch.sigmoid), ("regression", torch.clone)]
)
def test_deletion_follows_the_targets_own_sigmoid_or_value(task, read, channels):
    model, images = linear(task, channels)
    maps = InputXGradient()(model, images, 2)
    outputs = removed_in_order(model, images, maps.values, range(0, 17, 4), 0.449)[..., 2]
    curves = metrics.Deletion(points=5).scores(model, images, maps).curves[:, 0]
    torch.testing.assert_close(curves, read(outputs))


def test_the_mean_of_large_values_does_not_overflow():
    mean = metrics.Deletion()
    for _ in range(3):
        mean.add(torch.tensor([4e9, 2e9, torch.nan]))
    assert float(metrics.ImageMean.compute(mean)) == pytest.approx(3e9)


def test_multi_label_perturbation_reads_each_label_on_its_own():
    model, images = linear("multilabel", side=10)
    maps = InputXGradient()(model, images, 1)
    logits = removed_in_order(model, images, maps.values, range(0, 100, 10), 0.0)
    kl = kl_divergence(
        Bernoulli(logits=logits[:, :1].expand_as(logits)), Bernoulli(logits=logits)
    ).sum(2)
    found = metrics.PositivePerturbation("kl").scores(model, images, maps).curves[:, 0]
    torch.testing.assert_close(found, kl, atol=1e-5, rtol=1e-4)

    labels = torch.tensor([[0.0, 1, 0], [1, 0, 1], [1, 1, 1]])
    right = ((logits[..., 1] > 0) == labels[:, 1:2]).float()
    assert 0 < right.mean() < 1
    found = metrics.PositivePerturbation().scores(model, images, maps, labels).curves[:, 0]
    torch.testing.assert_close(found, right)
    with pytest.raises(InputError, match="rows of 3 labels for a multiclass model"):
        metrics.positive_perturbation(linear("multiclass", side=10)[0], images, maps, labels)


@pytest.mark.parametrize("metric", [metrics.AIC(), metrics.SIC(min_score=0)], ids=["aic", "sic"])
def test_one_label_is_scored_as_the_binary_model_of_its_logit(metric):
    model, images = linear("multilabel", side=16)
    weights = (images[0] - images[0].mean()).flatten()
    model.network[1].weight.data[1], model.network[1].bias.data[1] = weights, -10
    binary = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(256, 1)), [0.0], [1.0])
    binary.network[1].weight.data[0], binary.network[1].bias.data[0] = weights, -10
    maps = InputXGradient()(model, images[:1], 1)
    found = metric.scores(model, images[:1], maps).values
    assert 0 < found < 1
    torch.testing.assert_close(found, metric.scores(binary, images[:1], maps).values)


@pytest.mark.parametrize(
    "metric",
    [
        metrics.AverageDrop(),
        metrics.AverageIncrease(),
        metrics.AIC(),
        metrics.SIC(),
        metrics.PositivePerturbation("probability"),
        metrics.NegativePerturbation("kl"),
    ],
    ids=repr,
)
def test_metrics_of_probabilities_refuse_a_regression(metric):
    model, images = linear("regression")
    maps = Attribution(torch.rand(3, 1, 4, 4), torch.zeros(3, 1, dtype=torch.long))
    with pytest.raises(UnsupportedModelError, match="no meaning for a regression model"):
        metric.scores(model, images, maps)


def test_baselines_must_have_the_models_channels():
    model, images = linear("regression", channels=1, outputs=1)
    total = IntegratedGradients(baseline=0.25)(model, images).values.sum((1, 2, 3))
    torch.testing.assert_close(total, (model(images) - model(0 * images + 0.25))[:, 0].detach())
    for explainer in (
        IntegratedGradients(baseline=(0.1, 0.2, 0.3)),
        GradientSHAP(baselines=torch.rand(2, 3, 4, 4)),
    ):
        with pytest.raises(InputError, match="channel"):
            explainer(model, images)
    with pytest.raises(InputError, match=r"Give \(B, 1, H, W\)"):
        InputXGradient()(model, images.expand(-1, 3, -1, -1))
