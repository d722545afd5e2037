"""Checks Grad-CAM on timm's families. Running this module rewrites the table in docs/models.md.

Each family's layer and layout are written down here from its source, and confirmed by disturbing
two corners of the image. Nothing in the expected maps comes from the package's own layout logic.
"""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError
from lightning_xai.explainers.cam import GradCAM
from lightning_xai.models.loading.building import build_network

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- support table -->\n).*(?=<!-- end of support table -->)", re.DOTALL)
TOLERANCE = 1e-4
CLASSES = 6


@dataclass(frozen=True, eq=False)
class Family:
    title: str
    architecture: str
    layer: str
    layout: str = "NCHW"
    prefix: int = 0
    stride: int = 32
    options: dict = field(default_factory=dict)
    sizes: tuple = ((64, 64), (64, 96))
    fixed: bool = False


def tokens(title, architecture, layer, prefix, stride=16, sizes=((64, 64), (64, 96)), **options):
    return Family(title, architecture, layer, "tokens", prefix, stride, options, sizes, fixed=True)


def windowed(title, architecture, layer, layout, **options):
    return Family(title, architecture, layer, layout, 0, 32, options, WIDE, fixed=True)


WIDE = ((64, 64), (64, 128))
# For networks in which every cell sees all of a smaller image.
LARGE = ((128, 128), (128, 160))
SMALL = {"depth": 2, "embed_dim": 48, "num_heads": 2}
SWIN = {"depths": [2, 1, 1, 1], "embed_dim": 16, "num_heads": [1, 1, 1, 1]}
FAMILIES = [
    Family("ResNet", "resnet10t", "layer4"),
    Family("ResNetV2", "resnetv2_18", "norm"),
    Family("DenseNet", "densenet121", "features", options={"block_config": [2, 2, 2, 2]}),
    Family("ConvNeXt", "convnext_atto", "stages"),
    Family("ConvNeXt V2", "convnextv2_atto", "stages"),
    Family("EfficientNet", "test_efficientnet", "bn2"),
    Family("MobileNetV3", "mobilenetv3_small_050", "blocks"),
    Family("MobileNetV4", "mobilenetv4_conv_small_035", "blocks", sizes=((224, 224), (224, 288))),
    Family("VGG", "vgg11", "features", options={"mlp_ratio": 0.01}),
    Family("RegNet", "regnetx_002", "s4"),
    Family("NFNet", "test_nfnet", "final_act"),
    Family("GhostNet", "ghostnet_050", "blocks", sizes=LARGE),
    Family("DLA", "dla46_c", "level5"),
    Family("EdgeNeXt", "edgenext_xx_small", "stages"),
    Family("MobileViT", "mobilevit_xxs", "final_conv", sizes=LARGE),
    Family("EfficientViT", "efficientvit_b0", "head.in_conv"),
    Family("PoolFormer", "poolformer_s12", "stages"),
    Family("PVTv2", "pvt_v2_b0", "stages"),
    Family("MambaOut", "mambaout_femto", "stages", "NHWC", options={"depths": [1, 1, 1, 1]}),
    tokens("ViT", "vit_tiny_patch16_224", "blocks.1.norm1", 1, **SMALL),
    tokens("ViT, registers", "vit_tiny_patch16_224", "blocks.1.norm1", 5, reg_tokens=4, **SMALL),
    tokens("ViT, average pooling", "vit_wee_patch16_reg1_gap_256", "blocks", 1, **SMALL),
    tokens("SigLIP, attention pooling", "vit_base_patch16_siglip_224", "norm", 0, **SMALL),
    tokens("DeiT, distilled", "deit_tiny_distilled_patch16_224", "blocks.1.norm1", 2, **SMALL),
    tokens("BEiT", "beit_base_patch16_224", "blocks.1", 1, **SMALL),
    tokens("EVA-02", "eva02_tiny_patch14_224", "blocks.1", 1, 14, ((56, 56), (56, 84)), **SMALL),
    tokens("CaiT", "cait_xxs24_224", "blocks", 0, **SMALL),
    tokens("XCiT", "xcit_nano_12_p16_224", "cls_attn_blocks.1.norm1", 1, depth=2),
    tokens("PiT", "pit_ti_224", "transformers.2.blocks.0.norm1", 1, 32, depth=[1, 1, 1]),
    tokens("Twins", "twins_svt_small", "norm", 0, 32, depths=[1, 1, 1, 1]),
    tokens("Hiera", "hiera_tiny_224", "blocks.4", 0, 32, embed_dim=16, stages=[1, 1, 1, 2]),
    tokens("MLP-Mixer", "mixer_s16_224", "norm", 0),
    tokens("gMLP", "gmlp_ti16_224", "norm", 0),
    windowed("Swin", "swin_tiny_patch4_window7_224", "norm", "NHWC", **SWIN),
    windowed("Swin V2", "swinv2_tiny_window8_256", "norm", "NHWC", **SWIN),
    windowed("MaxViT", "maxvit_pico_rw_256", "norm", "NCHW", depths=[1, 1, 1, 1]),
    tokens("TNT", "tnt_s_patch16_224", "blocks.1.norm_out", 1, depth=2),
]


