"""Each family's description, against the model that transformers builds from the same file."""

import json

import pytest
import torch
import transformers
from tiny_families import (
    DELTA,
    DESCRIBED,
    EXPERTS,
    LATENT,
    MAMBA2,
    SIDES,
    SMALL,
    T5,
    WINDOW,
    deployment,
)
from tiny_language_models import tiny_config
from torch.utils.flop_counter import FlopCounterMode

import npusim
from benchmarks.reproduce.causal_models import built, counted, ours
from npusim.base.errors import InputError
from npusim.networks.model import Group, Lengths, reader_for
from npusim.networks.readers.hub.families import FAMILIES
from npusim.networks.readers.hub.reader import LanguageModelReader

TRACED = [
    ("olmo3", WINDOW),
    ("granitemoe", EXPERTS),
    ("deepseek_v2", LATENT),
    ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 2, **MAMBA2, **EXPERTS}),
    ("falcon_h1", {"mamba_d_ssm": 64, **MAMBA2}),
    ("olmo_hybrid", {key: DELTA[key] for key in DELTA if key != "head_dim"}),
    ("gpt_neox", {}),
    ("bert", {}),
]


def read(folder, values, *lengths, **options):
    (folder / "config.json").write_text(json.dumps(values))
    return LanguageModelReader(**options).read(folder, Lengths(*lengths))


@pytest.mark.parametrize(("family", "sizes"), DESCRIBED + TRACED)
def test_parameters_cache_and_macs_equal_transformers(family, sizes, tmp_path):
    def config(**more):
        return transformers.AutoConfig.for_model(family, **SMALL | sizes | more)

    assert (family in FAMILIES) == ((family, sizes) in DESCRIBED)
    theirs = counted(built(config()))
    assert ours(config(architectures=["SomeForCausalLM"]), tmp_path) == theirs
    if family in FAMILIES:  # a file may leave out what it needn't say
        model = read(tmp_path, {"model_type": family, **SMALL, **sizes}, 12)
        prompt = model.network(Group(1, 12))
        assert (prompt.parameters, model.kv_elements(12), prompt.macs) == theirs


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 256}),
        ("mixtral", {"num_experts": 6}),
    ],
)
def test_keys_mean_what_they_mean_to_transformers(name, changes, tmp_path):
    model = read(tmp_path, tiny_config(name).to_dict() | changes, 4, 4)
    real = built(transformers.AutoConfig.from_pretrained(tmp_path))
    assert model.network(Group(1)).parameters == real.num_parameters()


def test_a_traced_model_generates_as_its_described_twin_does(tmp_path):
    twins = [
        read(tmp_path, {"model_type": each, **SMALL, **WINDOW})
        for each in ("mistral", "starcoder2")
    ]
    mlp = 4 * 32 * 48  # starcoder2's has no gate
    for groups in (
        [Group(3, 1, 2)],
        [Group(2, 1, 40)],
        [Group(2, 9), Group(1, 6, 6), Group(4, 1, 9)],
    ):
        described, traced = (each.network(*groups) for each in twins)
        assert traced.macs == described.macs - mlp * sum(x.batch * x.new_tokens for x in groups)
        for field in ("kv_read_elements", "kv_write_elements"):
            assert traced.total(field) == described.total(field)


def test_ft2_needs_its_layers_named_unless_all_of_a_traced_blocks_are_known(tmp_path):
    known, partly = (read(tmp_path, {"model_type": x, **SMALL}) for x in ("olmo", "starcoder2"))
    assert set(known.shape.critical_roles) == {"v", "o", "up", "down"}
    assert not partly.shape.critical_roles
    with pytest.raises(InputError, match="name the layers"):
        npusim.run({"streams": [{"model": tmp_path, "protections": "ft2"}], "requests": 1})


def test_a_model_that_tracing_cannot_vouch_for_is_refused_by_name(tmp_path):
    values = {"model_type": "openai-gpt", "n_embd": 8, "n_head": 2, "n_layer": 2}
    with pytest.raises(InputError, match=r"'openai-gpt' can't be traced: .* no KV cache"):
        read(tmp_path, values)


def test_deepseek_v3_has_its_published_sizes_and_decodes_from_the_latent_cache():
    model = LanguageModelReader().read("deepseek-v3", Lengths())
    assert round(model.network(Group(1)).parameters / 1e9) == 671
    assert int(model.active_parameters / 1e9) == 37
    assert 2 * model.kv_elements_per_token == 70_272
    near, far = (model.network(Group(1, 1, context)) for context in (100, 1100))
    assert far.total("kv_read_elements") == 1100 * model.kv_elements_per_token
    # Each head meets the 576 cached elements for its score, and 512 of them for its context.
    assert far.macs - near.macs == 1000 * 61 * 128 * (576 + 512)
    assert far.parameters == model.network(Group(1, 9), Group(1, 1, 9)).parameters


def test_a_mistral_file_may_window_only_some_blocks(tmp_path):
    types = ["sliding_attention", "full_attention"] * 2
    model = read(tmp_path, {"model_type": "mistral", "layer_types": types, **SMALL, **WINDOW})
    assert model.network(Group(1, 1, 30)).total("kv_read_elements") == 2 * (4 + 30) * 64
    assert model.kv_elements(30) == 2 * (5 + 30) * 64


