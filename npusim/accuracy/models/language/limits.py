"""The ranges of a language model's layers, and range checks on whole batches of requests."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy

import numpy as np
import torch
from torch import Tensor

from npusim.accuracy.inject.ranges import RangeCheck, count_outside, restrict, site_name
from npusim.accuracy.models.language.transformer import TokenRows
from npusim.base.jit import njit
from npusim.compiler.protection import Protection
from npusim.networks.language.decoder import Decoder
from npusim.networks.model import Group

_SAME_WIDTH = {2: torch.int16, 4: torch.int32}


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

    def __init__(self, sites: int, prompt_tokens: int) -> None:
        self.first = np.zeros((sites, 2), np.float32)
        """Of the finite values, while the first token was generated."""
        self.seen = np.zeros((2, sites, 2), np.float32)
        """Of all that this run itself computed, in its prompt pass and in the later ones."""
        self._by_token = np.zeros((prompt_tokens, sites, 2), np.float32)
        self._is_fork = False
        self.alarms = Counter[tuple]()
        """The values that a check changed, by position, site and check."""

    def for_a_fork(self) -> "Ranges":
        """For a run that takes over this one's values up to some token and block."""
        fork = copy(self)
        fork.first, fork.seen, fork._is_fork = self.first.copy(), np.zeros_like(self.seen), True
        fork.alarms = Counter()
        return fork

    def forget_alarms_from(self, position: int) -> None:
        """For tokens that were tried, and not taken."""
        self.alarms = Counter({key: x for key, x in self.alarms.items() if key[0] < position})

    def starts_like(self, other: "Ranges") -> bool:
        return np.array_equal(self.first, other.first)

    def see(self, sites: list[int], rows: np.ndarray, decoding: bool) -> None:
        seen = self.seen[int(decoding)]
        seen[sites] = _spanning(np.concatenate((seen[None, sites], rows)))

    def record(self, sites: list[int], rows: np.ndarray, start: int) -> None:
        """The finite ranges of the prompt's tokens from `start` on."""
        self.first[sites] = _spanning(np.concatenate((self._by_token[:start, sites], rows)))
        if not self._is_fork:
            self._by_token[start:, sites] = rows


def _spanning(ranges: np.ndarray) -> np.ndarray:
    return np.stack((ranges[..., 0].min(0), ranges[..., 1].max(0)), -1)


class RangeRecorder:
    """The range of each row of a batch, site by site."""

    def __init__(self, decoding: bool) -> None:
        self._decoding = decoding
        self._noted: dict[int, np.ndarray] = {}
        self._finite: dict[int, np.ndarray] = {}

    def note(self, site: int, output: Tensor) -> None:
        self._noted[site] = self._finite[site] = row_ranges(output)
        if not self._decoding and not np.isfinite(self._noted[site]).all():
            self._finite[site] = row_ranges(output.nan_to_num(0, 0, 0))

    def hand_over(self, ranges: Sequence[Ranges], batch: TokenRows) -> None:
        if not (sites := list(self._noted)):
            return
        noted, finite = (np.stack(list(x.values()), 1) for x in (self._noted, self._finite))
        for each, span, rows in zip(ranges, batch.spans, batch.rows, strict=True):
            each.see(sites, noted[rows], self._decoding)
            if not self._decoding:
                each.record(sites, finite[rows], span.start)


def row_ranges(output: Tensor) -> np.ndarray:
    """Each row's least and greatest value, and 0. A NaN shows at one end or the other."""
    bits = output.view(len(output), -1).view(_SAME_WIDTH[output.element_size()]).numpy()
    ends = torch.from_numpy(_widest_bits(bits, np.iinfo(bits.dtype).min))
    return ends.view(output.dtype).float().numpy()


@njit()
def _widest_bits(bits: np.ndarray, sign: int) -> np.ndarray:
    """Floats of one sign are ordered as their bits are, and integers compare much faster."""
    ends, narrow = np.empty((len(bits), 2), bits.dtype), bits.dtype.type
    for index, row in enumerate(bits):
        low = high = narrow(0)
        for column in range(len(row)):
            low, high = max(low, narrow(row[column] ^ sign)), max(high, row[column])
        ends[index, 0], ends[index, 1] = low ^ sign, high
    return ends


class Limits:
    """Some protections' range checks, in order."""

    def __init__(
        self, sites: Sites, checks: Sequence[tuple[Protection, RangeCheck]], dtype: torch.dtype
    ) -> None:
        self.sites, self._dtype = sites, dtype
        self.needs_first = any(check.needs_first for _, check in checks)
        self._checks = [
            (
                check,
                np.array(
                    [[owner.covers(x, phase) for x in sites.layers] for phase in (False, True)]
                ),
            )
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
                found.append(
                    (check, covered[int(decoding)], stored.float().expand(first.shape).numpy())
                )
        return found

    def checker(
        self, ranges: Sequence[Ranges], batch: TokenRows, decoding: bool
    ) -> Callable[[int, Tensor], None]:
        """What checks a site's output in place, for the requests of this batch."""
        counts = [span.count for span in batch.spans]
        checks = [
            (check, guarded, np.repeat(bounds.swapaxes(0, 1), counts, 1))
            for check, guarded, bounds in self._bounds(ranges, decoding)
        ]

        def apply(site: int, output: Tensor) -> None:
            for number, (check, guarded, bounds) in enumerate(checks):
                if guarded[site] and (outside := _outside(row_ranges(output), bounds[site])).any():
                    rows, flat = np.flatnonzero(outside), output.view(len(output), -1)
                    low, high = torch.from_numpy(bounds[site, rows].T[..., None]).to(self._dtype)
                    alarms = count_outside(flat[rows], low, high).tolist()
                    flat[rows] = restrict(flat[rows], low, high, check.action)
                    owners = np.searchsorted(np.cumsum(counts), rows, side="right")
                    positions = batch.positions[rows].tolist()
                    for owner, position, count in zip(owners, positions, alarms, strict=True):
                        ranges[owner].alarms[position, site, number] = count

        return apply

    def trips(self, ranges: Sequence[Ranges]) -> np.ndarray:
        """For runs that were watched but not checked: whether a check would have changed each."""
        tripped = np.zeros(len(ranges), bool)
        for decoding in (False, True):
            for _, guarded, bounds in self._bounds(ranges, decoding) if ranges else ():
                seen = np.stack([each.seen[int(decoding)] for each in ranges])
                tripped |= _outside(seen, bounds)[:, guarded].any(1)
        return tripped


def _outside(ranges: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return ~((ranges[..., 0] >= bounds[..., 0]) & (ranges[..., 1] <= bounds[..., 1]))
