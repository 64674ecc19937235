"""Typed access to a `config.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from npusim.base.errors import InputError, under_key, unknown_name

MAX_BLOCKS = 10_000
MAX_DIMENSION = 100_000_000
MAX_EXPERTS = 65_536


class Keys:
    """`defaults` are those of transformers, for the keys that a file may leave out."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._given, self._values = values, {**defaults, **values}

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def either(self, usual: str, other: str) -> str:
        """transformers takes some keys under two names, and the other one wins."""
        return other if other in self._given else usual

    def size(
        self, key: str, default: int | None = None, limit: int = MAX_DIMENSION, least: int = 1
    ) -> int:
        value = self.get(key, default)
        with under_key(key):
            if value is None:
                raise InputError("this key is required")
            if type(value) is not int or value < least:
                above = " above 0" * least
                raise InputError(f"expected a whole number{above}, not {value!r:.60}")
            if value > limit:
                raise InputError(f"{value} is past the limit of {limit:,}")
        return value

    def count(self, key: str) -> int:
        """A size that may be zero, or absent."""
        return self.size(key, 0, least=0)

    def blocks(self, key: str, default: int | None = None) -> int:
        return self.size(key, default, MAX_BLOCKS)

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise InputError(f"expected true or false, not {value!r:.60}", key=(key,))
        return value

    def share(self, whole: int, key: str, default: int | None = None) -> int:
        parts = self.size(key, default)
        if whole % parts:
            raise InputError(f"{parts} doesn't divide {whole}", key=(key,))
        return whole // parts

    def fraction(self, key: str) -> float:
        """Newer files keep it among the `rope_parameters`."""
        rope = self.get("rope_parameters")
        value = (isinstance(rope, dict) and rope.get(key)) or self.get(key, 1)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise InputError(f"expected a number from 0 to 1, not {value!r:.60}", key=(key,))
        return value

    def listed(self, key: str, length: int | None = None) -> list[Any] | None:
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise InputError(f"expected a list, not {value!r:.60}", key=(key,))
        if value and length is not None and len(value) != length:
            raise InputError(f"it has {len(value)} entries for {length} blocks", key=(key,))
        return value

    def of_block(self, key: str, block: int, kinds: Sequence[str]) -> str | None:
        """Its entry in a list of `kinds`, or in a text that has a letter for each block."""
        value = self.get(key)
        listed = Keys({key: list(value) if isinstance(value, str) else value}, {})
        if not (entries := listed.listed(key, self.blocks("num_hidden_layers"))):
            return None
        if entries[block] not in kinds:
            raise InputError(unknown_name("kind of block", str(entries[block]), kinds), key=(key,))
        return str(entries[block])

    def refuse(self, key: str, usual: Any = False) -> None:
        """For a key that changes the model in a way that its family's description lacks."""
        if self.get(key, usual) != usual:
            raise InputError(f"only {str(usual).lower()} is supported", key=(key,))
