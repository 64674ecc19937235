"""One stream's model, compiled for one chip."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat

from npusim.compiler.activations import Activations, Move
from npusim.compiler.buffers import Budget, Need
from npusim.compiler.odds import unprotected_guard
from npusim.compiler.placement import ceil_div
from npusim.compiler.plan import LayerPlan, Target
from npusim.compiler.program import Program, Tiling, assemble
from npusim.compiler.protection import Protection
from npusim.compiler.stripes import in_stripes
from npusim.compiler.tiling import Tiler, Traffic
from npusim.hardware.formats import size_bytes
from npusim.networks.layer import Layer, Network
from npusim.networks.model import Group, Model

_MEMO_LAYERS = 8192
_MEMO_PASSES = 4096


class Lowering:
    """A model's layers as protected plans: all of compiling that needs no buffer sizes."""

    def __init__(
        self, model: Model, target: Target, protections: Sequence[Protection] = ()
    ) -> None:
        self.model, self.target, self.protections = model, target, protections
        self.plan = lru_cache(_MEMO_LAYERS)(self._plan)
        self.lower = lru_cache(4)(self._lower)

    def _plan(self, layer: Layer, decoding: bool) -> LayerPlan:
        target = self.target
        plan = target.plan(layer)
        covering = [each for each in self.protections if each.covers(layer, decoding)]
        for protection in (each for each in covering if each.stage <= 0):
            plan = protection.rewrite(plan, target, decoding)
        if target.npu.faults and plan.placement:  # now that the work is on its PEs
            plan = plan._replace(guard=unprotected_guard(plan, target))
        for protection in (each for each in covering if each.stage > 0):
            plan = protection.rewrite(plan, target, decoding)
        return plan

    def _lower(self, groups: tuple[Group, ...]) -> tuple[Network, list[LayerPlan], Activations]:
        network = self.model.network(*groups)
        plans = list(map(self.plan, network.layers, repeat(is_decoding(groups))))
        batch = sum(group.batch for group in groups)
        return network, plans, Activations(plans, self.target.npu, batch)

    def weight_bytes(self, layer: Layer) -> int:
        return size_bytes(layer.weight_elements, self.target.formats.weights) + layer.given_bytes

    def transient_bytes(self, layer: Layer) -> int:
        """Fetched anew for every pass, however large the buffer."""
        formats = self.target.formats
        kv_bytes = size_bytes(layer.kv_read_elements, formats.kv_or_default)
        return size_bytes(layer.gathered_elements, formats.weights) + kv_bytes

    def kv_write_bytes(self, layer: Layer) -> int:
        return size_bytes(layer.kv_write_elements, self.target.formats.kv_or_default)

    def need(self, largest_pass: Sequence[Group]) -> Need:
        network, _, activations = self.lower(tuple(largest_pass))
        layers = network.layers
        transient_bytes = max(
            (self.transient_bytes(layer) for layer in layers if layer.gathered_elements), default=0
        )
        return Need(
            weight_bytes=self._stored_bytes(network, "weight_elements"),
            transient_bytes=float("inf") if self.model.generates else transient_bytes,
            activation_bytes=activations.peak_bytes,
            untiled_bytes=tuple(layer.given_bytes for layer in layers if layer.given_bytes),
        )

    def footprint_bytes(self, group: Group) -> int:
        """All of the model's weights, as they lie in DRAM."""
        network = self.lower((group,))[0]
        return max(
            self._stored_bytes(network, field) for field in ("parameters", "weight_elements")
        )

    def kv_bytes(self, tokens: int) -> int:
        elements = tokens * self.model.kv_elements_per_token
        return size_bytes(elements, self.target.formats.kv_or_default)

    def _stored_bytes(self, network: Network, field: str) -> int:
        stored_bytes = size_bytes(network.total(field), self.target.formats.weights)
        return stored_bytes + network.total("given_bytes")


def is_decoding(groups: Sequence[Group]) -> bool:
    """A pass that holds any prompt, or a chunk of one, is protected as a prompt pass."""
    return all(group.context and group.new_tokens == 1 for group in groups)


class Workload:
    """Gives each pass's tasks. It is called during the run, as batches and KV caches change."""

    def __init__(self, lowering: Lowering, budget: Budget, longest_ps: int | None = None) -> None:
        self.lowering, self.budget, self.longest_ps = lowering, budget, longest_ps
        self.model, self.npu = lowering.model, lowering.target.npu
        self.labels: dict[str, int] = {}
        """Each layer name's number in the tasks."""
        self.program = lru_cache(_MEMO_PASSES)(self._program)
        self._tiler = Tiler(budget, self.npu.dram, longest_ps)
        self._like_layers: dict[tuple, Tiling] = {}
        self._tiling = lru_cache(_MEMO_LAYERS)(self._tile)

    def _program(self, *groups: Group) -> Program:
        network, _, activations = self.lowering.lower(groups)
        decoding, moved = is_decoding(groups), activations.moves(self.budget)
        tilings = list(map(self._tiling, network.layers, moved, repeat(decoding)))
        labels = [self.labels.setdefault(each.name, len(self.labels)) for each in network.layers]
        return assemble(tilings, tuple(labels), network)

    def _tile(self, layer: Layer, move: Move, decoding: bool) -> Tiling:
        lowering = self.lowering
        streamed_bytes = int(lowering.weight_bytes(layer) * (1 - self.budget.kept))
        reused_bytes = size_bytes(layer.reused_elements, self.npu.formats.weights)
        held_bytes = self.budget.streaming_bytes // 2
        streamed_bytes += max(0, int(reused_bytes * (1 - self.budget.kept)) - held_bytes)
        before_bytes = move.input_bytes and self._piece_bytes(layer, move.input_bytes)
        after_bytes = move.result_bytes and self._piece_bytes(layer, move.result_bytes)
        beside_bytes = move.input_bytes - before_bytes + move.result_bytes - after_bytes
        traffic = Traffic(
            fetch_bytes=streamed_bytes + lowering.transient_bytes(layer),
            spill_bytes=beside_bytes + move.spill_bytes + lowering.kv_write_bytes(layer),
            before_bytes=before_bytes,
            after_bytes=after_bytes,
        )
        plan = in_stripes(lowering.plan(layer, decoding), move.stripes, self.npu)
        alike = plan.steps, plan.guard, plan.least_tiles, layer.kind, traffic
        if (tiling := self._like_layers.get(alike)) is None:
            if len(self._like_layers) == _MEMO_LAYERS:
                self._like_layers.clear()
            tiling = self._like_layers[alike] = self._tiler.tile(plan, traffic)
        return tiling

    def _piece_bytes(self, layer: Layer, whole_bytes: int) -> int:
        """The part of a request's input or result that no compute can hide: one tile's share.

        It follows `buffer.tile` and not the budget, so that more buffer never makes it larger.
        """
        tiled_bytes = max(whole_bytes, self.lowering.weight_bytes(layer))
        piece_bytes = whole_bytes // ceil_div(tiled_bytes, self.npu.buffer.tile or tiled_bytes)
        if self.longest_ps:
            return min(piece_bytes, int(self.longest_ps / self.npu.dram.ps_per_byte))
        return piece_bytes
