"""Single faults on one batch of samples, under each set of protections."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from threading import Lock

import numpy as np
import pandas as pd

from npusim.accuracy.inject.datapath import Datapath, hooks_of
from npusim.accuracy.inject.faults import FaultBatch, FaultSampler, live_share
from npusim.accuracy.metrics import outcome_columns
from npusim.accuracy.models.base import Experiment
from npusim.accuracy.models.general.names import ProductRun, shape_of, struck_keys
from npusim.accuracy.models.general.pass_times import own_network, own_pass_times
from npusim.accuracy.models.scored.detection import DetectionDelays
from npusim.accuracy.models.scored.evaluation_set import EvaluationSet
from npusim.accuracy.models.scored.scoring import Chunk
from npusim.accuracy.tasks.classes import Top1
from npusim.compiler.hooks import Flips, Requests, Tally
from npusim.compiler.plan import Target
from npusim.networks.layer import Layer
from npusim.networks.model import Group


class _Exposed:
    """Where and when faults hit the samples that do this work."""

    def __init__(
        self, runs: Sequence[ProductRun], work: Experiment, samples: EvaluationSet, target: Target
    ) -> None:
        network, layers = samples.network, samples.settings.layers
        planned = {x.name: shape_of(x) for x in network.layers if x.on_array}
        placed = {
            name: planned[name] for name in planned.keys() - {x.name for x in samples.unplaced}
        }
        if not samples.generates and placed == {x.key: shape_of(x.layer) for x in runs}:
            alone, busy = ([work.time_layers(Group(each))] for each in (1, work.batch))
            runs = [ProductRun(layer.name, layer) for layer, _ in alone[0]]
        else:
            alone, busy = (own_pass_times(runs, target, each) for each in (1, work.batch))
            network = own_network(runs)
        vary = samples.generates or samples.is_ragged
        self.sampler = FaultSampler(alone, target, work.fault_model, layers, lengths_vary=vary)
        self.faults, self.runs = lru_cache(1)(self.sampler.batch), runs
        self.names = np.array([each.layer.name for each in runs], object)
        self.live_share = live_share(busy, target, layers)
        self.delays = {
            name: DetectionDelays(network, target, each, self.sampler)
            for name, each in work.protections.items()
            if all(run.key == run.layer.name for run in runs)
        }


class TrialBatches:
    def __init__(self, samples: EvaluationSet, target: Target, work: Experiment) -> None:
        self._samples, self._timing = samples, Lock()
        self._exposed = lru_cache(256)(lambda runs: _Exposed(runs, work, samples, target))
        standing = False, work.standing
        self._datapaths = {
            name: [Datapath(samples.precision, target, hooks_of(each), x) for x in standing]
            for name, each in work.protections.items()
        }

    def rows(
        self, chunk: Chunk, numbers: range, ids: np.ndarray, layer: Layer | None
    ) -> pd.DataFrame | None:
        """Of these trials, which take turns on the samples `ids`, those that fall on the chunk."""
        trials = np.arange(numbers.start, numbers.stop)
        with self._timing:
            exposed = self._exposed(tuple(self._samples.runner.runs(chunk.clean)))
            faults = exposed.faults(numbers)
        chosen = np.flatnonzero(np.isin(ids, chunk.ids)[trials % len(ids)])
        if layer is not None:
            chosen = chosen[exposed.names[faults.at[chosen]] == layer.name]
        if not len(chosen):
            return None
        chosen = chosen[np.argsort(faults.at[chosen], kind="stable")]
        trials, faults = trials[chosen], faults.take(chosen)
        asked = replace(Requests.new(ids[trials % len(ids)]), tokens=trials)
        site = {"layer": exposed.names[faults.at], **faults.columns()}
        if self._samples.generates:
            places = np.array([(each.token, each.instance) for each in exposed.runs])[faults.at]
            site = {"token": places[:, 0], "block": places[:, 1], **site}
        frames = [
            pd.DataFrame(
                {"trial": trials, "protection": name, "sample": asked.ids, **site}
                | self._outcomes(name, chunk, asked, faults, exposed)
            )
            for name in self._datapaths
        ]
        return pd.concat(frames, ignore_index=True).assign(live_share=exposed.live_share)

    def _outcomes(
        self, name: str, chunk: Chunk, asked: Requests, faults: FaultBatch, exposed: _Exposed
    ) -> dict[str, np.ndarray]:
        samples, (on_healthy, on_die), flips = (
            self._samples,
            self._datapaths[name],
            dict[str, Flips](),
        )
        sources, every = np.searchsorted(chunk.ids, asked.ids), np.arange(len(chunk.ids))
        for at in np.unique(faults.at):
            rows = np.flatnonzero(faults.at == at)
            own = Flips(rows, *faults.take(rows)[1:6])
            for key in struck_keys(exposed.runs, exposed.runs[at], own.writes[0]):
                flips[key] = Flips(*map(np.append, flips[key], own)) if key in flips else own
        sound, hit = Requests.new(chunk.ids), replace(Requests.new(asked.ids), tokens=asked.tokens)
        outputs = samples.runner.faulty(chunk.clean, on_healthy, sound)
        is_plain = type(samples.task) is Top1 and samples.task.harmful is None
        faulty = samples.scorer.answer(
            chunk, on_die, hit, sources, flips, None if is_plain else outputs
        )
        healthy = samples.scorer.judged(chunk, outputs, sound, every).take(sources)
        clean = samples.scorer.judged(
            chunk, chunk.clean.outputs, Requests.new(chunk.ids), every
        ).take(sources)
        false_alarms = sound.tally["detected"][sources]
        noticing = _first_true_alarms(hit.tally, sound.tally, sources, exposed.names)
        detected, delays_s = noticing != "", np.full(len(sources), np.nan)
        if name in exposed.delays and detected.any():
            with self._timing:
                delays_s = exposed.delays[name].of(faults, detected, noticing)
        answers = clean.answers, healthy.answers, faulty.answers
        return {
            "clean_answer": clean.answer,
            "answer": faulty.answer,
            **outcome_columns(
                *answers, detected, false_alarms > 0, None if is_plain else faulty.is_harmed
            ),
            "time_to_detect_s": delays_s,
        }


def _first_true_alarms(
    faulty: Tally, healthy: Tally, sources: np.ndarray, layers: np.ndarray
) -> np.ndarray:
    """For each trial, the first layer that raised an alarm which its healthy run didn't, or ""."""
    order, first = {name: at for at, name in enumerate(layers)}, np.full(len(sources), "", object)
    for site in sorted(faulty.alarms, key=lambda x: order.get(x.layer, len(layers)), reverse=True):
        first[faulty.alarms[site] > healthy.alarms[site][sources]] = site.layer
    return first
