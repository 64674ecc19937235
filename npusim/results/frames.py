"""Builds tables, importing pandas only when one is asked for."""

from collections.abc import Mapping
from typing import Any


def frame(rows: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(rows)


def with_labels(rows: Any) -> Any:
    """A table whose index, if it says anything, has become columns. A CSV file keeps only those."""
    table = frame(rows)
    is_plain = table.index.names == [None] and table.index.dtype.kind == "i"
    return table if is_plain else table.reset_index()


def by_stream(frames: Mapping[str, Any]) -> Any:
    """One table with a `stream` column, from each stream's own."""
    import pandas as pd

    joined = pd.concat({name: frame(each) for name, each in frames.items()}, names=["stream"])
    return joined.reset_index(level=0).reset_index(drop=True)
