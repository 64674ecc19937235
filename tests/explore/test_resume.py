import sys
from importlib import import_module
from random import Random
from types import ModuleType
from unittest.mock import patch

import pandas as pd
import pytest
from sweep_studies import TRACE, logged, runs, split_onnx, sweep

import npusim
from npusim.accuracy.cache import Journal
from npusim.accuracy.data.listed import listed_files
from npusim.base import versions
from npusim.base.spec import validate
from npusim.explore.execution import identity
from npusim.explore.execution.store import locked
from npusim.fingerprints.inputs import Input
from npusim.fingerprints.objects import object_digest
from npusim.networks.readers.hub.config import find_config


def numbers(log):
    return [number for number, _ in runs(log)]


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    def install(library):
        (folder := tmp_path / "site" / f"{library}-999.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {library}\nVersion: 999\n")
        monkeypatch.syspath_prepend(folder.parent)
        versions._version.cache_clear()

    yield install
    versions._version.cache_clear()


def test_a_widened_sweep_runs_only_its_new_points(tmp_path, log):
    sweep(logged(2), out=tmp_path / "out")
    wider = logged(3)
    wider["sweep"]["npu.clock"] = ["0.7 GHz"]  # the preset's own
    points = sweep(wider, out=tmp_path / "out")
    assert numbers(log) == [0, 1, 2]
    pd.testing.assert_frame_equal(points, sweep(wider))
    assert len(sweep(logged(1), out=tmp_path / "out")) == 1


def test_another_simulator_runs_everything_again(tmp_path, log, monkeypatch):
    sweep(logged(2), out=tmp_path / "out")
    monkeypatch.setattr("npusim.fingerprints.specs.simulator_digest", lambda: "edited")
    sweep(logged(2), out=tmp_path / "out")
    assert numbers(log) == [0, 1, 0, 1]


@pytest.mark.parametrize("library", ["onnxruntime", "ai_edge_litert", "torchmetrics", "pytest"])
def test_an_upgraded_library_runs_everything_again(library, tmp_path, log, upgrade):
    sweep(logged(1), out=tmp_path / "out")
    upgrade(library)
    sweep(logged(1), out=tmp_path / "out")
    assert numbers(log) == ([0] if library == "pytest" else [0, 0])


def test_an_upgraded_library_starts_a_campaign_again(tmp_path, monkeypatch, upgrade):
    monkeypatch.setenv("NPUSIM_CACHE", str(tmp_path))
    monkeypatch.setattr("npusim.accuracy.cache._WORTH_KEEPING_S", 0)
    Journal("study", tuple).keep("lot", pd.DataFrame({"wrong": [1]}))
    assert Journal("study", tuple).finished("lot") is not None
    upgrade("onnxruntime")
    assert Journal("study", tuple).finished("lot") is None


