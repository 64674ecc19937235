"""Ends one plan, and starts the next from what really happened."""

import numpy as np

from npusim.engine.ledger import Ledger, settle, waste
from npusim.schedulers.kernel import entry, kernel
from npusim.schedulers.predictor import book, disturb, find_task, is_ready, reissue
from npusim.schedulers.state import NEVER, NONE, Timeline

REOPENED, FINISHED = -1, -2


@entry
def start_stretch(t: Timeline, ledger: Ledger, horizon_ps: int, keeps_order: bool) -> None:
    _open_plan(t, ledger, horizon_ps, keeps_order)


@entry
def planned_end(t: Timeline, is_last: bool) -> tuple[int, bool]:
    return _close_plan(t, is_last)


@kernel
def _open_plan(t: Timeline, ledger: Ledger, horizon_ps: int, keeps_order: bool) -> None:
    """Resets the predictor to the real state: running tasks, and bytes already fetched."""
    chip = t.chip[0]
    chip.wake_ps, ledger.books[0].running = horizon_ps, chip.rows
    chip.horizon_ps, chip.host_ps, chip.pinned_ps = horizon_ps, chip.now_ps, 0
    chip.first_release = chip.releases = chip.first_spill = chip.spills = chip.transfers = 0
    chip.matrix_free_ps = min(chip.matrix_free_ps, chip.now_ps)
    chip.vector_free_ps = min(chip.vector_free_ps, chip.now_ps)
    chip.matrix_start_ps = chip.spill_free_ps = 0
    _forgive_idle_lanes(ledger.lanes, chip.now_ps)
    for index in range(len(t.lanes)):
        lane = ledger.lanes[index]
        find_task(t, ledger.lanes, index)
        if lane.task == NONE:
            waste(ledger, index, lane.prefetched_ps)
            lane.prefetched_ps = 0
        t.lanes[index] = lane
        chip.pinned_ps += lane.prefetched_ps + lane.holding_ps
    for at in range(chip.rows):
        chip.pinned_ps += t.rows[at].loaded_ps
    chip.free_ps = chip.capacity_ps - chip.pinned_ps
    for at in range(chip.rows):
        row = t.rows[at]
        row.task = t.lanes[row.lane].task
        book(t, row.lane, t.tasks[row.task], row.start_ps, row.end_ps)
        if row.alarm:
            disturb(chip, row.end_ps, not t.tasks[row.task].retry_offset)
    while chip.first_spill < chip.spills and t.spills[chip.first_spill].end_ps <= chip.now_ps:
        chip.first_spill += 1
    if keeps_order and ledger.books[0].kept:
        _replay_kept(t, ledger)


@kernel
def _forgive_idle_lanes(lanes: np.ndarray, now_ps: int) -> None:
    """Time without work earns no credit against the lanes that had some."""
    least_ps = NEVER
    for lane in lanes:
        if lane.task != NONE:
            least_ps = min(least_ps, lane.served_ps)
    if least_ps == NEVER:
        least_ps = 0
        for lane in lanes:
            least_ps = max(least_ps, lane.served_ps)
    for lane in lanes:
        if lane.task == NONE and lane.ready_ps < now_ps:
            lane.served_ps = max(lane.served_ps, least_ps)


@kernel
def _replay_kept(t: Timeline, ledger: Ledger) -> None:
    """Retries first, since they hold their weights; then what was fetched, in its old order."""
    for index in range(len(t.lanes)):
        while t.lanes[index].retry_row != NONE:
            if not _replay(t, index):
                return
    for index in ledger.kept[: ledger.books[0].kept]:
        if not _replay(t, index):
            return


@kernel
def _replay(t: Timeline, index: int) -> bool:
    """Says whether the plan had room."""
    chip = t.chip[0]
    has_room = chip.rows < len(t.rows) and chip.fetched_ps < chip.horizon_ps
    if has_room and is_ready(t, index):
        reissue(t, index, 0)
    return has_room


@kernel
def _close_plan(t: Timeline, is_last: bool) -> tuple[int, bool]:
    """The moment at which the host must plan again, and whether there is any work."""
    chip, has_more = t.chip[0], _has_work(t)
    if chip.rows == len(t.rows) and has_more:
        # Early enough that the engines always have half a window ahead of them.
        half_done_ps = max(t.rows[chip.rows // 2].start_ps, chip.now_ps + 1)
        disturb(chip, max(chip.fetched_ps, half_done_ps), True)
    elif chip.rows and not has_more and is_last:
        disturb(chip, max(chip.matrix_free_ps, chip.vector_free_ps), True)
    return chip.horizon_ps, has_more or chip.rows > 0


@kernel
def _has_work(t: Timeline) -> bool:
    for lane in t.lanes:  # noqa: SIM110 (numba has no generators here)
        if lane.task != NONE:
            return True
    return False


@entry
def end_stretch(t: Timeline, ledger: Ledger, horizon_ps: int, is_last: bool) -> tuple[int, int]:
    """Settles the plan. Returns its end, and how many ended jobs the sources must hear of.

    A retry needs no source, so the next plan is opened at once, and the count is REOPENED.
    """
    chip, books = t.chip[0], ledger.books[0]
    until_ps, has_work = _close_plan(t, is_last)
    if is_last and not has_work:
        return chip.now_ps, FINISHED
    settle(t, ledger, until_ps)
    if until_ps < chip.wake_ps and books.completions < len(t.rows):
        _open_plan(t, ledger, horizon_ps, True)
        return until_ps, REOPENED
    ended, books.completions = books.completions, 0
    return until_ps, ended
