"""What an upset that gets past ECC does to answers, for each place that a chip has a FIT for."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from npusim.accuracy.inject.upsets import Upset, UpsetSite
from npusim.compiler.plan import Target
from npusim.compiler.protection import Precedence, Protection
from npusim.hardware.codes import code_of
from npusim.hardware.formats import FORMATS

if TYPE_CHECKING:
    from pandas import DataFrame


HARM = "harm_by_layer"
"""The key under which a campaign's summary hands these rows to the safety report."""
OUTCOMES = ("harmful", "wrong", "noticed", "stopped", "wrong_uses")
_WIDEST = max(each.bits for each in FORMATS.values())


def upsets_to_try(target: Target, protections: Sequence[Protection], uses: int) -> list[Upset]:
    """Single bits, and the longer bursts that can get past their memory's code."""
    npu, storage = target.npu, target.storage
    assert storage
    generates, found = storage.model.generates and len(storage.model.passes(1)) > 1, []
    for site, memory in npu.memories.items():
        lengths = (at for at, share in enumerate(memory.bursts, 1) if share)
        widths = [
            1,
            *(min(x, _WIDEST) for x in lengths if code_of(memory.ecc).upset_odds(x).silent),
        ]
        for kind, lasts in _contents(target, site, generates) if memory.fit else ():
            own_uses = uses if lasts and not storage.model.generates else 1
            found += [Upset(kind, each, lasts, own_uses) for each in widths]
    if npu.vector.fit:
        hooks = [x.numerics() for x in protections if x.precedence == Precedence.REPEAT]
        votes = any(x and x.votes for x in hooks)
        checks = any(x.precedence >= Precedence.CHECK for x in protections)
        found += [Upset("activations"), *[Upset("vote")] * votes, *[Upset("check")] * checks]
    return list(dict.fromkeys(found))


def _contents(target: Target, site: str, generates: bool) -> Iterator[tuple[UpsetSite, bool]]:
    npu = target.npu
    if site == "buffer":
        yield "weights", False
    if site in npu.path_of("weights") and (site != "buffer" or npu.buffer.keep_weights):
        yield "weights", True
    if site != "flash":
        yield "activations", False
    if site != "flash" and generates:
        yield "kv", site == "dram"


def harm_rows(
    trials: "DataFrame", site: str = "sums", bits: int = 1, lasts: bool = False, uses: int = 1
) -> list[dict[str, Any]]:
    """For each layer, its faults by outcome under the last set of protections.

    A fault that several trials met is harmful, or wrong, if it was so in any of them.
    """
    own = trials[trials["protection"] == trials["protection"].cat.categories[-1]]
    faults = own.assign(silent=own["wrong"] & ~own["detected"], failed=own["failed"] > 0)
    faults = faults.groupby(own["trial"] // uses).agg(
        layer=("layer", "first"),
        wrong_uses=("wrong", "mean"),
        **{name: (name, "any") for name in ("harmful", "wrong", "silent", "failed")},
    )
    faults["noticed"] = faults["wrong"] & ~faults["silent"]
    faults["stopped"] = faults["harmful"] & faults["failed"] & ~faults["wrong"]
    faults["harmful"] |= faults["wrong"]
    sums = faults.assign(trials=1).groupby("layer", observed=True)[["trials", *OUTCOMES]].sum()
    keys = {"site": site, "bits": bits, "lasts": lasts}
    return [keys | row for row in sums.astype(float).reset_index().to_dict("records")]
