"""Any module on the general path, against the fast paths and against plain hooks."""

import gc
from functools import cache

import numpy as np
import pytest
import torch
from one_layer import FP32, INT8, dense, run_layer, small_npu, target_of
from tiny_language_models import save_tiny
from torch import nn

import npusim
from benchmarks.language_setup import Setup
from npusim.accuracy.inject import replay
from npusim.accuracy.inject.packed import PackedLinear
from npusim.accuracy.models.language.weights import load_pretrained
from npusim.compiler.hooks import Flips

X = torch.randn(12, 6, 8, generator=torch.Generator().manual_seed(0))


def run(module, data=X, faults=None, protections=(), **accuracy):
    stream = {"model": module, "protections": protections, "accuracy": {"data": data, **accuracy}}
    return npusim.run({"npu": small_npu(faults), "streams": [stream], "requests": 1})


class Made(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.how, self.head = forward, nn.Linear(8, 5)
        for name, make in parts.items():
            setattr(self, name, make())

    def forward(self, x, *more):
        return self.head(self.how(self, x, *more).mean(1))


def through_a_view(self, x):
    y = self.first(x)
    y[:, :2] += x[:, 2:4]
    return y


def routed(self, x):
    tokens = x.flatten(0, 1)
    chosen, y = self.router(tokens).argmax(1), torch.zeros_like(tokens)
    for at in chosen.unique().tolist():
        y[chosen == at] = self.experts[at](tokens[chosen == at])
    return y.view_as(x)


def linear():
    return nn.Linear(8, 8)


TRACED = {
    "attention": Made(
        lambda s, x: s.block(x),
        block=lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ),
    "recurrent": Made(
        lambda s, x: s.gru(s.lstm(x)[0])[0],
        lstm=lambda: nn.LSTM(8, 4, batch_first=True, bidirectional=True),
        gru=lambda: nn.GRU(8, 8, batch_first=True),
    ),
    "transposed": Made(
        lambda s, x: s.down(s.up(x[:, None]).relu_())[:, 0],
        up=lambda: nn.ConvTranspose2d(1, 4, 3, 2, 1, 1),
        down=lambda: nn.Conv2d(4, 1, 2, 2),
    ),
}
UNTRACED = {
    "view": Made(through_a_view, first=linear),
    "branch": Made(lambda s, x: s.a(x) if (y := s.b(x)).sum() > 0 else y, a=linear, b=linear),
    "experts": Made(
        routed,
        router=lambda: nn.Linear(8, 3),
        experts=lambda: nn.ModuleList(linear() for _ in range(3)),
    ),
    "einsum": Made(
        lambda s, x: torch.einsum("bgk,gkn->bgn", s.mix @ x, s.each),
        mix=lambda: nn.Parameter(torch.randn(6, 6)),
        each=lambda: nn.Parameter(torch.randn(6, 8, 8)),
    ),
    "frames": Made(
        lambda s, x: s.conv(x.view(-1, 1, 8)).view_as(x), conv=lambda: nn.Conv1d(1, 1, 3, 1, 1)
    ),
}


@pytest.mark.parametrize("name", TRACED | UNTRACED)
@torch.no_grad()
def test_outputs_are_the_modules_own_and_every_mac_takes_hits(name):
    module = (TRACED | UNTRACED)[name].eval()
    own = torch.cat([module(each[None]) for each in X])
    faults = {"rate": 0.2, "bits": 0}
    stream = run(module, (X, own), faults, fast_paths=False).summary["streams"][0]
    assert stream["accuracy"]["measure"] == "mse"
    assert stream["accuracy"]["clean"] < 1e-11
    if name != "branch":
        expected = len(X) * stream["expected_hits_per_request"]
        assert stream["accuracy"]["hits"] == pytest.approx(expected, abs=4 * expected**0.5)


@pytest.mark.parametrize("name", TRACED)
def test_the_traced_path_agrees_fault_for_fault(name, monkeypatch):
    def tables(**keys):
        trials = run(TRACED[name], X, None, ["ranger"], trials=120, fault_model="exp", **keys)
        scores = run(TRACED[name], X, {"rate": 2e-3, "bits": "sign"}, ["dmr"], **keys)
        return trials.tables["trials"], scores.tables["samples"].sort_values(
            "sample", ignore_index=True
        )

    general = tables(fast_paths=False)
    monkeypatch.delattr("npusim.accuracy.models.general.runner.GeneralRunner.open")
    assert general[0].wrong.sum() > 2
    for own, traced in zip(general, tables(), strict=True):
        assert own.equals(traced)


@pytest.mark.parametrize("name", ["view", "branch", "experts"])
@torch.no_grad()
def test_every_trial_equals_a_plain_hook_where_faults_change_the_path(name):
    module = UNTRACED[name].eval()
    trials = run(module, X[:4], trials=200, fault_model="exp").tables["trials"]
    assert trials.wrong.sum() > 10
    for each in trials.itertuples():

        def flip(_, __, output, each=each):
            output.view(-1, output.shape[-1]).view(torch.int32)[each.m, each.n] ^= each.mask

        with module.get_submodule(each.layer).register_forward_hook(flip):
            scores = module(X[each.sample, None])
        assert each.answer == (-1 if scores.isnan().any() else scores.argmax())


@torch.no_grad()
def test_inputs_may_be_several_named_or_of_unequal_length():
    module = Made(lambda s, x, mask: s.first(x) * mask[..., None], first=linear).eval()
    masks = torch.arange(6) <= torch.arange(12)[:, None] % 6
    labels = module(X, masks).argmax(1)
    ragged = [
        (x[: len(x[mask])], mask[mask], y) for x, mask, y in zip(X, masks, labels, strict=True)
    ]
    ragged = [(x, mask, module(x[None], mask[None]).argmax()) for x, mask, _ in ragged]
    for data in (((X, masks), labels), torch.utils.data.TensorDataset(X, masks, labels), ragged):
        accuracy = run(module, data, {"rate": 0.05}).summary["streams"][0]["accuracy"]
        assert accuracy["clean"] == 1 > accuracy["unprotected"]
    trials = run(module, ragged, trials=240, layers="first").tables["trials"]
    assert (trials.m <= trials["sample"] % 6).all()
    assert trials.m.max() == 5


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = cache(lambda name: save_tiny(name, tmp_path_factory.mktemp(name)))
    return lambda name, **keys: Setup(folder(name), folder(name) / "prompts.txt", "fp32", 5, **keys)


@pytest.mark.parametrize("name", ["gpt2", "mistral", "mixtral"])
def test_our_own_transformer_agrees_fault_for_fault(tiny, name):
    sets = {"ft2": ["ft2"], "plus": ["ft2-plus"]} if name == "gpt2" else {}
    own, hooked = (
        tiny(name, trials=20, fault_model="exp", fast_paths=each).compare(**sets)
        for each in (True, False)
    )
    assert own.wrong.any()
    same = ["prompt", "token", "block", "layer", "m", "n", "text", "detected"]
    assert own[same].compare(hooked[same]).to_dict() == {}


@pytest.mark.parametrize("name", ["qwen3", "gpt_neox", "mamba", "llama4"])
def test_any_causal_model_gives_the_texts_of_generate_and_takes_faults(tiny, name):
    setup = tiny(name, trials=20, fault_model="exp")
    trials, wording = setup.compare(), setup.campaign.model.generator
    model, _ = load_pretrained(setup.model.weights, "fp32")
    tokens = wording._tokenizer(
        setup.data.read_text().split()[trials.prompt[0]], return_tensors="pt"
    ).input_ids
    made = model.generate(tokens, max_new_tokens=5, do_sample=False)[0, tokens.shape[1] :]
    assert set(trials.text[~trials.wrong]) == {wording.text(made)}
    assert trials.wrong.any()


@pytest.mark.parametrize("dataflow", ["ws", "os"])
@pytest.mark.parametrize("formats", [FP32, INT8, FP32 | {"accumulator": "bf16"}])
def test_hits_replayed_for_a_device_are_the_kernels(dataflow, formats, monkeypatch):
    lasting = {"kind": "stuck-1", "bits": 9, "permanent": True, "rate": 0.1}
    faults = [{"rate": 0.03}, lasting, {"kind": "dead", "rate": 0.05}]
    target, product = target_of(small_npu(faults, formats, dataflow=dataflow)), dense(3, 5, 7, 19)
    upsets = Flips(*np.array([[0, 0, 1, 2, 1 << 12, 11], [2, 0, 4, 6, 1 << 14, 0]]).T)
    on_host = [run_layer([], product, target, each)[0] for each in (None, upsets)]
    monkeypatch.setattr(replay, "is_needed", lambda _: True)
    for each, expected in zip((None, upsets), on_host, strict=True):
        found, clean, _ = run_layer([], product, target, each)
        torch.testing.assert_close(found, expected, equal_nan=True)
    assert not torch.equal(on_host[0], clean)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="OpenBLAS sums by position")
