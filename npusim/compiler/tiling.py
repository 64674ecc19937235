"""Cuts a pass's layers into tiles, and each tile into tasks.

A language model asks for a new pass at every token, so this is compiled.
"""

from math import expm1
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from npusim.compiler.buffers import Budget
from npusim.compiler.packed import fields
from npusim.compiler.plan import Engine, Purpose
from npusim.compiler.program import MAX_LAYER_BYTES, Demand
from npusim.hardware.npu import Npu
from npusim.jit import direct, njit

SHAPE = np.dtype(fields(np.int64, "steps", "tiles", "rows", "before", "after"), align=True)
TOTAL = np.dtype(fields(float, *Demand._fields, "corrected", "undetected", "largest_fetch_ps"))


class Cutting(NamedTuple):
    """How one stream's layers are cut."""

    kept: float
    streaming_bytes: int
    whole_bytes: int
    """A profiled layer up to this size is not tiled."""
    tile_bytes: int
    piece_bytes: int
    longest_ps: int
    """That a task may hold an engine, or 0."""
    ps_per_byte: float

    @staticmethod
    def within(budget: Budget, npu: Npu, longest_ps: int | None) -> "Cutting":
        room_bytes = budget.streaming_bytes - budget.withheld_bytes
        sizes = budget.streaming_bytes, room_bytes, budget.tile_bytes
        piece_bytes = npu.buffer.tile or MAX_LAYER_BYTES
        return Cutting(budget.kept, *sizes, piece_bytes, longest_ps or 0, npu.dram.ps_per_byte)


_inner = register_jitable(error_model="numpy", _nrt=False)


@_inner
def transfer_ps(size_bytes: int, ps_per_byte: float) -> float:
    """Rounded down, so that tiles which fit the buffer in bytes also fit it in time."""
    return float(np.floor(size_bytes * ps_per_byte * (1 + 1e-15)))


class Tiled(NamedTuple):
    """What `tile_layers` fills."""

    tasks: np.ndarray
    """For each layer: its first tile, its every later tile, retries, then transfers."""
    shapes: np.ndarray
    totals: np.ndarray


@direct
@njit(Path(__file__).with_name("plan.py"), error_model="numpy", _nrt=False)
def tile_layers(layers: Any, steps: Any, moves: Any, runs: Any, cut: Cutting, out: Tiled) -> int:
    """Each layer has a `MOVE`, and `runs` so many times. Returns the rows of `tasks` it used."""
    row, first_step, total = 0, 0, out.totals[0]
    for index, layer in enumerate(layers):
        own = steps[first_step : first_step + layer.steps + layer.retry_steps]
        shape, move = out.shapes[index], moves[index]
        _tile(layer, own, move, cut, out.tasks[row:], shape)
        for at in range(shape.rows):
            is_later_tile = shape.tiles > 1 and shape.steps <= at < 2 * shape.steps
            times = runs[index] * (shape.tiles - 1 if is_later_tile else 1)
            _time(out.tasks[row + at], times, cut, total)
        total.corrected += runs[index] * layer.corrected
        total.undetected += runs[index] * layer.undetected
        row, first_step = row + shape.rows, first_step + len(own)
    return row


