from itertools import combinations

import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim


class Scripted(npusim.Scheduler):
    kind: str = "scripted"
    streams: tuple[int, ...]

    def plan(self, timeline):
        self.__dict__["steps"] = iter(self.streams)
        super().plan(timeline)

    def choose(self, snapshot):
        stream = next(self.__dict__["steps"])
        return next(request for request in snapshot.ready if request.stream == stream)


def layers(compute, weights):
    return st.lists(st.tuples(st.integers(*compute), st.integers(*weights)), min_size=3, max_size=3)


@given(layers((4, 9), (1, 3)), layers((1, 3), (4, 8)))
@settings(max_examples=15)
def test_comes_near_the_best_of_every_order(a, b):
    study = toy.study(toy.profiled("a", *a), toy.profiled("b", *b))

    def makespan_s(scheduler):
        return npusim.run({**study, "scheduler": scheduler}).summary["makespan_s"]

    orders = (tuple(int(at in own) for at in range(6)) for own in combinations(range(6), 3))
    best_s = min(makespan_s(Scripted(streams=order)) for order in orders)
    assert best_s <= makespan_s("lookahead") <= best_s * 1.1


def test_beats_the_greedy_step_where_the_buffer_is_small():
    settings = {"npu.buffer.weights": "16 MB", "streams.0.model": "mobilenet-v2"}
    greedy = npusim.run("weave", settings).summary
    ours = npusim.run("weave", {**settings, "scheduler": "lookahead"}).summary
    assert greedy["stp"] + 0.5 * (greedy["stp_bound"] - greedy["stp"]) < ours["stp"]


def test_weaves_networks_of_one_class():
    # Both are compute-intensive overall, but each has a long phase that waits for DRAM.
    phases = [(9, 1)] * 8 + [(1, 8)] * 8
    study = toy.study(toy.profiled("a", *phases), toy.profiled("b", *phases), duration="20 ms")
    greedy, ours = (
        npusim.run(study, {"scheduler": each}).summary for each in ("layerweaver", "lookahead")
    )
    assert ours["stp"] > 1.15 * greedy["stp"]


@pytest.mark.parametrize("other", [(5, 1), (1, 5)], ids=["one class", "two classes"])
def test_service_follows_the_weights(other):
    streams = toy.profiled("a", (4, 1), (3, 2), weight=3), toy.profiled("b", other)
    a, b = npusim.run(toy.study(*streams, duration="10 ms", scheduler="lookahead")).summary[
        "streams"
    ]
    assert a["stp"] / b["stp"] == pytest.approx(3, rel=0.03)


def test_an_urgent_request_overtakes_a_long_one():
    arrivals = {"kind": "constant", "rate": "5000/s"}
    urgent = toy.profiled("a", (5, 1), arrivals=arrivals, deadline="20 us")
    study = toy.study(urgent, toy.profiled("b", *[(5, 1)] * 30), duration="10 ms")
    greedy, ours = (
        npusim.run(study, {"scheduler": each}).summary for each in ("layerweaver", "lookahead")
    )
    assert ours["streams"][0]["deadline_miss_rate"] == 0
    assert greedy["streams"][0]["deadline_miss_rate"] > 0.5


def test_a_late_stream_has_its_share_whatever_it_had_before():
    """It has had 2 ms more than b when it is held up for 300 µs. Its share then takes 200 µs."""
    late = toy.profiled("a", *[(10, 0)] * 10, deadline="105 us")
    arrivals = {"kind": "offline", "count": 1, "start": "2 ms"}
    urgent = toy.profiled("u", (300, 0), priority=1, arrivals=arrivals)
    study = toy.study(late, urgent, toy.profiled("b", *[(10, 0)] * 10), duration="8 ms")
    assert 400e-6 <= npusim.run(study).summary["streams"][0]["latency_max_s"] <= 500e-6


def test_upgrades_are_cut_shorter_only_where_it_searches():
    def share_of_run(**keys):
        streams = [toy.profiled(name, *[(1, 1)] * 10, **keys) for name in "ab"]
        result = npusim.run(toy.study(*streams, duration="40 ms", scheduler="lookahead"))
        return result.tables["upgrades"]["share_of_run"][0]

    assert share_of_run() < share_of_run(deadline="1 ms") == 1