def test_without_onednn_a_row_still_has_one_sum_in_any_company(monkeypatch):
    monkeypatch.setattr("npusim.accuracy.inject.packed.has_onednn", lambda: False)
    inputs, weights = dense(1, 90, 300, 1555).inputs[0], dense(1, 1, 300, 1555).weights
    layer = PackedLinear(weights, None)
    torch.testing.assert_close(layer(inputs), inputs @ weights.T, rtol=1e-4, atol=1e-3)
    for rows in (slice(1), slice(7, 10), slice(31, 77)):
        assert torch.equal(layer(inputs[rows]), layer(inputs)[rows])


def hits_each(*given, **keys):
    found = run(*given, **keys).summary["streams"][0]["accuracy"]
    return found["hits"] / found["samples"]


def test_llama_4_s_chosen_experts_take_all_their_hits(tiny):
    folder, tokens = tiny("llama4").data.parent, torch.arange(40).view(5, 8)
    faults = {"rate": 0.01, "bits": 0, "layers": ["block.gate", "block.up", "block.down"]}
    stream = {"model": folder, "seq": 8, "new_tokens": 1}
    stream["accuracy"] = {"data": tokens, "metric": "perplexity"}
    study = {"npu": small_npu(faults), "streams": [stream], "requests": 1}
    macs = 5 * 3 * 8 * 3 * 32 * 48  # texts, blocks, tokens, and one expert's three matrices
    hits = npusim.run(study).summary["streams"][0]["accuracy"]["hits"]
    assert hits == pytest.approx(0.01 * macs, rel=0.05)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_neither_padding_nor_patches_take_a_memorys_faults(fast_paths):
    images, faults = X[:, None, :3, :3], {"site": "buffer", "tensors": "activations", "rate": 0.2}
    module = nn.Sequential(
        nn.ZeroPad2d((0, 2, 1, 0)), nn.Conv2d(1, 1, 2), nn.ConvTranspose2d(1, 1, 3)
    )
    stored = 3 * 3 + 3 * 4 + 5 * 6
    found = hits_each(module, images, faults, fast_paths=fast_paths)
    assert found == pytest.approx(0.2 * 32 * stored, rel=0.05)
    wrong = images.clone()
    wrong[:, 0, 1, 2] *= -1
    site = {
        "site": "buffer",
        "at": [{"layer": "1", "tensor": "activations", "element": 5, "bit": 31}],
    }
    result = run(module, (images, module(wrong).detach()), site, fast_paths=fast_paths)
    accuracy = result.summary["streams"][0]["accuracy"]
    assert accuracy["unprotected"] < 1e-12 < accuracy["clean"]


