"""The tables that describe a die's faults and what was done about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim.base.progress import with_progress
from npusim.compiler.lowering import Lowering
from npusim.compiler.odds import die_of
from npusim.hardware.die import Die
from npusim.hardware.npu import Npu
from npusim.networks.model import Lengths
from npusim.protections.faws.tables import faws_tables
from npusim.protections.redundancy.base import Redundancy
from npusim.results.frames import by_stream, frame
from npusim.results.run import StreamRun
from npusim.study.deployment import Deployment

if TYPE_CHECKING:
    from pandas import DataFrame

Maker = Callable[[], Any]
_MOST_PE_ROWS = 2**18


def fault_tables(
    npu: Npu, deployments: Sequence[Deployment]
) -> dict[str, Callable[[], "DataFrame"]]:
    """Each is made only when it is asked for."""
    makers: dict[str, dict[str, Maker]] = {}
    for deployment in deployments:
        own = (
            deployment.campaign.model.comparisons(deployment.protections)
            if deployment.campaign
            else {}
        )
        for name, maker in (own | faws_tables(deployment.protections)).items():
            makers.setdefault(name, {})[deployment.name] = maker
    tables: dict[str, Maker] = {name: partial(_of_streams, each) for name, each in makers.items()}
    first = deployments[0].target
    dies = {each.core_name: die_of(replace(first, npu=each)) for each in npu.every_core}
    return tables | ({"pes": partial(_pes, dies)} if any(x.flaws for x in dies.values()) else {})


def retry_bound(stream: StreamRun) -> dict[str, float]:
    """What the ended requests' `retries` would be expected to reach, whatever their values."""
    given, served = stream.workload, stream.served
    model, target, protections = given.model, given.lowering.target, given.lowering.protections
    if not any(isinstance(each, Redundancy) for each in protections):
        return {}
    worst = [x.at_worst() if isinstance(x, Redundancy) else x for x in protections]
    workload = replace(given, lowering=Lowering(model, target, worst))
    lengths, retries = None, 0.0
    if len(served.columns.get("seq", ())):  # replayed requests have lengths of their own
        lengths = Lengths(int(served.columns["seq"].max()), int(served.passes.max()))
    for group in with_progress("Bounding retries", model.passes(stream.batch, lengths)):
        program = workload.program(group)
        rows = program.order
        while len(rows := rows[program.tasks["retry_offset"][rows] > 0]):
            retries += float(program.tasks["alarm_odds"][rows].sum())
            rows = _next_checks(program.tasks, rows + program.tasks["retry_offset"][rows])
    return {"retries_upper_bound": retries * len(served.retries)}


def _next_checks(tasks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The last task of each retry that starts at these rows."""
    ends = np.flatnonzero(tasks["releases"])
    return ends[np.searchsorted(ends, rows)]


def _of_streams(makers: dict[str, Maker]) -> "DataFrame":
    return by_stream({name: maker() for name, maker in makers.items()})


def _pes(dies: Mapping[str | None, Die]) -> "DataFrame":
    """Each core's, if there are any."""
    import pandas as pd

    tables = {name: _pes_of(each.rates) for name, each in dies.items()}
    if None in tables:
        return tables[None]
    return pd.concat([each.assign(core=name) for name, each in tables.items()], ignore_index=True)


def _pes_of(rates: np.ndarray) -> "DataFrame":
    """A row for each PE. On a very large die, the worst of each square of `side` PEs."""
    side = int(np.ceil(np.sqrt(rates.size / _MOST_PE_ROWS)))
    for axis in (1, 2):
        rates = np.maximum.reduceat(rates, np.arange(0, rates.shape[axis], side), axis)
    unit, row, col = np.indices(rates.shape).reshape(3, -1)
    columns = {"unit": unit, "row": row * side, "col": col * side, "rate": rates.ravel()}
    return frame(columns | {"side": side})
