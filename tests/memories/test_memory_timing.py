"""ECC, refetches, exposure, scrubs and self-tests in the timing run, against hand calculations."""

from math import comb

import pandas as pd
import pytest
import toy

import npusim
from npusim.results import exposure

WEAVE = {
    "npu": {"base": "memory-centric", "buffer": {"fit": 1000}},
    "streams": [{"model": "resnet50"}, {"model": "bert-base", "seq": 16}],
    "duration": "20 ms",
}


def bit_microseconds(result, tensor, memory):
    rows = result.tables["exposure"].query("tensor == @tensor and memory == @memory")
    return (rows.groupby("layer", observed=True)["bit_seconds"].sum() * 1e6).round(3).to_dict()


def test_weights_are_exposed_from_landing_to_their_last_use():
    """a0's 2 kB land over 0–2 µs and serve until 12 µs. a1's 4 kB land over 2–6 µs, until 15 µs."""
    given = toy.study(toy.profiled("a", (10, 2), (3, 4), early_fetch=False))
    result = npusim.run(given, {"npu.buffer.fit": 100, "npu.dram.fit": 1})
    assert toy.timeline(result) == [("a0", 2, 12), ("a1", 12, 15)]
    assert bit_microseconds(result, "weights", "buffer") == {"a0": 16_000 * 11, "a1": 32_000 * 11}
    assert bit_microseconds(result, "weights", "dram") == {"a0": 16_000 * 15, "a1": 32_000 * 15}
    parts = result.summary["safety"]["parts"]
    assert parts["buffer"]["fit"] == pytest.approx(100 * 0.08)
    assert parts["buffer"]["residual_fit"] == pytest.approx(100 * 0.048 * 11 / 15)


def test_a_fetch_that_waits_for_room_lands_later():
    """With 5 kB of room, a1's first 3 kB land over 2–5 µs, and the last over 12–13 µs."""
    given = toy.study(toy.profiled("a", (10, 2), (3, 4)), buffer_kb=5)
    found = bit_microseconds(npusim.run(given, {"npu.buffer.fit": 100}), "weights", "buffer")
    assert found["a1"] == 24_000 * (16 - 3.5) + 8_000 * (16 - 12.5)


def test_activations_are_exposed_until_their_last_reader_ends():
    given = toy.study(toy.stream("a", [toy.gemm("g0", 10, 2, 2), toy.gemm("g1", 10, 4, 2, 0)]))
    result = npusim.run(given, {"npu.buffer.fit": 100})
    (_, start, middle), (_, _, end) = toy.timeline(result)
    first, second = middle - start, end - middle
    assert bit_microseconds(result, "activations", "buffer") == pytest.approx(
        {"g0": 320 * first, "g1": 320 * (first / 2 + second) + 640 * second / 2}
    )


def test_exposure_rises_with_the_buffer_that_is_fetched_into():
    def bits(size, scheduler):
        summary = npusim.run(WEAVE, {"npu.buffer.weights": size, "scheduler": scheduler}).summary
        return summary["exposed_bits"]["buffer"]["weights"]

    small, middle, large = (bits(f"{size} MB", "layerweaver") for size in (3, 12, 48))
    assert small < 3 * 8e6 < middle < 12 * 8e6 < large < 48 * 8e6
    assert bits("48 MB", "double-buffer") < large / 2


def test_exposure_covers_every_task_however_few_are_recorded(monkeypatch):
    whole = npusim.run(WEAVE)
    monkeypatch.setattr(exposure, "RECORDS_AT_ONCE", 100)
    cut = npusim.run(
        WEAVE, {"recorded_tasks": 50, "scheduler.window": 4096, "streams.0.arrivals": None}
    )
    assert cut.summary["exposed_bits"]["buffer"] == pytest.approx(
        whole.summary["exposed_bits"]["buffer"]
    )
    pd.testing.assert_frame_equal(cut.tasks, whole.tasks[:50], check_categorical=False)


