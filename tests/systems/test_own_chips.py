"""Streams with chips of their own, prompt chips, and drafts."""

import pytest
from pytest import approx
from small_systems import CHIP, chain, first, language, on

import npusim

SLOW = {"kind": "constant", "rate": "10/s"}


def test_streams_with_chips_of_their_own_run_as_in_systems_of_their_own(tmp_path):
    streams = [
        language(tmp_path, parallel={"tensor": 2}),
        chain(tmp_path, parallel={"pipeline": 3}),
    ]
    alone = [on(each, requests=4) for each in streams]
    both = on([streams[0] | {"npus": 2}, streams[1]], system={"npus": 5}, requests=4).summary
    for own, whole in zip(both["streams"], alone, strict=True):
        for figure in ("latency_mean_s", "standalone_s", "dynamic_energy_j"):
            assert own[figure] == approx(first(whole)[figure])
    assert both["area_mm2"] == approx(sum(each.summary["area_mm2"] for each in alone))


def test_each_stream_needs_room_only_on_its_own_chips(tmp_path):
    room = {"dram": CHIP["dram"] | {"capacity": "40 kB"}}  # a chain has 33 kB of weights
    with pytest.raises(npusim.InputError, match="don't fit DRAM"):
        on([chain(tmp_path), chain(tmp_path)], room)
    apart = on([chain(tmp_path, npus=1)] * 2, room, system={"npus": "auto"})
    assert apart.summary["npus"] == 2


@pytest.mark.parametrize(("npus", "cause"), [(2, "leaves this one none"), (1, "there are 1")])
def test_more_chips_than_there_are_is_refused(npus, cause, tmp_path):
    with pytest.raises(npusim.InputError, match=cause):
        on([chain(tmp_path, npus=2), chain(tmp_path)], system={"npus": npus})


def test_prompt_chips_of_another_kind_have_their_own_speed_energy_and_area(tmp_path):
    other = CHIP | {"name": "fast", "clock": "4 GHz", "dram": {"bandwidth": "16 GB/s"}}
    stream = language(tmp_path, arrivals=SLOW)
    link = {"bandwidth": "1000 TB/s", "latency": "0 s"}
    mixed = on(stream | {"prompt_chips": {"npus": 1, "npu": other}}, link=link, system={"npus": 2})
    fast, usual = on(stream | {"new_tokens": 1}, other), on(stream)
    assert first(mixed)["time_to_first_token_s"] == approx(first(fast)["latency_mean_s"], rel=0.03)
    assert first(mixed)["time_per_token_s"] == approx(first(usual)["time_per_token_s"], rel=0.03)
    assert mixed.summary["area_mm2"] == approx(fast.summary["area_mm2"] + usual.summary["area_mm2"])
    assert [x["npu"] for x in mixed.summary["system"]["chips"]] == ["custom", "fast"]
    assert npusim.run(mixed.study).summary == mixed.summary


def test_another_stream_shares_only_the_decoding_chips(tmp_path):
    stream = language(tmp_path, arrivals=SLOW, prompt_chips={"npus": 1})
    alone = on(stream, system={"npus": 2}, requests=3)
    beside = on([stream, chain(tmp_path)], system={"npus": 2}, requests=3)
    prompts = [x.tasks.query("chip == 'dense prompts'")["end_s"] for x in (alone, beside)]
    assert list(prompts[0]) == list(prompts[1])
    assert beside.summary["system"]["chips"][0]["name"] == "dense decoding, chain4"


def test_requests_of_one_token_end_on_the_prompt_chips(tmp_path):
    stream = language(tmp_path, new_tokens=1, arrivals=SLOW, prompt_chips={"npus": 2})
    summary = on(stream, system={"npus": 4}, requests=5).summary
    assert summary["streams"][0]["completed"] == 5
    assert summary["system"]["decode_chips"]["matrix_busy"] == 0


def _rounds(folder, **keys):
    draft = language(folder, "mixture", {"model_type": "llama", "num_attention_heads": 4})
    return {"draft": draft["model"], "acceptance": 0.7, "tokens": 3, **keys}


def test_a_draft_is_split_as_far_as_its_heads_allow_or_as_asked(tmp_path):
    def draft_links(**keys):
        stream = language(tmp_path, parallel={"tensor": 8}, speculation=_rounds(tmp_path, **keys))
        tasks = on(stream).tasks.query("engine == 'link'")
        return tasks[tasks["layer"].str.startswith("draft.")]["compute_s"].sum()

    assert (
        draft_links() == draft_links(parallel={"tensor": 4}) > draft_links(parallel={"tensor": 2})
    )
    assert draft_links(parallel={"tensor": 1}) == 0
    with pytest.raises(npusim.InputError, match="heads"):
        draft_links(parallel={"tensor": 8})


