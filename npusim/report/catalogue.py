"""The figures and report sections that the modules of `report/sections` declare.

Both are drawn from `result.study`, `result.summary` and `result.tables` alone, so that a saved
folder gives the same ones as the run did.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple

from npusim.base.errors import InputError
from npusim.report.pages.page import Block
from npusim.report.style import Figure, styled
from npusim.results.result import ResultData

Plot = Callable[..., Figure]
Blocks = Callable[[ResultData], Iterable[Block]]


class Declared(NamedTuple):
    order: int
    title: str
    needs: tuple[str, ...]
    blocks: Blocks


declared_plots: dict[str, Plot] = {}
declared_sections: list[Declared] = []


def plot(*needs: str) -> Callable[[Plot], Plot]:
    """Makes `plot_NAME(result, ...)` a method of `Result`. It needs the tables named."""

    def declare(draw: Plot) -> Plot:
        @wraps(draw)
        def in_style(result: ResultData, *args: Any, **options: Any) -> Figure:
            for table in needs:
                if not result.has(table):
                    raise InputError(f"{draw.__name__} needs a `{table}` table; this run has none")
            with styled():
                return draw(result, *args, **options)

        declared_plots[draw.__name__] = in_style
        return in_style

    return declare


def section(title: str, order: int, needs: Iterable[str] = ()) -> Callable[[Blocks], Blocks]:
    """Adds a section, which is left out if a table is missing or empty, or if it yields nothing."""

    def declare(blocks: Blocks) -> Blocks:
        declared_sections.append(Declared(order, title, tuple(needs), blocks))
        return blocks

    return declare
