"""What protections cost, by purpose and against the unprotected study, and requests' outcomes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from npusim.base.errors import InputError
from npusim.report.catalogue import plot, section
from npusim.report.fitting import FittingLayout
from npusim.report.pages.page import Block, Note, Table
from npusim.report.plotting.streams import MOST_SHOWN
from npusim.report.style import FAINT, Figure, fill, legend, name_rows, quantity_axis, subplots
from npusim.report.words import count, number
from npusim.results.result import ResultData

_PURPOSES = (
    "layer",
    "replica",
    "vote",
    "check",
    "retry",
    "reorder",
    "spill",
    "refetch",
    "scrub",
    "self-test",
    "collective",
)
_PANELS = {
    "matrix_s": ("matrix engine's time", "%"),
    "vector_s": ("vector engine's time", "%"),
    "energy_j": ("dynamic energy", "J"),
}
_OUTCOME_FILLS = {
    "clean": {"facecolor": FAINT, "linewidth": 0},
    "corrected": fill(2),
    "retried": fill(1),
    "undetected": fill(4),
    "failed": fill(6),
}


def _purposes(result: ResultData) -> pd.DataFrame:
    rows = result.tables["purposes"]
    energies = rows.filter(regex="_j$")
    return rows.drop(columns=energies.columns).assign(energy_j=energies.sum(axis=1))


def _stack(axes: Any, parts: pd.DataFrame, fills: dict[str, dict[str, Any]]) -> None:
    """A bar for each row, with a piece for each column."""
    left = np.zeros(len(parts))
    for name in (each for each in fills if each in parts and parts[each].any()):
        axes.barh(range(len(parts)), parts[name], 0.68, left, label=name, **fills[name])
        left = left + parts[name].to_numpy()
    name_rows(axes, parts.index)
    axes.set_xlim(0, 1.04 * left.max() or 1)
    axes.locator_params(axis="x", nbins=4)


@plot("purposes")
def plot_purposes(result: ResultData) -> Figure:
    """Each stream's share of the engines' time, and its energy, by what the work was for."""
    rows = _purposes(result)
    names = [x["name"] for key in ("streams", "upkeep") for x in result.summary.get(key, ())][
        :MOST_SHOWN
    ]
    figure, panels = subplots(1, len(_PANELS), height_in=0.8 + 0.32 * len(names), sharey=True)
    for axes, (column, (title, unit)) in zip(panels, _PANELS.items(), strict=True):
        parts = rows.pivot(index="stream", columns="purpose", values=column).reindex(names)
        scale = result.summary["makespan_s"] if unit == "%" else 1
        _stack(axes, parts.fillna(0) / scale, {name: fill(at) for at, name in enumerate(_PURPOSES)})
        axes.set_xlabel(title)
        quantity_axis(axes.xaxis, unit)
    figure.set_layout_engine(FittingLayout(wspace=0.08))
    legend(figure)
    return figure


@plot()
def plot_outcomes(result: ResultData) -> Figure:
    """The worst that befell each request in the timing run, as shares of each stream's."""
    streams = [each for each in result.summary["streams"] if "estimated_outcomes" in each]
    if not streams:
        raise InputError("plot_outcomes needs an NPU with `faults`; this run has none")
    counts = pd.DataFrame({each["name"]: each["estimated_outcomes"] for each in streams}).T
    counts = counts[:MOST_SHOWN]
    figure, axes = subplots(height_in=0.8 + 0.32 * len(counts))
    _stack(axes, counts.div(counts.sum(axis=1).clip(lower=1), axis=0), _OUTCOME_FILLS)
    axes.set(xlabel="requests that ended", xlim=(0, 1))
    quantity_axis(axes.xaxis, "%")
    legend(figure)
    return figure


@section("What protection costs", order=30, needs=["purposes"])
def cost(result: ResultData) -> Iterator[Block]:
    if not any(stream["protections"] for stream in result.study["streams"]):
        return
    if result.has("comparisons"):
        yield from _overhead(result)
    yield plot_purposes(result)
    yield Table(_purposes(result), headings={"dram_s": "DRAM", "energy_j": "dynamic energy"})


def _overhead(result: ResultData) -> Iterator[Block]:
    runs = result.tables["comparisons"]
    own, plain = (runs[runs["case"] == case].reset_index() for case in ("study", "unprotected"))
    if plain.empty:
        return
    before, after = (each.astype({"energy_per_request_j": float}).iloc[0] for each in (plain, own))
    sentence = f"STP is {number(after.stp)}, against {number(before.stp)} without protections"
    is_alone = len(own) == 1  # otherwise the mix of requests changes too
    if is_alone and before.energy_per_request_j * after.energy_per_request_j > 0:
        energies = (number(each.energy_per_request_j, "J") for each in (after, before))
        sentence += ". A completed request takes {}, against {}".format(*energies)
    if not is_alone:
        sentence += ". The scheduler divides the chip anew, so one stream may gain where STP falls"
    yield f"{sentence}."
    kinds = [_kinds(stream) for stream in result.study["streams"]]
    table = {"stream": own["stream"], "protections": kinds}
    for key, name in (("throughput_per_s", "throughput"), ("latency_mean_s", "mean latency")):
        now, was = own[key].astype(float), plain[key].astype(float)
        table |= {name: now, f"{name} unprotected": was, f"{name} ratio": now / was.where(was > 0)}
    units = {"mean latency": "s", "mean latency unprotected": "s"}
    yield Table(pd.DataFrame(table), units | {key: "×" for key in table if key.endswith("ratio")})


def _kinds(stream: dict[str, Any]) -> str:
    return ", ".join(each["kind"] for each in stream["protections"]) or "none"


@section("Outcomes of requests", order=32)
def outcomes(result: ResultData) -> Iterator[Block]:
    streams = [each for each in result.summary["streams"] if "estimated_outcomes" in each]
    if not streams:
        return
    yield (
        "The worst that befell each request of the timing run, drawn from the fault profile and "
        "the placement. Undetected means that a wrong value left some layer, however small the "
        "error: whether the answer changes takes a real network."
    )
    yield plot_outcomes(result)
    yield Table(
        [
            {"stream": each["name"], **each["estimated_outcomes"], "retries": each["retries"]}
            for each in streams
        ]
    )
    for stream in (each for each in streams[:MOST_SHOWN] if each["failed"]):
        yield Note(
            f"{stream['name']}: {count(stream['failed'], 'request')} ran out of retries and "
            "failed. A failed request takes time and earns no throughput."
        )
