"""Quantized checkpoints, against the tensors that transformers saves and the makers' own sizes."""

import json
import re
from collections import Counter
from random import Random

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny_families import DELTA, DESCRIBED, EXPERTS, QWEN_EXPERTS, SIDES, SMALL, T5, deployment
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

import npusim
from npusim.base.errors import InputError
from npusim.compiler.placement import operand_formats
from npusim.networks.model import Group

LLAMA = {"model_type": "llama", **SMALL, "num_hidden_layers": 12}
MIXTRAL = {"model_type": "mixtral", **SMALL, **EXPERTS}
Q, ATTENTION, UP, HEAD = 32 * 32, 2 * 32 * 32 + 2 * 32 * 16, 32 * 48, 32 * 50
INT8 = {"num_bits": 8, "type": "int"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def compressed(weights=INT8, ignore=("lm_head",), **more):
    group = {"targets": ["Linear"], "weights": weights, **more}
    return {"quant_method": "compressed-tensors", "ignore": ignore, "config_groups": {"0": group}}


def modelopt(algorithm, *excluded, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": excluded, **more}


def saved(folder, values, quantization=None):
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": quantization}))
    return folder


def weight_bytes(model, **stream):
    found = deployment(model, **stream)
    return found.lowering.footprint_bytes(found.model.passes(1)[0])


def block_linears(config, auto):
    """Each one's saved name and elements, by the layer that runs it."""
    with torch.device("meta"):
        model = auto.from_config(config)
    tensors, layers = revert_weight_conversion(model, model.state_dict()), {}
    for name, each in tensors.items():
        is_other = re.search(r"conv1d|A_log|bias|\.(gate|router|\w+_gate|weights_proj)\.", name)
        if each.dim() > 1 and re.search(r"\.\d+\.", name) and not is_other:
            module = name.removesuffix(".weight")
            bias = tensors.get(f"{module}.bias", tensors.get(f"{module}_bias", torch.empty(0)))
            layer = re.sub(r"experts\.\d+|(?<=in_proj_)(qkv|z)$", "*", module)
            layer = re.sub(r"(?<=in_proj_)[ab]$", "ba", layer)
            layer = re.sub(r"(?<=\*\.)(gate_proj|up_proj|w1|w3)$", "gate_up", layer)
            layers.setdefault(layer, Counter())[module] = each.numel() + bias.numel()
    return list(layers.values())


NEMOTRON = {"hybrid_override_pattern": "MEM*", "mamba_num_heads": 8, "mamba_head_dim": 8}
NEMOTRON |= {"n_routed_experts": 4, "moe_intermediate_size": 20, "moe_latent_size": 16}
OLDER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
TOKENS = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        *((family, SMALL | sizes) for family, sizes in DESCRIBED),
        ("gpt2", OLDER),
        ("gptj", OLDER | {"rotary_dim": 4}),
        ("opt", OLDER | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
        *((each, TOKENS | T5) for each in ("t5", "mt5")),
        *((each, TOKENS | SIDES) for each in ("bart", "whisper")),
        ("minimax_m2", SMALL | EXPERTS),
        ("nemotron_h", SMALL | NEMOTRON),
        ("qwen3_5_moe_text", SMALL | DELTA | QWEN_EXPERTS),
    ],
)
def test_exactly_the_excluded_modules_stay_wide(family, sizes, tmp_path):
    config = transformers.AutoConfig.for_model(family, **sizes)
    auto = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        is_speech = family == "whisper"
        auto = getattr(transformers, f"AutoModelFor{'SpeechSeq2Seq' if is_speech else 'Seq2SeqLM'}")
    values, layers = json.loads(config.to_json_string()), block_linears(config, auto)
    Random(0).shuffle(layers)
    narrow = weight_bytes(saved(tmp_path, values, compressed()))
    for some in (layers[::2], layers[1::2]):
        excluded = sum(some, Counter())
        saved(tmp_path, values, compressed(ignore=["lm_head", *excluded]))
        assert weight_bytes(tmp_path) - narrow == excluded.total()


def skipping(*names, method="fp8"):
    return {"quant_method": method, "bits": 8, "group_size": -1, "modules_to_not_convert": names}


@pytest.mark.parametrize(
    ("quantization", "wide"),
    [
        (skipping("model.layers.0.self_attn.q_norm", "e_score_correction_bias", "gate"), 0),
        (skipping("visual.blocks.0.self_attn.q_proj", "vision.model.layers.0.mlp.up_proj"), 0),
        (skipping("model.layers.1"), ATTENTION + 3 * UP),  # and not 10 or 11
        (skipping("model.layers.*.self_attn"), 12 * ATTENTION),
        (skipping("q_proj"), 12 * Q),
        (skipping("model.language_model.layers.3.mlp"), 3 * UP),
        (skipping("mlp.up", method="awq"), 12 * UP),
        (modelopt("FP8", "model.layers.1*"), 3 * (ATTENTION + 3 * UP)),
        (modelopt("FP8", "language_model.model.layers.1.self_attn*"), ATTENTION),
        (compressed(ignore=["lm_head", r"re:.*mlp\.(up|gate)_proj.*"]), 24 * UP),
        (compressed(ignore=["re:.*lm_head", "re:.*mlp.gate$", "q_proj"]), 0),
        (compressed(ignore=[]), -HEAD),
        (compressed(targets=["re:.*mlp.*"]), 12 * ATTENTION),
        (skipping(method="gptq") | {"dynamic": {"-:.*attn.*": {}}}, 12 * ATTENTION),
        (skipping(method="gptq") | {"dynamic": {"+:.*q_proj": {"bits": 4}}}, -6 * Q),
        (skipping(method="gptq") | {"lm_head": True}, -HEAD),
        (
            modelopt(
                "MIXED_PRECISION",
                quantized_layers={
                    "model.layers.2.mlp": {"quant_algo": "FP8"},
                    "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                },
            ),
            12 * ATTENTION + 33 * UP - HEAD * (2 - 9 / 16),
        ),
    ],
)
def test_each_quantizer_has_its_own_rule(quantization, wide, tmp_path):
    others = 2 * (2 * HEAD + 25 * 32)
    by_hand = 12 * (ATTENTION + 3 * UP) + others + wide
    assert weight_bytes(saved(tmp_path, LLAMA, quantization)) == by_hand
    assert npusim.layers(tmp_path, settings={"seq": 1}).name.is_unique


@pytest.mark.parametrize(
    ("quantization", "expert_bits", "attention_bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8, 8),
        (skipping("model.layers.*.self_attn", method="mxfp4"), 4.25, 16),
        ({"quant_method": "awq", "bits": 4, "group_size": 16}, 4 + 20 / 16, 4 + 20 / 16),
        ({"load_in_8bit": True}, 8, 8),
        ({"load_in_4bit": True}, 4 + 32 / 64, 4 + 32 / 64),
        (modelopt("NVFP4", group_size=16), 4.5, 4.5),
        (compressed({"num_bits": 4, "type": "int", "group_size": 32}), 4.5, 4.5),
        (compressed({"num_bits": 4, "type": "float", "group_size": 32}), 4.25, 4.25),
        (compressed({"num_bits": 4, "type": "float", "group_size": 16}), 4.5, 4.5),
    ],
)
def test_a_checkpoint_has_its_own_bytes_unless_the_stream_gives_others(
    quantization, expert_bits, attention_bits, tmp_path
):
    saved(tmp_path, MIXTRAL, quantization)

    def sizes(**settings):
        table = npusim.layers(tmp_path, settings={"seq": 1, **settings}).set_index("name")
        return list(table.weight_bytes[["block.up[0]", "block.q[0]", "head"]])

    assert sizes() == [2 * UP * expert_bits / 8, Q * attention_bits / 8, HEAD * 2]
    assert sizes(formats={"weights": "fp32"}) == [2 * UP * 4, Q * 4, HEAD * 4]


@pytest.mark.parametrize(("quantization", "speed"), [(FP8, 2), (modelopt("NVFP4"), 4)])
def test_only_quantized_layers_run_faster(quantization, speed, tmp_path):
    def macs_a_cycle(quantization, **stream):
        found = deployment(saved(tmp_path, LLAMA, quantization), **stream)
        npu, layers = found.target.npu, (each for each in found.layers if each.on_array)
        return {x.role: npu.array.macs_per_cycle(*operand_formats(x, npu.formats)) for x in layers}

    wide = macs_a_cycle(None)
    own = macs_a_cycle(quantization | {"ignore": ["o_proj"]})
    assert {role: own[role] / wide[role] for role in wide if own[role] != wide[role]} == (
        dict.fromkeys(("q", "k", "v", "gate", "up", "down"), speed)
    )
    assert macs_a_cycle(quantization, formats={"activations": "bf16"}) == wide


def test_quantized_inputs_leave_the_cache_and_the_links_alone(tmp_path):
    formats = deployment(saved(tmp_path, LLAMA, FP8)).target.formats
    assert (formats.activations, formats.kv_or_default) == ("fp8", "bf16")
    assert (
        deployment(tmp_path, {"base": "tpu-v5e", "formats": {"kv": "int8"}}).target.formats.kv
        == "int8"
    )

    def link_bytes(quantization):
        saved(tmp_path, LLAMA, quantization)
        found = deployment(tmp_path, "tpu-v5e", {"npus": 2}, parallel={"tensor": 2})
        plans = found.lowering.lower((Group(1, 64),)).plans
        return [each.steps[0].sram_bytes for each in plans if each.layer.collective]

    assert link_bytes(FP8) == link_bytes(None) != []


def test_a_model_of_one_pass_follows_the_exclusions_too(tmp_path):
    values = {"model_type": "bert", "architectures": ["BertForMaskedLM"], **SMALL}
    saved(tmp_path, values, skipping("bert.encoder.layer.0.attention.self.query"))
    sizes = npusim.layers(tmp_path).set_index("name").weight_bytes
    queries = [sizes[f"encoder.layer.{at}.attention.self.query"] for at in range(2)]
    assert queries == [2 * (Q + 32), Q + 32]


MODELOPT_FILE = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}


def test_modelopts_file_is_read_beside_a_config_but_not_beside_a_shape(tmp_path):
    wide = weight_bytes(saved(tmp_path, LLAMA))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT_FILE))
    (tmp_path / "wider.json").write_text(json.dumps(LLAMA))
    for model in (tmp_path, tmp_path / "config.json"):
        assert weight_bytes(model) == wide - 12 * (ATTENTION + 3 * UP)
        assert deployment(model).target.formats.kv == "fp8"
    assert weight_bytes(tmp_path / "wider.json") == wide


