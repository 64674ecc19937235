"""Whether the streams' weights and caches fit the memories of the chips that they share."""

from collections.abc import Sequence

from npusim.base.errors import InputError
from npusim.base.units import at_least, pretty
from npusim.hardware.memories import OffChipMemory
from npusim.study.deployment import Deployment


def spare_dram_bytes(deployments: Sequence[Deployment]) -> float:
    """What is left for KV caches to grow into. What doesn't fit its memory is refused."""
    npu = deployments[0].target.npu
    if not (npu.dram.capacity or npu.weights_memory.capacity):
        return float("inf")
    weight_bytes, kv_bytes = map(
        sum, zip(*(each.held_bytes() for each in deployments), strict=True)
    )
    weights, cache = {"weights": weight_bytes}, {"KV cache": kv_bytes}
    if not npu.flash:
        return _spare_bytes(npu.dram, "DRAM", weights | cache)
    _spare_bytes(npu.flash, "flash", weights)
    return _spare_bytes(npu.dram, "DRAM", cache)


def _spare_bytes(memory: OffChipMemory, name: str, held_bytes: dict[str, int]) -> float:
    room_bytes = (memory.capacity or float("inf")) * memory.data_share
    spare_bytes = room_bytes - sum(held_bytes.values())
    if spare_bytes < 0:
        held = " and ".join(f"{at_least(size, 'B')} of {what}" for what, size in held_bytes.items())
        raise InputError(
            f"{held} don't fit {name}, whose limit is {pretty(room_bytes, 'B')}; use "
            f"narrower `formats`, or raise npu.{name.lower()}.capacity",
            key=("npu", name.lower(), "capacity"),
        )
    return spare_bytes
