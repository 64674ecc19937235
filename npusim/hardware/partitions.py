"""Divides an NPU among streams that have units of their own."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from npusim.base.errors import InputError, under_key
from npusim.base.spec import Count, Spec, Whole, validate
from npusim.hardware.die import draw_die
from npusim.hardware.npu import Npu


class Healthiest(Spec):
    """Picks a stream's arrays by their fault rates."""

    healthiest: Count
    """How many of the units with the lowest fault rates."""


class _Count(Spec):
    units: Count


class _List(Spec):
    units: tuple[Whole, ...]


def _in_its_form(given: Any) -> Any:
    """A union of the three would explain a mistake three times."""
    if isinstance(given, dict | Healthiest):
        return validate(Healthiest, given)
    try:
        units = validate(_List if isinstance(given, list | tuple) else _Count, {"units": given})
    except InputError as error:
        raise InputError(error.cause) from None
    return dict(units)["units"]


Units = Annotated[int | tuple[int, ...] | Healthiest, BeforeValidator(_in_its_form)]


def divide_units(
    npu: Npu, asked: Mapping[int, Units | None], seed: int, chip: int
) -> dict[int, Npu]:
    """Each stream's share, by its index. Lists are met first, then the healthiest, then counts."""
    if len(asked) > 1 and npu.buffer.fine_tiles == "alone":
        whole_layers = npu.buffer.model_copy(update={"fine_tiles": False})
        npu = npu.model_copy(update={"buffer": whole_layers})
    if all(each is None for each in asked.values()):
        return dict.fromkeys(asked, npu)
    free, given = list(range(npu.array.units)), {}
    for kind in (tuple, Healthiest, int):
        for index, units in asked.items():
            if isinstance(units, kind):
                with under_key("streams", index, "units"):
                    given[index] = _chosen(npu, units, free, (seed, chip))
                free = sorted(set(free) - set(given[index]))
    for index in (each for each in asked if each not in given and not free):
        cause = f"the other streams take all {npu.array.units} units, and leave this one none"
        raise InputError(cause, key=("streams", index))
    return {index: npu.partition(given.get(index, tuple(free))) for index in asked}


def unit_count(units: Units | None) -> int:
    if isinstance(units, Healthiest):
        return units.healthiest
    return len(units) if isinstance(units, tuple) else units or 0


def partition_label(npu: Npu) -> str:
    """Such as `core big, units 0–1`. Empty for a whole chip."""
    core, units = npu.partition_key
    return ", ".join([f"core {core}"] * bool(core) + ([_listed(units)] if units else []))


def _listed(units: Sequence[int]) -> str:
    """Such as `units 0–2, 5`. The word keeps it text in a spreadsheet."""
    runs = np.split(sorted(units), np.flatnonzero(np.diff(sorted(units)) > 1) + 1)
    spans = [f"{each[0]}–{each[-1]}" if len(each) > 1 else f"{each[0]}" for each in runs]
    return f"unit{'s' * (len(units) > 1)} {', '.join(spans)}"


def _chosen(npu: Npu, asked: Any, free: list[int], die: tuple[int, int]) -> tuple[int, ...]:
    if isinstance(asked, tuple):
        if not asked or len(set(asked)) < len(asked):
            raise InputError("list one unit or more, each of them once")
        for unit in sorted(set(asked) - set(free)):
            if unit < npu.array.units:
                raise InputError(f"unit {unit} belongs to another stream")
            raise InputError(f"there is no unit {unit}: they are 0 to {npu.array.units - 1}")
        return asked
    if isinstance(asked, Healthiest):
        rates = draw_die(npu, *die).rates.sum(axis=(1, 2))
        asked, free = asked.healthiest, sorted(free, key=rates.__getitem__)
    if asked > len(free):
        raise InputError(
            f"it asks for {asked} units, and {len(free)} of {npu.array.units} are free"
        )
    return tuple(sorted(free[:asked]))
