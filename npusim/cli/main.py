"""The `npusim` program. Each module of this folder that defines `command` is one of its commands.

Those modules import anything heavy inside `command`, so that `--help` is quick.
"""

import atexit
import gc
import os
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Any

import typer

from npusim import __version__, cli
from npusim.errors import InputError

_FIRST_IN_HELP = ("run", "layers", "report", "list", "sweep", "search", "plan")
_BAD_INPUT, _INTERRUPTED = 2, 130
_ALLOCATIONS_PER_COLLECTION = 50_000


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


def _stop_if_interrupted(unraisable: Any) -> None:
    """Python drops a Ctrl-C that lands in a callback from C, as it can while numba compiles."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        os._exit(_INTERRUPTED)
    sys.__unraisablehook__(unraisable)


def main(arguments: list[str] | None = None) -> None:
    sys.unraisablehook = _stop_if_interrupted
    # Searching the libraries' objects for cycles, as they load and again at exit, costs a second.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    try:
        build_app()(arguments, prog_name="npusim")
    except InputError as error:
        print(f"npusim: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
