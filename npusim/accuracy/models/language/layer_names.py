"""Tells which of a language model's layers each product of transformers' own code is."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from npusim.accuracy.inject.products import Batched, CausalContext, CausalScores, Dense, Product
from npusim.accuracy.models.general.names import LayerNames, ProductRun, Steps, shaped, sizes_of
from npusim.networks.language.decoder import Decoder
from npusim.networks.layer import Layer

_ROLES = {f"{role}_proj": role for role in ("q", "k", "v", "o", "gate", "up", "down")}
_ROLES |= {role: role for role in "qkvo"} | {"out_proj": "o", "fc1": "up", "fc2": "down"}
_ROLES |= {"lm_head": "head", "proj_out": "head"}
_CROSS = ("encoder_attn", "cross", "encdecattention")
_LARGEST_HIDDEN = 1e4


class BlockNames(NamedTuple):
    number: int
    prefix: str
    """Of its layers' names."""
    layers: Sequence[Layer]
    window: int | None = None


class BlockMap:
    """Each block of the module, by its path, with the timing run's layers for its kind."""

    def __init__(
        self, model: Decoder, module: nn.Module, cached: Callable[[Tensor], Tensor]
    ) -> None:
        network, self.cached = model.network(model.passes(1)[0]), cached
        self.is_interleaved = model.shape.family == "gpt_oss"  # in its fused gate and up
        self.is_described = bool(model.shape.layout)
        """By its parts, so that its attention is known to be causal."""
        self.blocks: dict[str, BlockNames] = {}
        self.repeats_heads: dict[str, bool] = {}
        inside = {at for start, stop, _ in network.repeats for at in range(start, stop)}
        self.outer = BlockNames(
            0, "", _matrices([x for at, x in enumerate(network.layers) if at not in inside])
        )
        kinds = [(_matrices(network.layers[start:stop]), n) for start, stop, n in network.repeats]
        if model.shape.encoder:
            path, blocks = _blocks(module, is_encoder=True)
            for at in range(len(blocks)):
                self.blocks[f"{path}.{at}"] = BlockNames(at, "encoder.block.", kinds[0][0])
            kinds = kinds[1:]
        (path, blocks), layout = _blocks(module, is_encoder=False), model.shape.layout
        keys: Sequence[Hashable] = (
            layout if len(layout) == len(blocks) else _outlines(module, blocks)
        )
        counts = Counter(keys)
        is_known = list(counts.values()) == [count for _, count in kinds]
        for at, key in enumerate(keys):
            layers = kinds[list(counts).index(key)][0] if is_known else ()
            window = getattr(getattr(key, "mixer", None), "window", None)
            self.blocks[f"{path}.{at}"] = BlockNames(at, "block.", layers, window)

    def find(self, name: str) -> tuple[BlockNames, str]:
        """With the rest of the name."""
        parts = name.split(".")
        for stop in range(2, len(parts)):
            if block := self.blocks.get(".".join(parts[:stop])):
                return block, ".".join(parts[stop:])
        return self.outer, name


def _matrices(layers: Sequence[Layer]) -> list[Layer]:
    """Experts of unlike load are one layer here."""
    return [each for each in layers if each.on_array and not (each.routing and "#" in each.name)]


def _blocks(module: nn.Module, is_encoder: bool) -> tuple[str, Any]:
    lists = [
        (path, part)
        for path, part in module.named_modules()
        if isinstance(part, nn.ModuleList) and ("encoder" in path) == is_encoder
        if not any(word in path for word in ("vision", "image", "audio"))
    ]
    return max(lists, key=lambda x: sum(map(torch.numel, x[1].parameters())), default=("", ()))


def _outlines(module: Any, blocks: Sequence[nn.Module]) -> list[Hashable]:
    types = getattr(module.config.get_text_config(), "layer_types", None) or ()
    shapes = (tuple((name, x.shape) for name, x in each.named_parameters()) for each in blocks)
    return [(*types[at : at + 1], each) for at, each in enumerate(shapes)]


