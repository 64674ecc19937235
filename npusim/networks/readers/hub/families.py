"""The families that descend from Llama: each is its defaults, and the parts that it differs in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from npusim.base.errors import InputError, unknown_name
from npusim.networks.language.attention import Attention
from npusim.networks.language.latent import Indexer, Latent
from npusim.networks.language.mlps import DenseMlp, Routed
from npusim.networks.language.recurrent import GatedDelta, Mamba, Mamba2
from npusim.networks.language.shape import Block, Mixer, Shape
from npusim.networks.layer import Routing
from npusim.networks.readers.hub import older_families
from npusim.networks.readers.hub.keys import MAX_EXPERTS, Keys

FULL, WINDOWED, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_LAYER_TYPES = {"attention": FULL, "chunked_attention": WINDOWED, "mamba": RECURRENT}
_LAYER_TYPES |= {each: each for each in (FULL, WINDOWED, RECURRENT)}
_INDEXED = ("indexed_attention", "deepseek_sparse_attention")


def _dense(keys: Keys, width: str | int = "intermediate_size", bias: bool = False) -> DenseMlp:
    activation = keys.get("hidden_activation") or keys.get("hidden_act", "silu")
    return DenseMlp(
        keys.size(width) if isinstance(width, str) else width, str(activation), True, bias
    )


def _routed(keys: Keys, names: tuple[str, str], expert: DenseMlp, **more: Any) -> Routed:
    experts, chosen = (
        keys.size(keys.either(*names), limit=MAX_EXPERTS),
        keys.size("num_experts_per_tok"),
    )
    if chosen > experts:
        raise InputError(f"there are only {experts} experts", key=("num_experts_per_tok",))
    return Routed(Routing(experts, chosen), expert, **more)


_LOCAL, _PLAIN = ("num_local_experts", "num_experts"), ("num_experts", "num_local_experts")


def _mixture(keys: Keys, block: int) -> Routed:
    return _routed(keys, _LOCAL, _dense(keys))


def _gpt_oss_mixture(keys: Keys, block: int) -> Routed:
    return _routed(keys, _LOCAL, _dense(keys, bias=True), router_bias=True)


def _qwen_mixture(shares: bool) -> Callable[[Keys, int], DenseMlp | Routed]:
    def mlp(keys: Keys, block: int) -> DenseMlp | Routed:
        is_dense = block in (keys.listed("mlp_only_layers") or ()) or not keys.count(
            keys.either(*_PLAIN)
        )
        if is_dense or (block + 1) % keys.size("decoder_sparse_step", 1):
            return _dense(keys)
        shared = _dense(keys, "shared_expert_intermediate_size") if shares else None
        return _routed(
            keys, _PLAIN, _dense(keys, "moe_intermediate_size"), shared=shared, gates_shared=shares
        )

    return mlp


def _llama4_mixture(keys: Keys, block: int) -> DenseMlp | Routed:
    listed, step = keys.listed("moe_layers"), keys.size("interleave_moe_layer_step", 1)
    if block in listed if listed is not None else (block + 1) % step == 0:
        return _routed(keys, _LOCAL, _dense(keys), shared=_dense(keys))
    return _dense(keys, "intermediate_size_mlp")


def _deepseek_mixture(keys: Keys, block: int) -> DenseMlp | Routed:
    keys.refuse("moe_layer_freq", 1)
    keys.refuse("mlp_bias")
    kind = keys.of_block("mlp_layer_types", block, ("dense", "sparse"))
    if kind == "dense" if kind else block < keys.count("first_k_dense_replace"):
        return _dense(keys)
    expert, count = _dense(keys, "moe_intermediate_size"), keys.count("n_shared_experts")
    shared = _dense(keys, count * expert.width) if count else None
    named = keys.either("n_routed_experts", "num_experts") if keys.get("index_topk") else None
    return _routed(keys, (named or "n_routed_experts", "num_local_experts"), expert, shared=shared)


def _jamba_mixture(keys: Keys, block: int) -> DenseMlp | Routed:
    is_routed = block % keys.size("expert_layer_period") == keys.count("expert_layer_offset")
    if is_routed and keys.size(keys.either(*_PLAIN)) > 1:
        return _routed(keys, _PLAIN, _dense(keys))
    return _dense(keys)


def _latent(keys: Keys, attention: Attention, block: int) -> Latent:
    sizes = map(keys.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    rank, key_size, rotary, value_size = sizes
    query_rank, bias = keys.count("q_lora_rank") or None, keys.flag("attention_bias")
    latent = Latent(attention.heads, query_rank, rank, key_size, rotary, value_size, bias)
    if attention.window:
        raise InputError("latent attention has no window", key=("layer_types",))
    if keys.get("index_topk") is None:
        return latent
    indexer = Indexer(*map(keys.size, ("index_n_heads", "index_head_dim", "index_topk")))
    return replace(latent, top_k=indexer.top_k, indexer=indexer if _indexes(keys, block) else None)


def _indexes(keys: Keys, block: int) -> bool:
    """Whether it has an indexer of its own, by the first of GLM's three ways of saying so."""
    for key in ("indexer_types", "index_topk_pattern"):
        if kind := keys.of_block(key, block, ("full", "shared", "F", "S")):
            if not block and kind in ("shared", "S"):
                raise InputError("the first block has no earlier indexer to share", key=(key,))
            return kind in ("full", "F")
    offset = keys.size("index_skip_topk_offset", 2, least=0)
    return max(block - offset + 1, 0) % max(1, keys.count("index_topk_freq")) == 0


