"""The fast path: runs a traced module on a die, in batches that fit in memory."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from npusim.accuracy.data.samples import Inputs
from npusim.accuracy.inject.datapath import Datapath
from npusim.accuracy.inject.precision import Computed
from npusim.accuracy.inject.rows import rows_of
from npusim.accuracy.models.general.names import ProductRun
from npusim.accuracy.models.general.runner import Runnable
from npusim.accuracy.models.traced.faulty_pass import FaultyPass
from npusim.accuracy.models.traced.segments import CleanPass, SegmentedModel
from npusim.accuracy.tasks.base import Outputs
from npusim.accuracy.threads import side_by_side
from npusim.compiler.hooks import Flips, Requests
from npusim.networks.layer import Layer

_BATCH_ELEMENTS = 2**23
_FEWEST_ROWS, _MOST_ROWS = 4, 2048


class TracedRunner(SegmentedModel):
    def __init__(self, program: Runnable, sample: Inputs, layers: Sequence[Layer]) -> None:
        super().__init__(program, sample, layers)
        self.elements = sum(each.numel() for each in sample.values())
        """Roughly what a clean pass holds for each sample."""
        self.elements += sum(2 * layer.output_elements for layer in self.layers)
        self.batch = min(max(_BATCH_ELEMENTS // self.elements, _FEWEST_ROWS), _MOST_ROWS)
        widest = max((layer.output_elements for layer in self.layers), default=1)
        self._rows_at_once = min(max(_BATCH_ELEMENTS // widest, 8 * _FEWEST_ROWS), _MOST_ROWS)
        self._runs = [ProductRun(layer.name, layer) for layer in self.layers]

    def runs(self, clean: CleanPass) -> list[ProductRun]:
        return self._runs

    def computed(self, clean: CleanPass, name: str) -> Computed:
        return next(each for each in clean.computed if each.layer.name == name)

    def fingerprint(self) -> str:
        return self.trace.fingerprint

    @torch.inference_mode()
    def faulty(
        self,
        clean: CleanPass,
        datapath: Datapath,
        requests: Requests,
        sources: np.ndarray | None = None,
        flips: Mapping[str, Flips] | None = None,
    ) -> Outputs:
        """Request i runs sample `sources[i]` of `clean`, by default i.

        `flips` are single faults by layer name. There may be any number of requests.
        """
        samples = np.arange(len(requests)) if sources is None else np.asarray(sources, np.int64)
        outputs = rows_of(clean.joined, samples)

        @torch.inference_mode()
        def run_batch(batch: tuple[np.ndarray, dict[str, Flips]]) -> None:
            rows, own = batch
            faulty_pass = FaultyPass(self, clean, datapath, requests.take(rows), samples[rows], own)
            if (wrong := faulty_pass.run()) is not None:
                outputs[rows[faulty_pass.harmed]] = wrong

        list(side_by_side(run_batch, self._batches(len(requests), flips or {})))
        return self.apart(outputs)

    def _batches(
        self, count: int, flips: Mapping[str, Flips]
    ) -> Iterator[tuple[np.ndarray, dict[str, Flips]]]:
        """Rows whose fault is in the same layer go together, each batch with its own flips."""
        layer_of, size = np.zeros(count, np.int64), self._rows_at_once
        for number, layer in enumerate(self.layers):
            if layer.name in flips:
                layer_of[flips[layer.name].rows] = number
        order = np.argsort(layer_of, kind="stable")
        places, starts = np.argsort(order), range(0, count, size)
        own: list[dict[str, Flips]] = [{} for _ in starts]
        for name, (rows, *rest) in flips.items():
            batches, within = np.divmod(places[rows], size)
            for batch in np.unique(batches):
                own[batch][name] = Flips(*(each[batches == batch] for each in (within, *rest)))
        return zip((order[start : start + size] for start in starts), own, strict=True)
