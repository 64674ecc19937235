"""What each engine and the weight buffer held over time, from the recorded tasks."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from npusim.study.result import Result


def engine_spans(result: "Result") -> dict[str, pd.DataFrame]:
    """For matrix, vector, fetch and spill: rows with a `stream`, a `start_s` and an `end_s`."""
    tasks = result.tasks

    def lasting(rows: pd.DataFrame, length: str) -> pd.DataFrame:
        return rows.assign(end_s=np.minimum(rows["end_s"], rows["start_s"] + rows[length]))

    spills = lasting(tasks[tasks["spill_bytes"] > 0], "spill_s")
    return {
        "matrix": lasting(tasks[tasks["engine"] == "matrix"], "compute_s"),
        "vector": lasting(tasks[tasks["engine"] == "vector"], "compute_s"),
        "fetch": result.tables["fetches"],
        "spill": spills.assign(bytes=spills["spill_bytes"]),
    }


def buffer_fill(result: "Result") -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each stream's times and bytes held, to be joined by straight lines.

    Bytes flow in while they are fetched, and leave at once when their last user ends.
    """
    fills, tasks, fetches = {}, result.tasks, result.tables["fetches"]
    freeing = tasks[tasks["released_bytes"] > 0].sort_values("end_s")
    for stream, kept_bytes in result.tables["buffers"][["stream", "kept_bytes"]].to_numpy():
        own, freed = fetches[fetches["stream"] == stream], freeing[freeing["stream"] == stream]
        edges_s = np.append(0.0, own[["start_s", "end_s"]].to_numpy(float).ravel())
        fetched = np.repeat(np.append(0.0, own["bytes"].cumsum()), 2)[:-1]
        # Each release gives two points: one just before it, and one just after.
        ends_s = freed["end_s"].to_numpy(float)
        times_s = np.concatenate([edges_s, np.repeat(ends_s, 2)])
        steps = np.zeros(len(times_s))
        steps[len(edges_s) + 1 :: 2] = freed["released_bytes"]
        order = np.argsort(times_s, kind="stable")
        held = np.interp(times_s[order], edges_s, fetched) - steps[order].cumsum()
        fills[stream] = times_s[order], kept_bytes + held.clip(0)
    return fills