def test_an_older_quantizers_file_is_read_or_refused(tmp_path):
    wide, file = weight_bytes(saved(tmp_path, LLAMA)), tmp_path / "quantize_config.json"
    file.write_text('{"bits": 8, "group_size": -1}')
    assert weight_bytes(tmp_path) == wide - 12 * (ATTENTION + 3 * UP)
    file.write_text('{"weight_quant_params": {"nbits": 2}}')
    with pytest.raises(InputError, match=r"quantize_config\.json: quant_method: this key is req"):
        deployment(tmp_path)


def test_without_a_connection_a_cached_model_runs_unless_it_sounds_quantized(tmp_path, monkeypatch):
    config = str(saved(tmp_path, LLAMA) / "config.json")

    def cached(model, file, **_):
        return config if file == "config.json" else None

    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    assert deployment("maker/cached").target.formats.weights == "bf16"
    with pytest.raises(InputError, match="can't be reached for its hf_quant_config"):
        deployment("maker/cached-FP8")
    stream = {"model": "maker/cached", "seq": 4, "new_tokens": 1}
    (note,) = npusim.run({"streams": [stream], "requests": 1}).summary["notes"]
    assert "whether maker/cached has an hf_quant_config.json" in note
    save_file({"model.norm.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    assert not npusim.run({"streams": [stream | {"model": "maker/whole"}], "requests": 1}).summary[
        "notes"
    ]
    save_file({"lm_head.weight_scale": torch.ones(1)}, tmp_path / "model.safetensors")
    for model in "maker/scaled", tmp_path:
        with pytest.raises(InputError, match=r"weights are quantized, but no hf_quant_config"):
            deployment(model)


@pytest.mark.parametrize("skipped", [None, [], ["down_proj"], ["lm_head"]])
def test_bitsandbytes_spares_the_modules_that_transformers_does(tmp_path, skipped):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    spared = HfQuantizer.get_modules_to_not_convert(model, skipped)
    linears = [(x, y) for x, y in model.named_modules() if isinstance(y, torch.nn.Linear)]
    narrow = sum(y.weight.numel() for x, y in linears if should_convert_module(x, spared))
    keys = {"load_in_8bit": True, "llm_int8_skip_modules": skipped}
    found = weight_bytes(saved(tmp_path, {"model_type": "llama", **SMALL}, keys))
    assert found == 2 * model.num_parameters() - narrow


def test_no_other_reader_is_advised_if_it_would_refuse_the_formats(tmp_path):
    values = {"model_type": "pegasus_x", "is_encoder_decoder": True}
    values["architectures"] = ["PegasusXForConditionalGeneration"]
    for keys, is_advised in (FP8, True), (FP8 | {"expert_dtype": "fp4"}, False):
        with pytest.raises(InputError, match="can't generate here") as refusal:
            deployment(saved(tmp_path, values, keys))
        assert ("kind: torch" in str(refusal.value)) == is_advised


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (modelopt("NVFP3"), "quant_algo: unknown algorithm"),
        (modelopt("NVFP4", group_size=32), "a scale for each 16 elements, not 32"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (skipping("model.layers.0.block_sparse_moe.experts.3.w1"), r"experts\.3\.w1 differ"),
        (compressed(ignore=["re:(.*)*x"]), "ignore: the pattern .* repeats too much"),
        (compressed(ignore=["re:a["]), "no regular expression"),
        (compressed(targets=["Embedding"]), "only linear layers"),
        (compressed([4]), "weights: expected keys and values"),
    ],
)
def test_what_cannot_be_followed_is_refused(quantization, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        deployment(saved(tmp_path, MIXTRAL, quantization))


@pytest.mark.parametrize(
    ("name", "billions", "bits"),
    [  # parameters as their makers state them, and the bits of nearly all of their weights
        ("moonshotai--Kimi-K2-Instruct", 1026, 8),
        ("zai-org--GLM-5-FP8", 744, 8),
        ("zai-org--GLM-5.2", 744, 16),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", 70.6, 8),
        ("nvidia--Qwen3-235B-A22B-NVFP4", 235, 4.5),
        ("nvidia--Kimi-K2.5-NVFP4", 1026, 4.5),
        ("nvidia--MiniMax-M2.5-NVFP4", 229, 4.5),
    ],
)
def test_real_checkpoints_have_their_makers_sizes(name, billions, bits, shared_data):
    folder = shared_data / "configs" / name
    assert deployment(folder).model.parameters == pytest.approx(billions * 1e9, rel=0.002)
    assert 0.998 < weight_bytes(folder) / (billions * 1e9 * bits / 8) < 1.05
