"""What FAWS moved, and how its search went."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from matplotlib import ticker

from npusim.base.errors import InputError, unknown_name
from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Table
from npusim.report.style import GREY, INK, Figure, label, legend, line, quantity_axis, subplots
from npusim.results.result import ResultData

if TYPE_CHECKING:
    from pandas import DataFrame


_MOST_CURVES = 4
_WHEN = {"before": "As placed", "after": "After FAWS"}


def _harm(result: ResultData) -> "DataFrame":
    """By stream and layer, worst first. Harm is hits times sensitivity, where that is known."""
    rows = result.tables["faws_rows"]
    sensitivity = rows["sensitivity"].astype(float)
    rows = rows.assign(**{f"harm_{when}": rows[f"hits_{when}"] * sensitivity for when in _WHEN})
    keys = [f"{what}_{when}" for what in ("hits", "harm") for when in _WHEN]
    totals = rows.groupby(["stream", "layer"], sort=False)[keys].sum(min_count=1)
    return totals.sort_values(["harm_before", "hits_before"], ascending=False).reset_index()


@plot("faws_rows")
def plot_faws(result: ResultData, layer: str | None = None, stream: str | None = None) -> Figure:
    """A layer's rows over the columns that compute them; by default, the layer most at risk."""
    layers = _harm(result)
    for what, name in (("stream", stream), ("layer", layer)):
        if name is not None and name not in set(layers[what]):
            raise InputError(unknown_name(what, name, layers[what]))
        layers = layers if name is None else layers[layers[what] == name]
    first, rows = layers.iloc[0], result.tables["faws_rows"]
    rows = rows[(rows["stream"] == first["stream"]) & (rows["layer"] == first["layer"])]
    is_measured = bool(rows["sensitivity"].notna().all())
    rows = rows.assign(height=rows["sensitivity"] if is_measured else 1.0).astype({"height": float})
    figure, grid = subplots(4, height_in=4, sharex=True, height_ratios=(5, 1, 5, 1))
    grid[2].sharey(grid[0])
    most = rows[["hits_before", "hits_after"]].max(axis=None) or 1
    for (when, title), bars, strip in zip(_WHEN.items(), grid[::2], grid[1::2], strict=True):
        drawn = _columns(bars, strip, rows, when, most)
        bars.set_title(f"{title}: {label(first['layer'])} of {label(first['stream'])}")
        bars.set_ylabel("sensitivity" if is_measured else "rows")
    grid[-1].set_xlabel("column of PEs")
    grid[-1].xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    figure.colorbar(drawn, ax=grid, label="hits on a row, in one request", format="{x:.2g}")
    return figure


def _columns(bars: Any, strip: Any, rows: "DataFrame", when: str, most: float) -> Any:
    """The sensitivity that each column holds, above how often its rows are hit."""
    width = rows[["col_before", "col_after"]].max(axis=None) + 1
    by_column = rows.groupby(f"col_{when}")
    heights = by_column["height"].sum().reindex(range(width), fill_value=0)
    bars.stairs(heights, [each - 0.5 for each in range(width + 1)], fill=True, color=GREY, ec=INK)
    strip.set_yticks([])
    hits = by_column[f"hits_{when}"].mean().reindex(range(width))
    return strip.imshow([hits], vmin=0, vmax=most, aspect="auto", interpolation="none")


@plot("faws_search")
def plot_faws_search(result: ResultData) -> Figure:
    """The genetic algorithm's best and mean accuracy, on the samples that it searched on."""
    figure, axes = subplots()
    curves = list(result.tables["faws_search"].groupby(["stream", "layer"], sort=False))
    for index, ((_, layer), rows) in enumerate(curves[:_MOST_CURVES]):
        for key, dashes in (("best", "-"), ("mean", ":")):
            style = line(index) | {"linestyle": dashes, "markevery": 0.1}
            axes.plot(rows["generation"], rows[key], label=f"{label(layer)}, {key}", **style)
    axes.set(xlabel="generation", ylabel="accuracy on the search samples")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    quantity_axis(axes.yaxis, "%")
    legend(figure)
    return figure


@section("FAWS", order=22, needs=["faws_rows"])
def faws(result: ResultData) -> Iterator[Block]:
    totals = _harm(result).dropna(axis=1, how="all")
    yield (
        "A row's sensitivity is the probability that one hit in it takes from the clean answer, "
        "and a layer's harm is its rows' hits in one request times their sensitivities."
        if "harm_before" in totals
        else "No sensitivities were measured, so all rows count alike. Hits are of one request."
    )
    yield plot_faws(result)
    yield Table(totals)
    if result.has("faws_search"):
        yield plot_faws_search(result)
