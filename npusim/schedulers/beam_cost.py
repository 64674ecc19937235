"""How `lookahead` costs a partial plan: idle time at the bound's prices."""

from typing import Any

import numpy as np

from npusim.base.jit import kernel
from npusim.compiler.program import COMPUTE, FETCH, SPILL
from npusim.engine.kernel import is_ready, predict
from npusim.engine.slots import job_of, next_task
from npusim.engine.state import NONE, Timeline
from npusim.hardware.parts import MATRIX
from npusim.schedulers import view

# Work is worth a little more than its price, or the search would put hard layers off for ever.
_WORTH = 1.03
_PRICE_STEPS = 16


@kernel
def matrix_price(t: Timeline) -> float:
    """Solves the bound's dual, so that no pass is a bargain. DRAM's price is one less this."""
    best_price, least_bargain = 1.0, np.inf
    for step in range(_PRICE_STEPS + 1):
        price, bargain = 1 - step / _PRICE_STEPS, 0.0
        for index in view.own_slots(t):
            job = job_of(t, t.slots, index)
            dram_ps = (
                max(job.transfer_ps, job.buffered_ps) if job.largest_fetch_ps else job.transfer_ps
            )
            if t.slots[index].task != NONE:
                paid = price * job.matrix_ps + (1 - price) * dram_ps
                bargain = max(bargain, job.cost_ps / max(paid, 1.0))
        if bargain < least_bargain:
            best_price, least_bargain = price, bargain
    return best_price


@kernel
def worth(t: Timeline, task: Any, price: float) -> float:
    """The engines' time that a task must take, with the DRAM idle that is inherent in it."""
    dram_ps, matrix_ps = task.duration_ps[FETCH] + task.duration_ps[SPILL], view.matrix_ps(task)
    dram_ps += max(0, matrix_ps - (view.fill_ps(t) - task.duration_ps[FETCH]))
    return _WORTH * (price * matrix_ps + (1 - price) * dram_ps)


@kernel
def prospects(t: Timeline, index: int, price: float) -> tuple[float, int]:
    """With this slot's task next: the time used, and the backlog."""
    task = next_task(t, t.slots[index])
    fetched_ps, _, end_ps = predict(t, index)
    is_matrix = task.part[COMPUTE] == MATRIX
    matrix_ps = end_ps if is_matrix else max(view.free_ps(t, MATRIX), fetched_ps)
    backlog_ps = matrix_ps - fetched_ps
    # DRAM will idle for as much of the backlog as the buffer has no room to fetch through.
    dram_ps = max(fetched_ps, matrix_ps - (view.fill_ps(t) - task.duration_ps[FETCH]))
    cost = price * (matrix_ps - view.now_ps(t))
    cost += (1 - price) * (dram_ps - view.now_ps(t))
    return cost, backlog_ps


@kernel
def is_ahead(t: Timeline, index: int) -> bool:
    """Whether the slot has had too much of the NPU to start another pass.

    A higher priority goes first. Among equals, service is in proportion to weight within a class,
    and between classes if the weights differ; otherwise the classes mix as idles least.
    """
    slot, job = t.slots[index], job_of(t, t.slots, index)
    if slot.position:
        return False
    for other in view.own_slots(t):
        rival = job_of(t, t.slots, other)
        if rival.priority < job.priority or not is_ready(t, other):
            continue
        if rival.priority > job.priority:
            return True
        if t.slots[other].served_ps + rival.service_ps < slot.served_ps:
            weights = (job.cost_ps / job.service_ps) / (rival.cost_ps / rival.service_ps)
            if rival.compute_bound == job.compute_bound or abs(weights - 1) > 0.01:
                return True
    return False
