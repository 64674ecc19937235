"""How long a single fault goes unnoticed, from the protected request's simulated tasks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pandas import DataFrame

from npusim.accuracy.inject.faults import FaultBatch, FaultSampler
from npusim.base.units import PS_PER_S
from npusim.compiler.lowering import Lowering
from npusim.compiler.plan import Engine, Purpose, Target
from npusim.compiler.protection import Protection
from npusim.engine.standalone import run_alone, workload_alone
from npusim.networks.layer import Network
from npusim.networks.model import Group, OnePassModel


class DetectionDelays:
    """From one request alone on the NPU under these protections, with every check passing."""

    def __init__(
        self,
        network: Network,
        target: Target,
        protections: Sequence[Protection],
        sampler: FaultSampler,
    ) -> None:
        self._lowering = Lowering(OnePassModel("", lambda _: network), target, protections)
        self._sampler = sampler

    def of(self, faults: FaultBatch, detected: np.ndarray, noticing: np.ndarray) -> np.ndarray:
        """In seconds, given the layer that noticed each fault. NaN for those that none did."""
        delays_ps, progress = np.full(len(detected), np.nan), self._sampler.progress(faults)
        alarms = DataFrame({"at": faults.at, "noticing": noticing})[detected]
        for (at, name), rows in alarms.groupby(["at", "noticing"]).groups.items():
            if name not in self._tasks:  # a layer that only the faulty request came to
                continue
            delays_ps[rows] = self._delays_ps(self._sampler.layers[at].name, progress[rows], name)
        return delays_ps / PS_PER_S

    @cached_property
    def _tasks(self) -> dict[str, np.ndarray]:
        workload = workload_alone(self._lowering, [Group(1)])
        count = len(workload.program(Group(1)).order)
        records = run_alone(workload, [Group(1)], count).ledger.records
        records = records[records["purpose"] != Purpose.SPILL]
        return {name: records[records["layer"] == label] for name, label in workload.labels.items()}

    def _delays_ps(self, faulty: str, progress: np.ndarray, noticing: str) -> np.ndarray:
        """From faults that come so far through one layer's work, to the end of the next check
        of another layer or the same. NaN where that layer has no check left."""
        moments_ps = _moments_ps(self._tasks[faulty], progress)
        tasks = self._tasks[noticing]
        is_check = np.isin(tasks["purpose"], (Purpose.VOTE, Purpose.CHECK))
        is_check &= tasks["engine"] == Engine.VECTOR
        # A check that is fused into the layer has no task of its own.
        ends_ps = tasks["end_ps"][is_check] if is_check.any() else tasks["end_ps"]
        return np.append(ends_ps, np.nan)[np.searchsorted(ends_ps, moments_ps)] - moments_ps


def _moments_ps(tasks: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Within the tasks that make the layer's first copy, which is the one that a trial hits."""
    tasks = tasks[tasks["engine"] == Engine.MATRIX]
    tasks = tasks[tasks["purpose"] == tasks["purpose"][0]]
    done_ps = np.cumsum(tasks["duration_ps"])
    at = np.searchsorted(done_ps, progress * done_ps[-1])
    return tasks["start_ps"][at] + tasks["duration_ps"][at] - done_ps[at] + progress * done_ps[-1]
