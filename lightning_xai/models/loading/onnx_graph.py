"""ONNX files, which ONNX Runtime runs on the CPU. They give no gradient."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.core.extras import import_extra
from lightning_xai.models.loading.programs import Ending, InputShape, Program, in_training_mode

_ENDINGS = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
# Converters put these after the last layer. They leave each image's values as they are.
_IDLE = ("Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_SQUASHES = ("Softmax", "Sigmoid", "HardSigmoid")
# These select, scale or average. Of probabilities they make no logits.
_BOUNDED = (
    *(*_IDLE, "Concat", "Gather", "Slice", "Split", "Transpose", "Clip", "Neg", "Sqrt", "Pow"),
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Mean", "Sum"),
    *("ReduceMax", "ReduceMean", "ReduceSum", "GlobalAveragePool", "GlobalMaxPool"),
)
_FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_ERRORS_ONLY = 3
# Protobuf's limit.
_MAX_BYTES = 2**31 - 1


class _Session:
    """A graph with its runtime. Copies share it, and another process starts its own."""

    def __init__(self, graph: bytes) -> None:
        runtime = import_extra("onnxruntime", "onnx", "An ONNX model")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ERRORS_ONLY
        # Its idle threads would take the cores from torch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.graph = graph
        self.runtime = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self.graph,)


class OnnxNetwork(Program):
    """The graph of an ONNX file. Several outputs are returned as a dict, by their names.

    Attributes:
        without_gradient: Why methods that need a gradient or a layer are refused.
    """

    without_gradient = "An ONNX model gives only its outputs, and no gradient."

    def __init__(self, path: Path) -> None:
        model = _read(path)
        if any(_is_training(node) for node in model.graph.node):
            raise in_training_mode(path.name, "BatchNorm")
        self._names = [output.name for output in model.graph.output]
        self._endings, self._squashed = _find_endings(model)
        graph = model.SerializeToString()
        try:
            session = _Session(graph)
        except InputError:
            raise
        except Exception as error:  # Its errors share no base class.
            raise CheckpointError(
                f"ONNX Runtime cannot run {path}: {first_line(error)} Upgrade onnxruntime, or "
                "export the model again."
            ) from error
        inputs = session.runtime.get_inputs()
        shapes = [
            [s if isinstance(s, int) and s > 0 else None for s in one.shape] for one in inputs
        ]
        super().__init__(InputShape.read(shapes, path.name), graph)
        if inputs[0].type not in _FLOATS:
            raise UnsupportedModelError(
                f"{path.name} takes a {inputs[0].type}, and explanations need floats. Export the "
                "network with a float input."
            )
        self._session, self._input = session, (inputs[0].name, inputs[0].type)

    def require_logits(self) -> None:
        """Refuse probabilities that would be read as logits. No trial can see inside the graph."""
        for name in self._squashed:
            if name == "logits" or "logits" not in self._names:
                raise UnsupportedModelError(
                    f"The ONNX model's output {name!r} holds probabilities from a sigmoid or a "
                    "softmax that cannot be taken off, and explanations need logits. Export the "
                    "network without it. If the outputs are quantities, give task='regression'."
                )

    def forward(self, images: Tensor) -> Any:
        """Return the graph's output, or a dict of them. Each final activation runs in torch."""
        outputs = super().forward(images)
        for name, (_, ending) in self._endings.items():
            if name in outputs:
                outputs[name] = ending(outputs[name])
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _run(self, inputs: Tensor) -> Any:
        runtime, (name, kind) = self._session.runtime, self._input
        feed = {name: np.ascontiguousarray(inputs.detach().cpu().numpy(), _FLOATS[kind])}
        try:
            results = runtime.run(None, feed)
        except Exception as error:  # Its errors share no base class.
            raise InputError(
                f"The ONNX model fails on an input of shape {tuple(inputs.shape)}. Give the "
                f"image_size and channels that it was exported for. It says: {first_line(error)}"
            ) from error
        found = dict(zip((output.name for output in runtime.get_outputs()), results, strict=True))
        outputs = {}
        for name in self._names:
            if isinstance(values := found[name], np.ndarray) and values.dtype.kind == "f":
                if name in self._endings:
                    values = found[self._endings[name][0]].reshape(values.shape)
                outputs[name] = torch.from_numpy(values).to(inputs)
        return outputs


def _read(path: Path) -> Any:
    onnx = import_extra("onnx", "onnx", "An ONNX model")
    if not path.is_file():
        raise CheckpointError(f"{path} does not exist. Give the path of an ONNX file.")
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # Protobuf's errors and ONNX's share no base class.
        raise CheckpointError(
            f"{path} is not a whole ONNX model: {first_line(error)} Copy it again, with any file "
            "of weights that was written beside it."
        ) from error
    if not model.graph.output:
        raise CheckpointError(f"{path} holds no ONNX graph. Export or copy it again.")
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_BYTES:
        raise UnsupportedModelError(
            f"{path} has more than 2 GB of weights. Give the network that it was exported from."
        )
    return model


def _is_training(node: Any) -> bool:
    return any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)


def _find_endings(model: Any) -> tuple[dict[str, tuple[str, Ending]], list[str]]:
    """Make the graph also return what each output's final activation is given.

    Returns:
        By output, the name of that value and the activation. Then the other outputs of numbers for
        each image that hold probabilities.
    """
    onnx, graph = import_extra("onnx", "onnx", "An ONNX model"), model.graph
    makers = {name: node for node in graph.node for name in node.output}
    squashed, endings, hidden = _squashed_values(graph), {}, []
    floats = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE
    for output in [one for one in graph.output if one.type.tensor_type.elem_type in floats]:
        if len(output.type.tensor_type.shape.dim) > 2:
            continue
        node, is_reshaped = makers.get(output.name), False
        while node is not None and node.op_type in _IDLE:
            is_reshaped |= node.op_type != "Identity"
            node = makers.get(node.input[0])
        if node is not None and _is_ending(onnx, model, node, is_reshaped):
            endings[output.name] = node.input[0], Ending(_ENDINGS[node.op_type])
        elif output.name in squashed:
            hidden.append(output.name)
    for name in sorted({name for name, _ in endings.values()} - {one.name for one in graph.output}):
        graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    return endings, hidden


def _is_ending(onnx: Any, model: Any, node: Any, is_reshaped: bool) -> bool:
    """Return whether this is a sigmoid, or one softmax over all of an image's outputs."""
    if node.op_type not in _ENDINGS or node.domain not in ("", "ai.onnx"):
        return False
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)
    if node.op_type == "Sigmoid" or not is_reshaped:
        return axis != 0
    graph = onnx.shape_inference.infer_shapes(model).graph
    known = (one for one in (*graph.value_info, *graph.output) if one.name == node.input[0])
    sides = [side.dim_value for one in known for side in one.type.tensor_type.shape.dim]
    long = [at for at, side in enumerate(sides) if at and side != 1]
    return len(long) == 1 and (axis is None or axis % len(sides) == long[0])


def _squashed_values(graph: Any) -> set[str]:
    """Name the values that depend on the images only through a sigmoid or a softmax."""
    varying = {one.name for one in graph.input} - {one.name for one in graph.initializer}
    squashed: set[str] = set()
    for node in graph.node:
        if (inputs := varying.intersection(node.input)) and node.op_type not in ("Shape", "Size"):
            varying.update(node.output)
            if node.op_type in _SQUASHES or (node.op_type in _BOUNDED and inputs <= squashed):
                squashed.update(node.output)
    return squashed
