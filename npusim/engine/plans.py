"""Starts a plan from what really happened, and says when it must be made again."""

import numpy as np

from npusim.base.jit import entry, kernel, signed
from npusim.engine.accounting import Ledger, waste
from npusim.engine.kernel import book, has_work, is_ready, plan_until, reissue
from npusim.engine.slots import find_task
from npusim.engine.state import AT_ONCE, NEVER, NONE, Timeline
from npusim.hardware.npu import MOST_PARTS


@entry
def open_plan(t: Timeline, ledger: Ledger, limit_ps: int, keeps_order: bool) -> int:
    """Resets the kernel to the real state, and returns how many rows are running tasks."""
    plan = t.plan[0]
    running, plan.rows, plan.horizon_ps = plan.rows, 0, NEVER
    plan_until(plan, limit_ps)
    for part in range(len(t.parts)):
        for track in t.tracks[part]:
            track.first, track.stop, track.end_ps = track.base, track.base, 0
    for index, here in enumerate(t.partitions):
        here.fetched_ps = here.host_ps = plan.now_ps
        here.matrix_start_ps = here.pinned_bytes = here.is_full = here.rows = here.turn_ps = 0
        here.first_release = here.stop_release = index * plan.window
        here.has_newcomer = False
        for part in range(MOST_PARTS):
            here.free_ps[part] = min(here.free_ps[part], plan.now_ps)
        _forgive_idle_slots(ledger.slots[here.first_slot : here.stop_slot], plan.now_ps)
    for index, slot in enumerate(ledger.slots):
        find_task(t, ledger.slots, index)
        if slot.task == NONE:
            waste(ledger, index, slot.prefetched_bytes)
            slot.prefetched_bytes = slot.owed_ps = 0
        slot.known = t.slots[index].submitted
        t.slots[index] = slot
        t.partitions[slot.partition].pinned_bytes += slot.prefetched_bytes + slot.holding_bytes
    for row in t.rows[:running]:
        t.partitions[t.slots[row.slot].partition].pinned_bytes += row.loaded_bytes
    for here in t.partitions:
        here.free_bytes = here.capacity_bytes - here.pinned_bytes
    for row in t.rows[:running]:
        book(t, signed(row.slot), row.start_ps, row.left_ps)
    if keeps_order and ledger.books[0].kept:
        _replay_kept(t, ledger)
    return running


@kernel
def _forgive_idle_slots(slots: np.ndarray, now_ps: int) -> None:
    """Time without work earns no credit against the slots that had some."""
    least_ps = NEVER
    for slot in slots:
        if slot.task != NONE:
            least_ps = min(least_ps, slot.served_ps)
    if least_ps == NEVER:
        least_ps = 0
        for slot in slots:
            least_ps = max(least_ps, slot.served_ps)
    for slot in slots:
        if slot.task == NONE and slot.ready_ps < now_ps:
            slot.served_ps = max(slot.served_ps, least_ps)


@kernel
def _replay_kept(t: Timeline, ledger: Ledger) -> None:
    """Retries first, since they hold their weights; then what was fetched, in its old order.

    Small fetches can run a whole window ahead, so only the firm rows go before a newcomer.
    """
    plan, at = t.plan[0], 0
    while at < len(t.slots) + ledger.books[0].kept:
        is_kept = at >= len(t.slots)
        index = signed(ledger.kept[at - len(t.slots)]) if is_kept else at
        slot = t.slots[index]
        here = t.partitions[slot.partition]
        yields = here.has_newcomer and at - len(t.slots) >= here.firm_rows
        is_due = not yields if is_kept else slot.retry_row != NONE
        has_room = here.rows < plan.window and here.fetched_ps < plan.horizon_ps
        is_replayed = is_due and has_room and is_ready(t, index)
        if is_replayed:
            reissue(t, index, AT_ONCE, 0)
        here.has_newcomer |= slot.task != NONE and slot.serial >= slot.known
        at += is_kept or not is_replayed


@entry
def planned_end_ps(t: Timeline, is_last: bool) -> int:
    """When the plan must be made again. NONE if the run is over: no work, and no more to come."""
    plan, drained_ps = t.plan[0], NONE
    if not is_last or has_work(t.slots):
        return plan.horizon_ps
    for row in t.rows[: plan.rows]:
        drained_ps = max(drained_ps, row.end_ps)
    return min(plan.horizon_ps, drained_ps)
