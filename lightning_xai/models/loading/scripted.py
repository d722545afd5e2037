"""TorchScript modules, whether they were scripted, traced or frozen."""

import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lightning_xai.core.seeding import hash_tensors
from lightning_xai.models.loading.programs import Ending, InputShape, Program, in_training_mode

_KIND = "The TorchScript module"
_ENDINGS = re.compile(r"aten::(softmax|log_softmax|sigmoid)_?")
_RESHAPES = re.compile(r"aten::(squeeze|flatten|view|reshape|contiguous)")


class ScriptedNetwork(Program):
    """A private copy of a TorchScript module, in eval mode.

    A traced module stores its example, which gives the channels and a size that fits.

    Args:
        source: The module, or a file that is trusted to run.
    """

    def __init__(self, source: torch.jit.ScriptModule | Path) -> None:
        if isinstance(source, Path):
            saved, device = source.read_bytes(), torch.device("cpu")
        else:
            saved, device = _saved(source), next(source.parameters(), torch.empty(0)).device
        script, examples = _loaded(saved, device), _examples(saved)
        shapes: list[list[int | None]] = [[*example.shape] for example in examples]
        shape = InputShape.read(shapes or _declared_shapes(script), _KIND)
        _require_eval_mode(script.graph)
        contents = repr([_described(node) for node in _nodes(script.graph)]).encode()
        # Tracing keeps most sizes open, so the example's is only one that is known to fit.
        super().__init__(shape._replace(height=None, width=None), contents, _cut_ending(script))
        self.example_size = shape.size
        self.script = script
        self.register_buffer("_digest", self.get_buffer("_digest").to(device))
        if examples:
            with torch.jit.optimized_execution(False):
                self._free_batch(examples[0].to(device))

    def weights(self) -> Iterator[Tensor]:
        """Yield the parameters, and the kernels that freezing has made constants of."""
        yield from self.parameters()
        for node in _nodes(self.script.graph):
            if "conv" in node.kind():
                yield from filter(torch.is_tensor, (value.toIValue() for value in node.inputs()))

    def _run(self, inputs: Tensor) -> Any:
        return self.script(inputs)

    def __getstate__(self) -> dict[str, Any]:
        """TorchScript cannot be pickled, and its deep copies share their graph."""
        return super().__getstate__() | {"_modules": {}, "saved": _saved(self.script)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("saved")
        super().__setstate__(state)
        self.script = _loaded(saved, self.get_buffer("_digest").device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.get_buffer("_digest").device
        device = fn(self.get_buffer("_digest")).device
        if device != before and any(map(_is_placed, _nodes(self.script.graph))):
            # A graph's constants cannot be moved, or changed once it has run.
            self.script = _loaded(_saved(self.script), device)
        return super()._apply(fn, recurse)


@contextmanager
def _without_deprecation() -> Iterator[None]:
    """The user may have nothing but the file, and so cannot follow torch's advice."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*torch\.jit\.")
        yield


def _saved(module: torch.jit.ScriptModule) -> bytes:
    with _without_deprecation():
        torch.jit.save(module, buffer := io.BytesIO())
    return buffer.getvalue()


def _loaded(saved: bytes, device: torch.device) -> Any:
    """Return a module in eval mode, with one flat graph that makes its tensors on the device."""
    with _without_deprecation():
        script = torch.jit.load(io.BytesIO(saved), map_location=device)
    for module in script.modules():
        module.training = False
    torch._C._jit_pass_inline(script.graph)
    torch._C._jit_pass_constant_propagation_immutable_types(script.graph)  # type: ignore[attr-defined]
    for node in _nodes(script.graph):
        if _is_placed(node) and isinstance(node.output().toIValue(), torch.device):
            node.s_("value", str(device))
    return script


def _examples(saved: bytes) -> list[Tensor]:
    """Return blank tensors like those with which a module was traced, if it has stored any."""
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        if not any(name.endswith("/traced_inputs.pkl") for name in archive.namelist()):
            return []
    with _without_deprecation():
        script = torch.jit.load(io.BytesIO(saved), map_location="cpu", _restore_shapes=True)
    kinds = [value.type() for value in script.graph.inputs()]
    tensors = [kind for kind in kinds if kind.kind() == "TensorType" and kind.sizes() is not None]
    return [torch.zeros(kind.sizes(), dtype=kind.dtype()) for kind in tensors]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _is_placed(node: Any) -> bool:
    is_constant = node.kind() == "prim::Constant"
    return is_constant and node.output().type().kind() in ("TensorType", "DeviceObjType")


def _described(node: Any) -> list[object]:
    """Return an operation with its constants, and without its names, source lines or device."""
    values = (value.toIValue() for value in node.inputs())
    constants = [
        hash_tensors(value) if torch.is_tensor(value) else value
        for value in values
        if not isinstance(value, torch.device)
    ]
    return [node.kind(), constants, [value.node().kind() for value in node.inputs()]]


def _declared_shapes(script: Any) -> list[list[int | None]]:
    """Return a shape with open axes for each input that the signature needs."""
    _, *arguments = script.forward.schema.arguments
    needed = [argument for argument in arguments if not argument.has_default_value()]
    return [[None] * 4 for _ in needed or arguments[:1]]


def _require_eval_mode(graph: Any) -> None:
    """Tracing writes the mode into the graph. A scripted module reads it from an attribute."""
    for node in graph.nodes():
        given = [value.toIValue() for value in node.inputs()]
        if re.fullmatch(r"aten::\w*dropout_?", node.kind()) and given[1] and given[2]:
            raise in_training_mode(_KIND, "dropout")
        has_statistics = (
            node.kind() == "aten::batch_norm" and not node.inputsAt(3).node().mustBeNone()
        )
        if has_statistics and given[5]:
            raise in_training_mode(_KIND, "BatchNorm")


def _cut_ending(script: Any) -> Ending | None:
    """Make the graph return the input of its final activation, and return that activation."""
    (output,) = script.graph.outputs()
    is_reshaped = False
    while _RESHAPES.fullmatch(output.node().kind()) and len(output.uses()) == 1:
        output, is_reshaped = output.node().inputsAt(0), True
    node = output.node()
    if not (found := _ENDINGS.fullmatch(node.kind())) or len(output.uses()) > 1:
        return None
    if is_reshaped and found[1] != "sigmoid":  # Its axis would be another afterwards.
        return None
    logits, *options = node.inputs()
    axis = options[0].toIValue() if options else -1
    if axis is None:
        return None
    output.replaceAllUsesWith(logits)
    node.destroy()
    return Ending(found[1], axis)
