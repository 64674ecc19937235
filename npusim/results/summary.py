"""The figures of one run. A figure that the run can't give is None, and `notes` says why."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npusim.compiler.lowering import is_decoding
from npusim.compiler.odds import expected_hits
from npusim.compiler.placement import operand_formats
from npusim.compiler.plan import Purpose
from npusim.engine.idle import BUSY, NO_WORK, cause_names
from npusim.hardware.partitions import listed
from npusim.hardware.parts import MATRIX, carrier
from npusim.networks.model import Lengths
from npusim.progress import with_progress
from npusim.results.latencies import latency_figures
from npusim.results.run import OUTCOMES, Run, StreamRun
from npusim.results.serving import deadline_figures, fairness, overloads, queue_figures
from npusim.results.system import layout_figures, system_figures, system_notes
from npusim.schedulers.bound import upper_bound
from npusim.serving.served import promises
from npusim.units import PS_PER_S

_CAUSES = ("no work", "scheduler", "other engine", "fetch", "spill", "buffer full")
_FEW_REQUESTS = 10
_LEAST_PS_PER_TASK = 100


def summarise(run: Run) -> dict[str, Any]:
    total, span_ps = _added_up(run.ledger.totals), max(1, run.makespan_ps)
    causes = overloads(run)
    streams = [_stream(run, index, cause is not None) for index, cause in enumerate(causes)]
    slowdowns = [stream["slowdown"] for stream in streams]
    leakage_j = run.npus * run.npu.leakage_w * span_ps / PS_PER_S
    energy = {**_energy_j(run, total), "leakage_j": leakage_j}
    time_shares = _time_shares(run, np.array(run.history.shares))
    _add_energy_per_token(streams, sum(energy.values()) * PS_PER_S / span_ps)
    moved = _memory_bytes(run, total)
    moved |= {"fetch": sum(total["fetch_bytes"]), "spill": _spill_bytes(run, run.ledger.totals)}
    return {
        "npu": run.npu.name,
        "npus": run.npus,
        "silicon": run.npu.silicon,
        "scheduler": run.scheduler.kind,
        "makespan_s": run.makespan_ps / PS_PER_S,
        "tasks": total["tasks"],
        "stp": sum(stream["stp"] for stream in streams),
        "stp_bound": upper_bound(run.loads, run.partitions, run.parts),
        "antt": None if None in slowdowns else sum(slowdowns) / len(slowdowns),
        "fairness": fairness(run, streams),
        "overloaded": any(causes),
        **time_shares,
        "mac_utilization": sum(_peak_mac_ps(run)) / span_ps,
        "energy_j": sum(energy.values()),
        "power_w": sum(energy.values()) * PS_PER_S / span_ps,
        "area_mm2": run.npus * run.npu.area.total_mm2(run.npu),
        **{f"{name}_bytes": round(run.npus * size) for name, size in moved.items()},
        "energy": energy,
        **({"system": system_figures(run)} if run.npus > 1 else {}),
        **({"partitions": _partitions(run)} if len(run.history.shares) > 1 else {}),
        "streams": streams,
        "notes": [*_load_notes(run, streams, causes), *_notes(run, streams), *system_notes(run)],
    }


def _add_energy_per_token(streams: list[dict[str, Any]], power_w: float) -> None:
    """Streams share the idle power as they do the dynamic energy."""
    dynamic_j = sum(each["dynamic_energy_j"] for each in streams)
    for each in (each for each in streams if "tokens_per_s" in each):
        own_w = power_w * (each["dynamic_energy_j"] / dynamic_j if dynamic_j else 1 / len(streams))
        each["energy_per_token_j"] = own_w / each["tokens_per_s"] if each["tokens_per_s"] else None


def _added_up(totals: np.ndarray, only: Purpose | None = None) -> dict[str, Any]:
    """Over streams and purposes. Some fields are lists, with an entry for each part."""
    rows, link_j = (totals if only is None else totals[..., only]).reshape(-1), 0.0
    total = {name: rows[name].sum(axis=0).tolist() for name in rows.dtype.names or ()}
    if only in (None, Purpose.COLLECTIVE):  # whose work is the link's
        link_j = float(totals["arithmetic_j"][..., Purpose.COLLECTIVE].sum())
    return total | {"arithmetic_j": total["arithmetic_j"] - link_j, "link_j": link_j}


def _time_shares(run: Run, shares: np.ndarray) -> dict[str, Any]:
    """Each part's busy share of the run, and its idle share by cause. Partitions count by size."""
    spent, names = run.ledger.spent_ps / max(1, run.makespan_ps), cause_names(run.parts)
    unused, busy, idle = max(0.0, 1 - shares.sum()), {}, {}
    for at, part in enumerate(run.parts):
        by_cause = (shares / shares.sum() if part.is_common else shares) @ spent[:, at]
        by_cause[NO_WORK] += 0 if part.is_common else unused
        busy[f"{part.name}_busy"] = float(by_cause[BUSY])
        if part.name != "dram" or run.npu.has_dram:
            causes = idle[part.name] = dict.fromkeys(_CAUSES, 0.0)
            for cause, name in names.items():
                causes[name] = causes.get(name, 0.0) + float(by_cause[cause])
    loading_ps = shares[run.partitions] @ run.ledger.totals["loading_ps"][: len(run.streams)].sum(
        axis=1
    )
    return busy | {"array_loading": float(loading_ps) / max(1, run.makespan_ps), "idle": idle}


