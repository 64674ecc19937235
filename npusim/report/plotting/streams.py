"""Gives each stream the same colour in every figure."""

from typing import Any, NamedTuple

from npusim.report.style import GREY, fill, labels
from npusim.results.result import ResultData

MOST_SHOWN = 16


class Series(NamedTuple):
    label: str
    names: list[str]
    fill: dict[str, Any]


def stream_series(result: ResultData, with_upkeep: bool = False) -> list[Series]:
    """One for each stream and, if asked, each scrub and self-test.

    Past `MOST_SHOWN`, the rest share one.
    """
    listed = [
        *result.summary["streams"],
        *(result.summary.get("upkeep", ()) if with_upkeep else ()),
    ]
    names = [each["name"] for each in listed]
    shown, rest = names[:MOST_SHOWN], names[MOST_SHOWN:]
    series = [Series(text, [shown[at]], fill(at)) for at, text in enumerate(labels(shown))]
    others = Series(f"{len(rest)} more", rest, {"facecolor": GREY, "linewidth": 0})
    return [*series, others] if rest else series