def test_a_pipeline_does_the_rounds_and_the_macs_of_one_chip(tmp_path):
    stream = language(tmp_path, new_tokens=20, speculation=_rounds(tmp_path))
    one, staged = (on(x, requests=3) for x in (stream, stream | {"parallel": {"pipeline": 2}}))
    assert first(staged)["tokens_per_round"] == first(one)["tokens_per_round"]
    macs = [x.summary["mac_utilization"] * x.summary["makespan_s"] for x in (one, staged)]
    assert 2 * macs[1] == approx(macs[0])
    drafts = staged.tasks[staged.tasks["layer"].str.startswith("draft.")]
    assert set(drafts["chip"]) == {"dense stage 0"}


def test_a_batch_takes_the_rounds_of_its_slowest_sequence(tmp_path):
    """Two tokens follow the first. With odds p they come in one round, and else in two."""
    rounds = _rounds(tmp_path, tokens=1)
    stream = language(tmp_path, new_tokens=3, batch=3, speculation=rounds)
    mean_rounds = 2 - 0.7**3
    assert first(on(stream, requests=600))["tokens_per_round"] == approx(2 / mean_rounds, rel=0.04)


@pytest.mark.parametrize("owner", [0, 1])
def test_a_token_pays_for_no_chips_that_are_another_streams(owner, tmp_path):
    streams = [language(tmp_path, arrivals=SLOW), chain(tmp_path, arrivals=SLOW)]
    alone = npusim.run({"npu": CHIP, "streams": streams[:1], "duration": "0.2 s"})
    streams[owner] = streams[owner] | {"npus": (1, 3)[owner]}
    both = npusim.run({"npu": CHIP, "streams": streams, "system": {"npus": 4}, "duration": "0.2 s"})
    assert first(both)["energy_per_token_j"] == approx(first(alone)["energy_per_token_j"])


def test_faults_of_the_prompt_chips_alone_are_in_the_summary(tmp_path):
    def hits(prompts, decoding):
        aside = {"npus": 1, "npu": CHIP | prompts}
        stream = language(tmp_path, arrivals=SLOW, prompt_chips=aside)
        study = {"npu": CHIP | decoding, "system": {"npus": 2}, "streams": [stream], "requests": 1}
        return first(npusim.run(study))["expected_hits_per_request"]

    faulty = {"faults": {"rate": 1e-6}}
    assert 0 < hits(faulty, {}) == approx(hits(faulty, faulty) - hits({}, faulty))


def test_a_request_whose_prompt_has_begun_isnt_dropped(tmp_path):
    late = {"deadline": "1 us", "drop_late": True, "prompt_chips": {"npus": 1}}
    stream = language(tmp_path, arrivals=SLOW, **late)
    found = first(on(stream, system={"npus": 2}, requests=3))
    assert (found["completed"], found["dropped"], found["deadline_misses"]) == (3, 0, 3)


@pytest.mark.parametrize("rated", [0, 1])
def test_a_kind_of_chip_without_rates_is_named_as_unknown(rated, tmp_path):
    chips = [CHIP | {"name": "reads"}, CHIP | {"name": "decodes"}]
    chips[rated] |= {"fit": 10}
    stream = language(tmp_path, arrivals=SLOW, prompt_chips={"npus": 1, "npu": chips[0]})
    study = {"npu": chips[1], "system": {"npus": 2}, "streams": [stream], "requests": 2}
    unknown = npusim.run(study).summary["safety"]["unknown"]
    assert "array" in unknown["rates"] and "load" not in unknown
    with pytest.raises(npusim.InputError, match="all drawn from `npu`"):
        npusim.run(study | {"system": {"npus": 2, "fleet": 100}})


def test_a_queue_limit_holds_from_the_start_with_a_pipeline_to_decode(tmp_path):
    keys = {"arrivals": {"kind": "offline"}, "queue_limit": 1, "parallel": {"pipeline": 2}}
    stream = language(tmp_path, prompt_chips={"npus": 1}, **keys)
    found = first(on(stream, system={"npus": 3}, requests=5))
    assert (found["completed"], found["dropped"]) == (2, 3)  # one is read, and one waits