def _partitions(run: Run) -> list[dict[str, Any]]:
    """Each as if it were the chip."""
    shares, mac_ps, partitions = run.history.shares, _peak_mac_ps(run), []
    for at, share in enumerate(shares):
        own = [stream for stream, partition in enumerate(run.partitions) if partition == at]
        partitions.append(
            {
                "units": listed(run.streams[own[0]].workload.npu.own_units or ()),
                "tenants": ", ".join(run.streams[stream].name for stream in own),
                "mac_utilization": sum(mac_ps[each] for each in own)
                / share
                / max(1, run.makespan_ps),
                **_time_shares(run, np.arange(len(shares)) == at),
            }
        )
    return partitions


def _memory_bytes(run: Run, total: dict[str, Any]) -> dict[str, float]:
    """What passed through each off-chip memory."""
    moved = zip(run.parts, total["fetch_bytes"], total["moved_bytes"], strict=False)
    return {part.name: fetched + spilled for part, fetched, spilled in moved if part.fetch_cause}


def _spill_bytes(run: Run, totals: np.ndarray) -> float:
    """A refetch moves as a spill does, and is none."""
    moved = totals["moved_bytes"][..., carrier(run.parts, "activations")]
    return float(moved.sum() - moved[..., Purpose.REFETCH].sum())


def purposes(run: Run) -> list[dict[str, Any]]:
    """Each stream's time and energy by purpose. Activation traffic is put down to `spill`."""
    rows, spills = [], carrier(run.parts, "activations")
    for index, (stream, totals) in enumerate(zip(run.all_streams, run.ledger.totals, strict=True)):
        spill_bytes, pace = _spill_bytes(run, totals), run.history.pace(index)
        for purpose in Purpose:
            total = _added_up(totals, purpose)
            if purpose != Purpose.REFETCH:
                total["moved_bytes"][spills] = spill_bytes * (purpose == Purpose.SPILL)
            if total["tasks"] or total["moved_bytes"][spills]:
                rows.append(
                    {
                        "stream": stream.name,
                        "purpose": purpose.label,
                        "tasks": total["tasks"],
                        **_busy_s(run, total, pace),
                        **_energy_j(run, total),
                    }
                )
    return rows


def _busy_s(run: Run, total: dict[str, Any], pace: Sequence[float]) -> dict[str, float]:
    sizes, busy_s = _memory_bytes(run, total), {}
    for part, busy_ps, factor in zip(run.parts, total["busy_ps"], pace, strict=False):
        if part.name in sizes:
            busy_ps = sizes[part.name] * part.ps_per_byte * factor
        busy_s[f"{part.name}_s"] = busy_ps / PS_PER_S
    return busy_s


def _energy_j(run: Run, total: dict[str, Any]) -> dict[str, float]:
    """Of all the chips."""
    each_j = {
        "arithmetic_j": total["arithmetic_j"] * run.npu.supply_ratio("logic") ** 2,
        "sram_j": total["sram_bytes"] * run.npu.sram_byte_j,
        **{
            f"{name}_j": size_bytes * getattr(run.npu, f"{name}_byte_j")
            for name, size_bytes in _memory_bytes(run, total).items()
        },
        **({"link_j": total["link_j"]} if run.parts[-1].name == "link" else {}),
    }
    return {name: run.npus * joules for name, joules in each_j.items()}


def _peak_mac_ps(run: Run) -> list[float]:
    """How long each stream's MACs would take the whole chip, at the peak rate for its formats."""
    array, times_ps = run.npu.array, []
    for stream, macs in zip(
        run.streams, run.ledger.totals["macs"].sum(axis=1).tolist(), strict=False
    ):
        formats = stream.workload.npu.formats
        held = {formats.weights, formats.activations, formats.kv_or_default}
        pairs, model = {(formats.activations, each) for each in held}, stream.workload.model
        if model.formats:  # some of a checkpoint's layers may be narrower than the stream
            layers = model.network(model.passes(stream.batch)[0]).layers
            pairs |= {operand_formats(each, formats) for each in layers if each.formats}
        rate = array.pes * max(array.macs_per_cycle(*each) for each in pairs)
        times_ps.append(macs / rate * PS_PER_S / run.npu.clock)
    return times_ps


