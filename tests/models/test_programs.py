"""Exported programs, TorchScript and ONNX give what the network that they were made from gives."""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

from lightning_xai import InputError, load_classifier
from lightning_xai.core import CheckpointError, UnsupportedModelError
from lightning_xai.core.runner import frozen_eval
from lightning_xai.evaluation.registry import default_name
from lightning_xai.explainers import LRP, GradCAM, GuidedBackprop, Occlusion, Saliency
from lightning_xai.models.cascade import cascade
from lightning_xai.models.identity import weights_hash

# Users still have TorchScript files, and ONNX files from the exporter that is built on it.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:.*(legacy TorchScript|feature will be removed)"
)


class Net(nn.Module):
    def __init__(self, channels=3, activation=nn.ReLU, ending=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(channels, 6, 3, 2, 1), nn.BatchNorm2d(6), activation())
        self.block = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1), activation(inplace=True))
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 4), ending or nn.Identity())
        self.stem[1].running_mean.normal_(0, 0.1)
        self.eval()

    def forward(self, x):
        pooled = F.adaptive_avg_pool2d(self.block(self.stem(x)), 1)
        return self.head(pooled.view(x.size(0), -1))


OCCLUSION = Occlusion(window=8, stride=8)


def images(count=3, channels=3, size=(16, 24)):
    return torch.rand(count, channels, *size, generator=torch.Generator().manual_seed(count))


def as_pt2(network, example):
    torch.export.save(export(network, (example,)), "net.pt2")
    return "net.pt2"


def as_script(network, _):
    torch.jit.script(network).save("net.pt")
    return "net.pt"


def as_trace(network, example):
    torch.jit.trace(network, example).save("net.pt")
    return "net.pt"


def as_frozen(network, _):
    return torch.jit.freeze(torch.jit.script(network))


def as_onnx(network, example, **options):
    torch.onnx.export(network, (example,), "net.onnx", dynamo=False, **options)
    return "net.onnx"


def as_pickle(network, _):
    torch.save(network, "net.pt")
    return "net.pt"


def as_program(network, example):
    return export(network, (example,))


def as_open_module(network, example):
    return export(network, (example,), dynamic_shapes=({0: Dim.DYNAMIC},)).module()


GRAPHS = [as_pt2, as_script, as_trace, as_frozen, as_onnx]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(source, **options):
    return load_classifier(source, trust_code=True, **options)


def assert_same(found, right):
    assert right.abs().max() > 0
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4 * right.abs().max().item())


def assert_same_maps(explainer, model, network, x):
    right = explainer(load_classifier(network), x, 1).values
    assert_same(explainer(model, x, 1).values, right)


@pytest.mark.parametrize("form", [*GRAPHS, as_pickle, as_program, as_open_module])
def test_logits_and_maps_are_the_networks_for_any_number_of_images(form):
    network, x = Net(channels=1), images(3, 1)
    model = load(form(network, images(2, 1)))
    assert model.channels == 1
    for count in (1, 2, 3):
        assert_same(model(x[:count]), network(x[:count]))
    assert_same_maps(OCCLUSION if form is as_onnx else Saliency(), model, network, x)
    for again in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert weights_hash(again) == weights_hash(model)
        assert_same(again(x), network(x))


@pytest.mark.parametrize("batch", [1, 2])
def test_an_exported_program_has_the_networks_layers(batch):
    network = Net()
    model = load(as_pt2(network, images(batch)))
    assert model.image_size == (16, 24)
    for explainer in GradCAM(), GradCAM("stem"), GuidedBackprop(), LRP():
        assert_same_maps(explainer, model, network, images())
    with frozen_eval(model) as ready:
        stages = cascade(ready, images(1), 0)
        changed = [
            not torch.equal(s.network.stem.get_parameter("0.weight"), network.stem[0].weight)
            for s in stages
        ]
    assert changed == [False, False, True]


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {}), ("test_vit", {"img_size": 48})])
def test_grad_cam_on_an_exported_timm_model(name, options):
    network, x = timm.create_model(name, num_classes=4, **options).eval(), images(size=(48, 48))
    model = load(as_program(network, x[:2]))
    right = GradCAM()(load_classifier(network, mean=[0] * 3, std=[1] * 3), x, [[0, 1, 2, 3]] * 3)
    assert_same(GradCAM()(model, x, right.targets).values, right.values)


class FixedBatch(Net):
    """The batch's size is written into a reshape's second axis."""

    def forward(self, x):
        features = self.block(self.stem(x)).mean((2, 3)).T
        return self.head(features.reshape(8, 2).T)


