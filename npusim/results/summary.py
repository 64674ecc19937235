"""The figures of one run. A figure that the run can't give is None, and `notes` says why."""

from typing import Any

import numpy as np

from npusim.compiler.lowering import is_decoding
from npusim.compiler.odds import expected_hits
from npusim.compiler.plan import Purpose
from npusim.networks.model import Lengths
from npusim.progress import with_progress
from npusim.results.run import OUTCOMES, Run, StreamRun
from npusim.results.serving import deadline_figures, fairness, overloads, queue_figures
from npusim.schedulers.bound import upper_bound
from npusim.schedulers.state import IDLE_CAUSES
from npusim.units import PS_PER_S

ENGINES = ("matrix", "vector", "dram")
_FEW_REQUESTS = 10
_LEAST_PS_PER_TASK = 100


def summarise(run: Run) -> dict[str, Any]:
    totals, span_ps = run.ledger.totals, max(1, run.makespan_ps)
    total = {name: totals[name].sum().item() for name in totals.dtype.names or ()}
    causes = overloads(run)
    streams = [_stream(run, index, cause is not None) for index, cause in enumerate(causes)]
    slowdowns = [stream["slowdown"] for stream in streams]
    energy = {**_energy_j(run, total), "leakage_j": run.npu.leakage_w * span_ps / PS_PER_S}
    dram_ps = int(run.ledger.books[0]["fetch_ps"]) + total["spill_ps"]
    return {
        "npu": run.npu.name,
        "scheduler": run.scheduler,
        "makespan_s": run.makespan_ps / PS_PER_S,
        "tasks": total["tasks"],
        "stp": sum(stream["stp"] for stream in streams),
        "stp_bound": upper_bound([stream.served.load for stream in run.streams]),
        "antt": None if None in slowdowns else sum(slowdowns) / len(slowdowns),
        "fairness": fairness(run, streams),
        "overloaded": any(causes),
        "matrix_busy": total["matrix_ps"] / span_ps,
        "vector_busy": total["vector_ps"] / span_ps,
        "dram_busy": dram_ps / span_ps,
        "mac_utilization": _peak_mac_ps(run) / span_ps,
        "energy_j": sum(energy.values()),
        "power_w": sum(energy.values()) * PS_PER_S / span_ps,
        "area_mm2": run.npu.area.total_mm2(run.npu),
        "dram_bytes": round(total["fetch_bytes"] + total["spill_bytes"]),
        "fetch_bytes": round(total["fetch_bytes"]),
        "spill_bytes": round(total["spill_bytes"]),
        "energy": energy,
        "idle": {
            engine: dict(zip(IDLE_CAUSES, (idle_ps / span_ps).tolist(), strict=True))
            for engine, idle_ps in zip(ENGINES, run.ledger.idle_ps, strict=True)
        },
        "streams": streams,
        "notes": [*_load_notes(run, streams, causes), *_notes(run, streams)],
    }


def purposes(run: Run) -> list[dict[str, Any]]:
    """Each stream's time and energy by purpose. Activation traffic is put down to `spill`."""
    rows, byte_s = [], run.npu.dram.ps_per_byte / PS_PER_S
    for stream, totals in zip(run.streams, run.ledger.totals, strict=True):
        spill_bytes = totals["spill_bytes"].sum().item()
        for purpose in Purpose:
            total = dict(zip(totals.dtype.names, totals[purpose].tolist(), strict=True))
            total["spill_bytes"] = spill_bytes if purpose == Purpose.SPILL else 0
            if total["tasks"] or total["spill_bytes"]:
                rows.append(
                    {
                        "stream": stream.name,
                        "purpose": purpose.name.lower(),
                        "tasks": total["tasks"],
                        "matrix_s": total["matrix_ps"] / PS_PER_S,
                        "vector_s": total["vector_ps"] / PS_PER_S,
                        "dram_s": (total["fetch_bytes"] + total["spill_bytes"]) * byte_s,
                        **_energy_j(run, total),
                    }
                )
    return rows


