"""The engines and the weight buffer over time."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path

from npusim.base.errors import InputError, unknown_name
from npusim.base.units import parse
from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Details, Table
from npusim.report.plotting.occupancy import (
    Recorded,
    buffer_fill,
    busy_shares,
    mean_levels,
    part_spans,
    recorded_chips,
    working_spans,
)
from npusim.report.plotting.streams import Series, stream_series
from npusim.report.style import GREY, INK, Figure, label, legend, name_rows, quantity_axis, subplots
from npusim.report.words import count, number
from npusim.results.result import ResultData

_LANE_HEIGHT, _IDLE = 0.76, "#f4f6f8"
_MOST_BINS, _BINS_IN_ALL = 700, 2000
# Past this many tasks, bars would be thinner than a pixel, so lanes show shares of time instead.
_MOST_BARS = 1500
_CLOSE_UP_TASKS = 150
_REQUESTS_SHOWN = 2
_MOST_END_MARKS = 150
_MOST_CHIPS = 32


@plot("tasks")
def plot_timeline(
    result: ResultData,
    start: float | str = 0.0,
    end: float | str | None = None,
    chip: str | None = None,
) -> Figure:
    """The engines and the weight buffer's fill, coloured by stream.

    `start` and `end` are seconds, or text such as "2 ms". By default it shows about the time that
    each stream needs for two requests. Where chips differ, it shows `chip`, or the busiest.
    """
    chips = recorded_chips(result)
    if (name := chip or _busiest(result)) not in chips:
        raise InputError(unknown_name("chip", name, chips))
    start_s, end_s = _window_s(result, start, end)
    series, lanes = stream_series(result, with_upkeep=True), part_spans(chips[name])
    edges_s = _edges_s(start_s, end_s, series)
    figure, (engines, buffer) = subplots(
        2, height_in=2.0 + 0.32 * len(lanes), sharex=True, height_ratios=[len(lanes) + 0.6, 3.6]
    )
    is_dense = _is_dense(chips[name].tasks, start_s, end_s)
    keys = _draw_lanes(engines, result, lanes, series, edges_s, is_dense)
    if len(chips) > 1:
        engines.set_title(label(name, 80))
    _draw_buffer(buffer, chips[name], series, edges_s)
    buffer.set(xlim=(start_s, end_s), xlabel="time")
    quantity_axis(buffer.xaxis, "s")
    legend(figure, [*keys, *buffer.get_legend_handles_labels()[0]])
    return figure


@plot("tasks")
def plot_system(
    result: ResultData, start: float | str = 0.0, end: float | str | None = None
) -> Figure:
    """When each kind of chip fetches or computes, such as each stage of a pipeline."""
    start_s, end_s = _window_s(result, start, end)
    lanes = {name: working_spans(each) for name, each in recorded_chips(result).items()}
    lanes = dict([*lanes.items()][:: ceil(len(lanes) / _MOST_CHIPS)])
    series = stream_series(result, with_upkeep=True)
    figure, axes = subplots(height_in=0.9 + 0.26 * len(lanes))
    is_dense = _is_dense(result.tasks, start_s, end_s)
    keys = _draw_lanes(axes, result, lanes, series, _edges_s(start_s, end_s, series), is_dense)
    axes.set(xlim=(start_s, end_s), xlabel="time")
    quantity_axis(axes.xaxis, "s")
    legend(figure, keys)
    return figure


def _busiest(result: ResultData) -> str:
    return str(result.summary.get("system", {}).get("limiting_chips", result.summary["npu"]))


def _edges_s(start_s: float, end_s: float, series: list[Series]) -> np.ndarray:
    return np.linspace(start_s, end_s, min(_MOST_BINS, _BINS_IN_ALL // len(series)) + 1)


def _draw_lanes(
    axes: Any,
    result: ResultData,
    lanes: dict[str, pd.DataFrame],
    series: list[Series],
    edges_s: np.ndarray,
    is_dense: bool,
) -> list[Any]:
    """Returns what a legend needs."""
    window_s = edges_s[0], edges_s[-1]
    for row, spans in enumerate(lanes.values()):
        axes.axhspan(row - _LANE_HEIGHT / 2, row + _LANE_HEIGHT / 2, color=_IDLE, zorder=0)
        (_draw_shares if is_dense else _draw_bars)(
            axes, row, _within(spans, *window_s), series, edges_s
        )
    has_marks = _mark_request_ends(axes, result, series, *window_s)
    name_rows(axes, list(lanes), most=40)
    axes.set_ylim(top=-1.0 if has_marks else -0.6)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    keys = [Patch(label=each.label, **each.fill) for each in series]
    if has_marks:
        keys += axes.plot([], [], "v", color="white", mec=INK, mew=0.6, label="a request ends")
    return keys


def _recorded_s(result: ResultData) -> float:
    """Up to here, no task is missing from the table."""
    tasks = result.tasks
    if len(tasks) >= result.summary["tasks"]:
        return float(result.summary["makespan_s"])
    return float(tasks["start_s"].iloc[-1] or tasks["end_s"].max())


def _window_s(
    result: ResultData, start: float | str, end: float | str | None
) -> tuple[float, float]:
    try:
        start_s, end_s = (parse(at, "s") if isinstance(at, str) else at for at in (start, end))
    except ValueError as error:
        raise InputError(str(error)) from None
    start_s, recorded_s = start_s or 0.0, _recorded_s(result)
    if end_s is None:
        firsts = result.requests.groupby("stream", observed=True).head(_REQUESTS_SHOWN)
        have_all_ended = firsts["stream"].nunique() == len(result.summary["streams"])
        end_s = start_s + 1.02 * firsts["end_s"].max() if have_all_ended else recorded_s
    if not 0 <= start_s < min(end_s, recorded_s):
        raise InputError(
            f"the timeline needs a start before its end, within the first {number(recorded_s, 's')}"
            ", which is what `recorded_tasks` covers of this run"
        )
    return start_s, min(end_s, recorded_s)


def _within(spans: pd.DataFrame, start_s: float, end_s: float) -> pd.DataFrame:
    return spans[(spans["end_s"] > start_s) & (spans["start_s"] < end_s)]


def _is_dense(tasks: pd.DataFrame, start_s: float, end_s: float) -> bool:
    return len(_within(tasks, start_s, end_s)) > _MOST_BARS


def _draw_bars(
    axes: Any, row: int, spans: pd.DataFrame, series: list[Series], edges_s: np.ndarray
) -> None:
    top, bottom = row - _LANE_HEIGHT / 2, row + _LANE_HEIGHT / 2
    for each in series:
        own = spans[spans["stream"].isin(each.names)]
        if len(own):
            corners = np.empty((len(own), 4, 2))
            times_s = own[["start_s", "start_s", "end_s", "end_s"]].to_numpy()
            corners[..., 0] = times_s.clip(edges_s[0], edges_s[-1])
            corners[..., 1] = top, bottom, bottom, top
            bars = Path.make_compound_path_from_polys(corners)
            axes.add_artist(PathPatch(bars, snap=False, **each.fill))


def _draw_shares(
    axes: Any, row: int, spans: pd.DataFrame, series: list[Series], edges_s: np.ndarray
) -> None:
    shares = [busy_shares(spans[spans["stream"].isin(each.names)], edges_s) for each in series]
    heights = [-_LANE_HEIGHT * each for each in shares]
    _stack(axes, edges_s, row + _LANE_HEIGHT / 2, heights, series)


def _stack(
    axes: Any, edges_s: np.ndarray, floor: float, heights: list[np.ndarray], series: list[Series]
) -> None:
    base = np.full(len(edges_s), floor)
    for each, height in zip(series, heights, strict=True):
        if height.any():
            top = base + np.append(height, height[-1])
            axes.fill_between(edges_s, base, top, step="post", **each.fill)
            base = top


def _mark_request_ends(
    axes: Any, result: ResultData, series: list[Series], start_s: float, end_s: float
) -> bool:
    ended = result.requests[result.requests["end_s"].between(start_s, end_s)]
    if not 0 < len(ended) <= _MOST_END_MARKS:
        return False
    for each in series:
        ends_s, colour = ended["end_s"][ended["stream"].isin(each.names)], each.fill["facecolor"]
        look = {"color": colour, "mec": INK, "mew": 0.4, "ms": 6, "clip_on": False}
        axes.plot(ends_s, np.full(len(ends_s), -0.66), "v", in_layout=False, **look)
    return True


def _draw_buffer(axes: Any, chip: Recorded, series: list[Series], edges_s: np.ndarray) -> None:
    levels = {name: mean_levels(*fill, edges_s) for name, fill in buffer_fill(chip).items()}
    empty = np.zeros(len(edges_s) - 1)
    heights = [np.sum([levels.get(name, empty) for name in x.names], axis=0) for x in series]
    _stack(axes, edges_s, 0.0, heights, series)
    buffers = chip.buffers
    size_bytes = buffers.drop_duplicates("units") if "units" in buffers else buffers.head(1)
    size_bytes = size_bytes["weight_buffer_bytes"].sum()
    name = f"buffer size, {number(size_bytes, 'B')}"
    axes.axhline(size_bytes, color=GREY, linestyle="--", linewidth=0.9, label=name)
    axes.set(ylim=(0, 1.06 * size_bytes), ylabel="weight\nbuffer")
    axes.locator_params(axis="y", nbins=4)
    quantity_axis(axes.yaxis, "B")


def _close_up_s(tasks: pd.DataFrame) -> tuple[float, float]:
    """Where the streams take turns most often, in the later half, once the run has settled."""
    later = tasks.sort_values("start_s").iloc[len(tasks) // 2 :]
    turns = np.cumsum(np.diff(pd.factorize(later["stream"])[0]) != 0)
    first = np.argmax(turns[_CLOSE_UP_TASKS:] - turns[:-_CLOSE_UP_TASKS])
    shown = later.iloc[first : first + _CLOSE_UP_TASKS]
    return shown["start_s"].min(), shown["end_s"].max()


@section("Timeline", order=52, needs=["tasks"])
def timeline(result: ResultData) -> Iterator[Block]:
    start_s, end_s = _window_s(result, 0.0, None)
    chips, run_s = recorded_chips(result), result.summary["makespan_s"]
    shown = _within(chips[_busiest(result)].tasks, start_s, end_s)
    is_dense = _is_dense(shown, start_s, end_s)
    if len(chips) > 1:
        yield "When each kind of chip fetches or computes. The busiest follows, in detail."
        yield plot_system(result)
    span = "The whole run" if end_s >= run_s else f"The first {number(end_s, 's')} of the run"
    marks = "A lane's height is its share of busy time." if is_dense else "A gap is idle time."
    yield f"{span}. {marks} Weights fill the buffer as they arrive, and leave when they are used."
    yield plot_timeline(result)
    if is_dense:
        yield f"A close-up of {_CLOSE_UP_TASKS} of those tasks."
        yield plot_timeline(result, *_close_up_s(shown))
    if len(result.tasks) < result.summary["tasks"]:
        yield (
            f"The tasks table holds the first {len(result.tasks):,} of "
            f"{count(result.summary['tasks'], 'task')}, as `recorded_tasks` asks. Totals cover all."
        )
    yield "To zoom, open the results folder's trace.json in Perfetto."
    yield Details("How the buffers were divided", [Table(result.tables["buffers"])])
