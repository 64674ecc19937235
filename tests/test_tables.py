import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npusim.base import tables
from npusim.base.errors import InputError
from npusim.base.tables import read_table
from npusim.hardware.fault_maps import read_map


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def save(text):
        path.write_bytes(text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "name,size,time_us\na,1024,1.5\nb,2,0.25\n",
        "\ufeffName;SIZE;Time (µs)\r\na;1024;1,5\r\nb;2;0,25\r\n",
        "name\tsize\ttime us\ra\t1 024\t1,5\rb\t2\t,25",
        "Run 3, Monday; draft\n\n,,\nname, size, time_us,\na, 1024, 1.5,\n,,,\nb, 2.0, 2.5e-1,\n",
        'sep=,\n"time_us","note","name","size"\n1.5,"x;\ny",a,"1,024"\n0.25,,b,2\n',
        "name;size;time_us\na;1.024;1,5\n# a comment\n####\nname;size;time_us\nb;2;0,25\n",
        "layer,\tsize,\ttime_us\na,\t1024,\t1.5\nb,\t2,\t0.25\n",
    ],
)
def test_every_way_to_save_a_table_reads_the_same(saved, text):
    table = read_table(saved(text), ["name", "size", "time_us"], aliases={"layer": "name"})
    assert table.texts("name") == ["a", "b"]
    assert table.numbers("size", whole=True).tolist() == [1024, 2]
    assert table.numbers("time_us").tolist() == [1.5, 0.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\na,b\n1,2\n\n3,x\n", "line 6: b: 'x' is not a number"),
        ('a,b\n"two\nlines",2\n3,-1\n', "line 4: b: '-1' is negative"),
        ("a,b\n1,nan\n", "line 2: b: 'nan' is not finite"),
        ("a,b\n1\n", "line 2: b: the cell is empty"),
        ("a,b\n1,2,5\n", "line 2: the row has 3 cells, its header 2"),
        ("a;b\n1;1,234\n", "line 2: b: '1,234' is ambiguous; write 1.2340 or 1234"),
        ("a;b\n1;1.000\n", "line 2: b: '1.000' is ambiguous"),
        ("a;b\n1;1,5\n1;2.5\n", "line 3: b: '2.5' has another decimal mark"),
        ("a,b,B\n1,2,3\n", "line 1: the header is ambiguous, as 'b' and 'B' could each give b"),
        ("title\na,c\n1,2\n", "line 2: the column 'b' is missing"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3: bad CSV"),
        ("a,b\n#1,2\n", "line 2: a row that starts with '#' is ambiguous"),
        ("a,b\n1,2\n#7,2024-01-01 10:00\n", "line 3: a row that starts with '#' is ambiguous"),
        *(
            (f"b\n1\n{shown}\n2\n".replace("b", "b,a", 1), "line 3: b: .* is not a number")
            for shown in (
                "#N/A",
                "#n/a",
                "#DIV/0!",
                "#NAME?",
                "#NV",
                "#ЗНАЧ!",
                "#####,",
                "#REF!,#REF!",
            )
        ),
        ("3,4\na,b\n1,2\n", "line 1: this looks like data, but is above the header"),
        ("a,b\n1,2\nb,a\n3,4\n", "line 3: this header differs from the first"),
        ("a,b\n", "line 1: there are no rows"),
        ("", "the file is empty"),
    ],
)
def test_an_error_names_the_line_the_column_and_the_cause(saved, text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read_table(saved(text), ["a", "b"]).numbers("b")


def test_other_cells_settle_an_ambiguous_number(saved):
    assert read_table(saved("a;b\n0,5;1,234\n"), ["b"]).numbers("b").tolist() == [1.234]
    assert read_table(saved("a;b\n0.5;1,234\n"), ["b"]).numbers("b").tolist() == [1234]


def test_a_default_fills_empty_cells_and_absent_columns(saved):
    table = read_table(saved("a,b\n1,\n2,7\n"), ["a"])
    assert table.numbers("b", whole=True, default=1).tolist() == [1, 7]
    assert table.numbers("c", default=0).tolist() == [0, 0]
    assert "B" in table and "c" not in table


@pytest.mark.parametrize(
    "text",
    ["0,0.5\n1e-6,1\n", "Die 7\n\n0;0,5;\n0,000001;1;\n", "# die 7\n0.0 0.5\n1e-6 1.0\n"],
)
def test_a_grid_reads_the_same_in_every_spelling(saved, text):
    assert read_map(saved(text), (1, 2, 2)).tolist() == [[[0, 0.5], [1e-6, 1]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,0\n1\n", "line 2: the row has 1 cells, and line 1 has 2"),
        ("0,0\n2,0\n", "line 2: cell 1: '2' is over 1"),
        ("r0,0,0\nr1,#N/A,#N/A\nr2,0,0\n", "line 2: cell 2: '#N/A' is not a number"),
        ("0,0\n#N/A,#N/A\n0,0\n", "line 2: cell 1: '#N/A' is not a number"),
        ("r0,0,0\nr1,0,0\nTotal,0,0\n", "shape is 3 × 2"),
        ("row 1,0,0\nrow 0,0,1\n", "line 1: the labels .* must count upwards"),
        ("c1,c0\n0,0\n0,1\n", "line 1: the labels .* must count upwards"),
    ],
)
def test_a_bad_grid_is_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_map(saved(text), (1, 2, 2))


@pytest.mark.parametrize(
    "text",
    [
        "b\n0,5\n1,25\n2\n",
        "Run 3, Monday\nB\r\n0,5\r\n# warm, at last\r\n1,250\r\n2\r\n",
        'b\n"0,5"\n"1,25"\n2\n',
        "b,\n0.5,\n1.25,\n2,\n",
        "b\na,b\nx,0.5\ny,1.25\nz,2\n",
        'Seed,7\na,b\n"#1",0.5\n"# two",1.25\nA, B\nz,2\n',
    ],
)
def test_the_header_decides_what_a_comma_is(saved, text):
    assert read_table(saved(text), ["b"]).numbers("b").tolist() == [0.5, 1.25, 2]


def test_plain_numbers_need_no_pandas(saved):
    program = (
        "import sys, npusim.study.api as api; api.list_layers(sys.argv[1], 'tpu-v1', None);"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, saved("m,n,k\n1,2,3\n")], check=True)


