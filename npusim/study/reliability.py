"""A run's figures on its memories: errors met, upkeep, exposure and safety."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from npusim.accuracy.upset_harm import HARM
from npusim.compiler.odds import die_of
from npusim.compiler.plan import Purpose
from npusim.compiler.protection import is_chosen
from npusim.hardware.npu import Npu
from npusim.protections.self_test import broken_pes, known_die
from npusim.protections.upkeep import Upkeep
from npusim.results.exposure import Place
from npusim.results.frames import frame
from npusim.results.run import Run
from npusim.results.safety import FIT_SECONDS, SafetyAnalysis, Tenancy, safety_summary
from npusim.results.summary import purposes
from npusim.study.schema import Study
from npusim.study.steady_load import Steady, steady_load
from npusim.study.tenants import Tenant
from npusim.study.watching import held_bytes
from npusim.units import PS_PER_S

Tables = dict[str, Callable[[], Any]]
_SLACK = 1.1


def add_reliability(
    summary: dict[str, Any], study: Study, run: Run, tenants: Sequence[Tenant]
) -> Tables:
    """Adds to the summary, and gives the tables."""
    npu = run.npu
    if run.upkeep:
        by_purpose = purposes(run)
        summary["upkeep"] = [_upkeep(each, run, by_purpose, tenants) for each in run.upkeep]
        summary["notes"] += [
            f"The {each['name']} fell behind its period: the scheduler gave it too little time."
            for each in summary["upkeep"]
            if each["achieved_period_s"] > _SLACK * each["period_s"]
        ]
    if not run.meter:
        return {}
    for figures, found in zip(summary["streams"], run.meter.streams, strict=True):
        if npu.has_ecc and npu.faults:
            figures |= {"corrections": found.corrections, "refetches": found.refetches}
    return _safety(summary, study, run, tenants) if npu.fit or npu.has_fit_beyond_array else {}


def figures_added_later(npu: Npu, streams: int) -> Iterator[str]:
    """How the names begin of the figures that `add_reliability` gives."""
    if npu.fit or npu.has_fit_beyond_array:
        yield from ("safety.", "exposed_bits.")
    if npu.self_test or npu.buffer.scrub or npu.dram.scrub:
        yield "upkeep."
    for at in range(streams) if npu.has_ecc and npu.faults else ():
        yield from (f"streams.{at}.corrections", f"streams.{at}.refetches")


def _upkeep(
    upkeep: Upkeep, run: Run, by_purpose: Sequence[dict[str, Any]], tenants: Sequence[Tenant]
) -> dict[str, Any]:
    own = [row for row in by_purpose if row["stream"] == upkeep.name]
    span_s, due = max(1, run.makespan_ps) / PS_PER_S, upkeep.rhythm.due(run.makespan_ps)
    # The last job may still be under way.
    lag = max(1, (due - 1) / max(1, upkeep.spacing.jobs))
    figures = {
        "name": upkeep.name,
        "period_s": upkeep.period_ps / PS_PER_S,
        "achieved_period_s": lag * upkeep.period_ps / PS_PER_S,
        "duty_share": upkeep.duty,
        "jobs": upkeep.spacing.jobs,
        **{f"{x.name}_busy": sum(row[f"{x.name}_s"] for row in own) / span_s for x in run.parts},
        "energy_j": sum(each for row in own for key, each in row.items() if key.endswith("_j")),
    }
    if upkeep.purpose != Purpose.SELF_TEST:
        return figures
    target = next(
        x.target for x in tenants if x.target.npu.own_units == upkeep.workload.npu.own_units
    )
    counts = {"broken_pes": broken_pes(die_of(target)), "found_pes": broken_pes(known_die(target))}
    return figures | counts | _times_to_detect(upkeep)


def _times_to_detect(upkeep: Upkeep) -> dict[str, float | None]:
    """A PE that breaks at any moment is found at the end of the first test to start after it."""
    if upkeep.spacing.jobs < 2:
        return dict.fromkeys(("time_to_detect_mean_s", "time_to_detect_max_s"))
    return {
        "time_to_detect_mean_s": upkeep.spacing.mean_wait_ps / PS_PER_S,
        "time_to_detect_max_s": upkeep.spacing.longest_wait_ps / PS_PER_S,
    }


def _safety(summary: dict[str, Any], study: Study, run: Run, tenants: Sequence[Tenant]) -> Tables:
    assert run.meter
    npu, steady, tenancies, exposures = run.npu, steady_load(study, tenants, run), [], []
    for at, (figures, found) in enumerate(zip(summary["streams"], run.meter.streams, strict=True)):
        harm = figures.get("accuracy", {}).get(HARM, ())
        if harm:
            figures["accuracy"] = {key: x for key, x in figures["accuracy"].items() if key != HARM}
        mean, stream = _mean_exposure(steady, at), steady.run.streams[at]
        batched = stream.served.summary.get("batch_size_mean") or 1
        pace = steady.loads[at].requests_per_s, stream.batch, batched
        tenancies.append(Tenancy(figures["name"], mean, harm, *pace))
        exposures += [
            {
                "stream": figures["name"],
                "layer": place.layer,
                "tensor": place.holds,
                "memory": place.part,
                "lasting": place.lasts,
                "bit_seconds": found.seconds.get(place, 0.0),
                "mean_bits": bits,
                "fit": (npu.memories[place.part].fit or np.nan) * bits / 1e6,
            }
            for place, bits in mean.items()
            if place.part in npu.memories
        ]
    bits: dict[str, dict[str, float]] = {site: {} for site in npu.memories}
    summary["exposed_bits"] = bits
    for row in exposures:
        held = bits[row["memory"]]
        held[row["tensor"]] = held.get(row["tensor"], 0) + float(row["mean_bits"])
    scrub_s = {
        site: max(x["achieved_period_s"] for x in own)
        for site in npu.memories
        if (
            own := [
                x
                for x in summary.get("upkeep", ())
                if x["name"].lower().startswith(f"{site} scrub")
            ]
        )
    }
    analysis = SafetyAnalysis(npu, tenancies, _unbounded_bytes(run, tenants), scrub_s)
    rows, is_measured = analysis.rows(), all(each.harm for each in tenancies if each.mean)
    unknown = _unknown_of_streams(tenants, tenancies, steady) | analysis.unknown(rows)
    summary["safety"] = safety = safety_summary(rows, unknown, is_measured)
    if npu.faults:
        accuracies = [figures.get("accuracy", {}) for figures in summary["streams"]]
        per_s = [_standing_wrong_per_s(steady, *each) for each in enumerate(accuracies)]
        standing, *ends = (FIT_SECONDS * np.sum(per_s, axis=0)).tolist()
        safety |= {"standing_wrong_answers": standing, "standing_wrong_answers_interval": ends}
        safety["wrong_answers"] += standing
    return {"safety": lambda: frame(rows)} | (
        {"exposure": lambda: frame(exposures)} if exposures else {}
    )


def _mean_exposure(steady: Steady, stream: int) -> dict[Place, float]:
    """Nothing reads the weights of a stream that sends no request."""
    assert steady.run.meter
    load, run_s = steady.loads[stream], max(1, steady.run.makespan_ps) / PS_PER_S
    seconds = steady.run.meter.streams[stream].seconds if load.sends else {}
    return {x: each / (run_s if x.is_resting else load.span_s) for x, each in seconds.items()}


def _unknown_of_streams(
    tenants: Sequence[Tenant], tenancies: Sequence[Tenancy], steady: Steady
) -> dict[str, str]:
    found = {}
    for tenant, tenancy, load in zip(tenants, tenancies, steady.loads, strict=True):
        if load.sends and not load.requests_per_s:
            found["load"] = f"No request of {tenant.name} ends, so its exposure isn't known."
        chosen = (
            tenancy.harm and load.sends and tenant.stream.accuracy and tenant.stream.accuracy.layers
        )
        if chosen and not all(is_chosen(x, chosen) for x in tenant.layers if x.on_array):
            found["layers"] = f"The trials of {tenant.name} strike only some of its layers."
    return found


def _standing_wrong_per_s(steady: Steady, at: int, accuracy: dict[str, Any]) -> np.ndarray:
    """With the ends of its interval. Without trials, every corrupted request counts as wrong."""
    stream, requests_per_s = steady.run.streams[at], steady.loads[at].requests_per_s
    corrupted, samples_per_s = stream.corrupted_share, stream.batch * requests_per_s
    if "sdc_standing" not in accuracy:
        return np.array([1, 0, 1]) * corrupted * samples_per_s
    name, per_s = "sdc_standing", samples_per_s
    if corrupted < 0.5 and not accuracy[name]:  # too rare to meet: each hit ends as a trial's did
        name, per_s = "sdc_unprotected", corrupted * requests_per_s
    return np.array([accuracy[name], *accuracy[f"{name}_interval"]]) * per_s


def _unbounded_bytes(run: Run, tenants: Sequence[Tenant]) -> dict[str, float]:
    """A memory of unlimited size is taken to be just large enough."""
    npu, sizes = run.npu, held_bytes(tenants)
    found = {x: size for x, size in sizes.items() if not getattr(npu, x).capacity}
    if not (npu.buffer.shared or npu.buffer.activations):
        needs = (each.stream.need(each.lowering) for each in tenants)
        found["buffer"] = sum(each.activation_bytes * each.concurrency for each in needs)
    return found
