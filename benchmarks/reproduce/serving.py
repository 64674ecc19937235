"""The checks of docs/serving.md that take minutes: `queue`, `trace`, `errors`, `seeds`, or all."""

import resource
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

import npusim
from benchmarks.serving import SERVICE_S, azure_study, cpu_seconds, one_task_study
from npusim.base.spec import validate
from npusim.networks.model import Lengths
from npusim.serving import tokens
from npusim.serving.lengths import interpolated_times_ps, request_lengths
from npusim.study.deploying import prepare_deployments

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


def errors() -> None:
    """What the two shortcuts for language requests cost, on Azure's."""
    (deployment,) = prepare_deployments(validate(npusim.Study, azure_study()))
    seq, new_tokens = request_lengths(deployment.model, deployment.stream.lengths_source)
    sample = np.random.default_rng(0).choice(len(seq), 200, replace=False)
    requests = (Lengths(seq.item(at), new_tokens.item(at)) for at in sample)
    exact_ps = [deployment.baseline.time_ps(deployment.model.passes(1, each)) for each in requests]
    error = abs(
        interpolated_times_ps(deployment.baseline, 1, seq, new_tokens)[sample] / exact_ps - 1
    )
    print(f"Standalone time of 200 requests: {error.mean():.3%} off, at worst {error.max():.3%}")

    def latencies_s() -> np.ndarray:
        table = npusim.run(azure_study(), {"requests": 500}).requests
        return table.sort_values("request")["latency_s"].to_numpy()

    rounded_s = latencies_s()
    with patch.object(tokens, "_CONTEXT_BITS", 64):
        exact_s = latencies_s()
    error, bias = abs(rounded_s / exact_s - 1), rounded_s.mean() / exact_s.mean() - 1
    print(f"Latency of 500 requests: {error.mean():.3%} off, and their mean {bias:+.3%}")


def seeds() -> None:
    """How far the highest load depends on the seed."""
    for requests in (1000, 10_000):
        found = (npusim.capacity("weave", {"requests": requests, "seed": at}) for at in range(8))
        loads = np.array([each.summary["schedulers"]["layerweaver"]["load"] for each in found])
        print(f"{requests:,} requests: {loads.mean():.3f} ± {loads.std(ddof=1) / loads.mean():.1%}")


if __name__ == "__main__":
    for check in (queue, trace, errors, seeds):
        if check.__name__ in (sys.argv[1:] or [check.__name__]):
            check()
