"""A module's example inputs, as a study writes them: shapes or tensors, in lists or by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from npusim.base.errors import InputError, unknown_name

_DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool")
_SYMBOLS = {"batch", "seq"}


@dataclass(frozen=True)
class Example:
    shape: tuple[int | str, ...]
    dtype: str | None = None
    """By default the module's own, or int64 for a name that ends in `_ids` or `_mask`."""
    tensor: Any = field(default=None, compare=False, repr=False)


def map_examples(change: Callable[[Example], Any], tree: Any) -> Any:
    if isinstance(tree, Example):
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_examples(change, value) for key, value in tree.items()}
    return [map_examples(change, each) for each in tree] if isinstance(tree, list) else tree


def _parse(given: Any, name: str = "") -> Any:
    if isinstance(given, Example) or given is None:
        return given
    if hasattr(given, "shape") and hasattr(given, "dtype"):
        return Example(tuple(given.shape), str(given.dtype).removeprefix("torch."), given)
    if isinstance(given, Mapping):
        if "shape" in given and given.keys() <= {"shape", "dtype"}:
            return _example(given["shape"], given.get("dtype"))
        return {str(key): _parse(value, str(key)) for key, value in given.items()}
    if not isinstance(given, list | tuple):
        return given
    if given and all(isinstance(each, int | float | str | Integral) for each in given):
        return _example(given, "int64" if name.endswith(("_ids", "_mask")) else None)
    return [_parse(each) for each in given]


def _example(shape: Any, dtype: Any) -> Example:
    if not isinstance(shape, list | tuple) or not all(map(_is_size, shape)):
        raise InputError(
            f"a shape is a list of positive whole numbers, batch and seq, not {shape!r:.60}"
        )
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(unknown_name("dtype", dtype, _DTYPES))
    return Example(tuple(each if isinstance(each, str) else int(each) for each in shape), dtype)


def _is_size(size: Any) -> bool:
    if isinstance(size, str):
        return size in _SYMBOLS
    return isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0


def _parse_inputs(given: Any) -> Any:
    parsed = _parse(given)
    if not isinstance(parsed, Example | list | dict | None):
        raise InputError(f"expected a shape such as [1, 3, 224, 224], not {given!r:.60}")
    return parsed


def _dump(tree: Any) -> Any:
    return map_examples(lambda each: {"shape": list(each.shape), "dtype": each.dtype}, tree)


Examples = Annotated[Any, BeforeValidator(_parse_inputs), PlainSerializer(_dump)]
