"""The pictures or clips that a data set's own file lists."""

from contextlib import suppress
from pathlib import Path


def listed_files(path: Path) -> list[Path]:
    """None where it lists none or can't be read; opening it then says what is wrong."""
    with suppress(ValueError, LookupError, TypeError, OSError):
        match path.suffix.lower():
            case ".json":
                from npusim.accuracy.data.coco import pictures_of, read_annotations

                return pictures_of(read_annotations(path), path)
            case ".csv" | ".tsv" | ".txt":
                from npusim.accuracy.data.texts import read_clips

                return read_clips(path)[1]
    return []
