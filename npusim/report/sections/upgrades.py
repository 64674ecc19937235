"""What a quarter more of each resource would buy."""

from collections.abc import Iterator
from typing import Any

from npusim.report.advice import Row, ranked
from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Table
from npusim.report.style import COLOURS, INK, Figure, name_rows, quantity_axis, subplots
from npusim.report.words import cells
from npusim.results.result import ResultData

_GAINS = {
    "work": "more work a second",
    "latency": "less mean latency",
    "deadline_miss_rate": "fewer missed deadlines",
}
_CHANGES = {"work": "work a second", "latency": "mean latency"}
_VALUES = ("deadline_miss_rate", "time_to_first_token_s", "time_per_token_s", "power_w", "area_mm2")


@plot("upgrades")
def plot_upgrades(result: ResultData) -> Figure:
    """What a quarter more of each resource buys, in the figure that the study asks about."""
    figure, gains = ranked(result.tables["upgrades"].to_dict("records"))
    made, axes = subplots(height_in=0.7 + 0.22 * len(gains))
    shares = [round(gain, 3) + 0.0 for gain, _ in gains]
    axes.barh(range(len(gains)), shares, 0.68, color=COLOURS[0])
    for at, share in enumerate(shares):
        beside = {"xytext": (4, 0), "textcoords": "offset points", "va": "center_baseline"}
        axes.annotate(f"{share:.1%}".replace("-", "−"), (max(0, share), at), **beside)
    axes.axvline(0, color=INK, linewidth=0.8)
    name_rows(axes, [row["resource"] for _, row in gains])
    axes.set_xlim(1.1 * min([0, *shares]), 1.2 * max([0.25, *shares]))
    axes.set_xlabel(f"{_GAINS[figure]}, with a quarter more")
    quantity_axis(axes.xaxis, "%")
    return made


def _cells(row: Row, base: Row) -> dict[str, Any]:
    setting = "" if row is base else f"{row['key']}: {row['value']}"
    changes = {"a quarter more": row["resource"], "setting": setting}
    for key, heading in _CHANGES.items():
        if key in row and (key != "work" or base["has_backlog"]):
            changes[heading] = "" if row is base else f"{round(row[key] - 1, 3) + 0.0:+.1%}"
    return changes | cells(row, _VALUES)


@section("What to change next", order=20, needs=["upgrades"])
def upgrades(result: ResultData) -> Iterator[Block]:
    rows = result.tables["upgrades"].to_dict("records")
    base, share = rows[0], rows[0]["share_of_run"]
    length = f", over the first {share:.0%} of the run" if share < 0.995 else ""
    yield f"The study was run again with a quarter more of one resource at a time{length}."
    yield plot_upgrades(result)
    yield Table([_cells(row, base) for row in (base, *(row for _, row in ranked(rows)[1]))])
    if len(result.summary["streams"]) > 1:
        yield (
            "Work counts each completed request as its standalone time on the chip as it is. "
            "Latency is the geometric mean over the streams that keep up with their arrivals, and "
            "misses are those of the stream that misses most."
        )
