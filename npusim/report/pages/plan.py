"""The report of a protection plan."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npusim.base.storage import write_text
from npusim.report.export.plan_text import MEASURES, alternative_rows, verdict
from npusim.report.pages.page import Block, Note, Table, render_page
from npusim.report.safety_words import NO_CERTIFICATE, OUTDATED
from npusim.report.style import GREY, Figure, label, legend, line, quantity_axis, styled, subplots
from npusim.report.words import count
from npusim.results.folder import REPORT
from npusim.results.plan_folder import read_summary


def write_plan_report(folder: Path) -> Path:
    summary = read_summary(folder)
    title = f"Protecting {summary['stream']} on {summary['npu']}"
    sections = [
        ("The plan against its alternatives", _check(summary)),
        ("Layers", _layers(summary)),
    ]
    write_text(
        folder / REPORT, render_page(title, f"Scheduled by {summary['scheduler']}", sections)
    )
    return folder / REPORT


def plot_alternatives(summary: dict[str, Any]) -> Figure:
    """What the plan, and each option on every layer, costs and buys. Bars are 95% intervals."""
    with styled():
        made, axes = subplots(height_in=3.2)
        if summary["goal"] is not None:
            axes.axhline(summary["goal"], color=GREY, linestyle="--", linewidth=1, label="goal")
        for at, (row, words) in enumerate(
            zip(summary["alternatives"], alternative_rows(summary), strict=True)
        ):
            style = line(at) | {"linestyle": "none", "markersize": 6 if at else 10}
            axes.vlines(row["throughput_loss"], *row["interval"], color=style["color"])
            axes.plot(
                row["throughput_loss"], row["figure"], label=label(words["protection"]), **style
            )
        axes.set(xlabel="throughput lost", ylabel=MEASURES[summary["measure"]])
        quantity_axis(axes.xaxis, "%")
        if summary["measure"] != "fit":
            quantity_axis(axes.yaxis, "%")
        legend(made)
    return made


def _check(summary: dict[str, Any]) -> Iterator[Block]:
    is_outdated = summary["measure"] == "fit" and "unknown" not in summary
    yield Note(verdict(summary) + f" That verdict doesn't stand. {OUTDATED}" * is_outdated)
    yield plot_alternatives(summary)
    yield Table(alternative_rows(summary))
    if choices := alternative_rows(summary, "memory_choices"):
        yield Table(choices)
    if summary["measure"] == "fit":
        yield Note(NO_CERTIFICATE)
        return
    yield (
        f"Each candidate was tried in {count(summary['planning_inferences'], 'inference')} on "
        f"{count(summary['planning_samples'], 'other sample')}. Throughput is the whole study's "
        "STP; requests and latency are this stream's."
    )
    if "silicon" in summary:  # 0.1.0 saved none
        yield summary["silicon"]
    if summary["checks"] > 1:
        yield Note(
            f"This is plan number {summary['checks']}: each one before it failed the check, and "
            "the next was made stricter. So the checked figure is a little optimistic."
        )


def _layers(summary: dict[str, Any]) -> Iterator[Block]:
    if summary["measure"] != "fit":
        yield (
            "Harm is the share of planning inferences that faults in this layer spoil. The loss "
            "of throughput is with this layer alone protected."
        )
    fractions = ("harm_unprotected", "harm_protected", "throughput_loss")
    yield Table(summary["layers"], dict.fromkeys(fractions, "%"), most_rows=len(summary["layers"]))
