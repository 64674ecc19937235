"""All the dies that an NPU's fault profiles may give, of which the bad ones may be very rare.

The share of systems with a bad PE that matters has a closed form. Those systems are then drawn by
making one such PE bad, and weighted so that having several counts only once (Karp and Luby, 1983).
"""

from collections.abc import Iterator, Mapping
from math import expm1, prod
from typing import NamedTuple

import numpy as np

from npusim.hardware.die import BadPe, die_shape, draw_die, hazards_of, pe_rates
from npusim.hardware.fault_rates import Rate
from npusim.hardware.faults import FaultProfile
from npusim.hardware.npu import Npu

_PATTERNS, _MOST_DIES_TRIED = 64, 4096

InUse = Mapping[int, np.ndarray]
"""For each profile that `picks_pes`, by its number: the PEs on which it would meet some work."""


class DrawnSystem(NamedTuple):
    seed: int
    bad_pe: BadPe | None = None
    weight: float = 1


def picks_pes(profile: FaultProfile) -> bool:
    """Some PEs have its fault, and the others none at all."""
    is_counted = profile.rate.count is not None or profile.rate.share is not None
    return profile.site == "pe" and (profile.is_permanent or is_counted)


def evened(profile: FaultProfile, writes: float = 1) -> FaultProfile:
    """The same on all PEs, given the writes of each. A permanent fault is drawn once for all."""
    rate = profile.rate.evened(1 if profile.is_permanent else writes)
    return profile.model_copy(update={"rate": rate})


def without_bad_pes(npu: Npu) -> Npu:
    none = {"rate": Rate(value=0), "permanent": True}
    faults = (x.model_copy(update=none) if picks_pes(x) else x for x in npu.faults)
    return npu.model_copy(update={"faults": tuple(faults)})


def share_with_bad_pes(npu: Npu, in_use: InUse, chips: int) -> float:
    """Of systems of so many chips."""
    return -expm1(-chips * sum(float(hazards_of(_any_bad(npu, *x))) for x in in_use.items()))


def _any_bad(npu: Npu, number: int, in_use: np.ndarray) -> np.ndarray:
    profile = npu.faults[number]
    rate, size = profile.rate, in_use.size
    if npu.core_place and rate.count and not profile.core:  # they are spread over all cores
        size = sum(pes for _, pes in npu.core_place.built_pes)
    if rate.is_under_one_pe(size):
        return np.asarray(_odds(npu, number, 0, 0)[in_use].sum())
    if (picked := rate.picked(size)) is None:
        seeds = range(1 if rate.is_one_number or rate.map else _PATTERNS)
        hazards = [hazards_of(_odds(npu, number, seed, 0)[in_use]).sum() for seed in seeds]
        return np.asarray(-np.expm1(-np.array(hazards)).mean())
    from scipy.stats import hypergeom

    value, met = 1 if rate.value is None else rate.value, np.arange(picked + 1)
    hazard = hazards_of(np.array(value if profile.is_permanent else value > 0, float))
    return np.asarray(hypergeom.pmf(met, size, in_use.sum(), picked) @ -np.expm1(-hazard * met))


def _odds(npu: Npu, number: int, seed: int, chip: int) -> np.ndarray:
    """That each PE is a bad one, given this die's rates."""
    profile, shape = npu.faults[number], die_shape(npu.array)
    if profile.rate.share and profile.rate.is_under_one_pe(prod(shape)):
        value = 1 if profile.rate.value is None else profile.rate.value
        return np.full(shape, profile.rate.share * (value if profile.is_permanent else value > 0))
    rates, _ = pe_rates(profile, number, shape, (seed, chip), npu.core_place)
    return rates if profile.is_permanent else (rates > 0).astype(float)


def systems_with_bad_pes(npu: Npu, in_use: InUse, chips: int) -> Iterator[DrawnSystem]:
    """The same ones every time. Each has a bad PE among those in use."""
    places = [(chip, number) for chip in range(chips) for number in in_use]
    for seed in range(max(_PATTERNS, _MOST_DIES_TRIED // chips)):
        totals = np.array([_odds(npu, at, seed, chip)[in_use[at]].sum() for chip, at in places])
        if not totals.any():
            continue
        random = np.random.default_rng(seed)
        chip, number = places[random.choice(len(places), p=totals / totals.sum())]
        odds = (_odds(npu, number, seed, chip) * in_use[number]).ravel()
        bad_pe = BadPe(
            chip, number, int(random.choice(odds.size, p=odds / odds.sum())), npu.core_name
        )
        flaws = (x for at in range(chips) for x in draw_die(npu, seed, at, bad_pe=bad_pe).flaws)
        bad = sum(np.count_nonzero(x.rates[in_use[x.number]]) for x in flaws if x.number in in_use)
        yield DrawnSystem(seed, bad_pe, float(totals.sum()) / bad)
