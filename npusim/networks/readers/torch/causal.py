"""Runs one of transformers' causal models on a short prompt. Importing this imports torch.

Only the first block of each kind runs. Mixers that `hub` has a part for don't run either: how
transformers spells them out for a CPU says little of their cost.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from npusim.base.errors import InputError
from npusim.networks.language.latent import Latent
from npusim.networks.language.recurrent import GatedDelta, GatedFilter, Mamba, Mamba2
from npusim.networks.language.shape import Mixer
from npusim.networks.language.template import Template
from npusim.networks.layer import Layer
from npusim.networks.readers.torch.trace import LayerRecorder
from npusim.networks.readers.torch.values import tensors_in

_PLAIN_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"}
_PLAIN_CACHES |= {f"LinearAttentionAnd{kind}AttentionLayer" for kind in ("Full", "SlidingWindow")}


class Cached(NamedTuple):
    """What one block's attention keeps."""

    kv_heads: int
    key_size: int
    value_size: int
    window: int | None
    is_own: bool = True
    """Or it reads an earlier block's."""


class BlockKind(NamedTuple):
    path: str
    """Of the first block of the kind."""
    numbers: list[int]
    """Of its blocks, each as often as it runs."""
    cached: Cached | None


class Observed(NamedTuple):
    layers: tuple[Layer, ...]
    kinds: list[BlockKind]
    mixers: dict[str, tuple[Mixer, int]]
    """With the width that it works on, by the name of the layer that holds its place."""


def observe(model: Any, tokens: int) -> Observed:
    """The model's own modules are patched, so it is of no other use afterwards."""
    recorder, (path, blocks) = LayerRecorder({}, True), _blocks(model)
    firsts: dict[Hashable, int] = {}
    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None) or [None] * len(blocks)
    runs, results, kept, mixers = dict[int, list[int]](), dict[int, Any](), [], {}

    def run_once(block: Any, at: int, first: int, *args: Any, **kwargs: Any) -> Any:
        runs.setdefault(first, []).append(at)
        if first not in results:
            results[first] = type(block).forward(block, *args, **kwargs)
            # As an output, so that nothing fuses from one block into the next.
            kept.append(recorder.read(tensors_in(results[first])[0]))
            return results[first]
        given = tensors_in((args, kwargs))[0]
        return given if isinstance(results[first], torch.Tensor) else (given, *results[first][1:])

    for at, block in enumerate(blocks):
        first = firsts.setdefault((_signature(block, at), *types[at : at + 1]), at)
        block.forward = partial(run_once, block, at, first)
        for name, part in block.named_modules(prefix=f"{path}.{at}") if first == at else ():
            if mixer := _known_mixer(part):
                mixers[name] = mixer
                part.forward = partial(_held_place, recorder, name, isinstance(mixer[0], Latent))
    ids = torch.ones(1, tokens, dtype=torch.int64)
    result = recorder.follow(
        model, (), {"input_ids": recorder.values.on_meta(ids), "use_cache": True}
    )
    fused = recorder.net.finish(recorder.read(tensors_in(result)[0]), *kept)
    caches = _caches(result, runs, len(blocks))
    if getattr(config, "num_kv_shared_layers", 0):
        lenders = {types[at]: each._replace(is_own=False) for at, each in caches.items()}
        caches = {at: caches.get(at) or lenders[types[at]] for at in runs}
    kinds = [BlockKind(f"{path}.{at}.", each, caches.get(at)) for at, each in runs.items()]
    return Observed(fused.layers, kinds, mixers)


