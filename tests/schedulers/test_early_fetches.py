"""Passes that were only fetched early don't hold up a request that comes later."""

import pytest
import toy

import npusim
from npusim import registry

SCHEDULERS = registry.kinds("schedulers")
# A pass of 40 µs that fetches 10 bytes, so that the buffer holds those of a thousand passes.
LIGHT_FETCHES = [(10, 0.01), (10, 0), (10, 0), (10, 0)]
PASS_S = 40e-6
BACKLOG = {"kind": "offline", "count": 50}


def run(scheduler, *streams, **keys):
    return npusim.run(toy.study(*streams, scheduler=scheduler, duration="2 ms", **keys))


@pytest.mark.parametrize("stepping", [False, True])
@pytest.mark.parametrize(
    ("scheduler", "hog"),
    [*((each, None) for each in SCHEDULERS), ("layerweaver", BACKLOG), ("ai-mt", BACKLOG)],
)
def test_an_arrival_waits_for_one_pass_at_most(scheduler, hog, stepping):
    arrivals = {"kind": "constant", "rate": "2000/s", "start": "105 us"}
    streams = (
        toy.profiled("a", *LIGHT_FETCHES, arrivals=hog),
        toy.profiled("b", (5, 0), arrivals=arrivals),
    )
    own = run(scheduler, *streams, stepping=stepping).requests.query("stream == 'b'")
    assert len(own) == 4
    assert (own["end_s"] - own["arrival_s"]).max() <= PASS_S + 5.1e-6


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_closed_loop_that_fetches_nothing_early_gets_its_turns(scheduler):
    streams = [toy.profiled(name, *LIGHT_FETCHES, early_fetch=name == "a") for name in "ab"]
    for each in run(scheduler, *streams).summary["streams"]:
        assert each["completed"] == pytest.approx(2e-3 / PASS_S / 2, abs=2)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_self_test_waits_for_one_pass_at_most(scheduler):
    study = toy.study(toy.profiled("a", *LIGHT_FETCHES), scheduler=scheduler, duration="5 ms")
    result = npusim.run(study, {"npu.self_test": {"period": "500 us", "patterns": 1}})
    tests = result.tasks.query("stream == 'self-test' and layer == 'patterns'")
    assert len(tests) == 10
    assert (tests["start_s"] - (tests["request"] + 0.5) * 500e-6).max() <= PASS_S + 0.1e-6


def test_fifo_still_serves_a_backlog_before_a_later_arrival():
    late = toy.profiled("b", (5, 0), arrivals={"kind": "offline", "count": 1, "start": "15 us"})
    backlog = toy.profiled("a", *LIGHT_FETCHES, arrivals=BACKLOG | {"count": 10})
    (end_s,) = run("fifo", backlog, late).requests.query("stream == 'b'")["end_s"]
    assert end_s == pytest.approx(0.01e-6 + 10 * PASS_S + 5e-6)


def test_the_fetched_tasks_of_the_pass_under_way_keep_their_place():
    late = toy.profiled("b", (1, 0), arrivals={"kind": "offline", "count": 1, "start": "5 us"})
    result = run("layerweaver", toy.profiled("a", *[(10, 0.01)] * 4), late)
    assert toy.order(result).startswith("a0 a1 a2 a3 b0 a0")
