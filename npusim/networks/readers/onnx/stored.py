"""The number formats of an ONNX graph's tensors, and the bits that its constants take."""

from onnx import TensorProto

from npusim.hardware.formats import FormatName
from npusim.networks.graph.builder import Tensor

_QUANTIZED: dict[int, FormatName] = {
    **dict.fromkeys((TensorProto.INT16, TensorProto.UINT16), "int16"),
    **dict.fromkeys((TensorProto.INT8, TensorProto.UINT8), "int8"),
    **dict.fromkeys((TensorProto.INT4, TensorProto.UINT4), "int4"),
    **dict.fromkeys((TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ), "fp8"),
    **dict.fromkeys((TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ), "e5m2"),
}
_WIDE: dict[int, FormatName] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.INT32: "int32",
}


def as_typed(tensor: Tensor, dtype: int) -> Tensor:
    """A quantized tensor keeps its format when it is widened, and so does a constant."""
    name = _QUANTIZED.get(dtype)
    if name is None and tensor.stored and not (tensor.sources or tensor.format):
        return tensor._replace(format=_WIDE.get(dtype))
    return tensor._replace(format=name, bits=0) if name and name != tensor.format else tensor


def with_block_scales(codes: Tensor, *shared: Tensor | None) -> Tensor:
    """Weights that are quantized in blocks carry their scales and zero points."""
    if codes.sources or not codes.stored:
        return codes
    shared_bits = sum(each.stored * each.stored_bits for each in shared if each)
    return codes._replace(bits=codes.stored_bits + shared_bits / codes.stored)
