"""A module's forward pass as a list of pure operators, which can start anywhere, at any batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from npusim.accuracy.data.samples import Inputs
from npusim.accuracy.inject.products import Product
from npusim.accuracy.inject.stand_ins import convolution, max_pool
from npusim.accuracy.models.general.names import ProductRun
from npusim.accuracy.models.general.passes import HostReads
from npusim.accuracy.models.general.runner import Runnable
from npusim.accuracy.models.general.walk import ProductWalk, as_operator, named_outputs, traits_of
from npusim.networks.readers.torch.walk import ModulePaths

aten = torch.ops.aten
_LARGEST_KEPT = 2**16
Values = dict["TensorRef", torch.Tensor]
# Rows that were gathered may have other strides than the recorded ones, which a view refuses.
_STAND_INS: dict[Any, Callable] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.convolution.default: convolution,
    aten.max_pool2d.default: max_pool,
}


class Untraceable(Exception):
    """The module takes the general path."""


class TensorRef(int):
    """Names a tensor that an operator made. The first refs are the inputs."""


@dataclass(frozen=True)
class Size:
    """An integer argument that grows with the batch."""

    fixed: int
    per_request: int


@dataclass(frozen=True, eq=False)
class OperatorCall:
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    makes: list[TensorRef]
    run: ProductRun | None = None
    """If it is a layer on the array."""
    border: tuple[int, ...] = ()
    """A convolution's."""

    @cached_property
    def given(self) -> list[Any]:
        """All its arguments, with lists opened."""
        return list(_leaves([*self.args, *self.kwargs.values()]))

    @cached_property
    def reads(self) -> list[TensorRef]:
        return [each for each in self.given if isinstance(each, TensorRef)]


def _leaves(given: list[Any]) -> Iterator[Any]:
    for each in given:
        yield from _leaves(each) if isinstance(each, list) else [each]


def _filled(given: Any, values: Values, batch: int) -> Any:
    kind = type(given)
    if kind is TensorRef:
        return values[given]
    if kind is list:
        return [_filled(each, values, batch) for each in given]
    return given.fixed + given.per_request * batch if kind is Size else given


def _results(
    step: OperatorCall, values: Values, batch: int
) -> Iterable[tuple[TensorRef, torch.Tensor]]:
    kwargs = {key: _filled(each, values, batch) for key, each in step.kwargs.items()}
    operator = _STAND_INS.get(step.operator, step.operator)
    made = operator(*_filled(step.args, values, batch), **kwargs)
    return zip(step.makes, made if isinstance(made, tuple | list) else [made], strict=False)


def _first_image_convolved(images: torch.Tensor, *rest: Any) -> torch.Tensor:
    """A recording's other rows need only be like the first where they were, and else unlike it."""
    first = convolution(images[:1], *rest)
    return torch.cat([first if torch.equal(x, images[0]) else first.flip(-1) / 2 for x in images])


class _CallRecorder(ProductWalk):
    def __init__(self, program: Runnable, inputs: Inputs) -> None:
        super().__init__(ModulePaths(), program.names())
        self.steps, self.refs = list[OperatorCall](), WeakIdKeyDictionary()
        self.values: Values = {}
        self.shapes: list[list[int]] = []
        self._latest = WeakKeyDictionary[torch.UntypedStorage, TensorRef]()
        """For a storage that was changed in place, the ref that it has held since."""
        module, inputs = program.module, program.own(inputs)
        self._batch = len(next(iter(inputs.values())))
        self.inputs = {key: self._ref(each) for key, each in inputs.items()}
        self.mark_live(inputs)
        with self.paths.watch(module), program.context(module), HostReads(self), self:
            given = named_outputs(program.call(module, inputs, self))
        self.outputs = {name: self._named(x) for name, x in given.items() if self.is_live(x)}
        self.values |= {ref: given[name] for name, ref in self.outputs.items()}
        if self.depends_on_data or not self.outputs:
            raise Untraceable("its path depends on the values of its activations")

    def _ref(self, made: Any) -> TensorRef:
        ref = TensorRef(len(self.shapes))
        # A large tensor with a row for each request is never looked at again.
        is_plain = isinstance(made, torch.Tensor) and made.numel() > _LARGEST_KEPT
        self.values[ref] = made.to("meta") if is_plain and len(made) == self._batch else made
        self.shapes.append(list(getattr(made, "shape", ())))
        if isinstance(made, torch.Tensor):
            self.refs[made] = ref
        return ref

    def _named(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._named(each) for each in given]
        if not isinstance(given, torch.Tensor) or given not in self.refs:
            return given
        if self.refs[given] < self._latest.get(given.untyped_storage(), 0):
            raise Untraceable("it changes a tensor through a view of it")
        return self.refs[given]

    def multiply(self, run: ProductRun, product: Product) -> torch.Tensor:
        made = self.operate(*as_operator(product), {})
        self.steps[-1] = replace(self.steps[-1], run=run, border=getattr(product, "border", ()))
        return made

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        named = {key: self._named(each) for key, each in kwargs.items()}
        step, is_in_place = (
            OperatorCall(func, self._named(args), named, []),
            traits_of(func).written,
        )
        if is_in_place:
            name = func.overloadpacket.__name__
            if is_in_place != (0,) or not name.endswith("_") or args[0] not in self.refs:
                raise Untraceable("it keeps state")
            step = replace(step, operator=getattr(getattr(aten, name[:-1]), func._overloadname))
        is_stood_in = func in (aten.convolution.default, aten.max_pool2d.default)
        if func is aten.convolution.default and self.is_multiplying:
            made = _first_image_convolved(*args)
        else:
            made = (_STAND_INS[func] if is_stood_in else func)(*args, **kwargs)
        step.makes.extend(map(self._ref, made if isinstance(made, tuple | list) else [made]))
        if is_in_place and torch.Tag.inplace_view not in func.tags:
            self._latest[made.untyped_storage()] = step.makes[0]
        if func.namespace != "prim":
            self.steps.append(step)
        return made


