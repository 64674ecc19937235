"""Computes a convolution anew only where its input differs from a clean pass's.

A wrong value spreads by one kernel's width a layer, so most of a deep network's work is known.
"""

import numpy as np
import torch
from torch.nn import functional

from npusim.accuracy.pooling import max_pool
from npusim.accuracy.products import Convolution, Product

_GATHER_MACS = 100  # what gathering one input costs, against a MAC of the plain convolution
_FEWEST_MACS = 10**7


def patched(
    product: Product, clean: Product, clean_sums: torch.Tensor, sources: np.ndarray
) -> torch.Tensor | None:
    """The product's sums, whose row i is like row `sources[i]` of the clean ones.

    None where the plain operator is faster.
    """
    groups, m, n, k = product.shape
    is_plain = isinstance(product, Convolution) and product.dilation == (1, 1) and groups == 1
    if not is_plain or m * n * k < _FEWEST_MACS or not clean_sums.is_cpu:
        return None
    assert isinstance(product, Convolution)
    inputs, before, kernel = product.inputs, clean.inputs.numpy(), product.weights.shape[2:]
    differs = [
        (own != before[at]).any(axis=0) for own, at in zip(inputs.numpy(), sources, strict=True)
    ]
    sides = [product.padding[1]] * 2 + [product.padding[0]] * 2
    marks = functional.pad(torch.from_numpy(np.stack(differs)).float(), sides)
    row, y, x = max_pool(marks, list(kernel), list(product.stride)).nonzero().unbind(1)
    if len(row) * (n + _GATHER_MACS) > len(inputs) * m * n:
        return None
    windows = functional.pad(inputs, sides) if any(sides) else inputs
    for axis, taps, step in zip((2, 3), kernel, product.stride, strict=True):
        windows = windows.unfold(axis, taps, step)
    sums = clean_sums.index_select(0, torch.from_numpy(sources))
    patches = windows[row, :, y, x].flatten(1)
    sums[row, :, y, x] = functional.linear(patches, product.weights.flatten(1), product.bias)
    return sums