@pytest.mark.parametrize("form", [as_program, as_trace, as_onnx])
def test_a_batch_that_cannot_be_lifted_is_filled(form):
    model = load(form(FixedBatch(), images(2)))
    assert_same(model(images(3)), Net()(images(3)))
    if form is not as_onnx:
        assert_same_maps(Saliency(), model, Net(), images(3))
    with pytest.raises(UnsupportedModelError):
        GradCAM().require_fit(model)


def test_decomposed_activations_are_not_guided_in_part():
    program = as_program(Net(activation=nn.SiLU), images(2)).run_decompositions()
    assert_same_maps(GradCAM(), load(program), Net(activation=nn.SiLU), images())
    with pytest.raises(UnsupportedModelError):
        GuidedBackprop().require_fit(load(program))


@pytest.mark.parametrize("form", GRAPHS)
@pytest.mark.parametrize(
    ("ending", "task"), [(nn.Softmax(1), "multiclass"), (nn.Sigmoid(), "multilabel")]
)
def test_a_final_activation_is_taken_off(form, ending, task):
    network, x = Net(ending=ending), images()
    model = load(form(network, x[:2]), image_size=(16, 24))
    explainer = OCCLUSION if form is as_onnx else Saliency()
    assert_same_maps(explainer, model, load_classifier(Net(), task=task), x)
    with frozen_eval(model) as ready:
        assert ready.task == task
        assert_same(ready(x), Net()(x))
        assert_same(ready.predictions(ready(x)), network(x))


@pytest.mark.parametrize("form", [as_program, as_script, as_onnx])
def test_a_regression_keeps_its_sigmoid(form):
    network, x = Net(ending=nn.Sigmoid()), images()
    with frozen_eval(load(form(network, x), task="regression", image_size=(16, 24))) as ready:
        assert_same(ready(x), network(x))


class Then(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.net, self.ending = Net(), ending
        self.eval()

    def forward(self, x):
        return self.ending(self.net(x))


@pytest.mark.parametrize(
    ("form", "ending", "right"),
    [
        (as_onnx, lambda z: (z.sigmoid(), z.argmax(1)), torch.sigmoid),
        (as_onnx, lambda z: (z.softmax(1), z.argmax(1)), nn.Softmax(1)),
        (as_onnx, lambda z: (z[..., None] * z[:, None], z.sigmoid()), torch.sigmoid),
        (as_onnx, lambda z: z.double().sigmoid().float(), torch.sigmoid),
        (as_onnx, lambda z: z[..., None, None].softmax(1).flatten(1), nn.Softmax(1)),
        (as_onnx, lambda z: z * z.sigmoid(), lambda z: F.silu(z).softmax(1)),
        (as_trace, lambda z: z[..., None].sigmoid().squeeze(2), torch.sigmoid),
    ],
)
def test_an_activation_is_found_among_outputs_and_behind_casts(form, ending, right):
    x = images()
    with frozen_eval(load(form(Then(ending), x[:1]))) as ready:
        assert_same(ready.predictions(ready(x)), right(Net()(x)))


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z.sigmoid()[:, :3],
        lambda z: z.softmax(1)[:, 1:2],
        lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
        lambda z: z.view(-1, 2, 2).softmax(2).flatten(1),
    ],
)
def test_onnx_probabilities_are_never_read_as_logits(ending):
    path, x = as_onnx(Then(ending), images(1)), images()
    with pytest.raises(UnsupportedModelError, match="cannot be taken off"):
        load(path)
    assert_same(load(path, task="regression")(x), Then(ending)(x))


def test_the_users_torchscript_is_left_as_it_was():
    script = torch.jit.script(Net(ending=nn.Softmax(1)).train())
    assert_same_maps(Saliency(), load_classifier(script), Net(), images())
    assert script.training
    assert_same(script(images()).sum(1), torch.ones(3))


@pytest.mark.parametrize("form", GRAPHS)
def test_the_hash_of_the_weights_tells_graphs_apart(form):
    def hashed(network):
        return weights_hash(load(form(network, images(2))))

    trained = Net()
    trained.head[1].bias.data += 1
    assert hashed(Net()) == hashed(Net())
    assert len({hashed(Net()), hashed(Net(activation=nn.ELU)), hashed(trained)}) == 3


class ChannelsLast(Net):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


@pytest.mark.parametrize("form", [as_onnx, as_program])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_input_with_its_channels_last(form, channels):
    x = images(3, channels)
    model = load(form(ChannelsLast(channels), x[:1].permute(0, 2, 3, 1).contiguous()))
    assert (model.channels, model.image_size) == (channels, (16, 24))
    assert_same(model(x), Net(channels)(x))


