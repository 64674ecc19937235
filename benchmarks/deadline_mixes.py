"""Seeded random mixes of networks and language models, with deadlines."""

import json
from functools import cache
from random import Random
from typing import Any

import npusim

_INT8 = {"weights": "int8", "activations": "int8", "accumulator": "int32"}
_EDGE = {
    "clock": "1 GHz",
    "array": {"units": 4, "rows": 32, "cols": 32},
    "vector": {"lanes": 128},
    "buffer": {"shared": "4 MB"},
    "dram": {"bandwidth": "34 GB/s"},
    "formats": _INT8,
}
_GPU = {
    "clock": "1.8 GHz",
    "array": {"units": 16, "rows": 128, "cols": 128},
    "vector": {"lanes": 16384},
    "buffer": {"shared": "50 MB"},
    "dram": {"bandwidth": "3 TB/s", "capacity": "80 GB"},
    "link": {"bandwidth": "450 GB/s", "latency": "2 us", "topology": "switch"},
}
# A chip, and the layout that every stream has on a system of them.
_MACHINES: list[tuple[Any, dict[str, int]]] = [
    *((npu, {}) for npu in (_EDGE, _EDGE, _GPU, "memory-centric", "compute-centric")),
    *((npu, {}) for npu in ("tpu-v3", "tpu-v4", "tpu-v5e")),
    (_GPU, {"tensor": 4}),
    ("tpu-v5e", {"tensor": 2}),
    ("tpu-v4", {"pipeline": 2}),
]
_NETWORKS = "resnet18", "resnet50", "mobilenet-v2", "inception-v3", "bert-base", "bert-large"
_LANGUAGE_MODELS = "qwen2-1.5b", "qwen2-1.5b", "opt-2.7b"
_MOST_REQUESTS = 300


def deadline_mix(seed: int, slowest_requests: int = 12) -> dict[str, Any]:
    """Two to four streams at a load of 0.1 to 1.3. Any but the first may lack a deadline."""
    random = Random(seed)
    npu, layout = random.choice(_MACHINES)
    machine = {"npu": npu, "system": {"npus": max(layout.values(), default=1)}}
    streams = [_model(random, layout) for _ in range(random.choice([2, 2, 3, 4]))]
    alone = [_alone(json.dumps({**machine, "streams": [stream]})) for stream in streams]
    load, shares = random.uniform(0.1, 1.3), [random.uniform(0.2, 1) for _ in streams]
    rates = [load * x / sum(shares) / y["standalone_s"] for x, y in zip(shares, alone, strict=True)]
    for at, stream in enumerate(streams):
        if random.random() < (0.6 if "new_tokens" in stream else 0.25):
            stream["batching"] = random.choice([4, 16, 64])
            rates[at] *= random.choice([1, 2, 4]) if "new_tokens" in stream else 1
    duration_s = slowest_requests / min(rates)
    for at, stream in enumerate(streams):
        if not at or random.random() < 0.85:
            kind = random.choice(["constant", "poisson", "poisson", "bursty"])
            rate = min(rates[at], _MOST_REQUESTS / duration_s)
            stream["arrivals"] = {"kind": kind, "rate": f"{rate:.4g}/s"}
        if not at or random.random() < (0.9 if "arrivals" in stream else 0.3):
            stream |= _deadlines(random, alone[at])
    return {**machine, "streams": streams, "duration": f"{duration_s:.4g} s", "seed": seed}


def _model(random: Random, layout: dict[str, int]) -> dict[str, Any]:
    stream: dict[str, Any] = {"parallel": layout} if layout else {}
    if random.random() < 0.5:
        return stream | {"model": random.choice(_NETWORKS), "batch": random.choice([1, 1, 8])}
    lengths = {"seq": random.choice([32, 256, 1024]), "new_tokens": random.choice([8, 32])}
    formats = {"weights": random.choice(["int8", "int4"])}
    return stream | {"model": random.choice(_LANGUAGE_MODELS), "formats": formats, **lengths}


@cache
def _alone(study: str) -> dict[str, Any]:
    return npusim.run(json.loads(study), {"requests": 1, "recorded_tasks": 0}).summary["streams"][0]


def _deadlines(random: Random, alone: dict[str, Any]) -> dict[str, str]:
    """Each is 2 to 60 times what it takes alone."""
    times_s = {"deadline": alone["standalone_s"]}
    if "time_per_token_s" in alone:
        times_s["first_token_deadline"] = alone["time_to_first_token_s"]
        times_s["token_deadline"] = alone["time_per_token_s"]
        keys = list(times_s)
        chosen = random.choice([keys[:1], keys[1:2], keys[2:], keys[1:], keys[1:], keys])
        times_s = {key: times_s[key] for key in chosen}
    return {key: f"{2 * 30 ** random.random() * each:.4g} s" for key, each in times_s.items()}


def outcome(study: dict[str, Any], scheduler: str | None = None) -> tuple[int, int]:
    """The requests that missed a deadline, and those that ended."""
    named = {"scheduler": scheduler} if scheduler else {}
    streams = npusim.run({**study, **named, "recorded_tasks": 0}).summary["streams"]
    return sum(x.get("deadline_misses", 0) for x in streams), sum(x["completed"] for x in streams)
