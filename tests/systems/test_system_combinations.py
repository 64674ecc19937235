"""Seeded systems, with partitions, components, protections and every kind of load."""

import random

import pytest
from pytest import approx
from random_studies import FAULTS
from small_systems import CHIP, chain, language

import npusim
from npusim import registry


class Jittery(npusim.Component):
    kind: str = "jittery-link"

    def serve(self, env, op):
        yield env.timeout(op.duration_ps + op.bytes % 7 * 1000)


def _stream(draw, folder, npus):
    kind = draw.choice(["dense", "mixture", "chain"])
    stream = (
        chain(folder, 8) if kind == "chain" else language(folder, kind, seq=draw.choice([1, 9]))
    )
    parallel = dict.fromkeys(["data", "tensor", "pipeline", *["expert"] * (kind == "mixture")], 1)
    for _ in range(npus.bit_length() - 1):
        parallel[draw.choice([name for name, count in parallel.items() if count < 4])] *= 2
    options = {
        "batch": [3, 4],
        "concurrency": [2, 5],
        "batching": [3],
        "arrivals": [{"rate": "9000/s"}, {"kind": "offline", "count": 5}],
        "protections": ["dmr", "abft", "retire"],
        "deadline": ["300 us"],
    }
    stream |= {key: draw.choice(values) for key, values in options.items() if draw.random() < 0.4}
    if kind != "chain" and draw.random() < 0.3:
        stream["kv_cache"] = {"page": 4}
    if kind != "chain" and draw.random() < 0.4:
        stream["speculation"] = {"draft": language(folder)["model"], "acceptance": 0.6, "tokens": 2}
    return stream | {"parallel": "auto" if draw.random() < 0.1 else parallel}


def random_system(seed, folder):
    draw = random.Random(seed)
    npus = draw.choice([2, 4, 8])
    streams = [_stream(draw, folder, npus) for _ in range(draw.choice([1, 1, 2]))]
    link = {"topology": draw.choice(["ring", "mesh", "torus", "switch"])}
    link |= {"model": Jittery()} if draw.random() < 0.15 else {}
    if len(streams) == 2 and draw.random() < 0.5:
        streams[0]["units"] = 1
    elif len(streams) == 1 and "seq" in streams[0] and "arrivals" in streams[0]:
        streams[0]["prompt_chips"], npus = {"npus": 2}, npus + 2
    return {
        "npu": CHIP | ({"faults": draw.choice(FAULTS[:3])} if draw.random() < 0.4 else {}),
        "system": {"npus": npus, "link": link},
        "streams": streams,
        "scheduler": draw.choice(registry.kinds("schedulers")),
        "seed": seed,
        **draw.choice([{"requests": 5}, {"duration": "600 us"}]),
    }


def check_system(study):
    result = npusim.run(study)
    summary = result.summary
    assert summary["stp"] <= summary["stp_bound"] * (1 + 1e-9)
    assert min(min(idle.values()) for idle in summary["idle"].values()) > -1e-9
    dram_s = summary["dram_busy"] * summary["makespan_s"] * summary["npus"]
    if all(each["parallel"]["pipeline"] == 1 for each in summary["streams"]):
        assert dram_s >= 0.99 * summary["dram_bytes"] / 4e9
    dynamic_j = sum(each["dynamic_energy_j"] for each in summary["streams"])
    assert dynamic_j + summary["energy"]["leakage_j"] == approx(summary["energy_j"])
    for stream in summary["streams"]:
        own = result.requests[result.requests["stream"] == stream["name"]]
        assert own["request"].is_unique and len(own) == stream["completed"] + stream["failed"]
        assert stream["issued"] == study.get("requests", stream["issued"])
        assert (own["arrival_s"] <= own["start_s"]).all()
        assert (own["end_s"] <= summary["makespan_s"]).all()
    links = result.tasks.query("engine == 'link'").sort_values("end_s")
    on_each_s = links.groupby(links.get("chip", links["engine"]), observed=True)["compute_s"].sum()
    assert (on_each_s <= summary["makespan_s"]).all() or "partitions" in summary
    stepped = npusim.run(study | {"stepping": True}).summary
    assert stepped["makespan_s"] == summary["makespan_s"]
    assert stepped["energy_j"] == approx(summary["energy_j"])
    assert stepped["idle"]["link"] == approx(summary["idle"]["link"])


@pytest.mark.parametrize("seed", range(30))
def test_a_system_keeps_its_books(seed, tmp_path):
    check_system(random_system(seed, tmp_path))


def test_a_saved_system_runs_again_to_the_same_figures(tmp_path):
    stream = language(tmp_path, parallel={"data": 2, "tensor": 2}, arrivals={"rate": "5000/s"})
    system = {"npus": 4, "link": {"topology": "mesh"}, "fleet": 40}
    result = npusim.run({"npu": CHIP, "system": system, "streams": [stream], "requests": 4})
    folder = result.save(tmp_path / "out")
    assert npusim.run(folder / "study.yaml").summary == result.summary
    assert "4 chips, each replica in a mesh of 2 × 1" in (folder / "report.html").read_text("utf-8")
    assert "link bandwidth" in set(result.tables["upgrades"]["resource"])
