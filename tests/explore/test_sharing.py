"""Work that points share is done once, and never where a swept key could change it."""

import pytest
from sweep_studies import sweep

import npusim
from npusim.fingerprints.objects import object_digest
from npusim.results.flat import summary_row

torch = pytest.importorskip("torch")

FAULTS = {"bits": "exponent", "rate": {"uniform": [0, 4e-4]}}
STUDY = {
    "npu": {"base": "faws-gpu", "faults": FAULTS},
    "streams": [{"model": "digits-cnn", "accuracy": {"samples": 100, "search_samples": 32}}],
    "requests": 5,
}
OTHER_TIMING = STUDY["npu"] | {
    "clock": "3 GHz",
    "vector": {"lanes": 4},
    "buffer": {"weights": "64 kB", "activations": "16 kB", "tile": "2 kB"},
    "dram": {"bandwidth": "1 GB/s"},
    "launch": "1 us",
    "energy": {"dram_byte": "1 pJ"},
}
BLIND = [
    "retire",
    "faws",
    "ranger",
    {"kind": "tmr", "layers": "c1"},
    {"kind": "dmr", "layers": "h0"},
]


@pytest.fixture
def campaigns(monkeypatch):
    from npusim.accuracy.campaign import Campaign

    calls, assess = [], Campaign.assess
    monkeypatch.setattr(Campaign, "assess", lambda *a: calls.append(a[0]) or assess(*a))
    return calls


@pytest.mark.parametrize(
    ("settings", "key", "values", "expected"),
    [
        ({"streams.0.protections": BLIND}, "npu", [STUDY["npu"], OTHER_TIMING], 1),
        ({"streams.0.protections": "abft"}, "npu.buffer.tile", ["256 kB", "2 kB"], 2),
        ({"chips": 2}, "scheduler", ["fair", "layerweaver"], 2),
        ({}, "streams.0.batch", [1, 4], 1),
        ({}, "seed", [0, 1], 2),
        ({}, "npu.array.cols", [8, 32], 2),
        ({}, "streams.0.formats.weights", ["fp32", "fp8"], 2),
        ({}, "streams.0.protections", ["ranger", "dmr"], 2),
        ({"streams.0.accuracy.trials": 300}, "scheduler", ["fair", "layerweaver"], 1),
        ({"streams.0.accuracy.trials": 300}, "npu.launch", ["0 s", "1 ms"], 2),
    ],
)
def test_a_campaign_runs_once_for_all_that_can_change_it(
    settings, key, values, expected, campaigns
):
    points = npusim.sweep({**STUDY, "sweep": {key: values}}, settings, jobs=1)
    assert len(campaigns) == expected
    alone = summary_row(npusim.run(STUDY, {**settings, key: values[-1]}).summary)
    known = {name: value for name, value in alone.items() if value not in (None, "")}
    assert points.iloc[-1][list(known)].to_dict() == known


def test_twin_streams_on_their_own_units_have_their_own_campaigns(campaigns):
    settings = {"streams": [STUDY["streams"][0] | {"units": 1}] * 2, "npu.array.units": 4}
    points = npusim.sweep({**STUDY, "sweep": {"streams.0.units": [1, 2]}}, settings, jobs=1)
    assert len(campaigns) == 4
    alone = summary_row(npusim.run(STUDY, {**settings, "streams.0.units": 2}).summary)
    hits = [f"streams.{at}.accuracy.hits" for at in (0, 1)]
    assert points.iloc[-1][hits].tolist() == [alone[each] for each in hits]


def test_points_share_their_clean_passes(campaigns):
    sweep(STUDY, {"npu.faults.rate": [1e-5, 1e-4]})
    assert campaigns[0].model.samples is campaigns[1].model.samples


def test_workers_share_a_campaign_and_take_a_users_module():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    study = {**STUDY, "streams": [{"model": module, "accuracy": {"data": "digits"}}]}
    keys = {"npu.faults.rate": [1e-3, 1e-2], "npu.clock": ["1 GHz", "2 GHz"]}
    one, two = sweep(study, keys), sweep(study, keys, jobs=2)
    assert one.equals(two) and one["streams.0.accuracy.hits"].nunique() == 2


def test_a_modules_digest_follows_its_weights():
    module = torch.nn.Linear(4, 4).to(torch.bfloat16)
    before = object_digest(module)
    assert object_digest(module) == before
    module.weight.data[0, 0] += 1
    assert object_digest(module) != before


def test_a_killed_campaign_resumes_only_under_the_same_code(tmp_path, monkeypatch):
    monkeypatch.setattr("npusim.accuracy.cache.cache_folder", lambda _: tmp_path)
    monkeypatch.setattr("npusim.accuracy.cache._WORTH_KEEPING_S", 0)
    monkeypatch.setattr("npusim.accuracy.cache.Journal.discard", lambda _: None)
    script = {"__name__": "__main__"}
    source = (
        "import npusim\nclass Scales(npusim.Protection):\n    kind: str = 'scales'\n"
        "    def suits(self, layer): return layer.on_array and layer.name != SPARED\n"
    )
    exec(source, script)
    stream = {"model": "digits-cnn", "accuracy": {"trials": 20, "search_samples": 32}}
    stream["protections"] = ["faws", "ranger", {"kind": "dmr", "layers": "h0"}, script["Scales"]()]
    pieces = []
    for script["SPARED"] in ("c1", "c1", "h0"):
        npusim.run(STUDY | {"streams": [stream]})
        pieces.append(len([*tmp_path.iterdir()]))
    assert 0 < pieces[0] == pieces[1] == pieces[2] / 2
