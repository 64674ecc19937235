"""Which activations stay on chip, and the DRAM traffic of those that don't."""

from collections.abc import Sequence
from functools import cached_property
from math import ceil

import numpy as np

from npusim.base.errors import check_limit
from npusim.base.units import MAX_TIME_S, PS_PER_S
from npusim.compiler import packed
from npusim.compiler.buffers import Budget
from npusim.compiler.lifetimes import Tensors, lifetimes
from npusim.compiler.pipeline import LOAD, running_order
from npusim.compiler.placement import operand_formats
from npusim.compiler.plan import LayerPlan, Target
from npusim.compiler.program import MAX_LAYER_BYTES
from npusim.compiler.spills import SPILLS, Memories, Rereads, Space, Workspace, choose_schedule
from npusim.compiler.stripes import CASCADE, LAYER, READ, Rooms, propose, stripe_costs, unstriped
from npusim.hardware.formats import element_bytes, size_bytes
from npusim.networks.layer import Layer, Repeat

# Schedules are proposed for these shares of the peak, beside one for the space at hand. More
# space then still has the schedules that suited less.
_LADDER = 0.5 ** (np.arange(1, 19) / 2)
_LAYERS_FOR_EVERY_RUNG = 20_000  # a longer network skips rungs, to bound memory
_REREADS = "rereads", "passes", "groups", "rows_bytes", "held_bytes", "m", "n"


