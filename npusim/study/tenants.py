"""Reads each stream's model, checks it against the chip, and prepares its protections."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from npusim.accuracy.campaign import Campaign, open_campaign, reader_from_data
from npusim.compiler.buffers import Budget
from npusim.compiler.lowering import Lowering
from npusim.compiler.odds import all_flaws_on, check_fault_layers, check_faults
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection, check_protections
from npusim.compiler.site_checks import check_sites
from npusim.compiler.stored import Storage
from npusim.compiler.workload import Workload
from npusim.engine.standalone import run_alone, workload_alone
from npusim.errors import InputError, under_key
from npusim.hardware.formats import Formats
from npusim.hardware.memories import OffChipMemory
from npusim.hardware.npu import Npu
from npusim.hardware.partitions import divide_units
from npusim.hardware.parts import has_components, parts_of
from npusim.networks.layer import Layer
from npusim.networks.model import Lengths, Model, reader_for
from npusim.networks.readers.hub.speculation import Speculating
from npusim.study.schema import Stream, Study
from npusim.systems.choice import LayoutChooser, held_bytes
from npusim.systems.dies import protections_on
from npusim.systems.placing import check_campaign, laid_out, npus_taken, place
from npusim.systems.replica import Replica
from npusim.systems.shards import Shards
from npusim.units import at_least, pretty


@dataclass
class Tenant:
    """One stream on one die, or on a system whose first die that is."""

    stream: Stream
    name: str
    model: Model
    target: Target
    campaign: Campaign | None = None
    protections: Sequence[Protection] = ()
    """Prepared, and in the order that they apply."""
    index: int = 0
    """Its place in the study, which seeds its draws even when it runs without the others."""
    whole_npu: Npu | None = None
    """If its target is a partition."""
    with_draft: Model | None = None
    """What runs in the model's place, under speculation."""
    shards: Shards | None = None
    """On several chips. With `prompt_shards`, these are the decoding chips'."""
    prompt_shards: Shards | None = None
    chooser: LayoutChooser | None = None
    """What gave it those."""
    _workloads: dict[tuple, Workload] = field(default_factory=dict)
    """Shared with its copies, so that further replicas and loads compile nothing."""

    @cached_property
    def lowering(self) -> Lowering:
        if self.shards:
            return self.replica.lowering
        return Lowering(self.with_draft or self.model, self.target, self.protections)

    @cached_property
    def replica(self) -> Replica:
        assert self.shards
        return Replica(self.shards, self.shards.running, self.target, self.protections, self.name)

    def moved(self, chips: int, **changes: Any) -> "Tenant":
        """On the dies that lie so much further on."""
        target = replace(self.target, chip=self.target.chip + chips)
        assert self.shards
        protections = protections_on(target, self.protections, self.shards.across)
        return replace(self, target=target, protections=protections, **changes)

    def share_compiled(self, other: "Tenant") -> None:
        """With one that differs only in its requests."""
        self.replica, self.baseline = other.replica, other.baseline

    def workload(self, budget: Budget) -> Workload:
        baseline, key = (
            self.baseline,
            (self.lowering, budget, self.name, self.stream.longest_task_ps),
        )
        if key not in self._workloads:
            is_baseline = key == (baseline.lowering, baseline.budget, self.name, None)
            self._workloads[key] = baseline if is_baseline else Workload(*key)
        return self._workloads[key]

    @cached_property
    def unprotected(self) -> Workload:
        """Alone on its own units, unprotected, fault-free and without a draft."""
        npu = self.target.npu
        is_plain = not (npu.faults or npu.has_ecc or self.protections or self.with_draft)
        if not is_plain:
            return self._alone_on(npu)
        return self.replica.alone if self.shards else self._alone(self.lowering)

    @property
    def on_one_chip(self) -> Workload:
        """The same, and whole, as real inference runs it."""
        return replace(self, shards=None).unprotected if self.shards else self.unprotected

    @cached_property
    def baseline(self) -> Workload:
        """The same, on the whole NPU."""
        return self._alone_on(self.whole_npu) if self.whole_npu else self.unprotected

    def _alone_on(self, npu: Npu) -> Workload:
        bare = npu.unprotected().model_copy(update={"faults": ()})
        target = Target(bare, attention=self.target.attention)
        if self.shards:
            return Replica(self.shards, self.shards.plain, target, (), self.name).alone
        return self._alone(Lowering(self.model, target))

    def _alone(self, lowering: Lowering) -> Workload:
        return workload_alone(lowering, self.stream.largest_pass(self.model), self.name)

    def held_bytes(self) -> tuple[int, int]:
        """The weights and the KV cache of its fullest chip."""
        if not self.shards:
            return held_bytes([self.lowering], self.stream)
        return held_bytes(self.replica.stages, self.shards.first_stream(self.stream))

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.model.network(self.model.passes(self.stream.batch)[0]).layers

    @property
    def is_profiled(self) -> bool:
        """Whether a fault profile names any of its layers, on whichever die."""
        return any(all_flaws_on(layer, self.target) for layer in self.layers)


