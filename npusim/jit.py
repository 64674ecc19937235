"""Compiles functions with numba, and keeps the machine code in npusim's cache folder."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from npusim.progress import announce
from npusim.storage import cache_folder, caching

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])


def njit(*inlined: Path, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(cache=True)`, in a folder named after the function's file and those `inlined`.

    By itself numba fails where the install is read-only or the disk is full. It also runs stale
    code after a change in another file, or after an interrupted write of its index.
    """

    def compile_lazily(function: Callable[..., Any]) -> Any:
        folder = cache_folder("kernels") / _digest(Path(function.__code__.co_filename), *inlined)
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            compiled = numba.njit(function, cache=True, **options)
        finally:
            numba.config.CACHE_DIR = usual
        compiled._cache.save_overload = caching()(compiled._cache.save_overload)
        return compiled

    return compile_lazily


@cache
def _digest(*files: Path) -> str:
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def direct(compiled: FunctionT) -> FunctionT:
    """A compiled function for Python to call, always with arguments of the same types.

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


class _FirstCompile(event.Listener):
    is_announced = False

    def on_start(self, started: Any) -> None:
        if not self.is_announced and started.data["dispatcher"].__module__.startswith("npusim."):
            self.is_announced = True
            announce("Compiling the simulator's kernels, which is done only once…")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _FirstCompile())
