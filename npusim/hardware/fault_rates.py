"""How a fault rate is spread over the PEs of a die."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from npusim.base.errors import InputError
from npusim.base.spec import Count, Fraction, InputPath, Positive, Spec, Whole

if TYPE_CHECKING:
    import numpy as np

MAX_CLUSTERS = 1_000
DieShape = tuple[int, int, int]
"""Units, rows and columns, spares included."""

_STEPS, _FARTHEST = 20_001, 37
"""Of an integral over rates, and the standard deviations that a float's range allows it."""
_SPREADS = ("uniform", "lognormal", "clustered", "share", "count", "map")


class LogNormal(Spec):
    """Rates whose logarithm is normal, capped at 1."""

    median: Fraction
    """Half of the PEs are better than this."""
    sigma: Annotated[Positive, Field(le=100)] = 1
    """The standard deviation of the rate's natural logarithm."""


class Clustered(Spec):
    """Bell-shaped patches of bad PEs, each within one unit."""

    peak: Fraction
    """The rate at a patch's centre."""
    clusters: Annotated[Count, Field(le=MAX_CLUSTERS)] = 3
    """Patches on the die."""
    radius: Annotated[Positive, Field(ge=1e-3)] = 2
    """The standard deviation of a patch, in PEs."""


class Rate(Spec):
    """Each PE's rate: one number for all of them, or one of these ways to spread it."""

    value: Fraction | None = None
    """The rate of every PE, or of those that `share` or `count` picks (then 1 by default)."""
    uniform: tuple[Fraction, Fraction] | None = None
    """The lowest and the highest rate."""
    lognormal: LogNormal | None = None
    clustered: Clustered | None = None
    share: Fraction | None = None
    """The share of the PEs that are bad. If that is under one PE, only some dies have one."""
    count: Whole | None = None
    """The number of PEs that are bad."""
    map: InputPath | None = None
    """A CSV or `.npy` file with a rate for each PE."""
    voltage: Literal[True] | None = None
    """`value` is taken from `npu.voltage`'s table. `rate: voltage` is short for this."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, Mapping | Rate):
            return given
        if given == "voltage":
            return {"value": 0, "voltage": True}
        if isinstance(given, PathLike) or str(given).lower().endswith((".csv", ".npy")):
            return {"map": given}
        if isinstance(given, int | float) and not 0 <= given <= 1:
            raise ValueError(f"a rate is a probability, from 0 to 1, not {given}")
        return {"value": given}

    @model_validator(mode="after")
    def _one_spread(self) -> Self:
        named = [name for name in _SPREADS if getattr(self, name) is not None]
        if self.value is not None and named not in (["share"], ["count"]):
            named.append("value")
        if len(named) != 1:
            raise ValueError(f"give a number, or one of {', '.join(_SPREADS)}")
        if self.voltage and self.value is None:
            raise InputError("it sets a `value`, and this rate has none", key=("voltage",))
        if self.uniform and self.uniform[0] > self.uniform[1]:
            raise InputError("give the lowest rate first", key=("uniform",))
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> Any:
        given = {key: value for key, value in dump(self).items() if value is not None}
        return given["value"] if given.keys() == {"value"} else given

    @property
    def is_one_number(self) -> bool:
        return all(getattr(self, name) is None for name in _SPREADS)

    def picked(self, pes: int) -> int | None:
        """How many of a die's PEs `share` or `count` gives the rate."""
        return self.count if self.share is None else round(self.share * pes)

    def is_under_one_pe(self, pes: int) -> bool:
        return self.share is not None and self.share * pes < 1

    def evened(self, writes: float) -> "Rate":
        """Where PEs draw their rates independently: the one rate at which a PE is as likely to get
        through so many writes unhit. Where hits are rare, that is the mean."""
        import numpy as np

        if self.uniform:
            rates = np.interp((np.arange(_STEPS) + 0.5) / _STEPS, (0, 1), self.uniform)
            weights = np.ones(_STEPS)
        elif self.lognormal and self.lognormal.median:
            deviations = np.linspace(-_FARTHEST, _FARTHEST, _STEPS)
            logs = np.log(self.lognormal.median) + self.lognormal.sigma * deviations
            rates, weights = np.exp(np.minimum(logs, 0)), np.exp(-(deviations**2) / 2)
        else:
            return self
        with np.errstate(divide="ignore"):
            hit = np.average(-np.expm1(writes * np.log1p(-rates)), weights=weights)
            return Rate(value=float(-np.expm1(np.log1p(-min(1, hit)) / writes)))

    def draw(self, shape: DieShape, random: "np.random.Generator") -> "np.ndarray":
        """One die's rates. The same generator gives the same pattern at any scale of rate."""
        import numpy as np

        if self.map:
            from npusim.hardware.fault_maps import read_map

            return read_map(self.map, shape)
        if self.uniform:
            return random.uniform(*self.uniform, shape)
        if self.lognormal:
            spread = random.lognormal(0, self.lognormal.sigma, shape)
            return np.minimum(self.lognormal.median * spread, 1)
        if self.clustered:
            return _patches(self.clustered, shape, random)
        rates = np.full(shape, 1.0 if self.value is None else self.value)
        if (bad := self.picked(rates.size)) is not None:
            if bad > rates.size:
                raise InputError(f"the die has only {rates.size:,} PEs", key=("count",))
            if self.share and self.is_under_one_pe(rates.size):
                bad = int(random.random() < self.share * rates.size)
            rates.flat[random.permutation(rates.size)[bad:]] = 0
        return rates


def _patches(spec: Clustered, shape: DieShape, random: "np.random.Generator") -> "np.ndarray":
    import numpy as np

    rates = np.zeros(shape)
    for unit, *centre in random.integers(shape, size=(spec.clusters, 3)):
        down, across = (
            np.exp(-0.5 * ((np.arange(size) - at) / spec.radius) ** 2)
            for size, at in zip(shape[1:], centre, strict=True)
        )
        np.maximum(rates[unit], spec.peak * np.outer(down, across), out=rates[unit])
    return rates
