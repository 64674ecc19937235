"""Tiles layers' plans into the tasks that schedulers order and engines run."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from npusim.compiler.buffers import Budget
from npusim.compiler.placement import ceil_div
from npusim.compiler.plan import Engine, Guard, LayerPlan, Purpose, Step
from npusim.errors import check_limit
from npusim.hardware.npu import Dram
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
# Packing rows as they are made lets a pass be joined from its layers without converting again.
_PACKING = struct.Struct("".join(TASK[name].char for name in Task._fields))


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
    demand: Demand
    largest_fetch_ps: int
    guard: Guard | None


class Traffic(NamedTuple):
    fetch_bytes: int
    spill_bytes: int
    before_bytes: int = 0
    """Activations that must arrive before the layer can start."""
    after_bytes: int = 0
    """Those that can leave only once it has ended."""


@dataclass(frozen=True, eq=False)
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


def transfer_ps(size_bytes: int, dram: Dram) -> int:
    """Rounded down, so that tiles which fit the buffer in bytes also fit it in time."""
    return int(size_bytes * dram.ps_per_byte * (1 + 1e-15))


def tile(
    plan: LayerPlan,
    traffic: Traffic,
    budget: Budget,
    dram: Dram,
    longest_ps: int | None,
) -> Tiling:
    """Cuts a layer into equal tiles, each within the tile size and `longest_ps`."""
    tiles = _count_tiles(plan, traffic, budget, dram, longest_ps)
    unsettled = plan.guard.unsettled_in_tile(tiles) if plan.guard else []
    steps, kinds = plan.steps, min(tiles, 2)
    retry = plan.guard.retry if plan.guard else ()
    last_user = max(
        (at for at, step in enumerate(steps) if step.engine == Engine.MATRIX), default=0
    )
    # The first tile takes the remainders, except that its fetch must not outgrow a tile.
    fetch_bytes = ceil_div(traffic.fetch_bytes, tiles)
    fetches = max(0, traffic.fetch_bytes - fetch_bytes * (tiles - 1)), fetch_bytes

    def share(amount: int, first: bool) -> int:
        return amount // tiles + (amount % tiles if first else 0)

    def tasks_of(steps: Sequence[Step], attempt: int, kind: int, retry_row: int) -> None:
        first = kind == 0 and not attempt
        for at, step in enumerate(steps):
            opens, closes = at == 0 and not attempt, at == len(steps) - 1
            fetched = fetches[kind] if opens else 0
            spilled = share(traffic.spill_bytes, first) if opens else 0
            checks = closes and bool(unsettled)
            has_retry = checks and attempt + 1 < len(unsettled)
            rows.append(
                Task(
                    engine=step.engine,
                    duration_ps=max(1, share(step.duration_ps, first)),
                    fetch_ps=transfer_ps(fetched, dram),
                    spill_ps=transfer_ps(spilled, dram),
                    releases=closes if unsettled else at == last_user,
                    opens_layer=opens and first,
                    attempt=attempt,
                    alarm_odds=unsettled[attempt] if checks else 0.0,
                    retry_offset=retry_row - len(rows) if has_retry else 0,
                    purpose=step.purpose,
                    layer=0,  # set in `assemble`, so that like layers can share a tiling
                    fetch_bytes=fetched,
                    spill_bytes=spilled,
                    macs=step.macs / tiles,
                    sram_bytes=step.sram_bytes / tiles + fetched + spilled,
                    arithmetic_j=step.arithmetic_j / tiles,
                )
            )

    rows: list[Task] = []
    for kind in range(kinds):
        tasks_of(steps, 0, kind, kinds * len(steps))
    demand = _demand(rows, len(steps), tiles, transfer_ps(budget.streaming_bytes, dram))
    for attempt in range(1, len(unsettled)):
        tasks_of(retry, attempt, 0, len(rows) + len(retry))
    for size_bytes in filter(None, (traffic.before_bytes, traffic.after_bytes)):
        rows.append(_transfer(size_bytes, dram))
        demand = Demand.total([demand, _demand(rows[-1:], 1, 1, 0)])
    check_limit("seconds for one layer", max(demand) / PS_PER_S, MAX_TIME_S)
    packed = b"".join([_PACKING.pack(*row) for row in rows])
    shape = len(steps), tiles, len(rows), traffic.before_bytes > 0, traffic.after_bytes > 0
    return Tiling(packed, shape, demand, transfer_ps(fetch_bytes, dram), plan.guard)


def _transfer(size_bytes: int, dram: Dram) -> Task:
    """A task that only moves activations. It leaves the array to other requests meanwhile."""
    return Task(*[0] * len(Task._fields))._replace(  # type: ignore[arg-type]
        engine=Engine.VECTOR,
        spill_ps=max(1, transfer_ps(size_bytes, dram)),
        releases=True,
        purpose=Purpose.SPILL,
        spill_bytes=size_bytes,
        sram_bytes=size_bytes,
    )


def _count_tiles(
    plan: LayerPlan, traffic: Traffic, budget: Budget, dram: Dram, longest_ps: int | None
) -> int:
    fetch_bytes = traffic.fetch_bytes
    stays_whole = (
        plan.layer.kind == "profiled"
        and fetch_bytes <= budget.streaming_bytes - budget.withheld_bytes
    )
    tiles = max(plan.least_tiles, 1 if stays_whole else ceil_div(fetch_bytes, budget.tile_bytes))
    if longest_ps:
        spill_ps = transfer_ps(traffic.spill_bytes, dram)
        held_ps = max(spill_ps, *(step.duration_ps for step in plan.steps))
        tiles = max(tiles, ceil_div(held_ps, longest_ps))
    check_limit("tasks in one pass", tiles, MAX_TASKS_PER_PASS)
    return tiles


def _demand(rows: Sequence[Task], steps: int, tiles: int, buffer_ps: int) -> Demand:
    busy_ps, dram_ps, buffered_ps, chain_ps = [0, 0], 0, 0, 0
    for at, task in enumerate(rows):
        runs = 1 if at < steps else tiles - 1
        busy_ps[task.engine] += runs * task.duration_ps
        dram_ps += runs * (task.fetch_ps + task.spill_ps)
        chain_ps += runs * max(task.duration_ps, task.spill_ps)
        if task.engine == Engine.MATRIX:
            inherent_idle_ps = max(0, task.duration_ps - (buffer_ps - task.fetch_ps))
            buffered_ps += runs * (task.fetch_ps + inherent_idle_ps)
    return Demand(busy_ps[0], busy_ps[1], dram_ps, buffered_ps, chain_ps, steps * tiles)


def assemble(tilings: Sequence[Tiling], labels: list[int], network: Network) -> Program:
    counts = network.counts
    demand = Demand.total([tiling.demand for tiling in tilings], counts)
    check_limit("tasks in one pass", demand.tasks, MAX_TASKS_PER_PASS)
    check_limit("seconds for one pass", max(demand) / PS_PER_S, MAX_TIME_S)
    guards = [
        (each.guard.error_hazards, count)
        for each, count in zip(tilings, counts, strict=True)
        if each.guard
    ]
    order, owners = _order(tuple([tiling.shape for tiling in tilings]), network.repeats)
    tasks = np.frombuffer(bytearray().join([tiling.packed_tasks for tiling in tilings]), TASK)
    tasks["layer"] = np.array(labels)[owners]
    return Program(
        tasks=tasks,
        order=order,
        demand=demand,
        largest_fetch_ps=max([tiling.largest_fetch_ps for tiling in tilings]),
        corrected=sum(hazards[0] * count for hazards, count in guards),
        undetected=sum(hazards[1] * count for hazards, count in guards),
    )


@lru_cache(maxsize=16)
def _order(shapes: tuple[Shape, ...], repeats: tuple[Repeat, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The order of rows, and each row's layer. Passes that differ only in durations share them."""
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
    return np.concatenate([*pieces, once[done:]]), np.repeat(np.arange(len(rows)), rows)