@_inner
def _tile(layer: Any, steps: Any, move: Any, cut: Cutting, tasks: Any, shape: Any) -> None:
    fetch_bytes, spill_bytes, before_bytes, after_bytes = _traffic(layer, move, cut)
    steps[0].duration_ps += move.stripes_ps
    steps[0].sram_bytes += move.reread_bytes
    tiles = _count_tiles(layer, steps[: layer.steps], fetch_bytes, spill_bytes, cut)
    first_retry = min(tiles, 2) * layer.steps
    for row in range(0, first_retry, layer.steps):
        _share(steps[: layer.steps], tiles, row == 0, tasks[row:], first_retry - row, len(steps))
        tasks[row].fetch_bytes = -(-fetch_bytes // tiles)
        tasks[row].spill_bytes = spill_bytes // tiles
    # The first tile takes the remainders, except that its fetch must not outgrow a tile.
    tasks[0].fetch_bytes = max(0, fetch_bytes - tasks[0].fetch_bytes * (tiles - 1))
    tasks[0].spill_bytes += spill_bytes % tiles
    tasks[0].opens_layer = True
    row, width = first_retry, layer.retry_steps // max(1, steps[-1].attempt)
    for first in range(layer.steps, len(steps), max(1, width)):
        _share(steps[first : first + width], tiles, False, tasks[row:], width, len(steps) - first)
        row += width
    for size_bytes in (before_bytes, after_bytes):
        if size_bytes:  # on the vector engine, which leaves the array to other requests
            task, row = tasks[row], row + 1
            task.engine, task.purpose = Engine.VECTOR.value, Purpose.SPILL.value
            task.spill_bytes, task.releases = size_bytes, True
    for task in tasks[:row]:
        task.layer = layer.label
    shape.steps, shape.tiles, shape.rows = layer.steps, tiles, row
    shape.before, shape.after = before_bytes > 0, after_bytes > 0


@_inner
def _traffic(layer: Any, move: Any, cut: Cutting) -> tuple[int, int, int, int]:
    """The bytes that it fetches, and the activations that move beside, before and after it."""
    before_bytes = _piece_bytes(layer, move.input_bytes, cut)
    after_bytes = _piece_bytes(layer, move.result_bytes, cut)
    spill_bytes = move.input_bytes - before_bytes + move.result_bytes - after_bytes
    spill_bytes += move.spill_bytes + layer.kv_write_bytes
    fetch_bytes = int(layer.weight_bytes * (1 - cut.kept)) + layer.transient_bytes
    held_bytes = cut.streaming_bytes // 2 * (layer.reused_bytes / max(1, layer.reuse_span_bytes))
    fetch_bytes += max(0, int(layer.reused_bytes * (1 - cut.kept) - held_bytes))
    return fetch_bytes, spill_bytes, before_bytes, after_bytes


@_inner
def _piece_bytes(layer: Any, whole_bytes: int, cut: Cutting) -> int:
    """The part of a request's input or result that no compute can hide: one tile's share.

    It follows `buffer.tile` and not the budget, so that more buffer never makes it larger.
    """
    pieces = -(-max(1, whole_bytes, layer.weight_bytes) // cut.piece_bytes)
    most_bytes = cut.longest_ps / cut.ps_per_byte if cut.longest_ps else np.inf
    return whole_bytes // pieces if whole_bytes // pieces <= most_bytes else int(most_bytes)


@_inner
def _count_tiles(layer: Any, steps: Any, fetch_bytes: int, spill_bytes: int, cut: Cutting) -> int:
    stays_whole = layer.is_profiled and fetch_bytes <= cut.whole_bytes
    tiles = max(layer.least_tiles, 1 if stays_whole else -(-fetch_bytes // cut.tile_bytes))
    if cut.longest_ps:
        held_ps = _whole(transfer_ps(spill_bytes, cut.ps_per_byte))
        for step in steps:
            held_ps = max(held_ps, step.duration_ps)
        tiles = max(tiles, -(-held_ps // cut.longest_ps))
    return tiles


@_inner
def _share(steps: Any, tiles: int, is_first: bool, tasks: Any, retry_row: int, left: int) -> None:
    """One attempt at one tile. If further steps are `left`, a retry follows at `retry_row`."""
    is_checked, last_user = steps[0].hazard >= 0, len(steps) - 1
    while not is_checked and last_user and steps[last_user].engine != Engine.MATRIX.value:
        last_user -= 1
    for at, step in enumerate(steps):
        task = tasks[at]
        task.engine, task.purpose, task.attempt = step.engine, step.purpose, step.attempt
        task.duration_ps = max(1, step.duration_ps // tiles + step.duration_ps % tiles * is_first)
        task.macs, task.arithmetic_j = step.macs / tiles, step.arithmetic_j / tiles
        task.sram_bytes = step.sram_bytes / tiles
    last = tasks[last_user]
    last.releases = True
    if is_checked:
        last.alarm_odds = -expm1(-steps[0].hazard / tiles) + 0.0
        last.retry_offset = retry_row - last_user if left > len(steps) else 0


@_inner
def _time(task: Any, runs: float, cut: Cutting, total: Any) -> None:
    """Gives a task the DRAM time of its bytes, and adds its runs to the pass's `Demand`."""
    fetch_ps = transfer_ps(task.fetch_bytes, cut.ps_per_byte)
    spill_ps = transfer_ps(task.spill_bytes, cut.ps_per_byte)
    spill_ps = max(spill_ps, 0.0 if task.duration_ps else 1.0)
    task.fetch_ps, task.spill_ps = _whole(fetch_ps), _whole(spill_ps)
    task.sram_bytes = task.sram_bytes + task.fetch_bytes + task.spill_bytes
    if task.attempt:
        return
    if task.engine == Engine.MATRIX.value:
        room_ps = transfer_ps(cut.streaming_bytes, cut.ps_per_byte) - fetch_ps
        total.buffered_ps += runs * (fetch_ps + max(0.0, task.duration_ps - room_ps))
        total.matrix_ps += runs * task.duration_ps
    else:
        total.vector_ps += runs * task.duration_ps
    total.dram_ps += runs * (fetch_ps + spill_ps)
    total.chain_ps += runs * max(task.duration_ps, spill_ps)
    total.tasks += runs
    total.largest_fetch_ps = max(total.largest_fetch_ps, fetch_ps)


@_inner
def _whole(time_ps: float) -> int:
    """A time that this cuts short is past the limit, but must fit an integer until refused."""
    return int(min(time_ps, 2.0**62))