def test_a_recurrent_block_moves_its_state_whatever_the_context(tmp_path):
    model = read(tmp_path, {"model_type": "bamba", **SMALL, **MAMBA2})
    state = 4 * (64 * 6 + (64 + 2 * 2 * 6) * 4)
    for context in (1, 500):
        token = model.network(Group(3, 1, context))
        assert token.total("kv_read_elements") == token.total("kv_write_elements") == 3 * state


def test_a_multimodal_file_gives_its_text_model(tmp_path):
    text = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    whole = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    model = read(tmp_path, whole | {"text_config": text})
    real = built(transformers.AutoConfig.from_pretrained(tmp_path))
    assert isinstance(reader_for(tmp_path), LanguageModelReader)
    assert model.network(Group(1)).parameters == real.num_parameters()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("whisper", {"max_source_positions": 11, "num_mel_bins": 5, **SIDES}),
        ("t5", T5),
        ("t5", T5 | {"is_gated_act": True, "dense_act_fn": "gelu_new"}),
        ("mt5", T5),
        *((each, SIDES) for each in ("bart", "mbart", "marian", "pegasus", "m2m_100")),
    ],
)
def test_an_encoder_decoder_generates_as_transformers_does(family, sizes, tmp_path):
    tokens = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **tokens, **sizes, decoder_start_token_id=1)
    is_speech = family == "whisper"
    auto = (
        transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    )
    real = auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    source = torch.ones(2, 5, 22) if is_speech else torch.full((2, 9), 5)
    with FlopCounterMode(display=False) as counter:
        known = {"encoder_outputs": real.get_encoder()(source)}
        for _ in range(4):
            step = real(**known, decoder_input_ids=torch.ones(2, 1, dtype=int), use_cache=True)
            cache = known["cache"] = step.cache
    kept = [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
    model = read(tmp_path, config.to_dict(), *((4,) if is_speech else (9, 4)))
    passes = [model.network(group) for group in model.passes(2)]
    assert 2 * sum(each.macs for each in passes) == counter.get_total_flops()
    assert passes[0].parameters == real.num_parameters()
    assert model.kv_elements(model.seq + 3) == sum(each.keys.numel() for each in kept)
    assert sum(each.total("kv_write_elements") for each in passes) == 2 * model.kv_elements(
        model.seq + 3
    )


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("jamba", dict(DESCRIBED)["jamba"]), ("deepseek_v3", LATENT), ("t5", T5)],
)
def test_unlike_blocks_are_served_in_batches(family, sizes, tmp_path):
    read(tmp_path, {"model_type": family, **SMALL, **sizes})
    stream = {
        "model": tmp_path,
        "seq": 20,
        "new_tokens": 5,
        "concurrency": 6,
        "protections": ["ft2"],
    }
    result = npusim.run(
        {"streams": [stream | {"batching": {"size": 4, "tokens": 32}}], "requests": 12}
    )
    assert result.summary["streams"][0]["completed"] == 12
    names = npusim.layers(tmp_path).name
    assert names.is_unique


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["full_attention"]}, "layer_types: it has 1 entries for 4 blocks"),
        ({"layer_types": ["linear_attention"] * 4}, "layer_types: unknown kind of block"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention: only false"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantization_config.quant_method"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "no format .* int3"),
        ({"model_type": "led", "is_encoder_decoder": True}, "'led' can't generate"),
    ],
)
def test_a_key_that_would_change_the_shapes_is_refused(change, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, {"model_type": "gemma2", **SMALL, **change})


@pytest.mark.parametrize("family", ["kimi_k2", "some_new_type"])
def test_an_unknown_type_is_read_as_the_class_that_it_names(family, tmp_path):
    values = {"architectures": ["DeepseekV3ForCausalLM"], **SMALL, **LATENT}
    real = built(transformers.AutoConfig.for_model("deepseek_v3", **values))
    assert read(tmp_path, values | {"model_type": family}).parameters == real.num_parameters()


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("minimax_m2", "use_qk_norm", False),
        ("qwen3_5_text", "attn_output_gate", False),
        ("mimo_v2_flash", "moe_layer_freq", [0, 0, 1, 1]),
    ],
)
def test_a_key_that_only_the_makers_code_reads_is_refused(family, key, value, tmp_path):
    with pytest.raises(InputError, match=key):
        read(tmp_path, {"model_type": family, key: value, **SMALL})


@pytest.mark.parametrize("kv", ["bf16", "fp8", "fp32"])
def test_a_state_keeps_the_format_that_its_config_gives(kv, tmp_path):
    values = {"model_type": "qwen3_next", **SMALL, **dict(DESCRIBED)["qwen3_next"]}

    def held_bytes(**more):
        read(tmp_path, values | more)
        found = deployment(tmp_path, seq=1, new_tokens=2, formats={"kv": kv})
        token = found.model.network(Group(1, 1, 1))
        return found.held_bytes()[1], found.lowering.kv_bytes(token.total("kv_write_elements"))

    gain = 3 * 4 * 6 * 10 * (4 - {"bf16": 2, "fp8": 1, "fp32": 4}[kv])
    assert held_bytes(mamba_ssm_dtype="float32") == tuple(each + gain for each in held_bytes())


def test_the_buffers_table_counts_every_expert_and_the_embedding(tmp_path):
    read(tmp_path, {"model_type": "mixtral", **SMALL, **EXPERTS})
    result = npusim.run({"streams": [{"model": tmp_path, "new_tokens": 1}], "requests": 1})
    real = built(transformers.AutoConfig.from_pretrained(tmp_path))
    assert result.tables["buffers"].weight_bytes[0] == 2 * real.num_parameters()
