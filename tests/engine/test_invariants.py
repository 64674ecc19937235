"""What must hold for any NPU, networks, protections and scheduler."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from npusim.networks.layer import Layer, Network, Repeat

SCHEDULERS = ["fair", "double-buffer", "ai-mt", "layerweaver", "lookahead"]
SLACK_S = 1e-15


class Newest(npusim.Scheduler):
    """Overtakes whenever it can, to leave fetched tasks stranded."""

    kind: str = "newest"
    preempts = True

    def choose(self, snapshot):
        return max(snapshot.ready, key=lambda request: request.arrival_ps)


@st.composite
def networks(draw, most_turns=2):
    layers = []
    for at in range(draw(st.integers(1, 6))):
        sizes = [draw(st.integers(1, 24)) for _ in "mnk"]
        layer = toy.gemm(f"l{at}", *sizes, source=draw(st.integers(0, at - 1)) if at else None)
        if at and draw(st.integers(0, 2)) == 0:
            layer = layer._replace(kind="vector", m=0, n=0, k=0, vector_ops=sizes[0] * 40)
        layers.append(layer)
    cuts = sorted(draw(st.sets(st.integers(0, len(layers)), max_size=3)))
    repeats = [Repeat(*span, draw(st.integers(1, most_turns))) for span in pairwise(cuts)]
    return Network(tuple(layers), tuple(repeats))


def profiled_networks():
    costs = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 1500)), min_size=1, max_size=5)
    return costs.map(
        lambda pairs: Network(
            tuple(
                Layer(f"l{at}", "profiled", given_ps=us * 10**6 + 10**6, given_bytes=size)
                for at, (us, size) in enumerate(pairs)
            )
        )
    )


@st.composite
def npus(draw):
    sizes = st.sampled_from(["300 B", "1 kB", "2500 B", "20 kB"])
    buffer = {"shared": draw(sizes)}
    if draw(st.booleans()):
        buffer = {"weights": draw(sizes), "activations": draw(sizes | st.just("unlimited"))}
    return {
        "clock": "1 MHz",
        "array": {
            "units": draw(st.integers(1, 3)),
            "rows": 4,
            "cols": 4,
            "dataflow": draw(st.sampled_from(["ws", "is", "os"])),
        },
        "vector": {"lanes": draw(st.sampled_from([2, 32]))},
        "buffer": {**buffer, "keep_weights": draw(st.booleans())},
        "dram": {
            "bandwidth": draw(st.sampled_from(["1 MB/s", "3 MB/s", "50 MB/s"])),
            "latency": draw(st.sampled_from(["0 s", "7 us"])),
            "holds_io": draw(st.booleans()),
        },
    }


@st.composite
def studies(draw):
    streams = []
    for name in "abc"[: draw(st.integers(1, 3))]:
        network, protections = draw(networks() | profiled_networks()), []
        if network.macs and draw(st.booleans()):
            odds = draw(st.sampled_from([(0.3, 0.1, 0.02), (0.2,), (1.0, 1.0)]))
            protections = [toy.Checked(unsettled=odds, copies=draw(st.integers(1, 3)))]
        early = draw(st.booleans())
        streams.append(toy.stream(name, network, protections=protections, early_fetch=early))
    host = {
        "window": draw(st.sampled_from([8, 4096])),
        "planning_time": draw(st.sampled_from(["0 s", "0 s", "5 us"])),
    }
    kind = draw(st.sampled_from([*SCHEDULERS, "newest"]))
    length = draw(st.sampled_from([{"requests": 3}, {"duration": "6 ms"}]))
    scheduler = Newest(**host) if kind == "newest" else {"kind": kind, **host}
    return {"npu": draw(npus()), "streams": streams, "scheduler": scheduler, **length}


def assert_disjoint(starts, ends):
    by_start = np.argsort(starts)
    assert (np.asarray(starts)[by_start][1:] >= np.asarray(ends)[by_start][:-1] - SLACK_S).all()


@given(studies())
@settings(max_examples=120)
def test_passing_over_a_stretch_equals_stepping_through_it(study):
    passed, stepped = npusim.run(study), npusim.run({**study, "stepping": True})
    assert passed.summary == stepped.summary
    for table in ("tasks", "requests", "fetches"):
        pd.testing.assert_frame_equal(passed.tables[table], stepped.tables[table], check_exact=True)


@given(studies())
@settings(max_examples=120)
def test_the_machine_keeps_its_rules(study):
    result = npusim.run(study)
    summary, tasks, fetches = result.summary, result.tasks, result.tables["fetches"]
    assert summary["tasks"] == len(tasks)

    for _, own in [*tasks.groupby("engine"), *tasks.groupby("stream")]:
        assert_disjoint(own["start_s"], own["end_s"])
    spills = tasks[tasks["spill_s"] > 0]
    assert_disjoint(
        [*fetches["start_s"], *spills["start_s"]],
        [*fetches["end_s"], *(spills["start_s"] + spills["spill_s"])],
    )
    fetched = tasks[tasks["fetch_bytes"] > 0]
    assert (fetched["start_s"] >= fetched["fetch_end_s"] - SLACK_S).all()

    for engine, idle in summary["idle"].items():
        assert summary[f"{engine}_busy"] + sum(idle.values()) == pytest.approx(1, abs=1e-12)
    for stream in summary["streams"]:
        assert stream["in_flight"] == ("duration" in study)
        assert "duration" in study or stream["completed"] + stream["failed"] == study["requests"]
    assert summary["stp"] <= summary["stp_bound"] * (1 + 1e-9)

    if not any(stream["failed"] for stream in summary["streams"]):
        capacity = result.tables["buffers"]["streaming_bytes"][0]
        seconds = fetches["end_s"] - fetches["start_s"]
        for moment in {*tasks["end_s"], *fetches["end_s"]}:
            arrived = fetches["bytes"] * ((moment - fetches["start_s"]) / seconds).clip(0, 1)
            left = tasks["released_bytes"][tasks["end_s"] < moment]
            assert arrived.sum() - left.sum() <= capacity + 1e-6


@given(networks(), npus())
@settings(max_examples=60)
def test_more_bandwidth_never_slows_a_network_alone(network, npu):
    study = {"npu": npu, "streams": [toy.stream("a", network)], "requests": 1}
    times = [
        npusim.run(study, {"npu.dram.bandwidth": f"{rate} MB/s"}).summary["makespan_s"]
        for rate in (1, 2, 5, 40)
    ]
    assert times == sorted(times, reverse=True)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 8)), min_size=1, max_size=12))
@settings(max_examples=60)
def test_more_buffer_never_slows_the_same_tasks(layers):
    stream = toy.profiled("a", *layers)
    times = [
        npusim.run(toy.study(stream, buffer_kb=kb)).summary["makespan_s"] for kb in (8, 11, 30)
    ]
    assert times == sorted(times, reverse=True)


@given(
    networks(most_turns=40) | profiled_networks(),
    npus(),
    st.sampled_from(["fair", "layerweaver", "ai-mt"]),
)
@settings(max_examples=200)
def test_one_request_alone_takes_its_standalone_time(network, npu, scheduler):
    """The run takes every turn of a repeat, and the standalone time skips the alike ones."""
    study = {"npu": npu, "streams": [toy.stream("a", network)], "scheduler": scheduler}
    summary = npusim.run({**study, "requests": 1}).summary
    assert summary["makespan_s"] == summary["streams"][0]["standalone_s"]