class DecoderNames(LayerNames):
    """A product that is no layer of the timing run takes its faults under its module's name."""

    def __init__(self, blocks: BlockMap) -> None:
        super().__init__(())
        self._map, self._place, self._used = blocks, (-1, blocks.outer), set[str]()

    def placed(self, name: str, product: Product, is_live: bool) -> Steps:
        block, suffix = self._map.find(name)
        if self._place[0] != self.token or self._place[1] is not block:
            self._place, self._used = (self.token, block), set()
        layers = self._matching(block, suffix.lower(), product)
        self._used.update(each.name for each in layers)
        if all(each.name in self._used for each in block.layers if each.routing):
            self._used -= {
                each.name for each in block.layers if each.routing
            }  # for the next expert
        if not layers:
            is_plain = not is_live or sizes_of(product)[3] == 1  # such as rotary angles
            own = shaped(block.prefix + suffix, product)._replace(role=suffix)
            return (yield None if is_plain else self._next(own, block), product)
        if isinstance(product, Batched):
            return (yield from self._attention(layers[0], block, product))
        if len(layers) == 1:
            return (yield self._next(shaped(layers[0], product), block), product)
        is_interleaved, start, parts = self._map.is_interleaved and len(layers) == 2, 0, []
        for at, layer in enumerate(layers):
            rows = slice(at, None, 2) if is_interleaved else slice(start, start := start + layer.n)
            bias = None if product.bias is None else product.bias[rows]
            part = replace(product, weights=product.weights[rows], bias=bias)
            parts.append((yield self._next(shaped(layer, part), block), part))
        return torch.stack(parts, -1).flatten(-2) if is_interleaved else torch.cat(parts, -1)

    def _next(self, layer: Layer, block: BlockNames) -> ProductRun:
        key = f"{layer.name}@{self.token}.{block.number}"
        part = self._seen[key]
        self._seen[key] += 1
        return ProductRun(f"{key}.{part}", layer, block.number, self.token, part)

    def _matching(self, block: BlockNames, suffix: str, product: Product) -> Sequence[Layer]:
        """Several, where the module has fused them."""
        (groups, _, n, k), is_cross = sizes_of(product), any(each in suffix for each in _CROSS)
        free = [
            x
            for x in block.layers
            if x.name not in self._used and (".cross." in x.name) == is_cross
        ]
        if isinstance(product, Batched):
            is_attention = "attn" in suffix or "attention" in suffix
            return [x for x in free if x.kind == "attention" and is_attention][:1]
        is_expert = "expert" in suffix and "shared" not in suffix
        free = [
            x for x in free if x.kind != "attention" and x.k == k and bool(x.routing) == is_expert
        ]
        free = [each for each in free if groups == (1 if each.routing else each.groups)]
        role = _ROLES.get(suffix.rpartition(".")[2])
        for each in free:
            if each.n == n and (each.role == role or each.name.lower().endswith(f".{suffix}")):
                return [each]
        counts = (1, 2, 3) if isinstance(product, Dense) else (1,)
        fused = (free[start : start + count] for start in range(len(free)) for count in counts)
        return next((some for some in fused if sum(each.n for each in some) == n), ())

    def _attention(self, layer: Layer, block: BlockNames, product: Batched) -> Steps:
        """transformers repeats a key head for each of its query heads, where a chip shares it."""
        left, right, is_scores = product.inputs, product.weights, layer.role == "scores"
        (heads, tokens, _), shared = left.shape, len(left) // layer.groups
        if layer.name not in self._map.repeats_heads:
            is_even = shared > 1 and heads % layer.groups == 0
            self._map.repeats_heads[layer.name] = is_even and torch.equal(
                right[0], right[shared - 1]
            )
        if self._map.repeats_heads[layer.name]:
            left, right = left.reshape(layer.groups, shared * tokens, -1), right[::shared]
        right = self._map.cached(right.mT).mT if is_scores else self._map.cached(right)
        is_causal = block.prefix == "block." and ".cross." not in layer.name
        is_skipped = is_causal and tokens > 1 and self._map.is_described
        form = CausalScores if is_scores else CausalContext
        product = form(left, right, None, tokens) if is_skipped else Batched(left, right)
        result = yield self._next(shaped(layer, product), block), product
        result = result.reshape(heads, tokens, -1)
        if not (is_causal and is_scores) or (tokens == 1 and not block.window):
            return result
        # An added mask would let a NaN through, where a chip passes the hidden scores over.
        keys = torch.arange(result.shape[2], device=result.device)
        ages = keys[-tokens:, None] - keys
        tamed = result.nan_to_num(0).clamp(-_LARGEST_HIDDEN, _LARGEST_HIDDEN)
        return tamed.where((ages < 0) | (ages >= (block.window or len(keys))), result)
