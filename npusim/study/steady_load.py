"""What each stream does in an hour of its load, however long the study's run was.

A run may end with its last request, start cold, or go on after some of its streams have stopped.
Arrivals that never overlap are scaled to their rate. Anything else that the run is too short to
show is measured on a further run, in which every stream keeps sending until the end.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, prod
from typing import NamedTuple

import numpy as np

from npusim.base.errors import InputError
from npusim.base.units import MAX_TIME_S, PS_PER_S
from npusim.results.run import Run
from npusim.results.serving import depth_of, overloads
from npusim.serving.arrivals import Constant, Process, Trace, is_finite, offered_per_s
from npusim.serving.served import Served
from npusim.study.chains import in_chain_order
from npusim.study.deployment import Deployment
from npusim.study.schema import Study
from npusim.study.simulation import simulate

_ENOUGH_REQUESTS, _ENOUGH_GENERATIONS, _ENOUGH_BATCHES = 20, 5, 10
_MARGIN, _MOST_RUNS, _MOST_GROWTH, _MOST_REQUESTS = 2.5, 3, 16, 20_000
_LIGHT = 0.5
"""With fewer requests present on average, they seldom meet, and each is like any other."""
_UNEVEN = 0.05
"""The share of a run for which a stream may be missing, or in excess."""


class StreamLoad(NamedTuple):
    sends: bool
    span_s: float = inf
    """The time in which its load asks for the work that it did in the run."""
    requests_per_s: float = 0
    """That end, whether or not they fail."""

    @property
    def is_known(self) -> bool:
        """Not if it sends requests, and none was seen to end."""
        return not self.sends or self.requests_per_s > 0


class Steady(NamedTuple):
    run: Run
    loads: list[StreamLoad]


def steady_load(study: Study, deployments: Sequence[Deployment], run: Run) -> Steady:
    """Given the study's own run, which serves if it can."""
    places, order = {x.name: at for at, x in enumerate(deployments)}, in_chain_order(deployments)
    sends, span_s = [False] * len(deployments), 0.0
    for deployment in order:
        is_reached = all(sends[places[each.stream]] for each in deployment.stream.after)
        at = places[deployment.name]
        sends[at] = is_reached and _sends(deployment, run.streams[at].served, run)
    for _ in range(_MOST_RUNS):
        sending = [(x, run.streams[at].served) for at, x in enumerate(deployments) if sends[at]]
        shortfall = max((_shortfall(*each, sending, run) for each in sending), default=0)
        if shortfall <= 1:
            break
        first_s, most_s = _spans_s(sending)
        if span_s >= most_s:
            break
        span_s = min(most_s, span_s * min(_MOST_GROWTH, 2 * shortfall) or first_s)
        length = {"duration": span_s, "requests": None, "recorded_tasks": 0, "stepping": False}
        sustained = [_sustained(*each, span_s) for each in zip(deployments, sends, strict=True)]
        try:
            run = simulate(study.model_copy(update=length), sustained)
        except InputError:  # a limit that the user's own run kept to
            break
    loads, causes = [StreamLoad(False)] * len(deployments), overloads(run)
    for deployment, at in ((each, places[each.name]) for each in order if sends[places[each.name]]):
        offered = offered_per_s(deployment.stream.arrivals)
        if after := deployment.stream.after:
            offered = min(loads[places[each.stream]].requests_per_s for each in after)
            offered *= prod(each.share for each in after)
        loads[at] = _load(deployment, run.streams[at].served, offered, bool(causes[at]), run)
    return Steady(run, loads)


def _issued(served: Served) -> int:
    return len(served.end_ps) + served.in_flight + served.dropped


def _sends(deployment: Deployment, served: Served, run: Run) -> bool:
    """Not if it starts after the run, or has no request between two resets."""
    arrivals = deployment.stream.arrivals
    if _issued(served) or not arrivals:
        return True
    has_begun = arrivals.start * PS_PER_S < run.makespan_ps
    return has_begun and offered_per_s(arrivals) * run.npu.uptime >= 1


def _enough(deployment: Deployment) -> float:
    stream = deployment.stream
    if deployment.model.generates and not stream.is_open_loop:
        return _ENOUGH_GENERATIONS
    if not (stream.batching and stream.batching.wait and stream.is_open_loop):
        return _ENOUGH_REQUESTS
    gathered = 1 + offered_per_s(stream.arrivals) * stream.batching.wait
    return max(_ENOUGH_REQUESTS, _ENOUGH_BATCHES * min(stream.batching.size, gathered))


def _rounds_s(deployment: Deployment, served: Served) -> float:
    gap_s = 1 / offered_per_s(deployment.stream.arrivals) if _lengths_vary(deployment) else 0
    return _enough(deployment) * max(served.mean_standalone_ps / PS_PER_S, gap_s)