def test_onnx_equals_its_runtime_and_gets_only_methods_without_gradients():
    import onnxruntime

    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "b", 2: "h", 3: "w"}}}
    path, x = as_onnx(Net(), images(1), **axes), images()
    assert "224×224" in " ".join(load_classifier(path).assumptions)
    model = load_classifier(path, image_size=(16, 24), mean=[0.5] * 3, std=[0.25] * 3)
    (right,) = onnxruntime.InferenceSession(path).run(None, {"x": (4 * x - 2).numpy()})
    np.testing.assert_allclose(model(x), right, atol=1e-6)
    for explainer in Saliency(), GradCAM(), GuidedBackprop(), LRP():
        with pytest.raises(UnsupportedModelError), frozen_eval(model) as ready:
            explainer.require_fit(ready)
    assert default_name(model) == "occlusion"


class Outputs(Net):
    def forward(self, x):
        return {"features": self.stem(x), "logits": super().forward(x)}


def test_named_outputs_keep_their_names():
    names = {"output_names": ["features", "logits"]}
    for source in as_program(Outputs(), images(2)), as_onnx(Outputs(), images(2), **names):
        assert_same(load(source)(images()), Net()(images()))


class Placed(Net):
    def forward(self, x):
        scale = torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
        return super().forward(x) * scale + torch.arange(4, device=x.device)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", [as_program, as_trace])
def test_tensors_that_a_graph_makes_follow_it_to_another_device(form):
    model = load(form(Placed(), images(2)))
    assert_same(model(images()), Placed()(images()))
    assert model.to("meta")(images().to("meta")).device.type == "meta"


def test_a_program_inside_a_module():
    network = nn.Sequential(as_program(Net(), images(1)).module(), nn.Identity())
    assert_same_maps(Saliency(), load_classifier(network), Net(), images())


def test_a_size_is_open_only_as_far_as_it_was_exported():
    class Branching(Net):
        def forward(self, x):
            return super().forward(x if x.shape[2] > 12 else -x)

    model = load(export(Branching(), (images(2),), dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},)))
    assert_same(model(images(size=(20, 20))), Net()(images(size=(20, 20))))
    with pytest.raises(InputError, match="image_size"):
        model(images(size=(10, 20)))


@pytest.mark.parametrize("form", [as_program, as_onnx])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 32}, "16×24, and cannot take 32×32"),
        ({"mean": [0], "std": [1]}, "3 channels"),
    ],
)
def test_settings_that_contradict_the_input_are_refused(form, options, message):
    with pytest.raises(InputError, match=message):
        load(form(Net(), images(1)), **options)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", [as_program, as_trace])
@pytest.mark.parametrize(("part", "layer"), [("stem", "BatchNorm"), ("head", "dropout")])
def test_a_graph_from_training_mode_is_refused(form, part, layer):
    network = Net()
    network.get_submodule(part).train()
    with pytest.raises(UnsupportedModelError, match=f"training mode.*{layer}"):
        load(form(network, images(1)))


class TwoInputs(Net):
    def forward(self, x, age):
        return self.stem(x).mean((2, 3)) + age


def test_volumes_and_second_inputs_are_refused_with_the_way_to_wrap_them():
    volume = nn.Sequential(nn.Conv3d(1, 2, 4), nn.Flatten()).eval()
    for form in as_program, as_trace, as_onnx:
        with pytest.raises(UnsupportedModelError, match=r"volume.*Wrap"):
            load(form(volume, torch.rand(1, 1, 4, 4, 4)))
    inputs = images(1), torch.rand(1, 1)
    torch.onnx.export(TwoInputs(), inputs, "two.onnx", dynamo=False)
    for source in export(TwoInputs(), inputs), torch.jit.script(TwoInputs()), "two.onnx":
        with pytest.raises(UnsupportedModelError, match=r"2 inputs.*Wrap"):
            load(source)


@pytest.mark.parametrize("form", [as_pt2, as_script, as_pickle])
def test_a_file_that_can_run_code_is_not_opened_unasked(form, monkeypatch):
    path = form(Net(), images(1))
    for loader in "torch.load", "torch.jit.load", "torch.export.load":
        monkeypatch.setattr(loader, lambda *_, **__: pytest.fail("The file was opened."))
    with pytest.raises(CheckpointError, match="--trust_code"):
        load_classifier(path)
    with pytest.raises(InputError, match="true or false"):
        load_classifier(path, trust_code="false")


@pytest.mark.parametrize("form", [as_pt2, as_script, as_onnx])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_named(form, share):
    path = Path(form(Net(), images(1)))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(CheckpointError, match=rf"{path.name}.*again"):
        load(path)


def test_onnx_without_its_extra_names_the_command(monkeypatch):
    path = as_onnx(Net(), images(1))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"pip install 'lightning_xai\[onnx\]'"):
        load_classifier(path)
