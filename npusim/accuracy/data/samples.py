"""Samples in the form that a model takes them, loaded a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from npusim.accuracy.data.pixels import PixelScale
from npusim.base.errors import InputError, require

Inputs = dict[str | int, torch.Tensor]
"""A module's arguments, by place or by name, each with a row for each sample."""
Batch = tuple[Any, np.ndarray | None]
"""One tensor or `Inputs`, and the labels if the data has any."""
Resizing = tuple[tuple[int, ...], tuple[int, ...]]
"""A sample's height and width, and the model's."""
_TRIED_SAMPLES = 16
LABEL_KEYS = ("labels", "label", "target", "targets")


class AudioProcessor(NamedTuple):
    """A hub model's own preparation of sound."""

    rate: Callable[[], int]
    process: Callable[[np.ndarray], Inputs]


@dataclass(frozen=True)
class InputForm:
    """How a model takes its input."""

    shape: tuple[int, ...] | None = None
    """Of one sample; None takes the data's own."""
    resizes: bool = False
    """Whether arrays of another height and width are resized. Picture files always are."""
    dtype: torch.dtype | None = torch.float32
    """None leaves whole numbers as they are."""
    processor: Callable[[list[Any]], Any] | None = None
    """A hub model's own preparation of pictures."""
    class_names: Mapping[int, str] | None = None
    """Where the model names its classes."""
    tokenizer: Any = None
    """Makes `Inputs` of a text, or of a pair."""
    audio: AudioProcessor | None = None
    parts: Mapping[str | int, "InputForm"] | None = None
    """For each of several inputs."""
    names: tuple[str, ...] = ()
    """Those that the model's inputs may be given by."""
    has_classes: bool = True
    """Its labels must be classes. Otherwise its task checks them."""
    keeps_sizes: bool = False
    """Pictures may differ in size."""
    is_channels_last: bool = False
    """`shape` still has them first."""
    pixel_scale: PixelScale | None = field(default_factory=PixelScale)
    """None where bytes go in as they are."""
    takes_codes: bool = False
    """Its whole numbers stand for real ones, to which pixels can be scaled."""
    is_blue_first: bool = False

    def part(self, key: str | int) -> "InputForm":
        return (self.parts or {}).get(key) or InputForm(dtype=None)

    def with_pixels(self, scale: PixelScale) -> "InputForm":
        """The user's scale, for every input that can take pictures."""
        parts = {key: each.with_pixels(scale) for key, each in (self.parts or {}).items()}
        return replace(self, pixel_scale=scale, parts=parts)

    def from_array(self, array: np.ndarray, resizes: bool = False) -> Any:
        """Bytes are pixels, and are scaled. Other numbers go in as they are."""
        is_real = self.takes_codes or bool(self.dtype and self.dtype.is_floating_point)
        scale = self.pixel_scale if array.dtype == np.uint8 and is_real else None
        if scale and self.processor:
            return self.processor([_picture(each) for each in array])
        dtype = self.dtype or (torch.float32 if scale or array.dtype.kind == "f" else None)
        inputs = torch.tensor(array.astype(array.dtype.newbyteorder("=")), dtype=dtype)
        inputs = self._arranged(scale.in_range(inputs) if scale else inputs, resizes)
        return scale.standardized(inputs, self.is_channels_last) if scale else inputs

    def _arranged(self, inputs: torch.Tensor, resizes: bool) -> torch.Tensor:
        if not self.shape:
            return inputs
        if not self.is_channels_last:
            return self._shaped(inputs, self.shape, resizes)
        if inputs.shape[1:] == (*self.shape[1:], self.shape[0]) and not resizes:
            return inputs
        return self._shaped(inputs, self.shape, resizes).movedim(1, -1).contiguous()

    def from_pictures(self, pictures: list[Any]) -> Any:
        pictures = list(map(_in_bytes, pictures))
        if self.processor:
            return self.processor([each.convert("RGB") for each in pictures])
        is_grey = self.shape[0] == 1 if self.shape else pictures[0].mode in ("1", "L", "LA")
        arrays = (np.atleast_3d(each.convert("L" if is_grey else "RGB")) for each in pictures)
        planes = (each.transpose(2, 0, 1)[:: -1 if self.is_blue_first else 1] for each in arrays)
        return torch.cat([self.from_array(each[None], True) for each in planes])

    def resizing(self, sizes: Iterable[tuple[int, ...]]) -> Resizing | None:
        """For the first of these heights and widths that isn't the model's."""
        if self.processor or not self.shape or len(self.shape) != 3:
            return None
        own = self.shape[1:]
        return next(((x, own) for x in sizes if len(x) == 2 and x != own), None)

    def _shaped(self, inputs: torch.Tensor, shape: tuple[int, ...], resizes: bool) -> torch.Tensor:
        given = tuple(inputs.shape[1:])
        if len(shape) == 3 and len(given) == 2:
            inputs = inputs[:, None]
        elif len(shape) == len(given) == 3 and given[0] != shape[0] == given[2]:
            inputs = inputs.permute(0, 3, 1, 2)
        has = tuple(inputs.shape[1:])
        if has == shape or (prod(has) == prod(shape) and 1 in (len(has), len(shape))):
            return inputs.reshape(-1, *shape).contiguous()
        if (resizes or self.resizes) and len(has) == len(shape) == 3 and has[0] == shape[0]:
            shrinks = has[1] > shape[1] or has[2] > shape[2]
            return torch.nn.functional.interpolate(
                inputs.contiguous(), shape[1:], mode="bilinear", antialias=shrinks
            )
        raise InputError(f"a sample's shape is {list(given)}, but the model takes {list(shape)}")


