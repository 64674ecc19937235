"""The description of an NPU."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    StrictBool,
    model_validator,
)

from npusim.errors import InputError, check_limit, under_key
from npusim.hardware.area import Area
from npusim.hardware.component import added_area_mm2
from npusim.hardware.energy import Energy, dram_byte_j, sram_byte_j
from npusim.hardware.engines import (
    Array,
    Vector,
)
from npusim.hardware.faults import MEMORIES, FaultProfile
from npusim.hardware.formats import Formats
from npusim.hardware.links import Link
from npusim.hardware.memories import (
    Buffer,
    DramOrNone,
    Flash,
    Memory,
    NoDram,
    OffChipMemory,
    Share,
)
from npusim.hardware.overheads import without_overheads
from npusim.hardware.self_test import Period, SelfTest
from npusim.hardware.voltage import Domain, Voltage
from npusim.spec import Positive, Spec, as_list, written
from npusim.units import MAX_TIME_S, PS_PER_S, Hertz, Seconds

MOST_PARTS = 6
"""Rows in the table of parts that an NPU becomes."""
_IDEAL = "This is the ideal peak chip, with no overheads: real silicon is slower."


class Call(Spec):
    """What a pass pays once, at its edges. It is most of a lone kernel's time."""

    start: Seconds = written("0 s")
    """From the call until the first layer can begin."""
    operand_efficiency: Share | None = None
    """The share of DRAM's peak at which the first layer's operands are brought into the chip's
    layout, and the results out of it, behind no compute. By default they need no such step."""


