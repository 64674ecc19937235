"""Chips that work in step, each on a die of its own, compiled as one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from math import expm1, prod

from npusim.base.errors import check_limit
from npusim.compiler.lowering import Lowering
from npusim.compiler.odds import die_of
from npusim.compiler.plan import Guard, LayerPlan, Target
from npusim.compiler.protection import Protection
from npusim.hardware.die import die_shape
from npusim.hardware.npu import Npu
from npusim.networks.layer import Layer
from npusim.networks.model import Model

MAX_DISTINCT_PES = 2**25
_MEMO_LAYERS = 8192
Dies = tuple[tuple[Target, int], ...]
"""Each distinct die, and how many of the chips have one like it."""
Protect = Callable[[Target], Sequence[Protection]]


def dies_differ(npu: Npu) -> bool:
    """In their PEs. A map is every die's."""
    return any(
        each.is_permanent or not (each.rate.is_one_number or each.rate.map)
        for each in npu.faults
        if each.site == "pe"
    )


def dies_are_drawn(npu: Npu) -> bool:
    """They differ in their PEs, or in which of their memories' cells or their lanes are broken."""
    return dies_differ(npu) or any(x.is_permanent and x.rate.value for x in npu.faults)


def check_dies(npu: Npu, npus: int) -> None:
    """Dies that may differ are each drawn and kept."""
    if dies_differ(npu):
        pes = npus * prod(die_shape(npu.array))
        check_limit("PEs on dies that may differ", pes, MAX_DISTINCT_PES)


def protections_on(
    target: Target, prepared: Sequence[Protection], model: Model
) -> Sequence[Protection]:
    """Those that move work between PEs do so for each die anew. Only the first die's are saved."""
    if not dies_differ(target.npu):
        return prepared
    return [
        each.model_copy(update={"save": None} if hasattr(each, "save") else {}).prepare(
            model, target, None
        )
        if each.moves_work
        else each
        for each in prepared
    ]


def in_step_stages(
    models: Sequence[Model],
    places: Sequence[Sequence[int]],
    first: Target,
    protections: Sequence[Protection],
    across: Model,
) -> list["InStep"]:
    """Each stage's model, on the chips that lie so far after the first. Like stages are one."""
    prepared, made = {first.chip: protections}, dict[Hashable, InStep]()

    def protect(die: Target) -> Sequence[Protection]:
        if die.chip not in prepared:
            prepared[die.chip] = protections_on(die, protections, across)
        return prepared[die.chip]

    stages = []
    for model, own in zip(models, places, strict=True):
        dies = _distinct_dies(first, own)
        if (key := (model, *((_mark(target), count) for target, count in dies))) not in made:
            made[key] = InStep(model, dies, protect)
        stages.append(made[key])
    return stages


def marks_of(stages: Sequence[Lowering]) -> Hashable:
    """Equal for replicas whose dies are alike."""
    return tuple(tuple((_mark(x.target), count) for x, count in each.dies) for each in stages)


def _mark(die: Target) -> Hashable:
    has_own_cells = any(x.site != "pe" and x.is_permanent and x.rate.value for x in die.npu.faults)
    return die.chip if has_own_cells else dies_differ(die.npu) and die_of(die).fingerprint


def _distinct_dies(first: Target, places: Sequence[int]) -> Dies:
    if not dies_are_drawn(first.npu):
        return ((first, len(places)),)
    found: dict[Hashable, tuple[Target, int]] = {}
    for place in places:
        target = replace(first, chip=first.chip + place)
        known, count = found.get(mark := _mark(target), (target, 0))
        found[mark] = known, count + 1
    return tuple(found.values())


class InStep(Lowering):
    """Every layer waits for the slowest die, and a fault on any of them reaches its result."""

    def __init__(self, model: Model, dies: Dies, protect: Protect) -> None:
        super().__init__(model, dies[0][0], protect(dies[0][0]))
        self._dies = [(Lowering(model, target, protect(target)), count) for target, count in dies]
        self._joined = lru_cache(_MEMO_LAYERS)(self._join)

    @property
    def dies(self) -> Sequence[tuple[Lowering, int]]:
        return self._dies

    def plan(self, layer: Layer, decoding: bool) -> LayerPlan:
        is_faulty = self.target.npu.faults
        plan = self._joined(layer, decoding) if is_faulty else super().plan(layer, decoding)
        if (share := layer.mean_share) == 1:
            return plan
        # Times are the busiest chip's, and amounts the mean chip's, unless they set a time.
        accessed = 1 if self.target.npu.buffer.bandwidth or layer.collective else share
        steps = (
            step._replace(
                macs=round(step.macs * share),
                arithmetic_j=step.arithmetic_j * share,
                sram_bytes=round(step.sram_bytes * accessed),
            )
            for step in plan.steps
        )
        return plan._replace(steps=tuple(steps))

    def _join(self, layer: Layer, decoding: bool) -> LayerPlan:
        plans = [(die.plan(layer, decoding), count) for die, count in self.dies]
        slowest, _ = max(plans, key=lambda x: sum(step.duration_ps for step in x[0].steps))
        guards = [(plan.guard, count * layer.mean_share) for plan, count in plans if plan.guard]
        return slowest._replace(guard=_any_of(guards) if guards else None)


def _any_of(guards: Sequence[tuple[Guard, float]]) -> Guard:
    """Dies fail independently, so their hazards add up."""

    def added(name: str) -> tuple[float, ...]:
        each = ([count * x for x in getattr(guard, name)] for guard, count in guards)
        return tuple(map(sum, zip_longest(*each, fillvalue=0.0)))

    alarms, (corrected, undetected) = added("alarm_hazards"), added("error_hazards")
    longest, _ = max(guards, key=lambda each: len(each[0].unsettled))
    return longest._replace(
        unsettled=tuple(-expm1(-each) for each in alarms),
        hazards=alarms,
        corrected=-expm1(-corrected),
        undetected=-expm1(-undetected),
        certain_hazards=(corrected, undetected),
    )
