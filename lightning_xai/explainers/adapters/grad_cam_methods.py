"""The class activation maps of the package ``grad-cam``, which is imported as pytorch_grad_cam."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.explainers.adapters.library import LibraryMethod, arguments_of, taken_by
from lightning_xai.explainers.adapters.stand_ins import NetworkView

_ANY_CLASS = ("EigenCAM", "KPCA_CAM", "FEM", "RandomCAM")
_MANY_PASSES = ("AblationCAM", "ScoreCAM", "SESS")
# Both weigh by a softmax over the outputs.
_SOFTMAX = ("FinerCAM", "SESS")
# These ignore eigen_smooth.
_NEVER_SMOOTHED = ("EigenCAM", "EigenGradCAM", "SegEigenCAM", "KPCA_CAM", "FEM")
_SUPPLIED = frozenset(
    {"model", "target_layers", "reshape_transform", "input_tensor", "targets", "target_idx"}
    | {"ablation_layer", "batch_size", "base_method", "window_size"}
)


class PytorchGradCAM(LibraryMethod):
    """A class of pytorch-grad-cam, which gets its target layer and its reshaping from here.

    That library stretches each map to [0, 1] and resizes it to the image. So maps cannot be
    compared in size between classes or images, and a map with no evidence can look strong. VAR then
    contrasts the stretched maps. Scores that use only the order of pixels do not change.

    Args:
        name: The class, such as ``"EigenCAM"`` or ``"ScoreCAM"``.
        **options: Those of the class's constructor and of its call, such as ``aug_smooth`` and
            ``eigen_smooth``, and these three.

            - ``layer`` is a name from ``model.network.named_modules()``. By default it is the layer
              that ``GradCAM`` chooses. FullGrad reads every layer that has a bias.
            - ``seed`` is combined with each image's pixels.
            - ``chunk_size`` is a bound on each pass that is tighter than the runner's batch size.

    Example:
        >>> import timm
        >>> model = Classifier(timm.create_model("resnet10t"))
        >>> PytorchGradCAM("EigenCAM")(model, torch.rand(1, 3, 64, 96)).values.shape
        torch.Size([1, 1, 64, 96])
    """

    prefix, module, distribution = "pytorch_grad_cam", "pytorch_grad_cam", "grad-cam"
    methods = (
        *("GradCAM", "GradCAMPlusPlus", "GradCAMElementWise", "HiResCAM", "XGradCAM", "LayerCAM"),
        *("EigenGradCAM", "SegEigenCAM", "ShapleyCAM", "FinerCAM", "FullGrad"),
        *_MANY_PASSES,
        *_ANY_CLASS,
    )
    refused: Mapping[str, str] = {  # type: ignore[misc]
        "RefineCAM": "It multiplies the maps of several layers, which only you can choose. Call "
        "it in a function, and give that as the method.",
        "DeepFeatureFactorization": "It finds concepts, and makes no map of a class. Use EigenCAM.",
        "GuidedBackpropReLUModel": "It replaces the network's ReLUs. Use gbp.",
    }
    signed = False

    def __init__(self, name: str, /, **options: Any) -> None:
        super().__init__(name, **options)
        self.class_specific = self.name not in _ANY_CLASS
        if self.name in _SOFTMAX:
            self.tasks = ("multiclass",)

    @property
    def reads_layer(self) -> bool:
        """Whether it explains by one layer's features."""
        return self.name != "FullGrad"

    @property
    def perturbs(self) -> bool:
        """Whether it takes many forward passes."""
        return self.name in _MANY_PASSES

    @property
    def needs_image_gradient(self) -> bool:
        """Whether its backward pass goes all the way to the image."""
        return self.name in ("FullGrad", "ShapleyCAM")

    def defaults(self) -> dict[str, Any]:
        """Return every option that a user may give, with its default."""
        cls = self.library_class()
        found = arguments_of(cls.__init__) | arguments_of(cls.__call__) | arguments_of(cls.forward)
        fixed = _SUPPLIED | ({"eigen_smooth"} if self.name in _NEVER_SMOOTHED else set())
        return {name: value for name, value in found.items() if name not in fixed}

    def check(self, model: Classifier) -> None:
        """Also refuse FullGrad where it would leave out most biases, and SESS on oblong images."""
        layers = list(model.network.modules())
        biased = (nn.Conv2d, nn.BatchNorm2d)
        if self.name == "FullGrad" and (
            any(isinstance(layer, nn.LayerNorm | nn.GroupNorm) for layer in layers)
            or not any(type(layer) in biased and layer.bias is not None for layer in layers)
        ):
            raise UnsupportedModelError(
                f"{self.title} reads only the biases of Conv2d and BatchNorm2d layers, and this "
                "network has none, or has other norms. Use libra for a ViT, or GradCAM."
            )
        if self.name == "SESS" and len(set(model.image_size or ())) > 1:
            raise UnsupportedModelError(
                f"{self.title} cuts square windows, and the model takes images that are not "
                "square. Give a square image size, or use another method."
            )
        super().check(model)

    def explain_one(self, model: Classifier, image: Tensor, target: int) -> Tensor:
        """Return the (H, W) map of one image for one class."""
        layer, cls = self.feature_layer(model, image), self.library_class()
        view = _Trainable(NetworkView(model, layer, as_grid=True), image)
        if layer is None:
            view.add_module("network", model.network)
        given = self.settings | {
            "model": view,
            "target_layers": [view.inner.tap] if layer else [],
            "ablation_layer": self.library_class("AblationLayer")(),
            "batch_size": self.chunk_size,
        }
        goal: dict[str, Any] = {"targets": [lambda logits: logits[..., target]]}
        if self.name == "FinerCAM":
            goal = {"targets": None, "target_idx": target}
        call = taken_by(cls.__call__, self.settings) | taken_by(cls.forward, self.settings) | goal
        cam = cls(**taken_by(cls.__init__, given))
        cam.batch_size = self.chunk_size  # ScoreCAM has no argument for it.
        try:
            values = torch.from_numpy(cam(model.normalize(image), **call)[0])
        finally:
            # Its own with block would swallow an IndexError, and cannot release a view.
            hooks = getattr(cam, "base_cam", cam).activations_and_grads
            hooks.activations, hooks.gradients = [], []
            hooks.release()
        return layer.extent.place(values, image.shape[2:]) if layer else values


class _Trainable(nn.Module):
    """Gives a view one weight: the library reads its device, and differentiates gradients."""

    def __init__(self, inner: NetworkView, like: Tensor) -> None:
        super().__init__()
        self.inner, self.one = inner, nn.Parameter(like.new_ones(()))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.inner(inputs) * self.one

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Leave alone the gradients that the user's network has from its training."""
