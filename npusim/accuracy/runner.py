"""Runs a classifier on a die. A request is computed only from its first wrong value onwards."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from npusim.accuracy.datapath import Datapath
from npusim.accuracy.hooks import Errors, Flips, Requests
from npusim.accuracy.precision import Computed, Precision
from npusim.accuracy.products import Product
from npusim.accuracy.sites import find_sites
from npusim.accuracy.tape import Slot, Tape, Values
from npusim.errors import InputError
from npusim.networks.layer import Layer

_BATCH_ELEMENTS = 2**23
_FEWEST_ROWS, _MOST_ROWS = 4, 2048


class CleanPass(NamedTuple):
    """What a batch of samples came to without faults, kept for faulty runs to start from."""

    computed: list[Computed]
    """For each layer."""
    waiting: list[Values]
    """For each layer: the tensors that it or a later one reads, with a row for each sample."""
    logits: torch.Tensor


class Runner:
    """`layers` are those of the timing trace in which faults can be injected."""

    def __init__(self, forward: Callable, sample: torch.Tensor, layers: Sequence[Layer]) -> None:
        self._tape = Tape(forward, sample)
        with torch.inference_mode():
            self._layout, self._sites = find_sites(self._tape, sample, layers)
            self._check_against(forward, sample)
        self.layers = [site.layer for site in self._sites]
        self._stops = [*(site.at for site in self._sites), len(self._tape.steps)]
        self.elements = sample.numel() + sum(2 * layer.output_elements for layer in self.layers)
        """Roughly what a clean pass holds for each sample."""
        self.batch = min(max(_BATCH_ELEMENTS // self.elements, _FEWEST_ROWS), _MOST_ROWS)
        widest = max((layer.output_elements for layer in self.layers), default=1)
        self._rows_at_once = min(max(_BATCH_ELEMENTS // widest, 4 * _FEWEST_ROWS), _MOST_ROWS)

    def _check_against(self, forward: Callable, sample: torch.Tensor) -> None:
        """At another batch size than the tape was made for, and on other values."""
        other = sample.flip(-1)
        values = {Slot(0): other}
        self._tape.play(values, 1, 0, len(self._tape.steps))
        expected = forward(torch.cat([other, sample]))[:1]
        noise = 1e-3 * float(expected.abs().max())
        if not torch.allclose(values[self._tape.output], expected, 1e-3, noise):
            raise InputError("a sample's output isn't finite, or depends on the rest of its batch")

    @torch.inference_mode()
    def clean(self, precision: Precision, inputs: torch.Tensor) -> CleanPass:
        values, batch, computed, waiting = {Slot(0): inputs}, len(inputs), [], []
        self._tape.play(values, batch, 0, self._stops[0])
        for number, site in enumerate(self._sites):
            waiting.append({slot: self._layout.by_request(slot, values, batch) for slot in values})
            computed.append(precision.compute(site.layer, self._product(number, values, batch)))
            self._go_on(
                number, values, precision.stored_output(computed[-1], computed[-1].accumulators)
            )
        return CleanPass(computed, waiting, values[self._tape.output])

    @torch.inference_mode()
    def faulty(
        self,
        clean: CleanPass,
        datapath: Datapath,
        requests: Requests,
        sources: np.ndarray | None = None,
        flips: Mapping[str, Flips] | None = None,
    ) -> torch.Tensor:
        """The requests' logits. Request i runs sample `sources[i]` of `clean`, by default i.

        `flips` are single faults by layer name. There may be any number of requests.
        """
        sources = np.arange(len(requests)) if sources is None else np.asarray(sources, np.int64)
        job = _Job(clean, datapath, requests, sources, flips or {}, _rows(clean.logits, sources))
        struck = np.zeros(len(requests), np.int64)
        for number, layer in enumerate(self.layers):
            if layer.name in job.flips:
                struck[job.flips[layer.name].rows] = number
        order = np.argsort(struck, kind="stable")  # those that resume together share a batch
        for start in range(0, len(order), self._rows_at_once):
            self._sweep(job, np.sort(order[start : start + self._rows_at_once]))
        return job.logits

    def _sweep(self, job: "_Job", unharmed: np.ndarray) -> None:
        """Down the layers. A row joins the batch that is computed once a value of its is wrong."""
        harmed, values = unharmed[:0], Values()
        for number, layer in enumerate(self.layers):
            if len(harmed):
                product, requests = (
                    self._product(number, values, len(harmed)),
                    job.requests.take(harmed),
                )
                like = job.clean.computed[number], job.sources[harmed]
                flips = job.flips_among(layer, harmed)
                output = job.datapath.run(layer, product, requests, flips, like=like)
                self._go_on(number, values, output)
            rows, wrong = job.first_harmed(number, unharmed) if len(unharmed) else (unharmed, None)
            if wrong is None:
                continue
            rows, joining = self._resumed(job, number, rows, wrong)
            if len(rows):
                values = (
                    self._joined((len(harmed), values), (len(rows), joining))
                    if len(harmed)
                    else joining
                )
                harmed, unharmed = np.append(harmed, rows), np.setdiff1d(unharmed, rows, True)
        if len(harmed):
            job.logits[harmed] = values[self._tape.output]

    def _resumed(
        self, job: "_Job", number: int, rows: np.ndarray, output: torch.Tensor
    ) -> tuple[np.ndarray, Values]:
        """From this layer's wrong output and the clean pass, up to the next layer's input.

        Leaves out the rows whose errors rounding, a ReLU or a pooling has wiped out by then.
        """
        layout, sources = self._layout, job.sources[rows]
        values = {
            slot: layout.restored(slot, _rows(kept, sources))
            for slot, kept in job.clean.waiting[number].items()
            if self._tape.last_read[slot] > self._stops[number]
        }
        self._go_on(number, values, output)
        if number + 1 == len(self._sites):
            return rows, values
        held = {slot: layout.by_request(slot, values, len(rows)) for slot in values}
        changed = np.zeros(len(rows), bool)
        for slot, kept in job.clean.waiting[number + 1].items():
            if slot not in job.clean.waiting[number]:
                changed |= _differs(held[slot], _rows(kept, sources))
        if changed.all() or not changed.any():
            return rows[changed], values
        left = np.flatnonzero(changed)
        return rows[left], {slot: layout.restored(slot, _rows(held[slot], left)) for slot in held}

    def _joined(self, *batches: tuple[int, Values]) -> Values:
        layout = self._layout
        return {
            slot: layout.restored(
                slot, torch.cat([layout.by_request(slot, values, size) for size, values in batches])
            )
            for slot in batches[0][1]
        }

    def _product(self, number: int, values: Values, batch: int) -> Product:
        product = self._layout.product(self._stops[number], values, batch)
        assert product is not None
        return product

    def _go_on(self, number: int, values: Values, output: torch.Tensor) -> None:
        """From this layer's output to the next layer's input."""
        at = self._stops[number]
        (slot,) = self._tape.steps[at].makes
        values[slot] = self._layout.restored(slot, output)
        self._tape.release(values, at)
        self._tape.play(values, len(output), at + 1, self._stops[number + 1])


class _Job(NamedTuple):
    clean: CleanPass
    datapath: Datapath
    requests: Requests
    sources: np.ndarray
    flips: Mapping[str, Flips]
    logits: torch.Tensor

    def flips_among(self, layer: Layer, rows: np.ndarray) -> Flips | None:
        """Renumbered for a batch of these rows."""
        flips = self.flips.get(layer.name)
        if flips is None or not (present := np.isin(flips.rows, rows)).any():
            return None
        order = np.argsort(rows)
        places = order[np.searchsorted(rows, flips.rows[present], sorter=order)]
        return Flips(places, *(each[present] for each in flips[1:]))

    def first_harmed(self, number: int, rows: np.ndarray) -> tuple[np.ndarray, torch.Tensor | None]:
        """Of rows that are clean so far, those that this layer gets wrong, and their output."""
        computed, datapath = self.clean.computed[number], self.datapath
        flips = self.flips_among(computed.layer, rows)
        run, route = datapath.start(computed, self.requests.take(rows), self.sources[rows], flips)
        errors = route.executor.execute(run, route.placement)
        if route.checks:  # which see every row, and may change a clean one
            sums = _rows(computed.accumulators, run.sources)
            before = datapath.precision.stored_output(computed, sums.clone())
            output = datapath.finish(run, route, sums, errors)
            changed = np.flatnonzero(_differs(output, before))
            return rows[changed], _rows(output, changed) if len(changed) else None
        if not len(errors.at):
            return rows[:0], None
        row, within = np.divmod(errors.at, run.row_size)
        is_hit = np.bincount(row, minlength=len(rows)) > 0
        errors = Errors((np.cumsum(is_hit) - 1)[row] * run.row_size + within, errors.values)
        sums = _rows(computed.accumulators, run.sources[is_hit])
        return rows[is_hit], datapath.finish(run, route, sums, errors)


def _rows(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))


def _differs(first: torch.Tensor, second: torch.Tensor) -> np.ndarray:
    if first.is_cpu:  # where NumPy compares several times as fast
        return (first.numpy() != second.numpy()).reshape(len(first), -1).any(axis=1)
    return (first != second).flatten(1).any(dim=1).cpu().numpy()


def answers(logits: torch.Tensor, requests: Requests | None = None) -> np.ndarray:
    """Each row's class, or −1 for a NaN or a failed request."""
    scores = logits.cpu().numpy()
    is_lost = np.isnan(scores).any(axis=1)
    if requests is not None:
        is_lost |= requests.tally["failed"][requests.slots] > 0
    return np.where(is_lost, -1, scores.argmax(axis=1))
