"""Finds the highest load at which every stream still meets its deadlines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from npusim import registry
from npusim.engine.alone import alone_ps
from npusim.engine.arrivals import Offline, Poisson, Process, Trace
from npusim.engine.lengths import request_lengths, standalone_times_ps
from npusim.engine.service import MAX_LANES
from npusim.errors import InputError, under_key
from npusim.progress import progress
from npusim.results.summary import summarise
from npusim.schedulers.base import Scheduler
from npusim.schedulers.state import NEVER
from npusim.spec import Positive, Spec, as_list, validate
from npusim.study.frames import frame
from npusim.study.loading import StudySource, open_study
from npusim.study.schema import Study
from npusim.study.simulation import simulate
from npusim.study.tenants import Tenant, prepare_tenants
from npusim.units import PS_PER_S

if TYPE_CHECKING:
    from pandas import DataFrame

    from npusim.report.style import Figure

FORMAT_VERSION = 1
DEFAULT_SLOWDOWN = 5
_FIRST_LOAD, _LEAST_LOAD, _MOST_LOAD = 0.5, 2**-8, 2**16
# Of the highest load, so that a curve has points away from its knee too.
_CURVE = (0.1, 0.3, 0.5, 0.7, 0.85, 1.15, 1.4)
_REQUESTS, _GENERATIONS, _MOST_IN_ALL = 10_000, 200, 200_000
_FEW_MISSES = 50
# A trial that leaves more of its requests unfinished is run again, so many times longer.
_MOST_UNFINISHED, _LONGER = 0.1, (1, 3, 9, 27, 81)
_FIGURES = (
    *(
        "issued",
        "in_flight",
        "throughput_per_s",
        "latency_mean_s",
        "latency_p50_s",
        "latency_p99_s",
    ),
    *("time_to_first_token_p99_s", "time_per_token_s", "tokens_per_s", "batch_size_mean"),
    *("deadline_s", "deadline_miss_rate", "goodput_per_s", "overloaded"),
)


class Target(Spec):
    percentile: Annotated[Positive, Field(ge=50, le=100)] = 99
    slowdown: Annotated[Positive, Field(ge=1, le=1e6)] | None = None
    tolerance: Annotated[Positive, Field(ge=1e-6, le=0.5)] = 0.01
    schedulers: Annotated[tuple[Any, ...], BeforeValidator(lambda given: as_list(given) or ())] = ()

    def is_missed(self, stream: Mapping[str, Any]) -> bool:
        missed = stream.get("deadline_miss_rate") or 0
        return bool(stream.get("overloaded")) or missed > 1 - self.percentile / 100 + 1e-12


def _is_settled(stream: Mapping[str, Any]) -> bool:
    """Whether a trial outlasted the stream's latency many times over, and so can be believed."""
    if stream["rate_per_s"] is None:
        return stream.get("deadline_miss_rate", 0) is not None
    return stream["in_flight"] <= _MOST_UNFINISHED * stream["issued"]


@dataclass
class Traffic:
    """A study's arrivals, to be sped up or slowed down together.

    Load is the sum over streams of requests a second times standalone time, so 1 is what the NPU
    does one request at a time.
    """

    study: Study
    tenants: Sequence[Tenant]
    rates_per_s: list[float]
    """As the study gives them; 0 for a closed loop."""
    load: float

    def run(self, scheduler: Scheduler, load: float, longer: int) -> list[dict[str, Any]]:
        """Each stream's figures. Every load sees the same random numbers."""
        factor = load / self.load
        tenants = [with_service(each, arrivals=_scaled(each, factor)) for each in self.tenants]
        length = {"duration": longer * self._duration_s(tenants, factor), "requests": None}
        study = self.study.model_copy(
            update={"scheduler": scheduler, "recorded_tasks": 0, **length}
        )
        if all(isinstance(each.stream.arrivals, Trace) for each in tenants):
            study = study.model_copy(update={"duration": None, "requests": self.study.requests})
        streams = summarise(simulate(study, tenants))["streams"]
        return [
            {
                "stream": figures["name"],
                "rate_per_s": rate_per_s * factor or None,
                **{key: figures[key] for key in _FIGURES if key in figures},
            }
            for figures, rate_per_s in zip(streams, self.rates_per_s, strict=True)
        ]

    def _duration_s(self, tenants: Sequence[Tenant], factor: float) -> float:
        """Until the slowest stream has had its requests, while the others go on arriving."""
        ends_s, most_s = [], _MOST_IN_ALL / (sum(self.rates_per_s) * factor)
        for tenant in tenants:
            arrivals, requests = tenant.stream.arrivals, self.study.requests
            if isinstance(arrivals, Trace):
                ends_s.append(_replayed_ps(arrivals, requests)[-1] / PS_PER_S)
            elif isinstance(arrivals, Process):
                usual = _GENERATIONS if tenant.model.generates else _REQUESTS
                usual_s = min(usual / arrivals.rate, most_s)
                span_s = requests / arrivals.rate if requests else usual_s
                ends_s.append(max(arrivals.start, tenant.stream.warm_up) + span_s)
        return max(ends_s)


