"""The tensors of one pass. Each lives from its producer until its last reader."""

from functools import lru_cache
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy as np

from npusim.base.errors import check_limit
from npusim.compiler.plan import LayerPlan
from npusim.compiler.program import MAX_LAYER_BYTES, MOVE


class Lifetimes(NamedTuple):
    """An entry for each layer. Passes with the same tensors share these: don't change them."""

    output_bytes: list[float]
    last_reader: list[int]
    live_bytes: list[float]
    peak_bytes: int
    moves: np.ndarray
    """With every tensor on chip: only the request's own inputs and results."""


Tensors = tuple[int, tuple[int, ...], int, int, int]


def tensors_of(plan: LayerPlan) -> Tensors:
    """All of a layer that bears on lifetimes."""
    layer = plan.layer
    stored = 0 if layer.on_chip else layer.output_elements
    return stored, layer.inputs, layer.input_elements, layer.external_elements, plan.scratch_bytes


@lru_cache(maxsize=8)
def lifetimes(uses: tuple[Tensors, ...], element_bytes: float, moves_io: bool) -> Lifetimes:
    sizes, last_reader = [use[0] * element_bytes for use in uses], list(range(len(uses)))
    for index, use in enumerate(uses):
        for source in use[1]:
            last_reader[source] = index
    changes = [*sizes, 0]
    for size, last in zip(sizes, last_reader, strict=True):
        changes[last + 1] -= size
    live_bytes = list(accumulate(changes[:-1]))
    for index, (_, inputs, read, external, scratch_bytes) in enumerate(uses):
        live_bytes[index] += external * element_bytes + scratch_bytes
        if read:  # a trace's row can be larger than the output before it
            made_bytes = sum(sizes[source] for source in inputs)
            live_bytes[index] += max(0, read * element_bytes - made_bytes)
    check_limit("bytes for one layer", max(live_bytes), MAX_LAYER_BYTES)
    moves = np.zeros(len(uses), MOVE)
    if moves_io:
        moves["input_bytes"] = [ceil(use[3] * element_bytes) for use in uses]
        results = enumerate(last_reader)
        moves["result_bytes"] = [ceil(sizes[at]) if at == last else 0 for at, last in results]
    return Lifetimes(sizes, last_reader, live_bytes, round(max(live_bytes) + 0.49), moves)
