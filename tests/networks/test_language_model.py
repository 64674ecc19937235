import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_language_models import CONFIGS, tiny_config

import npusim
from npusim.base.errors import InputError
from npusim.base.storage import bundled
from npusim.networks.model import Group, Lengths
from npusim.networks.readers.hub.reader import LanguageModelReader

TALK_BILLIONS = {
    "opt-6.7b": 6.66,
    "opt-2.7b": 2.65,
    "gpt-j-6b": 6.05,
    "llama2-7b": 6.74,
    "vicuna-7b": 6.74,
    "qwen2-7b": 7.62,
    "qwen2-1.5b": 1.54,
}


def read(source, *lengths):
    return LanguageModelReader().read(source, Lengths(*lengths))


def parameters(model):
    return model.network(Group(1)).parameters


def built_by_transformers(config):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def stream_summary(npu="tpu-v4", **stream):
    return npusim.run({"npu": npu, "streams": [stream], "requests": 1}).summary["streams"][0]


def test_parameters_are_the_talks():
    assert {name: round(parameters(read(name)) / 1e9, 2) for name in TALK_BILLIONS} == TALK_BILLIONS


@pytest.mark.parametrize("name", LanguageModelReader.names())
def test_built_in_parameters_equal_transformers(name):
    from transformers import AutoConfig

    values = json.loads((bundled("networks") / "language" / f"{name}.json").read_text())
    real = built_by_transformers(AutoConfig.for_model(**values))
    assert parameters(read(name)) == real.num_parameters()


@pytest.mark.parametrize("name", CONFIGS)
def test_saved_configs_parameters_equal_transformers(name, tmp_path):
    config = tiny_config(name)
    config.save_pretrained(tmp_path)
    assert parameters(read(tmp_path)) == built_by_transformers(config).num_parameters()


@pytest.mark.parametrize("name", ["gpt2", "gptj", "opt-350m", "llama-biased"])
def test_macs_equal_torchs_count(name, tmp_path):
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    config = tiny_config(name)
    config.save_pretrained(tmp_path)
    real = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        real.generate(torch.full((2, 9), 5), min_new_tokens=3, max_new_tokens=3, do_sample=False)
    model = read(tmp_path, 9, 3)
    macs = sum(model.network(group).macs for group in model.passes(2))
    # OPT projects all of a prompt's tokens out, where only the last needs it.
    unneeded = 2 * 8 * 32 * 24 * (name == "opt-350m")
    assert 2 * (macs + unneeded) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("names", "roles"),
    [
        (["opt-6.7b", "opt-2.7b", "gpt-j-6b"], ("v", "o", "down")),
        (["llama2-7b", "vicuna-7b", "qwen2-7b", "mixtral-8x7b"], ("v", "o", "up", "down")),
    ],
)
def test_critical_layers_are_the_talks(names, roles):
    assert {read(name).shape.critical_roles for name in names} == {roles}


@pytest.mark.parametrize(("weights", "bytes_each"), [("bf16", 2), ("fp8", 1), ("int4", 0.5)])
def test_decoding_approaches_weights_and_cache_over_bandwidth(weights, bytes_each):
    stream = {"model": "llama2-7b", "seq": 2000, "new_tokens": 9, "formats": {"weights": weights}}
    all_but_the_embedding = 6_738_415_616 - 32_000 * 4096
    cache_bytes = 2004 * 2 * 32 * 4096 * 2
    floor_s = (all_but_the_embedding * bytes_each + cache_bytes) / 225e9
    assert floor_s < stream_summary("memory-centric", **stream)["time_per_token_s"] < 1.02 * floor_s


def test_a_batch_fetches_the_experts_that_it_touches():
    model, expert = read("mixtral-8x7b"), 32 * 3 * 4096 * 14336

    def experts(batch):
        return model.network(Group(batch, 1, 9)).total("gathered_elements") / expert

    # A second token's two experts are each new with odds 6 in 8.
    assert [experts(batch) for batch in (1, 2, 200)] == pytest.approx([2, 3.5, 8], rel=1e-3)


def test_a_window_caps_the_cache_that_is_read():
    model = read("mistral-7b")
    read_elements = model.network(Group(1, 1, 9000)).total("kv_read_elements")
    assert read_elements == 4095 * model.kv_elements_per_token == 4095 * 2 * 32 * 8 * 128


