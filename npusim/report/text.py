"""The summary and other tables, as plain text for a terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len


def printable(text: object) -> str:
    """Users' names must not drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def table_text(rows: Sequence[Mapping[str, str]], left: int = 1) -> str:
    """Aligned columns under their keys. The first `left` of them are set to the left."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = [keys, *([printable(row.get(key, "")) for key in keys] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(at: int, cell: str) -> str:
        space = " " * (widths[at] - cell_len(cell))
        return cell + space if at < left else space + cell

    return "\n".join("  ".join(map(padded, range(len(keys)), line)).rstrip() for line in lines)


def summary_text(summary: dict[str, Any]) -> str:
    return f"STP {summary['stp']:.3f}"
