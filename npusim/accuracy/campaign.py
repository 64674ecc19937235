"""Real inference for one stream on one die, for any kind of model. Imports no torch."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from npusim.accuracy import metrics
from npusim.accuracy.cache import Journal
from npusim.accuracy.inject.ecc import with_ecc
from npusim.accuracy.inject.faults import NothingToHitError, flippable_bits
from npusim.accuracy.models.base import (
    Assessment,
    Experiment,
    Exposure,
    Lot,
    ModelUnderTest,
    NamedProtections,
    Scoring,
)
from npusim.accuracy.settings import Accuracy
from npusim.accuracy.storage_setup import with_storage
from npusim.accuracy.upset_harm import HARM, harm_rows, upsets_to_try
from npusim.compiler.odds import check_none_timed, die_of
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection, check_chosen, numbered
from npusim.errors import InputError, require, under_key
from npusim.networks.model import Model, Reader
from npusim.networks.readers.hub.decoder import SpeechDecoder
from npusim.networks.readers.torch.reader import TorchReader
from npusim.progress import progress

if TYPE_CHECKING:
    from pandas import DataFrame

Job = Experiment | Scoring
Workers = Callable[[Job, Sequence[Lot]], Iterator["DataFrame"]]
"""Runs lots elsewhere, and gives their rows in order."""


@dataclass
class Campaign:
    model: ModelUnderTest
    settings: Accuracy
    target: Target
    batch: int = 1
    workers: Workers | None = None

    def assess(self, protections: Sequence[Protection], exposure: Exposure) -> Assessment:
        """Run with and without these prepared protections, which come in order of precedence."""
        protections = with_ecc(protections, self.target)
        if self.settings.trials:
            return self.compare(named_sets(protections), exposure)
        from pandas import concat

        job = Scoring(protections)
        journal, lots = self._journal(job), self.model.score_lots(job)
        rows = concat(self._finished(job, lots, journal), ignore_index=True)
        found = self.model.conclude_scores(rows)
        if journal:
            journal.discard()
        return found

    def compare(self, protections: NamedProtections, exposure: Exposure) -> Assessment:
        """The same faults without protection and under each set. Sums up the last."""
        from pandas import DataFrame

        experiment, fit = self.experiment(protections, exposure), self.target.npu.fit
        journals: list[Journal] = []
        trials = self.trials(experiment, journals)
        rows = metrics.coverage_rows(trials, self.model.sample_column)
        harm = self._harm_of_upsets(experiment) if self.target.npu.has_fit_beyond_array else []
        if fit:  # a soft error upsets an accumulator, whichever fault model gives the other rates
            upsets = experiment._replace(fault_model="accumulator")
            on_sums = trials if upsets == experiment else self.trials(upsets, journals)
            fits, harm = metrics.fit_rows(on_sums, fit), harm + harm_rows(on_sums)
            rows = [row | more for row, more in zip(rows, fits, strict=True)]
        own = self.model.conclude(trials)
        for journal in journals:
            journal.discard()
        summary = metrics.trial_summary(rows) | {"fault_model": experiment.fault_model}
        summary |= {HARM: harm, **self.model.clean_score()} if harm else {}
        return Assessment(summary | own.summary, own.tables | {"coverage": DataFrame(rows)})

    def experiment(self, protections: NamedProtections, exposure: Exposure) -> Experiment:
        fault_model = self.settings.fault_model or (
            "accumulator" if self.target.npu.fit else "1-bit"
        )
        sets = {metrics.UNPROTECTED: (), **protections}
        return Experiment(sets, fault_model, exposure, self.batch)

    def rows(self, job: Job, lots: Sequence[Lot]) -> Iterator["DataFrame"]:
        if isinstance(job, Scoring):
            return self.model.score_rows(job, lots)
        return self.model.trial_rows(job, lots)

    def _harm_of_upsets(self, experiment: Experiment) -> list[dict[str, Any]]:
        """Under all of the experiment's protections together."""
        (first, _), *_, (last, protections) = [*experiment.protections.items()] * 2
        experiment = experiment._replace(protections={first: (), last: protections})
        settings, rows = self.settings, []
        for upset in upsets_to_try(self.target, protections, settings.lasting_samples):
            counts = {key: getattr(settings, key) * upset.uses for key in ("trials", "first_trial")}
            own = replace(self, settings=settings.model_copy(update=counts | {"interval": None}))
            with suppress(NothingToHitError):  # such as a cache, where every answer is one token
                rows += harm_rows(own.trials(experiment._replace(fault_model=upset)), *upset)
        return rows

    def _journal(self, job: Job) -> Journal | None:
        """A user's metric needs whole outputs, which are too large to keep."""
        settings, target = self.settings, self.target
        if not settings.resume or (isinstance(job, Scoring) and callable(settings.metric)):
            return None

        def identity() -> object:
            sets = {"": job.protections} if isinstance(job, Scoring) else job.protections
            own = [
                (name, x, _facts(type(x)), getattr(x.numerics(), "placements", None))
                for name, some in sets.items()
                for x in some
            ]
            die = die_of(target)
            rates = [np.asarray(each.rates).tobytes() for each in die.flaws + die.other_flaws]
            rest = () if isinstance(job, Scoring) else job._replace(protections={}, exposure=None)  # type: ignore
            return self.model.identity(), own, rates, rest, _facts(settings.harmful)

        plain = settings.changed(data=None, metric=None, harmful=None), repr(settings.metric)[:12]
        return Journal((target.npu, target.chip, target.seed, plain), identity)

    def _finished(
        self, job: Job, lots: Sequence[Lot], journal: Journal | None
    ) -> Iterator["DataFrame"]:
        """Each lot's rows, in order, from wherever they are to be had."""
        known = [journal.finished(each) if journal else None for each in lots]
        left = [lot for lot, frame in zip(lots, known, strict=True) if frame is None]
        fresh: Any = self.workers(job, left) if self.workers else self.rows(job, left)
        with closing(fresh):
            for lot, frame in zip(lots, known, strict=True):
                if frame is None:
                    frame = next(fresh)
                    if journal:
                        journal.keep(lot, frame)
                yield frame

    def trials(self, experiment: Experiment, journals: list[Journal] | None = None) -> "DataFrame":
        """Adds its journal to `journals`, for the caller to discard once all is done."""
        from pandas import Categorical, concat

        settings, names = self.settings, list(experiment.protections)
        numbers = range(settings.first_trial, settings.first_trial + (settings.trials or 0))
        frames, counts, done = [], np.zeros((len(names), 2)), 0
        lots, journal = (
            self.model.trial_lots(numbers),
            None if journals is None else self._journal(experiment),
        )
        if journal and journals is not None:
            journals.append(journal)
        with progress("Trials", len(numbers)) as report:
            for lot, frame in zip(lots, self._finished(experiment, lots, journal), strict=True):
                frames.append(frame.assign(protection=Categorical(frame["protection"], names)))
                report(done := done + len(frame) // len(names))
                if settings.interval:
                    counts += metrics.sdc_counts(frames[-1]).to_numpy()
                    if lot.ends_round and metrics.widest_interval(counts) <= settings.interval:
                        break
        table = concat(frames).sort_values(["trial", "protection"], ignore_index=True)
        return table.assign(harmful=table["wrong"].to_numpy()[:: len(names)].repeat(len(names)))


def named_sets(protections: Sequence[Protection]) -> NamedProtections:
    """Each by itself, and then all together."""
    names = numbered([each.kind for each in protections])
    alone = {name: [each] for name, each in zip(names, protections, strict=True)}
    return alone | ({" + ".join(names): protections} if names else {})


def _facts(code: Any) -> object:
    """What a user's function or class does, as far as its source and its closure tell."""
    cells = [each.cell_contents for each in getattr(code, "__closure__", None) or ()]
    with suppress(OSError, TypeError):
        return inspect.getsource(code), cells, getattr(code, "__defaults__", None)
    return code


def open_campaign(
    model: Model,
    settings: Accuracy | None,
    protections: Sequence[Protection],
    target: Target,
    batch: int = 1,
) -> Campaign | None:
    """Checks the input quickly, and leaves long work for later."""
    if settings is None:
        return None
    with under_key("accuracy"):
        layers = model.network(model.passes(1)[0]).layers
        check_chosen(settings.layers or (), layers)
        flippable_bits(settings.fault_model or "1-bit", target.formats)
        if settings.trials:
            check_none_timed(settings.layers, layers)
        target = with_storage(target, model, settings)
        for module in ("torch", "transformers" if model.generates else "safetensors"):
            require(module, "accuracy")
    if model.generates and not (
        isinstance(model, SpeechDecoder) or settings.metric == "perplexity"
    ):
        for key in ("metric", "tolerance"):
            if getattr(settings, key) is not None:
                cause = (
                    "an answer to a prompt is right or wrong; the one other metric is perplexity"
                )
                raise InputError(cause, key=("accuracy", key))
        from npusim.accuracy.models.language.under_test import LanguageModelUnderTest

        return Campaign(
            LanguageModelUnderTest(model, settings, target, protections), settings, target, batch
        )
    from npusim.accuracy.models.scored.under_test import ScoredModelUnderTest

    scored = ScoredModelUnderTest(model, settings, protections, target)
    return Campaign(scored, settings, target, batch)


def reader_from_data(source: Any, settings: Accuracy | None) -> Reader | None:
    """For a module that comes with data: a reader that has the first sample as its example."""
    if settings is None or settings.data is None or not hasattr(source, "named_modules"):
        return None
    from npusim.accuracy.models.scored.modules import first_inputs

    with under_key("accuracy", "data"):
        inputs = first_inputs(source, settings.data)
    return None if inputs is None else TorchReader(inputs=inputs)
