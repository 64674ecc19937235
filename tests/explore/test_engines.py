import json
import os
import signal
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from sweep_studies import PLUGIN_FILE, TRACE, logged, python, runs, split_onnx, sweep, wait_for

import npusim
from npusim.base.spec import validate
from npusim.explore.execution.evaluation import PointRun, PointRunner
from npusim.explore.execution.identity import Identities
from npusim.workers.shipping import Packer, run_packed

psutil = pytest.importorskip("psutil")

UNGUARDED = """
import sys, threading, npusim, pandas as pd

COPIES = 3

@npusim.register
class Last(npusim.Scheduler):
    kind: str = "last"
    def choose(self, snapshot):
        return snapshot.ready[-1]

@npusim.register
class Again(npusim.Protection):
    kind: str = "again"
    def rewrite(self, plan, target, decoding):
        return plan._replace(steps=plan.steps * COPIES)

print("started", flush=True)
study = {"streams": ["ncf", "ncf"], "requests": 2,
         "sweep": {"scheduler": ["fair", "last"], "streams.0.protections": [[], "again"]}}
one, forked = npusim.sweep(study, jobs=1), npusim.sweep(study, jobs=2)
threading.Thread(target=threading.Event().wait, daemon=True).start()  # as in a notebook
for other in (forked, npusim.sweep(study, jobs=2)):
    pd.testing.assert_frame_equal(one, other)
assert one["error"].isna().all() and one["tasks"].nunique() == 2
"""
KILLED = """
import sys, npusim
from sweep_studies import Logged, logged, sweep
npusim.register(Logged)
sweep(logged(12, sleep_s=0.05, fatal=[11]), out=sys.argv[1], jobs=2)
"""


