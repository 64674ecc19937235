"""What the summary says of a system of several chips."""

from typing import Any

import numpy as np

from npusim.engine.idle import BUSY
from npusim.results.run import Run, StreamRun


def system_figures(run: Run) -> dict[str, Any]:
    if run.pools:
        return {f"{name}_chips": _pool(each) for name, each in run.pools.items()}
    return _wiring(run)


def _wiring(run: Run) -> dict[str, Any]:
    """Of the largest replicas."""
    link = run.streams[0].workload.npu.link_in_use
    largest = max(each.spread.layout.replica_npus for each in run.streams if each.spread)
    if not link or (joined := link.slice_npus(largest, run.npus)) == 1:
        return {"slices": run.npus}
    shape = " × ".join(map(str, link.sides(joined)))
    return {"slices": run.npus // joined, "topology": link.wiring(joined), "shape": shape}


def _pool(run: Run) -> dict[str, Any]:
    busy = np.array(run.history.shares) @ run.ledger.spent_ps[..., BUSY] / max(1, run.makespan_ps)
    shares = {
        f"{part.name}_busy": each for part, each in zip(run.parts, busy.tolist(), strict=True)
    }
    return {"npus": run.npus, **_wiring(run), **shares}


def layout_figures(stream: StreamRun) -> dict[str, Any]:
    if not (spread := stream.spread):
        return {}
    prompts = {"prompt_parallel": dict(spread.prompts.layout)} if spread.prompts else {}
    return {"parallel": dict(spread.layout), **prompts, "chip_weight_bytes": spread.weight_bytes}


def system_notes(run: Run) -> list[str]:
    """Of chips that the study leaves without work."""
    notes = []
    for stream in run.streams:
        if not (spread := stream.spread):
            continue
        layout, at_once = spread.layout, stream.served.load.concurrency
        if (working := max(spread.replicas, spread.in_step)) < layout.data:
            notes.append(
                f"{stream.name} has work for only {working} of its {layout.data} replicas: raise "
                "`batch` or `concurrency`, or give it `arrivals`."
            )
        if at_once < layout.pipeline:
            shares_requests = spread.in_step > 1 and stream.batch % layout.data == 0
            clients = layout.pipeline * (1 if shares_requests else layout.data)
            notes.append(
                f"{stream.name} has {layout.pipeline} stages and only {at_once} in flight to fill "
                f"them with: raise `concurrency` to {clients}."
            )
    return notes
