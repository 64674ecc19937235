"""One stream's model, compiled for one chip."""

from functools import lru_cache

from npusim.compiler.assembly import assemble
from npusim.compiler.buffers import Budget
from npusim.compiler.lowering import Lowering
from npusim.compiler.program import Program
from npusim.compiler.tiling import Cutting
from npusim.networks.model import Group

_MEMO_PASSES = 4096


class Workload:
    """Gives each pass's tasks. It is called during the run, as batches and KV caches change."""

    def __init__(self, lowering: Lowering, budget: Budget, longest_ps: int | None = None) -> None:
        self.lowering, self.budget, self.longest_ps = lowering, budget, longest_ps
        self.model, self.npu = lowering.model, lowering.target.npu
        self.labels = lowering.labels
        self.program = lru_cache(_MEMO_PASSES)(self._program)
        self._cutting = Cutting.within(budget, self.npu, longest_ps)

    def _program(self, *groups: Group) -> Program:
        network, _, activations, layers, steps = self.lowering.lower(groups)
        return assemble(network, layers, steps, activations.moves(self.budget), self._cutting)