def test_a_script_without_a_guard_runs_once_with_its_own_plug_ins(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    process = python(tmp_path / "script.py", stdout=-1, text=True)
    assert process.communicate()[0] == "started\n" and process.returncode == 0


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_killing_the_sweep_and_then_a_worker_loses_nothing(tmp_path, log):
    out = tmp_path / "out"
    with python("-c", KILLED, out) as process:
        wait_for(lambda: len(runs(log)) >= 5)
        process.kill()
    wait_for(lambda: all(is_gone(pid) for _, pid in runs(log)))
    with closing(sqlite3.connect(out / "points.sqlite")) as database:
        (saved,) = database.execute("SELECT count(*) FROM points").fetchone()
    started = len(runs(log))
    assert 1 <= started - 4 <= saved < 12

    with python("-c", KILLED, out) as process:
        wait_for(lambda: len(runs(log)) > started)
        os.kill(runs(log)[started][1], signal.SIGKILL)
    assert process.returncode == 0
    again = Counter(number for number, _ in runs(log)[started:])
    assert len(again) == 12 - saved and again.pop(11) == 3
    assert sum(again.values()) <= len(again) + 1

    sweep(logged(11), out=tmp_path / "plain")
    *lines, last = (out / "points.csv").read_text().splitlines()
    assert lines == (tmp_path / "plain" / "points.csv").read_text().splitlines()
    assert "its worker died" in last


def test_a_worker_needs_no_shared_disk(tmp_path, monkeypatch):
    (trace := tmp_path / "net.csv").write_text(TRACE)
    (rates := tmp_path / "map.csv").write_text("0,0\n0,0.001\n")
    npu = {"base": "tpu-v1", "array": {"rows": 2, "cols": 2}, "faults": {"rate": rates}}
    study = validate(npusim.Study, {"npu": npu, "streams": [trace], "requests": 1})
    packer = Packer(PointRunner, identities := Identities(), carries_files=True)
    run = PointRun(study, identities.names(study), {})
    expected, packed = PointRunner({}).run(run), packer.pack([run])[0]
    trace.unlink()
    rates.unlink()
    monkeypatch.setenv("NPUSIM_QUIET", "1")
    assert run_packed(packed, packer.parcels, 1)[0] == [expected]
    run_packed(
        Packer(PointRunner, identities, carries_files=True).pack([])[0], {}, 1
    )  # which tidies up
    assert expected.row["streams.0.expected_hits_per_request"] > 0


def test_a_data_set_travels_too(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    np.savez(data := tmp_path / "d.npz", x=np.ones((4, 1, 8, 8), "f"), y=np.arange(4))
    stream = {"model": "digits-cnn", "accuracy": {"data": data, "samples": 4}}
    study = validate(npusim.Study, {"streams": [stream], "requests": 1})
    packer = Packer(PointRunner, identities := Identities(), carries_files=True)
    packed, _ = packer.pack([PointRun(study, identities.names(study), {})])
    data.unlink()
    monkeypatch.setenv("NPUSIM_QUIET", "1")
    ((outcome,), _) = run_packed(packed, packer.parcels, 1)
    run_packed(Packer(PointRunner, identities, carries_files=True).pack([])[0], {}, 1)
    assert outcome.row["streams.0.accuracy.clean"] in (0, 0.25)


def test_a_list_of_samples_travels_as_one_parcel(monkeypatch):
    pytest.importorskip("torch")
    data = [np.full((1, 8, 8), at, "f") for at in range(4)], [0, 1, 2, 3]
    stream = {"model": "digits-cnn", "accuracy": {"data": data, "samples": 4}}
    study = validate(npusim.Study, {"streams": [stream], "requests": 1})
    packer = Packer(PointRunner, identities := Identities(), carries_files=True)
    packed, needs = packer.pack([run := PointRun(study, identities.names(study), {})])
    monkeypatch.setenv("NPUSIM_QUIET", "1")
    ((outcome,), _) = run_packed(packed, packer.parcels, 1)
    assert len(needs) == 1 and outcome == PointRunner({}).run(run)
    assert "streams.0.accuracy.clean" in outcome.row


@pytest.fixture
def cluster(tmp_path, log):
    """A real scheduler and two worker processes, on loopback."""
    pytest.importorskip("distributed")
    file = tmp_path / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", file]
    worker = ["--nthreads", "1", "--no-nanny", "--local-directory", tmp_path]
    processes = [python("-m", "distributed.cli.dask_scheduler", *common, "--port", "0")]
    try:
        processes += [python("-m", "distributed.cli.dask_worker", *common, *worker) for _ in "ab"]
        wait_for(lambda: file.exists() and file.read_text().strip().endswith("}"))
        yield pd.read_json(file, typ="series")["address"]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_dask_gives_the_same_table_though_a_worker_is_killed(cluster, tmp_path, log):
    from distributed import Client

    (trace := tmp_path / "net.csv").write_text(TRACE)
    study = logged(16, sleep_s=0.3) | {"streams": [trace]}
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sweep, study, out=tmp_path / "dask", jobs=None, dask=cluster)
        wait_for(lambda: running.done() or len({pid for _, pid in runs(log)}) == 2)
        assert not running.done(), running.result()
        os.kill(runs(log)[-1][1], signal.SIGKILL)
        running.result()
    assert len(runs(log)) <= 16 + 2 and os.getpid() not in {pid for _, pid in runs(log)}
    sweep(logged(16) | {"streams": [trace]}, out=tmp_path / "one")
    tables = [(tmp_path / each / "points.csv").read_text() for each in ("dask", "one")]
    assert tables[0] == tables[1]


def test_dask_workers_get_each_version_of_a_model_and_a_plug_in(cluster, tmp_path):
    (tmp_path / "again.py").write_text(PLUGIN_FILE)
    study = {"streams": [{"model": "net.onnx", "protections": "again"}], "requests": 1}
    (tmp_path / "s.yaml").write_text(json.dumps(study | {"sweep": {"seed": [0, 1, 2]}}))
    command = ["sweep", tmp_path / "s.yaml", "--plugin", tmp_path / "again.py", "--no-report"]
    program = "import sys; from npusim.cli.main import main; main(sys.argv[1:])"
    energies = []
    for rows, copies in ((2, 1), (50, 1), (50, 2)):
        split_onnx(tmp_path, rows)
        (tmp_path / "beside.py").write_text(f"COPIES = {copies}")
        assert not python(
            "-c", program, *command, "--out", tmp_path / "o", "--dask", cluster
        ).wait()
        energies += set(pd.read_csv(tmp_path / "o" / "points.csv")["energy.arithmetic_j"])
    assert len(energies) == 3 and 0 < energies[0] < energies[1] < energies[2]


@pytest.mark.parametrize("options", [{"jobs": 0}, {"jobs": 10**6}, {"jobs": 2, "dask": object()}])
def test_bad_numbers_of_jobs_are_refused(options):
    with pytest.raises(npusim.InputError, match="jobs"):
        sweep(logged(1), **options)


def test_a_cluster_gives_a_runs_own_figures_on_each_die(tmp_path, monkeypatch):
    """Soft errors are tried on a healthy chip and without its ECC, beside the trials on the die."""
    pytest.importorskip("torch")
    dask = pytest.importorskip("distributed")
    monkeypatch.setenv("NPUSIM_QUIET", "1")
    np.savez(data := tmp_path / "d.npz", x=np.random.default_rng(0).random((8, 1, 8, 8), "f"))
    faults = [{"bits": "exponent", "rate": 1e-3}, {"site": "dram", "rate": 1e-4}]
    npu = {"base": "faws-gpu", "fit": 10, "vector": {"fit": 10}, "dram": {"ecc": "secded"}}
    stream = {"model": "digits-cnn", "accuracy": {"data": data, "trials": 12}}
    study = {"npu": npu | {"faults": faults}, "streams": [stream], "requests": 1, "chips": 2}
    here = npusim.run(study).summary
    with dask.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        assert npusim.run(study, dask=client).summary == here
