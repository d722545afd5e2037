"""Other people's methods as explainers: Captum's, pytorch-grad-cam's, and plain functions."""

from lightning_xai.explainers.adapters.captum_methods import Captum
from lightning_xai.explainers.adapters.function import Function
from lightning_xai.explainers.adapters.grad_cam_methods import PytorchGradCAM

__all__ = ["Captum", "Function", "PytorchGradCAM"]
