"""Predicts when a request ends on an otherwise empty NPU, with no host and no ledger."""

import numpy as np

from npusim.compiler.workload import Workload
from npusim.engine.queues import Job, new_queues
from npusim.errors import check_limit
from npusim.networks.model import Group
from npusim.schedulers.kernel import entry, kernel
from npusim.schedulers.predictor import copy_state, find_task, issue, pass_time
from npusim.schedulers.state import DEFAULT_WINDOW, LANE, NONE, Timeline
from npusim.units import MAX_TIME_S, PS_PER_S

_NOTED_VALUES = 1024


class Rehearsal:
    """One request, given pass by pass, with every check passing."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._lanes = workload, np.zeros(1, LANE)
        self._queues = new_queues(self._lanes, DEFAULT_WINDOW, workload)
        self._notes = np.empty(_NOTED_VALUES, np.int64)
        self.end_ps = 0

    def add(self, group: Group) -> None:
        program = self._workload.program(group)
        self._queues.submit(0, Job(program, 1, 0))
        self.end_ps = _predict_job(self._queues.timeline, self._lanes, program.loops, self._notes)
        check_limit("simulated seconds", self.end_ps / PS_PER_S, MAX_TIME_S)


@entry
def _predict_job(t: Timeline, lanes: np.ndarray, loops: np.ndarray, notes: np.ndarray) -> int:
    """Once a turn of a loop leaves the machine as it found it, every later turn takes as long."""
    chip, lane = t.chip[0], t.lanes[0]
    lane.submitted = lanes[0].submitted
    find_task(t, t.lanes, 0)
    at = turn = noted_ps = 0
    while lane.task != NONE:
        if at < len(loops) and lane.position == loops[at].start + turn * loops[at].length:
            left = loops[at].count - 1 - turn
            if _note(t, notes) and turn:
                _delay(t, left * (chip.fetched_ps - noted_ps))
                lane.position += left * loops[at].length
                left = 0
            at, turn, noted_ps = at + (left == 0), (turn + 1) * (left > 0), chip.fetched_ps
        if not chip.speculating or max(chip.releases, chip.spills) == len(t.releases):
            _keep_half_a_window(t)
        issue(t, 0, 0)
    lanes[0].serial = lane.serial
    return lane.ready_ps


@kernel
def _note(t: Timeline, notes: np.ndarray) -> bool:
    """Writes down all that bears on later tasks, and says whether it is as last time.

    Times count from the end of the last fetch, before which nothing more can start.
    """
    chip, lane = t.chip[0], t.lanes[0]
    releases, spills = chip.releases - chip.first_release, chip.spills - chip.first_spill
    is_same = _keep(notes, 0, releases, spills)
    if 2 * (4 + releases + spills) > len(notes):
        return False
    now_ps, place = chip.fetched_ps, 4
    is_same &= _keep(notes, 1, chip.free_ps, lane.holding_ps)
    is_same &= _keep(notes, 2, max(0, lane.ready_ps - now_ps), max(0, chip.spill_free_ps - now_ps))
    is_same &= _keep(
        notes, 3, max(0, chip.matrix_free_ps - now_ps), max(0, chip.vector_free_ps - now_ps)
    )
    for release in t.releases[chip.first_release : chip.releases]:
        is_same &= _keep(notes, place, release.at_ps - now_ps, release.size_ps)
        place += 1
    for spill in t.spills[chip.first_spill : chip.spills]:
        is_same &= _keep(notes, place, spill.start_ps - now_ps, spill.end_ps - now_ps)
        place += 1
    return is_same


@kernel
def _keep(notes: np.ndarray, place: int, first: int, second: int) -> bool:
    was_there = notes[2 * place] == first and notes[2 * place + 1] == second
    notes[2 * place], notes[2 * place + 1] = first, second
    return was_there


@kernel
def _delay(t: Timeline, by_ps: int) -> None:
    chip = t.chip[0]
    chip.fetched_ps += by_ps
    chip.matrix_free_ps += by_ps
    chip.vector_free_ps += by_ps
    chip.spill_free_ps += by_ps
    t.lanes[0].ready_ps += by_ps
    for release in t.releases[chip.first_release : chip.releases]:
        release.at_ps += by_ps
    for spill in t.spills[chip.first_spill : chip.spills]:
        spill.start_ps += by_ps
        spill.end_ps += by_ps


@kernel
def _keep_half_a_window(t: Timeline) -> None:
    """Lets DRAM wait, as the host's window would, and moves what is pending to the front."""
    chip, half = t.chip[0], len(t.releases) // 2
    if chip.releases - chip.first_release > half:
        pass_time(t, max(chip.fetched_ps, t.releases[chip.releases - half].at_ps))
    if chip.spills - chip.first_spill > half:
        pass_time(t, max(chip.fetched_ps, t.spills[chip.spills - half].end_ps))
    copy_state(t, t)
