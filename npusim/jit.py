"""Compiles functions with numba, and keeps the machine code in npusim's cache folder."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from npusim.storage import cache_folder

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])


def njit(folder: str = "kernels", **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(cache=True)`, which by itself fails where the install is read-only."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder(folder))
        try:
            return numba.njit(function, cache=True, **options)
        finally:
            numba.config.CACHE_DIR = usual

    return compile_lazily


def direct(compiled: FunctionT) -> FunctionT:
    """A kernel for Python to call, always with arguments of the same types.

    numba would work out the type of each array at every call, which can take ten times as long as
    the call itself.
    """
    entry_point = None

    def call(*arguments: Any) -> Any:
        nonlocal entry_point
        if entry_point is None:
            entry_point = cast(Any, compiled).compile(tuple(map(numba.typeof, arguments)))
        return entry_point(*arguments)

    return cast(FunctionT, call)
