"""The throughput that no scheduler beats."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npusim.compiler.program import Demand


class Load(NamedTuple):
    """One stream's average request."""

    demand: Demand
    standalone_ps: float
    concurrency: int = 1
    arrivals_per_ps: float = float("inf")


class Bound(NamedTuple):
    stp: float
    prices: tuple[float, ...]
    """The STP that one more unit of time would buy, for the first four fields of `Demand`."""


def upper_bound(loads: Sequence[Load]) -> Bound:
    """The most STP for which no engine is asked for more than all of its time.

    The unknowns are the streams' shares of STP, which keeps the programme well scaled.
    """
    costs = np.array([np.divide(load.demand[:4], load.standalone_ps) for load in loads]).T
    most = [
        load.standalone_ps * min(load.arrivals_per_ps, load.concurrency / load.demand.chain_ps)
        for load in loads
    ]
    if len(loads) == 1:  # a design point shouldn't pay for a solver
        dearest = costs[:, 0] == costs.max()
        is_engine_bound = costs.max() * most[0] >= 1
        prices = dearest / dearest.sum() / costs.max() * is_engine_bound
        return Bound(float(min(most[0], 1 / costs.max())), tuple(prices.tolist()))
    from scipy.optimize import linprog

    limits = [(0, each) for each in most]
    best = linprog(-np.ones(len(loads)), A_ub=costs, b_ub=np.ones(len(costs)), bounds=limits)
    return Bound(float(-best.fun) + 0.0, tuple((-best.ineqlin.marginals).tolist()))
