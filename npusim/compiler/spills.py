"""The DRAM traffic of activations under each schedule of stripes, and the fastest schedule.

The mapper asks for this at every division of a shared buffer that it tries, so it is compiled.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from npusim.base.jit import entry, kernel
from npusim.base.units import PS_PER_S, to_ps
from npusim.compiler.packed import fields
from npusim.compiler.pipeline import MOST_TILES_IN_ROOM, fetched_bytes, pass_ps
from npusim.compiler.stripes import overflow, striped_ps, traffic_cost
from npusim.hardware.formats import FORMATS
from npusim.hardware.npu import Npu
from npusim.hardware.parts import paces_beside_array

SPILLS = np.dtype(
    fields(float, "spill_bytes", "compute_ps", "inner", "outer", "spilled", "passes", "most_bytes")
    + fields(np.int64, "stripes", "stacked"),
    align=True,
)
"""One layer under one schedule. `inner`, `outer` and `spilled` are shares that don't fit: of its
cascade's own tensors, of the others, and of its output."""
_ROUNDING = 1 + 1e-9


class Rereads(IntEnum):
    """What a layer reads again when its operands don't fit."""

    PASSES = 0
    PRODUCT = 1
    ATTENTION = 2


class Space(NamedTuple):
    activation_bytes: float
    weight_buffer_bytes: int
    streaming_bytes: int
    tile_bytes: int
    kept: float


class Memories(NamedTuple):
    spill_ps_per_byte: float
    fetch_ps_per_byte: float
    access_ps_per_byte: float
    latency_ps: float
    accumulator_bytes: float
    shares_port: bool
    """Spills and fetches go to the same memory."""
    holds_io: bool
    rereads_weights: bool
    """For each stripe. The dataflows that don't hold them read them for every fold anyway."""

    @staticmethod
    def of(npu: Npu) -> "Memories":
        spills, fetches, accesses = paces_beside_array(npu, "activations", "weights", "operands")
        return Memories(
            npu.dram.ps_per_byte * spills,
            npu.weights_memory.ps_per_byte * fetches,
            PS_PER_S / (npu.buffer.bandwidth or np.inf) * accesses,
            float(to_ps(npu.weights_memory.latency)),
            FORMATS[npu.formats.accumulator].bits / 8,
            npu.flash is None,
            npu.dram.holds_io,
            npu.array.dataflow == "ws",
        )


class Workspace(NamedTuple):
    """One pass, and the arrays that are filled for it."""

    layers: np.ndarray
    reads: np.ndarray
    packed_layers: np.ndarray
    order: np.ndarray
    loads: np.ndarray
    tried: np.ndarray
    best: np.ndarray


@entry
def choose_schedule(
    workspace: Workspace, schedules: Any, space: Space, memories: Memories
) -> float:
    """Fills `best` from the fastest that costs no more time or traffic than the first schedule,
    which has no stripes. Returns its time."""
    layers, tried = workspace.layers, workspace.tried
    for at, layer in enumerate(layers):
        tried[at].passes, tried[at].most_bytes = _rereads(layer, space, memories)
        workspace.loads[at].fetch_bytes = fetched_bytes(
            workspace.packed_layers[at], space.kept, space.streaming_bytes
        )
    best_ps = best_cost_ps = plain_ps = plain_bytes = np.inf
    for number in range(len(schedules)):
        moved_bytes, reread_bytes = _spill(workspace, schedules[number], space, memories.holds_io)
        if moved_bytes > plain_bytes * _ROUNDING:
            continue
        time_ps = _time_ps(workspace, space, memories)
        cost_ps = time_ps + traffic_cost(moved_bytes, reread_bytes) * memories.spill_ps_per_byte
        if not number:
            plain_ps, plain_bytes = time_ps, moved_bytes
        if cost_ps < best_cost_ps and time_ps <= plain_ps * _ROUNDING:
            best_ps, best_cost_ps = time_ps, cost_ps
            for at in range(len(layers)):
                workspace.best[at] = tried[at]
    return best_ps


@kernel
def _time_ps(workspace: Workspace, space: Space, memories: Memories) -> float:
    tile_bytes = min(space.tile_bytes, space.streaming_bytes / MOST_TILES_IN_ROOM)
    room_bytes = space.streaming_bytes - tile_bytes
    for at, load in enumerate(workspace.loads):
        layer, own, packed = workspace.layers[at], workspace.tried[at], workspace.packed_layers[at]
        cached_bytes = 0 if memories.shares_port else packed.kv_read_bytes
        moved_bytes = own.spill_bytes + layer.edge_bytes + packed.kv_write_bytes
        spill_ps = (moved_bytes + cached_bytes) * memories.spill_ps_per_byte
        access_bytes = layer.sram_bytes + moved_bytes + load.fetch_bytes
        access_bytes += (own.stripes - 1) * layer.weight_bytes * memories.rereads_weights
        load.held_ps = max(own.compute_ps, spill_ps, access_bytes * memories.access_ps_per_byte)
        load.spill_ps = spill_ps * memories.shares_port
        load.fetch_ps = (load.fetch_bytes - cached_bytes) * memories.fetch_ps_per_byte
        if memories.latency_ps:  # a tile keeps its room while it loads, lands and computes
            kept_ps = (load.fetch_ps + load.held_ps) * min(load.fetch_bytes, tile_bytes)
            kept_ps += load.fetch_bytes * memories.latency_ps
            load.held_ps = max(load.held_ps, kept_ps / space.streaming_bytes)
    return pass_ps(workspace.loads, workspace.order, room_bytes * memories.fetch_ps_per_byte)


