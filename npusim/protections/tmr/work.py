"""TMR's attempts. Its tasks and its vote are those of every voting scheme."""

from typing import ClassVar, Literal

from npusim.protections.redundancy.vote_odds import Attempt
from npusim.protections.redundancy.voting import Voting


class Tmr(Voting):
    """Runs each layer three times on one fetch of its weights, and takes each element's majority.

    After Giem et al., Online Fault Tolerance with Kokkos Resilient Execution Spaces.
    """

    kind: str = "tmr"
    ignores_timing: ClassVar[bool] = True
    replicas: ClassVar[int] = 3

    retry: Literal["unsettled", "whole"] = "unsettled"
    """A retry's three new replicas decide only the elements that had no majority, or all again."""

    def attempt(self, number: int) -> Attempt:
        return Attempt(range(3 * number, 3 * number + 3), keeps_winners=self.retry == "unsettled")
