"""Compiles the planner's inner loops with numba."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import TypeVar, cast

import numba

from npusim.storage import cache_folder

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

# numba notices a change only in a function's own file, and would run stale code after one in
# these, which others inline. So the cache folder is named after their contents.
_INLINED = ["state.py", "predictor.py", "picks.py", "kernel.py"]
_SOURCES = b"".join((Path(__file__).parent / name).read_bytes() for name in _INLINED)
_CACHE = cache_folder("kernels") / sha256(_SOURCES).hexdigest()[:16]


def kernel(function: FunctionT) -> FunctionT:
    """Inlined into its callers and free of reference counting, so it can't allocate arrays."""
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        options = {"cache": True, "forceinline": True, "_nrt": False, "error_model": "numpy"}
        return cast(FunctionT, numba.njit(function, no_cfunc_wrapper=True, **options))
    finally:
        numba.config.CACHE_DIR = usual
