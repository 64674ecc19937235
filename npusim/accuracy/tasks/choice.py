"""Tells a model's task from its outputs and labels, and takes a user's own metric."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from npusim.accuracy.settings import Accuracy
from npusim.accuracy.tasks.base import Outputs, Task, as_given, main_of
from npusim.accuracy.tasks.boxes import Detector, MeanAveragePrecision, is_detector
from npusim.accuracy.tasks.classes import MeanIou, Top1, Top5, is_classifier
from npusim.accuracy.tasks.values import MeanSquaredError, Perplexity, WordErrorRate
from npusim.base.errors import InputError

_PLAIN: dict[str, type[Task]] = {
    each.name: each for each in (Top1, Top5, MeanIou, MeanSquaredError, Perplexity)
}


def task_of(
    settings: Accuracy,
    name: str,
    words: Callable[[torch.Tensor], str] | None = None,
    detector: Detector | None = None,
) -> Task:
    """`name` is the task to take where the settings name none."""
    name = settings.metric if isinstance(settings.metric, str) else name
    given = settings.tolerance, settings.harmful
    if name in ("top1", "top5") and settings.tolerance is not None:
        raise InputError(
            f"{name} has none: an answer is right or wrong", key=("accuracy", "tolerance")
        )
    if name == "map":
        return MeanAveragePrecision(*given, detector=detector)
    if name != "wer":
        return _PLAIN[name](*given)
    if words is None:
        cause = "wer takes a hub model for speech, which brings the words of its tokens"
        raise InputError(cause, key=("accuracy", "metric"))
    return WordErrorRate(*given, words=words)


def likely_task(outputs: Outputs, labels: np.ndarray | None) -> str:
    if is_detector(outputs):
        return "map"
    if labels is None or labels.dtype.kind not in "biuf":
        return "top1" if is_classifier(outputs) else "mse"
    is_alike, is_whole = (
        labels[0].size == main_of(outputs)[0].numel(),
        (labels % 1 == 0).all() if np.isfinite(labels).all() else False,
    )
    if is_classifier(outputs):
        are_odds = labels.min() >= 0 and np.allclose(
            labels.reshape(len(labels), -1).sum(1), 1, atol=0.01
        )
        return "mse" if is_alike and not (are_odds or np.isin(labels, (0, 1)).all()) else "top1"
    is_mask = labels[0].size > 1 and is_whole and (not is_alike or labels.dtype.kind != "f")
    return "miou" if is_mask else "mse"


class OwnMetric:
    """A torchmetrics `Metric`, or a function of all the outputs and all the labels."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self.name = getattr(metric, "__name__", type(metric).__name__).strip("<>")

    def records(self, outputs: Outputs, labels: np.ndarray) -> Sequence[Any]:
        return [({name: x[at] for name, x in outputs.items()}, y) for at, y in enumerate(labels)]

    def value(self, records: Sequence[Any]) -> float:
        outputs = {name: _joined([x[name] for x, _ in records]) for name in records[0][0]}
        labels = [label for _, label in records]
        if np.asarray(labels[0]).dtype.kind in "biuf":
            labels = _joined([torch.tensor(each) for each in labels])
        try:
            if not hasattr(self._metric, "compute"):
                return float(self._metric(as_given(outputs), labels))
            metric, found = self._metric.clone().cpu(), main_of(outputs)
            metric.reset()
            is_alike = isinstance(labels, torch.Tensor) and labels.numel() == found.numel()
            metric.update(found.view_as(labels) if is_alike else found, labels)
            return float(metric.compute())
        except Exception as error:  # the user's own code, which may raise anything
            shapes = ", ".join(f"{name or 0} {list(x.shape)}" for name, x in outputs.items())
            raise InputError(
                f"{self.name} gives no number for the outputs {shapes:.200}: "
                f"{type(error).__name__}: {error!s:.300}",
                key=("accuracy", "metric"),
            ) from error


def _joined(rows: list[torch.Tensor]) -> Any:
    """Rows of unequal length, such as sentences' tokens, follow one another."""
    if len({each.shape for each in rows}) == 1:
        return torch.stack(rows)
    is_even = len({each.shape[1:] for each in rows}) == 1
    return torch.cat(rows if is_even else [each.flatten() for each in rows])
