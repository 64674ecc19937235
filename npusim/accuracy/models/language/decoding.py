"""Greedy decoding of many requests at once, from the start or from the moment of a fault."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from npusim.accuracy.models.language.attention import KvTensors
from npusim.accuracy.models.language.limits import Limits, RangeRecorder, Ranges
from npusim.accuracy.models.language.transformer import (
    Gemm,
    Gemms,
    TokenRows,
    TokenSpan,
    Transformer,
)
from npusim.compiler.hooks import Requests

_BATCH_ROWS = 512


class Moment(NamedTuple):
    """One run of one layer."""

    pass_index: int
    block: int
    role: str


GemmHook = Callable[[Requests, Moment, list[Gemm]], Callable[[], None] | None]
"""May change the GEMMs' outputs in place, and count what it notices. What it returns is called
after the range checks."""


class Generation:
    """One inference. Its hook is called at `moment`, or at every layer if there is none.

    With a `clean` run of the same prompt to lean on, nothing before the moment is computed.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        hook: GemmHook | None = None,
        number: int = 0,
        moment: Moment | None = None,
        clean: "Generation | None" = None,
    ) -> None:
        self.prompt, self.hook, self.moment, self.clean = prompt, hook, moment, clean
        self.counted = Requests.new([number])
        """Its number fixes its hits."""
        self.answer: list[int] = []
        self.ranges = Ranges(0, 0)
        self.caches: dict[int, KvTensors] = {}
        self.hidden = torch.empty(0)
        """Of a run that others may lean on: each block's input, and the last one's output."""

    def count(self, event: str) -> int:
        return int(self.counted.tally[event][0])

    @property
    def alarms(self) -> Counter[tuple]:
        """The range checks' and the hooks', by where they were raised: see `Tally.alarms`."""
        hooks = self.counted.tally.alarms
        return self.ranges.alarms + Counter({site: int(each[0]) for site, each in hooks.items()})

    @property
    def has_fault_next(self) -> bool:
        return self.moment is not None and self.moment.pass_index == len(self.answer)

    @property
    def size_bytes(self) -> int:
        cached = sum(each.keys.nbytes + each.values.nbytes for each in self.caches.values())
        return cached + self.hidden.nbytes


