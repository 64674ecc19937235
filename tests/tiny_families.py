"""Small sizes for each family of language models, and a stream of one as it would run."""

from npusim.base.spec import validate
from npusim.study.deploying import check_deployments
from npusim.study.schema import Study

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 50}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2}
WIDE_HEADS = {"head_dim": 16}
WINDOW = {"sliding_window": 5, **WIDE_HEADS}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 3, **WINDOW}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 3}
LATENT |= {"moe_intermediate_size": 20, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
INDEXED = LATENT | {"q_lora_rank": 14, "index_n_heads": 3, "index_head_dim": 8}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 6, "mamba_n_groups": 2, "mamba_chunk_size": 5}
DELTA = {"linear_key_head_dim": 6, "linear_value_head_dim": 10, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, **WIDE_HEADS}
DESCRIBED = [
    ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    (
        "llama4_text",
        {
            "attention_chunk_size": 5,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 56,
            **EXPERTS,
            **WIDE_HEADS,
        },
    ),
    ("mistral", WINDOW),
    ("ministral", {"layer_types": ["full_attention", *["sliding_attention"] * 3], **WINDOW}),
    ("ministral3", WIDE_HEADS),
    ("mixtral", EXPERTS),
    ("qwen2", QWEN_WINDOW),
    ("qwen2_moe", {"shared_expert_intermediate_size": 24, **QWEN_EXPERTS, **QWEN_WINDOW}),
    ("qwen3", {"attention_bias": True, **QWEN_WINDOW}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3], **QWEN_EXPERTS}),
    ("qwen3_next", {"shared_expert_intermediate_size": 24, **QWEN_EXPERTS, **DELTA}),
    ("gemma", WIDE_HEADS),
    ("gemma2", WINDOW),
    ("gemma3_text", {"sliding_window_pattern": 3, **WINDOW}),
    ("phi", {"qk_layernorm": True}),
    ("phi3", WINDOW),
    ("phimoe", {"lm_head_bias": True, **EXPERTS}),
    ("deepseek_v3", {"q_lora_rank": 14, "n_shared_experts": 2, "attention_bias": True, **LATENT}),
    ("deepseek_v3", {"q_lora_rank": None, **LATENT}),
    ("deepseek_v32", {"num_experts": 4, **INDEXED}),
    ("glm_moe_dsa", {"index_topk_freq": 2, "mlp_layer_types": ["sparse", "dense"] * 2, **INDEXED}),
    ("glm_moe_dsa", {"index_topk_pattern": "FSSF", **INDEXED}),
    ("gpt_oss", EXPERTS | WINDOW),
    ("jamba", {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 3}),
    ("bamba", {"attn_layer_indices": [2], "mamba_proj_bias": True, **MAMBA2}),
]
SIDES = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 40}
SIDES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4}
SIDES |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 20}
T5 = {
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 2,
}


def deployment(model, npu="memory-centric", system=None, **stream):
    study = {"npu": npu, "streams": [{"model": model, **stream}], "requests": 1}
    return check_deployments(validate(Study, study | ({"system": system} if system else {})))[0]
