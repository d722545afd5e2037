"""Using a model for explanations, and handing it back as it was."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_xai.core.checkpointing import checkpointing_off
from lightning_xai.core.checks import check_network
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.copying import copied
from lightning_xai.core.errors import UnsupportedModelError
from lightning_xai.core.outputs import without_log_softmax
from lightning_xai.core.precision import full_float32
from lightning_xai.core.trial import Behaviour, behaviour_of

# The networks inside a block of frozen_eval() that has tried them.
_tried: dict[nn.Module, Behaviour] = {}


@contextmanager
def frozen_eval(model: Classifier, size: Sequence[int] | None = None) -> Iterator[Classifier]:
    """Yield the model ready to be differentiated, and put its flags back afterwards.

    Every explainer and metric passes here, so this is where a model has its trial, at ``size`` or
    else at its own. If neither is known, the trial waits for the first images.
    """
    original, size = model.network, size or model.image_size
    if original not in _tried:
        check_network(original)
    with torch.inference_mode(False), torch.enable_grad(), full_float32():
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        if any(t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
            # Half precision makes ties in maps and turns gradients by tens of degrees.
            model = copied(model).float()
        elif any(t.is_inference() for t in tensors):
            model = copied(model)
        modes = [(module, module.training) for module in model.modules()]
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        try:
            if any(training for _, training in modes):
                model.eval()
            for parameter in trainable:
                parameter.requires_grad_(False)
            with (
                checkpointing_off([module for module, _ in modes]),
                torch.autocast(model.device.type, enabled=False),
                torch.compiler.set_stance("force_eager"),  # Compiled code would skip new hooks.
                _read_rightly(model, size, original),
                _gradients_aligned([module for module, _ in modes]),
            ):
                yield model
        finally:
            for module, training in modes:
                if module.training != training:
                    module.training = training
            for parameter in trainable:
                parameter.requires_grad_(True)


def require_gradient(model: Classifier, layer: str | None = None) -> None:
    """Refuse a borrowed model if the gradient at a layer, or else at the image, is partial."""
    found = _tried.get(model.network, Behaviour())
    if layer in found.cut_layers or (layer is None and not found.full_gradient):
        raise _partial_gradient("the image" if layer is None else f"the layer {layer!r}")


@contextmanager
def _read_rightly(
    model: Classifier, size: Sequence[int] | None, original: nn.Module
) -> Iterator[None]:
    network = model.network
    with ExitStack() as stack:
        if size is not None and network not in _tried:
            found = _tried[network] = behaviour_of(model, size, original)
            stack.callback(_tried.pop, network, None)
            if not found.full_gradient:
                # So that a user's own explainer is refused too.
                stack.enter_context(nn.Module.register_forward_pre_hook(network, _refuse_gradient))
            if found.log_softmax:
                stack.enter_context(without_log_softmax(network))
        yield


def _refuse_gradient(_network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if torch.is_grad_enabled() and inputs and inputs[0].requires_grad:
        raise _partial_gradient("the image")


def _partial_gradient(place: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Some or all of the prediction passes no gradient back to {place}, so a gradient map "
        "would leave it out. Take torch.no_grad(), detach(), rounding and NumPy out of the "
        "network's forward; to freeze weights, call requires_grad_(False). Or use Occlusion or "
        "RISE."
    )


def align_gradient(_module: nn.Module, _inputs: object, output: object) -> None:
    """As a BatchNorm's forward hook, give a single image's gradient the strides of the output.

    On a CPU, torch's backward pass misreads a gradient that is channels-last but for the stride of
    a batch of one, such as ``flatten(2).transpose(1, 2)`` sends back. XCiT's and LeViT's maps would
    be unrelated to the true gradient.
    """
    if isinstance(output, Tensor) and output.requires_grad and output.is_cpu and len(output) == 1:
        strides = output.stride()

        def aligned(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or gradient.stride() == strides:
                return gradient
            return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)

        output.register_hook(aligned)


def _gradients_aligned(modules: list[nn.Module]) -> ExitStack:
    hooks = ExitStack()
    for module in modules:
        if isinstance(module, _BatchNorm) and align_gradient not in module._forward_hooks.values():
            hooks.enter_context(module.register_forward_hook(align_gradient))
    return hooks
