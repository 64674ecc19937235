"""Ranks layouts for `parallel: auto`, from a prompt and a token on each stage alone."""

from collections import Counter
from math import ceil, inf, log2
from typing import NamedTuple

import numpy as np

from npusim.base.units import PS_PER_S
from npusim.compiler.lowering import Lowering
from npusim.compiler.plan import Target
from npusim.compiler.workload import Workload
from npusim.engine.standalone import alone_ps, workload_alone
from npusim.networks.model import Group, Lengths
from npusim.serving.arrivals import Offline, Process, Trace
from npusim.systems.layout import Layout
from npusim.systems.service import ParallelService
from npusim.systems.shards import Shards

_FULLEST_LOAD = 0.9


class _Pace(NamedTuple):
    """Of batches of one size."""

    requests_per_ps: float
    latency_ps: float
    meets_deadlines: bool


class Ranking:
    """Takes layouts in order of their stages. Of equals, the first wins."""

    def __init__(self, stream: ParallelService) -> None:
        self.best: Shards | None = None
        self._merit = False, False, -inf
        self._is_alone = not stream.is_open_loop and stream.concurrency == 1
        self._least_ps: dict[tuple[int, int], float] = {}

    def may_win(self, layout: Layout) -> bool:
        """Further stages leave a lone request's tasks as long, and give it fewer replicas."""
        least_ps = self._least_ps.get((layout.tensor, layout.expert), 0)
        _, meets_deadlines, requests_per_ps = self._merit
        is_slower = self._is_alone and meets_deadlines and least_ps * requests_per_ps >= 1
        return not is_slower and least_ps < self._latency_to_beat_ps

    @property
    def _latency_to_beat_ps(self) -> float:
        keeps_up, meets_deadlines, merit = self._merit
        return -merit if keeps_up and meets_deadlines else inf

    def add(self, shards: Shards, spare_bytes: float) -> None:
        replica = _Estimate(shards, spare_bytes)
        if (
            merit := _merit(replica, _arrivals_per_ps(shards), self._latency_to_beat_ps)
        ) > self._merit:
            self.best, self._merit = shards, merit
        self._least_ps[shards.layout.tensor, shards.layout.expert] = replica.serial_ps()


def _merit(replica: "_Estimate", offered: float, to_beat_ps: float) -> tuple[bool, bool, float]:
    """Higher is better: keeping up with the arrivals, meeting the deadlines, and then the lowest
    latency. Without arrivals, or where no layout keeps up, it is the highest throughput."""
    size = 1
    while offered < inf:
        pace = replica.pace(size)
        if pace.latency_ps >= to_beat_ps:
            return False, False, -inf
        if (load := offered / pace.requests_per_ps) <= _FULLEST_LOAD:
            # As in an M/D/1 queue. Taking arrivals in turn evens them out for each replica.
            waiting = load / (2 - 2 * load) / (size * replica.slots * replica.copies)
            return True, pace.meets_deadlines, -pace.latency_ps * (1 + waiting)
        if size == replica.size:
            break
        # A batch that is twice as large serves at most twice as many.
        size = min(size << ceil(log2(load / _FULLEST_LOAD)), replica.size)
    pace = replica.pace(replica.size)
    return False, pace.meets_deadlines and offered == inf, pace.requests_per_ps


def _arrivals_per_ps(shards: Shards) -> float:
    arrivals = shards.stream.arrivals
    if isinstance(arrivals, Trace) and (span_ps := np.ptp(arrivals.recorded.arrival_ps)):
        return float(len(arrivals.recorded.arrival_ps) * arrivals.speed / span_ps)
    return arrivals.rate / PS_PER_S if isinstance(arrivals, Process) else inf


