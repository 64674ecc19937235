"""Words and units for the columns of a sweep's table."""

import re
from collections.abc import Mapping
from typing import Any

from npusim.report.words import is_missing, number, unit_of

_WORDS = {
    "throughput_per_s": "requests per second",
    "tokens_per_s": "tokens per second",
    "latency_mean_s": "mean latency",
    "latency_p99_s": "p99 latency",
    "stp": "system throughput (STP)",
    "antt": "mean slowdown (ANTT)",
    "power_w": "power",
    "area_mm2": "area (mm²)",
    "mac_utilization": "MAC utilization",
    "dram_busy": "DRAM busy",
    "matrix_busy": "array busy",
    "accuracy.protected": "accuracy",
    "accuracy.unprotected": "accuracy, unprotected",
    "accuracy.sdc_protected": "SDC rate",
    "accuracy.sdc_unprotected": "SDC rate, unprotected",
    "chips.yield": "yield",
}
_FRACTION = re.compile(
    r"^idle\.|(_busy|utilization|miss_rate|_share|coverage|protected|accuracy\.(clean|detected)"
    r"|false_alarms|\.yield|\.floor)$"
)
# These have the unit of the figure that they describe.
_OF_A_FIGURE = re.compile(r"(_low|_high|_ci95|\.(min|median|max|mean|std))+$")
_OF_A_STREAM = re.compile(r"streams\.(\d+)\.(.+)")
# What a report plots where it varies, most telling first.
_HEADLINES = (
    *("chips.yield", "accuracy.protected", "accuracy.sdc_protected", "stp", "tokens_per_s"),
    *("throughput_per_s", "latency_p99_s", "power_w", "mac_utilization", "dram_busy", "area_mm2"),
)
_NOT_SPEED = ("npu.faults", "npu.name", "npu.sources", "npu.energy", "npu.area", "npu.fit")
CHIPS_DIFFER = (
    "The chips differ. STP and slowdown are measured against each chip's own standalone times, so "
    "they show how well it is shared, and not how fast it is: compare requests per second and "
    "latency for that."
)


def changes_speed(key: str) -> bool:
    """Whether this key of a study is part of the chip that standalone times are taken on."""
    return key.partition(".")[0] == "npu" and not key.startswith(_NOT_SPEED)


def unit_of_column(name: str, key_units: Mapping[str, str | None]) -> str:
    if name in key_units:
        return key_units[name] or ""
    figure = _OF_A_FIGURE.sub("", name)
    return "%" if _FRACTION.search(figure) else unit_of(figure)


def cell_text(value: Any, name: str, key_units: Mapping[str, str | None]) -> str:
    unit = unit_of_column(name, key_units)
    if name in key_units and not unit and isinstance(value, float) and not is_missing(value):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    return number(value, unit)


def title_of(name: str, stream_names: Mapping[int, str]) -> str:
    """Such as `resnet50: p99 latency`. A column without words of its own keeps its name."""
    match = _OF_A_STREAM.fullmatch(name)
    if match is None or match[2] not in _WORDS:
        return _WORDS.get(name, name)
    return f"{stream_names.get(int(match[1]), f'stream {match[1]}')}: {_WORDS[match[2]]}"


def headline_columns(columns: Any) -> list[str]:
    """Alone, a stream's STP says little: it is measured against the same chip."""
    names, shares = list(columns), "streams.1.name" in columns
    return [
        name
        for figure in _HEADLINES
        for name in names
        if (shares if name == figure == "stp" else name == figure)
        or (figure != "stp" and (match := _OF_A_STREAM.fullmatch(name)) and match[2] == figure)
    ]
