"""The `npusim` program, and its exit statuses."""

import sys

from npusim.cli.process import INTERRUPTED, Interrupts, tune_process

_FAILED, _BAD_INPUT = 1, 2


def main(arguments: list[str] | None = None) -> None:
    """With no arguments this is the whole program, and takes over the process."""
    interrupts = Interrupts()
    try:
        try:
            if arguments is None:
                interrupts.listen()
                tune_process()
            _run(arguments)
        finally:
            interrupts.has_ended = True
    except BaseException as error:
        if interrupts.has_come or isinstance(error, KeyboardInterrupt):
            sys.exit(INTERRUPTED)
        _explain(error)
        raise


def _run(arguments: list[str] | None) -> None:
    from npusim.cli.app import build_app  # here, so that an early Ctrl-C is caught too

    build_app()(arguments, prog_name="npusim")


def _explain(error: BaseException) -> None:
    """Exits with a line of text, unless the error is a bug."""
    from npusim.base.errors import InputError

    if isinstance(error, InputError | OSError | MemoryError):
        cause = "out of memory" if isinstance(error, MemoryError) else error
        print(f"npusim: {cause}", file=sys.stderr)
        sys.exit(_BAD_INPUT if isinstance(error, InputError) else _FAILED)
