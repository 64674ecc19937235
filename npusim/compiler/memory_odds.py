"""What faults in the memories and the vector engine make of one run of a layer. Needs no values."""

from collections.abc import Sequence
from functools import lru_cache, partial
from operator import add, mul
from typing import NamedTuple

import numpy as np

from npusim.compiler.cell_errors import Readers, TensorCopy, flaws_in, hits_among
from npusim.compiler.odds import die_of, reaching
from npusim.compiler.plan import Engine, LayerPlan, Purpose, Target
from npusim.compiler.stored_tensor import StoredTensor
from npusim.hardware.codes import Bursts, Code, code_of, word_odds
from npusim.hardware.die import Flaw, hazards_of
from npusim.hardware.ecc import MAX_REFETCHES
from npusim.hardware.faults import bit_numbers
from npusim.networks.layer import Layer

_MOST_DRAWN = 10**6
"""Of a die's bad cells in one layer. Where it has more, their odds stand in for them."""
_CERTAIN = float(hazards_of(np.array(1.0)))
_ANY_REQUEST = Readers(np.array([-2]), np.zeros(1, np.uint64))


class ReadOdds(NamedTuple):
    """Expected counts, and hazards: −ln(1 − odds). Both add up over tensors."""

    hits: float = 0.0
    corrections: float = 0.0
    corrected: float = 0.0
    silent: float = 0.0
    fatal: float = 0.0
    alarms: np.ndarray = np.zeros(MAX_REFETCHES + 1)
    """For each round of refetching, the hazard that it is needed."""
    words: np.ndarray = np.zeros(MAX_REFETCHES + 1)
    """For each round, the words with an alarm."""
    in_buffer: float = 0.0
    """The first round's hazard of an alarm that comes while the tile is computed."""

    def plus(self, other: "ReadOdds") -> "ReadOdds":
        return ReadOdds(*map(add, self, other))

    def times(self, factor: int) -> "ReadOdds":
        return ReadOdds(*map(partial(mul, factor), self))


