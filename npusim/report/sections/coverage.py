"""A model under single faults: what each protection notices, and what gets through."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Note, Table
from npusim.report.style import (
    INK,
    Figure,
    fill,
    label,
    legend,
    name_rows,
    quantity_axis,
    subplots,
    write_beside,
)
from npusim.report.words import count, number, rate
from npusim.results.result import ResultData

_MOST_ROWS = 24
_COUNTS = ("harmful_detected", "harmful_undetected", "harmless_detected", "harmless_undetected")


@plot("coverage")
def plot_coverage(result: ResultData) -> Figure:
    """The harmful faults that each protection detects, and the wrong answers that remain."""
    rows = result.tables["coverage"][:_MOST_ROWS]
    names, places = rows["protection"].map(label), np.arange(len(rows))
    if rows["stream"].nunique() > 1:
        names = rows["stream"].map(label) + ": " + names
    figure, (found, left) = subplots(1, 2, height_in=0.8 + 0.3 * len(rows), sharey=True)
    detected, missed = (rows[key] / rows["trials"] for key in _COUNTS[:2])
    found.barh(places, detected, 0.68, label="harmful and detected", **fill(0))
    found.barh(places, missed, 0.68, detected, label="harmful and undetected", **fill(4))
    coverage = rows["diagnostic_coverage"].astype(float)
    write_beside(found, [f"{number(x, '%')} covered" for x in coverage], detected + missed, 1.45)
    spread = np.maximum(0, [rows["sdc"] - rows["sdc_low"], rows["sdc_high"] - rows["sdc"]])
    left.barh(places, rows["sdc"], 0.68, xerr=spread, error_kw={"ecolor": INK, "lw": 1}, **fill(1))
    write_beside(left, [number(each, "%") for each in rows["sdc"]], rows["sdc_high"], 1.2)
    for axes, title in ((found, "faults that are harmful"), (left, "wrong answers delivered")):
        name_rows(axes, names, most=None)
        axes.set_xlabel(title)
        axes.locator_params(axis="x", nbins=5)
        quantity_axis(axes.xaxis, "%")
    legend(figure)
    return figure


@section("Single faults", order=34, needs=["coverage"])
def single_faults(result: ResultData) -> Iterator[Block]:
    rows = result.tables["coverage"]
    yield (
        "Each trial flips bits in one value of one layer on the array, on top of the die's "
        "standing faults. An SDC is a wrong answer, delivered, that a healthy chip with the same "
        "protections wouldn't give. A fault is harmful if it causes one without protection, and "
        "diagnostic coverage is the share of those that raise an alarm. FIT counts upsets of live "
        "partial sums. Intervals are 95%. A harmful fault is prevented if the right answer is "
        "still delivered."
    )
    yield plot_coverage(result)
    yield Table(list(map(_figures, rows.to_dict("records"))))
    headings = {key: key.replace("_", ", ") for key in _COUNTS}
    yield Table(rows[["stream", "protection", *_COUNTS, "failed"]], headings=headings)
    if "residual_fit" not in rows:
        yield "Give the chip's soft-error rate as npu.fit to get the residual FIT."
    for row in rows[rows["false_alarms"] + rows["clean_answers_changed"] > 0][
        :_MOST_ROWS
    ].itertuples():
        yield Note(
            f"{row.stream}: with no fault at all, {row.protection} raises an alarm on "
            f"{number(row.false_alarms, '%')} of the requests, and changes "
            f"{count(row.clean_answers_changed, 'answer')}. Neither counts above."
        )


def _figures(row: dict[str, Any]) -> dict[str, Any]:
    def with_interval(key: str) -> str:
        value = None if pd.isna(row[key]) else row[key]
        return rate({key: value, f"{key}_interval": (row[f"{key}_low"], row[f"{key}_high"])}, key)

    figures = {
        "stream": row["stream"],
        "protection": row["protection"],
        "SDC": with_interval("sdc"),
        "diagnostic coverage": with_interval("diagnostic_coverage"),
        **{
            x.replace("_", " "): with_interval(x) for x in ("prevented", "only_noticed") if x in row
        },
        "mean time to detect": number(row["time_to_detect_mean_s"], "s"),
        "longest": number(row["time_to_detect_max_s"], "s"),
    }
    if not pd.isna(row.get("residual_fit")):
        fit, low, high = (number(row[f"residual_fit{end}"]) for end in ("", "_low", "_high"))
        figures["busy array's residual FIT"] = f"{fit} ({low}–{high})"
    return figures
