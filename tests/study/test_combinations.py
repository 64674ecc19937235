"""Any network, protection and scheduler together keep the machine's rules, or are refused."""

import json
import os
import re
import subprocess
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
from random_studies import random_study, with_extras, write_files

import npusim
from npusim import registry
from npusim.base.spec import validate

NETWORKS = ["built-in", "trainable", "gemms", "profiled", "language", "onnx", "torch"]
PROTECTIONS = [None, *registry.kinds("protections")]
SCHEDULERS = registry.kinds("schedulers")


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    pytest.importorskip("onnx")
    pytest.importorskip("torch")
    return with_extras(tmp_path_factory.mktemp("networks"))


def assert_counted(study, index, stream, rows, end_s):
    """The summary's counts, against the table's rows and the requests that were sent."""
    given, most = validate(npusim.Study, study).streams[index], study["requests"]
    assert rows["request"].is_unique
    assert (stream["completed"] + stream["failed"], stream["failed"]) == (
        len(rows),
        (rows["outcome"] == "failed").sum(),
    )
    if given.arrivals:
        seed = np.random.SeedSequence(study.get("seed", 0), spawn_key=(index, 0, 0))
        sent_s = given.arrivals.timetable(seed, most, 2**62).arrival_ps / 1e12
        assert rows["arrival_s"].tolist() == pytest.approx(sent_s[rows["request"]], rel=1e-12)
        sent = ((sent_s < end_s) if "duration" in study else (sent_s <= end_s)).sum()
    else:  # each client sends one, and another whenever one ends
        sent = min(most, given.concurrency + len(rows))
    assert stream["issued"] == sent
    assert "duration" in study or (sent, stream["in_flight"]) == (most, 0)
    assert given.queue_limit is not None or stream["dropped"] == 0


def assert_sound(study, result):
    summary, requests = result.summary, result.requests
    json.dumps(summary, allow_nan=False)
    assert summary["stp"] <= summary["stp_bound"] * (1 + 1e-9)
    assert summary["mac_utilization"] <= summary["matrix_busy"] * (1 + 1e-6)
    for engine, idle in summary["idle"].items():
        assert min(summary[f"{engine}_busy"], *idle.values()) >= 0
        assert summary[f"{engine}_busy"] + sum(idle.values()) == pytest.approx(1, abs=1e-12)
    for index, stream in enumerate(summary["streams"]):
        own = requests[requests["stream"] == stream["name"]]
        assert_counted(study, index, stream, own, summary["makespan_s"])
    started = requests.dropna(subset=["start_s", "end_s"])
    assert (started["arrival_s"] <= started["end_s"]).all()
    assert (started["start_s"] <= started["end_s"]).all()


def assert_stepping_agrees(study, passed):
    stepped = npusim.run({**study, "stepping": True})
    assert passed.summary == stepped.summary
    for table in ("tasks", "requests"):
        pd.testing.assert_frame_equal(passed.tables[table], stepped.tables[table], check_exact=True)


def refusal(network, protection):
    if protection and network == "profiled":
        return "has no shapes"
    if protection == "ft2" and network != "language":
        return "language model"
    return None


@pytest.mark.parametrize(("network", "protection"), list(product(NETWORKS, PROTECTIONS)))
def test_every_scheduler_runs_it_or_it_is_refused(networks, network, protection):
    for scheduler in SCHEDULERS:
        study = {
            "npu": {"base": "nvdla", "faults": None if network == "profiled" else {"rate": 1e-6}},
            "streams": [{**networks[network], "protections": protection}, networks["gemms"]],
            "scheduler": scheduler,
            "requests": 2,
        }
        if cause := refusal(network, protection):
            with pytest.raises(npusim.InputError, match=cause):
                npusim.run(study)
        else:
            assert_sound(study, npusim.run(study))


# All that a random study may be refused for.
REASONS = "profiled|has no shapes|language model|accumulators that wait|dataflow `is`|side by side"


@pytest.mark.parametrize("network", NETWORKS)
def test_random_chips_and_loads_keep_the_rules(networks, network):
    ran, refusals = 0, []
    for seed in range(len(SCHEDULERS)):
        protection = PROTECTIONS[seed] if not refusal(network, PROTECTIONS[seed]) else None
        study = random_study(seed + 100 * NETWORKS.index(network), networks, network, protection)
        try:
            result = npusim.run(study)
        except npusim.InputError as error:
            refusals.append(error.cause)
            continue
        ran += 1
        assert_sound(study, result)
        if result.summary["tasks"] < 1000:
            assert_stepping_agrees(study, result)
    assert ran
    assert all(re.search(REASONS, cause) for cause in refusals)


def test_a_longer_run_begins_like_a_shorter_one(tmp_path):
    seeds, files = [*range(20), 2348, 2355, 2430], write_files(tmp_path)
    compared = [requests_that_begin_alike(random_study(seed, files)) for seed in seeds]
    assert sum(map(bool, compared)) > len(seeds) / 2


def requests_that_begin_alike(study):
    try:
        whole = npusim.run(study)
    except npusim.InputError as error:
        assert re.search(REASONS, error.cause)
        return 0
    shorter = {**study, "duration": f"{whole.summary['makespan_s'] * 0.6:.9f} s"}
    part = npusim.run(shorter)
    assert_sound(shorter, part)  # here, requests are still in flight
    columns, end_s = (
        ["stream", "request", "start_s", "end_s", "outcome"],
        part.summary["makespan_s"],
    )
    tables = (run.requests.loc[run.requests["end_s"] < end_s, columns] for run in (whole, part))
    pd.testing.assert_frame_equal(
        *(each.reset_index(drop=True) for each in tables), check_exact=True, obj=str(study)
    )
    return (part.requests["end_s"] < end_s).sum()


PRINT_TABLES = """
import hashlib, json, sys, npusim
for study in json.load(sys.stdin)[:: int(sys.argv[1])]:
    result = npusim.run(study)
    texts = [json.dumps(result.summary), json.dumps(result.study)]
    texts += [name + table.to_csv() for name, table in result.tables.items()]
    print(hashlib.sha256("".join(texts).encode()).hexdigest())
"""


def test_other_processes_give_the_same_tables_in_any_order(tmp_path):
    files = write_files(tmp_path)
    faults = [{"rate": {"uniform": [0, 2e-5]}}, {"kind": "dead", "rate": {"count": 2}}]
    arrivals = {"kind": "bursty", "rate": "40000/s"}
    streams = [
        {**files["trainable"], "protections": ["faws", "tmr"], "arrivals": arrivals},
        {**files["language"], "protections": "ft2", "arrivals": arrivals, "batching": 4},
        {**files["gemms"], "protections": "abft", "concurrency": 2},
    ]
    npu = {"base": "nvdla", "faults": faults}
    studies = [{"npu": npu, "streams": streams, "requests": 12, "seed": seed} for seed in (1, 2)]
    forwards, backwards = (
        subprocess.run(
            [sys.executable, "-c", PRINT_TABLES, step],
            input=json.dumps(studies),
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        ).stdout.split()
        for hash_seed, step in [("1", "1"), ("2", "-1")]
    )
    assert forwards == backwards[::-1]
    assert len(set(forwards)) == 2