@kernel
def _spill(
    workspace: Workspace, cascades: Any, space: Space, holds_io: bool
) -> tuple[float, float]:
    """Where the live tensors overflow, the same share of each goes to DRAM. It is written once and
    read by every reader. Returns those bytes, and the weights' that stripes read again."""
    layers, tried = workspace.layers, workspace.tried
    _overflow(layers, tried, cascades, space)
    total_bytes = reread_bytes = cascade_bytes = cascade_ps = 0.0
    for at, layer in enumerate(layers):
        own, cascade, read = tried[at], cascades[at], 0.0
        for each in workspace.reads[layer.first_read : layer.stop_read]:
            read += tried[each.source].spilled * each.bytes
        external, written = own.outer * layer.external_bytes, own.spilled * layer.output_bytes
        cascade_bytes += read + written * (at < layer.last_reader or not holds_io)
        cascade_bytes += external * (not holds_io)
        own.stripes, own.compute_ps = cascade.stripes, layer.compute_ps
        if cascade.stripes == 1:
            cascade_bytes += min((read + external) * own.passes, own.most_bytes)
        else:
            own.compute_ps = striped_ps(
                layer.compute_ps, layer.restart_ps, layer.free_stripes, cascade.stripes
            )
            reread_bytes += (cascade.stripes - 1) * layer.weight_bytes
        cascade_ps += own.compute_ps
        if at + 1 == cascade.stop:
            cascade_bytes += own.inner * (cascade.stripes - 1) * _carried_bytes(cascade, space)
            bytes_per_ps = cascade_bytes / cascade_ps
            for member in tried[
                cascade.start : cascade.stop
            ]:  # they take turns, so they share spills
                member.spill_bytes = member.compute_ps * bytes_per_ps
            total_bytes, cascade_bytes, cascade_ps = total_bytes + cascade_bytes, 0.0, 0.0
    return total_bytes, reread_bytes


@kernel
def _carried_bytes(cascade: Any, space: Space) -> float:
    return cascade.line_bytes + cascade.weight_bytes * (1 - space.kept)


@kernel
def _overflow(layers: Any, tried: Any, cascades: Any, space: Space) -> None:
    """A cascade's own needs come first. A tensor that outlives it meets the worst of its life."""
    depth, inner, outer = 0, 0.0, 0.0
    for at in range(len(layers) - 1, -1, -1):
        own, cascade, last = tried[at], cascades[at], layers[at].last_reader
        if at + 1 == cascade.stop:
            inner_bytes = cascade.working_bytes + _carried_bytes(cascade, space)
            inner = overflow(space.activation_bytes, inner_bytes)
            outer = overflow(space.activation_bytes - inner_bytes, cascade.outer_bytes)
        own.inner, own.outer = inner, outer
        # The stack holds the later layers that overflow more than all between here and them.
        while depth and tried[tried[depth - 1].stacked].outer <= outer:
            depth -= 1
        tried[depth].stacked, depth = at, depth + 1
        low, high = 0, depth - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if tried[middle].stacked <= last else (middle + 1, high)
        own.spilled = inner if at < last < cascade.stop else tried[tried[low].stacked].outer


@kernel
def _rereads(layer: Any, space: Space, memories: Memories) -> tuple[float, float]:
    """What is read again when neither operand fits is the least of three loop orders.

    Gives the further passes over the spilled input in one, and the bytes of the others.
    """
    room, rows, held = max(1.0, space.activation_bytes), layer.rows_bytes, layer.held_bytes
    if layer.rereads == Rereads.PASSES.value:
        return layer.passes, np.inf
    if layer.rereads == Rereads.ATTENTION.value:
        # If neither a head's queries and results fit, nor its keys and values, one pair stays in
        # blocks and the other is read for each block. Each of the two products bears half.
        again = min(held * (2 * rows / room - 1), rows * (2 * held / room - 1))
        return layer.passes, layer.groups * max(0.0, again)
    side = np.sqrt(room / 2 / memories.accumulator_bytes)
    return max(0.0, held / layer.groups / (space.weight_buffer_bytes / 2) - 1), min(
        held * max(0.0, rows / layer.groups / room - 1),
        rows * max(0.0, layer.n / side - 1) + held * max(0.0, layer.m / side - 1),
    )
