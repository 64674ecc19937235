"""The checks of docs/serving.md that take minutes: `queue`, `trace` or, by default, both."""

import resource
import sys
import tempfile
from pathlib import Path

import npusim
from benchmarks.serving import SERVICE_S, azure_study, cpu_seconds, one_task_study

REQUESTS = 1_000_000


def queue() -> None:
    """One Poisson stream under fifo, against the Pollaczek–Khinchine formula and Little's law."""
    print("| Load | Mean latency | M/D/1 | Error | Error of the wait | Queue ÷ (rate × latency) |")
    print("|---|---|---|---|---|---|")
    for load in (0.3, 0.5, 0.7, 0.8, 0.9):
        with tempfile.TemporaryDirectory() as scratch:
            study = one_task_study(Path(scratch), {"rate": f"{load / SERVICE_S:g}/s"})
            (stream,) = npusim.run(study, {"requests": REQUESTS}).summary["streams"]
        latency_s, wait_s = stream["latency_mean_s"], load * SERVICE_S / (2 * (1 - load))
        little = stream["queue_depth_mean"] / (load / SERVICE_S * latency_s)
        print(
            f"| {load} | {latency_s * 1e6:.1f} µs | {(wait_s + SERVICE_S) * 1e6:.1f} µs "
            f"| {latency_s / (wait_s + SERVICE_S) - 1:+.2%} "
            f"| {stream['wait_mean_s'] / wait_s - 1:+.2%} | {little:.4f} |"
        )


def trace() -> None:
    """The hour of Azure's conversation requests."""
    seconds, result = cpu_seconds(lambda: npusim.run(azure_study()))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    batch = result.summary["streams"][0]["batch_size_mean"]
    print(f"{result}\n\nMean batch {batch:.1f}; {seconds:.0f} CPU-seconds; {peak_mb:.0f} MB")


if __name__ == "__main__":
    for check in (queue, trace):
        if check.__name__ in (sys.argv[1:] or [check.__name__]):
            check()
