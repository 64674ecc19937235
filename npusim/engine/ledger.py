"""Turns a plan into history, up to a moment."""

from typing import Any, NamedTuple

import numpy as np

from npusim.compiler.plan import Purpose
from npusim.schedulers.kernel import entry, kernel
from npusim.schedulers.predictor import (
    advance,
    end_job,
    job_of,
    pass_time,
    request_of,
)
from npusim.schedulers.state import (
    BUFFER_FULL,
    FETCHING,
    HELD_BACK,
    IDLE_CAUSES,
    LANE,
    MATRIX,
    NO_WORK,
    NONE,
    OTHER_ENGINE,
    SPAN,
    SPILLING,
    VECTOR,
    Timeline,
    integers,
)

DRAM = 2

BOOKS = integers("running", "kept", "completions", "records", "fetch_records", "fetch_ps")
TALLY = integers("start_ps", "retries", "deepest_attempt", "fetched_ps", "wasted_ps", "last_record")
COMPLETION = np.dtype(
    [("start_ps", "i8"), ("end_ps", "i8"), ("retries", "i4"), ("lane", "i2"), ("failed", "?")],
    align=True,
)
TOTAL = np.dtype(
    [(name, np.int64) for name in ("tasks", "matrix_ps", "vector_ps", "spill_ps")]
    + [
        (name, float)
        for name in ("macs", "arithmetic_j", "sram_bytes", "fetch_bytes", "spill_bytes")
    ],
    align=True,
)
RECORD = np.dtype(
    [(name, "i8") for name in ("start_ps", "end_ps", "duration_ps", "spill_ps", "spill_bytes")]
    + [(name, "i8") for name in ("fetch_ps", "fetch_bytes", "released_ps")]
    + [("fetch_offset_ps", "i8")]  # how much its lane had fetched before it
    + [(name, "i4") for name in ("request", "pass_index", "layer")]
    + [("lane", "i2"), ("attempt", "i2"), ("engine", "i1"), ("purpose", "i1"), ("alarm", "?")],
    align=True,
)


class Ledger(NamedTuple):
    books: np.ndarray
    lanes: np.ndarray
    """As of the tasks that have ended."""
    tallies: np.ndarray
    """For each lane's job."""
    accounted_ps: np.ndarray
    """How far each compute engine's time has been put down as busy or idle."""
    idle_ps: np.ndarray
    """By engine and cause."""
    totals: np.ndarray
    """By stream and purpose."""
    kept: np.ndarray
    """The lanes of tasks that haven't started but whose fetches have, in order."""
    completions: np.ndarray
    """Jobs that have ended since the sources last heard."""
    records: np.ndarray
    fetch_records: np.ndarray


def new_ledger(lanes: int, streams: int, window: int, recorded_tasks: int) -> Ledger:
    return Ledger(
        books=np.zeros(1, BOOKS),
        lanes=np.zeros(lanes, LANE),
        tallies=np.zeros(lanes, TALLY),
        accounted_ps=np.zeros(2, np.int64),
        idle_ps=np.zeros((3, len(IDLE_CAUSES)), np.int64),
        totals=np.zeros((streams, len(Purpose)), TOTAL),
        kept=np.empty(window, np.uint32),
        completions=np.empty(2 * window, COMPLETION),
        records=np.empty(recorded_tasks, RECORD),
        fetch_records=np.empty(4 * (recorded_tasks + window) if recorded_tasks else 0, SPAN),
    )


