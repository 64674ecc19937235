"""npusim sends nothing but a request for a file that the user named. A local server is the hub."""

import json
import os
import re
import socket
import subprocess
import sys
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from tiny_families import SMALL, deployment
from tiny_language_models import save_tiny

import npusim
from npusim.networks.readers.hub import beside, config

_FILE = re.compile(r"/(\w+/\w+)/resolve/\w+/(.+)")


class _Hub(BaseHTTPRequestHandler):
    def _answer(self):
        self.server.asked.append((self.command, self.path, self.headers["User-Agent"]))
        named = _FILE.fullmatch(self.path)
        file = self.server.folder.joinpath(*named.groups()) if named else None
        content = file.read_bytes() if file and file.is_file() else b""
        self.send_response(200 if content else 404)
        headers = {"X-Repo-Commit": "1" * 40, "Content-Length": len(content)}
        headers |= {"ETag": sha1(content).hexdigest()}
        if not content and "sharded" not in self.path:  # whose hub is a mirror, with a bare 404
            headers |= {"X-Error-Code": "EntryNotFound"}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_HEAD = do_GET = do_POST = _answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It serves the models in its `folder`. Nothing else can be reached, nor may be tried."""
    server, strays = ThreadingHTTPServer(("127.0.0.1", 0), _Hub), []
    server.folder, server.asked = tmp_path / "hub", []
    address, look_up = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def stray(*given, **_):
        strays.append(given)
        raise OSError("only the test's own hub may be reached")

    def only_the_hub(*given, **named):
        return (look_up if given[:2] == server.server_address else stray)(*given, **named)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_hub)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", stray)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    config._fetch_config.cache_clear()
    beside._fetched.cache_clear()
    assert not strays
    assert not constants.HF_HUB_OFFLINE  # the user's own code may still download


def run(**stream):
    return npusim.run({"streams": [stream], "requests": 1})


def answers(model, folder):
    accuracy = {"data": str(folder / "prompts.txt"), "samples": 2}
    return run(model=model, seq=8, new_tokens=3, accuracy=accuracy).tables["answers"].text.tolist()


def save_classifier(folder):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "image_size": 32}
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    module.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return module


def files_asked(hub, model):
    """Fails if anything else was asked, or if a request described more than its client."""
    for method, path, agent in hub.asked:
        assert method in ("HEAD", "GET") and path.startswith(f"/{model}/resolve/")
        assert set(re.findall(r"(\w+)/", agent)) <= {"unknown", "hf_hub", "python"}
    return {path.rpartition("/")[2] for method, path, _ in hub.asked if method == "GET"}


@pytest.mark.parametrize("is_language_model", [True, False])
def test_a_model_without_safetensors_is_refused_and_not_sent_for_conversion(hub, is_language_model):
    folder = hub.folder / "firm" / "secret"
    save_tiny("llama", folder) if is_language_model else save_classifier(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(npusim.InputError, match=r"firm/secret: it has no model\.safetensors"):
        if is_language_model:
            answers("firm/secret", folder)
        run(model="firm/secret", accuracy={"data": torch.ones(2, 3, 32, 32)})
    assert files_asked(hub, "firm/secret") <= {"config.json", "generation_config.json"}


def test_only_a_models_own_files_are_asked_for_and_only_once(hub):
    folder = save_tiny("llama", hub.folder / "firm" / "sharded")
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    module.save_pretrained(folder, max_shard_size="60KB")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "firm/base"}')
    found = answers("firm/sharded", folder)
    spare = {"consolidated.safetensors", "adapter_config.json", "prompts.txt"}
    assert files_asked(hub, "firm/sharded") == {each.name for each in folder.iterdir()} - spare
    hub.asked.clear()
    (folder / "adapter_config.json").unlink()
    assert answers(folder, folder) == found == answers("firm/sharded", folder)
    assert not hub.asked


@pytest.mark.parametrize("weights", ["bf16", "fp8"])
def test_a_models_quantization_file_is_asked_for_once(hub, weights):
    (folder := hub.folder / "firm" / "plain").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **SMALL}))
    if weights == "fp8":
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert deployment("firm/plain").target.formats.weights == weights
    assert files_asked(hub, "firm/plain") == {each.name for each in folder.iterdir()}
    hub.asked.clear()
    beside._fetched.cache_clear()
    assert deployment("firm/plain").target.formats.weights == weights
    assert not hub.asked


def test_a_processor_comes_from_the_models_own_files(hub):
    save_classifier(hub.folder / "firm" / "pictures")
    run(model="firm/pictures", accuracy={"data": np.zeros((2, 3, 40, 40), np.uint8)})
    assert "preprocessor_config.json" in files_asked(hub, "firm/pictures")


@pytest.mark.parametrize(
    "name", ["checkpoints/secret", "other/secret.gguf", "./other/secret", Path("other/secret")]
)
def test_a_path_with_a_slip_in_it_is_not_sent_to_the_hub(hub, tmp_path, name):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "study.yaml").write_text("streams: [resnet18]")
    with pytest.raises(npusim.InputError, match=r"no such file or folder: \S*secret"):
        npusim.run(tmp_path / "study.yaml", {"streams.0.model": name})
    assert not hub.asked


def test_the_folder_that_a_module_once_came_from_is_not_sent_to_the_hub(hub, tmp_path):
    module = save_classifier(tmp_path / "saved")
    module.name_or_path = "outputs/secret"
    run(model=module, accuracy={"data": torch.ones(2, 3, 32, 32)})
    assert not hub.asked


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"backbone": "firm/secret", "use_timm_backbone": False}, "another repository"),
        ({"backbone": "secret", "backbone_kwargs": {"out_indices": [4]}}, "timm|Unknown model"),
        ({"model_type": "upernet", "backbone": "secret"}, "offline"),
    ],
)
def test_a_backbone_is_not_looked_for_on_the_hub(hub, tmp_path, values, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "detr"} | values))
    with pytest.raises(npusim.InputError, match=cause):
        run(model=tmp_path)
    assert not hub.asked


def test_onnx_runtimes_telemetry_is_off_before_it_can_be_imported():
    script = "import os, npusim; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    env = {key: each for key, each in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env).strip() == b"1"