@dataclass
class Search:
    """One scheduler's loads, as they are tried."""

    traffic: Traffic
    scheduler: Scheduler
    target: Target
    tried: dict[float, list[dict[str, Any]]] = field(default_factory=dict)

    def passes(self, load: float) -> bool:
        if load not in self.tried:
            for longer in _LONGER:
                streams = self.tried[load] = self.traffic.run(self.scheduler, load, longer)
                if any(map(self.target.is_missed, streams)) or all(map(_is_settled, streams)):
                    break
        streams = self.tried[load]
        return all(_is_settled(each) and not self.target.is_missed(each) for each in streams)

    def highest(self, report: Callable[[float], None]) -> float:
        """A load that passes, within the tolerance of one that doesn't; 0 if none passes."""
        low, high, load = 0.0, float("inf"), _FIRST_LOAD
        while high > low * (1 + self.target.tolerance) and load >= _LEAST_LOAD:
            if load > _MOST_LOAD:
                raise InputError("no load is too much for so few requests and such deadlines")
            low, high = (load, high) if self.passes(load) else (low, load)
            load = high / 2 if not low else 2 * low if high == float("inf") else sqrt(low * high)
            report(1 - 0.75 ** len(self.tried))
        return low


@dataclass
class Capacity:
    """What `npusim.capacity` returns."""

    summary: dict[str, Any]
    """For each scheduler, its highest load and each stream's figures there."""
    _searches: Mapping[str, Search]

    @cached_property
    def points(self) -> "DataFrame":
        """Latency against load: a row for each scheduler, load and stream."""
        rows = []
        for name, search in self._searches.items():
            for share in _CURVE:
                search.passes(share * (self.summary["schedulers"][name]["load"] or _FIRST_LOAD))
            for load, streams in sorted(search.tried.items()):
                point = {"scheduler": name, "load": load, "passes": search.passes(load)}
                rows += [point | stream for stream in streams]
        return frame(rows)

    def plot(self) -> "Figure":
        """Each stream's 99th percentile and goodput against load."""
        from npusim.report.capacity import plot_load_curves

        return plot_load_curves(self.summary, self.points)

    def save(self, folder: str | Path, force: bool = False) -> Path:
        """Writes capacity.json, capacity.csv and capacity.html. `force` replaces older ones."""
        from npusim.report.capacity import capacity_page
        from npusim.results.csv_files import csv_text
        from npusim.results.folder import to_json
        from npusim.storage import write_text

        json_path, csv_path, page_path = files_in(Path(folder), force)
        write_text(csv_path, csv_text(self.points))
        write_text(page_path, capacity_page(self.summary, self.points))
        write_text(json_path, to_json(self.summary))
        return page_path

    def __repr__(self) -> str:
        from npusim.report.capacity import capacity_text

        return capacity_text(self.summary)


def files_in(folder: Path, force: bool) -> list[Path]:
    paths = [folder / f"capacity.{suffix}" for suffix in ("json", "csv", "html")]
    if folder.is_file():
        raise InputError("this is a file, and results go into a folder", folder)
    for path in paths:
        if path.exists() and not force:
            raise InputError("this file exists; name another folder, or pass --force", path)
    return paths


def capacity(
    study: StudySource,
    settings: Mapping[str, Any] | None = None,
    *,
    schedulers: Sequence[Any] = (),
    percentile: float = 99,
    slowdown: float | None = None,
    tolerance: float = 0.01,
) -> Capacity:
    """Scales all of a study's arrivals together, up to the highest load that meets its deadlines.

    If no stream has `arrivals`, all get Poisson ones, with shares of the load by their weights.
    The study's `requests` is how many the slowest stream sends in each trial.

    Args:
        study: Anything that `npusim.run` takes.
        settings: Values to lay over it, by dotted key.
        schedulers: Those to compare; by default, the study's.
        percentile: The share of each stream's requests, in percent, that must meet the deadline.
        slowdown: Gives streams that have no deadline this multiple of their standalone time.
            By default 5, and only if no stream has a deadline.
        tolerance: How near to the highest load the answer must be, as a share of it.
    """
    options = {"percentile": percentile, "slowdown": slowdown, "tolerance": tolerance}
    target = validate(Target, {**options, "schedulers": schedulers})
    with under_key("schedulers"):
        policies = [registry.build("schedulers", each) for each in target.schedulers]
    document = open_study(study, settings)
    with document.blamed():
        checked = validate(Study, document.data)
        return find_capacity(checked, prepare_tenants(checked), target, policies)


