"""Which of a die's broken PEs the test patterns find."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from npusim.accuracy.inject.kernels import damaged
from npusim.compiler.odds import die_of, reaching
from npusim.compiler.plan import Target
from npusim.hardware.die import Die, Flaw
from npusim.hardware.engines import Array
from npusim.hardware.formats import FORMATS, FormatName
from npusim.networks.layer import Layer

_PATTERN_STREAM = 0x7E57
_SUMS_AT_ONCE = 2**20
_INTEGER_PRODUCT = 74.0**2
"""The spread of a product of two random 8-bit numbers."""


def known_die(target: Target) -> Die:
    """What a mapping may go by. With a self-test, only the broken PEs that it finds."""
    die, npu = die_of(target), target.npu
    if not npu.self_test:
        return die
    return _tested(die, npu.array, npu.formats.accumulator, npu.self_test.patterns, target.seed)


def known_flaws_on(layer: Layer, target: Target) -> tuple[Flaw, ...]:
    return reaching(known_die(target).flaws, layer) if layer.on_array else ()


def broken_pes(die: Die) -> int:
    return int(np.count_nonzero(sum(x.rates for x in die.flaws if x.profile.is_permanent)))


@lru_cache(maxsize=4)
def _tested(die: Die, array: Array, accumulator: FormatName, patterns: int, seed: int) -> Die:
    random = np.random.default_rng([_PATTERN_STREAM, seed])
    flaws = (
        replace(x, rates=_found(x, array, accumulator, patterns, random))
        if x.profile.is_permanent
        else x
        for x in die.flaws
    )
    return replace(die, flaws=tuple(flaws))


def _found(
    flaw: Flaw, array: Array, accumulator: FormatName, patterns: int, random: np.random.Generator
) -> np.ndarray:
    """A PE is found if its damage to some pattern's partial sum still shows in the finished sum."""
    assert flaw.picks is not None
    damages, number = np.array(flaw.profile.damages(accumulator), np.int64), FORMATS[accumulator]
    pending, found = np.flatnonzero(flaw.rates), np.zeros(flaw.rates.shape)

    def stored(sums: np.ndarray, clear: np.ndarray, toggle: np.ndarray) -> np.ndarray:
        masks = (np.broadcast_to(each, sums.shape).ravel() for each in (clear, toggle))
        return damaged(sums.ravel(), *masks, *number).reshape(sums.shape)

    done, whole = 0, np.zeros(1, np.int64)
    while done < patterns and len(pending):
        count = min(patterns - done, max(1, _SUMS_AT_ONCE // len(pending)))
        clear, toggle, drops = damages[(flaw.picks.flat[pending] * len(damages)).astype(int)].T
        rows = pending // flaw.rates.shape[2] % flaw.rates.shape[1]
        before = done + np.arange(count)[:, None] if array.dataflow == "os" else rows
        after = (patterns if array.dataflow == "os" else flaw.rates.shape[1]) - 1 - before
        size = 1.0 if number.is_float else _INTEGER_PRODUCT
        given, own, rest = (
            size * np.sqrt(terms) * random.standard_normal((count, len(pending)))
            for terms in (before, 1, after)
        )
        sums = stored(given + own, whole, whole), stored(given + own * (1 - drops), clear, toggle)
        right, had = (stored(each + rest, whole, whole) for each in sums)
        shows = (had != right).any(axis=0)
        found.flat[pending[shows]], pending, done = 1, pending[~shows], done + count
    return found
