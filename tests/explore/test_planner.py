import json
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npusim
from npusim.accuracy.inject import injector
from npusim.base.spec import validate
from npusim.cli.main import main
from npusim.explore.planner.assignment import Chooser
from npusim.explore.planner.harm import AccuracyHarm
from npusim.study.deploying import check_deployments
from npusim.study.schema import Study

QUICK = {"plan.inferences": 1000}


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_where_all_adds_up_the_choice_is_the_best_of_every_assignment(seed, allowed):
    random = np.random.default_rng(seed)
    costs, harms = random.random((4, 3)), random.random((4, 3)) ** 3
    costs[:, 0], costs[0, 1] = 0, np.inf
    cost_of, harm_of = (lambda a, t=t: t[range(4), a].sum() for t in (costs, harms))
    possible = [each for each in product(range(3), repeat=4) if cost_of(each) < np.inf]
    passing = [each for each in possible if harm_of(each) <= allowed]
    best = min(passing, key=cost_of) if passing else min(possible, key=harm_of)
    assert Chooser(costs, harms, cost_of, harm_of).cheapest(allowed, []) == best


def test_the_plan_is_cheap_and_its_study_gives_the_same_figures(tmp_path, capsys):
    pytest.importorskip("torch")
    with pytest.raises(SystemExit) as ended:
        main(["plan", "plan", "--set", "plan.inferences=1000", "--out", str(tmp_path), "--json"])
    summary = json.loads(capsys.readouterr().out)
    rows = {row["protection"]: row for row in summary["alternatives"]}
    assert ended.value.code == 0 and summary["met"] and not rows["none"]["meets"]
    assert summary["throughput_loss"] <= rows["tmr"]["throughput_loss"] / 2
    assert summary["throughput_loss"] == min(
        x["throughput_loss"] for x in rows.values() if x["meets"]
    )
    again = npusim.run(tmp_path / "study.yaml").summary
    assert again["streams"][0]["accuracy"]["protected"] == summary["figure"] >= 0.96
    assert again["stp"] == rows["plan"]["stp"]
    assert "meets the floor of 96%" in (tmp_path / "report.html").read_text()
    with pytest.raises(SystemExit) as ended:
        main(["plan", "plan", "--out", str(tmp_path)])
    assert ended.value.code == 2


def test_only_the_layer_that_faults_reach_is_protected():
    pytest.importorskip("torch")
    faults = {"npu.faults.layers": "c1", "npu.faults.rate": 1e-4}
    planned = npusim.plan("plan", {**QUICK, **faults, "plan.options": ["tmr", "dmr"]})
    assert (planned.layers["protection"] != "none").tolist() == [False, True, False, False]


def test_an_sdc_ceiling_is_met_beside_another_stream():
    pytest.importorskip("torch")
    streams = ["ncf", {"model": "digits-cnn", "accuracy": {"trials": 2000, "fault_model": "exp"}}]
    goal = {"sdc_ceiling": 0.02, "inferences": 1000, "options": ["ranger", "dmr"]}
    planned = npusim.plan({"streams": streams, "duration": "2 ms", "plan": goal})
    accuracy = npusim.run(planned.study).summary["streams"][1]["accuracy"]
    assert (
        accuracy["sdc_protected"] == planned.summary["figure"] <= 0.02 < accuracy["sdc_unprotected"]
    )


def test_a_goal_out_of_reach_is_said_to_be_unmet(capsys):
    pytest.importorskip("torch")
    options = ["plan.options=faws", "plan.inferences=100", "npu.faults.rate=0.001"]
    with pytest.raises(SystemExit) as ended:
        main(["plan", "plan", *(part for each in options for part in ("--set", each))])
    assert ended.value.code == 1 and "DOES NOT MEET" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plan.sdc_ceiling": 0.1}, "give one of"),
        ({"plan": {"sdc_ceiling": 0.1}}, "accuracy.trials"),
        ({"npu.faults": []}, "npu.faults"),
        ({"streams.0.accuracy": None}, "give a stream an `accuracy`"),
        ({"plan.stream": 1}, "name one of the streams"),
        ({"plan.options": ["tmrr"]}, "did you mean 'tmr'"),
        ({"plan.options": [{"kind": "tmr", "layers": "c0"}]}, "chooses the layers"),
        ({"chips": 3}, "one die"),
        ({"plan.accuracy_floor": 1}, "without any faults"),
    ],
)
def test_bad_goals_are_refused(settings, message):
    pytest.importorskip("torch")
    with pytest.raises(npusim.InputError, match=message):
        npusim.plan("plan", settings)


def test_every_planning_inference_meets_faults_of_its_own(monkeypatch):
    streams, inject = [], injector.inject
    module, faults = torch.nn.Linear(4, 3), {"rate": 0.01}
    stream = {"model": module, "accuracy": {"data": torch.ones(8, 4)}, "protections": ["ranger"]}
    study = {"npu": {"base": "faws-gpu", "faults": faults}, "streams": [stream]}
    (deployment,) = check_deployments(validate(Study, study))
    monkeypatch.setattr(injector, "inject", lambda *x, **y: streams.extend(x[6]) or inject(*x, **y))
    AccuracyHarm(deployment, 0.5, 200).harm(())
    assert len(set(streams)) == len(streams) == 200


@pytest.mark.parametrize("rate", [2e-3, {"uniform": [0, 4e-3]}])
def test_a_goal_that_one_draw_meets_by_luck_is_not_met(rate):
    torch.manual_seed(0)
    stream = {"model": torch.nn.Linear(16, 6), "accuracy": {"data": torch.randn(400, 16)}}
    npu = {"base": "memory-centric", "faults": {"rate": rate, "bits": "exponent"}}
    study = {"npu": npu, "streams": [stream], "requests": 2}

    def accuracies(study):
        runs = (npusim.run(study, {"seed": seed}) for seed in range(20))
        return np.array([x.summary["streams"][0]["accuracy"]["protected"] for x in runs])

    stream["accuracy"]["samples"] = 300
    plain = accuracies(study)
    goal = {"accuracy_floor": plain.max(), "inferences": 300, "options": ["tmr"]}
    planned = npusim.plan(study | {"plan": goal, "seed": int(plain.argmax())})
    none = planned.alternatives.set_index("protection").loc["none"]
    assert none.figure == plain.max() > np.median(plain)
    assert planned.summary["met"] and not none.meets
    assert (accuracies(planned.study) >= plain.max()).sum() >= 19
