"""What a timing run leaves behind."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from npusim.compiler.lowering import Lowering
from npusim.compiler.workload import Workload
from npusim.engine.host import History
from npusim.hardware.npu import Npu
from npusim.schedulers.base import Scheduler
from npusim.schedulers.bound import Load
from npusim.serving.served import Served
from npusim.systems.layout import Layout

if TYPE_CHECKING:
    from npusim.protections.upkeep import Upkeep
    from npusim.results.exposure import ExposureMeter

OUTCOMES = ("clean", "corrected", "retried", "undetected", "failed")


@dataclass
class Spread:
    """Where a stream ran, on a system of several chips."""

    layout: Layout
    dies: Sequence[tuple[Lowering, float]]
    """What the first request runs on each distinct die, and on how many."""
    replicas: int
    """Those that had requests of their own."""
    in_step: int
    """Those that had a part of each batch."""
    weight_bytes: int
    """On the fullest chip."""
    prompts: "Spread | None" = None


@dataclass
class StreamRun:
    name: str
    batch: int
    workload: Workload
    served: Served
    seed: np.random.SeedSequence
    spread: Spread | None = None

    @property
    def corrupted_share(self) -> float:
        """Of the ended requests, those that are expected to deliver a wrong value unnoticed."""
        odds = -np.expm1(-self.served.undetected_hazard) * ~self.served.failed
        return float(odds.mean()) + 0.0 if len(odds) else 0.0

    @cached_property
    def outcomes(self) -> np.ndarray:
        """Each request's worst outcome, as a place in `OUTCOMES`.

        Corrected and undetected errors take no time, so they are drawn here, by request number.
        """
        served = self.served
        outcomes = np.zeros(len(served.request), np.int8)
        happened = {"retried": served.retries > 0, "failed": served.failed}
        if served.corrected_hazard.any() or served.undetected_hazard.any():
            uniform = np.random.default_rng(self.seed).random((served.request.max() + 1, 2))
            draws = -np.log1p(-uniform)
            happened["corrected"] = draws[served.request, 0] < served.corrected_hazard
            happened["undetected"] = draws[served.request, 1] < served.undetected_hazard
        for code, name in enumerate(OUTCOMES):
            if name in happened:
                outcomes[happened[name]] = code
        return outcomes


@dataclass
class Run:
    npu: Npu
    scheduler: Scheduler
    streams: list[StreamRun]
    history: History
    npus: int = 1
    """The history is then the mean chip's, with the first chip's records."""
    pools: dict[str, "Run"] = field(default_factory=dict)
    """Where some chips read prompts and the others decode."""
    upkeep: Sequence["Upkeep"] = ()
    """The ledger has their totals after the streams'."""
    meter: "ExposureMeter | None" = None

    def __post_init__(self) -> None:
        self.ledger, self.makespan_ps = self.history.ledger, self.history.makespan_ps
        self.parts = self.streams[0].workload.parts

    @property
    def all_streams(self) -> Sequence["StreamRun | Upkeep"]:
        return [*self.streams, *self.upkeep]

    @cached_property
    def partitions(self) -> list[int]:
        """Each stream's."""
        slots = self.ledger.slots
        by_stream = dict(zip(slots["stream"].tolist(), slots["partition"].tolist(), strict=True))
        return [by_stream[stream] for stream in range(len(self.streams))]

    @cached_property
    def loads(self) -> list[Load]:
        """Each stream's average request, at the pace that components really kept."""
        loads = [stream.served.load for stream in self.streams]
        for at, stream in enumerate(self.streams):
            if stream.workload.has_components:
                factors = np.divide(self.history.pace(at), stream.workload.npu.pace).tolist()
                loads[at] = loads[at]._replace(demand=loads[at].demand.paced(factors))
            elif len(loads) > 1 and len(passes := stream.workload.model.passes(stream.batch)) == 1:
                program = stream.workload.program(*passes)
                if np.allclose(program.demand, loads[at].demand, rtol=1e-9):
                    loads[at] = loads[at]._replace(program=program, fill_ps=stream.workload.fill_ps)
        return loads
