"""Streams that follow one another."""

import numpy as np
import pytest
from pytest import approx
from small_systems import CHIP, chain, language
from toy import profiled, study

import npusim

CAMERA = {"kind": "constant", "rate": "10000/s"}


def streams_of(result):
    return {each["name"]: each for each in result.summary["streams"]}


def rows_of(result, name):
    return result.requests.query("stream == @name").set_index("request").sort_index()


@pytest.mark.parametrize("scheduler", ["layerweaver", "edf", "lookahead", "fifo", "fair"])
def test_at_light_load_a_chain_takes_the_sum_of_its_networks_times(scheduler, tmp_path):
    streams = [
        language(tmp_path, name="c", after="b"),
        chain(tmp_path, name="a", arrivals={"kind": "constant", "rate": "100/s"}),
        chain(tmp_path, 8, name="b", after="a"),
    ]
    found = streams_of(
        npusim.run({"npu": CHIP, "streams": streams, "scheduler": scheduler, "requests": 4})
    )
    times_s = [found[name]["standalone_s"] for name in "abc"]
    assert found["b"]["end_to_end_p99_s"] == approx(sum(times_s[:2]))
    assert found["c"]["end_to_end_mean_s"] == approx(sum(times_s), rel=0.02)
    assert found["c"]["completed"] == 4


def test_a_stream_after_several_waits_for_all_and_counts_from_their_start():
    streams = [
        profiled("a", (10, 0), arrivals=CAMERA),
        profiled("b", (5, 0), after="a"),
        profiled("c", (20, 0), after="a"),
        profiled("d", (1, 0), after=["b", "c"], deadline="35 us"),
    ]
    result = npusim.run(study(*streams, requests=5))
    ends = np.maximum(rows_of(result, "b")["end_s"], rows_of(result, "c")["end_s"])
    assert list(rows_of(result, "d")["arrival_s"]) == list(ends)
    assert list(rows_of(result, "d")["end_to_end_s"]) == approx([36e-6] * 5)
    assert streams_of(result)["d"]["deadline_misses"] == 5
    bars = result.plot_chain().axes[0].patches[1::2]
    assert [bar.get_width() for bar in bars] == approx([10e-6, 5e-6, 20e-6, 1e-6])
    assert (bars[0].get_x(), bars[-1].get_x()) == approx((0, 35e-6))


def test_a_share_of_the_requests_goes_on_whatever_the_scheduler():
    streams = [
        profiled("a", (10, 0), arrivals=CAMERA),
        profiled("b", (5, 0), after={"stream": "a", "share": 0.2}, deadline="16 us"),
    ]
    one, other = (npusim.run(study(*streams, requests=2000, scheduler=x)) for x in ("edf", "fair"))
    assert list(rows_of(one, "b").index) == list(rows_of(other, "b").index)
    assert streams_of(one)["b"]["completed"] == approx(400, abs=4 * (2000 * 0.2 * 0.8) ** 0.5)
    assert streams_of(one)["b"]["deadline_misses"] == 0


@pytest.mark.parametrize("scheduler", ["edf", "lookahead"])
def test_a_scheduler_hurries_the_start_of_a_chain_for_its_end(scheduler):
    """Only a, b, other meets both deadlines, though `a` has none and other's comes before b's."""
    streams = [
        profiled("other", *[(1, 0)] * 10, arrivals=CAMERA, deadline="45 us"),
        profiled("a", *[(1, 0)] * 10, arrivals=CAMERA),
        profiled("b", *[(1, 0)] * 10, after="a", deadline="21 us"),
    ]
    found = streams_of(npusim.run(study(*streams, requests=20, scheduler=scheduler)))
    assert found["b"]["deadline_misses"] == found["other"]["deadline_misses"] == 0


def _served_unless_late(arrivals_us, work_us, deadline_us):
    free_us, served = 0, []
    for number, arrival_us in enumerate(arrivals_us):
        if (start_us := max(free_us, arrival_us)) < arrival_us + deadline_us:
            free_us = start_us + work_us
            served.append(number)
    return served


@pytest.mark.parametrize("seed", range(3))
def test_a_request_is_dropped_only_if_it_is_overdue_before_it_starts(seed):
    keys = {"arrivals": {"rate": "150000/s"}, "deadline": "25 us"}
    every, result = (
        npusim.run(study(profiled("a", (10, 0), drop_late=x, **keys), requests=300, seed=seed))
        for x in (False, True)
    )
    served = _served_unless_late(rows_of(every, "a")["arrival_s"] * 1e6, 10, 25)
    assert list(rows_of(result, "a").index) == served
    assert streams_of(result)["a"]["dropped"] == 300 - len(served) > 50


