"""The interface of a user's own model of a part."""

from collections.abc import Generator
from math import inf
from numbers import Real
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, SerializeAsAny

from npusim import registry
from npusim.base.errors import InputError

OP_KINDS = ("fetch", "compute", "spill", "access")


class Op(NamedTuple):
    """One piece of work for one part."""

    duration_ps: int
    """What the stock part would take."""
    bytes: int
    """What it moves. For the array and the vector engine, their reads and writes of the buffer."""
    stream: str
    """The stream's name."""
    layer: str
    """The layer's name."""
    kind: str
    """`fetch` (of weights or a KV cache), `compute`, `spill` (of activations, either way) or
    `access` (of the buffer)."""
    energy_j: float = 0.0
    """What the stock part would spend."""
    macs: int = 0
    """Of its task."""
    shape: tuple[int, int, int] | None = None
    """M, N and K of its layer, if that is a product."""
    tensor: str = "activations"
    """What a fetch or a spill moves: `weights`, `kv` or `activations`."""
    tile: tuple[int, int] = (0, 0)
    """Which of the blocks that have this layer, and which of the layer's tasks. With `stream` and
    `layer`, it tells the same weights when they are fetched again."""
    deadline_ps: int | None = None
    """When its pass is due, on the clock of `env`."""


class Cost(NamedTuple):
    """What `serve` may return, in place of the stock part's figures."""

    energy_j: float | None = None
    """By default the stock part's. That of a memory or a link follows `bytes`."""
    bytes: float | None = None
    """What really moved: for a cache, what missed."""


class Component(registry.StatefulPlugin):
    """A SimPy model that takes the place of a stock part.

    A subclass gives `kind` a default and overrides `serve`. Its fields are its options. Each run
    has its own copy, in which it may keep any state. An `area_mm2` is added to the chip's.
    """

    family: ClassVar[str] = "components"

    def serve(self, env: Any, op: Op) -> Generator[Any, Any, Cost | None]:
        """A SimPy process that ends when the op does. Time is in picoseconds.

        The part serves one op at a time, and `env` is its own `simpy.Environment` for the run.
        """
        raise InputError(f"component {self.kind!r} must define serve(self, env, op)")


def added_area_mm2(*components: Component | None) -> float:
    total_mm2 = 0.0
    for each in filter(None, components):
        total_mm2 += checked_amount(each, "area_mm2", getattr(each, "area_mm2", 0))
    return total_mm2


def checked_amount(component: Component, name: str, amount: Any) -> float:
    if not (isinstance(amount, Real) and 0 <= float(amount) < inf):
        cause = f"must be a number of 0 or more, not {amount!r:.60}"
        raise InputError(f"`{name}` of component {component.kind!r} {cause}")
    return float(amount)


AnyComponent = Annotated[
    SerializeAsAny[Component], BeforeValidator(lambda given: registry.build("components", given))
]
