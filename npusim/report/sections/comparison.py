"""The study beside other schedulers, each stream alone, and the bound."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Table
from npusim.report.plotting.streams import stream_series
from npusim.report.style import GREY, Figure, legend, name_rows, subplots, write_beside
from npusim.report.words import cells, is_missing, number
from npusim.results.result import ResultData

_ALIKE = 0.01
_MOST_STREAM_COLUMNS = 4
_COLUMNS = ("stp", "stp_bound", "antt", "matrix_busy", "dram_busy", "power_w")


def _rows(result: ResultData) -> pd.DataFrame:
    rows = result.tables["comparisons"]
    rows = rows[rows["case"] != "unprotected"].astype({"antt": float})
    own = f"{result.summary['scheduler']} (this study)"
    return rows.assign(run=rows["label"].where(rows["case"] != "study", own))


@plot("comparisons")
def plot_comparison(result: ResultData) -> Figure:
    """STP, by stream, with its bound, and ANTT: under other schedulers, and each stream alone."""
    rows = _rows(result)
    runs = rows.drop_duplicates("run").set_index("run")
    figure, (stp, antt) = subplots(
        1, 2, height_in=0.75 + 0.27 * len(runs), sharey=True, width_ratios=[5, 2]
    )
    places, left = np.arange(len(runs)), np.zeros(len(runs))
    for each in stream_series(result):
        shares = rows[rows["stream"].isin(each.names)].groupby("run")["stream_stp"].sum()
        widths = shares.reindex(runs.index, fill_value=0.0).to_numpy()
        stp.barh(places, widths, 0.68, left, label=each.label, **each.fill)
        left = left + widths
    bound = {"facecolor": "white", "edgecolor": GREY, "linewidth": 0.7, "zorder": 0.9}
    stp.barh(places, runs["stp_bound"], 0.68, label="upper bound", **bound)
    antt.barh(places, runs["antt"].fillna(0), 0.68, color=GREY)
    texts = runs["stp"].map(number) + " of " + runs["stp_bound"].map(number)
    write_beside(stp, texts, runs[["stp", "stp_bound"]].max(axis=1), room=1.3)
    write_beside(antt, runs["antt"].map(number), runs["antt"].fillna(0), room=1.4)
    for axes, name in ((stp, "STP (higher is better)"), (antt, "ANTT (lower is better)")):
        name_rows(axes, runs.index)
        axes.set_xlabel(name)
    antt.locator_params(axis="x", nbins=4)
    figure.may_wrap([[stp], [antt]])
    legend(figure)
    return figure


@section("Beside other runs", order=54, needs=["comparisons"])
def comparison(result: ResultData) -> Iterator[Block]:
    runs, has_deadlines = (
        _rows(result).drop_duplicates("run"),
        "deadline_miss_rate" in _rows(result),
    )
    if has_deadlines:
        yield from _tail_blocks(result)
    fair = runs[(runs["case"] == "scheduler") & (runs["label"] == "fair")]
    stp, bound = result.summary["stp"], result.summary["stp_bound"]
    sentence = f"This study reaches {number(stp / bound if bound else None, '%')} of the bound"
    if len(fair) and fair["stp"].iloc[0]:
        ratio = number(stp / fair["stp"].iloc[0], "×")
        sentence += f", and {ratio} the STP of fair, which runs one request at a time"
    yield f"{sentence}."
    if len(result.summary["streams"]) == 1 and _are_alike(runs[["stp", "antt"]].fillna(0)):
        return
    yield plot_comparison(result)
    if not _are_alike(runs[runs["case"] != "alone"][["stp_bound"]]):
        yield (
            "The bounds differ because the work does: a scheduler changes how requests are "
            "batched, and one that interleaves them must divide the buffer among their activations."
        )
    yield Table([{"run": x["run"], **cells(x, _COLUMNS)} for x in runs.to_dict("records")])
    if not has_deadlines:
        yield from _tail_blocks(result)


def _tail_blocks(result: ResultData) -> Iterator[Block]:
    rows = _rows(result)
    if len(result.summary["streams"]) <= _MOST_STREAM_COLUMNS and rows["completed"].any():
        misses = ", and its share of missed deadlines" if "deadline_miss_rate" in rows else ""
        yield f"The 99th percentile of each stream's latency{misses}:"
        names = {stream["name"]: stream["name"] for stream in result.summary["streams"]}
        yield Table(_tails(rows), headings={"": "run", **names})


def _are_alike(figures: pd.DataFrame) -> bool:
    return bool((figures.max() <= (1 + _ALIKE) * figures.min()).all())


def _tails(rows: pd.DataFrame) -> list[dict[str, str]]:
    by_run: dict[str, dict[str, str]] = {}
    for row in rows.to_dict("records"):
        cell = "overloaded" if row.get("overloaded") is True else number(row["latency_p99_s"], "s")
        if not is_missing(row.get("deadline_miss_rate")):
            cell += f", {number(row['deadline_miss_rate'], '%')} missed"
        by_run.setdefault(row["run"], {"": row["run"]})[row["stream"]] = cell
    return list(by_run.values())
