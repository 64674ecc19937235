"""Compiles the planner's inner loops. They count no references, so they can't allocate arrays."""

from pathlib import Path
from typing import Any, cast

from numba.extending import register_jitable

from npusim.jit import FunctionT, direct, njit

# The files whose kernels or constants others use.
_SHARED = [f"schedulers/{name}" for name in ("state", "predictor", "picks", "outlook", "beam")]
_SHARED += ["schedulers/kernel", "engine/ledger", "compiler/plan"]
_FILES = [Path(__file__).parents[1] / f"{name}.py" for name in _SHARED]
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: FunctionT) -> FunctionT:
    """For other kernels to inline. It is compiled, and cached, as part of each `entry`."""
    return cast(FunctionT, register_jitable(forceinline=True, **_OPTIONS)(function))


def entry(function: FunctionT) -> FunctionT:
    """For Python to call, always with arguments of the same types."""
    return cast(FunctionT, direct(njit(*_FILES, **_OPTIONS)(function)))
