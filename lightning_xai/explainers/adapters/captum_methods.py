"""Captum's attribution classes, with defaults that suit images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_xai.core import Classifier, InputError, UnsupportedModelError
from lightning_xai.core.checks import check_images
from lightning_xai.core.errors import check_choice, require_valid
from lightning_xai.core.extras import import_extra
from lightning_xai.core.references import REFERENCES, reference_images
from lightning_xai.explainers.adapters.library import LibraryMethod, arguments_of, taken_by
from lightning_xai.explainers.adapters.stand_ins import NetworkView, Rule
from lightning_xai.models.tracing.features import FeatureLayer
from lightning_xai.models.tracing.interception import ACTIVATIONS

_ELEMENTWISE = ACTIVATIONS | {"sigmoid", "tanh", "softplus", "hardsigmoid"}
_LINEAR = frozenset(
    {"conv2d", "linear", "batch_norm", "avg_pool2d", "adaptive_avg_pool2d", "mean", "sum"}
    | {"max_pool2d", "adaptive_max_pool2d", "add", "iadd", "neg", "div"}
)
# They move values without changing any, so relevance follows them as a gradient does.
_MOVES = frozenset(
    {"view", "reshape", "flatten", "permute", "transpose", "movedim", "squeeze", "unsqueeze"}
    | {"contiguous", "clone", "copy", "to", "float", "dropout", "dropout2d", "pad", "getitem"}
    | {"cat", "chunk", "split"}
)


def _rescale_rule(name: str) -> type[nn.Module] | None:
    """DeepLift's rule for a ReLU reads only inputs and outputs, so it fits any activation."""
    return nn.MaxPool2d if name == "max_pool2d" else nn.ReLU if name in _ELEMENTWISE else None


def _guided_rule(name: str) -> type[nn.Module] | None:
    if name in ACTIVATIONS - {"relu"}:
        raise UnsupportedModelError(
            f"Captum guides only ReLUs, and would pass over this network's {name}. Use gbp or "
            "guidedgradcam, which guide every activation."
        )
    return nn.ReLU if name == "relu" else None


def _relevance_rule(name: str) -> type[nn.Module] | None:
    if name not in _LINEAR | _MOVES | {"relu", "tanh"}:
        raise UnsupportedModelError(
            f"Captum's LRP has no rule for this network's {name}. Use captum:IntegratedGradients, "
            "or tlrp for a ViT."
        )
    return None if name in _MOVES else nn.Identity if name in _LINEAR else nn.ReLU


class _Kind(NamedTuple):
    """How a class is called.

    Attributes:
        rule: Which of the network's operations it hooks.
        layer: ``"grid"`` if it reads a layer as (B, D, h, w), and ``"whole"`` if in any layout.
        perturbs: Whether it needs no gradient.
        defaults: In place of Captum's, which suit tables more than images.
    """

    rule: Rule | None = None
    layer: str | None = None
    perturbs: bool = False
    defaults: Mapping[str, Any] | None = None


