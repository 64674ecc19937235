"""Runs prepared tenants together, in time and in values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from npusim.accuracy.campaign import Assessment
from npusim.compiler.buffers import Budget, Need, divide
from npusim.compiler.workload import Workload
from npusim.engine.host import History, Host, run_together
from npusim.engine.standalone import exposure
from npusim.errors import InputError, check_limit, under_key
from npusim.networks.model import Group
from npusim.results.run import Run, StreamRun
from npusim.serving.ending import ending
from npusim.serving.service import Supply
from npusim.serving.source import Source
from npusim.study.schema import Study
from npusim.study.system_runs import simulate_system
from npusim.study.tenants import Tenant, spare_dram_bytes
from npusim.study.watching import Watch, watch_for, watches_memories
from npusim.systems.pipeline import PipelinedSource
from npusim.units import at_least, pretty

MAX_AT_ONCE = 1024
"""Over all streams. A scheduler looks at each of them for every task."""
_ARRIVALS, _ALARMS, _OUTCOMES = range(3)


def simulate(study: Study, tenants: Sequence[Tenant]) -> Run:
    """The timing run. It reads the study's NPU, scheduler and length, but not its streams."""
    if tenants[0].shards:
        return simulate_system(study, tenants, _simulate_chip)
    return _simulate_chip(study, tenants)


def _simulate_chip(study: Study, tenants: Sequence[Tenant]) -> Run:
    chip = tenants[0].target.chip
    seeds = [
        int(_seed(study, tenant, _ALARMS, chip).generate_state(1, np.uint64)[0]) >> 1
        for tenant in tenants
    ]

    def run(is_replay: bool = False) -> tuple[list[Source | PipelinedSource], Watch, History]:
        sources = _sources(study, tenants)
        end_ps, until = ending(sources, study.duration, study.requests)
        feeders = list(map(_feeder, tenants, sources, seeds))
        watch = watch_for(study, tenants, [each.workload for each in sources])
        replay = None if is_replay else lambda: run(True)[2].ledger
        host = Host(feeders, study.scheduler.for_one_run(), seeds, *watch, study.stepping, replay)

        def is_recorded() -> bool:
            return host.has_filled_records or bool(until and until())

        def share_done() -> float:
            return min(each.share_done() for each in feeders)

        with under_key("duration" if study.duration else "requests"):
            (history,) = run_together(
                [host], share_done, end_ps, is_recorded if is_replay else until
            )
        return feeders, watch, history

    sources, (_, upkeep, meter), history = run()
    if meter:
        passes = [each.lowering.model.passes(each.stream.batch)[:1] for each in tenants]
        meter.finish(history.ledger, history.makespan_ps, passes)
    streams = [
        StreamRun(
            tenant.name,
            tenant.stream.batch,
            source.workload,
            source.finish(history.makespan_ps),
            _seed(study, tenant, _OUTCOMES, chip),
        )
        for tenant, source in zip(tenants, sources, strict=True)
    ]
    for source, totals in zip(sources, history.ledger.totals, strict=False):
        if isinstance(source, PipelinedSource):
            source.average_stages(totals)
    return Run(study.npu, study.scheduler, streams, history, upkeep=upkeep, meter=meter)


def _feeder(tenant: Tenant, source: Source, seed: int) -> Source | PipelinedSource:
    if not tenant.shards:
        return source
    tenant.stream.take_turns(source)
    pipeline = tenant.replica.pipeline
    return PipelinedSource(source, pipeline, seed) if pipeline else source


def assess(tenants: Sequence[Tenant]) -> list[Assessment | None]:
    """Real inference, for the streams that ask for it."""
    assessments: list[Assessment | None] = []
    for tenant in tenants:
        if tenant.campaign is None or tenant.stream.accuracy is None:
            assessments.append(None)
            continue
        with under_key("streams", tenant.index):
            exposed = partial(exposure, tenant.on_one_chip)
            assessments.append(tenant.campaign.assess(tenant.protections, exposed))
    return assessments


