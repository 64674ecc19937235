"""Pictures with their boxes, from a file of annotations in COCO's format."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from npusim.accuracy.data.pictures import PictureSamples, class_numbers, open_picture
from npusim.accuracy.data.samples import Batch, Data, InputForm
from npusim.base.documents import json_errors
from npusim.base.errors import InputError
from npusim.base.storage import read_text

MAX_COCO_BYTES = 1_000_000_000


class _Annotated(PictureSamples):
    def load(self, indices: np.ndarray) -> Batch:
        """A box is in the pixels of the picture as its file has it."""
        pictures = [open_picture(self._files[each], upright=False) for each in indices]
        assert self.labels is not None
        pairs = zip(self.labels[indices], pictures, strict=True)
        labels = np.array([label | {"size": each.size[::-1]} for label, each in pairs], object)
        return self._form.from_pictures(pictures), labels


def read_annotations(path: Path) -> Any:
    with json_errors(path):
        return json.loads(read_text(path, MAX_COCO_BYTES))


def open_coco(path: Path, form: InputForm) -> Data:
    content = read_annotations(path)
    try:
        images, numbers = content["images"], _numbers(content.get("categories") or [], form)
        by_image = defaultdict[Any, list](list)
        for each in content["annotations"]:
            by_image[each["image_id"]].append(each)
        if strays := by_image.keys() - {each["id"] for each in images}:
            raise InputError(f"a box is in image {strays.pop()!r:.60}, which isn't listed")
        labels = np.array([_label(by_image[each["id"]], numbers) for each in images], object)
        files = pictures_of(content, path)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        lacks = f", as it lacks {error}" if isinstance(error, KeyError) else ""
        raise InputError(
            f"this isn't COCO's `images` and `annotations` with boxes{lacks}"
        ) from None
    if missing := next((each for each in files if not each.is_file()), None):
        raise InputError(f"it names a picture that isn't there: {missing}")
    return Data(_Annotated(files, labels, form))


def _numbers(categories: list[dict[str, Any]], form: InputForm) -> dict[Any, int] | None:
    """By the model's names for its classes. Without those, a category's id is its class."""
    names = [str(each["name"]) for each in categories]
    found = class_numbers(names, form.class_names) if form.class_names and names else None
    return dict(zip((each["id"] for each in categories), found, strict=True)) if found else None


def _label(annotations: list[dict[str, Any]], numbers: dict[Any, int] | None) -> dict[str, Any]:
    boxes = np.array([each["bbox"] for each in annotations], float).reshape(len(annotations), 4)
    if not (np.isfinite(boxes).all() and (boxes[:, 2:] >= 0).all()):
        raise InputError("a `bbox` is a left, a top, a width and a height")
    categories = [each["category_id"] for each in annotations]
    return {
        "boxes": np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
        "labels": np.array([numbers[x] if numbers else x for x in categories], np.int64),
        "iscrowd": np.array([each.get("iscrowd", 0) for each in annotations], np.int64),
    }


def pictures_of(content: Any, path: Path) -> list[Path]:
    """COCO itself keeps `annotations/instances_val2017.json` beside `val2017/`."""
    names = [each["file_name"] for each in content["images"]]
    split, here = path.stem.rpartition("_")[2], path.parent
    folders = [x / y for x in (here, here.parent) for y in ("", "images", split, f"images/{split}")]
    folder = next((each for each in folders if (each / names[0]).is_file()), here)
    return [folder / name for name in names]
