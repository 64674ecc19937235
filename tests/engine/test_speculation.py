"""Speculative decoding against its closed forms."""

import json

import numpy as np
import pytest

import npusim
from npusim.base.errors import InputError
from npusim.networks.language.speculation import Speculating
from npusim.networks.model import Group, Lengths, reader_for
from npusim.serving.speculation import Speculation


def read(name):
    return reader_for(name).read(name, Lengths())


def run(acceptance=None, tokens=4, npu="memory-centric", draft="qwen2-1.5b", **keys):
    stream = {"model": "qwen2-7b", "seq": 16, "new_tokens": 21, **keys}
    if acceptance is not None:
        stream["speculation"] = {"draft": draft, "acceptance": acceptance, "tokens": tokens}
    return npusim.run({"npu": npu, "streams": [stream], "requests": keys.get("concurrency", 1)})


@pytest.mark.parametrize("rate", [0, 0.3, 0.8])
def test_a_rounds_gain_is_a_capped_geometric(rate):
    guess = Speculation(draft="qwen2-1.5b", acceptance=rate, tokens=3)
    shares = np.bincount(guess.gains(np.random.default_rng(0), 50_000, 1), minlength=5) / 50_000
    stops = [rate**kept * (1 - rate) for kept in range(3)]
    np.testing.assert_allclose(shares, [0, *stops, rate**3], atol=0.01)
    assert guess.mean_gain == pytest.approx((1 - rate**4) / (1 - rate))


@pytest.mark.parametrize(("rate", "gain"), [(0, 1), (1, 5)])
def test_at_batch_1_a_round_costs_the_models_pass_and_the_drafts(rate, gain):
    main_s, draft_s = (
        run(model=name).summary["streams"][0]["time_per_token_s"]
        for name in ("qwen2-7b", "qwen2-1.5b")
    )
    (found,) = run(rate).summary["streams"]
    assert found["tokens_per_round"] == gain
    assert found["time_per_token_s"] == pytest.approx((main_s + 4 * draft_s) / gain, rel=0.02)
    assert found["standalone_s"] == run().summary["streams"][0]["standalone_s"]


def test_requests_in_a_batch_each_draw_their_own_and_end_with_all_their_tokens():
    result = run(0.7, 2, "tpu-v4", new_tokens=120, concurrency=32, batching=32)
    (found,) = result.summary["streams"]
    assert found["tokens_per_round"] == pytest.approx(1 + 0.7 + 0.49, rel=0.04)
    assert set(result.requests["new_tokens"]) == {120}
    assert result.requests["end_s"].nunique() > 5
    assert result.summary["stp"] <= result.summary["stp_bound"] * (1 + 1e-9)


@pytest.mark.parametrize("name", ["qwen2-7b", "deepseek-v3"])
def test_a_rounds_macs_and_cache_traffic(name):
    main, draft = read(name), read("qwen2-1.5b")
    round_ = Speculating(main, draft, 3, 2).network(Group(2, 1, 100))
    drafts = [draft.network(Group(2, 1, 100 + ahead)) for ahead in range(3)]
    # Four tokens, each with logits, and each with scores for all 104.
    assert round_.macs == 4 * main.network(Group(2, 1, 103)).macs + sum(x.macs for x in drafts)
    each, small = main.kv_elements_per_token, draft.kv_elements_per_token
    assert round_.total("kv_read_elements") == 2 * (100 * each + (100 + 101 + 102) * small)
    assert round_.total("kv_write_elements") == 2 * (4 * each + 3 * small)


def test_the_draft_reads_the_prompt_and_takes_room_in_dram():
    main, draft, prompt = read("qwen2-7b"), read("qwen2-1.5b"), Group(1, 50)
    both = Speculating(main, draft, 3, 2).network(prompt)
    assert both.macs == main.network(prompt).macs + draft.network(prompt).macs
    npu = {"base": "tpu-v4", "dram": {"capacity": "17 GB"}}
    run(npu=npu)
    with pytest.raises(InputError, match="fit DRAM"):
        run(0.5, npu=npu)


def test_refusals(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 8, "vocab_size": 50}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "jamba", **sizes}))
    for keys, cause in [
        ({"draft": "resnet50"}, "causal language models, and resnet50"),
        ({"draft": "qwen2-15b"}, r"speculation\.draft: .*qwen2-1\.5b"),
        ({"draft": tmp_path}, "recurrent state"),
        ({"draft": "opt-2.7b", "seq": 3000}, "context limit of opt-2.7b"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(0.5, **keys)