def _blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list that holds the most of the text model."""
    lists = [each for each in model.named_modules() if isinstance(each[1], nn.ModuleList)]
    lists = [x for x in lists if not any(word in x[0] for word in ("vision", "image", "audio"))]
    if not lists:
        raise InputError("it has no list of blocks")
    return max(lists, key=lambda each: sum(map(torch.numel, each[1].parameters())))


def _signature(block: nn.Module, place: int) -> tuple[Any, ...]:
    """Its classes, sizes and settings, apart from its own place."""
    settings = (
        (name, type(part), key, value)
        for name, part in block.named_modules()
        for key, value in vars(part).items()
        if isinstance(value, int | str | None)
        and not (
            type(value) is int and value - place in (0, 1) and ("layer" in key or "idx" in key)
        )
    )
    return *settings, *((name, each.shape) for name, each in block.named_parameters())


def _known_mixer(part: Any) -> tuple[Mixer, int] | None:
    """By its attributes, and only if it then has the module's parameters."""
    try:
        mixer, hidden = _described(part)
    except AttributeError:
        return None
    net = Template()
    mixer.add(net, hidden, net.vector("input", "copy", hidden))
    ours = net.alone().parameters
    matrices = sum(each.numel() for each in part.parameters() if each.dim() > 1)
    vectors = sum(each.numel() for each in part.parameters()) - matrices
    return (mixer, hidden) if matrices <= ours <= matrices + vectors else None


def _described(part: Any) -> tuple[Mixer, int]:
    if hasattr(part, "kv_b_proj") and not getattr(part, "sliding_window", None):
        sizes = part.kv_lora_rank, part.qk_nope_head_dim, part.qk_rope_head_dim, part.v_head_dim
        latent = Latent(part.num_heads, part.q_lora_rank, *sizes, part.o_proj.bias is not None)
        return latent, part.o_proj.out_features
    last = getattr(part, "out_proj", None) or part.o_proj
    hidden, has_bias = last.out_features, last.bias is not None
    if hasattr(part, "head_k_dim"):
        sizes = part.num_k_heads, part.num_v_heads, part.head_k_dim, part.head_v_dim
        return GatedDelta(*sizes, part.conv1d.kernel_size[0]), hidden
    if hasattr(part, "conv") and part.in_proj.out_features == 3 * hidden:
        return GatedFilter(part.conv.kernel_size[0], has_bias), hidden
    filtered = part.conv1d.kernel_size[0], part.conv1d.bias is not None, has_bias
    if hasattr(part, "x_proj"):
        return Mamba(
            part.intermediate_size, part.ssm_state_size, part.time_step_rank, *filtered
        ), hidden
    sizes = part.num_heads, part.head_dim, part.ssm_state_size, part.n_groups
    has_norm = not isinstance(getattr(part, "norm", None), nn.Identity)
    return Mamba2(*sizes, part.chunk_size, *filtered, has_norm), hidden


def _held_place(
    recorder: LayerRecorder, name: str, is_attention: bool, *args: Any, **kwargs: Any
) -> Any:
    x = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
    y = torch.empty_like(x)
    recorder.write(y, recorder.net.add(Layer(name, "vector"), tuple(x.shape), [recorder.read(x)]))
    return (y, None) if is_attention else y


def _caches(result: Any, runs: dict[int, list[int]], blocks: int) -> dict[int, Cached]:
    caches = (
        x for x in result.values() if hasattr(x, "layers") or hasattr(x, "self_attention_cache")
    )
    cache, found = next(caches, None), {}
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    total = sum(map(len, runs.values()))
    if total > blocks and len(layers) != total:
        raise InputError("its blocks run several times, without a cache for each")
    for at, layer in enumerate(layers):
        states = [value for key, value in vars(layer).items() if key.endswith("_states")]
        if type(layer).__name__ not in _PLAIN_CACHES or tensors_in(states):
            raise InputError("it keeps a kind of state that is unknown")
        keys = getattr(layer, "keys", None)
        if keys is not None and keys.numel():
            if at not in runs:
                raise InputError("its blocks don't have one cache each")
            window = getattr(layer, "sliding_window", None)
            found[at] = Cached(keys.shape[1], keys.shape[3], layer.values.shape[3], window)
    return found
