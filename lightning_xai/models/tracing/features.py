"""Finding a network's last feature map, and reading it as (B, D, h, w)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lightning_xai.core import (
    Classifier,
    InputError,
    ModelRunner,
    UnsupportedModelError,
    near_names,
)
from lightning_xai.core.paths import forward_path
from lightning_xai.models.loading.exported import ExportedNetwork
from lightning_xai.models.loading.scripted import ScriptedNetwork
from lightning_xai.models.tracing.interception import (
    Site,
    captured,
    in_autograd_function,
    intercept,
    is_attention_pool,
)
from lightning_xai.models.tracing.layouts import Footprint, LayoutTracer
from lightning_xai.models.tracing.receptive_fields import Drift, GridExtent, Layout, find_layout

# How many of the last feature maps are tested in one pass; the graph starts at the first of them.
_LAYERS_PER_PASS = 8


@dataclass(frozen=True, eq=False)
class FeatureLayer:
    """A tensor that is a grid of features, for images of one size.

    Attributes:
        site: Where the forward pass makes it.
        layout: Where it holds each cell.
        extent: Where the grid lies on the image, which the network may have cropped or padded.
        drift: How far its receptive fields lie from there.
    """

    site: Site
    layout: Layout
    extent: GridExtent
    drift: Drift

    @property
    def name(self) -> str:
        """The module that returns it, or else the last one that returns before it is made."""
        return self.site.name

    @property
    def call(self) -> int:
        """Which of that module's calls in one forward pass, from 0."""
        return self.site.call


def check_layer(model: Classifier, name: str | None) -> None:
    """Refuse a network that cannot be hooked, or a name that is not one of its layers."""
    network = model.network
    if isinstance(network, ExportedNetwork) and network.input_shape.batch is not None:
        raise UnsupportedModelError(
            "This exported program takes batches of one size only, so its layers cannot be read. "
            "Export it with dynamic_shapes for the batch, or give the nn.Module."
        )
    if isinstance(network, torch.jit.ScriptModule | ScriptedNetwork):
        raise UnsupportedModelError(
            "A TorchScript network hides its layers. Give the nn.Module that it was made from."
        )
    names = [path for path, _ in model.network.named_modules(remove_duplicate=False) if path]
    if name is not None and name not in names:
        top = ", ".join(path for path in names if "." not in path)
        hint = near_names(str(name), names) or f" Its top-level layers are: {top}."
        raise InputError(
            f"The network has no layer called {name!r}.{hint} Give a name from "
            "model.network.named_modules(), or none to have one chosen."
        )


def find_layer(model: Classifier, size: Sequence[int], name: str | None = None) -> FeatureLayer:
    """Return the named layer, or else the last feature map that all of the prediction comes from.

    It need not be a module's output: a sum or an activation written in ``forward`` counts too.
    Where only a class token is read, the patches leaving the last block reach nothing, so the
    layer is that block's first norm. The answer comes from passes over one synthetic image, and
    is memoized for each network, size and path of the forward pass.

    Args:
        model: In eval mode and frozen, as an explainer receives it.
        size: (H, W) of the images.
        name: A module's name. If it runs several times, its last feature map is taken.

    Example:
        >>> import timm
        >>> model = Classifier(timm.create_model("resnet10t")).eval().requires_grad_(False)
        >>> layer = find_layer(model, (64, 96))
        >>> layer.name, layer.layout.cells.shape
        ('layer4', torch.Size([2, 3]))
    """
    check_layer(model, name)

    def search() -> FeatureLayer:
        image = torch.rand(1, model.channels, *size, generator=torch.Generator().manual_seed(0))
        image = image.to(model.device, model.dtype)
        return _choose(model, image) if name is None else _named(model, image, name)

    key = (find_layer, *size, name, forward_path(model, size))
    return ModelRunner.of(model).memoize(key, search)


