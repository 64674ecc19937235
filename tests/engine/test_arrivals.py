"""Arrival processes and recorded requests."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npusim
from npusim.base.errors import InputError
from npusim.base.spec import validate
from npusim.engine.state import NEVER
from npusim.serving.arrivals import Bursty, Constant, Offline, Poisson
from npusim.serving.request_trace import read_lengths, read_requests
from npusim.serving.service import Service

SEED = np.random.SeedSequence(1)
START = datetime(2023, 11, 30, 23, 59, 58, 250000)
ROWS = [(0, 374, 44), (1.5, 9, 2), (1.5, 396, 109), (45_001.000125, 879, 55)]


def gaps_s(process, count=200_000):
    return np.diff(process.timetable(SEED, count, NEVER).arrival_ps) / 1e12


def test_constant_arrivals_are_evenly_spaced_from_their_start():
    times_ps, goes_on = Constant(rate="3/s", start="1 s").timetable(SEED, None, 2 * 10**12)
    assert times_ps.tolist() == [10**12, 1_333_333_333_333, 1_666_666_666_667]
    assert goes_on


def test_poisson_gaps_are_exponential():
    gaps = gaps_s(Poisson(rate="50/s"))
    assert gaps.mean() == pytest.approx(0.02, rel=0.01)
    assert (gaps > 0.04).mean() == pytest.approx(np.exp(-2), rel=0.02)


def test_bursts_keep_the_mean_rate_and_have_the_variance_of_an_interrupted_process():
    gaps = gaps_s(Bursty(rate="50/s", peak=4, burst=10))
    assert gaps.mean() == pytest.approx(0.02, rel=0.03)
    assert gaps.var() / gaps.mean() ** 2 == pytest.approx(1 / 16 + 19 * 0.75**2, rel=0.05)


@pytest.mark.parametrize("process", [Poisson(rate="1e4/s"), Bursty(rate="1e4/s")])
def test_a_longer_run_begins_with_the_same_arrivals(process):
    short = process.timetable(SEED, None, 10**12).arrival_ps
    assert (process.timetable(SEED, 30_000, NEVER).arrival_ps[: len(short)] == short).all()


def test_offline_requests_all_come_at_once():
    assert Offline().timetable(SEED, 3, NEVER).arrival_ps.tolist() == [0, 0, 0]
    assert len(Offline(count=7).timetable(SEED, None, NEVER).arrival_ps) == 7


def test_settings_survive_being_saved(tmp_path):
    (file := tmp_path / "t.csv").write_text("time_s\n0\n")
    for arrivals in (
        {"rate": "3/s"},
        {"kind": "bursty", "rate": "3/min"},
        "offline",
        {"file": file},
    ):
        service = validate(Service, {"arrivals": arrivals, "batching": 4, "deadline": "3 ms"})
        assert validate(Service, service.model_dump()) == service


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"arrivals": {"kind": "poisson", "rate": "-3/s"}}, r"arrivals\.rate: '-3/s' is negative"),
        ({"arrivals": {"kind": "poisson", "rate": "0/s"}}, r"arrivals\.rate: .*greater than 0"),
        ({"arrivals": {"kind": "poisson", "rate": 3}}, "needs a unit"),
        ({"arrivals": "poisson"}, r"arrivals\.rate: this key is required"),
        ({"arrivals": {"kind": "poison", "rate": "3/s"}}, "did you mean 'poisson'"),
        ({"arrivals": {"rate": "1e12/s"}}, "requests in one stream is past the limit"),
        ({"arrivals": {"rate": "3/s"}, "concurrency": 65}, "concurrency: .*limit"),
        ({"queue_limit": 3}, "queue_limit: a closed loop"),
        ({"batching": "continuous"}, r"batching\.kind: this is for language models"),
        ({"token_deadline": "1 s"}, "token_deadline: this is for language models"),
        ({"deadline": "0 s"}, "deadline"),
    ],
)
def test_bad_settings_are_refused_by_key(keys, message):
    with pytest.raises(InputError, match=message):
        npusim.run({"streams": [{"model": "ncf", **keys}], "duration": "1 s"})


def test_arrivals_that_outlast_any_run_are_refused():
    with pytest.raises(InputError, match="limit"):
        npusim.run({"streams": [{"model": "ncf", "arrivals": {"rate": "1e-9/s"}}], "requests": 9})


def dated(spelling):
    return lambda seconds: (START + timedelta(seconds=seconds)).strftime(spelling)


def write(path, spell, header="TIMESTAMP,ContextTokens,GeneratedTokens", separator=",", rows=ROWS):
    lines = [header.split(","), *([spell(at), str(seq), str(new)] for at, seq, new in rows)]
    path.write_text("".join(separator.join(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize(
    "spelling",
    [
        {"spell": dated("%Y-%m-%d %H:%M:%S.%f0")},
        {"spell": dated("%Y-%m-%dT%H:%M:%S.%f+05:30"), "rows": ROWS[::-1]},
        {"spell": dated("%Y/%m/%d %H:%M:%S.%fZ"), "separator": "\t"},
        {"spell": dated("%m/%d/%Y %I:%M:%S.%f %p")},
        {"spell": dated("%d/%m/%y %H:%M:%S.%f"), "rows": ROWS[2:] + ROWS[:2]},
        {"spell": dated("%d.%m.%Y %H:%M:%S,%f"), "separator": ";"},
        {"spell": dated("%d-%b-%Y %H:%M:%S.%f")},
        {"spell": dated('"%B %d, %Y %H:%M:%S.%f"')},
        {"spell": lambda at: f"{1701388798.25 + at:.6f}"},
        {"spell": str, "header": "arrived_at,num_prefill_tokens,num_decode_tokens"},
        {"spell": str, "header": "Time,ISL,OSL"},
        {"spell": str, "header": "Time,tokens_in,tokens_out"},
        {"spell": str, "header": "Time,Input,Output"},
        {"spell": lambda at: f"{at * 1e3:.3f}", "header": "Time (ms),Prompt tokens,Output tokens"},
    ],
)
def test_spellings_separators_and_row_orders_read_alike(tmp_path, spelling):
    recorded = read_requests(write(tmp_path / "t.csv", **spelling))
    assert recorded.arrival_ps.tolist() == [0, 15 * 10**11, 15 * 10**11, 45_001_000_125_000_000]
    assert recorded.seq.tolist() == [374, 9, 396, 879]
    assert recorded.new_tokens.tolist() == [44, 2, 109, 55]


def test_a_bare_input_is_a_count_only_where_it_holds_numbers_and_has_no_rival(tmp_path):
    (path := tmp_path / "t.csv").write_text("time,input,output,output_len\n0,Hi,42,7\n")
    recorded = read_requests(path)
    assert (recorded.seq, recorded.new_tokens.tolist()) == (None, [7])
    path.write_text("Input,Output\n100,3\n")
    assert [each.tolist() for each in read_lengths(path)[1:3]] == [[100], [3]]
    path.write_text("id,Input,Output\n1,Hi,Hello\n")
    with pytest.raises(InputError, match="no column has counts"):
        read_lengths(path)


def test_an_ambiguous_date_matters_only_across_days(tmp_path):
    (path := tmp_path / "t.csv").write_text("time\n01/02/2024 10:00\n01/02/2024 10:01\n")
    assert read_requests(path).arrival_ps[1] == 60 * 10**12
    path.write_text("time\n01/02/2024 23:59\n02/02/2024 00:00\n")
    with pytest.raises(InputError, match=r"line 3.*day_first"):
        read_requests(path)
    assert read_requests(path, day_first=True).arrival_ps[1] == 60 * 10**12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("TIMESTAMP,ContextTokens\n", "no rows"),
        ("when,what\n1,2\n", "expected a header"),
        ("arrival_ms,time\n1000,15\n", "line 1: .*'time' and 'arrival_ms' could each give"),
        ("arrival,timestamp\n1,15\n", "line 1: .*'arrival' and 'timestamp' could each give"),
        ("time,seq,prompt_tokens\n1,1,15\n", "line 1: .*'seq' and 'prompt_tokens' could each"),
        ("time_s\n0.5\n#N/A\n2\n", "line 3: .*'#N/A' is not a number"),
        ("id,time,seq\nx,1,5\ny,2,6\nTotal,3,11\n", "line 4: a row of totals"),
        ("seq,new_tokens\n1,2\n", "line 1: .*the stream's `lengths`"),
        ("time\n2024-01-01 10:00Z\n2024-01-01 11:00\n", "line 3.*other rows have a time zone"),
        ("time\n1\n-2\n", "line 3.*negative"),
        ("time,seq\n1,5\n2,-5\n", "line 3: seq.*negative"),
        ("time,seq\n1,5\n2,\n", "line 3: seq.*empty"),
        ("time\n2024-01-01 10:00\nnow\n", "line 3.*not a date"),
        ("time\n15:46.7\n15:51.0\n", "line 2.*not a date"),
        ("time\n45246.76\n45246.77\n", "ambiguous; set arrivals.unit"),
        ("time\n1701388798250\n", "ambiguous; set arrivals.unit"),
        ("time\n13/01/2024 10:00\n01/13/2024 10:00\n", "line 3.*no one order"),
        ("time\n2024-01-01\n2025-01-01\n", "line 3.*limit"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, text, message):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        npusim.run({"streams": [{"model": "ncf", "arrivals": {"file": path}}]})


def test_a_unit_never_contradicts_the_header(tmp_path):
    (path := tmp_path / "t.csv").write_text("time_ms\n1\n")
    assert read_requests(path, "ms").arrival_ps.tolist() == [10**9]
    with pytest.raises(InputError, match="line 1: the header says ms"):
        read_requests(path, "s")


def test_a_given_order_of_day_and_month_is_never_swapped(tmp_path):
    (path := tmp_path / "t.csv").write_text("time\n12/01/2024 10:00\n13/01/2024 10:00\n")
    with pytest.raises(InputError, match=r"line 3.*with the month first"):
        read_requests(path, day_first=False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "time,prompt_length,target_length\n0,21,3\n0.25,9,5\n"),
        ("t.csv", "Arrival time (seconds);input_len;output_len\n0;21;3\n0,25;9;5\n"),
        (
            "t.jsonl",
            '{"arrival_time_ns": 0, "input_toks": 21, "output_toks": 3, "input_tok_ids": [7]}\n'
            '{"output_toks": 5, "input_toks": 9, "arrival_time_ns": 250000000}\n',
        ),
        (
            "t.json",
            '[{"time_ms": 250, "seq": 9, "new_tokens": 5},\n'
            '{"time_ms": 0, "seq": 21, "new_tokens": 3}]',
        ),
    ],
)
def test_other_simulators_requests_read(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    recorded = [each.tolist() for each in read_requests(tmp_path / name)[:3]]
    assert recorded == [[0, 25 * 10**10], [21, 9], [3, 5]]


@pytest.mark.parametrize(
    ("keys", "requests"),
    [
        ({"arrivals": "offline"}, None),
        ({"arrivals": {"kind": "poisson", "rate": "30/s"}}, 5),
        ({"arrivals": {"kind": "constant", "rate": "30/s"}, "batching": 4}, 5),
        ({"arrivals": {"kind": "bursty", "rate": "30/s"}}, 5),
        ({"arrivals": {"file": "times.csv"}}, None),
        ({}, 5),
        ({"concurrency": 2}, 5),
    ],
)
def test_a_file_of_lengths_goes_with_any_arrivals(tmp_path, monkeypatch, keys, requests):
    monkeypatch.chdir(tmp_path)
    Path("sizes.csv").write_text("num_prefill_tokens,num_decode_tokens\n21,3\n9,5\n")
    Path("times.csv").write_text("time_s\n0\n0,5\n")
    stream = {"model": "qwen2-1.5b", "lengths": "sizes.csv", **keys}
    result = npusim.run({"npu": "tpu-v4", "streams": [stream], "requests": requests})
    served = result.requests.sort_values("request")[["seq", "new_tokens"]].to_numpy().tolist()
    assert served == ([[21, 3], [9, 5]] * 3)[: requests or 2]
    assert validate(npusim.Study, result.study).streams[0].lengths.file.name == "sizes.csv"


def test_azures_trace_reads_as_it_is(shared_data):
    recorded = read_requests(shared_data / "arrivals" / "azure-llm-conv.csv")
    span = datetime(2023, 11, 16, 19, 14, 8, 402527) - datetime(2023, 11, 16, 18, 15, 46, 680590)
    assert recorded.arrival_ps[-1] == span // timedelta(microseconds=1) * 10**6
    assert (len(recorded.seq), recorded.seq[0], recorded.new_tokens[-1]) == (19_366, 374, 183)


def test_azures_trace_reads_alike_when_shuffled_and_respelt(shared_data, tmp_path):
    original = shared_data / "arrivals" / "azure-llm-conv.csv"
    table = pd.read_csv(original, parse_dates=["TIMESTAMP"]).sample(frac=1, random_state=0)
    table.to_csv(tmp_path / "t.csv", sep=";", index=False, date_format="%d.%m.%Y %H:%M:%S,%f")
    np.testing.assert_array_equal(
        read_requests(tmp_path / "t.csv")[:3], read_requests(original)[:3]
    )
