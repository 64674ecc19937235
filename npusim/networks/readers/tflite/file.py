"""Opens a TFLite file with LiteRT's own schema, and reads its tensors' types and values."""

import struct
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npusim.base.errors import InputError, check_limit
from npusim.hardware.formats import FormatName

MAX_FILE_BYTES = 2**31
DAMAGE = (struct.error, ValueError, IndexError, TypeError, AttributeError, ArithmeticError)
"""What reading a flatbuffer raises where an offset or an index in it is wrong."""

_TYPES = schema.TensorType
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_STORAGE: dict[int, tuple[FormatName | None, str]] = {
    _TYPES.FLOAT32: ("fp32", "<f4"),
    _TYPES.FLOAT16: ("fp16", "<f2"),
    _TYPES.BFLOAT16: ("bf16", "<u2"),
    _TYPES.INT32: ("int32", "<i4"),
    _TYPES.INT16: ("int16", "<i2"),
    _TYPES.INT8: ("int8", "i1"),
    _TYPES.UINT8: ("int8", "u1"),
    _TYPES.INT4: ("int4", "i1"),
    _TYPES.INT64: (None, "<i8"),
    _TYPES.BOOL: (None, "?"),
}
_BLOCK_SCALE_BITS = 16
_INDICES = (_TYPES.INT32, _TYPES.INT64, _TYPES.BOOL)


class Flatbuffer:
    def __init__(self, path: Path) -> None:
        try:
            check_limit("bytes", path.stat().st_size, MAX_FILE_BYTES)
            self._bytes = path.read_bytes()
        except OSError as error:
            raise InputError(f"can't read it: {error.strerror}") from None
        if not schema.Model.ModelBufferHasIdentifier(self._bytes, 0):
            raise InputError("this is not a TFLite model")
        self.model = schema.ModelT.InitFromPackedBuf(self._bytes, 0)
        self.graphs = self.model.subgraphs

    def operator(self, node: Any) -> str:
        code = self.model.operatorCodes[node.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)  # older files have only the last
        name = _OPERATORS.get(number, f"OPERATOR_{number}")
        return code.customCode.decode(errors="replace") if name == "CUSTOM" else name

    def data(self, tensor: Any) -> np.ndarray | None:
        """A constant's bytes."""
        buffer = self.model.buffers[tensor.buffer]
        data = buffer.data
        if buffer.offset > 1:  # a large model keeps them after the flatbuffer
            data = np.frombuffer(self._bytes, np.uint8, buffer.size, buffer.offset)
        return data if data is not None and len(data) else None

    def values(self, tensor: Any) -> np.ndarray | None:
        """A constant's, flat. A sparse one has only those that it stores."""
        if (data := self.data(tensor)) is None:
            return None
        if tensor.type not in _STORAGE:
            names = {code: name for name, code in vars(_TYPES).items()}
            raise InputError(
                f"it holds constants of type {names.get(tensor.type)}, which no NPU format matches"
            )
        values = data.view(_STORAGE[tensor.type][1])
        if tensor.type != _TYPES.INT4:
            return values
        pairs = np.stack([values << 4, values], axis=1) >> 4  # the low half of a byte is first
        return pairs.ravel()[: prod(shape_of(tensor))]


def shape_of(tensor: Any) -> tuple[int, ...]:
    return integers(tensor.shape)


def integers(vector: Any) -> tuple[int, ...]:
    return () if vector is None else tuple(map(int, vector))


def open_axes(tensor: Any) -> list[int]:
    """Those whose size is left to the run. The file's shape has a 1 for each."""
    return [axis for axis, size in enumerate(integers(tensor.shapeSignature)) if size < 0]


def format_of(tensor: Any) -> FormatName | None:
    return _STORAGE.get(tensor.type, (None,))[0]


def stored_bits(tensor: Any, values: np.ndarray) -> float:
    """Of each element, with its share of a scale that its block has."""
    bits = 4 if tensor.type == _TYPES.INT4 else 8 * values.itemsize
    block = getattr(getattr(tensor.quantization, "details", None), "blockSize", 0)
    return bits + (_BLOCK_SCALE_BITS / block if block > 0 else 0)


def is_index(tensor: Any) -> bool:
    """Axes, shapes and counters, as against weights. A quantized bias is whole too, but scaled."""
    return tensor.type in _INDICES and getattr(tensor.quantization, "scale", None) is None


def zero_share(tensor: Any, values: np.ndarray, elements: int) -> float:
    points = integers(getattr(tensor.quantization, "zeroPoint", None))
    zero = points[0] if len(points) == 1 else 0  # weights with one for each channel are symmetric
    return max(0.0, 1 - int(np.count_nonzero(values != zero)) / max(1, elements))
