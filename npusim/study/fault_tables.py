"""The tables that describe a die's faults and what was done about them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim.compiler.odds import die_of
from npusim.protections.faws.tables import faws_tables
from npusim.study.frames import by_stream, frame
from npusim.study.tenants import Tenant

if TYPE_CHECKING:
    from pandas import DataFrame

Maker = Callable[[], Any]
_MOST_PE_ROWS = 2**18


def fault_tables(tenants: Sequence[Tenant]) -> dict[str, Callable[[], "DataFrame"]]:
    """Each is made only when it is asked for."""
    if not tenants[0].target.npu.faults:
        return {}
    makers: dict[str, dict[str, Maker]] = {}
    for tenant in tenants:
        own = tenant.campaign.comparisons(tenant.protections) if tenant.campaign else {}
        for name, maker in (own | faws_tables(tenant.protections)).items():
            makers.setdefault(name, {})[tenant.name] = maker
    tables: dict[str, Maker] = {name: partial(_of_streams, each) for name, each in makers.items()}
    return tables | {"pes": partial(_pes, die_of(tenants[0].target).rates)}


def _of_streams(makers: dict[str, Maker]) -> "DataFrame":
    return by_stream({name: maker() for name, maker in makers.items()})


def _pes(rates: np.ndarray) -> "DataFrame":
    """A row for each PE. On a very large die, the worst of each square of `side` PEs."""
    side = int(np.ceil(np.sqrt(rates.size / _MOST_PE_ROWS)))
    for axis in (1, 2):
        rates = np.maximum.reduceat(rates, np.arange(0, rates.shape[axis], side), axis)
    unit, row, col = np.indices(rates.shape).reshape(3, -1)
    columns = {"unit": unit, "row": row * side, "col": col * side, "rate": rates.ravel()}
    return frame(columns | {"side": side})
