"""Cuts a layer's plan into tiles, and each tile into tasks."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from npusim.compiler.buffers import Budget
from npusim.compiler.placement import ceil_div
from npusim.compiler.plan import Engine, LayerPlan, Purpose, Step
from npusim.compiler.program import MAX_TASKS_PER_PASS, TASK, Task, Tiling, packing, transfer_ps
from npusim.errors import check_limit
from npusim.hardware.npu import Dram
from npusim.units import MAX_TIME_S, PS_PER_S

_TASK, _TOTALS = packing(TASK), struct.Struct("8d")
_TRANSFER = Task._make([0] * len(Task._fields))._replace(
    engine=Engine.VECTOR, releases=True, purpose=Purpose.SPILL
)


class Traffic(NamedTuple):
    fetch_bytes: int
    spill_bytes: int
    before_bytes: int = 0
    """Activations that must arrive before the layer can start."""
    after_bytes: int = 0
    """Those that can leave only once it has ended."""


class Tiler:
    """For one stream's share of the buffers. No task holds an engine for over `longest_ps`."""

    def __init__(self, budget: Budget, dram: Dram, longest_ps: int | None) -> None:
        self._budget, self._longest_ps, self._ps_per_byte = budget, longest_ps, dram.ps_per_byte
        self._buffer_ps = transfer_ps(budget.streaming_bytes, self._ps_per_byte)

    def tile(self, plan: LayerPlan, traffic: Traffic) -> Tiling:
        tiles, steps, guard = self._count_tiles(plan, traffic), plan.steps, plan.guard
        unsettled = guard.unsettled_in_tile(tiles) if guard else []
        layer = _Rows(tiles, unsettled, self._ps_per_byte, self._buffer_ps)
        # The first tile takes the remainders, except that its fetch must not outgrow a tile.
        fetch_bytes = ceil_div(traffic.fetch_bytes, tiles)
        spill_bytes, odd_bytes = divmod(traffic.spill_bytes, tiles)
        first_bytes = max(0, traffic.fetch_bytes - fetch_bytes * (tiles - 1))
        first_retry = min(tiles, 2) * len(steps)
        layer.add_tile(steps, first_bytes, spill_bytes + odd_bytes, 1, first_retry)
        if tiles > 1:
            layer.add_tile(steps, fetch_bytes, spill_bytes, tiles - 1, first_retry)
        retry = guard.retry if guard else ()
        for attempt in range(1, len(unsettled)):
            layer.add_tile(retry, 0, 0, 0, len(layer.rows) + len(retry), attempt)
        for size_bytes in filter(None, traffic[2:]):
            layer.add_transfer(size_bytes)
        demand = *layer.busy_ps, layer.dram_ps, layer.buffered_ps, layer.chain_ps, layer.tasks
        check_limit("seconds for one layer", max(demand) / PS_PER_S, MAX_TIME_S)
        return Tiling(
            b"".join([_TASK.pack(*row) for row in layer.rows]),
            (len(steps), tiles, len(layer.rows), traffic.before_bytes > 0, traffic.after_bytes > 0),
            _TOTALS.pack(*demand, *(guard.error_hazards if guard else (0, 0))),
            transfer_ps(fetch_bytes, self._ps_per_byte),
        )

    def _count_tiles(self, plan: LayerPlan, traffic: Traffic) -> int:
        budget, fetch_bytes = self._budget, traffic.fetch_bytes
        stays_whole = (
            plan.layer.kind == "profiled"
            and fetch_bytes <= budget.streaming_bytes - budget.withheld_bytes
        )
        tiles = max(
            plan.least_tiles, 1 if stays_whole else ceil_div(fetch_bytes, budget.tile_bytes)
        )
        if self._longest_ps:
            spill_ps = transfer_ps(traffic.spill_bytes, self._ps_per_byte)
            held_ps = max(spill_ps, *(step.duration_ps for step in plan.steps))
            tiles = max(tiles, ceil_div(held_ps, self._longest_ps))
        check_limit("tasks in one pass", tiles, MAX_TASKS_PER_PASS)
        return tiles


class _Rows:
    """One layer's distinct tasks, and their `Demand` so far.

    Rows are plain tuples of `Task`'s fields, as a language model tiles new layers at every token.
    """

    def __init__(
        self, tiles: int, unsettled: Sequence[float], ps_per_byte: float, buffer_ps: int
    ) -> None:
        self._tiles, self._unsettled = tiles, unsettled
        self._ps_per_byte, self._buffer_ps = ps_per_byte, buffer_ps
        self.rows: list[tuple] = []
        self.busy_ps = [0, 0]
        self.dram_ps = self.buffered_ps = self.chain_ps = self.tasks = 0

    def add_tile(
        self,
        steps: Sequence[Step],
        fetch_bytes: int,
        spill_bytes: int,
        runs: int,
        retry_row: int,
        attempt: int = 0,
    ) -> None:
        """A share of every step. The first moves the tile's bytes, and the last is its check."""
        rows, tiles, unsettled = self.rows, self._tiles, self._unsettled
        is_first_tile, last_user = not rows, len(steps) - 1
        while not unsettled and last_user and steps[last_user].engine != Engine.MATRIX:
            last_user -= 1
        fetch_ps = transfer_ps(fetch_bytes, self._ps_per_byte)
        spill_ps = transfer_ps(spill_bytes, self._ps_per_byte)
        self.dram_ps += runs * (fetch_ps + spill_ps)
        self.tasks += runs * len(steps)
        for at, (engine, purpose, whole_ps, macs, arithmetic_j, sram_bytes) in enumerate(steps):
            duration_ps = max(1, whole_ps // tiles + whole_ps % tiles * is_first_tile)
            checks = unsettled and at == last_user
            rows.append(
                (
                    *(engine, duration_ps, fetch_ps, spill_ps),
                    at == last_user,
                    is_first_tile and not at,
                    attempt,
                    unsettled[attempt] if checks else 0.0,
                    retry_row - len(rows) if checks and attempt + 1 < len(unsettled) else 0,
                    purpose,
                    0,  # its label is set in `assemble`, so that like layers can share a tiling
                    *(fetch_bytes, spill_bytes, macs / tiles),
                    sram_bytes / tiles + fetch_bytes + spill_bytes,
                    arithmetic_j / tiles,
                )
            )
            self.busy_ps[engine] += runs * duration_ps
            self.chain_ps += runs * max(duration_ps, spill_ps)
            if engine == Engine.MATRIX:
                inherent_idle_ps = max(0, duration_ps - (self._buffer_ps - fetch_ps))
                self.buffered_ps += runs * (fetch_ps + inherent_idle_ps)
            fetch_bytes = spill_bytes = fetch_ps = spill_ps = 0

    def add_transfer(self, size_bytes: int) -> None:
        """A task that only moves activations. It leaves the array to other requests meanwhile."""
        spill_ps = max(1, transfer_ps(size_bytes, self._ps_per_byte))
        self.rows.append(
            _TRANSFER._replace(spill_ps=spill_ps, spill_bytes=size_bytes, sram_bytes=size_bytes)
        )
        self.dram_ps += spill_ps
        self.chain_ps += spill_ps
        self.tasks += 1
