import csv
import json
import os
import signal
import subprocess
import sys
import time
from io import StringIO
from pathlib import Path

import pytest

import npusim
from npusim.cli.main import main
from npusim.study.result import Result

STUDY = "streams: [trace.csv]\nscheduler: fair\nrequests: 4\n"
PROGRAM = [sys.executable, "-c", "from npusim.cli.main import main; main()"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trace.csv").write_text("name,compute_us,weight_bytes\n=a,10,0\nb,30,0\n")
    Path("study.yaml").write_text(STUDY)


@pytest.fixture
def _no_drawing(monkeypatch):
    monkeypatch.setattr(Result, "save_report", lambda _, path: path.write_text("a page"))


@pytest.fixture
def call(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return stop.value.code, *capsys.readouterr()

    return call


def held():
    return sorted(path.name for path in Path().iterdir())


def test_json_is_the_summary_alone_and_writes_nothing(call):
    status, out, _ = call("run", "study.yaml", "--json", "--set", "requests=5")
    assert (status, held()) == (0, ["study.yaml", "trace.csv"])
    assert json.loads(out) == npusim.run("study.yaml", {"requests": 5}).summary
    assert json.loads(out)["makespan_s"] == pytest.approx(5 * 40e-6)


@pytest.mark.usefixtures("_no_drawing")
def test_each_run_gets_a_fresh_folder(call):
    for name in ("npusim-results", "npusim-results-2"):
        status, out, _ = call("run", "study.yaml")
        assert status == 0
        assert "STP 1.00 (upper bound 1.00)" in out
        assert Path(out.splitlines()[-1].removeprefix("Report: ")) == Path(name, "report.html")
        assert Path(name, "report.html").is_file()


@pytest.mark.usefixtures("_no_drawing")
def test_results_are_refused_before_the_run_and_replaced_only_when_forced(call):
    call("run", "study.yaml", "--out", "out")
    Path("out/notes.txt").write_text("mine")
    status, _, error = call("run", "missing.yaml", "--out", "out")
    assert status == 2
    assert "--force" in error
    assert call("run", "study.yaml", "--out", "out", "--force", "--set", "requests=9")[0] == 0
    assert len(npusim.load("out").requests) == 9
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("out", [".", "trace.csv", "trace.csv/under"])
def test_force_never_touches_what_is_not_results(call, out):
    status, _, error = call("run", "study.yaml", "--out", out, "--force")
    assert (status, held()) == (2, ["study.yaml", "trace.csv"])
    assert "npusim didn't write" in error or "is a file" in error


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (STUDY + "sede: 1\n", ["line 4", "'seed'"]),
        (STUDY + "requests: 5\n", ["line 4", "duplicate"]),
        (STUDY + "duration: 5 MB\n", ["line 4", "duration", "unit"]),
        (STUDY + "npu: {base: tpu-v2, buffer: {shared: -1 MB}}\n", ["line 4", "negative"]),
        (STUDY + "npu: {base: tpu-v2, clock: .inf}\n", ["line 4", "clock"]),
        (STUDY + "npu: tpu-v44\n", ["line 4", "'tpu-v4'"]),
        ("streams:\n  - model: resnet-50\n", ["line 2", "'resnet50'"]),
        ("streams:\n  - model: gone.csv\n", ["line 2", "gone.csv"]),
    ],
)
def test_bad_input_exits_2_with_its_place_and_writes_nothing(call, text, words):
    Path("study.yaml").write_text(text)
    status, out, error = call("run", "study.yaml", "--out", "deep/out")
    assert (status, out, held()) == (2, "", ["study.yaml", "trace.csv"])
    assert all(word in error for word in ["study.yaml", *words]), error


def test_a_garbled_row_names_its_own_file(call):
    Path("trace.csv").write_text("name,m,n,k\na,1,2,3\nb,1,x,3\n")
    status, _, error = call("run", "study.yaml")
    assert (status, held()) == (2, ["study.yaml", "trace.csv"])
    assert "trace.csv, line 3" in error


def test_report_redraws_the_same_page_and_exports_a_trace(call):
    call("run", "study.yaml", "--out", "out")
    page = Path("out/report.html").read_bytes()
    Path("out/report.html").unlink()
    Path("trace.csv").unlink()
    assert call("report", "out", "--trace", "all.json")[0] == 0
    assert Path("out/report.html").read_bytes() == page
    assert json.loads(Path("all.json").read_text())["traceEvents"]
    assert "--force" in call("report", "out", "--out", "study.yaml")[2]
    assert Path("study.yaml").read_text() == STUDY
    assert "not a results folder" in call("report", ".")[2]


def test_layers_has_totals_only_for_people(call):
    Path("gemms.csv").write_text("name,m,n,k\n=a,2,3,4\nb,5,6,7\n")
    status, out, _ = call("layers", "gemms.csv", "--csv", "--set", "batch=2")
    rows = list(csv.DictReader(StringIO(out)))
    assert status == 0
    assert [(row["name"], row["macs"], row["weight_bytes"]) for row in rows] == [
        ("'=a", "48", "24"),
        ("b", "420", "84"),
    ]
    assert call("layers", "gemms.csv")[1].splitlines()[-1].split()[:3] == ["total", "234", "108"]


def test_list_names_what_is_built_in(call):
    status, out, _ = call("list")
    assert status == 0
    assert {"weave", "tpu-v4", "resnet50,", "layerweaver", "tmr", "onnx"} <= set(out.split())


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & {"numpy", "pandas", "pydantic", "matplotlib", "rich"}


def test_a_closed_pipe_is_quiet_and_loses_no_results():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, "run", "study.yaml"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert b"Traceback" not in done.stderr
    assert b"Broken" not in done.stderr
    assert len(npusim.load("npusim-results").requests) == 4


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_while_writing_leaves_nothing():
    with subprocess.Popen(
        [*PROGRAM, "run", "study.yaml"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not list(Path().glob("npusim-results/*/draft/tasks.csv")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        error = process.communicate()[1]
    assert (process.returncode, held()) == (130, ["study.yaml", "trace.csv"])
    assert b"Traceback" not in error


@pytest.mark.parametrize("command", ["sweep", "search"])
def test_points_resume_in_a_folder_named_after_the_study(call, command):
    pytest.importorskip("optuna")
    goal = "search: {minimize: area_mm2, constraints: {npus: {max: 2}}}\n"
    Path("study.yaml").write_text(f"{STUDY}{goal}sweep: {{npu.array.rows: [8, 16]}}")
    for new_runs in (2, 0):
        status, out, _ = call(command, "study.yaml", "--jobs", "1", "--no-report")
        assert (status, f": {new_runs} new runs" in out) == (0, True)
    assert Path(f"study-{command}", "points.csv").exists()
    assert command == "sweep" or out.splitlines()[0].split()[-1] == "chips"


def test_layers_run_on_a_streams_own_units_and_refuse_protections():
    def cycles(**settings):
        return npusim.layers("resnet18", "tpu-v3", settings)["compute_cycles"].iloc[0]

    assert cycles(units=1) == cycles(**{"npu.array.units": 1}) > cycles()
    with pytest.raises(npusim.InputError, match="listed unprotected"):
        cycles(protections="tmr")
