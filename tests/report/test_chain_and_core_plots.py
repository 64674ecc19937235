"""Plots of chains, and of chips that have several cores."""

import pytest
from pytest import approx
from small_systems import CHIP, chain, language
from toy import profiled, study

import npusim
from npusim.report.plotting.occupancy import part_spans, recorded_chips

CAMERA = {"kind": "constant", "rate": "1000/s"}


def two_links(deadline):
    """Of 10 µs and 5 µs."""
    streams = profiled("a", (10, 0), arrivals=CAMERA), profiled("b", (5, 0), after="a")
    return npusim.run(study(*streams, requests=3), {"streams.1.deadline": deadline})


def times_by_label(axes):
    return {each.get_label(): max(each.get_xdata()) for each in axes.lines}


def test_a_followers_deadline_stands_beside_its_end_to_end_latency():
    drawn = times_by_label(two_links("12 us").plot_latency().axes[1])
    expected = {"a": 10e-6, "b": 5e-6, "b, end to end": 15e-6, "deadline of b, end to end": 12e-6}
    assert drawn == approx(expected)


def test_a_followers_first_token_counts_from_the_start_of_its_chain(tmp_path):
    deadlines = {"first_token_deadline": "2 ms", "token_deadline": "1 ms"}
    streams = [chain(tmp_path, name="a"), language(tmp_path, name="b", after="a", **deadlines)]
    result = npusim.run({"npu": CHIP, "streams": streams, "requests": 1})
    (first, later), (a, b) = result.plot_token_times().axes, result.summary["streams"]
    whole_s = a["latency_max_s"] + b["time_to_first_token_s"]
    assert list(times_by_label(first).values()) == approx([whole_s, 2e-3])
    assert times_by_label(later)["deadline of b"] == approx(1e-3)


def test_a_chain_keeps_its_width_and_names_a_far_deadline():
    near, far = (two_links(each).plot_chain().axes[0] for each in ("30 us", "40 ms"))
    assert near.get_xlim()[1] >= times_by_label(near)["deadline"] == approx(30e-6)
    assert 15e-6 < far.get_xlim()[1] < 20e-6
    assert [x.split() for x in times_by_label(far)] == [["deadline", "of", "b:", "40", "ms"]]


@pytest.fixture(scope="module")
def cores(tmp_path_factory):
    npu = {
        "clock": "1 GHz",
        "dram": {"bandwidth": "10 GB/s", "capacity": "1 MB", "ecc": "secded", "scrub": "1 ms"},
        "buffer": {"shared": "100 kB", "ecc": "secded", "scrub": "100 us"},
        "self_test": {"period": "200 us"},
        "cores": {x: {"array": {"rows": y, "cols": y}} for x, y in (("big", 20), ("little", 10))},
    }
    streams = [{"name": x, "model": "digits-cnn", "core": x} for x in ("big", "little")]
    folder = tmp_path_factory.mktemp("cores") / "results"
    npusim.run({"npu": npu, "streams": streams, "duration": "300 us"}).save(folder)
    return npusim.load(folder)


def test_the_dram_of_two_cores_has_one_bar(cores):
    axes = cores.plot_utilization().axes[0]
    rows = [each.get_text() for each in axes.get_yticklabels()]
    assert [x for x in rows if "DRAM" in x] == ["DRAM"] and len(rows) == 5
    assert axes.patches[rows.index("DRAM")].get_width() == approx(cores.summary["dram_busy"])


def test_each_roof_names_its_core(cores):
    lines = cores.plot_roofline().axes[0].lines[:2]
    roofs = {each.get_label().split(":")[0]: each.get_ydata()[-1] for each in lines}
    assert roofs == approx({"core big": 400e9, "core little": 100e9})


def test_every_scrub_and_self_test_is_in_the_lanes_of_its_core(cores):
    (lanes,) = map(part_spans, recorded_chips(cores).values())
    on_engines = [y for x, y in lanes.items() if x.endswith(("matrix", "vector"))]
    assert sum(map(len, on_engines)) == len(cores.tasks)
    assert set(lanes["core little: matrix"]["stream"]) == {"little", "self-test of little"}
    assert "buffer scrub of little" in set(lanes["core little: vector"]["stream"])
    assert "DRAM scrub" in set(lanes["core big: DRAM fetch"]["stream"])
