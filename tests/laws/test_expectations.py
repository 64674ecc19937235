"""An expectation is the mean over seeds."""

import numpy as np
import pytest
from mixed_studies import mix, run_on_edge, with_settings
from pytest import approx
from small_systems import first, language, on

import npusim

SEEDS = range(12)


def assert_mean(samples, expected):
    """Within four standard errors, which must be too small to hide a wrong mean."""
    error = np.std(samples, ddof=1) / np.sqrt(len(samples))
    assert abs(np.mean(samples) - expected) <= 4 * error <= 0.3 * expected


def streams_over_seeds(stream, settings):
    return [first(run_on_edge(stream, settings | {"seed": seed})) for seed in SEEDS]


def faults(rate):
    """In an integer sum, no flipped bit is lost to rounding."""
    return {"npu.faults": {"rate": rate}, "npu.array.split": "m"}


@pytest.mark.parametrize("parallel", [{"tensor": 1}, {"tensor": 2}, {"pipeline": 2}, {"data": 2}])
def test_two_copies_are_run_again_whenever_either_is_hit(parallel, layers_file):
    """Two layers of so many MACs, and one retry at most."""
    macs, rate, requests = 8 * 32 * 32, 2e-5, 300
    stream = {
        "model": layers_file([(8, 32, 32)] * 2),
        "protections": [{"kind": "dmr", "retries": 1}],
        "parallel": parallel,
        "concurrency": 2,
    }
    system = {"system": {"npus": "auto", "link": {"bandwidth": "10 GB/s"}}, "requests": requests}
    runs = streams_over_seeds(stream, faults(rate) | system)
    hit = 1 - (1 - rate) ** (2 * macs)
    # The few requests that fail at the first layer never reach the second.
    assert_mean([each["retries"] for each in runs], 2 * hit * requests)


def test_a_request_is_spoilt_as_often_as_any_of_its_macs_is_hit(layers_file):
    macs, rate, requests = 8 * 32 * 32, 4e-5, 300
    stream = {"model": layers_file([(8, 32, 32)])}
    runs = streams_over_seeds(stream, faults(rate) | {"requests": requests})
    assert [each["expected_hits_per_request"] for each in runs] == approx([macs * rate] * len(runs))
    spoilt = [each["estimated_outcomes"]["undetected"] for each in runs]
    assert_mean(spoilt, (1 - (1 - rate) ** macs) * requests)


@pytest.mark.parametrize("seed", range(8))
def test_retries_come_to_no_more_than_their_upper_bound(seed, networks):
    lacking = ["batching", "memory faults", "component", "speculation", "neighbour", "system"]
    study = mix(seed, networks, ["faults"], lacking).study() | {"requests": 20}
    settings = {"streams.0.protections": ["dmr"], "npu.faults.rate": 2e-6, "scheduler": "fifo"}
    runs = [first(npusim.run(with_settings(study, settings | {"seed": x}))) for x in range(4)]
    retries, bound = (sum(each[key] for each in runs) for key in ("retries", "retries_upper_bound"))
    assert 0 < retries <= bound + 4 * np.sqrt(bound)


@pytest.mark.parametrize("kind", ["poisson", "bursty"])
def test_requests_come_at_their_rate(kind, layers_file):
    stream = {"model": layers_file([(1, 8, 8)]), "arrivals": {"kind": kind, "rate": "2000/s"}}
    runs = streams_over_seeds(stream, {"requests": 10**6, "duration": "500 ms"})
    assert_mean([each["issued"] for each in runs], 1000)


def test_a_round_keeps_its_tokens_until_the_first_is_turned_down(tmp_path):
    draft = {"draft": language(tmp_path)["model"], "acceptance": 0.6, "tokens": 3}
    stream = language(tmp_path, new_tokens=60, speculation=draft)
    rounds = [first(on(stream, seed=seed))["tokens_per_round"] for seed in range(8)]
    assert_mean(rounds, 1 + 0.6 + 0.6**2 + 0.6**3)


@pytest.mark.parametrize("prompt_chips", [None, {"npus": 1}])
def test_a_draft_that_is_always_right_has_all_its_tokens_kept(prompt_chips, tmp_path):
    draft = {"draft": language(tmp_path)["model"], "acceptance": 1, "tokens": 4}
    stream = language(tmp_path, new_tokens=6, speculation=draft, prompt_chips=prompt_chips)
    result = on(stream | {"arrivals": {"rate": "1/s"}}, system={"npus": 2}, requests=3)
    assert first(result)["tokens_per_round"] == 5
