"""Language models: the answers that faults corrupt."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from npusim.accuracy.statistics import wilson
from npusim.base.errors import InputError, unknown_name
from npusim.report.catalogue import plot, section
from npusim.report.pages.page import Block, Details, Note, Table
from npusim.report.style import GREY, Figure, fill, label, legend, quantity_axis, subplots
from npusim.report.words import MISSING, count, number, rate
from npusim.results.result import ResultData

_LAYER_ORDER = ("q", "k", "v", "scores", "context", "o", "router", "gate", "up", "down", "head")
_AXES = {
    "phase": "Faulty pass",
    "layer": "Faulty layer",
    "bit": "Highest flipped bit",
    "token": "Token being generated (0 is the prompt pass)",
}
_WHISKERS = {"fmt": "o", "markersize": 2, "capsize": 2, "color": GREY, "linewidth": 0.8}
_MOST_SERIES, _TOKEN_BINS, _EXAMPLES = 8, 8, 4


@section("Corrupted answers", order=42, needs=["language_trials"])
def corrupted_answers(result: ResultData) -> Iterator[Block]:
    yield (
        "A trial is a silent data corruption (SDC) if its text no longer holds the right answer, "
        "and a healthy chip with the same protections wouldn't give it. Intervals are 95%, for "
        "these prompts."
    )
    streams = [each for each in result.summary["streams"] if "decode" in each.get("accuracy", {})]
    yield Table([row for each in streams for row in _rates(each["name"], each["accuracy"])])
    yield plot_sdc(result)
    for stream in streams:
        accuracy = stream["accuracy"]
        if accuracy["clean_answers_changed"]:
            yield Note(
                f"{stream['name']}: with no fault at all, the protections change "
                f"{accuracy['clean_answers_changed']} of {count(accuracy['prompts'], 'answer')}, "
                f"and make {accuracy['clean_answers_broken']} wrong."
            )
        if examples := _examples(result, stream["name"]):
            yield Details(f"Examples from {stream['name']}", examples)


def _rates(name: str, accuracy: dict[str, Any]) -> Iterator[dict[str, Any]]:
    parts = {
        "anywhere": accuracy,
        "prompt pass": accuracy["prompt"],
        "later tokens": accuracy["decode"],
        "later tokens, blocks' linear layers": accuracy["block_linear"]["decode"],
    }
    for where, part in parts.items():
        before, after = part["sdc_unprotected"], part["sdc_protected"]
        yield {
            "Stream": name,
            "Fault": f"{accuracy['fault_model']}, {where}",
            "Trials": part["trials"],
            "SDC unprotected": rate(part, "sdc_unprotected"),
            "SDC protected": rate(part, "sdc_protected"),
            "Removed": number(1 - after / before, "%") if before else MISSING,
        }


def _examples(result: ResultData, stream: str) -> list[Block]:
    trials, answers = (result.tables[name] for name in ("language_trials", "answers"))
    trials, answers = trials[trials.stream == stream], answers[answers.stream == stream]
    is_plain = trials.protection == "unprotected"
    clean = answers[answers.protection == "unprotected"].set_index("prompt")
    guarded = trials[~is_plain].drop_duplicates("trial", keep="last").set_index("trial")
    corrupted = trials[is_plain & ~trials.correct]
    is_repaired = corrupted.trial.isin(guarded.index[guarded.correct])
    blocks: list[Block] = []
    for title, some in (
        ("Repaired", corrupted[is_repaired]),
        ("Corrupted", corrupted[~is_repaired]),
    ):
        rows = [
            {
                "Trial": f"{clean.question[each.prompt]}\n{_fault(each)}",
                "No fault": clean.text[each.prompt],
                "Unprotected": each.text,
                **({"Protected": guarded.text[each.trial]} if len(guarded) else {}),
            }
            for each in some.drop_duplicates("prompt").head(_EXAMPLES).itertuples()
        ]
        blocks += [f"{title}:", Table(rows)] if rows else []
    return blocks


def _fault(trial: Any) -> str:
    block = "" if trial.layer == "head" else f" of block {trial.block}"
    change = f"{trial.clean_value:.3g} → {trial.faulty_value:.3g}"
    return f"Trial {trial.trial}, token {trial.token}: {change} in {trial.layer}{block}"


@section("Answers on the faulty chip", order=44, needs=["answers"])
def standing_answers(result: ResultData) -> Iterator[Block]:
    answers = result.tables["answers"]
    sampled = answers[answers.stream.isin(answers.stream[answers.protection == "clean"])]
    texts = sampled.pivot(
        index=["stream", "prompt", "question"], columns="protection", values="text"
    )
    if len(changed := texts[texts.nunique(axis=1) > 1]):
        yield "Answers that the chip's standing faults changed:"
        yield Table(changed.reset_index().drop(columns="prompt"), most_rows=2 * _EXAMPLES)


@plot("language_trials")
def plot_sdc(result: ResultData, by: str | None = None) -> Figure:
    """SDC rates under each protection, by `phase`, `layer`, `bit` or `token`; by default, all."""
    if by is not None and by not in _AXES:
        raise InputError(unknown_name("column", by, _AXES))
    keys = [by] if by else list(_AXES)
    trials = result.tables["language_trials"]
    series = _series(trials)
    figure, panels = subplots(len(keys), height_in=3 if by else 7.5, squeeze=False)
    for key, axes in zip(keys, panels.flat, strict=True):
        _bars(axes, series, _classes(trials, key))
        axes.set(xlabel=_AXES[key], ylabel="SDC rate", ylim=(0, None))
        quantity_axis(axes.yaxis, "%")
    legend(figure)
    return figure


def _series(trials: pd.DataFrame) -> dict[str, pd.Series]:
    """Whether each trial was an SDC. Streams that met the same faults share an unprotected bar."""
    plain: dict[str, pd.DataFrame] = {}
    series = {}
    is_plain, columns = trials.protection == "unprotected", ["moment_s", "mask", "text"]
    for stream, rows in trials[is_plain].groupby("stream", sort=False):
        met = rows[columns].reset_index(drop=True)
        if not any(met.equals(other) for other in plain.values()):
            plain[stream], series[stream, "unprotected"] = met, rows.outcome == "sdc"
    for key, rows in trials[~is_plain].groupby(["stream", "protection"], sort=False):
        series[key] = rows.outcome == "sdc"
    is_distinct = len({protection for _, protection in series}) == len(series)
    return {
        label(protection) if is_distinct else f"{label(stream)}: {label(protection)}": wrong
        for (stream, protection), wrong in list(series.items())[:_MOST_SERIES]
    }


def _classes(trials: pd.DataFrame, key: str) -> pd.Series:
    if key == "token":
        last = int(trials.token.max())
        width = max(1, -(-last // _TOKEN_BINS))
        spans = [(0, 0), *((at, min(at + width - 1, last)) for at in range(1, last + 1, width))]
        names = [str(first) if first == end else f"{first}–{end}" for first, end in spans]
        return pd.cut(trials.token, [-1, *(end for _, end in spans)], labels=names)
    values = trials[key].astype(object).replace({"prompt": "prompt pass", "decode": "later tokens"})
    order = {name: at for at, name in enumerate(("prompt pass", *_LAYER_ORDER))}
    found = sorted(set(values), key=lambda each: (order.get(each, len(order)), each))
    return values.astype(pd.CategoricalDtype(found))


def _bars(axes: Any, series: dict[str, pd.Series], classes: pd.Series) -> None:
    names, width = classes.cat.categories, 0.8 / len(series)
    for index, (name, wrong) in enumerate(series.items()):
        counts = wrong.groupby(classes, observed=False).agg(["sum", "size"])
        met = np.flatnonzero(counts["size"])
        wrongs, totals = counts.to_numpy()[met].T
        rates, ends = wrongs / totals, np.array(list(map(wilson, wrongs, totals))).T
        places = met + (index + 0.5) * width - 0.4
        axes.bar(places, rates, width, label=name, **fill(index))
        axes.errorbar(places, rates, abs(ends - rates), **_WHISKERS)
    axes.set_xticks(range(len(names)), list(map(str, names)))
    axes.grid(axis="y")