def test_a_chain_that_is_lost_or_stuck_on_its_way_misses_its_deadline():
    def run(**keys):
        streams = [
            profiled("a", (250, 0), arrivals=CAMERA, **keys),
            profiled("b", (1, 0), after="a", deadline="260 us"),
        ]
        return streams_of(npusim.run(study(*streams, duration="10 ms", scheduler="edf")))

    # Of 100 chains, the first is on time, and the last two aren't due when the run ends.
    assert run()["b"]["deadline_misses"] == 97
    dropping = run(drop_late=True)
    assert dropping["a"]["dropped"] > 50
    assert dropping["b"]["deadline_misses"] == 97


def test_a_chain_goes_from_chip_to_chip_and_over_replicas(tmp_path):
    streams = [
        chain(tmp_path, name="a", npus=2, parallel={"pipeline": 2}, arrivals={"rate": "1000/s"}),
        chain(tmp_path, 8, name="b", after="a", parallel={"data": 3}),
    ]
    result = npusim.run({"npu": CHIP, "system": {"npus": 5}, "streams": streams, "requests": 30})
    before, after = rows_of(result, "a"), rows_of(result, "b")
    assert list(after["arrival_s"]) == list(before["end_s"])
    assert list(after["replica"]) == [0, 1, 2] * 10


def test_a_closed_loop_and_a_trace_can_begin_a_chain(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("time_us\n0\n100\n200\n")
    for keys, length in (
        ({}, {"requests": 3}),
        ({"arrivals": {"file": str(trace)}}, {"requests": None}),
    ):
        streams = [profiled("a", (10, 0), **keys), profiled("b", (30, 0), after="a")]
        given = study(*streams, profiled("endless", (7, 0)), **length)
        assert streams_of(npusim.run(given))["b"]["completed"] == 3


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"after": "b"}, {"after": "a"}, "a → b → a is a cycle"),
        ({}, {"after": "b"}, "b → b is a cycle"),
        ({}, {"after": "z"}, "unknown stream 'z'"),
        ({}, {"after": ["a", "a"]}, "each stream once"),
        ({}, {"after": "a", "arrivals": CAMERA}, "has no `arrivals`"),
        ({}, {"after": {"stream": "a", "share": 1.5}}, "share"),
        ({"drop_late": True}, {}, "closed loop drops nothing"),
        ({}, {"after": "a", "drop_late": True}, "give it a `deadline`"),
    ],
)
def test_a_chain_that_cannot_run_is_refused(first, second, cause):
    with pytest.raises(npusim.InputError, match=cause):
        npusim.run(study(profiled("a", (1, 0), **first), profiled("b", (1, 0), **second)))


@pytest.mark.parametrize(("first_us", "second_us"), [(150, 1), (1, 150)])
def test_a_chain_through_an_overloaded_stream_has_no_latency(first_us, second_us):
    streams = [
        profiled("a", (first_us, 0), arrivals=CAMERA),
        profiled("b", (second_us, 0), after="a"),
        profiled("c", (1, 0), after="b"),
    ]
    result = npusim.run(study(*streams, duration="10 ms", scheduler="fair"))
    last = streams_of(result)["c"]
    assert last["end_to_end_mean_s"] is None and not last["overloaded"]
    ended_s = rows_of(result, "c")["end_to_end_s"]
    assert last["survivors"]["end_to_end_mean_s"] == approx(ended_s.mean())
    assert "The chain to c has no steady latency" in str(result)


@pytest.mark.parametrize(("rate", "is_steady"), [("10000/s", True), ("3000/s", False)])
def test_a_join_of_two_rates_has_no_latency(rate, is_steady):
    streams = [
        profiled("a", (5, 0), arrivals=CAMERA),
        profiled("b", (5, 0), arrivals={"kind": "constant", "rate": rate, "start": "40 us"}),
        profiled("c", (1, 0), after=["a", "b"]),
    ]
    join = streams_of(npusim.run(study(*streams, duration="3 ms")))["c"]
    assert join["end_to_end_mean_s"] == (approx(46e-6) if is_steady else None)


def test_a_warm_up_holds_along_its_chain():
    streams = [
        profiled("a", (5, 0), arrivals=CAMERA, warm_up="250 us"),
        profiled("b", (5, 0), after="a", deadline="8 us"),
    ]
    assert streams_of(npusim.run(study(*streams, requests=10)))["b"]["deadline_misses"] == 7


def test_a_followers_first_token_is_given_as_its_deadline_counts_it(tmp_path):
    streams = [
        chain(tmp_path, name="a", arrivals={"kind": "constant", "rate": "100/s"}),
        language(tmp_path, name="b", after="a"),
    ]
    first, last = npusim.run({"npu": CHIP, "streams": streams, "requests": 2}).summary["streams"]
    both_s = first["latency_p99_s"] + last["time_to_first_token_p99_s"]
    assert last["end_to_end_first_token_p99_s"] == approx(both_s)
