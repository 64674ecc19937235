"""What `npusim.run` returns."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame


class LazyTables(Mapping[str, "DataFrame"]):
    """Each table is made when it is first asked for."""

    def __init__(self, makers: Mapping[str, Callable[[], "DataFrame"]]) -> None:
        self._makers, self._made = makers, dict[str, "DataFrame"]()

    def __getitem__(self, name: str) -> "DataFrame":
        if name not in self._made:
            self._made[name] = self._makers[name]()
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class Result:
    """One run's figures, tables and plots."""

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

    @property
    def study(self) -> dict[str, Any]:
        """The resolved study, with every default filled in."""
        return self._study()

    @property
    def requests(self) -> "DataFrame":
        return self.tables["requests"]

    @property
    def tasks(self) -> "DataFrame":
        return self.tables["tasks"]
