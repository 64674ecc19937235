"""Which PE computes what: the one placement that time and values both read."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil
from typing import Any, NamedTuple

from npusim.compiler.region import Region, Seating
from npusim.hardware.formats import FormatName, Formats
from npusim.hardware.npu import Array
from npusim.networks.layer import Layer


def ceil_div(amount: int, size: int) -> int:
    return -(-amount // size)


class Accesses(NamedTuple):
    """Elements that move between the buffers and the array."""

    input_reads: int
    weight_reads: int
    output_writes: int


class Folding(NamedTuple):
    cycles: int
    """Of the busiest unit."""
    extents: tuple[int, int, int]
    """One group's share for one team: PE rows, PE columns and MACs streamed by each PE."""
    groups_per_fold: int
    folds: int
    """Of one team."""


def _fold(
    array: Array, m: int, n: int, k: int, groups: int, depth: int, speed: float, m_ways: int
) -> Folding:
    rows, cols, pad, m = array.rows, array.cols, array.pad_to, -(-m // m_ways)
    if array.dataflow == "os":
        down, across, macs, fill_and_drain = m, n, -(-k // pad) * pad, rows + cols - 2
    else:
        across, streamed = (n, m) if array.dataflow == "ws" else (m, n)
        down, macs = -(-k // depth), -(-streamed // pad) * pad * min(depth, k)
        fill_and_drain = 2 * rows + cols - 2
    packed = max(1, min(rows // down, cols // across, groups)) if array.pack_groups else 1
    folds = -(-groups // packed) * -(-down // rows) * -(-across // cols)
    busiest, stream = -(-folds // (array.units // m_ways)), ceil(macs / speed)
    if array.overlap:
        load = rows / array.load_rate if array.load_rate else 0
        cycles = ceil(busiest * max(stream, load)) + fill_and_drain
    else:
        cycles = busiest * (stream + fill_and_drain)
    return Folding(cycles, (down, across, macs), packed, folds)


@dataclass(frozen=True)
class Placement:
    """`groups` GEMMs of M × K by K × N, cut into folds of one array's size.

    | dataflow | down the rows    | across the columns | streamed |
    |----------|------------------|--------------------|----------|
    | ws       | K, `depth` a PE  | N                  | M        |
    | is       | K, `depth` a PE  | M                  | N        |
    | os       | M                | N                  | K        |

    M is cut into `m_ways` equal runs, each with a team of units. A team deals its folds to its
    units in turn, numbered down the rows first.
    """

    array: Array
    m: int
    n: int
    k: int
    groups: int = 1
    depth: int = 1
    macs_per_cycle: float = 1
    m_ways: int = 1
    region: Region | None = None
    """The physical PEs that stand for `array`'s; by default, the same ones."""
    seating: Seating | None = None

    @property
    def team_units(self) -> int:
        return self.array.units // self.m_ways

    @cached_property
    def folding(self) -> Folding:
        work = self.m, self.n, self.k, self.groups, self.depth, self.macs_per_cycle
        return _fold(self.array, *work, self.m_ways)

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.folding.extents

    @property
    def groups_per_fold(self) -> int:
        return self.folding.groups_per_fold

    @property
    def row_folds(self) -> int:
        return ceil_div(self.extents[0], self.array.rows)

    @property
    def col_folds(self) -> int:
        return ceil_div(self.extents[1], self.array.cols)

    @property
    def folds(self) -> int:
        return self.folding.folds

    @property
    def cycles(self) -> int:
        return self.folding.cycles

    @property
    def mapping_efficiency(self) -> float:
        """The share of PEs that hold work, averaged over the folds."""
        down, across, _ = self.extents
        return self.groups * down * across / (self.folds * self.array.rows * self.array.cols)

    @property
    def accesses(self) -> Accesses:
        groups, m, n, k = self.groups, self.m, self.n, self.k
        inputs, weights, outputs = groups * m * k, groups * k * n, groups * m * n
        match self.array.dataflow:
            case "ws":  # teams share one read of the weights
                return Accesses(inputs * self.col_folds, weights, outputs * self.row_folds)
            case "is":
                return Accesses(inputs, weights * self.col_folds, outputs * self.row_folds)
            case "os":
                return Accesses(inputs * self.col_folds, weights * self.row_folds, outputs)

    @property
    def writes(self) -> int:
        """Partial sums written for one output element. Write `step` ends at MAC `depth` × (step
        + 1) of K."""
        return ceil_div(self.k, self.depth)

    @property
    def chain_writes(self) -> int:
        """Writes in a full chain. The chains of one element are added up without faults."""
        return self.writes if self.array.dataflow == "os" else self.array.rows

    @property
    def pes(self) -> Region:
        return self.region or Region.whole(self.array.units, self.array.rows, self.array.cols)

    def within(self, region: Region) -> "Placement":
        """The same work on other PEs. On another shape it folds anew, and loses its seating."""
        if region.shape == self.pes.shape:
            return replace(self, region=region)
        sizes = dict(zip(("units", "rows", "cols"), region.shape, strict=True))
        work = self.m, self.n, self.k, self.groups, self.depth, self.macs_per_cycle
        return replace(_fastest(self.array.model_copy(update=sizes), *work), region=region)

    def shifted(self, units: int = 0, rows: int = 0, cols: int = 0) -> "Placement":
        return self.within(self.pes.shifted(units, rows, cols))

    def seated(self, seating: Seating | None) -> "Placement":
        return replace(self, seating=seating)

    def locate(self, group: Any, m: Any, n: Any, step: Any) -> tuple[Any, Any, Any]:
        """The unit, row and column that make this write, as indices into `pes.take(...)`.

        Takes integers, or arrays that broadcast together.
        """
        import numpy as np

        array, seating = self.array, self.seating
        team, m = divmod(m, ceil_div(self.m, self.m_ways))
        slot = np.asarray(seating.slots)[n] if seating else n
        down, across = {"ws": (step, slot), "is": (step, m), "os": (m, slot)}[array.dataflow]
        pack, place = divmod(group, self.groups_per_fold)
        fold = (pack * self.col_folds + across // array.cols) * self.row_folds + down // array.rows
        chosen = seating and seating.fold_units
        member = np.asarray(chosen)[fold] if chosen else fold % self.team_units
        return (
            team * self.team_units + member,
            down % array.rows + place * self.extents[0],
            across % array.cols + place * self.extents[1],
        )


def operand_formats(layer: Layer, formats: Formats) -> tuple[FormatName, FormatName]:
    """The formats of the M × K and the K × N operand."""
    if layer.kind != "attention":
        return formats.activations, formats.weights
    return (
        formats.activations,
        formats.kv_or_default if layer.kv_read_elements else formats.activations,
    )


def place(layer: Layer, array: Array, formats: Formats) -> Placement:
    """How a layer that is `on_array` runs on this array."""
    depth = (layer.kind == "conv" and array.depth.conv) or array.depth.default
    speed = array.macs_per_cycle(*operand_formats(layer, formats))
    return _fastest(array, layer.m, layer.n, layer.k, layer.groups, depth, speed)


def _fastest(
    array: Array, m: int, n: int, k: int, groups: int, depth: int, speed: float
) -> Placement:
    options = {"m": [array.units], "tiles": [1]}.get(array.split) or _divisors(array.units)
    work, best, m_ways = (array, m, n, k, groups, depth, speed), None, 1
    for ways in options:
        folding = _fold(*work, ways)
        if best is None or folding.cycles < best.cycles:
            best, m_ways = folding, ways
        if ways >= m:  # more teams would only stand idle
            break
    placement = Placement(*work, m_ways)
    vars(placement)["folding"] = best  # a language model places new layers for every token
    return placement


@lru_cache(maxsize=64)
def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
