"""ABFT on real values."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from one_layer import FP32, INT8, dense, flips, gemm, plan_of, run_layer, small_npu, target_of

from npusim.accuracy.inject.precision import Precision
from npusim.accuracy.inject.products import Batched, Convolution, Dense
from npusim.compiler.region import Seating
from npusim.hardware.formats import FORMATS, is_microscaled
from npusim.protections.abft.blocks import Blocks, blocks_of, with_checksums
from npusim.protections.abft.encoding import Encoded

TARGET = target_of(small_npu())
IN_BLOCKS = target_of(small_npu() | {"buffer": {"activations": "2 KiB"}})
SIGN, TOP_EXPONENT = 1 << 31, 1 << 30
_NAMES = st.sampled_from([name for name in FORMATS if not is_microscaled(name)])


def operand(size, kind, random):
    values = torch.randn(size, generator=random)
    match kind:
        case "positive":
            return values.abs() + 1
        case "background":  # most inputs alike, and cancelled by the rest
            return torch.where(values > 1, 2.2, -0.42)
        case "outliers":
            return values**5
    return values * {"usual": 1, "tiny": 1e-4, "huge": 300, "zero": 0}[kind]


def product_of(kind, m, n, k, inputs, weights, seed):
    random = torch.Generator().manual_seed(seed)
    if kind == "attention":
        return Batched(
            operand((2, 3, m, k), inputs, random), operand((2, 3, k, n), weights, random)
        )
    bias = operand(2 * n, weights, random)
    if kind == "gemm":
        return Dense(operand((2, m, k), inputs, random), operand((n, k), weights, random), bias[:n])
    image, kernel = (2, 2 * (k // 9 + 1), m // 8 + 1, 8), (2 * n, k // 9 + 1, 3, 3)
    operands = operand(image, inputs, random), operand(kernel, weights, random), bias
    return Convolution(*operands, stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=2)


@given(
    kind=st.sampled_from(["gemm", "conv", "attention"]),
    shape=st.tuples(*[st.sampled_from([1, 2, 9, 64, 300])] * 3),
    operands=st.tuples(
        *[st.sampled_from(["usual", "positive", "background", "outliers", "tiny", "huge", "zero"])]
        * 2
    ),
    formats=st.fixed_dictionaries(
        {"weights": _NAMES, "activations": _NAMES, "accumulator": _NAMES}
    ),
    space=st.sampled_from(["unlimited", "8 KiB"]),
    seed=st.integers(0, 99),
)
@settings(max_examples=200)
def test_no_alarm_without_a_fault_in_any_format(kind, shape, operands, formats, space, seed):
    target = target_of(small_npu(formats=formats) | {"buffer": {"activations": space}})
    product = product_of(kind, *shape, *operands, seed)
    output, clean, tally = run_layer(["abft"], product, target, kind=kind)
    assert not tally["detected"].any()
    assert torch.allclose(output, clean, 0, 0, equal_nan=True)


@pytest.mark.parametrize("accumulator", ["fp32", "fp16", "bf16"])
def test_the_tolerance_follows_the_real_rounding_error(accumulator):
    formats = target_of(small_npu(formats=FP32 | {"accumulator": accumulator})).formats
    computed = Precision(formats).compute(gemm(8, 8, 8), dense(50, 8, 8, 8))
    checks = Encoded(computed, np.arange(50), Blocks(1, 1), accumulator).across
    assert 0.005 < np.abs(checks.residual / checks.tolerance).max() < 0.25


@pytest.mark.parametrize("target", [TARGET, IN_BLOCKS])
@pytest.mark.parametrize("kind", ["gemm", "conv", "attention"])
@pytest.mark.parametrize("mask", [SIGN, TOP_EXPONENT, 1 << 20])
def test_one_wrong_element_is_corrected_without_a_retry(target, kind, mask):
    product = product_of(kind, 20, 12, 18, "positive", "positive", 0)
    output, clean, tally = run_layer(["abft"], product, target, flips((1, 13, 7, mask)), kind)
    assert torch.allclose(output, clean, rtol=1e-4)
    assert tally["corrected"].tolist() == [0, 1]
    assert not tally["retries"].any()


def test_an_infinity_and_a_nan_are_corrected():
    product, wrong = Dense(torch.tensor([[[1.0, 1.5]]] * 2), torch.eye(2)), []
    for protections in ([], ["abft"]):
        flipped = flips((0, 0, 0, TOP_EXPONENT), (1, 0, 1, TOP_EXPONENT))
        output, clean, _ = run_layer(protections, product, TARGET, flipped)
        wrong.append(output[output != clean].tolist())
    assert str(wrong) == "[[inf, nan], []]"


def test_integers_are_corrected_exactly():
    target = target_of(small_npu(formats=INT8))
    output, clean, tally = run_layer(["abft"], dense(1, 9, 9, 30), target, flips((0, 4, 4, 1)))
    assert torch.equal(output, clean)
    assert tally["corrected"].tolist() == [1]


@pytest.mark.parametrize("other", [(3, 9), (8, 2), (8, 9)])
def test_two_wrong_elements_cause_a_retry_or_a_failure(other):
    product, flipped = dense(2, 10, 10, 10), flips((0, 3, 2, SIGN), (0, *other, SIGN))
    output, clean, tally = run_layer(["abft"], product, TARGET, flipped)
    assert torch.equal(output, clean)
    assert (tally["retries"].tolist(), tally["failed"].tolist()) == ([1, 0], [0, 0])
    _, _, tally = run_layer([{"kind": "abft", "retries": 0}], product, TARGET, flipped)
    assert tally["failed"].tolist() == [1, 0]


def test_each_block_corrects_an_error_of_its_own():
    assert blocks_of(gemm(16, 16, 4), IN_BLOCKS) == (2, 2)
    flipped = flips(*[(0, m, n, SIGN) for m in (1, 14) for n in (2, 12)])
    output, clean, tally = run_layer(["abft"], dense(1, 16, 16, 4), IN_BLOCKS, flipped)
    assert torch.allclose(output, clean, atol=1e-4)
    assert not tally["retries"].any()


@pytest.mark.parametrize("dataflow", ["ws", "is", "os"])
@pytest.mark.parametrize("space", ["unlimited", "2 KiB"])
def test_real_retries_follow_the_odds_with_the_checksums_hit_too(dataflow, space):
    faults = {"rate": {"uniform": [0, 3e-4 if space == "unlimited" else 6e-4]}}
    npu = small_npu(faults, INT8, dataflow=dataflow) | {"buffer": {"activations": space}}
    target, shape = target_of(npu), (2, 100, 20)
    output, clean, tally = run_layer(["abft"], dense(2000, *shape), target)
    odds = plan_of("abft", gemm(*shape), target).guard.unsettled
    assert tally["retries"].mean() == pytest.approx(sum(odds[:3]), rel=0.12)
    assert (output != clean).flatten(1).any(1).float().mean() < 0.01


@pytest.mark.parametrize("dataflow", ["ws", "os"])
def test_checksums_leave_a_mapping_as_it_is(dataflow):
    target = target_of(small_npu(units=3, split="tiles", dataflow=dataflow))
    plain, random = target.plan(gemm(16, 16, 20)).placement, np.random.default_rng(0)
    units = random.permutation(np.arange(plain.folds) % 3)
    seated = plain.seated(Seating(tuple(random.permutation(16).tolist()), tuple(units.tolist())))
    wider, grid = with_checksums(seated, Blocks(1, 1)), np.ix_([0], range(16), range(16), range(20))
    for before, after in zip(seated.locate(*grid), wider.locate(*grid), strict=True):
        assert np.array_equal(before, after)
    assert len(set(wider.seating.slots)) == 17
    assert np.bincount(wider.seating.fold_units).max() == -(-wider.folds // 3)