_DISTRIBUTION = {"baselines": ("model_mean", "black", "blur", "noise")}
_DRAWS, _SURROGATE = {"n_samples": 32}, {"n_samples": 500}
_KINDS = {
    "Saliency": _Kind(),
    "InputXGradient": _Kind(),
    "IntegratedGradients": _Kind(),
    "GradientShap": _Kind(defaults=_DRAWS),
    "NoiseTunnel": _Kind(defaults={"attribution_method": "Saliency", "nt_samples": 32}),
    "DeepLift": _Kind(_rescale_rule),
    "DeepLiftShap": _Kind(_rescale_rule, defaults=_DISTRIBUTION),
    "GuidedBackprop": _Kind(_guided_rule),
    "Deconvolution": _Kind(_guided_rule),
    "GuidedGradCam": _Kind(_guided_rule, "grid"),
    "LRP": _Kind(_relevance_rule),
    "Occlusion": _Kind(perturbs=True),
    "FeatureAblation": _Kind(perturbs=True),
    "ShapleyValueSampling": _Kind(perturbs=True),
    "Lime": _Kind(perturbs=True, defaults=_SURROGATE),
    "KernelShap": _Kind(perturbs=True, defaults=_SURROGATE),
    "LayerGradCam": _Kind(layer="grid"),
    "LayerActivation": _Kind(layer="whole"),
    "LayerGradientXActivation": _Kind(layer="whole"),
    "LayerConductance": _Kind(layer="whole"),
    "InternalInfluence": _Kind(layer="whole"),
    "LayerIntegratedGradients": _Kind(layer="whole"),
    "LayerGradientShap": _Kind(layer="whole", defaults=_DRAWS),
    "LayerDeepLift": _Kind(_rescale_rule, "whole"),
    "LayerDeepLiftShap": _Kind(_rescale_rule, "whole", defaults=_DISTRIBUTION),
    "LayerLRP": _Kind(_relevance_rule, "whole"),
    "LayerFeatureAblation": _Kind(layer="grid", perturbs=True),
}
_NEURON_METHODS = (
    *("Conductance", "Deconvolution", "DeepLift", "DeepLiftShap", "FeatureAblation"),
    *("Gradient", "GradientShap", "GuidedBackprop", "IntegratedGradients"),
)
_REFUSALS = {
    "It explains one neuron, and not an output. Leave Neuron out of its name, or use a Layer "
    "method.": [f"Neuron{name}" for name in _NEURON_METHODS],
    "It swaps features between the images of a batch, so a map would depend on the other images. "
    "Use FeatureAblation or LayerFeatureAblation.": [
        "FeaturePermutation",
        "LayerFeaturePermutation",
    ],
    "It tries every order of the regions, which would never end. Use ShapleyValueSampling.": [
        "ShapleyValues"
    ],
    "It scores a whole dataset, and makes no map of an image. Use FeatureAblation.": [
        "DataLoaderAttribution"
    ],
    "It explains language models. Give a method for images, such as DeepLift.": [
        "LLMAttribution",
        "LLMGradientAttribution",
        "RemoteLLMAttribution",
    ],
    "It is a base class. Give a method, such as DeepLift or Lime.": [
        *(f"{kind}Attribution" for kind in ("", "Gradient", "Perturbation", "Layer", "Neuron")),
        "LimeBase",
    ],
}
# These are supplied here, or would change what is returned.
_SUPPLIED = frozenset(
    {"forward_func", "model", "layer", "device_ids", "inputs", "target", "additional_forward_args"}
    | {"internal_batch_size", "perturbations_per_eval", "nt_samples_batch_size", "layer_mask"}
    | {"return_convergence_delta", "return_input_shape", "attr_dim_summation", "grad_kwargs"}
    | {"attribute_to_layer_input", "show_progress", "verbose", "memory_efficient"}
    | {"draw_baseline_from_distrib", "custom_attribution_func"}
)
_TUNNELLED = ("Saliency", "InputXGradient", "IntegratedGradients")
_WINDOW, _STRIDE = 16, 8
# By how much float32 lets a complete map's sum miss the change in the logit: as shares of that
# change, and of the sizes of all that is added up.
_MISS, _ROUNDING = 1e-3, 2e-5