def find_capacity(
    study: Study, tenants: Sequence[Tenant], target: Target, schedulers: Sequence[Scheduler] = ()
) -> Capacity:
    traffic, notes = _traffic(study, tenants, target.slowdown)
    searches: dict[str, Search] = {}
    for at, scheduler in enumerate(schedulers or [study.scheduler]):
        name = scheduler.kind if scheduler.kind not in searches else f"{scheduler.kind} #{at + 1}"
        searches[name] = Search(traffic, scheduler, target)
    found = {}
    for name, search in searches.items():
        with progress(f"Loading {name}", 1) as report:
            load = search.highest(report)
        streams = search.tried[load or min(search.tried)]
        rate_per_s = sum(traffic.rates_per_s) * load / traffic.load
        found[name] = {"load": load, "rate_per_s": rate_per_s, "streams": streams if load else []}
        if not load:
            late = ", ".join(each["stream"] for each in streams if target.is_missed(each))
            notes.append(f"Under {name}, {late} can't meet the target even at a load of 0.004.")
    notes += _rough_notes(found, target)
    summary = {"npu": study.npu.name, "percentile": target.percentile, "schedulers": found}
    return Capacity({"format_version": FORMAT_VERSION, **summary, "notes": notes}, searches)


def _rough_notes(found: Mapping[str, Any], target: Target) -> list[str]:
    streams = [stream for each in found.values() for stream in each["streams"]]
    counts = [(each["issued"], each["stream"]) for each in streams if "deadline_miss_rate" in each]
    fewest, name = min(counts, default=(0, ""))
    if not 0 < fewest * (1 - target.percentile / 100) < _FEW_MISSES:
        return []
    return [
        f"{name} sent only {fewest:,} requests a trial, so a few decide its percentile and "
        "the answer is rough: raise `requests`."
    ]


def _traffic(
    study: Study, tenants: Sequence[Tenant], slowdown: float | None
) -> tuple[Traffic, list[str]]:
    """Fills in the arrivals and deadlines that the study leaves out, and says so."""
    notes, alone_s = [], [_standalone_s(each) for each in tenants]
    if not any(each.stream.arrivals for each in tenants):
        notes.append("No stream has `arrivals`, so each got Poisson ones, and load by its weight.")
        rates = [
            each.stream.weight / seconds for each, seconds in zip(tenants, alone_s, strict=True)
        ]
        tenants = list(map(_opened, tenants, rates))
    if slowdown is None and not any(each.stream.terms.has_deadline for each in tenants):
        slowdown = DEFAULT_SLOWDOWN
        notes.append(f"No stream has a `deadline`, so each got {slowdown}× its standalone time.")
    if slowdown:
        tenants = [
            each
            if each.stream.terms.has_deadline or not each.stream.arrivals
            else with_service(each, deadline=slowdown * seconds)
            for each, seconds in zip(tenants, alone_s, strict=True)
        ]
    rates = []
    for tenant in tenants:
        with under_key("streams", tenant.index, "arrivals"):
            rates.append(_rate_per_s(tenant, study.requests))
    return Traffic(study, tenants, rates, float(np.dot(rates, alone_s))), notes


def _opened(tenant: Tenant, rate_per_s: float) -> Tenant:
    """A closed loop's clients give way to Poisson arrivals."""
    lanes = 1 if tenant.stream.batching else min(tenant.stream.concurrency, MAX_LANES)
    arrivals = validate(Poisson, {"rate": f"{rate_per_s!r}/s"})
    return with_service(tenant, arrivals=arrivals, concurrency=lanes)


def _standalone_s(tenant: Tenant) -> float:
    """The mean, where requests differ."""
    model, stream = tenant.model, tenant.stream
    if not model.generates:
        return alone_ps(tenant.baseline, model.passes(stream.batch)) / PS_PER_S
    lengths = request_lengths(model, stream.arrivals)
    return float(standalone_times_ps(tenant.baseline, stream.batch, *lengths).mean()) / PS_PER_S


def _rate_per_s(tenant: Tenant, requests: int | None) -> float:
    arrivals = tenant.stream.arrivals
    if isinstance(arrivals, Trace) and (span_ps := np.ptp(_replayed_ps(arrivals, requests))):
        return float(len(_replayed_ps(arrivals, requests)) * PS_PER_S / span_ps)
    if isinstance(arrivals, Offline | Trace):
        raise InputError("requests that all arrive at once have no rate to raise")
    return arrivals.rate if isinstance(arrivals, Process) else 0


def _replayed_ps(trace: Trace, requests: int | None) -> np.ndarray:
    return trace.timetable(np.random.SeedSequence(0), requests, NEVER).arrival_ps


def _scaled(tenant: Tenant, factor: float) -> Any:
    arrivals = tenant.stream.arrivals
    return arrivals.scaled(factor) if isinstance(arrivals, Process | Trace) else arrivals


def with_service(tenant: Tenant, **keys: Any) -> Tenant:
    """With other keys of service. What it has compiled carries over."""
    changed = replace(tenant, stream=tenant.stream.model_copy(update=keys))
    changed.lowering = tenant.lowering
    if changed.stream.batch == tenant.stream.batch:
        changed.baseline = tenant.baseline
    return changed
