import copy
import time

import torch
from torch import nn

from lightning_xai.core import Classifier
from lightning_xai.core.sharing import digest, metered, shared, sharing


def classifier():
    return Classifier(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)))


def test_a_result_is_kept_for_one_model_and_one_block_only():
    model, numbers = classifier(), iter(range(9))
    renormalised = Classifier(model.network, mean=(0.5, 0.5, 0.5))
    with sharing(model):
        models = [model, copy.copy(model), copy.deepcopy(model), renormalised, model]
        assert [shared(one, "key", numbers.__next__) for one in models] == [0, 0, 1, 2, 0]
    assert shared(model, "key", numbers.__next__) == 3


def test_a_reused_result_is_billed_at_its_first_cost():
    model = classifier()

    def work():
        time.sleep(0.02)
        return model(torch.rand(3, 3, 2, 2))

    with sharing(model):
        with metered() as first:
            shared(model, "key", work)
        with metered() as second:
            shared(model, "key", work)
    assert first.passes == second.passes == 3
    assert second.seconds >= 0.02


def test_a_digest_tells_values_shapes_and_types_apart_but_not_layouts():
    values = torch.arange(6).view(2, 3)
    others = [values + 1, values.view(3, 2), values.int(), values > 2, values[0, 0]]
    assert len({digest(values), *map(digest, others)}) == 6
    assert digest(values.T.contiguous().T) == digest(values)


def test_a_meter_pays_for_each_piece_once_however_it_is_reached():
    model = classifier()

    def inner():
        return shared(model, "inner", lambda: model(torch.rand(3, 3, 2, 2)))

    def outer():
        return shared(model, "outer", lambda: (inner(), model(torch.rand(4, 3, 2, 2))))

    with sharing(model):
        for order in ((inner, outer, inner), (outer, inner, outer), (inner, outer)):
            with metered() as cost:
                for work in order:
                    work()
            assert cost.passes == 7
