"""Where the energy went."""

from collections.abc import Iterator

import numpy as np

from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Table
from npusim.report.plotting.streams import stream_series
from npusim.report.style import (
    FAINT,
    GREY,
    Figure,
    legend,
    name_rows,
    quantity_axis,
    subplots,
    write_beside,
)
from npusim.report.words import PART_LABELS, number
from npusim.results.result import ResultData

_LABELS = PART_LABELS | {"sram": "SRAM"}


@plot()
def plot_energy(result: ResultData) -> Figure:
    """The run's energy by component, and by stream."""
    energy_j = result.summary["energy"]
    dynamic = [part for part in energy_j if part != "leakage_j"]
    figure, axes = subplots(height_in=0.8 + 0.3 * len(dynamic))
    purposes, left = result.tables["purposes"], np.zeros(len(dynamic))
    for each in stream_series(result, with_upkeep=True) if len(purposes) else ():
        own_j = purposes[purposes["stream"].isin(each.names)][dynamic].sum().to_numpy()
        axes.barh(range(len(dynamic)), own_j, 0.68, left, label=each.label, **each.fill)
        left = left + own_j
    parts_j = [energy_j[part] for part in (*dynamic, "leakage_j")]
    axes.barh(len(dynamic), parts_j[-1], 0.68, color=FAINT, edgecolor=GREY, linewidth=0.5)
    texts = [f"{number(part_j, 'J')} ({part_j / (sum(parts_j) or 1):.0%})" for part_j in parts_j]
    write_beside(axes, texts, parts_j, room=1.2)
    name_rows(axes, [*(_LABELS.get(part[:-2], part[:-2]) for part in dynamic), "leakage"])
    axes.set_xlabel("energy")
    quantity_axis(axes.xaxis, "J")
    legend(figure)
    return figure


@section("Energy", order=60)
def energy(result: ResultData) -> Iterator[Block]:
    summary = result.summary
    yield (
        f"{number(summary['energy_j'], 'J')} in all, from the NPU's energy table. Leakage belongs "
        "to no stream. A request's share includes the work of those that failed or didn't finish."
    )
    yield plot_energy(result)
    yield Table(
        [
            {
                "stream": stream["name"],
                "dynamic_energy_j": stream["dynamic_energy_j"],
                "per_completed_request_j": (
                    stream["dynamic_energy_j"] / stream["completed"]
                    if stream["completed"]
                    else None
                ),
            }
            for stream in summary["streams"]
        ]
    )
