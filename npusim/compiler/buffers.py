"""Divides the on-chip memory between the streams of one run."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from npusim.base.errors import InputError
from npusim.compiler.pipeline import TOLERANCE
from npusim.hardware.memories import Buffer

# Activations save more traffic per byte than weights do, but fetches need room to run ahead.
_USUAL_FOR_ACTIVATIONS = 0.75
_SHARES_TRIED = (1 / 32, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 15 / 16, 63 / 64)
_HALVINGS = 3
_LEAST_FOR_WEIGHTS_BYTES = 1024  # or tiles would be smaller than a burst of DRAM
_MOST_FOR_TRANSIENTS = 0.25


class Need(NamedTuple):
    """What one stream would like to have on chip."""

    weight_bytes: int
    transient_bytes: float
    """The largest fetch that can't be kept for the next request."""
    activation_bytes: int
    untiled_bytes: tuple[int, ...] = ()
    """Profiled layers' weights, which stay whole if they fit."""
    concurrency: int = 1
    reserved_bytes: int = 0
    estimate_ps: "Callable[[Budget], float] | None" = None
    """A request's time alone, within a budget."""


class Budget(NamedTuple):
    """One stream's share."""

    streaming_bytes: int
    """The part of the weight buffer that fetches pass through; all streams share it."""
    withheld_bytes: int
    """What this stream must leave free there, for the others' reservations."""
    tile_bytes: int
    kept: float
    """The share of every layer's weights that stays on chip."""
    weight_buffer_bytes: int
    activation_bytes: float
    """For each concurrent request."""


def divide(buffer: Buffer, needs: Sequence[Need], interleaved: bool) -> list[Budget]:
    """Requests that never run at the same time can each use all of the activation space."""
    buffer = buffer.usable
    if buffer.shared:
        return _divide_shared(buffer, buffer.shared, needs, interleaved)
    space = buffer.activations or float("inf")
    return _budgets(buffer, needs, interleaved, buffer.weights or 0, space)


def _divide_shared(
    buffer: Buffer, size_bytes: int, needs: Sequence[Need], interleaved: bool
) -> list[Budget]:
    """Activations get what they need, up to the usual share, unless another division is faster."""

    def split_at(space: int) -> list[Budget]:
        return _budgets(buffer, needs, interleaved, size_bytes - space, float(space))

    each = [need.activation_bytes * (need.concurrency if interleaved else 1) for need in needs]
    wanted = sum(each) if interleaved else max(each)
    usual_space = min(wanted, int(size_bytes * _USUAL_FOR_ACTIVATIONS))
    usual = split_at(usual_space)
    estimates = [need.estimate_ps for need in needs if need.estimate_ps]
    if not wanted or len(estimates) < len(needs) or (usual_space == wanted and usual[0].kept == 1):
        return usual
    usual_ps = [estimate(budget) for estimate, budget in zip(estimates, usual, strict=True)]

    def slowdown(budgets: list[Budget]) -> float:
        times = zip(estimates, budgets, usual_ps, strict=True)
        return sum([estimate(budget) / time_ps for estimate, budget, time_ps in times]) / len(needs)

    # Requests that are woven need the room to run ahead, which their times alone don't show.
    is_lone = len(needs) == 1 and not (interleaved and needs[0].concurrency > 1)
    free_bytes = size_bytes - sum(need.reserved_bytes for need in needs)
    most = min(wanted, int(free_bytes * _SHARES_TRIED[-1]), free_bytes - _LEAST_FOR_WEIGHTS_BYTES)
    most = max(usual_space, most * is_lone)
    if slowdown(_budgets(buffer, needs, interleaved, size_bytes, float(most))) > 1 - TOLERANCE:
        return usual  # even a buffer that was counted twice would gain nothing
    spaces = [int(size_bytes * share) for share in _SHARES_TRIED]
    spaces += [_beside(free_bytes, needs), usual_space]
    costs = _explore(lambda at: slowdown(split_at(at)), spaces, most) | {usual_space: 1.0}
    enough = min(costs.values()) * (1 + TOLERANCE)
    good = (space for space, cost in costs.items() if cost <= enough)
    return split_at(min(good, key=lambda space: abs(space - usual_space)))