def _energy_j(run: Run, total: dict[str, float]) -> dict[str, float]:
    return {
        "arithmetic_j": total["arithmetic_j"],
        "sram_j": total["sram_bytes"] * run.npu.energy.sram_byte,
        "dram_j": (total["fetch_bytes"] + total["spill_bytes"]) * run.npu.energy.dram_byte,
    }


def _peak_mac_ps(run: Run) -> float:
    """How long the run's MACs would take at the peak rate for each stream's formats."""
    array, cycles = run.npu.array, 0.0
    for stream, macs in zip(
        run.streams, run.ledger.totals["macs"].sum(axis=1).tolist(), strict=True
    ):
        formats = stream.workload.npu.formats
        held = {formats.weights, formats.activations, formats.kv_or_default}
        cycles += (
            macs / array.pes / max(array.macs_per_cycle(formats.activations, each) for each in held)
        )
    return cycles * PS_PER_S / run.npu.clock


def _stream(run: Run, index: int, is_overloaded: bool) -> dict[str, Any]:
    stream, span_s = run.streams[index], max(1, run.makespan_ps) / PS_PER_S
    served, totals = stream.served, run.ledger.totals[index]
    good: Any = ~served.failed if served.failed.any() else slice(None)
    standalone_ps = served.standalone_ps[good]
    completed, earned_s = len(standalone_ps), standalone_ps.sum(dtype=float) / PS_PER_S
    latencies = _latencies(stream, good)
    total = {name: totals[name].sum().item() for name in totals.dtype.names}
    summary: dict[str, Any] = {
        "name": stream.name,
        "batch": stream.batch,
        "issued": len(served.failed) + served.dropped + served.in_flight,
        "completed": completed,
        "failed": len(served.failed) - completed,
        "dropped": served.dropped,
        "in_flight": served.in_flight,
        "retries": int(served.retries.sum()),
        "throughput_per_s": completed / span_s,
        "stp": float(earned_s / span_s),
        "standalone_s": served.load.standalone_ps / PS_PER_S,
        **latencies,
        "dynamic_energy_j": sum(_energy_j(run, total).values()),
    }
    if stream.workload.model.generates:
        summary["tokens_per_s"] = int(served.passes[good].sum()) * stream.batch / span_s
    if served.is_open_loop:
        summary |= {"overloaded": False, **queue_figures(served, run.makespan_ps)}
    if is_overloaded:  # these would grow with the run's length, or leave out the dropped
        survivors = {key: summary[key] for key in (*latencies, "wait_mean_s") if key in summary}
        summary |= {**dict.fromkeys(survivors), "overloaded": True, "survivors": survivors}
    if served.terms.has_deadline:
        summary |= deadline_figures(served, run.makespan_ps)
    if run.npu.faults:
        counts = np.bincount(stream.outcomes, minlength=len(OUTCOMES)).tolist()
        summary["estimated_outcomes"] = dict(zip(OUTCOMES, counts, strict=True))
        summary["expected_hits_per_request"] = _expected_hits(stream)
    return summary | served.summary


def _latencies(stream: StreamRun, good: Any) -> dict[str, float | None]:
    """Of the completed requests that arrived after the warm-up."""
    served = stream.served
    if served.terms.warm_up_ps:
        good = ~served.failed & (served.arrival_ps >= served.terms.warm_up_ps)
    latency_s = (served.end_ps[good] - served.arrival_ps[good]) / PS_PER_S
    alone_s = served.standalone_ps[good].sum(dtype=float) / PS_PER_S
    return {
        "slowdown": float(latency_s.sum() / alone_s) if len(latency_s) else None,
        **spread("latency", latency_s),
        **(_tokens(stream, good) if stream.workload.model.generates else {}),
    }


