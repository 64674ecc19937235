"""Walks a TFLite graph into the builder. The file declares every tensor's shape."""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npusim.base.collector import collector_paused
from npusim.base.errors import InputError, check_limit
from npusim.networks.graph import composites
from npusim.networks.graph.builder import Builder, Tensor
from npusim.networks.graph.fusion import Fused
from npusim.networks.layer import MAX_LAYERS
from npusim.networks.readers.tflite import file
from npusim.networks.readers.tflite.operators import HANDLERS, VIEWS, TfliteCall, activated

_MAX_DEPTH = 32
_FIX_SIZES = "convert the model with every input's size fixed"
_COMPILED = {"ethos-u": "Vela", "edgetpu-custom-op": "The Edge TPU Compiler"}
"""The operator that each compiler leaves in place of the layers that it took."""
_SIZED_BY_DATA = ("WHERE", "UNIQUE")
# What a loop's counter and condition are computed with.
_COUNTING: dict[str, Any] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
}


class _Operand(NamedTuple):
    tensor: Tensor
    scalar: Any = None
    """Its value, if it is one whole number that is known before the model runs."""
    is_sized_by_data: bool = False
    """Its declared shape is then only a placeholder."""


def read_graph(path: Path, times: Mapping[str, float]) -> tuple[Fused, set[str]]:
    """Its layers, and the operators in it."""
    try:
        with collector_paused():
            return _SubgraphWalk(file.Flatbuffer(path), times).whole()
    except InputError:
        raise
    except file.DAMAGE as error:
        raise InputError("this TFLite model is truncated or damaged") from error


