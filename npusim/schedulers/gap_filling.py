"""How `lookahead` weaves where requests arrive or have deadlines.

One pass leads (see `urgency`). Another's task goes before it only if the delay to the end of the
leading pass is small against the work that it gets done. How small depends on the time that each
of them has to spare, so slack is spent only where it buys throughput.
"""

import numpy as np

from npusim.base.jit import entry, kernel
from npusim.compiler.program import COMPUTE, FETCH, SPILL
from npusim.engine.kernel import is_ready, issue, predict, wants_more
from npusim.engine.slots import job_of, next_task
from npusim.engine.state import AT_ONCE, NEVER, NONE, Timeline
from npusim.schedulers import view
from npusim.schedulers.picks import (
    PATIENCE_ROUNDS,
    leads_its_class,
    lesser,
    never_rests,
    only_worker,
    starving,
    trails,
)
from npusim.schedulers.urgency import assess, place

_NOBODY = (1, 0, 0, 0, NONE)
# The delay that a unit of work may cause, between passes that are as pressed, and at most.
_EVEN_RATE, _MOST_RATE = 0.8, 0.95
# A pass without a deadline counts as having used this much of one.
_USED_IF_NEVER_DUE, _LEAST_SPARE = 0.2, 0.01
# A leader that has used more of its time lets a starving stream wait for so many deadlines more.
_PRESSED, _PRESSED_DEADLINES = 0.5, 4
# One task may take this much of the leader's spare time. A partner's may leave the leader's engine
# idle for this much of its own.
_MOST_OF_SPARE, _TOLERATED_IDLE = 0.25, 0.2
# Of the time to fill the buffer: the backlog that hides the leader's own fetches.
_RESERVE = 0.3


@entry
def is_awaited(t: Timeline) -> bool:
    """Whether any of the work has arrivals or a deadline."""
    for index, slot in enumerate(t.slots):
        if slot.task != NONE and (slot.patience or job_of(t, t.slots, index).allowed_ps < NEVER):
            return True
    return False


@entry
def fill_gaps(t: Timeline, standings: np.ndarray) -> None:
    while wants_more(t):
        index = only_worker(t)
        issue(t, _choose(t, standings) if index == NONE else index, AT_ONCE, 0)


@kernel
def _choose(t: Timeline, standings: np.ndarray) -> int:
    assess(t, standings)
    first = ready = holder = _NOBODY
    for index in view.own_slots(t):
        slot = t.slots[index]
        if slot.task != NONE:
            own = place(t, standings, index)
            first = lesser(first, own)
            if is_ready(t, index):
                ready = lesser(ready, own)
                if slot.prefetched_bytes + slot.holding_bytes:
                    holder = lesser(holder, own)
    lead = first[-1]
    if never_rests(t.slots[lead]):
        is_pressed = standings[lead].used > _PRESSED
        grace_ps = _PRESSED_DEADLINES * float(job_of(t, t.slots, lead).allowed_ps) * is_pressed
        index = starving(t, 4 * PATIENCE_ROUNDS, grace_ps)
        if index != NONE:
            return index
    if ready[-1] != lead:  # bytes that were fetched for others are in its way
        return ready[-1] if holder[-1] == NONE else holder[-1]
    if trails(t, lead):
        return lead
    best = _NOBODY
    for index in view.own_slots(t):
        is_offered = (
            index != lead and is_ready(t, index) and not _is_out_of_turn(t, standings, index)
        )
        if is_offered and _delay_ps(t, lead, index) <= _fair_delay_ps(t, standings, lead, index):
            best = lesser(best, place(t, standings, index))
    return lead if best[-1] == NONE else best[-1]


@kernel
def _is_out_of_turn(t: Timeline, standings: np.ndarray, index: int) -> bool:
    """Streams of one class fill the same gaps, unless the gaps are each other's collectives."""
    return not (standings[index].has_claim or view.uses_links(t)) and leads_its_class(t, index)


@kernel
def _fair_delay_ps(t: Timeline, standings: np.ndarray, lead: int, index: int) -> float:
    """The most that this slot's next task may delay the leader."""
    leader, own = standings[lead], standings[index]
    leading, job = job_of(t, t.slots, lead), job_of(t, t.slots, index)
    spare = max(_LEAST_SPARE, 1 - (leader.used if leader.due_ps < NEVER else _USED_IF_NEVER_DUE))
    used = own.used + leader.left_ps / job.allowed_ps if own.due_ps < NEVER else _USED_IF_NEVER_DUE
    rate = min(_MOST_RATE, _EVEN_RATE * spare / max(_LEAST_SPARE, 1 - used))
    task = next_task(t, t.slots[index])
    compute_ps = task.duration_ps[COMPUTE]
    dram_ps = task.duration_ps[FETCH] + task.duration_ps[SPILL]
    work_ps = max(compute_ps, dram_ps)

    # A pass that mostly needs the other engine is a partner. It is judged as a whole, or else its
    # first untypical task would stop it. Long tasks hold DRAM too, once the buffer is full.
    hold_ps, all_ps = dram_ps, max(job.transfer_ps, job.buffered_ps)
    if leading.compute_bound:
        hold_ps, all_ps = compute_ps, job.matrix_ps
    delay_ps = rate * work_ps
    if all_ps <= rate * max(job.matrix_ps, job.transfer_ps):
        delay_ps = max(delay_ps, hold_ps + _TOLERATED_IDLE * (work_ps - hold_ps))
    return min(delay_ps, _MOST_OF_SPARE * spare * leading.allowed_ps)


@kernel
def _delay_ps(t: Timeline, lead: int, index: int) -> int:
    """How much later the leading pass would end, if this slot's next task went first."""
    slot = t.slots[lead]
    own, task = next_task(t, slot), next_task(t, t.slots[index])
    free_ps = max(view.now_ps(t), slot.ready_ps, view.free_ps(t, own.part[COMPUTE]))
    fetched_ps, _, end_ps = predict(t, index)
    both_spill = task.duration_ps[SPILL] and own.duration_ps[SPILL]
    if task.part[COMPUTE] != own.part[COMPUTE] and not both_spill:
        end_ps -= own.duration_ps[COMPUTE]  # they run side by side
    room_ps = max(0, view.fill_ps(t) - max(own.duration_ps[FETCH], task.duration_ps[FETCH]))
    after_ps = max(
        _end_ps(t, lead, fetched_ps, max(free_ps, end_ps), room_ps),
        _end_ps(t, lead, fetched_ps + task.duration_ps[SPILL], free_ps, room_ps),
    )
    return after_ps - _end_ps(t, lead, view.fetched_ps(t), free_ps, room_ps)


@kernel
def _end_ps(t: Timeline, index: int, fetched_ps: int, free_ps: int, room_ps: int) -> int:
    """When a pass ends if it has DRAM and its engine from then, and can fetch `room_ps` ahead."""
    slot, job, fill_ps = t.slots[index], job_of(t, t.slots, index), view.fill_ps(t)
    loaded_ps = fill_ps - view.room_ps(t, slot.prefetched_bytes)
    dram_ps = max(0, job.transfer_ps - slot.moved_ps - loaded_ps)
    reserve_ps = min(dram_ps, max(view.missing_ps(t, slot), int(_RESERVE * fill_ps)))
    computed_ps = max(free_ps, fetched_ps + reserve_ps) + max(0, job.serial_ps - slot.spent_ps)
    return max(computed_ps, max(fetched_ps, free_ps - room_ps) + dram_ps)
