"""Cascades of convolutions that run a few rows at a time, so that their tensors stay on chip.

A stripe passes through the whole cascade before the next begins. Nothing is computed twice: the
rows that two stripes share wait in line buffers. Those and the cascade's weights take activation
space for as long as the cascade runs.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from npusim.base.jit import entry, kernel
from npusim.base.units import to_ps
from npusim.compiler.plan import Engine, LayerPlan
from npusim.hardware.npu import Npu

LONGEST_CASCADE = 16
# Traffic that hides behind compute still costs energy, so it settles ties in time.
_TRAFFIC_WEIGHT = 0.005
# Reading a weight again from SRAM, in bytes of DRAM traffic.
_SRAM_WEIGHT = 1 / 32

LAYER = np.dtype(
    [
        ("output_bytes", float),
        ("external_bytes", float),
        ("live_bytes", float),  # while it runs whole
        ("waiting_bytes", float),  # earlier outputs that it or a later layer reads
        ("weight_bytes", float),
        ("line_bytes", float),
        ("compute_ps", float),
        ("restart_ps", float),
        ("free_stripes", float),
        ("rows", np.int64),  # of the whole batch; 0 if it can't join a cascade
        ("last_reader", np.int64),
        ("first_read", np.int64),  # its entries in the array of READ
        ("stop_read", np.int64),
        ("edge_bytes", float),  # of the request's own input and result
        ("sram_bytes", float),
        ("rereads", np.int64),  # which of `spills.Rereads`, and then its sizes
        ("passes", float),
        ("groups", float),
        ("rows_bytes", float),
        ("held_bytes", float),
        ("m", float),
        ("n", float),
    ]
)
READ = np.dtype([("source", np.int64), ("reader", np.int64), ("bytes", float)])
CASCADE = np.dtype(
    [
        ("start", np.int64),
        ("stop", np.int64),
        ("stripes", np.int64),
        ("working_bytes", float),  # one stripe of the tensors that live together
        ("line_bytes", float),
        ("weight_bytes", float),
        ("outer_bytes", float),  # whole tensors that enter, leave or pass by
    ]
)


def stripe_costs(plan: LayerPlan, npu: Npu) -> tuple[float, float]:
    """The time that each further stripe adds, and how many stripes still keep every fold full."""
    launch_ps, placement = to_ps(npu.launch), plan.placement
    if placement is None:
        return launch_ps, np.inf
    thinnest_cycles, restart_cycles = placement.stripe_cycles
    matrix_ps = sum(step.duration_ps for step in plan.steps if step.engine == Engine.MATRIX)
    cycle_ps = max(1, matrix_ps - launch_ps) / placement.cycles
    return launch_ps + restart_cycles * cycle_ps, max(1.0, matrix_ps / (thinnest_cycles * cycle_ps))


@kernel
def striped_ps(whole_ps: float, restart_ps: float, free_stripes: float, stripes: int) -> float:
    """A layer's time in stripes."""
    return whole_ps * max(1.0, stripes / free_stripes) + restart_ps * (stripes - 1)


def unstriped(layers: np.ndarray) -> np.ndarray:
    """The schedule in which every layer is a cascade of its own."""
    schedule = np.zeros(len(layers), CASCADE)
    schedule["start"] = np.arange(len(layers))
    schedule["stop"], schedule["stripes"] = schedule["start"] + 1, 1
    schedule["outer_bytes"] = layers["live_bytes"]
    return schedule


@kernel
def overflow(space_bytes: float, wanted_bytes: float) -> float:
    """The share that doesn't fit."""
    return max(0.0, wanted_bytes - max(0.0, space_bytes)) / max(1.0, wanted_bytes)


@kernel
def traffic_cost(spill_bytes: float, reread_bytes: float) -> float:
    """What a choice of stripes minimises beside its time, in bytes of DRAM's time."""
    return _TRAFFIC_WEIGHT * (spill_bytes + _SRAM_WEIGHT * reread_bytes)


class Rooms(NamedTuple):
    """The sizes of activation space to find schedules for, from the largest down."""

    spaces_bytes: np.ndarray
    streamed: float
    """The share of the weights that isn't on chip already."""
    ps_per_byte: float


class _Search(NamedTuple):
    """For each layer and room, the best way found to run up to there, and its last cascade."""

    costs_ps: np.ndarray
    cascades: np.ndarray


