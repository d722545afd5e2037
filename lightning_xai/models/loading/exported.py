"""Programs from ``torch.export``, as networks that have their layers' names and take any batch."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, UnflattenedModule

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import InputError, UnsupportedModelError
from lightning_xai.core.freezing import copied
from lightning_xai.models.loading.programs import InputShape, Program, in_training_mode

_KIND = "The exported program"
_GUARDS = "_guards_fn"
# They compute nothing, and would hold the program to its example's batch and device.
_CHECKS = ("_assert", "sym_constrain")
_RESHAPES, _REPEATS = ("view", "reshape", "_unsafe_view"), ("expand", "repeat")
_DROPOUTS = ("dropout", "dropout_", "feature_dropout", "feature_dropout_", "alpha_dropout")
# Without its overload, an operation has the name by which explainers know it.
_USUAL_OVERLOADS = ("default", "Tensor", "dim", "int", "using_ints")
# Only ``run_decompositions`` makes these. It also spells activations out, which hides them.
_DECOMPOSED = ("convolution", "addmm")
_PATH = re.compile(r"\w+(\.\w+)*")
_NO_FEATURES = re.compile(r"\b(Identity|Drop\w*|Adaptive(Avg|Max)Pool2d)\b")


class Layer(nn.Module):
    """Stands for a module of the exported network: it holds its weights, and gets its output."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def forward(self, output: Tensor) -> Tensor:
        """Return what the graph has computed, so that a forward hook can read or replace it."""
        return output

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new weights as torch's own layers do, for the randomisation test."""
        for name, tensor in itertools.chain(self._parameters.items(), self._buffers.items()):
            if tensor is not None and name == "weight" and tensor.ndim > 1:
                nn.init.kaiming_uniform_(tensor, a=5**0.5)
            elif tensor is not None and name in ("weight", "bias", "running_mean", "running_var"):
                tensor.fill_(name in ("weight", "running_var"))


class NormLayer(Layer):
    """A layer that normalises, which Grad-CAM prefers in a transformer."""


@dataclass(frozen=True)
class _Value:
    """The result of an earlier step."""

    index: int


@dataclass(frozen=True)
class _PerImage:
    """A length that grows with the batch."""

    length: int


@dataclass(frozen=True)
class _Device:
    """Wherever the images are."""


@dataclass
class _Step:
    """Sets a value: by a ``function``, one of ``torch``'s, an ``attribute``, or a ``layer``."""

    index: int
    kind: str
    target: Any
    args: Any = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    last_uses: list[int] = field(default_factory=list)


@dataclass
class _Graph:
    """A program's steps. Unlike an fx graph, they can be pickled for a spawned process."""

    steps: list[_Step]
    output: Any
    guards: Callable[[Tensor], object] | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The guards are a closure, and the first process has passed them already.
        return vars(self) | {"guards": None}


