"""A first-order model of die area."""

from collections.abc import Mapping
from typing import Annotated, Protocol

from pydantic import Field

from npusim.hardware.engines import Array, Vector
from npusim.hardware.memories import Buffer, Dram, Memory
from npusim.spec import Spec

_Size = Annotated[float, Field(ge=0, le=1e12, strict=True)]
_UM2_PER_MM2 = 1e6
_REFERENCE_PE_BITS = 16
# For each data bit of a port: an XOR for each check that it is in, either way, and two to correct.
_GATES = {"parity": 2, "secded": 8.5}


class Floorplan(Protocol):
    """What an `Npu`'s area follows from."""

    array: Array
    vector: Vector
    buffer: Buffer
    dram: Dram
    clock: float

    @property
    def has_dram(self) -> bool: ...

    @property
    def memories(self) -> Mapping[str, Memory]: ...


class Area(Spec):
    """What each part of the chip takes up. Defaults are at 7 nm."""

    pe_um2: _Size = 671
    """One 16-bit PE: TPUv4i's 65,536 take 11% of a die of at most 400 mm² (Jouppi et al., ISCA
    2021). We assume that it grows with the square of `pe_bits`."""
    lane_um2: _Size = 3230
    """One vector lane: LLMCompass's fp32 unit and int32 ALU (Zhang et al., ISCA 2024)."""
    megabyte_mm2: _Size = 0.875
    """1 MB of buffer: TPUv4i's 128 MB take 28% of the same die."""
    gigabyte_per_s_mm2: _Size = 0.0395
    """1 GB/s of DRAM interface: LLMCompass's HBM2e PHY and controller, 16.2 mm² for 410 GB/s."""
    gate_um2: _Size = 0.15
    """One gate of an ECC's encoder or decoder. An assumption."""
    other_mm2: _Size = 0
    """All that the description leaves out: control, interconnect, host and chip-to-chip links."""

    def total_mm2(self, npu: Floorplan) -> float:
        """Spare PEs count. Unlimited activation space doesn't."""
        array = npu.array
        pes = array.units * (array.rows + array.spare_rows) * (array.cols + array.spare_cols)
        pe_um2 = self.pe_um2 * (array.pe_bits / _REFERENCE_PE_BITS) ** 2
        dram_bandwidth = npu.dram.bandwidth * npu.dram.built_per_stated * npu.has_dram
        return (
            (pes * pe_um2 + npu.vector.lanes * self.lane_um2) / _UM2_PER_MM2
            + self.megabyte_mm2 * npu.buffer.total_bytes * npu.buffer.built_per_stated / 1e6
            + self.gigabyte_per_s_mm2 * dram_bandwidth / 1e9
            + self.gate_um2 * _codec_gates(npu) / _UM2_PER_MM2
            + self.other_mm2
        )


def _codec_gates(npu: Floorplan) -> float:
    """A buffer of unlimited bandwidth has a port as wide as the array's edges."""
    array, gates = npu.array, 0.0
    for memory in npu.memories.values():
        if memory.ecc:
            edge_bits = array.units * (array.rows + array.cols) * array.pe_bits
            port_bits = 8 * (vars(memory)["bandwidth"] or 0) / npu.clock or edge_bits
            gates += max(port_bits, memory.ecc.word_bits) * _GATES[memory.ecc.kind]
    return gates
