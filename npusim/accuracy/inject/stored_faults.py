"""Runs a layer on what the memories deliver, and stores what the vector engine gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from npusim.accuracy.inject.precision import Computed
from npusim.accuracy.inject.stored_operands import (
    NO_DELTAS,
    Deltas,
    StoredValues,
    WrongBits,
    added_up,
    held_deltas,
    held_values,
    input_deltas,
    input_values,
    joined,
    wrong_bits,
)
from npusim.accuracy.inject.upsets import CHECKED, HELD, LASTING, STREAMED, VOTED
from npusim.compiler.cell_errors import (
    Readers,
    TensorCopy,
    flaws_in,
    hits_among,
    in_every_row,
    named_faults,
)
from npusim.compiler.hooks import Errors, LayerRun, Numerics
from npusim.compiler.memory_odds import broken_lanes
from npusim.compiler.placement import Placement, operand_formats
from npusim.compiler.stored_tensor import Operand, StoredTensor
from npusim.hardware.codes import code_of
from npusim.hardware.die import Flaw
from npusim.hardware.faults import bit_numbers
from npusim.hardware.formats import FORMATS

_HITS_AT_ONCE = 2**16
_WIDEST = max(each.bits for each in FORMATS.values())
_Bits = tuple[np.ndarray, np.ndarray]
"""Rows, and places in their tensors."""


@dataclass(frozen=True)
class StoredFaults(Numerics):
    """Wraps the layer's executor. Its runs share the wrong operands, so no vote sees them."""

    executor: Numerics
    flaws: Sequence[Flaw]
    decodes: bool
    """The memories' ECC is on."""
    is_checked: bool
    """Range checks follow, after which `output` must be called."""

    def execute(self, run: LayerRun, placement: Placement) -> Errors:
        own = run if run.flips is None or run.flips.writes[0] > HELD else replace(run, flips=None)
        errors = self.executor.execute(own, placement)
        from_inputs, from_weights = map(joined, zip(*self._in_parts(run), strict=True))
        if len(from_weights.at) and run.layer.kind != "attention":
            self.executor.meets_wrong_weights(own, placement, *from_weights)
        shared = added_up(from_inputs, from_weights)
        if len(shared.at):
            run.operand_deltas.append(shared)
            errors = run.with_added(errors, *shared)
        points = [VOTED] * self.executor.votes + [CHECKED] * (not self.is_checked)
        for point in sorted({*points, *_codes(run, VOTED)}, reverse=True):
            errors = self._flipped_sums(run, errors, point)
        return errors

    def output(self, run: LayerRun, output: torch.Tensor) -> torch.Tensor:
        stored = _outputs(run, output, np.arange(len(output)))
        if wrong := self._wrong_outputs(run, stored, CHECKED):
            at = torch.from_numpy(wrong.rows * stored.size + wrong.elements).to(output.device)
            output.put_(at, torch.from_numpy(stored.flipped(wrong)[1]).to(output))
        return output

    def _flipped_sums(self, run: LayerRun, errors: Errors, point: int) -> Errors:
        plain = _outputs(run, run.computed.accumulators, run.sources)
        stored = _WithErrors(**vars(plain), errors=errors, computed=run.computed)
        if not (wrong := self._wrong_outputs(run, stored, point)):
            return errors
        at = wrong.rows * stored.size + wrong.elements
        others = (each[~np.isin(errors.at, at)] for each in errors)
        return Errors(*map(np.append, others, (at, stored.flipped(wrong)[1])))

    def _wrong_outputs(self, run: LayerRun, stored: StoredValues, point: int) -> WrongBits | None:
        found: list[_Bits] = []
        if self.executor.votes if point == VOTED else self.is_checked:
            found += self._from_vector(run, stored, f"{point} of {run.layer.name}", True)
        if point == CHECKED:
            found += self._read(run, stored, "output")
        return _merged(run, stored, found, point)

    def _in_parts(self, run: LayerRun) -> Iterator[tuple[Deltas, ...]]:
        """A few rows at a time, where their wrong bits would outgrow the cache."""
        groups, m, n, k = run.computed.product.shape
        hits = sum(float(each.rates) for each in self.flaws) * _WIDEST * groups * (m + n) * k
        hits += sum(map(named_faults, self.flaws))
        size = max(1, int(_HITS_AT_ONCE / max(hits, 1)))
        for first in range(0, len(run.sources), size):
            rows, flips = np.arange(first, min(first + size, len(run.sources))), run.flips
            if flips is not None:
                flips = flips._replace(rows=flips.rows - first).take(np.isin(flips.rows, rows))
            some = replace(
                run, requests=run.requests.take(rows), sources=run.sources[rows], flips=flips
            )
            found = self._operand_deltas(some)
            yield tuple(Deltas(each.at + first * run.row_size, each.amounts) for each in found)

    def _operand_deltas(self, run: LayerRun) -> tuple[Deltas, Deltas]:
        """Of the wrong inputs, and of the wrong weights."""
        computed, (streamed, held) = run.computed, operand_formats(run.layer, run.target.formats)
        storage = run.target.storage
        if run.layer.kind == "attention" and storage and storage.model.generates:
            held = run.target.formats.kv_or_default
        inputs = input_values(computed, run.sources, streamed)
        weights = held_values(computed, run.sources, held)
        wrong_inputs = _merged(run, inputs, list(self._read(run, inputs, "streamed")), STREAMED)
        wrong = _merged(run, weights, list(self._read(run, weights, "held")), HELD, LASTING)
        from_inputs, from_weights = NO_DELTAS, []
        if wrong_inputs:
            from_inputs, product, rows = input_deltas(computed, inputs, wrong_inputs)
            if wrong and (both := np.isin(wrong.rows, rows)).any():
                sources = rows.searchsorted(np.arange(len(run.sources)))
                some, wrong = (wrong.take(both), wrong.take(~both))
                from_weights.append(held_deltas(computed, weights, some, product, sources))
        if wrong and len(wrong.rows):
            from_weights.append(
                held_deltas(computed, weights, wrong, computed.product, run.sources)
            )
        return from_inputs, joined(from_weights)

    def _read(self, run: LayerRun, stored: StoredValues, operand: Operand) -> Iterator[_Bits]:
        """The bits that are wrong once the tensor has come through its memories."""
        storage = run.target.storage
        for tensor in (
            storage.tensors(run.layer, run.requests.decoding) if storage and self.flaws else ()
        ):
            if tensor.operand != operand:
                continue
            size = _output_size(run, stored.size) if operand == "output" else stored.size
            tensor = tensor._replace(elements=size, format=stored.format)
            if tensor.from_vector:
                yield from self._from_vector(run, stored, tensor.name, tensor.is_first)
            for memory, _ in tensor.shares:
                if flaws := flaws_in(self.flaws, tensor, memory):
                    code = code_of(run.target.npu.memories[memory].ecc if self.decodes else None)
                    where = run.layer, run.computed.instance, memory
                    copy = TensorCopy(tensor, *where, flaws, code, run.target, run.computed.part)
                    yield from _from_memory(run, stored, copy)

    def _from_vector(
        self, run: LayerRun, stored: StoredValues, name: str, counts: bool
    ) -> Iterator[_Bits]:
        """Element i is the work of lane i, counting round and round."""
        target, width = run.target, FORMATS[stored.format].bits
        for flaw in (each for each in self.flaws if each.profile.site == "vector"):
            if flaw.profile.is_permanent:
                lanes, picks = broken_lanes(flaw, target)
                elements = np.add.outer(np.arange(0, stored.size, target.npu.vector.lanes), lanes)
                picks = np.broadcast_to(picks, elements.shape)[elements < stored.size]
                rows, elements, picks = in_every_row(
                    len(run.sources), elements[elements < stored.size], picks
                )
            else:
                place = run.computed.instance, run.computed.part
                path = *target.die_path, flaw.number, name, *place
                rows, elements, picks = hits_among(
                    path, run.streams, stored.size, float(flaw.rates)
                )
            run.count("hits", rows if counts else rows[:0])
            bits = np.array(bit_numbers(flaw.profile.bits, stored.format))
            places = elements * width + bits[picks % len(bits)]
            if flaw.profile.kind != "flip":
                shows = stored.bits(rows, places) != (flaw.profile.kind == "stuck-1")
                rows, places = rows[shows], places[shows]
            yield rows, places


