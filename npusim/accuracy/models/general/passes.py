"""One sample's way through any module: clean, for one faulty request, or for many side by side."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from npusim.accuracy.inject.datapath import Datapath, LayerSetup, wrong_outputs
from npusim.accuracy.inject.precision import Computed, Likeness, Precision
from npusim.accuracy.inject.products import Batched, Convolution, Product
from npusim.accuracy.inject.rows import among, differs, rows_of
from npusim.accuracy.models.general.copies import FaultyCopies
from npusim.accuracy.models.general.names import LayerNames, ProductRun
from npusim.accuracy.models.general.walk import ProductWalk, as_operator, aten
from npusim.base.errors import InputError
from npusim.compiler.hooks import STORED, Errors, Flips, LayerRun, Requests
from npusim.networks.readers.torch.values import tensors_in
from npusim.networks.readers.torch.walk import ModulePaths

# These give Python a tensor's values without running any operator.
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__format__}


class AllLost(BaseException):
    """No request follows the clean pass any longer. A module's `except Exception` lets it by."""


class Shared(NamedTuple):
    """What the passes of one sample have in common."""

    paths: ModulePaths
    names: LayerNames
    precision: Precision | None
    """None computes as the module itself would."""
    known: dict[str, Computed]
    """Clean layers by key, which needn't be computed again."""
    lasting: Callable[[ProductRun, Tensor], Tensor]
    """Gives the same tensor each time for weights that a module makes anew in every pass."""


class CleanWalk(ProductWalk):
    """Without faults or protections. If it `keeps`, it adds its first pass's layers to `known`."""

    def __init__(self, shared: Shared, keeps: bool = False) -> None:
        super().__init__(shared.paths, shared.names)
        self._shared, self._keeps, self.runs = shared, keeps, list[ProductRun]()

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def multiply(self, run: ProductRun, product: Product) -> Tensor:
        self.runs.append(run)
        if self._shared.precision is None:
            func, args = as_operator(product)
            return func(*args)
        return _as_given(self._clean(run, product)[1], product)[0]

    def _clean(self, run: ProductRun, product: Product) -> tuple[Computed, Tensor]:
        """With its stored output, which the module may change in place."""
        precision, known = self._shared.precision, self._shared.known
        assert precision
        computed = known.get(run.key)
        if computed is None:
            keeps = self._keeps and not run.token
            inputs, weights = product.inputs[None], product.weights[None]
            if keeps:
                inputs = inputs.clone()
                weights = weights.clone() if isinstance(product, Batched) else weights
            computed = self._computed(run, product, inputs, weights)
            known |= {run.key: computed} if keeps else {}
        output = precision.stored_output(computed, computed.accumulators)
        return computed, output.clone() if output is computed.accumulators else output

    def _computed(
        self,
        run: ProductRun,
        form: Product,
        inputs: Tensor,
        held: Tensor,
        like: Likeness | None = None,
    ) -> Computed:
        """For these rows of requests, in place of the operands of `form`."""
        assert self._shared.precision
        bias = None if form.bias is None else form.bias.float()
        weights = held.float() if isinstance(form, Batched) else form.weights
        weights = weights if isinstance(form, Batched) else self._shared.lasting(run, weights)
        product = replace(form, inputs=inputs.float(), weights=weights, bias=bias)
        if isinstance(product, Convolution):
            product = _frames_as_depth(product, run)
        computed = self._shared.precision.compute(run.layer, product, run.instance, like)
        return computed._replace(part=run.part)


def _frames_as_depth(product: Convolution, run: ProductRun) -> Convolution:
    """One request may convolve several images, such as a clip's frames."""
    if product.inputs.shape[1] == 1:
        return replace(product, inputs=product.inputs[:, 0])
    if len(product.stride) == 3:
        raise InputError(f"{run.key} convolves several volumes for one request")
    return replace(
        product,
        inputs=product.inputs.transpose(1, 2),
        weights=product.weights[:, :, None],
        stride=(1, *product.stride),
        padding=(0, *product.padding),
        dilation=(1, *product.dilation),
    )


def _as_given(output: Tensor, form: Product) -> Tensor:
    """A row for each request, each as the module's own operator gives it."""
    if isinstance(form, Convolution):
        output = output[:, None] if len(form.inputs) == 1 else output.transpose(1, 2).contiguous()
    return (output if form.inputs.is_floating_point() else output.round()).to(form.inputs.dtype)