class _Estimate:
    def __init__(self, shards: Shards, spare_bytes: float) -> None:
        self._shards, self._stream = shards, shards.stream.dealt(0)
        stream, model = self._stream, shards.running[0]
        bare = shards.target.npu.model_copy(update={"faults": ()})
        target, largest = (
            Target(bare, attention=shards.target.attention),
            stream.largest_pass(model),
        )
        self._stages = [
            (workload_alone(Lowering(stage, target), largest), count)
            for stage, count in Counter(shards.running).items()
        ]
        self.slots, self.size, self._most_tokens = stream.batches_at_once()
        self.copies = shards.stream.turns
        lengths = None
        if model.generates:
            lengths = Lengths(*stream.lengths_for(model).typical)
            lowerings = [workload.lowering for workload, _ in self._stages]
            tokens = sum(filter(None, lengths))
            each_bytes = max(x.kv_bytes(x.model.kv_elements(tokens)) for x in lowerings)
            more = spare_bytes / max(1, each_bytes * stream.batch * self.slots)
            self.size = int(min(self.size, 1 + more))
        self._passes = model.passes(stream.batch, lengths)
        self._mixes = stream.mixes_passes and len(self._passes) > 1

    def pace(self, size: int) -> _Pace:
        stream, whole, terms = self._stream, self._shards.stream, self._stream.terms
        first_ps = later_ps = busiest_ps = prompt_ps = 0.0
        for workload, count in self._stages:
            passes = list(self._weighed(size))
            times_ps = [self._time_ps(workload, group) for group, _ in passes]
            whole_ps = [each * times for each, (_, times) in zip(times_ps, passes, strict=True)]
            if self._mixes and size > 1:  # prompts ride in passes whose weights come anyway
                lone_ps = self._time_ps(workload, self._weighed(1)[1][0])
                whole_ps[0] = times_ps[1] + max(0, times_ps[0] - lone_ps) * passes[0][1]
            prompt_ps += count * times_ps[0]
            first_ps, later_ps = first_ps + count * whole_ps[0], later_ps + count * whole_ps[1]
            stage_ps = sum(whole_ps)
            if self.slots > 1 and stream.layout.pipeline == 1:  # they weave, though not perfectly
                busy_ps = sum(np.array(workload.program(x).demand.busy_ps) * n for x, n in passes)
                stage_ps = (stage_ps * np.max(busy_ps)) ** 0.5
            busiest_ps = max(busiest_ps, stage_ps)
        latency_ps, replicas = first_ps + later_ps, self.copies
        at_once = replicas * self.slots * size
        if not whole.is_open_loop:
            at_once, replicas = min(at_once, whole.concurrency), min(replicas, whole.concurrency)
        else:
            # Tokens wait behind other batches' prompts. Passes of random lengths, as many as there
            # are stages S, keep only S of every 2S - 1 stages busy.
            unevenness = 2 * min(first_ps, later_ps) / latency_ps
            busiest_ps *= 1 + unevenness * (1 - 1 / stream.layout.pipeline)
        tokens = len(self._passes) - 1
        meets = latency_ps <= terms.deadline_ps and prompt_ps <= terms.first_token_ps
        meets = meets and (not tokens or (latency_ps - prompt_ps) / tokens <= terms.token_ps)
        return _Pace(min(at_once / latency_ps, replicas * size / busiest_ps), latency_ps, meets)

    def serial_ps(self) -> float:
        """One request's tasks, end to end."""
        return sum(
            count * times * workload.program(group).demand.serial_ps
            for workload, count in self._stages
            for group, times in self._weighed(1)
        )

    def _weighed(self, size: int) -> list[tuple[Group, float]]:
        """A batch's first pass and a later one, each with how often it runs."""
        first, later = self._passes[0], self._passes[len(self._passes) // 2]
        together = min(size, max(1, self._most_tokens // (first.batch * max(1, first.new_tokens))))
        later_passes = max(len(self._passes) - 1, not self._stream.reads_prompts)
        if self._mixes:
            together = min(together, ceil(size / len(self._passes)))
        return [
            (
                first._replace(batch=first.batch * together),
                size / together * self._stream.reads_prompts,
            ),
            (later._replace(batch=later.batch * size), later_passes),
        ]

    def _time_ps(self, workload: Workload, group: Group) -> int:
        once_ps = alone_ps(workload, [group])
        stream = self._stream
        is_unforeseen = stream.is_open_loop and not isinstance(stream.arrivals, Offline)
        is_fetched_ahead = stream.layout.pipeline == 1 and not (is_unforeseen and not group.context)
        return alone_ps(workload, [group, group]) - once_ps if is_fetched_ahead else once_ps