@kernel
def settle(t: Timeline, ledger: Ledger, now_ps: int) -> None:
    """Books what has ended, keeps what is running, and drops the rest of the plan."""
    chip, books = t.chip[0], ledger.books[0]
    _settle_dram(t, ledger, now_ps)
    for index in range(len(t.lanes)):
        ledger.lanes[index].prefetched_ps = t.lanes[index].prefetched_ps
        ledger.lanes[index].landed_ps = t.lanes[index].landed_ps
    books.kept = running = waiting = 0
    for at in range(chip.rows):
        row = t.rows[at]
        task = t.tasks[row.task]
        if ledger.accounted_ps[task.engine] < min(row.start_ps, now_ps):
            _account_wait(ledger, row, task.engine, min(row.start_ps, now_ps))
        if row.end_ps <= now_ps:
            _account_run(t, ledger, row, task, row.end_ps)
            _retire(t, ledger, row, task)
        elif row.start_ps < now_ps:
            ledger.accounted_ps[task.engine] = row.end_ps
            t.rows[running] = row
            running += 1
        elif ledger.lanes[row.lane].prefetched_ps == NONE:  # its request has just failed
            waste(ledger, row.lane, row.loaded_ps)
        else:
            ledger.lanes[row.lane].prefetched_ps += row.loaded_ps
            ledger.kept[waiting] = row.lane
            waiting += 1
            books.kept = waiting if row.loaded_ps else books.kept
    for lane in ledger.lanes:
        lane.prefetched_ps = max(0, lane.prefetched_ps)
    for engine in (MATRIX, VECTOR):
        ledger.idle_ps[engine, NO_WORK] += max(0, now_ps - ledger.accounted_ps[engine])
        ledger.accounted_ps[engine] = max(now_ps, ledger.accounted_ps[engine])
    chip.rows, chip.now_ps = running, now_ps


@entry
def settle_running(t: Timeline, ledger: Ledger, ps_per_byte: float) -> None:
    """At the end of the run, books what running tasks have done, and bytes that no task used."""
    for index in range(len(t.lanes)):
        lane = ledger.lanes[index]
        unused_ps = lane.prefetched_ps + ledger.tallies[index].wasted_ps
        ledger.totals[lane.stream, Purpose.LAYER.value].fetch_bytes += round(
            unused_ps / ps_per_byte
        )
    for row in t.rows[: t.chip[0].rows]:
        _account_run(t, ledger, row, t.tasks[row.task], t.chip[0].now_ps)


@kernel
def waste(ledger: Ledger, index: int, size_ps: int) -> None:
    """Drops bytes that were fetched for tasks that will never run, as of the lane's last task."""
    tally = ledger.tallies[index]
    tally.fetched_ps += size_ps
    tally.wasted_ps += size_ps
    if tally.last_record and ledger.books[0].records < len(ledger.records):
        ledger.records[tally.last_record - 1].released_ps += size_ps


@kernel
def _settle_dram(t: Timeline, ledger: Ledger, now_ps: int) -> None:
    chip, books = t.chip[0], ledger.books[0]
    chip.dram_unasked_ps += pass_time(t, now_ps)
    ledger.idle_ps[DRAM, NO_WORK] = chip.dram_unasked_ps
    ledger.idle_ps[DRAM, HELD_BACK] = chip.dram_held_ps
    ledger.idle_ps[DRAM, BUFFER_FULL] = chip.dram_blocked_ps
    is_recording = books.records < len(ledger.records)
    for at in range(chip.transfers):
        books.fetch_ps += t.transfers[at].end_ps - t.transfers[at].start_ps
        if is_recording and books.fetch_records < len(ledger.fetch_records):
            ledger.fetch_records[books.fetch_records] = t.transfers[at]
            books.fetch_records += 1


@kernel
def _account_wait(ledger: Ledger, row: Any, engine: int, until_ps: int) -> None:
    """Blames an engine's wait for its next task on whatever was first in the way."""
    since_ps = ledger.accounted_ps[engine]
    arrived_ps = max(since_ps, min(row.arrival_ps, until_ps))
    allowed_ps = max(arrived_ps, min(row.gate_ps, until_ps))
    ready_ps = max(allowed_ps, min(row.after_ps, until_ps))
    ledger.idle_ps[engine, NO_WORK] += arrived_ps - since_ps
    ledger.idle_ps[engine, HELD_BACK] += allowed_ps - arrived_ps
    ledger.idle_ps[engine, OTHER_ENGINE] += ready_ps - allowed_ps
    ledger.idle_ps[engine, FETCHING] += until_ps - ready_ps
    ledger.accounted_ps[engine] = until_ps


