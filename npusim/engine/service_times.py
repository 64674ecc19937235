"""How long each op takes: the stock time, or what the part's component says."""

from collections import defaultdict
from math import isfinite
from typing import Any

import numpy as np
import simpy

from npusim.engine.queues import Queues
from npusim.engine.runs import TaskRun
from npusim.errors import InputError, check_limit
from npusim.hardware.component import OP_KINDS, Component, Op
from npusim.hardware.npu import MOST_PARTS
from npusim.units import MAX_TIME_S, PS_PER_S


class ServiceTimes:
    """A component hears of each op once and whole, on a clock of its own.

    The machine may then pause the op, for want of room or for an earlier one, and a new plan may
    take it up again. The component's clock is ahead of the machine's only by work still owed.
    """

    def __init__(self, queues: Queues) -> None:
        self._queues, self._parts = queues, queues.parts
        self._streams = queues.slots["stream"].tolist()
        self._partitions = queues.slots["partition"].tolist()
        self._copies: dict[tuple[int, int], tuple[Component, simpy.Environment]] = {}
        self._begun: dict[tuple[int, int], tuple[Op, int]] = {}
        self._totals_ps: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, MOST_PARTS)))

    def begin(self, run: TaskRun, op: int, now_ps: int) -> int:
        part = run.part[op]
        if not (component := self._parts[part].component):
            return run.took_ps[op]
        queues, stream = self._queues, self._streams[run.slot]
        names = queues.workloads[stream].stream, queues.layer_of(stream, run.task).name
        stock_ps = queues.timeline.tasks["stock_ps"].item(run.task, op)
        asked = Op(stock_ps, run.size_bytes[op], *names, OP_KINDS[op])
        known, took_ps = self._begun.get((run.slot, op), (None, 0))
        if known != asked:
            place = part, 0 if self._parts[part].is_common else self._partitions[run.slot]
            if place not in self._copies:
                self._copies[place] = component.for_one_run(), simpy.Environment()
            took_ps = _served_ps(*self._copies[place], asked, now_ps)
            self._begun[run.slot, op] = asked, took_ps
            self._totals_ps[stream][:, part] += took_ps, stock_ps
        return took_ps

    def end(self, run: TaskRun, op: int) -> None:
        if self._begun:
            self._begun.pop((run.slot, op), None)

    def pace(self, stream: int) -> tuple[float, ...]:
        """For each part, what the stream's ops took over what the stock part would have."""
        totals_ps = self._totals_ps[stream].T.tolist()
        return tuple(took / stock if stock else 1.0 for took, stock in totals_ps)


def _served_ps(component: Component, env: simpy.Environment, op: Op, now_ps: int) -> int:
    if env.now < now_ps:
        env.run(now_ps)
    since_ps, process = env.now, component.serve(env, op)
    if not hasattr(process, "throw"):
        raise _yields_no_events(component)
    ended: Any = env.process(process)
    while not ended.processed:
        if not isfinite(env.peek()):
            raise InputError(f"component {component.kind!r} waits for an event that never comes")
        check_limit("simulated seconds", env.peek() / PS_PER_S, MAX_TIME_S)
        try:
            env.step()
        except RuntimeError as error:
            if "Invalid yield value" in str(error):  # SimPy has no class for it
                raise _yields_no_events(component) from None
            raise
    return max(1, round(env.now - since_ps))


def _yields_no_events(component: Component) -> InputError:
    cause = "must yield SimPy events, such as env.timeout(op.duration_ps)"
    return InputError(f"serve of component {component.kind!r} {cause}")
