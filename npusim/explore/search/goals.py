"""What a study says under `search`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from npusim.base import units
from npusim.base.errors import InputError, Key, under_key
from npusim.base.spec import Count, Spec, Whole, as_list
from npusim.results.labels import unit_of

MAX_SEARCH_POINTS = 10_000
MAX_OBJECTIVES = 8

Columns = Annotated[tuple[str, ...], BeforeValidator(lambda given: as_list(given) or ())]


class Bounds(Spec):
    """Each is a number, or a quantity in the figure's own unit. Both ends are allowed."""

    min: Any = None
    """The least that is acceptable."""
    max: Any = None
    """The most that is acceptable."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        return self


class Term(NamedTuple):
    """A column, signed so that low is good."""

    column: str
    sign: int
    limit: float = 0.0


class Search(Spec):
    """Objectives and constraints name columns of a sweep's table."""

    space: dict[str, Any] | None = None
    """Keys and their values, as under `sweep`; by default, the study's `sweep`."""
    minimize: Columns = ()
    """Figures that should be low, such as `area_mm2`."""
    maximize: Columns = ()
    """Figures that should be high, such as `streams.0.throughput_per_s`."""
    constraints: dict[str, Bounds] = Field({})
    """By figure, such as `{power_w: {max: 20 W}}`."""
    points: Annotated[Count, Field(le=MAX_SEARCH_POINTS)] = 100
    """How many points to simulate. A space with no more than this is enumerated."""
    round: Annotated[Count, Field(le=MAX_SEARCH_POINTS)] = 8
    """Points that are chosen together, and so can run at the same time."""
    seed: Whole = 0
    """Fixes the search's choices."""

    @model_validator(mode="after")
    def _has_objectives(self) -> Self:
        named = [*self.minimize, *self.maximize]
        if not named:
            raise ValueError("name a figure to `minimize` or to `maximize`")
        if len(set(named)) < len(named):
            raise ValueError("a figure is named twice as an objective")
        if len(named) > MAX_OBJECTIVES:
            raise ValueError(f"{len(named)} objectives is past the limit of {MAX_OBJECTIVES}")
        return self

    @property
    def figures(self) -> dict[str, Key]:
        """Each that it names, and where."""
        return {
            name: ("search", section, name if section == "constraints" else at)
            for section in ("minimize", "maximize", "constraints")
            for at, name in enumerate(getattr(self, section))
        }

    @property
    def objectives(self) -> Sequence[Term]:
        return [*(Term(x, 1) for x in self.minimize), *(Term(x, -1) for x in self.maximize)]

    def limits(self, key_units: Mapping[str, str | None]) -> Sequence[Term]:
        terms = []
        for column, bounds in self.constraints.items():
            unit = key_units.get(column) or ("/s" if column.endswith("_per_s") else unit_of(column))
            for end, sign, given in (("min", -1, bounds.min), ("max", 1, bounds.max)):
                if given is not None:
                    with under_key("constraints", column, end):
                        terms.append(Term(column, sign, sign * _amount(given, unit)))
        return terms


def _amount(given: Any, unit: str) -> float:
    if isinstance(given, int | float) and not isinstance(given, bool) and abs(given) < 1e300:
        return float(given)
    if not unit:
        raise InputError(f"expected a plain number, not {given!r:.60}")
    try:
        return units.parse(given, unit)
    except ValueError as error:
        raise InputError(str(error)) from None