@kernel
def _account_run(t: Timeline, ledger: Ledger, row: Any, task: Any, until_ps: int) -> None:
    lane, books = ledger.lanes[row.lane], ledger.books[0]
    total, elapsed_ps = ledger.totals[lane.stream, task.purpose], until_ps - row.start_ps
    busy_ps, spill_ps = min(task.duration_ps, elapsed_ps), 0
    done = 1.0 if until_ps == row.end_ps else elapsed_ps / (row.end_ps - row.start_ps)
    total.tasks += 1
    if task.engine == MATRIX:
        total.matrix_ps += busy_ps
    else:
        total.vector_ps += busy_ps
    total.macs += task.macs * done
    total.arithmetic_j += task.arithmetic_j * done
    total.sram_bytes += task.sram_bytes * done
    total.fetch_bytes += task.fetch_bytes
    if task.spill_bytes:
        spill_ps = min(task.spill_ps, elapsed_ps)
        total.spill_ps += spill_ps
        total.spill_bytes += task.spill_bytes * done
        ledger.idle_ps[task.engine, SPILLING] += elapsed_ps - busy_ps
    ledger.accounted_ps[task.engine] = max(until_ps, ledger.accounted_ps[task.engine])
    if books.records < len(ledger.records):
        job, record = job_of(t, ledger.lanes, row.lane), ledger.records[books.records]
        books.records += 1
        ledger.tallies[row.lane].last_record = books.records
        record.lane, record.request = row.lane, request_of(job, lane)
        record.pass_index, record.layer = job.pass_index, task.layer
        record.engine, record.purpose = task.engine, task.purpose
        record.attempt, record.alarm = task.attempt, row.alarm and until_ps == row.end_ps
        record.start_ps, record.end_ps, record.duration_ps = row.start_ps, until_ps, busy_ps
        record.spill_ps, record.spill_bytes = spill_ps, task.spill_bytes
        record.fetch_ps, record.fetch_bytes = task.fetch_ps, task.fetch_bytes
        record.fetch_offset_ps = ledger.tallies[row.lane].fetched_ps
        frees = task.releases and not (row.alarm and task.retry_offset)
        record.released_ps = (lane.holding_ps + task.fetch_ps) * frees


@kernel
def _retire(t: Timeline, ledger: Ledger, row: Any, task: Any) -> None:
    """Moves the lane on by a task that has ended, or to its retry, or past its failed job."""
    lane, tally = ledger.lanes[row.lane], ledger.tallies[row.lane]
    if lane.position == 0 and not task.attempt:
        tally.start_ps, tally.retries = row.start_ps, 0
    # However many of a layer's tiles try again, that is one repeated attempt of the layer.
    if task.opens_layer:
        tally.deepest_attempt = 0
    elif task.attempt > tally.deepest_attempt:
        tally.retries, tally.deepest_attempt = tally.retries + 1, task.attempt
    tally.fetched_ps += task.fetch_ps
    lane.holding_ps += task.fetch_ps
    if row.alarm and task.retry_offset:
        lane.ready_ps, lane.open, lane.task = row.end_ps, True, row.task + task.retry_offset
        lane.retry_row = lane.task - job_of(t, ledger.lanes, row.lane).first_task
        return
    lane.holding_ps *= not task.releases
    if row.alarm:
        waste(ledger, row.lane, lane.prefetched_ps)
        lane.ready_ps, lane.prefetched_ps = row.end_ps, NONE
        end_job(t, ledger.lanes, row.lane)
        lane.open = False
    elif not advance(t, ledger.lanes, row.lane, task, row.end_ps):
        return
    books = ledger.books[0]
    ended = ledger.completions[books.completions]
    ended.start_ps, ended.end_ps, ended.retries = tally.start_ps, row.end_ps, tally.retries
    ended.lane, ended.failed = row.lane, row.alarm
    books.completions += 1