def _generalised(two: Any, three: Any) -> Any:
    """One argument for any batch, from what it was for two requests and for three."""
    if isinstance(two, list):
        return [_generalised(*pair) for pair in zip(two, three, strict=True)]
    if type(two) is int and two != three:
        return Size(3 * two - 2 * three, three - two)
    return two


class OperatorTrace:
    """What doesn't depend on the input or the batch is computed once, and held in the steps."""

    def __init__(self, program: Runnable, twins: Inputs, others: Inputs) -> None:
        """From a batch of two equal samples, and one of three."""
        two, three = (_CallRecorder(program, each) for each in (twins, others))
        if [step.operator for step in two.steps] != [step.operator for step in three.steps]:
            raise Untraceable("its operators change with the batch size")
        self.shapes = [_generalised(*pair) for pair in zip(two.shapes, three.shapes, strict=True)]
        self.steps: list[OperatorCall] = []
        self.inputs, self.outputs = two.inputs, two.outputs
        self.from_input = set(self.inputs.values())
        self.recorded = two.values, three.values
        """For the one who made it to look at, and then to drop."""
        constants: Values = {}
        for step, other in zip(two.steps, three.steps, strict=True):
            self._add(step, other, constants)
        last_read = {ref: at for at, step in enumerate(self.steps) for ref in step.reads}
        self.last_read = last_read | dict.fromkeys(self.outputs.values(), len(self.steps))
        self._done = [
            [ref for ref in {*step.reads, *step.makes} if self.last_read.get(ref, at) == at]
            for at, step in enumerate(self.steps)
        ]

    def _add(self, step: OperatorCall, other: OperatorCall, constants: Values) -> None:
        def general(two: Any, three: Any) -> Any:
            if isinstance(two, list):
                return [general(*pair) for pair in zip(two, three, strict=True)]
            return (
                constants.get(two, two) if isinstance(two, TensorRef) else _generalised(two, three)
            )

        kwargs = {key: general(each, other.kwargs[key]) for key, each in step.kwargs.items()}
        step = replace(step, args=general(step.args, other.args), kwargs=kwargs)
        if step.operator.overloadpacket is aten.squeeze:  # or a batch of one would lose its axis
            step = OperatorCall(
                aten.view.default, [step.args[0], self.shapes[step.makes[0]]], {}, step.makes
            )
        if not any(isinstance(each, TensorRef | Size) for each in step.given):
            constants.update(_results(step, {}, 0))
            return
        if self.from_input.intersection(step.reads):
            self.from_input.update(step.makes)
        self.steps.append(step)

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights and all other constants."""
        digest = sha256()
        for each in (x for step in self.steps for x in step.given if isinstance(x, torch.Tensor)):
            digest.update(each.detach().cpu().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def shape(self, ref: TensorRef, batch: int) -> list[int]:
        return _filled(self.shapes[ref], {}, batch)

    def play(self, values: Values, batch: int, start: int, stop: int) -> None:
        """Runs these steps. `values` holds what later steps read, and nothing else."""
        for at in range(start, stop):
            values.update(_results(self.steps[at], values, batch))
            self.release(values, at)

    def release(self, values: Values, at: int) -> None:
        for ref in self._done[at]:
            values.pop(ref, None)
