"""Draws the one fault of a trial: its moment, layer, element and bits. Imports no torch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from npusim.compiler.odds import element_sums, flaws_on
from npusim.compiler.placement import place
from npusim.compiler.plan import Target
from npusim.compiler.protection import is_chosen
from npusim.errors import InputError
from npusim.hardware.formats import FORMATS, FormatName
from npusim.networks.layer import Layer

FaultModel = Literal["1-bit", "2-bit", "exp"]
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
        element = _draw_element(layer, self._target, random)
        bits = sorted(random.choice(self._bits, self._bit_count, replace=False).tolist())
        moment_ps = int(self._ends_ps[at] - self._exposed_ends_ps[at] + exposed_ps)
        return Strike(pass_index, layer, occurrence, element, tuple(bits), moment_ps)


@lru_cache(maxsize=4096)
def _is_reached(layer: Layer, target: Target) -> bool:
    return not target.npu.faults or bool(_weights(layer, target).any())


@lru_cache(maxsize=32)
def _weights(layer: Layer, target: Target) -> np.ndarray:
    """Each output element's summed PE rates, with length 1 along an axis that doesn't matter."""
    flaws = flaws_on(layer, target)
    if not flaws:
        return np.zeros((1, 1, 1))
    placement = place(layer, target.npu.array, target.formats)
    elements = np.ix_(np.arange(layer.groups), np.arange(layer.m), np.arange(layer.n))
    return element_sums(placement, np.sum([flaw.rates for flaw in flaws], axis=0), *elements)


def _draw_element(
    layer: Layer, target: Target, random: np.random.Generator
) -> tuple[int, int, int]:
    element = random.integers((layer.groups, layer.m, layer.n))
    if target.npu.faults:
        weights = _weights(layer, target)
        chosen = random.choice(weights.size, p=weights.ravel() / weights.sum())
        indices = np.unravel_index(chosen, weights.shape)
        element = np.where(np.array(weights.shape) > 1, indices, element)
    group, row, column = element.tolist()
    return group, row, column
