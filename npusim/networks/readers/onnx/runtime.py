"""The operators that ONNX Runtime's quantizer and optimizer write, beyond the standard."""

import sys
from collections.abc import Container
from typing import NamedTuple

from npusim.base.errors import InputError
from npusim.networks.graph import composites
from npusim.networks.graph.builder import Tensor
from npusim.networks.readers.onnx.operators import (
    Handler,
    NodeCall,
    after_past,
    by_head,
    gemm,
    recurrent,
)
from npusim.networks.readers.onnx.stored import with_block_scales

DOMAIN = "com.microsoft"


class Alias(NamedTuple):
    """A standard operator that does the same work on some of the inputs."""

    operator: str
    inputs: Container[int] = (0,)


ALIASES = {
    "FusedConv": Alias("Conv", (0, 1, 2)),
    "FusedGemm": Alias("Gemm", (0, 1, 2)),
    "QuantizeLinear": Alias("QuantizeLinear", (0, 1)),
    "DequantizeLinear": Alias("Dropout"),
    "QGemm": Alias("Gemm", (0, 3, 6)),
    "QLinearAdd": Alias("Add", (0, 3)),
    "QLinearMul": Alias("Mul", (0, 3)),
    "QLinearConcat": Alias("Concat", range(2, sys.maxsize, 3)),
    "QLinearAveragePool": Alias("AveragePool"),
    "QLinearGlobalAveragePool": Alias("GlobalAveragePool"),
    "QLinearLeakyRelu": Alias("LeakyRelu"),
    "QLinearSigmoid": Alias("Sigmoid"),
    "QLinearSoftmax": Alias("Softmax"),
    "QLinearWhere": Alias("Where", (0, 1, 4)),
    "BiasAdd": Alias("Sum", (0, 1, 2)),
}


def _after_adds(cost: str, added: tuple[int, ...], own: slice) -> Handler:
    """Its first output is the operator's. Any others are the sum, or statistics."""

    def handle(call: NodeCall) -> list[Tensor]:
        total = composites.biased(call.net, call.name, call.input(0), *map(call.optional, added))
        return [call.net.apply(cost, call.name, total, *call.present(own)), total, total, total]

    return handle


def _packed_matmul(call: NodeCall) -> Tensor:
    packed, k, n = call.input(1), call.attribute("K"), call.attribute("N")
    weights = call.net.weight(k, n, key=packed.parameters)
    bits = call.attribute("bits", 4)
    weights = weights._replace(format="int4" if bits <= 4 else "int8", bits=bits)
    weights = with_block_scales(weights, call.optional(2), call.optional(3))
    return gemm(call._replace(inputs=[call.input(0), weights, call.optional(5)]))


def _quantizing(call: NodeCall) -> NodeCall:
    """For an operator that quantizes its own input."""
    return call._replace(inputs=[call.input(0)._replace(format="int8"), *call.inputs[1:]])


def _quantized_lstm(call: NodeCall) -> list[Tensor]:
    """An LSTM whose matrices are transposed."""
    x, fed, kept = (call.input(place) for place in range(3))
    fed, kept = (w._replace(shape=(w.shape[0], w.shape[2], w.shape[1])) for w in (fed, kept))
    every, last, _ = recurrent(call._replace(inputs=[x, fed, kept, *call.inputs[3:8]]), "lstm_cell")
    state = (fed.shape[0], x.shape[1], kept.shape[2])
    return [every._replace(shape=(x.shape[0], *state)), *[last._replace(shape=state)] * 2]


