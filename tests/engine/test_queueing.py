"""Queues, batches and deadlines, against queueing theory and cases worked by hand."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import toy

import npusim
from npusim.engine.host import Host
from npusim.networks.layer import Layer, Network
from npusim.networks.model import OnePassModel

SERVICE_S = 100e-6


class Batchable(toy.Given):
    """One task of 100 µs, and 10 µs more for each further sample."""

    def read(self, source, lengths):
        def build(batch):
            return Network((Layer("l", "profiled", given_ps=(90 + 10 * batch) * 10**6),))

        return OnePassModel("toy", build)


def one_task(name="a", **keys):
    return toy.profiled(name, (100, 0), **keys) | {"reader": Batchable()}


def poisson(load):
    return {"kind": "poisson", "rate": f"{load / SERVICE_S:g}/s"}


def run(*streams, scheduler="fifo", **keys):
    return npusim.run(toy.study(*streams, scheduler=scheduler, **{"requests": None, **keys}))


def figures(stream, **keys):
    return run(stream, **keys).summary["streams"][0]


@pytest.fixture
def at_us(arrivals_at):
    return partial(arrivals_at, "us")


def in_us(result, column):
    return (result.requests.sort_values(["stream", "request"])[column] * 1e6).round(6).tolist()


@pytest.mark.parametrize(("load", "requests"), [(0.3, 10**5), (0.6, 10**5), (0.9, 10**6)])
def test_a_poisson_stream_is_an_md1_queue(load, requests):
    stream = figures(one_task(arrivals=poisson(load)), requests=requests)
    wait_s = load * SERVICE_S / (2 * (1 - load))
    assert stream["wait_mean_s"] == pytest.approx(wait_s, rel=0.04)
    assert stream["latency_mean_s"] == pytest.approx(wait_s + SERVICE_S, rel=0.04)
    little = load / SERVICE_S * stream["latency_mean_s"]
    assert stream["queue_depth_mean"] == pytest.approx(little, rel=0.01)
    assert not stream["overloaded"]


def test_every_request_ends_when_lindleys_recursion_says():
    requests = run(one_task(arrivals=poisson(0.95)), requests=3000).requests
    ends_s, free_s = [], 0
    for arrival_s in requests["arrival_s"]:
        ends_s.append(free_s := max(free_s, arrival_s) + SERVICE_S)
    np.testing.assert_allclose(requests["end_s"], ends_s, rtol=0, atol=1e-13)


@pytest.mark.parametrize("scheduler", ["fifo", "fair", "double-buffer", "edf"])
@pytest.mark.parametrize("planning_time", ["0 s", "2 us"])
def test_seeing_arrivals_ahead_equals_waking_for_each(scheduler, planning_time):
    """A queue limit that is never reached selects the source that wakes for each arrival."""
    stream = toy.profiled("a", (30, 6), (50, 2), (9, 5), arrivals=poisson(0.2), deadline="1 ms")
    keys = {"scheduler": {"kind": scheduler, "planning_time": planning_time}, "requests": 300}
    ahead, woken = run(stream, **keys), run(stream | {"queue_limit": 10**6}, **keys)
    if planning_time == "0 s":
        pd.testing.assert_frame_equal(ahead.requests, woken.requests, check_dtype=False)
        assert ahead.summary["idle"] == woken.summary["idle"]
    mean_s = [each.summary["streams"][0]["latency_mean_s"] for each in (ahead, woken)]
    assert mean_s[0] == pytest.approx(mean_s[1], rel=0.01)


@pytest.mark.parametrize("servers", [1, 2])
def test_without_a_queue_the_share_dropped_is_erlangs(servers):
    """Two requests on the NPU share one array, which makes an M/D/1/2 queue."""
    keys = {"arrivals": poisson(0.8), "queue_limit": 0, "concurrency": servers}
    stream = figures(one_task(**keys), requests=8000)
    lost = 0.8 / 1.8 if servers == 1 else 1 - 1 / (np.exp(-0.8) + 0.8)
    assert stream["dropped"] / stream["issued"] == pytest.approx(lost, rel=0.05)
    assert stream["overloaded"]


def test_a_queue_limit_drops_the_newest(at_us):
    result = run(one_task(arrivals=at_us(0, 10, 20, 100, 110), queue_limit=1, deadline="195 us"))
    assert in_us(result, "arrival_s") == [0, 10, 100]
    assert in_us(result, "end_s") == [100, 200, 300]
    assert result.requests["late"].tolist() == [False, False, True]
    (stream,) = result.summary["streams"]
    assert (stream["dropped"], stream["deadline_misses"], stream["queue_depth_max"]) == (2, 3, 2)
    assert stream["goodput_per_s"] == pytest.approx(2 / 300e-6)


def test_a_batch_takes_whatever_arrived_while_the_last_one_ran(at_us):
    result = run(one_task(arrivals=at_us(0, 10, 20, 30, 99, 500), batching=3))
    assert in_us(result, "end_s") == [100, 220, 220, 220, 320, 600]
    assert result.requests["batch_size"].tolist() == [1, 3, 3, 3, 1, 1]
    assert result.summary["streams"][0]["batch_size_mean"] == 1.5


def test_a_batch_starts_when_it_is_full_or_has_waited(at_us):
    batching = {"size": 3, "wait": "50 us"}
    result = run(one_task(arrivals=at_us(0, 20, 300, 310, 320), batching=batching))
    assert in_us(result, "start_s") == [50, 50, 320, 320, 320]


def test_batching_lifts_stp_above_one_and_the_bound_follows():
    summary = run(one_task(arrivals="offline", batching=8), requests=800).summary
    assert summary["stp"] == pytest.approx(800 / 170)
    assert summary["stp_bound"] == pytest.approx(summary["stp"])


@pytest.mark.parametrize(
    ("clients", "batching", "cycle_us"), [(3, None, 300), (200, None, 20_000), (8, 4, 260)]
)
def test_a_closed_loop_keeps_its_clients_in_flight(clients, batching, cycle_us):
    keys = {"concurrency": clients, "batching": batching, "warm_up": "1 ps"}
    stream = figures(one_task(**keys), duration="70.05 ms")
    assert stream["in_flight"] == clients
    assert stream["latency_mean_s"] == pytest.approx(cycle_us * 1e-6, rel=0.01)


def test_a_timed_run_lasts_its_duration_though_nothing_is_left_to_do():
    summary = run(one_task(arrivals={"kind": "constant", "rate": "10/s"}), duration="1 s").summary
    assert (summary["makespan_s"], summary["streams"][0]["throughput_per_s"]) == (1, 10)


@pytest.mark.parametrize("keys", [{}, {"batching": 2}])
def test_a_run_ends_when_its_trace_is_served(at_us, keys):
    endless = one_task("b"), one_task("c", arrivals={"kind": "constant", "rate": "1000/s"}, **keys)
    result = run(one_task(arrivals=at_us(0, 0, 50_700), **keys), *endless)
    traced, _, steady = result.summary["streams"]
    assert (traced["completed"], steady["issued"]) == (3, 51)
    assert result.summary["makespan_s"] == result.requests["end_s"][2]


def test_the_natural_length_of_a_run_follows_its_warm_up():
    stream = figures(one_task(arrivals={"kind": "constant", "rate": "1000/s"}, warm_up="5 s"))
    assert (stream["completed"], stream["offered_per_s"]) == (7000, 1000)


def test_clients_that_mostly_still_wait_give_no_steady_latency():
    stream = figures(one_task(concurrency=100_000), duration="10 ms")
    assert (stream["overloaded"], stream["latency_p99_s"]) == (True, None)


def test_warm_up_is_left_out_of_latency_and_deadlines(at_us):
    keys = {"arrivals": at_us(0, 0, 0, 1000), "deadline": "150 us"}
    cold, warm = figures(one_task(**keys)), figures(one_task(**keys, warm_up="500 us"))
    assert (cold["latency_mean_s"], cold["deadline_miss_rate"]) == pytest.approx((175e-6, 0.5))
    assert (warm["latency_mean_s"], warm["deadline_miss_rate"]) == pytest.approx((100e-6, 0))
    assert (warm["completed"], warm["queue_depth_max"]) == (4, 1)


def test_requests_that_are_overdue_at_the_end_count_as_misses(at_us):
    stream = figures(one_task(arrivals=at_us(0, 0, 0, 140), deadline="120 us"), duration="150 us")
    assert (stream["completed"], stream["in_flight"], stream["deadline_misses"]) == (1, 3, 2)
    assert stream["deadline_miss_rate"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("length", [{"requests": 3000}, {"duration": "300 ms"}])
@pytest.mark.parametrize("keys", [{}, {"batching": 2}])
def test_an_overloaded_stream_quotes_no_steady_latency(length, keys):
    result = run(one_task(arrivals=poisson(2 if keys else 1.06), **keys), **length)
    summary, (stream,) = result.summary, result.summary["streams"]
    assert summary["overloaded"]
    assert "overloaded" in summary["notes"][0]
    assert [summary["antt"], stream["latency_p99_s"], stream["latency_mean_s"]] == [None] * 3
    assert stream["survivors"]["latency_max_s"] == result.requests["latency_s"].max()


def test_busy_but_stable_streams_are_not_called_overloaded():
    streams = [one_task(arrivals=poisson(0.85)), one_task(arrivals=poisson(3), batching=16)]
    runs = (run(stream, requests=1500, seed=seed) for stream in streams for seed in range(10))
    assert not any(result.summary["overloaded"] for result in runs)


def test_only_the_stream_that_falls_behind_is_overloaded():
    urgent = one_task(name="urgent", arrivals=poisson(0.3), priority=1)
    summary = run(
        urgent, one_task(arrivals=poisson(0.9)), scheduler="edf", duration="0.2 s"
    ).summary
    assert [stream["overloaded"] for stream in summary["streams"]] == [False, True]


@pytest.mark.parametrize("keys", [{}, {"batching": 2}])
def test_a_long_queue_adds_no_steps(monkeypatch, keys):
    steps, update = [], Host._update_sources
    monkeypatch.setattr(Host, "_update_sources", lambda *given: steps.append(1) or update(*given))
    stream = figures(one_task(arrivals=poisson(250), **keys), duration="50 ms")
    assert stream["in_flight"] > 100_000
    assert len(steps) < stream["completed"]


def test_the_queue_table_follows_the_queue(at_us):
    queues = run(one_task(arrivals=at_us(0, 50, 300))).tables["queues"]
    assert queues["depth_mean"][[0, 49, 50, 99, 100, 200, 300]].tolist() == [1, 1, 2, 2, 1, 0, 1]
    assert (queues["depth_max"] == queues["depth_mean"]).all()
    assert queues["completed_per_s"].sum() * 1e-6 == pytest.approx(3)


@pytest.mark.parametrize(("weight", "share"), [(1, 0.5), (3, 0.75)])
def test_weights_divide_the_time_and_count_as_fair(weight, share):
    streams = one_task(weight=weight), one_task(name="b")
    summary = run(*streams, scheduler="fair", duration="100 ms").summary
    assert summary["streams"][0]["stp"] == pytest.approx(share, abs=0.002)
    assert summary["fairness"] == pytest.approx(1, abs=1e-4)
    unweighted = run(*streams, scheduler="fifo", duration="100 ms").summary
    assert unweighted["fairness"] == pytest.approx(1 if weight == 1 else 0.8, abs=0.002)


def test_split_tasks_bound_the_blocking():
    urgent = toy.profiled("u", (5, 0), (5, 0), arrivals=poisson(0.05), deadline="40 us")
    blocking_us = []
    for longest in (None, "20 us"):
        long = toy.profiled("long", (1000, 0), longest_task=longest)
        summary = run(urgent, long, scheduler="edf", duration="1 s").summary
        blocking_us.append(summary["streams"][0]["blocking_max_s"] * 1e6)
    assert 950 < blocking_us[0] <= 1000
    assert 19 < blocking_us[1] <= 20


def test_reserved_buffer_keeps_an_urgent_stream_from_waiting_for_space():
    long = toy.profiled("long", *[(200, 5)] * 8, longest_task="20 us")
    blocking_us = []
    for reserved in ("0 B", "4 kB"):
        keys = {"arrivals": poisson(0.02), "deadline": "40 us", "reserved_buffer": reserved}
        result = run(toy.profiled("u", (5, 2), **keys), long, scheduler="edf", duration="0.5 s")
        blocking_us.append(result.summary["streams"][0]["blocking_max_s"] * 1e6)
    assert blocking_us[1] <= 20 < blocking_us[0]


def test_a_failed_batch_fails_all_of_its_requests():
    check = toy.Checked(unsettled=(0.5,))
    stream = toy.stream("a", [toy.gemm("l", 4, 4, 4)], protections=[check], batching=4)
    requests = run(stream | {"arrivals": "offline"}, requests=400).requests
    assert (requests.groupby("end_s")["outcome"].nunique() == 1).all()
    assert 0.35 < (requests["outcome"] == "failed").mean() < 0.65
