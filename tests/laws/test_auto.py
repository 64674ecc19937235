"""A default is never clearly beaten: `auto` by a named choice."""

import random
from itertools import product
from math import prod

import pytest
from mixed_studies import mix, run_on_edge, with_settings

import npusim

CHANCE = ["faults", "memory faults", "speculation"]


def layouts(stream, npus):
    kinds = ["data", "tensor", "pipeline", *["expert"] * (stream["name"] == "mixture")]
    counts = product([1, 2, 4], repeat=len(kinds))
    every = [dict(zip(kinds, each, strict=True)) for each in counts if prod(each) == npus]
    return [each for each in every if each["pipeline"] <= 2]  # the models have two blocks


def figure_by_layout(study, figure):
    """Of `auto`, and then of each layout."""
    named = layouts(study["streams"][0], study["system"]["npus"])
    runs = (npusim.run(with_settings(study, {"streams.0.parallel": x})) for x in ["auto", *named])
    return [each.summary["streams"][0][figure] for each in runs]


@pytest.mark.parametrize("seed", range(12))
def test_no_layout_gives_a_closed_loop_much_more(seed, networks):
    lacking = [*CHANCE, "arrivals", "neighbour", "deadline", "component"]
    study = mix(seed, networks, ["system"], lacking).study() | {"requests": 24}
    chosen, *named = figure_by_layout(study, "throughput_per_s")
    assert chosen >= 0.95 * max(named)


@pytest.mark.parametrize("seed", range(12))
def test_no_layout_answers_arrivals_much_sooner(seed, networks):
    lacking = [*CHANCE, "neighbour", "deadline", "component", "prompt chips"]
    study = mix(seed, networks, ["system", "arrivals"], lacking).study() | {"requests": 24}
    study = with_settings(study, {"streams.0.arrivals.rate": "1000/s"})
    chosen, *named = figure_by_layout(study, "latency_mean_s")
    assert chosen <= 1.05 * min(named)


@pytest.mark.parametrize("seed", range(20))
def test_no_way_of_dividing_a_layer_among_the_arrays_is_faster(seed, layers_file):
    draw = random.Random(seed)
    model = layers_file([[round(2 ** draw.uniform(0, 9)) for _ in "mnk"] for _ in range(3)])
    array = {"units": draw.choice([2, 3, 8]), "rows": 16, "cols": draw.choice([8, 32])}
    array["dataflow"] = draw.choice(["ws", "is", "os"])
    chosen, *named = (
        run_on_edge({"model": model}, {"npu.array": array | {"split": split}}).summary["makespan_s"]
        for split in ("auto", "m", "tiles")
    )
    assert chosen <= 1.01 * min(named)