@pytest.mark.parametrize("limit", ["BYTES", "ROWS", "CELLS", "COLUMNS"])
def test_limits(saved, monkeypatch, limit):
    monkeypatch.setattr(tables, f"MAX_{limit}", 1)
    with pytest.raises(InputError, match="limit"):
        read_table(saved("a,b\n" + "1,2\n" * 9), ["a"])


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.floats(0, 1, allow_subnormal=False), min_size=2, max_size=2),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([",.", ";,", ";.", "\t,", "\t."]),
)
def test_numbers_come_back(saved, rows, marks):
    separator, decimal = marks
    lines = (separator.join(f"{x:.17e}".replace(".", decimal) for x in row) for row in rows)
    read = read_map(saved("\n".join(lines)), (1, len(rows), 2))
    np.testing.assert_allclose(read[0], rows, rtol=1e-15)


@settings(max_examples=150)
@given(st.text('ab019,;.\t \n\r"#-e\0', max_size=30))
def test_any_text_is_read_or_refused(saved, text):
    try:
        values = read_table(saved("a,b\n" + text), ["a", "b"]).numbers("b")
    except InputError as error:
        assert error.line
    else:
        assert len(values) and (values >= 0).all()


def test_decimal_commas_make_a_point_group_thousands_between_tabs_too(saved):
    table = read_table(saved("time\tbytes\n12,5\t64.000\n"), ["bytes"])
    assert table.numbers("bytes", whole=True).tolist() == [64_000]