def _in_bytes(picture: Any) -> Any:
    """Pillow's own conversion would clip deeper greys at 255."""
    if picture.mode.startswith("I;16"):
        return _picture(np.rint(np.asarray(picture) / 257).astype(np.uint8)).convert("L")
    if picture.mode in ("I", "F"):
        raise InputError("a picture of 32-bit numbers has no known range; give them as an array")
    return picture


def _picture(pixels: np.ndarray) -> Any:
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    try:
        return require("PIL.Image", "accuracy").fromarray(pixels.squeeze()).convert("RGB")
    except TypeError:
        raise InputError(f"a sample of shape {list(pixels.shape)} is not a picture") from None


class Samples(ABC):
    is_ragged = False
    """They may differ in shape, and so are loaded one at a time."""
    labels: np.ndarray | None = None
    """All of them, where they are at hand."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, indices: np.ndarray) -> Batch: ...

    def resizing(self, indices: np.ndarray) -> Resizing | None:
        """If npusim, and not the model's own processor, resizes any of these."""
        return None

    def fingerprint(self) -> str:
        """Of the content, for the cache of trained weights."""
        inputs, labels = self.load(np.arange(len(self)))
        return _digest(inputs.numpy(), labels)


class Data(NamedTuple):
    test: Samples
    training: Samples | None = None
    class_folders: tuple[str, ...] | None = None
    """Those that were numbered in alphabetical order, for want of anything better."""


def _digest(*arrays: np.ndarray | None) -> str:
    digest = sha256()
    for array in arrays:
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


def as_labels(given: Any, count: int) -> np.ndarray:
    """Class numbers, from numbers or from one-hot rows."""
    labels = as_array(given)
    if labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2) or len(labels) != count:
        raise InputError(f"expected {count:,} class numbers, not {labels.dtype} {labels.shape}")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if labels.min() < 0 or not np.allclose(labels.sum(axis=1), 1, atol=0.01):
            raise InputError("a row of labels must be one-hot: each sample has one class")
        return labels.argmax(axis=1)
    labels = labels.ravel().astype(float)
    if not ((labels == np.abs(labels.round())) & (labels < 2**31)).all():
        raise InputError("a label is a class's number: whole, and not negative")
    return labels.astype(np.int64)


def _checked_labels(given: Any, count: int, form: InputForm) -> np.ndarray:
    if form.has_classes:
        return as_labels(given, count)
    is_listed = isinstance(given, list | tuple) and given
    if is_listed and isinstance(given[0], Mapping | str):
        labels = np.array([each if isinstance(each, str) else dict(each) for each in given], object)
    else:
        labels = as_array([as_array(each) for each in given] if is_listed else given)
    if labels.shape[:1] != (count,):
        raise InputError(f"expected {count:,} class numbers or other labels, not {labels.shape}")
    return labels


class ArraySamples(Samples):
    def __init__(self, inputs: np.ndarray, labels: Any, form: InputForm) -> None:
        if inputs.dtype.kind not in "biuf" or inputs.ndim < 2 or not inputs.size:
            raise InputError(f"expected samples of numbers, not {inputs.dtype} {inputs.shape}")
        self._inputs, self._form = inputs, form
        self.labels = None if labels is None else _checked_labels(labels, len(inputs), form)
        self.is_ragged = form.keeps_sizes and form.processor is not None

    def __len__(self) -> int:
        return len(self._inputs)

    def load(self, indices: np.ndarray) -> Batch:
        labels = None if self.labels is None else self.labels[indices]
        return self._form.from_array(self._inputs[indices]), labels

    def resizing(self, indices: np.ndarray) -> Resizing | None:
        return self._form.resizing([_resized_sides(self._inputs[0], self._form)])

    def fingerprint(self) -> str:
        return _digest(self._inputs, self.labels)


