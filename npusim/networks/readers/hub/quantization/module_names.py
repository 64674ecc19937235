"""What the checkpoints of the described families call the modules of each role."""

from npusim.networks.language.template import Core, Entry
from npusim.networks.layer import Layer
from npusim.networks.readers.hub.quantization.checkpoint import Module

Names = dict[str, str]
"""Within a block. A space parts the names that one module goes by."""

MIXERS: Names = {
    "q_down": "q_a_proj",
    "q": "q_b_proj",
    "kv_down": "kv_a_proj_with_mqa",
    "core": "kv_b_proj",
    "o": "o_proj",
    "index_q": "indexer.wq_b",
    "index_k": "indexer.wk",
    "index_weights": "indexer.weights_proj",
    "in": "in_proj + in_proj_qkvz + in_proj_qkv + in_proj_z + q_proj + k_proj + v_proj + g_proj",
    "in_gates": "in_proj_ba + in_proj_b + in_proj_a + b_proj + a_proj",
    "select": "x_proj",
    "step": "dt_proj",
    "out": "out_proj + o_proj",
}
"""The modules that a role may stand for, in any latent or recurrent mixer, parted by ` + `."""


def _attention(holder: str, output: str = "o_proj", prefix: str = "") -> Names:
    names = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "o": output}
    return {prefix + role: f"{holder}.{name}" for role, name in names.items()}


def _mlps(
    holder: str, shared: str = "shared_expert", router: str = "gate", stacked: bool = False
) -> Names:
    """`stacked` experts are saved as two tensors, which most quantizers part first."""
    names, experts = {"router": f"{holder}.{router}"}, f"{holder}.experts"
    for role in ("gate", "up", "down"):
        names[role] = f"{holder}.{role}_proj"
        names[f"shared_{role}"] = f"{holder}.{shared}.{role}_proj"
        names[f"routed_{role}"] = f"{experts}.{{expert}}.{role}_proj {experts}"
        if stacked:
            names[f"routed_{role}"] += f" {experts}.{'down' if role == 'down' else 'gate_up'}_proj"
    return names


_LLAMA = (
    {"block": "model.layers.{block}", "head": "lm_head"} | _attention("self_attn") | _mlps("mlp")
)
_SPARSE_MOE = "block_sparse_moe.experts"
_MIXTRAL = _LLAMA | {"router": "block_sparse_moe.gate mlp.gate"}
_MIXTRAL |= {
    f"routed_{role}": f"{_SPARSE_MOE}.{{expert}}.{name} {_SPARSE_MOE} mlp.experts"
    for role, name in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
}
_DEEPSEEK = _LLAMA | _mlps("mlp", "shared_experts")
_DEEPSEEK |= {role: f"self_attn.{name}" for role, name in MIXERS.items() if "+" not in name}
_MAMBA = _LLAMA | _mlps("feed_forward", router="router")
_MAMBA |= {"in": "mamba.in_proj", "select": "mamba.x_proj", "step": "mamba.dt_proj"}
_MAMBA |= {"out": "mamba.out_proj"}
_BART = _LLAMA | _attention("self_attn", "out_proj") | {"up": "fc1", "down": "fc2"}
_BART |= _attention("encoder_attn", "out_proj", "cross.") | {"block": "model.{side}.layers.{block}"}
_T5 = {"block": "{side}.block.{block}", "head": "lm_head"}
_T5 |= {role: f"layer.0.SelfAttention.{role}" for role in "qkvo"}
_T5 |= {f"cross.{role}": f"layer.1.EncDecAttention.{role}" for role in "qkvo"}
_T5 |= {
    role: f"layer.{{last}}.DenseReluDense.{name}"
    for role, name in (("gate", "wi_0"), ("up", "wi"), ("gated_up", "wi_1"), ("down", "wo"))
}
_GPT = {"block": "transformer.h.{block}", "head": "lm_head"}
_FAMILIES: dict[str, Names] = {
    "llama4_text": _LLAMA | _mlps("feed_forward", router="router", stacked=True),
    "gpt_oss": _LLAMA | _mlps("mlp", router="router", stacked=True),
    **dict.fromkeys(("qwen3_vl_moe", "qwen3_vl_moe_text"), _LLAMA | _mlps("mlp", stacked=True)),
    "phi": _LLAMA | _attention("self_attn", "dense") | {"up": "mlp.fc1", "down": "mlp.fc2"},
    "phi3": _LLAMA
    | dict.fromkeys("qkv", "self_attn.qkv_proj")
    | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    "qwen3_next": _LLAMA
    | {"in": "linear_attn.in_proj_qkvz", "in_gates": "linear_attn.in_proj_ba"}
    | {"out": "linear_attn.out_proj"},
    "gpt2": _GPT
    | dict.fromkeys("qkv", "attn.c_attn")
    | {"o": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"},
    "gptj": _GPT | _attention("attn", "out_proj") | {"up": "mlp.fc_in", "down": "mlp.fc_out"},
    "opt": _BART | {each: f"model.decoder.{each}" for each in ("project_in", "project_out")},
    "whisper": _BART | {"head": "proj_out"},
    **dict.fromkeys(("mixtral", "phimoe"), _MIXTRAL),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _DEEPSEEK),
    **dict.fromkeys(("jamba", "bamba"), _MAMBA),
    **dict.fromkeys(("bart", "mbart", "marian", "pegasus", "m2m_100"), _BART),
    **dict.fromkeys(("t5", "mt5"), _T5),
}


def described_modules(family: str, entry: Entry, roles: set[str]) -> list[Module]:
    """`roles` are those of all the model's layers. `{block}` stands for a block's number."""
    names, work, is_encoders = _FAMILIES.get(family, _LLAMA), entry.work, "encoder." in entry.prefix
    role = "core" if isinstance(work, Core) else work.role
    if isinstance(work, Layer) and work.routing:
        role = f"routed_{role}"
    role = "cross." * entry.prefix.endswith("cross.") + role
    role = "gated_up" if role == "up" and "gate" in roles and "gated_up" in names else role
    own = "self_attn.q_proj" if role == "q" and "q_down" not in roles and "core" in names else ""
    holder = f"{names['block']}." if "block." in entry.prefix else ""
    found = (holder + each for each in (own or names[role]).split())
    side, last = ("encoder", "1") if is_encoders else ("decoder", "2")
    return [[each.replace("{side}", side).replace("{last}", last) for each in found]]
