"""The `npusim` program, and its exit statuses."""

import sys
from threading import Event

from npusim.cli.process import take_over_process
from npusim.errors import InputError

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(arguments: list[str] | None = None) -> None:
    """With no arguments this is the whole program, and takes over the process."""
    interrupted = take_over_process() if arguments is None else Event()
    try:
        from npusim.cli.app import build_app  # here, so that an early Ctrl-C is caught too

        build_app()(arguments, prog_name="npusim")
    except BaseException as error:
        # C extensions turn an interrupt into errors of other kinds.
        if interrupted.is_set() or isinstance(error, KeyboardInterrupt):
            sys.exit(_INTERRUPTED)
        if not isinstance(error, InputError | OSError | MemoryError):
            raise
        cause = "out of memory" if isinstance(error, MemoryError) else error
        print(f"npusim: {cause}", file=sys.stderr)
        sys.exit(_BAD_INPUT if isinstance(error, InputError) else _FAILED)
