"""Settings of the whole process, which only the program, and never the library, may make."""

import _thread
import atexit
import gc
import os
import signal
import sys
import time
from contextlib import suppress
from io import TextIOWrapper

INTERRUPTED = 130
_ALLOCATIONS_PER_COLLECTION = 50_000
_INSIST_EVERY_S = 0.02
_LONGEST_CLEAN_UP_S = 5.0


def tune_process() -> None:
    # Searching the libraries' objects for cycles, as they load and again at exit, costs a second.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, TextIOWrapper):
        # Under PYTHONUNBUFFERED, the part of a write that a full disk refuses is dropped unseen.
        sys.stdout = open(  # noqa: SIM115
            sys.stdout.fileno(), "w", 1, sys.stdout.encoding, "backslashreplace", closefd=False
        )
        atexit.register(_close_output)


def _close_output() -> None:
    """A write that failed has been reported, and Python would report it again."""
    with suppress(OSError, AttributeError):
        sys.stdout.close()


class Interrupts:
    """Turns Ctrl-C and SIGTERM into one `KeyboardInterrupt`, whose clean-up is left in peace.

    Python drops an exception that is raised in a finaliser or a callback from C, and libraries turn
    it into others, or swallow it. So it is raised again until it is seen to be on its way out.
    """

    has_come = False
    has_ended = False
    """The command has, and only the interpreter's own exit is left."""

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, _: object) -> None:
        if _is_loading("torch"):  # an exception in its C++ set-up aborts, and nothing is open yet
            os._exit(INTERRUPTED)
        if not self.has_come:
            self.has_come = True
            _silence_errors()
            _thread.start_new_thread(_insist, (number,))
        if not self.has_ended and not _is_unwinding():
            raise KeyboardInterrupt


def _is_loading(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


def _is_unwinding() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _insist(number: int) -> None:
    deadline = time.monotonic() + _LONGEST_CLEAN_UP_S
    while time.monotonic() < deadline:
        time.sleep(_INSIST_EVERY_S)
        _thread.interrupt_main(signal.Signals(number))
    os._exit(INTERRUPTED)


def _silence_errors() -> None:
    """Whatever goes wrong from here on comes of being stopped."""
    sys.excepthook = lambda *_: None
    sys.unraisablehook = lambda _: None
    if logging := sys.modules.get("logging"):
        getattr(logging, "disable", bool)()  # it may be half imported