class ExportedNetwork(Program):
    """An exported program. It shares the program's weights, under the original network's names.

    A fixed batch size is lifted if a trial shows that the results stay the same. Otherwise the
    program runs one batch at a time, and its layers are not called.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten()).eval()
        >>> program = torch.export.export(network, (torch.rand(1, 1, 8, 8),))
        >>> ExportedNetwork(program.module())(torch.rand(5, 1, 8, 8)).shape
        torch.Size([5, 2])
    """

    def __init__(self, module: fx.GraphModule) -> None:
        _require_eval_mode(module)
        inputs = [node for node in module.graph.nodes if _is_input(node)]
        shapes = [list(map(_fixed, node.meta["val"].shape)) for node in inputs]
        shape, example = InputShape.read(shapes, _KIND), inputs[0].meta["val"]
        if not example.is_floating_point():
            raise UnsupportedModelError(
                f"{_KIND} takes {example.dtype} images, and explanations need floats. Export the "
                "network with a float example."
            )
        self._example_shape = sides = tuple(map(_example, example.shape))
        builder = _Builder(module, inputs[0], shape.batch)
        # An attribute's name stands for its weights. Layers' names are no part of the computation.
        computed = [(s.kind, str(s.target), s.args, s.kwargs) for s in builder.steps]
        contents = [step for step in computed if step[0] != "layer"], builder.output
        super().__init__(shape, re.sub(r" at 0x\w+", "", repr(contents)).encode())
        self.example_size = sides[1:3] if shape.channels_last else sides[2:]  # type: ignore[assignment]
        guards = getattr(module, _GUARDS, None) if shape.size is None else None
        is_alone = len(module.graph.find_nodes(op="placeholder")) == 1
        self._graph = _Graph(builder.steps, builder.output, None)
        if guards is not None and is_alone:
            self._graph.guards = guards.forward
        self._take_weights(module, builder.kinds)
        if shape.batch is not None:
            device = next(module.parameters(), torch.empty(0)).device
            self._free_batch(torch.empty(sides, dtype=example.dtype, device=device))

    def _take_weights(self, module: nn.Module, kinds: Mapping[str, str]) -> None:
        for step in self._graph.steps:
            if step.kind == "layer":
                self._layer(step.target, kinds)
            elif step.kind == "attribute":
                path, _, name = step.target.rpartition(".")
                owner, value = self._layer(path, kinds), attrgetter(step.target)(module)
                if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                    owner.register_buffer(name, value)
                else:
                    setattr(owner, name, value)
        for layer in self.modules():
            layer.training = False

    def _layer(self, path: str, kinds: Mapping[str, str]) -> nn.Module:
        if not path:
            return self
        outer, _, name = path.rpartition(".")
        parent = self._layer(outer, kinds)
        if name not in parent._modules:
            parent.add_module(name, NormLayer() if "Norm" in kinds.get(path, "") else Layer())
        return parent.get_submodule(name)

    def _run(self, inputs: Tensor) -> Any:
        self._check_guards(inputs)
        values = {0: inputs}
        count, device = inputs.shape[0], inputs.device

        def resolved(item: Any) -> Any:
            if isinstance(item, _Value):
                return values[item.index]
            if isinstance(item, _PerImage):
                return item.length * count
            return device if isinstance(item, _Device) else item

        for step in self._graph.steps:
            args, kwargs = _mapped(resolved, (step.args, step.kwargs))
            if step.kind == "attribute":
                values[step.index] = attrgetter(step.target)(self)
            elif step.kind != "layer":
                function = attrgetter(step.target)(torch) if step.kind == "torch" else step.target
                values[step.index] = function(*args, **kwargs)
            elif self.input_shape.batch is None:  # A hook would see only a part of the images.
                values[step.index] = self.get_submodule(step.target)(*args)
            for index in step.last_uses:
                del values[index]
        return _mapped(resolved, self._graph.output)

    def _check_guards(self, inputs: Tensor) -> None:
        """Refuse a size at which the network might have taken another path than the program."""
        if self._graph.guards is None:
            return
        try:
            shape = self._example_shape[0], *inputs.shape[1:]
            self._graph.guards(torch.empty(shape, device="meta"))
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"{_KIND} cannot take an input of shape {tuple(inputs.shape)}. Give the image_size "
                f"that it was exported for. It says: {first_line(error)}"
            ) from None


