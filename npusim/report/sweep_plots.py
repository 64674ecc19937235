"""Figures of the table that `npusim.sweep` or `npusim.search` returns.

Each takes the table, or some of its rows, and the names of columns. Points that differ only in
keys that a figure doesn't show are averaged.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colors, ticker

from npusim.errors import InputError, unknown_name
from npusim.report.columns import cell_text, panel_title, title_of, unit_of_column
from npusim.report.style import (
    COLOURS,
    GREY,
    Figure,
    label,
    legend,
    line,
    quantity_axis,
    styled,
    subplots,
)
from npusim.results.pareto import on_front

_MOST_TICKS = 10
_MOST_MARKED = 30
_MOST_WRITTEN = 10
_MOST_VECTOR_MARKS = 1500
_BINS = 12
_WIDE_RATIO = 30


def plot_curves(
    points: pd.DataFrame, key: str, figures: str | Sequence[str], by: str | None = None
) -> Figure:
    """A panel for each figure against `key`, with a curve for each value of `by`."""
    figures = _known(points, figures, key, by)
    with styled():
        made, panels = _panels(len(figures))
        groups = points.groupby(by, sort=False) if by else [(None, points)]
        for axes, figure in zip(panels, figures, strict=True):
            for index, (value, rows) in enumerate(groups):
                name = label(f"{by} = {_text(points, by, value)}", 64) if by else None
                _curve(
                    axes, rows, key, figure, _levels(points, key), {**line(index), "label": name}
                )
            _key_axis(axes, points, key)
            _figure_axis(axes.yaxis, points, figure)
            axes.set_title(panel_title(_title(points, figure)))
            axes.grid(axis="y")
        legend(made)
    return made


def _curve(
    axes: Any, rows: pd.DataFrame, key: str, figure: str, levels: list[Any], style: dict[str, Any]
) -> None:
    grouped = rows.groupby(key, sort=_is_numeric(rows, key))
    means = grouped[figure].mean()
    at = means.index if _is_numeric(rows, key) else [levels.index(each) for each in means.index]
    if not _is_numeric(rows, key):
        style["linestyle"] = "none"
    elif len(means) > _MOST_MARKED:
        style["marker"] = None
    axes.plot(at, means, **style)
    if grouped.size().max() > 1:
        return
    if f"{figure}_ci95" in rows:
        low, high = (means + sign * grouped[f"{figure}_ci95"].mean() for sign in (-1, 1))
    elif f"{figure}_low" in rows:
        low, high = (grouped[f"{figure}_{end}"].mean() for end in ("low", "high"))
    else:
        return
    if _is_numeric(rows, key):
        axes.fill_between(at, low, high, color=style["color"], alpha=0.18, linewidth=0)
    else:
        axes.vlines(at, low, high, color=style["color"])


def plot_scatter(points: pd.DataFrame, keys: str | Sequence[str], figure: str) -> Figure:
    """One figure against each key, with a dot for each point: for samples, which have no grid."""
    keys = _known(points, keys, figure)
    with styled():
        made, panels = _panels(len(keys), sharey=True)
        for axes, key in zip(panels, keys, strict=True):
            at = points[key]
            if not _is_numeric(points, key):
                at = at.map({level: index for index, level in enumerate(_levels(points, key))})
            _dots(axes, at, points[figure], color=COLOURS[0], alpha=0.6, s=10)
            _key_axis(axes, points, key)
            _figure_axis(axes.yaxis, points, figure)
        made.suptitle(_title(points, figure), x=0.01, ha="left", fontsize=9, fontweight="bold")
    return made


def plot_heat_map(
    points: pd.DataFrame, across: str, up: str, figure: str, facets: str | Sequence[str] = ()
) -> Figure:
    """A figure over two keys, with a panel for each value of the `facets`, on one scale."""
    facets = _known(points, facets, across, up, figure)
    groups = list(points.groupby(facets, sort=False)) if facets else [((), points)]
    columns, rows = _levels(points, across), _levels(points, up)
    grids = [
        part.groupby([up, across])[figure].mean().unstack().reindex(index=rows, columns=columns)
        for _, part in groups
    ]
    values = pd.Series(np.ravel(grids), dtype=float)
    scale = (colors.LogNorm if _is_wide(values) else colors.Normalize)(values.min(), values.max())
    with styled():
        made, panels = _panels(len(groups), 3.2 if len(groups) == 1 else 2.3, True, True)
        panels_across = panels[0].get_gridspec().ncols
        for axes, (facet, _), grid in zip(panels, groups, grids, strict=True):
            image = axes.imshow(grid.to_numpy(float), norm=scale, origin="lower", aspect="auto")
            _level_ticks(axes.xaxis, points, across, _MOST_TICKS // panels_across)
            _level_ticks(axes.yaxis, points, up, _MOST_TICKS)
            named = (f"{k} = {_text(points, k, v)}" for k, v in zip(facets, facet, strict=True))
            axes.set_title("\n".join(label(x, 36) for x in named), fontweight="normal", fontsize=8)
            if len(columns) * panels_across <= _MOST_WRITTEN and len(rows) <= _MOST_WRITTEN:
                for (row, column), value in np.ndenumerate(grid.to_numpy(float)):
                    ink = "white" if value == value and scale(value) < 0.55 else "black"
                    text = _text(points, figure, value)
                    axes.text(column, row, text, color=ink, ha="center", va="center", fontsize=8)
        _unit_ticks(made.colorbar(image, ax=panels, pad=0.02).ax.yaxis, points, figure)
        made.suptitle(_title(points, figure), x=0.01, ha="left", fontsize=9, fontweight="bold")
        made.supxlabel(label(across, 60), fontsize=9)
        made.supylabel(label(up, 40), fontsize=9)
    return made


def importance(points: pd.DataFrame, keys: Sequence[str], figure: str) -> pd.Series:
    """The share of a figure's variance that each key explains by itself.

    A key with many values is cut into bins. What bins or few points would explain by chance is
    taken off (ω²). A figure that spans a wide range is taken by its logarithm.
    """
    rows = points[points[figure].notna()]
    values = np.log(rows[figure]) if _is_wide(rows[figure]) else rows[figure].astype(float)
    total, shares = ((values - values.mean()) ** 2).sum(), {}
    for key in keys:
        levels = rows[key]
        if _is_numeric(rows, key) and levels.nunique() > _BINS:
            bins = max(2, min(_BINS, len(rows) // 5))
            levels = pd.qcut(levels.rank(method="dense"), bins, duplicates="drop")
        means = values.groupby(levels, observed=True).transform("mean")
        between = ((means - values.mean()) ** 2).sum()
        count = levels.nunique()
        chance = 0 if is_grid(rows, keys) else (total - between) / max(1, len(rows) - count)
        shares[key] = max(0.0, (between - (count - 1) * chance) / (total + chance)) if total else 0
    return pd.Series(shares, dtype=float)


def plot_importance(points: pd.DataFrame, keys: Sequence[str], figures: Sequence[str]) -> Figure:
    """Which key matters most to each figure."""
    keys, figures = _known(points, keys), _known(points, figures)
    with styled():
        made, panels = _panels(len(figures), 0.8 + 0.24 * len(keys), True, True)
        for axes, figure in zip(panels, figures, strict=True):
            shares = importance(points, keys, figure)
            bars = axes.barh(range(len(keys)), shares, color=COLOURS[0], height=0.65)
            axes.bar_label(bars, [f"{share:.0%}" for share in shares], padding=2, fontsize=8)
            axes.set_yticks(range(len(keys)), [label(key, 32) for key in keys])
            axes.set(xlim=(0, 1.2), ylim=(len(keys) - 0.5, -0.5), xticks=[])
            axes.set_title(panel_title(_title(points, figure)), fontsize=8)
            axes.spines["bottom"].set_visible(False)
    return made


def front_of(points: pd.DataFrame, objectives: dict[str, str]) -> pd.Series:
    """Whether each point is on the front. `objectives` maps columns to `min` or `max`."""
    signs = [1 if aim == "min" else -1 for aim in objectives.values()]
    costs = points[_known(points, list(objectives))].astype(float) * signs
    counts = costs.notna().all(axis=1) & points.get("feasible", True)
    counts[counts] = on_front(costs[counts].to_numpy())
    return counts


def plot_front(points: pd.DataFrame, objectives: dict[str, str] | None = None) -> Figure:
    """The first objective against each other one. By default, they are the search's own."""
    objectives = objectives or points.attrs.get("objectives", {})
    if len(objectives) < 2:
        raise InputError("a front needs two objectives, as in {'area_mm2': 'min', 'stp': 'max'}")
    leads, (first, *others) = front_of(points, objectives), objectives
    allowed = points.get("feasible", leads | True)
    kinds = {
        "breaks a constraint": (~allowed, {"color": "#b9bec6", "marker": "x", "s": 14}),
        "dominated": (allowed & ~leads, {"color": COLOURS[1], "s": 12}),
        "Pareto front": (leads, {"color": COLOURS[0], "marker": "D", "s": 20}),
    }
    with styled():
        made, panels = _panels(len(others), 3.4)
        for axes, other in zip(panels, others, strict=True):
            for name, (chosen, style) in kinds.items():
                if chosen.any():
                    _dots(axes, points[first][chosen], points[other][chosen], label=name, **style)
            if len(others) == 1:
                front = points[leads].sort_values(first, ascending=objectives[first] == "min")
                axes.step(front[first], front[other], where="post", color=GREY, lw=0.8, zorder=0)
            for axis, figure in ((axes.xaxis, first), (axes.yaxis, other)):
                _figure_axis(axis, points, figure, from_zero=False)
                axis.set_label_text(_title(points, figure))
        legend(made)
    return made


