"""A table of clock and error rates against the supply voltage."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from npusim.base.errors import InputError
from npusim.base.spec import Fraction, Spec, as_list, resolve_path, validate
from npusim.base.units import Hertz, Volts, exact
from npusim.hardware.fault_rates import Rate
from npusim.hardware.faults import SITES, FaultProfile

MAX_OPERATING_POINTS = 10_000
Supply = Annotated[Volts, Field(gt=0, le=100), AfterValidator(lambda v: round(v, 9))]
Domain = Literal["logic", "buffer", "dram"]
_OTHER_NAMES = {"supply": ("voltage", "vdd"), "clock": ("frequency", "freq"), "buffer": ("sram",)}
_HEADER_UNITS = {"supply": ("V", "mV"), "clock": ("Hz", "kHz", "MHz", "GHz")}
_AMOUNT = re.compile(r"[+-]?[.,]?\d[\d.,' ]*([eE][+-]?\d+)?\s*(%|‰|pp[mb]|\w?Hz|m?V)?")
_RATE_UNITS = {"": 1, "%": 100, "pct": 100, "‰": 1000, "ppm": 10**6, "ppb": 10**9}
_RATE_SPELLINGS = {x + unit: unit for x in ("", "rate", "ber") for unit in _RATE_UNITS}
# No nearest name is suggested, since renaming `clock (ns)` to `clock` would change its meaning.
_COLUMNS = (
    "the columns are `supply` in V or mV, `clock` as a frequency such as `clock (MHz)`, and "
    f"{', '.join(SITES)} as probabilities, bare or in %, ‰, ppm or ppb. Convert any other "
    "unit's numbers before you rename its column"
)


class OperatingPoint(Spec):
    """One row of the table. Each rate is a profile's `rate` at that site."""

    supply: Supply
    """The voltage."""
    clock: Annotated[Hertz, Field(ge=1e3, le=1e12)] | None = None
    """It replaces the NPU's."""
    pe: Fraction | None = None
    """The probability that one write of a partial sum is corrupted."""
    vector: Fraction | None = None
    """The probability that one result of the vector engine is corrupted."""
    buffer: Fraction | None = None
    """The probability that a bit of the buffer is wrong when it is read."""
    dram: Fraction | None = None
    """The same in DRAM."""
    flash: Fraction | None = None
    """The same in flash."""


def _points(given: Any) -> Any:
    """A file's rows are read at once, so that a saved study holds them."""
    return _read_points(resolve_path(fspath(given))) if isinstance(given, str | PathLike) else given


