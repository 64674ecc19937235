"""A model with samples, on one die: scored under standing faults, and under single ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from npusim.accuracy.inject.datapath import Datapath, hooks_of
from npusim.accuracy.inject.ecc import ECC_EVENTS, ecc_counts, with_ecc
from npusim.accuracy.metrics import CASES, Answers, accuracy_summary, is_share
from npusim.accuracy.models.base import (
    Assessment,
    Experiment,
    ModelUnderTest,
    Piece,
    Quality,
    Rows,
    Scoring,
    refuse_unplaced,
)
from npusim.accuracy.models.scored.evaluation_set import EvaluationSet
from npusim.accuracy.models.scored.scoring import Chunk
from npusim.accuracy.models.scored.sensitivity import sensitivities
from npusim.accuracy.models.scored.trials import TrialBatches
from npusim.accuracy.models.scored.vulnerability import Vulnerability
from npusim.accuracy.settings import Accuracy
from npusim.accuracy.statistics import jackknife, rate_with_interval, wilson
from npusim.accuracy.threads import one_thread, side_by_side
from npusim.compiler.hooks import Numerics, Requests
from npusim.compiler.odds import all_flaws_on
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection, is_chosen
from npusim.errors import InputError, check_limit, under_key
from npusim.hardware.die import Flaw
from npusim.networks.layer import Layer
from npusim.networks.model import Model

MAX_HITS = 10**11

_WATCHED_SAMPLES = 16
_FIRST_ROUND = 256
"""Trials before the first look at the intervals. Each later round adds half as many again."""
_LONGEST_ROUND = 100_000
_LOT_MACS, _SHORTEST_LOT, _LONGEST_LOT = 2 * 10**12, 64, 10_000
_evaluation_sets: WeakKeyDictionary[Model, tuple[Any, EvaluationSet]] = WeakKeyDictionary()


class ScoredModelUnderTest(ModelUnderTest):
    sample_column = "sample"

    def __init__(
        self, model: Model, settings: Accuracy, protections: Sequence[Protection], target: Target
    ) -> None:
        self.target, self._settings = target, settings
        for name in ("prompts", "template"):
            if getattr(settings, name) is not None:
                raise InputError(
                    "this is for a language model that answers prompts", key=("accuracy", name)
                )
        searches = any(each.needs_samples for each in protections)
        key = id(settings), target.formats, searches  # the set keeps the settings' id taken
        if _evaluation_sets.get(model, (None,))[0] != key:
            _evaluation_sets[model] = key, EvaluationSet(model, settings, target.formats, searches)
        self.samples = _evaluation_sets[model][1]
        for each in protections if settings.metric == "perplexity" else ():
            if each.kind == "ft2" or each.phase == "decode":
                cause = f"perplexity generates no later tokens for {each.kind} to guard"
                raise InputError(cause, key=("accuracy", "metric"))
        self._refuse_unplaced_layers(protections)
        hits = (settings.trials or len(self.samples.scored_ids)) * self.samples.hits_each(target)
        with under_key("accuracy", "trials" if settings.trials else "samples"):
            check_limit("hits to inject", hits, MAX_HITS)

    def _refuse_unplaced_layers(self, protections: Sequence[Protection]) -> None:
        layers, chosen = self.samples.unplaced, self._settings.layers
        if self.samples.generates:  # all its products take faults, if under other names
            profiles: Sequence[Any] = (*self.target.npu.faults, *protections, self._settings)
            patterns = [name for each in profiles for name in each.layers or ()]
            refuse_unplaced([each for each in layers if is_chosen(each, patterns)])
            return
        patterns = list(chosen or ["*"]) if self._settings.trials else []
        refuse_unplaced(
            [x for x in layers if all_flaws_on(x, self.target) or is_chosen(x, patterns)]
        )

    def datapath(self, protections: Sequence[Protection] = (), standing: Any = True) -> Datapath:
        return Datapath(self.samples.precision, self.target, hooks_of(protections), standing)

    def observe(self, protection: Protection, numerics: Numerics) -> None:
        datapath = Datapath(self.samples.precision, self.target, [(protection, numerics)], False)
        for chunk in self.samples.searched("Profiling"):
            with one_thread():
                self.samples.scorer.run([chunk], [datapath])

    def watch(self, protection: Protection, numerics: Numerics) -> None:
        datapath = Datapath(self.samples.precision, self.target, [(protection, numerics)], False)
        (chunk,) = self.samples.scored("Watching", parts=[0])
        rows = np.arange(min(len(chunk.ids), _WATCHED_SAMPLES)) * len(chunk.ids)
        rows //= len(rows)  # spread out, since data is often sorted by class
        with one_thread():
            self.samples.runner.faulty(chunk.clean, datapath, Requests.new(chunk.ids[rows]), rows)

    def accuracy(self, protections: Sequence[Protection]) -> list[float]:
        datapaths = [self.datapath([each]) for each in protections]
        chunks = self.samples.searched("Trying mappings of")
        return [each.figure for each in self._qualities(chunks, datapaths, range(1), False)]

    def quality(
        self,
        protections: Sequence[Protection],
        standing: Any,
        apart: int = 0,
        draws: range = range(1),
    ) -> Quality:
        samples, datapaths = self.samples, [self.datapath(protections, standing)]
        chunks = samples.apart(apart, "Planning on") if apart else samples.scored("Checking")
        return self._qualities(chunks, datapaths, draws, not apart)[0]

    def _qualities(
        self, chunks: Iterator[Chunk], datapaths: list[Datapath], draws: range, has_interval: bool
    ) -> list[Quality]:
        samples = self.samples
        if samples.is_rate or not is_share(samples.measure):
            rights = (each.is_right for each in samples.scorer.run(chunks, datapaths, draws))
            return [Quality(float(x.mean()), wilson(int(x.sum()), len(x)), x) for x in rights]
        records = (
            list(each.records) for each in samples.scorer.run(chunks, datapaths, draws, True)
        )
        if has_interval:
            return [Quality(*self._value(each)) for each in records]
        return [Quality(samples.metric.value(each), None) for each in records]

    def _value(self, records: Sequence[Any]) -> tuple[float, list[float] | None]:
        value, interval = jackknife(self.samples.metric.value, records)
        if interval and self.samples.metric is self.samples.task:
            interval = np.clip(interval, 0, 1 if is_share(self.samples.measure) else None).tolist()
        return value, interval

    def sample_count(self, apart: int = 0) -> int:
        return len(self.samples.apart_ids(apart) if apart else self.samples.scored_ids)

    def sensitivities(self, wanted: Sequence[tuple[Layer, Flaw]]) -> list[np.ndarray] | None:
        return None if self.samples.generates else sensitivities(self.samples, self.target, wanted)

    def weights_fingerprint(self) -> str:
        return self.samples.runner.fingerprint()

    def identity(self) -> object:
        return self.samples.fingerprint

    def comparisons(self, protections: Sequence[Protection]) -> dict[str, Callable[[], Rows]]:
        if self._settings.trials or not self.target.npu.faults:
            return {}
        return Vulnerability(self.samples, self.target, with_ecc(protections, self.target)).tables()

    def score_pieces(self, work: Scoring) -> list[Piece]:
        return [Piece(at) for at in range(len(self.samples.batches(self.samples.scored_ids)))]

    def score_rows(self, work: Scoring, pieces: Sequence[Piece]) -> Iterator[pd.DataFrame]:
        samples, datapaths = self.samples, [self.datapath(standing=False), self.datapath()]
        datapaths += [self.datapath(work.protections)] if work.protections else []
        chunks = samples.scored("Scoring", parts=[each.part for each in pieces])
        found = samples.scorer.each(chunks, datapaths, range(1), records=not samples.is_rate)
        for scores in zip(*[found] * len(datapaths), strict=True):
            rows = {"sample": scores[0].sample}
            for name, each in zip(CASES, (*scores[:2], scores[-1]), strict=True):
                rows |= {name: each.answer, f"{name}_right": each.is_right}
                rows |= {} if samples.is_rate else {f"{name}_record": each.records}
            more = {"hits": scores[1].hits, "retries": scores[-1].retries}
            more |= {key: getattr(scores[-1], key) for key in ECC_EVENTS}
            yield pd.DataFrame(rows | more | {"failed": scores[-1].failed > 0})

    def conclude_scores(self, rows: pd.DataFrame) -> Assessment:
        answers = {
            x: Answers(rows[x], rows[f"{x}_right"], rows.failed, rows.retries) for x in CASES
        }
        summary = accuracy_summary(answers, self.samples.has_labels)
        for name in () if self.samples.is_rate else CASES:
            summary |= rate_with_interval(
                f"unharmed_{name}", rows[f"{name}_right"].sum(), len(rows)
            )
            summary[name], summary[f"{name}_interval"] = self._value(
                rows.pop(f"{name}_record").tolist()
            )
        summary |= {"measure": self.samples.measure, "hits": int(rows.hits.sum())}
        summary |= ecc_counts(self.target, rows)
        return Assessment(summary, {"samples": rows.drop(columns=["failed", *ECC_EVENTS])})

    def conclude(self, trials: pd.DataFrame) -> Assessment:
        return Assessment({"samples": trials["sample"].nunique()}, {"trials": trials})

    def clean_score(self) -> dict[str, Any]:
        """Of the samples that trials take turns on."""
        samples, settings, datapaths = self.samples, self._settings, [self.datapath(standing=False)]
        chunks = samples.scored("Scoring", settings.first_trial + (settings.trials or 0))
        (scores,) = samples.scorer.run(chunks, datapaths, records=not samples.is_rate)
        if samples.is_rate:
            figures = rate_with_interval("clean", scores.is_right.sum(), len(scores.is_right))
        else:
            value, interval = self._value(list(scores.records))
            figures = {"clean": value, "clean_interval": interval}
        return figures | {"measure": samples.measure}

    def trial_pieces(self, numbers: range, apart: int = 0) -> list[Piece]:
        """Trials take turns on the samples."""
        samples, pieces = self.samples, []
        ids = samples.apart_ids(apart) if apart else samples.scored_ids
        batches = samples.batches(ids if apart else ids[: numbers.stop])
        part_of = np.zeros(ids.max() + 1, np.int64)
        for at, each in enumerate(batches):
            part_of[each] = at
        each_piece = np.clip(_LOT_MACS // max(samples.network.macs, 1), _SHORTEST_LOT, _LONGEST_LOT)
        longest = min(int(each_piece) * len(batches), _LONGEST_ROUND)
        for some in _rounds(numbers, bool(self._settings.interval), longest):
            parts = np.unique(part_of[ids[np.array(some[: len(ids)]) % len(ids)]]).tolist()
            pieces += [
                Piece(at, some, min(numbers.stop, len(ids)), at == parts[-1]) for at in parts
            ]
        return pieces

    def trial_rows(
        self, work: Experiment, pieces: Sequence[Piece], apart: int = 0, layer: Layer | None = None
    ) -> Iterator[pd.DataFrame]:
        if not pieces:
            return
        samples, parts = self.samples, [each.part for each in pieces]
        ids = samples.apart_ids(apart) if apart else samples.scored_ids
        chunks = samples.scored("Trials on", pieces[0].most_samples, parts)
        chunks = samples.apart(apart, "Planning on", parts) if apart else chunks
        batches = TrialBatches(samples, self.target, work)

        def rows(pair: tuple[Chunk, Piece]) -> pd.DataFrame | None:
            return batches.rows(pair[0], pair[1].trials, ids, layer)

        pairs = map(lambda *pair: pair, chunks, pieces)  # `zip` would hold on to the last chunk
        spread: Any = (
            side_by_side if samples.runner.batch == 1 else map
        )  # or its runner has threads
        yield from (x for x in spread(rows, pairs) if x is not None)


def _rounds(numbers: range, looks: bool, longest: int) -> Iterator[range]:
    """Short enough to hold in memory and, if the intervals are looked at, to stop in time."""
    done = 0
    while done < len(numbers):
        wanted = max(_FIRST_ROUND, done * 3 // 2) if looks else len(numbers)
        stop = min(wanted, done + longest)
        yield numbers[done:stop]
        done = stop
