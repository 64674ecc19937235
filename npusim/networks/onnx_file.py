"""Opens an ONNX file without its weights, and puts its nodes in an order that can run."""

from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from math import prod
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from npusim.errors import InputError, check_limit

MAX_FILE_BYTES = 2**31  # also the most that a protobuf can hold
MAX_NODES = 1_000_000
_HAVE_SUBGRAPHS = ("If", "Loop", "Scan", "SequenceMap")
LARGEST_VALUE = 1024
"""Elements. Only shapes are computed from values, so those of a larger tensor are dropped."""


def load(path: Path, kept_whole: Collection[str]) -> onnx.ModelProto:
    """The model's own functions are written out in place, except those `kept_whole`."""
    try:
        check_limit("bytes", path.stat().st_size, MAX_FILE_BYTES)
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"can't read it: {error.strerror}") from None
    except DecodeError:
        raise InputError("this is not an ONNX model, or it is truncated or damaged") from None
    if not (model.graph.node and model.opset_import):
        raise InputError("this is not an ONNX model, or it is truncated: it has no operators")
    check_limit("nodes", len(model.graph.node), MAX_NODES)
    for tensor in model.graph.initializer:
        if prod(tensor.dims) > LARGEST_VALUE:
            bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            tensor.CopyFrom(bare)
    model = onnx.ModelProto.FromString(model.SerializeToString())  # which frees the weights
    return _inlined(model, kept_whole) if model.functions else model


def _inlined(model: onnx.ModelProto, kept_whole: Collection[str]) -> onnx.ModelProto:
    bodies = {(each.domain, each.name): list(_with_nested(each.node)) for each in model.functions}
    bodies = {key: body for key, body in bodies.items() if key[1] not in kept_whole}
    calls = {key: {(node.domain, node.op_type) for node in body} for key, body in bodies.items()}
    sizes: dict[tuple[str, str], int] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            parts = (sizes[node.domain, node.op_type] for node in bodies.get(key, ()))
            sizes[key] = min(max(1, sum(parts)), MAX_NODES + 1)
    except CycleError as error:
        raise InputError(f"function {error.args[1][0][1]!r} calls itself, in a cycle") from None
    nodes = _with_nested(model.graph.node)
    check_limit("nodes", sum(sizes.get((n.domain, n.op_type), 1) for n in nodes), MAX_NODES)
    try:
        return onnx.inliner.inline_selected_functions(model, list(bodies))
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"its functions can't be expanded: {error!s:.300}") from None


def _with_nested(nodes: Collection[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_nested(attribute.g.node)


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs read."""
    nodes = _with_nested([node]) if node.op_type in _HAVE_SUBGRAPHS else [node]
    return [name for each in nodes for name in each.input if name]


def in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The file's own order if that can run, as the format asks."""
    nodes = list(graph.node)
    maker: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if maker.setdefault(name, place) != place:
                raise InputError(f"two nodes make the tensor {name!r:.100}")
    needs = {
        place: [maker[name] for name in names_read(node) if name in maker]
        for place, node in enumerate(nodes)
    }
    if all(earlier < place for place, each in needs.items() for earlier in each):
        return nodes
    try:
        return [nodes[place] for place in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        cycle = " → ".join(node_name(nodes[place]) for place in error.args[1][:6])
        raise InputError(f"the graph has a cycle, through {cycle:.300}") from None


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), "") or node.op_type)
