"""One batch on its way down the layers. A request is computed from its first wrong value on."""

from collections.abc import Mapping

import numpy as np
import torch

from npusim.accuracy.inject.changed_pixels import ChangedPixels, CleanImages, united
from npusim.accuracy.inject.datapath import Datapath, wrong_outputs
from npusim.accuracy.inject.rows import among, differs, rows_of
from npusim.accuracy.models.traced.operator_trace import TensorRef, Values
from npusim.accuracy.models.traced.segments import CleanPass, SegmentedModel
from npusim.compiler.hooks import Errors, Flips, LayerRun, Requests

PixelsByRef = dict[TensorRef, ChangedPixels]
"""A tensor that is missing is clean in every row."""


class FaultyPass:
    """Request i runs sample `sources[i]` of the clean pass.

    The harmed rows' tensors are held whole or, through local layers, as their changed pixels.
    """

    def __init__(
        self,
        model: SegmentedModel,
        clean: CleanPass,
        datapath: Datapath,
        requests: Requests,
        sources: np.ndarray,
        flips: Mapping[str, Flips],
    ) -> None:
        self._model, self._clean, self._datapath = model, clean, datapath
        self._requests, self._sources, self._flips = requests, sources, flips
        self.harmed, self._unharmed = np.arange(0), np.arange(len(requests))
        self._values: Values = {}
        self._pixels: PixelsByRef | None = None

    def run(self) -> torch.Tensor | None:
        """The outputs of the `harmed` rows, if there are any."""
        for number, layer in enumerate(self._model.layers):
            setup, flips = self._datapath.setup(layer), self._flips.get(layer.name)
            again = among(flips, self.harmed)
            is_plain = not len(self.harmed) or (setup.is_idle and again is None)
            self._hold(number, self._model.is_local[number] and is_plain and not setup.checks)
            if len(self.harmed):
                self._advance(number, again)
            first = among(flips, self._unharmed)
            if len(self._unharmed) and not (setup.is_idle and first is None):
                self._admit(number, first)
        return self._model.outputs(self._values, len(self.harmed)) if len(self.harmed) else None

    def _hold(self, number: int, as_pixels: bool) -> None:
        sources = self._sources[self.harmed]
        refs = self._clean.waiting[number] if len(sources) else {}
        if as_pixels and self._pixels is None:
            self._pixels = {
                ref: self._clean_images(number, ref, sources).changed_in(self._values.pop(ref))
                for ref in refs
            }
        elif not as_pixels and (wrong_pixels := self._pixels) is not None:
            self._values = {
                ref: self._clean_images(number, ref, sources).whole(wrong_pixels.get(ref))
                for ref in refs
            }
            self._pixels = None

    def _clean_images(self, number: int, ref: TensorRef, sources: np.ndarray) -> CleanImages:
        images = self._model.layout.restored(ref, self._clean.waiting[number][ref])
        return CleanImages(images, sources)

    def _advance(self, number: int, flips: Flips | None) -> None:
        """Takes the harmed rows through this layer, up to the next one's input."""
        model, clean, sources = self._model, self._clean.computed[number], self._sources
        if self._pixels is None:
            product = model.product(number, self._values, len(self.harmed))
            requests, like = self._requests.take(self.harmed), (clean, sources[self.harmed])
            output = self._datapath.run(clean.layer, product, requests, flips, like=like)
            model.go_on(number, self._values, output)
            return
        inputs = self._pixels.get(model.trace.steps[model.stops[number]].args[0])
        made = self._datapath.precision.changed_output(clean, inputs, sources[self.harmed])
        self._pixels = self._go_on_pixels(number, self._pixels, made, sources[self.harmed])

    def _go_on_pixels(
        self, number: int, wrong_pixels: PixelsByRef, made: ChangedPixels, sources: np.ndarray
    ) -> PixelsByRef:
        """Like `SegmentedModel.go_on`, with each changed pixel as an image of one pixel."""
        trace, (stop, next_stop) = self._model.trace, self._model.stops[number : number + 2]
        steps, (output,) = trace.steps[stop + 1 : next_stop], trace.steps[stop].makes
        read = [x for x in self._clean.waiting[number] if any(x in step.reads for step in steps)]
        at = united([made, *map(wrong_pixels.get, read)])
        values = {
            x: self._clean_images(number, x, sources).values(wrong_pixels.get(x), at) for x in read
        }
        if len(at) > len(made.at):
            made = self._widened(number, made, at, sources)
        images = {x: each[:, :, None, None] for x, each in (values | {output: made.values}).items()}
        trace.play(images, len(at), stop + 1, next_stop)
        new = {x: ChangedPixels(at, each.flatten(1)) for x, each in images.items() if x not in read}
        return {
            x: each
            for x, each in (wrong_pixels | new).items()
            if x in self._clean.waiting[number + 1]
        }

    def _widened(
        self, number: int, made: ChangedPixels, at: np.ndarray, sources: np.ndarray
    ) -> ChangedPixels:
        """Storing what is already stored changes nothing."""
        clean = self._clean.computed[number]
        values = CleanImages(clean.accumulators, sources).values(made, at)
        return ChangedPixels(at, self._datapath.precision.stored_output(clean, values))

    def _admit(self, number: int, flips: Flips | None) -> None:
        """Of the rows that are clean so far, those that this layer gets wrong become harmed.

        Not so if rounding, a ReLU or a pooling has wiped their errors out by the next layer.
        """
        rows, computed = self._unharmed, self._clean.computed[number]
        requests, sources = self._requests.take(rows), self._sources[rows]
        run, setup = self._datapath.start(computed, requests, sources, flips)
        errors = setup.executor.execute(run, setup.placement)
        if not len(errors.at) and not setup.checks:
            return
        if self._pixels is None:
            wrong = self._join_whole(
                number, run, *wrong_outputs(self._datapath, run, setup, errors)
            )
        else:
            wrong = self._join_pixels(number, run, errors, self._pixels)
        self.harmed, self._unharmed = np.append(self.harmed, rows[wrong]), np.delete(rows, wrong)

    def _join_whole(
        self, number: int, run: LayerRun, rows: np.ndarray, output: torch.Tensor
    ) -> np.ndarray:
        if not len(rows):
            return rows
        model, layout, sources = self._model, self._model.layout, run.sources[rows]
        values = {
            ref: layout.restored(ref, rows_of(kept, sources))
            for ref, kept in self._clean.waiting[number].items()
            if model.trace.last_read[ref] > model.stops[number]
        }
        model.go_on(number, values, output)
        held = {ref: layout.by_request(ref, values, len(rows)) for ref in values}
        if number + 1 < len(model.layers):
            changed = np.zeros(len(rows), bool)
            for ref in held.keys() - self._clean.waiting[number].keys():
                clean = rows_of(self._clean.waiting[number + 1][ref], sources)
                changed |= differs(held[ref], clean)
            if not changed.all():
                rows = rows[changed]
                held = {ref: rows_of(each, np.flatnonzero(changed)) for ref, each in held.items()}
        for ref, each in held.items() if len(rows) else ():
            if len(self.harmed):
                each = torch.cat([layout.by_request(ref, self._values, len(self.harmed)), each])
            self._values[ref] = layout.restored(ref, each)
        return rows

    def _join_pixels(
        self, number: int, run: LayerRun, errors: Errors, wrong_pixels: PixelsByRef
    ) -> np.ndarray:
        clean_images = CleanImages(run.computed.accumulators, run.sources)
        row, _, pixel, channel = run.coordinates(errors.at)
        at, place = np.unique(row * clean_images.pixels + pixel, return_inverse=True)
        sums = clean_images.clean(at)
        sums.numpy()[place, channel] = errors.values
        made = ChangedPixels(at, self._datapath.precision.stored_output(run.computed, sums))
        new, changed = self._go_on_pixels(number, {}, made, run.sources), np.zeros(len(at), bool)
        for ref, each in new.items():
            changed |= differs(
                each.values, self._clean_images(number + 1, ref, run.sources).clean(at)
            )
        row, pixel = np.divmod(at[changed], clean_images.pixels)
        rows, places = np.unique(row, return_inverse=True)
        at = (len(self.harmed) + places) * clean_images.pixels + pixel
        for ref, each in new.items() if len(rows) else ():
            own = ChangedPixels(at, rows_of(each.values, np.flatnonzero(changed)))
            old = wrong_pixels.get(ref)
            wrong_pixels[ref] = own if old is None else old.joined(own)
        return rows
