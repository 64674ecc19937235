"""One set of protections, as it acts on a language model's values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npusim.accuracy.inject.datapath import Datapath, Hook
from npusim.accuracy.inject.faults import Fault
from npusim.accuracy.inject.precision import Computed, Precision
from npusim.accuracy.inject.ranges import RangeCheck, Repair
from npusim.accuracy.models.language.decoding import Moment
from npusim.accuracy.models.language.limits import Limits, Sites
from npusim.accuracy.models.language.transformer import Gemm
from npusim.accuracy.models.language.weights import DTYPES
from npusim.compiler.hooks import STORED, Flips, LayerRun, Numerics, Requests
from npusim.compiler.plan import Target
from npusim.networks.layer import Layer


class ProtectionSet:
    """Range checks run on whole batches. Other hooks see one request's GEMM at a time."""

    def __init__(self, hooks: Sequence[Hook], sites: Sites, target: Target, standing: Any) -> None:
        checks = [(owner, each) for owner, each in hooks if isinstance(each, RangeCheck)]
        others = [(owner, each) for owner, each in hooks if not isinstance(each, RangeCheck)]
        self.limits = Limits(sites, checks, DTYPES[target.formats.activations])
        self.has_hooks = bool(others)
        self.sees_sound_layers = any(
            type(each).output is not Numerics.output and not isinstance(each, Repair)
            for _, each in others
        )
        """Some hook may change a layer that no fault has touched."""
        self.has_standing_faults, self._sites = bool(standing), sites
        self._depth = target.npu.array.depth.default

        def is_checked(layer: Layer, decoding: bool) -> bool:
            return any(
                x.covers(layer, decoding) and (decoding or not y.needs_first) for x, y in checks
            )

        self._datapath = Datapath(Precision(target.formats), target, others, standing, is_checked)

    def outputs(
        self,
        moment: Moment,
        gemms: list[Gemm],
        requests: Requests,
        fault: Fault | None = None,
        later: list[Callable[[], None]] | None = None,
    ) -> list[Tensor]:
        """What each GEMM stores, once faults and hooks have acted on it. `later` gets the faults
        that come after the range checks."""
        layer = self._sites.layers[self._sites.index[moment.block, moment.role]]
        token = moment.pass_index
        requests = replace(requests, decoding=token > 0, tokens=token, pass_index=token)
        hit, element = locate(fault, gemms) if fault else (None, ())
        stored = []
        for index, (product, output) in enumerate(gemms):
            flips = None
            if fault and index == hit:
                write = fault.write
                if write > STORED:  # a sliding window's sums start at its first key
                    write += (product.shape[3] - fault.layer.k) // self._depth
                flips = Flips(*np.array([0, *element, fault.mask, write])[:, None])
            clean = output.reshape(1, *product.shape[:3]).float().contiguous()
            # Each of a pass's routed tokens has hits of its own.
            instance = moment.block + index * len(self._sites.layers)
            computed = Computed(layer, instance, product, clean, 1.0, 1.0)
            run, route = self._datapath.start(computed, requests, np.zeros(1, np.int64), flips)
            errors = route.executor.execute(run, route.placement)
            final = self._datapath.finish(run, route, clean.clone(), errors)
            stored.append(final.view(output.shape))
            if route.late and later is not None:
                later.append(partial(_strike, route.late, run, output))
        return stored


def _strike(faults: Numerics, run: LayerRun, output: Tensor) -> None:
    values = output.reshape(run.computed.accumulators.shape).float().contiguous()
    output.copy_(faults.output(run, values).view(output.shape))


def locate(fault: Fault, gemms: list[Gemm]) -> tuple[int, tuple[int, int, int]]:
    """Which of a layer's real GEMMs holds the faulty element, and where."""
    (group, m, n), planned = fault.element, fault.layer
    if fault.write < STORED:  # an element of a flattened tensor
        return m % len(gemms), fault.element
    if planned.kind == "attention":  # a sliding window holds the latest keys
        return 0, (group, m, n + gemms[0].product.shape[2] - planned.n)
    if planned.gathered_elements:  # the plan can't know which tokens each expert gets
        place = (group * planned.m + m) * planned.n + n  # and a layer may hold only some experts
        return place * len(gemms) // (planned.groups * planned.m * planned.n), (0, 0, n)
    return 0, (group, m, n)


def store(gemms: list[Gemm], outputs: list[Tensor]) -> None:
    for gemm, output in zip(gemms, outputs, strict=True):
        gemm.output.copy_(output)


def are_same(some: list[Tensor], others: list[Tensor]) -> bool:
    pairs = zip(some, others, strict=True)
    return all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)
