"""The families from before Llama, whose keys and blocks each follow a plan of their own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from npusim.networks.language.attention import Attention
from npusim.networks.language.mlps import DenseMlp
from npusim.networks.language.shape import Block, Encoder, Shape
from npusim.networks.readers.hub.keys import MAX_DIMENSION, Keys

Values = Mapping[str, Any]
_ALL = frozenset("qkvo")


def _block(
    keys: Keys, hidden: int, heads: str, width: int, biased: frozenset[str] = _ALL, rotary: int = 0
) -> Block:
    count, size = keys.size(heads), keys.share(hidden, heads)
    mlp = DenseMlp(
        width, str(keys.get("activation_function", "gelu")), False, keys.flag("enable_bias")
    )
    return Block(Attention(count, count, size, rotary=rotary, biased=biased), mlp)


def _shape(
    keys: Keys, layout: tuple[Block, ...], hidden: int, positions: int, **more: Any
) -> Shape:
    """With layer norms, and a learned table of positions."""
    sizes = hidden, keys.size("vocab_size"), positions, hidden, keys.flag("tie_word_embeddings")
    shape = Shape(
        keys.get("model_type"),
        layout,
        *sizes,
        position_rows=positions,
        rms_norm=False,
        norm_parameters=2 * hidden,
    )
    return replace(shape, **more)


_USUAL = {"tie_word_embeddings": True, "enable_bias": True}


def _gpt(values: Values, is_gptj: bool) -> Shape:
    keys = Keys(values, _USUAL | {"tie_word_embeddings": not is_gptj})
    keys.refuse("add_cross_attention")
    hidden = keys.size(keys.either("n_embd", "hidden_size"))
    positions = keys.size(keys.either("n_positions", "max_position_embeddings"), 1024 << is_gptj)
    heads, width = keys.either("n_head", "num_attention_heads"), keys.size("n_inner", 4 * hidden)
    blocks = keys.blocks(keys.either("n_layer", "num_hidden_layers"))
    if not is_gptj:
        return _shape(keys, (_block(keys, hidden, heads, width),) * blocks, hidden, positions)
    layout = (
        _block(keys, hidden, heads, width, frozenset(), keys.size("rotary_dim", 64)),
    ) * blocks
    return _shape(keys, layout, hidden, positions, head_bias=True, position_rows=0, parallel=True)


def _opt(values: Values) -> Shape:
    usual = {
        "activation_function": "relu",
        "do_layer_norm_before": True,
        "layer_norm_elementwise_affine": True,
    }
    keys = Keys(values, _USUAL | usual)
    hidden, positions = keys.size("hidden_size"), keys.size("max_position_embeddings", 2048)
    biased = _ALL if keys.flag("enable_bias") else frozenset()
    block = _block(keys, hidden, "num_attention_heads", keys.size("ffn_dim"), biased)
    return _shape(
        *(keys, (block,) * keys.blocks("num_hidden_layers"), hidden, positions),
        embedding=keys.size("word_embed_proj_dim", hidden),
        position_rows=positions + 2,  # its positions start at 2
        norm_parameters=2 * hidden * keys.flag("layer_norm_elementwise_affine"),
        final_norm=keys.flag("do_layer_norm_before") and not keys.flag("_remove_final_layer_norm"),
    )


def _sides(keys: Keys, biased: frozenset[str]) -> tuple[int, Encoder, tuple[Block, ...]]:
    """The width, the encoder and the decoder's blocks, by BART's keys."""
    hidden = keys.size("d_model")
    encoder, decoder = (
        _block(keys, hidden, f"{side}_attention_heads", keys.size(f"{side}_ffn_dim"), biased)
        for side in ("encoder", "decoder")
    )
    return (
        hidden,
        Encoder(encoder, keys.blocks("encoder_layers")),
        (decoder,) * keys.blocks("decoder_layers"),
    )


def _whisper(values: Values) -> Shape:
    keys = Keys(values, _USUAL)
    hidden, encoder, layout = _sides(keys, frozenset("qvo"))
    frames = keys.size("max_source_positions", 1500)
    encoder = encoder._replace(
        frames=frames, features=keys.size("num_mel_bins", 80), parameters=frames * hidden
    )
    return _shape(keys, layout, hidden, keys.size("max_target_positions", 448), encoder=encoder)


def _bart(values: Values, spare_rows: int | None = 2, **norms: bool) -> Shape:
    """`spare_rows` is None where its positions are no parameters."""
    keys = Keys(values, _USUAL)
    keys.refuse("share_encoder_decoder_embeddings", True)
    keys.refuse("tie_word_embeddings", True)
    hidden, encoder, layout = _sides(keys, _ALL)
    positions = keys.size("max_position_embeddings", 1024)
    rows = 0 if spare_rows is None else positions + spare_rows
    encoder = encoder._replace(parameters=rows * hidden)
    return _shape(keys, layout, hidden, positions, position_rows=rows, encoder=encoder, **norms)


def _t5(values: Values, activation: str = "relu") -> Shape:
    gate, _, activation = str(values.get("feed_forward_proj") or activation).rpartition("-")
    keys = Keys(values, {"is_gated_act": bool(gate)})
    hidden, heads, blocks = keys.size("d_model"), keys.size("num_heads"), keys.blocks("num_layers")
    activation = str(keys.get("dense_act_fn", activation))
    block = Block(
        Attention(heads, heads, keys.size("d_kv")),
        DenseMlp(keys.size("d_ff"), activation, keys.flag("is_gated_act")),
    )
    by_distance = keys.size("relative_attention_num_buckets", 32) * heads
    return _shape(
        *(keys, (block,) * keys.blocks("num_decoder_layers", blocks), hidden, MAX_DIMENSION),
        tied=True,  # as transformers builds it, whatever the file says
        position_rows=0,
        rms_norm=True,
        norm_parameters=hidden,
        other_parameters=by_distance,
        encoder=Encoder(block, blocks, parameters=by_distance),
    )


ENCODER_DECODERS: dict[str, Callable[[Values], Shape]] = {
    "whisper": _whisper,
    "t5": _t5,
    "mt5": partial(_t5, activation="gated-gelu"),
    "bart": partial(_bart, first_norm=True, final_norm=False),
    "mbart": partial(_bart, first_norm=True),
    "marian": partial(_bart, spare_rows=0, final_norm=False),
    "pegasus": partial(_bart, spare_rows=0),
    "m2m_100": partial(_bart, spare_rows=None),
}
FAMILIES: dict[str, Callable[[Values], Shape]] = {
    "gpt2": partial(_gpt, is_gptj=False),
    "opt": _opt,
    "gptj": partial(_gpt, is_gptj=True),
}
