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
_CALIBRATION_SAMPLES = 2048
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
    """Opening it checks the input. Training and clean passes wait until they are needed."""

    def __init__(self, model: Model, settings: Accuracy, formats: Formats) -> None:
        self.name, self.settings, self._formats = model.name, settings, formats
        self.network = model.network(*model.passes(1))
        self.device = torch_device(settings.device)
        self._classifier = open_classifier(model, settings.data)
        self._data = self._classifier.data
        self._first, labels = self._load(self._data.test, np.arange(1))
        self.has_labels = labels is not None
        self._held_out = 0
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
        precision = Precision(self._formats)
        if precision.needs_calibration:
            samples, ids = self._apart(self.settings.search_samples)
            if self._classifier.classes:
                samples, ids = self._apart(_CALIBRATION_SAMPLES)
            with precision.calibrating():
                for part in self._batches(ids):
                    self.runner.clean(precision, self._load(samples, part)[0])
        return precision

    @property
    def scored_ids(self) -> np.ndarray:
        """A fixed random choice, since data is often sorted by class."""
        self.precision  # noqa: B018 (its calibration may hold samples out)
        order = _shuffled(self._data.test)
        return order[: len(order) - self._held_out][: self.settings.samples or DEFAULT_SAMPLES]

    @property
    def search_count(self) -> int:
        return len(self._apart(self.settings.search_samples)[1])

    def scored(self, label: str, most: int | None = None) -> Iterator[Chunk]:
        """The samples that results are reported on. `label` names the work in its progress."""
        ids = self.scored_ids[:most]
        return self._chunks(f"scored {len(ids)}", self._data.test, ids, label)

    def searched(self, label: str) -> Iterator[Chunk]:
        """The samples that protections may search on, none of which is ever scored."""
        return self._chunks("searched", *self._apart(self.settings.search_samples), label)

    def _apart(self, count: int) -> tuple[Samples, np.ndarray]:
        """From the training split. Without one, samples are held out from scoring."""
        if self._data.training:
            return self._data.training, _shuffled(self._data.training)[:count]
        size = len(self._data.test)
        if size < 2:
            raise InputError(
                "one sample can't be both searched and scored", key=("accuracy", "data")
            )
        spare = size - (self.settings.samples or DEFAULT_SAMPLES)
        self._held_out = min(count, max(spare, size // 4, 1))
        return self._data.test, _shuffled(self._data.test)[size - self._held_out :]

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
            if folders not in (None, classes):
                raise InputError(
                    f"{folders} folders can't be {self.name}'s {classes} classes in alphabetical "
                    "order; name each by its class's number"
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
