"""Safety figures that were saved with an LFM of 100% still open, and give no verdict.

`safety-with-lfm/` holds what that version wrote, less the pages and the trace. Never edit it.
"""

import shutil
from pathlib import Path

import pytest

from npusim.cli.main import main


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("results", ["No verdict on an ASIL", "not assessed", "kept weights", "Exposure"]),
        ("plan", ["ASIL B", "That verdict", "dmr everywhere"]),
    ],
)
def test_the_report_is_drawn_again_without_its_verdict(tmp_path, name, words):
    folder = shutil.copytree(Path(__file__).parent / "safety-with-lfm" / name, tmp_path / name)
    with pytest.raises(SystemExit) as stop:
        main(["report", str(folder)])
    text = (folder / "report.html").read_text("utf-8")
    assert not stop.value.code and "could not be drawn" not in text and ">reached<" not in text
    assert [word for word in (*words, "run the study again", "<svg") if word not in text] == []
