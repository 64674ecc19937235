"""Picks requests out of a batch, whose tensors have a row for each."""

import numpy as np
import torch

from npusim.compiler.hooks import Flips


def rows_of(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))


def differs(first: torch.Tensor, second: torch.Tensor) -> np.ndarray:
    if first.is_cpu:  # where NumPy compares several times as fast
        return (first.numpy() != second.numpy()).any(axis=tuple(range(1, first.dim())))
    return (first != second).flatten(1).any(dim=1).cpu().numpy()


def among(flips: Flips | None, rows: np.ndarray) -> Flips | None:
    """Renumbered for a batch of these rows."""
    if flips is None or not len(rows):
        return None
    places = np.full(max(rows.max(), flips.rows.max()) + 1, -1)
    places[rows] = np.arange(len(rows))
    present = places[flips.rows] >= 0
    return flips._replace(rows=places[flips.rows]).take(present) if present.any() else None
