"""Turns an ONNX graph into operator calls on the current device."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import onnx

from opbase.core.dtypes import Array, DType, as_dtype
from opbase.core.errors import OpbaseError
from opbase.core.source import Source
from opbase.frontends.launching import model_error
from opbase.frontends.onnx import converters as converters  # which register themselves
from opbase.frontends.onnx.file import (
    STEERING_ELEMENTS,
    Constant,
    numpy_dtype,
    opset_of,
    read_model,
)
from opbase.frontends.onnx.flattening import FlatGraph
from opbase.frontends.onnx.folding import fold, foldable
from opbase.frontends.onnx.node import CONVERTERS, Node, Site
from opbase.frontends.onnx.patterns import recompose
from opbase.frontends.onnx.precision import device_dtype
from opbase.frontends.onnx.stand_ins import file_dtype, made_exact, note_dtype, refuse_float64
from opbase.frontends.onnx.values import Unsupported, Value, Values
from opbase.ops.decompositions.calls import cast, checked_cast, launch
from opbase.runtime.caller import called_from
from opbase.runtime.device import current_device
from opbase.runtime.memory.tensor import Tensor

# The values of their float inputs decide a shape or a kernel.
_STEERED_BY_FLOATS = ("Dropout", "Pow", "Resize", "Upsample")


class Network:
    """A graph that is ready to run: its nodes in order, and its constants."""

    def __init__(self, model: onnx.ModelProto, path: Path = Path("model.onnx")) -> None:
        graph, self.path, self.opset = model.graph, path, opset_of(model)
        flat = FlatGraph(graph, path)
        self.constants = flat.constants
        self.inputs = [each for each in graph.input if each.name not in self.constants]
        self.outputs = {each.name: each.type.tensor_type.elem_type for each in graph.output}
        self._external = {each.name for each in graph.initializer if each.external_data}
        self.nodes = recompose(flat.nodes, self.constants, list(self.outputs))
        self._folded = foldable(self.nodes, set(self.constants))

    def unsupported(self) -> list[str]:
        """Each operator or attribute value that cannot run, with how many nodes use it."""
        launched = [node for node in self.nodes if node not in self._folded]
        counts = Counter(problem for node in launched for problem in _problems(node))
        computed = {name for node in launched for name in node.outputs}
        counts.update(
            "If on computed data" for n in launched if n.kind == "If" and n.inputs[0] in computed
        )
        return [f"{problem} (×{count})" for problem, count in sorted(counts.items())]

    def checked(self) -> Self:
        if problems := self.unsupported():
            raise Unsupported(
                f"unsupported operators: {', '.join(problems)}; export the model without them"
            )
        return self

    def start(self, floats: DType | None = None, given: Mapping[str, Array] = {}) -> Values:
        """The values before the first node. Keep them: they hold the weights on the device."""
        device = current_device()
        values = Values(self.opset, floats, given)
        values.constants.update(self.constants)
        if not device.values:
            values.constants.update(self._placeholders())
        return values

    def launch(self, values: Values, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Makes the calls of every node. A tensor is let go after its last use."""
        values.keep_only_weights()
        for declared in self.inputs:
            name, dtype = declared.name, numpy_dtype(declared.type.tensor_type.elem_type)
            convert = cast if inputs[name].dtype.is_float else checked_cast
            with called_from(self._source(values, name)):
                values.computed[name] = convert(inputs[name], device_dtype(dtype, values.floats))
            note_dtype(values, name, dtype)
        last_use = {name: node for node in self.nodes for name in node.inputs}
        for node in self.nodes:
            if not all(values.known(name).all() == taken for name, taken in node.guards):
                continue
            results = self._convert(Site(node, values))
            if any(node.outputs[len(results) :]):
                raise Unsupported(f"{node}: only its first {len(results)} outputs are supported")
            values.computed.update(zip(node.outputs, results, strict=False))
            for name in (*node.inputs, *node.outputs):
                if last_use.get(name, node) is node and name not in self.outputs:
                    values.computed.pop(name, None)
        for name in self.outputs:
            is_given = name in inputs or isinstance(values[name], Constant)
            if is_given and file_dtype(values, name) == np.float64:
                refuse_float64(values, f"output {name!r} is")
        outputs = {name: _own_memory(values, name, inputs) for name in self.outputs}
        values.computed.clear()
        return outputs

    def as_declared(self, name: str, output: Array, floats: DType | None) -> Array:
        """In the file's dtype, unless `floats` replaced it."""
        if not self.outputs[name] or (floats is not None and as_dtype(output.dtype).is_float):
            return output
        return output.astype(numpy_dtype(self.outputs[name]), copy=False)

    def _source(self, values: Values, name: str) -> Source:
        """For the launches of a node or an input. Under `--dtype fp16` they must not overflow."""
        source = Source(f"{self.path.name}: {name}", 0)
        if values.floats is DType.FLOAT16:
            current_device().checks.narrowed.add(source)
        return source

    def _convert(self, site: Site) -> Sequence[Value]:
        node = site.node
        try:
            if node in self._folded:
                return fold(site)
            with called_from(self._source(site.values, node.name or node.outputs[0])):
                results = CONVERTERS[node.kind].convert(site)
                first, *others = [results] if isinstance(results, Tensor | Constant) else results
                return [made_exact(site, first), *others]
        except OpbaseError as error:
            raise model_error(node, error) from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            shapes = [list(site.shape(n)) for n in range(len(node.inputs)) if site.has(n)]
            raise OpbaseError(
                f"{node}: its attributes do not go with inputs of shapes {shapes} ({error!r})"
            ) from None

    def _placeholders(self) -> Iterator[tuple[str, Constant]]:
        """For the constants whose values timing does not depend on, so that none is read."""
        steered = [n for n in self.nodes if n in self._folded or n.kind in _STEERED_BY_FLOATS]
        steering = {name for node in steered for name in node.inputs}
        for name, constant in self.constants.items():
            shape, dtype, is_external = constant.shape, constant.dtype, name in self._external
            if constant.size > STEERING_ELEMENTS and (is_external or dtype != np.int64):
                yield name, replace(constant, read=partial(np.zeros, shape, dtype))
            elif is_external and dtype.kind == "f" and name not in steering:
                # It may be a divisor or a scale, which cannot be zero.
                yield name, replace(constant, read=partial(np.full, shape, 0.5, dtype))


def _own_memory(values: Values, name: str, inputs: Mapping[str, Tensor]) -> Tensor:
    """An output is dense, and is no view of an input or of a constant."""
    output = values.tensor(name)
    is_borrowed = isinstance(values[name], Constant) or any(
        output.buffer is each.buffer for each in inputs.values()
    )
    return launch("copy", output) if is_borrowed or not output.layout.is_contiguous else output


def _problems(node: Node) -> Iterator[str]:
    if node.kind not in CONVERTERS:
        yield node.kind
        return
    for attribute, supported in CONVERTERS[node.kind].only.items():
        if attribute in node.attrs and node.attrs[attribute] not in supported:
            yield f"{node.kind} with {attribute}={node.attrs[attribute]}"


def load_network(path: Path) -> Network:
    """It refuses a model that cannot run, and names every operator that is in the way."""
    model = read_model(path)
    try:
        return Network(model, path).checked()
    except OpbaseError as error:
        raise model_error(path, error) from None
