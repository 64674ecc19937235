"""The tables of one run. Times are in seconds from its start."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from npusim.compiler.plan import Purpose
from npusim.results.run import OUTCOMES, Run
from npusim.results.serving import is_late, queue_over_time
from npusim.results.summary import ENGINES, purposes
from npusim.units import PS_PER_S


def requests_table(run: Run) -> pd.DataFrame:
    """One row for each request that completed or failed."""
    frames = []
    for index, stream in enumerate(run.streams):
        served = stream.served
        columns = {
            "stream": _stream_names(run, np.full(len(served.request), index, np.int16)),
            "request": served.request,
            "arrival_s": served.arrival_ps / PS_PER_S,
            "start_s": served.start_ps / PS_PER_S,
            "end_s": served.end_ps / PS_PER_S,
            "latency_s": (served.end_ps - served.arrival_ps) / PS_PER_S,
            "standalone_s": served.standalone_ps / PS_PER_S,
            "retries": served.retries,
            "outcome": _named(stream.outcomes, OUTCOMES),
        }
        if stream.workload.model.generates:
            columns["time_to_first_token_s"] = (
                served.first_token_ps - served.arrival_ps
            ) / PS_PER_S
            columns["new_tokens"] = served.passes
        columns |= served.columns
        if served.terms.has_deadline:
            columns["late"] = is_late(served)
        frames.append(pd.DataFrame(columns, copy=False))
    table = pd.concat(frames, ignore_index=True)
    if "late" in table:  # a stream without a deadline is never late
        table["late"] = table["late"].eq(True)
    return table


def queues_table(run: Run) -> pd.DataFrame:
    """For each stream with arrivals, its queue and its traffic over equal spans of the run."""
    frames = [
        pd.DataFrame({"stream": stream.name, **queue_over_time(stream.served, run.makespan_ps)})
        for stream in run.streams
        if stream.served.is_open_loop
    ]
    return pd.concat(frames, ignore_index=True)


def tasks_table(run: Run) -> pd.DataFrame:
    """One row for each of the first tasks. One that the run's end cut short ends there.

    A task holds its engine from start to end. Its compute and its spill both begin at its start.
    """
    records = run.ledger.records[: run.ledger.books[0]["records"]]
    streams = run.ledger.lanes["stream"][records["lane"]]
    fetch_start_ps, fetch_end_ps = _fetch_spans_ps(run, records)
    return pd.DataFrame(
        {
            "stream": _stream_names(run, streams),
            "request": records["request"],
            "pass": records["pass_index"],
            "layer": _layer_names(run, streams, records["layer"]),
            "engine": _named(records["engine"], ENGINES[:2]),
            "purpose": _named(records["purpose"], [purpose.name.lower() for purpose in Purpose]),
            "start_s": records["start_ps"] / PS_PER_S,
            "end_s": records["end_ps"] / PS_PER_S,
            "compute_s": records["duration_ps"] / PS_PER_S,
            "fetch_bytes": records["fetch_bytes"],
            "fetch_start_s": fetch_start_ps / PS_PER_S,
            "fetch_end_s": fetch_end_ps / PS_PER_S,
            "spill_bytes": records["spill_bytes"],
            "spill_s": records["spill_ps"] / PS_PER_S,
            "released_bytes": records["released_ps"] / run.npu.dram.ps_per_byte,
            "attempt": records["attempt"],
            "alarm": records["alarm"].astype(bool),
        }
    )


def fetches_table(run: Run) -> pd.DataFrame:
    """One row for each unbroken piece of the recorded tasks' fetches into the weight buffer."""
    pieces = run.ledger.fetch_records[: run.ledger.books[0]["fetch_records"]]
    goes_on = (pieces["start_ps"][1:] == pieces["end_ps"][:-1]) & (np.diff(pieces["lane"]) == 0)
    firsts = pieces[np.concatenate([[True], ~goes_on])[: len(pieces)]]
    ends_ps = pieces["end_ps"][np.concatenate([~goes_on, [True]])[: len(pieces)]]
    return pd.DataFrame(
        {
            "stream": _stream_names(run, run.ledger.lanes["stream"][firsts["lane"]]),
            "start_s": firsts["start_ps"] / PS_PER_S,
            "end_s": ends_ps / PS_PER_S,
            "bytes": (ends_ps - firsts["start_ps"]) / run.npu.dram.ps_per_byte,
        }
    )


def buffers_table(run: Run) -> pd.DataFrame:
    """How the compiler divided the on-chip memory."""
    rows = []
    for stream in run.streams:
        workload, budget = stream.workload, stream.workload.budget
        need = workload.lowering.need(workload.model.passes(stream.batch)[:1])
        rows.append(
            {
                "stream": stream.name,
                "weight_buffer_bytes": budget.weight_buffer_bytes,
                "streaming_bytes": budget.streaming_bytes,
                "tile_bytes": budget.tile_bytes,
                "weight_bytes": need.weight_bytes,
                "kept_bytes": round(budget.kept * need.weight_bytes),
                "peak_activation_bytes": need.activation_bytes,
                "activation_share_bytes": budget.activation_bytes,
            }
        )
    return pd.DataFrame(rows)


def purposes_table(run: Run) -> pd.DataFrame:
    return pd.DataFrame(purposes(run))


def _named(codes: np.ndarray, names: Sequence[str]) -> Any:
    return pd.Categorical.from_codes(codes, list(names))


def _stream_names(run: Run, streams: np.ndarray) -> Any:
    return _named(streams, [stream.name for stream in run.streams])


def _layer_names(run: Run, streams: np.ndarray, labels: np.ndarray) -> Any:
    each_stream = [list(stream.workload.labels) for stream in run.streams]
    firsts = np.cumsum([0, *map(len, each_stream)])
    codes, names = pd.factorize(pd.Series([name for names in each_stream for name in names]))
    return _named(codes[firsts[streams] + labels], names)


def _fetch_spans_ps(run: Run, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A lane's tasks take its fetched bytes in order, so their offsets say which pieces."""
    pieces = run.ledger.fetch_records[: run.ledger.books[0]["fetch_records"]]
    start_ps, end_ps = np.full((2, len(records)), np.nan)
    for lane in np.unique(pieces["lane"]):
        own = pieces[pieces["lane"] == lane]
        fetched_ps = np.cumsum(own["end_ps"] - own["start_ps"])
        last_ps = records["fetch_offset_ps"] + records["fetch_ps"]
        is_known = (
            (records["lane"] == lane) & (records["fetch_ps"] > 0) & (last_ps <= fetched_ps[-1])
        )
        for times_ps, offsets_ps, side in (
            (start_ps, records["fetch_offset_ps"][is_known], "right"),
            (end_ps, last_ps[is_known], "left"),
        ):
            piece = fetched_ps.searchsorted(offsets_ps, side)  # type: ignore[call-overload]
            times_ps[is_known] = own["end_ps"][piece] - (fetched_ps[piece] - offsets_ps)
    return start_ps, end_ps
