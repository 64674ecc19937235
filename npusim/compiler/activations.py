"""Which activations stay on chip, and the DRAM traffic of those that don't."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from math import sqrt

from npusim.compiler.buffers import Budget
from npusim.compiler.plan import LayerPlan
from npusim.hardware.formats import FORMATS
from npusim.hardware.npu import Npu
from npusim.networks.layer import Layer


class Activations:
    """The tensors of one pass. Each lives from its producer until its last reader."""

    def __init__(self, plans: Sequence[LayerPlan], npu: Npu) -> None:
        self._npu = npu
        self._layers = layers = [plan.layer for plan in plans]
        self._element_bytes = each = FORMATS[npu.formats.activations].bits / 8
        self._bytes = [0 if layer.on_chip else layer.output_elements * each for layer in layers]
        self._last_reader = list(range(len(layers)))
        for index, layer in enumerate(layers):
            for source in layer.inputs:
                self._last_reader[source] = index
        changes = [*self._bytes, 0]
        for size, last in zip(self._bytes, self._last_reader, strict=True):
            changes[last + 1] -= size
        self._live_bytes = [
            live + plan.layer.external_elements * each + plan.scratch_bytes
            for live, plan in zip(accumulate(changes), plans, strict=False)
        ]

    @property
    def peak_bytes(self) -> int:
        return round(max(self._live_bytes) + 0.49)

    def traffic_bytes(self, budget: Budget) -> list[int]:
        """Each layer's activation traffic.

        Where the live tensors overflow, the same share of each goes to DRAM: it is written once
        and read by every reader.
        """
        space = budget.activation_bytes
        overflow = [1 - space / live if live > space else 0.0 for live in self._live_bytes]
        spilled = self._worst_while_live(overflow) if any(overflow) else overflow
        holds_io, traffic = self._npu.dram.holds_io, []
        for index, layer in enumerate(self._layers):
            external = layer.external_elements * self._element_bytes
            is_result = holds_io and self._last_reader[index] == index
            moved = self._bytes[index] * (1 if is_result else spilled[index])
            off_chip = external * overflow[index]
            for source in layer.inputs:
                off_chip += self._bytes[source] * spilled[source]
            if off_chip:
                moved += off_chip + self._reread_bytes(layer, off_chip, budget)
            traffic.append(round(moved + external * (1 - overflow[index]) * holds_io))
        return traffic

    def _worst_while_live(self, overflow: list[float]) -> list[float]:
        """For each tensor, the largest overflow in its lifetime, in one sweep from the end."""
        worst, peaks = [0.0] * len(overflow), list[int]()  # negated indices, of falling overflow
        for index in reversed(range(len(overflow))):
            while peaks and overflow[-peaks[-1]] <= overflow[index]:
                peaks.pop()
            peaks.append(-index)
            worst[index] = overflow[-peaks[bisect_left(peaks, -self._last_reader[index])]]
        return worst

    def _reread_bytes(self, layer: Layer, off_chip_bytes: float, budget: Budget) -> float:
        """What is read again when neither operand fits: the least of three loop orders."""
        formats = self._npu.formats
        weight_elements = layer.weight_elements + layer.gathered_elements
        weight_bytes = weight_elements * FORMATS[formats.weights].bits / 8
        weight_passes = weight_bytes / layer.groups / (budget.weight_buffer_bytes / 2)
        if not layer.on_array or weight_passes <= 1:
            return 0.0
        space = max(1.0, budget.activation_bytes)
        input_bytes = layer.external_elements * self._element_bytes
        input_bytes += sum(self._bytes[source] for source in layer.inputs)
        block_side = sqrt(space / 2 / (FORMATS[formats.accumulator].bits / 8))
        return min(
            off_chip_bytes * (weight_passes - 1),
            weight_bytes * max(0.0, input_bytes / layer.groups / space - 1),
            input_bytes * max(0.0, layer.n / block_side - 1)
            + weight_bytes * max(0.0, layer.m / block_side - 1),
        )
