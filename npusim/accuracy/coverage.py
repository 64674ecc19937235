"""Turns a classifier's single-fault trials into rates, diagnostic coverage and FIT."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from npusim.accuracy.intervals import wilson

if TYPE_CHECKING:
    from pandas import DataFrame

UNPROTECTED = "unprotected"


def widest_interval(parts: "Sequence[DataFrame]") -> float:
    """Each part holds some trials under one set of protections."""
    wrong, trials = Counter[str](), Counter[str]()
    for part in parts:
        name = part["protection"].iloc[0]
        wrong[name] += int(part["wrong"].sum())
        trials[name] += len(part)
    return max(high - low for low, high in (wilson(wrong[name], trials[name]) for name in trials))


def coverage_rows(trials: "DataFrame", fit: float | None) -> list[dict[str, Any]]:
    """One for each set of protections. A fault is harmful if it changes the unprotected answer.

    `fit` is the rate of the faults that the trials stand for.
    """
    rows = []
    for name, own in trials.groupby("protection", observed=True):
        harmful, detected, delays_s = own["harmful"], own["detected"], own["time_to_detect_s"]
        row = {
            "protection": name,
            "trials": len(own),
            "harmful_detected": int((harmful & detected).sum()),
            "harmful_undetected": int((harmful & ~detected).sum()),
            "harmless_detected": int((~harmful & detected).sum()),
            "harmless_undetected": int((~harmful & ~detected).sum()),
            **_rate("sdc", own["wrong"].sum(), len(own)),
            **_rate("detected", detected.sum(), len(own)),
            **_rate("diagnostic_coverage", (harmful & detected).sum(), harmful.sum()),
            **_rate("false_alarms", own["false_alarm"].sum(), len(own)),
            "time_to_detect_mean_s": float(delays_s.mean()) if delays_s.count() else None,
            "time_to_detect_max_s": float(delays_s.max()) if delays_s.count() else None,
            "retries": int(own["retries"].sum()),
            "failed": int(own["failed"].sum()),
            "clean_answers_changed": own["sample"][own["clean_answer_changed"]].nunique(),
        }
        if fit:
            row |= {f"residual_fit{end}": fit * row[f"sdc{end}"] for end in ("", "_low", "_high")}
        rows.append(row)
    return rows


def _rate(name: str, count: int, total: int) -> dict[str, float | None]:
    low, high = wilson(int(count), int(total))
    return {
        name: int(count) / int(total) if total else None,
        f"{name}_low": low,
        f"{name}_high": high,
    }


def summarise(rows: list[dict[str, Any]], trials: "DataFrame") -> dict[str, Any]:
    """The first row is the unprotected one, and the last has all the protections."""
    plain, guarded = _with_intervals(rows[0]), _with_intervals(rows[-1])
    summary = {"trials": guarded["trials"], "samples": trials["sample"].nunique()}
    for end in ("", "_interval"):
        summary[f"sdc_unprotected{end}"] = plain[f"sdc{end}"]
        summary[f"sdc_protected{end}"] = guarded.pop(f"sdc{end}")
        if "residual_fit" in plain:
            summary[f"unprotected_fit{end}"] = plain[f"residual_fit{end}"]
    return summary | {key: value for key, value in guarded.items() if key != "protection"}


def _with_intervals(row: dict[str, Any]) -> dict[str, Any]:
    """A table has a column for each end of an interval, and a summary has the pair."""
    figures = dict(row)
    for name in [key.removesuffix("_low") for key in row if key.endswith("_low")]:
        figures[f"{name}_interval"] = [figures.pop(f"{name}_low"), figures.pop(f"{name}_high")]
    return figures
