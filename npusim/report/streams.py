"""Gives each stream the same colour in every figure."""

from typing import TYPE_CHECKING, Any, NamedTuple

from npusim.report.style import GREY, fill, label

if TYPE_CHECKING:
    from npusim.study.result import Result

MOST_SHOWN = 16


class Series(NamedTuple):
    label: str
    names: list[str]
    fill: dict[str, Any]


def stream_series(result: "Result") -> list[Series]:
    """One for each stream. Past `MOST_SHOWN`, the rest share one."""
    names = [stream["name"] for stream in result.summary["streams"]]
    shown, rest = names[:MOST_SHOWN], names[MOST_SHOWN:]
    labels = [label(name) for name in shown]
    if len(set(labels)) < len(labels):  # shortening made two alike
        labels = [f"{index}: {each}" for index, each in enumerate(labels)]
    series = [Series(labels[index], [name], fill(index)) for index, name in enumerate(shown)]
    others = Series(f"{len(rest)} more", rest, {"facecolor": GREY, "linewidth": 0})
    return [*series, others] if rest else series
