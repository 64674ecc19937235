"""Laws of the safety figures, from first principles, on what `npusim.run` returns."""

import pytest
import torch
from tiny_language_models import save_tiny
from torch import nn

import npusim


def assert_together_cover_what_each_does(trials):
    """Fault for fault, which is stricter than comparing the shares."""
    found = trials[trials["harmful"]].pivot(index="trial", columns="protection", values="detected")
    *alone, together = (found[name] for name in trials["protection"].cat.categories[1:])
    assert trials["false_alarm"].any() and all(each.any() for each in alone[1:])
    assert [int((each & ~together).sum()) for each in alone] == [0] * len(alone)


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize(("fault_model", "check"), [("weights", "abft"), ("exp", "dmr")])
def test_another_protection_never_lowers_a_classifiers_coverage(fault_model, check, fast_paths):
    """The bounds come from two samples, so most others raise false alarms."""
    torch.manual_seed(0)
    layers = [x for _ in range(3) for x in (nn.Linear(12, 12), nn.ReLU())]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 6, bias=False))
    accuracy = {"data": torch.randn(14, 4, 12), "trials": 300, "search_samples": 2}
    accuracy |= {"fault_model": fault_model, "fast_paths": fast_paths, "layers": ["0", "2", "4"]}
    protections = ["ranger", {"kind": check, "retries": 0}]
    stream = {"model": module, "protections": protections, "accuracy": accuracy}
    result = npusim.run({"npu": "faws-gpu", "streams": [stream], "requests": 1})
    assert_together_cover_what_each_does(result.tables["trials"])


@pytest.mark.parametrize("fast_paths", [True, False])
def test_another_protection_never_lowers_a_language_models_coverage(tmp_path, fast_paths):
    folder = save_tiny("llama", tmp_path, num_hidden_layers=1)
    accuracy = {"data": folder / "prompts.txt", "trials": 40, "fault_model": "exp"}
    accuracy |= {"search_samples": 1, "fast_paths": fast_paths}
    protections = ["ranger", "dmr"]
    stream = {"model": folder, "new_tokens": 3, "seq": 12, "protections": protections}
    study = {"npu": "faws-gpu", "streams": [stream | {"accuracy": accuracy}], "requests": 1}
    assert_together_cover_what_each_does(npusim.run(study).tables["language_trials"])
