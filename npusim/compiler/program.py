"""A pass as the tasks that schedulers order and engines run."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_LAYER_BYTES = 10**18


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


# Indices are unsigned, so that compiled code needn't allow for negative ones.
_KINDS = Task.__annotations__ | {"engine": np.uint32, "purpose": np.uint32}
TASK = np.dtype(list(_KINDS.items()), align=True)

LOOP = np.dtype([(name, np.int64) for name in ("start", "length", "count")], align=True)
MOVE = np.dtype(
    [
        ("input_bytes", np.int64),  # of the request itself, like the result
        ("result_bytes", np.int64),
        ("spill_bytes", np.int64),
        ("stripes", np.int64),  # 0 where nothing spills
        ("stripes_ps", np.int64),  # the time that they add
        ("reread_bytes", float),  # weights that they read again from SRAM
    ],
    align=True,
)
"""One layer's activation traffic, and the stripes that it runs in."""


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


@dataclass(eq=False, slots=True)
class Program:
    """One pass: a table of distinct tasks, and the order of rows in which they run."""

    tasks: np.ndarray
    order: np.ndarray
    loops: np.ndarray
    """The parts of the order that repeat, such as a transformer's blocks."""
    demand: Demand
    largest_fetch_ps: int
    corrected: float
    """That a fault is put right somewhere in the pass without a retry, as −ln(1 − odds). Such
    hazards add up over layers and passes."""
    undetected: float
    """The hazard that a wrong value leaves some layer."""
