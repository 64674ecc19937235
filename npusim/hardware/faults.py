"""Fault profiles: how often, and how, each PE corrupts the partial sums that it writes."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, model_validator

from npusim.errors import InputError, unknown_name
from npusim.hardware.fault_rates import Rate
from npusim.hardware.formats import FORMATS, FormatName
from npusim.spec import Spec, Whole, as_list

FaultKind = Literal["flip", "stuck-0", "stuck-1", "truncate", "zero", "dead"]
BitField = Literal["all", "sign", "exponent", "mantissa"]
_FIELDS = ("all", "sign", "exponent", "mantissa")
_WIDEST = max(each.bits for each in FORMATS.values())


class Damage(NamedTuple):
    """What a hit does to the bits of a partial sum: `(bits & ~clear) ^ toggle`."""

    clear: int = 0
    toggle: int = 0
    drops: bool = False
    """The PE passes on the sum that it was given, without its own products."""


def _bit(given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral):
        raise ValueError(f"expected the number of a bit, not {given!r:.60}")
    if not 0 <= int(given) < _WIDEST:
        raise ValueError(f"no format has a bit {given}; they run from 0 to {_WIDEST - 1} at most")
    return int(given)


def _bits(given: Any) -> Any:
    if isinstance(given, str):
        if given not in _FIELDS:
            raise ValueError(unknown_name("field of bits", given, _FIELDS))
        return given
    if isinstance(given, Mapping):
        if given.keys() != {"from", "to"}:
            raise ValueError("write a range of bits like {from: 23, to: 29}")
        given = list(range(_bit(given["from"]), _bit(given["to"]) + 1))
    if not (listed := as_list(given)):
        raise ValueError("this names no bit; a range runs from the lower bit to the higher")
    return tuple(sorted({_bit(each) for each in listed}))


def bit_numbers(bits: BitField | tuple[int, ...], name: FormatName) -> tuple[int, ...]:
    """The bits of this format that are meant, numbered from the least significant."""
    format_ = FORMATS[name]
    sign = format_.bits - 1
    if isinstance(bits, tuple):
        if bits[-1] > sign:
            raise InputError(f"{name} has no bit {bits[-1]}, only 0 to {sign}", key=("bits",))
        return bits
    if bits in ("exponent", "mantissa") and not format_.is_float:
        raise InputError(f"{name} is an integer format, and has no {bits}", key=("bits",))
    spans = {
        "all": (0, sign + 1),
        "sign": (sign, sign + 1),
        "exponent": (format_.mantissa_bits, sign),
        "mantissa": (0, format_.mantissa_bits),
    }
    return tuple(range(*spans[bits]))


class FaultProfile(Spec):
    """One kind of fault, with a rate for each PE."""

    kind: FaultKind = "flip"
    """A hit flips, clears or sets one bit, cuts the mantissa, zeroes the partial sum, or drops
    the PE's products."""
    rate: Rate
    """The probability that one write of a partial sum is corrupted. For a permanent fault, the
    probability that the PE has it."""
    bits: Annotated[BitField | tuple[int, ...], BeforeValidator(_bits)] = "all"
    """The accumulator's bits, of which a hit takes one: `all`, `sign`, `exponent`, `mantissa`,
    a number, a list, or `{from: 23, to: 29}` with both ends included."""
    permanent: bool | None = None
    """A PE that has the fault corrupts every write, always in the same bit. By default only
    `dead` is permanent."""
    keep: Whole | None = None
    """Bits of the mantissa that `truncate` keeps: 10 for TF32, 7 for BF16; by default, half."""
    layers: Annotated[tuple[str, ...] | None, BeforeValidator(as_list)] = None
    """Names or patterns of the layers that it reaches; by default, all on the array."""

    @model_validator(mode="after")
    def _options_suit_the_kind(self) -> Self:
        if self.bits != "all" and not self.takes_one_bit:
            raise InputError(f"a {self.kind!r} fault has no choice of bits", key=("bits",))
        if self.keep is not None and self.kind != "truncate":
            raise InputError("only a 'truncate' fault keeps bits", key=("keep",))
        return self

    @property
    def takes_one_bit(self) -> bool:
        return self.kind in ("flip", "stuck-0", "stuck-1")

    @property
    def is_permanent(self) -> bool:
        return self.kind == "dead" if self.permanent is None else self.permanent

    def damages(self, accumulator: FormatName) -> tuple[Damage, ...]:
        """What a hit may do, all equally likely. Refuses bits that the format lacks."""
        if self.kind == "dead":
            return (Damage(drops=True),)
        if self.kind == "zero":
            return (Damage(clear=(1 << FORMATS[accumulator].bits) - 1),)
        if self.kind == "truncate":
            return (Damage(clear=(1 << self._bits_cut(accumulator)) - 1),)
        clears, toggles = self.kind != "flip", self.kind != "stuck-0"
        return tuple(
            Damage(clears << bit, toggles << bit) for bit in bit_numbers(self.bits, accumulator)
        )

    def _bits_cut(self, name: FormatName) -> int:
        if not FORMATS[name].is_float:
            raise InputError(f"{name} is an integer format, with no mantissa to cut", key=("kind",))
        mantissa = FORMATS[name].mantissa_bits
        keep = mantissa // 2 if self.keep is None else self.keep
        if keep >= mantissa:
            raise InputError(f"{name} has only {mantissa} bits of mantissa", key=("keep",))
        return mantissa - keep