class MemoryOdds:
    """Of one stream on one die."""

    def __init__(self, target: Target) -> None:
        self._target, self._flaws = target, die_of(target).other_flaws
        self._of_copy = lru_cache(4096)(self._copy_odds)

    def of(self, plan: LayerPlan, tensors: Sequence[StoredTensor], runs: int) -> ReadOdds:
        """The mean over the `runs` of a repeated layer."""
        layer, odds = plan.layer, ReadOdds()
        flaws = reaching(self._flaws, layer)
        for tensor in tensors:
            for memory, _ in tensor.shares:
                own = flaws_in(flaws, tensor, memory)
                # What is drawn for a tensor counts once, and an exact site belongs to its layer.
                if own := tuple(x for x in own if tensor.is_first or x.profile.at):
                    odds = odds.plus(self._of_copy(tensor, layer, memory, own, runs))
        for flaw in (each for each in flaws if each.profile.site == "vector"):
            odds = odds.plus(self._vector_odds(flaw, _vector_results(plan)))
        return odds

    def _vector_odds(self, flaw: Flaw, results: int) -> ReadOdds:
        if not flaw.profile.is_permanent:
            hazard = float(hazards_of(flaw.rates))
            return ReadOdds(results * float(flaw.rates), silent=results * hazard)
        lanes = broken_lanes(flaw, self._target)[0]
        hits = float(np.sum(-((lanes - results) // self._target.npu.vector.lanes)))
        return ReadOdds(hits, silent=_CERTAIN * (hits > 0))

    def _copy_odds(
        self, tensor: StoredTensor, layer: Layer, memory: str, flaws: tuple[Flaw, ...], runs: int
    ) -> ReadOdds:
        ecc = self._target.npu.memories[memory].ecc
        bits = tensor.elements * tensor.width * dict(tensor.shares)[memory]
        fixed = [x for x in flaws if x.profile.is_permanent or x.profile.at or x.profile.cells]
        passing = [each for each in flaws if each not in fixed]
        code, odds, weak_words = code_of(ecc), ReadOdds(), 0.0
        words = bits / code.data_bits
        if sum(float(each.rates) for each in fixed) * bits * runs > _MOST_DRAWN:
            odds = _by_chance(tensor, memory, code, words, _bursts(fixed, tensor, code), True)
            weak_words = odds.corrections
        elif fixed:
            copies = (
                TensorCopy(tensor, layer, x, memory, fixed, code, self._target) for x in range(runs)
            )
            odds = _as_drawn(list(copies))
            weak_words = odds.corrections
        if passing:
            faults = _bursts(passing, tensor, code)
            odds = odds.plus(_by_chance(tensor, memory, code, words - weak_words, faults))
            if weak_words:  # which have one wrong cell before any is drawn
                one = Bursts(1, (1.0,) + (0.0,) * (code.cells - 1))
                more = _by_chance(tensor, memory, code, weak_words, (one, *faults))
                odds = odds.plus(more._replace(hits=0, corrections=0))
        return odds


def broken_lanes(flaw: Flaw, target: Target) -> np.ndarray:
    """Two rows: the lanes, and a random number that fixes the bit of each."""
    path = *target.die_path, flaw.number, "lanes"
    return hits_among(path, _ANY_REQUEST.streams, target.npu.vector.lanes, float(flaw.rates))[1:]


def _vector_results(plan: LayerPlan) -> int:
    """A vector layer's own, or the outputs that pass through a vote or a range check."""
    steps = [step for step in plan.steps if step.engine == Engine.VECTOR]
    passes = {step.purpose for step in steps} & {Purpose.LAYER, Purpose.VOTE, Purpose.CHECK}
    return len(passes) * plan.layer.output_elements


def _bursts(flaws: Sequence[Flaw], tensor: StoredTensor, code: Code) -> tuple[Bursts, ...]:
    """Half of the stuck cells are taken to hold their value already."""
    found = []
    for flaw in flaws:
        profile = flaw.profile
        bits = bit_numbers(profile.bits, tensor.format)
        rate = float(flaw.rates) / profile.burst / (1 if profile.kind == "flip" else 2)
        data = (rate * (cell % tensor.width in bits) for cell in range(code.data_bits))
        found.append(
            Bursts(profile.burst, (*data, *[rate * (profile.bits == "all")] * code.check_bits))
        )
    return tuple(found)


def _by_chance(
    tensor: StoredTensor,
    memory: str,
    code: Code,
    words: float,
    faults: tuple[Bursts, ...],
    lasts: bool = False,
) -> ReadOdds:
    corrected, silent, detected = word_odds(code, faults)
    retries = code.retries * (tensor.can_be_fetched_again(memory) and not lasts)
    again = -np.expm1(-code.interleave * hazards_of(np.array(detected)))  # some word of its row
    bad = detected * again ** np.arange(retries + 1)
    reads = words * (1 + min(code.interleave * bad[:-1].sum(), retries))
    anew = 1 - tensor.kept * (memory != "buffer")
    alarms, counts = np.zeros((2, MAX_REFETCHES + 1))
    alarms[:retries], counts[:retries] = anew * words * np.array([hazards_of(bad[:-1]), bad[:-1]])
    corrected_hazard, silent_hazard, fatal = hazards_of(np.array([corrected, silent, bad[-1]]))
    return ReadOdds(
        words * sum(each.length * sum(each.odds) for each in faults),
        anew * reads * corrected,
        anew * reads * corrected_hazard,
        reads * silent_hazard,
        words * fatal,
        alarms,
        counts,
        alarms[0] * (memory == "buffer"),
    )


def _as_drawn(copies: Sequence[TensorCopy]) -> ReadOdds:
    """Every request meets the same cells. One that refetching doesn't cure fails it."""
    readings = [each.read(_ANY_REQUEST) for each in copies]
    hits, corrections, refetches, retried, failed = np.mean(
        [(x.hits, x.corrections, x.refetches, x.retries > 0, x.failed) for x in readings], axis=0
    ).ravel()
    alarms, words = np.zeros((2, MAX_REFETCHES + 1))
    alarms[0], words[0] = hazards_of(retried), refetches
    is_silent = any(len(each.bits) for each in readings)
    corrected, silent, fatal = _CERTAIN * np.array([corrections > 0, is_silent, failed > 0])
    in_buffer = alarms[0] * (copies[0].memory == "buffer")
    return ReadOdds(hits, corrections, corrected, silent, fatal, alarms, words, in_buffer)
