"""What a run leaves when it is killed as it saves, and what the next run makes of that."""

import json
from pathlib import Path
from subprocess import PIPE

import pytest
from sweep_studies import python

from npusim.base import storage
from npusim.base.drafts import clear_abandoned
from npusim.results import folder as results

# Writes results of its own name, and stops for good after so many renames.
WRITER = """
import json, sys
from pathlib import Path
from npusim.results import folder as results

name, out, renames = sys.argv[1:]
real, left = Path.replace, int(renames)

def replace(path, target):
    global left
    if (left := left - 1) < 0:
        print(flush=True)
        sys.stdin.read()
    real(path, target)

Path.replace = replace
with results.writing(Path(out), force=True) as draft:
    for file in ("a.csv", "b.csv"):
        (draft / file).write_text(name)
    (draft / "manifest.json").write_text(json.dumps(results.manifest(["a.csv", "b.csv"], {})))
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stopped(name, out, renames=0):
    writer = python("-c", WRITER, name, out, renames, stdin=PIPE, stdout=PIPE)
    writer.stdout.readline()
    return writer


def kill(name, out, renames=0):
    with stopped(name, out, renames) as writer:
        writer.kill()
    assert scratch()


def scratch():
    return list(Path().rglob(".npusim-*"))


def contents(folder):
    return [Path(folder, name).read_text() for name in ("a.csv", "b.csv")]


def test_the_next_run_removes_a_killed_runs_draft_and_never_a_live_ones():
    with stopped("live", "other") as live:
        kill("killed", "out")
        assert len(scratch()) == 2
        results.check_destination(Path("out"), force=False)
        storage.write_text("notes.txt", "")
        assert len(scratch()) == 1
        live.stdin.close()
    assert (live.returncode, contents("other"), scratch()) == (0, ["live"] * 2, [])


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_results_that_were_half_replaced_are_made_whole(renames):
    with stopped("old", "out", renames=9):
        pass
    Path("out/mine.txt").write_text("kept")
    kill("new", "out", renames)
    assert results.check_destination(Path("out"), force=True) == ["a.csv", "b.csv", "manifest.json"]
    assert (contents("out"), Path("out/mine.txt").read_text()) == (["new"] * 2, "kept")
    assert not scratch()


def test_a_default_folder_that_holds_only_a_draft_is_used_again():
    Path("npusim-results/.npusim-0123456789ab/draft").mkdir(parents=True)
    with results.fresh_folder() as folder:
        assert (folder.name, scratch()) == ("npusim-results", [])


def test_a_draft_reaches_nothing_outside_its_folder():
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("kept")
    (draft := Path("out/.npusim-0123456789ab/draft")).mkdir(parents=True)
    (draft / "a.csv").touch()
    moves = {"new": ["a.csv"], "gone": ["../mine/notes.txt"]}
    (draft.parent / "moves.json").write_text(json.dumps(moves))
    Path("out/.npusim-ba9876543210").symlink_to("../mine")
    clear_abandoned(Path("out"))
    assert [each.name for each in Path("mine").iterdir()] == ["notes.txt"]
    assert not draft.exists()
