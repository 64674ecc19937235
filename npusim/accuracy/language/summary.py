"""Turns a language model's outcomes into rates."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from npusim.accuracy.intervals import rate_with_interval, wilson
from npusim.accuracy.language.journal import Rows

_PHASES = ("prompt", "decode")
NOT_BLOCK_LINEAR = ("scores", "context", "head", "project_in", "project_out")


class Counts:
    """Trials and SDCs so far. `names` starts with the unprotected arm."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._retries, self._failed = names, 0, 0
        self._trials: Counter[tuple[str, ...]] = Counter()
        self._wrong: Counter[tuple[str, ...]] = Counter()

    def add(self, rows: Rows) -> None:
        for row in rows:
            parts: list[tuple[str, ...]] = [(), (row["phase"],)]
            if row["layer"] not in NOT_BLOCK_LINEAR:
                parts += [("block_linear", *part) for part in parts]
            keys = [(row["protection"], *part) for part in parts]
            self._trials.update(keys)
            self._wrong.update(keys if row["outcome"] == "sdc" else ())
            self._failed += row["outcome"] == "failed" and row["protection"] == self._names[-1]
            self._retries += row["retries"] * (row["protection"] == self._names[-1])

    def widest_interval(self) -> float:
        ends = (wilson(self._wrong[name,], self._trials[name,]) for name in self._names)
        return max(high - low for low, high in ends)

    def _rates(self, *part: str) -> dict[str, Any]:
        plain, guarded = ((name, *part) for name in (self._names[0], self._names[-1]))
        return {
            "trials": self._trials[plain],
            **rate_with_interval("sdc_unprotected", self._wrong[plain], self._trials[plain]),
            **rate_with_interval("sdc_protected", self._wrong[guarded], self._trials[guarded]),
        }

    def _by_phase(self, *part: str) -> dict[str, Any]:
        return self._rates(*part) | {phase: self._rates(*part, phase) for phase in _PHASES}

    def summary(self, clean: Rows) -> dict[str, Any]:
        guarded = [row for row in clean if row["protection"] == self._names[-1]]
        return self._by_phase() | {
            "block_linear": self._by_phase("block_linear"),
            "retries": self._retries,
            "failed": self._failed,
            "prompts": len(guarded),
            "clean_answers_changed": sum(row["outcome"] != "unchanged" for row in guarded),
            "clean_answers_broken": sum(not row["correct"] for row in guarded),
        }


def standing_summary(rows: Rows, has_references: bool) -> dict[str, Any]:
    samples = sum(row["protection"] == "clean" for row in rows)
    correct = Counter(row["protection"] for row in rows if row["correct"])
    last = rows[-1]["protection"]
    return {
        "samples": samples,
        "measure": "accuracy" if has_references else "agreement",
        **rate_with_interval("clean", correct["clean"], samples),
        **rate_with_interval("unprotected", correct["unprotected"], samples),
        **rate_with_interval("protected", correct[last], samples),
        "retries": sum(row["retries"] for row in rows),
    }
