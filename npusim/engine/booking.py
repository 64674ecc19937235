"""Takes from the ledger what some background jobs did, and books it again without running them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npusim.compiler.program import is_real_word
from npusim.engine.accounting import TOTAL, Ledger
from npusim.engine.idle import NO_WORK
from npusim.engine.queues import Queues
from npusim.engine.rhythm import Rhythm
from npusim.engine.state import NEVER
from npusim.networks.model import Group


class Mark(NamedTuple):
    """The ledger at a moment when the machine is empty."""

    now_ps: int
    spent_ps: np.ndarray
    records: int
    fetch_records: int


@dataclass(eq=False)
class Effect:
    """From one such moment to the next."""

    spent_ps: np.ndarray
    """Beyond what an idle machine would have spent."""
    records: np.ndarray
    fetch_records: np.ndarray
    ends_ps: list[np.ndarray]
    """When each part and each slot was last used, if it was. Times count from the first moment."""


class Booking:
    def __init__(self, queues: Queues, ledger: Ledger, slots: Sequence[int], kept: int) -> None:
        """For the last streams, which have these `slots`. The first `kept` tasks get records."""
        self._plan, self._ledger, self._slots, self._kept = (
            queues.timeline.plan,
            ledger,
            slots,
            kept,
        )
        self._tasks = [len(x.program(Group(1)).order) for x in queues.workloads[-len(slots) :]]
        # Some policies go by these, however long ago they are.
        self._ends_ps = [queues.timeline.partitions["free_ps"], ledger.slots["ready_ps"]]
        self._one_job: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        totals = ledger.totals[-len(slots) :]
        self._wholes, self._reals = totals.view(np.int64), totals.view(float)
        self._is_real = np.tile(is_real_word(1, TOTAL), totals.shape[1])

    @property
    def is_recording(self) -> bool:
        return self._ledger.books["records"].item() < self._kept

    def records_last_ps(self, rhythms: Sequence[Rhythm]) -> int:
        """The jobs that come until then are sure to leave room in the records, if there is any."""
        if not self.is_recording:
            return NEVER
        room = self._kept - self._ledger.books["records"].item() - 2 * sum(self._tasks)
        rate = sum(n * x.pieces / x.period_ps for n, x in zip(self._tasks, rhythms, strict=True))
        return self._plan["now_ps"].item() + int(room / rate)

    def mark(self) -> Mark:
        counts = (self._ledger.books[name].item() for name in ("records", "fetch_records"))
        return Mark(self._plan["now_ps"].item(), self._ledger.spent_ps.copy(), *counts)

    def since(self, mark: Mark) -> Effect:
        ledger, now = self._ledger, self.mark()
        spent_ps = now.spent_ps - mark.spent_ps
        spent_ps[..., NO_WORK] -= now.now_ps - mark.now_ps
        records = ledger.records[mark.records : now.records * self.is_recording]
        pieces = ledger.fetch_records[mark.fetch_records : now.fetch_records * self.is_recording]
        back_ps = np.array([-mark.now_ps])
        ends_ps = [np.where(x > mark.now_ps, x - mark.now_ps, -NEVER) for x in self._ends_ps]
        return Effect(spent_ps, _shifted(records, back_ps), _shifted(pieces, back_ps), ends_ps)

    def book(self, effect: Effect, times: int, last_ps: int) -> None:
        """The last of those times begins at `last_ps`."""
        self._ledger.spent_ps[:] += times * effect.spent_ps
        for ends_ps, after_ps in zip(self._ends_ps, effect.ends_ps, strict=True):
            np.maximum(ends_ps, last_ps + after_ps, out=ends_ps)

    def move_on(self, now_ps: int, jobs: Sequence[int]) -> None:
        """Until then, each source has ended so many more jobs, whose effects are booked.

        Its slot is left empty.
        """
        ledger = self._ledger
        ledger.spent_ps[..., NO_WORK] += now_ps - self._plan["now_ps"].item()
        self._plan["now_ps"] = ledger.accounted_ps[:] = now_ps
        serials = ledger.slots["serial"]
        for source, (slot, count) in enumerate(zip(self._slots, jobs, strict=True)):
            if count:
                self._add_totals(source, count, serials[slot])
            serials[slot] = ledger.slots["submitted"][slot] = serials[slot] + count

    def _add_totals(self, source: int, jobs: int, done: int) -> None:
        """Every job adds the same to them, whatever it meets."""
        wholes, reals = self._wholes[source], self._reals[source]
        if source not in self._one_job:
            self._one_job[source] = wholes // done * ~self._is_real, reals * self._is_real / done
        one_wholes, one_reals = self._one_job[source]
        wholes += jobs * one_wholes
        np.add(reals, jobs * one_reals, out=reals, where=self._is_real)

    def record(self, starts_ps: Mapping[Effect, list[int]], firsts: Sequence[int]) -> None:
        """Each effect's records at each of its times. Each source's jobs count from its first."""
        if not starts_ps:
            return
        ledger, copies = self._ledger, {x: np.array(own) for x, own in starts_ps.items()}
        self._append("fetch_records", copies)
        records = self._append("records", copies)
        for source, slot in enumerate(self._slots):
            own = np.flatnonzero(records["slot"] == slot)
            sizes, tally = records["fetch_bytes"][own], ledger.tallies[slot]
            records["request"][own] = firsts[source] + np.arange(len(own)) // self._tasks[source]
            records["fetch_offset_bytes"][own] = tally["fetched_bytes"] + sizes.cumsum() - sizes
            tally["fetched_bytes"] += sizes.sum()

    def _append(self, name: str, copies: Mapping[Effect, np.ndarray]) -> np.ndarray:
        tables = [(getattr(effect, name), starts_ps) for effect, starts_ps in copies.items()]
        rows = np.concatenate([_shifted(*each) for each in tables])
        order = np.concatenate([x.repeat(len(own)) for own, x in tables]).argsort(kind="stable")
        books, first = self._ledger.books, self._ledger.books[name].item()
        books[name] += len(rows)
        return rows.take(order, out=getattr(self._ledger, name)[first : first + len(rows)])


def _shifted(rows: np.ndarray, by_ps: np.ndarray) -> np.ndarray:
    """A copy of them for each shift."""
    copies = np.tile(rows, len(by_ps))
    for name in ("start_ps", "end_ps"):
        copies[name] += by_ps.repeat(len(rows))
    return copies
