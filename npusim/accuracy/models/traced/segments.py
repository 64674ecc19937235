"""A module as a row of matrix layers, with the other operators between them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from npusim.accuracy.data.samples import Inputs
from npusim.accuracy.inject.changed_pixels import is_worth_tracking
from npusim.accuracy.inject.precision import Computed, Precision
from npusim.accuracy.inject.products import Product
from npusim.accuracy.models.general.names import shape_of
from npusim.accuracy.models.general.runner import Runnable
from npusim.accuracy.models.traced.layout import TensorLayout
from npusim.accuracy.models.traced.operator_trace import (
    OperatorCall,
    OperatorTrace,
    Size,
    TensorRef,
    Untraceable,
    Values,
    aten,
)
from npusim.accuracy.tasks.base import Outputs
from npusim.networks.layer import Layer

# These treat each pixel by itself, as do the operators that PyTorch tags as pointwise.
_PIXELWISE = {
    aten.batch_norm.default,
    aten.native_batch_norm.default,
    aten.alias.default,
    aten.detach.default,
    aten.hardtanh.default,
    aten.relu6.default,
    aten.hardswish.default,
    aten.leaky_relu.default,
}


class CleanPass(NamedTuple):
    """What a batch of samples came to without faults, kept for faulty runs to start from."""

    computed: list[Computed]
    """For each layer."""
    waiting: list[Values]
    """For each layer: the tensors that it or a later one reads, with a row for each sample."""
    joined: torch.Tensor
    """See `SegmentedModel.outputs`."""
    outputs: Outputs


class SegmentedModel:
    """Raises `Untraceable`, or any other error, for a module that it can't take."""

    @torch.inference_mode()
    def __init__(self, program: Runnable, sample: Inputs, layers: Sequence[Layer]) -> None:
        varied = {key: _varied(each) for key, each in sample.items()}
        twins = {key: torch.cat([each] * 2) for key, each in varied.items()}
        others = {key: torch.cat([x, varied[key], _unlike(x)]) for key, x in sample.items()}
        self.trace = trace = OperatorTrace(program, twins, others)
        (two, three), trace.recorded = trace.recorded, ({}, {})
        self.layers = [each for each in layers if each.on_array]
        self.stops = [*(at for at, step in enumerate(trace.steps) if step.run), len(trace.steps)]
        """Each layer's step on the trace, and the trace's end."""
        steps = [trace.steps[at] for at in self.stops[:-1]]
        if [step.run and step.run.key for step in steps] != [x.name for x in self.layers]:
            raise Untraceable("its products aren't the timing run's")
        if any(
            step.reads != step.args[: 1 + (step.operator is aten.bmm.default)] for step in steps
        ):
            raise Untraceable("its weights change with the input")
        self.layout, self._own = TensorLayout.of(trace, two), program.own
        self._shapes = {name: trace.shape(ref, 1) for name, ref in trace.outputs.items()}
        self._tracks_pixels: list[bool] = []
        self.example = self._checked(sample, three)
        self.is_local = [*map(self._is_local, range(len(self.layers) - 1)), False]
        """For each layer: that a wrong pixel changes only its neighbours, up to the next layer."""

    def _is_local(self, number: int) -> bool:
        if not self._tracks_pixels[number]:
            return False
        trace, (stop, next_stop) = self.trace, self.stops[number : number + 2]
        waiting = (x for x in self.layout.outers if trace.last_read.get(x, -1) >= stop)
        if not all(self._is_image(x) for x in waiting if x < trace.steps[next_stop].makes[0]):
            return False
        size = trace.shapes[trace.steps[stop].makes[0]][2:]
        return all(self._is_pixelwise(step, size) for step in trace.steps[stop + 1 : next_stop])

    def _is_image(self, ref: TensorRef) -> bool:
        shape = self.trace.shapes[ref]
        return len(shape) == 4 and shape[0] == Size(0, 1) and ref in self.trace.from_input

    def _is_pixelwise(self, step: OperatorCall, size: list[int]) -> bool:
        operator = step.operator
        is_norm = "batch_norm" in str(operator)
        if is_norm and step.args[5]:  # it takes the batch's statistics
            return False
        if operator not in _PIXELWISE and torch.Tag.pointwise not in getattr(operator, "tags", ()):
            return False
        constants = [] if is_norm else [x for x in step.given if isinstance(x, torch.Tensor)]
        return (
            all(self._is_image(x) and self.trace.shapes[x][2:] == size for x in step.reads)
            and all(side == 1 for each in constants for side in each.shape[-2:])
            and not any(isinstance(each, Size) for each in step.given)
        )

    def _checked(self, sample: Inputs, three: Values) -> Outputs:
        """Plays the sample alone, which had other company when the trace was made."""
        values = self._started(sample)
        self.trace.play(values, 1, 0, self.stops[0])
        for number, layer in enumerate(self.layers):
            product = self.product(number, values, 1)
            if product.shape != shape_of(layer) or len(product.inputs) != 1:
                raise Untraceable("its shapes aren't the timing run's")
            self._tracks_pixels.append(is_worth_tracking(product))
            self.go_on(number, values, product.compute())
        found, expected = self.apart(self.outputs(values, 1)), self.apart(self.outputs(three, 3))
        for name, each in expected.items():
            noise = 1e-3 * float(each[0].nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(found[name][0], each[0], 1e-3, noise):
                raise Untraceable("a sample's output depends on the rest of its batch")
        return found

    def _started(self, inputs: Inputs) -> Values:
        refs = ((self.trace.inputs[key], each) for key, each in self._own(inputs).items())
        return {ref: each for ref, each in refs if ref in self.trace.last_read}

    @torch.inference_mode()
    def clean(self, precision: Precision, inputs: Inputs) -> CleanPass:
        values, computed, waiting = self._started(inputs), [], []
        batch = len(next(iter(inputs.values())))
        self.trace.play(values, batch, 0, self.stops[0])
        for number, layer in enumerate(self.layers):
            waiting.append({ref: self.layout.by_request(ref, values, batch) for ref in values})
            computed.append(precision.compute(layer, self.product(number, values, batch)))
            output = precision.stored_output(computed[-1], computed[-1].accumulators)
            self.go_on(number, values, output)
        joined = self.outputs(values, batch)
        return CleanPass(computed, waiting, joined, self.apart(joined))

    def outputs(self, values: Values, batch: int) -> torch.Tensor:
        """A row for each request, with all of the module's outputs side by side."""
        rows = [
            self.layout.by_request(x, values, batch).float() for x in self.trace.outputs.values()
        ]
        return torch.cat(rows, 1) if len(rows) > 1 else rows[0]

    def apart(self, joined: torch.Tensor) -> Outputs:
        """By name, without the module's own axis for a batch."""
        parts = joined.split([prod(each) for each in self._shapes.values()], 1)
        return {
            name: part.reshape(len(joined), *shape[shape[:1] == [1] :])
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def product(self, number: int, values: Values, batch: int) -> Product:
        return self.layout.product(self.stops[number], values, batch)

    def go_on(self, number: int, values: Values, output: torch.Tensor) -> None:
        """From this layer's output to the next layer's input."""
        at = self.stops[number]
        (ref,) = self.trace.steps[at].makes
        values[ref] = self.layout.restored(ref, output)
        self.trace.release(values, at)
        self.trace.play(values, len(output), at + 1, self.stops[number + 1])


def _varied(sample: torch.Tensor) -> torch.Tensor:
    """In a blank sample, one token would pass for another request's."""
    if not sample.is_floating_point():
        return sample
    noise = torch.rand(sample.shape, generator=torch.Generator().manual_seed(0))
    return sample + noise.to(sample) * (float(sample.abs().max()) or 1) / 8


def _unlike(sample: torch.Tensor) -> torch.Tensor:
    return sample.flip(-1) * 2 if sample.is_floating_point() else sample.flip(-1)