def spread(name: str, times_s: np.ndarray) -> dict[str, float | None]:
    """Percentiles are values that occurred: the least that so large a share doesn't exceed."""
    keys = [f"{name}_{figure}_s" for figure in ("mean", "p50", "p90", "p99", "max")]
    if not len(times_s):
        return dict.fromkeys(keys)
    ranks = [-(-len(times_s) * percent // 100) - 1 for percent in (50, 90, 99, 100)]
    figures = [float(times_s.mean()), *np.partition(times_s, ranks)[ranks].tolist()]
    return dict(zip(keys, figures, strict=True))


def _tokens(stream: StreamRun, good: Any) -> dict[str, float | None]:
    served = stream.served
    first_ps, tokens = served.first_token_ps[good], served.passes[good]
    first_token = spread("time_to_first_token", (first_ps - served.arrival_ps[good]) / PS_PER_S)
    later_tokens = int((tokens - 1).sum())
    decoding_s = float((served.end_ps[good] - first_ps).sum(dtype=float)) / PS_PER_S
    return {
        "time_to_first_token_s": first_token["time_to_first_token_mean_s"],
        "time_to_first_token_p99_s": first_token["time_to_first_token_p99_s"],
        "time_per_token_s": decoding_s / later_tokens if later_tokens else None,
    }


def _expected_hits(stream: StreamRun) -> float:
    """Corrupted writes in one run of each layer on its PEs, for a request of mean lengths."""
    lowering, hits = stream.workload.lowering, 0.0
    served, lengths = stream.served, None
    if len(served.columns.get("seq", ())):  # replayed requests have lengths of their own
        lengths = Lengths(int(served.columns["seq"].mean()), int(served.passes.mean()))
    for group in with_progress("Counting hits", lowering.model.passes(stream.batch, lengths)):
        network = lowering.model.network(group)
        for layer, count in zip(network.layers, network.counts, strict=True):
            if placement := lowering.plan(layer, is_decoding([group])).placement:
                hits += count * expected_hits(layer, placement, lowering.target)
    return hits


def _load_notes(run: Run, streams: list[dict[str, Any]], causes: list[str | None]) -> list[str]:
    notes = []
    for stream, summary, cause in zip(run.streams, streams, causes, strict=True):
        if cause:
            notes.append(
                f"{stream.name} is overloaded: {cause}. It has no steady latency, so the figures "
                "of the requests that completed stand apart, under `survivors`."
            )
        elif summary["completed"] and summary["slowdown"] is None:
            notes.append(f"{stream.name} completed nothing after its warm-up: run for longer.")
        elif not summary["issued"]:
            notes.append(f"No request of {stream.name} arrived: run for longer.")
        elif summary["in_flight"] > max(_FEW_REQUESTS, summary["completed"] / 4):
            notes.append(
                f"{stream.name} left {summary['in_flight']:,} requests unfinished, and its "
                "latencies leave them out: run for longer."
            )
    return notes


def _notes(run: Run, streams: list[dict[str, Any]]) -> list[str]:
    notes = []
    for stream, summary, totals in zip(run.streams, streams, run.ledger.totals, strict=True):
        ended = summary["completed"] + summary["failed"]
        if summary["in_flight"] and ended < _FEW_REQUESTS:
            notes.append(
                f"{stream.name} ended too few requests ({ended}), and an unfinished one earns "
                "nothing: run for longer."
            )
        if totals["matrix_ps"].any() and not totals["macs"].any():
            notes.append(
                f"{stream.name} is profiled and has no shapes, so MAC utilization, arithmetic "
                "energy and faults leave it out."
            )
    if run.ledger.totals["tasks"].sum() * _LEAST_PS_PER_TASK > max(1, run.makespan_ps):
        notes.append(
            f"Tasks last under {_LEAST_PS_PER_TASK} ps on average, and times are whole "
            "picoseconds, so rounding may shift the figures by more than 1%."
        )
    if run.npu.faults:
        notes.append(
            "Idle PEs, buffers, the adding up of chains and the vector engine are fault-free. "
            "Outcomes in time are estimated from shapes; only `accuracy` runs a real network."
        )
    return notes
