"""The ranges of a language model's layers, and range checks on whole batches of requests."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from npusim.accuracy.ranges import RangeCheck, restrict, site_name
from npusim.networks.decoder import Decoder
from npusim.networks.model import Group

if TYPE_CHECKING:
    from npusim.compiler.protection import Protection


class Sites:
    """Numbers every run of a layer on the array in one pass."""

    def __init__(self, model: Decoder) -> None:
        network = model.network(Group(1, 1, 1))
        runs = zip(network.layers, network.counts, strict=True)
        sites = [(block, layer) for layer, n in runs if layer.on_array for block in range(n)]
        self.layers = [layer for _, layer in sites]
        self.index = {(block, layer.role): i for i, (block, layer) in enumerate(sites)}
        self.names = [site_name(layer, block) for block, layer in sites]
        self._outer_depths = dict.fromkeys(("project_out", "head"), model.shape.blocks)
        self._outer_depths["project_in"] = -1

    def depth(self, block: int, role: str) -> int:
        """The first block that a fault here can change."""
        return self._outer_depths.get(role, block)


class Ranges:
    """One request's least and greatest output at each site. A range always includes 0."""

    def __init__(self, sites: int) -> None:
        self.first = np.zeros((sites, 2), np.float32)
        """Of the finite values, while the first token was generated."""
        self.seen = np.zeros((2, sites, 2), np.float32)
        """Of all that this run itself computed, in its prompt pass and in the later ones."""

    def for_a_fork(self) -> "Ranges":
        fork = copy(self)
        fork.first, fork.seen = self.first.copy(), np.zeros_like(self.seen)
        return fork

    def starts_like(self, other: "Ranges") -> bool:
        return np.array_equal(self.first, other.first)


class Notebook:
    """The range of each row of a batch, site by site."""

    def __init__(self) -> None:
        self._noted: dict[int, Tensor] = {}
        self._finite: dict[int, Tensor] = {}

    def note(self, site: int, output: Tensor, decoding: bool) -> None:
        self._noted[site] = self._finite[site] = _row_ranges(output)
        if not decoding and not self._noted[site].isfinite().all():
            self._finite[site] = _row_ranges(output.nan_to_num(0, 0, 0))

    def hand_over(self, ranges: Sequence[Ranges], rows: Sequence[slice], decoding: bool) -> None:
        sites = list(self._noted)
        if not sites:
            return
        for each, found in zip(ranges, _by_request(self._noted, rows), strict=True):
            seen = each.seen[int(decoding)]
            seen[sites, 0] = np.minimum(seen[sites, 0], found[:, 0])
            seen[sites, 1] = np.maximum(seen[sites, 1], found[:, 1])
        if not decoding:
            for each, found in zip(ranges, _by_request(self._finite, rows), strict=True):
                each.first[sites] = found


def _row_ranges(output: Tensor) -> Tensor:
    rows = output.flatten(1)
    return torch.stack((rows.amin(1), rows.amax(1)))


def _by_request(noted: dict[int, Tensor], rows: Sequence[slice]) -> np.ndarray:
    """Indexed by request, site and end."""
    lows, highs = torch.stack(list(noted.values()), -1).float().numpy()
    starts = [each.start for each in rows]
    ends = np.minimum.reduceat(lows, starts).clip(max=0), np.maximum.reduceat(highs, starts).clip(0)
    return np.stack(ends, -1)


class Limits:
    """Some protections' range checks, in order."""

    def __init__(
        self, sites: Sites, checks: Sequence[tuple["Protection", RangeCheck]], dtype: torch.dtype
    ) -> None:
        self.sites, self._dtype = sites, dtype
        self.needs_first = any(check.needs_first for _, check in checks)
        self._checks = [
            (check, np.array([[owner.covers(x, phase) for x in sites.layers] for phase in (0, 1)]))
            for owner, check in checks
        ]

    def _bounds(self, ranges: Sequence[Ranges], decoding: bool) -> list[tuple]:
        """Each check, the sites that it guards, and bounds by request, site and end."""
        found, largest = [], torch.finfo(self._dtype).max
        for check, covered in self._checks:
            if covered[int(decoding)].any() and (decoding or not check.needs_first):
                first = np.stack([each.first for each in ranges]).astype(float)
                bounds = torch.from_numpy(check.bounds(self.sites.names, first))
                stored = bounds.clamp(-largest, largest).to(self._dtype)
                found.append((check, covered[int(decoding)], stored.expand(first.shape)))
        return found

    def checker(
        self, ranges: Sequence[Ranges], counts: Sequence[int], decoding: bool
    ) -> Callable[[int, Tensor], None]:
        """What checks a site's output in place, for requests with `counts` rows each."""
        checks = [
            (check, guarded, bounds.repeat_interleave(torch.tensor(counts), 0)[..., None])
            for check, guarded, bounds in self._bounds(ranges, decoding)
        ]

        def apply(site: int, output: Tensor) -> None:
            for check, guarded, bounds in checks:
                if guarded[site]:
                    low, high = bounds[:, site].unbind(1)
                    restrict(output.view(len(output), -1), low, high, check.action)

        return apply

    def trips(self, ranges: Sequence[Ranges]) -> np.ndarray:
        """For runs that were watched but not checked: whether a check would have changed each."""
        tripped = np.zeros(len(ranges), bool)
        for decoding in (False, True):
            for _, guarded, bounds in self._bounds(ranges, decoding) if ranges else ():
                seen = np.stack([each.seen[int(decoding)] for each in ranges])
                low, high = bounds.float().numpy().transpose(2, 0, 1)
                inside = (seen[..., 0] >= low) & (seen[..., 1] <= high)
                tripped |= ~inside[:, guarded].all(1)
        return tripped
