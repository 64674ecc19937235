"""Names what limits a run, from how busy each engine was and why it idled."""

from typing import Any

from npusim.report.words import number

ENGINE_NAMES = {"matrix": "the matrix engine", "vector": "the vector engine", "dram": "DRAM"}
_SATURATED, _NEARLY_SATURATED = 0.9, 0.75
_POORLY_FILLED = 0.5
_LIMITS = {
    "no work": ("the supply of requests, not the NPU", "has no request to serve"),
    "scheduler": ("the scheduler", "is held back by it"),
    "other engine": ("the order of the layers", "waits for the other engine's result"),
    "fetch": ("DRAM", "waits for weights"),
    "spill": ("activation traffic", "waits for activations to move through DRAM"),
}
# A wait for weights is put down to whatever kept DRAM from fetching them sooner.
_BEHIND_A_FETCH = {
    "buffer full": ("the weight buffer", "DRAM waits for room in the buffer"),
    "scheduler": ("the scheduler", "DRAM isn't allowed to fetch ahead"),
}


def bottleneck(summary: dict[str, Any]) -> str:
    busy = {engine: summary[f"{engine}_busy"] for engine in ENGINE_NAMES}
    full = [engine for engine in ENGINE_NAMES if busy[engine] >= _SATURATED]
    if not full:
        return _unsaturated(summary, busy)
    names = " and ".join(ENGINE_NAMES[engine] for engine in full)
    shares = " and ".join(number(busy[engine], "%") for engine in full)
    verb = "bottlenecks are" if len(full) > 1 else "bottleneck is"
    sentence = f"The {verb} {names}, busy {shares} of the time."
    if "matrix" in full and 0 < summary["mac_utilization"] < _POORLY_FILLED * busy["matrix"]:
        share = number(summary["mac_utilization"], "%")
        sentence += f" The array does only {share} of its peak MACs: these layers don't fill it."
    if "dram" in full and summary["spill_bytes"] > summary["fetch_bytes"]:
        share = number(summary["spill_bytes"] / summary["dram_bytes"], "%")
        sentence += f" Activations make {share} of DRAM's traffic."
    return sentence


def _unsaturated(summary: dict[str, Any], busy: dict[str, float]) -> str:
    engine = "vector" if busy["vector"] > busy["matrix"] else "matrix"
    idle, dram_idle = summary["idle"][engine], summary["idle"]["dram"]
    cause = max(_LIMITS, key=idle.__getitem__)
    limit, waits = _LIMITS[cause]
    evidence = f"{ENGINE_NAMES[engine]} {waits} {number(idle[cause], '%')} of the time"
    if cause == "fetch":
        dram_cause = max(dram_idle, key=dram_idle.__getitem__)
        if dram_cause in _BEHIND_A_FETCH:
            behind, dram_waits = _BEHIND_A_FETCH[dram_cause]
            limit = f"DRAM, and then {behind}" if busy["dram"] >= _NEARLY_SATURATED else behind
            evidence += f", and {dram_waits} {number(dram_idle[dram_cause], '%')} of it"
    busiest = max(busy, key=busy.__getitem__)
    return (
        f"The bottleneck is {limit}: {evidence}. No engine is saturated; the busiest is "
        f"{ENGINE_NAMES[busiest]}, at {number(busy[busiest], '%')}."
    )
