"""A plan's rows as objects for the SimPy model, and what became of them as a trace.

A plan may hold thousands of tasks and end after a few, at a retry. So compiled code links the rows,
and a row becomes an object only when the model comes to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from struct import Struct
from typing import Any

import numpy as np

from npusim.base.jit import entry, kernel
from npusim.compiler.program import COMPUTE, FETCH, OPS, SPILL
from npusim.engine.queues import Queues
from npusim.engine.resources import behind_ps, time_for_ps
from npusim.engine.state import AFTER_ALL, AFTER_MATRIX_START, NEVER, NONE, Timeline, table
from npusim.hardware.npu import MOST_PARTS
from npusim.hardware.parts import MATRIX


@dataclass(slots=True)
class TaskRun:
    """One planned task. A time is NEVER until it has come, and a link to a row may be NONE."""

    row: int
    slot: int
    task: int
    ending: int
    releases: int
    follows: int
    held_ps: int
    must_fetch: int
    loaded_bytes: int
    owed_ps: int
    usable_ps: int
    after: int
    """Its slot's task before it."""
    last_fetch: int
    """The last row, up to its own, at which its partition's fetching has to wait or to work."""
    next_fetch: int
    """If it is such a row, the next one."""
    next_task: int
    """On its engine."""
    fetched_ps: int
    start_ps: int
    end_ps: int
    took_ps: list[int]
    left_ps: list[int]
    ends_ps: list[int]
    part: tuple[int, ...]
    size_bytes: tuple[int, ...]
    before: tuple[int, ...]
    """For each part, the row that uses it last before this one, in its partition."""


_NUMBERS = TaskRun.__slots__[: TaskRun.__slots__.index("took_ps")]
_FOR_OPS: dict[str, Any] = dict.fromkeys(
    ("took_ps", "left_ps", "ends_ps", "part", "size_bytes"), OPS
)
_RUN = table(*_NUMBERS, **_FOR_OPS, before=MOST_PARTS)
_UNPACKING = Struct(f"{_RUN.itemsize // 8}q")
_TOOK, _LEFT, _ENDS, _PART, _SIZE, _BEFORE = (len(_NUMBERS) + OPS * at for at in range(6))
_TRACED, _TRACED_AT = Struct(f"{3 + 3 * OPS}q"), 8 * _NUMBERS.index("fetched_ps")

_HEAD = table(
    *("rows", "middle_row", "first_fetch", "running_bytes"),
    *("last_fetch", "held_ps"),  # these and the last two are for linking
    first_task=MOST_PARTS,
    last_task=MOST_PARTS,
    last_user=MOST_PARTS,
)
"""Where each partition's lists of rows begin."""


class Runs(dict[int, TaskRun]):
    """By row. Of the kernel's times, it reads only what is left of the first rows, which run."""

    def __init__(self, queues: Queues, running: int) -> None:
        self._timeline = timeline = queues.timeline
        self._table = np.empty(timeline.plan["rows"].item(), _RUN)
        self._bytes = self._table.view(np.uint8).data
        self.heads = np.zeros(len(timeline.partitions), _HEAD)
        by_slot = np.empty((2, len(queues.slots)), np.int64)
        _read(timeline, queues.slots, running, self._table, self.heads, by_slot)

    def __missing__(self, row: int) -> TaskRun:
        words = _UNPACKING.unpack_from(self._bytes, row * _UNPACKING.size)
        times = [*words[_TOOK:_LEFT]], [*words[_LEFT:_ENDS]], [*words[_ENDS:_PART]]
        fixed = words[_PART:_SIZE], words[_SIZE:_BEFORE], words[_BEFORE:]
        fields: Any = words[:_TOOK] + times + fixed
        run = self[row] = TaskRun(*fields)
        return run

    def linked(self, row: int, link: str) -> Iterator[TaskRun]:
        while row != NONE:
            yield (run := self[row])
            row = getattr(run, link)

    def gate_ps(self, run: TaskRun) -> int:
        """When what its scheduler made its fetch wait for has come."""
        if run.follows == AFTER_ALL:
            return max([run.held_ps, *(self[row].end_ps for row in run.before if row != NONE)])
        if run.follows == AFTER_MATRIX_START and run.before[MATRIX] != NONE:
            return max(run.held_ps, self[run.before[MATRIX]].start_ps)
        return run.held_ps

    def is_fetched(self, run: TaskRun) -> bool:
        return run.last_fetch == NONE or self[run.last_fetch].fetched_ps < NEVER

    def may_start(self, run: TaskRun) -> bool:
        """Its slot's last task has ended, and so have the ops before its own on their parts."""
        if run.after != NONE and self[run.after].end_ps == NEVER:
            return False
        for op in range(SPILL, OPS):
            row = run.before[run.part[op]]
            if run.left_ps[op] and row != NONE and self[row].ends_ps[op] == NEVER:
                return False
        return True

    def write_trace(self, pieces: dict[int, list]) -> None:
        """Puts what happened in place of the kernel's forecast. Each common part has `pieces`."""
        timeline = self._timeline
        for row, x in self.items():
            times = x.fetched_ps, x.start_ps, x.end_ps, *x.took_ps, *x.left_ps, *x.ends_ps
            _TRACED.pack_into(self._bytes, row * _UNPACKING.size + _TRACED_AT, *times)
        self.clear()  # or they would wait for the garbage collector, with the model's processes
        _write(timeline, self._table)
        for part, own in pieces.items():
            for side, track in enumerate(timeline.tracks[part]):
                spans = [piece for piece in own if (piece[3] != FETCH) == side]
                track["stop"] = stop = int(track["base"]) + len(spans)
                if spans:
                    timeline.spans[stop - len(spans) : stop] = spans


