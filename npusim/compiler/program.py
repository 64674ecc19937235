"""A pass as the tasks that schedulers order and engines run, joined from its layers' tilings."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from npusim.errors import check_limit
from npusim.networks.layer import Network, Repeat
from npusim.units import MAX_TIME_S, PS_PER_S

MAX_TASKS_PER_PASS = 50_000_000


class Task(NamedTuple):
    """Buffer space is counted in the picoseconds that DRAM takes to fill it."""

    engine: int
    duration_ps: int
    fetch_ps: int
    spill_ps: int
    """Activation traffic, which runs beside the task's own compute."""
    releases: bool
    """It is the last user of what its tile fetched."""
    opens_layer: bool
    attempt: int
    alarm_odds: float
    """That this check, and every earlier attempt at it, raises an alarm."""
    retry_offset: int
    """How many rows on, in the table, its retry starts. 0: an alarm fails the request."""
    purpose: int
    layer: int
    fetch_bytes: int
    spill_bytes: int
    macs: float
    sram_bytes: float
    arithmetic_j: float


TASK = np.dtype(list(Task.__annotations__.items()), align=True)


def packing(kind: np.dtype) -> struct.Struct:
    """Writes one row of an aligned table, several times as fast as NumPy does."""
    return struct.Struct("".join(kind[name].char for name in kind.names or ()))


class Demand(NamedTuple):
    """What a pass or a request asks of each engine, without retries."""

    matrix_ps: float = 0
    vector_ps: float = 0
    dram_ps: float = 0
    buffered_ps: float = 0
    """Fetches for the array, and the time that its long tasks must leave them waiting."""
    chain_ps: float = 0
    """All tasks, end to end."""
    tasks: float = 0

    @staticmethod
    def total(demands: "Sequence[Demand]", counts: Sequence[float] | None = None) -> "Demand":
        weights = np.ones(len(demands)) if counts is None else np.array(counts, dtype=float)
        return Demand(*(weights @ np.array(demands, dtype=float)).tolist())


Shape = tuple[int, int, int, bool, bool]
"""Steps in a tile, tiles, rows in the table, and whether a transfer goes before, and one after."""


class Tiling(NamedTuple):
    """One layer's distinct tasks: its first tile, every later tile, retries, then transfers."""

    packed_tasks: bytes
    shape: Shape
    packed_totals: bytes
    """Doubles: its `Demand`, then its hazards of a corrected and of an undetected error."""
    largest_fetch_ps: int


@dataclass(eq=False, slots=True)
class Program:
    """One pass: a table of distinct tasks, and the order of rows in which they run."""

    tasks: np.ndarray
    order: np.ndarray
    demand: Demand
    largest_fetch_ps: int
    corrected: float
    """That a fault is put right somewhere in the pass without a retry, as −ln(1 − odds). Such
    hazards add up over layers and passes."""
    undetected: float
    """The hazard that a wrong value leaves some layer."""


def transfer_ps(size_bytes: int, ps_per_byte: float) -> int:
    """Rounded down, so that tiles which fit the buffer in bytes also fit it in time."""
    return int(size_bytes * ps_per_byte * (1 + 1e-15))


def assemble(tilings: Sequence[Tiling], labels: tuple[int, ...], network: Network) -> Program:
    packed_tasks, shapes, packed_totals, largest_fetches_ps = zip(*tilings, strict=True)
    totals = np.frombuffer(b"".join(packed_totals)).reshape(len(tilings), -1)
    *amounts, corrected, undetected = np.dot(network.counts, totals).tolist()
    demand = Demand(*amounts)
    check_limit("tasks in one pass", demand.tasks, MAX_TASKS_PER_PASS)
    check_limit("seconds for one pass", max(demand) / PS_PER_S, MAX_TIME_S)
    tasks = np.frombuffer(bytearray().join(packed_tasks), TASK)
    order, tasks["layer"] = _order(shapes, labels, network.repeats)
    return Program(tasks, order, demand, max(largest_fetches_ps), corrected, undetected)


@lru_cache(maxsize=16)
def _order(
    shapes: tuple[Shape, ...], labels: tuple[int, ...], repeats: tuple[Repeat, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The order of rows, and each row's label. Passes that differ only in durations share them."""
    steps, tiles, rows, before, after = np.array(shapes).T
    lengths = before + steps * tiles + after
    bounds = np.concatenate([[0], np.cumsum(lengths)])

    def for_each_task(values: np.ndarray) -> np.ndarray:
        return np.repeat(values.astype(np.int32), lengths)

    within, width = np.arange(bounds[-1], dtype=np.int32), for_each_task(steps)
    within -= for_each_task(bounds[:-1] + before)
    ends = np.cumsum(rows)
    once = for_each_task(ends - rows) + within % width + width * (within >= width)
    once[bounds[:-1][before > 0]] = (ends - after - 1)[before > 0]
    once[bounds[1:][after > 0] - 1] = (ends - 1)[after > 0]
    pieces, done = [], 0
    for start, stop, count in repeats:
        pieces += [once[done : bounds[start]], np.tile(once[bounds[start] : bounds[stop]], count)]
        done = bounds[stop]
    return np.concatenate([*pieces, once[done:]]), np.repeat(labels, rows)
