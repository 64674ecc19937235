"""A search for the highest load, and MLPerf's scenarios, as text."""

import textwrap
from typing import Any

from npusim.report.export.text import table_text
from npusim.report.words import cells, number, printable

_AT_THE_LIMIT = (
    *("parallel", "rate_per_s", "latency_p50_s", "latency_p99_s", "time_to_first_token_p99_s"),
    *("deadline_s", "deadline_miss_rate"),
)
_SCENARIOS = (
    *("single_stream_p90_s", "multi_stream_p99_s", "server_queries_per_s", "server_deadline_s"),
    *("server_first_token_deadline_s", "server_token_deadline_s"),
    *("offline_samples_per_s", "offline_tokens_per_s"),
)
WHAT_LOAD_IS = (
    "Load is requests a second × standalone time, summed over the streams. With random arrivals, "
    "another `seed` moves the answer by a few percent."
)


def capacity_text(summary: dict[str, Any]) -> str:
    notes = [WHAT_LOAD_IS, *summary["notes"], summary["silicon"]]
    return _text(headline(summary), limit_rows(summary), notes, left=2)


def scenarios_text(summary: dict[str, Any]) -> str:
    streams = summary["streams"]
    shown = [key for key in _SCENARIOS if any(row.get(key) is not None for row in streams)]
    rows = [
        {"stream": each["name"], **cells(dict.fromkeys(shown) | each, shown)} for each in streams
    ]
    title = f"{summary['npu']}: MLPerf's scenarios, each stream alone"
    return _text(title, rows, [*summary["notes"], summary["silicon"]])


def _text(title: str, rows: list[dict[str, str]], notes: list[str], left: int = 1) -> str:
    remarks = "\n".join(textwrap.fill(printable(note), 100) for note in notes)
    return "\n\n".join(filter(None, [printable(title), table_text(rows, left), remarks]))


def headline(summary: dict[str, Any]) -> str:
    share = f"{summary['percentile']:g}%"
    return (
        f"{summary['npu']}: the highest load at which {share} of each stream's requests are on time"
    )


def limit_rows(summary: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "scheduler": name if at == 0 else "",
            "stream": stream.get("stream", ""),
            "load": number(found["load"]) if at == 0 else "",
            **cells(stream, _AT_THE_LIMIT),
        }
        for name, found in summary["schedulers"].items()
        for at, stream in enumerate(found["streams"] or [{}])
    ]