class _Builder:
    """Turns an fx graph into steps. The images are the value 0."""

    def __init__(self, module: fx.GraphModule, images: fx.Node, batch: int | None) -> None:
        self.steps: list[_Step] = []
        #: The class of each layer, by its path.
        self.kinds: dict[str, str] = {}
        self._batch, self._indices, self._varying = batch, {images: 0}, {images}
        nodes = [node for node in module.graph.nodes if _computes(node)]
        self._is_decomposed = any(_name(node) in _DECOMPOSED for node in nodes)
        ends = self._layer_ends([node for node in nodes if node.op == "call_function"])
        for node in nodes:
            self._indices[node] = len(self._indices)
            if self._varying.intersection(node.all_input_nodes):
                self._varying.add(node)
            self.steps.append(self._step(node))
            for path, output in ends.get(node, ()):
                if output in self._varying:
                    index = self._indices[output]
                    self.steps.append(_Step(index, "layer", path, (_Value(index),)))
        (last,) = module.graph.find_nodes(op="output")
        self.output = self._plain(module.graph.process_outputs(last.args[0]))
        used = set(_indices_in(self.output))
        for step in reversed(self.steps):
            step.last_uses = sorted(set(_indices_in((step.args, step.kwargs))) - used)
            used.update(step.last_uses)

    def _step(self, node: fx.Node) -> _Step:
        index, target, name = self._indices[node], node.target, _name(node)
        if node.op == "get_attr":
            return _Step(index, "attribute", target)
        args, kwargs = self._plain((node.args, node.kwargs))
        if isinstance(target, torch._ops.HigherOrderOperator):
            return _Step(index, "torch", f"ops.higher_order.{target.name()}", args, kwargs)
        if not isinstance(target, torch._ops.OpOverload):
            return _Step(index, "function", target, args, kwargs)
        if name in _DROPOUTS:
            return _Step(index, "function", _unchanged, args[:1])
        if name == "batch_norm":
            features, weight, bias, mean, variance, training, momentum, eps, _ = args
            args = (features, mean, variance, weight, bias, training, momentum, eps)
        if name in ("batch_norm", "conv2d", "linear"):
            return _Step(index, "torch", f"nn.functional.{name}", args, kwargs)
        if self._batch and name in (
            _RESHAPES if node.args[:1] and self._varies(node) else _REPEATS
        ):
            first = args[1][0] if isinstance(args[1], list) and args[1] else None
            if isinstance(first, int) and first > 0 and first % self._batch == 0:
                args = (args[0], [_PerImage(first // self._batch), *args[1][1:]], *args[2:])
        path = f"ops.{target.namespace}.{name}"
        if self._is_decomposed or target._overloadname not in _USUAL_OVERLOADS:
            path += f".{target._overloadname}"
        return _Step(index, "torch", path, args, kwargs)

    def _varies(self, node: fx.Node) -> bool:
        return isinstance(node.args[0], fx.Node) and node.args[0] in self._varying

    def _plain(self, arguments: Any) -> Any:
        def plain(item: Any) -> Any:
            if isinstance(item, fx.Node):
                known = item in self._indices
                return _Value(self._indices[item]) if known else item.meta["val"]
            return _Device() if isinstance(item, torch.device) else item

        return _mapped(plain, arguments)

    def _layer_ends(self, nodes: list[fx.Node]) -> dict[fx.Node, list[tuple[str, fx.Node]]]:
        """For each node, return the modules that end there with their outputs, innermost first."""
        stacks = {node: list(node.meta.get("nn_module_stack", {}).items()) for node in nodes}
        ends: dict[fx.Node, list[tuple[str, fx.Node]]] = {}
        for depth in reversed(range(max(map(len, stacks.values()), default=0))):
            calls = itertools.groupby(nodes, lambda node, at=depth: stacks[node][at : at + 1])  # type: ignore[misc]
            for call, members in calls:
                if not call:
                    continue
                (_, (path, kind)), inside = call[0], list(members)
                self.kinds[path] = str(kind).rpartition(".")[2]
                own = set(inside)
                outputs = [n for n in inside if _is_tensor(n) and n.users.keys() - own]
                if (
                    len(outputs) == 1
                    and _PATH.fullmatch(path)
                    and not _NO_FEATURES.search(str(kind))
                ):
                    ends.setdefault(inside[-1], []).append((path, outputs[0]))
        return ends


def with_exported_wrapped(source: ExportedProgram | nn.Module) -> nn.Module:
    """Return a network for a program. A module that holds one is copied, and any other returned."""
    module = source.module() if isinstance(source, ExportedProgram) else source
    if any(isinstance(inner, UnflattenedModule) for inner in module.modules()):
        raise UnsupportedModelError(
            "The network is an unflattened program. Give the ExportedProgram that it came from."
        )
    if _is_exported(module):
        return ExportedNetwork(module)  # type: ignore[arg-type]
    inside: list[Any] = [inner for inner in module.modules() if _is_exported(inner)]
    return copied(module, {id(one): ExportedNetwork(one) for one in inside}) if inside else module


def _is_exported(module: nn.Module) -> bool:
    """Unlike a symbolic trace or a branch's subgraph, it has the structure and shapes of inputs."""
    if not isinstance(module, fx.GraphModule):
        return False
    return hasattr(module, "_in_spec") and any(map(_is_input, module.graph.nodes))


def _require_eval_mode(module: nn.Module) -> None:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule))
    for node in itertools.chain.from_iterable(graph.nodes for graph in graphs):
        if isinstance(node.target, torch._ops.OpOverload):
            names = (argument.name for argument in node.target._schema.arguments)
            given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
            is_training = given.get("train") or given.get("training")
            if (is_training and given.get("p")) or given.get("dropout_p"):
                raise in_training_mode(_KIND, "dropout")
            if is_training and given.get("running_mean") is not None:
                raise in_training_mode(_KIND, "BatchNorm")


def _is_input(node: fx.Node) -> bool:
    return node.op == "placeholder" and _is_tensor(node)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _computes(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return bool(node.users)
    return node.op == "call_function" and not _name(node).startswith(_CHECKS)


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _fixed(side: Any) -> int | None:
    return side if isinstance(side, int) else side.node.maybe_as_int()


def _example(side: Any) -> int:
    return side if isinstance(side, int) else int(side.node.hint or 2)


def _unchanged(features: Tensor) -> Tensor:
    return features


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply a function to the leaves of nested arguments, which become plain containers."""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return {key: _mapped(function, inner) for key, inner in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_mapped(function, one) for one in item)
    if isinstance(item, slice):
        return slice(*_mapped(function, (item.start, item.stop, item.step)))
    return function(item)


def _indices_in(arguments: Any) -> Iterator[int]:
    leaves: list[Any] = []
    _mapped(leaves.append, arguments)
    return (leaf.index for leaf in leaves if isinstance(leaf, _Value))
