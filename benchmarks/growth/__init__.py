"""How each feature grows with its job: python -m benchmarks.growth [AREA | AREA.CASE ...]

Each module of this package is an area, and declares its cases with `@case`. A case has a fresh
process to itself. There it runs at a tenth of its usual size, which loads and compiles all that
it needs, and is then measured at its usual size and at ten times that. Time is the CPU time of the
process and of the children that it waits for. Memory is how far the process's peak rises above
what it held just before, so neither counts start-up or making the input. A case whose time is
past its target is run up to four times, and the least cost at each size counts. It needs Linux.
"""

import ctypes
import gc
import json
import os
import re
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Row

FACTOR = 10
# A smaller rise is the allocator's doing, and no ratio is taken of it.
_LEAST_MB = 2.0
_MOST_TRIES = 4

Prepare = Callable[[int], Callable[[], object]]


class Case(NamedTuple):
    what: str
    usual: int
    unit: str
    job: float
    prepare: Prepare


def case(what: str, usual: int, unit: str, job: float = FACTOR) -> Callable[[Prepare], Case]:
    """Decorates a function that makes the input for a size, and returns the work to measure.

    Both run in an empty working directory. `job` is how much more there is to do at ten times the
    size, where that isn't ten times as much.
    """
    return lambda prepare: Case(what, usual, unit, job, prepare)


def measure(chosen: Sequence[str] = ()) -> list[Row]:
    return list(rows(chosen))


def rows(chosen: Sequence[str]) -> Iterator[Row]:
    areas = [each.name for each in iter_modules(__path__) if not each.name.startswith("_")]
    for area, _, only in (each.partition(".") for each in chosen or areas):
        for name, declared in vars(import_module(f"{__name__}.{area}")).items():
            if isinstance(declared, Case) and only in ("", name):
                yield _row(area, name, declared)


def _row(area: str, name: str, declared: Case) -> Row:
    program = f"from {__name__} import {area}, print_costs; print_costs({area}.{name})"
    quiet = os.environ | {"NPUSIM_QUIET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    costs = []
    for _ in range(_MOST_TRIES):
        printed = subprocess.check_output([sys.executable, "-c", program], env=quiet)
        costs.append(json.loads(printed.splitlines()[-1]))
        (usual_s, usual_mb), (large_s, large_mb) = np.min(costs, axis=0)
        if large_s <= declared.job * usual_s:
            break
    time = f"time {large_s / usual_s:.1f}× ({usual_s:.3g} to {large_s:.3g} s)"
    ratio = f"{large_mb / usual_mb:.1f}× " if usual_mb >= _LEAST_MB else ""
    return Row(
        f"{declared.what}, {declared.usual:,} to {FACTOR * declared.usual:,} {declared.unit}",
        f"{time}, memory {ratio}({usual_mb:.0f} to {large_mb:.0f} MB)",
        target=f"≤ {declared.job:g}×",
    )


def print_costs(declared: Case) -> None:
    sizes = max(1, declared.usual // FACTOR), declared.usual, FACTOR * declared.usual
    print(json.dumps([_cost(declared.prepare, size) for size in sizes][1:]))


def _cost(prepare: Prepare, size: int) -> tuple[float, float]:
    """CPU seconds, and the rise of the peak in megabytes."""
    with TemporaryDirectory() as folder, chdir(folder):
        work = prepare(size)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        before_mb, before_s = _peak_mb(), _cpu_s()
        work()
        return _cpu_s() - before_s, _peak_mb() - before_mb


def _peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def _cpu_s() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in usages)
