"""How the streams fared under their load."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Note, Table
from npusim.report.style import GREY, INK, Figure, label, legend, line, quantity_axis, subplots
from npusim.report.words import number
from npusim.results.result import ResultData

_MOST_STREAMS = 4
_SPANS = 50
_COLUMNS = {
    "name": "stream",
    "offered_per_s": "requests/s offered",
    "throughput_per_s": "requests/s completed",
    "dropped": "dropped",
    "queue_depth_mean": "mean queue",
    "queue_depth_max": "longest queue",
    "wait_mean_s": "mean wait",
    "batch_size_mean": "mean batch",
}
_RATES = {"offered_per_s": (GREY, "-"), "completed_per_s": (INK, "--"), "dropped_per_s": (INK, ":")}


@plot("queues")
def plot_queues(result: ResultData) -> Figure:
    """For each stream with arrivals, its traffic and its queue over time."""
    places = {stream["name"]: at for at, stream in enumerate(result.summary["streams"])}
    streams = list(result.tables["queues"].groupby("stream", sort=False))[:_MOST_STREAMS]
    figure, grid = subplots(2, len(streams), height_in=3.8, sharex=True, squeeze=False)
    for (name, spans), traffic, queue in zip(streams, *grid, strict=True):
        colour = line(places[name])["color"]
        edges_s = np.append(spans["start_s"], spans["end_s"].iloc[-1])
        queue.stairs(spans["depth_max"], edges_s, fill=True, color=colour, alpha=0.3, linewidth=0)
        queue.stairs(spans["depth_mean"], edges_s, color=colour, baseline=None, linestyle="-")
        _draw_rates(traffic, spans)
        is_overloaded = result.summary["streams"][places[name]]["overloaded"]
        traffic.set_title(label(name, 60 // len(streams)) + "\n(overloaded)" * is_overloaded)
        queue.set(xlim=(0, edges_s[-1]), ylim=(0, None), xlabel="time")
        quantity_axis(queue.xaxis, "s")
    grid[0, 0].set_ylabel("requests/s")
    grid[1, 0].set_ylabel("queue")
    figure.may_wrap(grid.T)
    legend(figure)
    return figure


def _draw_rates(axes: Any, spans: Any) -> None:
    """Over wider spans than the queue, since a count of a few arrivals is mostly noise."""
    wider = spans.groupby(np.arange(len(spans)) * _SPANS // len(spans)).mean(numeric_only=True)
    middles_s = (wider["start_s"] + wider["end_s"]) / 2
    for column, (colour, dashes) in _RATES.items():
        if wider[column].any():
            name = column.removesuffix("_per_s")
            axes.plot(middles_s, wider[column], dashes, color=colour, linewidth=1.1, label=name)
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])


@section("Load", order=10, needs=["queues"])
def load(result: ResultData) -> Iterator[Block]:
    streams = [stream for stream in result.summary["streams"] if "offered_per_s" in stream]
    if overloaded := [stream["name"] for stream in streams if stream["overloaded"]]:
        yield Note(
            f"Overloaded: {', '.join(overloaded)}. This page quotes no latency for such a stream. "
            "`npusim capacity` finds the highest load that the NPU sustains."
        )
    cut = f" The figure shows the first {_MOST_STREAMS}." if len(streams) > _MOST_STREAMS else ""
    yield (
        "A stream's queue is its requests that have arrived and not yet ended. The line is its "
        f"mean, and the shade its most.{cut}"
    )
    yield plot_queues(result)
    keys = [key for key in _COLUMNS if any(stream.get(key) for stream in streams)]
    yield Table([{key: stream.get(key) for key in keys} for stream in streams], {}, _COLUMNS)
    if len(result.summary["streams"]) > 1 and result.summary["fairness"] is not None:
        yield (
            f"Fairness is {number(result.summary['fairness'])} by Jain's index, which is 1 when "
            "every stream's speed, against its speed alone, is in proportion to its weight."
        )
