"""Where work runs: in this process, in local ones, or on a Dask cluster. Each gives futures."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any

from npusim.base.errors import InputError, require
from npusim.base.progress import announce
from npusim.fingerprints.specs import Fingerprints
from npusim.workers.shipping import MakeRunner, Packer, Runner, run_packed

_CONNECT_S, _COUNT_EVERY_S = 10, 0.5
_FILES_PER_WORKER = 10


class Workers(ABC):
    task_s: float = 0
    """A task returns after this long, so little that has finished is ever unsaved."""

    def count(self) -> int:
        return 1

    @abstractmethod
    def submit(self, items: Sequence[Any]) -> Any:
        """A future, for `result`."""

    def result(self, task: Any) -> tuple[list[Any], float] | None:
        """The first items' outcomes and the seconds that they took; None if the worker died."""
        with suppress(BrokenExecutor):
            return task.result()
        return None

    def close(self) -> None:  # noqa: B027
        """Stops whatever still runs."""


def start_workers(
    make_runner: MakeRunner, fingerprints: Fingerprints, jobs: int = 1, cluster: Any = None
) -> Workers:
    """`cluster` is a scheduler's address, or a Dask `Client` or cluster, which stays open."""
    if cluster is None and jobs <= 1:
        return InProcess(make_runner({}))
    packer = Packer(make_runner, fingerprints, carries_files=cluster is not None)
    return Processes(jobs, packer) if cluster is None else Cluster(cluster, packer)


class InProcess(Workers):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def submit(self, items: Sequence[Any]) -> Any:
        task = Future[Any]()
        task.set_result(([self._runner.run(items[0])], float("inf")))
        return task


class _Process:
    """A pool of one, since a worker that dies takes its whole pool with it."""

    def __init__(self, lifeline: Any) -> None:
        if forks := _may_fork():
            context: Any = multiprocessing.get_context("fork")
        else:  # unlike multiprocessing's, loky's new interpreters don't run the user's script
            from loky.backend import get_context

            context = get_context("loky")
            if os.name == "posix":  # left to the first worker, this would unblock Ctrl-C
                resource_tracker.ensure_running()
        self.pool = ProcessPoolExecutor(1, context, _set_up, lifeline if forks else lifeline[:1])
        self.tasks, self.parcels = list[Future[Any]](), set[str]()
        others = multiprocessing.active_children()
        with _ctrl_c_blocked(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            self.started = self.pool.submit(bool)
        self.children: set[Any] = set(multiprocessing.active_children()).difference(others)

    def load(self) -> int:
        self.tasks = [task for task in self.tasks if not task.done()]
        return len(self.tasks)


class Processes(Workers):
    """They start as they are needed."""

    task_s = 0.1

    def __init__(self, count: int, packer: Packer) -> None:
        self._count, self._packer, self._processes = count, packer, list[_Process]()
        self._lifeline, self._failed_starts = multiprocessing.Pipe(duplex=False), 0
        with suppress(ImportError, ValueError):
            import resource

            allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            if 0 < allowed < 2 * (needed := _FILES_PER_WORKER * count):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed + needed, most))

    def count(self) -> int:
        return self._count

    def submit(self, items: Sequence[Any]) -> Any:
        packed, needs = self._packer.pack(items)
        while self._failed_starts <= 2 * self._count:
            if len(self._processes) < self._count and all(map(_Process.load, self._processes)):
                self._processes.append(_Process(self._lifeline))
            process = min(self._processes, key=_Process.load)
            new = {name: self._packer.parcels[name] for name in needs - process.parcels}
            with suppress(BrokenExecutor):
                process.tasks.append(process.pool.submit(run_packed, packed, new, self.task_s))
                process.parcels |= needs
                return process.tasks[-1]
            self._processes.remove(process)
            self._failed_starts += bool(process.started.exception())
        raise InputError("worker processes can't start; run with one job")

    def close(self) -> None:
        for end in self._lifeline:
            end.close()
        for child in (child for process in self._processes for child in process.children):
            with suppress(ProcessLookupError):
                if child.is_alive():  # SIGTERM would reach the handler that a new fork inherits
                    os.kill(child.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        while self._processes:
            self._processes.pop().pool.shutdown()


def _may_fork() -> bool:
    """A fork saves importing everything again, but survives no threads except the pools' own."""
    threads = (x for x in threading.enumerate() if x.name != "QueueFeederThread")
    others = [x for x in threads if type(x).__module__ != ProcessPoolExecutor.__module__]
    return sys.platform == "linux" and len(others) == 1 and "torch" not in sys.modules


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Ctrl-C reaches every process of a terminal, and a new one would answer with a traceback."""
    mask = getattr(signal, "pthread_sigmask", None)
    before = mask and mask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        if mask:
            mask(signal.SIG_SETMASK, before)


def _set_up(lifeline: Any, inherited: Any = None) -> None:
    """The lifeline closes however its parent ends, and a worker must not outlive it."""

    def follow() -> None:
        with suppress(OSError):
            lifeline.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if inherited:
        inherited.close()
    threading.Thread(target=follow, daemon=True).start()
    gc.freeze()  # numba's many objects needn't be searched for cycles again and again


class Cluster(Workers):
    task_s = 0.25

    def __init__(self, cluster: Any, packer: Packer) -> None:
        self._dask, self._packer, self._client = require("distributed", "cluster"), packer, cluster
        self._owns_client = not isinstance(cluster, self._dask.Client)
        self._parcels: dict[str, Any] = {}
        self._count, self._counted_at = -1, -_COUNT_EVERY_S
        try:
            if self._owns_client:
                self._client = self._dask.Client(cluster, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"can't reach a Dask scheduler at {cluster}: {error}") from None

    def count(self) -> int:
        if time.monotonic() - self._counted_at > _COUNT_EVERY_S:
            with _cluster_errors():
                before, self._count = self._count, len(self._client.nthreads())
            self._counted_at = time.monotonic()
            if before and not self._count:
                announce("The Dask cluster has no workers yet; waiting for one.")
        return max(1, self._count)

    def submit(self, items: Sequence[Any]) -> Any:
        """A parcel is a task of its own, so the scheduler can make it again if its worker dies."""
        packed, needs = self._packer.pack(items)
        with _cluster_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            for name in needs - self._parcels.keys():
                parcel = self._packer.parcels[name]
                self._parcels[name] = self._client.submit(bytes, parcel, key=f"parcel-{name}")
            parcels = {name: self._parcels[name] for name in needs}
            return self._client.submit(run_packed, packed, parcels, self.task_s, pure=False)

    def result(self, task: Any) -> tuple[list[Any], float] | None:
        with _cluster_errors(), suppress(self._dask.KilledWorker):
            return task.result()
        return None

    def close(self) -> None:
        self._parcels.clear()
        if self._owns_client:
            self._client.close()


@contextmanager
def _cluster_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the scheduler is gone, or a worker lacks npusim
        raise InputError(f"the Dask cluster failed: {error!r:.300}") from error
