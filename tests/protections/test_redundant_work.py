"""TMR, DMR and ABFT in the timing run: their tasks, their odds, and what is refused."""

import subprocess
import sys
from itertools import combinations
from math import comb, sqrt

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from one_layer import gemm, plan_of, small_npu, target_of, trace, worst_plan_of

import npusim
from npusim.base.errors import InputError
from npusim.compiler.plan import Engine, Purpose
from npusim.protections.redundancy.replicas import Replicas
from npusim.registry import build

SCHEMES = ["tmr", "dmr", "abft"]
PEAK = {"base": "tpu-v1", "ideal": True}


def run(model, protections, npu=PEAK, requests=4, **study):
    streams = [{"model": model, "protections": protections}]
    return npusim.run({"npu": npu, "streams": streams, "requests": requests, **study})


def pes_of(placement):
    """For each output element, the physical PEs that write its partial sums."""
    grid = np.ix_(*map(np.arange, (placement.groups, placement.m, placement.n, placement.writes)))
    numbers = placement.pes.take(np.arange(32**3).reshape(32, 32, 32))
    where = np.broadcast_arrays(*placement.locate(*grid), *grid)[:3]
    return numbers[tuple(where)].reshape(-1, placement.writes)


def test_temporal_replicas_and_their_vote_by_hand():
    target = target_of({**PEAK, "clock": "1 GHz"})
    plan = plan_of("tmr", gemm(1024, 256, 256), target)
    one_run_ps = (1024 + 3 * 256 - 2) * 1000
    assert [step[:3] for step in plan.steps] == [
        (Engine.MATRIX, Purpose.LAYER, one_run_ps),
        (Engine.MATRIX, Purpose.REPLICA, one_run_ps),
        (Engine.MATRIX, Purpose.REPLICA, one_run_ps),
        (Engine.VECTOR, Purpose.VOTE, 3 * 1024 * 256 // 1024 * 1000),
    ]
    assert plan.scratch_bytes * plan.least_tiles == 3 * 1024 * 256 * 4


def test_spatial_replicas_are_one_task_and_free_on_idle_columns():
    target, layer = target_of(PEAK), gemm(4096, 64, 256)
    replicas, _ = plan_of({"kind": "tmr", "placement": "spatial"}, layer, target).steps
    assert replicas.macs == 3 * layer.macs
    assert replicas.duration_ps <= target.plan(layer).steps[0].duration_ps


@pytest.mark.parametrize(("n", "more_folds"), [(255, 0), (256, 1)])
def test_a_checksum_column_takes_room_on_the_array(n, more_folds):
    target = target_of({**PEAK, "clock": "1 GHz"})
    _, checksums, _ = plan_of("abft", gemm(1024, n, 256), target).steps
    assert checksums.duration_ps == (1 + more_folds * 1025) * 1000
    assert checksums.macs == (1024 + n + 1) * 256


@pytest.mark.parametrize("placement", ["temporal", "spatial"])
@pytest.mark.parametrize(
    ("shape", "least", "most"), [((4096, 2048, 2048), 2.85, 3.25), ((4, 4096, 4096), 1, 1.15)]
)
def test_tmr_triples_compute_and_hides_behind_fetches(tmp_path, placement, shape, least, most):
    model = trace(tmp_path, *[shape] * 6)
    plain = run(model, []).summary
    guarded = run(model, [{"kind": "tmr", "placement": placement}]).summary
    assert least <= guarded["makespan_s"] / plain["makespan_s"] <= most
    assert guarded["fetch_bytes"] == plain["fetch_bytes"]
    assert guarded["spill_bytes"] == plain["spill_bytes"]


@given(
    shape=st.tuples(*[st.integers(1, 12)] * 3, st.integers(1, 3)),
    array=st.fixed_dictionaries(
        {
            "units": st.integers(1, 4),
            "rows": st.integers(1, 5),
            "cols": st.integers(1, 9),
            "dataflow": st.sampled_from(["ws", "is", "os"]),
            "split": st.sampled_from(["m", "tiles"]),
        }
    ),
    arrangement=st.sampled_from(["temporal", "spatial"]),
    count=st.sampled_from([2, 3]),
)
@settings(max_examples=150)
def test_no_two_voters_share_a_pe(shape, array, arrangement, count):
    placement = target_of(small_npu(**array)).plan(gemm(*shape)).placement
    try:
        replicas = Replicas(placement, arrangement, count)
    except InputError:
        assume(False)
    for runs in [range(3), range(3, 6)][: count - 1]:
        for first, second in combinations([pes_of(replicas[run]) for run in runs], 2):
            assert not (first[:, :, None] == second[:, None, :]).any()


def unsettled_by_hand(kind, m, n, k, rate):
    """The odds of an alarm after each attempt, where all PEs have one rate."""
    p = 1 - (1 - rate) ** k
    if kind == "abft":
        size = (m + 1) * (n + 1)
        many = 1 - (1 - p) ** size - size * p * (1 - p) ** (size - 1)
        return [many**attempts for attempts in range(1, 5)]
    if kind == "dmr":
        each = [sum(comb(r, c) * (1 - p) ** c * p ** (r - c) for c in (0, 1)) for r in range(2, 6)]
    else:
        each = [(3 * p**2 - 2 * p**3) ** attempts for attempts in range(1, 5)]
    return [1 - (1 - odds) ** (m * n) for odds in each]


@pytest.mark.parametrize("dataflow", ["ws", "is", "os"])
@pytest.mark.parametrize(
    ("kind", "rate"), [("tmr", 5e-4), ("tmr", 4e-3), ("dmr", 2e-5), ("dmr", 1e-3), ("abft", 1e-4)]
)
def test_retries_and_failures_follow_the_closed_form(tmp_path, dataflow, kind, rate):
    shape, requests = (16, 24, 32), 1500
    npu = small_npu({"rate": rate}, dataflow=dataflow)
    odds = unsettled_by_hand(kind, *shape, rate)
    assert worst_plan_of(kind, gemm(*shape), target_of(npu)).guard.unsettled == pytest.approx(
        odds, rel=1e-6, abs=1e-11
    )
    (stream,) = run(trace(tmp_path, shape), [kind], npu, requests).summary["streams"]
    assert stream["retries_upper_bound"] == pytest.approx(requests * sum(odds[:3]))
    odds = plan_of(kind, gemm(*shape), target_of(npu)).guard.unsettled
    for count, expected in ((stream["retries"], sum(odds[:3])), (stream["failed"], odds[3])):
        assert abs(count - requests * expected) < 5 * sqrt(requests * expected) + 1


@pytest.mark.parametrize("dataflow", ["ws", "os"])
@pytest.mark.parametrize("placement", ["temporal", "spatial", "same"])
def test_the_odds_on_an_uneven_die_equal_a_sum_over_every_write(tmp_path, dataflow, placement):
    rates = np.random.default_rng(0).random((32, 32, 32)) ** 4 * 1e-2
    np.save(tmp_path / "die.npy", rates[:2, :4, :7])
    array = {"units": 2, "rows": 4, "cols": 7, "dataflow": dataflow}
    target, layer = target_of(small_npu({"rate": tmp_path / "die.npy"}, **array)), gemm(9, 17, 11)
    replicas = Replicas(target.plan(layer).placement, placement, 3)
    hit = [1 - (1 - rates.ravel()[pes_of(replicas[run])]).prod(axis=1) for run in range(6)]
    torn = [a * b + a * c + b * c - 2 * a * b * c for a, b, c in (hit[:3], hit[3:])]
    tmr = {"kind": "tmr", "placement": placement, "retries": 1}
    first, again = (1 - (1 - each).prod() for each in torn)
    assert worst_plan_of(tmr, layer, target).guard.unsettled == pytest.approx(
        [first, 1 - (1 - torn[0] * torn[1]).prod()]
    )
    whole = worst_plan_of({**tmr, "retry": "whole"}, layer, target)
    assert whole.guard.unsettled == pytest.approx([first, first * again])


def test_a_tile_may_pass_where_its_layer_is_all_but_sure_to_retry(tmp_path):
    npu = small_npu({"rate": 25 / 256**3}) | {"buffer": {"tile": "2 KiB"}}
    tasks = run(trace(tmp_path, (256, 256, 256)), ["dmr"], npu, 10).tasks
    votes = tasks[tasks.purpose == "vote"]
    assert len(votes) == 10 * 128
    assert votes.alarm.mean() == pytest.approx(1 - np.exp(-50 / 128), abs=0.05)


@pytest.mark.parametrize(
    ("placement", "outcome"), [("same", "undetected"), ("temporal", "corrected")]
)
def test_a_permanent_fault_in_time(tmp_path, placement, outcome):
    npu = small_npu({"kind": "dead", "rate": {"count": 1}})
    tmr = {"kind": "tmr", "placement": placement}
    (stream,) = run(trace(tmp_path, (8, 8, 8)), [tmr], npu, 20).summary["streams"]
    assert stream["estimated_outcomes"][outcome] == 20


@pytest.mark.parametrize("kind", SCHEMES)
@pytest.mark.parametrize("scheduler", ["fair", "layerweaver"])
def test_a_rate_of_one_fails_every_request(tmp_path, kind, scheduler):
    model, npu = trace(tmp_path, (8, 8, 8), (8, 8, 8)), small_npu({"rate": 1})
    summary = run(model, [{"kind": kind, "retries": 2}], npu, 5, scheduler=scheduler).summary
    (stream,) = summary["streams"]
    assert (stream["completed"], stream["failed"], stream["retries"]) == (0, 5, 10)
    assert summary["stp"] == 0


@pytest.mark.parametrize("kind", SCHEMES)
def test_a_retry_follows_its_alarm_and_fetches_nothing(tmp_path, kind):
    npu = small_npu({"rate": {"tmr": 2e-4, "dmr": 2e-5, "abft": 4e-5}[kind]})
    tasks = run(trace(tmp_path, (32, 32, 32), (32, 32, 32)), [kind], npu, 60).tasks
    opens_retry = (tasks.attempt > tasks.attempt.shift(fill_value=0)).to_numpy()
    assert opens_retry.sum() > 5
    assert tasks.alarm.shift()[opens_retry].all()
    assert (tasks.start_s >= tasks.end_s.shift())[opens_retry].all()
    assert set(tasks.purpose[tasks.attempt > 0]) == {"retry"}
    assert not tasks.fetch_bytes[tasks.attempt > 0].any()


def test_layers_and_streams_have_their_own_protections():
    mixed = [{"kind": "tmr", "layers": "c*"}, {"kind": "abft", "layers": "op"}, "faws"]
    streams = [{"model": "digits-cnn", "protections": each} for each in (mixed, [])]
    npu = small_npu({"rate": {"uniform": [0, 1e-9]}})
    tasks = npusim.run({"npu": npu, "streams": streams, "requests": 1}).tasks
    guarded = tasks[tasks.purpose.isin(["vote", "check"])]
    assert set(zip(guarded.stream, guarded.layer, guarded.purpose, strict=True)) == {
        ("digits-cnn", "c0", "vote"),
        ("digits-cnn", "c1", "vote"),
        ("digits-cnn", "op", "check"),
    }


def test_a_language_model_may_have_one_scheme_for_each_phase():
    protections = [{"kind": "tmr", "phase": "prompt"}, {"kind": "abft", "phase": "decode"}]
    stream = {"model": "qwen2-1.5b", "seq": 8, "new_tokens": 2, "protections": protections}
    tasks = npusim.run({"npu": "tpu-v4", "streams": [stream], "requests": 1}).tasks
    purposes = tasks.groupby("pass").purpose.agg(lambda each: sorted(set(each) - {"spill"}))
    assert purposes.tolist() == [["layer", "replica", "vote"], ["check", "layer"]]


@pytest.mark.parametrize(
    ("protections", "npu", "cause"),
    [
        (["tmr"], small_npu(cols=2), "three columns"),
        ([{"kind": "tmr", "placement": "spatial"}], small_npu(cols=2), "side by side"),
        (["tmr"], {"base": "tpu-v1", "buffer": {"activations": "8 KB"}}, "'c0' needs 12.3 kB"),
        (["abft"], {"base": "tpu-v1", "buffer": {"activations": "2 KB"}}, "'c0' needs 4.1 kB"),
        (["tmr", {"kind": "abft", "layers": "op"}], small_npu(), "both repeat layer 'op'"),
        ([{"kind": "dmr", "phase": "decode"}], small_npu(), "only a language model"),
        ([{"kind": "tmr", "layers": []}], small_npu(), "none of the layers"),
        ([{"kind": "tmr", "retries": 101}], small_npu(), "limit"),
        (
            [{"kind": "faws", "search": "random"}, {"kind": "tmr", "placement": "spatial"}],
            small_npu(),
            "undo its FAWS mapping",
        ),
    ],
)
def test_refusals_give_their_reason(protections, npu, cause):
    with pytest.raises(InputError, match=cause):
        run("digits-cnn", protections, npu)


@pytest.mark.parametrize("kind", [*SCHEMES, "ranger", "faws"])
def test_a_profiled_trace_is_never_left_unguarded_in_silence(tmp_path, kind):
    (tmp_path / "profiled.csv").write_text("name,compute_us,weight_bytes\na,10,100\n")
    with pytest.raises(InputError, match="profiled and has no shapes"):
        run(str(tmp_path / "profiled.csv"), [kind])


def test_a_profiled_trace_is_never_immune_in_silence(tmp_path):
    (tmp_path / "profiled.csv").write_text("name,compute_us,weight_bytes\na,10,100\n")
    with pytest.raises(InputError, match="'a', which is given by its time"):
        run(str(tmp_path / "profiled.csv"), [], small_npu({"rate": 0.1}))


@pytest.mark.parametrize("given", [{"kind": "tmr", "rtol": 0.01, "retry": "whole"}, "dmr", "abft"])
def test_settings_survive_a_round_trip(given):
    protection = build("protections", given)
    assert build("protections", protection.model_dump()) == protection


def test_timing_imports_no_torch():
    streams = [{"model": "digits-cnn", "protections": [kind]} for kind in SCHEMES]
    study = {"npu": small_npu({"rate": 1e-6}), "streams": streams, "requests": 1}
    script = f"import sys, npusim; npusim.run({study}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
