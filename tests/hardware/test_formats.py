"""The formats' bytes, speed and energy, by hand."""

import pytest

from npusim.hardware.energy import MacEnergy
from npusim.hardware.engines import Array
from npusim.hardware.formats import Formats, size_bytes


def test_nvfp4_has_a_byte_of_scale_for_each_16_elements():
    assert size_bytes(1600, "nvfp4") == Formats(weights="nvfp4").weight_bytes(1600) == 800 + 100
    assert size_bytes(1600, "mxfp4") == 800 + 50
    with pytest.raises(ValueError, match="no block"):
        Formats(accumulator="nvfp4")


def test_int16_is_as_wide_and_as_fast_as_bf16_and_priced_between_its_neighbours():
    narrow, wide = (Array(rows=4, cols=4, pe_bits=bits) for bits in (8, 16))
    assert size_bytes(10, "int16") == 20
    assert narrow.macs_per_cycle("int16", "int8") == 0.5
    assert wide.macs_per_cycle("int16", "int16") == 1
    assert wide.macs_per_cycle("nvfp4", "nvfp4") == 4
    int8, int16, int32 = (MacEnergy().of(name, "int32") for name in ("int8", "int16", "int32"))
    assert int8 < int16 < int32


def test_sparsity_is_saved_as_it_is_written():
    assert Formats(sparsity="2:4").model_dump()["sparsity"] == "2:4"
