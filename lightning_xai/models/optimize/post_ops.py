"""Having oneDNN add the shortcut and apply the ReLU while it writes a convolution's output.

As operations of their own, they would read and write every feature map twice more.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from lightning_xai.models.optimize.fusing import PackedConvolution


class GraphNetwork(nn.Module):
    """Runs a fused copy along a graph from :func:`post_op_graph`. It gives no gradient."""

    def __init__(self, network: nn.Module, graph: fx.Graph) -> None:
        super().__init__()
        self.network, self.interpreter = network, fx.Interpreter(network, graph=graph)

    def forward(self, inputs: Tensor) -> Any:
        """Return the network's output."""
        return self.interpreter.run(inputs)


def post_op_graph(network: nn.Module) -> fx.Graph | None:
    """Return a graph for any fused copy like this one, or ``None`` if it would gain nothing.

    Raises:
        Exception: Of any kind, if the network branches on a tensor or on its shape.
    """
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    graph = tracer.trace(network)
    if graph.find_nodes(op="get_attr"):  # It may be a constant, which would go stale.
        return None
    layers = {n: network.get_submodule(n.target) for n in graph.find_nodes(op="call_module")}
    for node in (node for node, layer in layers.items() if type(layer) is nn.Identity):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    packed = {
        node
        for node, layer in layers.items()
        if isinstance(getattr(layer, "_conv_forward", None), PackedConvolution)
    }
    for node in list(graph.nodes):
        if type(layers.get(node)) is nn.ReLU or node.target in (F.relu, torch.relu):
            _merge(graph, node, packed)
    graph.owning_module = None
    return graph if graph.find_nodes(op="call_function", target=_convolve) else None


def _merge(graph: fx.Graph, relu: Any, convolutions: set[Any]) -> None:
    """Replace ReLU(convolution + shortcut) by one node, if nothing else reads what lies between."""

    def is_private(node: Any) -> bool:
        return node in convolutions and node.op == "call_module" and len(node.users) == 1

    total = convolution = relu.args[0]
    shortcut, spare = None, False
    if total.target is operator.add and len(total.users) == 1:
        convolution, shortcut = sorted(total.args, key=lambda term: not is_private(term))
        if not isinstance(shortcut, fx.Node) or shortcut is convolution:
            return
        # The sum may go into the shortcut's memory if that has no views, and is not read again.
        readers = set(shortcut.users) - {total}
        spare = {shortcut, *readers} <= convolutions - {convolution}
        spare = spare and all(reader < relu for reader in readers)
    if is_private(convolution):
        with graph.inserting_before(relu):
            layer = graph.create_node("get_attr", convolution.target)
            merged = graph.call_function(_convolve, (layer, convolution.args[0], shortcut, spare))
        relu.replace_all_uses_with(merged)
        convolutions.add(merged)
        for node in dict.fromkeys((relu, total, convolution)):
            graph.erase_node(node)


def _convolve(layer: Any, features: Tensor, shortcut: Tensor | None, spare: bool) -> Tensor:
    """Return ReLU(layer(features) + shortcut)."""
    features, weight = layer._conv_forward.operands(features)
    operators, rest = torch.ops.mkldnn, (weight, layer.bias, *layer._conv_forward.geometry)
    if shortcut is None:
        return operators._convolution_pointwise(features, *rest, "relu", [], None)
    post_ops: tuple[Any, ...] = "add", None, "relu", [], None
    if spare:
        return operators._convolution_pointwise_.binary(shortcut, features, *rest, *post_ops)
    return operators._convolution_pointwise.binary(features, shortcut, *rest, *post_ops)
