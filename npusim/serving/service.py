"""How a stream's requests arrive, what they are promised, and the source that follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from npusim.compiler.buffers import Need
from npusim.compiler.lowering import Lowering
from npusim.compiler.workload import Workload
from npusim.engine.state import NEVER
from npusim.errors import InputError, check_limit
from npusim.hardware.formats import element_bytes
from npusim.networks.model import Group, Model
from npusim.serving.arrivals import AnyArrivals, Offline, Trace
from npusim.serving.batching import MAX_BATCH, AlikeComposer, Batching, Composer
from npusim.serving.kv_cache import KvCache, Pages
from npusim.serving.lengths import LengthsFile, request_lengths
from npusim.serving.served import Terms
from npusim.serving.source import MAX_TASKS, Source
from npusim.serving.speculation import Speculation
from npusim.serving.tokens import TokenComposer
from npusim.spec import Count, Positive, Spec, Whole
from npusim.units import MAX_TIME_S, PS_PER_S, Bytes, Seconds, at_least, at_most, to_ps

MAX_CONCURRENCY = 1_000_000
MAX_SLOTS = 64
"""One stream's requests or batches that are on the NPU at once."""

Span = Annotated[Seconds, Field(ge=1e-9)]


@dataclass
class Supply:
    """What a stream's source is made from."""

    workload: Workload
    """As it runs: protected, and with its share of the buffers."""
    baseline: Workload
    """Alone, unprotected and fault-free, for `standalone_s`."""
    requests: int | None
    seed: np.random.SeedSequence
    spare_dram_bytes: float
    """This stream's share of the DRAM that no stream's weights or `kv_elements` claim."""
    is_cut_short: bool = False
    """A duration may end the run before its `requests` do."""


