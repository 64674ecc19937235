"""A decoder's forward pass over many requests' tokens at once, with a tap on every GEMM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npusim.accuracy.inject.products import Batched, CausalScores, Product
from npusim.accuracy.models.language.attention import KvTensors, add_context, add_scores
from npusim.accuracy.models.language.weights import Function, Parts, Projection
from npusim.networks.language.shape import Shape

_VECTOR_LANES = 16  # padding to whole vectors keeps softmax's sums in one order


@dataclass
class TokenSpan:
    """Consecutive tokens of one request: its prompt, or some of the later ones."""

    start: int
    count: int
    prompt_tokens: int
    open_cache: Callable[[int, int], KvTensors]
    """A block's cache. A new one holds the tokens from the given position on."""

    @property
    def first_pass_count(self) -> int:
        return 1 if self.start else self.count


class Gemm(NamedTuple):
    """One request's part of a layer."""

    product: Product
    output: Tensor
    """A view of the layer's output, which reshapes to [groups, m, n]."""


Gemms = Callable[[int], list[Gemm]]
"""What a layer computed in the first pass of the span with this index."""
Tap = Callable[[int, str, Tensor, Gemms], None]
"""Gets the block, the role and the output, a row for each token, which it may change in place."""


class TokenRows:
    """Spans laid end to end, a row for each token."""

    def __init__(self, spans: Sequence[TokenSpan], tap: Tap) -> None:
        self.spans, self.tap = spans, tap
        ends = np.cumsum([span.count for span in spans]).tolist()
        self.rows = [slice(end - span.count, end) for span, end in zip(spans, ends, strict=True)]
        ranges = [np.arange(span.start, span.start + span.count) for span in spans]
        self.positions = torch.from_numpy(np.concatenate(ranges))
        self.masked: Tensor | None = None
        self.turns: tuple[Tensor, Tensor] | None = None

    def first_pass(self, index: int) -> slice:
        start = self.rows[index].start
        return slice(start, start + self.spans[index].first_pass_count)


