"""Uses many cores without changing a result.

PyTorch's sums round differently on other numbers of threads. So each batch is computed by one
thread, and batches run side by side.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

import torch

from npusim.base.errors import InputError

Item = TypeVar("Item")
Made = TypeVar("Made")
_MOST_THREADS = 8  # each holds a batch, and Python's lock keeps more from helping


def torch_device(name: str) -> torch.device:
    """`auto` stays on the CPU, since no GPU has run the other path yet."""
    device = torch.device("cpu" if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no device {name!r} here", key=("accuracy", "device"))
    return device


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def side_by_side(work: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
    """Like `map`, on as many threads as PyTorch was given. The caller's thread draws the items."""
    threads, items = torch.get_num_threads(), iter(items)
    if threads == 1:
        yield from map(work, items)
        return
    count, running = min(threads, _MOST_THREADS), deque[Future[Made]]()
    pool = ThreadPoolExecutor(count, initializer=_work_alone)
    try:
        running.extend(pool.submit(work, each) for each in islice(items, count))
        while running:
            running.extend(pool.submit(work, each) for each in islice(items, 1))
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # for threads that start later


def _work_alone() -> None:
    torch.get_num_threads()  # a thread's first use takes the latest setting of any other
    torch.set_num_threads(1)
