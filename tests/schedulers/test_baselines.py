"""Layers are (compute µs, weight kB), the buffer holds 10 kB, and 1 kB takes 1 µs."""

import pytest
import toy

import npusim


def run(scheduler, *streams, **keys):
    return npusim.run(toy.study(*streams, scheduler=scheduler, **keys))


def test_fair_prefetches_within_a_request_but_not_for_the_next():
    result = run("fair", toy.profiled("a", (4, 2), (4, 2)), toy.profiled("b", (1, 3)))
    assert toy.timeline(result) == [("a0", 2, 6), ("a1", 6, 10), ("b0", 13, 14)]
    assert result.summary["stp"] == pytest.approx(1)


def test_fair_gives_unequal_networks_equal_time():
    summary = run(
        "fair", toy.profiled("a", (19, 1)), toy.profiled("b", (1, 1)), duration="4 ms"
    ).summary
    assert [stream["completed"] for stream in summary["streams"]] == [100, 1000]
    assert summary["antt"] == pytest.approx(2, rel=0.01)


def test_double_buffering_fetches_only_one_layer_ahead():
    stream = toy.profiled("a", (6, 1), (1, 1), (1, 5))
    assert toy.timeline(run("double-buffer", stream))[-1] == ("a2", 12, 13)  # fetched from 7
    assert toy.timeline(run("fair", stream))[-1] == ("a2", 8, 9)


def ai_mt(backlog, free, a, b):
    scheduler = {"kind": "ai-mt", "backlog": backlog, "free": free}
    return toy.order(run(scheduler, toy.profiled("a", *a), toy.profiled("b", *b)))


def test_ai_mt_alternates_when_no_threshold_is_crossed():
    assert ai_mt(0, 0, [(3, 1)] * 2, [(1, 2)] * 2) == "a0 b0 a1 b1"


def test_ai_mt_builds_a_backlog_first():
    # The backlog goes 0, 3, 5 and then 7, which is over 6.
    assert ai_mt(0.6, 0, [(1, 2)] * 2, [(3, 1)] * 4).startswith("b0 b1 b2 a0")


def test_ai_mt_takes_the_shortest_layer_when_the_buffer_is_nearly_full():
    assert ai_mt(0, 0.5, [(20, 6), (9, 1)], [(1, 1)] * 3) == "a0 b0 b1 b2 a1"


def test_planning_time_delays_each_layers_fetch():
    scheduler = {"kind": "layerweaver", "planning_time": "5 us"}
    result = run(scheduler, toy.profiled("a", (1, 1), (1, 2)))
    assert toy.timeline(result) == [("a0", 6, 7), ("a1", 12, 13)]
    assert result.summary["idle"]["matrix"]["scheduler"] == pytest.approx(8 / 13)
    assert result.summary["streams"][0]["standalone_s"] == pytest.approx(4e-6)


def test_the_bound_is_the_hand_solved_programme():
    # Array: 4x + y = 1. DRAM: x + 4y = 1. So x = y = 1/5 a µs, and each request is worth 5 µs.
    summary = run("layerweaver", toy.profiled("a", (4, 1)), toy.profiled("b", (1, 4))).summary
    assert summary["stp_bound"] == pytest.approx(2)


def test_the_bound_counts_inherent_memory_idle():
    # a holds DRAM for 2 + (20 - 8). Then 20x + y = 1 and 14x + 4y = 1: x = 1/22, y = 1/11.
    summary = run("layerweaver", toy.profiled("a", (20, 2)), toy.profiled("b", (1, 4))).summary
    assert summary["stp_bound"] == pytest.approx(22 / 22 + 5 / 11)