def test_an_edited_plug_in_file_starts_a_campaign_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUSIM_CACHE", str(tmp_path))
    monkeypatch.setattr("npusim.accuracy.cache._WORTH_KEEPING_S", 0)
    (plugin := tmp_path / "mine.py").write_text("import my_limits")
    (beside := tmp_path / "my_limits.py").write_text("LIMIT = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("npusim.base.plugin_files.loaded", {plugin: set()})
    Journal("study", tuple).keep("piece", pd.DataFrame({"wrong": [1]}))
    assert Journal("study", tuple).finished("piece") is not None
    beside.write_text("LIMIT = 2")
    assert Journal("study", tuple).finished("piece") is None


FILES = {
    "net.csv": (TRACE, TRACE.replace("128", "512")),
    "base.yaml": ("base: tpu-v1\nclock: 1 GHz", "base: tpu-v1\nclock: 2 GHz"),
    "energy.yaml": ("dram_byte: 1 pJ", "dram_byte: 2 pJ"),
    "map.csv": ("0,0\n0,0.001\n", "0,0\n0,0.002\n"),
    "arrivals.csv": ("time_s\n0\n0.1\n", "time_s\n0\n0.2\n"),
}


@pytest.mark.parametrize("edited", FILES)
def test_an_edited_file_is_never_answered_from_old_results(edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (text, _) in FILES.items():
        (tmp_path / name).write_text(text)
    npu = {"base": "base.yaml", "energy": "energy.yaml", "faults": {"rate": "map.csv"}}
    stream = {"model": "net.csv", "arrivals": {"kind": "trace", "file": "arrivals.csv"}}
    study = {"npu": npu | {"array": {"rows": 2, "cols": 2}}, "streams": [stream]}
    before = sweep(study, {"seed": [0]}, out="out")
    (tmp_path / edited).write_text(FILES[edited][1])
    after = sweep(study, {"seed": [0]}, out="out")
    assert not after.equals(before)
    pd.testing.assert_frame_equal(after, sweep(study, {"seed": [0]}))


def test_a_file_that_changes_midway_stops_the_sweep(tmp_path):
    (trace := tmp_path / "net.csv").write_text(TRACE)

    class Edits(npusim.Scheduler):
        kind: str = "edits"

        def choose(self, snapshot):
            trace.write_text(TRACE + "c,1,1,1\n")
            return snapshot.ready[0]

    with pytest.raises(npusim.InputError, match="changed while it was in use"):
        sweep({"streams": [trace], "scheduler": Edits(), "requests": 1}, {"seed": [0, 1]})


def test_a_plug_ins_digest_follows_its_code_and_globals():
    source = (
        "import npusim\nAT = 0\ndef pick(ready): return ready[AT]\n"
        "class Mine(npusim.Scheduler):\n    kind: str = 'mine'\n    _seen: list = []\n"
        "    def choose(self, snapshot): return pick(snapshot.ready)\n"
    )

    def digest_of(text):
        exec(text, namespace := {"__name__": "__main__"})
        return object_digest(namespace["Mine"])

    assert digest_of(source) == digest_of("\n\nUNUSED = 1\n" + source)
    for old, new in [("AT = 0", "AT = -1"), ("[AT]", "[-AT]"), ("snapshot.ready", "snapshot.x")]:
        assert digest_of(source.replace(old, new)) != digest_of(source)


@pytest.mark.parametrize("home", ["project", "site-packages"])
@pytest.mark.parametrize(
    ("top", "body"),
    [("from . import deep", "deep.PICK"), ("", "from .deep import PICK"), ("", "import mine.deep")],
)
def test_a_plug_ins_digest_follows_its_other_modules(home, top, body, tmp_path, monkeypatch):
    (package := tmp_path / home / "mine").mkdir(parents=True)
    (package / "__init__.py").write_text(f"{top}\nclass Mine:\n def choose(self):\n  {body}\n")
    (package / "deep.py").write_text("from my_settings import PICK\n")
    (settings := package.with_name("my_settings.py")).write_text("PICK = 0\n")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def digest_now():
        with patch.dict(sys.modules):
            return object_digest(import_module("mine").Mine)

    first = digest_now()
    assert digest_now() == first
    (settings if home == "project" else package / "deep.py").write_text("PICK = -1\n")
    assert digest_now() != first


def test_a_value_that_a_script_sets_in_its_own_module_counts():
    settings = ModuleType("not_imported")
    exec("def choose(): return settings.PICK", scope := {"settings": settings, "__name__": "x"})
    digests = []
    for settings.PICK in (0, 1, 0):
        digests.append(object_digest(scope["choose"]))
    assert digests[0] == digests[2] != digests[1]


def test_a_folder_in_use_is_refused_and_left_alone(tmp_path, log):
    sweep(logged(2), out=tmp_path)
    table = (tmp_path / "points.csv").read_bytes()
    with locked(tmp_path), pytest.raises(npusim.InputError, match="another sweep"):
        sweep(logged(3), out=tmp_path)
    assert (tmp_path / "points.csv").read_bytes() == table and numbers(log) == [0, 1]


def test_a_damaged_store_is_made_again_and_gives_no_wrong_figure(tmp_path, log):
    expected = sweep(logged(3), out=tmp_path)
    whole = (store := tmp_path / "points.sqlite").read_bytes()
    random, used = Random(0), [at for at, byte in enumerate(whole) if byte]
    flips = [*range(16, 24), *random.sample(used, 20), whole.index(b'"ncf"') - 3]
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in flips]
    for content in (*damaged, whole[:5000], b"not a database" * 9, b""):
        store.write_bytes(content)
        pd.testing.assert_frame_equal(sweep(logged(3), out=tmp_path), expected)
    ran = len(runs(log))
    sweep(logged(3), out=tmp_path)
    assert len(runs(log)) == ran > 3


@pytest.mark.parametrize("name", ["sweep.json", "points.csv"])
def test_a_damaged_table_or_description_is_written_again(name, tmp_path, log):
    sweep(logged(2), out=tmp_path)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[:40])
    sweep(logged(2), out=tmp_path)
    assert (tmp_path / name).read_bytes() == whole and numbers(log) == [0, 1]


def test_a_file_that_a_users_code_opens_counts(tmp_path, log):
    (table := tmp_path / "copies.txt").write_text("2")

    class Again(npusim.Protection):
        kind: str = "again"

        def rewrite(self, plan, target, decoding):
            return plan._replace(steps=plan.steps * int(table.read_text()))

    study = logged(1) | {"streams": [{"model": "ncf", "protections": [Again()]}]}
    twice, _ = (sweep(study, out=tmp_path / "out")["tasks"].item() for _ in "12")
    assert numbers(log) == [0]
    table.write_text("3")
    assert sweep(study, out=tmp_path / "out")["tasks"].item() > twice