def _output_size(run: LayerRun, sums: int) -> int:
    """A transposed convolution stores its patches only once they are added up, so as many of its
    sums, evenly spread, take the hits."""
    assert run.target.storage
    timed = run.target.storage.as_timed(run.layer)
    made = timed.groups * timed.m * timed.n
    is_added_up = timed.kind == "conv" and timed.output_elements < made
    return max(1, sums * timed.output_elements // made) if is_added_up else sums


def _from_memory(run: LayerRun, stored: StoredValues, copy: TensorCopy) -> Iterator[_Bits]:
    def spread(places: np.ndarray) -> np.ndarray:
        if copy.tensor.elements == stored.size:
            return places
        elements, bits = np.divmod(places, copy.tensor.width)
        return elements * stored.size // copy.tensor.elements * copy.tensor.width + bits

    for streams, low, high in _loads(run, copy.tensor):
        readers = Readers(run.requests.ids, streams)
        reading = copy.read(readers, lambda rows, places: stored.bits(rows, spread(places)))
        is_own = (low <= reading.bits) & (reading.bits < high)
        yield reading.rows[is_own], spread(reading.bits[is_own])
    if not reading.hits.any() or not (
        copy.tensor.is_first or any(x.profile.at for x in copy.flaws)
    ):
        return
    events = {
        "hits": reading.hits,
        "detected": reading.corrections + reading.refetches + reading.failed,
        "corrected": reading.corrections,
        "corrections": reading.corrections,
        "refetches": reading.refetches,
        "retries": reading.retries,
        "failed": reading.failed,
    }
    for event, amounts in events.items():
        run.count(event, np.flatnonzero(amounts), amounts[amounts > 0])


def _loads(run: LayerRun, tensor: StoredTensor) -> list[tuple[np.ndarray, float, float]]:
    """What seeds each range of its bits. A generation's tokens all read the same kept weights."""
    assert run.target.storage
    edge = tensor.kept * tensor.elements * tensor.width * run.target.storage.model.generates
    kept = [(run.streams - np.uint64(run.requests.tokens), 0.0, edge)] if edge else []
    return kept if edge and tensor.kept == 1 else [*kept, (run.streams, edge, np.inf)]


def _codes(run: LayerRun, *wanted: int) -> list[int]:
    return [code for code in wanted if run.flips is not None and code in run.flips.writes[:1]]


def _merged(
    run: LayerRun, stored: StoredValues, found: list[_Bits], *codes: int
) -> WrongBits | None:
    """With a trial's single faults, if they are of one of these kinds."""
    width = FORMATS[stored.format].bits
    parts = [(rows, places // width, 1 << places % width) for rows, places in found if len(rows)]
    if run.flips is not None and _codes(run, *codes):
        run.count("hits", run.flips.rows)
        parts.append((run.flips.rows, run.flips.m % stored.size, run.flips.masks))
    if not parts:
        return None
    rows, elements, masks = map(np.concatenate, zip(*parts, strict=True))
    wrong = wrong_bits(rows, elements, masks, stored.size)
    return wrong if len(wrong.rows) else None


def _outputs(run: LayerRun, tensor: torch.Tensor, sources: np.ndarray) -> StoredValues:
    grid = run.computed.output_scale, run.computed.output_offset
    return StoredValues(tensor, sources, run.target.formats.activations, *grid)


@dataclass(frozen=True)
class _WithErrors(StoredValues):
    """Clean sums, apart from these, as they would be stored."""

    errors: Errors = field(kw_only=True)
    computed: Computed = field(kw_only=True)

    def values(
        self, rows: np.ndarray, elements: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | float]:
        values, scales = super().values(rows, elements)
        if len(self.errors.at):
            order, at = self.errors.at.argsort(), rows * self.size + elements
            places = order[self.errors.at.searchsorted(at, sorter=order).clip(max=len(order) - 1)]
            values = np.where(self.errors.at[places] == at, self.errors.values[places], values)
        return self.computed.stored(torch.from_numpy(values), self.format).numpy(), scales