def _held_s(deployment: Deployment) -> float:
    """Batches that wait to fill need the arrivals that the load gives them, or their whole wait."""
    stream = deployment.stream
    if not (stream.batching and stream.is_open_loop):
        return 0.0
    return _enough(deployment) * min(
        stream.batching.wait, 1 / offered_per_s(stream.arrivals) or inf
    )


def _spans_s(sending: Sequence[tuple[Deployment, Served]]) -> tuple[float, float]:
    """Of the first further run, and the longest: a fast stream makes another's waits costly."""
    working_s = _MARGIN * sum(_rounds_s(*each) for each in sending)
    per_s = sum(
        min(offered_per_s(x.stream.arrivals), PS_PER_S / max(1, served.mean_standalone_ps))
        for x, served in sending
        if not x.stream.after
    )
    most_s = max(working_s * _MOST_GROWTH ** (_MOST_RUNS - 1), _MOST_REQUESTS / per_s)
    first_s = max(working_s, *(_MARGIN * _held_s(deployment) for deployment, _ in sending))
    return first_s, min(most_s, MAX_TIME_S / 2)


def _lengths_vary(deployment: Deployment) -> bool:
    return deployment.model.generates and bool(deployment.stream.lengths_source)


def _is_light(deployment: Deployment, served: Served) -> bool:
    present_s = (served.end_ps - served.arrival_ps).mean() / PS_PER_S if len(served.end_ps) else inf
    return offered_per_s(deployment.stream.arrivals) * present_s < _LIGHT


def _shortfall(
    deployment: Deployment, served: Served, sending: Sequence[tuple[Deployment, Served]], run: Run
) -> float:
    """How many times longer a run would have to be to show this stream's load."""
    stream, ended = deployment.stream, len(served.end_ps)
    if not ended:
        return 0 if served.dropped >= _enough(deployment) and not served.in_flight else inf
    if stream.after:  # the streams before it set its pace
        return _enough(deployment) / ended if served.in_flight else 0
    is_shared = len(sending) > 1 and not all(_is_light(*each) for each in sending)
    if is_shared and not is_finite(stream.arrivals) and _is_uneven(deployment, served, run):
        return 2
    is_lone_answer = deployment.model.generates and not stream.arrivals and stream.concurrency == 1
    is_like_any = not _lengths_vary(deployment) and (
        is_lone_answer or _is_light(deployment, served)
    )
    is_whole = is_finite(stream.arrivals)
    if isinstance(stream.arrivals, Trace):
        is_whole = _issued(served) == len(stream.arrivals.recorded.arrival_ps)
    if not served.in_flight and (is_like_any or is_whole):
        return 0
    return _enough(deployment) * (1 if stream.arrivals else stream.concurrency) / ended


def _is_uneven(deployment: Deployment, served: Served, run: Run) -> bool:
    """Whether the other streams had more of the chip, or less, than its load leaves them."""
    if deployment.stream.arrivals:
        due = offered_per_s(deployment.stream.arrivals) * run.makespan_ps / PS_PER_S
        excess = abs(_issued(served) - due)
        taken = 1 - served.dropped / _issued(served)
        return taken * excess * served.mean_standalone_ps > _UNEVEN * run.makespan_ps
    return not served.in_flight and served.end_ps.max() < (1 - _UNEVEN) * run.makespan_ps


def _sustained(deployment: Deployment, sends: bool, span_s: float) -> Deployment:
    """From the start. Arrivals too few to leave to chance come evenly, and at least once."""
    if not (arrivals := deployment.stream.arrivals):
        return deployment
    arrivals = arrivals.model_copy(update={"start": 0 if sends else 2 * span_s})
    if sends and isinstance(arrivals, Process) and arrivals.rate * span_s < _ENOUGH_REQUESTS:
        # A little slower, so that rounding brings no further one at the very end.
        rate = max(1, round(arrivals.rate * span_s)) / span_s * (1 - 1e-6)
        arrivals = Constant.model_construct(rate=rate)
    return replace(deployment, stream=deployment.stream.model_copy(update={"arrivals": arrivals}))


def _load(
    deployment: Deployment, served: Served, offered: float, is_overloaded: bool, run: Run
) -> StreamLoad:
    """Its arrivals set its pace, unless it can't keep up with them."""
    if not (ended := len(served.end_ps)):
        return StreamLoad(True, max(1, run.makespan_ps) / PS_PER_S)
    depth = depth_of(served)
    present_s, until_last_s = (
        np.diff(np.append(depth.at_ps, end_ps).clip(max=end_ps)) @ (depth.requests > 0) / PS_PER_S
        for end_ps in (run.makespan_ps, served.end_ps.max())
    )
    has_room = deployment.stream.batching and offered < inf and not is_overloaded  # in its batches
    undone = 1 if has_room and not deployment.model.generates else 0.5  # most wait for their batch
    asked_s = (_issued(served) - undone * served.in_flight) / offered
    if has_room or asked_s >= present_s:
        return StreamLoad(True, asked_s, offered * (1 - served.dropped / _issued(served)))
    return StreamLoad(True, float(present_s), min(offered, ended / float(until_last_s)))
