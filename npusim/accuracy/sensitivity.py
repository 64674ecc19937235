"""Measures how much harm a hit does in each output row of a layer.

Hits are cheap to draw and dear to follow through the network. So many are drawn, to learn which
sizes of error each row suffers, and a few of each size are followed, to learn what they do.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from npusim.accuracy.bench import Bench, Chunk
from npusim.accuracy.datapath import Datapath, LayerRun
from npusim.accuracy.hooks import Errors, Numerics, Requests
from npusim.compiler.placement import Placement, place
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection
from npusim.hardware.die import Flaw
from npusim.networks.layer import Layer

_DRAWN = 200_000
_LARGEST_SHARE_HIT = 0.1  # of the elements, so that few are hit twice
_FOLLOWED_MACS, _FEWEST_FOLLOWED, _MOST_FOLLOWED = 2e10, 64, 4096
# Sizes of error, in units of the layer's root mean square, for each sign.
_EDGES = 4.0 ** np.arange(-2, 6)
_SIZES = 2 * (len(_EDGES) + 1)
_TRUST = 8  # followed errors of one row and size that count as much as the layer's mean


class _Plant(Numerics):
    """Request i gets wrong value i."""

    def __init__(self, within: np.ndarray, values: np.ndarray) -> None:
        self._within, self._values = within, values

    def execute(self, run: LayerRun, placement: Placement) -> Errors:
        ids = run.requests.ids
        return Errors(np.arange(len(ids)) * run.row_size + self._within[ids], self._values[ids])


class _Gauge:
    """For one layer and one kind of fault, by row and size of error."""

    def __init__(self, bench: Bench, target: Target, layer: Layer, flaw: Flaw) -> None:
        self._bench, self._target, self._layer, self._flaw = bench, target, layer, flaw
        self._random = np.random.default_rng(target.seed)
        self._drawn, self._followed, self._harm = np.zeros((3, layer.n, _SIZES))
        self._hits = 0

    def measure(self, chunk: Chunk, share: float) -> None:
        run, errors = self._draw(chunk, _DRAWN * share)
        row, _, _, n = run.coordinates(errors.at)
        spread = float(run.computed.accumulators.square().mean().sqrt()) or 1.0
        with np.errstate(invalid="ignore"):
            deltas = errors.values.astype(float) - run.clean(errors.at)
        size = 2 * np.searchsorted(_EDGES * spread, np.abs(deltas)) + (deltas < 0)
        np.add.at(self._drawn, (n, size), 1)
        budget = np.clip(
            _FOLLOWED_MACS / self._bench.network.macs, _FEWEST_FOLLOWED, _MOST_FOLLOWED
        )
        # Every size is followed about equally often, however rare it is.
        keys = self._random.exponential(np.bincount(size, minlength=_SIZES)[size])
        picked = np.argsort(keys)[: int(np.ceil(budget * share))]
        if len(picked):
            plant = _Plant(errors.at[picked] % run.row_size, errors.values[picked])
            harm = self._follow(chunk, plant, run.sources[row[picked]])
            np.add.at(self._followed, (n[picked], size[picked]), 1)
            np.add.at(self._harm, (n[picked], size[picked]), harm)

    def sensitivity(self) -> np.ndarray:
        followed = self._followed.sum(axis=0)
        typical = np.divide(self._harm.sum(axis=0), followed, np.zeros(_SIZES), where=followed > 0)
        harm = (self._harm + _TRUST * typical) / (self._followed + _TRUST)
        return (self._drawn * harm).sum(axis=1) * self._layer.n / max(self._hits, 1)

    def _draw(self, chunk: Chunk, hits: float) -> tuple[LayerRun, Errors]:
        """On a die whose PEs are all alike, so that the result serves every die."""
        layer, target = self._layer, self._target
        placement = place(layer, target.npu.array, target.formats)
        elements = layer.groups * layer.m * layer.n * len(chunk.ids)
        repeats = int(np.ceil(hits / _LARGEST_SHARE_HIT / elements))
        rates = np.full_like(self._flaw.rates, hits / (repeats * elements * placement.writes))
        sources = np.tile(np.arange(len(chunk.ids)), repeats)
        requests = Requests.new(
            (chunk.ids[sources] << 20) + np.arange(len(sources)) // len(chunk.ids)
        )
        computed = chunk.clean.computed[self._bench.runner.layers.index(layer)]
        probe = replace(self._flaw, rates=rates, picks=None)
        run = LayerRun(computed, replace(target, chip=0), (probe,), requests, sources)
        errors = run.execute(placement)
        self._hits += int(requests.tally["hits"].sum())
        return run, errors

    def _follow(self, chunk: Chunk, plant: _Plant, sources: np.ndarray) -> np.ndarray:
        """How much of its probability each error takes from the clean answer."""
        hook = Protection(kind="plant", layers=(self._layer.name,)), plant
        datapath = Datapath(self._bench.precision, self._target, [hook], standing=False)
        requests = Requests.new(np.arange(len(sources)))
        faulty = self._bench.runner.faulty(chunk.clean, datapath, requests, sources)
        before, answer = chunk.clean.logits[torch.from_numpy(sources)].softmax(1).max(1)
        after = faulty.softmax(1).gather(1, answer[:, None])[:, 0].nan_to_num(0)
        return (before - after).clamp(min=0).cpu().numpy()


def sensitivities(
    bench: Bench, target: Target, wanted: Sequence[tuple[Layer, Flaw]]
) -> list[np.ndarray]:
    """For each layer and flaw: the harm that one hit is expected to do in each of the N rows."""
    keys = [
        (layer, flaw.profile.damages(target.formats.accumulator), target.npu.array, target.seed)
        for layer, flaw in wanted
    ]
    gauges = {
        key: _Gauge(bench, target, *each)
        for key, each in zip(keys, wanted, strict=True)
        if key not in bench.memo
    }
    if gauges:
        for chunk in bench.searched("Measuring sensitivity of"):
            for gauge in gauges.values():
                gauge.measure(chunk, len(chunk.ids) / bench.search_count)
        bench.memo.update({key: gauge.sensitivity() for key, gauge in gauges.items()})
    return [bench.memo[key] for key in keys]
