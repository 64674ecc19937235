"""Sentences and clips of sound, from a table with a row for each, or from plain lines or files."""

from collections.abc import Callable, Sequence
from functools import partial
from math import gcd
from pathlib import Path
from typing import Any

import numpy as np

from npusim.accuracy.data.pictures import class_numbers
from npusim.accuracy.data.samples import Batch, Data, InputForm, Inputs, Samples
from npusim.base.errors import InputError, require
from npusim.base.storage import read_text
from npusim.base.tables import MAX_BYTES, Columns, read_table
from npusim.base.totals import refuse_totals_of_texts
from npusim.base.unread_columns import Unsaid, refuse_unread

SOUND_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
_LABEL = dict.fromkeys(("labels", "target", "class", "sentiment", "category"), "label")
_TEXT = dict.fromkeys(("sentence", "sentence1", "text1", "premise", "review", "content"), "text")
_TEXT |= dict.fromkeys(("sentence2", "text2", "hypothesis"), "text_pair")
_SOUND = dict.fromkeys(("path", "file", "file_name", "audio_path", "wav"), "audio")
_SOUND |= dict.fromkeys(("sentence", "transcript", "transcription"), "text")


class ProcessedSamples(Samples):
    """Each is prepared by itself, and so has a length of its own."""

    is_ragged = True

    def __init__(self, items: Any, labels: Any, prepare: Callable[[Any], Inputs]) -> None:
        self._items, self._prepare = items, prepare
        self.labels = None if labels is None else np.asarray(labels)
        if self.labels is not None and self.labels.shape[:1] != (len(items),):
            raise InputError(f"expected {len(items):,} labels, not {self.labels.shape}")

    def __len__(self) -> int:
        return len(self._items)

    def load(self, indices: np.ndarray) -> Batch:
        (at,) = indices
        return self._prepare(self._items[at]), None if self.labels is None else self.labels[indices]


def given_texts(texts: Sequence[Any], labels: Any, form: InputForm) -> Data:
    """Each is a text, or a pair of them."""
    if form.tokenizer is None:
        raise InputError("text takes a transformers model, which brings its tokenizer")
    items = [(each,) if isinstance(each, str) else tuple(each) for each in texts]
    return Data(ProcessedSamples(items, labels, lambda each: form.tokenizer(*each)))


def open_texts(path: Path, form: InputForm) -> Data:
    if path.suffix.lower() == ".txt":
        lines = [each.strip() for each in read_text(path, MAX_BYTES).splitlines() if each.strip()]
        if not lines:
            raise InputError("it holds no text")
        return given_texts(lines, None, form)
    table = read_table(path, ["text"], aliases=_TEXT | _LABEL, is_text=True)
    refuse_totals_of_texts(table, "text", "label")
    refuse_unread(table, ("text", "text_pair", "label"), _TEXT | _LABEL, _unsaid(table))
    columns = [_filled(table, key) for key in ("text", "text_pair") if key in table]
    labels = _labels(table, form) if "label" in table else None
    return given_texts(list(zip(*columns, strict=True)), labels, form)


def open_sounds(path: Path, form: InputForm) -> Data:
    prepare = partial(_heard, form)
    if path.is_dir():
        files = sorted(x for x in path.iterdir() if x.suffix.lower() in SOUND_SUFFIXES)
        if not files:
            raise InputError("it holds no clips of sound, and no table of them")
        return Data(ProcessedSamples(files, None, prepare))
    table, files = read_clips(path)
    refuse_totals_of_texts(table, "audio", "label")
    read = ("audio", "label" if form.class_names else "text")
    unsaid = {r"(start|end|offset)(time|s|sec|ms)?": ("0", "0.0"), **_unsaid(table, read[1])}
    refuse_unread(table, read, _SOUND | _LABEL, unsaid)
    _filled(table, "audio")
    for row, file in enumerate(files):
        if not file.is_file():
            raise table.error(row, "audio", f"no such file: {file}")
    if form.class_names:
        labels = _labels(table, form) if "label" in table else None
    else:
        labels = np.array(table.texts("text"), object) if "text" in table else None
    return Data(ProcessedSamples(files, labels, prepare))


def read_clips(path: Path) -> tuple[Columns, list[Path]]:
    table = read_table(path, ["audio"], aliases=_SOUND | _LABEL, is_text=True)
    return table, [path.parent / each for each in table.texts("audio")]


def _unsaid(table: Columns, truth: str = "label") -> Unsaid:
    """What may be the right answer, or a pair's other half, where no column is read as that."""
    answers = {} if truth in table else {"y|label|gold|truth|groundtruth|reference": ()}
    return answers | ({} if "text_pair" in table else {r"question\d?|(text|sentence)b": ()})


def _filled(table: Columns, column: str) -> list[str]:
    cells = table.texts(column)
    if "" in cells:
        raise table.error(cells.index(""), column, "it is empty")
    return cells


def _labels(table: Columns, form: InputForm) -> np.ndarray:
    """Numbers, or the model's own names for its classes."""
    cells = _filled(table, "label")
    names = list(dict.fromkeys(cells))
    if numbers := class_numbers(names, form.class_names or {}):
        return np.array([dict(zip(names, numbers, strict=True))[each] for each in cells])
    return table.numbers("label")


def _heard(form: InputForm, file: Path) -> Inputs:
    """As one channel, at the model's rate."""
    from scipy.signal import resample_poly

    soundfile = require("soundfile", "accuracy")
    try:
        wave, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, OSError) as error:
        raise InputError(f"can't read it as sound: {error}", file) from None
    assert form.audio
    common = gcd(rate, wanted := form.audio.rate())
    try:
        return form.audio.process(
            resample_poly(wave.mean(axis=1), wanted // common, rate // common)
        )
    except InputError as error:
        raise InputError(error.cause, file) from None
