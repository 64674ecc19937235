"""Lays a placement and a die out as the tables that the injector's kernel walks."""

from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

import numpy as np

from npusim.accuracy import kernels
from npusim.compiler.chains import chain_starts, chain_sums, element_classes
from npusim.compiler.placement import Placement, ceil_div
from npusim.compiler.plan import Target
from npusim.compiler.region import Region
from npusim.hardware.die import Flaw
from npusim.hardware.formats import FORMATS, FormatName

_HIT_STREAM = 0x417
_NO_LOG = np.empty((0, 7), np.int64)


class Injected(NamedTuple):
    at: np.ndarray
    """Flat, in an output with one row for each stream."""
    deltas: np.ndarray
    hits: np.ndarray
    """Of each stream."""


def hit_key(target: Target, layer_name: str, instance: int, attempt: int) -> np.uint64:
    """Fixes the hits of one attempt at one layer, for all requests."""
    return _key(
        target.seed, _HIT_STREAM, target.chip, crc32(layer_name.encode()), instance, attempt
    )


@lru_cache(maxsize=4096)
def _key(seed: int, *path: int) -> np.uint64:
    return np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64)[0]


def inject(
    placement: Placement,
    flaws: tuple[Flaw, ...],
    accumulator: FormatName,
    operands: kernels.Operands,
    unit: float,
    key: np.uint64,
    streams: np.ndarray,
    sources: np.ndarray,
    log: np.ndarray = _NO_LOG,
    only: np.ndarray | None = None,
) -> Injected:
    """Draws the hits and replays the chains that they fall into: see `kernels.inject`."""
    tables = _hazards(placement, flaws), _damages(flaws, accumulator)
    chosen = only is not None, np.empty(0, np.int64) if only is None else only
    return Injected(*kernels.inject(*tables, operands, unit, key, streams, sources, log, *chosen))


@lru_cache(maxsize=512)
def _hazards(placement: Placement, flaws: tuple[Flaw, ...]) -> kernels.Hazards:
    classes = element_classes([placement])
    chains = np.arange(ceil_div(placement.writes, placement.chain_writes))
    by_chain = chain_sums(placement, flaws, "hazards", classes, chains).reshape(-1, len(chains))
    before_chain = np.pad(np.cumsum(by_chain, axis=1), ((0, 0), (1, 0)))
    unit, row, col = chain_starts(placement, classes, chains)
    first_pe = (unit * placement.array.cols + col) * placement.array.rows + row
    return kernels.Hazards(
        np.pad(np.cumsum(before_chain[:, -1] * classes.counts.ravel()), (1, 0)),
        before_chain,
        np.ascontiguousarray(first_pe.reshape(by_chain.shape)),
        _every_combination(classes.firsts),
        _every_combination(classes.repeats),
        np.array(classes.periods),
        *_down_the_columns(placement.pes, flaws),
        int(placement.array.dataflow != "os"),
        placement.chain_writes,
        placement.depth,
    )


def _every_combination(axes: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


@lru_cache(maxsize=32)
def _down_the_columns(region: Region, flaws: tuple[Flaw, ...]) -> tuple[np.ndarray, np.ndarray]:
    def table(per_flaw: list[np.ndarray]) -> np.ndarray:
        return np.stack([region.take(each).swapaxes(1, 2).ravel() for each in per_flaw], axis=1)

    picks = [np.full_like(flaw.rates, -1) if flaw.picks is None else flaw.picks for flaw in flaws]
    return table([flaw.hazards for flaw in flaws]), table(picks)


@lru_cache(maxsize=32)
def _damages(flaws: tuple[Flaw, ...], accumulator: FormatName) -> kernels.Damages:
    options = [flaw.profile.damages(accumulator) for flaw in flaws]
    clear, toggle = np.zeros((2, len(flaws), max(map(len, options))), np.int64)
    for flaw, damages in enumerate(options):
        for choice, damage in enumerate(damages):
            clear[flaw, choice], toggle[flaw, choice] = damage.clear, damage.toggle
    choices = np.array([len(damages) for damages in options])
    drops = np.array([damages[0].drops for damages in options])
    return kernels.Damages(clear, toggle, choices, drops, *FORMATS[accumulator])
