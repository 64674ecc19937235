"""How a stream's requests arrive and what they are promised, and the source that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from npusim.compiler.buffers import Need
from npusim.compiler.workload import Lowering, Workload
from npusim.engine.alone import alone_ps
from npusim.engine.closed_loop import ClosedLoop
from npusim.engine.source import Source
from npusim.networks.model import Group, Model
from npusim.spec import Count, Spec

MAX_BATCH = 1_000_000


@dataclass
class Supply:
    """What a stream's source is made from."""

    workload: Workload
    """As it runs: protected, and with its share of the buffers."""
    baseline: Workload
    """Alone, unprotected and fault-free, for `standalone_s`."""
    requests: int | None
    seed: np.random.SeedSequence
    spare_dram_bytes: float
    """This stream's share of the DRAM that no stream's weights or `kv_tokens` claim."""


class Service(Spec):
    """The keys of a stream that concern its requests."""

    batch: Annotated[Count, Field(le=MAX_BATCH)] = 1
    """Samples or sequences in one request."""
    early_fetch: bool = True
    """In a closed loop the next request is known, so its weights may be fetched early."""

    @property
    def longest_task_ps(self) -> int | None:
        return None

    def largest_pass(self, model: Model) -> Sequence[Group]:
        """The pass to size the activation space for."""
        return [model.passes(self.batch)[0]]

    def need(self, lowering: Lowering) -> Need:
        return lowering.need(self.largest_pass(lowering.model))

    def kv_tokens(self, model: Model) -> int:
        """Tokens whose KV cache must fit in DRAM at once."""
        last = model.passes(self.batch)[-1]
        return last.batch * (last.context + last.new_tokens)

    def source(self, supply: Supply) -> Source:
        workload, passes = supply.workload, supply.workload.model.passes(self.batch)
        standalone_ps = alone_ps(supply.baseline, passes)
        cost_ps = None
        if len(passes) == 1:
            cost_ps = standalone_ps if workload is supply.baseline else alone_ps(workload, passes)
        return ClosedLoop(
            workload,
            passes,
            standalone_ps,
            supply.requests,
            cost_ps=cost_ps,
            early_fetch=self.early_fetch,
        )
