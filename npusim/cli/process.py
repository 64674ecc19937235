"""Settings of the whole process, which only the program, and never the library, may make."""

import atexit
import gc
import signal
import sys
from _thread import interrupt_main
from io import TextIOWrapper
from threading import Event, Timer
from typing import Any

_ALLOCATIONS_PER_COLLECTION = 50_000
_RETRY_INTERRUPT_S = 0.02


def take_over_process() -> Event:
    """Returns an event that is set once the user, or a job manager, has asked to stop."""
    # Searching the libraries' objects for cycles, as they load and again at exit, costs a second.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    interrupted = Event()

    def interrupt(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    sys.unraisablehook = _interrupt_again
    return interrupted


def _interrupt_again(unraisable: Any) -> None:
    """Python drops a Ctrl-C that lands in a finaliser or a callback from C, which numba has."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        retry = Timer(_RETRY_INTERRUPT_S, interrupt_main)
        retry.daemon = True
        retry.start()
    else:
        sys.__unraisablehook__(unraisable)
