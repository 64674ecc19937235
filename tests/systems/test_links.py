"""Collectives against their closed forms, against routing every message, and against silicon."""

from collections import Counter
from itertools import permutations
from pathlib import Path

import pytest
from pytest import approx
from small_systems import first, language, on

import npusim
from npusim.base.spec import validate
from npusim.explore.calibration.links import calibrate_link
from npusim.hardware.links import Collective, Dimension, Link
from npusim.hardware.presets import resolve_npu

SILICON = Path(__file__).parents[2].parent / "shared" / "data" / "silicon"
PROMPT_BYTES = 16 * 64 * 2


def _link(**keys):
    return validate(Link, {"bandwidth": "1 GB/s", **keys})


@pytest.mark.parametrize(
    ("link", "chips", "hops", "share"),
    [
        ({"both_ways": False}, 8, 14, 2 * 7 / 8),
        ({}, 8, 14, 7 / 8),
        ({"topology": "mesh"}, 8, 8, 2 * 7 / 8),
        ({"topology": "mesh", "dimensions": 3}, 8, 6, 2 * 7 / 8),
        ({"topology": "torus"}, 8, 8, 7 / 8),
        ({"topology": "torus", "wraps": 4}, 8, 8, 3 / 4 + 1 / 4),
        ({"topology": "switch"}, 8, 2, 2 * 7 / 8),
        ({"topology": "mesh", "shape": [4, 1], "efficiency": 0.5}, 4, 6, 2 * 2 * 3 / 4),
    ],
)
def test_an_all_reduce_takes_its_closed_form(tmp_path, link, chips, hops, share):
    stream = language(tmp_path, new_tokens=1, parallel={"tensor": chips})
    tasks = on(stream, link=link | {"start": "3 us"}).tasks
    reduces = tasks[tasks["layer"].str.endswith("all_reduce")]
    assert len(reduces) == 2 * 4
    assert set(reduces["engine"]) == {"link"}
    assert list(reduces["compute_s"]) == approx(
        [3e-6 + hops * 2e-6 + share * PROMPT_BYTES / 1e9] * 8
    )


@pytest.mark.parametrize("is_ring", [False, True])
@pytest.mark.parametrize("chips", [3, 4, 5, 8])
def test_an_all_to_all_equals_routing_every_message(chips, is_ring):
    loads, longest = Counter(), 0
    for source, to in permutations(range(chips), 2):
        ways = [to - source, to - source - chips * (1 if to > source else -1)][: 1 + is_ring]
        shortest = [way for way in ways if abs(way) == min(map(abs, ways))]
        for way in shortest:
            step, longest = 1 if way > 0 else -1, max(longest, abs(way))
            for at in range(source, source + way, step):
                loads[at % chips, step] += 1 / chips / len(shortest)
    found = _link().transfer(Collective("all-to-all", (Dimension(chips, 1, is_ring),)), 1)
    assert found == approx((longest, max(loads.values()), loads.total() / chips))


def test_groups_are_compact_and_wrap_only_where_they_span_a_side():
    v5e, v4 = (resolve_npu(name).link for name in ("tpu-v5e", "tpu-v4"))
    hops = v5e.transfer(Collective("all-reduce", v5e.groups([16])[0]), 1).hops
    assert hops == 12
    assert v5e.groups([8, 2]) == [(Dimension(4), Dimension(2)), (Dimension(2, 2),)]
    assert v5e.groups([128]) == [(Dimension(16, 1, True), Dimension(8))]
    assert not any(axis.is_ring for axis in v4.groups([32])[0])
    assert v4.groups([64]) == [(Dimension(4, 1, True),) * 3]


def test_links_cost_energy_and_time_and_bound_the_throughput(tmp_path):
    stream = language(tmp_path, new_tokens=1, parallel={"tensor": 4}, concurrency=3)
    summary = on(stream, link={"latency": "40 us", "byte_energy": "1 nJ"}, requests=30).summary
    # Each chip sends 3/4 of a tensor twice for an all-reduce, and once for an all-gather.
    sent_bytes = 3 / 4 * ((2 * 8 + 1) * PROMPT_BYTES + 4 * 2)
    assert summary["energy"]["link_j"] == approx(30 * 4 * sent_bytes * 1e-9)
    assert summary["stp"] <= summary["stp_bound"] == approx(summary["stp"] / summary["link_busy"])
    idle = summary["idle"]["matrix"]
    assert max(idle, key=idle.get) == "link"


