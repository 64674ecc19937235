"""A language model on one die: profiled, scored under standing faults, and under single ones."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pandas import DataFrame

from npusim.accuracy.data.prompts import Prompt, read_prompts
from npusim.accuracy.inject.datapath import hooks_of
from npusim.accuracy.inject.ecc import ECC_EVENTS, ecc_counts
from npusim.accuracy.inject.faults import FaultBatch, FaultSampler, LayerTimes, live_share
from npusim.accuracy.inject.upsets import Upset
from npusim.accuracy.metrics import (
    UNPROTECTED,
    Answers,
    accuracy_summary,
    outcome_columns,
    sdc_rates,
)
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
from npusim.accuracy.models.language.decoding import Generation
from npusim.accuracy.models.language.generator import Generator, Wording, identity_of
from npusim.accuracy.models.language.hooked import HookedTransformer
from npusim.accuracy.models.language.pool import PromptPool
from npusim.accuracy.models.language.runner import Backend, OwnTransformer, Trial, TrialResult
from npusim.accuracy.models.language.weights import PATHS, check_runnable
from npusim.accuracy.settings import Accuracy
from npusim.accuracy.statistics import wilson
from npusim.accuracy.threads import torch_device
from npusim.compiler.hooks import Numerics
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection, is_chosen
from npusim.errors import InputError, under_key
from npusim.networks.layer import Layer
from npusim.networks.model import Lengths, Model
from npusim.progress import progress

DEFAULT_PROMPTS = 50
TRIALS_PER_TURN = 20
"""Trials in a row on one prompt, which share its fault-free run."""
NOT_BLOCK_LINEAR = ("scores", "context", "head", "project_in", "project_out")
_ORDER_STREAM = 0x0DE2
_PROMPTS_AT_ONCE = 16
_WORKING_BYTES = 2_000_000_000
_NEXT_DRAW = 2**24  # added to a prompt's number, which fixes its hits
_HEALTHY = "healthy_"
"""Before the columns that carry a trial's fault-free answer until its campaign ends."""


