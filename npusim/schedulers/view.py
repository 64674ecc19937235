"""What a compiled policy may ask about the partition whose turn it is."""

from typing import Any

from npusim.base.jit import kernel, signed
from npusim.compiler.program import COMPUTE, FETCH
from npusim.engine.kernel import already_fetched
from npusim.engine.slots import next_task
from npusim.engine.state import Timeline
from npusim.hardware.parts import MATRIX, VECTOR


@kernel
def in_turn(t: Timeline) -> int:
    return signed(t.plan[0].partition)


@kernel
def _here(t: Timeline) -> Any:
    return t.partitions[t.plan[0].partition]


@kernel
def own_slots(t: Timeline) -> range:
    return range(signed(_here(t).first_slot), signed(_here(t).stop_slot))


@kernel
def now_ps(t: Timeline) -> int:
    return t.plan[0].now_ps


@kernel
def fetched_ps(t: Timeline) -> int:
    """When the last planned fetch ends."""
    return _here(t).fetched_ps


@kernel
def free_ps(t: Timeline, part: int) -> int:
    """When the last planned op leaves a part."""
    return _here(t).free_ps[part]


@kernel
def computed_ps(t: Timeline) -> int:
    """When the last planned task ends, or now."""
    return max(now_ps(t), free_ps(t, MATRIX), free_ps(t, VECTOR))


@kernel
def uses_links(t: Timeline) -> bool:
    """Whether a collective or a pipeline's send has been planned."""
    last = len(t.parts) - 1
    return t.parts[last].is_link != 0 and free_ps(t, last) > 0


@kernel
def has_collectives(t: Timeline) -> bool:
    """Whether a pass has been planned that waits for the links on its way."""
    return _here(t).has_collectives != 0


@kernel
def is_on_link(t: Timeline, slot: Any) -> bool:
    """Its last task is a collective, which ends after all that is planned for the engines."""
    return t.parts[slot.last_part].is_link != 0 and slot.ready_ps > computed_ps(t)


@kernel
def fill_ps(t: Timeline) -> int:
    """The time to fill the weight buffer."""
    return _here(t).fill_ps


@kernel
def room_ps(t: Timeline, taken_bytes: int) -> int:
    """The time to fill what these bytes leave of it."""
    here = _here(t)
    return here.fill_ps - int(taken_bytes * float(here.fill_ps) / here.capacity_bytes)


@kernel
def free_share(t: Timeline) -> float:
    """Of the weight buffer, at `fetched_ps`."""
    return _here(t).free_bytes / max(1, _here(t).capacity_bytes)


@kernel
def missing_ps(t: Timeline, slot: Any) -> int:
    """What is left of the next task's fetch."""
    task = next_task(t, slot)
    return task.duration_ps[FETCH] - already_fetched(slot, task)[1]


@kernel
def matrix_ps(task: Any) -> int:
    return task.duration_ps[COMPUTE] * (task.part[COMPUTE] == MATRIX)
