"""Using a model for explanations, and handing it back as it was."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_xai.core.classifier import Classifier

# The switches for gradient checkpointing in timm and torchvision.
_CHECKPOINTING = ("grad_checkpointing", "memory_efficient")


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
        # Checkpointing runs layers again in the backward pass, after a method's hooks have gone.
        switches = [
            (m, name) for m, _ in modes for name in _CHECKPOINTING if vars(m).get(name) is True
        ]
        try:
            if any(training for _, training in modes):
                model.eval()
            for parameter in trainable:
                parameter.requires_grad_(False)
            for module, name in switches:
                setattr(module, name, False)
            with (
                torch.autocast(model.device.type, enabled=False),
                torch.compiler.set_stance("force_eager"),  # Compiled code would skip new hooks.
            ):
                yield model
        finally:
            for module, name in switches:
                setattr(module, name, True)
            for module, training in modes:
                if module.training != training:
                    module.training = training
            for parameter in trainable:
                parameter.requires_grad_(True)
