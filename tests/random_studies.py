"""Seeded studies that mix every kind of network, protection, scheduler and load."""

import json
import random

from npusim import registry
from npusim.hardware.formats import FORMATS

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "vocab_size": 64,
    "max_position_embeddings": 64,
}
_ONNX = """
<ir_version: 10, opset_import: ["": 21]>
graph (float[N, 3, 8, 8] x) => (float[N, 10] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, kernel)
    r = Relu(c)
    f = Flatten(r)
    g = MatMul(f, dense)
    y = Softmax(g)
}"""
FAULTS = [
    {"rate": 1e-6},
    {"rate": {"uniform": [0, 2e-4]}},
    {"kind": "dead", "rate": {"count": 1}},
    [{"kind": "stuck-1", "permanent": True, "rate": {"share": 0.05}}, {"rate": 1e-5}],
    {"kind": "zero", "rate": 1},
]


def write_files(folder):
    """A stream's keys for each kind of network that needs no extra."""
    (folder / "gemms.csv").write_text("name,m,n,k\na,9,40,17\nb,1,33,40\nc,64,3,5\n")
    (folder / "profiled.csv").write_text("name,compute_us,weight_bytes\na,3,900\nb,0,70\nc,9,0\n")
    (folder / "config.json").write_text(json.dumps(LLAMA))
    return {
        "built-in": {"model": "ncf", "seq": 2},
        "trainable": {"model": "digits-cnn"},
        "gemms": {"model": str(folder / "gemms.csv")},
        "profiled": {"model": str(folder / "profiled.csv")},
        "language": {"model": str(folder / "config.json"), "seq": 5, "new_tokens": 3},
    }


def with_extras(folder):
    import numpy as np
    import onnx.parser
    from torch import nn

    graph = onnx.parser.parse_model(_ONNX)
    for name, shape in {"kernel": (4, 3, 3, 3), "dense": (256, 10)}.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    onnx.save(graph, folder / "small.onnx")
    module = nn.Sequential(nn.Conv2d(4, 4, 3, groups=2), nn.Flatten(), nn.Linear(144, 7))
    return write_files(folder) | {
        "onnx": {"model": str(folder / "small.onnx")},
        "torch": {"model": module, "reader": {"kind": "torch", "inputs": [1, 4, 8, 8]}},
    }


def random_study(seed, networks, network=None, protection=None, scheduler=None):
    """The first stream has this network and protection, where they are given."""
    draw = random.Random(seed)
    streams = [_stream(draw, networks, network, protection)]
    streams += [_stream(draw, networks) for _ in range(draw.choice([0, 1, 1, 2]))]
    return {
        "npu": _npu(draw),
        "streams": streams,
        "scheduler": {
            "kind": scheduler or draw.choice(registry.kinds("schedulers")),
            **_some(draw, 0.15, window=[8, 64], planning_time=["200 ns"]),
        },
        "seed": seed,
        **draw.choice([{"requests": 3}, {"requests": 6, "duration": "400 us"}]),
    }


def _some(draw, share, **choices):
    return {key: draw.choice(values) for key, values in choices.items() if draw.random() < share}


def _formats(draw):
    names = list(FORMATS)[:7]  # some tests name seeds, which another format would change
    return _some(draw, 0.3, weights=names, activations=names, accumulator=names, kv=names)


def _npu(draw):
    sizes = ["3 kB", "20 kB", "150 kB", "1 TB"]
    buffer = {"weights": draw.choice(sizes), **_some(draw, 0.6, activations=sizes)}
    return {
        "clock": "937 MHz",
        "array": {
            "units": draw.choice([1, 1, 2, 6]),
            "rows": draw.choice([1, 8, 13]),
            "cols": draw.choice([4, 8, 11]),
            "dataflow": draw.choice(["ws", "is", "os"]),
            **_some(draw, 0.2, overlap=[False], split=["m", "tiles"], depth=[4], pe_bits=[8, 32]),
        },
        "vector": {"lanes": draw.choice([4, 64])},
        "buffer": {
            **draw.choice([buffer, {"shared": draw.choice(sizes)}]),
            **_some(draw, 0.3, keep_weights=[False], tile=["2 kB", "unlimited"]),
        },
        "dram": {
            "bandwidth": draw.choice(["700 MB/s", "19 GB/s", "3 TB/s"]),
            **_some(draw, 0.3, latency=["90 ns"], holds_io=[False], efficiency=[0.7]),
        },
        "formats": _formats(draw),
        **_some(draw, 0.2, launch=["50 ns"]),
        **_some(draw, 0.5, faults=FAULTS),
    }


def _stream(draw, networks, network=None, protection=None):
    stream = dict(networks[network or draw.choice(list(networks))])
    if not network and "profiled" not in str(stream["model"]) and draw.random() < 0.4:
        protection = draw.choice(["tmr", "dmr", "abft", "ranger"])
    if protection:
        options = {"cols": 1} if protection == "retire" else {}
        if protection in ("tmr", "dmr"):
            options = _some(draw, 0.4, placement=["spatial", "same"], retries=[0, 1])
        stream["protections"] = [{"kind": protection, **options}]
    if draw.random() < 0.5:
        rate = draw.choice(["5000/s", "100000/s"])
        kind = draw.choice(["poisson", "constant", "bursty"])
        stream["arrivals"] = draw.choice([{"kind": kind, "rate": rate}] * 3 + ["offline"])
        stream |= _some(draw, 0.2, queue_limit=[0, 2])
    return stream | _some(
        draw,
        0.2,
        batch=[2, 5],
        concurrency=[2, 3],
        early_fetch=[False],
        batching=[2, {"size": 3, "wait": "30 us"}, "dynamic"],
        deadline=["100 us"],
        priority=[1],
        weight=[3],
        warm_up=["10 us"],
        longest_task=["4 us"],
        reserved_buffer=["300 B"],
        formats=[_formats(draw)],
    )