class LanguageModelUnderTest(ModelUnderTest):
    """Prompts are numbered in their file's order, and taken in one that the seed shuffles.
    Profiling takes them from its far end."""

    sample_column = "prompt"

    def __init__(
        self,
        model: Model,
        settings: Accuracy,
        target: Target,
        protections: Sequence[Protection] = (),
    ) -> None:
        self._model, self._settings = check_runnable(model, target.formats), settings
        self._target, self._device = target, torch_device(settings.device)
        with under_key("accuracy"):
            prompts = _checked_prompts(settings)
        seeds = np.random.SeedSequence(target.seed, spawn_key=[_ORDER_STREAM])
        order = np.random.default_rng(seeds).permutation(len(prompts))
        self._prompts = {int(each): prompts[each] for each in order}
        self._most = min(
            filter(None, (settings.samples, settings.prompts)), default=DEFAULT_PROMPTS
        )
        turn_bytes = 4 * model.kv_elements_per_token * (256 + 4 * self._model.new_tokens)
        self._at_once = max(1, min(_PROMPTS_AT_ONCE, _WORKING_BYTES // max(turn_bytes, 1)))
        self._profilers: set[str] = set()
        self._pools: dict[tuple, PromptPool] = {}
        profiles: Sequence[Any] = *target.npu.faults, *protections, settings
        if patterns := [name for each in profiles for name in each.layers or ()]:
            # Every product takes faults, but some under other names than the timing run's.
            first = next(iter(self._prompts.values()))
            layers = self.backend.unplaced(self.generator.tokens(first)) if self._is_hooked else ()
            refuse_unplaced([each for each in layers if is_chosen(each, patterns)])

    @property
    def _is_hooked(self) -> bool:
        shape, is_allowed = (
            self._model.shape,
            self._settings.fast_paths and self._device.type == "cpu",
        )
        return not (is_allowed and shape.family in PATHS and len(set(shape.layout)) == 1)

    @cached_property
    def backend(self) -> Backend:
        model, target, template = self._model, self._target, self._settings.template
        if self._is_hooked:
            return HookedTransformer(model, target, template, self._device)
        return OwnTransformer(Generator(model, target.formats, template), target)

    @property
    def generator(self) -> Wording:
        return self.backend.wording

    def identity(self) -> object:
        lengths = self._model.new_tokens, self._model.is_new_tokens_given
        return identity_of(self._model), lengths, self._prompts, self._at_once

    def observe(self, protection: Protection, numerics: Numerics) -> None:
        if len(self._prompts) < 2:
            raise InputError(f"{protection.kind} needs a second prompt, to profile on")
        self._profilers.add(protection.kind)
        for some in self._batches("Profiling", self._far_end()):
            self.backend.profile(protection, numerics, some)

    def _far_end(self) -> list[int]:
        count = min(self._settings.search_samples, self._most, -(-len(self._prompts) // 4))
        return list(self._prompts)[-count:]

    def _scored(self, protections: Iterable[Protection]) -> dict[int, Prompt]:
        """All the prompts, except any that one of these protections was profiled on."""
        is_profiled = any(each.kind in self._profilers for each in protections)
        held_out = set(self._far_end() if is_profiled else ())
        return {number: each for number, each in self._prompts.items() if number not in held_out}

    def _batches(self, label: str, numbers: list[int]) -> Iterator[dict[int, list[int]]]:
        with progress(label, len(numbers)) as report:
            for start in range(0, len(numbers), self._at_once):
                some = numbers[start : start + self._at_once]
                yield {number: self.generator.tokens(self._prompts[number]) for number in some}
                report(start + len(some))

    def _numbers(self, protections: Iterable[Protection], apart: int = 0) -> list[int]:
        if apart and len(self._prompts) < 2:
            raise InputError("planning needs a second prompt", key=("accuracy", "data"))
        return self._far_end()[:apart] if apart else list(self._scored(protections))[: self._most]

    def sample_count(self, apart: int = 0) -> int:
        return len(self._numbers((), apart))

    def quality(
        self,
        protections: Sequence[Protection],
        standing: Any,
        apart: int = 0,
        draws: range = range(1),
    ) -> Quality:
        backend, rights = self.backend, []
        guard = backend.guard(hooks_of(protections), standing)
        for some in self._batches("Answering", self._numbers(protections, apart)):
            clean = backend.whole(backend.guard(), some)
            for draw in draws:
                runs = backend.whole(guard, {x + draw * _NEXT_DRAW: some[x] for x in some})
                cases = zip(some, clean, runs, strict=True)
                rights += [
                    self._row(x, "", plain, plain, run)["correct"] for x, plain, run in cases
                ]
        return Quality(float(np.mean(rights)), wilson(sum(rights), len(rights)), np.array(rights))

    def score_pieces(self, work: Scoring) -> list[Piece]:
        return [Piece(at) for at in range(0, len(self._numbers(work.protections)), self._at_once)]

    def score_rows(self, work: Scoring, pieces: Sequence[Piece]) -> Iterator[DataFrame]:
        backend, numbers = self.backend, self._numbers(work.protections)
        numbers = [x for piece in pieces for x in numbers[piece.part : piece.part + self._at_once]]
        sets = {"clean": backend.guard(), UNPROTECTED: backend.guard(standing=True)}
        if work.protections:
            sets["protected"] = backend.guard(hooks_of(work.protections), True)
        for some in self._batches("Answering on the faulty chip", numbers):
            clean, rows = backend.whole(sets["clean"], some), []
            for name, each in sets.items():
                is_plain = name == "clean" or (name == UNPROTECTED and not self._target.npu.faults)
                runs = clean if is_plain else backend.whole(each, some)
                for number, plain, run in zip(some, clean, runs, strict=True):
                    hits = {
                        key: run.count(key)
                        for key in ("hits", *ECC_EVENTS[: 2 * self._target.npu.has_ecc])
                    }
                    rows.append(self._row(number, name, plain, plain, run) | hits)
            yield DataFrame(rows)

    def conclude_scores(self, rows: DataFrame) -> Assessment:
        cases = {str(name): each for name, each in rows.groupby("protection", sort=False)}
        cases.setdefault("protected", cases[UNPROTECTED])
        answers = {
            name: Answers(x.text, x.correct, x.failed, x.retries) for name, x in cases.items()
        }
        summary = accuracy_summary(answers, all(self._prompts[x].references for x in rows.prompt))
        summary |= ecc_counts(self._target, cases["protected"])
        summary["hits"] = int(cases[UNPROTECTED].hits.sum())
        return Assessment(summary, {"answers": self._with_questions(rows)})

    def trial_pieces(self, numbers: range, apart: int = 0) -> list[Piece]:
        size = (1 if self._is_hooked else self._at_once) * TRIALS_PER_TURN
        return [Piece(trials=numbers[at : at + size]) for at in range(0, len(numbers), size)]

    def _pool(self, work: Experiment, apart: int) -> PromptPool:
        """The last one is kept, since a worker or the planner asks again and again."""
        guards = list(chain(*work.protections.values()))
        numbers = self._numbers(guards, apart) if apart else list(self._scored(guards))
        key = (*numbers, *work.protections, *map(id, guards))
        if key not in self._pools:
            prompts = {number: self._prompts[number] for number in numbers}
            self._pools = {key: PromptPool(self.backend, prompts, self._most, self._at_once)}
            self._pooled = guards  # which keeps their ids taken
        return self._pools[key]

    def distinct_samples(self, work: Experiment, most: int) -> int:
        return len(set(self._pool(work, 0).turns(range(min(most, self._most)))))

    def trial_rows(
        self, work: Experiment, pieces: Sequence[Piece], apart: int = 0, layer: Layer | None = None
    ) -> Iterator[DataFrame]:
        hooks = {
            name: hooks_of(each) for name, each in {UNPROTECTED: (), **work.protections}.items()
        }
        healthy, on_die = (
            {name: self.backend.guard(each, standing) for name, each in hooks.items()}
            for standing in (False, work.standing)
        )
        pool, work = self._pool(work, apart), work._replace(time_layers=cache(work.time_layers))
        is_shared = isinstance(work.fault_model, Upset) and work.fault_model.uses > 1
        for piece in pieces:
            turns = pool.turns([x if is_shared else x // TRIALS_PER_TURN for x in piece.trials])
            runs = pool.healthy_runs(turns, healthy)
            exposed = {x: self._exposed(work, own[UNPROTECTED]) for x, own in runs.items()}
            trials = [
                Trial(number, prompt, exposed[prompt][0].draw(number), runs[prompt])
                for number, prompt in zip(piece.trials, turns, strict=True)
            ]
            trials = [x for x in trials if layer is None or x.fault.layer.name == layer.name]
            if trials:
                frame = DataFrame(self._rows(trials, self.backend.run(trials, healthy, on_die)))
                frame = frame[frame["protection"].isin(list(work.protections))]
                shares = frame["prompt"].map({x: each[1] for x, each in exposed.items()})
                yield frame.assign(time_to_detect_s=np.nan, live_share=shares)

    def _exposed(self, experiment: Experiment, clean: Generation) -> tuple[FaultSampler, float]:
        """Its faults and its live share, over the passes up to the token that ends the answer."""
        lengths, layers = Lengths(len(clean.prompt), len(clean.answer)), self._settings.layers

        def planned(batch: int) -> list[LayerTimes]:
            return [experiment.time_layers(group) for group in self._model.passes(batch, lengths)]

        alone, busy = (self.backend.pass_times(clean, planned, x) for x in (1, experiment.batch))
        sampler = FaultSampler(alone, self._target, experiment.fault_model, layers, TRIALS_PER_TURN)
        return sampler, live_share(busy, self._target, layers)

    def _rows(self, trials: list[Trial], results: list[TrialResult]) -> Rows:
        rows, healthy = [], dict[tuple[int, str], dict[str, Any]]()
        for trial, (values, runs, block) in zip(trials, results, strict=True):
            fault, clean = trial.fault, trial.healthy[UNPROTECTED]
            columns = FaultBatch(*np.array([0, *fault.element, *fault[-3:]])).columns()
            site = {
                "phase": "decode" if fault.pass_index else "prompt",
                "token": fault.pass_index,
                "block": block,
                "layer": fault.layer.role,
                **{name: each.item() for name, each in columns.items()},
                **dict(zip(("clean_value", "faulty_value"), values, strict=True)),
            }
            for name, run in runs.items():
                row = self._row(trial.prompt, name, clean, trial.healthy[name], run, is_trial=True)
                if (trial.prompt, name) not in healthy:
                    sound = trial.healthy[name]
                    own = self._row(trial.prompt, name, clean, clean, sound)
                    own |= {"prompt_tokens": len(sound.prompt), "answer_tokens": len(sound.answer)}
                    healthy[trial.prompt, name] = {_HEALTHY + key: x for key, x in own.items()}
                rows.append({"trial": trial.number, **row, **site, **healthy[trial.prompt, name]})
        return rows

    def _row(
        self, number: int, name: str, *runs: Generation, is_trial: bool = False
    ) -> dict[str, Any]:
        """From a prompt's clean run, the one that is expected, and the one that was had."""
        prompt, texts = self._prompts[number], [self.generator.text(x.answer) for x in runs]
        answers = []
        for run, text in zip(runs, texts, strict=True):
            failed = run.count("failed") > 0
            is_right = prompt.is_answered_by(text) if prompt.references else text == texts[0]
            value = prompt.answer_in(text)
            answers.append(Answers(value, is_right and not failed, failed, run.count("retries")))
        clean, expected, had = answers
        false_alarms = runs[1].alarms
        detected, harmful = bool(runs[2].alarms - false_alarms), self._settings.harmful
        is_harmed = harmful and bool(harmful(texts[2], texts[1], prompt.references))
        found = outcome_columns(clean, expected, had, detected, bool(false_alarms), is_harmed)
        found["clean_answer_changed"] = texts[1] != texts[0]
        outcome = "sdc" if found["wrong"] else "unchanged" if texts[2] == texts[1] else "masked"
        return {
            "protection": name,
            "prompt": number,
            "outcome": "failed" if had.failed else outcome,
            "correct": had.is_right,
            "text": texts[2],
            **(found if is_trial else {"retries": had.retries, "failed": had.failed}),
        }

    def conclude(self, trials: DataFrame) -> Assessment:
        def phases(some: DataFrame) -> dict[str, Any]:
            return {each: sdc_rates(some[some["phase"] == each]) for each in ("prompt", "decode")}

        columns = [name for name in trials if name.startswith(_HEALTHY)]
        answers = trials.drop_duplicates(["prompt", "protection"], ignore_index=True)[columns]
        answers = answers.rename(columns=lambda name: name.removeprefix(_HEALTHY))
        trials = trials.drop(columns=columns)
        linear = trials[~trials["layer"].isin(NOT_BLOCK_LINEAR)]
        summary = phases(trials) | {"block_linear": sdc_rates(linear) | phases(linear)}
        tables: dict[str, Any] = {
            "language_trials": trials,
            "answers": self._with_questions(answers),
        }
        return Assessment(summary | {"prompts": trials["prompt"].nunique()}, tables)

    def _with_questions(self, rows: DataFrame) -> DataFrame:
        prompts = [self._prompts[number] for number in rows["prompt"]]
        return rows.assign(
            question=[prompt.question for prompt in prompts],
            reference=[" | ".join(dict.fromkeys(prompt.references)) for prompt in prompts],
        )


def _checked_prompts(settings: Accuracy) -> list[Prompt]:
    if settings.pixels:
        raise InputError("this is for a model that takes pictures", key=("pixels",))
    if settings.template is not None and "{question}" not in settings.template:
        raise InputError("it needs {question} somewhere in it", key=("template",))
    if not isinstance(settings.data, str) or not Path(settings.data).is_file():
        cause = "name a file of prompts: SQuAD's JSON, GSM8K's JSON lines, a CSV or plain lines"
        missing = f"no such file: {settings.data}; " if isinstance(settings.data, str) else ""
        raise InputError(missing + cause, key=("data",))
    return read_prompts(Path(settings.data))
