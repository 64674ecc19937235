"""Compiles the planner's inner loops with numba."""

from hashlib import sha256
from pathlib import Path
from typing import Any, cast

from numba.core import event

from npusim.jit import FunctionT, njit
from npusim.progress import announce

# numba notices a change only in a function's own file, and would run stale code after one in
# these, which others inline. So the cache folder is named after their contents.
_INLINED = [f"schedulers/{name}" for name in ("state", "predictor", "picks", "outlook", "beam")]
_INLINED += ["schedulers/kernel", "engine/ledger"]
_SOURCES = b"".join((Path(__file__).parents[1] / f"{name}.py").read_bytes() for name in _INLINED)
_CACHE = f"kernels/{sha256(_SOURCES).hexdigest()[:16]}"


def kernel(function: FunctionT) -> FunctionT:
    """Inlined into its callers and free of reference counting, so it can't allocate arrays."""
    options = {"forceinline": True, "_nrt": False, "no_cfunc_wrapper": True}
    return cast(FunctionT, njit(_CACHE, error_model="numpy", **options)(function))


class _FirstCompile(event.Listener):
    is_announced = False

    def on_start(self, started: Any) -> None:
        if not self.is_announced and started.data["dispatcher"].__module__.startswith("npusim."):
            self.is_announced = True
            announce("Compiling the simulator's kernels, which is done only once…")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _FirstCompile())
