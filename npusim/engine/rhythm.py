"""When a background source's jobs come, and sums over those that have run."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self


class Rhythm(NamedTuple):
    """`pieces` jobs in each period. Each comes in the middle of its interval, so that a run of
    any length gets its fair number."""

    period_ps: int
    pieces: int = 1

    def arrival_ps(self, job: int) -> int:
        return (2 * job + 1) * self.period_ps // (2 * self.pieces)

    def due(self, now_ps: int) -> int:
        """How many have come by then."""
        return -(-2 * self.pieces * (now_ps + 1) // self.period_ps) // 2

    def first_near(self, job: int, other: Self, before_ps: int, after_ps: int) -> int | None:
        """The first job from this one on that has one of the other's so long before or after it.

        It may also give one that misses by a picosecond, since arrivals are rounded.
        """
        scale = 2 * self.pieces * other.pieces  # makes every exact arrival a whole number
        own, others = self.period_ps * other.pieces, other.period_ps * self.pieces
        start = (2 * job + 1) * own - others + (after_ps + 1) * scale
        steps = _steps_until(start, 2 * own, 2 * others, (before_ps + after_ps + 2) * scale)
        return None if steps is None else job + steps


def _steps_until(start: int, step: int, modulus: int, most: int) -> int | None:
    """The least n for which (start + n × step) mod `modulus` ≤ `most`, as Euclid would find it."""
    start, step = start % modulus, step % modulus
    if start <= most:
        return 0
    if not step:
        return None
    if 2 * step > modulus:
        return _steps_until(most - start, -step, modulus, most)
    # Where each lap begins is again such a sequence, modulo the step.
    laps = _steps_until(start - modulus, -modulus, step, most)
    return None if laps is None else -((start - (laps + 1) * modulus) // step)


@dataclass
class Spacing:
    """Of the jobs that have ended. A gap runs to a job's start from the last one's, or from 0."""

    jobs: int = 0
    last_start_ps: int = 0
    longest_wait_ps: int = 0
    """From any moment, until the end of the first job to start after it."""
    doubled_wait_ps2: int = 0
    """Twice that wait, integrated over the gaps."""

    def add(self, last_start_ps: int, length_ps: int, jobs: int = 1) -> None:
        """Several jobs must divide the time since the one before them evenly."""
        gap_ps = (last_start_ps - self.last_start_ps) // jobs
        self.longest_wait_ps = max(self.longest_wait_ps, gap_ps + length_ps)
        self.doubled_wait_ps2 += jobs * gap_ps * (gap_ps + 2 * length_ps)
        self.jobs, self.last_start_ps = self.jobs + jobs, last_start_ps

    def waits_ps(self, rhythm: Rhythm, length_ps: int, end_ps: int) -> tuple[float, int]:
        """The mean and the longest wait in a run, if the next job ends as soon as it can."""
        start_ps = max(rhythm.arrival_ps(self.jobs), end_ps - length_ps, self.last_start_ps)
        (closed := replace(self)).add(start_ps, length_ps)
        beyond_ps = max(0, start_ps - end_ps)
        doubled_ps2 = closed.doubled_wait_ps2 - beyond_ps * (beyond_ps + 2 * length_ps)
        return doubled_ps2 / (2 * max(1, start_ps - beyond_ps)), closed.longest_wait_ps

    def repeat(self, noted: Self, times: int) -> None:
        """What has been added since it was as `noted` happens so many times more."""
        self.jobs += times * (self.jobs - noted.jobs)
        self.last_start_ps += times * (self.last_start_ps - noted.last_start_ps)
        self.doubled_wait_ps2 += times * (self.doubled_wait_ps2 - noted.doubled_wait_ps2)
