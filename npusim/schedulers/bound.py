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


def upper_bound(loads: Sequence[Load]) -> float:
    """The most STP for which no engine is asked for more than all of its time.

    The unknowns are the streams' shares of STP, which keeps the programme well scaled.
    """
    costs = np.array([np.divide(load.demand[:4], load.standalone_ps) for load in loads]).T
    most = [
        load.standalone_ps * min(load.arrivals_per_ps, load.concurrency / load.demand.chain_ps)
        for load in loads
    ]
    if len(loads) == 1:  # a design point shouldn't pay for a solver
        return float(min(most[0], 1 / costs.max()))
    from scipy.optimize import linprog

    limits = [(0, each) for each in most]
    best = linprog(-np.ones(len(loads)), A_ub=costs, b_ub=np.ones(len(costs)), bounds=limits)
    return float(-best.fun) + 0.0