def forward_from(model: Classifier, images: Tensor, layer: FeatureLayer) -> tuple[Tensor, Tensor]:
    """Return the layer's output, in its own layout, and logits whose graph starts there."""
    (output,), logits = forward_through(model, images, [layer])
    return output, logits


def forward_through(
    model: Classifier, images: Tensor, layers: list[FeatureLayer]
) -> tuple[list[Tensor], Tensor]:
    """As :func:`forward_from`, for several layers. The graph starts at the earliest."""
    outputs, logits = _capture(model, images, layers)
    for layer, output in zip(layers, outputs, strict=True):
        expected = list(layer.layout.shape)
        expected[layer.layout.batch_axis] = len(images)
        if list(output.shape) != expected or not logits.requires_grad:
            raise _changing_path(layer)
    return outputs, logits


def _choose(model: Classifier, image: Tensor) -> FeatureLayer:
    layers, unavoidable, lost_at = find_feature_maps(model, image)
    modules = [layer for layer in layers if not layer.site.operation]
    if lost_at:
        example = f", such as layer={modules[-1].name!r}" if modules else ""
        raise UnsupportedModelError(
            f"Cannot follow the image's layout through the operation {lost_at!r}, so the last "
            f"feature map is unknown. Name a layer before it{example}, or use occlusion or RISE."
        )
    if not layers:
        raise UnsupportedModelError(
            "No layer of the network gives a grid of features over images of "
            f"{image.shape[2]}×{image.shape[3]}. Use a pixel method such as Integrated Gradients."
        )
    if last := _last_reaching(model, image, unavoidable):
        later = [layer for layer in layers[layers.index(last) + 1 :] if layer in modules]
        norm = next((layer for layer in later if _is_norm(model, layer)), None)
        # A class token's residual bypasses the last block's norm, but no patch does.
        if norm and not _reaching(model, image, [last], blocked=norm):
            return norm
        # A stem that feeds parallel branches is on every path too, but knows little of classes.
        if len(later) <= 0.75 * len(modules):
            return last
    if branch := _last_reaching(model, image, modules):
        raise UnsupportedModelError(
            "The network has parallel branches, so no late feature map carries the whole "
            f"prediction. Name a layer to explain one branch, such as layer={branch.name!r}, or "
            "use a pixel method such as Integrated Gradients."
        )
    raise UnsupportedModelError(
        "No gradient reaches the network's feature maps: it detaches them, or its head is "
        "inactive. Remove any no_grad from its forward pass, or use occlusion or RISE."
    )


def _named(model: Classifier, image: Tensor, name: str) -> FeatureLayer:
    layers = find_feature_maps(model, image, name)[0]
    if not layers:
        raise UnsupportedModelError(
            f"The layer {name!r} does not give a grid of features over images of "
            f"{image.shape[2]}×{image.shape[3]}: it is pooled to one cell, split into windows or "
            "heads, or never called. Name an earlier or outer layer, or none to have one chosen."
        )
    if last := _last_reaching(model, image, layers):
        return last
    raise UnsupportedModelError(
        f"The cells of the layer {name!r} do not reach the output, so its map would be all zeros "
        "(as after a ViT's last attention). Name an earlier layer, or none to have one chosen."
    )


