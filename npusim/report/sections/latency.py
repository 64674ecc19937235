"""How long requests took."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from npusim.errors import InputError
from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Table
from npusim.report.plotting.streams import MOST_SHOWN, stream_series
from npusim.report.style import (
    ALARM,
    DEADLINE_DOTS,
    INK,
    Figure,
    deadline_line,
    legend,
    line,
    name_rows,
    quantity_axis,
    subplots,
)
from npusim.report.words import cells
from npusim.results.labels import LABELS
from npusim.results.result import ResultData
from npusim.units import parse

_MOST_STEPS = 400
_ALIKE, _WIDE_RANGE = 1.02, 20
_COLUMNS = (
    *("standalone_s", "latency_mean_s", "latency_p50_s", "latency_p90_s", "latency_p99_s"),
    *("latency_max_s", "slowdown"),
)
_MARKS = {
    "standalone_s": {"marker": "o", "markerfacecolor": "white", "markersize": 6},
    "latency_p50_s": {"marker": "|", "markersize": 11, "markeredgewidth": 1.4},
    "latency_p99_s": {"marker": "x", "markersize": 7, "markeredgewidth": 1.3},
}


def _timed(result: ResultData) -> dict[int, dict[str, Any]]:
    """By place in the study, the streams whose summary quotes their latency."""
    streams = enumerate(result.summary["streams"][:MOST_SHOWN])
    return {index: stream for index, stream in streams if stream["latency_p99_s"] is not None}


def _counted(result: ResultData, index: int) -> Any:
    """The stream's requests that completed, and arrived after its warm-up."""
    rows, name = result.requests, result.summary["streams"][index]["name"]
    warm_up_s = parse(result.study["streams"][index]["warm_up"] or 0, "s")
    is_own = (rows["stream"] == name) & (rows["outcome"] != "failed")
    return rows[is_own & (rows["arrival_s"] >= warm_up_s)]


def _distribution(axes: Any, result: ResultData, index: int, times_s: Any, key: str) -> list[Any]:
    """With the deadline that the study gives under this key. Returns what a legend needs."""
    times_s, look = np.sort(times_s), line(index) | {"marker": ""}
    ranks = np.unique(np.linspace(0, len(times_s) - 1, _MOST_STEPS).round().astype(int))
    shares, name = np.append(0, (ranks + 1) / len(times_s)), stream_series(result)[index].label
    keys = axes.step(times_s[np.append(0, ranks)], shares, where="post", label=name, **look)
    if deadline_s := _deadline_s(result, index, key):
        colour = look["color"] if len(result.summary["streams"]) > 1 else ALARM
        drawn = deadline_line(axes.xaxis, deadline_s, colour)
        drawn.set_label("deadline" if colour == ALARM else f"deadline of {name}")
        keys.append(drawn)
    return keys


def _deadline_s(result: ResultData, index: int, key: str) -> float:
    """A chain's is drawn with the chain, since it doesn't count from this stream's arrivals."""
    stream = result.study["streams"][index]
    return 0 if stream.get("after") else parse(stream[key] or 0, "s")


def _finish(axes: Any, name: str, also_s: Sequence[float] = ()) -> None:
    times_s = np.concatenate([*(each.get_xdata() for each in axes.lines), also_s]).astype(float)
    times_s = times_s if len(times_s) else np.ones(1)
    if times_s.max() > _WIDE_RANGE * times_s.min():
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, 1.06 * times_s.max())
    axes.set(ylim=(0, 1.03), xlabel=name, ylabel="requests")
    axes.grid()
    quantity_axis(axes.xaxis, "s")
    quantity_axis(axes.yaxis, "%")


@plot("requests")
def plot_latency(result: ResultData) -> Figure:
    """The distribution of each stream's latency, and its range, beside its deadline."""
    streams, series = _timed(result), stream_series(result)
    height_in = max(2.1, 0.8 + 0.22 * len(streams))
    figure, (ranges, curves) = subplots(1, 2, height_in=height_in, sharex=True)
    keys: list[Any] = []
    for row, index in enumerate(streams):
        latency_s = _counted(result, index)["latency_s"]
        bar = {"color": line(index)["color"], "linewidth": 4, "solid_capstyle": "round"}
        ranges.plot([latency_s.min(), latency_s.max()], [row, row], "-", **bar)
        keys += _distribution(curves, result, index, latency_s, "deadline")
        if deadline_s := _deadline_s(result, index, "deadline"):
            look = {"color": keys[-1].get_color(), "linestyle": DEADLINE_DOTS, "linewidth": 1.4}
            ranges.plot([deadline_s] * 2, [row - 0.4, row + 0.4], **look)
    for key, mark in _MARKS.items():
        times_s = [stream[key] for stream in streams.values()]
        look = {"linestyle": "", "color": INK, "label": LABELS[key].heading, **mark}
        keys += ranges.plot(times_s, range(len(streams)), **look)
    name_rows(ranges, [series[index].label for index in streams], most=None)
    ranges.set_xlabel("latency, shortest to longest")
    _finish(curves, "latency", [stream["standalone_s"] for stream in streams.values()])
    figure.may_wrap([[ranges], [curves]])
    legend(figure, keys)
    return figure


@plot("requests")
def plot_token_times(result: ResultData) -> Figure:
    """The distributions of the time to a first token and of the time for each later one."""
    speaking = [index for index, stream in _timed(result).items() if "tokens_per_s" in stream]
    if not speaking:
        raise InputError("no stream here generates tokens with a steady latency")
    figure, (first, later) = subplots(1, 2, height_in=2.1)
    keys: list[Any] = []
    for index in speaking:
        rows = _counted(result, index)
        first_s = rows["time_to_first_token_s"]
        keys += _distribution(first, result, index, first_s, "first_token_deadline")
        each_s = ((rows["latency_s"] - first_s) / (rows["new_tokens"] - 1))[rows["new_tokens"] > 1]
        if len(each_s):
            keys += _distribution(later, result, index, each_s, "token_deadline")
    _finish(first, "time to the first token")
    _finish(later, "mean time of each later token")
    figure.may_wrap([[first], [later]])
    legend(figure, keys)
    return figure


def _is_asked(result: ResultData) -> bool:
    return any({"deadline_misses", "tokens_per_s"} & set(x) for x in result.summary["streams"])


@section("Latency", order=5, needs=["requests"])
def latency_first(result: ResultData) -> Iterable[Block]:
    return _blocks(result) if _is_asked(result) else ()


@section("Latency", order=56, needs=["requests"])
def latency(result: ResultData) -> Iterable[Block]:
    return () if _is_asked(result) else _blocks(result)


def _blocks(result: ResultData) -> Iterator[Block]:
    streams, timed = result.summary["streams"], _timed(result).values()
    if not any(stream["latency_p99_s"] is not None for stream in streams):
        return
    cut = f" Figures show the first {MOST_SHOWN} streams." if len(streams) > MOST_SHOWN else ""
    yield f"From a request's arrival, for those that completed after any warm-up.{cut}"
    varies = any(each["latency_max_s"] > _ALIKE * each["latency_p50_s"] for each in timed)
    if any("tokens_per_s" in each and (varies or "deadline_misses" in each) for each in timed):
        yield plot_token_times(result)
    if len(timed) > 1 or varies or any("deadline_s" in each for each in timed):
        yield plot_latency(result)
    yield Table([{"stream": each["name"], **cells(each, _COLUMNS)} for each in streams])
