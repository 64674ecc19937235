"""The template of a causal model that no family describes, from watching transformers run it.

It runs on two short prompts, one twice the other. Work that doubles is a token's; the products of
attention become a core, sized by the block's cache. A model that does anything else is refused.
"""

import json
import re
import warnings
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

from npusim.base.errors import InputError, require
from npusim.networks.language.attention import Heads
from npusim.networks.language.shape import Shape
from npusim.networks.language.template import Entry, Template
from npusim.networks.layer import Layer
from npusim.networks.readers.hub.keys import MAX_DIMENSION
from npusim.networks.readers.torch.hub import build_on_meta

if TYPE_CHECKING:
    from npusim.networks.readers.torch.causal import BlockKind, Observed

_TOKENS = 7
_POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")
_ROLES = {f"{role}_proj": role for role in ("q", "k", "v", "o", "gate", "up", "down")}
_ROLES |= {"gate_up_proj": "up", "out_proj": "o", "lm_head": "head"}
_CRITICAL = ("v", "o", "up", "down")
_SCALED = ("vector_ops", "input_elements", "external_elements", "output_elements")


@lru_cache(maxsize=16)
def traced_shape(text: str, names_modules: bool = False) -> Shape:
    """From a configuration's JSON. Only a quantized checkpoint needs its entries' `modules`."""
    values, model = json.loads(text), None
    try:
        require("transformers", "accuracy")
        model = build_on_meta(values, None, causal=True).eval()
        with warnings.catch_warnings(action="ignore"):
            net = _template(model, names_modules)
    except Exception as error:  # transformers' own code, which may raise anything
        cause = error.cause if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        advice = "; reader: {kind: torch} may give one pass of it" * (model is not None)
        name = f"the architecture {values.get('model_type')!r:.60}"
        raise InputError(
            f"{name} can't be traced: {cause.strip():.400}{advice}", key=("model_type",)
        ) from error
    config: Any = model.config
    config = config.get_text_config()
    limits = (getattr(config, key, None) for key in _POSITIONS)
    positions = next((each for each in limits if isinstance(each, int) and each > 0), MAX_DIMENSION)
    hidden = getattr(config, "hidden_size", 0)
    return Shape(values["model_type"], (), hidden, config.vocab_size, positions, hidden, traced=net)


def _template(model: Any, names_modules: bool) -> Template:
    from npusim.networks.readers.torch.causal import observe
    from npusim.networks.readers.torch.saved_names import with_saved_names

    short, long = (observe(model, tokens) for tokens in (_TOKENS, 2 * _TOKENS))
    if [(x.kind, x.inputs) for x in short.layers] != [(x.kind, x.inputs) for x in long.layers]:
        raise InputError("its layers change with the prompt's length")
    net = _Translation(short, long).whole()
    if names_modules:
        net.entries = [with_saved_names(model, each) for each in net.entries]
    parameters = _text_parameters(model)
    if net.alone().parameters > parameters:  # blocks that run again aren't counted again
        net.entries = [_with_parameters(each, 0) for each in net.entries]
    net.entries[0] = _with_parameters(net.entries[0], 0)
    net.entries[0] = _with_parameters(net.entries[0], parameters - net.alone().parameters)
    return net


def _with_parameters(entry: Entry, parameters: int) -> Entry:
    """The embedding carries those that no other layer does."""
    if isinstance(entry.work, Layer):
        return entry._replace(work=entry.work._replace(parameters=parameters))
    return entry


def _text_parameters(model: Any) -> int:
    others = re.compile(
        r"vision|visual|audio|projector" if hasattr(model.config, "text_config") else "^$"
    )
    return sum(each.numel() for name, each in model.named_parameters() if not others.search(name))


