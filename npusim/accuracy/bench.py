"""A classifier with its samples and their clean passes, which all dies of a study share."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from npusim.accuracy.modules import logits_of, open_classifier
from npusim.accuracy.precision import Precision
from npusim.accuracy.runner import CleanPass, Runner, answers
from npusim.accuracy.samples import Samples
from npusim.accuracy.settings import Accuracy
from npusim.errors import InputError, under_key
from npusim.hardware.formats import Formats
from npusim.networks.model import Model
from npusim.progress import progress

DEFAULT_SAMPLES = 1000
_CALIBRATION_MACS, _MOST_CALIBRATED = 2 * 10**10, 2048
_KEPT_ELEMENTS = 2**28  # of the clean passes of one set of samples: about a gigabyte


class Chunk(NamedTuple):
    """One batch of samples."""

    ids: np.ndarray
    """Their places in the data, in ascending order."""
    truth: np.ndarray
    """Their labels or, without any, the clean model's answers."""
    clean: CleanPass


def torch_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch finds no device {name!r} here", key=("accuracy", "device"))
    return device


class Bench:
    """Opening it checks the input. Training and clean passes wait until they are needed.

    With `searches`, data that has no training split keeps some samples from being scored.
    """

    def __init__(self, model: Model, settings: Accuracy, formats: Formats, searches: bool) -> None:
        self.name, self.settings, self._precision = model.name, settings, Precision(formats)
        self.network = model.network(*model.passes(1))
        self.device = torch_device(settings.device)
        self._classifier = open_classifier(model, settings.data)
        self._data = self._classifier.data
        self._first, labels = self._load(self._data.test, np.arange(1))
        self.has_labels = labels is not None
        size, self._order = len(self._data.test), _shuffled(self._data.test)
        keeps = not self._data.training and (searches or self._precision.needs_calibration)
        kept = min(settings.search_samples, max(size // 4, 1), size - 1) if keeps else 0
        self.scored_ids = self._order[: size - kept][: settings.samples or DEFAULT_SAMPLES]
        """A fixed random choice, since data is often sorted by class."""
        self._kept: dict[str, list[Chunk]] = {}
        self.memo: dict[Any, Any] = {}
        """For what else doesn't depend on the die."""
        self.unplaced: list[str] = []
        """Layers on the array in which no fault can be injected."""
        if self._classifier.classes is None:
            placed = set(self.runner.layers)
            self.unplaced = [x.name for x in self.network.layers if x.on_array and x not in placed]

    @cached_property
    def runner(self) -> Runner:
        with under_key("accuracy", "data"):
            module = self._classifier.load()
        forward = logits_of(
            module.eval().to(self.device, torch.float32), self._classifier.input_name
        )
        try:
            return Runner(forward, self._first, self.network.layers)
        except Exception as error:  # the user's own code, which may raise anything
            cause = getattr(error, "cause", None) or f"{type(error).__name__}: {error!s:.300}"
            raise InputError(f"can't inject into {self.name}: {cause}", key=("model",)) from error

    @cached_property
    def precision(self) -> Precision:
        precision = self._precision
        if precision.needs_calibration:
            samples, ids = self._apart(self._calibration_count)
            with precision.calibrating():
                for part in self._batches(ids):
                    self.runner.clean(precision, self._load(samples, part)[0])
        return precision

    @property
    def _calibration_count(self) -> int:
        """Many where they are cheap, since a scale must cover the largest value."""
        affordable = _CALIBRATION_MACS // max(self.network.macs, 1)
        return max(self.settings.search_samples, min(affordable, _MOST_CALIBRATED))

    @property
    def search_count(self) -> int:
        return len(self._apart(self.settings.search_samples)[1])

    def scored(self, label: str, most: int | None = None) -> Iterator[Chunk]:
        """The samples that results are reported on. `label` names the work in its progress."""
        ids = self.scored_ids[:most]
        return self._chunks(f"scored {len(ids)}", self._data.test, ids, label)

    def searched(self, label: str) -> Iterator[Chunk]:
        """The samples that protections may search on."""
        return self.apart(self.settings.search_samples, label)

    def apart(self, most: int, label: str) -> Iterator[Chunk]:
        """Samples that are never scored: of the training split, or else those left over."""
        return self._chunks(f"apart {most}", *self._apart(most), label)

    def _apart(self, most: int) -> tuple[Samples, np.ndarray]:
        if self._data.training:
            return self._data.training, _shuffled(self._data.training)[:most]
        if len(self.scored_ids) == len(self._order):
            raise InputError(
                "all of the data is scored, which leaves none to search or calibrate on: "
                "set `accuracy.samples` lower, or give more data"
            )
        return self._data.test, self._order[len(self.scored_ids) :][::-1][:most]

    def _batches(self, ids: np.ndarray) -> list[np.ndarray]:
        return [np.sort(each) for each in np.array_split(ids, -(-len(ids) // self.runner.batch))]

    def _chunks(self, key: str, samples: Samples, ids: np.ndarray, label: str) -> Iterator[Chunk]:
        keeps, made, done = len(ids) * self.runner.elements <= _KEPT_ELEMENTS, [], 0
        chunks = self._kept.get(key) or (self._chunk(samples, part) for part in self._batches(ids))
        with progress(f"{label} {self.name}", len(ids)) as report:
            for chunk in chunks:
                made += [chunk] if keeps else []
                yield chunk
                report(done := done + len(chunk.ids))
        self._kept[key] = made

    def _chunk(self, samples: Samples, ids: np.ndarray) -> Chunk:
        inputs, labels = self._load(samples, ids)
        clean = self.runner.clean(self.precision, inputs)
        classes, folders = clean.logits.shape[1], self._data.class_folders
        with under_key("accuracy", "data"):
            if folders and len(folders) != classes:
                raise InputError(
                    f"{len(folders)} folders can't be {self.name}'s {classes} classes in "
                    "alphabetical order; name each by its class's number"
                )
            if labels is not None and labels.max() >= classes:
                raise InputError(
                    f"a label is {labels.max()}, but {self.name} has {classes} classes"
                )
        return Chunk(ids, answers(clean.logits) if labels is None else labels, clean)

    def _load(self, samples: Samples, ids: np.ndarray) -> tuple[torch.Tensor, np.ndarray | None]:
        with under_key("accuracy", "data"):
            inputs, labels = samples.load(ids)
            if not inputs.isfinite().all():
                raise InputError("a sample holds a NaN or an infinity")
        return inputs.to(self.device), labels


def _shuffled(samples: Samples) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(samples))
