"""What the mapper judges its choices by: a lone pass's time if tiles were as small as grains.

Fetches run ahead of compute as far as the weight buffer allows, in the time that spills leave.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npusim.base.jit import kernel
from npusim.compiler.packed import fields
from npusim.networks.layer import Repeat

TOLERANCE = 0.005
"""The share of a pass's time that the mapper gives away for fewer tasks, or the usual division."""
LOAD = np.dtype(
    fields(float, "held_ps", "spill_ps", "fetch_ps", "fetch_bytes") + fields(np.int64, "tiles"),
    align=True,
)
"""A layer holds its engines, and its spill and its fetch take the port that fetches use."""
_MOST_TURNS = 256
# Tiles are halved no further than this, since each is a task to simulate.
MOST_TILES_IN_ROOM, _MOST_TILES = 8, 1024


@lru_cache(maxsize=16)
def running_order(layers: int, repeats: tuple[Repeat, ...]) -> np.ndarray:
    """The layers' places. A long loop is cut short, since its further turns change no choice."""
    pieces, done = [], 0
    for start, stop, count in repeats:
        pieces += [np.arange(done, start), np.tile(np.arange(start, stop), min(count, _MOST_TURNS))]
        done = stop
    return np.concatenate([*pieces, np.arange(done, layers)])


@kernel
def fetched_bytes(layer: Any, kept: float, streaming_bytes: int) -> int:
    """Weights that an earlier layer used can wait in half of the room for fetches."""
    held_bytes = streaming_bytes // 2 * (layer.reused_bytes / max(1, layer.reuse_span_bytes))
    again_bytes = max(0, int(layer.reused_bytes * (1 - kept) - held_bytes))
    return int(layer.weight_bytes * (1 - kept)) + layer.transient_bytes + again_bytes


@kernel
def pass_ps(loads: Any, order: Any, room_ps: float) -> float:
    """`room_ps` is how far fetches may run ahead, in the time that they take."""
    total_ps = ahead_ps = 0.0
    for at in order:
        load = loads[at]
        ahead_ps += load.held_ps - load.spill_ps - load.fetch_ps
        total_ps += load.held_ps - min(0.0, ahead_ps)
        ahead_ps = min(room_ps, max(0.0, ahead_ps))
    return total_ps


class FetchPool(NamedTuple):
    """The part of the weight buffer that fetches pass through."""

    size_bytes: int
    ps_per_byte: float
    latency_ps: int


@kernel
def choose_tiles(loads: Any, order: Any, room: FetchPool, tile_bytes: int) -> None:
    """Gives each layer the `tiles` that bring the pass near its least time.

    A tile can't start until all of it is in, and keeps its room until it ends. That costs nothing
    off the critical path, so most layers stay whole.
    """
    least_ps = pass_ps(loads, order, room.size_bytes * room.ps_per_byte)
    slack_ps = TOLERANCE * least_ps + 1
    size_bytes, stalls = _tile_size(loads, order, room, tile_bytes, least_ps + slack_ps)
    path_ps = 0.0  # through the port up to a layer, and through the engines from there
    for at in order:
        path_ps += loads[at].held_ps
    for at in order:
        load, before_ps = loads[at], path_ps
        path_ps += load.fetch_ps + load.spill_ps - load.held_ps
        spare_ps = 0.0 if stalls else max(0.0, least_ps - max(before_ps, path_ps))
        exposed_ps = min(load.fetch_ps, load.held_ps - load.spill_ps)
        while exposed_ps > load.tiles * (slack_ps + spare_ps):
            load.tiles *= 2  # so that a language model's passes mostly agree
    for load in loads:
        each_bytes = max(1.0, min(size_bytes, np.ceil(load.fetch_bytes / load.tiles)))
        load.tiles = max(1, int(np.ceil(load.fetch_bytes / each_bytes)))


@kernel
def _tile_size(loads: Any, order: Any, room: FetchPool, most_bytes: int, goal_ps: float) -> Any:
    """The largest that leaves fetches the room that they need, beside one tile that loads and one
    that computes. Also says whether they ever wait for room, so that any layer may be critical."""
    size_bytes = total_bytes = 0.0
    for at in order:
        size_bytes = max(size_bytes, min(most_bytes, loads[at].fetch_bytes))
        total_bytes += loads[at].fetch_bytes
    if total_bytes <= room.size_bytes:
        return size_bytes, False
    least_bytes = np.ceil(room.size_bytes / MOST_TILES_IN_ROOM)
    if room.latency_ps < TOLERANCE * room.size_bytes * room.ps_per_byte:
        least_bytes = max(least_bytes, np.ceil(total_bytes / _MOST_TILES))
    while True:
        ahead_ps = (room.size_bytes - 2 * size_bytes) * room.ps_per_byte - room.latency_ps
        time_ps = pass_ps(loads, order, max(0.0, ahead_ps))
        if size_bytes <= least_bytes or (ahead_ps >= 0 and time_ps <= goal_ps):
            return size_bytes, time_ps > pass_ps(loads, order, np.inf) * (1 + TOLERANCE)
        size_bytes = max(least_bytes, np.ceil(size_bytes / 2))