def _sources(study: Study, tenants: Sequence[Tenant]) -> list[Source]:
    needs = []
    for tenant in tenants:
        with under_key("streams", tenant.index):
            needs.append(tenant.stream.need(tenant.lowering))
    with under_key("streams"):
        at_once = sum(need.concurrency for need in needs)
        check_limit("requests or batches on the NPU at once", at_once, MAX_AT_ONCE)
    budgets = _budgets(tenants, needs, study.scheduler.interleaves)
    all_spare_bytes = spare_dram_bytes(tenants)
    spare_bytes = all_spare_bytes / max(1, sum(each.model.generates for each in tenants))
    sources = []
    for tenant, budget in zip(tenants, budgets, strict=True):
        with under_key("streams", tenant.index):
            workload = tenant.workload(budget)
            if watches_memories(tenant):
                workload = replace(workload, watches_memories=True)
            if not study.npu.has_dram:
                _check_fits_on_chip(workload, tenant.stream.largest_pass(tenant.model))
            elif not tenant.model.generates:  # a server would cut a prompt that didn't fit
                _check_spills_fit(workload, tenant.stream.batch, all_spare_bytes)
            seed = _seed(study, tenant, _ARRIVALS)
            own_bytes = spare_bytes * (tenant.replica.cache_share if tenant.shards else 1)
            supply = Supply(
                workload, tenant.baseline, study.requests, seed, own_bytes, bool(study.duration)
            )
            sources.append(tenant.stream.source(supply))
    return sources


def _check_fits_on_chip(workload: Workload, largest_pass: Sequence[Group]) -> None:
    lowered = workload.lowering.lower(tuple(largest_pass))
    spills = np.flatnonzero(lowered.activations.moves(workload.budget)["spill_bytes"])
    if any(layer.kv_read_elements or layer.kv_write_elements for layer in lowered.network.layers):
        raise InputError("its KV cache needs DRAM, and this chip has none", key=("model",))
    if len(spills):
        raise InputError(
            f"the activations of layer {lowered.network.layers[spills[0]].name!r} would spill, and "
            f"this chip has no DRAM: a request has {pretty(workload.budget.activation_bytes, 'B')} "
            f"of the buffer, and {at_least(lowered.activations.peak_bytes, 'B')} holds them all "
            "if npu.buffer.keep_activations is on",
            key=("model",),
        )


def _check_spills_fit(workload: Workload, batch: int, spare_bytes: float) -> None:
    lowered = workload.lowering.lower((Group(batch),))
    if lowered.activations.peak_bytes <= spare_bytes:
        return
    sizes = lowered.activations.in_dram_bytes(workload.budget)
    if sizes.max() > spare_bytes:
        raise InputError(
            f"at layer {lowered.network.layers[sizes.argmax()].name!r}, its activations take "
            f"{at_least(sizes.max(), 'B')} of DRAM, which has {pretty(spare_bytes, 'B')} to spare; "
            f"{'lower `batch`, or ' * (batch > 1)}raise npu.dram.capacity"
        )


def _budgets(tenants: Sequence[Tenant], needs: Sequence[Need], interleaved: bool) -> list[Budget]:
    """Each partition divides its own buffers."""
    budgets: dict[int, Budget] = {}
    for npu in {each.target.npu.own_units: each.target.npu for each in tenants}.values():
        own = [at for at, each in enumerate(tenants) if each.target.npu.own_units == npu.own_units]
        budgets |= zip(own, divide(npu.buffer, [needs[at] for at in own], interleaved), strict=True)
    return [budgets[at] for at in range(len(tenants))]


def _seed(study: Study, tenant: Tenant, use: int, chip: int = 0) -> np.random.SeedSequence:
    return np.random.SeedSequence(study.seed, spawn_key=(tenant.index, use, chip))
