"""Chunked and sparse attention, against their masks and against hand calculations."""

import json

import numpy as np
import pytest

import npusim
from npusim.base.errors import InputError
from npusim.networks.language.decoder import Decoder
from npusim.networks.model import Group, Lengths
from npusim.networks.readers.hub.reader import LanguageModelReader
from npusim.systems.rewriting import with_template
from npusim.systems.tensor import tensor_shard

TOP_K, HEADS, LATENT, INDEX_HEADS, INDEX_SIZE = 16, 4, 12 + 4, 3, 8
SPARSE = {"model_type": "glm_moe_dsa", "hidden_size": 32, "intermediate_size": 48}
SPARSE |= {"num_hidden_layers": 4, "vocab_size": 50, "num_attention_heads": HEADS}
SPARSE |= {"kv_lora_rank": 12, "qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "v_head_dim": 6}
SPARSE |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
SPARSE |= {"q_lora_rank": 14, "index_n_heads": INDEX_HEADS, "index_head_dim": INDEX_SIZE}
SPARSE |= {"index_topk": TOP_K, "indexer_types": ["full", "shared", "shared", "full"]}


def read(folder, values) -> Decoder:
    (folder / "config.json").write_text(json.dumps(values))
    return LanguageModelReader().read(folder, Lengths())


def total(network, role, figure=lambda layer: layer.macs):
    pairs = zip(network.layers, network.counts, strict=True)
    return sum(count * figure(layer) for layer, count in pairs if layer.role == role)


def test_llama_4_has_136_million_scores_a_head_in_four_chunks():
    model = LanguageModelReader().read("llama4-scout", Lengths())
    layers = {each.name: each for each in model.network(Group(1, 32_768)).layers}
    scores = layers["block.windowed.scores"]
    computed = scores.output_elements * (1 - scores.masked_share) / 40
    assert computed == pytest.approx(4 * 128**2 * 64 * 65 / 2)  # blocks on or under the diagonal


@pytest.mark.parametrize(("tokens", "context"), [(1, 300), (1, 512), (640, 0), (512, 384)])
def test_chunked_attention_computes_and_reads_what_its_mask_shows(tokens, context, tmp_path):
    values = {"model_type": "llama4_text", "attention_chunk_size": 256, "no_rope_layers": [1]}
    values |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    values |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    model = read(tmp_path, values)
    queries, keys = np.arange(context, context + tokens)[:, None], np.arange(context + tokens)
    visible = (keys <= queries) & (keys // 256 == queries // 256)
    blocks = [
        visible[row : row + 128, column : column + 128]
        for row in range(0, tokens, 128)
        for column in range(0, context + tokens, 128)
    ]
    network = model.network(Group(1, tokens, context))
    computed = total(network, "scores", lambda x: x.output_elements * (1 - x.masked_share))
    assert computed == pytest.approx(sum(each.size for each in blocks if each.any()))
    assert network.total("kv_read_elements") == 16 * visible[:, :context].any(axis=0).sum()
    assert model.reach is None  # or a batch's long contexts would all pass for one
    assert model.windows[:2] == (256, 512)


@pytest.mark.parametrize("context", [5, TOP_K - 1, TOP_K, 1000])
def test_a_token_indexes_its_whole_context_and_attends_to_the_top_k(context, tmp_path):
    model = read(tmp_path, SPARSE)
    token, picked = model.network(Group(3, 1, context)), min(context + 1, TOP_K)
    assert total(token, "index_scores") == 2 * 3 * INDEX_HEADS * INDEX_SIZE * (context + 1)
    assert total(token, "scores") == 4 * 3 * HEADS * LATENT * picked
    read_elements = 2 * INDEX_SIZE * context + 4 * LATENT * min(context, TOP_K)
    assert token.total("kv_read_elements") == 3 * read_elements
    assert token.total("kv_write_elements") == 3 * (2 * INDEX_SIZE + 4 * LATENT)
    assert model.kv_elements(context) == context * (2 * INDEX_SIZE + 4 * LATENT)


def test_a_long_prompt_has_the_same_scores_in_any_chunks_and_beside_other_requests(tmp_path):
    model, random = read(tmp_path, SPARSE), np.random.default_rng(0)

    def scores(*groups):
        network = model.network(*groups)
        assert network.parameters == model.parameters
        return total(network, "scores", lambda layer: layer.output_elements) // (4 * HEADS)

    by_hand = sum(min(at + 1, TOP_K) for at in range(200))
    for cut in random.integers(TOP_K + 1, 198, 5).tolist():
        assert scores(Group(1, cut)) + scores(Group(1, 200 - cut, cut)) == by_hand
    assert scores(Group(2, 200), Group(5, 1, 90)) == 2 * by_hand + 5 * TOP_K
    assert scores(Group(1, 4), Group(5, 1, 90)) == 4 * 4 + 5 * TOP_K


def test_tensor_parallel_chips_share_the_heads_and_each_run_the_indexer(tmp_path):
    whole = read(tmp_path, SPARSE)
    shard = with_template(whole, tensor_shard(whole.template, 2, ()))
    one, half = (each.network(Group(1, 1, 100)) for each in (whole, shard))
    for role in ("index_q", "index_k", "index_weights", "index_scores"):
        assert total(half, role) == total(one, role) > 0
    assert 2 * total(half, "scores") == total(one, "scores")
    assert total(half, "all_reduce", lambda layer: 1) == 2 * 4
    assert not any(x.role == "all_gather" and x.name.startswith("block") for x in half.layers)
    assert shard.kv_elements(100) == whole.kv_elements(100)


@pytest.mark.parametrize("parallel", [{"tensor": 2, "pipeline": 2}, {"expert": 4}])
def test_sparse_attention_is_served_in_batches_on_several_chips(parallel, tmp_path):
    read(tmp_path, SPARSE | {"quantization_config": {"quant_method": "fp8"}})
    stream = {"model": tmp_path, "seq": 14, "new_tokens": 6, "concurrency": 4}
    stream |= {"batching": {"size": 4, "tokens": 10}, "kv_cache": "paged", "parallel": parallel}
    study = {"npu": "tpu-v5e", "system": {"npus": 4}, "streams": [stream], "requests": 6}
    assert npusim.run(study).summary["streams"][0]["completed"] == 6


def test_the_first_block_has_no_indexer_to_share(tmp_path):
    with pytest.raises(InputError, match="indexer_types: the first block"):
        read(tmp_path, SPARSE | {"indexer_types": ["shared"] * 4})
