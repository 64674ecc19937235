"""The search for the highest load, and MLPerf's scenarios."""

import json
from math import exp, factorial

import pandas as pd
import pytest
import toy
from scipy.optimize import brentq
from small_systems import CHIP, language

import npusim
from npusim.base.errors import InputError
from npusim.cli.main import main


def one_task(name="a", **keys):
    return toy.profiled(name, (100, 0), **keys)


def search(*streams, requests=2000, **options):
    return npusim.capacity(toy.study(*streams, scheduler="fifo", requests=requests), **options)


def highest(found):
    return next(iter(found.summary["schedulers"].values()))


def md1_share_within(load, wait):
    """Erlang's distribution of the wait, in service times."""
    terms = (load * (k - wait) for k in range(int(wait) + 1))
    return (1 - load) * sum(x**k / factorial(k) * exp(-x) for k, x in enumerate(terms))


@pytest.mark.parametrize("percentile", [90, 99])
def test_the_highest_poisson_load_is_that_of_an_md1_queue(percentile):
    exact = brentq(lambda load: md1_share_within(load, 4) - percentile / 100, 0.1, 0.99)
    found = search(one_task(), requests=30_000, percentile=percentile)
    assert highest(found)["load"] == pytest.approx(exact, rel=0.04)
    assert highest(found)["rate_per_s"] == pytest.approx(highest(found)["load"] / 100e-6)
    assert len(found.summary["notes"]) == 2


def test_streams_keep_their_proportions():
    rates = [{"kind": "constant", "rate": rate} for rate in ("30/s", "10/s")]
    streams = [one_task(name, arrivals=each) for name, each in zip("ab", rates, strict=True)]
    found = highest(search(*streams, requests=300, slowdown=3))
    assert found["load"] == pytest.approx(1, abs=0.015)
    assert [each["rate_per_s"] for each in found["streams"]] == pytest.approx(
        [7500, 2500], rel=0.015
    )


def test_a_trace_is_sped_up(tmp_path):
    (file := tmp_path / "t.csv").write_text("time_ms\n0\n10\n30\n")
    found = search(one_task(arrivals={"file": file}, deadline="100 us"), requests=None)
    assert highest(found)["rate_per_s"] == pytest.approx(100 * 2 / 0.03, rel=0.011)
    with pytest.raises(InputError, match="no load is too much"):
        search(one_task(arrivals={"file": file}, deadline="1 s"), requests=None)


def test_a_closed_loop_stays_in_the_background():
    urgent = one_task(arrivals={"rate": "1/s"}, deadline="600 us")
    alone, beside = (highest(search(urgent, *rest)) for rest in ([], [one_task("b")]))
    assert 0 < beside["load"] < alone["load"]
    assert beside["streams"][1]["rate_per_s"] is None


def test_trials_too_short_to_miss_a_deadline_are_made_longer():
    keys = {"arrivals": {"kind": "constant", "rate": "1/s"}, "deadline": "1 s"}
    found = search(one_task(**keys), requests=5)
    assert 1 <= highest(found)["load"] < 1.03
    assert "rough" in found.summary["notes"][0]


@pytest.mark.parametrize("seed", range(4))
def test_a_lax_deadline_passes_no_more_than_the_npu_can_sustain(seed):
    """Each request takes 100 µs, so no load above 1 can last."""
    study = toy.study(one_task(deadline="10 s"), scheduler="fifo", requests=200, seed=seed)
    assert 0.85 < highest(npusim.capacity(study))["load"] < 1.03


