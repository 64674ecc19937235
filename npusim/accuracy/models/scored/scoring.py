"""Runs batches of samples on a die, and judges each request's outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from npusim.accuracy.inject.datapath import Datapath
from npusim.accuracy.inject.rows import among
from npusim.accuracy.models.driver import COUNTED_EVENTS, Scores, joined
from npusim.accuracy.models.general.runner import GeneralRunner
from npusim.accuracy.models.traced.runner import TracedRunner
from npusim.accuracy.tasks.base import Outputs, Task, taken
from npusim.accuracy.tasks.classes import NO_ANSWER, Top1
from npusim.accuracy.threads import side_by_side
from npusim.compiler.hooks import Flips, Requests

_OUTPUT_ELEMENTS = 2**25  # that are held at once


class Chunk(NamedTuple):
    """One batch of samples."""

    ids: np.ndarray
    """Their places in the data, in ascending order."""
    truth: np.ndarray
    """Their labels or, without any, the clean model's answers."""
    clean: Any
    """The runner's clean pass, with its `outputs`."""


@dataclass(frozen=True)
class Scorer:
    runner: TracedRunner | GeneralRunner
    task: Task
    metric: Any
    """The task itself, or the user's own."""

    def run(
        self,
        chunks: Iterable[Chunk],
        datapaths: Sequence[Datapath],
        draws: range = range(1),
        records: bool = False,
    ) -> list[Scores]:
        """On each datapath. Each of the `draws` runs all the samples, with hits of its own."""
        batches = self.each(chunks, datapaths, draws, records)
        return [joined(parts) for parts in zip(*batches, strict=True)]

    def each(
        self, chunks: Iterable[Chunk], datapaths: Sequence[Datapath], draws: range, records: bool
    ) -> Iterator[Sequence[Scores]]:
        """For each chunk, the scores on each datapath."""

        def scored(work: tuple[Chunk, Datapath]) -> Scores:
            ids = work[0].ids
            draw, sources = np.divmod(np.arange(len(draws) * len(ids)), len(ids))
            requests = replace(Requests.new(ids[sources]), tokens=draws.start + draw)
            return self.answer(*work, requests, sources, records=records)

        found = side_by_side(scored, ((x, each) for x in chunks for each in datapaths))
        return zip(*[found] * len(datapaths), strict=True)

    def answer(
        self,
        chunk: Chunk,
        datapath: Datapath,
        requests: Requests,
        sources: np.ndarray,
        flips: Mapping[str, Flips] | None = None,
        healthy: Outputs | None = None,
        records: bool = False,
    ) -> Scores:
        """See `TracedRunner.faulty`."""
        width, parts = sum(each[0].numel() for each in chunk.clean.outputs.values()), []
        pieces = min(-(-len(requests) * width // _OUTPUT_ELEMENTS), len(requests)) or 1
        for rows in np.array_split(np.arange(len(requests)), pieces):
            own, some = requests.take(rows), flips
            if flips and pieces > 1:
                some = {key: found for key, each in flips.items() if (found := among(each, rows))}
            outputs = self.runner.faulty(chunk.clean, datapath, own, sources[rows], some)
            parts.append(self.judged(chunk, outputs, own, sources[rows], healthy, records))
        return joined(parts)

    @torch.inference_mode()
    def judged(
        self,
        chunk: Chunk,
        outputs: Outputs,
        requests: Requests,
        sources: np.ndarray,
        healthy: Outputs | None = None,
        records: bool = False,
    ) -> Scores:
        counts = [requests.tally[x][requests.places] for x in COUNTED_EVENTS]
        task, truth, failed = self.task, chunk.truth[sources], counts[2] > 0
        for at in np.flatnonzero(failed).tolist():  # it delivered nothing
            for each in outputs.values():
                each[at] = torch.full_like(each[at], task.blank if self.metric is task else 0)
        answer, is_right = task.judged(outputs, taken(chunk.clean.outputs, sources), truth)
        if isinstance(task, Top1):
            answer[failed] = NO_ANSWER
        is_harmed = (
            ~is_right if healthy is None else task.harms(outputs, taken(healthy, sources), truth)
        )
        kept = np.empty(len(sources), object)
        for at, record in enumerate(self.metric.records(outputs, truth) if records else ()):
            kept[at] = record
        return Scores._make((requests.ids, answer, is_right & ~failed, *counts, is_harmed, kept))
