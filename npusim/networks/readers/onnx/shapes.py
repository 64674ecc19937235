"""Each ONNX node's output shapes, from onnx's own inference, one node at a time.

Exporters compute shapes inside the graph, in more ways than inference over a whole model follows.
So small tensors are given their values here too, by onnx's reference implementation.
"""

from collections.abc import Hashable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from npusim.base.errors import InputError
from npusim.networks.graph.builder import Shape, Tensor, check_size
from npusim.networks.readers.onnx.file import LARGEST_VALUE, own_opset

_WHOLE = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)
_REAL = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_BYTES_OF: dict[int, int] = {
    each: helper.tensor_dtype_to_np_dtype(each).itemsize for each in _WHOLE + _REAL
}
_LONGEST_REAL = 16  # a scale or two for each axis; any more are weights
_SHAPED_BY_REALS = ("OneHot", "Resize", "Upsample")
# So common that asking onnx would take much of a graph's time.
_LIKE_THEIR_INPUT = ("BatchNormalization", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
# Before this opset, inference let `ceil_mode` start a window in the padding, as no runtime does.
_POOLS, _POOLS_MENDED = ("AveragePool", "LpPool", "MaxPool"), 22


class Typed(NamedTuple):
    """What is known of a tensor before the model runs."""

    dtype: int
    shape: Shape
    data: bytes | None = None

    @property
    def value(self) -> Any:
        if self.data is None:
            return None
        return np.frombuffer(self.data, helper.tensor_dtype_to_np_dtype(self.dtype)).reshape(
            self.shape
        )

    @property
    def is_small(self) -> bool:
        if self.dtype in _REAL:
            return len(self.shape) <= 1 and prod(self.shape) <= _LONGEST_REAL
        return self.dtype in _WHOLE and prod(self.shape) <= LARGEST_VALUE


class Value(NamedTuple):
    typed: Typed
    tensor: Tensor
    is_literal: bool = False


def of_array(array: Any) -> Typed:
    array = np.asarray(array)
    return Typed(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.tobytes())


def of_tensor(tensor: TensorProto) -> Typed:
    typed = Typed(tensor.data_type, tuple(tensor.dims[:]))
    elements = check_size(typed.shape)
    if not typed.is_small or tensor.data_location == TensorProto.EXTERNAL:
        return typed
    raw = tensor.raw_data
    if raw and len(raw) == elements * _BYTES_OF[typed.dtype]:
        return Typed(typed.dtype, typed.shape, raw)
    try:
        return of_array(numpy_helper.to_array(tensor))
    except ValueError:  # a file may be saved with its weights stripped
        return typed


def of_filler(node: onnx.NodeProto, shape: Typed) -> Typed | None:
    """What a `ConstantOfShape` makes, unless it is small enough to need a value."""
    if shape.data is None or shape.dtype != TensorProto.INT64 or len(shape.shape) != 1:
        return None
    value = node.attribute[:1]
    dtype = value[0].t.data_type if value else TensorProto.FLOAT
    typed = Typed(dtype, tuple(memoryview(shape.data).cast("q")))
    return None if typed.is_small else typed


def of_type(kind: onnx.TypeProto, sizes: Mapping[str, int]) -> Typed | None:
    """None unless it is a tensor with every size known."""
    tensor = kind.tensor_type
    shape: list[Any] = [
        dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
        for dim in tensor.shape.dim
    ]
    if not tensor.HasField("shape") or None in shape:
        return None
    return Typed(tensor.elem_type, tuple(shape))


def largest_results(node: onnx.NodeProto, inputs: Sequence[Typed | None]) -> list[Typed] | None:
    """Where the data decide how many results there are, a chip has to allow for the most."""
    first, second, limit = (*inputs, None, None, None)[:3]
    if first is None or node.domain not in ("", "ai.onnx"):
        return None
    axis = next((each.i for each in node.attribute if each.name == "axis"), None)
    shape = (prod(first.shape),) if axis is None else first.shape
    match node.op_type:
        case "NonZero":
            return [Typed(TensorProto.INT64, (len(first.shape), *shape))]
        case "Compress":
            return [Typed(first.dtype, shape)]
        case "Unique":
            return [Typed(first.dtype, shape), *[Typed(TensorProto.INT64, (shape[axis or 0],))] * 3]
        case "NonMaxSuppression" if second:
            *kinds, boxes = second.shape
            kept = boxes if limit is None or limit.data is None else min(boxes, limit.value.item())
            return [Typed(TensorProto.INT64, (prod(kinds) * kept, 3))]
    return None


_has_schema = lru_cache(maxsize=1024)(onnx.defs.has)


@lru_cache(maxsize=1024)
def _attributes(operator: str) -> set[str]:
    """Those that it has in any opset."""
    versions = (at for at in range(onnx.defs.onnx_opset_version() + 1) if _has_schema(operator, at))
    return {name for at in versions for name in onnx.defs.get_schema(operator, at).attributes}


class Inference:
    """Remembers its answers, since large graphs repeat a few nodes."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = dict(opsets)
        self._imports = [helper.make_opsetid(*each) for each in opsets.items()]
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version, self._context.opset_imports = onnx.IR_VERSION, self._opsets
        self._answers: dict[Hashable, list[Typed | None]] = {}
        self._others: dict[int, Inference] = {}

    def of(self, node: onnx.NodeProto) -> "Inference":
        """The one for this node's opset, which isn't the model's if it came out of a function."""
        version = own_opset(node)
        return self if version is None else self._at(version)

    def _at(self, version: int) -> "Inference":
        if version not in self._others:
            self._others[version] = Inference(self._opsets | {"": version})
        return self._others[version]

    def has(self, operator: str, domain: str = "") -> bool:
        return _has_schema(operator, self._opsets.get(domain, 0), domain)

    def schema(self, operator: str) -> onnx.defs.OpSchema | None:
        return onnx.defs.get_schema(operator, self._opsets[""]) if self.has(operator) else None

    def outputs(
        self, node: onnx.NodeProto, inputs: Sequence[Typed | None], evaluate: bool
    ) -> list[Typed | None]:
        """None for an output that is absent, or whose shape depends on the data."""
        operator, first = node.op_type, inputs[0] if inputs else None
        if first and operator == "STFT" and len(first.shape) == 2:
            # Exporters leave out a real signal's last axis, and ONNX Runtime takes that.
            inputs = [first._replace(shape=(*first.shape, 1)), *inputs[1:]]
        if first and first.data is None:
            if operator in _LIKE_THEIR_INPUT and len(node.output) == 1:
                return [first]
            if operator not in _SHAPED_BY_REALS:
                inputs = [Typed(*x[:2]) if x and x.data and x.dtype in _REAL else x for x in inputs]
        attributes = [each.SerializeToString() for each in node.attribute[:]]
        key = (operator, node.domain, tuple(map(bool, node.output[:])), *attributes, *inputs)
        if key not in self._answers:
            named = {name: each for name, each in zip(node.input, inputs, strict=True) if each}
            self._answers[key] = self._answer(node, named, evaluate)
        return self._answers[key]

    def _answer(
        self, node: onnx.NodeProto, inputs: dict[str, Typed], evaluate: bool
    ) -> list[Typed | None]:
        if not self.has(node.op_type, node.domain) or any(x.g.node for x in node.attribute):
            return [None] * len(node.output)
        if node.op_type in _POOLS and self._opsets[""] < _POOLS_MENDED:
            return self._at(_POOLS_MENDED)._answer(node, inputs, evaluate)
        model = self._alone(node, inputs)
        node = self._without_notes(model.graph.node[0])
        try:
            onnx.checker.check_node(node, self._context)
            graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            shapes = ", ".join(str(list(each.shape)) for each in inputs.values())
            cause = str(error).rpartition("Error] ")[2].partition("\n")[0]
            raise InputError(f"on inputs of shape {shapes:.200}: {cause:.300}") from None
        found = {each.name: of_type(each.type, {}) for each in graph.value_info}
        answer = [found.get(name) for name in node.output]
        is_small = all(each is not None and each.is_small for each in answer)
        return _evaluate(model) if evaluate and is_small and not model.graph.input else answer

    def _without_notes(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """Tools add attributes of their own. A misspelt one, or another opset's, stays an error."""
        for place, each in reversed(list(enumerate(() if node.domain else node.attribute))):
            if not get_close_matches(each.name, _attributes(node.op_type), cutoff=0.8):
                del node.attribute[place]
        return node

    def _alone(self, node: onnx.NodeProto, inputs: dict[str, Typed]) -> onnx.ModelProto:
        model = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=self._imports)
        model.graph.node.append(node)
        for name, (dtype, shape, data) in inputs.items():
            if data is None:
                kind = {"elem_type": dtype, "shape": {"dim": [{"dim_value": x} for x in shape]}}
                model.graph.input.add(name=name, type={"tensor_type": kind})
            else:
                model.graph.initializer.add(name=name, data_type=dtype, dims=shape, raw_data=data)
        return model


def _evaluate(model: onnx.ModelProto) -> list[Typed | None]:
    from onnx.reference import ReferenceEvaluator

    try:
        with np.errstate(all="ignore"):
            values = ReferenceEvaluator(model).run(list(model.graph.node[0].output), {})
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"its value can't be computed: {error.__cause__ or error!s:.300}"
        ) from None
    return [of_array(value) for value in values]
