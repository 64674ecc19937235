"""Chains of streams: when each link waited and ran, from the arrival that began it."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.patches import Patch

from npusim.base.errors import InputError
from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Table
from npusim.report.plotting.streams import stream_series
from npusim.report.style import (
    ALARM,
    DEADLINE_DOTS,
    Figure,
    label,
    legend,
    name_rows,
    quantity_axis,
    subplots,
)
from npusim.report.words import cells, count, number
from npusim.results.chains import chain_links
from npusim.results.result import ResultData

_WAITING: dict[str, Any] = {"facecolor": "#d3d8de", "linewidth": 0}
_COLUMNS = ("end_to_end_mean_s", "end_to_end_p99_s", "deadline_s", "deadline_miss_rate")
_MOST_PANELS = 3
_FARTHEST_DEADLINE = 3
"""Times the slowest chain, which one farther off would squeeze into a sliver."""


def _before(result: ResultData) -> dict[str, list[str]]:
    streams = zip(result.summary["streams"], result.study["streams"], strict=True)
    return {x["name"]: [each["stream"] for each in y.get("after", ())] for x, y in streams}


def _ends(result: ResultData) -> list[str]:
    """The last stream of each chain that any request came through."""
    before = _before(result)
    followed = {name for names in before.values() for name in names}
    ended = set(result.requests["stream"].unique())
    return [name for name in before if before[name] and name in ended - followed]


@plot("requests")
def plot_chain(result: ResultData, stream: str | None = None) -> Figure:
    """The median and the slowest request of the first chain, or the one that ends in `stream`."""
    before, rows = _before(result), result.requests
    if (last := stream or next(iter(_ends(result)), "")) not in set(rows["stream"]) or not before[
        last
    ]:
        raise InputError("this needs a stream with `after` that has ended a request")
    links, ended = (
        chain_links(before)[last],
        rows[rows["stream"] == last].sort_values("end_to_end_s"),
    )
    figure, panels = subplots(1, 2, height_in=1.0 + 0.32 * len(links), sharex=True, sharey=True)
    for axes, title, at in zip(panels, ("median", "slowest"), (len(ended) // 2, -1), strict=True):
        chain = ended.iloc[at]
        own = rows[rows["request"] == chain["request"]].set_index("stream").loc[links]
        _draw(
            axes,
            result,
            own[["arrival_s", "start_s", "end_s"]] - chain["end_s"] + chain["end_to_end_s"],
            _FARTHEST_DEADLINE * ended["end_to_end_s"].max(),
        )
        axes.set(title=f"the {title}: request {chain['request']:,}", xlabel="time from its start")
        quantity_axis(axes.xaxis, "s")
    panels[0].set_xlim(left=0)
    name_rows(panels[0], links)
    panels[1].grid(axis="x")
    panels[1].tick_params(axis="y", length=0)
    figure.may_wrap([[each] for each in panels])
    keys = panels[0].get_legend_handles_labels()[0]
    legend(figure, [Patch(label="waits to start", **_WAITING), *keys])
    return figure


def _draw(axes: Any, result: ResultData, times_s: pd.DataFrame, farthest_s: float) -> None:
    fills = {name: each.fill for each in stream_series(result) for name in each.names}
    deadlines_s = {each["name"]: each.get("deadline_s") for each in result.summary["streams"]}
    for row, (name, arrival_s, start_s, end_s) in enumerate(times_s.itertuples()):
        axes.barh(row, start_s - arrival_s, 0.3, arrival_s, **_WAITING)
        axes.barh(row, end_s - start_s, 0.7, start_s, **fills[name])
        if (deadline_s := deadlines_s[name] or 0) > farthest_s:
            text = f"deadline of {label(name)}: {number(deadline_s, 's')}"
            edge = {"transform": axes.get_yaxis_transform(), "clip_on": False, "scalex": False}
            axes.plot(1, row, ">", color=ALARM, label=text, **edge)
        elif deadline_s:
            look = {"color": ALARM, "linestyle": DEADLINE_DOTS, "linewidth": 1.4}
            axes.plot([deadline_s] * 2, [row - 0.5, row + 0.5], label="deadline", **look)


@section("Chains", order=4, needs=["requests"])
def chains(result: ResultData) -> Iterator[Block]:
    if not (followers := [each for each in result.summary["streams"] if "after" in each]):
        return
    yield "These times and deadlines count from the arrival that began each chain."
    yield Table(
        [{"stream": x["name"], "after": x["after"], **cells(x, _COLUMNS)} for x in followers]
    )
    ends = _ends(result)
    yield from (plot_chain(result, each) for each in ends[:_MOST_PANELS])
    if len(ends) > _MOST_PANELS:
        yield f"`plot_chain` draws the other {count(len(ends) - _MOST_PANELS, 'chain')}."
