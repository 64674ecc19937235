"""Scores samples under standing faults."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from npusim.accuracy.bench import Bench, Chunk
from npusim.accuracy.datapath import Datapath
from npusim.accuracy.hooks import Requests
from npusim.accuracy.runner import answers
from npusim.compiler.odds import expected_hits
from npusim.compiler.placement import place
from npusim.compiler.plan import Target

_EVENTS = ("hits", "retries", "failed")


class Outcomes(NamedTuple):
    """One entry for each sample."""

    sample: np.ndarray
    answer: np.ndarray
    is_right: np.ndarray
    hits: np.ndarray
    retries: np.ndarray
    failed: np.ndarray


def hits_per_sample(bench: Bench, target: Target) -> float:
    """Expected without protection."""
    return sum(
        expected_hits(layer, place(layer, target.npu.array, target.formats), target)
        for layer in bench.network.layers
        if layer.on_array
    )


def run_samples(
    bench: Bench, chunks: Iterable[Chunk], datapaths: Sequence[Datapath]
) -> list[Outcomes]:
    """The outcomes on each datapath. They share each chunk's clean pass."""
    parts: list[list[Outcomes]] = [[] for _ in datapaths]
    for chunk in chunks:
        for datapath, outcomes in zip(datapaths, parts, strict=True):
            requests = Requests.new(chunk.ids)
            answer = answers(bench.runner.faulty(chunk.clean, datapath, requests), requests)
            is_right = (answer == chunk.truth) & (answer >= 0)
            counts = (requests.tally[each] for each in _EVENTS)
            outcomes.append(Outcomes(chunk.ids, answer, is_right, *counts))
    return [Outcomes(*map(np.concatenate, zip(*outcomes, strict=True))) for outcomes in parts]
