"""Mixed studies with streams that follow others or have chips of their own, and their laws."""

import json
import random

import numpy as np
import pandas as pd
from mixed_studies import least_work, mix
from pytest import approx

import npusim

_ROUNDING = 1 + 1e-9


def linked(seed, networks):
    study, draw = mix(seed, networks).study(), random.Random(f"linked {seed}")
    streams, first = study["streams"], study["streams"][0]
    if "seq" in first and draw.random() < 0.4:
        first["batching"] = {"size": draw.choice([1, 3]), "tokens": 4 * first.get("batch", 1)}
    if "prompt_chips" in first and draw.random() < 0.5:
        first["prompt_chips"]["npu"] = study["npu"] | {"name": "other", "clock": "2 GHz"}
    if "arrivals" in first and draw.random() < 0.3:
        first["arrivals"]["rate"] = "300000/s"
        first |= draw.choice([{"queue_limit": 1}, {"drop_late": True, "deadline": "8 us"}])
    for at in range(draw.choice([0, 1, 1, 2])):
        before = draw.sample(
            [x["name"] for x in streams], min(len(streams), draw.choice([1, 1, 2]))
        )
        after = [{"stream": name, "share": draw.choice([1, 1, 0.6])} for name in before]
        follower = draw.choice(list(networks.values())) | {"name": f"later {at}", "after": after}
        options = {"batching": 2, "deadline": "60 us", "batch": 2, "concurrency": 2}
        follower |= {key: value for key, value in options.items() if draw.random() < 0.3}
        follower |= {"drop_late": True} if "deadline" in follower and draw.random() < 0.4 else {}
        if draw.random() < 0.3:
            follower |= {"npus": 2, "parallel": {draw.choice(["data", "pipeline", "tensor"]): 2}}
            study["system"] = {"npus": study.get("system", {"npus": 1})["npus"] + 2}
        streams.append(follower)
    if draw.random() < 0.1 and "faults" not in study["npu"]:
        study["npu"]["faults"] = {"site": "dram", "permanent": True, "rate": 1e-6}
    if draw.random() < 0.05:
        study["system"] = study.get("system", {}) | {"fleet": 1000}
    is_slow = any("model" in study["npu"][part] for part in ("array", "vector", "dram"))
    if is_slow and draw.random() < 0.8:  # a further run for the rates takes a component a minute
        study = _without_rates(study)
    ends = [{"requests": 2 if is_slow else 6}, {"requests": 12, "duration": "150 us"}]
    return study | draw.choice(ends)


def _without_rates(study):
    def unrated(keys):
        if isinstance(keys, list):
            return list(map(unrated, keys))
        if not isinstance(keys, dict):
            return keys
        return {key: unrated(each) for key, each in keys.items() if key not in ("fit", "fleet")}

    return unrated(study)


def check_laws(study):
    result = npusim.run(study)
    summary, rows = result.summary, result.requests
    json.dumps(summary, allow_nan=False)
    assert summary["stp"] <= summary["stp_bound"] * _ROUNDING
    assert (rows["arrival_s"] <= rows["start_s"]).all()
    assert (rows["end_s"] <= summary["makespan_s"] * _ROUNDING).all()
    _check_requests(study, summary, rows)
    _check_amounts(study, result)
    study = _without_rates(study)  # which change no time
    _check_same_times(rows, npusim.run(study | {"stepping": True, "recorded_tasks": 5}).requests)
    if len(rows):
        end_s = round(rows["end_s"].median() * 1.01, 9)
        shorter = npusim.run(study | {"duration": f"{end_s:.9f} s"}).requests
        _check_same_times(*(each[each["end_s"] < end_s] for each in (rows, shorter)))


def _check_same_times(*tables):
    columns = ["stream", "request", "arrival_s", "start_s", "end_s", "retries"]
    pd.testing.assert_frame_equal(
        *(x[columns].sort_values(columns[:2], ignore_index=True) for x in tables),
        rtol=1e-12,
        atol=0,
    )


def _check_requests(study, summary, rows):
    """None is lost or served twice, and a follower's comes when those before it have completed."""
    own = {name: each.set_index("request") for name, each in rows.groupby("stream", observed=False)}
    for given, got in zip(study["streams"], summary["streams"], strict=True):
        ended = own[got["name"]]
        assert ended.index.is_unique and len(ended) == got["completed"] + got["failed"]
        assert "duration" in study or got["in_flight"] == 0
        if "after" not in given:
            assert got["issued"] <= study["requests"]
            assert "duration" in study or got["issued"] == study["requests"]
            continue
        before = [own[x["stream"]].query("outcome != 'failed'")["end_s"] for x in given["after"]]
        came_s = pd.concat(before, axis=1).dropna().max(axis=1)
        assert list(ended["arrival_s"]) == list(came_s[ended.index])
        is_whole = all(each["share"] == 1 for each in given["after"])
        assert got["issued"] == len(came_s) if is_whole else got["issued"] <= len(came_s)


def _check_amounts(study, result):
    summary, npu = result.summary, study["npu"]
    all_s = summary["makespan_s"] * summary["npus"]
    for memory in {"dram", "flash"} & npu.keys():
        rate = float(npu[memory]["bandwidth"].split()[0]) * (1e9 if memory == "dram" else 1e6)
        assert summary[f"{memory}_bytes"] / rate <= 1.001 * summary[f"{memory}_busy"] * all_s
    least_macs = sum(
        got["completed"] * least_work(_network_of(given)).macs / 12  # sparse, narrow and cached
        for given, got in zip(study["streams"], summary["streams"], strict=True)
    )
    array = npu["array"]
    assert least_macs <= array["units"] * array["rows"] * array["cols"] * 2e9 * all_s
    by_purpose_j = result.tables["purposes"].filter(like="_j").to_numpy().sum()
    assert by_purpose_j + summary["energy"]["leakage_j"] == approx(summary["energy_j"])
    tasks = result.tasks
    assert len(tasks) == summary["tasks"]
    if "partitions" not in summary:  # an engine runs one task at a time
        for _, own in tasks.groupby([*tasks.filter(["chip"]), "engine"], observed=True):
            own = own.sort_values(["start_s", "end_s"])
            assert np.all(own["start_s"].to_numpy()[1:] >= own["end_s"].to_numpy()[:-1])


def _network_of(stream):
    return (
        "cnn" if stream["model"] == "digits-cnn" else stream["model"].split("/")[-1].split(".")[0]
    )