class Service(Spec):
    """The keys of a stream that concern its requests."""

    batch: Annotated[Count, Field(le=MAX_BATCH)] = 1
    """Samples or sequences in one request."""
    arrivals: AnyArrivals | None = None
    """Of the `kind` constant, poisson, bursty, offline or trace. Without it, a closed loop."""
    lengths: LengthsFile | None = None
    """A file of language requests' token counts, for any `arrivals` or a closed loop."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 1
    """In a closed loop, the clients. With `arrivals`, the requests or batches that may be on the
    NPU at once."""
    early_fetch: bool = True
    """In a closed loop the next request is known, so its weights may be fetched early."""
    batching: Batching | None = None
    """`{size: N, wait: TIME}`, or just the size."""
    kv_cache: KvCache | None = None
    """`paged`, or its keys. Without it, a request joins only when its whole cache fits."""
    speculation: Speculation | None = None
    """Decodes with the help of a draft model."""
    queue_limit: Whole | None = None
    """The most requests that may wait, apart from those being served. Others are dropped."""
    deadline: Span | None = None
    """From a request's arrival to its end."""
    first_token_deadline: Span | None = None
    """From a language request's arrival to its first token."""
    token_deadline: Span | None = None
    """For the mean time of a language request's later tokens."""
    priority: Annotated[Whole, Field(le=1_000_000)] = 0
    """Larger is more urgent."""
    weight: Annotated[Positive, Field(ge=1e-3, le=1e3)] = 1
    """Its share of the NPU's time, against the other streams', under schedulers that share."""
    warm_up: Seconds = 0
    """Requests that arrive earlier are left out of latencies, deadline misses and goodput."""
    longest_task: Span | None = None
    """Splits this stream's tasks, so that none keeps another stream off an engine for longer."""
    reserved_buffer: Bytes = 0
    """Weight buffer that the other streams' fetches must leave free for this one."""

    @model_validator(mode="after")
    def _fits_its_loop(self) -> Self:
        if self.queue_limit is not None and not self.arrivals:
            raise InputError("a closed loop drops nothing; give `arrivals`", key=("queue_limit",))
        if self.arrivals and self.concurrency > MAX_SLOTS:
            cause = f"{self.concurrency} at once on the NPU is past the limit of {MAX_SLOTS}"
            raise InputError(cause, key=("concurrency",))
        return self

    @model_validator(mode="after")
    def _one_sequence_each(self) -> Self:
        if self.batch > 1 and self.needs_one_sequence:
            cause = "`speculation` and a shared prefix need requests of one sequence"
            raise InputError(
                f"{cause}; join them with `concurrency` and `batching`", key=("batch",)
            )
        return self

    @property
    def needs_one_sequence(self) -> bool:
        return bool(self.speculation or (self.kv_cache and self.kv_cache.prefix))

    @property
    def lengths_source(self) -> LengthsFile | Trace | None:
        return self.lengths or (self.arrivals if isinstance(self.arrivals, Trace) else None)

    @property
    def longest_task_ps(self) -> int | None:
        return to_ps(self.longest_task) if self.longest_task else None

    @property
    def terms(self) -> Terms:
        deadlines = self.deadline, self.first_token_deadline, self.token_deadline
        end_ps, first_ps, token_ps = (to_ps(each) if each else NEVER for each in deadlines)
        return Terms(end_ps, first_ps, token_ps, self.priority, self.weight, to_ps(self.warm_up))

    @property
    def batches_in_vain(self) -> bool:
        wants_batches = self.batching and self.batching.size > 1 and not self.batching.tokens
        return bool(wants_batches and not self.arrivals and self.concurrency == 1)

    @property
    def most_batched(self) -> int:
        """Requests in one pass."""
        return self._batching.size

    @property
    def _slots(self) -> int:
        return 1 if self.batching and not self.arrivals else min(self.concurrency, MAX_SLOTS)

    @property
    def _batching(self) -> Batching:
        batching = self.batching or Batching(kind="dynamic", size=1)
        size = batching.size if self.arrivals else min(batching.size, self.concurrency)
        return batching.model_copy(update={"size": size})

    def largest_pass(self, model: Model) -> Sequence[Group]:
        """Of one request alone: the pass to size its activation space for."""
        if not model.generates:
            return model.passes(self.batch)
        return [Group(self.batch, int(request_lengths(model, self.lengths_source).seq.max()))]

    def need(self, lowering: Lowering) -> Need:
        self._check_against(lowering.model)
        batching, (largest,) = self._batching, self.largest_pass(lowering.model)
        size, seq = batching.size, largest.new_tokens
        if seq:  # as many prompts, or as much of one, as a pass may hold
            tokens = max(1, batching.most_tokens // self.batch)
            size, seq = min(size, -(-tokens // seq)), min(seq, tokens)
        need = lowering.need([Group(self.batch * size, seq)])
        return need._replace(concurrency=self._slots, reserved_bytes=self.reserved_buffer)

    def kv_elements(self, model: Model) -> int:
        """The KV cache that must fit in DRAM at once. Batches grow into what is left."""
        if not model.generates:
            return 0
        pages = Pages(model, self.kv_cache, self.speculation.tokens if self.speculation else 0)
        longest = request_lengths(model, self.lengths_source).most_kv_tokens
        return self._slots * self.batch * pages.least(longest)

    def source(self, supply: Supply) -> Source:
        arrivals, requests, model = self.arrivals, supply.requests, supply.workload.model
        if self.lengths and isinstance(arrivals, Offline) and not (arrivals.count or requests):
            arrivals = arrivals.changed(count=len(self.lengths.recorded.lines))
        is_foreseen, composer = self._is_foreseen(model), self._composer(supply)
        if is_foreseen and composer.passes > 1:  # refuses a long one before it is compiled
            demand = composer.rough_demand().times(1 if supply.is_cut_short else requests or 1)
            check_limit("simulated seconds", max(demand.busy_ps) / PS_PER_S, MAX_TIME_S)
            check_limit("tasks in one stream", demand.tasks, MAX_TASKS)
        loop = self._slots, self.concurrency, self.queue_limit, self.early_fetch, is_foreseen
        return Source(composer, self._batching, arrivals, supply.seed, requests, self.terms, *loop)

    def _is_foreseen(self, model: Model) -> bool:
        if self.batching or self.concurrency > MAX_SLOTS or self.queue_limit is not None:
            return False
        if self.lengths or self.kv_cache or self.speculation:
            return False
        return not (self.arrivals and (model.generates or self.concurrency > 1))

    def _composer(self, supply: Supply) -> Composer:
        workload, model = supply.workload, supply.workload.model
        if self._is_foreseen(model) or not model.generates:
            return AlikeComposer(workload, supply.baseline, self.batch, self._batching)
        lengths, room = request_lengths(model, self.lengths_source), self._kv_room(supply)
        own = lengths, room, self.kv_cache, self.speculation, supply.seed
        return TokenComposer(workload, supply.baseline, self.batch, self._batching, *own)

    def _kv_room(self, supply: Supply) -> float:
        """In elements, for each sequence of a slot's requests."""
        each_bytes = element_bytes(supply.workload.npu.formats.kv_or_default)
        least_bytes = self.kv_elements(supply.workload.model) * each_bytes
        room_bytes = least_bytes + supply.spare_dram_bytes
        if self.kv_cache and (size_bytes := self.kv_cache.size) is not None:
            if not least_bytes <= size_bytes <= room_bytes:
                cause = f"the longest request needs {at_least(least_bytes, 'B')}"
                cause += f", to be in all {self._slots} slots at once" * (self._slots > 1)
                if size_bytes > room_bytes:
                    cause = f"DRAM has only {at_most(room_bytes, 'B')} left for this stream's cache"
                raise InputError(cause, key=("kv_cache", "size"))
            room_bytes = size_bytes
        return room_bytes / each_bytes / (self._slots * self.batch)

    def _check_against(self, model: Model) -> None:
        if model.generates and (source := self.lengths_source):
            for count in ("seq", "new_tokens"):  # a misnamed column must not pass for an absent one
                if getattr(source.recorded, count) is None and not getattr(self, count):
                    cause = f"no column gives `{count}`; name one so, or set the stream's `{count}`"
                    raise InputError(cause, source.file)
        given = {
            ("lengths",): self.lengths,
            ("kv_cache",): self.kv_cache,
            ("first_token_deadline",): self.first_token_deadline,
            ("token_deadline",): self.token_deadline,
            ("batching", "tokens"): self._batching.tokens,
            ("batching", "kind"): self._batching.kind == "continuous",
        }
        for key, value in given.items():
            if value and not model.generates:
                cause = f"this is for language models, and {model.name} generates no tokens"
                raise InputError(cause, key=key)
        if self.kv_cache and model.has_encoder:
            cause = f"this is for causal language models, and {model.name} has an encoder"
            raise InputError(cause, key=("kv_cache",))
        if self.kv_cache and self.kv_cache.prefix >= self.largest_pass(model)[0].new_tokens:
            raise InputError("no prompt is longer than this prefix", key=("kv_cache", "prefix"))
