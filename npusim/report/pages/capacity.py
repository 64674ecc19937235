"""The report of a search for the highest load."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from npusim.base.storage import write_text
from npusim.report.export.capacity_text import WHAT_LOAD_IS, headline, limit_rows
from npusim.report.pages.page import Block, Note, Table, render_page
from npusim.report.style import (
    Figure,
    deadline_line,
    label,
    legend,
    line,
    quantity_axis,
    styled,
    subplots,
)
from npusim.results import capacity_folder
from npusim.results.labels import LABELS, deadline_of

_MOST_STREAMS, _MOST_ACROSS = 6, 3
_TAILS = ("latency_p99_s", "time_to_first_token_p99_s", "time_per_token_p99_s")


def plot_load_curves(summary: dict[str, Any], points: pd.DataFrame) -> Figure:
    """A column for each stream. An overloaded point has no latency, so its curve ends before it."""
    streams = list(points.groupby("stream", sort=False))[:_MOST_STREAMS]
    with styled():
        bands = -(-len(streams) // _MOST_ACROSS)
        across = -(-len(streams) // bands)
        figure, grid = subplots(2 * bands, across, 4.6 * bands, sharex=True, squeeze=False)
        pairs = list(zip(grid[::2].flat, grid[1::2].flat, strict=True))
        for axes in (axes for pair in pairs[len(streams) :] for axes in pair):
            axes.remove()
        for (name, own), (latency, goodput) in zip(streams, pairs, strict=False):
            # A stream without a deadline has no goodput, so all that it completes counts.
            good = own.get("goodput_per_s", own["throughput_per_s"]).fillna(own["throughput_per_s"])
            tail, deadline_s = _tail_of(own)
            for index, (scheduler, found) in enumerate(summary["schedulers"].items()):
                rows = own[own["scheduler"] == scheduler]
                look = line(index) | {"label": label(scheduler), "markersize": 3}
                latency.plot(rows["load"], rows[tail].astype(float), **look)
                goodput.plot(rows["load"], good[rows.index], **look)
                goodput.axvline(found["load"], color=look["color"], linewidth=0.7, alpha=0.6)
            if deadline_s:
                deadline_line(latency.yaxis, deadline_s)
                latency.set_ylim(0, 2 * deadline_s)
            latency.set_ylabel(LABELS[tail].words)
            latency.set_title(label(name))
            latency.set_ylim(bottom=0)
            goodput.set(xlabel="load", xlim=(0, None), ylim=(0, None))
            quantity_axis(latency.yaxis, "s")
            latency.grid(axis="y")
            goodput.grid(axis="y")
            goodput.tick_params(labelbottom=True)
        for _, goodput in pairs[::across]:
            goodput.set_ylabel(LABELS["goodput_per_s"].heading)
        figure.may_wrap(pairs[: len(streams)])
        legend(figure)
    return figure


def _tail_of(rows: pd.DataFrame) -> tuple[str, float]:
    """The first of a stream's times that has a deadline, and that deadline."""
    for tail in _TAILS:
        if (key := deadline_of(tail)) in rows and rows[key].notna().any():
            return tail, rows[key].max()
    return "latency_p99_s", 0


def write_capacity_report(folder: Path) -> Path:
    write_text(folder / capacity_folder.REPORT, _page(*capacity_folder.read(folder)))
    return folder / capacity_folder.REPORT


def _page(summary: dict[str, Any], points: pd.DataFrame) -> str:
    def highest() -> Iterator[Block]:
        yield Table(rows := pd.DataFrame(limit_rows(summary)).fillna(""), most_rows=len(rows))
        yield WHAT_LOAD_IS
        yield from map(Note, summary["notes"])
        if "silicon" in summary:  # 0.1.0 saved none
            yield summary["silicon"]

    def curves() -> Iterator[Block]:
        yield "Upright lines mark each scheduler's highest load. An overloaded run has no p99."
        if points["stream"].nunique() > _MOST_STREAMS:
            yield f"The figure shows the first {_MOST_STREAMS} streams, and capacity.csv has all."
        yield plot_load_curves(summary, points)

    sections = [("Highest load", highest()), ("Latency against load", curves())]
    return render_page("Capacity", headline(summary), sections)
