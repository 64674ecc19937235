"""What bounds each layer: the roofline, and compute beside DRAM time."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from npusim.base.errors import InputError, unknown_name
from npusim.base.units import parse
from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Details, Table
from npusim.report.plotting.streams import MOST_SHOWN, stream_series
from npusim.report.style import (
    COLOURS,
    GREY,
    INK,
    Figure,
    label,
    legend,
    line,
    quantity_axis,
    subplots,
)
from npusim.report.words import PART_LABELS, number
from npusim.results.result import ResultData

_MOST_VECTOR_MARKS = 1500
_MOST_PANELS = 4
_MOST_STEPS = 1000
_LONGEST_SHOWN = 10
_S_PER_US = 1e-6
_ROOF_LINES = ("-", "--", "-.", (0, (1, 1)), (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))


def _with_times(result: ResultData) -> pd.DataFrame:
    """`time_s` is a layer's time when its traffic and its compute overlap wholly."""
    layers = result.tables["layers"]
    compute_s = layers["compute_us"] * _S_PER_US
    moving_s = layers.filter(["dram_us", "flash_us"]).max(axis=1) * _S_PER_US
    return layers.assign(
        compute_s=compute_s, moving_s=moving_s, time_s=np.maximum(compute_s, moving_s)
    )


def _on_array(layers: pd.DataFrame) -> pd.DataFrame:
    return layers[(layers["macs"] > 0) & (layers["utilization"] > 0) & (layers["compute_s"] > 0)]


@plot("layers")
def plot_roofline(result: ResultData) -> Figure:
    """Each layer's MACs per second against its MACs per DRAM byte, under the chip's roof."""
    layers, npu = _on_array(_with_times(result)), result.study["npu"]
    if layers.empty:
        raise InputError("no layer here has MACs to put on a roofline; try plot_layers")
    memory = "flash" if npu.get("flash") else "dram"  # the one that holds the weights
    name = PART_LABELS[memory]
    bandwidth = parse(npu[memory]["bandwidth"], "B/s") * npu[memory]["efficiency"]
    per_cycle = layers["macs"] / layers["utilization"] / layers["compute_cycles"]
    clocks = {x.get("core"): x.get("clock_hz") for x in result.summary.get("partitions", ())}
    clock_hz = layers["core"].map(clocks) if "core" in layers else parse(npu["clock"], "Hz")
    peaks = np.unique(layer_peaks := per_cycle.round(3) * clock_hz)
    intensity = layers["macs"] / layers[f"{memory}_bytes"]
    known = np.append(intensity[np.isfinite(intensity)], peaks / bandwidth)
    left, edge = min(known.min() / 2, peaks[0] / bandwidth / 30), known.max() * 6
    points = layers.assign(x=intensity.clip(upper=edge), y=layers["macs"] / layers["time_s"])

    figure, axes = subplots(height_in=3.3)
    axes.set(xscale="log", yscale="log", xlabel=f"MACs per {name} byte", ylabel="MACs per second")
    _draw_layers(axes, result, points)
    for peak, dashes in zip(peaks[::-1], cycle(_ROOF_LINES)):
        corners = [left, peak / bandwidth, edge * 2], [left * bandwidth, peak, peak]
        (roof,) = axes.plot(*corners, "-", c=INK)
        if "core" in layers:
            cores = ", ".join(map(str, layers["core"][layer_peaks == peak].unique()))
            roof.set(label=f"core {label(cores)}: {number(peak, 'MAC/s')}", linestyle=dashes)
    peak_rates = " or ".join(number(peak, "MAC/s") for peak in peaks)
    axes.set_title(f"Roof: {number(bandwidth, 'B/s')}, {peak_rates}", fontweight="normal")
    if np.isinf(intensity).any():
        axes.axvline(edge, color=GREY, linestyle=":", linewidth=0.9, label=f"no {name} traffic")
    axes.set_xlim(left, edge * 1.5)
    axes.grid()
    axes.minorticks_off()
    quantity_axis(axes.yaxis, "")
    legend(figure)
    return figure


