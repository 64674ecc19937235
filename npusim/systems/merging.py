"""Puts together what several chips' runs made of one stream's requests."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from npusim.compiler.program import NO_DEMAND
from npusim.engine.state import NEVER
from npusim.schedulers.bound import Load
from npusim.serving.served import Served

_NOT_BY_REQUEST = ("in_flight_", "dropped_")


class Hand(NamedTuple):
    """The requests that were dealt to one replica."""

    served: Served
    replica: int
    turns: int


def over_replicas(hands: Sequence[Hand]) -> Served:
    if len(hands) == 1:
        return hands[0].served
    all_served = [hand.served for hand in hands]
    order = np.concatenate([each.end_ps for each in all_served]).argsort(kind="stable")
    joined: dict[str, Any] = {}
    for name in (field.name for field in fields(Served)):
        if isinstance(getattr(all_served[0], name), np.ndarray):
            values = np.concatenate([getattr(each, name) for each in all_served])
            joined[name] = values if name.startswith(_NOT_BY_REQUEST) else values[order]
    joined["request"] = np.concatenate([x.served.request * x.turns + x.replica for x in hands])[
        order
    ]
    replica = np.repeat([x.replica for x in hands], [len(x.request) for x in all_served])
    # A replica with one client has batches of one, and says nothing of them.
    columns = {
        name: np.concatenate([x.columns.get(name, np.ones_like(x.request)) for x in all_served])[
            order
        ]
        for name in all_served[0].columns
    }
    return replace(
        all_served[0],
        **joined,
        columns=columns | {"replica": replica[order]},
        load=_shared_load(all_served),
        summary={name: _figure(name, all_served) for name in all_served[0].summary},
    )


def _weights(all_served: Sequence[Served]) -> np.ndarray:
    counts = np.array([np.count_nonzero(~each.failed) for each in all_served], float)
    return counts / counts.sum() if counts.any() else np.full(len(counts), 1 / len(counts))


def _shared_load(all_served: Sequence[Served]) -> Load:
    """A request asks of the mean replica only its share."""
    demand, standalone_ps, loads = NO_DEMAND, 0.0, [each.load for each in all_served]
    for load, weight in zip(loads, _weights(all_served).tolist(), strict=True):
        demand = demand.plus(load.demand.times(weight / len(loads)))
        standalone_ps += weight * load.standalone_ps
    concurrency = max(load.concurrency for load in loads)
    return Load(demand, standalone_ps, concurrency, sum(load.arrivals_per_ps for load in loads))


def _figure(name: str, all_served: Sequence[Served]) -> Any:
    """Counts add up, a peak is the fullest chip's, and other figures are means over requests."""
    pairs = zip(
        (each.summary.get(name, 1) for each in all_served), _weights(all_served), strict=True
    )
    if not (known := [(value, weight) for value, weight in pairs if value is not None]):
        return None
    values, weights = zip(*known, strict=True)
    if "peak" in name or "max" in name:
        return max(values)
    if isinstance(values[0], int):
        return sum(values)
    return float(np.average(values, weights=weights if any(weights) else None))


def over_pools(read: Served, handed: np.ndarray, decoded: Served) -> Served:
    """`handed` are the rows of `read` that went on to be decoded, in the order that they did.

    Such a request gives its first token when the decoding chips take it in.
    """
    rows = handed[decoded.request]
    is_over = np.ones(len(read.request), bool)
    is_over[handed] = False
    waiting = np.setdiff1d(np.arange(len(handed)), decoded.request)
    # Those that the end of the run caught on their way are not among the decoding chips' own.
    token_ps = np.full(len(waiting), NEVER)
    by_arrival = decoded.in_flight_ps.argsort(kind="stable")
    token_ps[: len(by_arrival)] = decoded.in_flight_token_ps[by_arrival]
    given, owed = np.zeros((2, len(waiting)), int)
    given[: len(by_arrival)] = decoded.in_flight_given[by_arrival]
    owed[: len(by_arrival)] = decoded.in_flight_owed[by_arrival]

    def both(name: str, later: np.ndarray) -> np.ndarray:
        return np.concatenate([getattr(read, name)[is_over], later])

    kept: dict[str, Any] = {
        name: both(name, getattr(read, name)[rows])
        for name in ("request", "arrival_ps", "start_ps")
    }
    added: dict[str, Any] = {
        name: both(name, getattr(read, name)[rows] + getattr(decoded, name))
        for name in ("passes", "standalone_ps", "retries", "corrected_hazard", "undetected_hazard")
    }
    seq = read.columns["seq"]
    return replace(
        read,
        **kept,
        **added,
        first_token_ps=both("first_token_ps", decoded.start_ps),
        end_ps=both("end_ps", decoded.end_ps),
        failed=both("failed", decoded.failed),
        in_flight_ps=np.concatenate([read.in_flight_ps, read.arrival_ps[handed[waiting]]]),
        in_flight_token_ps=np.concatenate([read.in_flight_token_ps, token_ps]),
        in_flight_given=np.concatenate([read.in_flight_given, given + (given > 0)]),
        in_flight_owed=np.concatenate([read.in_flight_owed, owed]),
        columns={"seq": np.concatenate([seq[is_over], seq[rows]])},
        load=_tighter_load(read, decoded, added["standalone_ps"]),
        summary=read.summary | {k: v for k, v in decoded.summary.items() if k != "prefix_hit_rate"},
    )


def _tighter_load(read: Served, decoded: Served, standalone_ps: np.ndarray) -> Load:
    """For each request that ended, the work of whichever chips had more of it."""
    loads = [
        each.load._replace(
            demand=each.load.demand.times(min(1, len(each.request) / len(standalone_ps)))
        )
        if len(standalone_ps) and len(each.request)
        else each.load
        for each in (read, decoded)
    ]
    tighter = max(loads, key=lambda load: max(load.demand.busy_ps))
    alone_ps = standalone_ps.mean() if len(standalone_ps) else sum(x.standalone_ps for x in loads)
    return tighter._replace(
        standalone_ps=float(alone_ps), arrivals_per_ps=read.load.arrivals_per_ps
    )