class _SubgraphWalk:
    def __init__(self, model: file.Flatbuffer, times: Mapping[str, float]) -> None:
        self._model, self._times, self._net = model, times, Builder()
        self._constants: dict[tuple[int, int], _Operand] = {}
        self._operators: set[str] = set()
        self._states: list[Tensor] = []
        """What a streaming model keeps for its next request."""
        self._nodes = 0

    def whole(self) -> tuple[Fused, set[str]]:
        self._refuse_compiled()
        main = self._model.graphs[0]
        inputs = [main.tensors[at] for at in file.integers(main.inputs)]
        for each in inputs:
            if any(file.open_axes(each)):
                raise InputError(
                    f"input {_name(each)} has open sizes besides the batch; {_FIX_SIZES}"
                )
        outputs = self._graph(0, [self._input(each) for each in inputs], 0)
        kept = *(each.tensor for each in outputs), *self._states
        return self._net.finish(*kept, keeps_floats=True), self._operators

    def _refuse_compiled(self) -> None:
        nodes = (node for graph in self._model.graphs for node in graph.operators or ())
        for operator in map(self._model.operator, nodes):
            # Vela's has scratch tensors that nothing makes, so not even a time stands for it.
            if operator in _COMPILED and (operator == "ethos-u" or operator not in self._times):
                raise composites.compiled_by(_COMPILED[operator])

    def _input(self, tensor: Any) -> _Operand:
        made = self._net.input(*file.shape_of(tensor))
        return _Operand(made._replace(format=file.format_of(tensor)))

    def _graph(self, number: int, inputs: Sequence[_Operand], depth: int) -> list[_Operand]:
        check_limit("graphs inside each other", depth, _MAX_DEPTH)
        graph = self._model.graphs[number]
        made = dict(zip(file.integers(graph.inputs), inputs, strict=True))
        self._nodes += 1 + len(graph.operators or ())
        check_limit("operators", self._nodes, MAX_LAYERS)
        for place, node in enumerate(graph.operators or ()):
            operator = self._model.operator(node)
            self._operators.add(operator)
            name = f"{operator.lower()}_{place}"
            try:
                read = [
                    None if at < 0 else made.get(at) or self._constant(number, at)
                    for at in file.integers(node.inputs)
                ]
                results = self._node(
                    graph, node, f"graph{number}.{name}" if number else name, read, depth
                )
            except InputError as error:
                raise InputError(f"operator {place} ({operator:.60}): {error.cause}") from None
            outputs = file.integers(node.outputs)
            if operator in _SIZED_BY_DATA or any(x and x.is_sized_by_data for x in read):
                are_open = (bool(file.open_axes(graph.tensors[at])) for at in outputs)
                pairs = zip(results, are_open, strict=True)
                results = [x._replace(is_sized_by_data=is_open) for x, is_open in pairs]
            made.update(zip(outputs, results, strict=True))
        return [made.get(at) or self._constant(number, at) for at in file.integers(graph.outputs)]

    def _constant(self, graph: int, index: int) -> _Operand:
        if (graph, index) not in self._constants:
            self._constants[graph, index] = self._stored(self._model.graphs[graph].tensors[index])
        return self._constants[graph, index]

    def _stored(self, tensor: Any) -> _Operand:
        shape, values = file.shape_of(tensor), self._model.values(tensor)
        if tensor.isVariable or not prod(shape):  # a recurrent layer's first state
            return _Operand(Tensor(shape))
        if values is None:
            raise InputError(f"nothing makes the tensor {_name(tensor)}, and it has no values")
        if file.is_index(tensor) or not shape:
            return _Operand(Tensor(shape), values.item() if values.size == 1 else None)
        zeros = file.zero_share(tensor, values, prod(shape))
        weight = self._net.weight(*shape, zero_share=zeros)
        bits = file.stored_bits(tensor, values)
        return _Operand(weight._replace(format=file.format_of(tensor), bits=bits))

    def _node(
        self, graph: Any, node: Any, name: str, read: list[_Operand | None], depth: int
    ) -> list[_Operand]:
        operator, given = self._model.operator(node), [each for each in read if each]
        outputs = [graph.tensors[at] for at in file.integers(node.outputs)]
        shapes, options = list(map(file.shape_of, outputs)), node.builtinOptions
        tensors = [each.tensor for each in given]
        if operator in self._times:
            made = composites.timed(self._net, name, self._times[operator], tensors, shapes)
            return list(map(self._typed, outputs, made))
        match operator:
            case "WHILE":
                while _decided(
                    self._graph(options.condSubgraphIndex, given, depth + 1)[0], operator
                ):
                    given = self._graph(options.bodySubgraphIndex, given, depth + 1)
                return [
                    _Operand(self._net.view(at, x.tensor), x.scalar)
                    for at, x in zip(shapes, given, strict=True)
                ]
            case "IF":
                branches = options.elseSubgraphIndex, options.thenSubgraphIndex
                return self._graph(branches[_decided(given[0], operator)], given[1:], depth + 1)
            case "STABLEHLO_COMPOSITE":
                return self._graph(
                    node.builtinOptions2.decompositionSubgraphIndex, given, depth + 1
                )
            case "READ_VARIABLE":
                return [self._input(outputs[0])]
            case "ASSIGN_VARIABLE" | "CALL_ONCE":
                self._states += tensors
                return []
        if operator not in HANDLERS:
            raise composites.unknown_cost(operator, "tflite")
        if operator not in VIEWS and any(each.is_sized_by_data for each in given):
            unknown = composites.unknown_cost(operator, "tflite")
            raise InputError(f"its input's size depends on the data, so {unknown.cause}")
        if operator not in VIEWS and any(len(file.open_axes(each)) > 1 for each in outputs):
            raise InputError(f"its result's size is left open; {_FIX_SIZES}")
        if operator == "RESHAPE" and tensors[0].elements != prod(shapes[0]):
            raise InputError(f"it can't reshape {tensors[0].shape} to {shapes[0]}; {_FIX_SIZES}")
        call = TfliteCall(self._net, name, [x and x.tensor for x in read], shapes[0], options)
        result = activated(call, HANDLERS[operator](call))
        scalar = _computed(operator, [each.scalar for each in given])
        return [self._typed(each, result)._replace(scalar=scalar) for each in outputs]

    def _typed(self, declared: Any, made: Tensor) -> _Operand:
        """A constant keeps the format that it is stored in, however it is widened for use."""
        made = self._net.view(file.shape_of(declared), made)
        return _Operand(made._replace(format=file.format_of(declared)) if made.sources else made)


def _computed(operator: str, scalars: list[Any]) -> Any:
    if operator in ("CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"):
        return scalars[0]
    return _COUNTING[operator](*scalars) if operator in _COUNTING and None not in scalars else None


def _decided(condition: _Operand, operator: str) -> bool:
    if condition.scalar is None:
        unknown = composites.unknown_cost(operator, "tflite")
        raise InputError(f"what it runs depends on the data, so {unknown.cause}")
    return bool(condition.scalar)


def _name(tensor: Any) -> str:
    return f"{(tensor.name or b'').decode(errors='replace')!r:.100}"
