"""The memories' ECC, as one of a campaign's protections. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from npusim.compiler.hooks import Numerics
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection

ECC_EVENTS = ("corrections", "refetches")


class ErrorCorrection(Protection):
    """Stands for the memories' ECC among a campaign's protections. Without it, none is decoded."""

    kind: str = "ecc"

    def numerics(self) -> Numerics:
        return Numerics()


def with_ecc(protections: Sequence[Protection], target: Target) -> Sequence[Protection]:
    """ECC counts as a protection, where it has faults to act on."""
    memories = target.npu.memories
    acts = any(each.site in memories and memories[each.site].ecc for each in target.npu.faults)
    return [*protections, ErrorCorrection()] if acts else protections


def ecc_counts(target: Target, events: Mapping[str, Any]) -> dict[str, int]:
    """For the summary, from each request's counts in the protected run."""
    return {key: int(sum(events[key])) for key in ECC_EVENTS if with_ecc((), target)}
