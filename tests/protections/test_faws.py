import json
from itertools import permutations

import numpy as np
import pytest
import slow_array
import torch
from random_placements import random_case
from torch import nn

import npusim
from npusim.base.errors import InputError
from npusim.compiler.odds import die_of
from npusim.compiler.region import Seating
from npusim.networks.model import Group, Lengths
from npusim.networks.zoo.built_in import BuiltInReader
from npusim.networks.zoo.trainable import TrainableReader
from npusim.protections.faws.mapping import fits
from npusim.protections.faws.matching import match
from npusim.protections.faws.order import foldable_layers

FLIPS = {"bits": {"from": 23, "to": 29}, "rate": {"uniform": [0, 0.01]}, "layers": "c0"}


def run(*protections, model="digits-cnn", faults=FLIPS, npu="faws-gpu", settings=None, **stream):
    stream = {"model": model, "protections": protections, **stream}
    study = {"npu": {"base": npu, "faults": faults}, "streams": [stream], "requests": 2}
    return npusim.run(study, settings)


def first(result):
    return result.summary["streams"][0]


def slow_harm(placement, flaws, sensitivity):
    return sum(
        own[n] * flaw.rates[pe]
        for (_, _, n), writes in slow_array.chains(placement)
        for _, pe in writes
        for flaw, own in zip(flaws, sensitivity, strict=True)
    )


def small_cases(profiles, count):
    for seed in range(1000):
        faults = [{"rate": {"uniform": [0, 0.1]}}] * profiles
        layer, placement, target = random_case(seed, faults, ["ws", "os"][seed % 2])
        room = placement.col_folds * placement.array.cols
        if layer.groups == 1 and room <= 4 and layer.n > 1 and layer.m % placement.m_ways == 0:
            sensitivity = np.random.default_rng(seed).random((profiles, layer.n))
            yield placement.seated(None), die_of(target).flaws, sensitivity, room
            if not (count := count - 1):
                return


@pytest.mark.parametrize("profiles", [1, 2])
def test_matching_finds_the_best_order_and_units_only_help(profiles):
    helped = 0
    for placement, flaws, sensitivity, room in small_cases(profiles, 12):
        reaches_last_fold = (
            x
            for x in permutations(range(room), placement.n)
            if max(x) >= room - placement.array.cols
        )
        best = min(
            slow_harm(placement.seated(Seating(x)), flaws, sensitivity) for x in reaches_last_fold
        )
        rows, both = (match(placement, flaws, sensitivity, units) for units in (False, True))
        assert slow_harm(placement.seated(rows), flaws, sensitivity) == pytest.approx(
            best, rel=1e-3
        )
        harm = slow_harm(placement.seated(both), flaws, sensitivity)
        assert harm <= best * 1.001
        assert both.fold_units is None or fits(both.fold_units, placement)
        helped += harm < 0.95 * best
    assert helped


@pytest.mark.parametrize("most", [0.1, 0.9], ids=["single hits", "crowded hits"])
def test_sensitivity_finds_the_rows_that_matter(most):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    module[2].weight.data *= 100 * torch.isin(torch.arange(32), torch.tensor([5, 20]))
    faults = {"bits": "sign", "rate": {"uniform": [0, most]}, "layers": "0"}
    rows = run("faws", model=module, faults=faults, accuracy={"data": torch.randn(400, 8)}).tables[
        "faws_rows"
    ]
    assert set(rows.nlargest(2, "sensitivity")["row"]) == {5, 20}
    assert set(rows.nsmallest(2, "hits_after")["row"]) == {5, 20}


def test_matching_wins_back_most_of_the_loss_and_beats_a_random_order():
    accuracy, shuffled = (
        first(run({"kind": "faws", "search": search}, accuracy={}))["accuracy"]
        for search in ("match", "random")
    )
    lost = accuracy["clean"] - accuracy["unprotected"]
    assert accuracy["clean"] > 0.98
    assert lost > 0.015
    assert accuracy["protected"] > max(accuracy["clean"] - lost / 3, shuffled["protected"])


def test_the_genetic_algorithm_keeps_its_best_and_improves():
    ga = {"kind": "faws", "search": "ga", "population": 6, "generations": 6}
    faults = FLIPS | {"rate": {"uniform": [0, 0.1]}}
    result = run(ga, faults=faults, accuracy={"samples": 50, "search_samples": 100})
    search = result.tables["faws_search"]
    assert search["best"].is_monotonic_increasing
    assert search["mean"].iloc[-1] > search["mean"].iloc[0]
    assert sorted(result.tables["faws_rows"]["col_after"]) == list(range(16))
    assert (
        result.plot_faws_search().axes[0].lines[0].get_ydata().tolist() == search["best"].tolist()
    )