def is_grid(points: pd.DataFrame, keys: Sequence[str]) -> bool:
    """Whether most combinations of the keys' values are there."""
    return bool(np.prod([float(points[key].nunique()) for key in keys]) <= 1.5 * len(points))


def _known(points: pd.DataFrame, several: str | Sequence[str], *others: str | None) -> list[str]:
    names = [several] if isinstance(several, str) else list(several)
    for name in (*names, *others):
        if name is not None and name not in points:
            raise InputError(unknown_name("column", name, points.columns))
    return names


def _panels(
    count: int, height_in: float = 2.4, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Any]]:
    columns = 2 if count == 4 else min(3, count)
    rows = -(-count // columns)
    options = {"sharex": sharex, "sharey": sharey, "squeeze": False}
    made, grid = subplots(rows, columns, rows * height_in + 0.3, **options)
    for at, axes in enumerate(grid.flat[count:], count):
        grid.flat[at - columns].tick_params(labelbottom=True)
        axes.remove()
    return made, list(grid.flat[:count])


def _dots(axes: Any, across: Any, up: Any, **style: Any) -> None:
    axes.scatter(across, up, rasterized=len(up) > _MOST_VECTOR_MARKS, linewidths=0.8, **style)


def _is_numeric(points: pd.DataFrame, name: str) -> bool:
    return bool(pd.api.types.is_numeric_dtype(points[name]))


def _is_wide(values: pd.Series) -> bool:
    return bool(values.min() > 0 and values.max() > _WIDE_RATIO * values.min())


def _levels(points: pd.DataFrame, key: str) -> list[Any]:
    levels = points[key].dropna().unique().tolist()
    return sorted(levels) if _is_numeric(points, key) else list(levels)


def _text(points: pd.DataFrame, name: str, value: Any) -> str:
    return label(cell_text(value, name, points.attrs.get("units", {})))


def _title(points: pd.DataFrame, figure: str) -> str:
    return label(column_title(points, figure), 48)


def column_title(points: pd.DataFrame, column: str) -> str:
    names: dict[int, str] = {}
    while (name := f"streams.{len(names)}.name") in points:
        given = points[name].dropna().unique()
        names[len(names)] = label(given[0], 18) if len(given) == 1 else f"stream {len(names)}"
    return title_of(column, names)


def _level_ticks(axis: Any, points: pd.DataFrame, key: str, most: int) -> None:
    levels = _levels(points, key)
    step = -(-len(levels) // (most if _is_numeric(points, key) else 3 * _MOST_TICKS))
    texts = [_text(points, key, each) for each in levels[::step]]
    slants = axis.axis_name == "x" and sum(map(len, texts)) > 8 * most
    slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if slants else {}
    axis.set_ticks(range(0, len(levels), step), texts, **slant)


def _key_axis(axes: Any, points: pd.DataFrame, key: str) -> None:
    axes.set_xlabel(label(key, 40))
    levels, most = _levels(points, key), _MOST_TICKS // axes.get_gridspec().ncols
    if not _is_numeric(points, key):
        _level_ticks(axes.xaxis, points, key, most)
        axes.set_xlim(-0.5, len(levels) - 0.5)
        return
    above = [each for each in levels if each > 0]
    # Values spaced by ratios crowd towards the low end.
    if len(above) > 2 and np.median(above) < 0.36 * (above[0] + above[-1]):
        if len(above) < len(levels):
            axes.set_xscale("symlog", linthresh=above[0])
        else:
            axes.set_xscale("log")
        if len(levels) > _MOST_MARKED:
            levels = [float(f"{each:.2g}") for each in np.geomspace(above[0], above[-1], most)]
        shown = levels[:: -(-len(levels) // most)]
        axes.set_xticks(shown, [_text(points, key, each) for each in shown])
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        is_whole = pd.api.types.is_integer_dtype(points[key])
        axes.xaxis.set_major_locator(ticker.MaxNLocator(most, integer=is_whole))
        _unit_ticks(axes.xaxis, points, key)


def _figure_axis(axis: Any, points: pd.DataFrame, figure: str, from_zero: bool = True) -> None:
    values, name = points[figure].astype(float), axis.axis_name
    if _is_wide(values):
        axis.axes.set(**{f"{name}scale": "log"})
    elif from_zero and 0 <= values.min() < 0.5 * values.max():
        axis.axes.set(**{f"{name}lim": (0, None)})
    _unit_ticks(axis, points, figure)


def _unit_ticks(axis: Any, points: pd.DataFrame, name: str) -> None:
    if unit := unit_of_column(name, points.attrs.get("units", {})):
        quantity_axis(axis, unit)
    else:
        axis.set_major_formatter(lambda value, _: f"{value:,.7g}")
