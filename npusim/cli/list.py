"""npusim list"""

import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

import typer

_WIDTH = 100


def command() -> None:
    """List the examples and all else that is built in."""
    from npusim import registry
    from npusim.hardware.presets import preset_names, resolve_npu
    from npusim.networks.model import built_in_names
    from npusim.study.loading import examples

    first_lines = {
        name: path.read_text("utf-8").splitlines()[0] for name, path in examples().items()
    }
    _show("Examples", {name: line.lstrip("# ") for name, line in first_lines.items()})
    _show("NPUs", {name: _describe_npu(resolve_npu(name)) for name in preset_names()})
    typer.echo(f"Models\n{_wrapped('  ', ', '.join(built_in_names()))}\n")
    for family in ("components", "schedulers", "protections", "readers"):
        kinds = registry.kinds(family)
        _show(family.title(), {kind: _describe_plugin(family, kind) for kind in kinds})


def _describe_npu(npu: Any) -> str:
    from npusim.base.units import pretty

    array = npu.array
    return (
        f"{array.units} × {array.rows} × {array.cols} PEs, {npu.formats.weights}, "
        f"{pretty(npu.clock, 'Hz')}, {pretty(npu.buffer.total_bytes, 'B')} on chip, "
        f"DRAM at {pretty(npu.dram.bandwidth, 'B/s')}"
    )


def _describe_plugin(family: str, kind: str) -> str:
    from npusim import registry

    try:
        return inspect.cleandoc(registry.find(family, kind).__doc__ or "").split("\n\n")[0]
    except Exception as error:  # another package's broken plug-in shouldn't hide the rest
        return f"can't be loaded: {error}"


def _show(heading: str, descriptions: Mapping[str, str]) -> None:
    width = max(map(len, descriptions))
    lines = [_wrapped(f"  {name:<{width}}  ", text or "-") for name, text in descriptions.items()]
    typer.echo("\n".join([heading, *lines, ""]))


def _wrapped(lead: str, text: str) -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