class Decoding:
    """Decodes under one set of range checks. `watches` keeps every layer's range as well."""

    def __init__(
        self,
        transformer: Transformer,
        most_tokens: Callable[[Sequence[int]], int],
        stops: Collection[int],
        limits: Limits,
        watches: bool = False,
    ) -> None:
        self._transformer, self._shape = transformer, transformer.shape
        self._most_tokens, self._stops = most_tokens, stops
        self._limits, self._watches = limits, watches

    @torch.inference_mode()
    def generate(self, requests: Sequence[Generation], keep: bool = False) -> None:
        """Answers each from the start. With `keep`, faulty runs can then lean on them."""
        for request in requests:
            request.ranges = Ranges(len(self._limits.sites.names), len(request.prompt))
            size = self._shape.blocks + 1, self._length(request), self._shape.hidden
            request.hidden = torch.empty(size if keep else (0,), dtype=self._transformer.dtype)
        for some in _batches(requests, lambda request: len(request.prompt)):
            spans = [self._span(request, 0, len(request.prompt)) for request in some]
            for request, tokens in zip(some, self._forward(some, spans, -1), strict=True):
                request.answer = tokens
        self._finish(requests)

    @torch.inference_mode()
    def resume(self, requests: Sequence[Generation]) -> None:
        """Answers each from its moment on, given its clean run.

        While a run's tokens are the clean ones, so is everything in the blocks before the faulty
        one, and the rest of the answer can be checked in one parallel pass. Only a run that
        then picks another token has to generate.
        """
        by_block = defaultdict(list)
        diverged: list[Generation] = []
        for request in requests:
            assert request.clean and request.moment
            request.answer = request.clean.answer[: request.moment.pass_index]
            request.ranges = request.clean.ranges.for_a_fork()
            by_block[self._limits.sites.depth(*request.moment[1:])].append(request)
        for block, alike in by_block.items():
            self._check_prompts(alike, block)
            diverged += self._check_answers(alike, block)
        self._finish(diverged)

    def _check_prompts(self, requests: list[Generation], block: int) -> None:
        """Redoes the prompt passes that have the fault."""
        faulty = [request for request in requests if not request.answer]
        for some in _batches(faulty, lambda request: len(request.prompt)):
            spans = [self._span(request, 0, len(request.prompt)) for request in some]
            for request, tokens in zip(some, self._forward(some, spans, block), strict=True):
                request.answer = tokens or list(_clean(request).answer)

    def _check_answers(self, requests: list[Generation], block: int) -> Iterator[Generation]:
        """Feeds each the rest of its clean answer, and yields those that leave it."""

        def remaining(request: Generation) -> int:
            return len(_clean(request).answer) - len(request.answer)

        following = [r for r in requests if remaining(r) and not _has_diverged(r)]
        for some in _batches(following, remaining):
            spans = [self._span(r, _fed(r), remaining(r)) for r in some]
            for request, tokens in zip(some, self._forward(some, spans, block), strict=True):
                expected = _clean(request).answer[len(request.answer) :]
                for token, clean_token in zip(tokens or expected, expected, strict=True):
                    request.answer.append(token)
                    if token != clean_token:
                        break
        for request in requests:
            if _has_diverged(request):
                request.ranges.forget_alarms_from(_fed(request))
                yield request
            else:
                request.caches.clear()

    def _finish(self, requests: Sequence[Generation]) -> None:
        """Generates token by token, until each has stopped."""
        while requests := [request for request in requests if not self._is_done(request)]:
            for some in _batches(requests, lambda request: 1):
                spans = [self._span(request, _fed(request), 1) for request in some]
                for request, tokens in zip(some, self._forward(some, spans, -1), strict=True):
                    request.answer += tokens

    def _is_done(self, request: Generation) -> bool:
        is_full = len(request.answer) >= self._most_tokens(request.prompt)
        is_done = is_full or request.answer[-1] in self._stops
        if is_done and not len(request.hidden):
            request.caches.clear()
        return is_done

    def _length(self, request: Generation) -> int:
        return len(request.prompt) + self._most_tokens(request.prompt) - 1

    def _span(self, request: Generation, start: int, count: int) -> TokenSpan:
        def open_cache(block: int, split: int) -> KvTensors:
            if block not in request.caches:
                shared = _clean(request).caches[block] if split else None
                sizes = self._shape.kv_heads, self._shape.head_size, self._length(request)
                request.caches[block] = KvTensors(*sizes, split, shared)
            return request.caches[block]

        return TokenSpan(start, count, len(request.prompt), open_cache)

    def _forward(
        self, requests: list[Generation], spans: list[TokenSpan], first: int
    ) -> list[list[int]]:
        """Each span's next tokens, from block `first` on; -1 starts from the embedding.

        A span gets none if its fault has left no trace by the end of that block.
        """
        transformer = self._transformer
        answers: dict[int, list[int]] = {id(request): [] for request in requests}
        step = _Pass(requests, spans, self._limits, self._watches)
        if first < 0:
            hidden = transformer.embed(step.tokens(), step.batch)
        else:
            hidden = torch.cat([_clean(r).hidden[first, at] for r, at, _ in step.each()])
        for block in range(max(first, 0), self._shape.blocks):
            step.keep(block, hidden)
            hidden = transformer.block(block, hidden, step.batch)
            if block == first:
                hidden = step.drop_clean(block, hidden)
                if not len(hidden):
                    return list(answers.values())
        step.keep(self._shape.blocks, hidden)
        hidden = step.narrow_to_outputs(hidden)
        tokens = transformer.logits(hidden, step.batch).float().numpy().argmax(-1).tolist()
        step.close()
        for request, _, rows in step.each():
            answers[id(request)] = tokens[rows]
        return list(answers.values())


