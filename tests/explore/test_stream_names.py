"""Settings, swept keys and a search's figures may name a stream in place of its number."""

import pytest
import toy
from sweep_studies import sweep

import npusim
from npusim.report.plotting.sweep_axes import column_title
from npusim.study.loading import open_study

STUDY = {
    "streams": [toy.stream(name, [toy.gemm("a", 96, 200, 300)]) for name in ("det", "v1.5")],
    "requests": 1,
}


def test_every_name_in_a_summary_sets_its_own_stream(tmp_path):
    (trace := tmp_path / "my.net.csv").write_text("name,m,n,k\na,8,8,8\n")
    streams = ["ncf", {"model": "ncf", "name": "ncf.big"}, "ncf", {"model": str(trace)}]
    study = {"streams": streams, "requests": 1}
    for at, each in enumerate(npusim.run(study).summary["streams"]):
        after = npusim.run(study, {f"streams.{each['name']}.batch": 2}).summary["streams"]
        assert [x["batch"] for x in after] == [1 + (place == at) for place in range(4)]


@pytest.mark.parametrize(
    "key, message",
    [("streams.dett.batch", "did you mean 'det'"), ("streams.batch", "name an item")],
)
def test_an_unknown_stream_is_refused(key, message):
    with pytest.raises(npusim.InputError, match=message):
        open_study(STUDY, {key: 2})


def test_a_sweep_varies_the_named_stream():
    keys = {"streams.v1.5.batch": [1, 3], "streams.det.deadline": ["1 ms", "2 ms"]}
    points = sweep(STUDY, keys)
    assert points["streams.v1.5.batch"].tolist() == points["streams.1.batch"].tolist()
    assert set(points["streams.1.batch"]) == {1, 3} and set(points["streams.0.batch"]) == {1}
    assert column_title(points, "streams.det.deadline") == "det: deadline"


@pytest.mark.parametrize(
    "keys, settings, message",
    [
        ({"streams.det.batch": [1, 2], "streams.0.batch": [3]}, {}, "given twice"),
        ({"streams.0.batch": [1, 2]}, {"streams.det.batch": 2}, "both set and varied"),
        ({"streams.det.batch": [1], "streams": [["ncf"]]}, {}, "give the stream's place"),
        ({"streams.det.batch": [0]}, {}, r"sweep\.streams\.det\.batch: must be"),
    ],
)
def test_a_name_hides_no_clash(keys, settings, message):
    with pytest.raises(npusim.InputError, match=message):
        sweep(STUDY, keys, settings=settings)


def test_a_search_aims_at_the_named_stream():
    pytest.importorskip("optuna")

    def search(stream, figure="latency_mean_s"):
        goal = {"minimize": f"streams.{stream}.{figure}", "space": {"streams.det.batch": [1, 2, 9]}}
        goal |= {"maximize": "streams.0.batch"}
        goal |= {"constraints": {f"streams.{stream}.batch": {"max": 2}}}
        return npusim.search(STUDY | {"search": goal}, jobs=1)

    named, numbered = search("det"), search(0)
    assert named[numbered.columns].equals(numbered)
    assert named["streams.det.latency_mean_s"].equals(named["streams.0.latency_mean_s"])
    assert sorted(named["feasible"]) == [False, True, True]
    with pytest.raises(npusim.InputError, match="did you mean 'latency_mean_s'"):
        search("det", "latency_men_s")
    with pytest.raises(npusim.InputError, match="choose from"):
        search("det", "colour")
