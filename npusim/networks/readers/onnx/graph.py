"""Walks an ONNX graph at given input sizes, into the builder."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, cast

import numpy as np
import onnx
from onnx import TensorProto

from npusim.base.collector import collector_paused
from npusim.base.errors import InputError, check_limit, unknown_name
from npusim.base.progress import progress
from npusim.networks.graph import composites
from npusim.networks.graph.builder import Builder, Tensor
from npusim.networks.graph.fusion import Fused
from npusim.networks.readers.onnx import loops
from npusim.networks.readers.onnx import runtime as onnx_runtime
from npusim.networks.readers.onnx.advice import tensors_before
from npusim.networks.readers.onnx.file import MAX_NODES, in_order, names_read, node_name, zero_share
from npusim.networks.readers.onnx.inputs import split_inputs
from npusim.networks.readers.onnx.operators import EVALUATED, HANDLERS, NodeCall
from npusim.networks.readers.onnx.shapes import (
    Inference,
    Typed,
    Value,
    largest_results,
    of_array,
    of_filler,
    of_tensor,
    of_type,
)
from npusim.networks.readers.onnx.stored import as_typed

_NODES_PER_REPORT = 1000
_STANDARD = ("", "ai.onnx")
_NEVER_WEIGHTS = (TensorProto.INT64, TensorProto.BOOL)


def read_graph(
    model: onnx.ModelProto,
    sizes: Mapping[str, int],
    times: Mapping[str, float],
    given: Mapping[str, float],
) -> tuple[Fused, set[str]]:
    """Its layers, and the operators in it."""
    with collector_paused(), progress("reading the graph", len(model.graph.node)) as report:
        return GraphWalk(model, sizes, times, given).whole(report)


class GraphWalk:
    def __init__(
        self,
        model: onnx.ModelProto,
        sizes: Mapping[str, int],
        times: Mapping[str, float],
        given: Mapping[str, float],
    ) -> None:
        self.net, self.operators = Builder(), set[str]()
        self._sizes, self._times, self._given, self._nodes = sizes, times, given, 0
        opsets = {each.domain: each.version for each in model.opset_import}
        self._inference = Inference({"": opsets.get("ai.onnx", 0)} | opsets)
        declared = (*model.graph.value_info, *model.graph.output)
        self._declared = {each.name: each for each in declared if each.HasField("type")}
        self._values: dict[str, Value] = {}
        self._inputs, self._main = {each.name for each in model.graph.input}, model.graph
        self._outermost = onnx.NodeProto()
        """The node of the main graph that is being read."""
        for inputs, make in zip(
            split_inputs(model.graph), (self.net.input, self.net.weight), strict=True
        ):
            for each in inputs:
                typed = of_type(each.type, sizes)
                if typed is not None:
                    self.keep(each.name, Value(typed, make(*typed.shape)))

    def whole(self, report: Callable[[float], None]) -> tuple[Fused, set[str]]:
        outputs = self.graph(self._main, report)
        for name in self._given.keys() - self._values.keys():
            cause = unknown_name("tensor", name, self._values)
            raise InputError(cause, key=("reader", "values", name))
        return self.net.finish(*(each.tensor for each in outputs)), self.operators

    def graph(
        self, graph: onnx.GraphProto, report: Callable[[float], None] = lambda done: None
    ) -> list[Value]:
        self.store(graph)
        return self.run(graph, in_order(graph), report)

    def store(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self.keep(tensor.name, self._literal(of_tensor(tensor), zero_share(tensor)))
        for sparse in graph.sparse_initializer:
            typed = Typed(sparse.values.data_type, tuple(sparse.dims))
            self.keep(sparse.values.name, self._literal(typed))

    def run(
        self,
        graph: onnx.GraphProto,
        nodes: list[onnx.NodeProto],
        report: Callable[[float], None] = lambda done: None,
    ) -> list[Value]:
        self._nodes += len(nodes)
        check_limit("nodes", self._nodes, MAX_NODES)
        for done, node in enumerate(nodes):
            self._outermost = node if graph is self._main else self._outermost
            try:
                for name, value in zip(node.output[:], self._node(node), strict=False):
                    self.keep(name, value)
            except InputError as error:
                raise error if error.key else _at(node, error.cause) from None
            except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
                # Inference lets some malformed nodes through, and doesn't know the vendors'.
                raise _at(node, f"its inputs and attributes don't fit together: {error}") from error
            if not done % _NODES_PER_REPORT:
                report(done)
        return [self._value(each.name) for each in graph.output]

    def keep(self, name: str, value: Value) -> None:
        if name in self._given:
            value = value._replace(typed=_filled(value.typed, name, self._given[name]))
        tensor = as_typed(value.tensor, value.typed.dtype)
        self._values[name] = value if tensor is value.tensor else value._replace(tensor=tensor)

    def _value(self, name: str) -> Value:
        if name not in self._values:
            raise InputError(f"nothing makes the tensor {name!r:.100}")
        return self._values[name]

    def _literal(self, typed: Typed, zeros: float = 0.0) -> Value:
        dtype, shape, _ = typed
        is_weight = shape and dtype not in _NEVER_WEIGHTS
        tensor = self.net.weight(*shape, zero_share=zeros) if is_weight else Tensor(shape)
        return Value(typed, tensor, True)

    def _read_by(self, node: onnx.NodeProto) -> list[Value | None]:
        return [self._value(name) if name else None for name in node.input[:]]

    def _node(self, node: onnx.NodeProto) -> Sequence[Value]:
        operator = node.op_type
        self.operators.add(operator)
        inputs = self._read_by(node)
        if operator in self._times:
            return self._timed(node)
        if node.domain in _STANDARD:
            if operator in HANDLERS and self._inference.of(node).has(operator):
                return self._standard(node, inputs)
            known = self._before_running(self._call(node, inputs), inputs)
            if known is not None:
                return known
        if node.domain in (*_STANDARD, onnx_runtime.DOMAIN):
            if operator in onnx_runtime.ALIASES:
                return self._aliased(node, inputs)
            if operator in onnx_runtime.HANDLERS:
                return self._self_shaped(node, inputs)
        if node.domain in _STANDARD and operator in HANDLERS:
            raise InputError("the version of ONNX that the file declares has no such operator")
        if operator == "EPContext":
            raise composites.compiled_by("An execution provider of ONNX Runtime")
        cause = f"the cost of operator {operator!r} is unknown"
        if self._can_time(node):
            raise InputError(composites.unknown_cost(operator, "onnx").cause + self._or_cut())
        advice = f"export the model without it{self._or_cut()}"
        raise InputError(f"{cause}, and so is the shape of its result; {advice}")

    def _can_time(self, node: onnx.NodeProto) -> bool:
        try:
            self._timed_shapes(node)
        except InputError:
            return False
        return True

    def _or_time(self, node: onnx.NodeProto) -> str:
        setting = f"reader: {{kind: onnx, times: {{{node.op_type}: 5 us}}}}"
        return f", or its time for one request, as in {setting}" if self._can_time(node) else ""

    def _or_cut(self) -> str:
        """Only where some layer is left. Tensors that are still to be read may have layers."""
        names = [
            name
            for name in tensors_before(self._main, self._outermost)
            if name not in self._values or self.net.is_computed(self._values[name].tensor)
        ]
        setting = f"reader: {{kind: onnx, outputs: {names!s:.4000}}}"
        return f", or end the graph before it, with {setting}" if names else ""

    def _call(
        self, node: onnx.NodeProto, inputs: list[Value | None], outputs: Sequence[Typed] = ()
    ) -> NodeCall:
        tensors = [each and each.tensor for each in inputs]
        values = [each and each.typed.value for each in inputs] if node.op_type == "DFT" else ()
        return NodeCall(
            self.net, node, node_name(node), tensors, [x.shape for x in outputs], values
        )

    def _standard(self, node: onnx.NodeProto, inputs: list[Value | None]) -> list[Value]:
        operator, first = node.op_type, inputs[0] if inputs else None
        if operator == "ConstantOfShape" and first and first.is_literal:
            # This is how a file stands in for weights that it omits.
            return [self._literal(of_filler(node, first.typed) or self._shapes(node, inputs)[0])]
        outputs = self._shapes(node, inputs)
        made = HANDLERS[operator](self._call(node, inputs, outputs))
        if not isinstance(made, list):
            return [Value(typed, self.net.view(typed.shape, made)) for typed in outputs]
        return [
            Value(typed, self.net.view(typed.shape, tensor))
            for typed, tensor in zip(outputs, made, strict=False)
        ]

    def _shapes(
        self, node: onnx.NodeProto, inputs: list[Value | None], otherwise: Typed | None = None
    ) -> list[Typed]:
        types = [each and each.typed for each in inputs]
        inferred = self._inference.of(node).outputs(node, types, node.op_type in EVALUATED)
        if None not in inferred:
            return cast("list[Typed]", inferred)
        outputs: list[Typed] = []
        largest = largest_results(node, types) or inferred
        for name, typed, bound in zip(node.output[:], inferred, largest, strict=False):
            if typed is None and name in self._declared:
                typed = of_type(self._declared[name].type, self._sizes)
            # Old opsets don't infer side outputs, such as Dropout's mask.
            typed = typed or bound or (outputs[0] if outputs else otherwise)
            if typed is None and name:
                raise InputError(
                    f"the shape of {name!r:.100} depends on the data, or on values that the file "
                    f"leaves out; declare it in the graph's value_info{self._or_cut()}"
                )
            outputs.append(typed or Typed(TensorProto.FLOAT, ()))
        return outputs

    def _before_running(self, call: NodeCall, inputs: list[Value | None]) -> Sequence[Value] | None:
        """Nodes that are settled when the model is compiled."""
        match call.node.op_type:
            case "Constant":
                return [self._literal(_constant(call.node))]
            case "Shape":
                shape = call.input(0).shape
                value = shape[call.attribute("start", 0) : call.attribute("end", len(shape))]
                return [Value(of_array(np.array(value, np.int64)), Tensor((len(value),)))]
            case "Size":
                return [Value(of_array(np.int64(prod(call.input(0).shape))), Tensor(()))]
            case "If":
                taken = self.scalar(call.node, call.node.input[0])
                return self.graph(call.attribute("then_branch" if taken else "else_branch"))
            case "Loop":
                return loops.loop(self, call, inputs)
            case "Scan":
                return loops.scan(self, call, [each for each in inputs if each])
        return None

    def scalar(self, node: onnx.NodeProto, name: str) -> Any:
        typed = self._value(name).typed
        if typed.data is None:
            scalars = (x for x, value in self._values.items() if value.tensor.elements == 1)
            inputs = [x for x in scalars if x in self._inputs and x not in self._given] or [name]
            example = int(name in node.input)  # a loop's own condition has to end it
            raise InputError(
                f"what it runs depends on the data; give the value of {name!r:.100} or of the "
                "inputs that decide it, as in "
                f"reader: {{kind: onnx, values: {{{inputs[0]!r:.100}: {example}}}}}"
                f"{self._or_time(node)}{self._or_cut()}"
            )
        return typed.value.item()

    def _timed_shapes(self, node: onnx.NodeProto) -> list[Typed]:
        inputs, has_schema = self._read_by(node), self._inference.has(node.op_type, node.domain)
        first = None if has_schema else next(filter(None, inputs), None)
        return self._shapes(node, inputs, first.typed._replace(data=None) if first else None)

    def _timed(self, node: onnx.NodeProto) -> list[Value]:
        outputs = self._timed_shapes(node)
        read = [self._values[name].tensor for name in names_read(node) if name in self._values]
        shapes, seconds = [each.shape for each in outputs], self._times[node.op_type]
        made = composites.timed(self.net, node_name(node), seconds, read, shapes)
        return [Value(*pair) for pair in zip(outputs, made, strict=True)]

    def _aliased(self, node: onnx.NodeProto, inputs: list[Value | None]) -> list[Value]:
        operator, places = onnx_runtime.ALIASES[node.op_type]
        schema = self._inference.schema(operator)
        if schema is None or self._call(node, inputs).attribute("channels_last", 0):
            raise composites.unknown_cost(node.op_type, "onnx")
        real = {str(at): each for at, each in enumerate(inputs) if each and at in places}
        plain = onnx.helper.make_node(operator, list(real), ["result"], node_name(node))
        plain.attribute.extend(each for each in node.attribute if each.name in schema.attributes)
        result = self._standard(plain, list(real.values()))[0]
        residual = inputs[3] if node.op_type == "FusedConv" and len(inputs) > 3 else None
        tensor = composites.biased(
            self.net, plain.name, result.tensor, residual and residual.tensor
        )
        zero = inputs[2] if node.op_type == "QuantizeLinear" and len(inputs) > 2 else None
        typed = result.typed._replace(dtype=zero.typed.dtype) if zero else result.typed
        return [Value(typed, tensor)]

    def _self_shaped(self, node: onnx.NodeProto, inputs: list[Value | None]) -> list[Value]:
        made = onnx_runtime.HANDLERS[node.op_type](self._call(node, inputs))
        tensors = made if isinstance(made, list) else [made]
        return [Value(Typed(TensorProto.FLOAT, each.shape), each) for each in tensors]


def _constant(node: onnx.NodeProto) -> Typed:
    value = onnx.helper.get_attribute_value(node.attribute[0])
    if isinstance(value, TensorProto):
        return of_tensor(value)
    if isinstance(value, onnx.SparseTensorProto):
        return Typed(value.values.data_type, tuple(value.dims))
    return of_array(np.array(value, np.int64 if "int" in node.attribute[0].name else np.float32))


def _filled(typed: Typed, name: str, value: float) -> Typed:
    if prod(typed.shape) != 1 or not typed.is_small:
        raise InputError("this tensor isn't a single number", key=("reader", "values", name))
    try:
        return of_array(
            np.full(typed.shape, value, onnx.helper.tensor_dtype_to_np_dtype(typed.dtype))
        )
    except OverflowError:
        raise InputError(
            "it doesn't fit the tensor's type", key=("reader", "values", name)
        ) from None


def _at(node: onnx.NodeProto, cause: str) -> InputError:
    return InputError(f"node {node_name(node)!r:.100} ({node.op_type!s:.60}): {cause}")