def _draw_layers(axes: Any, result: ResultData, points: pd.DataFrame) -> None:
    """Like layers share a mark, whose area grows with their share of their stream's time."""
    marks = points.groupby(["stream", "x", "y"], as_index=False, sort=False)["time_s"].sum()
    marks["area"] = 12 + 260 * marks["time_s"] / marks.groupby("stream")["time_s"].transform("sum")
    is_many = len(marks) > _MOST_VECTOR_MARKS
    for index, each in enumerate(stream_series(result)):
        own = marks[marks["stream"].isin(each.names)]
        if len(own):
            look = {"color": each.fill["facecolor"], "marker": line(index)["marker"]}
            look |= {"edgecolors": INK, "linewidths": 0.4, "alpha": 0.85, "zorder": 3}
            axes.scatter(own["x"], own["y"], own["area"], rasterized=is_many, **look)
            axes.scatter([], [], 30, label=each.label, **look)


@plot("layers")
def plot_layers(result: ResultData, streams: list[str] | None = None) -> Figure:
    """Compute time and DRAM time, layer by layer, for these streams or the first four."""
    by_stream = dict(list(_with_times(result).groupby("stream", sort=False)))
    names = streams or list(by_stream)[:_MOST_PANELS]
    if unknown := [name for name in names if name not in by_stream]:
        raise InputError(unknown_name("stream", unknown[0], by_stream))
    figure, panels = subplots(len(names), height_in=0.4 + 1.4 * len(names), squeeze=False)
    for axes, name in zip(panels[:, 0], names, strict=True):
        layers = by_stream[name]
        step = -(-len(layers) // _MOST_STEPS)
        times_s = layers[["compute_s", "moving_s"]].groupby(np.arange(len(layers)) // step).mean()
        edges = np.append(times_s.index * step, len(layers)) - 0.5
        axes.stairs(times_s["compute_s"], edges, fill=True, color=COLOURS[3], label="compute")
        axes.stairs(times_s["moving_s"], edges, color=INK, linestyle="-", label="off-chip traffic")
        axes.set(title=label(name, 60), xlim=edges[[0, -1]], ylabel="time")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.locator_params(axis="y", nbins=4)
        quantity_axis(axes.yaxis, "s")
    panels[-1, 0].set_xlabel("layer")
    legend(figure)
    return figure


@section("Layers", order=58, needs=["layers"])
def layers(result: ResultData) -> Iterator[Block]:
    rows = _with_times(result)
    shaped = set(_on_array(rows)["stream"])
    is_language = any("tokens_per_s" in stream for stream in result.summary["streams"])
    yield (
        "Each network by itself, unprotected, with no weights kept on chip"
        + (", and a language model in its prompt pass. " if is_language else ". ")
        + "A layer is timed as the longer of its compute and its off-chip traffic."
    )
    if shaped:
        yield plot_roofline(result)
        yield (
            "A mark on the slope is bound by memory. One below the roof leaves PEs idle. Larger "
            "marks take more of their network's time. Vector layers have no MACs, and no mark."
        )
    if shapeless := [name for name in rows["stream"].unique() if name not in shaped]:
        yield plot_layers(result, shapeless[:_MOST_PANELS])
    bounds = _BOUNDS | {key: x for key, x in _RARER_BOUNDS.items() if key in rows["bound"].array}
    yield Table(_bounds(rows, bounds), dict.fromkeys(bounds.values(), "%"), most_rows=MOST_SHOWN)
    columns = ["stream", "name", "kind", "compute_s", "moving_s", "utilization", "bound"]
    longest = rows.nlargest(_LONGEST_SHOWN, "time_s")[columns]
    headings = {"name": "layer", "moving_s": "off-chip traffic", "bound": "bound by"}
    yield Details("The longest layers", [Table(longest, {"utilization": "%"}, headings)])


_BOUNDS = {"matrix": "time bound by matrix", "vector": "by vector", "dram": "by DRAM"}
_RARER_BOUNDS = {"array load": "by loading the array", "flash": "by flash", "link": "by links"}


def _bounds(rows: pd.DataFrame, bounds: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {
            "stream": name,
            "layers": len(own),
            "MACs": number(own["macs"].sum() or None, "MAC").removesuffix("MAC"),
            "weights": number(own["weight_bytes"].sum(), "B"),
            **{
                heading: own["time_s"][own["bound"] == bound].sum() / (own["time_s"].sum() or 1)
                for bound, heading in bounds.items()
            },
        }
        for name, own in rows.groupby("stream", sort=False)
    ]
