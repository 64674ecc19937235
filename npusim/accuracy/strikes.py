"""Draws the one fault of a trial: its moment, layer, element and bits. Imports no torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npusim.accuracy.settings import FaultModel
from npusim.compiler.odds import draw_elements, expected_hits
from npusim.compiler.placement import Placement, place
from npusim.compiler.plan import Target
from npusim.compiler.protection import is_chosen
from npusim.errors import InputError
from npusim.hardware.formats import FORMATS, FormatName
from npusim.networks.layer import Layer

Timeline = Sequence[tuple[Layer, int]]
"""What an `Exposure` gives for one pass."""
_STRIKE_STREAM = 0x57E1


class Strike(NamedTuple):
    """Bits that flip in one element of one layer's output, in the `activations` format."""

    pass_index: int
    layer: Layer
    occurrence: int
    """Which run of a repeated layer: a language model's block."""
    element: tuple[int, int, int]
    """The group, the row of M and the column of N."""
    bits: tuple[int, ...]
    moment_ps: int
    """Since the request began."""

    @property
    def mask(self) -> int:
        return sum(1 << bit for bit in self.bits)


def flippable_bits(fault_model: FaultModel, name: FormatName) -> range:
    number = FORMATS[name]
    if fault_model != "exp":
        return range(number.bits)
    if not number.is_float:
        raise InputError(f"{name} activations have no exponent to flip", key=("fault_model",))
    return range(number.mantissa_bits, number.bits - 1)


class Strikes:
    """The faults that may hit one request, given each of its passes' exposure.

    A trial's fault depends only on the seed and its number, so every protection meets the same
    ones. Where the NPU has fault profiles, they weigh the PEs, and so the elements. Layers that
    no faulty PE computes, or that `layers` doesn't name, are passed over.
    """

    def __init__(
        self,
        passes: Sequence[Timeline],
        target: Target,
        fault_model: FaultModel,
        layers: Sequence[str] | None = None,
    ) -> None:
        self._target, self._bit_count = target, 2 if fault_model == "2-bit" else 1
        self._bits = flippable_bits(fault_model, target.formats.activations)
        self._layers = [layer for timeline in passes for layer, _ in timeline]
        self._pass_starts = np.cumsum([0, *map(len, passes)])
        exposed = {
            layer: (layers is None or is_chosen(layer, layers)) and _is_reached(layer, target)
            for layer in set(self._layers)
        }
        times_ps = np.array([time_ps for timeline in passes for _, time_ps in timeline], np.int64)
        self._ends_ps = np.cumsum(times_ps)
        self._exposed_ends_ps = np.cumsum(times_ps * [exposed[each] for each in self._layers])
        if not self._layers or not self._exposed_ends_ps[-1]:
            raise InputError("no fault can strike: no faulty PE computes any of the chosen layers")

    def draw(self, trial: int) -> Strike:
        seeds = np.random.SeedSequence(
            self._target.seed, spawn_key=(_STRIKE_STREAM, self._target.chip, trial)
        )
        random = np.random.default_rng(seeds)
        exposed_ps = random.integers(self._exposed_ends_ps[-1])
        at = int(np.searchsorted(self._exposed_ends_ps, exposed_ps, side="right"))
        pass_index = int(np.searchsorted(self._pass_starts, at, side="right")) - 1
        layer = self._layers[at]
        occurrence = self._layers[self._pass_starts[pass_index] : at].count(layer)
        (group,), (m,), (n,) = draw_elements(*_placed(layer, self._target), random, 1)
        element = int(group), int(m), int(n)
        bits = sorted(random.choice(self._bits, self._bit_count, replace=False).tolist())
        moment_ps = int(self._ends_ps[at] - self._exposed_ends_ps[at] + exposed_ps)
        return Strike(pass_index, layer, occurrence, element, tuple(bits), moment_ps)


def _placed(layer: Layer, target: Target) -> tuple[Layer, Placement, Target]:
    return layer, place(layer, target.npu.array, target.formats), target


def _is_reached(layer: Layer, target: Target) -> bool:
    return not target.npu.faults or expected_hits(*_placed(layer, target)) > 0
