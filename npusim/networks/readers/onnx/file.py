"""Opens an ONNX file without its weights, and puts its nodes in an order that can run.

Here and in the walk, `field[:]` copies a repeated field: iterating one is several times slower.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from math import prod
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from npusim.base.errors import InputError, check_limit, unknown_name

MAX_FILE_BYTES = 2**31  # also the most that a protobuf can hold
MAX_NODES = 1_000_000
_HAVE_SUBGRAPHS = ("If", "Loop", "Scan", "SequenceMap")
_OPSET_NOTE = "npusim opset "
_ZEROS_NOTE = "npusim zeros "
_SIGNED = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8)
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
    if any(map(uses_external_data, model.graph.initializer[:])):
        _load_small_tensors(model.graph, path.parent)
    for tensor in model.graph.initializer:
        if prod(tensor.dims[:]) > LARGEST_VALUE:
            bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            bare.doc_string = f"{_ZEROS_NOTE}{zero_share(tensor)}"
            tensor.CopyFrom(bare)
    model = onnx.ModelProto.FromString(model.SerializeToString())  # which frees the weights
    return inlined(model, kept_whole) if model.functions else model


def zero_share(tensor: onnx.TensorProto) -> float:
    """Of a kernel that the file holds. A large one keeps only this, in a note."""
    if tensor.doc_string[: len(_ZEROS_NOTE)] == _ZEROS_NOTE:
        return float(tensor.doc_string.removeprefix(_ZEROS_NOTE))
    if len(tensor.dims) > 1 and tensor.data_type in _SIGNED and not uses_external_data(tensor):
        with suppress(ValueError, ZeroDivisionError):  # it may be saved with its weights stripped
            values = onnx.numpy_helper.to_array(tensor)
            return int(np.count_nonzero(values == 0)) / values.size
    return 0.0


def _load_small_tensors(graph: onnx.GraphProto, folder: Path) -> None:
    """A file may keep even its shapes and axes outside. onnx reads only inside the folder."""
    constants = (each.t for node in _with_nested(graph.node) for each in node.attribute)
    for tensor in filter(uses_external_data, chain(graph.initializer, constants)):
        if prod(tensor.dims) <= LARGEST_VALUE:
            with suppress(onnx.checker.ValidationError, OSError, ValueError):  # it may be absent
                load_external_data_for_tensor(tensor, str(folder))
                tensor.ClearField("data_location")  # which older versions of onnx leave set


def inlined(model: onnx.ModelProto, kept_whole: Collection[str]) -> onnx.ModelProto:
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
    _agree_on_opsets(model)
    try:
        return onnx.inliner.inline_selected_functions(model, list(bodies))
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"its functions can't be expanded: {error!s:.300}") from None


def _agree_on_opsets(model: onnx.ModelProto) -> None:
    """The inliner takes one opset, so a node of another carries its own in a note."""
    versions = {each.domain: each.version for each in model.opset_import}
    for function in model.functions:
        for each in function.opset_import:
            if each.domain not in versions:
                versions[each.domain] = each.version
                model.opset_import.append(each)
            if not each.domain and each.version != versions[""]:
                for node in _with_nested(function.node):
                    node.doc_string = f"{_OPSET_NOTE}{each.version}"
            each.version = versions[each.domain]


def own_opset(node: onnx.NodeProto) -> int | None:
    note = node.doc_string
    return int(note.removeprefix(_OPSET_NOTE)) if note[: len(_OPSET_NOTE)] == _OPSET_NOTE else None


def _with_nested(nodes: Collection[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_nested(attribute.g.node)


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs read."""
    if node.op_type not in _HAVE_SUBGRAPHS:
        return node.input[:]
    return [name for each in _with_nested([node]) for name in each.input]


def in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The file's own order if that can run, as the format asks."""
    nodes = graph.node[:]
    maker: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in node.output[:]:
            if name and maker.setdefault(name, place) != place:
                raise InputError(f"two nodes make the tensor {name!r:.100}")
    reads = list(map(names_read, nodes))
    if all(maker.get(name, -1) < place for place, names in enumerate(reads) for name in names):
        return nodes
    needs = {at: [maker[x] for x in names if x in maker] for at, names in enumerate(reads)}
    try:
        return [nodes[place] for place in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        cycle = " → ".join(node_name(nodes[place]) for place in error.args[1][:6])
        raise InputError(f"the graph has a cycle, through {cycle:.300}") from None


def cut_after(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A copy with only the nodes that these tensors need."""
    nodes, needed, kept = in_order(model.graph), set(outputs), []
    made = [str(name) for node in nodes for name in node.output]
    for name in sorted(needed.difference(made)):
        raise InputError(unknown_name("tensor", name, made), key=("reader", "outputs"))
    for node in reversed(nodes):
        if not needed.isdisjoint(filter(None, node.output)):
            kept.append(node)
            needed.update(names_read(node))
    cut = copy(model)
    cut.graph.value_info.extend(model.graph.output)
    del cut.graph.node[:], cut.graph.output[:]
    cut.graph.node.extend(reversed(kept))
    for name in outputs:
        cut.graph.output.add(name=name)
    return cut


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output[:1]), "") or node.op_type)
