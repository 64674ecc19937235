"""Ctrl-C and a full disk end a command cleanly, and cost nothing that was there before."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from sweep_studies import TRACE, python, sweep, wait_for

import npusim
from npusim.base import storage
from npusim.cli.main import main

resource = pytest.importorskip("resource", reason="needs POSIX limits and signals")

PROGRAM = "from npusim.cli.main import main; main()"
SERVED = {"streams": [{"model": "net.csv", "name": "007"}], "requests": 20}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.csv").write_text(TRACE)


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if ".sqlite" not in path.name)
    return {path.name: path.is_file() and path.read_bytes() for path in paths}


@contextmanager
def files_of_at_most(size_bytes):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def started(program, *arguments, **options):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"stderr": subprocess.PIPE, "preexec_fn": as_in_a_terminal, **options}
    return python("-c", program, *arguments, start_new_session=True, **options)


def test_ctrl_c_at_any_step_of_a_write_leaves_the_old_files_or_the_new():
    old, new = {"a": b"old", "gone": b"old", "mark": b"old"}, {"a": b"new", "mark": b"new"}
    steps_left, seen = 0, []

    def interrupt(frame, event, function):
        nonlocal steps_left
        if event == "c_return" and function in (os.mkdir, os.stat, os.replace, os.unlink, os.rmdir):
            steps_left -= 1
            if not steps_left:
                raise KeyboardInterrupt

    for steps in count(1):
        (folder := Path(str(steps))).mkdir()
        for name, content in old.items():
            (folder / name).write_bytes(content)
        steps_left = steps
        sys.setprofile(interrupt)
        with suppress(KeyboardInterrupt), storage.atomic_files(folder, list(old), "mark") as draft:
            for name in new:
                storage.write_text(draft / name, "new")
        sys.setprofile(None)
        if steps_left > 0:
            break
        seen.append(contents(folder))
    assert old in seen and new in seen and all(each in (old, new) for each in seen)


@pytest.mark.parametrize(
    "library",
    [
        "try: signal.raise_signal(2)\n    except BaseException: pass",
        "try: signal.raise_signal(2)\n    except BaseException: raise ImportError from None",
        "weakref.finalize(set(), signal.raise_signal, 15)",
        "try: signal.raise_signal(2)\n    finally: signal.raise_signal(2); open('clean', 'w')",
    ],
    ids=["swallowed", "disguised", "in a finaliser", "twice"],
)
def test_ctrl_c_gets_past_whatever_is_running(library):
    command = f"def command():\n    {library}\n    for _ in range(6000): time.sleep(0.01)\n"
    program = f"import signal, time, weakref, npusim.cli.list as cli\n{command}"
    with started(f"{program}cli.command = command\n{PROGRAM}", "list") as process:
        error = process.communicate(timeout=4)[1]
    assert (process.returncode, error) == (130, b"")
    assert Path("clean").exists() == ("clean" in library)


@pytest.mark.parametrize("before", ["", "import sys; sys.platform = 'other';"])
def test_ctrl_c_ends_a_sweeps_workers_as_they_start(before):
    """Elsewhere than on Linux, workers are new interpreters, which take a while."""
    Path("s.yaml").write_text("streams: [net.csv]\nsweep: {seed: {from: 1, to: 100000}}")
    program = (
        f"import npusim.workers.executor as e, filelock, loky, sqlite3;"
        f"{before} start = e._Process.load;"
        "e._Process.load = lambda *given: (open('started', 'w').close(), start(*given))[1];"
    )
    with started(program + PROGRAM, "sweep", "s.yaml", "--out", "out", "--jobs", "2") as process:
        wait_for(lambda: Path("started").exists() or process.poll() is not None)
        os.killpg(process.pid, signal.SIGINT)
        error = process.communicate(timeout=30)[1]  # an orphan would hold the pipe open
    assert (process.returncode, error) == (130, b"")
    assert not list(Path("out").glob(".npusim-*"))


def test_a_full_disk_leaves_a_sweeps_files_as_they_were():
    sweep(SERVED, {"seed": [0]}, out="out", report=True)
    before, clocks = contents("out"), {"npu.clock": ["1 MHz", "2 MHz"]}
    sweep(SERVED, clocks, out="other", report=True)
    size_bytes = Path("other/report.html").stat().st_size
    with files_of_at_most(size_bytes - 1), pytest.raises(npusim.InputError, match=r"out/report"):
        sweep(SERVED, clocks, out="out", report=True)
    assert contents("out") == before


def test_a_report_that_fails_leaves_the_sweeps_table(monkeypatch):
    monkeypatch.setattr("npusim.report.pages.sweep.sweep_page", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep(SERVED, {"seed": [0, 1]}, out="out", report=True)
    assert len(Path("out/points.csv").read_text().splitlines()) == 3


def test_capacitys_files_are_replaced_together_and_redrawn():
    npusim.capacity(SERVED, tolerance=0.5).save("out")
    before, other = contents("out"), npusim.capacity(SERVED, tolerance=0.5, slowdown=2)
    with files_of_at_most(10_000), pytest.raises(npusim.InputError, match=r"out/capacity\.html"):
        other.save("out", force=True)
    Path("out/capacity.html").unlink()
    with pytest.raises(SystemExit):
        main(["report", "out"])
    assert contents("out") == before and b">007<" in before["capacity.html"]


def test_a_failed_write_leaves_no_new_folder():
    with files_of_at_most(1), pytest.raises(npusim.InputError, match="can't write it"):
        storage.write_text("new/deeper/file", "too long")
    assert not Path("new").exists()


def test_only_a_plain_file_is_replaced():
    os.mkfifo("pipe")
    with pytest.raises(npusim.InputError, match="not a plain file"):
        storage.write_text("pipe", "text")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_is_cut_short_is_an_error(unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5));"
    with Path("out").open("w") as out, started(limit + PROGRAM, "--help", stdout=out) as process:
        error = process.communicate()[1]
    assert (process.returncode, error.count(b"\n")) == (1, 1)
