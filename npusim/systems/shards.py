"""A model under a layout: what one chip of each stage runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeVar

from npusim.compiler.plan import Target
from npusim.errors import InputError
from npusim.hardware.links import Collective, Dimension
from npusim.networks.layer import Network
from npusim.networks.model import Group, Lengths, Model, OnePassModel
from npusim.networks.readers.hub.decoder import Decoder
from npusim.networks.readers.hub.speculation import Speculating
from npusim.networks.readers.hub.template import Core, Stage, Template
from npusim.systems.experts import ExpertShard, check_experts, first_hand
from npusim.systems.layout import Layout
from npusim.systems.rewriting import exchange, network_of, template_of, with_template
from npusim.systems.service import ParallelService
from npusim.systems.stages import block_stages, check_blocks, layer_cuts, layer_stage
from npusim.systems.tensor import check_tensor, tensor_shard

StreamT = TypeVar("StreamT", bound=ParallelService)


def check_layout(model: Model, layout: Layout) -> None:
    """Refuses one that doesn't divide the model."""
    if isinstance(model, Speculating):
        if layout.pipeline > 1:
            raise InputError("`speculation` can't run in a pipeline")
        check_layout(model.main, layout)
        has_experts = model.draft.active_parameters < model.draft.parameters
        try:
            check_layout(model.draft, layout if has_experts else layout.changed(expert=1))
        except InputError as error:
            raise InputError(f"{error.cause} of the draft") from None
    elif isinstance(model, Decoder):
        check_tensor(model.template, layout.tensor)
        check_experts(model.template, layout.expert)
        check_blocks(model, layout.pipeline)
    elif layout.replica_npus > 1:
        if model.generates:
            raise InputError(f"{model.name} isn't described by its blocks, so it can't be split")
        if layout.expert > 1:
            raise InputError(f"only a language model's experts can be divided, not {model.name}")
        network = model.network(Group(1))
        check_tensor(template_of(network), layout.tensor)
        if layout.pipeline > 1:
            layer_cuts(network, [1] * len(network.layers), layout.pipeline)


