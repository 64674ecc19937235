import pytest

import npusim
from npusim.base.errors import InputError
from npusim.study import runner

QUICK = {"chips": 4, "streams.0.accuracy.samples": 100, "streams.0.accuracy.search_samples": 32}


@pytest.fixture(scope="module")
def result():
    return npusim.run("faws", QUICK)


def test_the_summary_is_the_tables_spread_and_yield(result):
    chips, summary = result.tables["chips"], result.summary["chips"]
    assert chips["chip"].tolist() == [0, 1, 2, 3]
    assert chips["expected_hits_per_request"].nunique() == 4
    assert chips["protected"][0] == result.summary["streams"][0]["accuracy"]["protected"]
    assert summary["yield"] == (chips["protected"] >= 0.95).mean()
    assert summary["yield_unprotected"] == (chips["unprotected"] >= 0.95).mean() < summary["yield"]
    spread = chips["unprotected"].agg(["min", "median", "max", "mean", "std"]).to_dict()
    assert summary["streams"][0]["unprotected"] == pytest.approx(spread)


def test_the_variants_of_the_die_agree_with_the_study(result):
    accuracy, by_rate = result.summary["streams"][0]["accuracy"], result.tables["accuracy_by_rate"]
    own = by_rate[by_rate["scale"] == 1].set_index("case")["accuracy"]
    assert own.to_dict() == {case: accuracy[case] for case in ("unprotected", "protected")}
    assert result.tables["accuracy_by_bit"].set_index("bit")["accuracy"].idxmin() == 30
    alone = npusim.run("faws", QUICK | {"chips": 1, "npu.faults.layers": "op"})
    by_layer = result.tables["accuracy_by_layer"].set_index("layer")["accuracy"]
    assert by_layer["op"] == alone.summary["streams"][0]["accuracy"]["unprotected"]


def test_the_report_has_the_fault_sections(result, tmp_path):
    result.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in ("Faulty PEs", "the one faulty bit", "After FAWS", "dies, from the worst"):
        assert text in page
    drawn = result.plot_die().axes[0].images[0].get_array()
    assert drawn.ravel().tolist() == result.tables["pes"]["rate"].tolist()


def test_dies_without_accuracy_differ_in_speed():
    result = npusim.run("dead-pes", {"chips": 3, "requests": 1, "streams.0.model": "resnet18"})
    assert result.tables["chips"]["latency_mean_s"].nunique() > 1
    assert "yield" not in result.summary["chips"]


def test_chips_need_faults_and_a_floor_needs_accuracy():
    with pytest.raises(InputError, match="all dies are alike"):
        npusim.run({"streams": ["digits-cnn"], "chips": 2})
    with pytest.raises(InputError, match="no stream scores samples"):
        npusim.run("dead-pes", {"accuracy_floor": 0.9})


def test_a_stream_that_no_profile_reaches_is_assessed_once(monkeypatch):
    assessed, assess = [], runner.assess
    monkeypatch.setattr(
        runner, "assess", lambda deployments: assessed.extend(deployments) or assess(deployments)
    )
    streams = [{"model": "digits-cnn", "accuracy": {"samples": 50}}, "resnet18"]
    npu = {"base": "faws-gpu", "faults": {"rate": 1e-9, "layers": "conv1"}}
    chips = npusim.run({"npu": npu, "streams": streams, "requests": 1, "chips": 3}).tables["chips"]
    assert [deployment.name for deployment in assessed].count("digits-cnn") == 1
    assert chips[chips["stream"] == "digits-cnn"]["unprotected"].count() == 3
