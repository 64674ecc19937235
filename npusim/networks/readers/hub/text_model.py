"""Which model a configuration describes: its part that generates, and that part's family."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from npusim.base.errors import InputError, unknown_name
from npusim.hardware.formats import FormatName
from npusim.networks.readers.hub.families import FAMILIES
from npusim.networks.readers.hub.keys import Keys

# A multimodal model's `text_config` leaves out even the sizes that equal its family's defaults.
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_USUAL_SIZES = {
    "llama": (32_000, 4096, 11_008, 32, 32),
    "mistral": (32_000, 4096, 14_336, 32, 32),
    "qwen2": (151_936, 4096, 22_016, 32, 32),
    "gemma": (256_000, 3072, 24_576, 28, 16),
    "gemma2": (256_000, 2304, 9216, 26, 8),
    "gemma3_text": (262_208, 2304, 9216, 26, 8),
}
_TEXT_OF = {
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "llava": "llama",
    "mistral3": "mistral",
}
# Their makers' own code is that family's. MiMo's adds only blocks that propose further tokens.
_BUILT_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}
_FAMILY_OF_CLASS = {f"{family.replace('_', '')}forcausallm": family for family in FAMILIES}


def architecture(values: Mapping[str, Any]) -> str:
    classes = values.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _family(values: Mapping[str, Any], named: str) -> str:
    """A type that nobody knows may name a known family's class, which is what servers go by."""
    by_class = _FAMILY_OF_CLASS.get(architecture(values).lower())
    if named in FAMILIES or named in _BUILT_AS or not by_class or not find_spec("transformers"):
        return _BUILT_AS.get(named, named)
    from transformers import CONFIG_MAPPING

    return named if named in CONFIG_MAPPING else by_class


def text_model(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The configuration of the part that generates."""
    text, whole = values.get("text_config"), str(values.get("model_type"))
    if not isinstance(text, dict):
        family = _family(values, whole)
        return values if family == whole else {**values, "model_type": family}
    family = _family(text, str(text.get("model_type") or _TEXT_OF.get(whole, f"{whole}_text")))
    tied = {"tie_word_embeddings": True} if values.get("tie_word_embeddings") else {}
    return (
        dict(zip(_SIZES, _USUAL_SIZES.get(family, ()), strict=False))
        | text
        | tied
        | {"model_type": family}
    )


_STATE_KEYS = ("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
_DTYPES: dict[str, FormatName] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def state_format(text: Mapping[str, Any]) -> FormatName | None:
    """Of a recurrent state, if the configuration gives one."""
    for key in _STATE_KEYS:
        if (name := str(text.get(key) or "auto").removeprefix("torch.")) != "auto":
            if name not in _DTYPES:
                raise InputError(unknown_name("type", name, list(_DTYPES)), key=(key,))
            return _DTYPES[name]
    return None


def _assumed(family: str, keys: Keys) -> dict[str, Any]:
    """Keys that the makers' own code reads, and what transformers takes them to be."""
    match family:
        case "qwen3_5_text" | "qwen3_5_moe_text":
            return {"attn_output_gate": True, "mlp_only_layers": []}
        case "nemotron_h":
            return {"attention_head_dim": keys.size("head_dim", 128)}
        case "minimax_m2":
            norms = {"use_qk_norm": True, "qk_norm_type": "per_layer"}
            kinds = [1] * keys.blocks("num_hidden_layers", 62)
            return norms | {"shared_intermediate_size": 0, "attn_type_list": kinds}
        case "mimo_v2_flash":
            blocks = range(keys.blocks("num_hidden_layers", 48))
            return {
                "hybrid_layer_pattern": [int(at > 0 and (at + 1) % 6 > 0) for at in blocks],
                "moe_layer_freq": [int(at > 0) for at in blocks],
                "swa_num_attention_heads": keys.size("num_attention_heads", 64),
                "swa_num_key_value_heads": 2 * keys.size("num_key_value_heads", 4),
                "swa_head_dim": keys.size("head_dim", 192),
                "swa_v_head_dim": keys.size("v_head_dim", 128),
                "n_shared_experts": 0,
            }
    return {}


def check_traceable(text: Mapping[str, Any]) -> None:
    keys = Keys(text, {})
    for key, usual in _assumed(str(text.get("model_type")), keys).items():
        keys.refuse(key, usual)
