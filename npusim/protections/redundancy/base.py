"""A protection that checks a layer's accumulators, and tries again when the check fails."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import expm1
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field, PrivateAttr

from npusim.base.errors import InputError
from npusim.base.spec import Whole
from npusim.base.units import at_least, at_most, to_ps
from npusim.compiler.placement import ceil_div
from npusim.compiler.plan import Guard, LayerPlan, Purpose, Step, Target
from npusim.compiler.protection import Evaluator, Protection
from npusim.hardware.die import Flaw
from npusim.hardware.formats import FORMATS, size_bytes
from npusim.networks.layer import Layer
from npusim.networks.model import Model
from npusim.protections.redundancy.execution import Checker
from npusim.protections.redundancy.typical import typical_visibility
from npusim.protections.redundancy.visibility import Probe, Visible

MAX_RETRIES = 100
NEGLIGIBLE = 1e-12
"""Odds of an alarm below this count as none."""
_RARE = 1e-4
_SCRATCH_SHARE = 1 / 8
"""Of the activation space: so little that it seldom pushes a tensor out to DRAM."""


class Redundancy(Protection, ABC):
    executes: ClassVar[bool] = True

    retries: Annotated[Whole, Field(le=MAX_RETRIES)] = 3
    """How often a layer may run again after an alarm. One more alarm fails the request."""

    _visible: dict[str, Visible] = PrivateAttr(default_factory=dict)
    """By layer, where real values were at hand."""
    _sees_every_hit: bool = PrivateAttr(False)

    def prepare(self, model: Model, target: Target, evaluator: Evaluator | None) -> Self:
        """Refuses what doesn't fit and, where there are real values, sees which hits show."""
        for layer in model.network(model.passes(1)[0]).layers:
            if self.covers(layer) or self.covers(layer, decoding=model.generates):
                self.check_fit(target.plan(layer), target)
        prepared = self.model_copy()
        prepared._visible = {}
        if evaluator and target.npu.faults:
            probe = Probe(self.numerics())
            evaluator.watch(self, probe)
            prepared._visible = probe.found
        return prepared

    def at_worst(self) -> Self:
        """With every hit showing, and no two wrong values alike: a bound on the retries."""
        worst = self.model_copy()
        worst._sees_every_hit = True
        return worst

    def visible(
        self, plan: LayerPlan, flaws: Sequence[Flaw], target: Target, **test: Any
    ) -> Visible | None:
        """Measured, or else estimated with this test of agreement. None for the bound."""
        assert plan.placement
        if self._sees_every_hit:
            return None
        measured = self._visible.get(plan.layer.name)
        return measured or typical_visibility(flaws, plan.placement, target.formats, **test)

    @abstractmethod
    def numerics(self) -> Checker: ...

    @abstractmethod
    def check_fit(self, plan: LayerPlan, target: Target) -> None:
        """Raises `InputError` if the array or the buffer is too small."""


def room_for(layer: Layer, copies: int, target: Target) -> int:
    """How many outputs are checked at a time, with `copies` of each one's accumulator on chip."""
    buffer, outputs = target.npu.buffer.usable, layer.groups * layer.m * layer.n
    space_bytes = buffer.shared // 2 if buffer.shared else buffer.activations
    if space_bytes is None:
        return outputs
    each_bytes = copies * FORMATS[target.formats.accumulator].bits / 8
    fewest = min(outputs, target.npu.array.pes)
    if fewest * each_bytes > space_bytes:
        raise InputError(
            f"layer {layer.name!r} needs {at_least(fewest * each_bytes, 'B')} for the accumulators "
            f"that wait to be checked, and the buffer has {at_most(space_bytes, 'B')} for them"
        )
    return min(outputs, max(fewest, int(space_bytes * _SCRATCH_SHARE / each_bytes)))


def with_room(plan: LayerPlan, tiles: int, copies: int, target: Target) -> LayerPlan:
    """Cut into at least so many tiles, with space for `copies` of one tile's accumulators."""
    layer = plan.layer
    elements = copies * ceil_div(layer.groups * layer.m * layer.n, tiles)
    return plan._replace(
        scratch_bytes=plan.scratch_bytes + size_bytes(elements, target.formats.accumulator),
        least_tiles=max(plan.least_tiles, tiles),
    )


def check_step(operations: int, sram_bytes: int, purpose: Purpose, target: Target) -> Step:
    step = target.vector_step(operations, sram_bytes, purpose)
    return step._replace(duration_ps=step.duration_ps + to_ps(target.npu.launch))


NO_ALARM = Guard(unsettled=(0.0,))
"""Even where no fault can reach, the weights stay until the check has passed."""


def needs_own_odds(guess: float, flaws: Sequence[Flaw]) -> bool:
    """Whether to work out a retry on its own PEs, given its odds of an alarm on the first ones.

    Working it out is slow, and passing faults do much the same on either.
    """
    return guess > _RARE or any(flaw.profile.is_permanent for flaw in flaws)


class GuardHazards(NamedTuple):
    """What a `Guard` holds, each as its hazard: −ln(1 − odds)."""

    unsettled: Sequence[float]
    corrected: float
    undetected: float

    def guard(self, retry: Sequence[Step]) -> Guard:
        hazards = tuple(each if each >= NEGLIGIBLE else 0.0 for each in self.unsettled)
        corrected, undetected, *unsettled = (
            -expm1(-hazard) + 0.0 for hazard in (self.corrected, self.undetected, *hazards)
        )
        steps = tuple(step._replace(purpose=Purpose.RETRY) for step in retry)
        errors = self.corrected, self.undetected
        return Guard(tuple(unsettled), steps, corrected, undetected, hazards, errors)
