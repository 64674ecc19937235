"""A run's study, summary and tables: all that a report is drawn from."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from npusim.base.errors import InputError, unknown_name
from npusim.results.frames import with_labels

if TYPE_CHECKING:
    from pandas import DataFrame


class LazyTables(Mapping[str, "DataFrame"]):
    """Each table is made when it is first asked for."""

    def __init__(self, makers: Mapping[str, Callable[[], "DataFrame"]]) -> None:
        self._makers, self._made = dict(makers), dict[str, "DataFrame"]()

    def add(self, name: str, table: Any) -> None:
        """Adds or replaces a DataFrame, or a function that makes one. It is saved as NAME.csv."""
        if not re.fullmatch(r"\w[\w-]*", name):
            raise InputError(f"a table's name is letters, digits, _ and -, not {name!r}")
        self._makers[name] = lambda: with_labels(table() if callable(table) else table)
        self._made.pop(name, None)

    def __getitem__(self, name: str) -> "DataFrame":
        if name not in self._makers:
            raise KeyError(unknown_name("table", name, self))
        if name not in self._made:
            self._made[name] = self._makers[name]()
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __repr__(self) -> str:
        return f"<tables: {', '.join(self)}>"


class ResultData:
    """The same whether it comes from a run or from a saved folder."""

    def __init__(
        self,
        study: Callable[[], dict[str, Any]],
        summary: dict[str, Any],
        tables: Mapping[str, Callable[[], "DataFrame"]],
    ) -> None:
        self._study = study
        self.summary = summary
        """The dict that `--json` prints."""
        self.tables = LazyTables(tables)
        """Every table, by name, as a DataFrame."""

    @cached_property
    def study(self) -> dict[str, Any]:
        """The resolved study, with every default filled in."""
        return self._study()

    @property
    def requests(self) -> "DataFrame":
        """One row for each request that completed or failed."""
        return self.tables["requests"]

    @property
    def tasks(self) -> "DataFrame":
        """One row for each of the first `recorded_tasks` tasks."""
        return self.tables["tasks"]

    def has(self, table: str) -> bool:
        """Whether this table exists and has rows."""
        return table in self.tables and not self.tables[table].empty