def test_searches_never_see_a_scored_sample():
    class Marked(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            seen.append(index)
            return torch.full((4,), float(index))

    seen = []
    result = run("faws", model=nn.Linear(4, 3), faults={"rate": 0.1}, accuracy={"data": Marked()})
    scored, searched = result.tables["samples"]["sample"].tolist(), seen[2 * (16 + 1) : -30]
    assert (len(scored), len(searched)) == (30, 10)  # two readers first looked at some shapes
    assert set(scored).isdisjoint(searched)


def test_only_an_order_that_cannot_be_folded_costs_time():
    digits = TrainableReader().read("digits-cnn", Lengths()).network(Group(1))
    assert foldable_layers(digits) == {"c0", "c1", "h0"}
    resnet = foldable_layers(BuiltInReader().read("resnet18", Lengths()).network(Group(1)))
    assert {name.split(".")[-1] for name in resnet} == {"conv1"}
    assert "conv1" not in resnet  # the first block adds it to its own output
    plain, folded, last = (
        run(*protections, faults={"rate": 0.1})
        for protections in ([], [{"kind": "faws", "layers": "c*"}], ["faws"])
    )
    assert first(folded)["latency_mean_s"] == first(plain)["latency_mean_s"]
    assert first(last)["latency_mean_s"] == pytest.approx(first(plain)["latency_mean_s"] + 1e-9)
    assert "reorder" in set(last.tables["purposes"]["purpose"])


@pytest.mark.parametrize("more", [[], ["retire"]])
def test_without_weights_it_lowers_the_hits_at_any_batch(more):
    plain, seated = (
        first(run(*more, *faws, batch=3, npu="tpu-v3"))["expected_hits_per_request"]
        for faws in ([], ["faws"])
    )
    assert seated < 0.97 * plain


def test_a_saved_mapping_gives_the_same_results_on_its_own_chip_only(tmp_path):
    path = tmp_path / "die-{chip}.json"
    saved = run({"kind": "faws", "save": path}, accuracy={"samples": 200}, settings={"chips": 2})
    load = {"kind": "faws", "load": path}
    assert run(load, accuracy={"samples": 200}, settings={"chips": 2}).summary == saved.summary
    for change, cause in [
        ({"model": "fashion-cnn"}, "another model"),
        ({"settings": {"seed": 1}}, "another chip"),
        ({"settings": {"npu.array.cols": 16}}, "another array"),
    ]:
        with pytest.raises(InputError, match=rf"die-0\.json: this mapping was made for {cause}"):
            run(load, **change)
    with pytest.raises(InputError, match="after `retire`"):
        run(load, "retire")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: saved.update(version=3), "version 3"),
        (lambda saved: saved["layers"]["c0"].update(slots=[0] * 16), "a slot of its own"),
        (lambda saved: saved["layers"]["c0"].update(fold_units=[10]), "folds dealt to 10 units"),
        (lambda saved: saved["layers"]["c0"].update(shape=[1, 2, 3]), "another model"),
        (dict.clear, "not a FAWS mapping"),
    ],
)
def test_a_damaged_mapping_is_refused(tmp_path, change, cause):
    run({"kind": "faws", "save": (path := tmp_path / "mapping.json")})
    change(saved := json.loads(path.read_text()))
    path.write_text(json.dumps(saved))
    with pytest.raises(InputError, match=cause):
        run({"kind": "faws", "load": path})


def test_a_mapping_knows_its_weights_unless_it_is_of_version_1(tmp_path):
    import torch

    module, inputs, path = torch.nn.Linear(8, 6), torch.randn(40, 8), tmp_path / "mapping.json"

    def run_with(**options):
        stream = {"model": module, "accuracy": {"data": inputs}}
        stream["protections"] = [{"kind": "faws", **options}]
        npu = {"base": "faws-gpu", "faults": {"rate": {"uniform": [0, 0.01]}}}
        return npusim.run({"npu": npu, "streams": [stream], "requests": 1}).tables["faws_rows"]

    seats = list(run_with(save=path).col_after)
    assert list(run_with(load=path).col_after) == seats
    module.weight.data[0, 0] += 1
    with pytest.raises(InputError, match="other weights"):
        run_with(load=path)
    saved = json.loads(path.read_text()) | {"version": 1}
    del saved["weights"]
    path.write_text(json.dumps(saved))
    assert list(run_with(load=path).col_after) == seats


def test_saving_never_replaces_another_kind_of_file(tmp_path):
    (path := tmp_path / "study.yaml").write_text("mine")
    with pytest.raises(InputError, match="left as it is"):
        run({"kind": "faws", "save": path})
    assert path.read_text() == "mine"


def test_searches_that_cannot_work_are_refused():
    with pytest.raises(InputError, match="set the stream's `accuracy`"):
        run({"kind": "faws", "search": "ga"})
    with pytest.raises(InputError, match="dataflow `is`"):
        run("faws", settings={"npu.array.dataflow": "is"})
