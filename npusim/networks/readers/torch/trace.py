"""Follows one forward pass of a module, operator by operator. Importing this imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from npusim.base.errors import InputError
from npusim.networks.graph import composites
from npusim.networks.graph.builder import Builder, Tensor
from npusim.networks.graph.fusion import Fused
from npusim.networks.readers.torch import quantized
from npusim.networks.readers.torch.copying import copy_module
from npusim.networks.readers.torch.experts import route_experts
from npusim.networks.readers.torch.operators import (
    FREE,
    HANDLERS,
    RECURRENT,
    SHAPE_ONLY,
    VECTOR,
    AtenCall,
)
from npusim.networks.readers.torch.values import KnownValues, swap_tensors, tensors_in
from npusim.networks.readers.torch.walk import (
    ModulePaths,
    OperatorWalk,
    in_schema_order,
    is_whole,
    no_fused_attention,
)


def trace(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], times: Mapping[str, float]
) -> tuple[Fused, set[str]]:
    """Its layers, and the operators that it ran. The module is left as it is.

    Nothing is computed unless the module's path depends on the values of its activations.
    """
    try:
        return _run(module, (args, kwargs), times, on_meta=True)
    except InputError:
        raise
    except Exception as error:  # the user's own code, which may raise anything
        failure = error
    if not any(each.is_meta for each in (*module.parameters(), *tensors_in((args, kwargs)))):
        try:
            return _run(module, (args, kwargs), times, on_meta=False)
        except InputError:
            raise
        except Exception as error:
            failure = error
    shapes = ", ".join(str(list(each.shape)) for each in tensors_in((args, kwargs)))
    raise InputError(
        f"{type(module).__name__} doesn't run on inputs of shape {shapes}: "
        f"{type(failure).__name__}: {str(failure).strip():.300}"
    ) from failure


def _run(
    original: nn.Module, example: Any, times: Mapping[str, float], on_meta: bool
) -> tuple[Fused, set[str]]:
    recorder = LayerRecorder(times, on_meta)
    stand_in = recorder.values.on_meta if on_meta else torch.Tensor.detach
    module = _copy_with(original, stand_in, "meta" if on_meta else None).eval()
    quantized.stop_observing(module)
    args, kwargs = tree_map_only(torch.Tensor, lambda each: stand_in(each).clone(), example)
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        module(*args, **kwargs)  # which gives lazy modules their sizes
    for given, made in zip(tensors_in(example), tensors_in((args, kwargs)), strict=True):
        recorder.values.remember(made, given)
    result = recorder.follow(module, args, kwargs, original)
    outputs = [recorder.read(each) for each in tensors_in(result)]
    unused = sum(each.numel() for each in module.parameters()) - recorder.net.parameters
    fused = recorder.net.finish(*outputs, unused_parameters=max(0, unused))
    if fused.formats and any(map(quantized.quantizes_inputs, original.parameters())):
        fused = replace(fused, formats=fused.formats.changed(activations=fused.formats.weights))
    return fused, recorder.operators


def _copy_with(module: nn.Module, stand_in: Any, device: str | None) -> nn.Module:
    """A copy whose tensors take no memory, so that hooks and caches never touch the original."""
    swaps: dict[int, Any] = {}
    for part in module.modules():
        own = (*part.parameters(False), *part.buffers(False), *vars(part).values())
        for tensor in own:
            if nn.parameter.is_lazy(tensor):
                lazy: Any = type(tensor)
                swaps[id(tensor)] = lazy(False, device, tensor.dtype)
            elif isinstance(tensor, torch.Tensor):
                made = stand_in(quantized.plain(tensor))
                is_trained = isinstance(tensor, nn.Parameter)
                swaps[id(tensor)] = nn.Parameter(made, False) if is_trained else made
    return copy_module(module, swaps)


class LayerRecorder(OperatorWalk):
    """Keeps what each storage holds, so that views and in-place operators need no rules."""

    def __init__(self, times: Mapping[str, float], on_meta: bool) -> None:
        super().__init__(ModulePaths())
        self.net, self.values, self.operators = Builder(), KnownValues(on_meta), set[str]()
        self._times, self._unpacked = times, quantized.Unpacker(self.net)
        self._held: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()

    def follow(
        self, module: nn.Module, args: Any, kwargs: Any, original: nn.Module | None = None
    ) -> Any:
        """Runs a module of our own, whose `original` may have the values of its weights."""
        for each in tensors_in((args, kwargs)):
            self.write(each, self.net.input(*each.shape))
        original = module if original is None else original
        has_values = not any(each.is_meta for each in original.parameters())
        route_experts(module, self.net, self.read, self.write, has_values)
        with self.paths.watch(module), torch.random.fork_rng([]), no_fused_attention():
            self._note_weights(module, original)
            with torch.inference_mode(), self:
                return module(*args, **kwargs)

    def _note_weights(self, module: nn.Module, original: nn.Module) -> None:
        real = dict((*original.named_parameters(), *original.named_buffers()))
        for path, tensor in (*module.named_parameters(), *module.named_buffers()):
            is_narrow = tensor.dtype in quantized.FORMATS and tensor.dim() > 1
            is_trained = isinstance(tensor, nn.Parameter) or is_narrow
            if is_trained or (tensor.is_floating_point() and tensor.dim() > 1):
                weight = self.net.weight(*tensor.shape, key=path, trained=is_trained)
                self.write(tensor, quantized.as_stored(weight, real.get(path, tensor)))

    def read(self, tensor: torch.Tensor) -> Tensor:
        held = self._held.get(tensor.untyped_storage())
        if held is not None:
            return self.net.view(tuple(tensor.shape), held)
        if tensor.is_floating_point() and tensor.dim():
            weight = self.net.weight(*tensor.shape, trained=False)
            return weight._replace(bits=8 * tensor.element_size())
        return Tensor(tuple(tensor.shape))

    def write(self, tensor: torch.Tensor, value: Tensor) -> None:
        storage = tensor.untyped_storage()
        whole = storage.nbytes() // tensor.element_size()
        if tensor.numel() < whole and storage in self._held:
            value = self.net.view((whole,), self._held[storage], value)
        narrow = quantized.FORMATS.get(tensor.dtype, value.format)
        is_alike = value.format == narrow
        self._held[storage] = value if is_alike else value._replace(format=narrow, bits=0)

    def keeps_whole(self, func: Any, operator: str) -> bool:
        self.operators.add(operator)
        return operator in self._times or is_whole(func)

    def visit(self, func: Any, operator: str, args: Any, kwargs: dict[str, Any]) -> Any:
        is_recurrent = operator in RECURRENT and is_whole(func) and args[0].is_meta
        result = (self._one_step if is_recurrent else self.values.run)(func, args, kwargs)
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self._record(func, operator, in_schema_order(func, args, kwargs), tensors_in(result))
        return result

    def _one_step(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One step gives a recurrent layer's shapes. On the meta device each takes milliseconds."""
        x, time = args[0], int(in_schema_order(func, args, kwargs)[-1])
        first, *states = self.values.run(func, (x.narrow(time, 0, 1), *args[1:]), kwargs)
        return first.new_empty(*x.shape[:2], first.shape[2]), *states

    def _record(self, func: Any, operator: str, args: list[Any], outs: list[torch.Tensor]) -> None:
        if operator == "copy":
            args = args[1:]  # it overwrites its first
        name, self.net.causal = self.paths.name(operator), self.paths.is_causal
        ours = swap_tensors(self.read, args)
        inputs = [] if operator in SHAPE_ONLY else [self.read(each) for each in tensors_in(args)]
        call = AtenCall(self.net, operator, name, ours, [tuple(each.shape) for each in outs])
        if operator in self._times:
            made = composites.timed(self.net, name, self._times[operator], inputs, call.shapes)
        else:
            made = [self._build(func, call, inputs)] * len(outs)
        for tensor, value in zip(outs, made, strict=True):
            self.write(tensor, value)

    def _build(self, func: Any, call: AtenCall, inputs: list[Tensor]) -> Tensor:
        shape, is_ours = max(call.shapes, key=prod, default=()), func.namespace == "aten"
        if quantized.is_quantized(func, call.operator) and func._overloadname != "data":
            made = quantized.build(call._replace(args=self._unpacked(call.args)))
            if made is not None:
                return made
        is_ours |= func.namespace == "quantized_decomposed"  # what an exported module calls
        if is_ours and call.operator in HANDLERS:
            return HANDLERS[call.operator](call)
        if (is_ours and call.operator in FREE) or not any(each.sources for each in inputs):
            return self.net.view(shape, *inputs)
        if is_ours and call.operator in VECTOR:
            return self.net.apply(VECTOR[call.operator], call.name, *inputs, shape=shape)
        if is_ours and torch.Tag.pointwise in func.tags:
            return self.net.apply("elementwise", call.name, *inputs, shape=shape)
        error = composites.unknown_cost(call.operator, "torch")
        raise InputError(f"{call.name}: {error.cause}")