@dataclass
class Shards:
    model: Model
    """With its draft, if it has one."""
    stream: ParallelService
    """With its layout."""
    target: Target
    sends_cache: bool = False
    """Its chips only read prompts."""

    def __post_init__(self) -> None:
        layout = self.layout = self.stream.layout
        self.in_step = layout.data if self.stream.splits_batch else 1
        """Replicas that divide each batch."""
        self.link, sizes = self.target.npu.link, (layout.tensor, layout.expert, layout.pipeline)
        groups: list[tuple[Dimension, ...]] = [()] * 4
        if self.link:
            joined = self.link.slice_npus(layout.replica_npus, layout.npus)
            groups = self.link.groups([*sizes, joined // layout.replica_npus])
        self._tensor_axes, self._expert_axes, along, _ = groups
        self._send = Collective("send", (Dimension(2, max((x.hops for x in along), default=1)),))

    @property
    def replicas(self) -> int:
        """That have requests of their own."""
        return self.layout.data // self.in_step

    def first_stream(self, stream: StreamT) -> StreamT:
        """What the first replica, which has the most to do, sees of it."""
        is_dealt = self.replicas > 1 and stream.layout.data > 1
        return stream.dealt(self.model, 0) if is_dealt else stream

    @cached_property
    def across(self) -> Model:
        """Every layer, as wide as on one chip, and without a draft."""
        return self._narrowed(
            self.model.main if isinstance(self.model, Speculating) else self.model
        )

    @cached_property
    def plain(self) -> list[Model]:
        """For each stage, without a draft. Stages that are alike are one object."""
        stages = self._stages(self.across)
        own = {each: self._dealt(each) for each in stages}
        return [own[each] for each in stages]

    @cached_property
    def running(self) -> list[Model]:
        if not isinstance(self.model, Speculating) or not (rounds := self.stream.speculation):
            return self.plain
        draft = self._dealt(self._narrowed(self.model.draft))
        return [Speculating(self.plain[0], draft, rounds.tokens, rounds.mean_gain)]

    def _narrowed(self, whole: Model) -> Model:
        chips, axes = self.layout.tensor, self._tensor_axes
        if chips == 1:
            return whole
        if isinstance(whole, Decoder):
            return with_template(whole, tensor_shard(whole.template, chips, axes))

        def build(batch: int) -> Network:
            return network_of(tensor_shard(template_of(whole.network(Group(batch))), chips, axes))

        return OnePassModel(whole.name, build, whole.formats)

    def _stages(self, model: Model) -> list[Model]:
        count = self.layout.pipeline
        if count == 1:
            return [model]
        if isinstance(model, Decoder):
            return list(block_stages(model, count, self._send))
        usual = model.network(Group(-(-self.stream.batch // self.in_step)))
        firsts = layer_cuts(usual, self._costs_ps(usual), count)

        @cache
        def cuts(network: Network) -> list[int]:
            """At another batch a mixture's experts may come to more layers, or fewer."""
            if len(network.layers) == len(usual.layers):
                return [*firsts, len(usual.layers)]
            names = [layer.name for layer in network.layers]
            found = [names.index(usual.layers[at].name.partition("#")[0]) for at in firsts]
            return [*found, len(names)]

        def stage(at: int) -> Model:
            def build(batch: int) -> Network:
                network = model.network(Group(batch))
                return layer_stage(network, cuts(network)[at], cuts(network)[at + 1], self._send)

            return OnePassModel(model.name, build, model.formats)

        return [stage(at) for at in range(count)]

    def _costs_ps(self, network: Network) -> list[float]:
        """Each layer's compute, or the fetch of its weights if a stage can't keep them."""
        target, npu, layers = self.target, self.target.npu, network.layers
        sizes = [x.given_bytes + target.weight_bytes(x, x.weight_elements) for x in layers]
        room_bytes = (npu.buffer.shared or npu.buffer.weights or 0) * self.layout.pipeline
        is_kept = npu.buffer.keep_weights and sum(sizes) <= room_bytes
        ps_per_byte = 0 if is_kept else npu.weights_memory.ps_per_byte
        return [
            max(target.plan(layer).steps[0].duration_ps, size * ps_per_byte)
            for layer, size in zip(layers, sizes, strict=True)
        ]

    def _dealt(self, stage: Model) -> Model:
        if isinstance(stage, Decoder) and self.sends_cache:
            stage = with_template(stage, self._sending_cache(stage))
        if isinstance(stage, Decoder) and self.layout.expert > 1:
            stage = ExpertShard(stage, self.layout.expert, self._expert_axes)
        return _BatchShard(stage, self.in_step) if self.in_step > 1 else stage

    def _sending_cache(self, stage: Decoder) -> Template:
        """The chips behind one another share the links that lead to the decoding chips."""
        assert self.link
        joined = self.link.slice_npus(self.layout.replica_npus, self.layout.npus)
        hops = 1 if self.link.topology == "switch" else self.link.sides(joined)[-1]
        net, send = stage.shape.template(), Collective("send", (Dimension(2, hops),))
        state = sum(count * core.state_kv_elements for core, count in net.counted(Core))
        if stage.kv_elements_per_token:
            layer = exchange("send_cache", send, 0, kv_write_elements=stage.kv_elements_per_token)
            net.stages.append(Stage(layer, (), "token", ""))
        if state:
            layer = exchange("send_state", send, 0, kv_write_elements=state)
            net.stages.append(Stage(layer, (), "sequence", ""))
        return net


class _BatchShard(Model):
    """The fullest of the replicas that divide each batch. See `ExpertShard` for its KV cache."""

    def __init__(self, whole: Model, replicas: int) -> None:
        self._whole, self._replicas = whole, replicas
        self.name, self.formats, self.generates = whole.name, whole.formats, whole.generates
        self.has_encoder, self.windows, self.reach = whole.has_encoder, whole.windows, whole.reach
        self.kv_elements_per_token = -(-whole.kv_elements_per_token // replicas)

    def network(self, *groups: Group) -> Network:
        own = (first_hand([group], self._replicas)[0] for group in groups)
        return self._whole.network(*own)

    def kv_elements(self, tokens: int) -> int:
        return -(-self._whole.kv_elements(tokens) // self._replicas)

    def passes(self, batch: int, lengths: Lengths | None = None) -> Sequence[Group]:
        return self._whole.passes(batch, lengths)