class Captum(LibraryMethod):
    """An attribution class of ``captum.attr``, applied to the logits and the normalised image.

    A map is the sum over the channels of the image or the layer. Perturbation methods change all
    channels together, and each pixel gets the value of its region.

    DeepLift's rule is applied to every activation and max pool, even if it is reused, in place or a
    function. Each of its maps must sum to the change in the logit, or the model is refused.

    Args:
        name: The class, such as ``"DeepLift"`` or ``"LayerConductance"``.
        **options: Those of the class's constructor and of its ``attribute``, with these changes.

            - ``layer``, for a layer method, is a name from ``model.network.named_modules()``. By
              default it is the layer that ``GradCAM`` chooses.
            - ``seed`` is combined with each image's pixels.
            - ``chunk_size`` is a bound on each pass that is tighter than the runner's batch size.
            - ``baselines`` is in [0, 1], as images are: a grey level, a colour, an
              (N, channels, H, W) tensor, or names from ``model_mean`` (the default), ``black``,
              ``blur`` and ``noise``. The DeepLiftShap classes take all four by default.
            - ``grid`` is the number of regions along each side, 8, if there is no
              ``feature_mask``. That is an (H, W) tensor of region numbers from 0.
            - ``sliding_window_shapes`` and ``strides`` are one number or (height, width). They are
              16 and 8.
            - ``n_samples`` is 500 for Lime and KernelShap, and 32 for the GradientShap classes.
            - ``attribution_method`` names what NoiseTunnel smooths, with ``nt_samples`` of 32:
              ``Saliency`` (the default), ``InputXGradient`` or ``IntegratedGradients``.

    Example:
        >>> layers = nn.Flatten(), nn.Linear(48, 8), nn.ReLU(inplace=True), nn.Linear(8, 5)
        >>> model, image = Classifier(nn.Sequential(*layers)), torch.rand(1, 3, 4, 4)
        >>> total = Captum("DeepLift", baselines="black")(model, image, 2).values.sum()
        >>> torch.allclose(total, (model(image) - model(0 * image))[0, 2], atol=1e-5)
        True
    """

    prefix, module, distribution = "captum", "captum.attr", "captum"
    methods = tuple(_KINDS)
    refused: Mapping[str, str] = {  # type: ignore[misc]
        name: reason for reason, names in _REFUSALS.items() for name in names
    }

    def __init__(self, name: str, /, **options: Any) -> None:
        super().__init__(name, **options)
        settings = self.settings
        if self.name in ("Lime", "KernelShap") and not settings.get("interpretable_model"):
            import_extra("sklearn", self.distribution, self.title)
        if self.name == "NoiseTunnel":
            check_choice("attribution_method", settings["attribution_method"], _TUNNELLED)
        if {"grid", "feature_mask"} <= self.options.keys():
            raise InputError("grid would do nothing with a feature_mask. Leave one out.")
        for option in ("interpretable_model", "similarity_func", "perturb_func"):
            value = settings.get(option)
            is_object = value is None or callable(value)
            require_valid((option, value, is_object, "an object, in Python"))
        self.class_specific = self.name != "LayerActivation"
        self.signed = not (
            settings.get("abs")
            or settings.get("relu_attributions")
            or settings.get("attribution_method") == "Saliency"
            or settings.get("nt_type") in ("smoothgrad_sq", "vargrad")
        )

    @property
    def reads_layer(self) -> bool:
        """Whether it explains by a layer's features."""
        return _KINDS[self.name].layer is not None

    @property
    def perturbs(self) -> bool:
        """Whether it takes many forward passes, and no gradient."""
        return _KINDS[self.name].perturbs

    @property
    def needs_image_gradient(self) -> bool:
        """Whether its backward pass goes all the way to the image."""
        return self._asks_gradient and (not self.reads_layer or bool(_KINDS[self.name].rule))

    @property
    def _asks_gradient(self) -> bool:
        return not self.perturbs and self.name != "LayerActivation"

    def defaults(self) -> dict[str, Any]:
        """Return every option that a user may give, with its default."""
        cls, kind = self.library_class(), _KINDS[self.name]
        found = arguments_of(cls.__init__) | arguments_of(cls.attribute)
        # Without the factor, nothing could show that DeepLift's map is complete.
        fixed = _SUPPLIED | ({"multiply_by_inputs"} if kind.rule else set())
        own = {name: value for name, value in found.items() if name not in fixed}
        return own | ({"grid": 8} if "feature_mask" in own else {}) | dict(kind.defaults or {})

    def check(self, model: Classifier) -> None:
        """Also refuse hidden activations, and options that do not fit the images."""
        if _KINDS[self.name].rule and any(
            isinstance(module, torch.jit.ScriptModule) for module in model.modules()
        ):
            raise UnsupportedModelError(
                f"{self.title} cannot see the activations inside TorchScript. Load the network as "
                "an ordinary module, or use captum:IntegratedGradients."
            )
        if model.image_size is not None:
            image = torch.zeros(1, model.channels, *model.image_size, device=model.device)
            self._baselines(model, image)
            self._regions(image)
        super().check(model)

    def explain_one(self, model: Classifier, image: Tensor, target: int) -> Tensor:
        """Return the (h, w) map of one image for one class."""
        layer, inputs = self.feature_layer(model, image), model.normalize(image)
        settings = self.settings | self._regions(image) | {"target": target}
        if self.name == "LayerFeatureAblation" and layer is not None:
            cells = layer.layout.cells
            settings["layer_mask"] = _numbered(*cells.shape, *cells.shape).to(image.device)
        baselines = self._baselines(model, image)
        if _KINDS[self.name].rule is _rescale_rule:
            # Captum's Shap classes take this mean too, but put all baselines in one pass.
            parts = [self._deep_lift(model, layer, inputs, one, settings) for one in baselines]
        elif "GradientShap" in self.name:
            # One draw in each call, so that no batch size changes the draws.
            draw = settings | {"n_samples": 1, "baselines": torch.cat(baselines)}
            count = settings["n_samples"]
            parts = [self._call(self.name, model, layer, inputs, draw) for _ in range(count)]
        else:
            settings["baselines"] = baselines[0]
            parts = [self._call(self.name, model, layer, inputs, settings)]
        scores = torch.stack(parts).mean(0)
        if layer is not None and _KINDS[self.name].layer == "whole":
            scores = layer.layout.arrange(scores.movedim(0, layer.layout.batch_axis))
        values = scores[0].mean(0) if self.perturbs else scores[0].sum(0)
        if layer is None:
            return values
        if self.name == "GuidedGradCam" and not layer.extent.is_whole(image.shape[2:]):
            raise UnsupportedModelError(
                "The network crops or pads its images, and Captum would stretch the layer's map "
                "over the wrong pixels. Use guidedgradcam."
            )
        return layer.extent.place(values, image.shape[2:])

    def _call(
        self,
        name: str,
        model: Classifier,
        layer: FeatureLayer | None,
        inputs: Tensor,
        settings: Mapping[str, Any],
    ) -> Tensor:
        """Return what one of Captum's classes gives for one normalised image."""
        kind, cls = _KINDS[name], self.library_class(name)
        view = NetworkView(model, layer, kind.layer == "grid", kind.rule)
        stand_ins = view.prepare(inputs, kind.rule) if kind.rule else []
        if kind.rule is _guided_rule and not stand_ins:
            raise UnsupportedModelError(
                f"The network has no ReLU, so {self.title} would be the plain gradient. Use gbp."
            )
        if kind.rule is _relevance_rule:
            rules = import_extra("captum.attr._utils.lrp_rules", self.distribution, self.title)
            for module in view.children():
                if isinstance(module, nn.Identity):
                    module.rule = rules.EpsilonRule()
        bounds = {"internal_batch_size": self.chunk_size, "perturbations_per_eval": self.chunk_size}
        if name == "LayerConductance":
            # It takes differences between neighbouring steps, so a pass holds at least two.
            bounds["internal_batch_size"] = max(self.chunk_size or 2, 2)
        given = {**settings, **bounds, "forward_func": view, "model": view}
        given |= {"layer": getattr(view, "tap", None), "nt_samples_batch_size": 1}
        inner = {}
        if name == "NoiseTunnel":
            given["attribution_method"] = self.library_class(given["attribution_method"])(view)
            inner = taken_by(
                given["attribution_method"].attribute, {**bounds, "target": given["target"]}
            )
        method = cls(**taken_by(cls.__init__, given))
        start = inputs.clone().requires_grad_(self.needs_image_gradient)
        return method.attribute(start, **taken_by(method.attribute, given), **inner).detach()

    def _deep_lift(
        self,
        model: Classifier,
        layer: FeatureLayer | None,
        inputs: Tensor,
        baseline: Tensor,
        settings: Mapping[str, Any],
    ) -> Tensor:
        """Return DeepLift's scores against one baseline, if they account for the logit."""
        settings = {**settings, "baselines": baseline}
        scores = self._call(
            "LayerDeepLift" if layer else "DeepLift", model, layer, inputs, settings
        )
        with torch.no_grad():
            logits = model.logits(torch.cat([inputs, baseline]))[:, settings["target"]].double()
        change, total = float(logits[0] - logits[1]), float(scores.double().sum())
        size = float(logits.abs().sum()) + float(scores.abs().sum())
        if not abs(total - change) > _MISS * abs(change) + _ROUNDING * size:
            return scores
        if layer is not None:
            # A layer that other paths go round has only a share of the change. The image has all.
            self._deep_lift(model, None, inputs, baseline, settings)
            return scores
        raise UnsupportedModelError(
            f"{self.title} is not complete on this network: a map sums to {total:.4g}, where the "
            f"logit changes by {change:.4g}. It has no rule for attention, LayerNorm or gates that "
            "multiply features. Use captum:IntegratedGradients or captum:GradientShap."
        )

    def _baselines(self, model: Classifier, image: Tensor) -> list[Tensor]:
        """Return the normalised baselines, each with the image's shape."""
        given = self.settings.get("baselines")
        given = "model_mean" if given is None else given
        items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if isinstance(given, Tensor):
            check_images(given, "baselines", model.channels)
            fits = given.shape[2:] in ((1, 1), image.shape[2:])
            wanted = f"images of {image.shape[2]}×{image.shape[3]}, or colours of 1×1"
            require_valid(("The shape of baselines", tuple(given.shape), fits, wanted))
            pool = list(given.detach().to(image).split(1))
        elif items and all(item in REFERENCES for item in items):
            pool = [reference_images(model, image, item, self.seed) for item in items]
        else:
            is_colour = all(isinstance(item, int | float) and 0 <= item <= 1 for item in items)
            wanted = f"a grey level or a colour in [0, 1], or names from {', '.join(REFERENCES)}"
            require_valid(
                ("baselines", given, is_colour and len(items) in (1, model.channels), wanted)
            )
            pool = [image.new_tensor(items).view(1, -1, 1, 1)]
        if len(pool) > 1 and not self.name.endswith(("GradientShap", "DeepLiftShap")):
            raise InputError(
                f"{self.title} takes one baseline, and got {len(pool)}. Give one, or use "
                "captum:GradientShap or captum:DeepLiftShap."
            )
        return [model.normalize(one.expand_as(image)) for one in pool]

    def _regions(self, image: Tensor) -> dict[str, Any]:
        """Return the arguments that say which pixels are changed together."""
        settings, (channels, height, width) = self.settings, image.shape[1:]
        if self.name == "Occlusion":
            sides = height, width
            window = _sides("sliding_window_shapes", settings, _WINDOW, sides)
            stride = _sides("strides", settings, _STRIDE, window)
            return {"sliding_window_shapes": (channels, *window), "strides": (channels, *stride)}
        if "feature_mask" not in settings:
            return {}
        mask, grid = settings["feature_mask"], settings["grid"]
        if mask is None:
            require_valid(("grid", grid, grid >= 2, "2 or more"))
            mask = _numbered(height, width, min(grid, height), min(grid, width))
        fits = isinstance(mask, Tensor) and not mask.is_floating_point()
        if not (fits and mask.shape[-2:] == (height, width) and mask.numel() == height * width):
            raise InputError(
                f"feature_mask must be a tensor of {height}×{width} region numbers. Give that in "
                "Python, or give grid."
            )
        mask = mask.reshape(height, width).to(image.device, torch.long)
        return {"feature_mask": mask.expand(1, channels, -1, -1).contiguous()}


def _numbered(height: int, width: int, rows: int, columns: int) -> Tensor:
    """Return a (1, 1, height, width) grid of nearly equal cells, numbered row by row."""
    down, across = torch.arange(height) * rows // height, torch.arange(width) * columns // width
    return (down[:, None] * columns + across)[None, None]


def _sides(
    name: str, settings: Mapping[str, Any], default: int, limits: tuple[int, ...]
) -> tuple[int, ...]:
    """Read an option as (height, width), each from 1 to its limit."""
    if (given := settings[name]) is None:
        return tuple(min(default, limit) for limit in limits)
    sides = tuple(given) if isinstance(given, list | tuple) else (given, given)
    pairs = zip(sides, limits, strict=False)
    valid = len(sides) == 2 and all(type(side) is int and 0 < side <= most for side, most in pairs)
    wanted = f"one number or (height, width), from 1 to {limits[0]}×{limits[1]} pixels"
    require_valid((name, given, valid, wanted))
    return sides