def test_one_streams_collectives_hide_behind_anothers_compute(tmp_path):
    stream = language(tmp_path, seq=64, new_tokens=1, parallel={"tensor": 2})
    alone = on(stream, link={"latency": "3 us"}, requests=20).summary
    woven = on([stream, stream], link={"latency": "3 us"}, requests=20).summary
    engines = "link_busy", "matrix_busy", "vector_busy"
    assert sum(alone[each] for each in engines) < 1 < sum(woven[each] for each in engines)
    assert woven["stp"] > 1.15 * alone["stp"]


def test_overlap_hides_bytes_but_not_hops(tmp_path):
    stream = language(tmp_path, new_tokens=1, parallel={"tensor": 2})
    tasks = on(stream, link={"overlap": 1, "bandwidth": "100 GB/s"}).tasks
    assert set(tasks["compute_s"][tasks["layer"].str.endswith("all_reduce")]) == {4e-6}


def test_a_component_times_the_link(tmp_path):
    heard = []

    class Slow(npusim.Component):
        kind: str = "slow-link"

        def serve(self, env, op):
            heard.append((op.layer, op.bytes))
            yield env.timeout(op.duration_ps + 10**8)

    stream = language(tmp_path, new_tokens=1, parallel={"tensor": 4})
    result = on(stream, link={"model": Slow()})
    assert ("block.o.all_reduce", 1.5 * PROMPT_BYTES) in heard
    on_link = [each.tasks.query("engine == 'link'")["compute_s"] for each in (result, on(stream))]
    assert list(on_link[0]) == approx(list(on_link[1] + 1e-4))
    assert first(result)["standalone_s"] == approx(first(result)["latency_mean_s"])


def test_a_fit_finds_the_link_that_made_the_times(tmp_path):
    rows = [
        f"{chips};{size};{5 + 2 * (chips - 1) * (0.7 + size / chips / 2 / 30e3):.6f}"
        for chips in (2, 4, 8)
        for size in (1e3, 1e4, 1e5, 1e6, 1e7)
    ]
    (path := tmp_path / "All Reduce.csv").write_text(
        "\n".join(["Ring", "Chips;Bytes;Time us", *rows])
    )
    fit = calibrate_link(path, {"topology": "ring", "bandwidth": "40 GB/s"})
    assert (fit.link.start, fit.link.latency, fit.link.efficiency) == approx((5e-6, 7e-7, 0.75))
    fit.save(tmp_path / "link.yaml")
    stream = language(tmp_path, new_tokens=1, parallel={"tensor": 2})
    tasks = on(stream, link=str(tmp_path / "link.yaml")).tasks
    assert tasks["compute_s"].max() == approx(6.4e-6 + PROMPT_BYTES / 2 / 30e9)
    with pytest.raises(npusim.InputError, match="these times need 30 GB/s"):
        calibrate_link(path, {"topology": "ring", "bandwidth": "20 GB/s"})


def test_a_row_of_totals_is_no_measurement(tmp_path):
    rows = ["bytes,time_us", "100,3", "300,4", "900,7", "2700,16", "4000,30"]
    (path := tmp_path / "all-gather.csv").write_text("\n".join(rows))
    with pytest.raises(npusim.InputError, match="line 6: a row of totals"):
        calibrate_link(path, npus=2)


@pytest.mark.skipif(not SILICON.exists(), reason="the measurements are absent")
def test_fitted_links_match_silicon():
    gathers = calibrate_link(SILICON / "tpu7x-all-gather.csv", {"topology": "mesh"}, npus=4)
    reduces = calibrate_link(SILICON / "h100-dgx-all-reduce.csv")
    assert gathers.summary["held_out_error"] < 0.05
    assert reduces.summary["held_out_error"] < 0.13
    assert reduces.link.bandwidth < 450e9  # NVLink's, each way
