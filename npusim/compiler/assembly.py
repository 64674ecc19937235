"""Joins a pass's layers into a program."""

from functools import lru_cache

import numpy as np

from npusim.base.errors import check_limit
from npusim.base.units import MAX_TIME_S, PS_PER_S
from npusim.compiler.lowering import Lowered
from npusim.compiler.packed import STEP, PackedPass
from npusim.compiler.pipeline import LOAD, running_order
from npusim.compiler.program import LOOP, TASK, Demand, Program
from npusim.compiler.tiling import SHAPE, TOTAL, Cutting, Tiled, tile_layers
from npusim.networks.layer import Repeat
from npusim.networks.model import Group

MAX_TASKS_PER_PASS = 50_000_000
_SHORT_TASKS = 16_384


def pack_pass(lowered: Lowered, moves: np.ndarray) -> PackedPass:
    """Each layer has a `MOVE`."""
    network, _, _, layers, steps = lowered
    all_steps = b"".join(steps)
    words = np.frombuffer(b"".join([*layers, moves.tobytes(), all_steps]), np.int64)
    return PackedPass(words, network.counts, network.repeats, len(all_steps) // STEP.itemsize)


def assemble(groups: tuple[Group, ...], packed: PackedPass, cutting: Cutting) -> Program:
    layers = len(packed.counts)
    most_rows = 2 * (packed.steps + layers)
    shapes, loads = np.empty(layers, SHAPE), np.empty(layers, LOAD)
    tiled = Tiled(np.zeros(most_rows, TASK), shapes, np.zeros(1, TOTAL), loads)
    runs = np.array(packed.counts, float), running_order(layers, packed.repeats)
    rows = tile_layers(*packed.tables(), *runs, cutting, tiled)
    corrected, undetected, largest_fetch_ps, *amounts = tiled.totals.view(float).tolist()
    demand = Demand(amounts)
    check_limit("tasks in one pass", demand.tasks, MAX_TASKS_PER_PASS)
    check_limit("seconds for one pass", max(demand) / PS_PER_S, MAX_TIME_S)
    tasks = np.frombuffer(tiled.tasks[:rows].tobytes(), TASK)
    remembered = _short_order if demand.tasks < _SHORT_TASKS else _long_order
    order, loops = remembered(tiled.shapes.tobytes(), packed.repeats)
    return Program(
        groups, tasks, order, loops, demand, int(largest_fetch_ps), corrected, undetected
    )


def _order(shapes: bytes, repeats: tuple[Repeat, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The order of rows and its loops, which passes share if they differ only in durations."""
    steps, tiles, rows, before, after = np.frombuffer(shapes, SHAPE).view((np.int64, 5)).T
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
    pieces, done, loops, added = [], 0, np.empty(len(repeats), LOOP), 0
    for at, (start, stop, count) in enumerate(repeats):
        length = bounds[stop] - bounds[start]
        loops[at], added = (bounds[start] + added, length, count), added + length * (count - 1)
        pieces += [once[done : bounds[start]], np.tile(once[bounds[start] : bounds[stop]], count)]
        done = bounds[stop]
    return np.concatenate([*pieces, once[done:]]), loops


_short_order, _long_order = lru_cache(1024)(_order), lru_cache(16)(_order)
