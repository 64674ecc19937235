"""The report of one run."""

from collections.abc import Iterator

from npusim.report.catalogue import Declared
from npusim.report.pages.page import Block, render_page
from npusim.report.sections import sections
from npusim.report.words import count, number
from npusim.results.result import ResultData

_MOST_NAMES = 3


def run_page(result: ResultData) -> str:
    summary = result.summary
    names = [stream["name"] for stream in summary["streams"]]
    streams = " + ".join(names) if len(names) <= _MOST_NAMES else count(len(names), "stream")
    subtitle = (
        f"Scheduled by {summary['scheduler']} · {number(summary['makespan_s'], 's')} simulated · "
        f"{count(summary['tasks'], 'task')} · seed {result.study['seed']}"
    )
    present = [each for each in sections() if all(map(result.has, each.needs))]
    parts = [(each.title, _blocks(each, result)) for each in present]
    return render_page(f"{streams} on {summary['npu']}", subtitle, parts)


def _blocks(declared: Declared, result: ResultData) -> Iterator[Block]:
    yield from declared.blocks(result)