def _build(family, size):
    network = build_network(family.architecture, family.options, CLASSES, size)
    with torch.no_grad():
        # Heads and residual branches that start at zero would make every map agree.
        for parameter in network.parameters():
            if parameter.std(correction=0) == 0:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return Classifier(network, (0.5,) * 3, (0.25,) * 3).eval().requires_grad_(False)


def _capture(model, layer, images):
    kept = []

    def keep(_module, _inputs, output):
        kept.append(output.detach().requires_grad_())
        return kept[0].clone()

    with model.network.get_submodule(layer).register_forward_hook(keep):
        logits = model(images)
    return kept[0], logits


def _as_grid(family, size, output):
    if family.layout == "NHWC":
        return output.permute(0, 3, 1, 2)
    if family.layout == "tokens":
        return output[:, family.prefix :].mT.unflatten(2, [side // family.stride for side in size])
    return output


def _readings(family, size):
    """The right way to read the layer, and mistakes that give a map of the right shape."""
    right = functools.partial(_as_grid, family, size)
    readings = {
        "right": right,
        "transposed": lambda x: right(x).mT.reshape(right(x).shape),
        "channels as space": lambda x: right(x).permute(0, 2, 3, 1).reshape(right(x).shape),
    }
    if family.prefix:
        readings["prefix mis-sliced"] = lambda x: right(x.roll(1, dims=1))
    return readings


def _corner_contrast(model, family, image):
    """How much more the top right cell follows its own corner than the bottom left cell does."""
    height, width = size = image.shape[-2:]
    images = image.repeat(3, 1, 1, 1)
    rows, columns = height // 2, width // 3
    for corner in images[1, :, :rows, -columns:], images[2, :, -rows:, :columns]:
        corner.copy_(1 - corner)
    grid = _as_grid(family, size, _capture(model, family.layer, images)[0].detach())
    top_right, bottom_left = (grid[1:] - grid[0]).double().norm(dim=1)
    ratio = top_right / bottom_left
    return float(ratio[0, -1] / ratio[-1, 0])


@dataclass
class Outcome:
    errors: dict
    corner_contrast: float

    @property
    def is_right(self):
        return self.errors["right"] < TOLERANCE and self.corner_contrast > 2


def _check_size(model, family, size):
    images = torch.rand(2, 3, *size)
    targets = torch.arange(CLASSES).expand(2, -1)
    try:
        maps = GradCAM()(model, images, targets).values
    except UnsupportedModelError as error:
        return error
    output, logits = _capture(model, family.layer, images)
    gradients = [torch.autograd.grad(z.sum(), output, retain_graph=True)[0] for z in logits.T]
    errors = {}
    for name, read in _readings(family, size).items():
        features = read(output.detach()).double()
        weighted = [features * read(g).double().mean((2, 3), keepdim=True) for g in gradients]
        expected = torch.stack(weighted, 1).sum(2).relu()
        assert maps.shape == expected.shape
        errors[name] = float((maps - expected).norm() / maps.norm())
    return Outcome(errors, _corner_contrast(model, family, images[:1]))


@functools.cache
def check(family):
    """Return an Outcome, or the refusal, for each of the family's sizes."""
    torch.manual_seed(0)
    shared = None if family.fixed else _build(family, family.sizes[0])
    return [_check_size(shared or _build(family, size), family, size) for size in family.sizes]


def _verdict(outcome):
    if isinstance(outcome, UnsupportedModelError):
        return "refused"
    return "right" if outcome.is_right else "wrong"


def support_table():
    rows = [
        "| Family | Checked on | Layer | Layout | Square | Non-square |",
        "|---|---|---|---|---|---|",
    ]
    for family in FAMILIES:
        verdicts = [_verdict(outcome) for outcome in check(family)]
        layout = family.layout + (f", after {family.prefix}" if family.prefix else "")
        cells = [family.title, f"`{family.architecture}`", f"`{family.layer}`", layout, *verdicts]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(support_table(), PAGE.read_text("utf-8")), "utf-8")
