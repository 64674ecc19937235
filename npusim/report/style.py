"""One look for every figure: safe for colour-blind readers and greyscale, with real text."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from io import BytesIO
from math import ceil
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib import figure, ticker
from matplotlib.axis import Axis, XAxis
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from rich.cells import cell_len

from npusim.report.fitting import FittingLayout, width_in
from npusim.report.words import printable, shortened

# Okabe and Ito's hues and a few of Paul Tol's, ordered so that neighbours differ in lightness.
COLOURS = (
    "#00629e", "#f0b040", "#009e73", "#8fd0f5", "#a8420a", "#e2a9c9", "#332288", "#ddd670",
)  # fmt: skip
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">")
DASHES = ("-", "--", "-.", ":")
DEADLINE_DOTS = (0, (1, 1))
HATCHES = ("", "////", "---", "\\\\\\\\", "xxx", "|||")
INK, GREY, FAINT, ALARM = "#1c2430", "#6b7480", "#e3e6ea", "#c1272d"
WIDTH_IN = 8.4
_LEGEND_KEY_IN = 0.6
# In a figure narrower than this, text is 7 points, as in a paper.
_COLUMN_IN, _COLUMN_TEXT = 5, 7 / 9
_LEAST_WIDTH_IN, _LEAST_HEIGHT_IN = 2.0, 1.0
_WRAPPED_HEIGHT = 0.75

_SETTINGS: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "text.color": INK,
    "axes.prop_cycle": cycler(color=COLOURS) + cycler(linestyle=DASHES * 2),
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "grid.color": FAINT,
    "hatch.linewidth": 0.5,
    "image.cmap": "cividis",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "svg.hashsalt": "npusim",
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
}


def styled() -> AbstractContextManager[None]:
    """Figures are built inside this. The user's own matplotlib settings are left as they were."""
    return matplotlib.rc_context(_SETTINGS)


