"""Each module of this folder that defines `command` is a command, named after its file.

Those modules import anything heavy inside `command`, so that `--help` is quick.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from pkgutil import iter_modules
from typing import Annotated, Any

import typer

from npusim import __version__, cli
from npusim.base.errors import InputError
from npusim.cli.options import PluginOption

_FIRST_IN_HELP = ("run", "layers", "report", "list", "sweep", "search", "plan")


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


def _with_plugins(command: Callable[..., None]) -> Callable[..., None]:
    """Every command takes `--plugin`."""

    @wraps(command)
    def run(*, plugins: list[Path] | None, **options: Any) -> None:
        from npusim.base.plugin_files import blamed, load_plugins

        load_plugins(plugins or [])
        try:
            command(**options)
        except Exception as error:
            if isinstance(error, InputError) or not (blame := blamed(error)):
                raise
            raise blame from None

    added = Parameter("plugins", Parameter.KEYWORD_ONLY, default=None, annotation=PluginOption)
    own = signature(command)
    vars(run)["__signature__"] = own.replace(parameters=[*own.parameters.values(), added])
    return run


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
            app.command(name.replace("_", "-"))(_with_plugins(command))
    return app