@pytest.mark.parametrize(
    ("named", "brought"),
    [
        ("m/config.json", "m/generation_config.json"),
        ("m/config.json", "m/model.safetensors.index.json"),
        ("m/config.json", "m/special_tokens_map.json"),
        ("m/config.json", "m/spiece.model"),
        ("m", "elsewhere/cat.png"),
        ("die-{chip}/map.json", "die-3/map.json"),
    ],
)
def test_files_that_an_input_brings_count_and_travel(named, brought, tmp_path):
    for name in ("m/config.json", "elsewhere/dog.png", brought):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("old")
    (tmp_path / "m" / "linked").symlink_to(tmp_path / "elsewhere")
    before = Input(tmp_path / named).digest
    (tmp_path / brought).write_text("new")
    assert Input(tmp_path / named).digest != before
    assert b"new" in Input(tmp_path / named).carried().files.values()


@pytest.mark.parametrize(
    ("data", "text", "listed"),
    [
        ("annotations/instances_val.json", '{"images": [{"file_name": "a.png"}]}', "val/a.png"),
        ("tables/clips.csv", "audio,label\n../clips/a.wav,yes\n", "clips/a.wav"),
    ],
)
def test_files_that_a_data_set_lists_count_and_travel(data, text, listed, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    for name in (data, listed):
        (file := tmp_path / "set" / name).parent.mkdir(parents=True)
        file.write_text(text)
    stream = {"model": "digits-cnn", "accuracy": {"data": (path := tmp_path / "set" / data)}}
    study = validate(npusim.Study, {"streams": [stream]})
    before = identity.Identities().names(study).point
    file.write_text("new")
    identities = identity.Identities()
    assert identities.names(study).point != before
    (copy,) = listed_files(identities.input(path).carried().unload(tmp_path / "worker"))
    assert copy.is_relative_to(tmp_path / "worker") and copy.read_text() == "new"
    monkeypatch.setattr("npusim.fingerprints.inputs.MAX_CARRIED_FILES", 1)
    assert Input(path, listed_files(path)).carried().unload(tmp_path / "other") == path


def test_an_onnx_models_external_data_counts(tmp_path):
    for rows in (2, 50):
        study = {"streams": [split_onnx(tmp_path, rows)], "requests": 1}
        expected = npusim.layers(split_onnx(tmp_path / str(rows), rows))["macs"].sum()
        assert expected == rows * 16 * 16
        point = sweep(study, {"seed": [0]}, out=tmp_path / "out").iloc[0]
        fresh = sweep(study | {"streams": [tmp_path / str(rows) / "net.onnx"]}, {"seed": [0]})
        assert point["energy_j"] == fresh["energy_j"].item()


def test_an_onnx_graph_travels_without_weights_that_are_too_large(tmp_path, monkeypatch):
    model = split_onnx(tmp_path / "here", 2)
    monkeypatch.setattr("npusim.fingerprints.inputs.MAX_CARRIED_BYTES", 1000)
    carried = Input(model).carried()
    assert carried.unload(tmp_path / "worker") == model  # on a shared disk
    model.unlink()
    assert carried.unload(tmp_path / "worker").is_file()


def test_a_worker_with_another_revision_of_a_hub_model_gives_no_figures(monkeypatch):
    monkeypatch.setattr(identity, "hub_revision", lambda _: "ours")
    monkeypatch.setattr("npusim.explore.execution.evaluation.hub_revision", lambda _: "theirs")
    assert "revision theirs" in sweep({"streams": ["ncf"]}, {"seed": [0]})["error"].item()


def test_an_attribute_that_is_no_field_counts(tmp_path, log):
    for limit in (1, 1, 2):
        vars((study := logged(1))["scheduler"])["limit"] = limit
        sweep(study | {"sweep": {"seed": [0]}}, out=tmp_path / "out")
    assert numbers(log) == [0, 0]


@pytest.mark.parametrize("damage", [b"", b'{"model_type": "gp', b"\xff\0"])
def test_a_damaged_config_in_the_hubs_cache_is_fetched_again(damage, tmp_path, monkeypatch):
    (cached := tmp_path / "config.json").write_bytes(damage)

    def download(name, file, force_download=False, revision=None):
        if force_download and revision == tmp_path.name:
            cached.write_text('{"model_type": "gpt2"}')
        return str(cached)

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(cached))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert find_config(f"owner/{tmp_path.name}").values == {"model_type": "gpt2"}
