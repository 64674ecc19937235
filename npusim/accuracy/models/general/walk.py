"""Follows a module, and hands each product to a subclass under its layer's name."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npusim.accuracy.inject.products import Batched, Convolution, Product
from npusim.accuracy.models.general.lowering import LOWERINGS, MatrixCall
from npusim.accuracy.models.general.names import LayerNames, ProductRun
from npusim.networks.readers.torch.operators import HANDLERS, SHAPE_ONLY
from npusim.networks.readers.torch.values import tensors_in
from npusim.networks.readers.torch.walk import ModulePaths, OperatorWalk, in_schema_order

aten = torch.ops.aten
_MOST_NESTING = 8
_NOT_ANSWERS = ("hidden_state", "attentions", "past_key_values", "loss")


class Traits(NamedTuple):
    reads_values: bool
    """False for a view, or for what takes only its argument's shape."""
    written: tuple[int, ...]
    """The places of the arguments that it changes."""
    is_pointwise: bool
    depends_on_data: bool
    """For its result's shape, or for a result that Python goes on with."""


@cache
def traits_of(func: Any) -> Traits:
    tags, is_view = func.tags, func.is_view or torch.Tag.inplace_view in func.tags
    aliases = (each.alias_info for each in func._schema.arguments)
    return Traits(
        not is_view and func.overloadpacket.__name__ not in SHAPE_ONLY,
        tuple(at for at, each in enumerate(aliases) if each and each.is_write),
        torch.Tag.pointwise in tags,
        torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags,
    )


def as_operator(product: Product) -> tuple[Any, list[Any]]:
    """The plain operator and its arguments."""
    operands = [product.inputs, product.weights]
    if isinstance(product, Batched):
        return aten.bmm.default, operands
    if not isinstance(product, Convolution):
        return aten.linear.default, [*operands, product.bias]
    geometry = [list(each) for each in (product.stride, product.padding, product.dilation)]
    options = *geometry, False, [0] * len(product.stride), product.groups
    return aten.convolution.default, [*operands, product.bias, *options]


class ProductWalk(OperatorWalk):
    def __init__(self, paths: ModulePaths, names: LayerNames) -> None:
        super().__init__(paths)
        self.names, self._live = names, WeakSet[torch.UntypedStorage]()
        self.depends_on_data = self.is_multiplying = False
        self.opaque, self._borders = set[str](), WeakIdKeyDictionary()

    def multiply(self, run: ProductRun, product: Product) -> Tensor:
        raise NotImplementedError

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Any other operator."""
        raise NotImplementedError

    def reads(self, tensor: Tensor) -> None:
        """Python is about to see its values."""
        self.depends_on_data |= self.is_live(tensor)

    def is_live(self, tensor: Tensor) -> bool:
        """Whether the inputs reach it."""
        return tensor.untyped_storage() in self._live

    def mark_live(self, tree: Any) -> None:
        self._live.update(each.untyped_storage() for each in tensors_in(tree))

    def visit(self, func: Any, operator: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator not in LOWERINGS or func.namespace != "aten":
            if operator in HANDLERS:
                self.opaque.add(self.paths.name(operator))
            return self._other(func, args, kwargs)
        given = in_schema_order(func, args, kwargs)
        call = MatrixCall(operator, self.paths.name(operator), given, self.names, self.is_live)
        steps, result = LOWERINGS[operator](call), None
        while True:
            try:
                with self:
                    run, product = steps.send(result)  # type: ignore[arg-type]
            except StopIteration as end:
                if not traits_of(func).written:
                    return end.value
                with self:
                    return kwargs.get("out", args[0]).copy_(end.value)
            if isinstance(product, Convolution):
                border = self._borders.get(product.inputs, ())
                product = replace(product, border=border[: 2 * len(product.stride)])
            if run is None or not run.layer.macs:
                result = self._other(*as_operator(product), {})
            else:
                self.is_multiplying = True  # an error from here on is not the module's
                result, self.is_multiplying = self.multiply(run, product), False
                self.mark_live(result if self.is_live(product.inputs) else ())

    def _other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, traits = self.operate(func, args, kwargs), traits_of(func)
        if traits.written:  # perhaps to a border
            self._borders.clear()
        elif func is aten.constant_pad_nd.default and min(args[1], default=-1) >= 0:
            self._borders[result] = tuple(args[1])  # the timing run stores no padding either
        if traits.reads_values and any(map(self.is_live, tensors_in((args, kwargs)))):
            self.mark_live(result)
            self.depends_on_data |= traits.depends_on_data
        return result


def named_outputs(given: Any) -> dict[str, Tensor]:
    """Every tensor in what a module gives, by its path there. The `logits` come first."""
    found = _tensors(given, "", _MOST_NESTING)
    if hasattr(given, "to_tuple") and "logits" in found:  # one of transformers'
        found = {key: x for key, x in found.items() if not any(w in key for w in _NOT_ANSWERS)}
    return {"logits": found["logits"], **found} if "logits" in found else found


def _tensors(given: Any, path: str, depth: int) -> dict[str, Tensor]:
    if isinstance(given, Tensor):
        return {path: given}
    if isinstance(given, tuple | list):
        given = dict(zip(getattr(given, "_fields", range(len(given))), given, strict=True))
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    inner = (_tensors(x, f"{path}.{key}".lstrip("."), depth - 1) for key, x in fields.items())
    return {key: x for each in inner for key, x in each.items()} if depth else {}
