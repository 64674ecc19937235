"""A language model, described by the parts of its blocks."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from npusim.hardware.formats import FormatName, Formats, LayerFormats, element_bytes
from npusim.networks.language.attention import Attention, CrossHeads, EncoderHeads
from npusim.networks.language.latent import Latent
from npusim.networks.language.mlps import DenseMlp, Routed
from npusim.networks.language.quantization import WIDE, Quantization
from npusim.networks.language.recurrent import (
    GatedDelta,
    GatedFilter,
    Mamba,
    Mamba2,
    Recurrence,
    ShortFilter,
)
from npusim.networks.language.template import Core, Stored, Template
from npusim.networks.layer import Layer

Mixer = Attention | Latent | Mamba | Mamba2 | GatedDelta | GatedFilter


@dataclass(frozen=True)
class Block:
    mixer: Mixer
    mlp: DenseMlp | Routed


class Encoder(NamedTuple):
    """Runs once, in a request's first pass. Each block of the decoder then attends to it too."""

    block: Block
    blocks: int
    frames: int = 0
    """Of sound, where it reads that, always of one length. Otherwise it reads the prompt."""
    features: int = 0
    """Of each half of a frame."""
    parameters: int = 0
    """Of what it has besides its blocks and norms, such as a table of positions."""


@dataclass(frozen=True)
class Shape:
    family: str
    layout: tuple[Block, ...]
    """Every block, in order."""
    hidden: int
    vocabulary: int
    positions: int
    """The longest context."""
    embedding: int
    """Narrower than `hidden` where the model projects in and out."""
    tied: bool = False
    """The head shares the embedding's weights."""
    head_bias: bool = False
    position_rows: int = 0
    """Of a learned position table."""
    rms_norm: bool = True
    norm_parameters: int = 0
    first_norm: bool = False
    final_norm: bool = True
    norms_results: bool = False
    """The mixer and the MLP each have a norm after them too."""
    parallel: bool = False
    """The mixer and the MLP read one norm, side by side."""
    other_parameters: int = 0
    encoder: Encoder | None = None
    expert_skew: float = 0.0
    quantization: Quantization | None = None
    state_format: FormatName | None = None
    """Of a recurrent state, where the configuration gives one."""
    kv_format: FormatName = "bf16"
    """That its stream runs in."""
    stream_formats: Formats | None = None
    """Those that its stream gives."""
    traced: Template | None = None
    """In place of the `layout`: for a model that is known only from running it, or rewritten."""

    @property
    def blocks(self) -> int:
        return len(self.layout)

    @property
    def critical_roles(self) -> tuple[str, ...]:
        return tuple(self.template().critical_roles)

    def template(self) -> Template:
        net = copy(self.traced) if self.traced else self._from_parts()
        net.entries = [x._replace(work=self._adjusted(x.work)) for x in net.entries]
        if quantization := self.quantization:

            def formats_of(own: LayerFormats | None) -> Stored:
                linear, other = (
                    quantization.of(x, self.stream_formats) for x in (own or WIDE, WIDE)
                )
                return linear, other

            net.formats_of = cache(formats_of)
        return net

    def _adjusted(self, work: Layer | Core) -> Layer | Core:
        if isinstance(work, Recurrence):
            own = element_bytes(self._state_format(work))
            return replace(work, widening=own / element_bytes(self.kv_format))
        if isinstance(work, Layer) and work.routing:
            return work._replace(routing=work.routing._replace(skew=self.expert_skew))
        return work

    def _state_format(self, core: Recurrence) -> FormatName:
        """A checkpoint that quantizes its KV cache means only attention's."""
        if self.state_format and not isinstance(core, ShortFilter):
            return self.state_format
        is_given = self.stream_formats and self.stream_formats.kv
        is_checkpoints = self.quantization and self.quantization.kv and not is_given
        return "bf16" if is_checkpoints else self.kv_format

    def _from_parts(self) -> Template:
        """Blocks of one kind run one after another, so that each kind is compiled once."""
        net = Template()
        source = self._encoder(net, self.encoder) if self.encoder else None
        x = self._embedding(net)
        kinds: dict[Block, list[int]] = {}
        for number, block in enumerate(self.layout):
            kinds.setdefault(block, []).append(number)
        for (block, numbers), label in zip(kinds.items(), _labels(list(kinds)), strict=True):
            with net.repeated(f"block.{label}", numbers):
                x = self._block(net, block, x, source)
        self._head(net, x)
        return net

    def _norm(self, net: Template, role: str, *inputs: int) -> int:
        operator = "rms_norm" if self.rms_norm else "layer_norm"
        return net.vector(role, operator, self.hidden, *inputs, weights=self.norm_parameters)

    def _block(self, net: Template, block: Block, x: int, source: int | None = None) -> int:
        mixer, hidden, normed = block.mixer, self.hidden, self._norm(net, "attention_norm", x)
        if self.norms_results:
            x = self._norm(net, "attention_result_norm", mixer.add(net, hidden, normed), x)
            y = block.mlp.add(net, hidden, self._norm(net, "mlp_norm", x))
            return self._norm(net, "mlp_result_norm", y, x)
        if isinstance(mixer, Attention) and net.per == "source":
            x = mixer.add(net, hidden, normed, x, core=mixer.core(EncoderHeads))
        else:
            x = mixer.add(net, hidden, normed, x)
        if isinstance(mixer, Attention) and self.encoder and source is not None:
            prefix, net.prefix = net.prefix, net.prefix + "cross."
            core = mixer.core(CrossHeads, held_tokens=self.encoder.frames or 1)  # 1 starts the text
            x = mixer.add(
                net, hidden, self._norm(net, "attention_norm", x), x, core=core, source=source
            )
            net.prefix = prefix
        return block.mlp.add(
            net, hidden, normed if self.parallel else self._norm(net, "mlp_norm", x), x
        )

    def _encoder(self, net: Template, encoder: Encoder) -> int:
        net.per, net.prefix, hidden = "source", "encoder.", self.hidden
        if encoder.frames:  # two convolutions over three steps, of which the second strides
            fields: dict[str, Any] = {"kind": "conv", "taps": 3, "bias": True}
            sound: dict[str, Any] = {
                "m": 2,
                "external_elements": 2 * encoder.features,
                "output_elements": 2 * hidden,
            }
            x = net.linear("conv1", 3 * encoder.features, hidden, **fields, **sound)
            x = net.linear(
                "conv2", 3 * hidden, hidden, net.vector("gelu1", "gelu", 2 * hidden, x), **fields
            )
            x = net.vector(
                "positions",
                "gelu",
                hidden,
                x,
                parameters=encoder.parameters,
                gathered_elements=hidden,
            )
        else:
            x = self._lookup(net, encoder.parameters)
        with net.repeated("encoder.block.", range(encoder.blocks)):
            x = self._block(net, encoder.block, x)
        net.prefix = "encoder."
        x = self._norm(net, "final_norm", x) if self.final_norm else x
        net.per, net.prefix = "token", ""
        return x

    def _lookup(self, net: Template, parameters: int) -> int:
        looked_up = self.embedding + self.hidden * bool(self.position_rows)
        layer = Layer(
            *("embedding", "embedding"),
            vector_ops=looked_up,
            vector_kind="copy",
            parameters=parameters,
            gathered_elements=looked_up,
            external_elements=1,
            output_elements=self.embedding,
        )
        return (
            self._norm(net, "embedding_norm", net.add(layer)) if self.first_norm else net.add(layer)
        )

    def _embedding(self, net: Template) -> int:
        tables = self.vocabulary * self.embedding + self.position_rows * self.hidden
        x = self._lookup(net, tables + self.other_parameters)
        return (
            x
            if self.embedding == self.hidden
            else net.linear("project_in", self.embedding, self.hidden, x)
        )

    def _head(self, net: Template, x: int) -> None:
        """Only each sequence's last token needs logits."""
        net.per, words = "sequence", self.vocabulary
        if self.final_norm:
            x = self._norm(net, "final_norm", x)
        if self.embedding != self.hidden:
            x = net.linear("project_out", self.hidden, self.embedding, x)
        own = (self.embedding * (not self.tied) + self.head_bias) * words
        x = net.linear("head", self.embedding, words, x, bias=self.head_bias, parameters=own)
        net.vector("argmax", "reduce", words, x, output_elements=1)

    # The rest are for fault campaigns, which run models whose blocks are all alike.

    @property
    def _attention(self) -> Attention:
        assert isinstance(self.layout[0].mixer, Attention)
        return self.layout[0].mixer

    @property
    def kv_heads(self) -> int:
        return self._attention.kv_heads

    @property
    def head_size(self) -> int:
        return self._attention.head_size

    @property
    def rotary(self) -> int:
        return self._attention.rotary

    @property
    def window(self) -> int | None:
        return self._attention.window

    @property
    def gated(self) -> bool:
        mlp = self.layout[0].mlp
        return (mlp.expert if isinstance(mlp, Routed) else mlp).gated

    @property
    def experts(self) -> int:
        mlp = self.layout[0].mlp
        return mlp.routing.experts if isinstance(mlp, Routed) else 0

    @property
    def experts_per_token(self) -> int:
        mlp = self.layout[0].mlp
        return mlp.routing.chosen if isinstance(mlp, Routed) else 0


def _labels(kinds: Sequence[Block]) -> list[str]:
    """Each kind of block is named after the parts that set it apart."""
    words = [(each.mixer.label, each.mlp.label) for each in kinds]
    varied = [at for at in range(2) if len({each[at] for each in words}) > 1]
    labels = ["_".join(each[at] for at in varied) for each in words]
    numbered = (f"{x}{labels[:at].count(x) or ''}" for at, x in enumerate(labels))
    return [each and f"{each}." for each in numbered]
