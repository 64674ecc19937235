"""The vote on real values. Replicas differ only where they are hit, so only there is it held."""

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from npusim.accuracy.hooks import NO_ERRORS, Errors
from npusim.compiler.placement import Placement
from npusim.protections.redundancy.execution import Checker, are_equal, conclude, running_rows

if TYPE_CHECKING:
    from npusim.accuracy.datapath import LayerRun
    from npusim.protections.redundancy.voting import Voting


def rows_of(run: "LayerRun", at: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.bincount(at // run.row_size))


class Ballot(Checker):
    def __init__(self, voting: "Voting") -> None:
        self._voting = voting

    def execute(self, run: "LayerRun", placement: Placement) -> Errors:
        if not run.flaws and run.flips is None:
            return NO_ERRORS
        voting, placements = self._voting, self._voting.placements(placement)
        rows, kept = running_rows(run), list[Errors]()
        for number in range(voting.retries + 1):
            attempt = voting.attempt(number)
            replicas = [run.execute(placements[each], each, rows) for each in attempt.runs]
            if not number or not attempt.keeps_winners:
                at, votes = np.unique(np.concatenate([each.at for each in replicas])), []
            if not number and not len(at):
                return NO_ERRORS
            clean = run.clean(at)
            votes = votes if attempt.keeps_votes else []
            votes += [_values_at(at, clean, each) for each in replicas]
            winners, is_settled = self.elect(votes)
            if not number:
                noticed = rows_of(run, at[~self._are_unanimous(votes)])
            rows = rows_of(run, at[~is_settled])
            if not voting.attempt(number + 1).keeps_winners:
                is_settled = ~np.isin(at // run.row_size, rows)
            won = is_settled & (winners != clean)
            kept.append(Errors(at[won], winners[won]))
            if not len(rows) or number == voting.retries:
                break
            run.count("retries", rows)
            at, votes = at[~is_settled], [each[~is_settled] for each in votes]
        return conclude(run, kept, noticed, rows)

    def exposed(self, run: "LayerRun", placement: Placement) -> tuple[Placement, int]:
        first = self._voting.placements(placement)[0]
        errors = run.execute(first)
        return first, int(np.count_nonzero(~self.agree(errors.values, run.clean(errors.at))))

    def elect(self, votes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each element's winner, and whether it has one. An equal pair beats a merely close one."""
        winners, is_settled = votes[0].copy(), np.zeros(len(votes[0]), bool)
        for test in (are_equal,) if self._voting.is_exact else (are_equal, self.agree):
            for first, second in combinations(votes, 2):
                wins = test(first, second) & ~is_settled
                np.copyto(winners, first, where=wins)
                is_settled |= wins
        return winners, is_settled

    def agree(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if self._voting.is_exact:
            return are_equal(first, second)
        with np.errstate(all="ignore"):  # faults make infinities
            return are_equal(first, second) | self._voting.agree(first, second)

    def _are_unanimous(self, votes: Sequence[np.ndarray]) -> np.ndarray:
        return np.all([self.agree(*pair) for pair in combinations(votes, 2)], axis=0)


def _values_at(at: np.ndarray, clean: np.ndarray, replica: Errors) -> np.ndarray:
    """One replica's accumulators at these sorted positions."""
    values = clean.copy()
    if len(at):
        places = np.minimum(np.searchsorted(at, replica.at), len(at) - 1)
        is_there = at[places] == replica.at
        values[places[is_there]] = replica.values[is_there]
    return values
