"""Finds the chips of a system that would do the same work at the same times.

Replicas are alike if they begin alike and lie on chips that are, and chips are alike if they hold
the same stages of replicas that are. Groups are split by those two rules until neither splits any.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Spot(NamedTuple):
    """Where a replica lies."""

    kind: Hashable
    """Equal for those that would run alike on chips of their own."""
    stages: Sequence[Sequence[int]]
    """The chips of each."""


def alike(spots: Sequence[Spot]) -> tuple[list[list[int]], list[list[int]]]:
    """Groups of replicas, as places in `spots`, and groups of chips. Each is in order."""
    held: dict[int, list[tuple[int, int]]] = {}
    for at, spot in enumerate(spots):
        for stage, chips in enumerate(spot.stages):
            for chip in chips:
                held.setdefault(chip, []).append((at, stage))
    numbers, kinds = sorted(held), _numbered(each.kind for each in spots)
    while True:
        marks = _numbered(tuple((kinds[at], stage) for at, stage in held[x]) for x in numbers)
        of_chip = dict(zip(numbers, marks, strict=True))
        finer = _numbered(
            (kind, *(frozenset(map(of_chip.get, chips)) for chips in spot.stages))
            for kind, spot in zip(kinds, spots, strict=True)
        )
        if finer == kinds:
            return _groups(range(len(spots)), kinds), _groups(numbers, marks)
        kinds = finer


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _groups(members: Iterable[int], marks: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = [[] for _ in range(max(marks) + 1)]
    for member, mark in zip(members, marks, strict=True):
        groups[mark].append(member)
    return groups
