"""The prompts of a campaign: those that the fault-free model answers correctly."""

from collections.abc import Mapping, Sequence
from typing import Any

from npusim.accuracy.data.prompts import Prompt
from npusim.accuracy.metrics import UNPROTECTED
from npusim.accuracy.models.language.decoding import Generation
from npusim.accuracy.models.language.runner import Backend, Runs
from npusim.base.errors import InputError
from npusim.base.progress import progress

MAX_WRONG_IN_A_ROW = 200
_KEPT_BYTES = 2_000_000_000


class PromptPool:
    """Screens `prompts` in order, only as far as needed, and keeps the runs that fit in memory."""

    def __init__(
        self, backend: Backend, prompts: dict[int, Prompt], most: int, at_once: int
    ) -> None:
        self._backend, self._wording = backend, backend.wording
        self._prompts, self._most, self._at_once = prompts, most, at_once
        self._waiting = list(prompts)[::-1]
        self._wrong_in_a_row = 0
        self._kept: dict[int, Runs] = {}
        self._kept_bytes = 0
        self.correct: list[int] = []

    def turns(self, turns: Sequence[int]) -> list[int]:
        """The prompt of each turn: the correct ones, round and round."""
        wanted = min(max(turns) + 1, self._most)
        with progress("Finding prompts that the model answers", wanted) as report:
            while len(self.correct) < wanted and self._waiting:
                count = max(2 * (wanted - len(self.correct)), self._wrong_in_a_row)
                self._screen(min(count, self._at_once, len(self._waiting)))
                report(min(wanted, len(self.correct)))
        if not self.correct:
            raise InputError(
                f"{self._wording.model.name} answers none of the {self._wrong_in_a_row} prompts "
                "tried correctly, even without faults; try more `new_tokens`, a `template`, or "
                "plain lines, which need no answers",
                key=("accuracy", "data"),
            )
        return [self.correct[turn % len(self.correct)] for turn in turns]

    def healthy_runs(self, numbers: Sequence[int], healthy: Mapping[str, Any]) -> dict[int, Runs]:
        runs = {number: self._kept[number] for number in numbers if number in self._kept}
        lost = [number for number in dict.fromkeys(numbers) if number not in runs]
        runs |= {n: {UNPROTECTED: run} for n, run in zip(lost, self._answer(lost), strict=True)}
        bare = [number for number, each in runs.items() if len(each) == 1]
        for number, each in zip(
            bare,
            self._backend.healthy_runs([runs[x][UNPROTECTED] for x in bare], healthy),
            strict=True,
        ):
            runs[number] = each
            self._keep(number, each)
        return runs

    def _answer(self, numbers: Sequence[int]) -> Sequence[Generation]:
        return self._backend.clean([self._wording.tokens(self._prompts[x]) for x in numbers])

    def _screen(self, count: int) -> None:
        numbers = [self._waiting.pop() for _ in range(count)]
        for number, request in zip(numbers, self._answer(numbers), strict=True):
            prompt = self._prompts[number]
            if prompt.references and not prompt.is_answered_by(self._wording.text(request.answer)):
                self._wrong_in_a_row += 1
            else:
                self.correct.append(number)
                self._wrong_in_a_row = 0
                self._keep(number, {UNPROTECTED: request})
            if self._wrong_in_a_row == MAX_WRONG_IN_A_ROW or len(self.correct) == self._most:
                self._waiting.clear()
                return

    def _keep(self, number: int, runs: Runs) -> None:
        added = _size_bytes(runs) - _size_bytes(self._kept.get(number, {}))
        if self._kept_bytes + added <= _KEPT_BYTES:
            self._kept[number] = runs
            self._kept_bytes += added


def _size_bytes(runs: Runs) -> int:
    return sum(request.size_bytes for request in set(runs.values()))