class SeveralArrays(Samples):
    """One for each of a module's inputs, by name or in order."""

    def __init__(self, given: Any, labels: Any, form: InputForm) -> None:
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        self._arrays: dict[Any, np.ndarray] = {key: as_array(each) for key, each in pairs}
        self._form = form
        if labels is None and (name := next((x for x in LABEL_KEYS if x in self._arrays), None)):
            labels = self._arrays.pop(name)
        for key, each in self._arrays.items():
            if each.dtype.kind not in "biuf" or not each.ndim or not each.size:
                raise InputError(f"input {key!r:.60} isn't samples of numbers")
        if len({len(each) for each in self._arrays.values()}) != 1:
            counts = {key: len(each) for key, each in self._arrays.items()}
            raise InputError(f"the inputs must have equally many samples, not {counts!s:.200}")
        self.labels = None if labels is None else _checked_labels(labels, len(self), form)

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def load(self, indices: np.ndarray) -> Batch:
        inputs = {
            key: self._form.part(key).from_array(x[indices]) for key, x in self._arrays.items()
        }
        return inputs, None if self.labels is None else self.labels[indices]


class DatasetSamples(Samples):
    """Anything with a length whose items are inputs, or inputs followed by a label."""

    def __init__(self, dataset: Any, form: InputForm) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            cause = f"expected a Dataset with a length and samples, not {type(dataset).__name__}"
            raise InputError(cause + "; give its `dataset`" * hasattr(dataset, "dataset"))
        self._dataset, self._form = dataset, form
        tried = np.unique(np.linspace(0, len(dataset) - 1, _TRIED_SAMPLES).astype(int))
        if form.keeps_sizes or len({_outline(dataset[int(each)]) for each in tried}) > 1:
            self.is_ragged, self._form = True, _unsized(form, self._item(0)[0])

    def __len__(self) -> int:
        return len(self._dataset)

    def _item(self, at: int) -> tuple[Any, Any]:
        item = self._dataset[at]
        if isinstance(item, Mapping):
            key = next((each for each in LABEL_KEYS if each in item), None)
            return {name: x for name, x in item.items() if name != key}, item.get(key)
        if not isinstance(item, tuple | list):
            return item, None
        return (item[0], (*item, None)[1]) if len(item) <= 2 else (tuple(item[:-1]), item[-1])

    def load(self, indices: np.ndarray) -> Batch:
        given, labels = zip(*(self._item(int(each)) for each in indices), strict=True)
        if hasattr(given[0], "getbands"):
            inputs = self._form.from_pictures(list(given))
        else:
            inputs = _together([self._from_item(each) for each in given])
        if labels[0] is None:
            return inputs, None
        rows = [x if isinstance(x, Mapping | str) else as_array(x) for x in labels]
        return inputs, _checked_labels(rows, len(rows), self._form)

    def resizing(self, indices: np.ndarray) -> Resizing | None:
        """Judged by a few, since an item may take long to make."""
        items = (self._item(int(each))[0] for each in indices[:_TRIED_SAMPLES])
        return self._form.resizing(_resized_sides(each, self._form) for each in items)

    def _from_item(self, given: Any) -> Any:
        if isinstance(given, str) and self._form.tokenizer:
            return self._form.tokenizer(given)
        if not _is_several(given):
            return ArraySamples(as_array(given)[None], None, self._form).load(np.arange(1))[0]
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        rows = {key: as_array(each)[None] for key, each in pairs}
        return SeveralArrays(rows, None, self._form).load(np.arange(1))[0]


def _resized_sides(sample: Any, form: InputForm) -> tuple[int, ...]:
    """Empty if it is of a kind that is never resized. A model that resizes arrays is grey."""
    if hasattr(sample, "getbands"):
        return sample.height, sample.width
    return tuple(x for x in getattr(sample, "shape", ()) if x > 1 and form.resizes)


def _is_several(given: Any) -> bool:
    return isinstance(given, Mapping) or (isinstance(given, tuple) and hasattr(given[0], "shape"))


def _outline(item: Any) -> Any:
    """Its arrays' shapes. A picture is resized, and a detector's label always varies."""
    if isinstance(item, Mapping):
        return "boxes" in item or tuple(map(_outline, item.values()))
    if isinstance(item, tuple | list):
        return tuple(map(_outline, item))
    return item if isinstance(item, str) else tuple(getattr(item, "shape", ()))


def _unsized(form: InputForm, first: Any) -> InputForm:
    """Pictures and built-in models are still resized."""
    if form.resizes or hasattr(first, "getbands"):
        return form
    parts = {key: replace(each, shape=None) for key, each in (form.parts or {}).items()}
    return replace(form, shape=None, parts=parts)


def _together(rows: list[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _together([each[key] for each in rows]) for key in rows[0]}
    if len({each.shape for each in rows}) > 1:
        raise InputError("a few samples differ in shape from the rest; set `fast_paths: false`")
    return torch.cat(rows)


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError("the samples, or their labels, differ in shape") from None