def _stream(run: Run, index: int, is_overloaded: bool) -> dict[str, Any]:
    stream, span_s = run.streams[index], max(1, run.makespan_ps) / PS_PER_S
    served, totals = stream.served, run.ledger.totals[index]
    good: Any = ~served.failed if served.failed.any() else slice(None)
    standalone_ps = served.standalone_ps[good]
    completed, earned_s = len(standalone_ps), standalone_ps.sum(dtype=float) / PS_PER_S
    generates = stream.workload.model.generates
    latencies = latency_figures(served, generates, run.makespan_ps, only_completed=is_overloaded)
    summary: dict[str, Any] = {
        "name": stream.name,
        "batch": stream.batch,
        **layout_figures(stream),
        "issued": len(served.failed) + served.dropped + served.in_flight,
        "completed": completed,
        "failed": len(served.failed) - completed,
        "dropped": served.dropped,
        "in_flight": served.in_flight,
        "retries": int(served.retries.sum()),
        "throughput_per_s": completed / span_s,
        "samples_per_s": completed * stream.batch / span_s,
        "stp": float(earned_s / span_s),
        "standalone_s": served.load.standalone_ps / PS_PER_S,
        **latencies,
        "dynamic_energy_j": sum(_energy_j(run, _added_up(totals)).values()),
    }
    if generates:
        tokens = int(served.passes[good].sum() + served.in_flight_given.sum())
        summary["tokens_per_s"] = tokens * stream.batch / span_s
        summary["tokens_per_s_per_chip"] = summary["tokens_per_s"] / run.npus
    if served.is_open_loop:
        summary |= {"overloaded": False, **queue_figures(served, run.makespan_ps)}
    if is_overloaded:  # these would grow with the run's length, or leave out the dropped
        summary |= {**dict.fromkeys(latencies), "overloaded": True, "survivors": latencies}
    if served.terms.has_deadline:
        summary |= deadline_figures(served, run.makespan_ps)
    if run.npu.faults:
        counts = np.bincount(stream.outcomes, minlength=len(OUTCOMES)).tolist()
        summary["estimated_outcomes"] = dict(zip(OUTCOMES, counts, strict=True))
        summary["expected_hits_per_request"] = _expected_hits(stream)
    return summary | served.summary


def _expected_hits(stream: StreamRun) -> float:
    """Corrupted writes and wrong bits in one run of each layer, for a request of mean lengths."""
    served, lengths, spread, hits = stream.served, None, stream.spread, 0.0
    if len(served.columns.get("seq", ())):  # replayed requests have lengths of their own
        lengths = Lengths(int(served.columns["seq"].mean()), int(served.passes.mean()))
    passes = stream.workload.model.passes(stream.batch, lengths)
    later = spread.dies if spread else [(stream.workload.lowering, 1)]
    first = spread.prompts.dies if spread and spread.prompts else later
    for group in with_progress("Counting hits", passes):
        if memory_work := stream.workload.memory_work:
            hits += memory_work.of(stream.workload.program(group)).hits
        for lowering, chips in later if group.context else first:
            network = lowering.model.network(group)
            for layer, count in zip(network.layers, network.counts, strict=True):
                if placement := lowering.plan(layer, is_decoding([group])).placement:
                    runs = chips * count * layer.mean_share
                    hits += runs * expected_hits(layer, placement, lowering.target)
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
                f"{stream.name} left {summary['in_flight']:,} requests unfinished, so its "
                "latencies may be too low: run for longer."
            )
    return notes


def _notes(run: Run, streams: list[dict[str, Any]]) -> list[str]:
    notes, asked = [], promises([stream.served.terms for stream in run.streams])
    ignored = [each for each in asked if each in run.scheduler.ignores]
    if ignored and len(run.streams) > len(run.history.shares):
        notes.append(
            f"The scheduler, {run.scheduler.kind}, ignores the streams' {' and '.join(ignored)}; "
            "lookahead and edf honour them."
        )
    for stream, summary, totals in zip(run.streams, streams, run.ledger.totals, strict=False):
        ended = summary["completed"] + summary["failed"]
        if summary["in_flight"] and ended < _FEW_REQUESTS:
            notes.append(
                f"{stream.name} ended too few requests ({ended}), and an unfinished one earns "
                "nothing: run for longer."
            )
        if totals["busy_ps"][:, MATRIX].any() and not totals["macs"].any():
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
            "Only the sites that `npu.faults` names have faults. "
            "Outcomes in time are estimated from shapes; only `accuracy` runs a real network."
        )
    return notes
