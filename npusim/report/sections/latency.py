"""How long requests took."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from npusim.base.errors import InputError
from npusim.base.units import parse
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

_MOST_STEPS = 400
_ALIKE, _WIDE_RANGE = 1.02, 20
_COLUMNS = (
    *("standalone_s", "latency_mean_s", "latency_p50_s", "latency_p90_s", "latency_p99_s"),
    *("latency_max_s", "slowdown"),
)
_FROM_ARRIVAL = ("latency_s", "time_to_first_token_s")
_CHAIN_LINE: dict[str, Any] = {"linewidth": 3, "linestyle": "-"}
_MARKS = {
    "standalone_s": {"marker": "o", "markerfacecolor": "white", "markersize": 6},
    "latency_p50_s": {"marker": "|", "markersize": 11, "markeredgewidth": 1.4},
    "latency_p99_s": {"marker": "x", "markersize": 7, "markeredgewidth": 1.3},
}


def _timed(result: ResultData) -> dict[int, dict[str, Any]]:
    """By place in the study, the streams whose summary quotes their latency."""
    streams = enumerate(result.summary["streams"][:MOST_SHOWN])
    return {index: stream for index, stream in streams if stream["latency_p99_s"] is not None}


def _follows(result: ResultData, index: int) -> bool:
    return "after" in result.summary["streams"][index]


def _counted(result: ResultData, index: int, is_chain: bool = False) -> Any:
    """The stream's requests that completed, and arrived after its warm-up.

    As chains, they count from the arrivals that began them, as a follower's deadlines do.
    """
    rows, name = result.requests, result.summary["streams"][index]["name"]
    warm_up_s = parse(result.study["streams"][index]["warm_up"] or 0, "s")
    is_own = (rows["stream"] == name) & (rows["outcome"] != "failed")
    rows = rows[is_own]
    if is_chain:
        earlier_s = rows["end_to_end_s"] - rows["latency_s"]
        later = {x: rows[x] + earlier_s for x in rows.filter(_FROM_ARRIVAL)}
        rows = rows.assign(arrival_s=(rows["arrival_s"] - earlier_s).round(12), **later)
    return rows[rows["arrival_s"] >= warm_up_s]


def _name(result: ResultData, index: int, is_chain: bool) -> str:
    return stream_series(result)[index].label + ", end to end" * is_chain


def _distribution(
    axes: Any, result: ResultData, index: int, times_s: Any, key: str, is_chain: bool = False
) -> list[Any]:
    """With the deadline that the study gives under this key. Returns what a legend needs."""
    if not len(times_s):
        return []
    times_s = np.sort(times_s)
    look = line(index) | {"marker": ""} | (_CHAIN_LINE if is_chain else {})
    ranks = np.unique(np.linspace(0, len(times_s) - 1, _MOST_STEPS).round().astype(int))
    shares, name = np.append(0, (ranks + 1) / len(times_s)), _name(result, index, is_chain)
    keys = axes.step(times_s[np.append(0, ranks)], shares, where="post", label=name, **look)
    if deadline_s := _deadline_s(result, index, key, is_chain):
        colour = look["color"] if len(result.summary["streams"]) > 1 else ALARM
        drawn = deadline_line(axes.xaxis, deadline_s, colour)
        drawn.set_label("deadline" if colour == ALARM else f"deadline of {name}")
        keys.append(drawn)
    return keys


def _deadline_s(result: ResultData, index: int, key: str, is_chain: bool) -> float:
    """A follower's own latency has none."""
    if key == "deadline" and _follows(result, index) and not is_chain:
        return 0
    return parse(result.study["streams"][index][key] or 0, "s")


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
    """The distribution of each stream's latency, and its range, beside its deadline.

    A stream with `after` also has its end-to-end latency, which is what its deadline judges.
    """
    streams, rows = _timed(result), {}
    for index, stream in streams.items():
        rows[index, False] = stream
        if stream.get("end_to_end_p99_s"):
            rows[index, True] = {"latency_p99_s": stream["end_to_end_p99_s"]}
    height_in = max(2.1, 0.8 + 0.22 * len(rows))
    figure, (ranges, curves) = subplots(1, 2, height_in=height_in, sharex=True)
    keys: list[Any] = []
    for row, (index, is_chain) in enumerate(rows):
        latency_s = _counted(result, index, is_chain)["latency_s"]
        bar = {"color": line(index)["color"], "linewidth": 4, "solid_capstyle": "round"}
        ranges.plot([latency_s.min(), latency_s.max()], [row, row], "-", **bar)
        keys += _distribution(curves, result, index, latency_s, "deadline", is_chain)
        if deadline_s := _deadline_s(result, index, "deadline", is_chain):
            look = {"color": keys[-1].get_color(), "linestyle": DEADLINE_DOTS, "linewidth": 1.4}
            ranges.plot([deadline_s] * 2, [row - 0.4, row + 0.4], **look)
    for key, mark in _MARKS.items():
        times_s = [each.get(key, np.nan) for each in rows.values()]
        look = {"linestyle": "", "color": INK, "label": LABELS[key].heading, **mark}
        keys += ranges.plot(times_s, range(len(rows)), **look)
    name_rows(ranges, [_name(result, *each) for each in rows], most=None)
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
        rows = _counted(result, index, is_chain := _follows(result, index))
        first_s = rows["time_to_first_token_s"]
        keys += _distribution(first, result, index, first_s, "first_token_deadline", is_chain)
        each_s = ((rows["latency_s"] - first_s) / (rows["new_tokens"] - 1))[rows["new_tokens"] > 1]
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