class Npu(Spec):
    """One chip."""

    name: str = "custom"
    """A label for reports."""
    sources: str = ""
    """Where the figures come from."""
    silicon: str = "This NPU's times were never compared with silicon."
    """How far its times were from measurements, in a line that every summary repeats."""
    ideal: StrictBool = False
    """Start from the peak chip: drop every overhead that a calibration fits."""
    clock: Annotated[Hertz, Field(ge=1e3, le=1e12)]
    """Of the matrix and vector engines."""
    array: Array
    vector: Vector = written({})
    buffer: Buffer
    dram: DramOrNone
    """`none` for a chip that has only flash."""
    flash: Flash | None = None
    """Where it is given, it holds the weights."""
    link: Link | None = None
    """To the other chips of a `system`."""
    formats: Formats = written({})
    launch: Seconds = written("0 s")
    """The fixed cost of starting a layer."""
    call: Call = written({})
    energy: Energy = written({})
    """The energy table, or the name of a YAML file that holds one."""
    area: Area = written({})
    faults: Annotated[tuple[FaultProfile, ...], BeforeValidator(lambda v: as_list(v) or ())] = ()
    """A fault profile, or a list of them."""
    fit: Positive | None = None
    """Upsets of the array's accumulators, busy or idle, in 10⁹ hours."""
    uptime: Period = written("1 h")
    """From one reset, which loads the weights anew, to the next. An upset lasts no longer."""
    voltage: Voltage | None = None
    self_test: SelfTest | None = None

    _of_die: tuple[int, tuple[int, ...]] | None = PrivateAttr(None)
    _is_linked: bool = PrivateAttr(False)
    _pace: tuple[float, ...] = PrivateAttr((1.0,) * MOST_PARTS)

    @model_validator(mode="before")
    @classmethod
    def _at_peak(cls, given: Any) -> Any:
        """`ideal` acts once and isn't kept, so that later changes can add overheads again."""
        if not isinstance(given, Mapping) or given.get("ideal") is not True:
            return given
        return without_overheads(given) | {"ideal": False, "silicon": _IDEAL}

    @model_validator(mode="after")
    def _weights_arrive(self) -> Self:
        if not (self.has_dram or self.flash):
            raise InputError("a chip with no DRAM needs `flash` for its weights", key=("dram",))
        room_bytes = self.buffer.shared or self.buffer.weights or 0
        with under_key("flash" if self.flash else "dram"):
            filling_s = room_bytes * self.weights_memory.ps_per_byte / PS_PER_S
            check_limit("seconds to fill the weight buffer", filling_s, MAX_TIME_S)
        return self

    @model_validator(mode="after")
    def _at_its_supply(self) -> Self:
        """Sets what follows from the supply outright, so that validating again changes nothing."""
        if self.voltage:
            faults = tuple(self.voltage.profiles(self.faults))
            vars(self).update(clock=self.voltage.at_supply("clock") or self.clock, faults=faults)
        for number, profile in enumerate(self.faults):
            with under_key("faults", number):
                self._check_site(profile)
        return self

    def _check_site(self, profile: FaultProfile) -> None:
        if profile.rate.voltage and not self.voltage:
            raise InputError("this needs a table under `voltage`", key=("rate",))
        if profile.site in MEMORIES and profile.site not in self.memories:
            raise InputError(f"this chip has no {profile.site}", key=("site",))
        is_named = profile.tensors or profile.cells or profile.at
        for tensor in profile.tensor_kinds if is_named else ():
            if profile.site not in (path := self.path_of(tensor)):
                cause = (
                    f"{profile.site} holds no {tensor}; this chip has them in {' and '.join(path)}"
                )
                raise InputError(cause, key=("tensors" if profile.tensors else "site",))

    @property
    def memories(self) -> dict[str, Memory]:
        """Those that it has, by their sites."""
        every = {"buffer": self.buffer, "dram": self.has_dram and self.dram, "flash": self.flash}
        return {site: each for site, each in every.items() if each}

    def path_of(self, tensor: str) -> tuple[str, ...]:
        """The memories that this kind of tensor can pass through, on its way to an engine."""
        home = "flash" if self.flash and tensor == "weights" else "dram"
        return (home, "buffer") if home in self.memories else ("buffer",)

    @property
    def has_ecc(self) -> bool:
        return bool(self.buffer.ecc or self.dram.ecc or (self.flash and self.flash.ecc))

    @property
    def has_fit_beyond_array(self) -> bool:
        return bool(self.vector.fit or any(each.fit for each in self.memories.values()))

    def unprotected(self) -> "Npu":
        """Without ECC, scrubbing or self-test."""
        bare = {
            site: memory.model_copy(update=dict.fromkeys({"ecc", "scrub"} & vars(memory).keys()))
            for site, memory in self.memories.items()
        }
        return self.model_copy(update=bare | {"self_test": None})

    def supply_ratio(self, domain: Domain) -> float:
        """Its supply, over the nominal."""
        return self.voltage.ratio if self.voltage and domain in self.voltage.powers else 1.0

    @property
    def has_dram(self) -> bool:
        return not isinstance(self.dram, NoDram)

    @property
    def weights_memory(self) -> OffChipMemory:
        return self.flash or self.dram

    def partition(self, units: tuple[int, ...]) -> "Npu":
        """These units, with the same share of the vector lanes and the buffers."""
        share = len(units) / self.array.units

        def shares(part: Spec, *names: str) -> Any:
            given = {name: value for name in names if (value := getattr(part, name))}
            scaled = {name: value * len(units) / self.array.units for name, value in given.items()}
            return part.model_copy(
                update={name: max(1, int(each)) for name, each in scaled.items()}
            )

        own = self.model_copy(
            update={
                "array": shares(self.array, "units"),
                "vector": shares(self.vector, "lanes"),
                "buffer": shares(self.buffer, "weights", "activations", "shared", "bandwidth"),
                "fit": self.fit and self.fit * share,
                "energy": self.energy.model_copy(update={"sram_byte": self._sram_cell_j}),
            }
        )
        own._of_die = self.array.units, units
        return own

    def linked(self, link: Link | None) -> "Npu":
        """As one of several chips. Alone, it has no use for its links."""
        own = self.model_copy(update={"link": link})
        own._is_linked = True
        return own

    def at_pace(self, pace: tuple[float, ...]) -> "Npu":
        own = self.model_copy()
        own._pace = pace
        return own

    @property
    def pace(self) -> tuple[float, ...]:
        """For each part, what its component is expected to take over what the stock part would.

        The compiler and the scheduler plan by it.
        """
        return self._pace

    @property
    def link_in_use(self) -> Link | None:
        return self.link if self.link and self._is_linked else None

    @property
    def die_units(self) -> int:
        """How many units the whole die has, of which this may be a partition."""
        return self._of_die[0] if self._of_die else self.array.units

    @property
    def own_units(self) -> tuple[int, ...] | None:
        """Which of them a partition has."""
        return self._of_die[1] if self._of_die else None

    def cycles_to_ps(self, cycles: float) -> int:
        """Whole durations are rounded, never the clock period."""
        return round(cycles * PS_PER_S / self.clock)

    @property
    def area_mm2(self) -> float:
        parts = self.array, self.vector, self.buffer, self.dram, self.flash, self.link_in_use
        return self.area.total_mm2(self) + added_area_mm2(*(x.model for x in parts if x))

    @property
    def leakage_w(self) -> float:
        megabytes = self.buffer.total_bytes * self.buffer.built_per_stated / 1e6
        return (
            self.energy.leakage_pe
            * (self.array.pes + self.vector.lanes)
            * self.supply_ratio("logic")
            + self.energy.leakage_megabyte * megabytes * self.supply_ratio("buffer")
            + self.energy.idle_other
        )

    @property
    def _sram_cell_j(self) -> float:
        """For a byte's cells at the nominal supply. A partition's are priced as the whole's."""
        given = self.energy.sram_byte
        return sram_byte_j(self.buffer.total_bytes) if given is None else given

    @property
    def sram_byte_j(self) -> float:
        return self._sram_cell_j * self.buffer.cells_per_bit * self.supply_ratio("buffer") ** 2

    @property
    def dram_byte_j(self) -> float:
        given = self.energy.dram_byte
        byte_j = dram_byte_j(self.dram.kind) if given is None else given
        return byte_j * self.dram.cells_per_bit * self.supply_ratio("dram") ** 2

    @property
    def flash_byte_j(self) -> float:
        return self.energy.flash_byte * self.weights_memory.cells_per_bit
