"""npusim report"""

from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

from npusim.errors import InputError

# The file that marks each other kind of folder, and what draws its page.
_OTHER_FOLDERS = {
    "sweep.json": "npusim.report.sweep_page:write_sweep_report",
    "plan.json": "npusim.report.plan_page:write_plan_report",
}


def command(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR", help="A results folder, or several runs to compare."),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a run's or a comparison's page here.")
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write all of a run's recorded tasks for Perfetto."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace those files.")] = False,
) -> None:
    """Redraw a results folder's report, or compare several runs."""
    from npusim.results.folder import REPORT
    from npusim.study.saved import load

    for path in filter(None, (out, trace)):
        if path.exists() and not force:
            raise InputError("this exists; name another file, or pass --force", path)
    if len(folders) > 1:
        from npusim.report.comparison_page import write_comparison

        if trace:
            raise InputError("--trace takes one run's folder")
        page = write_comparison(folders, out or _fresh_page())
    elif marker := next((name for name in _OTHER_FOLDERS if (folders[0] / name).is_file()), None):
        if out or trace:
            raise InputError("--out and --trace are for runs, and this is not one", folders[0])
        page = resolve_name(_OTHER_FOLDERS[marker])(folders[0])
    else:
        result, page = load(folders[0]), out or folders[0] / REPORT
        dict(result.tables)  # a damaged table is refused before anything is replaced
        if trace:
            result.save_trace(trace)
            typer.echo(f"Trace: {trace}")
        result.save_report(page)
    typer.echo(f"Report: {page}")


def _fresh_page() -> Path:
    names = ("comparison.html" if at == 1 else f"comparison-{at}.html" for at in count(1))
    return next(path for path in map(Path, names) if not path.exists())
