"""The `npusim` program. Each module of this folder that defines `command` is one of its commands.

Those modules import anything heavy inside `command`, so that `--help` is quick.
"""

import sys
from importlib import import_module
from pkgutil import iter_modules
from threading import Event
from typing import Annotated

import typer

from npusim import __version__, cli
from npusim.cli.process import take_over_process
from npusim.errors import InputError

_FIRST_IN_HELP = ("run", "layers", "report", "list", "sweep", "search", "plan")
_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"npusim {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Simulate networks that share an NPU, with or without faulty PEs. Start with `npusim run`."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # rich would double the time that --help takes
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    names = [module.name for module in iter_modules(cli.__path__)]
    for name in dict.fromkeys([*(each for each in _FIRST_IN_HELP if each in names), *names]):
        if command := getattr(import_module(f"{cli.__name__}.{name}"), "command", None):
            app.command(name.replace("_", "-"))(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    """With no arguments this is the whole program, and takes over the process."""
    interrupted = take_over_process() if arguments is None else Event()
    try:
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