class FaultyWalk(CleanWalk):
    """One request, whose values the module itself goes on with. `flips` are by runs' keys."""

    def __init__(
        self, shared: Shared, datapath: Datapath, requests: Requests, flips: Mapping[str, Flips]
    ) -> None:
        super().__init__(shared)
        self._datapath, self.requests, self._flips = datapath, requests, flips
        self.flipped = np.full((len(requests), 2), np.nan)
        """For each request, its single fault's element, before and after."""

    def multiply(self, run: ProductRun, product: Product) -> Tensor:
        clean, first = self._shared.known.get(run.key), np.zeros(1, np.int64)
        like = (clean, first) if clean and clean.layer == run.layer else None
        computed = self._computed(run, product, product.inputs[None], product.weights[None], like)
        return _as_given(self._through(run, computed, first), product)[0]

    def _through(self, run: ProductRun, computed: Computed, rows: np.ndarray) -> Tensor:
        """The stored outputs of these requests, each of which has its own row of `computed`."""

        def finish(started: LayerRun, setup: LayerSetup, errors: Errors) -> Tensor:
            sums = computed.accumulators  # which a check may still ask for
            return self._datapath.finish(
                started, setup, sums.clone() if setup.checks else sums, errors
            )

        return self._executed(run, computed, rows, np.arange(len(rows)), finish)

    def _executed(
        self,
        run: ProductRun,
        computed: Computed,
        rows: np.ndarray,
        sources: np.ndarray,
        finish: Callable,
    ) -> Any:
        requests = self.requests.take(rows)
        tokens = requests.tokens + run.token
        requests = replace(requests, decoding=run.token > 0, tokens=tokens, pass_index=run.token)
        flips = among(self._flips.get(run.key), rows)
        if is_in_output := flips and (flips.writes >= STORED).all():
            # On a path that a fault has changed, a layer may be smaller than it was.
            sizes = zip(("group", "m", "n"), computed.product.shape, strict=False)
            flips = flips._replace(**{axis: getattr(flips, axis) % size for axis, size in sizes})
        started, setup = self._datapath.start(computed, requests, sources, flips)
        errors = setup.executor.execute(started, setup.placement)
        if flips and is_in_output:
            self.flipped[rows[flips.rows]] = started.before_and_after(flips, errors)
        return finish(started, setup, errors)


class CopyingWalk(FaultyWalk):
    """Many requests beside the clean pass. Each gets its copies at its first wrong value."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.copies, self.harmed = FaultyCopies(), np.arange(0)
        """The request of each copy."""
        self._unharmed, self._is_reading = np.arange(len(self.requests)), False

    def operate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_reading:
            self._is_reading = False
            self.copies.lose_those_unlike(args[0])
            return True
        return self.copies.run(func, args, kwargs)

    def reads(self, tensor: Tensor) -> None:
        self._is_reading = True  # so that the copies are compared where no walk sees it
        aten.equal(tensor, tensor)

    def multiply(self, run: ProductRun, product: Product) -> Tensor:
        if len(self.copies.lost) == len(self.requests):
            raise AllLost
        clean, output = self._clean(run, product)
        is_idle = self._datapath.setup(run.layer, run.token > 0).is_idle
        advanced = self._advance(run, product, clean, is_idle)
        admitted = self._admit(run, clean, output, is_idle)
        if admitted is not None:
            earlier = output.expand(self.copies.count, *output.shape[1:])
            advanced = torch.cat([earlier if advanced is None else advanced, admitted])
            self.copies.count = len(self.harmed)
        result = _as_given(output, product)[0]
        if advanced is not None:
            self.copies.give(result, _as_given(advanced, product))
        return result

    def _advance(
        self, run: ProductRun, form: Product, clean: Computed, is_idle: bool
    ) -> Tensor | None:
        rows, copies = self.harmed, self.copies
        if not len(rows):
            return None
        inputs, held = copies.of(form.inputs), None
        if isinstance(form, Batched):
            held = copies.of(form.weights)
        else:  # all requests share these
            for each in tensors_in([form.weights, form.bias]):
                copies.lose_those_unlike(each)
        is_passed_over = is_idle and among(self._flips.get(run.key), rows) is None
        if inputs is None and held is None and is_passed_over:
            return None
        inputs, held = (
            x.expand(len(rows), *x.shape) if own is None else own
            for x, own in ((form.inputs, inputs), (form.weights, held))
        )
        computed = self._computed(run, form, inputs, held, (clean, np.zeros_like(rows)))
        if is_passed_over:
            return self._datapath.precision.stored_output(computed, computed.accumulators)
        return self._through(run, computed, rows)

    def _admit(
        self, run: ProductRun, clean: Computed, output: Tensor, is_idle: bool
    ) -> Tensor | None:
        """The outputs of the requests that this layer is the first to get wrong."""
        rows = self._unharmed
        if not len(rows) or (is_idle and among(self._flips.get(run.key), rows) is None):
            return None
        wrong, outputs = self._executed(
            run, clean, rows, np.zeros_like(rows), lambda *x: wrong_outputs(self._datapath, *x)
        )
        changed = np.flatnonzero(differs(outputs, output)) if len(wrong) else wrong
        if not len(changed):
            return None
        self.harmed = np.append(self.harmed, rows[wrong[changed]])
        self._unharmed = np.delete(rows, wrong[changed])
        return rows_of(outputs, changed)


class HostReads(TorchFunctionMode):
    """Being there, it also keeps `nn.Transformer` from running a block as one opaque operator."""

    def __init__(self, walk: ProductWalk) -> None:
        super().__init__()
        self._walk = walk

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            self._walk.reads(args[0])
        return func(*args, **kwargs or {})