def propose(layers: np.ndarray, reads: np.ndarray, rooms: Rooms) -> np.ndarray:
    """A good schedule for each room, as a row that gives each layer's cascade.

    Dynamic programming over the cuts, which judges each cascade as if its neighbours spilled no
    more than it does.
    """
    costs_ps = np.full((len(layers) + 1, len(rooms.spaces_bytes)), np.inf)
    costs_ps[0] = 0
    search = _Search(costs_ps, np.zeros(costs_ps[1:].shape, CASCADE))
    _choose(layers, reads, rooms, search)
    return np.ascontiguousarray(search.cascades.T)


@entry
def _choose(layers: Any, reads: Any, rooms: Rooms, search: _Search) -> None:
    for start in range(len(layers)):
        stripes = 0
        while stripes < max(1, layers[start].rows):
            stripes = min(max(1, layers[start].rows), max(stripes + 1, stripes * 3 // 2))
            _try_cascades(layers, reads, rooms, search, start, stripes)
    cascades = search.cascades
    for index in range(len(layers) - 2, -1, -1):
        for room in range(len(rooms.spaces_bytes)):
            if cascades[index + 1, room].start <= index:
                cascades[index, room] = cascades[index + 1, room]


@register_jitable(error_model="numpy", _nrt=False)
def _try_cascades(
    layers: Any, reads: Any, rooms: Rooms, search: _Search, start: int, stripes: int
) -> None:
    """Lengthens a cascade from `start` layer by layer. With one stripe, it stays a lone layer."""
    rows, outer_bytes = layers[start].rows, layers[start].waiting_bytes
    compute_ps = live_bytes = line_bytes = weight_bytes = inner_moved = outer_moved = 0.0
    for index in range(start, min(len(layers), start + (LONGEST_CASCADE if stripes > 1 else 1))):
        layer = layers[index]
        rows, working_bytes = min(rows, layer.rows), 0.0
        if stripes == 1:
            outer_bytes = layer.live_bytes
        elif rows < stripes:
            return
        else:
            live_bytes = max(live_bytes, layer.live_bytes)
            working_bytes = live_bytes * np.ceil(rows / stripes) / rows
            line_bytes += layer.line_bytes
            weight_bytes += layer.weight_bytes
            outer_bytes += layer.external_bytes + layer.output_bytes
            if line_bytes + weight_bytes * rooms.streamed > rooms.spaces_bytes[0]:
                return
        outer_moved += layer.output_bytes
        for at in range(layer.first_read, layer.stop_read):
            source = layers[reads[at].source]
            if reads[at].source >= start and source.last_reader == index:
                outer_bytes -= source.output_bytes
                outer_moved -= source.output_bytes
                inner_moved += source.output_bytes + reads[at].bytes
            else:
                outer_moved += reads[at].bytes
        compute_ps += striped_ps(layer.compute_ps, layer.restart_ps, layer.free_stripes, stripes)
        if stripes == 1 or index > start:
            cascade = (
                start,
                index + 1,
                stripes,
                working_bytes,
                line_bytes,
                weight_bytes,
                outer_bytes,
            )
            _offer(rooms, search, cascade, compute_ps, inner_moved, outer_moved)


@register_jitable(error_model="numpy", _nrt=False, forceinline=True)
def _offer(
    rooms: Rooms,
    search: _Search,
    cascade: tuple,
    compute_ps: float,
    inner_moved: float,
    outer_moved: float,
) -> None:
    """Keeps a cascade, given as the fields of CASCADE, for the rooms in which it is the best yet.

    `inner_moved` and `outer_moved` are the traffic of its tensors if they spill wholly.
    """
    start, stop, stripes, working_bytes, line_bytes, weight_bytes, outer_bytes = cascade
    carried_bytes = line_bytes + weight_bytes * rooms.streamed
    inner_bytes = working_bytes + carried_bytes
    inner_moved += (stripes - 1) * carried_bytes
    reread_bytes = (stripes - 1) * weight_bytes
    for room, space_bytes in enumerate(rooms.spaces_bytes):
        if carried_bytes > space_bytes:  # and so in every later room
            return
        moved = overflow(space_bytes, inner_bytes) * inner_moved
        moved += overflow(space_bytes - inner_bytes, outer_bytes) * outer_moved
        total_ps = search.costs_ps[start, room] + max(compute_ps, moved * rooms.ps_per_byte)
        total_ps += traffic_cost(moved, reread_bytes) * rooms.ps_per_byte
        if total_ps < search.costs_ps[stop, room]:
            search.costs_ps[stop, room], kept = total_ps, search.cascades[stop - 1, room]
            kept.start, kept.stop, kept.stripes = start, stop, stripes
            kept.working_bytes, kept.line_bytes = working_bytes, line_bytes
            kept.weight_bytes, kept.outer_bytes = weight_bytes, outer_bytes
