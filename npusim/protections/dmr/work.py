"""DMR's attempts. Its tasks and its vote are those of every voting scheme."""

from typing import ClassVar

from npusim.protections.redundancy.vote_odds import Attempt
from npusim.protections.redundancy.voting import Voting


class Dmr(Voting):
    """Runs each layer twice. Each retry adds one run, until two agree on every element.

    The third run is the first retry, so `retries: 0` only detects.
    """

    kind: str = "dmr"
    ignores_timing: ClassVar[bool] = True
    replicas: ClassVar[int] = 2

    def attempt(self, number: int) -> Attempt:
        return (
            Attempt(range(number + 1, number + 2), keeps_votes=True)
            if number
            else Attempt(range(2))
        )
