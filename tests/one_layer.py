"""Runs one GEMM under a protection, in time or in values."""

import numpy as np
import torch

from npusim.accuracy.inject.datapath import Datapath, hooks_of
from npusim.accuracy.inject.precision import Precision
from npusim.accuracy.inject.products import Dense
from npusim.compiler.hooks import STORED, Flips, Requests
from npusim.compiler.plan import Target
from npusim.hardware.presets import resolve_npu
from npusim.networks.layer import Layer
from npusim.registry import build

FP32 = {"weights": "fp32", "activations": "fp32", "accumulator": "fp32"}
INT8 = {"weights": "int8", "activations": "int8", "accumulator": "int32"}


def small_npu(faults=None, formats=FP32, **array):
    array = {"rows": 8, "cols": 8, **array}
    return {"base": "memory-centric", "array": array, "formats": formats, "faults": faults}


def target_of(npu, seed=0):
    return Target(resolve_npu(npu), seed=seed)


def gemm(m, n, k, groups=1):
    return Layer("g", "gemm", m, n, k, groups, output_elements=groups * m * n)


def plan_of(protection, layer, target):
    return build("protections", protection).rewrite(target.plan(layer), target, False)


def worst_plan_of(protection, layer, target):
    return build("protections", protection).at_worst().rewrite(target.plan(layer), target, False)


def trace(folder, *shapes):
    path = folder / "gemms.csv"
    rows = (f"g{at},{m},{n},{k}\n" for at, (m, n, k) in enumerate(shapes))
    path.write_text("name,m,n,k\n" + "".join(rows))
    return str(path)


def dense(requests, m, n, k, seed=0):
    random = torch.Generator().manual_seed(seed)
    sizes = (requests, m, k), (n, k), (n,)
    return Dense(*(torch.randn(size, generator=random) for size in sizes))


def flips(*elements):
    """Each as (request, m, n, mask)."""
    rows, m, n, masks = np.array(elements).T
    return Flips(rows, np.zeros_like(rows), m, n, masks, np.full_like(rows, STORED))


def run_layer(protections, product, target, flipped=None, kind="gemm"):
    """The output, the fault-free one, and what befell each request."""
    layer, precision = Layer("g", kind), Precision(target.formats)
    if precision.needs_calibration:
        with precision.calibrating():
            precision.compute(layer, product)
    hooks = hooks_of([build("protections", each) for each in protections])
    requests, sound = (Requests.new(range(len(product.inputs))) for _ in range(2))
    output = Datapath(precision, target, hooks, flipped is None).run(
        layer, product, requests, flipped
    )
    clean = Datapath(precision, target, standing=False).run(layer, product, sound)
    return output, clean, requests.tally
