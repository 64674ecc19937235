"""Runs made only to set a study's own beside them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from npusim import registry
from npusim.results.summary import summarise
from npusim.study.schema import Study
from npusim.study.simulation import simulate
from npusim.study.tenants import Tenant

_BASELINES = ("fair", "double-buffer", "ai-mt", "layerweaver")
_MOST_STREAMS_ALONE = 8
# Past this size only `fair` is run, so that a report costs about as much as its study.
_MOST_TASKS_FOR_ALL = 20_000_000
_RUN_KEYS = ("scheduler", "stp", "stp_bound", "antt", "matrix_busy", "vector_busy", "dram_busy")
_STREAM_KEYS = ("completed", "throughput_per_s", "latency_mean_s", "latency_p99_s")


def comparison_rows(
    study: Study, tenants: Sequence[Tenant], summary: dict[str, Any]
) -> list[dict[str, Any]]:
    """A row for each stream of each run. `case` is study, scheduler, alone or unprotected."""
    rows = list(_rows("study", "this study", summary))
    study = study.model_copy(update={"recorded_tasks": 0, "stepping": False})
    for case, label, other, its_tenants in _cases(study, tenants, summary["tasks"]):
        rows += _rows(case, label, summarise(simulate(other, its_tenants)))
    return rows


def _cases(
    study: Study, tenants: Sequence[Tenant], tasks: int
) -> Iterator[tuple[str, str, Study, Sequence[Tenant]]]:
    def under(kind: str) -> Study:
        host = {"kind": kind, "window": study.scheduler.window}
        return study.model_copy(update={"scheduler": registry.build("schedulers", host)})

    wants_all = len(tenants) > 1 and tasks <= _MOST_TASKS_FOR_ALL
    for kind in _BASELINES if wants_all else _BASELINES[:1]:
        if kind != study.scheduler.kind:
            yield "scheduler", kind, under(kind), tenants
    if 1 < len(tenants) <= _MOST_STREAMS_ALONE:
        for tenant in tenants:
            yield "alone", f"{tenant.name} alone", under("fair"), [tenant]
    if any(tenant.protections for tenant in tenants):
        yield (
            "unprotected",
            "unprotected",
            study,
            [replace(each, protections=()) for each in tenants],
        )


def _rows(case: str, label: str, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    completed = sum(stream["completed"] for stream in summary["streams"])
    for stream in summary["streams"]:
        yield {
            "case": case,
            "label": label,
            **{key: summary[key] for key in (*_RUN_KEYS, "makespan_s", "energy_j")},
            "energy_per_request_j": summary["energy_j"] / completed if completed else None,
            "stream": stream["name"],
            "stream_stp": stream["stp"],
            **{key: stream[key] for key in _STREAM_KEYS},
        }
