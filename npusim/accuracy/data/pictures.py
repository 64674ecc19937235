"""Folders of pictures: a folder for each class, perhaps inside one for each split."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from npusim.accuracy.data.samples import Batch, Data, InputForm, Resizing, Samples
from npusim.accuracy.data.splits import SCORED, split_of
from npusim.base.errors import InputError, require, unknown_name

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


class PictureSamples(Samples):
    def __init__(self, files: Sequence[Path], labels: np.ndarray | None, form: InputForm) -> None:
        self._files, self.labels, self._form = files, labels, form
        self.is_ragged = form.keeps_sizes

    def __len__(self) -> int:
        return len(self._files)

    def load(self, indices: np.ndarray) -> Batch:
        inputs = self._form.from_pictures([open_picture(self._files[each]) for each in indices])
        return inputs, None if self.labels is None else self.labels[indices]

    def resizing(self, indices: np.ndarray) -> Resizing | None:
        return self._form.resizing(_sides(self._files[each]) for each in indices)


def _sides(path: Path) -> tuple[int, ...]:
    """From its header alone. Loading it says why, if it can't be read."""
    image = require("PIL.Image", "accuracy")
    with suppress(OSError, image.DecompressionBombError), image.open(path) as picture:
        return picture.height, picture.width
    return ()


def open_picture(path: Path, upright: bool = True) -> Any:
    image, operations = require("PIL.Image", "accuracy"), require("PIL.ImageOps", "accuracy")
    try:
        with image.open(path) as picture:
            return operations.exif_transpose(picture) if upright else picture.copy()
    except (OSError, image.DecompressionBombError) as error:
        raise InputError(f"can't read it as a picture: {error}", path) from None


def visible(folder: Path) -> list[Path]:
    """In the order of torchvision's `ImageFolder`, on every system."""
    entries = (each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda each: each.name)


def open_pictures(folder: Path, form: InputForm) -> Data:
    inside = [each for each in visible(folder) if each.is_dir()]
    named = [each for each in inside if split_of(each.name, alone=True)]
    if len(named) < min(len(inside), 2) or not inside:  # one class among others may be `train`
        return _classes(folder, form)
    splits = {split_of(each.name): each for each in named}
    if len(splits) < len(named):
        raise InputError(f"it has the splits {', '.join(x.name for x in named)}; give one of them")
    scored = _classes(next(splits[each] for each in (*SCORED, "train") if each in splits), form)
    if "train" not in splits or len(splits) == 1:
        return scored
    training = _classes(splits["train"], form)
    if scored.class_folders and training.class_folders not in (None, scored.class_folders):
        raise InputError("its splits have different folders of classes")
    return scored._replace(training=training.test)


def _pictures_in(folder: Path) -> list[Path]:
    nested = (_pictures_in(each) if each.is_dir() else [each] for each in visible(folder))
    return [each for found in nested for each in found if each.suffix.lower() in _SUFFIXES]


def _classes(folder: Path, form: InputForm) -> Data:
    by_class = {each.name: _pictures_in(each) for each in visible(folder) if each.is_dir()}
    loose = [each for each in visible(folder) if each.suffix.lower() in _SUFFIXES]
    files = [file for found in by_class.values() for file in found]
    if bool(files) == bool(loose):
        both = "it has pictures both in folders of classes and outside them"
        raise InputError(both if files else "it holds no pictures and no IDX files", folder)
    if loose:
        return Data(PictureSamples(loose, None, form))
    numbers = class_numbers(list(by_class), form.class_names or {})
    labels = np.repeat(numbers or range(len(by_class)), [len(each) for each in by_class.values()])
    return Data(PictureSamples(files, labels, form), None, None if numbers else tuple(by_class))


def _spelt(name: str) -> str:
    return name.strip().lower().replace("_", " ")


def class_numbers(folders: list[str], class_names: Mapping[int, str]) -> list[int] | None:
    """By the model's own names, or by folders that are numbers. A name may list synonyms."""
    whole: dict[str, set[int]] = {}
    synonyms: dict[str, set[int]] = {}
    for number, names in class_names.items():
        whole.setdefault(_spelt(names), set()).add(number)
        for name in names.split(","):
            synonyms.setdefault(_spelt(name), set()).add(number)
    known, spelt = synonyms | whole, list(map(_spelt, folders))
    if all(name in known for name in spelt):
        if twice := next((name for name in spelt if len(known[name]) > 1), None):
            raise InputError(
                f"the model's classes {' and '.join(map(str, sorted(known[twice])))} are all named "
                f"{twice!r}; name the folders by their classes' numbers"
            )
        return [min(known[name]) for name in spelt]
    if all(name.isdecimal() for name in folders):
        return [int(name) for name in folders]
    if any(name in known for name in spelt):
        raise InputError(unknown_name("class", next(n for n in spelt if n not in known), known))
    return None