def test_a_kv_cache_is_exposed_for_as_long_as_it_is_held():
    stream = {"model": "qwen2-1.5b", "seq": 2000, "new_tokens": 5}
    result = npusim.run(
        {"npu": {"base": "tpu-v4", "dram": {"fit": 1}}, "streams": [stream], "requests": 1}
    )
    request, bits = result.requests.iloc[0], 2002 * 28 * 2 * 2 * 128 * 16
    held_s = request["latency_s"] - request["time_to_first_token_s"] / 2
    rows = result.tables["exposure"].query("tensor == 'kv' and memory == 'dram'")
    assert rows["bit_seconds"].sum() == pytest.approx(bits * held_s, rel=0.01)


def test_check_bits_cost_bandwidth_capacity_energy_and_area():
    def run(**settings):
        return npusim.run(
            toy.study(toy.profiled("a", (1, 8))), {f"npu.{k}.ecc": v for k, v in settings.items()}
        )

    bare, coded = run(), run(dram="secded", buffer="secded")
    assert toy.timeline(coded) == [("a0", 9, 10)]
    assert coded.summary["streams"][0]["standalone_s"] == bare.summary["makespan_s"]
    assert coded.tables["buffers"]["weight_buffer_bytes"][0] == 8888
    for key in ("dram_j", "sram_j"):
        assert coded.summary["energy"][key] == pytest.approx(bare.summary["energy"][key] * 72 / 64)
    beside = run(buffer={"kind": "secded", "sideband": True})
    assert beside.summary["makespan_s"] == bare.summary["makespan_s"]
    assert (
        bare.summary["area_mm2"]
        < run(buffer="secded").summary["area_mm2"]
        < beside.summary["area_mm2"]
    )


def faulty(site, tensor, ecc, rate, requests=4000, **keys):
    given = toy.study(toy.stream("a", [toy.gemm("g", 8, 20, 20)]), requests=requests, **keys)
    faults = {"site": site, "tensors": tensor, "rate": rate}
    return npusim.run(given, {"npu.faults": faults, f"npu.{site}.ecc": ecc})


def test_a_bad_word_is_fetched_again_as_scheduled_work():
    """The layer has 100 words of weights."""
    odd = (1 - (1 - 2e-4) ** 65) / 2
    result = faulty("buffer", "weights", "parity", 1e-4)
    stream, purposes = result.summary["streams"][0], result.tables["purposes"].set_index("purpose")
    assert stream["refetches"] / 4000 == pytest.approx(100 * odd / (1 - odd), rel=0.05)
    assert stream["estimated_outcomes"]["retried"] / 4000 == pytest.approx(
        1 - (1 - odd) ** 100, rel=0.05
    )
    assert purposes["tasks"]["refetch"] == purposes["tasks"]["retry"] == stream["retries"]
    assert purposes["dram_s"]["refetch"] > 0 and stream["failed"] == 0
    assert "retry" not in set(faulty("dram", "weights", "parity", 1e-4, 50).tasks["purpose"])
    stepped = faulty("buffer", "weights", "parity", 1e-3, 50, stepping=True)
    assert stepped.tasks.equals(faulty("buffer", "weights", "parity", 1e-3, 50).tasks)


def test_two_wrong_bits_in_an_activation_fail_the_request():
    """Its input and its output have 40 words each."""
    stream = faulty("buffer", "activations", "secded", 1e-3).summary["streams"][0]
    one, two = (comb(72, k) * 1e-3**k * 0.999 ** (72 - k) for k in (1, 2))
    assert stream["corrections"] / 4000 == pytest.approx(80 * one)
    assert stream["failed"] / 4000 == pytest.approx(1 - (1 - two) ** 80, rel=0.1)


def test_a_realistic_rate_on_a_large_model():
    npu = {"base": "tpu-v4", "faults": {"site": "dram", "tensors": "weights", "rate": 1e-15}}
    stream = {"model": "llama2-7b", "seq": 16, "new_tokens": 3}
    figures = npusim.run({"npu": npu, "streams": [stream], "requests": 2}).summary["streams"][0]
    assert figures["expected_hits_per_request"] == pytest.approx(3 * 6.607e9 * 16 * 1e-15, rel=0.01)