def _normed(keys: Keys, attention: Attention, block: int) -> Attention:
    return replace(attention, norm_parameters=2 * attention.head_size)


def _phi_attention(keys: Keys, attention: Attention, block: int) -> Attention:
    size = keys.size("hidden_size") // attention.heads
    return replace(attention, norm_parameters=4 * size) if keys.flag("qk_layernorm") else attention


def _llama4_rotates(keys: Keys, block: int) -> bool:
    listed = keys.listed("no_rope_layers", keys.blocks("num_hidden_layers"))  # 1 means that it does
    return bool(listed[block] if listed else (block + 1) % keys.size("no_rope_layer_interval", 4))


def _llama4_attention(keys: Keys, attention: Attention, block: int) -> Attention:
    attention = replace(attention, chunked=bool(attention.window))
    if _llama4_rotates(keys, block):
        return replace(attention, norm_parameters=0 if keys.flag("use_qk_norm") else None)
    return replace(attention, rotary=0)


def _mamba(keys: Keys) -> Mamba:
    hidden, is_auto = keys.size("hidden_size"), keys.get("mamba_dt_rank", "auto") == "auto"
    rank = -(-hidden // 16) if is_auto else keys.size("mamba_dt_rank")
    sizes = (
        keys.size("mamba_expand") * hidden,
        keys.size("mamba_d_state"),
        rank,
        keys.size("mamba_d_conv"),
    )
    return Mamba(*sizes, keys.flag("mamba_conv_bias"), keys.flag("mamba_proj_bias"), has_norms=True)


def _mamba2(keys: Keys) -> Mamba2:
    size = keys.share(keys.size("mamba_expand") * keys.size("hidden_size"), "mamba_n_heads")
    names = "n_heads", "d_state", "n_groups", "chunk_size", "d_conv"
    heads, state, groups, chunk, taps = (keys.size(f"mamba_{name}") for name in names)
    return Mamba2(
        heads,
        size,
        state,
        groups,
        chunk,
        taps,
        keys.flag("mamba_conv_bias"),
        keys.flag("mamba_proj_bias"),
    )


def _gated_delta(keys: Keys) -> GatedDelta:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    return GatedDelta(*(keys.size(f"linear_{name}") for name in names))


def _qwen_window(keys: Keys) -> int:
    return keys.count("sliding_window") * keys.flag("use_sliding_window")


def _all_but_every(period: str | int, default: int = 0) -> Callable[[Keys, int], bool]:
    return lambda keys, block: (
        (block + 1) % (keys.size(period, default) if isinstance(period, str) else period) > 0
    )


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    biases: Mapping[str, str | bool] = field(default_factory=lambda: {"q k v o": "attention_bias"})
    """For some roles, whether they have a bias, or the key that says so."""
    window: Callable[[Keys], int] = lambda keys: keys.count("sliding_window")
    is_windowed: Callable[[Keys, int], bool] = lambda keys, block: False
    """By default: `layer_types` overrides this and the next."""
    is_recurrent: Callable[[Keys, int], bool] = lambda keys, block: False
    recurrent: Callable[[Keys], Mixer] | None = None
    attention: Callable[[Keys, Attention, int], Mixer] = lambda keys, attention, block: attention
    mlp: Callable[[Keys, int], DenseMlp | Routed] | None = None
    """By default dense and gated."""
    layer_norm: bool = False
    norms_results: bool = False
    parallel: bool = False

    def __call__(self, values: Mapping[str, Any]) -> Shape:
        keys = Keys(values, self.defaults)
        keys.refuse("use_bidirectional_attention")
        hidden, blocks = keys.size("hidden_size"), keys.blocks("num_hidden_layers")
        biased = frozenset(
            role
            for roles, has in self.biases.items()
            for role in roles.split()
            if (keys.flag(has) if isinstance(has, str) else has)
        )
        attention, types = _attention(keys, biased), keys.listed("layer_types", blocks)
        mlp = self.mlp or (lambda keys, block: _dense(keys, bias="down" in biased))
        layout = (
            Block(self._mixer(keys, attention, at, types and types[at]), mlp(keys, at))
            for at in range(blocks)
        )
        return Shape(
            family=values["model_type"],
            layout=tuple(layout),
            hidden=hidden,
            vocabulary=keys.size("vocab_size"),
            positions=keys.size(
                "max_position_embeddings", self.defaults.get("max_position_embeddings", 2048)
            ),
            embedding=hidden,
            tied=keys.flag("tie_word_embeddings"),
            head_bias="head" in biased,
            rms_norm=not self.layer_norm,
            norm_parameters=hidden * (1 + self.layer_norm),
            norms_results=self.norms_results,
            parallel=self.parallel,
        )

    def _mixer(self, keys: Keys, attention: Attention, block: int, named: Any) -> Mixer:
        known = [name for name, kind in _LAYER_TYPES.items() if kind != RECURRENT or self.recurrent]
        if named in _INDEXED and keys.get("index_topk") and self.attention is _latent:
            named = FULL
        if named and named not in known:
            raise InputError(unknown_name("kind of block", named, known), key=("layer_types",))
        kind = named and _LAYER_TYPES[named]
        if self.recurrent and (kind == RECURRENT if kind else self.is_recurrent(keys, block)):
            return self.recurrent(keys)
        if kind == WINDOWED if kind else self.is_windowed(keys, block):
            attention = replace(attention, window=self.window(keys) or None)
        return self.attention(keys, attention, block)


def _attention(keys: Keys, biased: frozenset[str]) -> Attention:
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    is_sized = keys.get("head_dim") is not None
    size = keys.size("head_dim") if is_sized else keys.share(hidden, "num_attention_heads")
    return Attention(
        heads,
        heads // keys.share(heads, "num_key_value_heads", heads),
        size,
        rotary=int(size * keys.fraction("partial_rotary_factor")),
        biased=biased,
        caps_scores=keys.get("attn_logit_softcapping") is not None,
    )


def _usual(kv_heads: int | None, positions: int, **more: Any) -> dict[str, Any]:
    return {"num_key_value_heads": kv_heads, "max_position_embeddings": positions, **more}


def _every(keys: Keys, block: int) -> bool:
    return True


_LLAMA = Family(biases={"q k v o": "attention_bias", "gate up down": "mlp_bias"})
_MISTRAL = Family(_usual(8, 131_072, sliding_window=4096), {}, is_windowed=_every)
_QWEN2 = Family(
    _usual(32, 32_768, sliding_window=4096, max_window_layers=28),
    {"q k v": True},
    _qwen_window,
    lambda keys, block: block >= keys.count("max_window_layers"),
)
_GEMMA = {
    "head_dim": 256,
    "tie_word_embeddings": True,
    "hidden_act": "gelu",
    "sliding_window": 4096,
}
_MAMBA = {"mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": True}
_DEEPSEEK = Family(
    _usual(None, 4096, head_dim=64, q_lora_rank=1536, first_k_dense_replace=3, n_shared_experts=1),
    attention=_latent,
    mlp=_deepseek_mixture,
)


def _sparse(positions: int, **more: int) -> Family:
    indexer = {"index_topk": 2048, "index_head_dim": 128, "max_position_embeddings": positions}
    return replace(_DEEPSEEK, defaults={**_DEEPSEEK.defaults, **indexer, **more})


FAMILIES: dict[str, Callable[[Mapping[str, Any]], Shape]] = {
    **older_families.FAMILIES,
    "llama": _LLAMA,
    "llama4_text": Family(
        _usual(
            8,
            131_072,
            head_dim=128,
            attention_chunk_size=8192,
            use_qk_norm=True,
            num_local_experts=16,
            num_experts_per_tok=1,
        ),
        window=lambda keys: keys.count("attention_chunk_size"),
        is_windowed=_llama4_rotates,
        attention=_llama4_attention,
        mlp=_llama4_mixture,
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": replace(_MISTRAL, defaults=_usual(8, 262_144, head_dim=128)),
    "mixtral": replace(
        _MISTRAL,
        defaults=_usual(8, 131_072, num_local_experts=8, num_experts_per_tok=2),
        mlp=_mixture,
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": replace(
        _QWEN2,
        defaults={
            **_QWEN2.defaults,
            "num_key_value_heads": 16,
            "qkv_bias": True,
            "num_experts": 60,
            "num_experts_per_tok": 4,
        },
        biases={"q k v": "qkv_bias"},
        is_windowed=lambda keys, block: block % 2 == 0 and block < keys.count("max_window_layers"),
        mlp=_qwen_mixture(shares=True),
    ),
    "qwen3": replace(
        _QWEN2,
        defaults={**_QWEN2.defaults, "head_dim": 128},
        biases=Family().biases,
        attention=_normed,
    ),
    "qwen3_moe": Family(
        _usual(4, 32_768, sliding_window=4096, num_experts=128, num_experts_per_tok=8),
        window=_qwen_window,
        is_windowed=_every,
        attention=_normed,
        mlp=_qwen_mixture(shares=False),
    ),
    "qwen3_next": Family(
        _usual(
            2,
            32_768,
            head_dim=256,
            partial_rotary_factor=0.25,
            linear_conv_kernel_dim=4,
            num_experts=512,
            num_experts_per_tok=10,
        ),
        is_recurrent=_all_but_every("full_attention_interval", 4),
        recurrent=_gated_delta,
        attention=lambda keys, attention, block: _normed(
            keys, replace(attention, gated=True), block
        ),
        mlp=_qwen_mixture(shares=True),
    ),
    "gemma": Family(_usual(16, 8192, **_GEMMA)),
    "gemma2": Family(
        _usual(4, 8192, **_GEMMA, attn_logit_softcapping=50),
        is_windowed=_all_but_every(2),
        norms_results=True,
    ),
    "gemma3_text": Family(
        _usual(4, 131_072, **_GEMMA),
        is_windowed=_all_but_every("sliding_window_pattern", 6),
        attention=_normed,
        norms_results=True,
    ),
    "phi": Family(
        {"partial_rotary_factor": 0.5, "hidden_act": "gelu"},
        {"q k v o head": True},
        attention=_phi_attention,
        mlp=lambda keys, block: replace(_dense(keys, bias=True), gated=False),
        layer_norm=True,
        parallel=True,
    ),
    "phi3": Family(_usual(None, 4096), {}, is_windowed=_every),
    "phimoe": Family(
        _usual(8, 131_072, num_local_experts=16, num_experts_per_tok=2),
        {"q k v o": "attention_bias", "head": "lm_head_bias"},
        is_windowed=_every,
        mlp=_mixture,
        layer_norm=True,
    ),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _sparse(163_840, index_n_heads=64),
    "glm_moe_dsa": _sparse(202_752, index_n_heads=32, q_lora_rank=2048),
    "gpt_oss": Family(
        _usual(
            8,
            131_072,
            head_dim=64,
            sliding_window=128,
            attention_bias=True,
            num_local_experts=128,
            num_experts_per_tok=4,
        ),
        is_windowed=_all_but_every(2),
        attention=lambda keys, attention, block: replace(attention, sinks=True),
        mlp=_gpt_oss_mixture,
    ),
    "jamba": Family(
        _usual(
            8,
            262_144,
            **_MAMBA,
            mamba_d_state=16,
            partial_rotary_factor=0,
            num_experts=16,
            num_experts_per_tok=2,
        )
        | {
            "attn_layer_period": 8,
            "attn_layer_offset": 4,
            "expert_layer_period": 2,
            "expert_layer_offset": 1,
        },
        {},
        is_recurrent=lambda keys, block: (
            block % keys.size("attn_layer_period") != keys.count("attn_layer_offset")
        ),
        recurrent=_mamba,
        mlp=_jamba_mixture,
    ),
    "bamba": replace(
        _LLAMA,
        defaults=_usual(
            8,
            262_144,
            **_MAMBA,
            partial_rotary_factor=0.5,
            mamba_n_heads=128,
            mamba_n_groups=1,
            mamba_d_state=256,
            mamba_chunk_size=256,
        ),
        is_recurrent=lambda keys, block: block not in (keys.listed("attn_layer_indices") or ()),
        recurrent=_mamba2,
    ),
}

FAMILIES |= {
    f"{name}{suffix}": FAMILIES[text]
    for name, text in (
        ("qwen2_vl", "qwen2"),
        ("qwen2_5_vl", "qwen2"),
        ("qwen3_vl", "qwen3"),
        ("qwen3_vl_moe", "qwen3_moe"),
    )
    for suffix in ("", "_text")
}
