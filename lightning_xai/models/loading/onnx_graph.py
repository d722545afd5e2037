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
_IDLE = ("Identity", "Flatten", "Reshape", "Squeeze")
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
        ending = _cut_ending(model.graph)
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
        super().__init__(InputShape.read(shapes, path.name), graph, ending)
        if inputs[0].type not in _FLOATS:
            raise UnsupportedModelError(
                f"{path.name} takes a {inputs[0].type}, and explanations need floats. Export the "
                "network with a float input."
            )
        self._session, self._input = session, (inputs[0].name, inputs[0].type)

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
        outputs = {
            output.name: torch.from_numpy(values).to(inputs)
            for output, values in zip(runtime.get_outputs(), results, strict=True)
            if isinstance(values, np.ndarray) and values.dtype.kind == "f"
        }
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs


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


def _cut_ending(graph: Any) -> Ending | None:
    """Make the graph's only output skip its final activation, and return that activation."""
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(graph.output[0].name) if len(graph.output) == 1 else None
    while node is not None and node.op_type in _IDLE:
        node = makers.get(node.input[0])
    if node is None or node.op_type not in _ENDINGS or node.domain not in ("", "ai.onnx"):
        return None
    if any(attribute.name == "axis" and attribute.i == 0 for attribute in node.attribute):
        return None
    ending = Ending(_ENDINGS[node.op_type])
    node.op_type = "Identity"
    del node.attribute[:]
    return ending
