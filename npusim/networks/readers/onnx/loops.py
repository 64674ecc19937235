"""ONNX's two loops, written out turn by turn."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import onnx

from npusim.base.errors import check_limit
from npusim.networks.graph import composites
from npusim.networks.graph.builder import Builder, Tensor
from npusim.networks.readers.onnx.file import MAX_NODES, in_order
from npusim.networks.readers.onnx.operators import NodeCall
from npusim.networks.readers.onnx.shapes import Typed, Value, of_array


class Scope(Protocol):
    """The walk over the graph that holds the loop."""

    net: Builder

    def scalar(self, node: onnx.NodeProto, name: str) -> int: ...

    def store(self, graph: onnx.GraphProto) -> None: ...

    def keep(self, name: str, value: Value) -> None: ...

    def run(self, graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> list[Value]: ...


def loop(walk: Scope, call: NodeCall, inputs: list[Value | None]) -> list[Value]:
    """Runs until its count or its condition ends it."""
    node, body = call.node, call.attribute("body")
    count, condition = node.input[:2]
    most = walk.scalar(node, count) if count else MAX_NODES
    goes_on = not condition or walk.scalar(node, condition)
    state, nodes = [each for each in inputs[2:] if each], in_order(body)
    turns: list[list[Value]] = []
    walk.store(body)
    while goes_on and len(turns) < most:
        check_limit("turns of a loop", len(turns), composites.MAX_RECURRENT_STEPS)
        counters = (Value(of_array(x), Tensor(())) for x in (np.int64(len(turns)), True))
        made = _turn(walk, body, nodes, [*counters, *state])[1:]
        state, gathered = made[: len(state)], made[len(state) :]
        turns.append(gathered)
        goes_on = not condition or walk.scalar(node, body.output[0].name)
    return [*state, *(_stacked(walk, each, 0) for each in zip(*turns, strict=True))]


def scan(walk: Scope, call: NodeCall, inputs: list[Value]) -> list[Value]:
    body, count = call.attribute("body"), call.attribute("num_scan_inputs")
    state, slices, nodes, turns = inputs[:-count], [], in_order(body), []
    for each, axis in zip(
        inputs[-count:], call.attribute("scan_input_axes", [0] * count), strict=True
    ):
        shape = list(each.typed.shape)
        steps = shape.pop(axis)
        slices.append(
            Value(Typed(each.typed.dtype, tuple(shape)), walk.net.view(tuple(shape), each.tensor))
        )
    check_limit("turns of a loop", steps, composites.MAX_RECURRENT_STEPS)
    walk.store(body)
    for _ in range(steps):
        made = _turn(walk, body, nodes, [*state, *slices])
        state, gathered = made[: len(state)], made[len(state) :]
        turns.append(gathered)
    axes = call.attribute("scan_output_axes", [0] * (len(body.output) - len(state)))
    return [*state, *map(partial(_stacked, walk), zip(*turns, strict=True), axes)]


def _turn(
    walk: Scope, body: onnx.GraphProto, nodes: list[onnx.NodeProto], inputs: list[Value]
) -> list[Value]:
    for declared, value in zip(body.input, inputs, strict=True):
        walk.keep(declared.name, value)
    return walk.run(body, nodes)


def _stacked(walk: Scope, parts: Sequence[Value], axis: int) -> Value:
    dtype, sizes, _ = parts[0].typed
    axis %= len(sizes) + 1
    shape = (*sizes[:axis], len(parts), *sizes[axis:])
    return Value(Typed(dtype, shape), walk.net.view(shape, *(each.tensor for each in parts)))
