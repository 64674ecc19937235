"""Faults in stored weights, against PyTorchFI (`pip install --no-deps pytorchfi`).

npusim draws one bit of one fp32 weight for each trial, and PyTorchFI then flips the same bits, for
the same images. The answers are compared one by one. Each fault meets one image, or a batch of 16,
which PyTorchFI runs in one pass.

- npusim is timed over the whole campaign: reading the module, its clean passes, drawing the
  faults, the inferences and their table.
- PyTorchFI is timed over `declare_weight_fi` and the forward pass alone, on the first faults.
"""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Row, show
from benchmarks.injection import resnet50, study
from npusim.accuracy.inject.upsets import Upset
from npusim.accuracy.models.scored.training import build
from npusim.base.spec import validate
from npusim.networks.zoo.trainable import RECIPES
from npusim.study.deploying import check_deployments
from npusim.study.schema import Study

_KINDS = nn.Conv2d, nn.Linear


class Case(NamedTuple):
    module: Callable[[], nn.Module]
    shape: tuple[int, int, int]
    images: int
    inferences: int
    replayed: int
    """Of those, the ones that PyTorchFI runs too."""


CASES = {
    "digits-cnn": Case(lambda: build(RECIPES["digits-cnn"]), (1, 8, 8), 512, 32_000, 3200),
    "mnist32-cnn": Case(lambda: build(RECIPES["mnist32-cnn"]), (1, 32, 32), 256, 8000, 800),
    "ResNet-50": Case(resnet50, (3, 224, 224), 16, 320, 64),
}


def campaign(module: nn.Module, images: torch.Tensor, inferences: int, uses: int) -> Any:
    given = study(module, images, trials=inferences, fault_model="weights")
    (deployment,) = check_deployments(validate(Study, given))
    assert deployment.campaign
    timeline = [(each, 10**6) for each in deployment.layers if each.on_array]
    experiment = deployment.campaign.experiment({}, lambda _: timeline)
    return deployment.campaign.trials(experiment._replace(fault_model=Upset("weights", uses=uses)))


@torch.no_grad()
def peer(module: nn.Module, images: torch.Tensor, trials: Any, uses: int) -> tuple[float, list]:
    """Its seconds, and its answers, with −1 for a NaN."""
    from pytorchfi.core import fault_injection

    injector = fault_injection(module, uses, list(images.shape[1:]), list(_KINDS))
    layers = {name: each for name, each in module.named_modules() if isinstance(each, _KINDS)}
    answers, seconds = [], 0.0
    for _, fault in trials.groupby(trials["trial"] // uses):
        name, element, mask = fault.iloc[0][["layer", "element", "mask"]]
        weights, inputs = layers[name].weight, images[fault["sample"].to_numpy(copy=True)]
        word = weights.flatten()[element].numpy().view(np.uint32) ^ np.uint32(mask)
        index = [*map(int, np.unravel_index(element, weights.shape)), None, None]
        site = {key: [at] for key, at in zip(("k", "dim1", "dim2", "dim3"), index, strict=False)}
        site |= {"layer_num": [list(layers).index(name)], "value": [float(word.view(np.float32))]}
        start = time.process_time()
        scores = injector.declare_weight_fi(**site)(inputs)
        seconds += time.process_time() - start
        scores = getattr(scores, "logits", scores)
        answers += torch.where(scores.isnan().any(1), -1, scores.argmax(1)).tolist()
    return seconds, answers


def compare(name: str, case: Case, uses: int) -> Row:
    torch.manual_seed(0)
    module, images = case.module().eval(), torch.rand(case.images, *case.shape)
    start = time.process_time()
    trials = campaign(module, images, case.inferences, uses)
    ours = case.inferences / (time.process_time() - start)
    what = f"Inferences with a wrong weight, {name}, {uses} for each fault"
    if find_spec("pytorchfi") is None:
        return Row(what, f"{ours:,.0f}/s", "PyTorchFI is not installed")
    some = trials[: case.replayed]
    seconds, answers = peer(module, images, some, uses)
    same, theirs = int((some["answer"] == answers).sum()), len(some) / seconds
    found = f"{same:,} of {len(some):,} answers equal, {int(some['wrong'].sum())} of them wrong"
    return Row(what, f"{ours:,.0f}/s", f"PyTorchFI: {theirs:,.1f}/s; {found}", ours / theirs, "2×")


def measure() -> list[Row]:
    campaign(build(RECIPES["digits-cnn"]), torch.rand(4, 1, 8, 8), 8, 1)
    return [compare(name, case, uses) for name, case in CASES.items() for uses in (1, 16)]


if __name__ == "__main__":
    show(measure())
