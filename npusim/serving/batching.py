"""Which waiting requests run together in a slot's next pass."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from npusim.compiler.program import NO_DEMAND, Demand, Program
from npusim.compiler.workload import Workload
from npusim.engine.standalone import Standalone, alone_ps
from npusim.engine.state import NEVER
from npusim.networks.model import Group
from npusim.progress import with_progress
from npusim.spec import Count, Spec
from npusim.units import Seconds

MAX_BATCH = 1_000_000
_CONTINUOUS_TOKENS = 2048

Carried: TypeAlias = Any
"""What a pass leaves to the next, in its composer's own terms. False if no request is under way."""


class Batching(Spec):
    """Runs several requests as one."""

    kind: Literal["dynamic", "continuous"] | None = None
    """A dynamic batch keeps its requests to the end. A continuous one, the default for a language
    model, takes in new ones at every token."""
    size: Annotated[Count, Field(le=MAX_BATCH)] = 32
    """The most requests in a batch."""
    wait: Seconds = 0
    """How long a request may be held for its batch to fill."""
    tokens: Count | None = None
    """The most tokens in a language model's pass; longer prompts are cut into chunks. By default
    2,048 in a continuous batch, and unlimited in a dynamic one."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, Mapping | Batching):
            return given
        return {"kind" if isinstance(given, str) else "size": given}

    @property
    def most_tokens(self) -> int:
        return self.tokens or (NEVER if self.kind == "dynamic" else _CONTINUOUS_TOKENS)


class Pass(NamedTuple):
    groups: Sequence[Group]
    members: Sequence[int]
    """Requests, oldest first, like the next three."""
    joined: Sequence[int]
    prompted: Sequence[int]
    """Those whose first token it gives."""
    finished: Sequence[int]
    carried: Carried = None
    pass_index: int = 0
    tokens_given: int = 0
    """To its oldest request so far, like the index."""
    tokens: Sequence[int] = ()
    """That it reads for each member. Without tokens, members are alike."""


@dataclass
class Composer(ABC):
    """Makes the passes of one kind of request."""

    workload: Workload
    baseline: Workload
    batch: int
    batching: Batching

    def __post_init__(self) -> None:
        self.passes = len(self.workload.model.passes(self.batch))
        """Of a request with the stream's own lengths."""
        self._demand = NO_DEMAND

    @abstractmethod
    def compose(self, carried: Carried, queue: deque[int]) -> Pass:
        """Takes the requests that join off the front of the queue, and changes nothing else."""

    @abstractmethod
    def tokens_so_far(self, carried: Carried) -> Iterator[tuple[int, int, int]]:
        """Each request that is under way, the tokens that it has had, and those still to come."""

    def priced(self, one: Pass) -> tuple[Program, int]:
        """Its program, and about how long that takes alone."""
        program = self.workload.program(*one.groups)
        return program, int(program.demand.rough_ps)

    def ended(self, one: Pass, program: Program, failed: bool) -> Carried:
        """Hears of each pass that really ran, and gives what the next goes on with."""
        if failed:
            return None
        self._demand = self._demand.plus(program.demand)
        return one.carried

    def average(self, standalone_ps: np.ndarray, failed: np.ndarray) -> tuple[Demand, float]:
        """A completed request's demand, in the batches that really ran, and its standalone time."""
        if failed.all():  # the first request stands for all
            return self.rough_demand(), float(self.standalone_ps(np.zeros(1, int))[0])
        completed_ps = standalone_ps[~failed]
        return self._demand.times(1 / len(completed_ps)), float(completed_ps.mean())

    @abstractmethod
    def standalone_ps(self, requests: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def rough_demand(self) -> Demand:
        """Of a typical request alone, without compiling all of its passes."""

    @abstractmethod
    def columns(self, requests: np.ndarray, last_batches: np.ndarray) -> dict[str, np.ndarray]:
        """For the table of requests. `new_tokens` counts the passes of each, if it ran alone."""

    def figures(self) -> dict[str, Any]:
        """For the stream's summary."""
        return {}


class AlikeComposer(Composer):
    """For requests that are all the same. Only those of one pass can share it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._groups = self.workload.model.passes(self.batch)
        self._alone, self._whole, self._reached = Standalone(self.baseline), NO_DEMAND, 0
        self._cost_ps = cache(self._time_alone)

    def compose(self, carried: Carried, queue: deque[int]) -> Pass:
        if carried:
            (members, at), joined = carried, []
        else:
            members = joined = [queue.popleft() for _ in range(min(self.batching.size, len(queue)))]
            at = 0
        groups = [self._groups[at] if len(members) == 1 else Group(self.batch * len(members))]
        if at + 1 < self.passes:
            return Pass(groups, members, joined, joined, (), (members, at + 1), at, at)
        return Pass(groups, members, joined, joined, members, None, at, at)

    def tokens_so_far(self, carried: Carried) -> Iterator[tuple[int, int, int]]:
        members, given = carried
        return ((request, given, self.passes - given) for request in members)

    def priced(self, one: Pass) -> tuple[Program, int]:
        if self.passes == 1:
            return self.workload.program(*one.groups), self._cost_ps(*one.groups)
        if one.pass_index == self._reached:  # now, so that a long generation is compiled once
            self._reach()
        return super().priced(one)

    def _reach(self) -> None:
        group, self._reached = self._groups[self._reached], self._reached + 1
        self._alone.add(group)
        self._whole = self._whole.plus(self.workload.program(group).demand)

    def _time_alone(self, group: Group) -> int:
        is_standalone = self.workload is self.baseline and group == self._groups[0]
        return self.whole()[1] if is_standalone else alone_ps(self.workload, [group])

    def whole(self) -> tuple[Demand, int]:
        """One request's demand, and its standalone time."""
        for _ in with_progress("Timing one request", range(self._reached, self.passes)):
            self._reach()
        return self._whole, self._alone.end_ps

    def ended(self, one: Pass, program: Program, failed: bool) -> Carried:
        if self.batching.size == 1 and not failed:  # `whole` has its demand
            return one.carried
        return super().ended(one, program, failed)

    def average(self, standalone_ps: np.ndarray, failed: np.ndarray) -> tuple[Demand, float]:
        return self.whole() if self.batching.size == 1 else super().average(standalone_ps, failed)

    def standalone_ps(self, requests: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.whole()[1], len(requests))

    def rough_demand(self) -> Demand:
        first, middle = (self.workload.program(self._groups[at]) for at in (0, self.passes // 2))
        return first.demand.plus(middle.demand.times(self.passes - 1))

    def columns(self, requests: np.ndarray, last_batches: np.ndarray) -> dict[str, np.ndarray]:
        sizes = {"batch_size": last_batches} if self.batching.size > 1 else {}
        return {"new_tokens": np.broadcast_to(self.passes, len(requests)), **sizes}
