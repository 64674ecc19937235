"""A tensor in the chip's memories, where faults can reach it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from npusim.hardware.fault_sites import TensorKind
from npusim.hardware.formats import FORMATS, FormatName
from npusim.networks.layer import Layer
from npusim.networks.model import Model

Operand = Literal["held", "streamed", "output"]


class StoredTensor(NamedTuple):
    """As one layer meets it. Layers that read one tensor give it the same `name`."""

    name: str
    kind: TensorKind
    operand: Operand
    elements: int
    format: FormatName
    shares: tuple[tuple[str, float], ...]
    """Each memory on its way to the layer, and the share of it that passes through there."""
    writers: tuple[int, ...] = ()
    """The layers that make it. A request's input has none."""
    is_first: bool = True
    """No earlier layer reads it, so what befalls it is counted here."""
    from_vector: bool = False
    kept: float = 0.0
    """The share that stays on chip, and so isn't fetched for each pass."""
    first_byte: int = 0
    block_bytes: int = 0
    """From its address in one run of a repeated layer to that in the next."""

    @property
    def width(self) -> int:
        return FORMATS[self.format].bits

    def can_be_fetched_again(self, memory: str) -> bool:
        """Whether there is a clean copy of what this memory holds."""
        return self.kind == "weights" or (self.kind, memory) == ("kv", "buffer")


class TensorPlaces(Protocol):
    """Where a model's tensors lie. `stored.Storage` finds that out by compiling the model."""

    model: Model

    def tensors(self, layer: Layer, decoding: bool = False) -> Sequence[StoredTensor]: ...

    def as_timed(self, layer: Layer) -> Layer: ...
