"""What a file declares of the pictures that an input takes."""

from collections.abc import Mapping
from math import isclose

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from npusim.accuracy.data.pixels import PixelScale
from npusim.accuracy.models.files.graph import Grid, Port
from npusim.accuracy.settings import Pixels

_ONNX_RANGES = {
    "nominalrange_0_255": (0, 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
    "nominalrange_16_235": (16, 235),
}
_USUAL_TOPS = (1, 255)
_ROUNDING = 0.02  # of a range: how far a zero point's rounding may move its ends
_DARKEST_WHITE = 0.9  # of the pictures that a converter calibrated on


def pixel_scale(port: Port, channels: int | None) -> PixelScale:
    """From the file's metadata, or else from the range that the input is quantized to."""
    if port.pixels or not port.grid:
        return PixelScale(port.pixels, f"the file declares no range for the input {port.name!r}")
    low, high = _ends(port.grid)
    cause = f"the input {port.name!r} is quantized from {low:.3g} to {high:.3g}, which"
    is_even = abs(low + high) < _ROUNDING * (high - low)
    if is_even and isclose(high, 255, rel_tol=1 - _DARKEST_WHITE):
        low = 0.0
    elif port.grid.is_symmetric:
        return PixelScale(None, f"{cause} is even about 0 whatever its pictures' range was")
    elif low and not is_even and channels != 1:
        return PixelScale(None, f"{cause} may come from a mean and a std for each channel")
    for top in _USUAL_TOPS:
        if _DARKEST_WHITE < high / top < 1 - _ROUNDING and (is_even or not low):
            low, high = -top if low else 0, top
    return PixelScale(Pixels(range=(low, high)))


def _ends(grid: Grid) -> tuple[float, float]:
    codes = np.iinfo(grid.dtype)
    return (codes.min - grid.zero) * grid.scale, (codes.max - grid.zero) * grid.scale


def onnx_pixels(properties: Mapping[str, str]) -> Pixels | None:
    """As ONNX's MetadataProps.md has it. Keys and values are in lower case."""
    ends = _ONNX_RANGES.get(properties.get("image.nominalpixelrange", ""))
    return Pixels(range=ends) if ends else None


def tflite_pixels(metadata: bytes, place: int) -> Pixels | None:
    """An input's `NormalizationOptions`. LiteRT has no reader for tflite-support's
    metadata_schema.fbs, so fields go by their numbers there."""
    model = Table(metadata, int.from_bytes(metadata[:4], "little"))
    inputs = [each for graph in _tables(model, 3)[:1] for each in _tables(graph, 2)]
    for unit in _tables(inputs[place], 4) if place < len(inputs) else ():
        kind, at = _field(unit, 0), _field(unit, 1)
        if kind and at and metadata[unit.Pos + kind] == 1:
            options = Table(metadata, unit.Indirect(unit.Pos + at))
            mean, std = (_floats(options, number) for number in (0, 1))
            return Pixels(range=(0, 255), mean=mean or (0,), std=std or (1,))
    return None


def _field(table: Table, number: int) -> int:
    """Its offset in the table, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * number))


def _tables(table: Table, number: int) -> list[Table]:
    at = _field(table, number)
    places = range(table.VectorLen(at) if at else 0)
    return [Table(table.Bytes, table.Indirect(table.Vector(at) + 4 * each)) for each in places]


def _floats(table: Table, number: int) -> tuple[float, ...]:
    at = _field(table, number)
    return tuple(table.GetVectorAsNumpy(number_types.Float32Flags, at).tolist()) if at else ()