def read_model(stream: Stream) -> Model:
    try:
        source = stream.model
        reader = stream.reader or reader_from_data(source, stream.accuracy) or reader_for(source)
        model = reader.read(source, Lengths(stream.seq, stream.new_tokens))
    except InputError as error:
        if error.file is None and not error.key:
            error.key = ("model",)
        raise
    model.source, model.reader = source, reader
    return model


def _with_draft(stream: Stream, model: Model, formats: Formats) -> Model | None:
    if not (speculation := stream.speculation):
        return None
    with under_key("speculation", "draft"):
        draft = reader_for(speculation.draft).read(speculation.draft, Lengths())
    draft = draft.in_stream(formats, stream.formats)
    with under_key("speculation"):
        both = Speculating(model, draft, speculation.tokens, speculation.mean_gain)
        both.passes(stream.batch)
    return both


def read_models(study: Study) -> list[Model]:
    models = []
    for index, stream in enumerate(study.streams):
        with under_key("streams", index):
            models.append(read_model(stream))
    return models


def check_tenants(
    study: Study, chip: int = 0, models: Sequence[Model] = (), runs_components: bool = True
) -> list[Tenant]:
    """Everything that can be refused before any long work. Protections aren't prepared yet."""
    tenants, models = [], models or read_models(study)
    shares = divide_units(study.npu, [each.units for each in study.streams], study.seed, chip)
    for index, (stream, model) in enumerate(zip(study.streams, models, strict=True)):
        npu = shares[index]
        if model.formats or stream.formats or stream.sparsity:
            formats = model.formats_on(npu.formats, stream.formats)
            formats = formats.changed(sparsity=stream.sparsity) if stream.sparsity else formats
            npu = npu.model_copy(update={"formats": formats})
        model = model.in_stream(npu.formats, stream.formats)
        with under_key("streams", index):
            target = Target(npu, chip, study.seed, stream.attention)
            tenant = Tenant(stream, stream.name or model.name, model, target)
            model.passes(stream.batch)  # refuses a context beyond the model's
            check_protections(stream.protections, model)
            tenant.with_draft = _with_draft(stream, model, npu.formats)
        tenant.index = index
        if npu.own_units:
            tenant.whole_npu = study.npu.model_copy(update={"formats": npu.formats})
        tenants.append(tenant)
    _spread_out(study, tenants)
    if study.npu.faults:
        with under_key("npu"):
            check_fault_layers(study.npu, [layer for each in tenants for layer in each.layers])
            for tenant in tenants:
                check_faults(tenant.target)
            check_sites(study.npu, [Storage(each.model, each.target) for each in tenants])
    for index, tenant in enumerate(tenants):
        with under_key("streams", index):
            asked = tenant.stream.accuracy, tenant.stream.protections
            if tenant.shards and tenant.stream.accuracy:
                check_campaign(tenant.shards, tenant.stream.protections)
            sizes = tenant.stream.batch, tenant.stream.most_batched
            tenant.campaign = open_campaign(tenant.model, *asked, tenant.target, *sizes)
    _check_room(study, tenants)
    _make_names_distinct(tenants)
    is_paced = has_components(parts_of(tenants[0].target.npu)) and runs_components
    return list(map(_paced, tenants)) if is_paced else tenants


def _paced(tenant: Tenant) -> Tenant:
    """To be compiled and planned by what the components did to one of its passes alone."""
    with under_key("streams", tenant.index):
        last_pass = tenant.model.passes(tenant.stream.batch)[-1]
        pace = run_alone(tenant.unprotected, [last_pass]).pace(0)
    target = replace(tenant.target, npu=tenant.target.npu.at_pace(pace))
    return replace(
        tenant, target=target, whole_npu=tenant.whole_npu and tenant.whole_npu.at_pace(pace)
    )


def _choosers(study: Study, tenants: Sequence[Tenant]) -> list[LayoutChooser]:
    link, choosers = study.system.link_over(study.npu.link), []
    for each in tenants:
        target = replace(each.target, npu=each.target.npu.linked(link))
        choosers.append(LayoutChooser(each.with_draft or each.model, each.stream, target))
    if len(choosers) > 1:  # each may have the memory in proportion to its size
        sizes = [sum(each.whole_bytes) or 1 for each in choosers]
        for chooser, size in zip(choosers, sizes, strict=True):
            chooser.share = size / sum(sizes)
    return choosers


def _spread_out(study: Study, tenants: Sequence[Tenant]) -> None:
    """Gives each its layout, if there are several chips."""
    system = study.system
    is_asked = any(each.stream.layout.npus > 1 or each.stream.prompt_chips for each in tenants)
    if system.npus == 1 and not (is_asked or system.link):
        return
    choosers = _choosers(study, tenants)
    npus = system.npus or max(map(npus_taken, choosers))
    if (link := choosers[0].target.npu.link) and npus > 1 and not tenants[0].stream.prompt_chips:
        link.sides(npus)  # refuses a `shape` of another size
    for tenant, chooser in zip(tenants, choosers if npus > 1 or is_asked else (), strict=False):
        with under_key("streams", tenant.index):
            if tenant.stream.prompt_chips and len(tenants) > 1:
                raise InputError("only a study's one stream can have them", key=("prompt_chips",))
            _lay_out(tenant, chooser, npus)
        tenant.target = replace(chooser.target, chip=tenant.target.chip * npus)
        tenant.whole_npu = tenant.whole_npu and tenant.whole_npu.linked(chooser.target.npu.link)


