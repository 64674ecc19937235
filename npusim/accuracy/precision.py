"""Stores a network's tensors in the NPU's number formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from npusim.accuracy.bits import largest_integer, round_to
from npusim.accuracy.patches import patched
from npusim.accuracy.products import Product
from npusim.compiler.placement import operand_formats
from npusim.hardware.formats import FORMATS, FormatName, Formats
from npusim.networks.layer import Layer


class Computed(NamedTuple):
    """One layer for a batch of requests, without faults."""

    layer: Layer
    instance: int
    """Tells apart the runs of a repeated layer, such as a language model's blocks."""
    product: Product
    """With its operands as they are stored."""
    accumulators: torch.Tensor
    """Contiguous, with the bias added."""
    unit: float
    """The worth of an integer accumulator's lowest bit; 1 for a float."""
    output_scale: float
    """The same for the stored output."""


Likeness = tuple[Computed, np.ndarray]
"""The same layer in a clean pass, and the row of it that each request started from."""


class Precision:
    """Computes in fp32 and rounds to the formats. Integers have a symmetric scale per tensor."""

    def __init__(self, formats: Formats) -> None:
        self.formats = formats
        self._peaks: dict[tuple[str, int, str], float] = {}
        self._weights: dict[tuple, tuple[torch.Tensor, torch.Tensor, float]] = {}
        self._calibrating = False

    @property
    def needs_calibration(self) -> bool:
        names = self.formats.activations, self.formats.accumulator, self.formats.kv_or_default
        return not all(FORMATS[name].is_float for name in names)

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """Passes made inside stay unrounded, and their largest values set the integers' scales."""
        self._calibrating = True
        try:
            yield
        finally:
            self._calibrating = False

    def compute(
        self, layer: Layer, product: Product, instance: int = 0, like: Likeness | None = None
    ) -> Computed:
        def stored(tensor: torch.Tensor, name: FormatName, role: str) -> tuple[torch.Tensor, float]:
            scale = self._scale(tensor, name, (layer.name, instance, role))
            return (tensor if self._calibrating else round_to(tensor, name, scale)), scale

        streamed, held = operand_formats(layer, self.formats)
        inputs, input_scale = stored(product.inputs, streamed, "inputs")
        if layer.kind == "attention":
            weights, weight_scale = stored(product.weights, held, "held")
        else:
            weights, weight_scale = self._stored_weights(product.weights)
        if inputs is not product.inputs or weights is not product.weights:
            product = replace(product, inputs=inputs, weights=weights)
        sums = patched(product, like[0].product, like[0].accumulators, like[1]) if like else None
        sums = product.compute().contiguous() if sums is None else sums
        accumulator = self.formats.accumulator
        if accumulator == "int32" and {streamed, held} <= {"int8", "int4"}:
            unit = input_scale * weight_scale
        else:
            sums, unit = stored(sums, accumulator, "outputs")
        scale = self._scale(sums, self.formats.activations, (layer.name, instance, "outputs"))
        return Computed(layer, instance, product, sums, unit, scale)

    def stored_output(self, computed: Computed, accumulators: torch.Tensor) -> torch.Tensor:
        if self._calibrating:
            return accumulators
        return round_to(accumulators, self.formats.activations, computed.output_scale)

    def _scale(self, tensor: torch.Tensor, name: FormatName, key: tuple[str, int, str]) -> float:
        if FORMATS[name].is_float:
            return 1.0
        if self._calibrating:
            self._peaks[key] = max(self._peaks.get(key, 0.0), _peak(tensor))
        return (self._peaks[key] or 1.0) / largest_integer(name)

    def _stored_weights(self, weights: torch.Tensor) -> tuple[torch.Tensor, float]:
        name = self.formats.weights
        if name == "fp32":
            return weights, 1.0
        key = weights.data_ptr(), weights.shape, weights.stride()
        if key not in self._weights:
            scale = 1.0 if FORMATS[name].is_float else (_peak(weights) or 1) / largest_integer(name)
            rounded = round_to(weights, name, scale)
            rounded = weights if torch.equal(rounded, weights) else rounded
            self._weights[key] = weights, rounded, scale  # held, so that its address stays taken
        return self._weights[key][1:]


def _peak(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num_(0, 0).max())
