"""The harm that faults do under a set of protections: on planning samples, then on scored ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from glob import escape
from typing import Any, NamedTuple, cast

import numpy as np

from npusim.accuracy.bench import Bench, Chunk
from npusim.accuracy.classifier import ClassifierCampaign, run_samples
from npusim.accuracy.trials import assess_trials
from npusim.compiler.odds import flaws_on
from npusim.compiler.protection import Protection
from npusim.engine.alone import exposure
from npusim.errors import InputError
from npusim.networks.layer import Layer
from npusim.study.tenants import Tenant

_MOST_SAMPLES = 1024
# Added to the numbers of samples and trials, so that planning meets other faults than the check.
_OTHER_FAULTS = 2**36


class Verdict(NamedTuple):
    """On the samples that `npusim run` scores."""

    figure: float
    interval: Sequence[float]
    meets: bool


class Judge(ABC):
    """Harm is a share of inferences, and the layers' harms roughly add up."""

    allowed: float
    checked: int
    """How many inferences the check runs."""

    def __init__(self, tenant: Tenant, goal: float, inferences: int) -> None:
        self._tenant, self._goal, self.inferences = tenant, goal, inferences
        self._campaign = cast(ClassifierCampaign, tenant.campaign)
        self._exposure = partial(exposure, tenant.baseline)
        self.bench = self._campaign.bench

    @abstractmethod
    def harm(self, protections: Sequence[Protection]) -> float: ...

    @abstractmethod
    def harm_by_layer(
        self, protections: Sequence[Protection], layers: Sequence[Layer]
    ) -> list[float]:
        """Of the faults in each layer alone."""

    @abstractmethod
    def check(self, protections: Sequence[Protection]) -> Verdict: ...

    def _scored(self, protections: Sequence[Protection]) -> dict[str, Any]:
        return self._campaign.assess(protections, self._exposure).summary

    def chunks(self) -> Iterator[Chunk]:
        return self.bench.apart(min(self.inferences, _MOST_SAMPLES), "Planning on")

    @cached_property
    def sample_ids(self) -> np.ndarray:
        return np.concatenate([chunk.ids for chunk in self.chunks()])


class AccuracyJudge(Judge):
    """Harm is the share of answers that were right without faults, and are wrong with them."""

    def __init__(self, tenant: Tenant, goal: float, inferences: int) -> None:
        super().__init__(tenant, goal, inferences)
        summary = self._scored(())
        self.allowed, self.checked = summary["clean"] - goal, summary["samples"]
        if self.allowed < 0:
            raise InputError(
                f"{tenant.name} reaches only {summary['clean']:.4g} without any faults",
                key=("plan", "accuracy_floor"),
            )
        self._draws = -(-inferences // len(self.sample_ids))
        self.inferences = self._draws * len(self.sample_ids)
        self._was_right = np.tile(self._is_right((), False, 1), self._draws)

    def _is_right(self, protections: Sequence[Protection], standing: Any, draws: int) -> np.ndarray:
        chunks = (
            chunk._replace(ids=chunk.ids + (draw + 1) * _OTHER_FAULTS)
            for draw in range(draws)
            for chunk in self.chunks()
        )
        (outcomes,) = run_samples(
            self.bench, chunks, [self._campaign.datapath(protections, standing)]
        )
        return outcomes.is_right

    def harm(self, protections: Sequence[Protection], standing: Any = True) -> float:
        return float((self._was_right & ~self._is_right(protections, standing, self._draws)).mean())

    def harm_by_layer(
        self, protections: Sequence[Protection], layers: Sequence[Layer]
    ) -> list[float]:
        harms = []
        for layer in layers:
            here = {"layers": (escape(layer.name),)}
            flaws = flaws_on(layer, self._tenant.target)
            alone = [replace(each, profile=each.profile.model_copy(update=here)) for each in flaws]
            harms.append(
                self.harm([x for x in protections if x.covers(layer)], alone) if alone else 0
            )
        return harms

    def check(self, protections: Sequence[Protection]) -> Verdict:
        summary = self._scored(protections)
        figure = summary["protected"]
        return Verdict(figure, summary["protected_interval"], figure >= self._goal)


class SdcJudge(Judge):
    """Harm is the share of single faults that silently change an answer."""

    def __init__(self, tenant: Tenant, goal: float, inferences: int) -> None:
        super().__init__(tenant, goal, inferences)
        self.allowed, self.checked = goal, self.bench.settings.trials or 1

    def _wrong_layers(self, protections: Sequence[Protection]) -> np.ndarray:
        bench = cast(Bench, _PlanningBench(self))
        assessed = assess_trials(bench, self._tenant.target, protections, self._exposure)
        trials: Any = assessed.tables["trials"]
        together = trials["protection"] == trials["protection"].cat.categories[-1]
        return np.asarray(trials["layer"][together & trials["wrong"]])

    def harm(self, protections: Sequence[Protection]) -> float:
        return len(self._wrong_layers(protections)) / self.inferences

    def harm_by_layer(
        self, protections: Sequence[Protection], layers: Sequence[Layer]
    ) -> list[float]:
        struck = self._wrong_layers(protections)
        return [np.count_nonzero(struck == layer.name) / self.inferences for layer in layers]

    def check(self, protections: Sequence[Protection]) -> Verdict:
        summary = self._scored(protections)
        figure = summary["sdc_protected"]
        return Verdict(figure, summary["sdc_protected_interval"], figure <= self._goal)


class _PlanningBench:
    """The judge's bench, with other trials, and the planning samples in place of scored ones."""

    def __init__(self, judge: Judge) -> None:
        self._judge, settings = judge, judge.bench.settings
        first_trial = settings.first_trial + _OTHER_FAULTS
        changes = {"trials": judge.inferences, "first_trial": first_trial, "interval": None}
        self.settings, self.scored_ids = settings.model_copy(update=changes), judge.sample_ids

    def scored(self, label: str, most: int | None = None) -> Iterator[Chunk]:
        return self._judge.chunks()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._judge.bench, name)
