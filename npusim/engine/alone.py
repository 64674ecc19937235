"""Runs of one request on an otherwise empty NPU."""

from collections.abc import Sequence

import numpy as np

from npusim.compiler.buffers import divide
from npusim.compiler.plan import Engine
from npusim.compiler.workload import Lowering, Workload
from npusim.engine.closed_loop import ClosedLoop, with_progress
from npusim.engine.host import History, Host
from npusim.engine.queues import Job, new_queues
from npusim.errors import check_limit
from npusim.jit import direct
from npusim.networks.layer import Layer
from npusim.networks.model import Group
from npusim.schedulers.fair import Fair
from npusim.schedulers.kernel import kernel
from npusim.schedulers.predictor import copy_state, find_task, issue, pass_time
from npusim.schedulers.state import LANE, NONE, Timeline
from npusim.units import MAX_TIME_S, PS_PER_S

_IN_ORDER = Fair()


def workload_alone(lowering: Lowering, largest_pass: Sequence[Group]) -> Workload:
    """Compiled with all of the buffers to itself."""
    (budget,) = divide(lowering.target.npu.buffer, [lowering.need(largest_pass)], False)
    return Workload(lowering, budget)


def run_alone(workload: Workload, passes: Sequence[Group], recorded_tasks: int = 0) -> History:
    source = ClosedLoop(workload, passes, requests=1)
    return Host([source], _IN_ORDER, recorded_tasks=recorded_tasks).run()


def alone_ps(workload: Workload, passes: Sequence[Group]) -> int:
    """One request's latency, with every check passing. Only the predictor is needed for that."""
    lanes = np.zeros(1, LANE)
    queues = new_queues(lanes, _IN_ORDER.window, workload)
    for group in with_progress("Timing one request", passes):
        queues.submit(0, Job(workload.program(group), 1, 0))
        end_ps = _predict_job(queues.timeline, lanes)
        check_limit("simulated seconds", end_ps / PS_PER_S, MAX_TIME_S)
    return end_ps


@direct
@kernel
def _predict_job(t: Timeline, lanes: np.ndarray) -> int:
    chip, lane = t.chip[0], t.lanes[0]
    lane.submitted = lanes[0].submitted
    find_task(t, t.lanes, 0)
    while lane.task != NONE:
        if not chip.speculating or max(chip.releases, chip.spills) == len(t.releases):
            _keep_half_a_window(t)
        issue(t, 0, 0)
    lanes[0].serial = lane.serial
    return lane.ready_ps


@kernel
def _keep_half_a_window(t: Timeline) -> None:
    """Lets DRAM wait, as the host's window would, and moves what is pending to the front."""
    chip, half = t.chip[0], len(t.releases) // 2
    if chip.releases - chip.first_release > half:
        pass_time(t, max(chip.fetched_ps, t.releases[chip.releases - half].at_ps))
    if chip.spills - chip.first_spill > half:
        pass_time(t, max(chip.fetched_ps, t.spills[chip.spills - half].end_ps))
    copy_state(t, t)


def exposure(workload: Workload, group: Group) -> list[tuple[Layer, int]]:
    """Each run of a layer on the array, and the time that the array computes or waits for it."""
    program = workload.program(group)
    records = run_alone(workload, [group], len(program.order)).ledger.records
    network = workload.model.network(group)
    layers = {workload.labels[layer.name]: layer for layer in network.layers}
    on_matrix = records["engine"] == Engine.MATRIX
    ends_ps, labels = records["end_ps"][on_matrix], records["layer"][on_matrix]
    firsts = np.flatnonzero(program.tasks["opens_layer"][program.order][on_matrix])
    spans_ps = np.add.reduceat(np.diff(ends_ps, prepend=0), firsts).tolist() if len(firsts) else []
    runs = zip(labels[firsts].tolist(), spans_ps, strict=True)
    return [(layers[label], span_ps) for label, span_ps in runs if layers[label].on_array]
