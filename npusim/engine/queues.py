"""The lanes' job queues, and the table of tasks that their jobs point into."""

from typing import NamedTuple

import numpy as np

from npusim.compiler.program import TASK, Program, packing
from npusim.compiler.tiling import transfer_ps
from npusim.compiler.workload import Workload
from npusim.schedulers.state import CHIP, JOB, JOB_SLOTS, NEVER, NONE, RELEASE, ROW, SPAN, Timeline
from npusim.units import to_ps

_JOB_PACKING = packing(JOB)


class Job(NamedTuple):
    """One pass, as a source submits it. See `schedulers.state.JOB` for the fields."""

    program: Program
    cost_ps: int
    request: int
    pass_index: int = 0
    closes: bool = True
    wakes: bool = False
    arrival_ps: int = NONE
    deadline_ps: int = NEVER
    priority: int = 0
    weight: float = 1
    request_step: int = 0


class Queues:
    """Sources call it between plans, when `lanes` holds the machine's real state."""

    def __init__(self, timeline: Timeline, lanes: np.ndarray) -> None:
        self.timeline = timeline
        self.submissions = 0
        self._lanes = lanes
        self._serial, self._submitted = lanes["serial"], lanes["submitted"]
        self._job_bytes, self._task_bytes = _bytes_of(timeline.jobs), _bytes_of(timeline.tasks)
        self._programs: dict[tuple[int, int], Program] = {}
        self._places: dict[Program, tuple[int, ...]] = {}
        self._orders: dict[int, int] = {}
        self._used_tasks = self._used_order = 0

    def waiting(self, lane: int) -> int:
        """Jobs that the lane hasn't ended, of at most `JOB_SLOTS`."""
        return self._submitted.item(lane) - self._serial.item(lane)

    def has_begun(self, lane: int) -> bool:
        """Whether a task of the lane's first job has started."""
        rows = self.timeline.rows[: self.timeline.chip[0]["rows"]]
        state = self._lanes[lane]
        return bool(state["position"] or state["retry_row"] != NONE or lane in rows["lane"])

    def submit(self, lane: int, job: Job) -> None:
        submitted = self._submitted.item(lane)
        self._write(lane, submitted % JOB_SLOTS, job)
        self._submitted[lane] = submitted + 1

    def repeat(self, lane: int, job: Job, times: int) -> None:
        """Gives an unused lane one job to run over and over, with no call to its source."""
        self._write(lane, 0, job)
        self._lanes[lane]["slot_mask"], self._submitted[lane] = 0, times

    def withdraw(self, lane: int, keep: int = 0) -> None:
        """Takes back jobs that haven't begun. Bytes fetched for them serve those that follow."""
        self._submitted[lane] = self._serial.item(lane) + min(keep, self.waiting(lane))

    def set_queued(self, lane: int, requests: int) -> None:
        self._lanes["queued"][lane] = requests

    def _write(self, lane: int, slot: int, job: Job) -> None:
        place = self._places.get(job.program) or self._place(job.program)
        self._programs[lane, slot] = job.program
        self.submissions += 1
        _JOB_PACKING.pack_into(
            self._job_bytes,
            (lane * JOB_SLOTS + slot) * _JOB_PACKING.size,
            *place,
            job.cost_ps,
            round(job.cost_ps / job.weight),
            job.arrival_ps,
            job.deadline_ps,
            job.priority,
            job.closes,
            job.wakes,
            job.request,
            job.request_step,
            job.pass_index,
        )

    def _place(self, program: Program) -> tuple[int, ...]:
        """Copies a program into the timeline's tables, and gives its job's first fields."""
        new_order = 0 if id(program.order) in self._orders else len(program.order)
        tasks_fit = self._used_tasks + len(program.tasks) <= len(self.timeline.tasks)
        if not tasks_fit or self._used_order + new_order > len(self.timeline.order):
            self._make_room(program)
        first_task, self._used_tasks = self._used_tasks, self._used_tasks + len(program.tasks)
        span = slice(first_task * TASK.itemsize, self._used_tasks * TASK.itemsize)
        self._task_bytes[span] = program.tasks.tobytes()
        if id(program.order) not in self._orders:
            first = self._orders[id(program.order)] = self._used_order
            self._used_order += len(program.order)
            self.timeline.order[first : self._used_order] = program.order
        demand = program.demand
        place = self._places[program] = (
            first_task,
            self._orders[id(program.order)],
            len(program.order),
            demand.matrix_ps > demand.dram_ps,
            program.largest_fetch_ps,
            int(demand.matrix_ps + demand.vector_ps),
            int(demand.matrix_ps),
            int(demand.dram_ps),
            int(demand.buffered_ps),
        )
        return place

    def _make_room(self, coming: Program) -> None:
        """Starts larger tables with only the programs that slots hold, so memory stays bounded."""
        live = {*self._programs.values(), coming}
        tasks = 2 * sum(len(program.tasks) for program in live) + 4096
        order = 2 * sum({id(each.order): len(each.order) for each in live}.values()) + 65536
        self.timeline = self.timeline._replace(
            tasks=np.empty(tasks, TASK), order=np.empty(order, np.int32)
        )
        self._task_bytes = _bytes_of(self.timeline.tasks)
        self._places, self._orders, self._used_tasks, self._used_order = {}, {}, 0, 0
        for slot, program in self._programs.items():
            job, place = self.timeline.jobs[slot], self._places.get(program) or self._place(program)
            job["first_task"], job["first_order"] = place[:2]


def _bytes_of(table: np.ndarray) -> memoryview:
    return table.reshape(-1).view(np.uint8).data


def new_queues(lanes: np.ndarray, window: int, workload: Workload) -> Queues:
    """For an empty machine, which is as this workload was compiled for."""
    lanes["slot_mask"], lanes["retry_row"], lanes["task"] = JOB_SLOTS - 1, NONE, NONE
    timeline = Timeline(
        chip=np.zeros(1, CHIP),
        lanes=lanes.copy(),
        releases=np.empty(window, RELEASE),
        spills=np.empty(window, SPAN),
        jobs=np.zeros((len(lanes), JOB_SLOTS), JOB),
        tasks=np.zeros(1, TASK),
        order=np.zeros(1, np.int32),
        rows=np.empty(window, ROW),
        # A fetch is cut into a further piece by each release and each spill.
        transfers=np.empty(3 * window + 1, SPAN),
    )
    chip, dram = timeline.chip[0], workload.npu.dram
    chip["capacity_ps"] = chip["free_ps"] = transfer_ps(
        workload.budget.streaming_bytes, dram.ps_per_byte
    )
    chip["latency_ps"] = to_ps(dram.latency)
    return Queues(timeline, lanes)
