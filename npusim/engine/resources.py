"""The kernel's common parts and pools: when an op gets its time, and a fetch its room."""

from typing import Any

import numpy as np

from npusim.base.jit import kernel
from npusim.compiler.program import FETCH
from npusim.engine.state import NEVER, Timeline

_ONE: Any = np.uint32(1)  # keeps an index unsigned
ONLY_ASKING = -2
"""In place of a row: the op claims nothing."""


@kernel
def time_for_ps(some_bytes: int, size_bytes: int, duration_ps: int) -> int:
    """How far into a fetch so many of its bytes are in."""
    if some_bytes >= size_bytes:
        return duration_ps
    return min(duration_ps - 1, int(some_bytes * (float(duration_ps) / float(size_bytes))))


@kernel
def bytes_after(some_ps: int, size_bytes: int, duration_ps: int) -> int:
    """The room that a fetch has taken so far into it. A byte counts from when it is begun."""
    if some_ps >= duration_ps:
        return size_bytes
    begun = int(np.ceil(float(some_ps) * float(size_bytes) / float(duration_ps)))
    return begun - (begun > 0 and time_for_ps(begun - 1, size_bytes, duration_ps) >= some_ps)


@kernel
def behind_ps(prefetched_bytes: int, size_bytes: int, duration_ps: int) -> int:
    """A task's bytes landed at least this long before its slot's last, which came after them."""
    if not 0 < size_bytes < prefetched_bytes:
        return 0
    return int((prefetched_bytes - size_bytes) * (float(duration_ps) / float(size_bytes)))


@kernel
def first_after(spans: np.ndarray, first: Any, stop: Any, at_ps: int) -> Any:
    """The first of these spans that ends later. It gallops, since that is seldom far off."""
    if first == stop or spans[stop - _ONE].end_ps <= at_ps:
        return stop
    while spans[first].end_ps <= at_ps:
        step = _ONE
        while first + step + step < stop and spans[first + step + step].end_ps <= at_ps:
            step += step
        first += step
    return first


@kernel
def occupy(t: Timeline, part: Any, at_ps: int, need_ps: int, row: int, op: int) -> int:
    """When an op ends that takes what the ops planned before it have left of a common part."""
    return _take(t, part, at_ps, need_ps, row, op, _is_unclaimed(t, part, at_ps))


@kernel
def _is_unclaimed(t: Timeline, part: Any, since_ps: int) -> bool:
    return max(t.tracks[part, 0].end_ps, t.tracks[part, 1].end_ps) <= since_ps


@kernel
def _take(
    t: Timeline, part: Any, at_ps: int, need_ps: int, row: int, op: int, is_free: bool
) -> int:
    while need_ps:
        until_ps = resume_ps = NEVER
        for side in range(0 if is_free else 2):
            track = t.tracks[part, side]
            at = first_after(t.spans, track.first, track.stop, at_ps)
            if at < track.stop and t.spans[at].start_ps < until_ps:
                until_ps, resume_ps = t.spans[at].start_ps, t.spans[at].end_ps
        if until_ps <= at_ps:
            at_ps = resume_ps
            continue
        piece_ps = min(need_ps, until_ps - at_ps)
        if row != ONLY_ASKING:
            _claim(t, t.tracks[part, int(op != FETCH)], at_ps, at_ps + piece_ps, row, op)
        at_ps, need_ps = at_ps + piece_ps, need_ps - piece_ps
    return at_ps


@kernel
def _claim(t: Timeline, track: Any, start_ps: int, end_ps: int, row: int, op: int) -> None:
    place = track.stop
    while place > track.first and t.spans[place - _ONE].start_ps > start_ps:
        t.spans[place] = t.spans[place - _ONE]
        place -= _ONE
    span = t.spans[place]
    span.start_ps, span.end_ps, span.row, span.op = start_ps, end_ps, row, op
    track.stop, track.end_ps = track.stop + _ONE, max(track.end_ps, end_ps)


@kernel
def fetch(t: Timeline, slot: Any, task: Any, loaded_bytes: int, done_ps: int, row: int) -> int:
    """When the task's bytes are in. It fills what is free, and goes on as room is released."""
    pool, size_bytes = t.partitions[slot.partition], task.size_bytes[FETCH]
    part, duration_ps, at_ps = task.part[FETCH], task.duration_ps[FETCH], pool.fetched_ps
    release, room_bytes = pool.first_release, pool.free_bytes - slot.withheld_bytes
    has_the_part = _is_unclaimed(t, part, at_ps)
    need_ps = 0  # of the unbroken piece that begins at `at_ps`
    while loaded_bytes + max(0, room_bytes) < size_bytes and release < pool.stop_release:
        allowed_ps = time_for_ps(loaded_bytes + max(0, room_bytes), size_bytes, duration_ps)
        need_ps, done_ps = need_ps + max(0, allowed_ps - done_ps), max(done_ps, allowed_ps)
        if t.releases[release].at_ps > at_ps + need_ps:
            at_ps = _take(t, part, at_ps, need_ps, row, FETCH, has_the_part)
            at_ps, need_ps = max(at_ps, t.releases[release].at_ps), 0
        room_bytes += t.releases[release].size_bytes
        release += _ONE
    return _take(t, part, at_ps, need_ps + duration_ps - done_ps, row, FETCH, has_the_part)


@kernel
def pass_time(t: Timeline, pool: Any, until_ps: int) -> None:
    """Moves a partition's fetching on to then."""
    pool.fetched_ps = until_ps
    while pool.first_release < pool.stop_release:
        if t.releases[pool.first_release].at_ps > until_ps:
            break
        pool.free_bytes += t.releases[pool.first_release].size_bytes
        pool.first_release += _ONE


@kernel
def pass_spans(t: Timeline, part: Any, until_ps: int) -> None:
    """No op that is still to be planned will want the part before then."""
    for side in range(2):
        track = t.tracks[part, side]
        is_past = track.end_ps <= until_ps
        track.first = (
            track.stop if is_past else first_after(t.spans, track.first, track.stop, until_ps)
        )


@kernel
def plan_release(t: Timeline, pool: Any, at_ps: int, size_bytes: int) -> None:
    place = pool.stop_release
    while place > pool.first_release and t.releases[place - _ONE].at_ps > at_ps:
        t.releases[place] = t.releases[place - _ONE]
        place -= _ONE
    t.releases[place].at_ps, t.releases[place].size_bytes = at_ps, size_bytes
    pool.stop_release += _ONE
    pool.pinned_bytes -= size_bytes