def _beside(size_bytes: int, needs: Sequence[Need]) -> int:
    """The most space beside which all weights are kept."""
    weight_bytes = sum(need.weight_bytes for need in needs)
    transient_bytes = 2 * max(need.transient_bytes for need in needs)
    room_bytes = min(weight_bytes + transient_bytes, weight_bytes / (1 - _MOST_FOR_TRANSIENTS))
    return size_bytes - ceil(room_bytes) - 1


def _explore(cost: Callable[[int], float], points: list[int], most: int) -> dict[int, float]:
    """The costs of these points up to `most`, and of some more around the best."""
    costs = {at: cost(at) for at in (*points, most) if 0 < at <= most}
    for _ in range(_HALVINGS if costs else 0):
        best, known = min(costs, key=costs.__getitem__), [0, *sorted(costs), most]
        place = known.index(best)
        middles = {(best + known[place + side]) // 2 for side in (-1, 1)}
        costs |= {at: cost(at) for at in sorted(middles - costs.keys())}
    return costs


def _budgets(
    buffer: Buffer, needs: Sequence[Need], interleaved: bool, weight_bytes: int, space: float
) -> list[Budget]:
    wanted = [need.activation_bytes for need in needs]
    copies = [need.concurrency for need in needs]
    shares = _even_shares(space, wanted, copies) if interleaved else [space] * len(needs)
    reserved_bytes = sum(need.reserved_bytes for need in needs)
    if reserved_bytes >= weight_bytes:
        raise InputError(
            f"the streams reserve {reserved_bytes:,} of the {weight_bytes:,} bytes for weights, "
            "which leaves none to share",
            key=("streams",),
        )
    kept = _kept_share(weight_bytes - reserved_bytes, needs) if buffer.keep_weights else 0.0
    streaming_bytes = ceil(weight_bytes - kept * sum(need.weight_bytes for need in needs))
    budgets = []
    for need, share in zip(needs, shares, strict=True):
        withheld_bytes = reserved_bytes - need.reserved_bytes
        # A stream's tiles must fit its reservation, or the reservation guarantees nothing.
        room_bytes = need.reserved_bytes or streaming_bytes - withheld_bytes
        tile_bytes = max(1, min(buffer.tile or room_bytes, room_bytes // 2))
        budgets.append(
            Budget(streaming_bytes, withheld_bytes, tile_bytes, kept, weight_bytes, share)
        )
    return budgets


def _even_shares(space: float, wanted: list[int], copies: list[int]) -> list[float]:
    """Equal shares, except that what a small request can't use goes to the larger ones."""
    if space == float("inf"):
        return [space] * len(wanted)
    shares, sharers = [0.0] * len(wanted), sum(copies)
    for index in sorted(range(len(wanted)), key=wanted.__getitem__):
        shares[index] = min(wanted[index], space / sharers)
        space -= shares[index] * copies[index]
        sharers -= copies[index]
    return [share + space / sum(copies) for share in shares]


def _kept_share(buffer_bytes: int, needs: Sequence[Need]) -> float:
    """The same share of every layer stays, so that traffic falls smoothly as the buffer grows.

    What streams is scaled down by that share, and so is the room it needs: fetches can still run
    as many layers ahead as half of the buffer would hold.
    """
    transient_bytes = 2 * max(need.transient_bytes for need in needs)
    room_bytes = buffer_bytes - min(transient_bytes, buffer_bytes * _MOST_FOR_TRANSIENTS)
    total_bytes = sum(need.weight_bytes for need in needs)
    if total_bytes <= room_bytes:
        return 1.0
    whole = (size for need in needs for size in need.untiled_bytes if size <= buffer_bytes)
    ahead_bytes = max([room_bytes / 2, *whole])
    if ahead_bytes >= room_bytes:
        return 0.0
    return (room_bytes - ahead_bytes) / (total_bytes - ahead_bytes)