def find_feature_maps(
    model: Classifier, image: Tensor, name: str | None = None
) -> tuple[list[FeatureLayer], list[FeatureLayer], str | None]:
    """Return the feature maps in order, those that no path avoids, and where tracing failed.

    A tensor that no module returns is listed only if no path avoids it.
    """
    tracer = LayoutTracer(image)
    outputs: list[tuple[Site, Footprint]] = []

    def mark(site: Site, output: Tensor) -> Tensor:
        if output not in tracer.footprints:
            return output
        footprint, output = tracer.footprints[output], output.clone()
        # The gradient goes around what a custom function computes, as in hand-made checkpointing.
        bit = 0 if in_autograd_function() else 1 << len(outputs)
        tracer.footprints[output] = replace(footprint, through=footprint.through | bit)
        outputs.append((site, footprint))
        return output

    # A module that several blocks share is hooked under one of its names.
    paths = [name] if name else _candidates(model.network)
    names = {model.network.get_submodule(path): path for path in paths}.values()
    with torch.enable_grad(), intercept(model.network, names, mark, name is None), tracer:
        logits = model(image)
    final = tracer.footprints.get(logits)
    layers: list[FeatureLayer] = []
    unavoidable: list[FeatureLayer] = []
    for bit, (site, footprint) in enumerate(outputs):
        on_every_path = final and final.through >> bit & 1
        if site.operation and not (on_every_path and layers):
            continue
        # What is pooled matters only if paths have met out of sight, as in TorchScript, or if it
        # was cropped.
        if site.is_input and layers[-1] in unavoidable and layers[-1].extent == footprint.extent:
            continue
        layout = find_layout(footprint.boxes)
        # An operation that leaves a single row or column is the first half of a pooling.
        if layout is None or (site.operation and _lines(layout) > _lines(layers[-1].layout)):
            continue
        layers.append(FeatureLayer(site, layout, footprint.extent, footprint.drift))
        if on_every_path:
            unavoidable.append(layers[-1])
    return layers, unavoidable, final.lost_at if final else None


def _lines(layout: Layout) -> int:
    return layout.cells.shape.count(1)


def _candidates(parent: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the names of the modules that compute something and are no part of the pooling."""
    for name, module in parent.named_children():
        if isinstance(module, torch.jit.ScriptModule) or is_attention_pool(module):
            continue
        yield from _candidates(module, f"{prefix}{name}.")
        leaves = [type(part).__name__ for part in module.modules() if not list(part.children())]
        idle = all(leaf == "Identity" or leaf.startswith("Drop") for leaf in leaves)
        if not idle and leaves[-1] not in ("AdaptiveAvgPool2d", "AdaptiveMaxPool2d"):
            yield prefix + name


def _is_norm(model: Classifier, layer: FeatureLayer) -> bool:
    return "Norm" in type(model.network.get_submodule(layer.name)).__name__


def _last_reaching(
    model: Classifier, image: Tensor, layers: list[FeatureLayer]
) -> FeatureLayer | None:
    for end in range(len(layers), 0, -_LAYERS_PER_PASS):
        if reaching := _reaching(model, image, layers[max(end - _LAYERS_PER_PASS, 0) : end]):
            return reaching[-1]
    return None


def _reaching(
    model: Classifier,
    image: Tensor,
    layers: list[FeatureLayer],
    blocked: FeatureLayer | None = None,
) -> list[FeatureLayer]:
    """Return the layers whose cells reach the logits, other than through ``blocked``."""
    outputs, logits = _capture(model, image, [*layers, blocked] if blocked else layers)
    if not logits.requires_grad:
        return []
    if blocked:
        outputs.pop().register_hook(torch.zeros_like)
    # NaN survives weights that are zero, so the answer depends on the wiring alone.
    with torch.autograd.set_detect_anomaly(False):
        seed = torch.full_like(logits, torch.nan)
        gradients = torch.autograd.grad(logits, outputs, seed, materialize_grads=True)
    pairs = zip(layers, gradients, strict=True)
    return [layer for layer, gradient in pairs if layer.layout.arrange(gradient).isnan().any()]


def _capture(
    model: Classifier, images: Tensor, layers: list[FeatureLayer]
) -> tuple[list[Tensor], Tensor]:
    sites = {layer.site for layer in layers}
    outputs, logits = captured(model, images, sites, sites)
    for layer in layers:
        if layer.site not in outputs:
            raise _changing_path(layer)
    return [outputs[layer.site] for layer in layers], logits


def _changing_path(layer: FeatureLayer) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The network does not use the layer {layer.name!r} in the same way for every batch. Name "
        "another layer, or use occlusion or RISE."
    )
