"""The energy table."""

from typing import Annotated

from pydantic import Field

from npusim.hardware.formats import FormatName
from npusim.spec import Spec, written
from npusim.units import Joules, Watts

# Far above any real price, and low enough that totals stay finite.
_Price = Annotated[Joules, Field(le=1e6)]
_Leakage = Annotated[Watts, Field(le=1e6)]


class MacEnergy(Spec):
    """One multiply and one add at 7 nm (Jouppi et al., ISCA 2021), by the wider operand."""

    fp32: _Price = written("1.69 pJ")
    """1.31 + 0.38 pJ in the source."""
    fp16: _Price = written("0.5 pJ")
    """0.34 + 0.16 pJ in the source."""
    bf16: _Price = written("0.32 pJ")
    """0.21 + 0.11 pJ in the source."""
    fp8: _Price = written("0.16 pJ")
    """Not in the source: half of bf16."""
    int32: _Price = written("1.69 pJ")
    """Not in the source: as fp32."""
    int8: _Price = written("0.077 pJ")
    """0.07 + 0.007 pJ in the source."""
    int4: _Price = written("0.0385 pJ")
    """Not in the source: half of int8."""

    def of(self, name: FormatName) -> float:
        return float(getattr(self, name))


class Energy(Spec):
    """What each kind of work costs. Defaults are at 7 nm, from Jouppi et al., ISCA 2021."""

    mac: MacEnergy = written({})
    """One MAC on the array, for each format."""
    vector_op: _Price = written("0.38 pJ")
    """One operation on one vector lane, taken as an fp32 add."""
    sram_byte: _Price = written("1.75 pJ")
    """One byte read from or written to a buffer (14 pJ for 64 bits of a 1 MB SRAM)."""
    dram_byte: _Price = written("43.75 pJ")
    """One byte to or from DRAM (350 pJ for 64 bits, the middle of HBM2's range)."""
    leakage_pe: _Leakage = written("10 uW")
    """Static power of one PE or vector lane. An assumption: replace it with your process's."""
    leakage_megabyte: _Leakage = written("20 mW")
    """Static power of 1 MB of buffer. An assumption too."""
