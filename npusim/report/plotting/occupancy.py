"""What each engine and the weight buffer held over time, from the recorded tasks."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from npusim.report.words import PART_LABELS
from npusim.results.result import ResultData


class Recorded(NamedTuple):
    """One chip's figures and tables."""

    summary: dict[str, Any]
    tasks: pd.DataFrame
    fetches: pd.DataFrame
    buffers: pd.DataFrame


def recorded_chips(result: ResultData) -> dict[str, Recorded]:
    """By name, the first chip of each kind."""
    summary, tables = result.summary, [result.tables[x] for x in ("tasks", "fetches", "buffers")]
    if not (kinds := summary.get("system", {}).get("chips")):
        return {summary["npu"]: Recorded(summary, *tables)}
    return {x["name"]: Recorded(x, *(y[y["chip"] == x["name"]] for y in tables)) for x in kinds}


def working_spans(chip: Recorded) -> pd.DataFrame:
    """When it fetches or runs a task, with each moment put down to one stream."""
    columns = ["stream", "start_s", "end_s"]
    spans = pd.concat([chip.tasks[columns], chip.fetches[columns]]).sort_values("start_s")
    spans["start_s"] = np.maximum(spans["start_s"], spans["end_s"].cummax().shift(fill_value=0))
    return spans[spans["end_s"] > spans["start_s"]]


def part_spans(chip: Recorded) -> dict[str, pd.DataFrame]:
    """For each lane of the timeline, by its label: rows with a `stream`, `start_s` and `end_s`."""
    summary, tasks, fetches, buffers = chip

    def lasting(rows: pd.DataFrame, length: str) -> pd.DataFrame:
        return rows.assign(end_s=np.minimum(rows["end_s"], rows["start_s"] + rows[length]))

    parts = list(summary["idle"])
    engines = [part for part in parts if part in ("matrix", "vector", *tasks["engine"].unique())]
    lanes = {part: lasting(tasks[tasks["engine"] == part], "compute_s") for part in engines}
    if "buffer" in parts:
        lanes["buffer access"] = lasting(tasks[tasks["buffer_s"] > 0], "buffer_s")
    memories = fetches.get("memory", pd.Series("dram", fetches.index))  # 0.1.0 had only DRAM
    for memory in (part for part in parts if f"{part}_bytes" in summary):
        lanes[f"{PART_LABELS[memory]} fetch"] = fetches[memories == memory]
    if len(spills := lasting(tasks[tasks["spill_bytes"] > 0], "spill_s")):
        lanes["DRAM spill"] = spills.assign(bytes=spills["spill_bytes"])
    if "units" not in buffers or buffers["units"].isna().all():
        return lanes
    # Only `tasks` has scrubs and self-tests, and only `buffers` has streams that never ran.
    places = pd.concat(
        [x[["stream", "units"]].drop_duplicates() for x in (buffers, tasks) if "units" in x]
    )
    found = {}
    for each in summary.get("partitions") or [summary | {"units": buffers["units"].iloc[0]}]:
        streams = places["stream"][places["units"] == each["units"]]
        for label, spans in lanes.items():
            has_part = label != "buffer access" or "buffer" in each["idle"]
            if has_part and (len(streams) or label == "matrix"):  # one lane shows an unused core
                found[f"{each['units']}: {label}"] = spans[spans["stream"].isin(streams)]
    return found


def buffer_fill(chip: Recorded) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each stream's times and bytes held, to be joined by straight lines.

    Bytes flow in while they are fetched, and leave at once when their last user ends.
    """
    (_, tasks, fetches, buffers), fills = chip, {}
    freeing = tasks[tasks["released_bytes"] > 0].sort_values("end_s")
    kept = dict(buffers[["stream", "kept_bytes"]].to_numpy())
    kept |= {name: 0 for name in fetches["stream"].unique() if name not in kept}  # a scrub
    for stream, kept_bytes in kept.items():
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


def busy_shares(spans: pd.DataFrame, edges_s: np.ndarray) -> np.ndarray:
    """The share of each interval between `edges_s` that the spans cover."""

    def elapsed_s(times_s: np.ndarray) -> np.ndarray:
        """At each edge, the time since each of these moments that has passed, added up."""
        times_s = np.sort(times_s - edges_s[0])
        passed = times_s.searchsorted(edges_s - edges_s[0])
        return passed * (edges_s - edges_s[0]) - np.append(0.0, times_s.cumsum())[passed]

    covered_s = elapsed_s(spans["start_s"].to_numpy()) - elapsed_s(spans["end_s"].to_numpy())
    return np.diff(covered_s) / np.diff(edges_s)


def mean_levels(times_s: np.ndarray, levels: np.ndarray, edges_s: np.ndarray) -> np.ndarray:
    """The mean, in each interval between `edges_s`, of the line through these points."""
    areas = np.append(0.0, (np.diff(times_s) * (levels[1:] + levels[:-1]) / 2).cumsum())
    last = times_s.searchsorted(edges_s, side="right") - 1
    since = (edges_s - times_s[last]) * (levels[last] + np.interp(edges_s, times_s, levels)) / 2
    return np.diff(areas[last] + since) / np.diff(edges_s)
