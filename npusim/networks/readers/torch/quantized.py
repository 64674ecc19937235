"""Modules that `torch.ao` has quantized, whose weights are packed where no parameter shows them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from npusim.hardware.formats import FormatName
from npusim.networks.graph import composites
from npusim.networks.graph.builder import Builder, Tensor
from npusim.networks.readers.torch.operators import HANDLERS, VECTOR, AtenCall

FORMATS: dict[torch.dtype, FormatName] = {
    **dict.fromkeys((torch.qint8, torch.quint8, torch.int8), "int8"),
    torch.quint4x2: "int4",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "e5m2",
}
_WIDE: dict[torch.dtype, FormatName] = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
# What a quantized operator's name adds to that of its float twin.
_AFFIXES = re.compile(r"^quantized_|_(dynamic|fp16|byte|4bit|scalar|out)(?=_|$)")
_FUSED = re.compile(r"(?<!leaky)(?<!rnn)_(add|relu|leaky_relu|tanh)(?=_relu$|$)(?<!rnn_tanh)")


class Packed(NamedTuple):
    """One layer's weights, out of PyTorch's packed form."""

    kernel: Tensor
    bias: Tensor | None
    geometry: tuple[Any, ...] = ()
    """A convolution's other arguments, in the order that `aten.convolution` takes them."""


def as_stored(weight: Tensor, real: torch.Tensor) -> Tensor:
    """With the format and the zeros of PyTorch's tensor."""
    if is_torchao(real):
        is_int4 = "Int4" in type(real).__name__ or "int4" in str(getattr(real, "target_dtype", ""))
        stored = getattr(real, "qdata", real).dtype
        return weight._replace(format="int4" if is_int4 else FORMATS.get(stored))
    weight = weight._replace(format=FORMATS.get(real.dtype, _WIDE.get(real.dtype)))
    if nn.parameter.is_lazy(real) or real.is_meta or real.dim() < 2 or not real.numel():
        return weight
    values = real.dequantize() if real.is_quantized else real
    return weight._replace(zero_share=int((values == 0).count_nonzero()) / real.numel())


def is_torchao(tensor: torch.Tensor) -> bool:
    """torchao wraps a weight's codes and scales in a tensor class of its own."""
    return type(tensor).__module__.startswith("torchao.")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.dequantize() if is_torchao(tensor) else tensor


def quantizes_inputs(weight: torch.Tensor) -> bool:
    keys = ("act_quant_kwargs", "activation_quantization")
    return is_torchao(weight) and any(getattr(weight, key, None) for key in keys)


def is_quantized(func: Any, operator: str) -> bool:
    return func.namespace == "quantized" or operator.startswith("quantized_")


def is_packed_layer(part: nn.Module) -> bool:
    return hasattr(part, "_packed_params") or hasattr(part, "_all_weight_values")


def stop_observing(module: nn.Module) -> None:
    """Gathering ranges is part of training or calibration, and no work of a request's."""
    for part in module.modules():
        bases = {each.__name__ for each in type(part).__mro__}
        if "FakeQuantizeBase" in bases:
            part.forward = lambda x: torch.fake_quantize_per_tensor_affine(x, 1.0, 0, -128, 127)
        elif "ObserverBase" in bases:
            part.forward = lambda x: x


class Unpacker:
    """Gives a packed object the same tensors each time, so that a layer run twice shares them."""

    def __init__(self, net: Builder) -> None:
        self._net = net
        self._known: dict[int, tuple[torch.ScriptObject, Any]] = {}

    def __call__(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self(each) for each in argument]
        if not isinstance(argument, torch.ScriptObject):
            return argument
        if hash(argument) not in self._known:
            self._known[hash(argument)] = argument, self._unpack(argument)
        return self._known[hash(argument)][1]

    def _unpack(self, packed: Any) -> Packed | list[Packed]:
        if not hasattr(packed, "unpack"):  # a recurrent layer's two matrices
            return self(packed.__getstate__()[0][-1])
        found = packed.unpack()
        kernel, bias = found if isinstance(found, tuple) else (found, None)
        geometry = ("stride", "padding", "dilation", "transpose", "output_padding", "groups")
        return Packed(
            as_stored(self._net.weight(*kernel.shape), kernel),
            None if bias is None else as_stored(self._net.weight(*bias.shape), bias),
            tuple(getattr(packed, each)() for each in geometry if hasattr(packed, each)),
        )


def build(call: AtenCall) -> Tensor | None:
    """The float twin's work, and then what is fused into it. None for an unknown operator."""
    operator = _AFFIXES.sub("", call.operator)
    fused, operator = _FUSED.findall(operator), _FUSED.sub("", operator)
    kind = re.sub(r"(_transpose)?(\dd)?$", "", operator)
    tensors = [each for each in call.args if isinstance(each, Tensor)]
    if re.search("dynamic$|^quantized_(lstm|gru)", call.operator):  # it quantizes its own input
        call.args[0] = call.args[0]._replace(format="int8")
    call = call._replace(operator=operator)
    if kind in _HANDLERS:
        y = _HANDLERS[kind](call)
    elif operator in HANDLERS:
        y = HANDLERS[operator](call)
    elif operator in VECTOR or operator == "sigmoid":
        cost = VECTOR.get(operator, "elementwise")
        y = call.net.apply(cost, call.name, *tensors, shape=call.shapes[0])
    else:
        return None
    for step in fused:
        others = tensors[1:2] if step == "add" else []
        y = call.net.apply(VECTOR.get(step, "elementwise"), call.name, y, *others)
    return y


def _linear(call: AtenCall) -> Tensor:
    x, (kernel, bias, _) = call.args[:2]
    return HANDLERS["linear"](call._replace(args=[x, kernel, bias]))


def _convolution(call: AtenCall) -> Tensor:
    kernel, bias, (stride, _, dilation, *rest) = next(x for x in call.args if type(x) is Packed)
    rank = len(call.shapes[0]) - 2  # one dimension is packed as the last of two
    kernel = kernel._replace(shape=(*kernel.shape[:2], *kernel.shape[-rank:]))
    args = [call.args[0], kernel, bias, stride[-rank:], None, dilation[-rank:], *rest]
    return HANDLERS["convolution"](call._replace(args=args))


def _embedding(call: AtenCall) -> Tensor:
    return HANDLERS[call.operator](call._replace(args=[call.args[0].kernel, call.args[1]]))


def _recurrent(call: AtenCall) -> Tensor:
    x, start, cells, _, *rest = call.args[:9]
    has_biases = cells[0][0].bias is not None
    weights = [each[at] for pair in cells for at in range(1 + has_biases) for each in pair]
    return HANDLERS[call.operator](call._replace(args=[x, start, weights, has_biases, *rest]))


def _cell(call: AtenCall) -> Tensor:
    x, start, fed, kept = call.args[:4]
    operator = f"{call.operator.partition('_')[0]}_cell"
    cell = composites.Cell(operator, fed.kernel, kept.kernel, [fed.bias, kept.bias])
    start = start if isinstance(start, list) else [start]
    return composites.recur(call.net, call.name, cell, x, 1, start)[0]


_HANDLERS: dict[str, Callable[[AtenCall], Tensor]] = {
    "linear": _linear,
    "conv": _convolution,
    "batch_norm": HANDLERS["batch_norm"],
    "cat": lambda call: call.net.view(call.shapes[0], *call.args[0]),
    "dropout": lambda call: call.args[0],
    **dict.fromkeys(("embedding", "embedding_bag"), _embedding),
    **dict.fromkeys(("lstm", "gru"), _recurrent),
    **dict.fromkeys(("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"), _cell),
}