class _Translation:
    def __init__(self, short: "Observed", long: "Observed") -> None:
        self._short, self._long, self._net = short, long, Template()
        self._entry_of: dict[int, int] = {}
        self._knows_roles = True

    def whole(self) -> Template:
        net, kinds, layers = self._net, self._short.kinds, self._short.layers

        def kind_of(at: int) -> "BlockKind | None":
            return next(
                (x for x in kinds if f"{layers[at].name.partition('#')[0]}.".startswith(x.path)),
                None,
            )

        runs = [(kind, list(places)) for kind, places in groupby(range(len(layers)), kind_of)]
        if [kind for kind, _ in runs if kind] != kinds:
            raise InputError("its blocks' work is mixed with other work")
        for kind, places in runs:
            if kind:
                label = f"kind{kinds.index(kind)}." if len(kinds) > 1 else ""
                with net.repeated(f"block.{label}", kind.numbers):
                    self._block(kind, places)
                continue
            net.per = "sequence" if places[-1] == len(layers) - 1 else "token"  # the head
            for at in places:
                self._plain(at, layers[at].name)
        words = layers[-1].output_elements // _TOKENS
        net.vector("argmax", "reduce", words, len(net.entries) - 1, output_elements=1)
        if not self._knows_roles:  # FT2 would guard only some of the critical layers
            net.critical_roles.clear()
        return net

    def _inputs(self, *places: int) -> list[int]:
        sources = (source for at in places for source in self._short.layers[at].inputs)
        return sorted({self._entry_of[each] for each in sources if each not in places})

    def _block(self, kind: "BlockKind", places: list[int]) -> None:
        layers, longer = self._short.layers, self._long.layers
        products = [
            at for at in places if layers[at].macs and longer[at].macs == 4 * layers[at].macs
        ]
        if len(products) != 2 * bool(kind.cached):
            raise InputError(
                "its attention keeps no KV cache"
                if len(products) == 2
                else "its attention is of an unknown kind"
            )
        within = range(products[0], products[1] + 1) if products else range(0)
        core = [
            at
            for at in within
            if at in products or longer[at].vector_ops > 3 * layers[at].vector_ops
        ]
        for at in places:
            name, first = layers[at].name, len(self._net.entries)
            if name in self._short.mixers:
                (mixer, hidden), (*residual, x) = self._short.mixers[name], self._inputs(at)
                self._entry_of[at] = mixer.add(self._net, hidden, x, *residual)
                self._name(first, name)
            elif at not in core:
                self._plain(at, name.removeprefix(kind.path))
            elif at == core[-1]:
                self._entry_of |= dict.fromkeys(core, self._attention(kind, core))

    def _attention(self, kind: "BlockKind", core: list[int]) -> int:
        scores, *between, context = (self._short.layers[at] for at in core)
        assert kind.cached
        kv_heads, key_size, value_size, window, is_own = kind.cached
        heads = scores.groups * scores.m // _TOKENS
        sizes = scores.n, scores.k, context.groups * context.m, context.n, context.k
        if heads % kv_heads or sizes != (_TOKENS, key_size, heads * _TOKENS, value_size, _TOKENS):
            raise InputError("its attention is of an unknown kind")
        score_ops = round(sum(each.vector_ops for each in between) / (heads * _TOKENS**2))
        work = Heads(
            heads, kv_heads, key_size, value_size, window, score_ops, 0, is_own, writes_cache=True
        )
        return self._net.place(work, *self._inputs(*core))

    def _plain(self, at: int, name: str) -> None:
        net, layer, longer = self._net, self._short.layers[at], self._long.layers[at]
        rows = "groups" if layer.kind == "attention" else "m"
        doubled = layer._replace(**{rows: 2 * getattr(layer, rows)})
        is_fixed = (longer.macs, longer.output_elements) == (layer.macs, layer.output_elements)
        if not is_fixed and (
            longer[2:6] != doubled[2:6]
            or getattr(layer, rows) % _TOKENS
            or longer.vector_ops > 3 * layer.vector_ops
        ):
            raise InputError(f"the work of {layer.name} isn't the same for every token")
        if not is_fixed:
            scaled = (rows, *_SCALED, *["gathered_elements"] * (not layer.routing))
            layer = layer._replace(**{each: -(-getattr(layer, each) // _TOKENS) for each in scaled})
        role = _ROLES.get(name.rpartition(".")[2], "") if layer.on_array else ""
        if role in _CRITICAL and net.prefix:
            net.critical_roles[role] = None
        self._knows_roles &= bool(role or not net.prefix or layer.kind != "gemm")
        layer = layer._replace(
            name=net.prefix + name, role=role or name, window=None, on_chip=False, masked_share=0.0
        )
        per, net.per = net.per, "pass" if is_fixed else net.per
        self._entry_of[at], net.per = net.place(layer, *self._inputs(at)), per
        self._name(self._entry_of[at], longer.name.partition("#")[0])

    def _name(self, first: int, path: str) -> None:
        """The entries from `first` on do the work of this module."""
        entries = self._net.entries
        entries[first:] = [each._replace(modules=[[path]]) for each in entries[first:]]
