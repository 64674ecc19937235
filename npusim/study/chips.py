"""Runs a study on many dies, and reports their spread and yield."""

from collections.abc import Callable
from typing import Any

import numpy as np

from npusim.accuracy.metrics import floor_key
from npusim.accuracy.statistics import rate_with_interval
from npusim.base.errors import InputError
from npusim.base.progress import progress
from npusim.results.frames import frame
from npusim.study.result import Result
from npusim.study.schema import Study

Row = dict[str, Any]
_SPEED = ("throughput_per_s", "latency_mean_s", "latency_p99_s", "completed", "failed", "retries")
_ACCURACY: tuple[str, ...] = (
    "clean",
    "unprotected",
    "protected",
    "sdc_unprotected",
    "sdc_protected",
)
_ACCURACY += ("unharmed_clean", "unharmed_unprotected", "unharmed_protected")
_SPREAD = ("throughput_per_s", "latency_mean_s", *_ACCURACY[1:5], *_ACCURACY[6:])
_CASES = ("unprotected", "protected")
_DEFAULT_FLOOR = 0.99  # of the clean accuracy


def run_chips(study: Study, run_chip: Callable[[Study, int], Result]) -> Result:
    """The first die's result, with `chips` in its summary and among its tables."""
    count = study.chips or 1
    if not study.npu.faults:
        raise InputError(
            "without `npu.faults`, all dies are alike; `system.npus` sets how many work together",
            key=("chips",),
        )
    scores = any(each.accuracy and not each.accuracy.trials for each in study.streams)
    if study.accuracy_floor is not None and not scores:
        raise InputError("no stream scores samples for its `accuracy`", key=("accuracy_floor",))
    first = run_chip(study, 0)
    dies, brief = [_rows(0, first.summary)], study.model_copy(update={"recorded_tasks": 0})
    brief = brief.model_copy(update={"system": study.system.model_copy(update={"fleet": None})})
    with progress("Running chips", count) as report:
        for chip in range(1, count):
            dies.append(_rows(chip, run_chip(brief, chip).summary))
            report(chip + 1)
    first.summary["chips"] = _summary(dies, study.accuracy_floor, first.summary)
    first.tables.add("chips", lambda: frame([row for die in dies for row in die]))
    return first


def _rows(chip: int, summary: Row) -> list[Row]:
    rows = []
    for stream in summary["streams"]:
        row = {"chip": chip, "stream": stream["name"], "stp": summary["stp"]}
        row |= {key: stream[key] for key in (*_SPEED, "expected_hits_per_request")}
        accuracy = stream.get("accuracy", {})
        for key in (each for each in _ACCURACY if each in accuracy):
            low, high = accuracy.get(f"{key}_interval") or (None, None)
            row |= {key: accuracy[key], f"{key}_low": low, f"{key}_high": high}
        rows.append(row)
    return rows


def _summary(dies: list[list[Row]], floor: float | None, first: Row) -> Row:
    streams, passes = [], []
    for own, *rows in zip(first["streams"], *dies, strict=True):
        stream = {"name": rows[0]["stream"]}
        stream |= {key: _spread([row[key] for row in rows]) for key in _SPREAD if key in rows[0]}
        if "protected" in rows[0]:
            clean, *cases = (floor_key(own["accuracy"], each) for each in ("clean", *_CASES))
            stream["floor"] = _DEFAULT_FLOOR * rows[0][clean] if floor is None else floor
            passes.append([[row[case] >= stream["floor"] for row in rows] for case in cases])
            stream |= _yields(np.array(passes[-1]))
        streams.append(stream)
    summary = {"count": len(dies), "stp": _spread([die[0]["stp"] for die in dies])}
    return summary | (_yields(np.all(passes, axis=0)) if passes else {}) | {"streams": streams}


def _yields(passes: np.ndarray) -> Row:
    """From whether each die reaches the floor, unprotected and protected."""
    unprotected, protected = passes
    return {
        **rate_with_interval("yield_unprotected", unprotected.sum(), len(unprotected)),
        **rate_with_interval("yield", protected.sum(), len(protected)),
    }


def _spread(figures: list[float | None]) -> dict[str, float] | None:
    """Over the dies that have the figure: one that completes nothing has no latency."""
    known = np.array([each for each in figures if each is not None], float)
    if not len(known):
        return None
    deviation = known.std(ddof=1) if len(known) > 1 else 0
    spread = known.min(), np.median(known), known.max(), known.mean(), deviation
    return dict(zip(("min", "median", "max", "mean", "std"), map(float, spread), strict=True))