prompts = st.builds(Group, st.integers(1, 4), st.integers(64, 900), st.just(0))
decodes = st.builds(Group, st.integers(1, 4), st.just(1), st.integers(64, 900))


@given(st.lists(prompts | decodes, min_size=1, max_size=40))
def test_a_mixed_pass_does_its_groups_work_on_one_fetch(groups):
    model = read("qwen2-1.5b")
    together, apart = model.network(*groups), [model.network(group) for group in groups]
    assert len(together.layers) <= len(apart[0].layers) + 3
    assert together.total("weight_elements") == apart[0].total("weight_elements")
    for field in ("kv_read_elements", "kv_write_elements", "vector_ops"):
        assert together.total(field) == sum(each.total(field) for each in apart)
    assert together.macs == pytest.approx(sum(each.macs for each in apart), rel=1e-3)


def test_timing_imports_no_torch():
    script = (
        "import sys, npusim; stream = {'model': 'opt-2.7b', 'new_tokens': 2, 'protections': "
        "['ft2', 'ranger', 'ft2-plus']}; npusim.run({'npu': 'tpu-v4', 'requests': 1, 'streams': "
        "[stream]}); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        ({"model": "opt-2.7b", "seq": 2000, "new_tokens": 49}, "context limit.*2,048"),
        ({"model": "mixtral-8x7b"}, "don't fit DRAM"),
        ({"model": "models/llama/config.jsn"}, "no such file or folder: [^;]*$"),
        ({"model": "models/llama.json"}, "no such file or folder: [^;]*$"),
        ({"model": "lama2-7b"}, "did you mean 'llama2-7b'"),
        ({"model": "llama2-7b", "accuracy": {"trials": 9}}, "only shapes"),
    ],
)
def test_bad_streams_are_refused(stream, cause):
    with pytest.raises(InputError, match=cause):
        stream_summary(**stream)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mine"}, "architecture 'mine' can't be traced"),
        ({"hidden_size": None}, "hidden_size: this key is required"),
        ({"hidden_size": "4096"}, "whole number"),
        ({"num_key_value_heads": 5}, "5 doesn't divide 32"),
        ({"num_hidden_layers": 10**6}, "limit"),
    ],
)
def test_bad_configs_are_refused(tmp_path, change, cause):
    values = json.loads((bundled("networks") / "language" / "llama2-7b.json").read_text())
    values |= {"architectures": ["SomeForCausalLM"], **change}
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(InputError, match=f"config.json.*{cause}"):
        stream_summary(model=tmp_path)


@pytest.mark.parametrize(
    ("status", "cause"), [(404, "check the spelling"), (0, "can't be reached")]
)
def test_a_hub_that_fails_is_named(tmp_path, status, cause):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if status:  # otherwise the connection just drops
                self.send_error(status)

    script = "import npusim.networks.readers.hub.config as hub; hub.find_config('someone/model')"
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        env = {**os.environ, **own, "no_proxy": "127.0.0.1", "HF_HOME": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True
        )
        server.shutdown()
    assert cause in done.stderr.splitlines()[-1]


def test_only_a_folders_own_config_has_its_weights(tmp_path):
    (tmp_path / "model.safetensors").touch()
    for name in ("config.json", "wider.json"):
        tiny_config("llama").to_json_file(tmp_path / name)
    assert read(tmp_path / "config.json", 4, 4).weights == str(tmp_path)
    assert read(tmp_path / "wider.json", 4, 4).weights is None


def test_a_window_bounds_the_cache_that_must_fit():
    weight_bytes, window_bytes = 2 * parameters(read("mistral-7b")), 4096 * 2 * 32 * 8 * 128 * 2
    npu = {"base": "tpu-v5e", "dram": {"capacity": f"{weight_bytes + 3 * window_bytes} B"}}
    stream = {"model": "mistral-7b", "seq": 14_000, "new_tokens": 2, "concurrency": 5}
    stream["batching"] = {"kind": "dynamic", "size": 5}
    result = npusim.run({"npu": npu, "streams": [stream], "requests": 3})
    assert result.summary["streams"][0]["batch_size_mean"] == 3
    npu["dram"]["capacity"] = f"{weight_bytes + 3 * window_bytes - 1} B"
    result = npusim.run({"npu": npu, "streams": [stream], "requests": 4})
    assert result.summary["streams"][0]["batch_size_mean"] == 2
