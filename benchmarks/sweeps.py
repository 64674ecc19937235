"""Sweeps, end to end from the command line: wall time, start-up included, without the report.

The thousand points are ResNet-50 on `tpu-v4`, 100 requests each, over ten bandwidths, ten buffers
and ten array heights. The long points are ResNet-50 beside BERT for 500 simulated seconds. With
`--memory`, it also compares the peak memory of 5,000 and of 100,000 points of a two-layer trace,
which takes some minutes.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness import Row, show
from npusim.base.documents import to_yaml


def _tens(first: object, last: object) -> dict[str, object]:
    return {"from": first, "to": last, "steps": 10, "scale": "log"}


THOUSAND = {
    "npu": "tpu-v4",
    "streams": ["resnet50"],
    "sweep": {
        "npu.dram.bandwidth": _tens("50 GB/s", "1600 GB/s"),
        "npu.buffer.shared": _tens("2 MB", "128 MB"),
        "npu.array.rows": _tens(16, 256),
    },
}
LONG = {
    "streams": ["resnet50", "bert-base"],
    "duration": "500 s",
    "sweep": {"seed": [0, 1, 2, 3]},
}


def _sweep(study: dict[str, Any], jobs: int) -> tuple[float, float]:
    """Wall seconds, and the peak megabytes of the largest process."""
    with TemporaryDirectory() as folder:
        Path(folder, "study.yaml").write_text(to_yaml(study))
        Path(folder, "two.csv").write_text("name,m,n,k\na,64,256,256\nb,64,128,256\n")
        command = [str(Path(sys.executable).with_name("npusim")), "sweep", "study.yaml"]
        command += ["--out", "out", "--jobs", str(jobs), "--no-report"]
        started = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError("the sweep failed")
        return time.perf_counter() - started, usage.ru_maxrss / 1e3


def _many(points: int) -> dict[str, Any]:
    keys = {
        "npu.dram.bandwidth": {"from": "1 GB/s", "to": "1 TB/s", "steps": points // 100},
        "npu.array.rows": {"from": 1, "to": 100},
    }
    return {"streams": ["two.csv"], "requests": 1, "sweep": keys}


def measure(memory: bool = False) -> list[Row]:
    thousand_s = min(_sweep(THOUSAND, 2)[0] for _ in range(2))
    one_s, two_s = (_sweep(LONG, jobs)[0] for jobs in (1, 2))
    rows = [
        Row("Sweep of 1,000 ResNet-50 designs, two jobs", f"{thousand_s:.1f} s", target="≤ 5 s"),
        Row(
            "Four long points, two jobs",
            f"{two_s:.1f} s",
            f"one job: {one_s:.1f} s",
            one_s / two_s,
            "≥ 1.7×",
        ),
    ]
    return rows + _memory() if memory else rows


def _memory() -> list[Row]:
    few_mb, many_mb = (_sweep(_many(points), 2)[1] for points in (5_000, 100_000))
    few = f"5,000 points: {few_mb:.0f} MB"
    return [Row("Peak memory of 100,000 points", f"{many_mb:.0f} MB", few, target="flat")]


if __name__ == "__main__":
    show(measure(memory="--memory" in sys.argv))
