"""Looks for a space's Pareto front, simulating only some of its points."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim.base.documents import Document
from npusim.base.errors import InputError, require, under_key
from npusim.base.spec import validate
from npusim.explore.execution.dispatch import check_workers
from npusim.explore.execution.evaluation import ERROR, Row
from npusim.explore.search.figure_names import FigureNames
from npusim.explore.search.goals import Search, Term
from npusim.explore.search.proposals import Proposer, Score
from npusim.explore.sweep.designs import Designs, section_of
from npusim.explore.sweep.point_table import PointTable
from npusim.explore.sweep.run import Exploration, Folder, point_at
from npusim.explore.sweep.space import Sample, grid_size, varied_keys
from npusim.results.pareto import on_front
from npusim.results.sweep_folder import FRONT
from npusim.study.loading import StudySource, open_study

if TYPE_CHECKING:
    from pandas import DataFrame


def search(
    study: StudySource,
    settings: Mapping[str, Any] | None = None,
    *,
    out: Folder = None,
    jobs: int | None = None,
    dask: Any = None,
    report: bool = True,
) -> "DataFrame":
    """The points that were simulated, as `sweep` gives them, with two more columns.

    `feasible` says whether a point meets the constraints, and `pareto` whether it is on the
    front of those that do. The arguments are those of `sweep`, for a study with a `search`.
    """
    with searched(open_study(study, settings), out, jobs, dask, report) as found:
        return found.frame()


@dataclass
class Findings(Exploration):
    command = "search"
    objectives: Sequence[Term] = ()
    limits: Sequence[Term] = ()
    named: Mapping[str, str] = field(default_factory=dict)
    """Figures that name their stream, with the columns that they repeat."""

    def score(self, row: Row) -> Score | None:
        figures: list[Any] = [row.get(term.column) for term in (*self.objectives, *self.limits)]
        if ERROR in row or not all(isinstance(x, int | float) and isfinite(x) for x in figures):
            return None
        return Score(
            [term.sign * row[term.column] for term in self.objectives],
            [term.sign * row[term.column] for term in self.limits],
        )

    def _is_feasible(self, score: Score | None) -> bool:
        pairs = zip(score.bounded, self.limits, strict=True) if score else ()
        return score is not None and all(figure <= term.limit for figure, term in pairs)

    def table(self) -> PointTable:
        runs = super().table()
        scores = [self.score(row) for row in runs.rows()]
        feasible = np.array([self._is_feasible(each) for each in scores], bool)
        pareto, costs = feasible.copy(), [x.costs for x in scores if x and self._is_feasible(x)]
        pareto[feasible] = on_front(np.array(costs)) if costs else ()

        def rows() -> Iterator[Row]:
            for row, *flags in zip(runs.rows(), feasible.tolist(), pareto.tolist(), strict=True):
                named = {name: row.get(column) for name, column in self.named.items()}
                yield row | dict(zip(("feasible", "pareto"), flags, strict=True)) | named

        added = [name for name in self.named if name not in runs.columns]
        first = *self.keys, "feasible", "pareto", *added
        return PointTable([*first, *runs.columns[len(self.keys) :]], rows)

    def front(self) -> PointTable:
        """Best first, by the first objective."""
        table, (column, sign, _) = self.table(), self.objectives[0]
        rows = sorted((x for x in table.rows() if x["pareto"]), key=lambda x: sign * x[column])
        return PointTable(table.columns, lambda: rows)

    @property
    def files(self) -> list[str]:
        return [*super().files, FRONT]

    def _aims(self) -> dict[str, Any]:
        return {
            "objectives": {x.column: "min" if x.sign > 0 else "max" for x in self.objectives},
            "constraints": [
                [x.column, "max" if x.sign > 0 else "min", x.sign * x.limit] for x in self.limits
            ],
        }

    def _write_tables(self, folder: Path, report: bool) -> None:
        super()._write_tables(folder, report)
        self.front().write(folder / FRONT)


@contextmanager
def searched(
    document: Document, out: Folder, jobs: int | None, dask: Any, report: bool
) -> Iterator[Findings]:
    """Runs the search, and holds its folder while the caller reads the points."""
    check_workers(jobs, dask)
    require("optuna", "search")
    with document.blamed():
        designs, goal, limits = _read(document)
        designs.check()
        names = FigureNames(designs, goal)
    total = int(min(goal.points, grid_size(designs.axes)))
    sample = Sample(points=goal.points, seed=goal.seed)
    proposer = Proposer(designs.axes, len(goal.objectives), [x.limit for x in limits], sample)
    folder = None if out is None else Path(out)
    found = Findings(document, designs, folder, total, report)
    columns = {name: designs.column_of(name, key) for name, key in goal.figures.items()}
    found.named = {name: column for name, column in columns.items() if name != column}
    found.objectives, found.limits = (
        [term._replace(column=columns[term.column]) for term in terms]
        for terms in (goal.objectives, limits)
    )
    with found.opened(jobs, dask, min(goal.round, total)):
        with found.running("Searching") as tick:
            _run_rounds(found, proposer, names, goal.round, tick)
        yield found


def _read(document: Document) -> tuple[Designs, Search, Sequence[Term]]:
    given = section_of(document, "search")
    with under_key("search"):
        goal = validate(Search, given)
    if goal.space:
        designs = Designs(document, goal.space, ("search", "space"))
    elif document.data.get("sweep"):
        designs = Designs(document, varied_keys(section_of(document, "sweep")), ("sweep",))
    else:
        raise InputError("say which keys to vary, under `space`", key=("search",))
    with under_key("search"):
        return designs, goal, goal.limits({each.key: each.unit for each in designs.keys})


def _run_rounds(
    found: Findings, proposer: Proposer, names: FigureNames, size: int, tick: Callable[[], None]
) -> None:
    dispatcher = found.dispatcher

    def check_and_tick() -> None:
        if not names.are_checked:
            with found.document.blamed():
                names.check(dispatcher.store.columns())
        tick()

    # A whole round is always proposed, so that a longer search starts with the same points.
    while chosen := proposer.propose(size)[: found.total - dispatcher.listed]:
        before = dispatcher.listed
        dispatcher.run((point_at(found.designs, place) for place in chosen), check_and_tick)
        for place, (cells, row) in zip(chosen, dispatcher.store.rows(before), strict=True):
            row = (row or {}) | dict(zip(found.keys, cells, strict=True))
            proposer.tell(place, found.score(row))
