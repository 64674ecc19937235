"""npusim report"""

from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

from npusim.base.errors import InputError

# The file that marks each other kind of folder, and what draws its page.
_OTHER_FOLDERS = {
    "sweep.json": "npusim.report.pages.sweep:write_sweep_report",
    "plan.json": "npusim.report.pages.plan:write_plan_report",
    "capacity.json": "npusim.report.pages.capacity:write_capacity_report",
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
    from npusim.results.folder import refuse_existing

    refuse_existing(filter(None, (out, trace)), force)
    if out and trace and out.resolve() == trace.resolve():
        raise InputError("--out and --trace name the same file", out)
    if len(folders) == 1:
        _redraw(folders[0], out, trace)
    elif trace:
        raise InputError("--trace takes one run's folder")
    else:
        from npusim.report.pages.comparison import write_comparison

        typer.echo(f"Report: {write_comparison(folders, out or _fresh_page())}")


def _redraw(folder: Path, out: Path | None, trace: Path | None) -> None:
    """0.1.0 let capacity's files lie beside other results, so there may be two pages."""
    from npusim.results.folder import is_results_folder

    others = [drawer for mark, drawer in _OTHER_FOLDERS.items() if (folder / mark).is_file()]
    if is_results_folder(folder) or not others:
        _redraw_run(folder, out, trace)
    elif out or trace:
        raise InputError("--out and --trace are for runs, and this is not one", folder)
    for drawer in () if out else others:
        typer.echo(f"Report: {resolve_name(drawer)(folder)}")


def _redraw_run(folder: Path, out: Path | None, trace: Path | None) -> None:
    from npusim.results.folder import REPORT
    from npusim.study.saved import load

    result, page = load(folder), out or folder / REPORT
    dict(result.tables)  # a damaged table is refused before anything is replaced
    if trace:
        result.save_trace(trace, force=True)
    result.save_report(page, force=True)
    typer.echo(f"Trace: {trace}\nReport: {page}" if trace else f"Report: {page}")


def _fresh_page() -> Path:
    names = ("comparison.html" if at == 1 else f"comparison-{at}.html" for at in count(1))
    return next(path for path in map(Path, names) if not path.exists())
