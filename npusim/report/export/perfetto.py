"""Exports the timeline in the Trace Event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from npusim.base.errors import InputError
from npusim.base.storage import atomic_file
from npusim.report.plotting.occupancy import Recorded, buffer_fill, part_spans, recorded_chips
from npusim.results.result import ResultData

_DETAILS = {"request": "%d", "pass": "%d", "purpose": '"%s"', "attempt": "%d", "bytes": "%r"}
_NS_PER_S, _NS_PER_US = 1e9, 1e3


def write_trace(result: ResultData, path: Path, most_tasks: int | None = None) -> None:
    if not result.has("tasks"):
        raise InputError("this run recorded no tasks, so it has no timeline")
    starts_s = result.tasks["start_s"]
    is_cut = most_tasks is not None and len(starts_s) > most_tasks
    end_s = starts_s.nsmallest(most_tasks).max() if is_cut else float("inf")
    chips = enumerate(recorded_chips(result).items(), 1)
    events = chain.from_iterable(_process(pid, *chip, end_s) for pid, chip in chips)
    with atomic_file(path) as draft, draft.open("w", encoding="ascii") as file:
        file.write('{"displayTimeUnit":"ns","traceEvents":[' + next(events))
        file.writelines(f",\n{event}" for event in events)
        file.write("]}\n")


def _process(pid: int, name: str, chip: Recorded, end_s: float) -> Iterator[str]:
    lanes = part_spans(chip)
    return chain(_names(pid, name, lanes), _slices(pid, lanes, end_s), _counters(pid, chip, end_s))


def _names(pid: int, name: str, lanes: dict[str, Any]) -> Iterator[str]:
    named: list[dict[str, Any]] = [{"name": "process_name", "args": {"name": name}}]
    for tid, label in enumerate(lanes, 1):
        named.append({"tid": tid, "name": "thread_name", "args": {"name": label}})
    return (json.dumps({"ph": "M", "pid": pid, **each}) for each in named)


def _slices(pid: int, lanes: dict[str, Any], end_s: float) -> Iterator[str]:
    quoted = cache(json.dumps)
    for tid, spans in enumerate(lanes.values(), 1):
        spans = spans[spans["start_s"] <= end_s].sort_values("start_s", kind="stable")
        # Perfetto counts nanoseconds, and drops a slice that overlaps the one before by one.
        starts_ns, ends_ns = ((spans[key] * _NS_PER_S).round() for key in ("start_s", "end_s"))
        lengths_ns = ends_ns.clip(upper=starts_ns.shift(-1)) - starts_ns
        details = [key for key in _DETAILS if key in spans]
        event = f'{{"ph":"X","pid":{pid},"tid":{tid},"name":%s,"cat":%s,"ts":%r,"dur":%r'
        event += ',"args":{' + ",".join(f'"{key}":{_DETAILS[key]}' for key in details) + "}}"
        columns = [spans["stream"], spans.get("layer", spans["stream"])]
        columns += [_in_us(starts_ns), _in_us(lengths_ns), *(spans[key] for key in details)]
        has_layers = "layer" in spans
        for stream, layer, *values in zip(*(each.tolist() for each in columns), strict=True):
            name = f"{stream}: {layer}" if has_layers else stream
            yield event % (quoted(name), quoted(stream), *values)


def _counters(pid: int, chip: Recorded, end_s: float) -> Iterator[str]:
    for stream, (times_s, held_bytes) in buffer_fill(chip).items():
        shown, name = times_s <= end_s, json.dumps(f"weight buffer: {stream}")
        counter = f'"ph":"C","pid":{pid},"name":{name}'
        times_us = _in_us((times_s[shown] * _NS_PER_S).round())
        for time_us, held in zip(times_us.tolist(), held_bytes[shown].tolist(), strict=True):
            yield f'{{{counter},"ts":{time_us},"args":{{"bytes":{held:.0f}}}}}'


def _in_us(whole_ns: Any) -> np.ndarray:
    """Perfetto multiplies by 1,000 and truncates, which would turn 1.001 µs into 1,000 ns."""
    times_us = np.asarray(whole_ns) / _NS_PER_US
    return np.where(times_us * _NS_PER_US < whole_ns, np.nextafter(times_us, np.inf), times_us)
