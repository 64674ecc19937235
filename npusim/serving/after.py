"""What a stream in a chain follows."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from npusim.base.spec import Positive, Spec, as_list

_DRAWN_AT_ONCE = 4096


class After(Spec):
    """A stream whose requests each start one of this stream's, when they end."""

    stream: Annotated[str, Field(min_length=1)]
    """Its name."""
    share: Annotated[Positive, Field(le=1)] = 1
    """Of its requests, drawn at random."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping | After) else {"stream": given}


Afters = Annotated[tuple[After, ...], BeforeValidator(lambda given: as_list(given) or ())]


class Selection:
    """Which requests a stream follows. By their numbers, so the same under every schedule."""

    def __init__(self, share: float, seed: np.random.SeedSequence) -> None:
        self._share, self._random, self._drawn = share, np.random.default_rng(seed), bytearray()

    def __call__(self, request: int) -> bool:
        while request >= len(self._drawn) and self._share < 1:
            self._drawn += (self._random.random(_DRAWN_AT_ONCE) < self._share).tobytes()
        return self._share == 1 or bool(self._drawn[request])