class _Pass:
    """One batch on its way through the layers: calls hooks, checks ranges and notes them."""

    def __init__(
        self, requests: list[Generation], spans: list[TokenSpan], limits: Limits, watches: bool
    ) -> None:
        self._limits, self._sites = limits, limits.sites
        self._decoding = spans[0].start > 0
        self._notes = watches or (limits.needs_first and not self._decoding)
        self._open(requests, spans)

    def _open(self, requests: list[Generation], spans: list[TokenSpan]) -> None:
        self._requests, self.batch = requests, TokenRows(spans, self._tap)
        self._hooked: dict[tuple[int, str] | None, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            if request.hook and request.moment is None:
                self._hooked[None].append(index)
            elif request.moment and request.has_fault_next:
                self._hooked[request.moment[1:]].append(index)
        self._ranges = [request.ranges for request in requests]
        self._check = self._limits.checker(self._ranges, self.batch, self._decoding)
        self._seen = RangeRecorder(self._decoding) if self._notes else None

    def close(self) -> None:
        if self._seen is not None:
            self._seen.hand_over(self._ranges, self.batch)

    def _tap(self, block: int, role: str, output: Tensor, gemms: Gemms) -> None:
        later = []
        for index in (*self._hooked[None], *self._hooked.get((block, role), ())):
            request = self._requests[index]
            assert request.hook
            moment = Moment(len(request.answer), block, role)
            later.append(request.hook(request.counted, moment, gemms(index)))
        site = self._sites.index[block, role]
        self._check(site, output)
        for each in filter(None, later):
            each()
        if self._seen is not None:
            self._seen.note(site, output)

    def each(self) -> Iterator[tuple[Generation, slice, slice]]:
        """Each request, its positions, and its rows of the batch."""
        places = (slice(span.start, span.start + span.count) for span in self.batch.spans)
        return zip(self._requests, places, self.batch.rows, strict=True)

    def tokens(self) -> Tensor:
        def known(request: Generation) -> list[int]:
            ahead = request.clean.answer[len(request.answer) :] if request.clean else []
            return [*request.prompt, *request.answer, *ahead]

        return torch.tensor([token for r, at, _ in self.each() for token in known(r)[at]])

    def keep(self, block: int, hidden: Tensor) -> None:
        if len(self._requests[0].hidden):
            for request, at, rows in self.each():
                request.hidden[block, at] = hidden[rows]

    def drop_clean(self, block: int, hidden: Tensor) -> Tensor:
        """After the fault's block, leaves out the runs whose whole state is the clean one again,
        and the tokens of a prompt that come before the first wrong one."""
        self.close()
        requests, spans, kept = [], [], []
        for span, (request, at, rows) in zip(self.batch.spans, self.each(), strict=True):
            clean = _clean(request)
            wrong = (hidden[rows] != clean.hidden[block + 1, at]).any(1).nonzero()
            if (
                not len(wrong)
                and request.has_fault_next
                and request.caches[block].agrees_with(clean.caches[block], at.stop)
                and request.ranges.starts_like(clean.ranges)
            ):
                continue
            sound = 0 if self._decoding else int(wrong[0]) if len(wrong) else span.count - 1
            requests.append(request)
            spans.append(replace(span, start=span.start + sound, count=span.count - sound))
            kept.append(hidden[rows][sound:])
        if not kept:
            return hidden[:0]
        self._open(requests, spans)
        return torch.cat(kept)

    def narrow_to_outputs(self, hidden: Tensor) -> Tensor:
        """Of a prompt, only the last token goes on to the head."""
        if self._decoding:
            return hidden
        self.close()
        last = [rows.stop - 1 for rows in self.batch.rows]
        self._open(
            self._requests, [replace(x, start=x.count - 1, count=1) for x in self.batch.spans]
        )
        return hidden[last]


def _clean(request: Generation) -> Generation:
    assert request.clean
    return request.clean


def _fed(request: Generation) -> int:
    """Tokens already in the KV cache."""
    return len(request.prompt) + len(request.answer) - 1


def _has_diverged(request: Generation) -> bool:
    return request.answer != _clean(request).answer[: len(request.answer)]


def _batches(
    requests: Sequence[Generation], rows: Callable[[Generation], int]
) -> Iterator[list[Generation]]:
    """Requests of like length go together, so that attention pads little."""
    batch: list[Generation] = []
    total = 0
    for request in sorted(requests, key=lambda request: len(request.prompt)):
        if batch and total + rows(request) > _BATCH_ROWS:
            yield batch
            batch, total = [], 0
        batch.append(request)
        total += rows(request)
    if batch:
        yield batch
