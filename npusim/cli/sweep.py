"""npusim sweep"""

from pathlib import Path
from typing import Annotated, Any

import typer

from npusim.base.errors import InputError
from npusim.cli.options import OutOption, SetOption, StudyArgument, settings_of

JobsOption = Annotated[
    int | None,
    typer.Option("--jobs", "-j", metavar="N", help="Local processes; by default, one a core."),
]
DaskOption = Annotated[
    str | None,
    typer.Option("--dask", metavar="ADDRESS", help="Run on the Dask scheduler at this address."),
]
ReportOption = Annotated[bool, typer.Option("--report/--no-report", help="Draw DIR/report.html.")]


def command(
    study: StudyArgument,
    out: OutOption = None,
    settings: SetOption = None,
    jobs: JobsOption = None,
    dask: DaskOption = None,
    report: ReportOption = True,
) -> None:
    """Run a study at every point of its `sweep`. The same command resumes."""
    from npusim.explore.sweep.run import swept
    from npusim.study.loading import open_study

    out = out or Path(f"{Path(study).stem}-sweep")
    with swept(open_study(study, settings_of(settings)), out, jobs, dask, report) as found:
        print_outcome(found, report)


def print_outcome(found: Any, report: bool) -> None:
    """Failed points are part of a result, unless there is nothing else."""
    from npusim.report.words import count
    from npusim.results.sweep_folder import POINTS, REPORT

    dispatcher = found.dispatcher
    runs = f", each with {found.repeats} seeds" if found.repeats > 1 else ""
    typer.echo(f"{count(found.total, 'point')}{runs}: {count(dispatcher.ran, 'new run')}.")
    typer.echo(f"Table: {found.folder / POINTS}")
    if report:
        typer.echo(f"Report: {found.folder / REPORT}")
    if found.failed:
        cause = next(row["error"] for row in found.table().rows() if "error" in row)
        if found.failed == found.total:
            raise InputError(f"every point failed; the first: {cause}")
        typer.echo(f"{count(found.failed, 'point')} failed; the first: {cause}", err=True)
