"""npusim calibrate-link"""

from pathlib import Path
from typing import Annotated

import typer

from npusim.cli.options import JsonOption, settings_of


def command(
    times: Annotated[Path, typer.Argument(metavar="TIMES.csv", help="Collectives, timed alone.")],
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A known key of the link. May be repeated."
        ),
    ] = None,
    collective: Annotated[
        str | None, typer.Option(help="What was timed, where the file doesn't say.")
    ] = None,
    npus: Annotated[int | None, typer.Option(help="The chips, where no column says.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="LINK.yaml", help="A file for `system.link`.")
    ] = None,
    as_json: JsonOption = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an older fit.")] = False,
) -> None:
    """Fit the links between chips to measured collectives."""
    from npusim.base.documents import to_yaml
    from npusim.explore.calibration.links import calibrate_link
    from npusim.results.folder import refuse_existing, to_json

    refuse_existing([out] if out else [], force)
    fit = calibrate_link(times, settings_of(settings), collective, npus)
    if out:
        fit.save(out)
    summary = fit.summary
    by_npus = (f"{error:.1%} on {x} chips" for x, error in summary["error_by_npus"].items())
    text = (
        f"{to_yaml(summary['link'])}\n"
        f"Mean error on {summary['held_out_rows']} held-out rows: {summary['held_out_error']:.1%}\n"
        f"On all {summary['rows']} rows: {summary['error']:.1%} ({', '.join(by_npus)})"
    )
    typer.echo(to_json(summary) if as_json else text)
