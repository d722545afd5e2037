"""Using a model for explanations, and handing it back as it was."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_xai.core.checkpointing import checkpointing_off
from lightning_xai.core.classifier import Classifier


@contextmanager
def borrowed(model: Classifier) -> Iterator[Classifier]:
    """Yield the model ready to be differentiated, and put its flags back afterwards."""
    with torch.inference_mode(False), torch.enable_grad():
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        if any(t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
            # Half precision makes ties in maps and turns gradients by tens of degrees.
            model = copy.deepcopy(model).float()
        elif any(t.is_inference() for t in tensors):
            model = copy.deepcopy(model)
        modes = [(module, module.training) for module in model.modules()]
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        try:
            if any(training for _, training in modes):
                model.eval()
            for parameter in trainable:
                parameter.requires_grad_(False)
            with (
                checkpointing_off([module for module, _ in modes]),
                _gradients_aligned([module for module, _ in modes]),
                torch.autocast(model.device.type, enabled=False),
                torch.compiler.set_stance("force_eager"),  # Compiled code would skip new hooks.
            ):
                yield model
        finally:
            for module, training in modes:
                if module.training != training:
                    module.training = training
            for parameter in trainable:
                parameter.requires_grad_(True)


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
