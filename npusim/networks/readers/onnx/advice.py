"""Where a graph can be ended, to leave out a node that can't be read."""

import onnx

from npusim.networks.readers.onnx.file import in_order, names_read
from npusim.networks.readers.onnx.inputs import split_inputs


def tensors_before(graph: onnx.GraphProto, node: onnx.NodeProto) -> list[str]:
    """Those at which to end it, so that only this node and what follows from it are lost."""
    live, lost, made = {each.name for each in split_inputs(graph)[0]}, set(node.output), set[str]()
    wanted = names_read(node)
    for each in in_order(graph):
        reads, makes = names_read(each), list(filter(None, each.output))
        if not lost.isdisjoint(filter(None, (*reads, *makes))):
            lost.update(makes)
            wanted += reads
        elif not live.isdisjoint(reads):
            live.update(makes)
            made.update(makes)
    wanted += [each.name for each in graph.output]
    return [name for name in dict.fromkeys(wanted) if name in made]
