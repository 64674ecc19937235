"""Latency and activation traffic of int8 networks on `nvdla`, from 256 KB to 128 MB of SRAM.

python -m benchmarks.reproduce.buffers
"""

import numpy as np

import npusim

STREAMS = {"mobilenet-v2": {}, "bert-base": {"seq": 128}}
SHOWN_BYTES = (256e3, 512e3, 1e6, 2e6, 8e6, 128e6)


def run(model: str, size_bytes: float, shared: bool = True, stripes: bool = True) -> np.ndarray:
    """Milliseconds and megabytes for one request."""
    parts = ["shared"] if shared else ["weights", "activations"]
    buffer = dict.fromkeys(parts, f"{size_bytes / len(parts):.0f} B") | {"stripes": stripes}
    stream = {"model": model, **STREAMS[model]}
    study = {"npu": {"base": "nvdla", "buffer": buffer}, "streams": [stream], "requests": 1}
    summary = npusim.run(study).summary
    return np.array([summary["makespan_s"] * 1e3, summary["spill_bytes"] / 1e6])


def main() -> None:
    for size_bytes in SHOWN_BYTES:
        runs = (
            run("mobilenet-v2", size_bytes, stripes=False),
            run("mobilenet-v2", size_bytes),
            run("bert-base", size_bytes),
        )
        cells = " | ".join(f"{time_ms:.3f} ms, {traffic_mb:.2f} MB" for time_ms, traffic_mb in runs)
        print(f"| {size_bytes / 1e6:g} MB | {cells} |")
    for model in STREAMS:
        for shared in (True, False):
            times_ms = [run(model, size, shared)[0] for size in np.geomspace(256e3, 128e6, 73)]
            steps = np.diff(times_ms) / times_ms[:-1]
            print(f"{model}, shared={shared}: steps from {steps.min():+.2%} to {steps.max():+.2%}")


if __name__ == "__main__":
    main()
