"""Making maps, beside grad-cam and captum.

Targets are chosen, and the peers' images normalised, before the clock starts.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.agreement import maps_agree
from benchmarks.setting import Setting, require
from benchmarks.table import Row, counted, speed_up
from benchmarks.timing import quickest, race
from lightning_xai import Classifier
from lightning_xai.explainers import VAR, GradCAM, IntegratedGradients, Occlusion

_ROUNDING = 1e-3
# Rounding switches a few ReLUs, and each changes the gradient at some pixels by a finite step.
_GRADIENT_ROUNDING = 0.05


def gradcam_beside_grad_cam(setting: Setting) -> Iterator[Row]:
    """Grad-CAM. The peer stretches its maps to [0, 1] and resizes them, so we do too."""
    require("pytorch_grad_cam")
    import pytorch_grad_cam
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    images, inputs, targets = _subject(setting, 8)
    network = setting.network()
    classes = [ClassifierOutputTarget(target) for target in targets[:, 0].tolist()]

    def explain(model: Classifier) -> Tensor:
        maps = GradCAM()(model, images, targets).values
        return stretched(nn.functional.interpolate(maps, setting.size, mode="bilinear"))[:, 0]

    with pytorch_grad_cam.GradCAM(network, [network.layer4]) as peer:
        ours, theirs = race(
            [setting.ours(explain), lambda: peer(inputs, classes)], setting.rounds(5)
        )
    difference = maps_agree(ours.output, torch.from_numpy(theirs.output), _ROUNDING)
    yield speed_up(f"Grad-CAM, {counted(len(images))}", "grad-cam", ours, theirs, 4, difference)


def gradcam_beside_captum(setting: Setting) -> Iterator[Row]:
    """Grad-CAM, at the layer's resolution."""
    require("captum")
    images, inputs, targets = _subject(setting, 8)
    ours, theirs = race(
        [
            setting.ours(lambda model: GradCAM()(model, images, targets).values),
            partial(captum_gradcam, setting.network(), inputs, targets),
        ],
        setting.rounds(5),
    )
    difference = maps_agree(ours.output, theirs.output, _ROUNDING)
    yield speed_up(f"Grad-CAM, {counted(len(images))}", "captum", ours, theirs, 1.3, difference)


def var(setting: Setting) -> Iterator[Row]:
    """VAR among each image's four most probable classes."""
    require("captum")
    images, inputs, targets = _subject(setting, 8, classes=4)
    network, explainer = setting.network(), VAR(GradCAM(), classes="given", rescale=False)
    ours, theirs = race(
        [
            setting.ours(lambda model: explainer(model, images, targets).values),
            lambda: refined(captum_gradcam(network, inputs, targets)),
        ],
        setting.rounds(3),
    )
    maps, lead = theirs.output
    # VAR jumps at its threshold, so rounding decides the cells that lie on it.
    decided = lead.abs() > 1e-5
    difference = maps_agree(ours.output * decided, maps * decided, _ROUNDING)
    work = f"VAR on Grad-CAM, 4 classes, {counted(len(images))}"
    yield speed_up(work, "captum, once per class", ours, theirs, 5, difference)


def integrated_gradients(setting: Setting) -> Iterator[Row]:
    """Integrated Gradients from the mean colour, by Gauss-Legendre quadrature on both sides."""
    require("captum")
    from captum import attr

    images, inputs, targets = _subject(setting, 1)
    peer = attr.IntegratedGradients(setting.network())

    def captum(steps: int = 32) -> Tensor:
        # All of an image's steps go in one batch, as by default; several images' might not fit.
        batch = None if len(inputs) == 1 else max(steps, len(inputs))
        maps = peer.attribute(inputs, 0, targets[:, 0], n_steps=steps, internal_batch_size=batch)
        return maps.sum(1, keepdim=True)

    explainer = IntegratedGradients(steps=32)
    ours, theirs = race(
        [setting.ours(lambda model: explainer(model, images, targets).values), captum],
        setting.rounds(2),
        {captum: partial(captum, 8)},
    )
    difference = maps_agree(ours.output, theirs.output, _GRADIENT_ROUNDING)
    work = f"Integrated Gradients, 32 steps, {counted(len(images))}"
    yield speed_up(work, "captum", ours, theirs, 1.4, difference)


def occlusion(setting: Setting) -> Iterator[Row]:
    """Occlusion by windows that tile the image. captum takes one class a call."""
    require("captum")
    from captum import attr

    images, inputs, targets = _subject(setting, 1, classes=4)
    peer, window = attr.Occlusion(setting.network()), 16 if setting.tiny else 32

    def cover(classes: Tensor, side: int, batch: int) -> Tensor:
        shape = (3, side, side)
        return peer.attribute(inputs, shape, shape, 0, classes, perturbations_per_eval=batch)[:, 0]

    # On a CPU, large batches leave the cache, and 16 windows are enough to try the others.
    on_cpu = setting.device.type == "cpu"
    trial = partial(cover, targets[:, 0], setting.size // 4 if on_cpu else window)
    sizes = (1, 2, 4, 8, 16) if on_cpu else (8, 16, 32, 64)
    for size in sizes[:1] if on_cpu else sizes:
        trial(size)
    best = quickest({size: partial(trial, size) for size in sizes})

    def captum() -> Tensor:
        return torch.stack([cover(classes, window, best) for classes in targets.T], 1)

    explainer = Occlusion(window=window, stride=window)
    ours, theirs = race(
        [setting.ours(lambda model: explainer(model, images, targets).values), captum],
        setting.rounds(2),
        {captum: partial(trial, best)},
    )
    difference = maps_agree(ours.output, theirs.output, _ROUNDING)
    work = f"Occlusion, 4 classes, {window}-pixel window, {counted(len(images))}"
    yield speed_up(work, f"captum, at its best batch size ({best})", ours, theirs, 5, difference)


def captum_gradcam(network: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return (B, K, h, w) maps, from a batched call for each of the K classes."""
    from captum.attr import LayerGradCam

    peer = LayerGradCam(network, network.layer4)
    maps = [peer.attribute(inputs, classes, relu_attributions=True) for classes in targets.T]
    return torch.cat(maps, 1).detach()


def refined(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return VAR's (B, K, h, w) maps without rescaling, and each class's lead over 1/K."""
    scores = maps.double().abs()
    shares = torch.stack([(beta * scores).softmax(1) for beta in (1, 5, 100)]).mean(0)
    lead = shares - 1 / maps.shape[1]
    return (maps * shares * (lead > 0)).float(), lead


def stretched(maps: Tensor) -> Tensor:
    """Return each (..., h, w) map scaled to [0, 1]."""
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)


def _subject(setting: Setting, count: int, classes: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Return images, the same normalised, and their most probable classes."""
    images = setting.photos(setting.count(count))
    return images, setting.plain.normalize(images), setting.top_classes(images, classes)
