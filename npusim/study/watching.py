"""What a chip's run has beside its streams: scrubs, self-tests and a meter of exposure."""

from collections.abc import Sequence
from typing import NamedTuple

from npusim.compiler.workload import Workload
from npusim.errors import InputError
from npusim.hardware.npu import Npu
from npusim.protections.upkeep import Upkeep, upkeep_for
from npusim.results.exposure import ExposureMeter
from npusim.study.deployment import Tenant
from npusim.study.schema import Study
from npusim.study.seating import DistinctChip, Seat
from npusim.systems.choice import held_bytes as stored_bytes


class Watch(NamedTuple):
    """As `Host` takes them."""

    records: int
    upkeep: Sequence[Upkeep] = ()
    meter: ExposureMeter | None = None


def watches_memories(npu: Npu) -> bool:
    return bool(npu.fit or npu.has_fit_beyond_array or _has_other_sites(npu))


def _has_other_sites(npu: Npu) -> bool:
    return any(each.site != "pe" for each in npu.faults)


def check_watched(study: Study, tenants: Sequence[Tenant]) -> None:
    npu, is_split = study.npu, any(each.stream.layout.replica_npus > 1 for each in tenants)
    for number in (at for at, each in enumerate(npu.faults) if each.at and is_split):
        cause = "an exact site names a whole layer, and this model is split among chips"
        raise InputError(cause, key=("npu", "faults", number, "at"))


def watch_for(
    study: Study, chip: DistinctChip, workloads: Sequence[Workload], records: int
) -> Watch:
    npu, _, seats = chip
    in_use_bytes = sum(held_bytes(each)["dram"] for each in seats) if npu.dram.scrub else 0
    upkeep = upkeep_for(workloads, in_use_bytes)
    if not (npu.fit or npu.has_fit_beyond_array or (npu.has_ecc and workloads[0].memory_work)):
        return Watch(records, upkeep)
    meter = ExposureMeter(workloads, records)
    return Watch(meter.room(len(workloads) * study.scheduler.window), upkeep, meter)


def held_bytes(seat: Seat) -> dict[str, float]:
    """What it keeps in each memory: weights and caches off the chip, and its activations."""
    npu, need = seat.lowering.target.npu, seat.need
    weight_bytes, kv_bytes = stored_bytes([seat.lowering], seat.replica.tenant.stream)
    sizes = dict.fromkeys(npu.memories, 0.0)
    sizes["buffer"] = need.activation_bytes * need.concurrency
    sizes[npu.path_of("weights")[0]] += weight_bytes
    if npu.has_dram:
        sizes["dram"] += kv_bytes + sizes["buffer"]
    return sizes
