"""More never hurts."""

import pytest
from mixed_studies import mix, with_settings

import npusim

CHANCE = ["faults", "memory faults", "speculation", "arrivals", "neighbour"]
"""These would make a throughput a matter of luck, of the load, or of a share."""
SLOW = ["component"]


def throughput(study, settings=()):
    summary = npusim.run(with_settings(study | {"requests": 16}, dict(settings))).summary
    return summary["streams"][0]["throughput_per_s"]


@pytest.mark.parametrize("seed", range(20))
def test_bandwidth(seed, networks):
    study = mix(seed, networks, lacking=CHANCE + SLOW).study()
    before, npu = throughput(study), study["npu"]
    for part in ("dram", "flash", "buffer", *["link"] * ("system" in study)):
        if given := npu.get(part, {}).get("bandwidth"):
            value, unit = given.split()
            more = {f"npu.{part}.bandwidth": f"{1.5 * float(value)} {unit}"}
            assert throughput(study, more) >= 0.98 * before, part


@pytest.mark.parametrize("seed", range(20))
def test_clients(seed, networks):
    """Requests that begin together would each compute a shared prefix, and each take room."""
    study = mix(seed, networks, lacking=[*CHANCE, *SLOW, "batch", "paged cache"]).study()
    study = with_settings(study, {"npu.buffer": {"weights": "8 kB", "keep_weights": False}})
    one, two, four = (throughput(study, {"streams.0.concurrency": x}) for x in (1, 2, 4))
    assert two >= 0.98 * one and four >= 0.98 * two


@pytest.mark.parametrize("seed", range(20))
def test_chips(seed, networks):
    study = mix(seed, networks, ["system"], [*CHANCE, *SLOW, "pipeline"]).study()
    study = with_settings(study, {"streams.0.parallel": "auto", "streams.0.concurrency": 8})
    one, two, four = (throughput(study, {"system.npus": npus}) for npus in (1, 2, 4))
    assert two >= 0.98 * one and four >= 0.98 * two


def test_a_second_client_of_many_chips():
    study = {"npu": "tpu-v5e", "system": {"npus": 8}, "streams": [{"model": "resnet18"}]}
    one, two = (
        throughput(study, {"streams.0.batch": 30, "streams.0.concurrency": x}) for x in (1, 2)
    )
    assert two >= 0.98 * one