def _grouped_attention(call: NodeCall) -> list[Tensor]:
    net, heads, kv_heads = call.net, call.attribute("num_heads"), call.attribute("kv_num_heads")
    given, counts = call.present(slice(3)), (heads, kv_heads, kv_heads)
    if len(given) == 1:  # packed side by side
        *rows, width = given[0].shape
        given = [net.view((*rows, width * each // sum(counts)), given[0]) for each in counts]
    q, k, v = map(by_head, given, counts)
    if call.attribute("do_rotary", 0):
        q, k = (net.apply("rotary", f"{call.name}.rotary", each) for each in (q, k))
    k, v = after_past(net, k, call.optional(3)), after_past(net, v, call.optional(4))
    y = composites.attention(net, call.name, q, k, v, causal=True)
    return [y._replace(shape=(q.shape[0], q.shape[2], heads * v.shape[3])), k, v]


def _fused_matmul(call: NodeCall) -> Tensor:
    _refuse(call, attributes=("transBatchA", "transBatchB"))
    return gemm(call)


def _embeddings(call: NodeCall) -> list[Tensor]:
    tokens = call.input(0)
    shape = (*tokens.shape, call.input(2).shape[1])
    places = call.optional(8) or Tensor(tokens.shape[1:])
    tables = {"positions": (3, places), "words": (2, tokens), "segments": (4, call.optional(1))}
    rows = [
        call.net.lookup(f"{call.name}.{part}", call.input(at), ids, (*ids.shape, shape[-1]))
        for part, (at, ids) in tables.items()
        if ids is not None
    ]
    total = composites.biased(call.net, call.name, *reversed(rows))
    normed = call.net.apply("layer_norm", call.name, total, *call.present(slice(5, 7)))
    return [normed, Tensor(tokens.shape[:1]), total]


def _projected_attention(call: NodeCall) -> Tensor:
    _refuse(call, inputs=(4,))
    packed = gemm(call.picking(0, 1, 2))
    widths = call.attribute("qkv_hidden_sizes", [packed.shape[-1] // 3] * 3)
    q, k, v = (call.net.view((*packed.shape[:-1], width), packed) for width in widths)
    return _attention(call._replace(inputs=[q, k, v, None, call.optional(3), call.optional(5)]))[0]


def _attention(call: NodeCall) -> list[Tensor]:
    _refuse(call, inputs=(8,))
    net, heads = call.net, call.attribute("num_heads")
    q, k, v = (by_head(call.input(place), heads) for place in range(3))
    q = composites.biased(net, call.name, q, call.optional(3))
    k, v = after_past(net, k, call.optional(6)), after_past(net, v, call.optional(7))
    masks, causal = (call.optional(4), call.optional(5)), bool(call.attribute("unidirectional", 0))
    y = composites.attention(net, call.name, q, k, v, *masks, causal=causal)
    return [y._replace(shape=(q.shape[0], q.shape[2], heads * v.shape[3])), k, v]


def _refuse(call: NodeCall, inputs: tuple[int, ...] = (), attributes: tuple[str, ...] = ()) -> None:
    used = [f"input {place}" for place in inputs if call.optional(place)]
    used += [name for name in attributes if call.attribute(name, 0)]
    if used:
        unknown = composites.unknown_cost(call.node.op_type, "onnx")
        raise InputError(f"with {used[0]}, {unknown.cause}")


_NONE = slice(0)
HANDLERS: dict[str, Handler] = {
    "Gelu": _after_adds("gelu", (), _NONE),
    "BiasGelu": _after_adds("gelu", (1,), _NONE),
    "FastGelu": _after_adds("gelu", (1,), _NONE),
    "QuickGelu": _after_adds("silu", (), _NONE),
    "LayerNormalization": _after_adds("layer_norm", (), slice(1, 3)),  # before opset 17
    "SimplifiedLayerNormalization": _after_adds("rms_norm", (), slice(1, 2)),
    "SkipLayerNormalization": _after_adds("layer_norm", (4, 1), slice(2, 4)),
    "SkipSimplifiedLayerNormalization": _after_adds("rms_norm", (3, 1), slice(2, 3)),
    "EmbedLayerNormalization": _embeddings,
    "FusedMatMul": _fused_matmul,
    "DynamicQuantizeMatMul": lambda call: gemm(_quantizing(call.picking(0, 1, 4))),
    "MatMulIntegerToFloat": lambda call: gemm(call.picking(0, 1, 6)),
    "MatMulNBits": _packed_matmul,
    "Attention": _projected_attention,
    "QAttention": lambda call: _projected_attention(call.picking(0, 1, 2, 5, 8)),
    "MultiHeadAttention": _attention,
    "GroupQueryAttention": _grouped_attention,
    "RotaryEmbedding": _after_adds("rotary", (), _NONE),
    "DynamicQuantizeLSTM": lambda call: _quantized_lstm(_quantizing(call)),
}
"""These work out their own shapes, since onnx has no schema for them."""
