"""Whether the streams' weights and caches fit the memories of the chips that they share."""

from collections.abc import Sequence

from npusim.errors import InputError
from npusim.hardware.memories import OffChipMemory
from npusim.study.deployment import Tenant
from npusim.units import at_least, pretty


def spare_dram_bytes(tenants: Sequence[Tenant]) -> float:
    """What is left for KV caches to grow into. What doesn't fit its memory is refused."""
    npu = tenants[0].target.npu
    if not (npu.dram.capacity or npu.weights_memory.capacity):
        return float("inf")
    weight_bytes, kv_bytes = map(sum, zip(*(each.held_bytes() for each in tenants), strict=True))
    weights, cache = (
        f"{at_least(weight_bytes, 'B')} of weights",
        f"{at_least(kv_bytes, 'B')} of KV cache",
    )
    if not npu.flash:
        return _spare_bytes(npu.dram, "DRAM", weight_bytes + kv_bytes, f"{weights} and {cache}")
    _spare_bytes(npu.flash, "flash", weight_bytes, weights)
    return _spare_bytes(npu.dram, "DRAM", kv_bytes, cache)


def _spare_bytes(memory: OffChipMemory, name: str, held_bytes: int, held: str) -> float:
    room_bytes = (memory.capacity or float("inf")) * memory.data_share
    spare_bytes = room_bytes - held_bytes
    if spare_bytes < 0:
        raise InputError(
            f"{held} don't fit {name}, whose limit is {pretty(room_bytes, 'B')}; use "
            f"narrower `formats`, or raise npu.{name.lower()}.capacity",
            key=("npu", name.lower(), "capacity"),
        )
    return spare_bytes
