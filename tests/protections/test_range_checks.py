"""FT2, FT2 plus and Ranger: their tasks, and what they do to one layer's values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from one_layer import dense, run_layer, small_npu, target_of

import npusim
from npusim.accuracy.inject.datapath import Datapath, hooks_of
from npusim.accuracy.inject.precision import Precision
from npusim.accuracy.inject.products import Convolution, Dense
from npusim.accuracy.models.language.limits import row_ranges
from npusim.base.errors import InputError
from npusim.compiler.hooks import STORED, Flips, Requests
from npusim.compiler.plan import Engine, Purpose, Target
from npusim.hardware.presets import resolve_npu
from npusim.networks.layer import Layer
from npusim.registry import build

TARGET = Target(resolve_npu({"base": "memory-centric", "clock": "1 GHz"}))
LAYER = Layer("v", "gemm", 8, 1024, 512, output_elements=8 * 1024)
TOP_EXPONENT_BIT = 1 << 14


def added_steps(protection, decoding):
    return build("protections", protection).rewrite(TARGET.plan(LAYER), TARGET, decoding).steps[1:]


def latency_s(model, *protections):
    stream = {"model": model, "seq": 180, "new_tokens": 8, "protections": protections}
    study = {
        "npu": {"base": "tpu-v4", "dram": {"bandwidth": "9 TB/s"}},
        "streams": [stream],
        "requests": 1,
    }
    return npusim.run(study).summary["streams"][0]["latency_mean_s"]


def stored(protection, values, flipped=(), mask=TOP_EXPONENT_BIT):
    """One row of outputs, through a layer that copies its input."""
    product = Dense(torch.tensor([[values]]), torch.eye(len(values)))
    zeros = np.zeros(len(flipped), int)
    flips = Flips(zeros, zeros, zeros, np.array(flipped, int), zeros + mask, zeros + STORED)
    path = Datapath(Precision(TARGET.formats), TARGET, hooks_of([build("protections", protection)]))
    return path.run(LAYER, product, Requests.new([0]), flips).flatten().tolist()


@pytest.mark.parametrize(
    ("protection", "decoding", "cycles"),
    [("ft2", False, 16), ("ft2", True, 24), ("ranger", False, 24), ("ft2-plus", True, 16 + 16)],
)
def test_checks_are_vector_tasks(protection, decoding, cycles):
    steps = added_steps(protection, decoding)
    assert {(step.engine, step.purpose) for step in steps} == {(Engine.VECTOR, Purpose.CHECK)}
    assert sum(step.duration_ps for step in steps) == cycles * 1000


def test_a_fused_check_takes_no_time():
    plain = latency_s("qwen2-1.5b")
    assert latency_s("qwen2-1.5b", {"kind": "ft2", "fused": True}) == plain
    assert plain < latency_s("qwen2-1.5b", "ft2") < latency_s("qwen2-1.5b", "ft2-plus")


def test_ft2_is_refused_where_there_is_no_first_token():
    with pytest.raises(InputError, match="use ranger"):
        npusim.run({"npu": "tpu-v4", "streams": [{"model": "ncf", "protections": ["ft2"]}]})


@pytest.mark.parametrize(("action", "expected"), [("clip", [4, -2, 0, 3]), ("zero", [0, 0, 0, 3])])
def test_ranger_holds_values_to_its_bounds(action, expected):
    ranger = {"kind": "ranger", "ranges": [("v", -1, 2)], "scale": 2, "action": action}
    assert stored(ranger, [0.5, -0.5, 1.5, 3.0], flipped=[0, 1, 2]) == expected


def test_ft2_plus_restores_whatever_leaves_its_rows_range():
    values = [0.5, -0.25, 1.5, 1.0, 8.0, -4.0]  # become huge, −huge, NaN and infinite
    assert stored("ft2-plus", values, flipped=[0, 1, 2, 3]) == values


def test_ft2_plus_misses_a_fault_inside_the_range():
    assert stored("ft2-plus", [2.0, 8.0, -4.0], flipped=[0], mask=1 << 7) == [4, 8, -4]


@pytest.mark.parametrize("name", ["fp32", "bf16", "int8"])
def test_ft2_plus_adds_in_its_own_order_and_tolerates_only_that(name):
    target = target_of(small_npu(formats={"weights": name, "activations": name}))
    product, strict = dense(4, 50, 30, 3000), {"kind": "ft2-plus", "tolerance": 0}
    output, clean, tally = run_layer(["ft2-plus"], product, target)
    assert torch.equal(output, clean)
    assert not tally["detected"].any()
    if name == "fp32":
        output, clean, tally = run_layer([strict], product, target)
        assert tally["detected"].all()
        torch.testing.assert_close(output, clean, rtol=1e-5, atol=1e-4)


def test_ft2_plus_finds_a_convolutions_rows():
    torch.manual_seed(0)
    images, kernels = torch.rand(2, 2, 4, 4) / 20, torch.rand(6, 2, 3, 3) / 2
    product = Convolution(images, kernels, None, (1, 1), (1, 1), (1, 1))

    def output(protections, flips):
        path = Datapath(Precision(TARGET.formats), TARGET, hooks_of(protections))
        return path.run(LAYER, product, Requests.new([0, 1]), flips)

    flips = Flips(*np.array([[1, 0, 7, 4, TOP_EXPONENT_BIT, STORED]]).T)
    assert output([], flips).max() > 1e30
    assert torch.equal(output([build("protections", "ft2-plus")], flips), output([], None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@given(values=st.lists(st.floats(width=32), min_size=1, max_size=40))
def test_ranges_from_bits_are_those_from_values(dtype, values):
    row = torch.tensor([values]).to(dtype)
    found = row_ranges(row)[0].tolist()
    if row.isnan().any():
        assert np.isnan(found).any()
    else:
        assert found == [min(0, row.min().item()), max(0, row.max().item())]


@pytest.mark.parametrize("kind", ["ranger", "ft2-plus"])
def test_a_classifier_is_guarded(kind):
    faults = {"kind": "flip", "bits": [30, 30], "rate": 2e-5}
    stream = {"model": "digits-cnn", "protections": [kind], "accuracy": {"samples": 100}}
    study = {"npu": {"base": "memory-centric", "faults": faults}, "streams": [stream]}
    accuracy = npusim.run({**study, "requests": 1}).summary["streams"][0]["accuracy"]
    assert accuracy["unprotected"] + 0.3 < accuracy["protected"]
