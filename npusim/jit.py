"""Compiles functions with numba, and keeps the machine code in npusim's cache folder."""

from collections.abc import Callable
from typing import Any

import numba

from npusim.storage import cache_folder


def njit(folder: str = "kernels", **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(cache=True)`, which by itself fails where the install is read-only."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder(folder))
        try:
            return numba.njit(function, cache=True, **options)
        finally:
            numba.config.CACHE_DIR = usual

    return compile_lazily
