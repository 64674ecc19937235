"""Each chip has its own die."""

import pytest
from pytest import approx
from small_systems import chain, first, on

import npusim

LAYOUTS = [{"tensor": 4}, {"pipeline": 4}, {"data": 4}, {"tensor": 2, "pipeline": 2}]


@pytest.mark.parametrize("parallel", LAYOUTS)
def test_like_dies_are_hit_as_often_however_the_work_is_divided(tmp_path, parallel):
    stream, faults = chain(tmp_path, batch=4), {"faults": {"rate": 2e-7}}
    whole, split = (
        on(x, faults, system={"fleet": 100}, requests=20).summary
        for x in (stream, stream | {"parallel": parallel})
    )
    hits = 4 * 4 * 16 * 64 * 64 * 2e-7
    assert split["streams"][0]["expected_hits_per_request"] == approx(hits)
    shares = [
        x["corrupted_per_day_protected"] / x["requests_per_day"]
        for x in (each["fleet"]["streams"][0] for each in (whole, split))
    ]
    assert shares == approx([1 - 2.718281828**-hits] * 2, rel=1e-4)


@pytest.mark.parametrize("parallel", LAYOUTS)
def test_any_chips_alarm_is_a_retry_for_all(tmp_path, parallel):
    stream, faults = chain(tmp_path, batch=4, protections=["dmr"]), {"faults": {"rate": 2e-7}}
    whole, split = (
        first(on(x, faults, requests=1000)) for x in (stream, stream | {"parallel": parallel})
    )
    assert whole["retries"] > 100
    assert split["retries"] == approx(whole["retries"], rel=0.25)


@pytest.mark.parametrize("parallel", LAYOUTS)
def test_a_broken_pe_on_any_chip_reaches_the_result(tmp_path, parallel):
    faults = {"faults": {"kind": "dead", "rate": 0.002}}
    dies = on(chain(tmp_path), faults, chips=24, seed=3).tables["chips"]
    systems = on(chain(tmp_path, batch=4, parallel=parallel), faults, chips=6, seed=3).tables[
        "chips"
    ]
    is_broken = (dies["expected_hits_per_request"] > 0).to_numpy().reshape(6, 4)
    assert 0 < is_broken.any(axis=1).sum() < 6 and is_broken[:, 1:].any()
    assert list(systems["expected_hits_per_request"] > 0) == list(is_broken.any(axis=1))


def test_too_many_distinct_dies_are_refused_at_once():
    npu = {"base": "tpu-v5e", "faults": {"rate": {"uniform": [0, 1e-12]}}}
    with pytest.raises(npusim.InputError, match="PEs on dies that may differ is past the limit"):
        npusim.run({"npu": npu, "system": {"npus": 4096}, "streams": ["ncf"]})


def test_each_die_retires_its_own_pes(tmp_path):
    stream = chain(tmp_path, parallel={"tensor": 4})
    faults = {"faults": {"kind": "dead", "rate": {"count": 1}}}
    assert first(on(stream, faults))["estimated_outcomes"]["undetected"] == 1
    assert first(on(stream | {"protections": "retire"}, faults))["expected_hits_per_request"] == 0
