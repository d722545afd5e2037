"""A tiny model from each source, beside a plain twin with the same weights.

Each source learns its task in its own way: from a config, from a last layer, or from the user.
"""

import copy
import re
import sys
from pathlib import Path

import peft
import timm
import torch
import torchvision
import transformers
from timm.models.resnet import BasicBlock, ResNet
from torch import nn

import lightning_xai as lx
from lightning_xai.models.loading.zero_shot import ZeroShot
from tests.models import other_vits
from tests.models.other_vits import scrambled, timm_vit

RGB = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
GREY = {"mean": [0.5], "std": [0.25]}
PROBLEMS = {
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


class Scanner(nn.Module):
    """Takes one channel, and returns its features beside what its last activation gives."""

    def __init__(self, task=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(1, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU(inplace=True))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 5)
        self.ending = {"multiclass": nn.Softmax(1), "multilabel": nn.Sigmoid()}.get(
            task, nn.Identity()
        )
        scrambled(self).eval()

    def forward(self, images):
        return self.ending(self.head(self.pool(self.block(self.stem(images))).flatten(1)))


class WithFeatures(Scanner):
    def forward(self, images):
        features = self.block(self.stem(images))
        return features, self.ending(self.head(self.pool(features).flatten(1)))


def _scanner(source, task, **options):
    stated = {"task": task} if task == "regression" else {}
    model = lx.load_classifier(source, **GREY, image_size=16, **stated, **options)
    return model, lx.Classifier(Scanner(), **GREY, image_size=(16, 16))


def factory(task):
    name = f"scanner_{task}"
    lines = (
        f"from {__name__} import WithFeatures\n\ndef build():\n    return WithFeatures({task!r})\n"
    )
    Path(f"{name}.py").write_text(lines)
    try:
        return _scanner(f"{name}:build", task)
    finally:
        sys.modules.pop(name, None)


def exported(task):
    program = torch.export.export(Scanner(task), (torch.rand(2, 1, 16, 16),))
    torch.export.save(program, "net.pt2")
    return _scanner("net.pt2", task, trust_code=True)


def scripted(task):
    torch.jit.script(Scanner(task)).save("net.pt")
    return _scanner("net.pt", task, trust_code=True)


def onnx(task):
    torch.onnx.export(Scanner(task), (torch.rand(1, 1, 16, 16),), "net.onnx", dynamo=False)
    return _scanner("net.onnx", task)


def _resnet(network):
    torch.manual_seed(0)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0, 0.1)
    return lx.Classifier(network.eval(), **RGB, image_size=(64, 64))


def timm_file(task):
    twin = _resnet(timm.create_model("test_resnet", num_classes=5))
    torch.save(twin.network.state_dict(), "weights.pt")
    options = {"architecture": "test_resnet", "image_size": 64, "task": task}
    return lx.load_classifier("weights.pt", **RGB, **options), twin


def torchvision_cnn(task):
    twin = _resnet(ResNet(BasicBlock, (1, 1, 1, 1), num_classes=5))
    network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5).eval()
    network.load_state_dict(twin.network.state_dict())
    return lx.load_classifier(network, **RGB, image_size=64, task=task), twin


def _saved(network, task, side):
    network.config.problem_type = PROBLEMS[task]
    network.save_pretrained("saved")
    size = {"height": side, "width": side}
    processor = transformers.ViTImageProcessor(
        image_mean=RGB["mean"], image_std=RGB["std"], size=size
    )
    processor.save_pretrained("saved")
    return lx.load_classifier("saved")


def hub_cnn(task):
    widths = (64, 8, 8, 16)
    twin = _resnet(ResNet(BasicBlock, (1, 1, 1, 1), num_classes=5, channels=widths))
    shape = {"hidden_sizes": widths, "depths": [1] * 4, "layer_type": "basic", "num_labels": 5}
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape))
    names = {
        r"^conv1": "resnet.embedder.embedder.convolution",
        r"^bn1": "resnet.embedder.embedder.normalization",
        r"^layer(\d)\.0": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers.0",
        r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
        r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
        r"^fc": "classifier.1",
    }
    state = twin.network.state_dict()
    for old, new in names.items():
        state = {re.sub(old, new, name): weight for name, weight in state.items()}
    network.load_state_dict(state)
    return _saved(network, task, 64), twin


def _vit(network, twin, task):
    return lx.load_classifier(network.float(), **RGB, image_size=12, task=task), twin.float()


def _pair(name):
    def build(task):
        twin, other = other_vits.PAIRS[name]()
        return _vit(other.network, twin, task)

    return build


def timm_module(task):
    return _vit(timm_vit().network, timm_vit(), task)


def hub_vit(task):
    twin, other = other_vits.PAIRS["vit"]()
    return _saved(other.network.float(), task, 12), twin.float()


def lora(task):
    twin, other = other_vits.PAIRS["vit"]()
    config = peft.LoraConfig(
        r=2, lora_alpha=2, target_modules=["classifier", "fc1"], init_lora_weights=False
    )
    network = peft.get_peft_model(other.network, config).eval()
    layers = [module for module in network.modules() if hasattr(module, "lora_A")]
    plain = [*(block.mlp.fc1 for block in twin.network.blocks), twin.network.head]
    for layer, own in zip(layers, plain, strict=True):
        own.weight.data += layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    return _vit(network, twin, task)


def exported_vit(task):
    twin = timm_vit().float()
    program = torch.export.export(copy.deepcopy(twin.network), (torch.rand(2, 3, 12, 12),))
    return lx.load_classifier(program, **RGB, task=task), twin


class OnTimm(ZeroShot):
    def forward(self, images):
        return self.head(self.projection(self.vision_model(images)))


def _zero_shot(family, **settings):
    def build(task):
        twin, network = timm_vit(**settings), other_vits.zero_shot(family).network
        state = twin.network.state_dict()
        for name, parameter in network.vision_model.named_parameters():
            weight = other_vits._timm_weight(f"vision_model.{name}", state)
            parameter.data = weight.reshape(parameter.shape).clone()
        tower, twin.network = twin.network, copy.deepcopy(network)
        tower.head = nn.Identity()
        twin.network.vision_model, twin.network.__class__ = tower, OnTimm
        return _vit(network, twin, task)

    return build


#: By their names in docs/support.md. Each takes a task, and may write to the working folder.
SOURCES = {
    "timm CNN": timm_file,
    "torchvision CNN": torchvision_cnn,
    "Hugging Face CNN": hub_cnn,
    "your own CNN": factory,
    "exported CNN": exported,
    "timm ViT": timm_module,
    "torchvision ViT": _pair("torchvision"),
    "Hugging Face ViT": hub_vit,
    "transformers module": _pair("vit"),
    "LoRA": lora,
    "your own ViT": _pair("hand-written"),
    "DINOv2": _pair("dinov2"),
    "CLIP": _zero_shot("CLIP", pre_norm=True, act_layer="quick_gelu"),
    "SigLIP": _zero_shot("Siglip", global_pool="map", class_token=False, act_layer="gelu_tanh"),
    "exported ViT": exported_vit,
    "TorchScript": scripted,
    "ONNX": onnx,
}
