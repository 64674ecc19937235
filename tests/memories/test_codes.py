"""Parity and SECDED against a plain encoder and decoder, and against closed forms."""

from collections import Counter
from itertools import combinations
from math import comb

import numpy as np
import pytest

from npusim.compiler.cell_errors import Readers, TensorCopy
from npusim.compiler.odds import die_of
from npusim.compiler.plan import Target
from npusim.compiler.stored_tensor import StoredTensor
from npusim.hardware.codes import CLEAN, CORRECTED, DETECTED, SILENT, Bursts, Code
from npusim.hardware.ecc import Ecc
from npusim.hardware.presets import resolve_npu
from npusim.networks.layer import Layer


def check_matrix(code):
    return (code.syndromes >> np.arange(code.check_bits)[:, None]) & 1


def decoded_plainly(code, patterns, seed=0):
    """Encodes random data, flips each pattern of cells, decodes, and compares the data."""
    matrix, size = check_matrix(code), code.data_bits
    data = np.random.default_rng(seed).integers(2, size=size)
    word = np.append(data, matrix[:, :size] @ data % 2)
    assert not (matrix @ word % 2).any()
    read = np.tile(word, (len(patterns), 1))
    read[np.arange(len(patterns))[:, None], patterns] ^= 1
    syndromes = read @ matrix.T % 2
    matches = (syndromes[:, :, None] == matrix).all(axis=1) & (code.check_bits > 1)
    is_right = ((read ^ matches) == word).all(axis=1)
    alarms = syndromes.any(axis=1) & ~matches.any(axis=1)
    return np.select([alarms, is_right], [DETECTED, CORRECTED], SILENT)


@pytest.mark.parametrize(
    ("kind", "wrong", "counts"),
    [
        ("parity", 1, {DETECTED: 65}),
        ("parity", 2, {SILENT: comb(65, 2)}),
        ("parity", 3, {DETECTED: comb(65, 3)}),
        ("secded", 1, {CORRECTED: 72}),
        ("secded", 2, {DETECTED: comb(72, 2)}),
        ("secded", 3, {SILENT: 33_568, DETECTED: 26_072}),
    ],
)
def test_every_pattern_of_wrong_bits(kind, wrong, counts):
    code = Code(Ecc(kind=kind))
    patterns = np.array(list(combinations(range(code.cells), wrong)))
    ours = code.outcomes(np.bitwise_xor.reduce(code.syndromes[patterns], axis=1), wrong)
    assert (ours == decoded_plainly(code, patterns)).all()
    assert Counter(ours.tolist()) == counts


@pytest.mark.parametrize(("bits", "cells"), [(8, 13), (16, 22), (32, 39), (128, 137), (256, 266)])
def test_every_width_corrects_one_and_detects_two(bits, cells):
    code = Code(Ecc(kind="secded", word_bits=bits))
    assert code.cells == len(set(code.syndromes)) == cells
    assert (check_matrix(code).sum(axis=0) % 2 == 1).all()
    assert code.outcomes(np.array([0]), 0) == CLEAN


@pytest.mark.parametrize("rate", [1e-15, 1e-9, 1e-5, 1e-4])
def test_odds_follow_the_binomial(rate):
    def exactly(cells, wrong):
        return comb(cells, wrong) * rate**wrong * (1 - rate) ** (cells - wrong)

    parity = Code(Ecc(kind="parity")).word_odds([Bursts(1, (rate,) * 65)])
    odd, even = (sum(exactly(65, k) for k in range(first, 12, 2)) for first in (1, 2))
    assert parity == pytest.approx((0, even, odd), rel=1e-9, abs=0)
    secded = Code(Ecc(kind="secded")).word_odds([Bursts(1, (rate,) * 72)])
    assert secded.corrected == pytest.approx(exactly(72, 1), rel=1e-9, abs=0)
    many = sum(exactly(72, k) for k in range(2, 12))
    assert secded.silent + secded.detected == pytest.approx(many, rel=1e-9, abs=0)
    assert secded.silent == pytest.approx(exactly(72, 3) * 33_568 / 59_640, rel=1e-3, abs=0)


def test_interleaving_spreads_a_burst_over_words():
    assert Code(Ecc(kind="secded", interleave=4)).upset_odds(4) == (1, 0, 0)
    assert Code(Ecc(kind="parity", interleave=2)).upset_odds(2) == (0, 0, 1)
    # Only the pair that straddles two words leaves one wrong cell in each.
    assert Code(Ecc(kind="secded")).upset_odds(2) == pytest.approx((1 / 72, 0, 71 / 72))
    assert Code(Ecc(kind="parity")).upset_odds(2) == pytest.approx((0, 64 / 65, 1 / 65))
    assert Code(None).upset_odds(3) == (0, 1, 0)


@pytest.mark.parametrize(
    ("ecc", "burst"),
    [("parity", 1), ("secded", 1), ("secded", 3), ({"kind": "secded", "interleave": 2}, 3)],
)
def test_drawn_words_follow_the_odds(ecc, burst):
    """Each of 100,000 requests reads eight rows of words."""
    npu = resolve_npu(
        {
            "base": "faws-gpu",
            "buffer": {"ecc": ecc},
            "faults": {"site": "buffer", "rate": 0.006, "burst": burst},
        }
    )
    code, target, count = Code(npu.buffer.ecc), Target(npu), 100_000
    words = 8 * code.interleave
    tensor = StoredTensor("x", "activations", "streamed", 2 * words, "fp32", (("buffer", 1.0),))
    copy = TensorCopy(
        tensor, Layer("x", "gemm"), 0, "buffer", die_of(target).other_flaws, code, target
    )
    reading = copy.read(Readers(np.arange(count), np.arange(count, dtype=np.uint64)))
    odds = code.word_odds([Bursts(burst, (0.006 / burst,) * code.cells)])
    assert reading.hits.mean() == pytest.approx(0.006 * words * code.cells, rel=0.01)
    slack = 0.02 if burst == 1 else 0.08  # no burst runs into the first row from one before it
    assert reading.corrections.mean() == pytest.approx(words * odds.corrected, rel=slack)
    if burst == 1:  # words are then independent
        assert reading.failed.mean() == pytest.approx(1 - (1 - odds.detected) ** words, rel=0.01)
        silent = len(np.unique(reading.rows * words + reading.bits // 64)) / count
        assert silent == pytest.approx(words * odds.silent, rel=0.05)
