"""Where each request lies in a trace's tensors."""

from dataclasses import dataclass
from math import prod

import torch

from npusim.accuracy.inject.products import Batched, Convolution, Dense, Product
from npusim.accuracy.models.traced.operator_trace import (
    OperatorTrace,
    Size,
    TensorRef,
    Untraceable,
    Values,
    aten,
)


@dataclass(frozen=True)
class TensorLayout:
    """In memory, a tensor is (outer, request, inner)."""

    trace: OperatorTrace
    outers: dict[TensorRef, int]

    @classmethod
    def of(cls, trace: OperatorTrace, twins: Values) -> "TensorLayout":
        """From all the tensors' values for two equal requests."""
        layout, waiting = cls(trace, {}), set(trace.inputs.values())
        for at, step in enumerate(trace.steps):
            if step.run:
                for ref in waiting - layout.outers.keys():
                    layout._learn(ref, twins[ref])
                layout.outers[step.makes[0]] = layout.outers[step.args[0]]
            waiting = {x for x in (*waiting, *step.makes) if trace.last_read.get(x, at) > at}
        for ref in set(trace.outputs.values()) - layout.outers.keys():
            layout._learn(ref, twins[ref])
        return layout

    def by_request(self, ref: TensorRef, values: Values, batch: int) -> torch.Tensor:
        """With one row for each request."""
        return values[ref].reshape(self.outers[ref], batch, -1).transpose(0, 1).flatten(1)

    def restored(self, ref: TensorRef, rows: torch.Tensor) -> torch.Tensor:
        unfolded = rows.reshape(len(rows), self.outers[ref], -1).transpose(0, 1)
        return unfolded.reshape(self.trace.shape(ref, len(rows)))

    def _learn(self, ref: TensorRef, twins: torch.Tensor) -> None:
        shape = self.trace.shapes[ref]
        grows = [axis for axis, size in enumerate(shape) if isinstance(size, Size)]
        if len(grows) != 1 or shape[grows[0]].fixed:
            raise Untraceable("it mixes the samples of a batch")
        before, merged = prod(twins.shape[: grows[0]]), twins.shape[grows[0]] // 2
        if merged == 1:
            self.outers[ref] = before
            return
        noise = 1e-4 * float(twins.float().nan_to_num(0, 0, 0).abs().max())
        for outer in (before * each for each in range(1, merged + 1) if merged % each == 0):
            first, second = twins.float().reshape(outer, 2, -1).unbind(1)
            if torch.allclose(first, second, 0, noise, equal_nan=True):
                self.outers[ref] = outer
                return
        raise Untraceable("it mixes the samples of a batch, or is random")

    def product(self, at: int, values: Values, batch: int) -> Product:
        step = self.trace.steps[at]
        left, right, *rest = step.args
        inputs, shape = self.by_request(left, values, batch), values[left].shape
        if step.operator is aten.linear.default:
            return Dense(inputs.reshape(batch, -1, shape[-1]), right, *rest)
        if step.operator is aten.bmm.default:
            held = self.by_request(right, values, batch).reshape(
                batch, -1, *values[right].shape[1:]
            )
            return Batched(inputs.reshape(batch, -1, *shape[1:]), held)
        stride, padding, dilation = map(tuple, rest[1:4])
        return Convolution(
            inputs.reshape(shape), right, rest[0], stride, padding, dilation, rest[-1], step.border
        )
