"""Exports the timeline in the Trace Event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.errors import InputError
from npusim.report.occupancy import buffer_fill, engine_spans
from npusim.storage import atomic_file

if TYPE_CHECKING:
    from npusim.study.result import Result

_TRACKS = {"matrix": 1, "vector": 2, "fetch": 3, "spill": 4}
_TRACK_NAMES = {"fetch": "DRAM fetch", "spill": "DRAM spill"}
_DETAILS = ("request", "pass", "purpose", "attempt")
_EVENTS_AT_A_TIME = 10_000
_NS_PER_S, _NS_PER_US = 1e9, 1e3


def write_trace(result: "Result", path: Path, most_tasks: int | None = None) -> None:
    if not result.has("tasks"):
        raise InputError("this run recorded no tasks, so it has no timeline")
    starts_s = result.tasks["start_s"]
    is_cut = most_tasks is not None and len(starts_s) > most_tasks
    end_s = starts_s.nsmallest(most_tasks).max() if is_cut else float("inf")
    events = chain(_names(result), _slices(result, end_s), _counters(result, end_s))
    with atomic_file(path) as draft, draft.open("w", encoding="ascii") as file:
        lead = '{"displayTimeUnit":"ns","traceEvents":['
        while batch := list(islice(events, _EVENTS_AT_A_TIME)):
            file.write(lead + json.dumps(batch, separators=(",", ":"))[1:-1])
            lead = ",\n"
        file.write("]}\n")


def _names(result: "Result") -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": result.summary["npu"]}}
    for track, tid in _TRACKS.items():
        name = {"name": _TRACK_NAMES.get(track, track)}
        yield {"ph": "M", "pid": 1, "tid": tid, "name": "thread_name", "args": name}


def _slices(result: "Result", end_s: float) -> Iterator[dict[str, Any]]:
    for track, spans in engine_spans(result).items():
        spans = spans[spans["start_s"] <= end_s].sort_values("start_s", kind="stable")
        # Perfetto counts nanoseconds, and drops a slice that overlaps the one before by one.
        starts_ns, ends_ns = ((spans[key] * _NS_PER_S).round() for key in ("start_s", "end_s"))
        ends_ns = ends_ns.clip(upper=starts_ns.shift(-1))
        details = [key for key in (*_DETAILS, "bytes") if key in spans]
        columns = [spans["stream"], spans.get("layer", spans["stream"]), starts_ns, ends_ns]
        columns += [spans[key] for key in details]
        for stream, layer, start_ns, end_ns, *values in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            yield {
                "ph": "X",
                "pid": 1,
                "tid": _TRACKS[track],
                "name": stream if track == "fetch" else f"{stream}: {layer}",
                "cat": stream,
                "ts": start_ns / _NS_PER_US,
                "dur": (end_ns - start_ns) / _NS_PER_US,
                "args": dict(zip(details, values, strict=True)),
            }


def _counters(result: "Result", end_s: float) -> Iterator[dict[str, Any]]:
    for stream, (times_s, held_bytes) in buffer_fill(result).items():
        shown = times_s <= end_s
        times_us = (times_s[shown] * _NS_PER_S).round() / _NS_PER_US
        for time_us, held in zip(times_us.tolist(), held_bytes[shown].tolist(), strict=True):
            name, level = f"weight buffer: {stream}", {"bytes": round(held)}
            yield {"ph": "C", "pid": 1, "name": name, "ts": time_us, "args": level}
