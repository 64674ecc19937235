"""Sums of per-PE values along chains of writes, taken once for all outputs that share PEs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from math import gcd, lcm
from typing import Literal, NamedTuple

import numpy as np

from npusim.compiler.placement import Placement, ceil_div
from npusim.compiler.region import Region
from npusim.hardware.die import Flaw

Quantity = Literal["rates", "hazards", "marks"]


class Classes(NamedTuple):
    """Output elements that meet the same PEs. Each field has an entry for group, m and n.

    Along an axis, a class holds `repeats` indices, from `firsts` on, `periods` apart.
    """

    firsts: tuple[np.ndarray, ...]
    repeats: tuple[np.ndarray, ...]
    periods: tuple[int, ...]

    @property
    def counts(self) -> np.ndarray:
        by_group, by_m, by_n = np.ix_(*self.repeats)
        return by_group.astype(float) * by_m * by_n


def element_classes(placements: Sequence[Placement]) -> Classes:
    """Classes that hold for all these placements of one layer at once."""
    first = placements[0]
    team_edges = {edge for p in placements for edge in range(0, p.m, ceil_div(p.m, p.m_ways))}
    periods = tuple(lcm(*axis) for axis in zip(*map(_periods, placements), strict=True))
    edges = [0, first.groups], [*sorted(team_edges), first.m], [0, first.n]
    firsts, repeats = zip(*map(_periodic, edges, periods), strict=True)
    return Classes(firsts, repeats, periods)


def summed_classes(
    placements: Sequence[Placement],
) -> tuple[np.ndarray, Callable[[Placement, tuple[Flaw, ...], Quantity], np.ndarray]]:
    """Each class's size, in order of groups, and the `element_sums` to go with them.

    Under `os` an element stays in one PE, so no more classes are needed than there are PEs.
    """
    classes, first = element_classes(placements), placements[0]
    groups, along_m, along_n = map(len, classes.firsts)
    if len(placements) > 1 or first.array.dataflow != "os" or along_m * along_n <= first.array.pes:
        return classes.counts.ravel(), lambda placement, flaws, quantity: element_sums(
            placement, flaws, quantity, classes
        ).ravel()

    def sums(placement: Placement, flaws: tuple[Flaw, ...], quantity: Quantity) -> np.ndarray:
        return np.tile(_per_pe(placement.pes, flaws, quantity).ravel() * first.writes, groups)

    return _elements_on_each_pe(replace(first, region=None)), sums


@lru_cache(maxsize=8)
def _elements_on_each_pe(placement: Placement) -> np.ndarray:
    classes, array = element_classes([placement]), placement.array
    group, m, n = np.ix_(*classes.firsts)
    unit, row, col = placement.locate(group, m, n, 0)
    place = np.arange(len(group))[:, None, None] * array.units + unit
    cells = (place * array.rows + row) * array.cols + col
    return np.bincount(cells.ravel(), classes.counts.ravel(), len(group) * array.pes)


def element_sums(
    placement: Placement, flaws: tuple[Flaw, ...], quantity: Quantity, classes: Classes
) -> np.ndarray:
    """For one element of each class, the sum of the flaws' quantity over all its writes."""
    full, some = divmod(placement.writes, placement.chain_writes)
    period = max(full, 1) if placement.seating else placement.team_units
    chains, repeats = _periodic([0, full, full + bool(some)], period)
    return chain_sums(placement, flaws, quantity, classes, chains) @ repeats


def chain_sums(
    placement: Placement,
    flaws: tuple[Flaw, ...],
    quantity: Quantity,
    classes: Classes,
    chains: np.ndarray,
) -> np.ndarray:
    """The same for each of these chains of an element, along a last axis."""
    unit, top, col = chain_starts(placement, classes, chains)
    lengths = np.minimum(placement.chain_writes, placement.writes - chains * placement.chain_writes)
    if placement.array.dataflow == "os":
        return _per_pe(placement.pes, flaws, quantity)[unit, top, col] * lengths
    above = _above(placement.pes, flaws, quantity)
    return above[unit, top + lengths, col] - above[unit, top, col]


@lru_cache(maxsize=32)
def _per_pe(region: Region, flaws: tuple[Flaw, ...], quantity: Quantity) -> np.ndarray:
    return sum((region.take(getattr(flaw, quantity)) for flaw in flaws), np.zeros(region.shape))


@lru_cache(maxsize=32)
def _above(region: Region, flaws: tuple[Flaw, ...], quantity: Quantity) -> np.ndarray:
    """Sums down each column, before each row and after the last."""
    values = _per_pe.__wrapped__(region, flaws, quantity)
    return np.pad(np.cumsum(values, axis=1), ((0, 0), (1, 0), (0, 0)))


def chain_starts(
    placement: Placement, classes: Classes, chains: np.ndarray
) -> Sequence[np.ndarray]:
    """The unit, row and column of each chain's first write, by group, m, n and chain."""
    grid = np.ix_(*classes.firsts, chains * placement.chain_writes)
    return np.broadcast_arrays(*placement.locate(*grid), *grid)[:3]


def _periods(placement: Placement) -> tuple[int, int, int]:
    """After how many groups, rows of M and outputs the same PEs come round again."""
    array, units = placement.array, placement.team_units

    def turns(folds_apart: int) -> int:
        return units if placement.seating else units // gcd(units, folds_apart)

    down, across = array.rows * units, array.cols * turns(placement.row_folds)
    along_m, along_n = {"ws": (1, across), "is": (across, 1), "os": (down, across)}[array.dataflow]
    if placement.seating is None:
        packs = turns(placement.row_folds * placement.col_folds)
        return placement.groups_per_fold * packs, along_m, along_n
    if placement.seating.fold_units and array.dataflow != "ws":
        along_m = placement.m
    return placement.groups, along_m, placement.n


def _periodic(edges: Sequence[int], period: int) -> tuple[np.ndarray, np.ndarray]:
    """The first period of each stretch between edges, and how often each index recurs there."""
    stretches = [(start, stop) for start, stop in pairwise(edges) if stop > start]
    firsts = [np.arange(start, min(stop, start + period)) for start, stop in stretches]
    repeats = [-((at - stop) // period) for at, (_, stop) in zip(firsts, stretches, strict=True)]
    return np.concatenate(firsts), np.concatenate(repeats)
