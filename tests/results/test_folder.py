import errno
import json
from pathlib import Path

import pandas as pd
import pytest

import npusim
from npusim.base.errors import InputError
from npusim.results.folder import FORMAT_VERSION
from npusim.study.result import Result

STUDY = {
    "npu": "nvdla",
    "streams": [{"model": "ncf", "name": "=1+1"}, {"model": "ncf", "name": "007", "batch": 3}],
    "requests": 3,
}


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    monkeypatch.setattr(Result, "save_report", lambda _, path: path.write_text("a page"))


@pytest.fixture
def result():
    return npusim.run(STUDY)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_loads_as_it_was_and_runs_again(result, tmp_path):
    loaded = npusim.load(result.save(tmp_path / "out"))
    assert (loaded.summary, loaded.study) == (result.summary, result.study)
    assert list(loaded.tables) == list(result.tables)
    for name, table in result.tables.items():
        pd.testing.assert_frame_equal(loaded.tables[name], table, check_exact=True)
    assert npusim.run(tmp_path / "out" / "study.yaml").summary == result.summary
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert manifest["npusim_version"] == npusim.__version__


def test_an_added_table_keeps_its_index(result, tmp_path):
    result.tables.add("means", result.requests.groupby("stream", observed=True)["latency_s"].mean())
    assert npusim.load(result.save(tmp_path)).tables["means"]["stream"].tolist() == ["=1+1", "007"]


def test_a_newer_format_is_neither_read_nor_replaced(result, tmp_path):
    edit_manifest(result.save(tmp_path), format_version=FORMAT_VERSION + 1)
    with pytest.raises(InputError, match="upgrade"):
        npusim.load(tmp_path)
    with pytest.raises(InputError, match="upgrade"):
        result.save(tmp_path, force=True)


def test_force_drops_old_tables_and_keeps_users_files(result, tmp_path):
    older = npusim.run(STUDY)
    older.tables.add("extra", pd.DataFrame({"a": [1]}))
    older.save(tmp_path)
    (tmp_path / "mine.csv").write_text("mine")
    result.save(tmp_path, force=True)
    assert not (tmp_path / "extra.csv").exists()
    result.tables.add("mine", pd.DataFrame({"a": [1]}))
    before = contents(tmp_path)
    with pytest.raises(InputError, match="won't replace"):
        result.save(tmp_path, force=True)
    assert contents(tmp_path) == before
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_a_manifest_cannot_reach_outside_its_folder(result, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    edit_manifest(result.save(tmp_path / "out"), files=["../thesis.tex"])
    with pytest.raises(InputError, match="files of this folder"):
        result.save(tmp_path / "out", force=True)
    assert (tmp_path / "thesis.tex").exists()


@pytest.mark.parametrize("is_replacing", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_write_that_stops_changes_nothing(result, tmp_path, error, is_replacing):
    def stop():
        raise error

    if is_replacing:
        result.save(tmp_path / "out")
    before = contents(tmp_path)
    result.tables.add("last", stop)
    with pytest.raises((KeyboardInterrupt, InputError)):
        result.save(tmp_path / "out", force=True)
    assert contents(tmp_path) == before


def test_ctrl_c_between_renames_still_leaves_whole_results(result, tmp_path, monkeypatch):
    result.save(tmp_path)
    newer, replace, stops = npusim.run(STUDY, {"requests": 5}), Path.replace, ["requests.csv"]

    def interrupted_once(path, target):
        if target.parent == tmp_path and target.name in stops:
            stops.clear()
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        newer.save(tmp_path, force=True)
    loaded = npusim.load(tmp_path)
    assert (len(loaded.requests), loaded.summary) == (10, newer.summary)


@pytest.mark.parametrize("exists", [False, True])
def test_two_runs_aimed_at_one_folder_do_not_mix(result, tmp_path, exists):
    rival, out = npusim.run(STUDY, {"requests": 1}), tmp_path / "out"
    if exists:
        out.mkdir()
    result.tables.add("meanwhile", lambda: rival.save(out) and pd.DataFrame())
    with pytest.raises(InputError, match="name another"):
        result.save(out)
    assert npusim.load(out).summary == rival.summary


@pytest.mark.parametrize("name", ["manifest.json", "summary.json", "study.yaml"])
@pytest.mark.parametrize(
    "text", ["", "{}", "[1]", '{"npu": ', pytest.param("[" * 100_000, id="deep")]
)
def test_a_damaged_file_is_refused_by_name(result, tmp_path, name, text):
    (result.save(tmp_path) / name).write_text(text)
    with pytest.raises(InputError, match=name):
        npusim.load(tmp_path)