def test_a_scrub_reads_all_of_dram_once_a_period():
    given = toy.study(toy.profiled("a", (50, 1)), duration="10 ms")
    dram = {"npu.dram.ecc": "secded", "npu.dram.capacity": "90 kB", "npu.dram.scrub": "1 ms"}
    result = npusim.run(given, dram)
    (scrub,) = result.summary["upkeep"]
    assert scrub["dram_busy"] == pytest.approx(0.09, rel=0.03)
    assert scrub["achieved_period_s"] == pytest.approx(1e-3, rel=0.03)
    assert (
        set(result.tasks["stream"]) == {"a", "DRAM scrub"} and len(result.summary["streams"]) == 1
    )
    with pytest.raises(npusim.InputError, match=r"npu\.dram\.scrub: .* would take 90% of the time"):
        npusim.run(given, dram | {"npu.dram.scrub": "100 us"})


@pytest.mark.parametrize("scheduler", npusim.registry.kinds("schedulers"))
def test_a_self_test_keeps_its_period_and_does_not_prolong_the_run(scheduler):
    given = {"streams": [{"model": "bert-base", "seq": 16}], "requests": 10, "scheduler": scheduler}
    bare, tested = npusim.run(given), npusim.run(given, {"npu.self_test.period": "1 ms"})
    (test,) = tested.summary["upkeep"]
    assert tested.summary["makespan_s"] == pytest.approx(bare.summary["makespan_s"], rel=0.01)
    assert abs(test["jobs"] - tested.summary["makespan_s"] / 1e-3) <= 2
    assert 0.45e-3 < test["time_to_detect_mean_s"] < 0.7e-3


@pytest.mark.parametrize(
    ("start_us", "task_us", "mean_us", "longest_us"),
    [
        # Tests are due at 50, 150, … µs. Each gap g adds g² / 2 to the integral of the waits.
        (0, 1, 50, 100),
        (0, 450, (450**2 + 5 * 100**2 + 100**2 - 50**2) / 2000, 450),
        (260, 5000, (50**2 + 2 * 100**2 + 750**2) / 2000, 750),
        (0, 5000, 500, 1000),
    ],
    ids=["on time", "a late first test", "none at the end", "none at all"],
)
def test_the_time_to_detect_covers_the_whole_run(start_us, task_us, mean_us, longest_us):
    arrivals = {"kind": "offline", "count": 1, "start": f"{start_us} us"}
    given = toy.study(toy.profiled("a", (task_us, 0), arrivals=arrivals), duration="1 ms")
    if task_us < 1000:  # the run must go on
        given["streams"].append(toy.profiled("b", (9, 0), arrivals=arrivals | {"start": "999 us"}))
    quick = {"npu.clock": "100 GHz", "npu.self_test": {"period": "100 us", "patterns": 1}}
    (test,) = npusim.run(given, quick).summary["upkeep"]
    assert test["time_to_detect_mean_s"] == pytest.approx(mean_us * 1e-6, rel=1e-3)
    assert test["time_to_detect_max_s"] == pytest.approx(longest_us * 1e-6, rel=1e-3)


def test_retire_goes_by_what_the_self_test_finds():
    def run(patterns):
        faults = {"kind": "stuck-0", "bits": "sign", "permanent": True, "rate": {"count": 40}}
        npu = {
            "base": "memory-centric",
            "faults": faults,
            "self_test": {"period": "1 ms", "patterns": patterns},
        }
        stream = {"model": "digits-cnn", "protections": {"kind": "retire", "above": 0.5}}
        return npusim.run({"npu": npu, "streams": [stream], "requests": 1}).summary

    few, many = run(1), run(32)
    assert few["upkeep"][0]["broken_pes"] == many["upkeep"][0]["found_pes"] == 40
    assert 10 <= few["upkeep"][0]["found_pes"] <= 30  # half of the sums are negative
    assert (
        many["streams"][0]["expected_hits_per_request"]
        == 0
        < few["streams"][0]["expected_hits_per_request"]
    )
