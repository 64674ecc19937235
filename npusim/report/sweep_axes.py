"""Titles, ticks and scales for the columns of a sweep's table."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from rich.cells import cell_len

from npusim.report.columns import cell_text, title_of, unit_of_column
from npusim.report.style import label, labels, quantity_axis
from npusim.report.sweep_analysis import is_numeric, is_wide, levels_of
from npusim.units import exact

MOST_TICKS = 10
MOST_MARKED = 30


def value_text(points: pd.DataFrame, name: str, value: Any) -> str:
    return label(cell_text(value, name, points.attrs.get("units", {})))


def value_texts(points: pd.DataFrame, key: str, values: list[Any]) -> list[str]:
    """No two alike, however near the values are."""
    units = points.attrs.get("units", {})
    texts = [cell_text(each, key, units) for each in values]
    if len(set(texts)) < len(set(values)):
        texts = [exact(each, units[key]) if units.get(key) else str(each) for each in values]
    return labels(texts)


def plot_title(points: pd.DataFrame, figure: str) -> str:
    return label(column_title(points, figure), 48)


def column_title(points: pd.DataFrame, column: str) -> str:
    names: dict[int, str] = {}
    while (name := f"streams.{len(names)}.name") in points:
        given = points[name].dropna().unique()
        names[len(names)] = label(given[0], 18) if len(given) == 1 else f"stream {len(names)}"
    return title_of(column, names)


def level_ticks(axis: Any, points: pd.DataFrame, key: str, most: int) -> None:
    levels = levels_of(points, key)
    step = -(-len(levels) // (most if is_numeric(points, key) else 3 * MOST_TICKS))
    texts = value_texts(points, key, levels[::step])
    slants = axis.axis_name == "x" and sum(map(cell_len, texts)) > 8 * most
    slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if slants else {}
    axis.set_ticks(range(0, len(levels), step), texts, **slant)


def key_axis(axes: Any, points: pd.DataFrame, key: str) -> None:
    axes.set_xlabel(label(key, 40))
    levels, most = levels_of(points, key), MOST_TICKS // axes.get_gridspec().ncols
    if not is_numeric(points, key):
        level_ticks(axes.xaxis, points, key, most)
        axes.set_xlim(-0.5, len(levels) - 0.5)
        return
    above = [each for each in levels if each > 0]
    # Values spaced by ratios crowd towards the low end.
    if len(above) > 2 and np.median(above) < 0.36 * (above[0] + above[-1]):
        if len(above) < len(levels):
            axes.set_xscale("symlog", linthresh=above[0])
        else:
            axes.set_xscale("log")
        if len(levels) > MOST_MARKED:
            levels = [float(f"{each:.2g}") for each in np.geomspace(above[0], above[-1], most)]
        shown = levels[:: -(-len(levels) // most)]
        axes.set_xticks(shown, value_texts(points, key, shown))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        is_whole = pd.api.types.is_integer_dtype(points[key])
        axes.xaxis.set_major_locator(ticker.MaxNLocator(most, integer=is_whole))
        unit_ticks(axes.xaxis, points, key)


def figure_axis(axis: Any, points: pd.DataFrame, figure: str, from_zero: bool = True) -> None:
    values, name = points[figure].astype(float), axis.axis_name
    if is_wide(values):
        axis.axes.set(**{f"{name}scale": "log"})
    elif from_zero and 0 <= values.min() < 0.5 * values.max():
        axis.axes.set(**{f"{name}lim": (0, None)})
    unit_ticks(axis, points, figure)


def unit_ticks(axis: Any, points: pd.DataFrame, name: str) -> None:
    if unit := unit_of_column(name, points.attrs.get("units", {})):
        quantity_axis(axis, unit)
    else:
        axis.set_major_formatter(lambda value, _: f"{value:,.7g}")