def test_packed_sequences_take_a_hit_for_each_of_their_own_steps():
    def forward(s, x, lengths):
        return s.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]

    module = Made(forward, rnn=lambda: nn.LSTM(8, 8, batch_first=True))
    lengths = torch.arange(12) % 6 + 1
    found = hits_each(module, ((X, lengths), lengths % 5), {"rate": 0.2, "bits": 0})
    assert found == pytest.approx(0.2 * (3.5 * 32 * (8 + 8) + 8 * 5), rel=0.08)


def test_a_campaigns_samples_go_with_its_result():
    from npusim.accuracy.models.scored.under_test import _evaluation_sets

    before = set(_evaluation_sets)
    result = run(nn.Linear(8, 2), trials=2)
    del result
    gc.collect()
    assert set(_evaluation_sets) <= before


def test_a_recurrent_layers_input_product_takes_a_memorys_faults():
    module = Made(lambda s, x: s.rnn(x)[0], rnn=lambda: nn.LSTM(8, 8, batch_first=True))
    found = hits_each(
        module, X, {"site": "buffer", "tensors": "activations", "rate": 0.5, "bits": 0}
    )
    stored = 6 * 8 + 2 * 6 * 32 + 5 * 8 + 8 + 5  # inputs, both products, states, and the head's
    assert found == pytest.approx(0.5 * stored, rel=0.04)