class Transformer:
    """Rounds where `transformers` does. Layers outside the blocks count as block 0's."""

    def __init__(self, parts: Parts, shape: Shape, cached: Function) -> None:
        self.parts, self.shape, self._cached = parts, shape, cached
        self.dtype = parts.embedding.dtype

    def embed(self, tokens: Tensor, batch: TokenRows) -> Tensor:
        hidden = self.parts.embedding[tokens]
        if "project_in" in self.parts.outer:
            hidden = _linear(self.parts.outer, 0, "project_in", hidden, batch)
        if self.parts.positions is not None:
            hidden = hidden + self.parts.positions[batch.positions]
        return hidden

    def block(self, index: int, hidden: Tensor, batch: TokenRows) -> Tensor:
        first_norm, second_norm = self.parts.blocks[index].norms
        if not self.parts.norms_first:
            hidden = first_norm(hidden + self._attention(index, hidden, batch))
            return second_norm(hidden + self._mlp(index, hidden, batch))
        normed = first_norm(hidden)
        attended = self._attention(index, normed, batch)
        if self.shape.parallel:
            return attended + self._mlp(index, normed, batch) + hidden
        hidden = hidden + attended
        return hidden + self._mlp(index, second_norm(hidden), batch)

    def logits(self, hidden: Tensor, batch: TokenRows) -> Tensor:
        hidden = self.parts.final_norm(hidden)
        if "project_out" in self.parts.outer:
            hidden = _linear(self.parts.outer, 0, "project_out", hidden, batch)
        return _linear(self.parts.outer, 0, "head", hidden, batch)

    def _mlp(self, index: int, inputs: Tensor, batch: TokenRows) -> Tensor:
        block = self.parts.blocks[index]
        linear = partial(_linear, block.linears, index, batch=batch)
        if block.experts:
            odds = linear("router", inputs).float().softmax(-1)
            shares, chosen = odds.topk(self.shape.experts_per_token)
            linear = partial(_routed, block.experts, chosen, index, batch=batch)
            inputs = inputs[:, None].expand(*chosen.shape, -1)
        if self.shape.gated:
            inner = block.activation(linear("gate", inputs)) * linear("up", inputs)
        else:
            inner = block.activation(linear("up", inputs))
        output = linear("down", inner)
        if block.experts:
            return (output * (shares / shares.sum(-1, True))[..., None]).sum(1).to(self.dtype)
        return output

    def _attention(self, index: int, inputs: Tensor, batch: TokenRows) -> Tensor:
        block, size = self.parts.blocks[index], self.shape.head_size
        q, k, v = (
            _linear(block.linears, index, role, inputs, batch).view(len(inputs), -1, size)
            for role in "qkv"
        )
        if self.shape.rotary:
            q, k = self._rotated(q, batch), self._rotated(k, batch)
        scaling = block.scaling
        if self.shape.family == "opt":  # scales its queries, where the others scale their scores
            q, scaling = q * scaling, 1
        caches = [span.open_cache(index, span.start) for span in batch.spans]
        masked = self._masked(batch)

        scores = np.zeros((*q.shape[:2], masked.shape[-1]), np.float32)
        queries, keys = _floats(q), _floats(self._cached(k))
        for span, rows, cache in zip(batch.spans, batch.rows, caches, strict=True):
            stored = cache.split, cache.shared_keys, cache.keys
            add_scores(scores[rows], queries[rows], keys[rows], span.start, *stored)
        rounded = torch.from_numpy(scores).to(self.dtype)
        batch.tap(index, "scores", rounded, partial(_scores_gemm, q, rounded, caches, batch))
        odds = rounded.mul_(scaling).masked_fill_(masked, -torch.inf).softmax(-1)

        context = np.zeros(q.shape, np.float32)
        weights, values = _floats(odds), _floats(self._cached(v))
        for span, rows, cache in zip(batch.spans, batch.rows, caches, strict=True):
            stored = cache.split, cache.shared_values, cache.values
            add_context(context[rows], weights[rows], values[rows], span.start, *stored)
        mixed = torch.from_numpy(context).to(self.dtype)
        batch.tap(index, "context", mixed, partial(_context_gemm, odds, mixed, caches, batch))
        return _linear(block.linears, index, "o", mixed.flatten(1), batch)

    def _masked(self, batch: TokenRows) -> Tensor:
        if batch.masked is None:
            width = (int(batch.positions.max()) // _VECTOR_LANES + 1) * _VECTOR_LANES
            age = batch.positions[:, None, None] - torch.arange(width)
            batch.masked = (age < 0) | (age >= (self.shape.window or width))
        return batch.masked

    def _rotated(self, heads: Tensor, batch: TokenRows) -> Tensor:
        size = self.shape.rotary
        if batch.turns is None:
            batch.turns = self._turns(batch, heads)
        cos, sin = batch.turns
        if self.shape.family != "gptj":
            return heads * cos + heads.roll(size // 2, -1) * sin
        turning, still = heads[..., :size], heads[..., size:]
        swapped = turning.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        return torch.cat((turning * cos + swapped * sin, still), -1)

    def _turns(self, batch: TokenRows, like: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines. GPT-J pairs neighbours, and the others a head's two halves."""
        size, signs = self.shape.rotary, like.new_tensor([-1, 1])
        if self.shape.family != "gptj":
            cos, sin = self._rotary(batch, like)
            return cos, sin * signs.repeat_interleave(size // 2)
        rates = 1 / 10000 ** (torch.arange(0, size, 2) / size)
        angles = batch.positions[:, None, None] * rates.repeat_interleave(2)
        return angles.cos().to(like), angles.sin().to(like) * signs.repeat(size // 2)

    def _rotary(self, batch: TokenRows, like: Tensor) -> Sequence[Tensor]:
        """Some scalings go by the last position in a call. For each row that must be the end of
        its own prompt or, later, its own place, as it is in `generate`."""
        rotary, positions = self.parts.rotary, batch.positions
        if rotary.rope_type not in ("longrope", "dynamic"):
            return rotary(like, positions[:, None])
        prompts = torch.tensor([x.prompt_tokens for x in batch.spans for _ in range(x.count)])
        lasts, turns = (
            positions.maximum(prompts - 1),
            like.new_empty(2, len(like), 1, self.shape.rotary),
        )
        rotary(like, positions.new_zeros(1, 1))  # which forgets earlier lengths
        for last in lasts.unique():
            asked = torch.cat([positions[lasts == last], last[None]])
            turns[:, lasts == last] = torch.stack(rotary(like, asked[:, None]))[:, :-1]
        return turns.unbind()


def _floats(values: Tensor) -> np.ndarray:
    return values.float().contiguous().numpy()


def _gemm(projection: Projection, inputs: Tensor, output: Tensor) -> Gemm:
    return Gemm(projection.product(inputs), output)


def _linear(
    linears: dict[str, Projection], block: int, role: str, inputs: Tensor, batch: TokenRows
) -> Tensor:
    output = linears[role](inputs)

    def gemms(index: int) -> list[Gemm]:
        rows = batch.first_pass(index)
        return [_gemm(linears[role], inputs[rows], output[rows])]

    batch.tap(block, role, output, gemms)
    return output


def _routed(
    experts: list[dict[str, Projection]],
    chosen: Tensor,
    block: int,
    role: str,
    inputs: Tensor,
    batch: TokenRows,
) -> Tensor:
    """Each token through each of its experts, as a GEMM of one row."""
    output = inputs.new_empty(*chosen.shape, len(experts[0][role].weight))
    for expert in chosen.unique().tolist():
        output[chosen == expert] = experts[expert][role](inputs[chosen == expert])

    def gemms(index: int) -> list[Gemm]:
        rows = batch.first_pass(index)
        own = enumerate(chosen[rows].tolist(), rows.start)
        routes = sorted((x, slot, row) for row, each in own for slot, x in enumerate(each))
        return [  # in the order that transformers takes them
            _gemm(experts[x][role], inputs[row, slot, None], output[row, slot, None])
            for x, slot, row in routes
        ]

    batch.tap(block, role, output, gemms)
    return output


def _by_key_head(left: Tensor, right: np.ndarray, output: Tensor) -> list[Gemm]:
    """From [tokens, heads, …] to a group for each key head."""
    left, output = (x.transpose(0, 1).unflatten(0, (len(right), -1)) for x in (left, output))
    return [Gemm(Batched(left.flatten(1, 2).float()[None], torch.from_numpy(right)[None]), output)]


def _scores_gemm(
    queries: Tensor, scores: Tensor, caches: list[KvTensors], batch: TokenRows, index: int
) -> list[Gemm]:
    span, rows = batch.spans[index], batch.first_pass(index)
    stop = span.start + span.first_pass_count
    ((product, output),) = _by_key_head(
        queries[rows], caches[index].keys_until(stop), scores[rows, :, :stop]
    )
    return [
        Gemm(CausalScores(product.inputs, product.weights, None, span.first_pass_count), output)
    ]


def _context_gemm(
    odds: Tensor, context: Tensor, caches: list[KvTensors], batch: TokenRows, index: int
) -> list[Gemm]:
    span, rows = batch.spans[index], batch.first_pass(index)
    stop = span.start + span.first_pass_count
    return _by_key_head(odds[rows, :, :stop], caches[index].values_until(stop), context[rows])