class Figure(figure.Figure):
    """Keeps its style when it is saved later, and shows itself in a notebook."""

    legend_entries: dict[str, Any] | None = None
    text_scale = 1.0
    _stacks: Sequence[Sequence[Any]] = ()

    def may_wrap(self, stacks: Iterable[Iterable[Any]]) -> None:
        """These stacks of panels stand side by side, and below each other in a narrow figure."""
        self._stacks = [list(each) for each in stacks]
        self._across = self._most_across = self._stacks[0][0].get_gridspec().ncols

    def set_size_inches(self, w: Any, h: Any = None, forward: bool = True) -> None:
        """For another width, such as a paper's column, text shrinks, and legends and panels wrap.

        Unless the height changes too, the figure grows to hold them.
        """
        (before_in, height_in), asked = self.get_size_inches(), w if h is None else (w, h)
        super().set_size_inches(asked, forward=forward)
        if asked[0] == before_in:
            return
        with styled():
            legend_in = _legend_in(self, before_in)
            self._scale_text(_COLUMN_TEXT if asked[0] < _COLUMN_IN else 1.0)
            taller = self._wrap(np.inf if asked[1] == height_in else asked[1] - legend_in)
            if self.legend_entries and self.legends:
                self.legends[0].remove()
                _place_legend(self, self.legend_entries)
            if asked[1] == height_in:
                self.set_figheight((height_in - legend_in) * taller + _legend_in(self, asked[0]))
        if isinstance(layout := self.get_layout_engine(), FittingLayout):
            layout.thins_ticks = True

    def _scale_text(self, scale: float) -> None:
        factor, self.text_scale = scale / self.text_scale, scale
        axes = [axis for each in self.axes for axis in (each.xaxis, each.yaxis)]
        tick_sizes = [axis.get_major_ticks(1)[0].label1.get_fontsize() for axis in axes]
        for text in set(self.findobj(Text)):
            text.set_fontsize(float(text.get_fontsize()) * factor)
        for axis, size in zip(axes, tick_sizes, strict=True):
            axis.set_tick_params(labelsize=float(size) * factor)

    def _wrap(self, room_in: float) -> float:
        """As far as this height allows. Gives how much more height the panels then want."""
        if not (stacks := self._stacks):
            return 1
        most_bands = max(1, min(len(stacks), room_in // (_LEAST_HEIGHT_IN * len(stacks[0]))))
        across = max(int(self.get_figwidth() // _LEAST_WIDTH_IN), ceil(len(stacks) / most_bands))
        across, before = min(across, self._most_across), self._across
        if across == before:
            return 1
        self._across, bands, depth = across, ceil(len(stacks) / across), len(stacks[0])
        grid = self.add_gridspec(bands * depth, across)
        for at, stack in enumerate(stacks):
            for row, (axes, first) in enumerate(zip(stack, stacks[0], strict=True)):
                axes.set_subplotspec(grid[at // across * depth + row, at % across])
                if at % across == 0:
                    axes.set_ylabel(axes.get_ylabel() or first.get_ylabel())
                    axes.yaxis.label.set_fontsize(first.yaxis.label.get_fontsize())
                    axes.tick_params(labelleft=True)
        return bands / ceil(len(stacks) / before) * (_WRAPPED_HEIGHT if across < before else 1)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with styled():
            self._drop_mathtext()
            super().savefig(*args, **kwargs)

    def draw(self, renderer: Any) -> None:
        with styled():
            self._drop_mathtext()
            super().draw(renderer)

    def _drop_mathtext(self) -> None:
        """Log axes label their ticks in mathtext, which is off."""
        for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
            if isinstance(axis.get_major_formatter(), ticker.LogFormatter):
                axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            if isinstance(axis.get_minor_formatter(), ticker.LogFormatter):
                axis.set_minor_formatter(ticker.NullFormatter())
                low, high = sorted(axis.get_view_interval())
                if axis.get_scale() == "log" and high < 100 * low:
                    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))

    def _repr_png_(self) -> bytes:
        self.savefig(image := BytesIO(), format="png", dpi=110)
        return image.getvalue()


def subplots(
    rows: int = 1, cols: int = 1, height_in: float = 3.0, **options: Any
) -> tuple[Figure, Any]:
    """Like `pyplot.subplots`, at the page's width, and without pyplot's global state."""
    made = Figure(figsize=(WIDTH_IN, height_in), layout=FittingLayout())
    return made, made.subplots(rows, cols, **options)


def fill(index: int) -> dict[str, Any]:
    """Keywords for the bars or areas of a series, such as the stream at this index."""
    hatch = HATCHES[(index // len(COLOURS) + (index % len(COLOURS)) // 2) % len(HATCHES)]
    colour = COLOURS[index % len(COLOURS)]
    return {"facecolor": colour, "hatch": hatch, "edgecolor": _hatch_ink(index), "linewidth": 0}


def _hatch_ink(index: int) -> str:
    return GREY if index % 2 else "white"


def line(index: int) -> dict[str, Any]:
    """Keywords for `Axes.plot`."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": DASHES[(index + index // len(COLOURS)) % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
    }


def deadline_line(axis: Axis, deadline_s: float, colour: str = ALARM) -> Any:
    """Across an axis of times. Gives the line, for a legend."""
    axes: Any = axis.axes
    draw = axes.axvline if isinstance(axis, XAxis) else axes.axhline
    return draw(deadline_s, color=colour, linestyle=DEADLINE_DOTS, linewidth=1.4, label="deadline")


def label(text: object, most: int = 28) -> str:
    """A user's name for something, fit for a tick or a legend."""
    name = whole = printable(text)
    for length in range(min(most, len(whole)), 2, -1):
        if cell_len(name := shortened(whole, length)) <= most:  # Chinese is twice as wide
            break
    # A legend leaves out labels that start with an underscore.
    return f"\u200b{name}" if name.startswith("_") else name


def labels(texts: Iterable[object], most: int = 28) -> list[str]:
    """Numbered, if shortening would make two alike."""
    given = list(texts)
    short = [label(each, most) for each in given]
    if len(set(short)) == len(set(given)):
        return short
    return [f"{index}: {each}" for index, each in enumerate(short)]


def legend(made: Figure, handles: Any = None) -> None:
    """One legend under the figure, which grows to hold it. By default, of all labelled artists."""
    if handles is None:
        handles = [each for axes in made.axes for each in axes.get_legend_handles_labels()[0]]
    if by_label := {handle.get_label(): handle for handle in handles}:
        made.legend_entries = by_label
        made.set_figheight(made.get_figheight() + _legend_in(made, made.get_figwidth()))
        _place_legend(made, by_label)


def _legend_in(made: Figure, room_in: float) -> float:
    """Its height, in a figure so wide."""
    if not (entries := made.legend_entries):
        return 0
    rows = ceil(len(entries) / _columns_that_fit(entries, room_in / made.text_scale))
    return (0.1 + 0.19 * rows) * made.text_scale


def _columns_that_fit(entries: Collection[str], room_in: float) -> int:
    font = FontProperties(size=matplotlib.rcParams["legend.fontsize"])
    column_in = _LEGEND_KEY_IN + max(width_in(each, font) for each in entries)
    return min(len(entries), max(1, int(room_in / column_in)))


def _place_legend(made: Figure, entries: dict[str, Any]) -> None:
    made.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=_columns_that_fit(entries, made.get_figwidth() / made.text_scale),
        columnspacing=1.4,
        fontsize=_SETTINGS["font.size"] * made.text_scale,
    )


class _RoomyLocator(ticker.AutoLocator):
    """Matplotlib leaves room for bare numbers, and labels with units are twice as wide."""

    def __call__(self) -> Any:
        axis: Any = self.axis
        self.set_params(nbins=min(7, max(2, axis.get_tick_space() // 2)))
        return super().__call__()


def quantity_axis(axis: Axis, unit: str) -> None:
    """Ticks such as `2 ms` or `48 MB`, from values in the base unit. `%` takes fractions."""
    if isinstance(axis, XAxis) and type(axis.get_major_locator()) is ticker.AutoLocator:
        axis.set_major_locator(_RoomyLocator())
    if unit == "%":
        axis.set_major_formatter(lambda value, _: f"{value * 100:.6g}%")
    elif unit == "×":
        axis.set_major_formatter("{x:g}×")
    else:
        axis.set_major_formatter(ticker.EngFormatter(unit, useMathText=False))


def name_rows(axes: Any, names: Any, most: int | None = 28) -> None:
    """Labels horizontal bars that were drawn at 0, 1, 2 and so on, from the top."""
    axes.set_yticks(range(len(names)), labels(names, most) if most else names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def write_beside(axes: Any, texts: Any, ends: Any, room: float) -> None:
    """Writes after the ends of horizontal bars, on an axis `room` times as long as the longest."""
    for row, (text, end) in enumerate(zip(texts, ends, strict=True)):
        axes.annotate(text, (end, row), (5, 0), textcoords="offset points", va="center_baseline")
    axes.set_xlim(0, room * (max(ends) or 1))
