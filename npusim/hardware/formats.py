"""Number formats: one table for bytes, speed, energy and rounding."""

from typing import Literal, NamedTuple

from npusim.spec import Spec

FormatName = Literal["fp32", "fp16", "bf16", "fp8", "int32", "int8", "int4"]


class NumberFormat(NamedTuple):
    bits: int
    exponent_bits: int = 0

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits


FORMATS: dict[FormatName, NumberFormat] = {
    "fp32": NumberFormat(32, 8),
    "fp16": NumberFormat(16, 5),
    "bf16": NumberFormat(16, 8),
    "fp8": NumberFormat(8, 4),  # E4M3
    "int32": NumberFormat(32),
    "int8": NumberFormat(8),
    "int4": NumberFormat(4),
}


def size_bytes(elements: int, name: FormatName) -> int:
    return -(-elements * FORMATS[name].bits // 8)


class Formats(Spec):
    """How numbers are stored: fp32, fp16, bf16, fp8 (E4M3), int32, int8 or int4."""

    weights: FormatName = "bf16"
    """Weights, in DRAM and on chip."""
    activations: FormatName = "bf16"
    """Layers' inputs and outputs."""
    accumulator: FormatName = "fp32"
    """Partial sums, which faults corrupt."""
    kv: FormatName | None = None
    """A language model's KV cache; by default, as the activations."""

    @property
    def kv_or_default(self) -> FormatName:
        return self.kv or self.activations

    def overridden_by(self, other: "Formats | None") -> "Formats":
        """These formats, except for those that `other` names."""
        return self.model_copy(update=other.model_dump(exclude_unset=True)) if other else self