@entry
def _read(t: Timeline, slots: Any, running: int, runs: Any, heads: Any, by_slot: Any) -> None:
    last_rows, left_bytes, now_ps = by_slot[0], by_slot[1], t.plan[0].now_ps
    for index, slot in enumerate(slots):
        last_rows[index], left_bytes[index] = NONE, slot.prefetched_bytes
    for head in heads:
        head.first_fetch, head.last_fetch, head.held_ps = NONE, NONE, now_ps
        for part in range(MOST_PARTS):
            head.first_task[part] = head.last_task[part] = head.last_user[part] = NONE
    for at, run in enumerate(runs):
        row = t.rows[at]
        task, slot = t.tasks[row.task], slots[row.slot]
        head = heads[slot.partition]
        run.row, run.slot, run.task, run.ending = at, row.slot, row.task, row.ending
        run.releases, run.follows = task.releases, row.follows * (at >= running)
        run.held_ps = max(row.held_ps, row.arrival_ps, now_ps)
        run.start_ps = row.start_ps if at < running else NEVER
        run.fetched_ps = run.end_ps = NEVER
        for op in range(OPS):
            run.part[op], run.size_bytes[op] = task.part[op], task.size_bytes[op]
            run.took_ps[op] = row.took_ps[op] if at < running else task.duration_ps[op]
            run.left_ps[op] = row.left_ps[op] if at < running else task.duration_ps[op]
            run.ends_ps[op] = NEVER if run.left_ps[op] else row.ends_ps[op]
        run.must_fetch = run.loaded_bytes = run.owed_ps = run.usable_ps = 0
        if at < running:
            run.loaded_bytes = task.size_bytes[FETCH]
            head.running_bytes += run.loaded_bytes
        elif task.size_bytes[FETCH]:
            _take_prefetched(t, run, slot, left_bytes)
        run.after, last_rows[row.slot] = last_rows[row.slot], at
        _link(runs, run, head)
        if head.rows == t.plan[0].window // 2:
            head.middle_row = at
        head.rows += 1


@kernel
def _take_prefetched(t: Timeline, run: Any, slot: Any, left_bytes: np.ndarray) -> None:
    """A slot's tasks take the bytes that earlier plans fetched for it, in order."""
    size_bytes, had_bytes = run.size_bytes[FETCH], left_bytes[run.slot]
    run.loaded_bytes = min(size_bytes, had_bytes)
    run.owed_ps = slot.owed_ps * (0 < had_bytes <= size_bytes)
    run.must_fetch = had_bytes < size_bytes or run.owed_ps > 0
    landed_ps = slot.landed_ps - behind_ps(had_bytes, size_bytes, run.took_ps[FETCH])
    run.usable_ps = landed_ps + t.parts[run.part[FETCH]].latency_ps
    left_bytes[run.slot] -= run.loaded_bytes


@kernel
def _link(runs: np.ndarray, run: Any, head: Any) -> None:
    run.next_fetch = run.next_task = NONE
    if run.must_fetch or run.follows or run.held_ps > head.held_ps:
        if head.last_fetch == NONE:
            head.first_fetch = run.row
        else:
            runs[head.last_fetch].next_fetch = run.row
        head.last_fetch, head.held_ps = run.row, max(head.held_ps, run.held_ps)
    run.last_fetch, engine = head.last_fetch, run.part[COMPUTE]
    if head.last_task[engine] == NONE:
        head.first_task[engine] = run.row
    else:
        runs[head.last_task[engine]].next_task = run.row
    for part in range(MOST_PARTS):
        run.before[part] = head.last_user[part]
    head.last_task[engine] = head.last_user[engine] = run.row
    for op in range(SPILL, OPS):
        if run.left_ps[op]:
            head.last_user[run.part[op]] = run.row


@entry
def _write(t: Timeline, runs: Any) -> None:
    for at, run in enumerate(runs):
        row = t.rows[at]
        row.loaded_bytes, row.start_ps, row.end_ps = run.loaded_bytes, run.start_ps, run.end_ps
        is_first = run.last_fetch == NONE
        row.fetched_ps = t.plan[0].now_ps if is_first else runs[run.last_fetch].fetched_ps
        row.after_ps = 0 if run.after == NONE else runs[run.after].end_ps
        row.gate_ps = run.held_ps
        for part in range(MOST_PARTS if run.follows else 0):
            if run.before[part] != NONE and run.follows == AFTER_ALL:
                row.gate_ps = max(row.gate_ps, runs[run.before[part]].end_ps)
            elif run.before[part] != NONE and part == MATRIX:
                row.gate_ps = max(row.gate_ps, runs[run.before[part]].start_ps)
        for op in range(OPS):
            row.took_ps[op], row.left_ps[op] = run.took_ps[op], run.left_ps[op]
            row.ends_ps[op] = run.ends_ps[op]
        row.left_ps[FETCH] = took_ps = run.took_ps[FETCH]
        if run.loaded_bytes:
            done_ps = time_for_ps(run.loaded_bytes, run.size_bytes[FETCH], took_ps)
            row.left_ps[FETCH] -= max(0, done_ps - run.owed_ps)