class Voltage(Spec):
    """The supply sets the clock, the error rates and the energy."""

    table: Annotated[
        tuple[OperatingPoint, ...],
        Field(min_length=1, max_length=MAX_OPERATING_POINTS),
        BeforeValidator(_points),
    ]
    """Rows, or a CSV file of them. Between rows the clock is linear, and rates are log-linear."""
    supply: Supply | None = None
    """Within the table; by default, the nominal."""
    nominal: Supply | None = None
    """The supply at which `energy` holds; by default, the table's highest."""
    powers: Annotated[tuple[Domain, ...], BeforeValidator(as_list)] = ("logic", "buffer")
    """Any of `logic`, `buffer` and `dram`. Their dynamic energy follows the square of the supply,
    and their leakage the supply."""

    @field_validator("table")
    @classmethod
    def _ascending(cls, table: tuple[OperatingPoint, ...]) -> tuple[OperatingPoint, ...]:
        for name in ("clock", *SITES):
            if len({getattr(row, name) is None for row in table}) > 1:
                raise ValueError(f"give `{name}` in every row, or in none")
        if len({row.supply for row in table}) < len(table):
            raise ValueError("two rows have the same supply")
        return tuple(sorted(table, key=lambda row: row.supply))

    @model_validator(mode="after")
    def _within_the_table(self) -> Self:
        low, high = self.table[0].supply, self.table[-1].supply
        if not low <= self.volts <= high:
            cause = f"{self.volts:g} V is outside the table, which runs from {exact(low, 'V')} to "
            raise InputError(
                cause + exact(high, "V"), key=("supply" if self.supply else "nominal",)
            )
        return self

    @property
    def volts(self) -> float:
        return self.supply or self.nominal or self.table[-1].supply

    @property
    def ratio(self) -> float:
        return self.volts / (self.nominal or self.table[-1].supply)

    @property
    def clock_ratio(self) -> float:
        """Over the clock at the nominal supply, or at the nearest that the table has."""
        low, high = self.table[0].supply, self.table[-1].supply
        nominal = self.model_copy(update={"supply": min(max(self.nominal or high, low), high)})
        return (self.at_supply("clock") or 1) / (nominal.at_supply("clock") or 1)

    def at_supply(self, column: str) -> float | None:
        """None if the table has no such column. A rate is linear beside a row that has 0."""
        at = bisect_left([row.supply for row in self.table], self.volts)
        below, above = self.table[max(0, at - 1)], self.table[at]
        first, second = getattr(below, column), getattr(above, column)
        if first is None or above.supply == self.volts:
            return second
        share = (self.volts - below.supply) / (above.supply - below.supply)
        if column != "clock" and first and second:
            return float(first * (second / first) ** share)
        return float(first + share * (second - first))

    def profiles(self, given: Sequence[FaultProfile]) -> Iterator[FaultProfile]:
        """Those whose rate is `voltage` get the table's. A column that none takes gives flips."""
        rates = {site: rate for site in SITES if (rate := self.at_supply(site)) is not None}
        taken = {each.site for each in given if each.rate.voltage}
        added = [
            FaultProfile(site=x, rate=Rate(value=0, voltage=True)) for x in rates if x not in taken
        ]
        for number, profile in enumerate([*given, *added]):
            if not profile.rate.voltage:
                yield profile
                continue
            if profile.site not in rates:
                cause = f"the table under `voltage` has no column {profile.site!r}"
                raise InputError(cause, key=("faults", number, "rate"))
            own = profile.rate.model_copy(update={"value": rates[profile.site]})
            yield profile.model_copy(update={"rate": own})


def _read_points(path: Path) -> list[OperatingPoint]:
    """A unit stands in each cell, or in the header as in `clock_mhz`. A bare supply is in volts."""
    from npusim.base.numerals import is_number
    from npusim.base.tables import column_key, read_table
    from npusim.base.unread_columns import refuse_scaled_rates

    meanings = {
        column_key(spelling + unit): (name, _RATE_SPELLINGS.get(unit, unit))
        for name in OperatingPoint.model_fields
        for spelling in (name, *_OTHER_NAMES.get(name, ()))
        for unit in ("", *_HEADER_UNITS.get(name, _RATE_SPELLINGS))
    }
    table = read_table(path, ["supply"], aliases={key: x[0] for key, x in meanings.items()})
    refuse_scaled_rates(table.sheet, (x for x in table.sheet.head if x[0] < table.header[0]))
    columns: dict[str, list[Any]] = {}
    for title in table.header[1]:
        if not column_key(title) or (
            column_key(title) not in meanings
            and not any(map(_AMOUNT.fullmatch, table.texts(title)))
        ):
            continue
        if column_key(title) not in meanings:  # it might be a rate, which would be lost
            raise InputError(f"unknown column {title!r:.60}; {_COLUMNS}", path, table.header[0])
        name, unit = meanings[column_key(title)]
        if name in columns:
            raise table.two_ways([at for at, x in enumerate(table.keys) if x == name], name)
        if name in SITES:
            columns[name] = (table.numbers(name, 0, _RATE_UNITS[unit]) / _RATE_UNITS[unit]).tolist()
        elif all(map(is_number, table.texts(name))) and (unit or name == "supply"):
            columns[name] = [f"{each!r} {unit or 'V'}" for each in table.numbers(name).tolist()]
        else:
            columns[name] = list(table.texts(name))
    points = []
    for row, values in enumerate(zip(*columns.values(), strict=True)):
        try:
            points.append(validate(OperatingPoint, dict(zip(columns, values, strict=True))))
        except InputError as error:
            raise table.error(row, str(error.key[0]), error.cause) from None
    return points
