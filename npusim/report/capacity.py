"""Shows a search for the highest load, and MLPerf's scenarios."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.report.text import table_text
from npusim.report.words import number, printable
from npusim.results import capacity_folder
from npusim.storage import write_text

if TYPE_CHECKING:
    from pandas import DataFrame

    from npusim.report.page import Block
    from npusim.report.style import Figure

_MOST_STREAMS, _MOST_ACROSS = 6, 3
# Each column's key, heading and unit.
_AT_THE_LIMIT = (
    ("rate_per_s", "per second", ""),
    ("latency_p50_s", "median", "s"),
    ("latency_p99_s", "p99", "s"),
    ("time_to_first_token_p99_s", "first token p99", "s"),
    ("deadline_s", "deadline", "s"),
    ("deadline_miss_rate", "missed", "%"),
)
_SCENARIOS = (
    ("single_stream_p90_s", "single stream p90", "s"),
    ("multi_stream_p99_s", "multi-stream p99", "s"),
    ("server_queries_per_s", "server queries/s", ""),
    ("server_deadline_s", "within", "s"),
    ("offline_samples_per_s", "offline samples/s", ""),
    ("offline_tokens_per_s", "offline tokens/s", ""),
)
_LOAD = (
    "Load is requests a second × standalone time, summed over the streams. With random arrivals, "
    "another `seed` moves the answer by a few percent."
)


def capacity_text(summary: dict[str, Any]) -> str:
    return _text(_headline(summary), _limit_rows(summary), [_LOAD, *summary["notes"]], left=2)


def scenarios_text(summary: dict[str, Any]) -> str:
    rows = [{"stream": each["name"], **_cells(each, _SCENARIOS)} for each in summary["streams"]]
    return _text(f"{summary['npu']}: MLPerf's scenarios, each stream alone", rows, summary["notes"])


def _text(headline: str, rows: list[dict[str, str]], notes: list[str], left: int = 1) -> str:
    remarks = "\n".join(textwrap.fill(printable(note), 100) for note in notes)
    return "\n\n".join(filter(None, [printable(headline), table_text(rows, left), remarks]))


def _headline(summary: dict[str, Any]) -> str:
    share = f"{summary['percentile']:g}%"
    return (
        f"{summary['npu']}: the highest load at which {share} of each stream's requests are on time"
    )


def _cells(figures: dict[str, Any], columns: Any) -> dict[str, str]:
    return {heading: number(figures[key], unit) for key, heading, unit in columns if key in figures}


def _limit_rows(summary: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "scheduler": name if at == 0 else "",
            "stream": stream.get("stream", ""),
            "load": number(found["load"]) if at == 0 else "",
            **_cells(stream, _AT_THE_LIMIT),
        }
        for name, found in summary["schedulers"].items()
        for at, stream in enumerate(found["streams"] or [{}])
    ]


def plot_load_curves(summary: dict[str, Any], points: "DataFrame") -> "Figure":
    """A column for each stream. An overloaded point has no latency, so its curve ends before it."""
    from npusim.report.style import GREY, label, legend, line, quantity_axis, styled, subplots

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
            for index, (scheduler, found) in enumerate(summary["schedulers"].items()):
                rows = own[own["scheduler"] == scheduler]
                look = line(index) | {"label": label(scheduler), "markersize": 3}
                latency.plot(rows["load"], rows["latency_p99_s"].astype(float), **look)
                goodput.plot(rows["load"], good[rows.index], **look)
                goodput.axvline(found["load"], color=look["color"], linewidth=0.7, alpha=0.6)
            if (deadline_s := own["deadline_s"].max() if "deadline_s" in own else 0) > 0:
                latency.axhline(deadline_s, color=GREY, linewidth=1, label="deadline")
                latency.set_ylim(0, 2 * deadline_s)
            latency.set_title(label(name))
            latency.set_ylim(bottom=0)
            goodput.set(xlabel="load", xlim=(0, None), ylim=(0, None))
            quantity_axis(latency.yaxis, "s")
            latency.grid(axis="y")
            goodput.grid(axis="y")
            goodput.tick_params(labelbottom=True)
        for latency, goodput in pairs[::across]:
            latency.set_ylabel("p99 latency")
            goodput.set_ylabel("on time, per second")
        legend(figure)
    return figure


def write_capacity_report(folder: Path) -> Path:
    write_text(folder / capacity_folder.REPORT, _page(*capacity_folder.read(folder)))
    return folder / capacity_folder.REPORT


def _page(summary: dict[str, Any], points: "DataFrame") -> str:
    import pandas as pd

    from npusim.report.page import Note, Table, render_page

    def highest() -> Iterator["Block"]:
        yield Table(rows := pd.DataFrame(_limit_rows(summary)).fillna(""), most_rows=len(rows))
        yield _LOAD
        yield from map(Note, summary["notes"])

    def curves() -> Iterator["Block"]:
        yield "Upright lines mark each scheduler's highest load. An overloaded run has no p99."
        if points["stream"].nunique() > _MOST_STREAMS:
            yield f"The figure shows the first {_MOST_STREAMS} streams, and capacity.csv has all."
        yield plot_load_curves(summary, points)

    sections = [("Highest load", highest()), ("Latency against load", curves())]
    return render_page("Capacity", _headline(summary), sections)
