import pytest
import torch
from torchmetrics import MeanMetric, MetricCollection

from lightning_xai.core import Attribution, Classifier
from lightning_xai.explainers import Edges
from lightning_xai.metrics import PointingGame, RegionRecall, Sparsity, randomisation


def maps(*values):
    return Attribution(torch.tensor(values).view(1, 1, 1, -1), torch.tensor([[0]]))


def test_a_collection_gives_each_metric_only_its_own_inputs():
    collection = MetricCollection({"sparsity": Sparsity(), "loss": MeanMetric()})
    collection.update(attribution=maps(1.0, 0.0), value=3.0)
    assert collection.compute() == {"sparsity": 0.5, "loss": 3}


def test_metrics_that_agree_on_the_first_batch_stay_apart():
    collection = MetricCollection([PointingGame(blur=False), RegionRecall(blur=False)])
    masks = torch.tensor([True, False]).view(1, 1, 1, 2)
    for attribution in (maps(2.0, 1.0), maps(1.0, 2.0)):
        collection.update(attribution=attribution, masks=masks)
    assert collection.compute() == {"PointingGame": pytest.approx(0.5), "RegionRecall": 1}


def test_randomising_the_model_says_nothing_of_a_method_with_its_own_network():
    model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
    images, explainer = torch.rand(1, 3, 4, 4), Edges()
    explainer.own_network = True
    assert randomisation(model, images, explainer(model, images), explainer).isnan().all()
