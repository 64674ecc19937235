import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from npusim.base.errors import InputError
from npusim.results.csv_files import read_csv, write_csv

TEXT = st.text("=+-@'\t\r\n ,\";a1.é模", max_size=5)


@given(st.lists(TEXT, min_size=1, max_size=6), TEXT.filter(bool))
@example(["007", "1e3", "NA", "None", "True", "nan", ""], "name")
def test_text_is_never_a_formula_and_reads_back(tmp_path, cells, heading):
    frame = pd.DataFrame({heading: cells, "kinds": pd.Categorical(cells), "number": -1.5})
    types = write_csv(path := tmp_path / "table.csv", frame)
    with path.open(newline="", encoding="utf-8") as file:
        written = [cell for row in csv.reader(file) for cell in row[:2]]
    assert len(written) == 2 * (len(cells) + 1)
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in written)
    assert read_csv(path, types).to_dict("list") == frame.to_dict("list")


def test_numbers_gaps_and_types_read_back_exactly(tmp_path):
    random, rows = np.random.default_rng(0), 20_003
    frame = pd.DataFrame(
        {
            "float": random.standard_normal(rows) * 10.0 ** random.integers(-30, 30, rows),
            "whole": random.integers(-(2**62), 2**62, rows),
            "flag": random.random(rows) < 0.5,
            "gappy": np.resize([np.nan, np.inf, 1.0], rows),
            "text": [None, "12", "-3"] * (rows // 3) + ["a", "b"],
        }
    )
    types = write_csv(path := tmp_path / "table.csv", frame)
    pd.testing.assert_frame_equal(read_csv(path, types), frame, check_exact=True)


@pytest.mark.parametrize("frame", [pd.DataFrame(), pd.DataFrame({"a": np.zeros(0)})])
def test_empty_tables_read_back(tmp_path, frame):
    back = read_csv(tmp_path / "empty.csv", write_csv(tmp_path / "empty.csv", frame))
    assert (back.empty, list(back)) == (True, list(frame))


@pytest.mark.parametrize("text", ["a\nx\n", "b\n1\n", ""])
def test_a_damaged_table_is_refused_by_name(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=r"table\.csv"):
        read_csv(tmp_path / "table.csv", {"a": "int64"})