def _lay_out(tenant: Tenant, chooser: LayoutChooser, npus: int) -> None:
    tenant.chooser, (tenant.shards, tenant.prompt_shards) = chooser, place(chooser, npus)
    tenant.stream = laid_out(tenant.stream, tenant.shards, tenant.prompt_shards)


def with_service(tenant: Tenant, **keys: Any) -> Tenant:
    """With other keys of service, and the layout for them. What it has compiled carries over."""
    changed = replace(tenant, stream=tenant.stream.model_copy(update=keys))
    is_same_batch = changed.stream.batch == tenant.stream.batch
    if not (tenant.chooser and tenant.shards):
        changed.lowering = tenant.lowering
        if is_same_batch:
            changed.baseline = tenant.baseline
        return changed
    with under_key("streams", tenant.index):
        asked = tenant.chooser.stream.model_copy(update=keys)
        _lay_out(changed, replace(tenant.chooser, stream=asked), tenant.stream.npus)
        if _division(changed) != _division(tenant):
            return protect(changed, changed.stream.protections)
    if is_same_batch:
        changed.share_compiled(tenant)
    return changed


def _division(tenant: Tenant) -> list[tuple]:
    pools = filter(None, (tenant.shards, tenant.prompt_shards))
    return [(each.layout, each.in_step) for each in pools]


def _check_room(study: Study, tenants: Sequence[Tenant]) -> None:
    """What doesn't fit is told which layout would, or how many chips."""
    try:
        spare_dram_bytes(tenants)
    except InputError as error:
        if len(tenants) == 1:
            (tenant,), (chooser,) = tenants, _choosers(study, tenants)
            layout = tenant.stream.layout
            where = f"under {layout}, each chip's " * (layout.npus > 1)
            error.cause = where + error.cause + chooser.advice(layout, layout.npus)
        raise


def prepare_tenants(study: Study, chip: int = 0, models: Sequence[Model] = ()) -> list[Tenant]:
    tenants = check_tenants(study, chip, models)
    for index, tenant in enumerate(tenants):
        if tenant.stream.protections:
            with under_key("streams", index):
                tenants[index] = protect(tenant, tenant.stream.protections)
    return tenants


def protect(tenant: Tenant, protections: Sequence[Protection]) -> Tenant:
    """The tenant with these protections in place of its own."""
    evaluator, prepared = tenant.campaign.model if tenant.campaign else None, []
    model = tenant.shards.across if tenant.shards and not evaluator else tenant.model
    for at, protection in sorted(enumerate(protections), key=lambda pair: pair[1].stage):
        with under_key("protections", at):
            prepared.append(protection.prepare(model, tenant.target, evaluator))
    return replace(tenant, protections=prepared)


def spare_dram_bytes(tenants: Sequence[Tenant]) -> float:
    """What is left for KV caches to grow into. What doesn't fit its memory is refused."""
    npu = tenants[0].target.npu
    if not (npu.dram.capacity or npu.weights_memory.capacity):
        return float("inf")
    weight_bytes, kv_bytes = map(sum, zip(*(each.held_bytes() for each in tenants), strict=True))
    weights, cache = (
        f"{at_least(weight_bytes, 'B')} of weights",
        f"{at_least(kv_bytes, 'B')} of KV cache",
    )
    if not npu.flash:
        return _spare_bytes(npu.dram, "DRAM", weight_bytes + kv_bytes, f"{weights} and {cache}")
    _spare_bytes(npu.flash, "flash", weight_bytes, weights)
    return _spare_bytes(npu.dram, "DRAM", kv_bytes, cache)


def _spare_bytes(memory: OffChipMemory, name: str, held_bytes: int, held: str) -> float:
    room_bytes = (memory.capacity or float("inf")) * memory.data_share
    spare_bytes = room_bytes - held_bytes
    if spare_bytes < 0:
        raise InputError(
            f"{held} don't fit {name}, whose limit is {pretty(room_bytes, 'B')}; use "
            f"narrower `formats`, or raise npu.{name.lower()}.capacity",
            key=("npu", name.lower(), "capacity"),
        )
    return spare_bytes


def _make_names_distinct(tenants: Sequence[Tenant]) -> None:
    """Tables tell streams apart by name."""
    taken, seen = {tenant.name for tenant in tenants}, Counter[str]()
    for tenant in tenants:
        name = tenant.name
        seen[name] += 1
        while seen[name] > 1 and tenant.name in taken:
            tenant.name = f"{name} #{seen[name]}"
            seen[name] += tenant.name in taken
        taken.add(tenant.name)
