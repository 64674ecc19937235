import json
import sys
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from sweep_studies import PLUGIN_FILE, TRACE

import npusim
from npusim import registry
from npusim.base import plugin_files
from npusim.cli.app import build_app
from npusim.cli.main import main

STUDY = {"streams": [{"model": "net.csv", "protections": "again"}], "requests": 1}


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command, and then forgets its plug-ins as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine").mkdir()
    Path("mine/again.py").write_text(PLUGIN_FILE)
    Path("mine/beside.py").write_text("COPIES = 2")
    Path("net.csv").write_text(TRACE)
    Path("s.yaml").write_text(json.dumps(STUDY | {"sweep": {"seed": [0, 1]}}))

    def run(command):
        with (
            patch.dict(registry._registered["protections"]),
            patch.dict(registry._registered["components"]),
            patch.dict(plugin_files.loaded),
            patch.object(sys, "path", [*sys.path]),
            pytest.raises(SystemExit) as ended,
        ):
            main(command.split())
        sys.modules.pop("beside", None)
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_every_command_takes_it(cli):
    for command in build_app().registered_commands:
        assert "--plugin FILE.py" in cli(f"{command.name} --help")[1]
    assert "Runs each layer several times." in cli("list --plugin mine/again.py")[1]


def test_results_open_without_the_plug_in(cli):
    assert cli("run s.yaml --out out --plugin mine/again.py --plugin mine/beside.py")[0] == 0
    assert cli("report out")[0] == 0 and "could not be" not in Path("out/report.html").read_text()
    assert npusim.load("out").study["streams"][0]["protections"][0]["kind"] == "again"
    status, text = cli("run out/study.yaml --json")
    assert status == 2 and "unknown protection 'again'" in text


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("again.py", PLUGIN_FILE.replace("return beside.COPIES", "return 3")),
        ("beside.py", "COPIES = 3"),
        ("copies.txt", "3"),
    ],
)
def test_a_change_runs_the_points_again(cli, file, text):
    Path("mine/copies.txt").write_text("2")
    reads = (
        "import pathlib\nCOPIES = int(pathlib.Path(__file__).with_name('copies.txt').read_text())"
    )
    Path("mine/beside.py").write_text(reads)
    command = "sweep s.yaml --out out --no-report --plugin mine/again.py --jobs"
    assert "2 new runs" in cli(f"{command} 1")[1] and "0 new runs" in cli(f"{command} 1")[1]
    twice = pd.read_csv("out/points.csv")["energy.arithmetic_j"]
    Path("mine", file).write_text(text)
    assert "2 new runs" in cli(f"{command} {2 if file == 'again.py' else 1}")[1]
    thrice = pd.read_csv("out/points.csv")["energy.arithmetic_j"]
    assert (thrice / twice).tolist() == pytest.approx([1.5, 1.5])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@cache", "@cache)", "again.py, line 6: SyntaxError"),
        ("import beside", "import absent", "again.py, line 3: ModuleNotFoundError"),
        ("import beside", "raise SystemExit", "again.py, line 3: SystemExit"),
        ('"again"', '"tmr"', "again.py, line 10: Again needs a name of its own"),
        ("beside.COPIES", "1 // 0", "again.py, line 8: ZeroDivisionError"),
        ("import", "\0", "again.py: this is not Python"),
    ],
)
@pytest.mark.parametrize("command", ["run s.yaml", "sweep s.yaml --out o --no-report -j 1"])
def test_an_error_gives_its_line(cli, command, old, new, message):
    Path("mine/again.py").write_text(PLUGIN_FILE.replace(old, new))
    status, text = cli(f"{command} --plugin mine/again.py")
    assert status == 2 and message in text and "Traceback" not in text


def test_a_component_reaches_workers_and_its_error_gives_its_line(cli):
    Path("slow.py").write_text(
        "import npusim\n@npusim.register\nclass Slow(npusim.Component):\n"
        "    kind: str = 'slow'\n    share: int = 1\n    def serve(self, env, op):\n"
        "        yield env.timeout(4 * op.duration_ps // self.share)\n"
    )
    sweep = {"npu.dram.model": [{"kind": "slow", "share": share} for share in (4, 1, 0)]}
    Path("s.yaml").write_text(json.dumps(STUDY | {"streams": ["net.csv"], "sweep": sweep}))
    text = cli("sweep s.yaml --out out --no-report --plugin slow.py -j 2")[1]
    usual, slow, _ = pd.read_csv("out/points.csv")["makespan_s"]
    assert slow > usual and "slow.py, line 7: ZeroDivisionError" in text
    assert "slow" in cli("list --plugin slow.py")[1].partition("Components")[2]


def test_a_missing_file_is_refused(cli):
    assert cli("list --plugin no.py") == (
        2,
        "npusim: no.py: can't read it: No such file or directory\n",
    )