class Activations:
    """Of one pass."""

    def __init__(
        self,
        plans: Sequence[LayerPlan],
        tensors: tuple[Tensors, ...],
        packed_layers: Sequence[bytes],
        repeats: tuple[Repeat, ...],
        target: Target,
        batch: int,
    ) -> None:
        npu = self._npu = target.npu
        self._plans, self._target, self._batch = plans, target, batch
        self._packed_layers, self._repeats = packed_layers, repeats
        self._element_bytes = element_bytes(npu.formats.activations)
        self._lives = lifetimes(tensors, self._element_bytes, npu.dram.holds_io)
        self.peak_bytes = self._lives.peak_bytes

    def moves(self, budget: Budget) -> np.ndarray:
        """Each layer's `MOVE`."""
        if not self._npu.buffer.keep_activations:
            return self._through_dram
        if self.peak_bytes <= budget.activation_bytes:
            return self._lives.moves
        return self._scheduled(budget)

    def in_dram_bytes(self, budget: Budget) -> np.ndarray:
        """At each layer, what the buffer can't hold. In stripes that is only what it spills."""
        if not self._npu.buffer.keep_activations:
            return np.array(self._lives.live_bytes)
        beyond = np.subtract(self._lives.live_bytes, budget.activation_bytes)
        return np.minimum(beyond, self.moves(budget)["spill_bytes"])

    def estimate_ps(self, budget: Budget) -> float:
        """The pass's time alone, under the best schedule for this budget."""
        if (time_ps := self._estimates.get(budget)) is None:
            time_ps = self._estimates[budget] = self._choose(budget)
        return time_ps

    @cached_property
    def _estimates(self) -> dict[Budget, float]:
        return {}

    @cached_property
    def _through_dram(self) -> np.ndarray:
        """Every tensor is written once, and read by each of its readers."""
        moves, sizes = self._lives.moves.copy(), self._lives.output_bytes
        for at, layer in enumerate(self._layers):
            is_apart = layer.has_residual and not self._npu.vector.fuses_residuals
            passes = (at < self._lives.last_reader[at]) + 2 * is_apart
            moves["spill_bytes"][at] = round(sum(self._read_bytes(layer)) + sizes[at] * passes)
        return moves

    def _choose(self, budget: Budget) -> float:
        """Leaves the best schedule in the workspace."""
        space = Space(
            float(budget.activation_bytes),
            budget.weight_buffer_bytes,
            budget.streaming_bytes,
            budget.tile_bytes,
            budget.kept,
        )
        trial, schedules = self._workspace, self._unstriped
        if self.peak_bytes > budget.activation_bytes and self._has_cascades:
            known = self._with_weights_kept if budget.kept > 0.5 else self._with_weights_carried
            own = self._propose(np.array(space[:1]), 1 - budget.kept)
            schedules = np.concatenate([known.view(np.uint8), own.view(np.uint8)]).view(CASCADE)
        return choose_schedule(trial, schedules, space, self._memories)

    def _scheduled(self, budget: Budget) -> np.ndarray:
        self._choose(budget)
        best, table = self._workspace.best, self._table
        check_limit("bytes for one layer", best["spill_bytes"].max(), MAX_LAYER_BYTES)
        check_limit("seconds for one layer", best["compute_ps"].max() / PS_PER_S, MAX_TIME_S)
        moves = self._lives.moves.copy()
        moves["spill_bytes"], moves["stripes"] = best["spill_bytes"].round(), best["stripes"]
        moves["stripes_ps"] = best["compute_ps"].round() - table["compute_ps"]
        if self._memories.rereads_weights:
            moves["reread_bytes"] = (best["stripes"] - 1) * table["weight_bytes"]
        return moves

    @cached_property
    def _layers(self) -> list[Layer]:
        return [plan.layer for plan in self._plans]

    @cached_property
    def _memories(self) -> Memories:
        return Memories.of(self._npu)

    @cached_property
    def _workspace(self) -> Workspace:
        count, rows = len(self._plans), np.frombuffer(b"".join(self._packed_layers), packed.LAYER)
        given = self._table, self._reads, rows, running_order(count, self._repeats)
        return Workspace(*given, np.zeros(count, LOAD), *np.zeros((2, count), SPILLS))

    @cached_property
    def _unstriped(self) -> np.ndarray:
        """Like the next two, it has a row for each schedule and a column for each layer."""
        return unstriped(self._table)[None]

    @cached_property
    def _with_weights_carried(self) -> np.ndarray:
        return self._on_ladder(self._unstriped, streamed=1.0)

    @cached_property
    def _with_weights_kept(self) -> np.ndarray:
        return self._on_ladder(self._with_weights_carried, streamed=0.0)

    @cached_property
    def _has_cascades(self) -> bool:
        rows = self._table["rows"]
        return self._npu.buffer.stripes and bool((np.minimum(rows[1:], rows[:-1]) > 1).any())

    def _propose(self, spaces_bytes: np.ndarray, streamed: float) -> np.ndarray:
        rooms = Rooms(spaces_bytes, streamed, self._memories.spill_ps_per_byte)
        return propose(self._table, self._reads, rooms)

    def _on_ladder(self, known: np.ndarray, streamed: float) -> np.ndarray:
        step = min(len(_LADDER) // 2, ceil(len(self._plans) / _LAYERS_FOR_EVERY_RUNG))
        spaces_bytes = _LADDER[step - 1 :: step] * self.peak_bytes
        new = self._propose(spaces_bytes, streamed)
        distinct = dict.fromkeys(each.tobytes() for each in (*known, *new))
        return np.frombuffer(bytearray().join(distinct), known.dtype).reshape(len(distinct), -1)

    def _rereads(self, layer: Layer, weight_bytes: float, input_bytes: float) -> tuple:
        """The fields of LAYER from `rereads` on."""
        if layer.kind == "attention":
            held_format = operand_formats(layer, self._npu.formats)[1]
            rows_bytes = layer.m * min(layer.k, layer.n) * self._element_bytes
            sizes = layer.groups, rows_bytes, size_bytes(layer.k * layer.n, held_format)
            return Rereads.ATTENTION, layer.m, *sizes, 0, 0
        if layer.on_array:
            return Rereads.PRODUCT, 0, layer.groups, input_bytes, weight_bytes, layer.m, layer.n
        passes = 0 if self._npu.vector.fuses_reductions else layer.reductions
        return Rereads.PASSES, passes, 0, 0, 0, 0, 0

    def _weight_bytes(self, layer: Layer) -> float:
        elements = layer.weight_elements + layer.reused_elements + layer.gathered_elements
        return elements and self._target.weight_bytes(layer, elements)

    def _read_bytes(self, layer: Layer) -> list[float]:
        """From each of its inputs. A layer can read a slice, or a trace's own size."""
        sizes = [self._lives.output_bytes[source] for source in layer.inputs]
        if not layer.input_elements and layer.kind != "gemm":
            return sizes
        total = sum(sizes)
        wanted = layer.input_elements * self._element_bytes
        if not wanted:  # its operand, and a fused residual
            operands = layer.groups * layer.m * layer.k + layer.output_elements
            wanted = min(total, operands * self._element_bytes)
        return [size * wanted / total for size in sizes] if wanted and total else sizes

    @cached_property
    def _reads(self) -> np.ndarray:
        rows = [
            (source, reader, size)
            for reader, layer in enumerate(self._layers)
            for source, size in zip(layer.inputs, self._read_bytes(layer), strict=True)
        ]
        return np.array(rows, READ)

    @cached_property
    def _table(self) -> np.ndarray:
        plans, layers, reads = self._plans, self._layers, self._reads
        table = np.zeros(len(layers), LAYER)
        table["output_bytes"], table["last_reader"], table["live_bytes"] = self._lives[:3]
        table["external_bytes"] = [each.external_elements * self._element_bytes for each in layers]
        own_bytes = table["output_bytes"] + table["external_bytes"]
        table["waiting_bytes"] = table["live_bytes"] - own_bytes - [p.scratch_bytes for p in plans]
        table["weight_bytes"] = list(map(self._weight_bytes, layers))
        bounds = np.searchsorted(reads["reader"], np.arange(len(layers) + 1))
        table["first_read"], table["stop_read"] = bounds[:-1], bounds[1:]
        table["compute_ps"] = [max(1, sum([step.duration_ps for step in p.steps])) for p in plans]
        table["edge_bytes"] = self._lives.moves["input_bytes"] + self._lives.moves["result_bytes"]
        if self._npu.buffer.bandwidth:
            table["sram_bytes"] = [sum([step.sram_bytes for step in p.steps]) for p in plans]
        inputs = table["external_bytes"] + np.bincount(reads["reader"], reads["bytes"], len(layers))
        rereads = map(self._rereads, layers, table["weight_bytes"].tolist(), inputs.tolist())
        for name, column in zip(_REREADS, zip(*rereads, strict=True), strict=True):
            table[name] = column
        table["free_stripes"] = 1
        if any(layer.window for layer in layers):
            self._add_stripes(table)
        return table

    def _add_stripes(self, table: np.ndarray) -> None:
        reads = self._reads
        table["restart_ps"], table["free_stripes"], table["rows"], shared = zip(
            *map(self._slide, self._plans), strict=True
        )
        # A tensor waits in a line buffer for every window between its producer and its reader.
        lag = np.cumsum(shared)
        waits = np.minimum(1, lag[reads["reader"]] - lag[reads["source"]])
        lines = np.bincount(reads["reader"], waits * reads["bytes"], len(table))
        table["line_bytes"] = (lines + table["external_bytes"] * shared) / self._batch

    def _slide(self, plan: LayerPlan) -> tuple[float, float, int, float]:
        """Its costs of stripes, its rows, and the share of an image that two stripes both read."""
        window = plan.layer.window
        if window is None or plan.layer.given_ps:
            return 0.0, 1.0, 0, 0.0
        shared = max(0, window.kernel_rows - window.stride) / window.input_rows
        return *stripe_costs(plan, self._npu), window.output_rows * self._batch, shared
