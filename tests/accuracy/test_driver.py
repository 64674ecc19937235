"""What holds for every kind of model under test."""

from functools import partial

import pandas as pd
import pytest
import torch
from one_layer import FP32
from tiny_language_models import save_tiny

import npusim
from npusim.engine.standalone import time_layers
from npusim.study.deploying import prepare_deployments

FAULTS = {"bits": {"from": 27, "to": 30}}


@pytest.fixture(scope="module", params=["classifier", "language"])
def study(request, tmp_path_factory):
    if request.param == "language":
        folder = save_tiny("llama", tmp_path_factory.mktemp("llama"))
        stream, data, rate = (
            {"model": folder, "seq": 8, "new_tokens": 3},
            folder / "prompts.txt",
            1e-5,
        )
    else:
        torch.manual_seed(0)
        stream, data, rate = {"model": torch.nn.Linear(12, 5)}, torch.randn(40, 12), 0.02

    def study(protections, **accuracy):
        npu = {"base": "memory-centric", "formats": FP32}
        npu |= {} if "trials" in accuracy else {"faults": FAULTS | {"rate": rate}}
        own = {"protections": protections, "accuracy": {"data": data, "samples": 6, **accuracy}}
        return npusim.Study.model_validate({"npu": npu, "streams": [stream | own], "requests": 1})

    return study


def test_a_floor_is_checked_on_the_figures_that_a_run_gives(study):
    given = study(["tmr"])
    summary = npusim.run(given).summary["streams"][0]["accuracy"]
    (deployment,) = prepare_deployments(given)
    cases = {
        "clean": ((), False),
        "unprotected": ((), True),
        "protected": (deployment.protections, True),
    }
    for name, case in cases.items():
        assert deployment.campaign.model.quality(*case).figure == summary[name]
    assert summary["unprotected"] < summary["protected"]


def test_a_set_of_protections_has_the_same_rows_whatever_runs_beside_it(study):
    (deployment,) = prepare_deployments(
        study([{"kind": "dmr", "retries": 0}], trials=1, fault_model="exp")
    )
    campaign, tried = deployment.campaign, {"tried": deployment.protections}
    work = campaign.experiment(tried, partial(time_layers, deployment.on_one_chip))
    both, alone = (
        pd.concat(campaign.model.trials(each, range(20)), ignore_index=True)
        for each in (work, work._replace(protections=tried))
    )
    pd.testing.assert_frame_equal(alone, both.query("protection == 'tried'").reset_index(drop=True))
    assert alone.failed.any() and not alone.wrong.any() and both.wrong.any()
