"""Bad studies name the file, the line, the key and the cause."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import npusim
from npusim.base import units
from npusim.base.spec import validate
from npusim.hardware.presets import preset_names, resolve_npu
from npusim.study.loading import examples, open_study

ONE = "streams:\n  - model: ncf\n"
BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
BAD = [
    (ONE + "shceduler: fair\n", 3, "did you mean 'scheduler'"),
    (ONE + "seed: 1\nseed: 2\n", 4, "duplicate key"),
    (ONE + "scheduler: layerwever\n", 3, "did you mean 'layerweaver'"),
    (ONE + "scheduler:\n  kind: ai-mt\n  backlgo: 0.1\n", 5, "did you mean 'backlog'"),
    (ONE + "duration: 5\n", 3, "needs a unit"),
    (ONE + "duration: -5 ms\n", 3, "negative"),
    (ONE + "duration: 1e9 s\n", 3, "limit"),
    (ONE + "duration: 1e5 s\n", 3, "limit"),
    (ONE + "requests: true\n", 3, "expected a number"),
    (ONE + "npu: tpu-v44\n", 3, "did you mean 'tpu-v4'"),
    (ONE + "npu: mine.yaml\n", 3, "no such file"),
    (ONE + "npu:\n  base: tpu-v1\n  buffer:\n    weights: 48 Mb\n", 6, "wrong unit"),
    (ONE + "npu:\n  base: tpu-v1\n  buffer: {weights: inf B}\n", 5, "not finite"),
    (ONE + "npu:\n  base: tpu-v1\n  clock: 1,5 GHz\n", 5, "comma"),
    (ONE + "npu:\n  base: tpu-v4\n  buffer: {weights: 4 MB}\n", 5, "one `shared` buffer"),
    (ONE + "npu:\n  base: tpu-v1\n  array: {rows: 100000, cols: 100000}\n", 5, "limit"),
    (ONE + "  - model: resnet5O\n", 3, "did you mean 'resnet50'"),
    (ONE + "  - model: gone.csv\n", 3, "no such file"),
    (ONE + "    batch: 0\n", 3, "streams.0.batch"),
    (ONE + "seed: !!python/object/apply:os.getpid []\n", 3, "bad YAML"),
    ("streams: " + "[" * 1000, 1, "limit"),
    ("streams: &loop [*loop]", 1, "limit"),
    (BOMB, 14, "limit"),
    ("- just a list\n", 1, "expected the keys"),
]


@pytest.mark.parametrize(("text", "line", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_study_is_explained(tmp_path, text, line, cause):
    path = tmp_path / "study.yaml"
    path.write_text(text)
    with pytest.raises(npusim.InputError) as caught:
        npusim.run(path)
    assert str(caught.value).startswith(f"{path}, line {line}: ")
    assert cause in str(caught.value)


def test_an_error_in_an_npu_file_names_that_file(tmp_path):
    (tmp_path / "chip.yaml").write_text("base: tpu-v1\nclock: 3 GB\n")
    (tmp_path / "study.yaml").write_text(ONE + "npu: chip.yaml\n")
    with pytest.raises(npusim.InputError, match=r"chip\.yaml, line 2: clock"):
        npusim.run(tmp_path / "study.yaml")


def test_a_setting_is_not_blamed_on_the_file():
    with pytest.raises(npusim.InputError, match=r"^streams\.1\.seq: "):
        npusim.run("weave", {"streams.1.seq": -1})


def test_settings_reach_inside_short_forms():
    study = {"npu": "tpu-v1", "streams": ["ncf", "ncf"], "scheduler": "ai-mt", "duration": "1 s"}
    settings = {"npu.clock": "1 GHz", "streams.*.batch": 2, "scheduler.free": 0.1, "requests": 1}
    resolved = npusim.run(study, settings).study
    assert (resolved["npu"]["clock"], resolved["npu"]["array"]["rows"]) == ("1 GHz", 256)
    assert [stream["batch"] for stream in resolved["streams"]] == [2, 2]
    assert (resolved["scheduler"]["free"], resolved["duration"]) == (0.1, None)
    assert study["streams"] == ["ncf", "ncf"]


def test_an_energy_file_changes_only_what_it_names(tmp_path):
    (tmp_path / "energy.yaml").write_text("mac: {int8: 1 pJ}\n")
    energy = resolve_npu({"base": "tpu-v3", "energy": str(tmp_path / "energy.yaml")}).energy
    assert (energy.mac.int8, energy.mac.bf16) == (1e-12, 1.18e-12)


def test_a_stream_overrides_only_the_formats_that_it_names():
    study = {"npu": "tpu-v1", "streams": [{"model": "ncf", "formats": {"weights": "int4"}}]}
    result = npusim.run({**study, "requests": 1})
    assert result.study["streams"][0]["formats"] == {"weights": "int4"}
    assert npusim.run(result.study).summary == result.summary


@pytest.mark.parametrize("name", preset_names())
def test_each_preset_has_sources_and_runs(name):
    result = npusim.run({"npu": name, "streams": ["mobilenet-v2", "ncf"], "requests": 2})
    assert result.study["npu"]["sources"]
    assert [stream["completed"] for stream in result.summary["streams"]] == [2, 2]


@pytest.mark.parametrize("name", examples())
def test_each_example_is_valid_and_survives_being_resolved(name):
    document = open_study(name)
    with document.blamed():
        study = validate(npusim.Study, document.data)
    assert validate(npusim.Study, study.model_dump()) == study


@pytest.mark.parametrize(
    ("text", "unit", "amount"),
    [
        ("256 KB", "B", 256_000),
        ("2MiB", "B", 2**21),
        ("225 GB/s", "B/s", 225e9),
        ("300/s", "/s", 300),
        ("5 µs", "s", 5e-6),
        ("2 min", "s", 120),
        (0, "s", 0),
    ],
)
def test_quantities(text, unit, amount):
    assert units.parse(text, unit) == amount


@given(st.floats(1e-15, 1e18), st.sampled_from(["s", "Hz", "/s", "B/s", "J"]))
def test_a_written_quantity_reads_back_exactly(amount, unit):
    assert units.parse(units.exact(amount, unit), unit) == amount


def test_a_study_object_runs_and_takes_settings():
    stream = {"model": "ncf", "deadline": "1 ms"}
    scheduler = {"kind": "fair", "planning_time": "1 ns"}
    study = npusim.Study(streams=[stream], scheduler=scheduler, duration="2 ms")
    resolved = npusim.run(study, {"streams.0.batch": 2, "scheduler.window": 64}).study
    assert (resolved["duration"], resolved["streams"][0]["deadline"]) == ("2 ms", "1 ms")
    assert (resolved["scheduler"]["planning_time"], resolved["scheduler"]["window"]) == ("1 ns", 64)