def test_a_deadline_that_no_load_meets_is_said_so():
    found = search(one_task(deadline="99 us"), requests=100)
    assert highest(found)["load"] == 0
    assert "a can't meet the target" in " ".join(found.summary["notes"])
    assert "fifo" in repr(found)
    assert found.plot().axes


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"arrivals": "offline"}, {}, "no rate to raise"),
        ({}, {"percentile": 0.99}, "percentile"),
        ({}, {"schedulers": ["efd"]}, "did you mean 'edf'"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(keys, options, message):
    with pytest.raises(InputError, match=message):
        search(one_task(**keys), **options)


def command(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code or 0, capsys.readouterr()


def test_the_command_writes_curves_and_keeps_older_ones(tmp_path, capsys):
    words = "capacity", "serve", "--set", "requests=150", "--out", tmp_path, "--json"
    status, printed = command(capsys, *words, "--scheduler", "fifo", "--scheduler", "edf")
    assert status == 0
    summary, points = json.loads(printed.out), pd.read_csv(tmp_path / "capacity.csv")
    for name, own in points.groupby("scheduler"):
        load = summary["schedulers"][name]["load"]
        assert own[own["load"].sub(load).abs() < 1e-12]["passes"].tolist() == [True, True]
        assert not own[own["load"].between(load * 1.0001, load * 1.01)]["passes"].any()
    assert "<svg" in (tmp_path / "capacity.html").read_text()
    status, printed = command(capsys, *words)
    assert (status, "--force" in printed.err) == (2, True)


def test_mlperf_scenarios_of_a_network_worked_by_hand():
    """Alone it fetches for 8 µs and then computes for 20; in a queue the fetch is hidden."""
    study = toy.study(toy.profiled("a", (20, 8)), buffer_kb=20, requests=1000)
    (stream,) = npusim.mlperf(study).summary["streams"]
    assert stream["single_stream_p90_s"] == pytest.approx(28e-6)
    assert stream["offline_samples_per_s"] == pytest.approx(1000 / (8e-6 + 1000 * 20e-6))
    assert stream["server_deadline_s"] == pytest.approx(5 * 28e-6)
    assert 0.5 < stream["server_queries_per_s"] / stream["offline_samples_per_s"] < 0.85


def test_multi_stream_sends_eight_samples_and_batching_serves_more(capsys):
    whole = "npu.buffer.fine_tiles"  # which this preset cuts only in a study of one stream
    settings = "--set", "requests=200", "--set", f"{whole}=false"
    status, printed = command(capsys, "mlperf", "serve", *settings, "--json")
    bert = json.loads(printed.out)["streams"][1]
    stream = {"model": "bert-base", "seq": 16, "batch": 8}
    eight = npusim.run({"streams": [stream], "requests": 1}, {whole: False})
    assert (status, bert["multi_stream_p99_s"]) == (0, eight.summary["makespan_s"])
    assert bert["offline_samples_per_s"] > 4 / bert["single_stream_p90_s"]


def test_a_query_is_one_sample_or_eight_whatever_the_streams_batch():
    def scenarios(**keys):
        study = {"npu": "tpu-v1", "streams": [{"model": "ncf", **keys}], "requests": 200}
        return npusim.mlperf(study).summary["streams"][0]

    one, four = scenarios(), scenarios(batch=4)
    for key in ("single_stream_p90_s", "multi_stream_p99_s", "server_deadline_s"):
        assert four[key] == one[key]
    assert four == scenarios(batching=4)


CHAT = {"model": "qwen2-1.5b", "first_token_deadline": "2 s", "token_deadline": "100 ms"}


def test_offline_serves_what_a_server_sustains_and_the_token_bounds_are_shown():
    """Arrivals spread over time mix prompts with decoding, which requests in step don't."""
    study = {"npu": "tpu-v4", "streams": [{**CHAT, "batching": 16, "new_tokens": 8, "seq": 64}]}
    scenarios = npusim.mlperf(study, {"requests": 320})
    (stream,) = scenarios.summary["streams"]
    in_step = npusim.run(study, {"requests": 320, "streams.0.arrivals": "offline"})
    assert stream["offline_samples_per_s"] > 1.1 * in_step.summary["streams"][0]["throughput_per_s"]
    assert stream["offline_samples_per_s"] >= stream["server_queries_per_s"] > 0
    assert "2 s" in repr(scenarios) and "100 ms" in repr(scenarios) and "–" not in repr(scenarios)


def test_the_scenarios_keep_a_traces_lengths(tmp_path):
    (file := tmp_path / "t.csv").write_text("time_s,seq,new_tokens\n0,700,2\n1,700,2\n")
    # A shared buffer would be divided for the stream's own `seq`, which a trace doesn't set.
    npu = {"base": "tpu-v4", "buffer": {"weights": "100 MB", "activations": "60 MB"}}
    traced, told = (
        npusim.mlperf({"npu": npu, "streams": [CHAT | keys], "requests": 3}).summary["streams"]
        for keys in ({"arrivals": {"file": file}}, {"seq": 700, "new_tokens": 2})
    )
    assert traced[0].keys() == told[0].keys()
    for key in (key for key, value in told[0].items() if isinstance(value, float)):
        assert traced[0][key] == pytest.approx(told[0][key])


def test_an_overloaded_report_says_so(tmp_path):
    flooded = one_task(arrivals={"rate": "20000/s"})
    npusim.run(toy.study(flooded, requests=300)).save_report(tmp_path / "report.html")
    assert "Overloaded: a." in (tmp_path / "report.html").read_text()


def test_a_multi_stream_query_under_speculation_is_eight_requests(tmp_path):
    guess = {"draft": language(tmp_path)["model"], "acceptance": 0.5}
    stream = language(tmp_path, new_tokens=12, speculation=guess)
    study = {"npu": CHIP, "system": {"npus": 2}, "streams": [stream], "requests": 8}
    (found,) = npusim.mlperf(study).summary["streams"]
    eight = npusim.run(study, {"streams.0.arrivals": "offline", "streams.0.batching": 8})
    assert found["multi_stream_p99_s"] == eight.requests["end_s"].max()
